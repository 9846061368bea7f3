"""Opens a folder that optimum-rbln itself made, as if a recipe had."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import DENSE, VENDOR_CONFIG, Adapter, File, Manifest
from rbln_cli.artifact.reader import Artifact
from rbln_cli.checkpoint import assets
from rbln_cli.checkpoint.dense import dense_file
from rbln_cli.checkpoint.source import Source
from rbln_cli.compiler import encoder_settings
from rbln_cli.compiler.decoder_rules import is_recurrent
from rbln_cli.compiler.tower_settings import resize_tower
from rbln_cli.errors import ArtifactError, listing
from rbln_cli.hub import client as hub
from rbln_cli.models import FAMILIES
from rbln_cli.models.family import PatchEncoder, TorchModel
from rbln_cli.recipe.schema import Recipe
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import limits
from rbln_cli.targets.npu.families import npu_family
from rbln_cli.targets.npu.manifest import folders, manifest_fields
from rbln_cli.targets.npu.summary import summarize

_RECOMPILE = "compile it with `rbln compile`"


class VendorArtifact(Artifact):
    """The manifest and our own settings files are made in memory as the folder is opened."""

    def __init__(self, path: Path, config: vendor.Config) -> None:
        self.path = path
        if missing := set(summarize(path, None, config)["missing"]) - {"tokenizer.json"}:
            raise ArtifactError(
                f"{path} lacks {listing(missing)}; copy it whole, or compile it again"
            )
        source = _source(path, vendor.architecture(config))
        model_config = source.config()
        model = source.family.build(model_config)
        if error := next(_errors(model, config, model_config), None):
            raise ArtifactError(f"{path} cannot give right answers as it was compiled: {error}")
        keys = _recipe_keys(source, model, config)
        recipe = Recipe(model=str(path), target="npu", **keys)
        resize_tower(recipe, source, model)
        if isinstance(model.vision, PatchEncoder):
            _fit_image_budget(model.vision, dict(vendor.modules(config))[model.folders["vision"]])
        entries = vendor.adapters(vendor.language_model(config))
        sentence = encoder_settings.sentence_settings(recipe, source, model)
        self.manifest = Manifest(
            **manifest_fields(model, config),
            task=source.family.task,
            recipe=msgspec.to_builtins(keys),
            text=encoder_settings.plan_text(recipe, model, sentence),
            embedding=encoder_settings.plan_embedding(recipe, source, model, sentence),
            classes=encoder_settings.plan_classes(source, model_config, sentence),
            caveats=limits.caveats(model, source.architecture),
            adapters={entry["lora_name"]: _adapter(entry) for entry in entries},
        )
        texts = assets.collect(source, model_config, recipe, model)
        self._files = {name: text.encode() for name, text in texts.items()}
        if (embedding := self.manifest.embedding) and embedding.dense:
            self._files[DENSE] = b"".join(dense_file(source, embedding.dense))
        for folder, _ in vendor.modules(config):
            for file in filter(Path.is_file, (path / folder).iterdir()):
                name = file.relative_to(path).as_posix()
                self.manifest.files[name] = File(size_bytes=file.stat().st_size, sha256="")
                if file.name == VENDOR_CONFIG:
                    self._files[name] = file.read_bytes()


def _source(path: Path, architecture: str) -> Source:
    """config.json still declares the checkpoint's class, which may not be the one compiled."""
    names = [file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/*"))]
    source = Source(str(path), hub.Folder(path, sorted(names)))
    model_type = source.json("config.json").get("model_type")
    for family in FAMILIES:
        if family.model_type == model_type and family.architecture == architecture:
            if not architecture.endswith("ForSequenceClassification"):  # whose labels decide
                source.family = family
            return source
    raise ArtifactError(
        f"{path} holds {architecture} (model_type {model_type}), which rbln can inspect but not "
        "run; load it with optimum-rbln"
    )


def _errors(model: TorchModel, config: vendor.Config, hf_config: Any) -> Iterator[str]:
    architecture = vendor.architecture(config)
    yield from limits.model_errors(model, architecture, hf_config)
    if npu_family(architecture).max_inputs:
        yield from limits.input_name_errors(config["model_input_names"], architecture)
    if needed := limits.projector_input(model, architecture):
        folder, name, shape = needed
        graph = dict(vendor.modules(config))[folder]["_compile_cfgs"][0]
        if vendor.input_shapes(graph)[name] != shape:
            yield f"its input {name} does not have the tower's shape, {shape}; {_RECOMPILE}"
    text_config = limits.language_config(model, architecture)
    module = vendor.language_model(config)
    if not (text_config and module):
        return
    has_image_phase = "image_prefill" in module["phases"]
    bidirectional = module["use_position_ids"] and not has_image_phase
    if bidirectional == text_config.causal:
        verb = "see" if bidirectional else "do not see"
        yield f"its tokens {verb} those after them; {_RECOMPILE}"
    if module["max_seq_len"] < module["prefill_chunk_size"]:
        yield f"one padded chunk overruns its cache; {_RECOMPILE}"
    keeps_one_row = module["logits_to_keep"] == 1
    slides = module["cache_impl"] != "static" and not has_image_phase
    # An encoder needs every row, and a decoder with a sliding window gives only one.
    has_wrong_rows = keeps_one_row if model.text else slides and not keeps_one_row
    if has_wrong_rows:
        yield f"its prefill does not give the rows that logits_to_keep promises; {_RECOMPILE}"
    if module["use_attention_mask"] and not npu_family(architecture).takes_mask:
        yield f"its prefill's mask is not causal; {_RECOMPILE}"
    if limits.has_causal_image_layers(model):
        yield f"an image's tokens look ahead in its full-attention layers too; {_RECOMPILE}"
    if is_recurrent(text_config):
        yield from _state_errors(module, hf_config.get_text_config())


def _state_errors(module: vendor.Config, hf_config: Any) -> Iterator[str]:
    if module["batch_size"] > 1 and module.get("_requires_batch_sort"):
        yield f"its batch must be sorted, and a recurrent state cannot leave its row; {_RECOMPILE}"
    if module["logits_to_keep"] != 1:
        yield f"its recurrent layers need logits_to_keep to be 1; {_RECOMPILE}"
    fraction = hf_config.rope_parameters.get("partial_rotary_factor", 1.0)
    if getattr(hf_config, "partial_rotary_factor", 1.0) != fraction:
        yield f"it does not rotate the {fraction} of each head that its config says; {_RECOMPILE}"


def _fit_image_budget(tower: PatchEncoder, module: vendor.Config) -> None:
    patches = tower.spec.patches
    assert patches
    room = max(module.get("max_soft_tokens") or [max(module["max_seq_len"]) // patches.merge**2])
    tower.set_budget(min(patches.default_tokens, room), room)


def _recipe_keys(source: Source, model: TorchModel, config: vendor.Config) -> dict[str, Any]:
    """The keys of a recipe that would have compiled this config."""
    if not model.text:
        return _tower_keys(config) if "image_size" in config else {}
    module = dict(vendor.modules(config))[folders(model)["text"]]
    if model.decoder:  # the batch's rows go to beams first, and then to texts
        beams = encoder_settings.num_beams(Recipe(model=source.name, target="npu"), source)
        batch_size = max(1, module["batch_size"] // beams)
        return {"enc_max_seq_len": module["enc_max_seq_len"], "batch_size": batch_size}
    if chunk := module.get("prefill_chunk_size"):
        length = module["max_seq_len"] // chunk * chunk if model.text.config.causal else chunk
        return {"max_seq_len": length, "output_hidden_states": module["output_hidden_states"]}
    batch_size, length = vendor.input_shapes(module["_compile_cfgs"][0])["input_ids"]
    return {"max_seq_len": min(length, model.text.config.max_positions), "batch_size": batch_size}


def _tower_keys(config: vendor.Config) -> dict[str, Any]:
    size = config["image_size"]
    if isinstance(size, dict):
        size = size["height"], size["width"]
    elif isinstance(size, int):
        size = size, size
    return {"image_size": tuple(size)} | {k: True for k in vendor.TOWER_SWITCHES if config.get(k)}


def _adapter(entry: vendor.Config) -> Adapter:
    targets = entry["target_modules"] or []
    if entry["use_rslora"] and entry["scaling_factor"] == 1 and entry["r"] > 1:
        cause = "scales rsLoRA too weakly"
    elif isinstance(targets, str) or any("." in target for target in targets):
        cause = "skips modules named by their path"
    else:
        return Adapter(
            path="", scaling_factor=1.0, rank=entry["r"], target_modules=targets, size_bytes=0
        )
    raise ArtifactError(
        f"adapter '{entry['lora_name']}' was compiled wrongly, since optimum-rbln {cause}; compile "
        "the model with `rbln compile`, which corrects that"
    )
