"""`rbln run` on one input, for the tasks other than chat: a table, a text, a file or JSON."""

from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from rbln_cli.cli.common.terminal import escape_controls, print_json, print_note, print_table
from rbln_cli.errors import RequestError
from rbln_cli.outfile import array_file, is_array_file, open_output
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.pages import Pages
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.task import Display, InputNames, as_json, shorten


def run_encoder(
    model: LoadedModel[Any],
    request: TaskRequest,
    text_names: list[str],
    has_files: bool,
    json: bool,
    output: Path | None,
) -> None:
    task = model.task
    if output and "output" in task.fields:  # the task writes the file itself
        request, output = replace(request, output=str(output)), None
    requests = task.split(request, has_files)
    images = [image for each in requests for image in each.images]
    names = InputNames(
        text_names,
        [image.name if isinstance(image, LoadedImage | Pages) else str(image) for image in images],
    )
    as_array = is_array_file(output, task.name, task.array_key is not None)
    results = []
    for number, result in enumerate(model.run_requests(requests)):
        if isinstance(result, RequestError) and len(requests) > 1:
            raise RequestError(f"{shorten((names.images or names.texts)[number])}: {result}")
        if isinstance(result, RequestError):
            raise result
        results.append(result)
    if any(isinstance(result, dict) and result.get("truncated") for result in results):
        print_note("--truncate cut a text that was too long")
    if output and as_array:
        with array_file(output, model.progress) as add:
            rows = results[0][task.array_key]
            add(rows.reshape(len(rows), -1))
        output = None
        if not json:
            return
    with open_output(output) as out, redirect_stdout(out):
        for result in results:
            if json or task.display is None:
                print_json(as_json(result))
            else:
                _print(task.display(result, names), output is not None and not out.isatty())


def _print(display: Display, is_file: bool) -> None:
    if display.text is None:
        print_table(display.rows, display.header, right=display.numeric_columns)
    else:
        print(display.text if is_file else escape_controls(display.text))
    if display.note:
        print_note(display.note)
