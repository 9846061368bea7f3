"""Tiny, seeded checkpoints with real tokenizers and processors, saved by transformers."""

import functools
import json

import numpy as np
import torch
import transformers as tf
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.vocabularies import (
    GEMMA_SPECIALS,
    GEMMA_TEMPLATE,
    PLAIN_TEMPLATE,
    byte_level_tokenizer,
    gemma4_tokenizer,
    gemma_tokenizer,
    qwen_vl_tokenizer,
    roberta_tokenizer,
    unigram_tokenizer,
    word_piece_tokenizer,
)

# transformers 5.15 hides this class unless torchvision is installed, which it does not use.
tf.models.idefics3.Idefics3ImageProcessorPil = Idefics3ImageProcessorPil

WINDOW = 8

# Sizes are off every panel, group and vector width.
DECODER = {"hidden_size": 40, "intermediate_size": 72, "max_position_embeddings": 512}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TOWER = {"hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "patch_size": 4}
LLAMA = DECODER | {"vocab_size": 333, "num_hidden_layers": 2, "pad_token_id": 0}
LLAMA |= {"bos_token_id": 1, "eos_token_id": 2}
GEMMA = DECODER | {
    "vocab_size": 385,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "query_pre_attn_scalar": 21,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    },
}
# Widths with no padding, so that a budget of few bits can be met; and a head that is screened.
WHOLE_GROUPS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
LARGE_HEAD = WHOLE_GROUPS | {"vocab_size": 20_000}


def llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA | changes)), byte_level_tokenizer()


def gemma3_text(**changes):
    return tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**GEMMA | changes)), gemma_tokenizer()


