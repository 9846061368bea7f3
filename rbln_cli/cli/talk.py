"""`rbln run` on a chat artifact: one reply, its prompt, or the chat."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

import msgspec

from rbln_cli.cli.attachments import Attachment, as_message
from rbln_cli.cli.common import stdin
from rbln_cli.cli.common.destination import destination
from rbln_cli.cli.common.terminal import harmless, harmless_json, print_json
from rbln_cli.cli.typed_paths import mentioned_images
from rbln_cli.errors import RequestError
from rbln_cli.tasks.chat import Model

_CUT = "The reply was cut off at the token limit"


def talk(
    model: Model,
    fields: dict[str, Any],
    files: list[Attachment],
    show_prompt: bool,
    json: bool,
    output: Path | None,
) -> None:
    prompt, images, raw = fields.pop("prompt", None), fields["images"], "raw" in fields
    if prompt is None and stdin.is_terminal() and not (json or show_prompt or output or raw):
        from rbln_cli.cli.common.repl import ChatSession

        if files:  # one that is too long is refused now, and not after the user has typed
            model.build_prompt(as_message(files, None), **fields)
        del fields["images"]
        ChatSession(model.chat(**fields), images, files).run()
        return
    if prompt is None and not (images or files):
        if stdin.is_terminal():
            raise RequestError(
                "--json, --raw, --show-prompt and -o take one prompt; give it with -p"
            )
        raise RequestError("there is no prompt: pass -p TEXT, pipe text in, or run on a terminal")
    if model.manifest.vision and not images and (names := mentioned_images(prompt or "")):
        model.progress.note(
            f"The model is given only the name {names[0]}; to show it the image, pass --image "
            f"{shlex.quote(names[0])}"
        )
    if files:
        prompt = as_message(files, prompt, raw)
    (_show_prompt if show_prompt else _answer)(model, prompt, fields, json, output)


def _show_prompt(
    model: Model, prompt: str | None, fields: dict[str, Any], json: bool, output: Path | None
) -> None:
    built = model.build_prompt(prompt, **fields)
    with destination(output) as out:
        if json:
            print_json({"prompt": built.text, "prompt_token_ids": built.token_ids}, out)
        else:
            _print([built.text], out, output, harmless)


def _answer(
    model: Model, prompt: str | None, fields: dict[str, Any], json: bool, output: Path | None
) -> None:
    reply, has_schema = model.stream(prompt, **fields), "json_schema" in fields
    with destination(output) as out:
        if json:
            print_json(msgspec.to_builtins(reply.result()), out)
        else:
            _print(reply, out, output, harmless_json if has_schema else harmless)
    if reply.result().finish_reason == "stop":
        return
    if has_schema:
        model.progress.note(
            f"{_CUT}, so its JSON is not whole; raise --max-new-tokens, or bound the schema with "
            "maxLength and maxItems"
        )
    elif not json:
        model.progress.note(_CUT)


def _print(
    pieces: Iterable[str], out: TextIO, output: Path | None, tame: Callable[[str], str]
) -> None:
    """Only a file gets the exact text: what goes to stdout may end on a terminal."""
    last, exact = "", output is not None and not out.isatty()
    for last in pieces:
        print(last if exact else tame(last), end="", file=out, flush=True)
    if not last.endswith("\n"):
        print(file=out)
