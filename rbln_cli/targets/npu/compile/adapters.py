"""Gets adapters to the vendor's compiler, to be switched by id, or else merges one beforehand."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.lora import CONFIG, WEIGHTS, Lora
from rbln_cli.artifact.manifest import our_name
from rbln_cli.artifact.tensors import Planned, serialize, to_float32
from rbln_cli.compiler.plan import PlannedAdapter
from rbln_cli.models.family import TorchModel
from rbln_cli.targets.npu import limits
from rbln_cli.targets.npu.families import npu_family


def merge_reason(
    adapters: Mapping[str, PlannedAdapter], model: TorchModel, architecture: str
) -> str | None:
    """Why the vendor cannot switch these adapters, if it cannot."""
    if not adapters:
        return None
    family = npu_family(model.classes.get("text" if model.text else "decoder", architecture))
    if not family.switches_adapters:
        return f"optimum-rbln cannot switch adapters on {family.name}"
    if not limits.language_config(model, architecture) or (model.text and model.vision):
        return f"optimum-rbln has no adapters for {architecture}"
    if any(adapter.lora.changes("vision") for adapter in adapters.values()):
        return "optimum-rbln cannot switch an adapter that changes the vision tower"
    return None


def write_plain(loras: list[Lora], scratch: Path) -> dict[str, Any]:
    """Writes each adapter at one rank, with its scales in its tensors, and returns `lora_config`.

    The vendor scales rsLoRA wrongly, ignores per-module ranks and alphas, and takes tensors under
    other names for zeros.
    """
    entries = []
    for number, lora in enumerate(loras, 1):
        tensors = {}
        for layer, update in lora.updates.items():
            key = f"base_model.model.model.{layer.partition('.')[2]}"
            padding = lora.rank - len(update.down)
            down = np.pad(to_float32(update.down), ((0, padding), (0, 0)))
            up = np.pad(to_float32(update.up) * np.float32(update.scale), ((0, 0), (0, padding)))
            tensors[f"{key}.lora_A.weight"] = Planned.of(down)
            tensors[f"{key}.lora_B.weight"] = Planned.of(up)
        folder = scratch / f"adapter{number}"
        folder.mkdir()
        with (folder / WEIGHTS[0]).open("wb") as file:
            file.writelines(serialize(tensors))
        config = {"r": lora.rank, "lora_alpha": lora.rank, "target_modules": lora.target_modules}
        (folder / CONFIG).write_text(json.dumps(config))
        entries.append({"lora_int_id": number, "lora_name": lora.name, "lora_path": str(folder)})
    return {"adapters": entries}


@torch.no_grad()
def merge(hf_model: torch.nn.Module, lora: Lora, prefixes: dict[str, str]) -> None:
    weights = {our_name(name, prefixes): weight for name, weight in hf_model.named_parameters()}
    for layer, update in lora.updates.items():
        down, up = (torch.tensor(to_float32(matrix)) for matrix in (update.down, update.up))
        weight = weights[f"{layer}.weight"]
        weight.copy_(weight.float() + (update.scale * up @ down).view(weight.shape))
