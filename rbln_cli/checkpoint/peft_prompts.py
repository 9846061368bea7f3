"""Compares the tokenizer and the chat template that a trainer saved beside an adapter with the
model's. Where they repeat the model's, they are dropped."""

from dataclasses import replace

from rbln_cli.artifact import chat_format
from rbln_cli.artifact.chat_format import ChatFormat, Files, stored
from rbln_cli.artifact.lora import Lora
from rbln_cli.checkpoint.files import TextFiles
from rbln_cli.checkpoint.peft import MERGE
from rbln_cli.errors import RblnError, listing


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
