"""The classes that optimum-rbln has, and what is particular to each. To add one, add its row.

A multimodal model has a row of its own, and its tower and language model are looked up by theirs.
"""

from dataclasses import dataclass, replace
from typing import Literal

USE_CPU = "use --target cpu"
HOST_TENSORS = "torch_artifacts.pth"


@dataclass(frozen=True)
class NpuFamily:
    name: str  # for messages
    task: str | None = None  # of a class with a head, for `inspect` on a folder with no manifest
    alternative: str | None = None  # what to do instead, if optimum-rbln has no such class
    separate: bool = False  # its modules are vendor folders that load alone, under our root
    host_files: tuple[str, ...] = ()  # tensors that the vendor saves beside the graphs
    root_switches: tuple[str, ...] = ()  # recipe keys that the root takes as well as its submodule
    # See compile/patches.py.
    patch: (
        Literal["head_bias", "tower_size", "image_tokens", "partial_rope", "patch_size"] | None
    ) = None

    # Language models.
    switches_adapters: bool = True  # otherwise its layers fail when given an adapter's id
    image_phase: bool = False  # it needs image_prefill, embeddings and a mask, even for text alone
    one_window: bool = False  # every layer gets the same sliding window
    scales_embeddings: bool = False  # the graph also scales rows that are not from its table
    image_buckets: bool = False  # image_prefill has sizes of its own, and a graph for each
    takes_mask: bool = True  # otherwise use_attention_mask fails, or is not causal
    takes_windows: bool = True
    plain_rope: bool = False  # it ignores any scaling of RoPE
    needs_mxfp4: bool = False  # it reads its experts in no other format
    expert_activation: str | None = None  # that of its experts, whatever the checkpoint says

    # Text encoders. See run/encoder.py.
    text_encoder: Literal["prefill", "masked", "unmasked"] = "prefill"
    max_inputs: int = 0  # how many of INPUT_NAMES model_input_names may list; 0 if they are fixed
    needs_token_types: bool = False
    projects_rows: bool = False  # the root's embedding_proj_layer gives the output `embeddings`
    outputs: tuple[str, ...] = ()  # the graph's first outputs

    # Towers. See run/towers.py.
    tower: Literal[
        "plain", "tile_axis", "layer_concat", "qformer", "depth", "patch_grid", "patch_positions"
    ] = "plain"
    square_images: bool = False
    layer_outputs: bool = False  # it takes output_hidden_states, and a tower all TOWER_SWITCHES


