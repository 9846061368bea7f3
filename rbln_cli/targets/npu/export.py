"""Has optimum-rbln compile a checkpoint into a folder."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from rbln_cli.artifact.manifest import VENDOR_CONFIG
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import TorchModel
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import patches, sdk

_CLIP_PROJECTIONS = {"text_model": "text_projection", "vision_model": "visual_projection"}


def export(
    source: Source,
    ours: TorchModel,
    options: vendor.Config,
    dtype: str,
    change: Callable[[torch.nn.Module], None],
    folder: Path,
) -> None:
    """`options` are nested as the vendor takes them. `change` may alter the weights first."""
    transformers.logging.disable_progress_bar()
    options = copy.deepcopy(options) | {"create_runtimes": False}
    try:
        theirs = _load(source, options, getattr(torch, dtype))
        change(theirs)
        patches.before_compiling(theirs, ours, getattr(torch, dtype))
        if source.architecture == vendor.PAIRED:
            _export_halves(theirs, ours, options, dtype, folder)
            return
        kind = sdk.vendor_class(source.architecture)
        if (guessed := patches.image_inputs(ours, source.architecture)) and not guessed[0]:
            kind = patches.with_input_shape(kind, guessed[2])
        kind.from_model(theirs, rbln_config=options, model_save_dir=folder)
    except (RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(f"optimum-rbln cannot compile {source.name}: {error}") from None


def _load(source: Source, options: vendor.Config, dtype: torch.dtype) -> Any:
    if options.get("quantization"):
        kind = sdk.vendor_class(source.architecture)
        config, _ = kind.prepare_rbln_config(rbln_config=copy.deepcopy(options))
        return kind.get_pytorch_model(model_id=str(source.path), rbln_config=config)
    # The default attention gives no weights, and the vendor would not notice until a run.
    plain = any(own.get("output_attentions") for own in (options, options.get("vision_model", {})))
    return getattr(transformers, source.architecture).from_pretrained(
        source.path, dtype=dtype, attn_implementation="eager" if plain else None
    )


def _export_halves(
    whole: Any, ours: TorchModel, options: vendor.Config, dtype: str, folder: Path
) -> None:
    """The vendor has no class for CLIP, so each half is a folder that it can load by itself."""
    folder.mkdir()
    root = vendor.header(vendor.PAIRED, dtype)
    shared = {key: value for key, value in options.items() if key not in _CLIP_PROJECTIONS}
    for role, name in ours.folders.items():
        config, projection = getattr(whole, name).config, _CLIP_PROJECTIONS[name]
        config.projection_dim, config.architectures = whole.projection_dim, [ours.classes[role]]
        with torch.device("meta"):
            half = getattr(transformers, ours.classes[role])(config)
        for attribute in (name, projection):
            setattr(half, attribute, getattr(whole, attribute))
        sdk.vendor_class(ours.classes[role]).from_model(
            half.eval(), rbln_config=shared | options[name], model_save_dir=folder / name
        )
        root[name] = json.loads((folder / name / VENDOR_CONFIG).read_bytes())
    (folder / VENDOR_CONFIG).write_text(json.dumps(root))
