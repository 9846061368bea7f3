"""Builds an artifact's prompts: from messages, from raw text, from ids or from embeddings."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import structs

from rbln_cli.artifact.chat_format import TEMPLATE, ChatFormat
from rbln_cli.artifact.manifest import Vision
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.escaping import unescape
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.inputs import Placeholder, Prompt, TiledImage
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.preprocessor import Preprocessor, check_vocabulary, to_int_list
from rbln_cli.prompt.rendering import Renderer
from rbln_cli.prompt.tools import TemplateOptions

if TYPE_CHECKING:
    from rbln_cli.prompt.images.processors.base import PatchProcessor

# Print that is legible at all stays so at half its size, but seldom below. In a smaller image than
# this, there is little of it.
MAX_SHRINK, MIN_PRINT_PIXELS = 2, 600
_Prepared = tuple[list[TiledImage], str]


class PromptBuilder(Preprocessor):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        assert artifact.manifest.decoder
        self._decoder = artifact.manifest.decoder
        self._image_cache = WeakKeyDictionary[LoadedImage, tuple[Vision | None, _Prepared]]()
        try:
            self.template = self._renderer(self._format.template)
            self._tool_template = self._renderer(self._format.tool_template)
        except ValueError as error:
            raise artifact.damaged(TEMPLATE, error) from None

    def with_format(self, format: ChatFormat) -> Self:
        """For an adapter that was trained under its own template, or with its own named tokens."""
        builder = copy.copy(self)
        builder._tokens = self._tokens | dict(format.tokens)
        try:
            builder.template = builder._renderer(format.template or self._format.template)
            tool_template = None if format.template else self._format.tool_template
            builder._tool_template = builder._renderer(tool_template)
        except ValueError as error:
            raise RequestError(f"the adapter's chat template is broken: {error}") from None
        return builder

    def with_image_budget(self, max_tokens: int | None) -> Self:
        """For a request's max_image_tokens. A model with tiles of one size has no use for it."""
        vision = self._vision
        if not (max_tokens and vision and vision.patches):
            return self
        processor = cast("PatchProcessor", self._image_processor)
        if max_tokens < processor.min_budget:
            least = processor.min_budget
            raise RequestError(f"max_image_tokens must be {least} or more for this model")
        if (budget := processor.fit_budget(max_tokens)) > vision.tokens_per_tile:
            raise RequestError(
                f"max_image_tokens is {max_tokens}, and this artifact has room for "
                f"{vision.tokens_per_tile}; ask for fewer, or compile with a larger "
                "max_image_tokens and max_seq_len"
            )
        builder = copy.copy(self)
        patches = structs.replace(vision.patches, default_tokens=budget)
        builder._vision = structs.replace(vision, patches=patches)
        return builder

    def image_notes(self, images: Sequence[LoadedImage], max_tokens: int | None) -> list[str]:
        notes = []
        if images and max_tokens and self._vision and not self._vision.patches:
            notes.append("max_image_tokens has no effect: this model's tiles have one size")
        if self._vision and any(map(self._loses_print, images)):
            advice = self._image_processor.advice_for_detail(self._vision)
            notes.append(
                f"An image is shrunk to under half its size, so small print may be lost; {advice}"
            )
        return notes

    def _loses_print(self, image: LoadedImage) -> bool:
        width, height = image.image.size
        shapes = [tile.pixels.shape for run in self._prepare(image)[0] for tile in run.tiles]
        if len(shapes) == 1:
            shrink = max(height / shapes[0][0], width / shapes[0][1])
        else:  # one is a thumbnail, and the others cover the image
            shrink = math.sqrt(width * height / sum(h * w for h, w, _ in shapes[1:]))
        return shrink > MAX_SHRINK and max(width, height) >= MIN_PRINT_PIXELS

    def _renderer(self, source: str | None) -> Renderer | None:
        if not source:
            return None
        return Renderer(source, self._tokens, bool(self._vision), self.tokenizer)

    def template_for(self, options: TemplateOptions) -> Renderer | None:
        """Some checkpoints have another template for requests with tools."""
        return self._tool_template if options.tools and self._tool_template else self.template

    def from_messages(self, messages: Sequence[Message], options: TemplateOptions) -> Prompt:
        try:
            return self._from_messages(messages, options)
        except RecursionError:
            raise RequestError(
                "a call, a tool or a variable nests too deeply; flatten it"
            ) from None

    def _from_messages(self, messages: Sequence[Message], options: TemplateOptions) -> Prompt:
        template = self.template_for(options)
        images = [image for message in messages for image in message.images]
        texts = [message.text for message in messages]
        others = [
            *(m.fields for m in messages),
            options.variables,
            *(t.given for t in options.tools),
        ]
        fields = [json.dumps(other, ensure_ascii=False, default=str) for other in others if other]
        escaper = self._tokenizer_for(*texts, *fields).escaper
        self.check_images(images)
        unused = {key for message in messages for key in message.unused_keys}
        if template:
            text = template.render(messages, options)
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
        if options.variables and not template:
            notes.append("There is no chat template, so think and its variables have no effect")
        # A template writes its own BOS. transformers' processors add one if it did not.
        add_bos = not text.startswith(self._bos) and (not template or bool(self._vision))
        prompt = self._encode(text, images, add_bos)
        if template:
            template.check_escaping(messages, options, text)
            notes += template.omissions(messages, options)
        is_chat, is_open = bool(template), options.continues
        return replace(prompt, is_chat=is_chat, is_open=is_open, notes=tuple(notes))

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
        if not self._decoder.takes_embeddings:
            raise RequestError(
                "this model's layers look up each token's id, so it takes no inputs_embeds; give "
                "prompt_token_ids"
            )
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
        rows = np.pad(rows, ((0, 0), (0, self._decoder.embeds_width - hidden)))
        return Prompt([0] * len(rows), "", (Placeholder(0, len(rows), rows),))

    @property
    def _bos(self) -> str:
        return self._tokens.get("bos_token", "\0")

    @cached_property
    def _placeholder(self) -> str:
        return self._image_processor.control_tokens(self._tokens)[0] if self._vision else ""

    def _prepare(self, image: LoadedImage) -> _Prepared:
        """An image's runs of tokens, and its text. Cached, since a chat repeats its images."""
        assert self._vision
        made_for, prepared = self._image_cache.get(image, (None, ([], "")))
        if made_for != self._vision:
            tiles, text = self._tiles(image)
            order = self._image_processor.feature_order(image.image, self._vision)
            if order is None:
                prepared = [TiledImage((tile,)) for tile in tiles], text
            else:
                prepared = [TiledImage(tuple(tiles), order)], text
            self._image_cache[image] = self._vision, prepared
        return prepared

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
            sizes = [run.num_tokens(vision.tokens_per_tile) for run in runs]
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
            if image_tokens and self._vision and self._vision.patches:
                share = f" ({image_tokens} of them for images, which max_image_tokens can lower)"
            raise self._too_long(f"{tokens} tokens{share}")

    def _too_long(self, length: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {length}, and max_seq_len is {self._decoder.max_seq_len}; shorten "
            "it, or compile with a larger max_seq_len"
        )