def gemma3(side=3, **changes):
    """`side` squared is an image's tokens."""
    tokenizer = gemma_tokenizer()
    config = tf.Gemma3Config(
        text_config=GEMMA | changes,
        vision_config=TOWER | {"image_size": 8 * side, "vision_use_head": False},
        mm_tokens_per_image=side**2,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = tf.Gemma3ImageProcessorPil(size={"height": 8 * side, "width": 8 * side})
    processor = tf.Gemma3Processor(images, tokenizer, GEMMA_TEMPLATE, image_seq_length=side**2)
    return tf.Gemma3ForConditionalGeneration(config), processor


def idefics3(**changes):
    config = tf.Idefics3Config(
        text_config=LLAMA | changes,
        vision_config=TOWER | {"image_size": 24},
        scale_factor=2,
        image_token_id=3,
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    processor = tf.Idefics3Processor(
        Idefics3ImageProcessorPil(**sizes),
        byte_level_tokenizer(),
        image_seq_len=9,
        chat_template=PLAIN_TEMPLATE,
    )
    return tf.Idefics3ForConditionalGeneration(config), processor


def decoder(name, head="ForCausalLM", **sizes):
    def make(**changes):
        config = getattr(tf, f"{name}Config")(**LLAMA | sizes | changes)
        return getattr(tf, name + head)(config), byte_level_tokenizer()

    return make


OPT = {"ffn_dim": 72, "word_embed_proj_dim": 40, "num_key_value_heads": 4}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GRIDS = [[24, 48], [48, 24], [48, 48], [72, 24], [24, 72]]


def llava_next(tower="clip", layers=-2, **changes):
    strategy = "default" if tower == "clip" else "full"
    config = tf.LlavaNextConfig(
        text_config=LLAMA | {"model_type": "mistral", "sliding_window": None} | changes,
        vision_config=TOWER
        | {"model_type": f"{tower}_vision_model", "image_size": 24, "vision_use_head": False},
        image_token_index=3,
        image_grid_pinpoints=GRIDS,
        vision_feature_layer=layers,
        vision_feature_select_strategy=strategy,
    )
    sizes = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
    processor = tf.LlavaNextProcessor(
        tf.LlavaNextImageProcessorPil(image_grid_pinpoints=GRIDS, **sizes),
        byte_level_tokenizer(),
        patch_size=4,
        vision_feature_select_strategy=strategy,
        num_additional_image_tokens=int(tower == "clip"),
        chat_template=PLAIN_TEMPLATE,
    )
    return tf.LlavaNextForConditionalGeneration(config), processor


def blip2(**changes):
    config = tf.Blip2Config(
        text_config=LLAMA | OPT | {"model_type": "opt"} | changes,
        vision_config=TOWER | {"image_size": 24, "num_channels": 3},
        qformer_config=TOWER | {"hidden_size": 20, "num_hidden_layers": 3},
        num_query_tokens=6,
        image_token_index=3,
    )
    images = tf.BlipImageProcessorPil(size={"height": 24, "width": 24})
    processor = tf.Blip2Processor(images, byte_level_tokenizer("<|im_start|> $A", None), 6)
    return tf.Blip2ForConditionalGeneration(config), processor


class Parts:
    """Saves a processor without its video part, which cannot be built without torchvision."""

    def __init__(self, images, tokenizer, **settings):
        self.images, self.tokenizer, self.settings = images, tokenizer, settings

    def save_pretrained(self, folder):
        self.images.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.settings:
            amend(folder / "processor_config.json", **self.settings)


def smolvlm(**changes):
    config = tf.SmolVLMConfig(
        text_config=LLAMA | changes,
        vision_config=TOWER | {"image_size": 24},
        scale_factor=2,
        image_token_id=3,
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    # In optimum-rbln's transformers its own class needs torchvision.
    is_missing = getattr(tf.SmolVLMImageProcessorPil, "is_dummy", False)
    images = Idefics3ImageProcessorPil if is_missing else tf.SmolVLMImageProcessorPil
    parts = Parts(images(**sizes), byte_level_tokenizer(), image_seq_len=9)
    return tf.SmolVLMForConditionalGeneration(config), parts


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 38,
    **rope(partial_rotary_factor=0.5, mrope_section=[3, 2, 1], mrope_interleaved=True),
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 30}
QWEN3_VL = {"num_hidden_layers": 3, "head_dim": 12, **rope(mrope_section=[3, 2, 1])}
QWEN_TOWER = {"depth": 3, "hidden_size": 24, "intermediate_size": 44, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 3, "out_hidden_size": 40}
DEEPSTACK = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}


def qwen_vl(name, text, tower):
    def make(**changes):
        tokenizer = qwen_vl_tokenizer()
        config = getattr(tf, f"{name}Config")(
            text_config=LLAMA | text | changes,
            vision_config=QWEN_TOWER | tower,
            vision_start_token_id=330,
            image_token_id=331,
            vision_end_token_id=332,
        )
        size = {"shortest_edge": 4 * 36, "longest_edge": 40 * 36}
        images = tf.Qwen2VLImageProcessorPil(size=size, patch_size=3)
        return getattr(tf, f"{name}ForConditionalGeneration")(config), Parts(images, tokenizer)

    return make


def qwen3_5_text(name="Qwen3_5", sizes=QWEN3_5, **changes):
    config = getattr(tf, f"{name}TextConfig")(**LLAMA | sizes | changes)
    return getattr(tf, f"{name}ForCausalLM")(config), byte_level_tokenizer()


GEMMA4 = DECODER | {
    "vocab_size": 386,
    "head_dim": 12,
    "global_head_dim": 24,
    "num_hidden_layers": 3,
}
GEMMA4 |= {"sliding_window": WINDOW, "final_logit_softcapping": 5.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
    ],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 386,
}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"use_bidirectional_attention": "vision", "num_hidden_layers": 4}
GEMMA4_LARGE |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_MOE = GEMMA4_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
GEMMA4_MOE |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22}
GEMMA4_TOWER = TOWER | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 150}
GEMMA4_TOWER |= {"num_key_value_heads": 2, "head_dim": 12}
UNIFIED_TOWER = {"patch_size": 2, "pooling_kernel_size": 2, "mm_posemb_size": 150}
UNIFIED_TOWER |= {"mm_embed_dim": 28, "output_proj_dims": 28}


