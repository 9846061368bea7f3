"""The names that LoRA trainers give a pipeline's layers.

diffusers, PEFT and kohya's scripts differ in their prefixes, and kohya's put underscores for dots.
For XL they also follow Stability's own code, which numbers the UNet's blocks straight through.
"""

import re
from collections.abc import Collection, Iterator

from rbln_cli.models.diffusion.config import UNetConfig

_TENSOR = re.compile(
    r"(?P<module>.+?)(?:[._]lora(?:_linear_layer)?[._](?P<matrix>down|up|A|B)(?:\.\w+)?\.weight"
    r"|\.(?P<alpha>alpha))"
)
_KINDS = {"down": "down", "A": "down", "up": "up", "B": "up"}
# From how a name may start to the role.
_PREFIXES = {
    **dict.fromkeys(("text_encoder_2_", "lora_te2_"), "text_encoder_2"),
    **dict.fromkeys(("text_encoder_", "lora_te1_", "lora_te_"), "text_encoder"),
    **dict.fromkeys(("unet_", "lora_unet_"), "unet"),
}
_SGM_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_SGM_OTHERS = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
}


def split_name(name: str) -> tuple[str, str] | None:
    """A tensor's module, and which it is of down, up and alpha. None for any other tensor."""
    match = _TENSOR.fullmatch(name.removeprefix("base_model.model."))
    return (match["module"], match["alpha"] or _KINDS[match["matrix"]]) if match else None


class LayerNames:
    def __init__(self, layers: Collection[str], unet: UNetConfig) -> None:
        """`layers` are our names for those that have a matrix."""
        blocks = _SGM_OTHERS | dict(_sgm_blocks(unet))
        self._layers = {}
        for layer in layers:
            role, _, path = layer.partition(".")
            for spelling in _spellings(path, blocks if role == "unet" else {}):
                self._layers[role, spelling.replace(".", "_")] = layer

    def find(self, module: str, role: str) -> str | None:
        """`role` is that of a name with no prefix."""
        flat = module.replace(".processor.", ".").replace(".", "_")
        prefix = next(filter(flat.startswith, _PREFIXES), "")
        path = flat.removeprefix(prefix).removeprefix("base_model_model_")
        return self._layers.get((_PREFIXES.get(prefix, role), path.removeprefix("text_model_")))


def _spellings(path: str, sgm_blocks: dict[str, str]) -> Iterator[str]:
    yield "text_projection" if path == "projection" else path
    yield path.replace("to_out.0", "to_out")
    yield re.sub(r"self_attn\.(q|k|v|out)_proj", r"self_attn.to_\1", path)
    for ours, theirs in sgm_blocks.items():
        if path == ours:
            yield theirs
        elif path.startswith(f"{ours}."):
            rest = path.removeprefix(f"{ours}.")
            yield f"{theirs}.{_SGM_RESNET.get(rest, rest)}"


def _sgm_blocks(unet: UNetConfig) -> Iterator[tuple[str, str]]:
    number = 1
    for level, layers in enumerate(unet.by_level("layers_per_block")):
        for layer in range(layers):
            yield f"down_blocks.{level}.resnets.{layer}", f"input_blocks.{number}.0"
            yield f"down_blocks.{level}.attentions.{layer}", f"input_blocks.{number}.1"
            number += 1
        yield f"down_blocks.{level}.downsamplers.0.conv", f"input_blocks.{number}.0.op"
        number += 1
    number = 0
    for index, layers in enumerate(reversed(unet.by_level("layers_per_block"))):
        for layer in range(layers + 1):
            yield f"up_blocks.{index}.resnets.{layer}", f"output_blocks.{number}.0"
            yield f"up_blocks.{index}.attentions.{layer}", f"output_blocks.{number}.1"
            number += 1
        place = 2 if "Attn" in unet.up_block_types[index] else 1
        yield f"up_blocks.{index}.upsamplers.0", f"output_blocks.{number - 1}.{place}"
