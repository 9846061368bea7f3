"""Model families, in PyTorch over a small op set. Choosing one does not load torch."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from rbln_cli.errors import RecipeError

if TYPE_CHECKING:
    from rbln_cli.models.family import TorchModel


class Family(NamedTuple):
    model_type: str
    architecture: str  # the transformers class that we match
    task: str
    builder: (
        str  # a function from a config, and a tower's size if one is asked for, to a TorchModel
    )

    def build(self, config: Any, size: tuple[int, int] | None = None) -> "TorchModel":
        """The model, with its parameters on the meta device."""
        module, function = self.builder.split(".")
        return getattr(import_module(f"{__name__}.{module}"), function)(config, size)


_DECODERS = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_DECODERS |= {"gemma": "Gemma", "gemma2": "Gemma2", "opt": "OPT"}
_ROWS = [
    *(
        (kind, f"{name}ForCausalLM", "chat", "decoders.with_head")
        for kind, name in _DECODERS.items()
    ),
    *((kind, f"{name}Model", "embed", "decoders.headless") for kind, name in _DECODERS.items()),
    ("gemma3_text", "Gemma3ForCausalLM", "chat", "decoders.with_head"),
    ("gemma3", "Gemma3ForConditionalGeneration", "chat", "gemma3.multimodal"),
    ("idefics3", "Idefics3ForConditionalGeneration", "chat", "idefics3.multimodal"),
    ("llava_next", "LlavaNextForConditionalGeneration", "chat", "llava_next.multimodal"),
    ("blip-2", "Blip2ForConditionalGeneration", "chat", "blip2.multimodal"),
    ("colpali", "ColPaliForRetrieval", "retrieve", "colpali.retriever"),
    ("clip", "CLIPModel", "classify", "clip.both"),
    ("clip", "CLIPModel", "embed", "clip.both"),
    ("clip_text_model", "CLIPTextModel", "embed", "clip.text"),
    ("clip_text_model", "CLIPTextModelWithProjection", "embed", "clip.projected_text"),
    ("clip_vision_model", "CLIPVisionModel", "embed", "clip.vision"),
    ("clip_vision_model", "CLIPVisionModelWithProjection", "embed", "clip.projected_vision"),
    ("siglip", "SiglipVisionModel", "embed", "siglip.vision"),
    ("siglip_vision_model", "SiglipVisionModel", "embed", "siglip.vision"),
    ("dinov2", "Dinov2Model", "embed", "dinov2.vision"),
    ("bert", "BertModel", "embed", "bert.bare"),
    ("bert", "BertForMaskedLM", "fill-mask", "bert.masked"),
    ("bert", "BertForQuestionAnswering", "answer", "bert.answering"),
    ("bart", "BartForConditionalGeneration", "summarize", "bart.summarizer"),
    ("bart", "BartModel", "embed", "bart.bare"),
    ("depth_anything", "DepthAnythingForDepthEstimation", "depth", "depth_anything.estimator"),
]
FAMILIES = [Family(*row) for row in _ROWS]
# Classes whose checkpoints hold one of ours.
_HOLDERS = {"SiglipModel": "SiglipVisionModel", "BertForPreTraining": "BertForMaskedLM"}


def _declared(related: list[Family], declared: Sequence[str] | None) -> list[Family]:
    """Trainers rename a class, as in FSDPLlamaForCausalLM, and the Auto classes do not mind."""
    names = [_HOLDERS.get(name, name).lower() for name in declared or ()]
    exact = [family for family in related if not names or family.architecture.lower() in names]
    return exact or [
        family for family in related if any(name.endswith(_ending(family)) for name in names)
    ]


def _ending(family: Family) -> str:
    _, has_head, head = family.architecture.partition("For")
    return (f"For{head}" if has_head else family.architecture).lower()


def has_unsupported_head(model_type: object, declared: Sequence[str] | None) -> bool:
    return not _declared([f for f in FAMILIES if f.model_type == model_type], declared)


def find_family(model_type: object, declared: Sequence[str] | None, task: str | None) -> Family:
    """By default, the task is that of the class that a checkpoint declares."""
    related = [family for family in FAMILIES if family.model_type == model_type]
    own = _declared(related, declared)
    choices = [family for family in own + related if family.task == task] if task else own
    if choices:
        return choices[0]
    named = f"{declared[0]} (model_type {model_type})" if declared else str(model_type)
    if own:
        tasks = {family.task for family in own} | {f.task for f in related if f.task == "embed"}
        raise RecipeError(
            f"{named} cannot do the task {task}; set the recipe's task to "
            f"{' or '.join(sorted(tasks))}"
        )
    if related:
        raise RecipeError(
            f"{named} has a head that is not supported, and no other task would give what it was "
            "trained to give; run it with transformers"
        )
    supported = ", ".join(dict.fromkeys(family.architecture for family in FAMILIES))
    raise RecipeError(f"the architecture {named} is not supported; these are: {supported}")
