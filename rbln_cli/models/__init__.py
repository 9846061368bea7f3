"""The list of model families. Choosing one does not import torch; building it does."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any, NamedTuple

from rbln_cli.errors import RecipeError
from rbln_cli.models.decoders import DECODERS

if TYPE_CHECKING:
    from rbln_cli.models.family import TorchModel


class Family(NamedTuple):
    model_type: str
    architecture: str  # the class of transformers or diffusers that we match
    task: str
    causal: bool | None = True  # the `is_causal` that config.json may state; None if parts differ

    def build(self, config: Any) -> "TorchModel":
        """The model for a transformers config, with its parameters on the meta device."""
        match self.model_type:
            case "gemma3":
                from rbln_cli.models.gemma3 import build
            case "gemma4" | "gemma4_text" | "gemma4_unified" | "gemma4_unified_text":
                from rbln_cli.models.gemma4 import build
            case "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe":
                from rbln_cli.models.qwen_vl import build
            case "idefics3" | "smolvlm":
                from rbln_cli.models.idefics3 import build
            case "llava_next":
                from rbln_cli.models.llava_next import build
            case "blip-2":
                from rbln_cli.models.blip2 import build
            case "colpali":
                from rbln_cli.models.colpali import build
            case "clip" | "clip_text_model" | "clip_vision_model":
                from rbln_cli.models.clip import build
            case "siglip" | "siglip_vision_model":
                from rbln_cli.models.siglip import build
            case "dinov2":
                from rbln_cli.models.dinov2 import build
            case "bert" | "roberta" | "xlm-roberta" | "distilbert" | "mpnet":
                from rbln_cli.models.bert import build
            case "modernbert":
                from rbln_cli.models.modernbert import build
            case "bart":
                from rbln_cli.models.bart import build
            case "depth_anything":
                from rbln_cli.models.depth_anything import build
            case "stable-diffusion":
                from rbln_cli.models.diffusion.pipeline import build
            case _:
                assert self.model_type in DECODERS, f"Family.build has no case for {self}"
                from rbln_cli.models.language_model import build
        return build(config, self)


# By model_type, the start of transformers' class names; and by task, their end.
ENCODERS = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "distilbert": "DistilBert",
    "mpnet": "MPNet",
    "modernbert": "ModernBert",
}
_HEADS = {
    "embed": "Model",
    "fill-mask": "ForMaskedLM",
    "answer": "ForQuestionAnswering",
    "classify": "ForSequenceClassification",
    "rerank": "ForSequenceClassification",
    "tag": "ForTokenClassification",
}
FAMILIES = [
    *(
        Family(model_type, decoder.architecture(task), task)
        for model_type, decoder in DECODERS.items()
        for task in decoder.tasks
    ),
    Family("gemma3", "Gemma3ForConditionalGeneration", "chat"),
    Family("gemma4", "Gemma4ForConditionalGeneration", "chat"),
    Family("gemma4_text", "Gemma4ForCausalLM", "chat"),
    Family("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "chat"),
    Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", "chat"),
    Family("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "chat"),
    Family("qwen3_vl", "Qwen3VLForConditionalGeneration", "chat"),
    Family("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", "chat"),
    Family("qwen3_5", "Qwen3_5ForConditionalGeneration", "chat"),
    Family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "chat"),
    Family("smolvlm", "SmolVLMForConditionalGeneration", "chat"),
    Family("idefics3", "Idefics3ForConditionalGeneration", "chat"),
    Family("llava_next", "LlavaNextForConditionalGeneration", "chat"),
    Family("blip-2", "Blip2ForConditionalGeneration", "chat"),
    Family("colpali", "ColPaliForRetrieval", "retrieve"),
    Family("clip", "CLIPModel", "classify", causal=None),
    Family("clip", "CLIPModel", "embed", causal=None),
    Family("clip_text_model", "CLIPTextModel", "embed"),
    Family("clip_text_model", "CLIPTextModelWithProjection", "embed"),
    Family("clip_vision_model", "CLIPVisionModel", "embed", causal=False),
    Family("clip_vision_model", "CLIPVisionModelWithProjection", "embed", causal=False),
    Family("siglip", "SiglipVisionModel", "embed", causal=False),
    Family("siglip_vision_model", "SiglipVisionModel", "embed", causal=False),
    Family("dinov2", "Dinov2Model", "embed", causal=False),
    *(
        Family(model_type, start + end, task, causal=False)
        for model_type, start in ENCODERS.items()
        for task, end in _HEADS.items()
    ),
    Family("gemma3_text", "Gemma3TextModel", "embed"),
    Family("bart", "BartForConditionalGeneration", "summarize", causal=None),
    Family("bart", "BartModel", "embed", causal=None),
    Family("depth_anything", "DepthAnythingForDepthEstimation", "depth", causal=False),
]
PIPELINES = [
    Family("stable-diffusion", f"{name}Pipeline", "text-to-image")
    for name in ("StableDiffusion", "StableDiffusionXL", "LatentConsistencyModel")
]
# A checkpoint of the first class contains the second.
_CONTAINS = {"SiglipModel": "SiglipVisionModel", "BertForPreTraining": "BertForMaskedLM"}


def _matching(model_type: object, architectures: Sequence[str] | None) -> list[Family]:
    """The families of the classes that a config.json declares; if it declares none, of its type."""
    related = [family for family in FAMILIES if family.model_type == model_type]
    if not architectures:
        return related
    names = [_CONTAINS.get(name, name).lower() for name in architectures]
    if exact := [family for family in related if family.architecture.lower() in names]:
        return exact
    # Trainers rename a class, as in FSDPLlamaForCausalLM, and the Auto classes accept that.
    return [family for family in related if any(name.endswith(_suffix(family)) for name in names)]


def _suffix(family: Family) -> str:
    _, has_head, head = family.architecture.partition("For")
    return (f"For{head}" if has_head else family.architecture).lower()


def has_unsupported_head(model_type: object, architectures: Sequence[str] | None) -> bool:
    return not _matching(model_type, architectures)


def _has_classifier(family: Family) -> bool:
    name = family.architecture
    return name.endswith("Classification") or name == "ModernBertForQuestionAnswering"


def find_family(
    model_type: object, architectures: Sequence[str] | None, task: str | None
) -> Family:
    """By default, the task is that of the class that a checkpoint declares."""
    declared, related = _matching(model_type, architectures), _matching(model_type, None)
    if any("For" in name for name in architectures or ()):
        # Another head's `classifier` may fit by its name, and would give meaningless answers.
        related = [
            family for family in related if family in declared or not _has_classifier(family)
        ]
    choices = [family for family in declared + related if family.task == task] if task else declared
    if choices:
        return choices[0]
    name = f"{architectures[0]} (model_type {model_type})" if architectures else str(model_type)
    if declared:
        tasks = {family.task for family in related if family in declared or family.task == "embed"}
        raise RecipeError(
            f"{name} cannot do the task {task}; set the recipe's task to "
            f"{' or '.join(sorted(tasks))}"
        )
    if related:
        raise RecipeError(
            f"{name} has a head that is not supported, and no other task would give what it was "
            "trained to give; run it with transformers"
        )
    nearest = ", ".join(_nearest(architectures[0] if architectures else str(model_type)))
    raise RecipeError(
        f"the architecture {name} is not supported; the nearest that are supported are {nearest}, "
        "and docs/models.md lists them all"
    )


def _nearest(architecture: str, count: int = 3) -> list[str]:
    """The supported classes whose names are most alike. The maker's part counts above the head."""

    def split(name: str) -> tuple[str, str]:
        maker, _, head = name.removesuffix("Model").partition("For")
        return maker.lower(), head

    def likeness(other: str) -> float:
        (maker, head), (other_maker, other_head) = split(architecture[:100]), split(other)
        return SequenceMatcher(None, maker, other_maker).ratio() + 0.2 * (head == other_head)

    names = dict.fromkeys(family.architecture for family in FAMILIES)
    return sorted(names, key=likeness, reverse=True)[:count]
