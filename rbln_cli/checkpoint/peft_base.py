"""Compares the whole tensors that PEFT may save beside a LoRA with the model's. Where they repeat
the model's, they are dropped."""

from collections.abc import Callable, Mapping

import numpy as np

from rbln_cli.artifact import packing
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array, is_float, to_float32
from rbln_cli.checkpoint.peft import HEAD, MERGE, TABLE
from rbln_cli.checkpoint.tensors import float_format
from rbln_cli.errors import RblnError, RecipeError

_ROWS = 128 * packing.PANEL  # compared at a time
# The most that rounding to each format moves a row, as a share of its length. An int4 head has a
# remainder, which makes it as fine as int8.
_ROUNDING = {"float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-8, "int8": 0.02, "int4": 0.02}


def check_copies(adapter: str, copies: Mapping[str, Array], tensors: Mapping[str, Array]) -> None:
    """Refuses an adapter whose copies of base tensors differ from a checkpoint's."""
    for name, copy in copies.items():
        base = tensors.get(_stored_name(name, name in tensors))
        if base is None or not _matches_tensor(copy, base):
            raise RecipeError(_changed_message(adapter, name))


def check_packed_copies(adapter: str, copies: Mapping[str, Array], artifact: Artifact) -> None:
    """Refuses an adapter whose copies of base tensors differ from an artifact's packed weights."""
    for name, copy in copies.items():
        if not _matches_packed(adapter, copy, name, artifact):
            raise RblnError(_changed_message(adapter, name))


def _stored_name(name: str, is_stored: bool) -> str:
    """A tied head is stored only as the embedding table."""
    return f"{TABLE}.weight" if name == f"{HEAD}.weight" and not is_stored else name


def _matches_tensor(copy: Array, base: Array) -> bool:
    if base.shape != copy.shape:
        return False
    return _agree(copy, lambda start: base[start : start + _ROWS], float_format(base))


def _matches_packed(adapter: str, copy: Array, name: str, artifact: Artifact) -> bool:
    role, _, path = name.partition(".")
    module = artifact.manifest.modules.get(role)
    if module is None or copy.ndim != 2:
        return False
    weights = artifact.weights(module)
    path = _stored_name(name, path in weights).partition(".")[2]
    graph = next(iter(artifact.graphs(module).values()))
    op = next((op for op in graph.ops if op.tensors.get("weight") == path), None)
    if op is None:
        return False
    format, depth = str(op.attributes["format"]), copy.shape[1]
    has_eight_bits = "remainder" in op.tensors and "remainder_format" not in op.attributes
    if format in packing.GRIDS and not has_eight_bits:  # its rounding would hide a fine-tuning
        raise RblnError(
            f"adapter '{adapter}' holds a whole {name.partition('.')[2]}, and this artifact's has "
            "too few bits to tell whether the two differ; list the adapter under `adapters` in the "
            "recipe, which compares it with the checkpoint's"
        )
    parts = [weights[op.tensors[key]] for key in ("weight", "remainder") if key in op.tensors]
    count = op.attributes.get("count") or sum(op.parts.values())
    if count != len(copy) or parts[0].shape[1] != packing.panel_bytes(format, depth):
        return False

    def rows(start: int) -> Array:
        panels = slice(start // packing.PANEL, (start + _ROWS) // packing.PANEL)
        return np.sum([packing.unpack(part[panels], format, depth) for part in parts], axis=0)

    return _agree(copy, rows, format)


def _agree(copy: Array, rows: Callable[[int], Array], format: str) -> bool:
    """Compares up to rounding. `rows(start)` gives the model's next `_ROWS` rows."""
    if not is_float(copy):
        return False
    allowed = _ROUNDING[format] + _ROUNDING[float_format(copy)]
    for start in range(0, len(copy), _ROWS):
        theirs = to_float32(copy[start : start + _ROWS])
        errors = np.linalg.norm(theirs - to_float32(rows(start))[: len(theirs)], axis=1)
        if not (errors <= allowed * np.linalg.norm(theirs, axis=1) + 1e-5).all():
            return False
    return True


def _changed_message(adapter: str, name: str) -> str:
    return (
        f"adapter '{adapter}' holds a whole {name.partition('.')[2]} that is not this model's; "
        f"check that it was trained on this model, or {MERGE}"
    )
