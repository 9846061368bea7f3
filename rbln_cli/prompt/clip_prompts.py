"""Tokenizes a pipeline's prompts, which are always padded to one length."""

from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.prompt.escaping import Escaper
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.textfile import is_valid

MAX_CHARACTERS = 100_000


def tokenizer_folder(role: str) -> str:
    return role.replace("text_encoder", "tokenizer")


class ClipPrompts:
    def __init__(self, artifact: Artifact, role: str, length: int, vocab_size: int) -> None:
        name = f"{tokenizer_folder(role)}/tokenizer.json"
        try:
            self._tokenizer = Tokenizer(artifact.text(name))
        except ValueError as error:
            raise artifact.damaged(name, error) from None
        name = f"{tokenizer_folder(role)}/tokenizer_config.json"
        pad_id = self._tokenizer.id_of(str(artifact.json(name).get("pad_token")))
        if pad_id is None:
            raise artifact.damaged(name, "it has no pad_token")
        self._pad_id, self._length, self._vocab_size = pad_id, length, vocab_size
        # Some of these tokenizers pad with "!", and the model was trained with it as that token.
        self._escaper = Escaper(text for text in self._tokenizer.special.values() if len(text) > 1)

    def token_ids(self, text: str, what: str, truncate: bool) -> tuple[list[int], int]:
        """Also how many tokens were cut off."""
        if len(text) > MAX_CHARACTERS:
            raise PromptTooLongError(
                f"the {what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
            )
        if not is_valid(text):
            raise RequestError(f"the {what} is not valid Unicode; save or pass it as UTF-8")
        found = self._tokenizer.encode(self._escaper.escape(text), add_special_tokens=True)
        ids = [each for id in found for each in self._with_its_vectors(id)]
        if (excess := len(ids) - self._length) > 0:
            if not truncate:
                raise PromptTooLongError(
                    f"the {what} has {len(ids):,} tokens, and the text encoder takes "
                    f"{self._length}; shorten it, or pass --truncate to drop its end"
                )
            ids = [*ids[: self._length - 1], ids[-1]]
        if unknown := [id for id in ids if id >= self._vocab_size]:
            raise RequestError(
                f"the text encoder has no embedding for {self._tokenizer.piece(unknown[0])}; take "
                f"it out of the {what}"
            )
        return ids + [self._pad_id] * (self._length - len(ids)), max(0, excess)

    def _with_its_vectors(self, id: int) -> list[int]:
        """A textual inversion of several vectors adds the tokens <cat>, <cat>_1, <cat>_2 and so on,
        and diffusers writes them all where a prompt has the first."""
        ids, piece = [id], self._tokenizer.piece(id)
        while (following := self._tokenizer.id_of(f"{piece}_{len(ids)}")) is not None:
            ids.append(following)
        return ids
