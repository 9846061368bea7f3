"""The models and options that optimum-rbln lacks, or computes otherwise than transformers does,
and that we cannot correct. A language model's sizes are checked in `compile.rules`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rbln_cli.checkpoint.experts import is_mxfp4
from rbln_cli.compiler.task_keys import INPUT_NAMES
from rbln_cli.models.config import TextConfig
from rbln_cli.models.family import ImageEncoder, TorchModel
from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu.families import USE_CPU, NpuFamily, npu_family


def language_config(model: TorchModel, architecture: str) -> TextConfig | None:
    """The config of the part that the vendor compiles with a prefill graph and a KV cache."""
    if model.text:
        return model.text.config if npu_family(architecture).text_encoder == "prefill" else None
    return model.decoder.config if model.decoder else None


def rope_settings(hf_config: Any) -> list[dict[str, Any]]:
    """A language model has one set, or one for each type of layer, or none."""
    settings = getattr(hf_config, "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else list(filter(None, settings.values()))


def has_causal_image_layers(model: TorchModel) -> bool:
    """Whether an image's tokens look ahead in some layers, and not in others."""
    if not (model.decoder and model.vision and model.vision.spec.bidirectional):
        return False
    return any(layer.causal_images for layer in model.decoder.config.layers)


class ProjectorInput(NamedTuple):
    folder: str
    name: str
    shape: list[int]


def projector_input(model: TorchModel, architecture: str) -> ProjectorInput | None:
    """The right shape of a projector's input, where the vendor only guesses it."""
    vision: Any = model.vision
    match npu_family(architecture).tower:
        case "layer_concat":
            width = vision.tower.config.hidden_size * len(vision.feature_layers)
            return ProjectorInput("", "image_features", [1, vision.tower.patches, width])
        case "qformer":
            rows = vision.tower.num_class_tokens + vision.tower.patches
            shape = [1, rows, vision.tower.config.hidden_size]
            return ProjectorInput("qformer", "encoder_hidden_states", shape)
    return None


def model_errors(model: TorchModel, architecture: str, hf_config: Any) -> Iterator[str]:
    family = npu_family(architecture)
    if family.alternative:
        yield f"optimum-rbln has no class for {architecture}; {family.alternative}"
        return
    vision = model.vision
    if family.tower == "patch_positions" and not vision:
        yield f"optimum-rbln's {architecture} needs a vision tower, and this has none; {USE_CPU}"
    if (
        family.square_images
        and isinstance(vision, ImageEncoder)
        and len(set(vision.tower.size)) > 1
    ):
        yield f"optimum-rbln takes only square images for {family.name}; set one side, or {USE_CPU}"
    config = language_config(model, architecture)
    if config is None:
        return
    if "norm" not in config.names or "project_in" in config.names:
        yield (
            "optimum-rbln takes every OPT to have a norm before each block and after the last, "
            "and embeddings as wide as its layers; this one differs, as OPT-350m does, so choose "
            f"another size or {USE_CPU}"
        )
    if not config.causal and not model.vision:
        yield f"optimum-rbln's {architecture} cannot be bidirectional (is_causal); {USE_CPU}"
    if family.one_window and len(set(config.windows)) > 1:
        yield f"optimum-rbln gives every layer of {family.name} one window (layer_types); {USE_CPU}"
    for feature in _missing_features(config, family, hf_config.get_text_config()):
        yield f"optimum-rbln's {family.name} has no {feature}; {USE_CPU}"
    if family.needs_mxfp4 and not is_mxfp4(hf_config):
        yield (
            f"optimum-rbln reads {family.name}'s experts only in MXFP4, and this checkpoint's are "
            f"not; name one that is as it was published, or {USE_CPU}"
        )


def _missing_features(config: TextConfig, family: NpuFamily, hf_config: Any) -> Iterator[str]:
    if length := config.long_rope_after:
        yield f"LongRoPE that changes its frequencies after {length} tokens, as this model's does"
    kinds = {rope["rope_type"] for rope in rope_settings(hf_config)} - {"default", "dynamic"}
    if family.plain_rope and kinds:
        yield f"scaled RoPE, and this model's rope_type is {min(kinds)}"
    if any(config.windows) and not family.takes_windows:
        yield "sliding window, and this model has one"
    if any(layer.shares_kv_of is not None for layer in config.layers):
        yield "layers that share keys and values (num_kv_shared_layers), as E2B's and E4B's do"
    activations = {layer.activation for layer in config.layers if layer.experts}
    if family.expert_activation and activations - {family.expert_activation}:
        yield f"experts with the activation {min(activations)}"


def caveats(model: TorchModel, architecture: str) -> list[str]:
    config = language_config(model, architecture)
    if not (config and config.layer.softcap):
        return []
    return [
        f"Warning: the NPU leaves out this model's soft cap of {config.layer.softcap:g} on "
        "attention scores, as transformers' default attention does, so answers may differ from "
        "the trained model's; `rbln verify` shows by how much, and --target cpu applies the cap"
    ]


def input_name_errors(names: Sequence[str], architecture: str) -> Iterator[str]:
    """Inputs reach the model by position, so after a gap each would be taken for another."""
    family = npu_family(architecture)
    if extra := [name for name in names if name not in INPUT_NAMES[: family.max_inputs]]:
        yield f"{architecture} takes no {extra[0]} on the NPU; remove it from model_input_names"
        return
    reasons = {
        "input_ids": "they are the text",
        "attention_mask": "without it a text would attend to its padding",
    }
    if family.needs_token_types:
        reasons["token_type_ids"] = "they tell the question from its context"
    elif "position_ids" in names:
        reasons["token_type_ids"] = "without them optimum-rbln takes positions for token types"
    for name, reason in reasons.items():
        if name not in names:
            yield f"model_input_names needs {name}, since {reason}; add it"


def key_errors(recipe: Recipe, model: TorchModel, architecture: str) -> Iterator[str]:
    family = npu_family(architecture)
    is_language_model = language_config(model, architecture) is not None
    if recipe.output_hidden_states and not (is_language_model or family.layer_outputs):
        yield f"optimum-rbln has no output_hidden_states for {architecture}; {USE_CPU}"
    if recipe.output_attentions and not (family.layer_outputs and model.vision):
        yield f"optimum-rbln has no output_attentions for {architecture}; {USE_CPU}"
    if (recipe.num_devices or 1) > 1 and not is_language_model:
        yield f"optimum-rbln runs {architecture} on one device; leave num_devices out"
    if model.vision and (tower := recipe.vision_tower):
        if tower.batch_size not in (None, 1):
            yield f"vision_tower.batch_size {tower.batch_size} must be 1"
        if tower.quantization and (tower.quantization.weights or tower.quantization.bits):
            yield "the NPU cannot quantize a vision tower; move that key under targets.cpu"
    if recipe.model_input_names and family.max_inputs:
        yield from input_name_errors(recipe.model_input_names, architecture)
    elif recipe.model_input_names:
        yield f"model_input_names is for BERT, and {architecture}'s inputs are fixed; leave it out"
