"""`rbln run` on a chat artifact: starts the REPL, or prints one reply or its prompt."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import msgspec

from rbln_cli.cli.common import stdin
from rbln_cli.cli.common.replies import print_pieces
from rbln_cli.cli.common.terminal import escape_controls, escape_json_controls, print_json
from rbln_cli.cli.common.typed_paths import mentioned_images
from rbln_cli.engine.reply_stream import Piece
from rbln_cli.errors import RequestError
from rbln_cli.outfile import open_output
from rbln_cli.prompt.attachments import Attachment, as_message
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.chat import Model

_CUT_OFF = "The reply was cut off at the token limit"


def run_chat(
    model: Model,
    request: TaskRequest,
    flags: dict[str, Any],
    files: list[Attachment],
    show_prompt: bool,
    json: bool,
    output: Path | None,
) -> None:
    """`request` is the `flags`, parsed. The REPL keeps them as they are too, for /save."""
    has_prompt = request.prompt is not None
    if (
        not has_prompt
        and stdin.is_terminal()
        and not (json or show_prompt or output or request.raw)
    ):
        from rbln_cli.cli.common.repl import start_repl

        start_repl(model, request, flags, files)
        return
    if not (has_prompt or request.images or files):
        if stdin.is_terminal():
            raise RequestError(
                "--json, --raw, --show-prompt and -o take one prompt; give it with -p"
            )
        raise RequestError("there is no prompt: pass -p TEXT, pipe text in, or run on a terminal")
    lacks_image = model.manifest.vision and not request.images
    if lacks_image and (names := mentioned_images(request.prompt or "")):
        model.progress.note(
            f"The model is given only the name {names[0]}; to show it the image, pass --image "
            f"{shlex.quote(names[0])}"
        )
    if files:
        request = replace(request, prompt=as_message(files, request.prompt, request.raw))
    if show_prompt:
        _print_prompt(model, request, json, output)
    else:
        _print_reply(model, request, json, output)


def _print_reply(model: Model, request: TaskRequest, json: bool, output: Path | None) -> None:
    stream, has_schema = model.stream_request(request), request.json_schema is not None
    with open_output(output) as out:
        if json:
            print_json(msgspec.to_builtins(stream.result()), out)
        else:
            _print(
                stream.events(),
                out,
                output,
                escape_json_controls if has_schema else escape_controls,
            )
    if stream.result().finish_reason != "length":
        return
    if has_schema:
        model.progress.note(
            f"{_CUT_OFF}, so its JSON is not whole; raise --max-new-tokens, or bound the schema "
            "with maxLength and maxItems"
        )
    elif not json:
        model.progress.note(_CUT_OFF)


def _print_prompt(model: Model, request: TaskRequest, json: bool, output: Path | None) -> None:
    prompt = model.prompt_for(request, model.adapters.find(request.adapter))
    with open_output(output) as out:
        if json:
            print_json({"prompt": prompt.text, "prompt_token_ids": prompt.token_ids}, out)
        else:
            _print([prompt.text], out, output, escape_controls)


def _print(
    pieces: Iterable[Piece], out: TextIO, output: Path | None, escape: Callable[[str], str]
) -> None:
    """Only a file gets the exact text: what goes to stdout may end on a terminal."""
    is_file = output is not None and not out.isatty()
    print_pieces(pieces, out, str if is_file else escape)
