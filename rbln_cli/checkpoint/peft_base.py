"""Checks what an adapter's folder says about its base model against the model that we have.

PEFT may save whole tensors of the base beside a LoRA, and a trainer saves its tokenizer and chat
template there. Where they repeat the model's, they are dropped.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rbln_cli.artifact import chat_format, packing
from rbln_cli.artifact.chat_format import ChatFormat, Files, stored
from rbln_cli.artifact.lora import Lora
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import Array, is_float, to_float32
from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.checkpoint.peft import HEAD, MERGE, TABLE
from rbln_cli.checkpoint.tensors import float_format
from rbln_cli.errors import RblnError, RecipeError, listing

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


def with_chat_format(
    lora: Lora, adapter: TextFiles, base: Files, is_chat: bool, has_vision: bool
) -> Lora:
    """Adds the adapter's chat format where it differs from that of `base`, an artifact, and notes
    on the differences that cannot be honoured."""
    if not adapter.names:
        return lora
    theirs = chat_format.read(adapter, has_vision)
    ours = chat_format.read(base, has_vision)
    _check_added_tokens(lora.name, adapter, base, _unused_pad_token(theirs))
    template = theirs.template if theirs.template != ours.template else None
    tokens = {
        key: token
        for key, token in theirs.tokens.items()
        if key != "pad_token" and token != ours.tokens.get(key)
    }
    notes = list(lora.notes)
    if has_vision and (keys := _changed_image_settings(adapter, base)):
        notes.append(
            f"Adapter '{lora.name}' was saved with another {listing(keys)} for images, and the "
            "model's are used instead; to match it, set them under the recipe's image"
        )
    if not (theirs.template or ours.template) and _post_processors_differ(adapter, base):
        notes.append(
            f"The tokenizer of adapter '{lora.name}' may put other tokens around a text, and the "
            f"model's is used instead; to match it, {MERGE} with that tokenizer"
        )
    if not is_chat and (template or adapter.has("modules.json")):
        notes.append(
            f"Adapter '{lora.name}' runs with the model's pooling, prompt and template, not with "
            "any in its own folder; if you changed those in training, compile a merged model"
        )
    chat = ChatFormat(template, tokens) if is_chat and (template or tokens) else None
    return replace(lora, chat=chat, notes=notes)


def _changed_image_settings(adapter: Files, base: Files) -> list[str]:
    name = "preprocessor_config.json"
    theirs = stored(adapter, "processor_config.json").get("image_processor")
    theirs = theirs or stored(adapter, name)
    ours = stored(base, name)
    shared = (key for key in theirs if key in ours and not key.endswith(("_type", "_class")))
    return [key for key in shared if theirs[key] not in (None, ours[key])]


def _post_processors_differ(adapter: Files, base: Files) -> bool:
    name = "tokenizer.json"
    if not (adapter.has(name) and base.has(name)):
        return False
    return adapter.json(name).get("post_processor") != base.json(name).get("post_processor")


def _unused_pad_token(format: ChatFormat) -> str | None:
    """Trainers often add a pad token, which no prompt ever holds."""
    pad, template = format.tokens.get("pad_token"), format.template or ""
    if not pad or pad in template or "pad_token" in template:
        return None
    has_other_name = list(format.tokens.values()).count(pad) > 1
    return None if has_other_name else pad


def _check_added_tokens(name: str, adapter: Files, base: Files, pad_token: str | None) -> None:
    theirs = {text: id for text, id in _added_token_ids(adapter).items() if text != pad_token}
    if not theirs or not base.has("tokenizer.json"):
        return
    ours = _added_token_ids(base)
    if new := [text for text, id in theirs.items() if ours.get(text) != id]:
        vocabulary = base.json("tokenizer.json").get("model", {}).get("vocab")
        if isinstance(vocabulary, dict):  # a word that is only marked as a token keeps its id
            new = [text for text in new if vocabulary.get(text) != theirs[text]]
    if new:
        raise RblnError(
            f"adapter '{name}' was trained with tokens that this model's tokenizer lacks: "
            f"{listing(new)}; {MERGE}, with the adapter's tokenizer"
        )


def _added_token_ids(files: Files) -> dict[str, int]:
    try:
        by_id = stored(files, chat_format.TOKENS).get("added_tokens_decoder") or {}
        ids = stored(files, "added_tokens.json")
        for id, token in by_id.items():
            ids[token["content"]] = int(id)
        for token in stored(files, "tokenizer.json").get("added_tokens", ()):
            ids[token["content"]] = token["id"]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RblnError(
            f"a tokenizer's added tokens are damaged: {error!r}; save it again"
        ) from None
    return ids
