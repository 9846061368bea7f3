"""Opens a folder that optimum-rbln itself made, as if a recipe had."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import VENDOR_CONFIG, Adapter, File
from rbln_cli.artifact.reader import Artifact
from rbln_cli.checkpoint import assets
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler.encoder_settings import (
    embedding_settings,
    num_beams,
    text_settings,
    tower_size,
)
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.hub import client as hub
from rbln_cli.models import FAMILIES
from rbln_cli.models.family import TorchModel
from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import limits, patches
from rbln_cli.targets.npu.manifest import describe, folders
from rbln_cli.targets.npu.summary import summarize


class VendorArtifact(Artifact):
    """Its manifest, and its settings in our one place for each, are worked out as it is opened."""

    def __init__(self, path: Path, config: vendor.Config) -> None:
        self.path = path
        summary = summarize(path, None, config)
        if absent := set(summary["missing"]) - {"tokenizer.json"}:
            raise ArtifactError(
                f"{path} lacks {listing(absent)}; copy it whole, or compile it again"
            )
        source = _source(path, vendor.architecture(config))
        settings = source.config()
        model = source.family.build(settings)
        if fault := next(_faults(model, config), None):
            raise ArtifactError(f"{path} cannot give right answers as it was compiled: {fault}")
        keys = _recipe_keys(source, model, config)
        recipe = Recipe(model=str(path), target="npu", **keys)
        if (size := tower_size(recipe, source, model)) is not None:
            model = source.family.build(settings, size)
        entries = vendor.adapters((vendor.decoder_of(config) or ("", {}))[1])
        self.manifest = describe(
            model,
            config,
            task=source.family.task,
            recipe=msgspec.to_builtins(keys),
            text=text_settings(recipe, source, model),
            embedding=embedding_settings(recipe, source, model),
            adapters={entry["lora_name"]: _adapter(entry) for entry in entries},
        )
        texts = assets.collect(source, settings, recipe, model)
        self._files = {name: text.encode() for name, text in texts.items()}
        for folder, _ in vendor.modules(config):
            for file in (file for file in (path / folder).iterdir() if file.is_file()):
                name = file.relative_to(path).as_posix()
                self.manifest.files[name] = File(size_bytes=file.stat().st_size, sha256="")
                if file.name == VENDOR_CONFIG:
                    self._files[name] = file.read_bytes()


def _source(path: Path, architecture: str) -> Source:
    """Its config.json still declares the checkpoint's class, which may not be the one compiled."""
    names = [file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/*"))]
    source = Source(str(path), hub.Folder(path, sorted(names)))
    wanted = (source.json("config.json").get("model_type"), architecture)
    family = next((f for f in FAMILIES if (f.model_type, f.architecture) == wanted), None)
    if family is None:
        raise ArtifactError(
            f"{path} holds {architecture} (model_type {wanted[0]}), which rbln can inspect but "
            "not run; load it with optimum-rbln"
        )
    source.family = family
    return source


def _faults(model: TorchModel, config: vendor.Config) -> Iterator[str]:
    architecture, nested = vendor.architecture(config), dict(vendor.modules(config))
    yield from limits.model_faults(model, architecture)
    if limits.takes_input_names(architecture):
        yield from limits.input_name_faults(config["model_input_names"], architecture)
    again = "compile it with `rbln compile`"
    if model.vision and (shapes := patches.image_inputs(model, architecture)):
        folder, name, shape = shapes
        if vendor.inputs(nested[folder]["_compile_cfgs"][0])[name] != shape:
            yield f"its input {name} does not have the tower's shape, {shape}; {again}"
    language = limits.language_config(model, architecture)
    if not (language and (found := vendor.decoder_of(config))):
        return
    own = found[1]
    bidirectional = own["use_position_ids"] and "image_prefill" not in own["phases"]
    if bidirectional == language.causal:
        yield f"its tokens {'see' if bidirectional else 'do not see'} those after them; {again}"
    if own["max_seq_len"] < own["prefill_chunk_size"]:
        yield f"one padded chunk overruns its cache; {again}"
    gives_one = own["logits_to_keep"] == 1
    slides = own["cache_impl"] != "static" and "image_prefill" not in own["phases"]
    if gives_one if model.text else slides and not gives_one:
        yield f"its prefill does not give the rows that logits_to_keep promises; {again}"


def _recipe_keys(source: Source, model: TorchModel, config: vendor.Config) -> dict[str, Any]:
    nested, keys = dict(vendor.modules(config)), dict[str, Any]()
    if "image_size" in config:  # a tower on its own
        size = config["image_size"]
        size = (size["height"], size["width"]) if isinstance(size, dict) else size
        keys["image_size"] = (size, size) if isinstance(size, int) else tuple(size)
        keys |= {key: True for key in vendor.TOWER_SWITCHES if config.get(key)}
    if not model.text:
        return keys
    own = nested[folders(model)["text"]]
    if model.decoder:  # its rows go to beams first, and then to texts
        beams = num_beams(Recipe(model=source.name, target="npu"), source)
        texts = max(1, own["batch_size"] // beams)
        return {"enc_max_seq_len": own["enc_max_seq_len"], "batch_size": texts}
    if chunk := own.get("prefill_chunk_size"):
        most = own["max_seq_len"] // chunk * chunk if model.text.config.causal else chunk
        return {"max_seq_len": most, "output_hidden_states": own["output_hidden_states"]}
    batch_size, length = vendor.inputs(own["_compile_cfgs"][0])["input_ids"]
    return {"max_seq_len": length, "batch_size": batch_size}


def _adapter(entry: vendor.Config) -> Adapter:
    name, targets = entry["lora_name"], entry["target_modules"] or []
    weak = entry["use_rslora"] and entry["scaling_factor"] == 1 and entry["r"] > 1
    if weak or isinstance(targets, str) or any("." in target for target in targets):
        cause = "scales rsLoRA too weakly" if weak else "skips modules named by their path"
        raise ArtifactError(
            f"adapter '{name}' was compiled wrongly, since optimum-rbln {cause}; compile the "
            "model with `rbln compile`, which corrects that"
        )
    return Adapter(
        path="", scaling_factor=1.0, rank=entry["r"], target_modules=targets, size_bytes=0
    )
