"""Builds the inputs of models that read a whole text or image at once."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from numpy.typing import ArrayLike

from rbln_cli.artifact import chat_format
from rbln_cli.artifact.chat_format import TEMPLATE, TOKENS
from rbln_cli.artifact.manifest import Embedding, Text
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.guard import MARK
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.preprocessor import Preprocessor, check_vocabulary, whole_numbers
from rbln_cli.prompt.record import TextInput, Tile
from rbln_cli.prompt.template import ChatTemplate

QUERY_PADDING = 10  # ColPali was trained to think in so many pad tokens after a query


@dataclass(frozen=True)
class Question:
    text_input: TextInput
    words: dict[int, tuple[int, int]]  # for each row of the context: its word's characters


class EncoderInputBuilder(Preprocessor):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        stored = chat_format.stored(artifact, "processor_config.json")
        self._processor = {key: value for key, value in stored.items() if isinstance(value, str)}
        self._keeps_end = chat_format.stored(artifact, TOKENS).get("truncation_side") == "left"
        self._embedding = artifact.manifest.embedding or Embedding()
        if self._embedding.messages:
            try:
                self._template = ChatTemplate(artifact.text(TEMPLATE), self._tokens)
            except ValueError as error:
                raise artifact.damaged(TEMPLATE, error) from None

    @property
    def _text(self) -> Text:
        manifest = self._artifact.manifest
        if manifest.text is None:
            raise RequestError(f"this model ({manifest.architecture}) takes images, and no text")
        return manifest.text

    def tile(self, image: LoadedImage) -> Tile:
        self.check_images([image])
        return self._tiles(image)[0][0]

    def from_text(self, text: str, truncate: bool) -> TextInput:
        """With an embedder's prompt and template, if it has them."""
        limit, tokenizer = self._text.max_seq_len, self._checked_tokenizer([text], [])
        if not (truncate and self._keeps_end):
            head = tokenizer.head(text, limit)
            if len(head) < len(text) and not truncate:
                raise self._too_long(f"more than {limit}", can_cut=True)
            text = head
        before, after = self.frame
        ids = self._encode(text)
        if self._embedding.messages:  # the template has written what comes after
            if len(ids) <= limit:
                return self._framed(ids, [], [], truncate)
            ids = ids[: len(ids) - len(after)]
        if truncate and self._keeps_end:
            ids = ids[-max(1, limit - len(before) - len(after)) :]
        return self._framed(ids, before, after, truncate)

    def _encode(self, text: str) -> list[int]:
        embedding, tokenizer = self._embedding, self._checked_tokenizer([], [])
        prefix = embedding.prefix  # the checkpoint's own, so it may spell control tokens
        if embedding.lower_case:
            prefix, text = prefix.lower(), text.lower()
        text = tokenizer.guard.escape(text)
        if not embedding.messages:
            return tokenizer.encode(prefix + text, add_special_tokens=False)
        turns = {"system": prefix, "user": text} if prefix else {"user": text}
        messages: list[dict[str, Any]] = [{"role": r, "content": t} for r, t in turns.items()]
        if embedding.messages == "structured":
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        rendered = self._template.render(messages, embedding.add_generation_prompt)
        return tokenizer.encode(rendered, add_special_tokens=False)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after every text, and stay when it is cut."""
        if not self.tokenizer or not self._embedding.messages:
            return self.tokenizer.frame if self.tokenizer else ([], [])
        ends = zip(*(reversed(self._encode(text)) for text in ("0", "a b c")), strict=False)
        return [], [id for id, _ in takewhile(lambda pair: pair[0] == pair[1], ends)][::-1]

    @cached_property
    def prompt_length(self) -> int:
        """The rows that an embedder's prompt takes, with the tokens that open the text."""
        return len(self.frame[0]) + len(self._encode(""))

    def from_ids(
        self,
        token_ids: ArrayLike,
        token_type_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        truncate: bool = False,
    ) -> TextInput:
        """They are taken as they are."""
        ids = whole_numbers(token_ids, "prompt_token_ids")
        text_input = self._framed(ids, [], [], truncate)
        limits = {
            "token_type_ids": self._text.token_types or 1,
            "position_ids": self._text.max_positions,
        }
        more: dict[str, Any] = {}
        for name, given in (("token_type_ids", token_type_ids), ("position_ids", position_ids)):
            if given is None:
                continue
            numbers = whole_numbers(given, name)
            if len(numbers) != len(ids) or not all(0 <= n < limits[name] for n in numbers):
                raise RequestError(
                    f"{name} needs a number from 0 to {limits[name] - 1} for each token"
                )
            more[name] = numbers[: len(text_input.token_ids)]
        return replace(text_input, **more)

    def with_masks(self, text: str, truncate: bool) -> TextInput:
        tokenizer, mask = (
            self._checked_tokenizer([text], []),
            self._tokens.get("mask_token", "[MASK]"),
        )
        first, *rest = map(tokenizer.encode_plain, text.split(mask))
        if not rest:
            raise RequestError(
                f'the text has no {mask} to fill; write it like "Paris is a {mask}."'
            )
        (id,) = tokenizer.encode(mask, add_special_tokens=False)
        ids = first + [token for piece in rest for token in (id, *piece)]
        text_input = self._framed(ids, *tokenizer.frame, truncate)
        wanted = [row for row, token in enumerate(text_input.token_ids) if token == id]
        if len(wanted) < len(rest):
            raise PromptTooLongError(f"cutting the text to fit would drop a {mask}; shorten it")
        return replace(text_input, wanted=wanted)

    def question(self, question: str, context: str, truncate: bool) -> Question:
        """Only the context is ever cut."""
        tokenizer = self._checked_tokenizer([question, context], [])
        question, context = map(tokenizer.guard.escape, (question, context))
        pair: Any = tokenizer.encode_pair(question, context)
        ids, types, word_ids = pair.ids, pair.type_ids, pair.word_ids
        rows = [row for row, part in enumerate(pair.sequence_ids) if part == 1]
        if not rows:
            raise RequestError("the context is empty")
        start, end = rows[0], rows[-1] + 1
        kept = self._framed(ids[start:end], ids[:start], ids[end:], truncate).token_ids
        stop = end - (len(ids) - len(kept))
        words = {}
        for row in range(start, stop):
            places = pair.word_to_chars(word_ids[row], 1)
            first, last = (at - len(MARK) * context.count(MARK, 0, at) for at in places)
            words[row] = first, last
        return Question(TextInput(kept, types[:stop] + types[end:]), words)

    def query(self, text: str, truncate: bool) -> TextInput:
        tokenizer = self._checked_tokenizer([text], [])
        ids = tokenizer.encode_plain(self._processor.get("query_prefix", "Question: ") + text)
        frame = (
            self._tokens.get("bos_token", ""),
            self._tokens.get("pad_token", "") * QUERY_PADDING + "\n",
        )
        before, after = (tokenizer.encode(part, add_special_tokens=False) for part in frame)
        return self._framed(ids, before, after, truncate)

    def page(self, image: LoadedImage) -> TextInput:
        assert self._vision
        prompt = self._processor.get("visual_prompt_prefix", "Describe the image.")
        text = f"{self._tokens.get('bos_token', '')}{prompt}\n"
        ids = self._checked_tokenizer([], []).encode(text, add_special_tokens=False)
        count = self._vision.tokens_per_tile
        self._framed(ids, [0] * count, [], truncate=False)
        return TextInput([self._vision.image_token_id or 0] * count + ids, page=self.tile(image))

    def _framed(
        self, ids: list[int], before: list[int], after: list[int], truncate: bool
    ) -> TextInput:
        limit = self._text.max_seq_len
        room, length = limit - len(before) - len(after), len(before) + len(ids) + len(after)
        if length > limit and (not truncate or room < 1):
            raise self._too_long(str(length), can_cut=room > 0)
        if length == 0:
            raise RequestError("the text is empty")
        ids = before + ids[:room] + after
        check_vocabulary(ids, self._text.vocab_size)
        return TextInput(ids)

    def _too_long(self, length: str, can_cut: bool) -> PromptTooLongError:
        limit, most = self._text.max_seq_len, self._text.max_positions
        key = "enc_max_seq_len" if self._artifact.manifest.decoder else "max_seq_len"
        ways = ["shorten it"]
        ways += ["pass --truncate to cut it"] if can_cut else []
        ways += [f"compile with a larger {key}, up to {most}"] if limit < most else []
        return PromptTooLongError(
            f"the text has {length} tokens, and {key} is {limit}; {', or '.join(ways)}"
        )
