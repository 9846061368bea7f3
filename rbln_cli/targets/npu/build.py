"""The build for Rebellions NPUs: our recipe, checked and turned into optimum-rbln's options."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch

from rbln_cli.artifact.manifest import VENDOR_CONFIG, Adapter, Manifest
from rbln_cli.artifact.tensors import tensor_names
from rbln_cli.artifact.writer import Staging
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler.build import Build
from rbln_cli.errors import RecipeError
from rbln_cli.models.layers import Linear
from rbln_cli.progress import Progress
from rbln_cli.recipe.schema import Keys, Recipe
from rbln_cli.targets import RUNTIME_KEYS
from rbln_cli.targets.npu import adapters as npu_adapters
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import limits, rules, sdk
from rbln_cli.targets.npu.export import export
from rbln_cli.targets.npu.manifest import describe
from rbln_cli.targets.npu.plan import Plan

_VENDOR_FILES = ("*.rbln", "*.pth", "config.json", "*/generation_config.json")
_SUBMODULES = ("language_model", "text_model", "vision_tower", "vision_model", "qformer", "vlm")


class NpuBuild(Build):
    def __init__(self, recipe: Recipe, source: Source, adapters: dict[str, Path]) -> None:
        super().__init__(recipe, source, adapters)
        if faults := list(limits.model_faults(self.model, source.architecture)):
            raise RecipeError("\n".join(faults))
        self.npu = recipe.npu or next(iter(sdk.devices()), None)
        self._quantization = msgspec.to_builtins(recipe.quantization) or {}
        dtype = "float32" if self._quantization else self.declared_dtype or "float32"
        plan = Plan(self, self.npu, dtype)
        linears = ((n, m) for n, m in self.model.named_modules() if isinstance(m, Linear))
        entries = self.read_adapters({n: (len(m.weight), m.weight.shape[1]) for n, m in linears})
        merge_reason = npu_adapters.why_not_switchable(self.loras, self.model, source.architecture)
        faults = [
            *plan.faults(),
            *self._quantization_faults(),
            *_passthrough_faults(recipe.rbln_config or {}),
            *npu_adapters.faults(self.loras, merge_reason, bool(self._quantization)),
        ]
        if faults:
            raise RecipeError("\n".join(faults))

        parts, self._merged = plan.parts(), bool(merge_reason)
        self._options = {folder: part.options for folder, part in parts.items()}
        self.graphs = {}
        self.vendor_config = plan.expected(parts)
        self._describe(
            {name: msgspec.structs.replace(e, merged=self._merged) for name, e in entries.items()}
        )
        idle = plan.unused_keys(parts) + ["dtype"] * bool(recipe.dtype and self._quantization)
        self.notes += [*map(self.no_effect, idle), *self._notes(merge_reason)]

    def _describe(self, adapters: dict[str, Adapter]) -> None:
        budgeted = any("memory_budget" in options for options in self._options.values())
        self.manifest = describe(
            self.model,
            self.vendor_config,
            self.recipe.memory_budget if budgeted else None,
            task=self.source.family.task,
            text=self.text,
            embedding=self.embedding,
            adapters=adapters,
        )
        self.amend(caveats=[*self.manifest.caveats, *self.caveats])

    def _notes(self, merge_reason: str | None) -> Iterator[str]:
        if found := vendor.decoder_of(self.vendor_config):
            full = rules.full_blocks(found[1])
            if found[1]["kvcache_num_blocks"] > full:
                yield f"kvcache_num_blocks is above the {full} that a full batch can use"
        if self.npu == "RBLN-CA02":
            yield "RBLN-CA02 is at the end of its life, and the SDK may drop it"
        if merge_reason:
            yield f"Adapter '{next(iter(self.loras))}' is merged, and always on: {merge_reason}"
        yield from self.findings()

    def _quantization_faults(self) -> Iterator[str]:
        asked, marked = self._quantization, bool(getattr(self.config, "quantization_config", None))
        if marked and not asked:
            yield f"{self.source.name} is quantized; say how, with quantization.weights"
        if not asked:
            return
        if asked.get("weights", "fp16") == asked.get("activations", "fp16") == "fp16":
            yield "quantization needs weights or activations other than fp16, such as weights: fp8"
        decoder = self.model.decoder
        if not decoder or len(self.model.roles) > 1 or any(decoder.config.windows):
            yield (
                "the NPU quantizes only text models that chat and have no sliding window; move "
                "quantization under targets.cpu"
            )
        if not (marked or self.source.has("hf_quant_config.json") or _has_scales(self.source)):
            yield (
                f"quantization on npu loads a checkpoint that is already quantized, and "
                f"{self.source.name} is not; name one that is, or move the key under targets.cpu"
            )

    def check_tools(self) -> None:
        for module in vendor.loadable(self.vendor_config).values():
            sdk.vendor_class(vendor.architecture(module))
        if self.npu is None:
            raise RecipeError(
                "no NPU is visible here, so name one to compile for, as in --set npu=RBLN-CA22"
            )

    def write(
        self, source: Source, staging: Staging, reusable: Manifest | None, progress: Progress
    ) -> None:
        if not self._quantization:  # transformers would fill a missing tensor with noise
            self.open_checkpoint(source)
        with TemporaryDirectory(dir=staging.folder) as scratch:
            made = Path(scratch, "made")
            with progress.task("Compiling with optimum-rbln"), redirect_stdout(sys.stderr):
                self._compile(source, Path(scratch), made)
            for path in sorted(path for path in made.rglob("*") if path.is_file()):
                name = path.relative_to(made)
                if name.name == VENDOR_CONFIG:
                    config = json.loads(path.read_bytes())
                    npu_adapters.point_at(config, staging.destination)
                    staging.write_json(name.as_posix(), config)
                    self.vendor_config = self.vendor_config if name.parent.name else config
                elif any(map(name.match, _VENDOR_FILES)):
                    staging.adopt(name.as_posix(), path)
        self.write_assets(staging)
        self._describe(self.manifest.adapters)

    def _compile(self, source: Source, scratch: Path, made: Path) -> None:
        # Each module has its own: at the top, a batch size would reach a projector too.
        options = {folder: dict(own) for folder, own in self._options.items()}
        if self.loras and not self._merged and (found := vendor.decoder_of(self.vendor_config)):
            options[found[0]]["lora_config"] = npu_adapters.lora_config(self.loras, scratch)

        def merge(theirs: torch.nn.Module) -> None:
            for lora in self.loras.values() if self._merged else ():
                npu_adapters.merge(theirs, lora, self.model.prefixes)

        nested = _merge(vendor.nest(options), self.recipe.rbln_config or {}) | {"npu": self.npu}
        export(source, self.model, nested, self.manifest.dtype, merge, made)


def _has_scales(source: Source) -> bool:
    with suppress(OSError, ValueError):
        files = source.path.glob("model*.safetensors")
        return any("scale" in name for file in files for name in tensor_names(file))
    return False


def _passthrough_faults(options: dict[str, Any]) -> Iterator[str]:
    """Our own keys would slip past the rules there."""
    for key, value in options.items():
        if key in _SUBMODULES:
            yield from _passthrough_faults(value if isinstance(value, dict) else {})
        elif key in Keys.__struct_fields__ and key not in RUNTIME_KEYS:
            yield f"rbln_config is for options that a recipe does not name; move {key} out of it"


def _merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    merged = dict(ours)
    for key, value in theirs.items():
        if key not in RUNTIME_KEYS:
            merged[key] = (
                _merge(ours[key], value) if key in ours and isinstance(value, dict) else value
            )
    return merged