def gemma4(text, tower, name="Gemma4", **changes):
    tokenizer = gemma4_tokenizer()
    config = getattr(tf, f"{name}Config")(
        text_config=GEMMA4 | text | changes,
        vision_config=tower,
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        image_token_id=tokenizer.image_token_id,
    )
    model = getattr(tf, f"{name}ForConditionalGeneration")(config)
    generator = torch.Generator().manual_seed(0)
    for path, buffer in model.named_buffers():  # these are saved, but are not parameters
        size = 0.5 + torch.rand(buffer.shape, generator=generator)
        if path.endswith(("_min", "_max")):
            buffer.copy_(2 * size if path.endswith("_max") else -2 * size)
        elif path.endswith(("layer_scalar", "std_bias", "std_scale")):
            buffer.copy_(size)
    images = tf.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    return model, Parts(images, tokenizer)


def gemma4_text(**changes):
    config = tf.Gemma4TextConfig(**GEMMA4 | GEMMA4_SMALL | changes)
    return tf.Gemma4ForCausalLM(config), gemma_tokenizer()


def bert(head, **changes):
    config = tf.BertConfig(**DECODER | {"vocab_size": 333, "num_hidden_layers": 2} | changes)
    return getattr(tf, f"Bert{head}")(config), word_piece_tokenizer()


LABELS = {
    "ForSequenceClassification": ["sad", "calm", "glad"],
    "ForTokenClassification": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
}


def encoder(name, head, labels=None, **changes):
    sizes = DECODER | {"vocab_size": 333, "num_hidden_layers": 2, "pad_token_id": 1}
    tokenizer = {"XLMRoberta": unigram_tokenizer, "Bert": word_piece_tokenizer}.get(name)
    if name == "DistilBert":
        sizes = {"vocab_size": 333, "dim": 40, "hidden_dim": 72, "n_heads": 4, "n_layers": 2}
        tokenizer = word_piece_tokenizer
    elif name == "ModernBert":
        sizes |= {"num_hidden_layers": 4, "local_attention": WINDOW, "local_rope_theta": 100.0}
        sizes |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    if labels == ["score"]:
        sizes["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    if labels := labels or LABELS.get(head):
        sizes["id2label"] = dict(enumerate(labels))
    config = getattr(tf, f"{name}Config")(**sizes | changes)
    return getattr(tf, name + head)(config), (tokenizer or roberta_tokenizer)()


def embedding_gemma(**changes):
    config = tf.Gemma3TextConfig(**GEMMA | {"use_bidirectional_attention": True} | changes)
    return tf.Gemma3TextModel(config), gemma_tokenizer()


def bart(head, **changes):
    halves = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 72}
    halves |= {"decoder_layers": 3, "decoder_attention_heads": 4, "decoder_ffn_dim": 56}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 333}
    config = tf.BartConfig(
        **halves
        | tokens
        | {"d_model": 40, "max_position_embeddings": 512, "scale_embedding": True}
        | changes
    )
    model = getattr(tf, f"Bart{head}")(config)
    if head != "Model":
        model.final_logits_bias.copy_(torch.linspace(0.5, -0.5, 333))
        model.final_logits_bias[0, 2] = 2  # so that summaries end
        model.generation_config.update(**SEARCH)
    return model, byte_level_tokenizer("<|im_start|> $A <|im_end|>", None)


SEARCH = {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 6, "max_length": 20}
SEARCH |= {"forced_bos_token_id": 1, "length_penalty": 2.0, "early_stopping": True}
SQUARE = TOWER | {"image_size": 24, "projection_dim": 18}
CROP = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}


