"""Has PEFT apply an adapter to a transformers model, whichever names it was saved under."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from rbln_cli.artifact.manifest import our_name
from rbln_cli.errors import RblnError

try:
    import peft
except ImportError:
    raise RblnError("verify --adapter compares with PEFT: pip install peft") from None


def load_adapter(model: Any, folder: Path) -> bool:
    """Loads it into `model` as a user would. PEFT skips tensors whose names do not match, which
    would leave the base model. Returns False unless every matrix was loaded, and the model must
    then be discarded."""

    def matrices(tensors: Iterable[tuple[str, torch.Tensor]]) -> Counter[bytes]:
        lora_tensors = (tensor for name, tensor in tensors if ".lora_" in name)
        return Counter(tensor.detach().float().numpy().tobytes() for tensor in lora_tensors)

    try:
        peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
    except (ValueError, RuntimeError, AttributeError):  # its modules, shapes or task are not these
        return False
    saved = peft.load_peft_weights(str(folder), device="cpu")
    return matrices(saved.items()) == matrices(model.named_parameters())


def load_renamed(model: Any, folder: Path, prefixes: dict[str, str]) -> None:
    """For an adapter of another class or another version of transformers: its tensors are renamed
    to suit this model. Scales, and what its initialisation does to the base, are left to PEFT."""
    modules = {our_name(f"{name}.", prefixes): name for name, _ in model.named_modules()}
    modules.pop(None, None)
    renamed, state = {}, {}
    for key, tensor in peft.load_peft_weights(str(folder), device="cpu").items():
        key = key.removeprefix("base_model.model.").replace(".default.", ".")
        saved, is_lora, matrix = key.partition(".lora_")
        if not is_lora:  # such as the copy of a head
            saved, _, leaf = key.replace(".base_layer.", ".").rpartition(".")
        if (name := modules.get(our_name(f"{saved}.", prefixes))) is None:
            continue  # a layer that this class lacks, such as the head of an embedder
        if is_lora:
            renamed[saved] = name
            state[f"{name}.lora_{matrix[0]}.default.weight"] = tensor
        else:
            getattr(model.get_submodule(name), leaf).data.copy_(tensor)

    config: Any = peft.LoraConfig.from_pretrained(str(folder))
    for table in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, table) or {}
        keys = {
            name: peft.utils.other.get_pattern_key(list(patterns), saved)
            for saved, name in renamed.items()
        }
        setattr(config, table, {name: patterns[k] for name, k in keys.items() if k in patterns})
    config.target_modules = list(renamed.values())
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.modules_to_save = None
    peft.inject_adapter_in_model(config, model)
    if unused := model.load_state_dict(state, strict=False).unexpected_keys:
        raise ValueError(f"{unused[0]} has no place in the model")


def scale_adapter(model: Any, factor: float) -> None:
    for module in model.eval().modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scaling["default"] *= factor
