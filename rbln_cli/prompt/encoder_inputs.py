"""Builds the inputs of text and image encoders."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from rbln_cli.artifact import chat_format
from rbln_cli.artifact.chat_format import TEMPLATE, TOKENS
from rbln_cli.artifact.manifest import Embedding, Text
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import TextInput, Tile
from rbln_cli.prompt.preprocessor import Preprocessor, check_vocabulary, to_int_list
from rbln_cli.prompt.template import ChatTemplate
from rbln_cli.prompt.tokenizer import Token

T = TypeVar("T")
QUERY_PADDING = 10  # ColPali's query augmentation: so many pad tokens follow a query


@dataclass(frozen=True)
class Located:
    """An input, with the place of each of one text's tokens in that text."""

    text_input: TextInput
    rows: range  # of the input, which hold that text
    tokens: list[Token]  # one for each of those rows, and then any that were cut off


class EncoderInputBuilder(Preprocessor):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        stored = chat_format.stored(artifact, "processor_config.json")
        self._prefixes = {key: value for key, value in stored.items() if isinstance(value, str)}
        settings = chat_format.stored(artifact, TOKENS)
        self._truncates_left = settings.get("truncation_side") == "left"
        # Some tokenizers give a model no token types, so it takes both texts of a pair as type 0.
        self._has_types = "token_type_ids" in str(
            settings.get("model_input_names", "token_type_ids")
        )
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

    def _head(self, text: str, truncate: bool, limit: int | None = None) -> str:
        """Less the end of a very long text, which would only be cut off."""
        tokenizer, max_seq_len = self._tokenizer_for(text), self._text.max_seq_len
        if truncate and self._truncates_left:
            return text
        head = tokenizer.head(text, limit or max_seq_len)
        if len(head) < len(text) and not truncate:
            raise self._too_long(f"more than {max_seq_len}", can_cut=True)
        return head

    def _cut(self, items: list[T], count: int) -> list[T]:
        return items[max(0, len(items) - count) :] if self._truncates_left else items[:count]

    def from_text(self, text: str, truncate: bool, prefix: str | None = None) -> TextInput:
        """Applies an embedding model's prompt, or else `prefix`, and any chat template."""
        limit = self._text.max_seq_len
        ids = self._encode(self._head(text, truncate), prefix)
        before, after = self.prefix_suffix_ids
        if self._embedding.messages:  # the template has written what comes after
            if len(ids) <= limit:
                return self._wrap(ids, [], [], truncate)
            ids = ids[: len(ids) - len(after)]
        if truncate:
            ids = self._cut(ids, max(1, limit - len(before) - len(after)))
        return self._wrap(ids, before, after, truncate)

    def _encode(self, text: str, prefix: str | None = None) -> list[int]:
        embedding, tokenizer = self._embedding, self._tokenizer_for()
        if prefix is None:  # either is the checkpoint's own, so it may spell control tokens
            prefix = embedding.prefix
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

    def prompt_length(self, prefix: str) -> int:
        """How many tokens an embedding model's prompt takes, with those that open the text."""
        return len(self.prefix_suffix_ids[0]) + len(self._encode("", prefix))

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
        positions = checked(
            position_ids, "position_ids", self._text.first_position + self._text.max_positions
        )
        return TextInput(kept, types, positions)

    def from_masked_text(self, text: str, truncate: bool) -> TextInput:
        tokenizer, mask = self._tokenizer_for(text), self._tokens.get("mask_token", "[MASK]")
        if (count := text.count(mask)) == 0:
            raise RequestError(
                f'the text has no {mask} to fill; write it like "Paris is a {mask}."'
            )
        (mask_id,) = tokenizer.encode(mask, add_special_tokens=False)
        # As one text, since a mask may take the space before it.
        escaped = mask.join(map(tokenizer.escaper.escape, text.split(mask)))
        ids = tokenizer.encode(escaped, add_special_tokens=False)
        text_input = self._wrap(ids, *tokenizer.prefix_suffix_ids, truncate)
        wanted = [row for row, token in enumerate(text_input.token_ids) if token == mask_id]
        if len(wanted) < count:
            raise PromptTooLongError(f"cutting the text to fit would drop a {mask}; shorten it")
        return replace(text_input, wanted=wanted)

    def from_question(self, question: str, context: str, truncate: bool) -> Located:
        """Only the context is ever truncated."""
        tokenizer = self._tokenizer_for(question, context)
        frame, first = tokenizer.pair_frame, tokenizer.encode_plain(question)
        if not (tokens := tokenizer.encode_spans(context)):
            raise RequestError("the context is empty")
        room = self._text.max_seq_len - frame.size - len(first)
        if len(tokens) > room and (not truncate or room < 1):
            raise self._too_long(str(frame.size + len(first) + len(tokens)), can_cut=room > 0)
        text_input = self._pair(first, [token.id for token in tokens[:room]])
        end = len(text_input.token_ids) - len(frame.special[-1][0])
        return Located(text_input, range(end - len(tokens[:room]), end), tokens)

    def query_ids(self, query: str, truncate: bool) -> list[int]:
        """The token ids of a reranker's query, for `from_pair`."""
        tokenizer, classes = self._tokenizer_for(), self._artifact.manifest.classes
        escaped = tokenizer.escaper.escape(self._head(query, truncate))
        return tokenizer.encode((classes.prefix if classes else "") + escaped, False)

    def from_pair(
        self, query: list[int], document: str, truncate: bool, max_tokens: int | None = None
    ) -> TextInput:
        """`max_tokens` of the document are read. Truncating then takes tokens from the longer text
        first, as sentence-transformers does."""
        tokenizer, limit = self._tokenizer_for(document), self._text.max_seq_len
        if max_tokens and max_tokens <= limit:
            document = tokenizer.head(document, max_tokens)
        else:
            document = self._head(document, truncate, max(limit, len(query)))
        second = tokenizer.encode_plain(document)[:max_tokens]
        frame_size = tokenizer.pair_frame.size
        length, can_cut = frame_size + len(query) + len(second), limit >= frame_size + 2
        if length > limit and not (truncate and can_cut):
            raise self._too_long(str(length), can_cut, "with the query, it")
        counts = _longest_first(len(query), len(second), limit - frame_size)
        pair = self._pair(self._cut(query, counts[0]), self._cut(second, counts[1]))
        return replace(pair, wanted=[0])

    def _pair(self, first: list[int], second: list[int]) -> TextInput:
        ids, types = self._tokenizer_for().pair_frame.around(first, second)
        check_vocabulary(ids, self._text.vocab_size)
        if not (self._has_types and self._text.token_types):
            return TextInput(ids)
        return self.from_ids(ids, types)

    def from_text_to_tag(self, text: str, truncate: bool) -> Located:
        tokens = self._tokenizer_for().encode_spans(self._head(text, truncate))
        before, after = self.prefix_suffix_ids
        if truncate:
            tokens = self._cut(tokens, max(1, self._text.max_seq_len - len(before) - len(after)))
        text_input = self._wrap([token.id for token in tokens], before, after, truncate)
        return Located(text_input, range(len(before), len(before) + len(tokens)), tokens)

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

    def _too_long(self, length: str, can_cut: bool, what: str = "the text") -> PromptTooLongError:
        limit, max_positions = self._text.max_seq_len, self._text.max_positions
        key = "enc_max_seq_len" if self._artifact.manifest.decoder else "max_seq_len"
        advice = "shorten it, or pass --truncate to cut it" if can_cut else "shorten it"
        if limit < max_positions:
            advice += f", or compile with a larger {key}, up to {max_positions}"
        return PromptTooLongError(f"{what} has {length} tokens, and {key} is {limit}; {advice}")


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The shorter has up to half of the room."""
    if first > second:
        return _longest_first(second, first, room)[::-1]
    kept = min(first, room // 2)
    return kept, min(second, room - kept)
