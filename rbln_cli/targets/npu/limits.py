"""The models and options that optimum-rbln lacks, or computes otherwise than transformers does,
and that we cannot correct. A language model's sizes are left to `targets.npu.rules`."""

from collections.abc import Iterator, Sequence
from typing import Literal

from rbln_cli.compiler.encoder_settings import INPUT_NAMES
from rbln_cli.models.family import TorchModel
from rbln_cli.models.text import TextConfig
from rbln_cli.recipe.schema import Recipe

ELSEWHERE = "use --target cpu"
LanguageRole = Literal["decoder", "text"]


def class_of(model: TorchModel, role: str, architecture: str) -> str:
    return model.classes.get(role, architecture)


def language_role(model: TorchModel, architecture: str) -> LanguageRole | None:
    """The part that the vendor compiles with a prefill graph and a KV cache."""
    if not model.text:
        return "decoder" if model.decoder else None
    return None if architecture.startswith(("Bart", "Bert", "CLIP")) else "text"


def language_config(model: TorchModel, architecture: str) -> TextConfig | None:
    role = language_role(model, architecture)
    return getattr(model, role).config if role else None


def takes_input_names(architecture: str) -> bool:
    return architecture.startswith("Bert") or architecture == "BartModel"


def model_faults(model: TorchModel, architecture: str) -> Iterator[str]:
    if architecture == "Dinov2Model":
        yield f"optimum-rbln has no class for Dinov2Model; {ELSEWHERE}, or embed with siglip.yaml"
    config = language_config(model, architecture)
    if config and ("norm" not in config.names or "project_in" in config.names):
        yield (
            "optimum-rbln takes every OPT to have a norm before each block and after the last, "
            "and embeddings as wide as its layers; this one differs, as OPT-350m does, so choose "
            f"another size or {ELSEWHERE}"
        )
    if config and not config.causal and not model.vision:
        yield f"optimum-rbln's {architecture} cannot read both ways (is_causal); {ELSEWHERE}"
    if config and architecture.startswith("Mistral") and len(set(config.windows)) > 1:
        yield f"optimum-rbln gives every layer of Mistral one window (layer_types); {ELSEWHERE}"
    if architecture.startswith("Blip2") and model.vision and len(set(model.vision.tower.size)) > 1:
        yield f"optimum-rbln takes only square images for BLIP-2; set one side, or {ELSEWHERE}"


def caveats(model: TorchModel, architecture: str) -> list[str]:
    config = language_config(model, architecture)
    if not (config and config.layer.softcap):
        return []
    return [
        f"Warning: the NPU leaves out this model's soft cap of {config.layer.softcap:g} on "
        "attention scores, as transformers' default attention does, so answers may differ from "
        "the trained model's; `rbln verify` shows by how much, and --target cpu applies the cap"
    ]


def input_name_faults(names: Sequence[str], architecture: str) -> Iterator[str]:
    """Inputs reach the model by position, so after a gap each would be taken for another."""
    known = INPUT_NAMES[: 4 if architecture.startswith("Bert") else 2]
    if extra := [name for name in names if name not in known]:
        yield f"{architecture} takes no {extra[0]} on the NPU; remove it from model_input_names"
        return
    reasons = {
        "input_ids": "they are the text",
        "attention_mask": "without it a text would read its padding",
    }
    if "position_ids" in names:
        reasons["token_type_ids"] = "without them optimum-rbln takes positions for token types"
    if architecture.endswith("ForQuestionAnswering"):
        reasons["token_type_ids"] = "they tell the question from its context"
    for name, reason in reasons.items():
        if name not in names:
            yield f"model_input_names needs {name}, since {reason}; add it"


def key_faults(recipe: Recipe, model: TorchModel, architecture: str) -> Iterator[str]:
    language = language_role(model, architecture)
    tower = architecture.startswith(("CLIP", "Siglip")) and model.vision is not None
    if recipe.output_hidden_states and not (language or tower or architecture.startswith("CLIP")):
        yield f"optimum-rbln has no output_hidden_states for {architecture}; {ELSEWHERE}"
    if recipe.output_attentions and not tower:
        yield f"optimum-rbln has no output_attentions for {architecture}; {ELSEWHERE}"
    if (recipe.num_devices or 1) > 1 and not language:
        yield f"optimum-rbln runs {architecture} on one device; leave num_devices out"
    own = recipe.vision_tower
    if model.vision and own and own.batch_size not in (None, 1):
        yield f"vision_tower.batch_size {own.batch_size} must be 1"
    if model.vision and own and own.quantization and own.quantization.weights:
        yield "the NPU cannot quantize a vision tower; move that key under targets.cpu"
    if recipe.model_input_names and takes_input_names(architecture):
        yield from input_name_faults(recipe.model_input_names, architecture)
    elif recipe.model_input_names:
        yield f"model_input_names is for BERT, and {architecture}'s inputs are fixed; leave it out"
