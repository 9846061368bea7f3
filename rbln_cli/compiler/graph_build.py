"""The build for our own targets: capture, fuse, plan memory, then stream the weights through."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from rbln_cli.artifact import lora
from rbln_cli.artifact.manifest import VENDOR_CONFIG, WEIGHTS, Manifest, Module
from rbln_cli.artifact.memory import plan_memory
from rbln_cli.artifact.signature import signatures
from rbln_cli.artifact.tensors import Array, serialize
from rbln_cli.artifact.writer import Staging
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler import calibrate, settings
from rbln_cli.compiler.arena import lay_out, touched_bytes
from rbln_cli.compiler.build import Build
from rbln_cli.compiler.capture import capture
from rbln_cli.compiler.fuse import fuse, prune
from rbln_cli.compiler.vendor_config import vendor_configs
from rbln_cli.compiler.weights import WeightPlan
from rbln_cli.errors import RecipeError
from rbln_cli.models.layers import Linear
from rbln_cli.progress import Progress
from rbln_cli.recipe.schema import Recipe


class GraphBuild(Build):
    def __init__(self, recipe: Recipe, source: Source, adapters: dict[str, Path]) -> None:
        super().__init__(recipe, source, adapters)
        if getattr(self.config, "quantization_config", None):
            raise RecipeError(
                f"{source.name} is already quantized, which {recipe.target} cannot read; compile "
                "the unquantized checkpoint with 'quantization: {weights: int8}'"
            )
        self._plan(self.declared_dtype or "float32")

    def _plan(self, dtype: str) -> None:
        recipe, model, self._dtype = self.recipe, self.model, dtype
        decoder = settings.decoder_settings(recipe, self.source, model, self.text, dtype)
        self.notes = [self.no_effect(key) for key in settings.unused_keys(recipe, model, decoder)]
        self.graphs = {}
        self._weights: dict[str, WeightPlan] = {}
        self._signatures = signatures(decoder, self.text, self.vision)
        wanted = decoder.batch_size if decoder else self.text.batch_size if self.text else 1
        modules = {
            role: self._plan_module(
                role, settings.weight_format(recipe, model, role, dtype), wanted
            )
            for role in model.roles
        }
        shapes = lora.linear_shapes(
            (next(iter(graphs.values())) for graphs in self.graphs.values()), modules.values()
        )
        self.manifest = Manifest(
            target=recipe.target,
            task=self.source.family.task,
            architecture=self.source.architecture,
            dtype=dtype,
            modules=modules,
            prefixes=model.prefixes,
            decoder=decoder,
            text=self.text,
            vision=self.vision,
            embedding=self.embedding,
            adapters=self.read_adapters(shapes),
            caveats=self.caveats,
        )
        self.notes += self.findings()
        self._configs = vendor_configs(self.manifest, recipe, self.graphs, model.classes)
        self.vendor_config = self._configs[""]
        shortfall = plan_memory(self.manifest).shortfall()
        if shortfall and recipe.memory_budget and "%" not in recipe.memory_budget:
            raise RecipeError(shortfall)  # a share depends on the machine that loads it

    def _plan_module(self, role: str, format: str, wanted: int) -> Module:
        module, signature = self.model.get_submodule(role), self._signatures[role]
        trace = capture(module, role, signature.inputs)
        optional = {
            "hidden_states": self.recipe.output_hidden_states,
            "attentions": self.recipe.output_attentions,
        }
        prune(trace, lambda name: bool(optional.get(name.partition(".")[0], True)))
        fuse(trace)
        constants = {name: buffer.numpy() for name, buffer in module.named_buffers(role)}
        weights = self._weights[role] = WeightPlan(
            trace, format, self._dtype, self._read, constants, lambda name: self._input_power[name]
        )
        graphs = self.graphs[role] = {
            name: lay_out(trace, weights, name, rows) for name, rows in signature.capacities.items()
        }
        linears = {
            name for name, part in module.named_modules(prefix=role) if isinstance(part, Linear)
        }
        return Module(
            unread=sorted(linears - {name for parts in weights.parts.values() for name in parts}),
            folder=self.model.folders[role],
            graphs=list(graphs),
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            format=format,
            weights_bytes=weights.size_bytes,
            activation_bytes=max(touched_bytes(graph, wanted) for graph in graphs.values()),
        )

    @cached_property
    def _input_power(self) -> dict[str, Array]:
        assert self.model.decoder
        tokenizer, inputs = self.assets.get("tokenizer.json"), self._signatures["decoder"].inputs
        return calibrate.input_power(self.model.decoder, inputs, self._read, tokenizer)

    def _read(self, name: str) -> Array:
        return self._checkpoint.tensors[name]

    def write(
        self, source: Source, staging: Staging, reusable: Manifest | None, progress: Progress
    ) -> None:
        planned, self._checkpoint = (self.model, self.embedding), self.open_checkpoint(source)
        if (self.model, self.embedding) != planned or not self.declared_dtype:
            self._plan(self.declared_dtype or self._checkpoint.dtype)

        self.write_assets(staging)
        for folder, config in self._configs.items():
            staging.write_json(str(Path(folder, VENDOR_CONFIG)), config)
        for role, module in self.manifest.modules.items():
            for name, graph in self.graphs[role].items():
                staging.write(module.path(f"{name}.json"), [msgspec.json.encode(graph)])
            path, before = module.path(WEIGHTS), reusable.modules.get(role) if reusable else None
            if reusable and before and _same_packing(reusable, self.manifest, role):
                progress.note(f"Keeping the packed {role} weights")
                staging.keep(path, reusable.files[path])
            else:
                staging.write(path, self._pack(role, module, progress))

    def _pack(self, role: str, module: Module, progress: Progress) -> Iterator[bytes | memoryview]:
        with progress.task(f"Packing the {role} weights", module.weights_bytes, "bytes") as update:
            done = 0
            for piece in serialize(self._weights[role].tensors):
                yield piece
                update(done := done + len(piece))


def _same_packing(old: Manifest, new: Manifest, role: str) -> bool:
    """Given the same checkpoint. A quantized module keeps some matrices in the dtype."""

    def inputs(manifest: Manifest) -> tuple[object, ...]:
        module = manifest.modules[role]
        return manifest.architecture, module.folder, module.format, module.weights_bytes

    return inputs(old) == inputs(new) and (role != "vision" or old.dtype == new.dtype)
