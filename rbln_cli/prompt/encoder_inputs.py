"""Builds the inputs of text and image encoders."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from rbln_cli.artifact import chat_format
from rbln_cli.artifact.chat_format import TEMPLATE, TOKENS
from rbln_cli.artifact.manifest import Embedding, Text
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.escaping import MARK
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import TextInput, Tile
from rbln_cli.prompt.preprocessor import Preprocessor, check_vocabulary, to_int_list
from rbln_cli.prompt.template import ChatTemplate

QUERY_PADDING = 10  # ColPali's query augmentation: so many pad tokens follow a query


@dataclass(frozen=True)
class Question:
    text_input: TextInput
    words: dict[int, tuple[int, int]]  # the character span of each context token's word


class EncoderInputBuilder(Preprocessor):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        stored = chat_format.stored(artifact, "processor_config.json")
        self._prefixes = {key: value for key, value in stored.items() if isinstance(value, str)}
        self._truncates_left = chat_format.stored(artifact, TOKENS).get("truncation_side") == "left"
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

    def from_image(self, image: LoadedImage) -> Tile:
        self.check_images([image])
        return self._tiles(image)[0][0]

    def from_text(self, text: str, truncate: bool) -> TextInput:
        """Applies an embedding model's prompt and chat template, if it has them."""
        limit, tokenizer = self._text.max_seq_len, self._tokenizer_for(text)
        if not (truncate and self._truncates_left):
            head = tokenizer.head(text, limit)
            if len(head) < len(text) and not truncate:
                raise self._too_long(f"more than {limit}", can_cut=True)
            text = head
        before, after = self.prefix_suffix_ids
        ids = self._encode(text)
        if self._embedding.messages:  # the template has written what comes after
            if len(ids) <= limit:
                return self._wrap(ids, [], [], truncate)
            ids = ids[: len(ids) - len(after)]
        if truncate and self._truncates_left:
            ids = ids[-max(1, limit - len(before) - len(after)) :]
        return self._wrap(ids, before, after, truncate)

    def _encode(self, text: str) -> list[int]:
        embedding, tokenizer = self._embedding, self._tokenizer_for()
        prefix = embedding.prefix  # the checkpoint's own, so it may spell control tokens
        if embedding.lower_case:
            prefix, text = prefix.lower(), text.lower()
        text = tokenizer.escaper.escape(text)
        if not embedding.messages:
            return tokenizer.encode(prefix + text, add_special_tokens=False)
        messages: list[dict[str, Any]] = [{"role": "system", "content": prefix}] if prefix else []
        messages.append({"role": "user", "content": text})
        if embedding.messages == "structured":
            for message in messages:
                message["content"] = [{"type": "text", "text": message["content"]}]
        rendered = self._template.render(messages, embedding.add_generation_prompt)
        return tokenizer.encode(rendered, add_special_tokens=False)

    @cached_property
    def prefix_suffix_ids(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after every text, and stay when it is cut."""
        if not self.tokenizer:
            return [], []
        if not self._embedding.messages:
            return self.tokenizer.prefix_suffix_ids
        first, second = self._encode("0"), self._encode("a b c")
        ending: list[int] = []  # the template's, which is what two different texts share
        while first and second and first[-1] == second.pop():
            ending.insert(0, first.pop())
        return [], ending

    @cached_property
    def prompt_length(self) -> int:
        """How many tokens an embedding model's prompt takes, with those that open the text."""
        return len(self.prefix_suffix_ids[0]) + len(self._encode(""))

    def from_ids(
        self,
        token_ids: ArrayLike,
        token_type_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        truncate: bool = False,
    ) -> TextInput:
        """No special tokens are added."""
        ids = to_int_list(token_ids, "prompt_token_ids")
        kept = self._wrap(ids, [], [], truncate).token_ids

        def checked(values: ArrayLike | None, name: str, limit: int) -> list[int] | None:
            if values is None:
                return None
            numbers = to_int_list(values, name)
            if len(numbers) != len(ids) or not all(0 <= number < limit for number in numbers):
                raise RequestError(f"{name} needs a number from 0 to {limit - 1} for each token")
            return numbers[: len(kept)]

        types = checked(token_type_ids, "token_type_ids", self._text.token_types or 1)
        positions = checked(position_ids, "position_ids", self._text.max_positions)
        return TextInput(kept, types, positions)

    def from_masked_text(self, text: str, truncate: bool) -> TextInput:
        tokenizer, mask = self._tokenizer_for(text), self._tokens.get("mask_token", "[MASK]")
        first, *rest = map(tokenizer.encode_plain, text.split(mask))
        if not rest:
            raise RequestError(
                f'the text has no {mask} to fill; write it like "Paris is a {mask}."'
            )
        (mask_id,) = tokenizer.encode(mask, add_special_tokens=False)
        ids = first + [token for piece in rest for token in (mask_id, *piece)]
        text_input = self._wrap(ids, *tokenizer.prefix_suffix_ids, truncate)
        wanted = [row for row, token in enumerate(text_input.token_ids) if token == mask_id]
        if len(wanted) < len(rest):
            raise PromptTooLongError(f"cutting the text to fit would drop a {mask}; shorten it")
        return replace(text_input, wanted=wanted)

    def from_question(self, question: str, context: str, truncate: bool) -> Question:
        """Only the context is ever truncated."""
        tokenizer = self._tokenizer_for(question, context)
        question, context = map(tokenizer.escaper.escape, (question, context))
        pair: Any = tokenizer.encode_pair(question, context)
        ids, types, word_ids = pair.ids, pair.type_ids, pair.word_ids
        rows = [row for row, part in enumerate(pair.sequence_ids) if part == 1]
        if not rows:
            raise RequestError("the context is empty")
        start, end = rows[0], rows[-1] + 1
        kept = self._wrap(ids[start:end], ids[:start], ids[end:], truncate).token_ids
        stop = end - (len(ids) - len(kept))
        words = {}
        for row in range(start, stop):
            offsets = pair.word_to_chars(word_ids[row], 1)  # in the escaped context
            first, last = (at - len(MARK) * context.count(MARK, 0, at) for at in offsets)
            words[row] = first, last
        return Question(TextInput(kept, types[:stop] + types[end:]), words)

    def from_query(self, text: str, truncate: bool) -> TextInput:
        tokenizer = self._tokenizer_for(text)
        ids = tokenizer.encode_plain(self._prefixes.get("query_prefix", "Question: ") + text)
        bos, pad = self._tokens.get("bos_token", ""), self._tokens.get("pad_token", "")
        before = tokenizer.encode(bos, add_special_tokens=False)
        after = tokenizer.encode(pad * QUERY_PADDING + "\n", add_special_tokens=False)
        return self._wrap(ids, before, after, truncate)

    def from_page(self, image: LoadedImage) -> TextInput:
        assert self._vision
        prompt = self._prefixes.get("visual_prompt_prefix", "Describe the image.")
        text = f"{self._tokens.get('bos_token', '')}{prompt}\n"
        ids = self._tokenizer_for().encode(text, add_special_tokens=False)
        count = self._vision.tokens_per_tile
        self._wrap(ids, [0] * count, [], truncate=False)  # only to check its length and its ids
        return TextInput(
            [self._vision.image_token_id or 0] * count + ids, page=self.from_image(image)
        )

    def _wrap(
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
        limit, max_positions = self._text.max_seq_len, self._text.max_positions
        key = "enc_max_seq_len" if self._artifact.manifest.decoder else "max_seq_len"
        advice = "shorten it, or pass --truncate to cut it" if can_cut else "shorten it"
        if limit < max_positions:
            advice += f", or compile with a larger {key}, up to {max_positions}"
        return PromptTooLongError(f"the text has {length} tokens, and {key} is {limit}; {advice}")
