"""Reads the text, JSON and tensor files of a checkpoint, an adapter or a planned artifact."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rbln_cli.artifact.tensors import Array, open_tensors
from rbln_cli.errors import RblnError, RecipeError
from rbln_cli.textfile import parse_json, read_text

MAX_FILE_CHARACTERS = 1 << 28


class TextFiles:
    """The files `names` in the folder `path`. Those in `texts` are in memory, not on the disk."""

    def __init__(self, path: Path, names: Collection[str], texts: Mapping[str, str] = {}) -> None:
        self.path = path
        self.names = names
        self._texts = texts

    def has(self, name: str) -> bool:
        return name in self.names

    def text(self, name: str) -> str:
        if name in self._texts:
            return self._texts[name]
        return read_text(self.path / name, MAX_FILE_CHARACTERS, RecipeError)

    def json(self, name: str) -> dict[str, Any]:
        """An absent file reads as an empty object."""
        if not self.has(name):
            return {}
        return parse_json(self.text(name), str(self.path / name), RecipeError)


def read_tensors(path: Path, error: type[RblnError] = RecipeError) -> dict[str, Array]:
    with reading(path, error):
        return open_tensors(path)


@contextmanager
def reading(path: Path, error: type[RblnError] = RecipeError) -> Iterator[None]:
    """Explains a failure to read a file of tensors."""
    try:
        yield
    except (OSError, ValueError) as cause:
        raise error(f"cannot read {path}: {cause}; download or save it again") from None
