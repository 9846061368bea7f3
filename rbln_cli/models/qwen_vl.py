"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a tower over any grid of patches, and a decoder whose tokens
have three rotary positions each (M-RoPE): a time, a row and a column."""

from dataclasses import replace
from typing import Any

from rbln_cli.errors import RecipeError
from rbln_cli.models import Family
from rbln_cli.models.config import TextConfig
from rbln_cli.models.decoders import text_config
from rbln_cli.models.family import TorchModel, text_prefixes
from rbln_cli.models.qwen_tower import Qwen3Tower, Qwen25Tower
from rbln_cli.models.text import Decoder

# What transformers takes where a config has no mrope_section, by the start of its model_type.
_SECTIONS = {"qwen2_5": [16, 24, 24], "qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}


def _with_mrope(text: TextConfig, config: Any) -> TextConfig:
    """Qwen2.5-VL gives each axis one run of frequencies. Later models let the axes take turns."""
    default = next(s for name, s in _SECTIONS.items() if config.model_type.startswith(name))
    sections = config.rope_parameters.get("mrope_section", default)
    assert text.layer.rope
    if config.model_type == "qwen2_5_vl_text":
        axes = [run % 3 for run, size in enumerate(sections) for _ in range(size)]
    else:
        pairs = range(text.layer.rope.width // 2)
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
    return text.with_layers(lambda _, layer: {"rope": layer.rope and layer.rope.over_axes(axes, 3)})


def build(config: Any, family: Family) -> TorchModel:
    tower = Qwen25Tower(config) if family.model_type == "qwen2_5_vl" else Qwen3Tower(config)
    text = _with_mrope(text_config(config.text_config), config.text_config)
    if len(tower.deepstack) >= len(text.layers):
        raise RecipeError("deepstack_visual_indexes must be fewer than the decoder's layers")
    text = replace(text, deepstack_layers=len(tower.deepstack))
    return TorchModel(
        text_prefixes("decoder") | {"visual.": "vision.", "model.visual.": "vision."},
        decoder=Decoder(text, config.tie_word_embeddings),
        vision=tower,
        submodules={"decoder": ("", family.architecture), "vision": ("visual", tower.hf_class)},
        unused=r"decoder\.mtp\..*",  # a layer for drafting tokens, which transformers ignores too
    )
