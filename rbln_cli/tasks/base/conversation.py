"""A conversation. Each turn renders the whole history; the prefix cache makes that cheap."""

import json
from bisect import bisect_left
from collections.abc import Generator, Sequence
from functools import cache
from os import PathLike
from typing import Any, Unpack

from rbln_cli.engine.reply import Completion, Reply
from rbln_cli.errors import PromptTooLongError, RequestError, suggest
from rbln_cli.prompt.images.loading import ImageInput, ImageLoader
from rbln_cli.prompt.messages import Message
from rbln_cli.tasks.base import saved_chat
from rbln_cli.tasks.base.generator import Stream, TextGenerator
from rbln_cli.tasks.base.request import Settings, TaskRequest
from rbln_cli.textfile import user_path

REPLY_TOKENS = 256  # tokens kept free for a reply whose length has no limit
SHOWN_CHARACTERS = 60  # of a setting, in a note


class Chat:
    """`messages` always alternate: a turn that fails, or is stopped before its first word, leaves
    no trace, and one stopped later keeps what was said."""

    def __init__(self, model: TextGenerator, **settings: Unpack[Settings]) -> None:
        self.model = model
        self.settings: dict[str, Any] = {}  # as they are saved
        self.messages: list[Message] = []
        self._dropped = 0  # messages that no longer fit the context; `save` still has them
        self._unanswered: Message | None = None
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
        if checked.json_schema is not None:
            merged["json_schema"] = checked.json_schema  # in place of its file's name
        merged["max_image_tokens"] = checked.max_image_tokens  # as a number, if it came as text
        self.settings = {key: value for key, value in merged.items() if value is not None}

    def request(self, messages: Sequence[Message] | None = None) -> TaskRequest:
        """A turn is parsed anew, since callers may change `settings` and `messages` themselves."""
        return self.model.parse({**self.settings, "messages": messages})

    def send(self, text: str, images: Sequence[ImageInput] = ()) -> Completion:
        return self.stream(text, images).result()

    def stream(self, text: str, images: Sequence[ImageInput] = ()) -> Stream:
        request = self.model.parse({"prompt": text, "images": images})
        loaded = ImageLoader().read_all(request.images)
        return self._answer(self.messages, Message("user", (*loaded, text)))

    def retry(self) -> Stream:
        """Answers the last message again. The old answer stays until the new one has begun."""
        if self._unanswered:
            return self._answer(self.messages, self._unanswered)
        if not self.messages:
            raise RequestError("there is nothing to retry yet")
        return self._answer(self.messages[:-2], self.messages[-2])

    def clear(self) -> None:
        self.messages, self._dropped, self._unanswered = [], 0, None

    def save(self, path: str | PathLike[str]) -> None:
        saved_chat.write(user_path(path), self.settings, self.messages)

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

    def _answer(self, history: list[Message], question: Message) -> Stream:
        reply, dropped = self._fit(history, question)
        if turns := max(0, dropped - self._dropped) // 2:
            self.model.progress.note(
                f"The chat has outgrown the context of {self.model.decoder.max_seq_len} "
                f"tokens; dropped the oldest {f'{turns} turns' if turns > 1 else 'turn'}"
            )

        def pieces() -> Generator[str, None, None]:
            said: list[str] = []
            source = self.model.pieces(reply)
            try:
                for piece in source:
                    said.append(piece)
                    yield piece
            finally:
                source.close()
                if not reply.error and (said or reply.finished):
                    answer = Message("assistant", ("".join(said),))
                    self.messages, self._dropped = [*history, question, answer], dropped
                    self._unanswered = None
                elif history is self.messages:
                    self._unanswered = question

        return Stream(pieces(), reply.completion)

    def _fit(self, history: list[Message], question: Message) -> tuple[Reply, int]:
        """The reply, and how many of the oldest messages are left out to make room for it.

        Leaving any out changes the prompt's start, so all the rest is prefilled again. The history
        is therefore cut to half of its room, and the turns that follow hit the prefix cache.
        """
        if self.model.manifest.vision and not self.model.prompts.template:
            # Such a model cannot read a history, so each turn is about the latest image alone.
            images = [image for turn in (*history, question) for image in turn.images]
            alone = Message("user", (*(question.images or images[-1:]), question.text))
            return self.model.prepare(self.request([alone])), 0
        limit = self.model.decoder.max_seq_len
        room = min(self.model.sampling(self.request()).max_new_tokens or REPLY_TOKENS, limit // 4)

        def prepare(first: int) -> Reply:
            return self.model.prepare(self.request([*history[first:], question]))

        @cache
        def attempt(first: int) -> Reply | None:
            try:
                return prepare(first)
            except PromptTooLongError:
                return None

        def fits(first: int, max_tokens: int) -> bool:
            reply = attempt(first)
            return reply is not None and len(reply.prompt.token_ids) <= max_tokens

        first, budget = min(self._dropped, len(history)), limit - room
        if not fits(first, budget):
            # If even this is too long, `prepare` raises the error that gives its length.
            shortest = attempt(len(history)) or prepare(len(history))
            half = (len(shortest.prompt.token_ids) + budget) // 2
            starts = range(first + 2, len(history), 2)
            first += 2 + 2 * bisect_left(starts, True, key=lambda start: fits(start, half))
            first = min(first, len(history))
            if first == len(history) > 0 and fits(first - 2, budget):
                first -= 2  # the question is most likely about the last turn
        return attempt(first) or prepare(first), first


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
