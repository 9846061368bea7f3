"""Mistakes that a user can fix. Anything else that is raised is a bug, and keeps its traceback."""

import shlex
from collections.abc import Iterable


class RblnError(Exception):
    """The message names the cause and the way out."""


class RecipeError(RblnError):
    """A recipe, or the checkpoint or adapter that it names, cannot be compiled."""


class ArtifactError(RblnError):
    """An artifact is missing, damaged or from a newer release."""


class RequestError(RblnError):
    """One request cannot run. The model is unharmed and takes the next."""


class PromptTooLongError(RequestError):
    """The prompt does not fit `max_seq_len`."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    import difflib

    options = sorted(known)
    if close := difflib.get_close_matches(word, options, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from {', '.join(options)}" if options else "there are none"


def listing(names: Iterable[str], most: int = 5) -> str:
    found = sorted(names)
    rest = f" and {len(found) - most} more" if len(found) > most else ""
    return ", ".join(found[:most]) + rest


def require_extra(
    extra: str, purpose: str, *modules: str, error: type[RblnError] = RequestError
) -> None:
    from importlib.util import find_spec

    if missing := [name for name in modules if find_spec(name) is None]:
        from importlib.metadata import requires

        # By their own names, since installing the extra would build our kernels again.
        declared = (line.partition(";") for line in requires("rbln-cli") or ())
        packages = [name.strip() for name, _, marker in declared if f'"{extra}"' in marker]
        raise error(
            f"{purpose} needs the extra '{extra}', and {listing(missing)} is not installed; run: "
            f"pip install {shlex.join(packages)}"
        )
