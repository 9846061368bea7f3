# SHIM: the whole file, until targets/npu/build.py is a Backend.
"""The old base class of a target's build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import Adapter, Manifest
from rbln_cli.compiler import plan as planning


@dataclass(frozen=True, kw_only=True)
class _BuildPlan(planning.Plan):
    build: Any

    def notes(self) -> list[str]:
        return self.build.notes


class Build:
    manifest: Manifest
    vendor_config: dict[str, Any]
    graphs: dict[str, Any]
    plan: planning.Plan

    def __init__(self, recipe: Any, source: Any, adapters: dict[str, Path]) -> None:
        base = self.base = planning.plan_model(recipe, source, adapters)
        self.recipe, self.source, self.config, self.model = recipe, source, base.config, base.model
        self.vision, self.text, self.embedding = base.vision, base.text, base.embedding
        self.caveats, self.declared_dtype = base.caveats, base.declared_dtype
        self.notes: list[str] = []

    def findings(self) -> list[str]:
        own = [note for adapter in self.loras.values() for note in adapter.notes]
        return [*self.manifest.caveats, *self.base.notes, *own]

    def no_effect(self, key: str) -> str:
        return f"{key} has no effect for this model on target {self.recipe.target}"

    def open_checkpoint(self, source: Any) -> None:
        self.model, self.embedding = self.plan.base.model, self.plan.manifest.embedding

    def read_adapters(self, shapes: Any) -> dict[str, Adapter]:
        self.adapters = planning.plan_adapters(self.base, shapes)
        self.loras = {name: adapter.lora for name, adapter in self.adapters.items()}
        return {name: adapter.entry for name, adapter in self.adapters.items()}

    def write_assets(self, staging: Any) -> None:
        planning.write_assets(self.plan, staging)

    def amend(self, **fields: Any) -> None:
        self.manifest = msgspec.structs.replace(self.manifest, **fields)


def backend(kind: Any) -> planning.Backend[Any]:
    def plan(base: planning.ModelPlan) -> _BuildPlan:
        build = kind(base.recipe, base.source, base.adapter_folders)
        return _BuildPlan(
            base=base,
            manifest=build.manifest,
            vendor_config=build.vendor_config,
            adapters=build.adapters,
            unused_keys=[],
            checks_tensors=not build._quantization,
            build=build,
        )

    def write(plan: _BuildPlan, weights: Any, staging: Any, progress: Any) -> Manifest:
        plan.build.plan = plan
        plan.build.write(weights.source, staging, None, progress)
        return plan.build.manifest

    return planning.Backend(plan=plan, check_tools=lambda p: p.build.check_tools(), write=write)
