"""A conversation. Each turn renders the whole history; the prefix cache makes that cheap."""

import json
from bisect import bisect_left
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import Any, Unpack

from rbln_cli.engine.completion import Completion
from rbln_cli.engine.reply import Reply
from rbln_cli.engine.reply_stream import Piece, as_message, calls_of, text_of
from rbln_cli.errors import PromptTooLongError, RequestError, suggest
from rbln_cli.prompt.images.loading import ImageInput, ImageLoader
from rbln_cli.prompt.messages import Message, read_messages
from rbln_cli.prompt.tools import ToolChoice
from rbln_cli.tasks.base import saved_chat
from rbln_cli.tasks.base.generator import TextGenerator
from rbln_cli.tasks.base.request import Settings, TaskRequest, inlined
from rbln_cli.tasks.base.streams import Stream
from rbln_cli.textfile import user_path

REPLY_TOKENS = 256  # tokens kept free for a reply whose length has no limit
SHOWN_CHARACTERS = 60  # of a setting, in a note


class Chat:
    """Each question in `messages`, and each set of tools' results, has its answer. One that fails,
    or is stopped before its first word, leaves no trace, and one stopped later keeps what was said.
    """

    def __init__(self, model: TextGenerator, **settings: Unpack[Settings]) -> None:
        self.model = model
        self.settings: dict[str, Any] = {}  # as they are saved
        self.messages: list[Message] = []
        self._dropped = 0  # messages that no longer fit the context; `save` still has them
        self._unanswered: list[Message] = []
        self.splits_reasoning = False  # from a reply's text, even if no setting speaks of thinking
        self.set(**settings)

    def set(self, **settings: Unpack[Settings]) -> None:
        """Changes settings for the turns to come, or none of them if one is bad."""
        for key in settings:
            if key not in Settings.__annotations__:
                raise RequestError(
                    f"unknown setting '{key}'; {suggest(key, Settings.__annotations__)}"
                )
        merged = {**self.settings, **settings}
        checked = self.model.prepare_defaults(self.model.parse(merged))
        merged["max_image_tokens"] = checked.max_image_tokens  # as a number, if it came as text
        self.settings = inlined(merged, checked)

    def request(self, messages: Sequence[Message] | None = None) -> TaskRequest:
        """A turn is parsed anew, since callers may change `settings` and `messages` themselves."""
        request = self.model.parse({**self.settings, "messages": messages})
        if messages and _role(messages[-1]) == "tool" and request.tool_choice.mode == "required":
            request = replace(request, tool_choice=ToolChoice())  # or it could never answer
        return replace(request, splits_reasoning=self.splits_reasoning and not request.json_schema)

    @property
    def open_calls(self) -> list[dict[str, Any]]:
        """The last reply's calls, which wait for `send_results`."""
        last = _fields(self.messages[-1]) if self.messages else {}
        return last.get("tool_calls") or []

    def send(self, text: str, images: Sequence[ImageInput] = ()) -> Completion:
        return self.stream(text, images).result()

    def stream(self, text: str, images: Sequence[ImageInput] = ()) -> Stream:
        if self.open_calls:
            raise RequestError(
                "the last reply called a tool; answer it with send_results, or retry"
            )
        request = self.model.parse({"prompt": text, "images": images})
        loaded = ImageLoader().read_all(request.images)
        return self._answer(self.messages, [Message("user", (*loaded, text))])

    def send_results(self, *results: str) -> Completion:
        return self.stream_results(*results).result()

    def stream_results(self, *results: str) -> Stream:
        """Answers the last reply's calls, in their order."""
        calls = self.open_calls
        if not calls or len(results) != len(calls):
            raise RequestError(f"the last reply made {len(calls)} calls, and each needs one result")
        given = [
            {"role": "tool", "content": result, "tool_call_id": call["id"]}
            for call, result in zip(calls, results, strict=True)
        ]
        return self._answer(self.messages, read_messages(given, (), ImageLoader()))

    def retry(self) -> Stream:
        """Answers the last message again. The old answer stays until the new one has begun."""
        if self._unanswered:
            return self._answer(self.messages, self._unanswered)
        if not self.messages:
            raise RequestError("there is nothing to retry yet")
        earlier = (
            n for n, message in enumerate(self.messages[:-1], 1) if _role(message) == "assistant"
        )
        start = max(earlier, default=0)
        return self._answer(self.messages[:start], self.messages[start:-1])

    def clear(self) -> None:
        self.messages, self._dropped, self._unanswered = [], 0, []

    def save(self, path: str | PathLike[str]) -> None:
        saved_chat.write(user_path(path), self.settings, _as_records(self.messages))

    def load(self, path: str | PathLike[str]) -> None:
        """Replaces the history and the settings, or nothing if the file does not suit the model."""
        settings, messages = saved_chat.read(user_path(path))
        self.model.prompts.check_images([i for message in messages for i in message.images][:1])
        before = self.settings
        self.settings = Chat(self.model, **settings).settings
        self.clear()
        self.messages = messages
        if changes := _changes(before, self.settings):
            self.model.progress.note(f"The saved chat changed {'; '.join(changes)}")

    def _answer(self, history: list[Message], new: list[Message]) -> Stream:
        """`new` is a question, or the results of calls."""
        reply, dropped = self._fit([*history, *new])
        if turns := sum(_role(message) == "user" for message in history[self._dropped : dropped]):
            self.model.progress.note(
                f"The chat has outgrown the context of {self.model.decoder.max_seq_len} "
                f"tokens; dropped the oldest {f'{turns} turns' if turns > 1 else 'turn'}"
            )

        def pieces() -> Generator[Piece, None, None]:
            said: list[Piece] = []
            source = self.model.pieces(reply)
            try:
                for piece in source:
                    said.append(piece)
                    yield piece
            finally:
                source.close()
                if not reply.error and (text_of(said) or calls_of(said) or reply.finished):
                    self.messages, self._dropped = [*history, *new, _as_message(said)], dropped
                    self._unanswered = []
                elif history is self.messages:
                    self._unanswered = new

        return Stream(pieces(), reply.completion)

    def _fit(self, messages: list[Message]) -> tuple[Reply, int]:
        """The reply, and how many of the oldest messages are left out to make room for it.

        Leaving any out changes the prompt's start, so all the rest is prefilled again. The history
        is therefore cut to half of its room, and the turns that follow hit the prefix cache.
        """
        if self.model.manifest.vision and not self.model.prompts.template:
            # Such a model cannot read a history, so each turn is about the latest image alone.
            images = [image for turn in _as_records(messages) for image in turn.images]
            question = messages[-1]
            alone = Message("user", (*(question.images or images[-1:]), question.text))
            return self.model.prepare(self.request([alone])), 0
        limit = self.model.decoder.max_seq_len
        room = min(self.model.sampling(self.request()).max_new_tokens or REPLY_TOKENS, limit // 4)

        def prepare(first: int) -> Reply:
            return self.model.prepare(self.request(messages[first:]))

        @cache
        def attempt(first: int) -> Reply | None:
            try:
                return prepare(first)
            except PromptTooLongError:
                return None

        def fits(first: int, max_tokens: int) -> bool:
            reply = attempt(first)
            return reply is not None and len(reply.prompt.token_ids) <= max_tokens

        turns = [n for n, message in enumerate(messages) if _role(message) == "user"]
        first, last, budget = min(self._dropped, turns[-1]), turns[-1], limit - room
        if not fits(first, budget):
            # If even this is too long, `prepare` raises the error that gives its length.
            shortest = attempt(last) or prepare(last)
            half = (len(shortest.prompt.token_ids) + budget) // 2
            starts = [start for start in turns if first < start < last]
            first = [*starts, last][bisect_left(starts, True, key=lambda start: fits(start, half))]
            if first == last and len(turns) > 1 and fits(turns[-2], budget):
                first = turns[-2]  # the question is most likely about the last turn
        return attempt(first) or prepare(first), first


def _fields(message: Message | Mapping[str, Any]) -> Mapping[str, Any]:
    """A program may have put dicts of its own among the messages."""
    return {"role": message.role, **message.fields} if isinstance(message, Message) else message


def _as_records(messages: list[Message]) -> list[Message]:
    """A program may have put dicts in a chat's history."""
    return read_messages(messages, (), ImageLoader()) if messages else []


def _role(message: Message) -> object:
    return _fields(message).get("role")


def _as_message(pieces: list[Piece]) -> Message:
    (message,) = read_messages([as_message(pieces)], (), ImageLoader())
    return replace(message, has_parts=None)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def as_text(value: Any) -> str:
        if isinstance(value, dict | list | tuple):
            return json.dumps(value, default=str)
        return "the default" if value is None else str(value)

    def short(text: str) -> str:
        return f"{text[:SHOWN_CHARACTERS]}..." if len(text) > SHOWN_CHARACTERS else text or "none"

    pairs = {key: (as_text(before.get(key)), as_text(after.get(key))) for key in before | after}
    return [
        f"{key} from {short(old)} to {short(new)}"
        for key, (old, new) in pairs.items()
        if old != new
    ]
