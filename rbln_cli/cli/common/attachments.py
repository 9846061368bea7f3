"""The texts that `--file` names, and what each task makes of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rbln_cli.cli.common import stdin
from rbln_cli.errors import RequestError
from rbln_cli.prompt.images.loading import IMAGE_SUFFIXES, refuse_other_media
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS
from rbln_cli.tasks.base.task import Task
from rbln_cli.textfile import read_text, user_path


class Attachment(NamedTuple):
    name: str
    text: str  # less its last newline, as a piped prompt is


def read_files(names: Sequence[str]) -> list[Attachment]:
    if names.count("-") > 1:
        raise RequestError("standard input can be read only once; give --file - once")
    return list(map(_read_file, names))


def _read_file(name: str) -> Attachment:
    if name == "-":
        name, text = stdin.NAME, stdin.read_all()
    elif name.startswith(("http://", "https://")):
        raise RequestError(f"{name} is a URL, and files are not fetched; download it first")
    elif (path := user_path(name)).suffix.lower() in IMAGE_SUFFIXES:
        raise RequestError(f"{name} is an image, and --file takes text; pass it with --image")
    else:
        try:
            text = read_text(path, MAX_PROMPT_CHARACTERS, RequestError)
        except RequestError:
            if path.is_file():
                refuse_other_media(name)
            raise
    if not text.strip():
        raise RequestError(f"{name} holds no text; check it, or drop its --file")
    return Attachment(name, text.removesuffix("\n"))


def as_message(files: Sequence[Attachment], prompt: str | None, raw: bool = False) -> str:
    """The files and then the prompt. Several files are headed by their names, so that the prompt
    can refer to them. A raw prompt gets only the newlines between its parts."""
    named = len(files) > 1 and not raw
    parts = [f"File: {file.name}\n{file.text}" if named else file.text for file in files]
    if prompt:
        parts.append(prompt)
    return ("\n" if raw else "\n\n").join(parts)


def as_fields(files: Sequence[Attachment], task: Task, flags: dict[str, Any]) -> dict[str, Any]:
    """For an encoder's task, the files are the context or more texts. A chat puts them in its
    prompt, with `as_message`."""
    texts = [file.text for file in files]
    if files and "context" in task.fields:
        if "context" in flags:
            raise RequestError("--file and --context both give the context; drop one")
        return {"context": "\n\n".join(texts)}
    if files and "text" in task.fields:
        return {"text": [*flags.get("text", ()), *texts]}
    return {}
