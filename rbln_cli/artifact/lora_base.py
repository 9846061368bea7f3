"""Holds what an adapter's folder says about its base model against the model that we have.

PEFT may save whole tensors of the base beside a LoRA, and a trainer saves its tokenizer and chat
template there. Where they repeat the model's, they are dropped.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbln_cli.artifact import chat_format, packing
from rbln_cli.artifact.chat_format import ChatFormat, Files
from rbln_cli.artifact.lora import HEAD, MERGE, PROMPT_FILES, TABLE, Lora
from rbln_cli.artifact.manifest import Vision
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import BFLOAT16, Array, is_float, to_float32
from rbln_cli.errors import RblnError, RecipeError, listing
from rbln_cli.textfile import read_json, read_text

MAX_FILE_CHARACTERS = 1 << 28
_ROWS = 128 * packing.PANEL  # compared at a time
# The most that rounding to each format moves a row, as a share of its length. An int4 head has a
# remainder, which makes it as fine as int8.
_ROUNDING = {"float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-8, "int8": 0.02, "int4": 0.02}


def check_copies(adapter: str, copies: Mapping[str, Array], tensors: Mapping[str, Array]) -> None:
    """Against a checkpoint's tensors."""
    for name, copy in copies.items():
        base = tensors.get(name, tensors.get(_if_tied(name)))
        if base is None or not _is_same(copy, base):
            raise _changed(adapter, name, RecipeError)


def _is_same(copy: Array, base: Array) -> bool:
    def rows(start: int) -> Array:
        return base[start : start + _ROWS]

    return base.shape == copy.shape and _agree(copy, rows, _format(base))


def check_packed_copies(adapter: str, copies: Mapping[str, Array], artifact: Artifact) -> None:
    """Against an artifact's weights."""
    for name, copy in copies.items():
        if not (
            _is_packed(copy, name, artifact) or _is_packed(copy, _if_tied(name), artifact, name)
        ):
            raise _changed(adapter, name, RblnError)


def _if_tied(name: str) -> str:
    return f"{TABLE}.weight" if name == f"{HEAD}.weight" else name


def _is_packed(copy: Array, name: str, artifact: Artifact, instead_of: str = "") -> bool:
    role, _, path = name.partition(".")
    if (module := artifact.manifest.modules.get(role)) is None or copy.ndim != 2:
        return False
    weights, graph = artifact.weights(module), next(iter(artifact.graphs(module).values()))
    op = next((op for op in graph.ops if op.tensors.get("weight") == path), None)
    if op is None or instead_of.partition(".")[2] in weights:
        return False
    format, depth = str(op.attributes["format"]), copy.shape[1]
    parts = [weights[op.tensors[key]] for key in ("weight", "remainder") if key in op.tensors]
    count = op.attributes.get("count") or sum(op.parts.values())
    if count != len(copy) or parts[0].shape[1] != packing.panel_bytes(format, depth):
        return False

    def rows(start: int) -> Array:
        panels = slice(start // packing.PANEL, (start + _ROWS) // packing.PANEL)
        return np.sum([packing.unpack(part[panels], format, depth) for part in parts], axis=0)

    return _agree(copy, rows, format)


def _agree(copy: Array, rows: Callable[[int], Array], format: str) -> bool:
    """`rows` gives the model's from a given one on."""
    if not is_float(copy):
        return False
    allowed = _ROUNDING[format] + _ROUNDING[_format(copy)]
    for start in range(0, len(copy), _ROWS):
        theirs = to_float32(copy[start : start + _ROWS])
        errors = np.linalg.norm(theirs - to_float32(rows(start))[: len(theirs)], axis=1)
        if not (errors <= allowed * np.linalg.norm(theirs, axis=1) + 1e-5).all():
            return False
    return True


def _format(tensor: Array) -> str:
    return {BFLOAT16: "bfloat16", np.dtype(np.float16): "float16"}.get(tensor.dtype, "float32")


def _changed(adapter: str, name: str, error: type[RblnError]) -> RblnError:
    return error(
        f"adapter '{adapter}' holds a whole {name.partition('.')[2]} that is not this model's; "
        f"check that it was trained on this model, or {MERGE}"
    )


@dataclass(frozen=True)
class _Folder:
    path: Path

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def text(self, name: str) -> str:
        return read_text(self.path / name, MAX_FILE_CHARACTERS)

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name, MAX_FILE_CHARACTERS)


