"""The markup of one reply, which follows from the chat template, the prompt and the request."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

Schema = dict[str, Any]
State = Literal["start", "reasoning", "answer", "content", "calls"]

# A parser reads a special token as its spelling between these two. No decoded text holds either, so
# ordinary tokens that spell the same stay text.
OPEN, CLOSE = "\ud800", "\ud801"
SPECIAL_TOKEN = re.compile(f"{OPEN}(.*?){CLOSE}", re.DOTALL)
CONTROL = re.compile(r'(<\|"\|>|<[|/]?\w+\|?>|\[/?[A-Z_]+\])')  # how templates spell their markers

HARMONY = "harmony"  # gpt-oss's format, in which a reply is messages on several channels
# What opens the thinking and what closes it. A template that mentions the second has both.
_THINKING = (("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"), ("<think>", "</think>"))
# Each syntax of calls.py, by what a template that teaches it must mention. The first match counts.
_SYNTAXES = {
    HARMONY: ("<|channel|>", "<|message|>", "<|end|>"),
    "gemma4": ("<|tool_call>",),
    "mistral": ("[TOOL_CALLS]", "[ARGS]"),
    "mistral_list": ("[TOOL_CALLS]",),
    "granite": ("<|tool_call|>", "<|start_of_role|>"),
    "qwen_xml": ("<tool_call>", "<function=", "<parameter="),
    "hermes": ("<tool_call>", '"arguments'),
    "llama3": ("<|start_header_id|>", "ipython", '"parameters'),
}


class ReplyFormat(Struct, frozen=True, kw_only=True):
    """It is sent as JSON to the process that follows the grammar."""

    special: dict[str, int] = {}  # the ids of those markers that are special tokens
    thinking: tuple[str, str] | None
    syntax: str | None  # of calls
    state: State = "start"  # where the prompt leaves off
    continues: bool = False  # whether that is inside a message, which the reply goes on with
    tools: dict[str, Schema] = {}  # each one's parameters
    tool_choice: Literal["auto", "none", "required"] = "auto"
    parallel: bool = True
    is_json: bool = False  # whether its content is held to a schema

    def marked(self, text: str) -> str:
        """Markup as a parser reads it."""
        return CONTROL.sub(lambda m: wrap(m[0]) if m[0] in self.special else m[0], text)

    def state_after(self, prompt: str, continued: str | None) -> State:
        """`continued` is the text of a last message that the reply goes on with."""
        if self.thinking is None:
            return "start" if continued is None else "content"
        opener, closer = self.thinking
        if continued is not None:
            return "reasoning" if continued.rfind(opener) > continued.rfind(closer) else "content"
        end = prompt.rstrip()
        return (
            "reasoning" if end.endswith(opener) else "answer" if end.endswith(closer) else "start"
        )


def wrap(spelling: str) -> str:
    return f"{OPEN}{spelling}{CLOSE}"


def find_format(template: str) -> ReplyFormat:
    syntaxes = (name for name, marks in _SYNTAXES.items() if all(m in template for m in marks))
    return ReplyFormat(
        thinking=next((pair for pair in _THINKING if pair[1] in template), None),
        syntax=next(syntaxes, None),
    )


def marker_ids(special: Mapping[int, str]) -> dict[str, int]:
    """`special` has the spelling of each of the tokenizer's special tokens."""
    return {text: id for id, text in special.items() if _is_marker(text)}


def _is_marker(spelling: str) -> bool:
    """Some vocabularies reserve thousands of tokens, each with a number in its name."""
    return bool(CONTROL.fullmatch(spelling)) and not any(map(str.isdigit, spelling))
