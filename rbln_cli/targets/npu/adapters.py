"""Gets adapters to the vendor's compiler in the one form that it reads correctly.

It scales rsLoRA wrongly, ignores per-module ranks and alphas, and takes tensors under other names
for zeros. So it is given plain adapters of one rank, with every scale already in the tensors.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbln_cli.artifact.lora import CONFIG, WEIGHTS, Lora
from rbln_cli.artifact.manifest import our_name
from rbln_cli.artifact.tensors import Planned, serialize, to_float32
from rbln_cli.models.family import TorchModel
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import limits

# Its layers for these take an adapter's id and then fail, or pass it to a linear that cannot.
_UNSWITCHABLE = {"Gemma3": "Gemma 3", "Qwen3": "Qwen3", "OPT": "OPT"}


def why_not_switchable(loras: dict[str, Lora], model: TorchModel, architecture: str) -> str | None:
    if not loras:
        return None
    role = limits.language_role(model, architecture)
    name = limits.class_of(model, role, architecture) if role else architecture
    for start, shown in _UNSWITCHABLE.items():
        if name.startswith(start):
            return f"optimum-rbln cannot switch adapters on {shown}"
    if not role or (model.text and model.vision):
        return f"optimum-rbln has no adapters for {architecture}"
    if any(lora.changes("vision") for lora in loras.values()):
        return "optimum-rbln cannot switch an adapter that changes the vision tower"
    return None


def faults(loras: dict[str, Lora], merge_reason: str | None, quantized: bool) -> Iterator[str]:
    if merge_reason and len(loras) > 1:
        yield (
            f"{merge_reason}, so it can take only one, merged into the weights, and the recipe has "
            f"{len(loras)}; compile one artifact for each, with --set adapters.NAME=null for the "
            "others, or use --target cpu"
        )
    if loras and quantized:
        yield "the NPU cannot add adapters to a quantized checkpoint; merge them before quantizing"


def lora_config(loras: dict[str, Lora], scratch: Path) -> dict[str, Any]:
    entries = []
    for number, (name, lora) in enumerate(loras.items(), 1):
        tensors = {}
        for layer, update in lora.updates.items():
            key = f"base_model.model.model.{layer.partition('.')[2]}"
            spare = lora.rank - len(update.down)
            down, up = to_float32(update.down), to_float32(update.up) * np.float32(update.scale)
            tensors[f"{key}.lora_A.weight"] = Planned.of(np.pad(down, ((0, spare), (0, 0))))
            tensors[f"{key}.lora_B.weight"] = Planned.of(np.pad(up, ((0, 0), (0, spare))))
        (folder := scratch / f"adapter{number}").mkdir()
        with (folder / WEIGHTS[0]).open("wb") as file:
            file.writelines(serialize(tensors))
        config = {"r": lora.rank, "lora_alpha": lora.rank, "target_modules": lora.target_modules}
        (folder / CONFIG).write_text(json.dumps(config))
        entries.append({"lora_int_id": number, "lora_name": name, "lora_path": str(folder)})
    return {"adapters": entries}


def point_at(config: vendor.Config, artifact: Path) -> None:
    """Plain optimum-rbln will not load unless `lora_path` exists, from wherever it is run. Our own
    loader ignores it, so for us the artifact can still be moved."""
    for _, module in vendor.modules(config):
        for entry in vendor.adapters(module):
            entry["lora_path"] = str(artifact / "adapters" / entry["lora_name"])


@torch.no_grad()
def merge(model: torch.nn.Module, lora: Lora, prefixes: dict[str, str]) -> None:
    weights = {our_name(name, prefixes): weight for name, weight in model.named_parameters()}
    for layer, update in lora.updates.items():
        down, up = (torch.tensor(to_float32(matrix)) for matrix in (update.down, update.up))
        weight = weights[f"{layer}.weight"]
        weight.copy_(weight.float() + update.scale * up @ down)