_LANGUAGE_MODELS = {
    "Llama": NpuFamily("Llama"),
    "Mistral": NpuFamily("Mistral", one_window=True),
    "Qwen2": NpuFamily("Qwen2"),
    "Qwen3": NpuFamily("Qwen3", switches_adapters=False),
    "OPT": NpuFamily("OPT", switches_adapters=False),
    "Gemma": NpuFamily("Gemma", scales_embeddings=True),
    "Gemma2": NpuFamily("Gemma 2", scales_embeddings=True),
    "Gemma3": NpuFamily("Gemma 3", switches_adapters=False, image_phase=True),
}
_CHAT = NpuFamily("", "chat", switches_adapters=False)
_QWEN_VL = replace(_CHAT, takes_windows=False, tower="patch_grid")
_QWEN3_VL = replace(_QWEN_VL, name="Qwen3-VL", takes_mask=False, expert_activation="silu")
_GEMMA4 = replace(
    _CHAT, name="Gemma 4", image_phase=True, image_buckets=True, expert_activation="gelu_tanh"
)
_PATCH_TOWERS = (
    "Qwen2_5_VisionTransformerPretrainedModel",
    *(f"{stem}VisionModel" for stem in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Gemma4")),
)
_BERT = NpuFamily("BERT", text_encoder="masked", max_inputs=4)
_ROBERTA = replace(_BERT, name="RoBERTa")
_ROBERTA_CLASSIFIER = replace(_ROBERTA, task="classify", outputs=("logits",))
_UNTYPED = replace(_BERT, max_inputs=2)
_BART = NpuFamily("BART", text_encoder="masked")
_CLIP = NpuFamily("CLIP", text_encoder="unmasked", layer_outputs=True)
# The chat models that optimum-rbln lacks, and what to do instead.
_ABSENT = {
    "SmolVLMForConditionalGeneration": f"{USE_CPU}, or the first SmolVLM, which is an Idefics3",
    "Phi3ForCausalLM": USE_CPU,
    "SmolLM3ForCausalLM": f"{USE_CPU}, or SmolLM2, which is a Llama",
    "GraniteForCausalLM": USE_CPU,
    "Qwen3_5MoeForCausalLM": f"{USE_CPU}, or a Qwen3.5 without experts",
    "Qwen3_5MoeForConditionalGeneration": f"{USE_CPU}, or a Qwen3.5 without experts",
    "Gemma4UnifiedForCausalLM": USE_CPU,
    "Gemma4UnifiedForConditionalGeneration": USE_CPU,
}

# By the name of transformers' class.
NPU_FAMILIES = {
    **{f"{stem}ForCausalLM": replace(row, task="chat") for stem, row in _LANGUAGE_MODELS.items()},
    **{f"{stem}Model": row for stem, row in _LANGUAGE_MODELS.items()},
    "MixtralForCausalLM": replace(_CHAT, name="Mixtral", expert_activation="silu"),
    "Qwen3MoeForCausalLM": replace(_CHAT, name="Qwen3-MoE", expert_activation="silu"),
    "GptOssForCausalLM": replace(_CHAT, name="gpt-oss", takes_mask=False, needs_mxfp4=True),
    "Qwen3_5ForCausalLM": replace(_CHAT, name="Qwen3.5", patch="partial_rope", plain_rope=True),
    "Qwen3_5ForConditionalGeneration": replace(_QWEN_VL, name="Qwen3.5", patch="partial_rope"),
    "Qwen2_5_VLForConditionalGeneration": replace(_QWEN_VL, name="Qwen2.5-VL", patch="patch_size"),
    "Qwen3VLForConditionalGeneration": _QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": _QWEN3_VL,
    "Gemma4ForCausalLM": _GEMMA4,
    "Gemma4ForConditionalGeneration": replace(_GEMMA4, tower="patch_positions"),
    **{name: NpuFamily(name, host_files=(HOST_TENSORS,)) for name in _PATCH_TOWERS},
    "Gemma3ForConditionalGeneration": NpuFamily("Gemma 3", "chat", image_phase=True),
    "Idefics3ForConditionalGeneration": NpuFamily("Idefics3", "chat", tower="tile_axis"),
    "Idefics3VisionTransformer": NpuFamily("Idefics3", host_files=(HOST_TENSORS,)),
    "LlavaNextForConditionalGeneration": NpuFamily(
        "LLaVA-NeXT", "chat", host_files=(HOST_TENSORS,), tower="layer_concat"
    ),
    "Blip2ForConditionalGeneration": NpuFamily(
        "BLIP-2",
        "chat",
        host_files=("query_tokens.pth",),
        patch="tower_size",
        tower="qformer",
        square_images=True,
    ),
    "ColPaliForRetrieval": NpuFamily(
        "ColPali",
        "retrieve",
        host_files=(HOST_TENSORS,),
        root_switches=("output_hidden_states",),
        patch="image_tokens",
        projects_rows=True,
    ),
    "PaliGemmaModel": NpuFamily("PaliGemma", host_files=(HOST_TENSORS,)),
    "PaliGemmaForConditionalGeneration": NpuFamily("PaliGemma", host_files=(HOST_TENSORS,)),
    # optimum-rbln lacks these encoder classes, except those that the rows below override.
    **{
        stem + head: NpuFamily(stem + head, task, alternative=USE_CPU)
        for stem in ("Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet", "ModernBert")
        for head, task in (
            ("Model", None),
            ("ForMaskedLM", "fill-mask"),
            ("ForQuestionAnswering", "answer"),
            ("ForSequenceClassification", "classify"),
            ("ForTokenClassification", "tag"),
        )
    },
    "Gemma3TextModel": NpuFamily("EmbeddingGemma", alternative=USE_CPU),
    "BertModel": replace(_BERT, outputs=("last_hidden_state",)),  # no target gives its pooler's
    "BertForMaskedLM": replace(_BERT, task="fill-mask", outputs=("logits",)),
    "BertForQuestionAnswering": replace(
        _BERT, task="answer", needs_token_types=True, outputs=("start_logits", "end_logits")
    ),
    "RobertaForMaskedLM": replace(_ROBERTA, task="fill-mask", outputs=("logits",)),
    "RobertaForSequenceClassification": _ROBERTA_CLASSIFIER,
    "XLMRobertaModel": replace(_ROBERTA, outputs=("last_hidden_state",)),
    "XLMRobertaForSequenceClassification": _ROBERTA_CLASSIFIER,
    "DistilBertForQuestionAnswering": replace(
        _UNTYPED, name="DistilBERT", task="answer", outputs=("start_logits", "end_logits")
    ),
    "ModernBertForMaskedLM": replace(
        _UNTYPED, name="ModernBERT", task="fill-mask", outputs=("logits",)
    ),
    "BartModel": replace(_BART, max_inputs=2, outputs=("last_hidden_state",)),
    "BartForConditionalGeneration": replace(_BART, task="summarize", patch="head_bias"),
    "CLIPModel": replace(_CLIP, separate=True),
    "CLIPTextModel": replace(_CLIP, outputs=("last_hidden_state", "pooler_output")),
    "CLIPTextModelWithProjection": replace(_CLIP, outputs=("text_embeds", "last_hidden_state")),
    "CLIPVisionModel": _CLIP,
    "CLIPVisionModelWithProjection": _CLIP,
    "SiglipVisionModel": NpuFamily("SigLIP", layer_outputs=True),
    "DepthAnythingForDepthEstimation": NpuFamily("Depth Anything", "depth", tower="depth"),
    "StableDiffusionPipeline": NpuFamily("Stable Diffusion", separate=True),
    "StableDiffusionXLPipeline": NpuFamily("Stable Diffusion XL", separate=True),
    "LatentConsistencyModelPipeline": NpuFamily(
        "LCM", alternative=f"fuse an LCM LoRA into a usual pipeline, or {USE_CPU}"
    ),
    "Dinov2Model": NpuFamily("DINOv2", alternative=f"{USE_CPU}, or embed with siglip.yaml"),
    **{name: NpuFamily(name, "chat", alternative=way_out) for name, way_out in _ABSENT.items()},
}


def npu_family(architecture: str) -> NpuFamily:
    """A class with no row is not compiled. As a submodule, it has nothing particular."""
    return NPU_FAMILIES.get(architecture) or NpuFamily(architecture, alternative=USE_CPU)


def vendor_task(architecture: str) -> str:
    """A class with no row gets the task of the first row with its head, such as ForMaskedLM."""
    endings = [(name, row.task) for name, row in NPU_FAMILIES.items() if row.task]
    endings += [(name[name.index("For") :], task) for name, task in endings]
    return next((task for ending, task in endings if architecture.endswith(ending)), "embed")