def clip(name, **changes):
    text = LLAMA | {"projection_dim": 18} | changes
    tokenizer = byte_level_tokenizer("<|im_start|> $A <|im_end|>", None)
    images = tf.CLIPImageProcessorPil(**CROP)
    config, processor = {
        "M": (
            tf.CLIPConfig(text_config=text, vision_config=SQUARE, projection_dim=18),
            tf.CLIPProcessor(images, tokenizer),
        ),
        "T": (tf.CLIPTextConfig(**text), tokenizer),
        "V": (tf.CLIPVisionConfig(**SQUARE), images),
    }[name[0]]
    return getattr(tf, f"CLIP{name}")(config), processor


def siglip(**changes):
    images = tf.SiglipImageProcessorPil(size={"height": 24, "width": 24})
    return tf.SiglipVisionModel(tf.SiglipVisionConfig(**SQUARE | changes)), images


DINOV2 = TOWER | {"image_size": 20, "num_hidden_layers": 4, "mlp_ratio": 2}


def dinov2():
    return tf.Dinov2Model(tf.Dinov2Config(**DINOV2)), tf.BitImageProcessorPil(**CROP)


def depth_anything(**changes):
    backbone = tf.Dinov2Config(**DINOV2, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 24, "neck_hidden_sizes": [6, 10, 14, 18], "patch_size": 4}
    sizes |= {"fusion_hidden_size": 12, "head_hidden_size": 7}
    config = tf.DepthAnythingConfig(backbone_config=backbone, **sizes | changes)
    images = tf.DPTImageProcessorPil(size={"height": 20, "width": 28}, ensure_multiple_of=4)
    return tf.DepthAnythingForDepthEstimation(config), images


