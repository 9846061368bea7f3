"""Has PEFT apply an adapter to a transformers model, whichever names it was saved under."""

import warnings
from pathlib import Path
from typing import Any

import torch

from rbln_cli.artifact import lora
from rbln_cli.artifact.manifest import our_name
from rbln_cli.artifact.tensors import to_float32
from rbln_cli.errors import RblnError


def apply_adapter(
    model: Any, folder: Path, scaling_factor: float, prefixes: dict[str, str]
) -> None:
    """PEFT skips tensors whose names do not match, and would then compare us with the base model.
    So the tensors are renamed to suit this model, and each must land. Scales are left to PEFT."""
    try:
        import peft
        from peft.utils.other import get_pattern_key
    except ImportError:
        raise RblnError("verify --adapter compares with PEFT: pip install peft") from None
    linears = (
        name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)
    )
    here = {our_name(f"{name}.", prefixes): name for name in linears}
    renamed, state = {}, {}
    for key, tensor in lora.open_adapter(folder)[1].items():
        saved, _, matrix = key.removeprefix("base_model.model.").rpartition(".lora_")
        renamed[saved] = here[our_name(f"{saved}.", prefixes)]
        state[f"{renamed[saved]}.lora_{matrix[0]}.default.weight"] = torch.tensor(
            to_float32(tensor)
        )

    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig.from_pretrained(str(folder))
        for table in ("rank_pattern", "alpha_pattern"):
            patterns = getattr(config, table) or {}
            keys = {name: get_pattern_key(list(patterns), saved) for saved, name in renamed.items()}
            setattr(
                config,
                table,
                {name: patterns[key] for name, key in keys.items() if key in patterns},
            )
        config.target_modules = list(renamed.values())
        config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
        config.init_lora_weights = True
        peft.inject_adapter_in_model(config, model)
    unused = model.load_state_dict(state, strict=False).unexpected_keys
    assert not unused, unused
    for module in model.eval().modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scaling["default"] *= scaling_factor
