"""The chat template and named tokens in a folder, wherever transformers would find them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

TEMPLATE, TOKENS = "chat_template.jinja", "tokenizer_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# Every file that `read` may open, but for that one.
FILES = (TEMPLATE, TOKENS, "chat_template.json", "processor_config.json", "special_tokens_map.json")


class Files(Protocol):
    """A checkpoint, an artifact or an adapter's folder."""

    def has(self, name: str) -> bool: ...
    def text(self, name: str) -> str: ...
    def json(self, name: str) -> dict[str, Any]: ...


def stored(files: Files, name: str) -> dict[str, Any]:
    """An absent file reads as an empty object."""
    return files.json(name) if files.has(name) else {}


@dataclass(frozen=True)
class ChatFormat:
    template: str | None = None
    tokens: Mapping[str, str] = field(default_factory=dict)  # by name, such as bos_token
    tool_template: str | None = None  # in place of `template`, for a request with tools


def read(files: Files, has_processor: bool) -> ChatFormat:
    # Tokenizers and processors look in different orders. We also try the other one's files.
    order = [TEMPLATE, TOKENS, "chat_template.json", "processor_config.json"]
    if has_processor:
        order = ["processor_config.json", "chat_template.json", TEMPLATE, TOKENS]
    templates = (
        files.text(name) if name == TEMPLATE else _named(files.json(name).get("chat_template"))
        for name in order
        if files.has(name)
    )
    named = stored(files, TOKENS)
    if "added_tokens_decoder" not in named:  # only then does transformers read the older file
        named = named | stored(files, "special_tokens_map.json")
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    tokens = {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}
    tool_template = files.text(TOOL_TEMPLATE) if files.has(TOOL_TEMPLATE) else None
    if not (tool_template or files.has(TEMPLATE)):
        tool_template = _named(named.get("chat_template"), "tool_use")
    return ChatFormat(next(filter(None, templates), None), tokens, tool_template)


def _named(template: Any, name: str = "default") -> str | None:
    """A file may hold one template, or several by name."""
    if isinstance(template, list):
        entries = (entry for entry in template if isinstance(entry, dict))
        template = {str(entry.get("name")): entry.get("template") for entry in entries}
    if isinstance(template, dict):
        template = template.get(name)
    elif name != "default":
        return None
    return template if isinstance(template, str) else None