def with_chat_format(
    lora: Lora, folder: Path, base: Files, task: str, vision: Vision | None
) -> Lora:
    """`base` is the artifact, made or planned."""
    own = _Folder(folder)
    if not any(map(own.has, (*PROMPT_FILES, "modules.json"))):
        return lora
    theirs, ours = (chat_format.read(files, bool(vision)) for files in (own, base))
    _check_added_tokens(lora.name, own, base, _mere_padding(theirs))
    template = theirs.template if theirs.template != ours.template else None
    tokens = {
        k: v for k, v in theirs.tokens.items() if k != "pad_token" and v != ours.tokens.get(k)
    }
    notes = list(lora.notes)
    if vision and (keys := _other_image_settings(own, base)):
        notes.append(
            f"Adapter '{lora.name}' was saved with another {listing(keys)} for images, and the "
            "model's are used instead; to match it, set them under the recipe's image"
        )
    if not (theirs.template or ours.template) and _frames_differ(own, base):
        notes.append(
            f"The tokenizer of adapter '{lora.name}' may put other tokens around a text, and the "
            f"model's is used instead; to match it, {MERGE} with that tokenizer"
        )
    if task != "chat" and (template or own.has("modules.json")):
        notes.append(
            f"Adapter '{lora.name}' runs with the model's pooling, prompt and template, not with "
            "any in its own folder; if you changed those in training, compile a merged model"
        )
    chat = ChatFormat(template, tokens) if task == "chat" and (template or tokens) else None
    return replace(lora, chat=chat, notes=notes)


def _other_image_settings(own: Files, base: Files) -> list[str]:
    name = "preprocessor_config.json"
    theirs = chat_format.stored(own, "processor_config.json").get("image_processor")
    theirs, ours = theirs or chat_format.stored(own, name), chat_format.stored(base, name)
    shared = (key for key in theirs if key in ours and not key.endswith(("_type", "_class")))
    return [key for key in shared if theirs[key] not in (None, ours[key])]


def _frames_differ(own: Files, base: Files) -> bool:
    if not (own.has("tokenizer.json") and base.has("tokenizer.json")):
        return False
    theirs, ours = (files.json("tokenizer.json").get("post_processor") for files in (own, base))
    return theirs != ours


def _mere_padding(format: ChatFormat) -> str | None:
    """Trainers often add a pad token, which no prompt ever holds."""
    pad, template = format.tokens.get("pad_token"), format.template or ""
    is_used = list(format.tokens.values()).count(pad or "") > 1 or "pad_token" in template
    return None if not pad or is_used or pad in template else pad


def _check_added_tokens(adapter: str, own: Files, base: Files, padding: str | None) -> None:
    theirs = {text: id for text, id in _added_tokens(own).items() if text != padding}
    if not theirs or not base.has("tokenizer.json"):
        return
    ours = _added_tokens(base)
    if new := [text for text, id in theirs.items() if ours.get(text) != id]:
        vocabulary = base.json("tokenizer.json").get("model", {}).get("vocab")
        if isinstance(vocabulary, dict):  # a word that it only marks as a token keeps its id
            new = [text for text in new if vocabulary.get(text) != theirs[text]]
    if new:
        raise RblnError(
            f"adapter '{adapter}' was trained with tokens that this model's tokenizer lacks: "
            f"{listing(new)}; {MERGE}, with the adapter's tokenizer"
        )


def _added_tokens(files: Files) -> dict[str, int]:
    """The id of each."""
    stored = partial(chat_format.stored, files)
    try:
        listed = stored(chat_format.TOKENS).get("added_tokens_decoder") or {}
        found = stored("added_tokens.json") | {t["content"]: int(i) for i, t in listed.items()}
        return found | {
            t["content"]: t["id"] for t in stored("tokenizer.json").get("added_tokens", ())
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RblnError(
            f"a tokenizer's added tokens are damaged: {error!r}; save it again"
        ) from None
