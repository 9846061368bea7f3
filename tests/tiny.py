"""Tiny, seeded checkpoints with real tokenizers and processors, saved by transformers."""

import functools
import json

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from rbln_cli.verify.inputs import TEXT

# transformers 5.15 hides this class unless torchvision is installed, which it does not use.
tf.models.idefics3.Idefics3ImageProcessorPil = Idefics3ImageProcessorPil

WINDOW = 8
GEMMA_SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
GEMMA_SPECIALS += ["<start_of_image>", "<end_of_image>"]
GEMMA_TEMPLATE = """{{ bos_token }}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
{%- macro body(content) -%}
  {%- if content is string -%}{{ content | trim }}
  {%- else -%}{%- for part in content -%}
    {{ '<start_of_image>' if part.type == 'image' else part.text | trim }}
  {%- endfor -%}{%- endif -%}
{%- endmacro -%}
{%- for turn in turns -%}
  {%- if (turn.role == 'user') == loop.index is even -%}{{ raise_exception('roles must alternate') }}{%- endif -%}
  {{ '<start_of_turn>' ~ {'user': 'user', 'assistant': 'model'}[turn.role] ~ '\\n' }}
  {%- if loop.first and messages[0].role == 'system' -%}{{ body(messages[0].content) ~ '\\n\\n' }}{%- endif -%}
  {{ body(turn.content) ~ '<end_of_turn>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<start_of_turn>model\\n' }}{%- endif -%}"""  # noqa: E501
PLAIN_TEMPLATE = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}\
{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def gemma_tokenizer():
    """Byte fallback, and an image token that comes last, past the embedding table."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    learner.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=120, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = [*GEMMA_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([*GEMMA_SPECIALS, "<image_soft_token>"])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens={f"{name}_token": text for name, text in names.items()},
        chat_template=GEMMA_TEMPLATE,
    )


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<global-img>"]
    specials += ["<fake_token_around_image>", "<end_of_utterance>"]
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=PLAIN_TEMPLATE,
    )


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


def llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA | changes)), byte_level_tokenizer()


def gemma3_text(**changes):
    return tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**GEMMA | changes)), gemma_tokenizer()


def gemma3(side=3, **changes):
    """`side` squared is a picture's tokens."""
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


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64}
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
}
VISION_FAMILIES = ["gemma3", "idefics3"]


@torch.no_grad()
def randomize(parameters, seed=0, gain=1.0):
    """Every tensor, norms and biases too: zeros and ones would hide a fault."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in parameters:
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise * gain * tensor[0].numel() ** -0.5)
        else:
            tensor.add_(noise * (0.1 if name.endswith("bias") else 0.3))


def save(family, folder, shard_size="1GB", **changes):
    model, processor = FAMILIES[family](**changes)
    randomize(model.named_parameters())
    if family.startswith("gemma3"):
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
    model = kind.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def picture(seed=0, width=37, height=29):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def token_ids(count, seed=0):
    """Ids that every tiny model has, none of them a control token."""
    return np.random.default_rng(seed).integers(10, 330, count).tolist()
