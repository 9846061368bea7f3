"""Builds an artifact's prompts: from messages, from raw text, from ids or from embeddings."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.picture import Picture
from rbln_cli.prompt.record import Insert, Prompt, Tile
from rbln_cli.prompt.template import ChatTemplate
from rbln_cli.prompt.tiling import make_tiler
from rbln_cli.prompt.tokenizer import Guard, Tokenizer
from rbln_cli.textfile import is_valid

MAX_PROMPT_CHARACTERS = 4_000_000
MAX_PICTURES = 128


class PromptBuilder:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._decoder, self._vision = artifact.manifest.decoder, artifact.manifest.vision
        self._cuts: WeakKeyDictionary[Picture, tuple[list[Tile], str]] = WeakKeyDictionary()
        self._tokens: dict[str, str] = {}
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        try:
            if artifact.has(name := "tokenizer_config.json"):
                named = artifact.json(name).items()
                self._tokens = {
                    k: v for k, v in named if k.endswith("_token") and isinstance(v, str)
                }
            if artifact.has(name := "tokenizer.json"):
                self.tokenizer = Tokenizer(artifact.text(name))
            if artifact.has(name := "chat_template.jinja"):
                self.template = ChatTemplate(artifact.text(name), self._tokens)
            if self._vision:
                self._tiler = make_tiler(
                    self._vision, artifact.json(name := "preprocessor_config.json")
                )
        except ValueError as fault:
            raise artifact.damaged(name, fault) from None

    def from_messages(self, messages: Sequence[Message]) -> Prompt:
        pictures = [picture for message in messages for picture in message.pictures]
        texts = [message.text for message in messages]
        guard = self._checked_tokenizer(texts, pictures).guard(texts)
        if self.template:
            text = self.template.render([self._as_dict(message, guard) for message in messages])
        elif [message.role for message in messages] == ["user"]:
            text = self._placeholder * len(pictures) + guard.escape(texts[0])
        else:
            raise RequestError(
                "this model has no chat template, so it takes one prompt and no system prompt or "
                "history; use an instruction-tuned model to chat"
            )
        # A template writes its own BOS. transformers' processors add one if it did not.
        starts = text.startswith(self._tokens.get("bos_token", "\0"))
        return self._encode(
            text, guard, pictures, not starts and (not self.template or bool(self._vision))
        )

    def from_raw_text(self, text: str, pictures: Sequence[Picture]) -> Prompt:
        guard = self._checked_tokenizer([text], pictures).guard([])
        bos = self._tokens.get("bos_token", "\0")
        if pictures and self._placeholder not in text:
            head = bos if text.startswith(bos) else ""
            text = head + self._placeholder * len(pictures) + text.removeprefix(head)
        return self._encode(text, guard, pictures, add_special_tokens=not text.startswith(bos))

    def from_ids(self, ids: Any, pictures: Sequence[Picture]) -> Prompt:
        """With pictures, the ids hold each tile's run of image tokens."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple) or any(type(id) is not int for id in ids):
            raise RequestError("prompt_token_ids must be a list of whole numbers")
        self.check_pictures(pictures)
        tiles = [tile for picture in pictures for tile in self._cut(picture)[0]]
        return self._assemble(list(ids), "", tiles)

    def from_embeddings(self, given: Any) -> Prompt:
        hidden = self._decoder.hidden_size
        try:
            given = given.detach().float().cpu() if hasattr(given, "detach") else given
            rows = np.asarray(given).astype(np.float32, order="C")
        except (TypeError, ValueError) as fault:
            raise RequestError(f"inputs_embeds is not an array of numbers: {fault}") from None
        rows = rows[0] if rows.ndim == 3 and len(rows) == 1 else rows
        if rows.ndim != 2 or rows.shape[1] != hidden or not np.isfinite(rows).all():
            raise RequestError(
                f"inputs_embeds must be finite and [tokens, {hidden}], not {list(rows.shape)}"
            )
        self._check_length(len(rows), 0)
        return Prompt([0] * len(rows), "", (Insert(0, len(rows), rows),))

    @cached_property
    def _placeholder(self) -> str:
        return self._tiler.control_tokens(self._tokens)[0] if self._vision else ""

    def _checked_tokenizer(self, texts: Sequence[str], pictures: Sequence[Picture]) -> Tokenizer:
        if (length := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
            raise PromptTooLongError(
                f"the prompt has {length:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
            )
        if not all(map(is_valid, texts)):
            raise RequestError("the prompt is not valid Unicode; save or pass it as UTF-8")
        if self.tokenizer is None:
            raise RequestError("this model was compiled without a tokenizer; give prompt_token_ids")
        self.check_pictures(pictures)
        return self.tokenizer

    def check_pictures(self, pictures: Sequence[Picture]) -> None:
        if pictures and not self._vision:
            raise RequestError(
                f"this model ({self._artifact.manifest.architecture}) reads only text and takes no "
                "image; compile a vision model, such as the recipe smolvlm"
            )
        if len(pictures) > MAX_PICTURES:
            raise PromptTooLongError(
                f"{len(pictures)} pictures are past the limit of {MAX_PICTURES}"
            )

    def _as_dict(self, message: Message, guard: Guard) -> dict[str, Any]:
        if not self._vision:
            return {"role": message.role, "content": guard.escape(message.text)}
        content, following = [], ""
        for part in reversed(message.parts):
            if isinstance(part, str):
                content.append({"type": "text", "text": guard.escape(part, following)})
                following = (part + following)[:256]
            else:
                content.append({"type": "image"})
                following = ""
        return {"role": message.role, "content": content[::-1]}

    def _cut(self, picture: Picture) -> tuple[list[Tile], str]:
        """A chat shows its pictures again with every turn, so their tiles are kept."""
        assert self._vision
        if picture not in self._cuts:
            images, text = self._tiler.cut(picture.image, self._vision, self._tokens)
            levels = self._tiler.levels()
            self._cuts[picture] = [Tile(np.asarray(image), levels) for image in images], text
        return self._cuts[picture]

    def _encode(
        self, text: str, guard: Guard, pictures: Sequence[Picture], add_special_tokens: bool
    ) -> Prompt:
        assert self.tokenizer
        text, *rest = text.split(self._placeholder) if self._vision else [text]
        if len(rest) != len(pictures):
            raise RequestError(
                f"the prompt holds {self._placeholder} {len(rest)} times, for {len(pictures)} "
                "pictures; it needs one for each"
            )
        tiles = []
        for picture, after in zip(pictures, rest, strict=True):
            found, stand_in = self._cut(picture)
            tiles += found
            text += stand_in + after
        ids = self.tokenizer.encode_guarded(text, guard, add_special_tokens)
        return self._assemble(ids, guard.restore(text), tiles)

    def _assemble(self, ids: list[int], text: str, tiles: list[Tile]) -> Prompt:
        inserts, plain = [], ids
        if tiles and (vision := self._vision):
            size = vision.tokens_per_tile
            places = [i for i, id in enumerate(ids) if id == vision.image_token_id]
            starts = places[::size]
            if len(starts) != len(tiles) or places != [s + i for s in starts for i in range(size)]:
                raise RequestError(
                    f"the pictures need {len(tiles)} runs of {size} image tokens (id "
                    f"{vision.image_token_id}), and the prompt has {len(places)} such tokens"
                )
            inserts = [
                Insert(s, s + size, t, vision.two_way) for s, t in zip(starts, tiles, strict=True)
            ]
            plain = [id for id in ids if id != vision.image_token_id]
        prompt = Prompt(ids, text, tuple(inserts))
        self._check_length(len(ids), prompt.image_tokens)
        vocab_size = self._decoder.vocab_size
        if (id := next((id for id in plain if not 0 <= id < vocab_size), None)) is not None:
            raise RequestError(f"token id {id} is outside the model's vocabulary of {vocab_size}")
        return prompt

    def _check_length(self, tokens: int, image_tokens: int) -> None:
        if tokens == 0:
            raise RequestError("the prompt is empty")
        if tokens > (limit := self._decoder.max_seq_len):
            share = f" ({image_tokens} of them for pictures)" if image_tokens else ""
            raise PromptTooLongError(
                f"the prompt has {tokens} tokens{share}, and max_seq_len is {limit}; shorten it, "
                "or compile with a larger max_seq_len"
            )