def colpali(**changes):
    tokenizer, images = (
        gemma_tokenizer(),
        tf.SiglipImageProcessorPil(size={"height": 24, "width": 24}),
    )
    images.image_seq_length = 36
    vlm = tf.PaliGemmaConfig(
        text_config=LLAMA | {"model_type": "gemma", "vocab_size": 385, "head_dim": 16} | changes,
        vision_config=SQUARE
        | {"model_type": "siglip_vision_model", "vision_use_head": False, "num_image_tokens": 36},
        image_token_index=tokenizer.image_token_id,
        vocab_size=385,
        projection_dim=40,
    )
    model = tf.ColPaliForRetrieval(tf.ColPaliConfig(vlm_config=vlm, embedding_dim=14))
    return model, tf.ColPaliProcessor(images, tokenizer)


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
LONG_ROPE = rope(
    "longrope",
    partial_rotary_factor=0.5,
    short_factor=[1.0, 1.1, 1.3],
    long_factor=[1.2, 3.0, 7.0],
    original_max_position_embeddings=64,
)
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.2, "logits_scaling": 2.0}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 12, "swiglu_limit": 0.2}
# The families whose images keep their own shape.
ANY_SHAPE = {
    "qwen2_5_vl": qwen_vl(
        "Qwen2_5_VL",
        rope(mrope_section=[1, 2, 2]),
        {"window_size": 12, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": qwen_vl("Qwen3VL", QWEN3_VL, DEEPSTACK),
    "qwen3_vl_moe": qwen_vl("Qwen3VLMoe", QWEN3_VL | EXPERTS, DEEPSTACK),
    "qwen3_5": qwen_vl("Qwen3_5", QWEN3_5, {"num_position_embeddings": 25}),
    "qwen3_5_moe": qwen_vl("Qwen3_5Moe", QWEN3_5_MOE, {"num_position_embeddings": 25}),
    "gemma4": functools.partial(gemma4, GEMMA4_SMALL, GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4_moe": functools.partial(gemma4, GEMMA4_MOE, GEMMA4_TOWER | {"standardize": True}),
    "gemma4_unified": functools.partial(
        gemma4, GEMMA4_LARGE, UNIFIED_TOWER, "Gemma4Unified", sliding_window=75
    ),
}
FAMILIES = {
    "llama": llama,
    "llama3": functools.partial(
        llama,
        rope_parameters=LLAMA3_ROPE,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
    ),
    "gemma3_text": functools.partial(gemma3_text, final_logit_softcapping=5.0),
    "gemma3": gemma3,
    "idefics3": idefics3,
    "mistral": decoder("Mistral", sliding_window=WINDOW, head_dim=12),
    "qwen2": decoder("Qwen2", use_sliding_window=True, **SLIDING),
    "qwen3": decoder("Qwen3", head_dim=12),
    "gemma": decoder("Gemma", head_dim=12),
    "gemma2": decoder(
        "Gemma2",
        head_dim=12,
        query_pre_attn_scalar=5,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=5.0,
        **SLIDING,
    ),
    "opt": decoder("OPT", **OPT),
    "opt_350m": decoder("OPT", **OPT | {"word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    "llava_next": llava_next,
    "llava_next_siglip": functools.partial(llava_next, "siglip", [0, -1]),
    "blip2": blip2,
    "smolvlm": smolvlm,
    "llama_yarn": functools.partial(llama, **YARN),
    "llama_dynamic": functools.partial(llama, **rope("dynamic", factor=2.0)),
    "phi3": decoder("Phi3", hidden_size=48, original_max_position_embeddings=64, **LONG_ROPE),
    "smollm3": decoder("SmolLM3", num_hidden_layers=3, no_rope_layers=[1, 0, 1]),
    "granite": decoder("Granite", **GRANITE),
    "mixtral": decoder("Mixtral", num_local_experts=5, sliding_window=WINDOW),
    "qwen3_moe": decoder("Qwen3Moe", **EXPERTS, num_hidden_layers=3, mlp_only_layers=[1]),
    "gpt_oss": decoder("GptOss", **GPT_OSS, **SLIDING, **YARN),
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe_text": functools.partial(qwen3_5_text, "Qwen3_5Moe", QWEN3_5_MOE),
    "gemma4_text": gemma4_text,
    **ANY_SHAPE,
}
VISION_FAMILIES = ["gemma3", "idefics3", "llava_next", "llava_next_siglip", "blip2", "smolvlm"]
VISION_FAMILIES += ANY_SHAPE
ENCODER_HEADS = {
    "embed": ("Model",),
    "masked": ("ForMaskedLM",),
    "answering": ("ForQuestionAnswering",),
    "classifier": ("ForSequenceClassification",),
    "reranker": ("ForSequenceClassification", ["score"]),
    "tagger": ("ForTokenClassification",),
}
ENCODERS = {
    f"{name.lower()}_{kind}": functools.partial(encoder, name, *head)
    for name in ("Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet", "ModernBert")
    for kind, head in ENCODER_HEADS.items()
    if name != "Bert" or kind in ("classifier", "reranker", "tagger")
}
BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
ENCODERS |= {
    "modernbert_mean": functools.partial(
        ENCODERS["modernbert_classifier"], classifier_pooling="mean", **BIASES
    ),
    **{
        f"{name}_untied": functools.partial(ENCODERS[f"{name}_masked"], tie_word_embeddings=False)
        for name in ("roberta", "distilbert", "modernbert")
    },
    "embedding_gemma": embedding_gemma,
}
# The families that do not chat.
OTHERS = {
    **{name: ENCODERS[name] for name in ("bert_reranker", "bert_tagger", "distilbert_classifier")},
    "bert": functools.partial(bert, "Model"),
    "bert_masked": functools.partial(bert, "ForMaskedLM"),
    "bert_untied": functools.partial(bert, "ForMaskedLM", tie_word_embeddings=False),
    "bert_answering": functools.partial(bert, "ForQuestionAnswering"),
    "bart": functools.partial(bart, "ForConditionalGeneration"),
    "bart_bare": functools.partial(bart, "Model"),
    "clip": functools.partial(clip, "Model"),
    "clip_text": functools.partial(clip, "TextModel"),
    "clip_text_projected": functools.partial(clip, "TextModelWithProjection", eos_token_id=5),
    "clip_vision": functools.partial(clip, "VisionModel"),
    "clip_vision_projected": functools.partial(clip, "VisionModelWithProjection"),
    "siglip": siglip,
    "siglip_headless": functools.partial(siglip, vision_use_head=False),
    "dinov2": dinov2,
    "colpali": colpali,
    "depth_anything": depth_anything,
    "depth_metric": functools.partial(depth_anything, depth_estimation_type="metric", max_depth=20),
    "llama_bare": decoder("Llama", "Model"),
    "mistral_bare": decoder("Mistral", "Model", sliding_window=WINDOW),
    "qwen2_bare": decoder("Qwen2", "Model"),
    "qwen3_bare": decoder("Qwen3", "Model", head_dim=12),
    "gemma_bare": decoder("Gemma", "Model", head_dim=12),
    "gemma2_bare": decoder("Gemma2", "Model", head_dim=12, attn_logit_softcapping=2.0, **SLIDING),
    "opt_bare": decoder("OPT", "Model", **OPT),
}


@torch.no_grad()
def randomize(parameters, seed=0, gain=1.0):
    """Every tensor, norms and biases too: zeros and ones would hide a fault."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in parameters:
        noise = torch.randn(tensor.shape, generator=generator)
        if ".experts." in name and tensor.ndim == 3:  # a stack of matrices
            tensor.copy_(noise * gain * tensor.shape[-1] ** -0.5)
        elif name.endswith("A_log"):  # slow decays, so that a state remembers far back
            tensor.copy_(noise - 3)
        elif tensor.ndim > 1:
            tensor.copy_(noise * gain * tensor[0].numel() ** -0.5)
        else:
            tensor.add_(noise * (0.1 if name.endswith("bias") else 0.3))


def save(family, folder, shard_size="1GB", **changes):
    torch.manual_seed(0)  # some vectors start out random, and `randomize` only adds to them
    model, processor = (FAMILIES | OTHERS | ENCODERS)[family](**changes)
    randomize(model.named_parameters())
    for name, tensor in model.named_parameters() if family.startswith("gemma4") else ():
        if name.endswith("q_norm.weight"):  # its scores are scaled by this alone
            tensor.data *= len(tensor) ** -0.5
    if family.endswith("reranker"):  # or every document would score much the same
        [*model.classifier.parameters()][-2].data *= 4
    if family.startswith("qwen") and family in ANY_SHAPE:  # so that no reply has an image token
        model.lm_head.weight.data[model.config.image_token_id] = 0
    if family.startswith(("gemma3", "gemma4")):
        model.generation_config.eos_token_id = [1, GEMMA_SPECIALS.index("<end_of_turn>")]
    model.save_pretrained(folder, max_shard_size=shard_size)
    processor.save_pretrained(folder)
    return folder


def save_adapter(checkpoint, folder, seed=1, safe_serialization=True, **options):
    import peft

    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(load_reference(checkpoint), peft.LoraConfig(**options))
    matrices = [(name, tensor) for name, tensor in model.named_parameters() if "lora_" in name]
    randomize(matrices, seed, gain=0.4)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return folder


def load_reference(checkpoint, adapter=None):
    architecture = json.loads((checkpoint / "config.json").read_text())["architectures"][0]
    kind = getattr(tf, architecture)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = kind.from_pretrained(checkpoint, dtype=torch.float32, **eager)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def image(seed=0, width=37, height=29):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def token_ids(count, seed=0):
    """Ids that every tiny model has, none of them a control token."""
    return np.random.default_rng(seed).integers(10, 330, count).tolist()


def amend(path, **changes):
    """Changes some keys of a JSON file, which need not exist."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | changes))
