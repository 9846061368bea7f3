"""A clone made without Git LFS has a few lines of text in the place of each large file."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rbln_cli.errors import RblnError

POINTER = b"version https://git-lfs"


def refuse_pointers(paths: Iterable[Path], error: type[RblnError]) -> None:
    for path in paths:
        with suppress(OSError), path.open("rb") as file:  # whatever reads it reports other errors
            if file.read(len(POINTER)) == POINTER:
                raise error(
                    f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in "
                    "that repository"
                )
