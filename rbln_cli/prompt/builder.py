"""Builds an artifact's prompts: from messages, from raw text, from ids or from embeddings."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from rbln_cli.artifact.chat_format import TEMPLATE, ChatFormat
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.escaping import unescape
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import Placeholder, Prompt, TiledImage
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.preprocessor import Preprocessor, check_vocabulary, to_int_list
from rbln_cli.prompt.rendering import Renderer


class PromptBuilder(Preprocessor):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        assert artifact.manifest.decoder
        self._decoder = artifact.manifest.decoder
        self._image_cache = WeakKeyDictionary[LoadedImage, tuple[list[TiledImage], str]]()
        try:
            self.template = self._renderer(self._format.template)
        except ValueError as error:
            raise artifact.damaged(TEMPLATE, error) from None

    def with_format(self, format: ChatFormat) -> Self:
        """For an adapter that was trained under its own template, or with its own named tokens."""
        builder = copy.copy(self)
        builder._tokens = self._tokens | dict(format.tokens)
        try:
            builder.template = builder._renderer(format.template or self._format.template)
        except ValueError as error:
            raise RequestError(f"the adapter's chat template is broken: {error}") from None
        return builder

    def _renderer(self, source: str | None) -> Renderer | None:
        return Renderer(source, self._tokens, bool(self._vision)) if source else None

    def from_messages(self, messages: Sequence[Message]) -> Prompt:
        images = [image for message in messages for image in message.images]
        texts = [message.text for message in messages]
        fields = [repr(message.fields) for message in messages if message.fields]
        escaper = self._tokenizer_for(*texts, *fields).escaper
        self.check_images(images)
        unused = {key for message in messages for key in message.unused_keys}
        if self.template:
            text = self.template.render(messages, escaper)
        elif [message.role for message in messages] == ["user"]:
            if len(images) > 1:
                raise RequestError("this model has no chat template, so it takes one image")
            text = self._placeholder * len(images) + escaper.escape(texts[0])
            unused.update(messages[0].nonempty_fields)
        else:
            raise RequestError(
                "this model has no chat template, so it takes one prompt and no system prompt or "
                "history; use an instruction-tuned model to chat"
            )
        notes = [f"A message's '{key[:40]}' has no effect here" for key in sorted(unused)]
        # A template writes its own BOS. transformers' processors add one if it did not.
        add_bos = not text.startswith(self._bos) and (not self.template or bool(self._vision))
        prompt = self._encode(text, images, add_bos)
        if self.template:
            self.template.check_escaping(messages, text)
            notes += self.template.omissions(messages, escaper)
        return replace(prompt, is_chat=bool(self.template), notes=tuple(notes))

    def from_raw_text(self, text: str, images: Sequence[LoadedImage]) -> Prompt:
        self._tokenizer_for(text)
        self.check_images(images)
        if images and self._placeholder not in text:
            head = self._bos if text.startswith(self._bos) else ""
            text = head + self._placeholder * len(images) + text.removeprefix(head)
        return self._encode(text, images, add_special_tokens=not text.startswith(self._bos))

    def from_ids(self, ids: Any, images: Sequence[LoadedImage]) -> Prompt:
        """With images, the ids hold each tile's run of image tokens."""
        ids = to_int_list(ids, "prompt_token_ids")
        self.check_images(images)
        return self._assemble(ids, "", [run for image in images for run in self._prepare(image)[0]])

    def from_embeddings(self, embeds: Any) -> Prompt:
        hidden = self._decoder.hidden_size
        try:
            embeds = embeds.detach().float().cpu() if hasattr(embeds, "detach") else embeds
            rows = np.asarray(embeds).astype(np.float32, order="C")
        except (TypeError, ValueError) as error:
            raise RequestError(f"inputs_embeds is not an array of numbers: {error}") from None
        rows = rows[0] if rows.ndim == 3 and len(rows) == 1 else rows
        if rows.ndim != 2 or rows.shape[1] != hidden or not np.isfinite(rows).all():
            raise RequestError(
                f"inputs_embeds must be finite and [tokens, {hidden}], not {list(rows.shape)}"
            )
        self._check_length(len(rows), 0)
        return Prompt([0] * len(rows), "", (Placeholder(0, len(rows), rows),))

    @property
    def _bos(self) -> str:
        return self._tokens.get("bos_token", "\0")

    @cached_property
    def _placeholder(self) -> str:
        return self._image_processor.control_tokens(self._tokens)[0] if self._vision else ""

    def _prepare(self, image: LoadedImage) -> tuple[list[TiledImage], str]:
        """An image's runs of tokens, and its text. Cached, since a chat repeats its images."""
        assert self._vision
        if image not in self._image_cache:
            tiles, text = self._tiles(image)
            order = self._image_processor.feature_order(image.image, self._vision)
            if order is None:
                self._image_cache[image] = [TiledImage((tile,)) for tile in tiles], text
            else:
                self._image_cache[image] = [TiledImage(tuple(tiles), order)], text
        return self._image_cache[image]

    def _encode(self, text: str, images: Sequence[LoadedImage], add_special_tokens: bool) -> Prompt:
        assert self.tokenizer
        limit = self._decoder.max_seq_len
        if len(self.tokenizer.head(text, limit)) < len(text):
            raise self._too_long(f"more than {limit} tokens")
        text, *rest = text.split(self._placeholder) if self._vision else [text]
        if len(rest) != len(images):
            raise RequestError(
                f"the prompt holds {self._placeholder} {len(rest)} times, for {len(images)} "
                "images; it needs one for each"
            )
        runs = []  # of image tokens
        for image, after in zip(images, rest, strict=True):
            image_runs, image_text = self._prepare(image)
            runs += image_runs
            text += image_text + after
            if self._bos in image_text:
                add_special_tokens = False
        ids = self.tokenizer.encode(text, add_special_tokens)
        return self._assemble(ids, unescape(text), runs)

    def _assemble(self, ids: list[int], text: str, runs: list[TiledImage]) -> Prompt:
        placeholders, text_ids = [], ids
        if runs and (vision := self._vision):
            sizes = [vision.tokens_per_tile if r.order is None else len(r.order) for r in runs]
            positions = [i for i, id in enumerate(ids) if id == vision.image_token_id]
            starts = [positions[n] for n in accumulate([0, *sizes[:-1]]) if n < len(positions)]
            for start, size, run in zip(starts, sizes, runs, strict=False):
                placeholders.append(Placeholder(start, start + size, run, vision.bidirectional))
            covered = [i for item in placeholders for i in range(item.start, item.end)]
            if len(starts) != len(runs) or covered != positions:
                lengths = " or ".join(map(str, dict.fromkeys(sizes)))
                raise RequestError(
                    f"the images need {len(runs)} runs of {lengths} image tokens (id "
                    f"{vision.image_token_id}), and the prompt has {len(positions)} such tokens"
                )
            text_ids = [id for id in ids if id != vision.image_token_id]
        prompt = Prompt(ids, text, tuple(placeholders))
        self._check_length(len(ids), prompt.image_tokens)
        check_vocabulary(text_ids, self._decoder.vocab_size)
        return prompt

    def _check_length(self, tokens: int, image_tokens: int) -> None:
        if tokens == 0:
            raise RequestError("the prompt is empty")
        if tokens > self._decoder.max_seq_len:
            share = f" ({image_tokens} of them for images)" if image_tokens else ""
            raise self._too_long(f"{tokens} tokens{share}")

    def _too_long(self, length: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {length}, and max_seq_len is {self._decoder.max_seq_len}; shorten "
            "it, or compile with a larger max_seq_len"
        )
