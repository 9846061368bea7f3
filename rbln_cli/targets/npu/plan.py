"""Turns a recipe into optimum-rbln's options for each folder of an artifact, and foresees as much
of rbln_config.json as `--dry-run` shows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rbln_cli.compiler.build import Build
from rbln_cli.compiler.encoder_settings import (
    INPUT_NAMES,
    keys_for_other_models,
    num_beams,
    summary_length,
)
from rbln_cli.errors import RecipeError
from rbln_cli.models.text import TextConfig
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import limits, rules
from rbln_cli.targets.npu.chips import ATOM, chip_named
from rbln_cli.targets.npu.manifest import folders
from rbln_cli.units import parse_budget

Shapes = dict[str, list[int]]


@dataclass
class Part:
    """One of the vendor's modules."""

    architecture: str
    options: vendor.Config
    graphs: dict[str, Shapes] = field(default_factory=dict)
    derived: vendor.Config = field(default_factory=dict)  # what the vendor will add to the options


class Plan:
    def __init__(self, build: Build, npu: str | None, dtype: str) -> None:
        self._build, self._npu, self._dtype = build, npu, dtype
        recipe, model, text = build.recipe, build.model, build.text
        self._architecture = architecture = build.source.architecture
        self._role = limits.language_role(model, architecture)
        self._recipe = recipe
        if text and self._role:  # the vendor reads a batch row by row, so more would only add cache
            self._recipe = msgspec.structs.replace(
                recipe, max_seq_len=text.max_seq_len, batch_size=1, decoder_batch_sizes=None
            )
        self.traits = None
        if config := limits.language_config(model, architecture):
            vision = build.vision
            self.traits = rules.Traits(
                max_positions=config.max_positions,
                windows=config.windows,
                gemma=architecture.startswith("Gemma3"),
                multimodal=vision is not None,
                bidirectional_tokens=vision.tokens_per_tile
                if vision and vision.bidirectional
                else None,
                head=text is None,
                causal=config.causal,
            )

    def faults(self) -> Iterator[str]:
        yield from rules.faults(self._recipe, self.traits, self._npu)
        yield from limits.key_faults(self._recipe, self._build.model, self._architecture)

    def parts(self) -> dict[str, Part]:
        """By folder. Only for a plan with no faults."""
        model, architecture = self._build.model, self._architecture
        if model.text and model.decoder:
            return {"": self._summarizer()}
        found = {"": Part(architecture, {})}
        if architecture.startswith("ColPali"):
            found[""].options["output_hidden_states"] = bool(self._recipe.output_hidden_states)
            found["vlm"] = Part("PaliGemmaModel", {})
        for role, folder in folders(model).items():
            name = limits.class_of(model, role, architecture)
            if role == self._role:
                found[folder] = self._language_model(name, getattr(model, role).config)
            else:
                found[folder] = self._tower(name) if role == "vision" else self._encoder(name)
        if architecture.startswith("Blip2") and model.vision:
            # The vendor takes this key, which is a width elsewhere, for the number of patches.
            patches = {"image_text_hidden_size": model.vision.tower.patches}
            found["qformer"] = Part("Blip2QFormerModel", patches)
        return found

    def expected(self, parts: dict[str, Part]) -> vendor.Config:
        def module(part: Part) -> vendor.Config:
            graphs = [
                {
                    "compiled_model_name": graph,
                    "input_info": [
                        [name, shape, "int64" if name in INPUT_NAMES else self._dtype]
                        for name, shape in inputs.items()
                    ],
                    "npu": self._npu,
                    "num_devices": part.options.get("num_devices"),
                }
                for graph, inputs in part.graphs.items()
            ]
            header = vendor.header(part.architecture, self._dtype)
            saved = part.options.items()
            options = {k: v for k, v in saved if k not in ("num_devices", "memory_budget")}
            return header | {"_compile_cfgs": graphs} | options | part.derived

        return vendor.nest({folder: module(part) for folder, part in parts.items()})

    def unused_keys(self, parts: dict[str, Part]) -> list[str]:
        """Keys that the recipe gives and that reach none of the vendor's options."""
        recipe, model = self._build.recipe, self._build.model
        used = {key for part in parts.values() for key in part.options}
        optional = [*rules.LANGUAGE_KEYS, "memory_budget", "image_prefill_chunk_size"]
        idle = [key for key in optional if getattr(recipe, key) and key not in used]
        if self.traits and None not in self.traits.windows and recipe.kvcache_num_blocks:
            idle.append("kvcache_num_blocks")
        if (recipe.batch_size or 1) > 1 and (self._role == "text" or model.roles == ["vision"]):
            idle.append("batch_size")
        if len(recipe.buckets or ()) > 1 and "model_input_names" not in used:
            idle.append("a list for max_seq_len")
        if recipe.output_attentions and model.text:
            idle.append("output_attentions for texts")
        return keys_for_other_models(recipe, model) + idle

    def _language_model(self, name: str, config: TextConfig) -> Part:
        assert self.traits
        recipe, chip = self._recipe, chip_named(self._npu) or ATOM
        options = rules.decoder_options(recipe, self.traits, chip)
        quantization = msgspec.to_builtins(recipe.quantization) or {}
        options |= {"num_devices": recipe.num_devices} if recipe.num_devices else {}
        options |= {"quantization": quantization} if quantization else {}
        if recipe.memory_budget and not options["kvcache_num_blocks"]:
            options["memory_budget"] = parse_budget(recipe.memory_budget, chip.usable_bytes)
            if options["memory_budget"] > chip.usable_bytes:
                raise RecipeError(
                    f"memory_budget {recipe.memory_budget} is more than {chip.name} has; use 100%"
                )

        def fed(*rows: int) -> Shapes:
            embeds = options["use_inputs_embeds"]
            return (
                {"inputs_embeds": [*rows, config.hidden_size]} if embeds else {"input_ids": [*rows]}
            )

        phases = [phase for phase in options["phases"] if phase != "decode"]
        graphs = {phase: fed(1, options["prefill_chunk_size"]) for phase in phases}
        graphs |= {f"decoder_batch_{n}": fed(n, 1) for n in options.get("decoder_batch_sizes", ())}
        dtype = "float8_e4m3fn" if quantization.get("kv_caches") == "fp8" else self._dtype
        return Part(name, options, graphs, _cache(config, options["kvcache_block_size"], dtype))

    def _tower(self, name: str) -> Part:
        recipe, vision = self._recipe, self._build.vision
        assert vision
        size = [vision.height, vision.width]
        options: vendor.Config = {}
        if vision.image_token_id is None:
            options = {"batch_size": 1, "image_size": size}
        elif recipe.vision_tower and recipe.vision_tower.num_devices:
            options = {"num_devices": recipe.vision_tower.num_devices}
        if vision.image_token_id is None and not name.startswith("DepthAnything"):
            options |= {key: bool(getattr(recipe, key)) for key in vendor.TOWER_SWITCHES}
        return Part(name, options, {"compiled_model": {"pixel_values": [1, 3, *size]}})

    def _encoder(self, name: str) -> Part:
        recipe, text = self._recipe, self._build.text
        assert text
        options: dict[str, Any] = {"batch_size": text.batch_size}
        inputs = {"input_ids": [text.batch_size, text.max_positions]}
        if limits.takes_input_names(name):
            asked = recipe.model_input_names or INPUT_NAMES[: 3 if text.token_types else 2]
            names = [name for name in INPUT_NAMES if name in asked]
            buckets = list(recipe.buckets or ())
            lengths = buckets if len(buckets) > 1 else text.max_seq_len
            options |= {"max_seq_len": lengths, "model_input_names": names}
            inputs = {name: [text.batch_size, text.max_seq_len] for name in names}
        return Part(name, options, {"compiled_model": inputs})

    def _summarizer(self) -> Part:
        """The vendor's batch is a row for each beam of each text."""
        recipe, model, text = self._recipe, self._build.model, self._build.text
        assert text and model.decoder
        rows, config = text.batch_size * num_beams(recipe, self._build.source), model.decoder.config
        lengths = {"cross": text.max_seq_len, "self": summary_length(recipe, model)}
        caches = {
            f"{kind}_key_value_states_{i}": [
                rows,
                config.layer.heads,
                length,
                config.layer.head_dim,
            ]
            for kind, length in lengths.items()
            for i in range(2 * len(config.windows))
        }
        options = {
            "batch_size": rows,
            "enc_max_seq_len": lengths["cross"],
            "dec_max_seq_len": lengths["self"],
            "use_attention_mask": bool(recipe.use_attention_mask),
        }
        graphs = {"encoder": {"input_ids": [1, text.max_seq_len]}}
        graphs["decoder"] = {"input_ids": [rows, 1]} | caches
        return Part(self._architecture, options, graphs)


def _cache(config: TextConfig, block_size: int, dtype: str) -> vendor.Config:
    window = max(filter(None, config.windows), default=None)
    mixed = "hybrid" if None in config.windows else "sliding_window"
    metas = [
        {
            "shape": [1, config.layer.kv_heads, own or block_size, config.layer.head_dim],
            "layer_type": "sliding_attention" if own else "full_attention",
            "dtype": dtype,
        }
        for own in config.windows
        for _ in "kv"
    ]
    return {
        "cache_impl": mixed if window else "static",
        "sliding_window": window,
        "cache_metas": metas,
    }
