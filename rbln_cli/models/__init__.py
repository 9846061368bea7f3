"""Model families, in PyTorch over a small op set. Each is found by its `model_type`."""

from importlib import import_module
from typing import TYPE_CHECKING

from rbln_cli.errors import RecipeError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from rbln_cli.models.family import Model

# From model_type to the transformers class that we match, and the function that builds ours.
FAMILIES = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3.multimodal"),
    "gemma3_text": ("Gemma3ForCausalLM", "gemma3.text"),
    "idefics3": ("Idefics3ForConditionalGeneration", "idefics3.multimodal"),
    "llama": ("LlamaForCausalLM", "llama.text"),
}


def architecture_of(model_type: object, declared: list[str] | None = None) -> str:
    """Refuses what no family matches. Loads neither torch nor transformers."""
    known = FAMILIES.get(str(model_type), (None,))[0]
    if known is None or (declared and known.lower() not in map(str.lower, declared)):
        supported = ", ".join(architecture for architecture, _ in FAMILIES.values())
        named = f"{declared[0]} (model_type {model_type})" if declared else str(model_type)
        raise RecipeError(f"the architecture {named} is not supported; these are: {supported}")
    return known


def build_model(config: "PreTrainedConfig") -> "Model":
    """The model, with its parameters on the meta device."""
    module, function = FAMILIES[config.model_type][1].split(".")
    return getattr(import_module(f"{__name__}.{module}"), function)(config)
