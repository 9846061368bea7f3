"""The list of model families. Choosing one does not import torch; building it does."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rbln_cli.errors import RecipeError
from rbln_cli.models.decoders import DECODERS

if TYPE_CHECKING:
    from rbln_cli.models.family import TorchModel


class Family(NamedTuple):
    model_type: str
    architecture: str  # the transformers class that we match
    task: str
    builder: Callable[[Any, "Family"], "TorchModel"]
    causal: bool | None = True  # the `is_causal` that config.json may state; None if parts differ

    def build(self, config: Any) -> "TorchModel":
        """The model for a transformers config, with its parameters on the meta device."""
        return self.builder(config, self)


def _language_model(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import language_model

    return language_model.build(config, family.task)


def _gemma3(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import gemma3

    return gemma3.build(config)


def _idefics3(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import idefics3

    return idefics3.build(config)


def _llava_next(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import llava_next

    return llava_next.build(config)


def _blip2(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import blip2

    return blip2.build(config)


def _colpali(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import colpali

    return colpali.build(config)


def _clip(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import clip

    return clip.build(config, family.architecture)


def _siglip(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import siglip

    return siglip.build(config)


def _dinov2(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import dinov2

    return dinov2.build(config)


def _bert(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import bert

    return bert.build(config, family.task)


def _bart(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import bart

    return bart.build(config, family.task)


def _depth(config: Any, family: Family) -> "TorchModel":
    from rbln_cli.models import depth_anything

    return depth_anything.build(config)


FAMILIES = [
    *(
        Family(model_type, decoder.architecture(task), task, _language_model)
        for model_type, decoder in DECODERS.items()
        for task in decoder.tasks
    ),
    Family("gemma3", "Gemma3ForConditionalGeneration", "chat", _gemma3),
    Family("idefics3", "Idefics3ForConditionalGeneration", "chat", _idefics3),
    Family("llava_next", "LlavaNextForConditionalGeneration", "chat", _llava_next),
    Family("blip-2", "Blip2ForConditionalGeneration", "chat", _blip2),
    Family("colpali", "ColPaliForRetrieval", "retrieve", _colpali),
    Family("clip", "CLIPModel", "classify", _clip, causal=None),
    Family("clip", "CLIPModel", "embed", _clip, causal=None),
    Family("clip_text_model", "CLIPTextModel", "embed", _clip),
    Family("clip_text_model", "CLIPTextModelWithProjection", "embed", _clip),
    Family("clip_vision_model", "CLIPVisionModel", "embed", _clip, causal=False),
    Family("clip_vision_model", "CLIPVisionModelWithProjection", "embed", _clip, causal=False),
    Family("siglip", "SiglipVisionModel", "embed", _siglip, causal=False),
    Family("siglip_vision_model", "SiglipVisionModel", "embed", _siglip, causal=False),
    Family("dinov2", "Dinov2Model", "embed", _dinov2, causal=False),
    Family("bert", "BertModel", "embed", _bert, causal=False),
    Family("bert", "BertForMaskedLM", "fill-mask", _bert, causal=False),
    Family("bert", "BertForQuestionAnswering", "answer", _bert, causal=False),
    Family("bart", "BartForConditionalGeneration", "summarize", _bart, causal=None),
    Family("bart", "BartModel", "embed", _bart, causal=None),
    Family("depth_anything", "DepthAnythingForDepthEstimation", "depth", _depth, causal=False),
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


def find_family(
    model_type: object, architectures: Sequence[str] | None, task: str | None
) -> Family:
    """By default, the task is that of the class that a checkpoint declares."""
    declared, related = _matching(model_type, architectures), _matching(model_type, None)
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
    supported = ", ".join(dict.fromkeys(family.architecture for family in FAMILIES))
    raise RecipeError(f"the architecture {name} is not supported; these are: {supported}")
