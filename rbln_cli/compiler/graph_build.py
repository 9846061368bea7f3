"""The build for our own targets: capture, fuse, plan memory, then stream the weights through."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec
import torch

from rbln_cli.artifact import lora
from rbln_cli.artifact.manifest import VENDOR_CONFIG, WEIGHTS, Decoder, Manifest, Module
from rbln_cli.artifact.memory import plan_memory
from rbln_cli.artifact.signature import decoder_capacities
from rbln_cli.artifact.tensors import Array, serialize
from rbln_cli.artifact.writer import Staging
from rbln_cli.compiler import calibrate, settings
from rbln_cli.compiler.arena import lay_out, touched_bytes
from rbln_cli.compiler.build import Build
from rbln_cli.compiler.capture import Input, capture
from rbln_cli.compiler.checkpoint import Checkpoint
from rbln_cli.compiler.fuse import fuse
from rbln_cli.compiler.source import Source
from rbln_cli.compiler.vendor_config import vendor_configs
from rbln_cli.compiler.weights import WeightPlan
from rbln_cli.errors import RecipeError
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
        decoder = settings.decoder_settings(recipe, model, dtype)
        self.notes = [self.no_effect(key) for key in settings.idle_keys(recipe, model, decoder)]
        self.graphs = {}
        self._weights: dict[str, WeightPlan] = {}
        model.decoder.output_hidden_states = bool(recipe.output_hidden_states)
        modules = {}
        if self.vision:
            quantization = recipe.vision_tower.quantization if recipe.vision_tower else None
            pixels = {"pixel_values": Input(3, self.vision.image_size**2)}
            format = settings.weight_format(quantization, dtype)
            if format == "int4":
                raise RecipeError(
                    "a vision tower is bound by arithmetic, so int4 gains nothing; use int8"
                )
            modules["vision"] = self._plan_module(
                "vision", pixels, {"compiled_model": 1}, format, 1
            )
        format = settings.weight_format(recipe.quantization, dtype)
        modules["decoder"] = self._plan_module(
            "decoder",
            _decoder_inputs(decoder),
            decoder_capacities(decoder),
            format,
            decoder.batch_size,
        )
        shapes = lora.linear_shapes(next(iter(graphs.values())) for graphs in self.graphs.values())
        self.manifest = Manifest(
            target=recipe.target,
            task="chat",
            architecture=self.source.architecture,
            dtype=dtype,
            modules=modules,
            prefixes=model.prefixes,
            decoder=decoder,
            vision=self.vision,
            adapters=self.read_adapters(shapes),
        )
        self._configs = vendor_configs(self.manifest, recipe, self.graphs)
        self.vendor_config = self._configs[""]
        shortfall = plan_memory(self.manifest).shortfall(decoder)
        if shortfall and recipe.memory_budget and "%" not in recipe.memory_budget:
            raise RecipeError(shortfall)  # a share depends on the machine that loads it

    def _plan_module(
        self,
        role: str,
        inputs: dict[str, Input],
        capacities: dict[str, int],
        format: str,
        wanted: int,
    ) -> Module:
        module = self.model.get_submodule(role)
        trace = capture(module, role, inputs)
        fuse(trace)
        constants = {name: buffer.numpy() for name, buffer in module.named_buffers(role)}
        weights = self._weights[role] = WeightPlan(
            trace, format, self._dtype, self._read, constants, lambda name: self._input_power[name]
        )
        graphs = {name: lay_out(trace, weights, name, rows) for name, rows in capacities.items()}
        self.graphs[role] = graphs
        return Module(
            folder=self.model.folders[role],
            graphs=list(graphs),
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            format=format,
            weights_bytes=weights.size_bytes,
            activation_bytes=max(touched_bytes(graph, wanted) for graph in graphs.values()),
        )

    @cached_property
    def _input_power(self) -> dict[str, Array]:
        tokenizer = self.assets.get("tokenizer.json")
        inputs = _decoder_inputs(self.manifest.decoder)
        return calibrate.input_power(self.model.decoder, inputs, self._read, tokenizer)

    def _read(self, name: str) -> Array:
        return self._checkpoint.tensors[name]

    def write(
        self, source: Source, staging: Staging, reusable: Manifest | None, progress: Progress
    ) -> None:
        checkpoint = self._checkpoint = Checkpoint(source, self.model.prefixes)
        planned, self.model = self.model, checkpoint.fit(self.model, self.config)
        if self.model is not planned or not self.declared_dtype:
            self._plan(self.declared_dtype or checkpoint.dtype)

        self.write_assets(staging)
        for folder, config in self._configs.items():
            staging.write_json(str(Path(folder, VENDOR_CONFIG)), config)
        for role, module in self.manifest.modules.items():
            for name, graph in self.graphs[role].items():
                staging.write(module.path(f"{name}.json"), [msgspec.json.encode(graph)])
            path, before = module.path(WEIGHTS), reusable.modules.get(role) if reusable else None
            if reusable and before and before.format == module.format:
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


def _decoder_inputs(decoder: Decoder) -> dict[str, Input]:
    return {
        "input_ids": Input(1, "rows", torch.int32),
        "inputs_embeds": Input(decoder.hidden_size, "rows"),
        "cache_position": Input(1, "rows", torch.int32),
        "attention_end": Input(1, "rows", torch.int32),
        "query_position": Input(1, "wanted", torch.int32),
    }
