"""The build for Rebellions NPUs: our recipe, checked and turned into optimum-rbln's options."""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
import transformers

from rbln_cli.artifact.manifest import VENDOR_CONFIG, Manifest
from rbln_cli.artifact.tensors import tensor_names
from rbln_cli.artifact.writer import Staging
from rbln_cli.compiler import npu_adapters
from rbln_cli.compiler.build import Build
from rbln_cli.compiler.npu_manifest import describe, planned_config
from rbln_cli.compiler.source import Source
from rbln_cli.errors import RecipeError
from rbln_cli.models.layers import Linear
from rbln_cli.progress import Progress
from rbln_cli.recipe.schema import Keys, Recipe
from rbln_cli.targets import RUNTIME_KEYS
from rbln_cli.targets.npu import rules, sdk
from rbln_cli.targets.npu.chips import ATOM, chip_named
from rbln_cli.units import parse_budget

_VENDOR_FILES = ("*.rbln", "*.pth", "config.json", "*/generation_config.json")


class NpuBuild(Build):
    def __init__(self, recipe: Recipe, source: Source, adapters: dict[str, Path]) -> None:
        super().__init__(recipe, source, adapters)
        self.npu = recipe.npu or next(iter(sdk.devices()), None)
        traits = rules.Traits(
            max_positions=self.model.decoder.config.max_positions,
            windows=self.model.decoder.config.windows,
            gemma=self.config.model_type.startswith("gemma3"),
            multimodal=self.vision is not None,
            two_way_tokens=self.vision.tokens_per_tile
            if self.vision and self.vision.two_way
            else None,
        )
        linears = ((n, m) for n, m in self.model.named_modules() if isinstance(m, Linear))
        entries = self.read_adapters({n: (len(m.weight), m.weight.shape[1]) for n, m in linears})
        self._quantization = msgspec.to_builtins(recipe.quantization) or {}
        merge_reason = npu_adapters.why_not_switchable(self.loras, traits.gemma)
        faults = [
            *rules.faults(recipe, traits, self.npu),
            *self._quantization_faults(traits),
            *_passthrough_faults(recipe.rbln_config or {}),
            *npu_adapters.faults(self.loras, merge_reason, bool(self._quantization)),
        ]
        if faults:
            raise RecipeError("\n".join(faults))

        self._merged = bool(merge_reason)
        self._options = self._decoder_options(traits)
        dtype = "float32" if self._quantization else self.declared_dtype or "float32"
        self.graphs = {}
        self.vendor_config = planned_config(
            self.model, source.architecture, dtype, self._options, self.npu
        )
        entries = {
            name: msgspec.structs.replace(e, merged=self._merged) for name, e in entries.items()
        }
        self.manifest = describe(
            self.model,
            self.vendor_config,
            entries,
            self._options.get("memory_budget") and recipe.memory_budget,
        )
        self.notes += self._notes(traits, merge_reason)

    def _decoder_options(self, traits: rules.Traits) -> dict[str, Any]:
        recipe, chip = self.recipe, chip_named(self.npu) or ATOM
        options = rules.decoder_options(recipe, traits, chip)
        options |= {"num_devices": recipe.num_devices} if recipe.num_devices else {}
        options |= {"quantization": self._quantization} if self._quantization else {}
        if recipe.memory_budget and not options["kvcache_num_blocks"]:
            options["memory_budget"] = parse_budget(recipe.memory_budget, chip.usable_bytes)
            if options["memory_budget"] > chip.usable_bytes:
                raise RecipeError(
                    f"memory_budget {recipe.memory_budget} is more than {chip.name} has; use 100%"
                )
        return options

    def _notes(self, traits: rules.Traits, merge_reason: str | None) -> Iterator[str]:
        recipe, options = self.recipe, self._options
        idle = (
            []
            if self.vision
            else [key for key in ("image", "vision_tower") if getattr(recipe, key)]
        )
        idle += ["image_prefill_chunk_size"] * bool(
            recipe.image_prefill_chunk_size and not traits.gemma
        )
        idle += ["memory_budget"] * bool(recipe.memory_budget and "memory_budget" not in options)
        idle += ["dtype"] * bool(recipe.dtype and self._quantization)
        yield from map(self.no_effect, idle)
        if options["kvcache_num_blocks"] > (full := rules.full_blocks(options)):
            yield f"kvcache_num_blocks is above the {full} that a full batch can use"
        if self.npu == "RBLN-CA02":
            yield "RBLN-CA02 is at the end of its life, and the SDK may drop it"
        if merge_reason:
            yield f"Adapter '{next(iter(self.loras))}' is merged, and always on: {merge_reason}"

    def _quantization_faults(self, traits: rules.Traits) -> Iterator[str]:
        asked, marked = self._quantization, bool(getattr(self.config, "quantization_config", None))
        if marked and not asked:
            yield f"{self.source.name} is quantized; say how, with quantization.weights"
        if not asked:
            return
        if asked.get("weights", "fp16") == asked.get("activations", "fp16") == "fp16":
            yield "quantization needs weights or activations other than fp16, such as weights: fp8"
        if traits.multimodal or any(traits.windows):
            yield (
                "the NPU quantizes only text models with no sliding window; move quantization "
                "under targets.cpu"
            )
        if not (marked or self.source.has("hf_quant_config.json") or _has_scales(self.source)):
            yield (
                f"quantization on npu loads a checkpoint that is already quantized, and "
                f"{self.source.name} is not; name one that is, or move the key under targets.cpu"
            )

    def check_tools(self) -> None:
        sdk.vendor_class(self.source.architecture)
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
        self.manifest = describe(
            self.model,
            self.vendor_config,
            self.manifest.adapters,
            self.manifest.decoder.memory_budget,
        )

    def _compile(self, source: Source, scratch: Path, made: Path) -> None:
        kind, decoder = sdk.vendor_class(source.architecture), dict(self._options)
        if self.loras and not self._merged:
            decoder["lora_config"] = npu_adapters.lora_config(self.loras, scratch)
        options = decoder
        if self.vision:  # at the top, a batch size or a device count would reach the projector too
            devices = self.recipe.vision_tower and self.recipe.vision_tower.num_devices
            tower = {"num_devices": devices} if devices else {}
            options = {self.model.folders["decoder"]: decoder, self.model.folders["vision"]: tower}
        options = _merge(options, self.recipe.rbln_config or {})
        options |= {"npu": self.npu, "create_runtimes": False}
        transformers.logging.disable_progress_bar()
        try:
            config, _ = kind.prepare_rbln_config(rbln_config=copy.deepcopy(options))
            dtype = {} if self._quantization else {"dtype": getattr(torch, self.manifest.dtype)}
            model = kind.get_pytorch_model(model_id=str(source.path), rbln_config=config, **dtype)
            if self.vision:  # transformers ignores this in a multimodal model; the vendor would not
                model.config.text_config.final_logit_softcapping = None
            for lora in self.loras.values() if self._merged else ():
                npu_adapters.merge(model, lora, self.model.prefixes)
            kind.from_model(model, rbln_config=config, model_save_dir=made)
        except (RuntimeError, TypeError, ValueError) as fault:
            raise RecipeError(f"optimum-rbln cannot compile {source.name}: {fault}") from None


def _has_scales(source: Source) -> bool:
    with suppress(OSError, ValueError):
        files = source.path.glob("model*.safetensors")
        return any("scale" in name for file in files for name in tensor_names(file))
    return False


def _passthrough_faults(options: dict[str, Any]) -> Iterator[str]:
    """Our own keys would slip past the rules there."""
    for key, value in options.items():
        if key in ("language_model", "text_model", "vision_tower", "vision_model"):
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
