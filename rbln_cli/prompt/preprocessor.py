"""An artifact's tokenizer and image processor, and the limits on what they are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbln_cli.artifact import chat_format
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.images.loading import MAX_IMAGES, LoadedImage
from rbln_cli.prompt.inputs import Tile
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.textfile import is_valid

MAX_PROMPT_CHARACTERS = 4_000_000


class Preprocessor:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._vision = artifact, artifact.manifest.vision
        self._format = chat_format.read(artifact, has_processor=False)
        self._tokens = dict(self._format.tokens)
        self.tokenizer: Tokenizer | None = None
        name = "tokenizer.json"
        try:
            if artifact.has(name):
                self.tokenizer = Tokenizer(artifact.text(name))
            if self._vision:
                from rbln_cli.prompt.images.processors import make_image_processor

                name = "preprocessor_config.json"
                self._image_processor = make_image_processor(self._vision, artifact.json(name))
        except ValueError as error:
            raise artifact.damaged(name, error) from None

    @property
    def end_id(self) -> int | None:
        """The id of the tokenizer's `eos_token`."""
        return self.tokenizer.id_of(self._tokens.get("eos_token")) if self.tokenizer else None

    def _tokenizer_for(self, *texts: str) -> Tokenizer:
        """Refuses texts that cannot be tokenized."""
        if (length := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
            raise PromptTooLongError(
                f"the prompt has {length:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
            )
        if not all(map(is_valid, texts)):
            raise RequestError("the prompt is not valid Unicode; save or pass it as UTF-8")
        if self.tokenizer is None:
            raise RequestError("this model was compiled without a tokenizer; give prompt_token_ids")
        return self.tokenizer

    def check_images(self, images: Sequence[LoadedImage]) -> None:
        if images and not self._vision:
            raise RequestError(
                f"this model ({self._artifact.manifest.architecture}) reads only text and takes no "
                "image; compile a vision model, such as the recipe smolvlm"
            )
        if len(images) > MAX_IMAGES:
            raise PromptTooLongError(f"{len(images)} images are past the limit of {MAX_IMAGES}")

    def _tiles(self, loaded: LoadedImage) -> tuple[list[Tile], str]:
        """The image's tiles, and the text that replaces its placeholder."""
        assert self._vision
        images, text = self._image_processor.preprocess(loaded.image, self._vision, self._tokens)
        lookup_table = self._image_processor.lookup_table()
        tiles = [Tile(np.asarray(image), lookup_table, self._vision.patches) for image in images]
        return tiles, text


def to_int_list(values: Any, name: str) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or any(type(value) is not int for value in values):
        raise RequestError(f"{name} must be a list of whole numbers")
    return list(values)


def check_vocabulary(ids: Sequence[int], vocab_size: int) -> None:
    for id in ids:
        if not 0 <= id < vocab_size:
            raise RequestError(f"token id {id} is outside the model's vocabulary of {vocab_size}")
