import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.options import option
from rbln_cli.cli.common.terminal import TerminalProgress
from rbln_cli.errors import RequestError, require_extra

if TYPE_CHECKING:
    from rbln_cli.tasks.base.task import Task


@options.with_sampling_flags
def run(
    ctx: typer.Context,
    ref: options.Ref = None,
    prompt: Annotated[
        str | None,
        option(
            "Answer this once; with --input, each line's default.", "--prompt", "-p", metavar="TEXT"
        ),
    ] = None,
    image: Annotated[
        list[str] | None,
        option("An image, or a PDF's or TIFF's pages; - is stdin. Repeatable.", metavar="FILE"),
    ] = None,
    max_image_tokens: Annotated[
        int | None,
        option("The most tokens for each image, where images keep their shape.", metavar="N"),
    ] = None,
    file: Annotated[
        list[str] | None,
        option("A text file or PDF to work on; - is stdin. Repeatable.", "--file", metavar="FILE"),
    ] = None,
    pages: Annotated[
        str | None, option("Only these pages of each PDF or TIFF.", metavar="1-3,7")
    ] = None,
    system: Annotated[str | None, option("The system prompt.", metavar="TEXT")] = None,
    adapter: options.Adapter = None,
    raw: Annotated[bool, option("Skip the chat template, and continue the text.", "--raw")] = False,
    json_schema: Annotated[
        str | None, option("Reply with JSON that fits this JSON Schema.", metavar="FILE")
    ] = None,
    tools: Annotated[
        str | None, option("Offer the tools in this JSON file. None is ever run.", metavar="FILE")
    ] = None,
    tool_choice: Annotated[
        str | None, option("auto, none, required, or the tool to call.", metavar="NAME")
    ] = None,
    text: Annotated[
        list[str] | None,
        option(
            "Other tasks: a text, label, query or document. Repeatable.", "--text", metavar="TEXT"
        ),
    ] = None,
    context: Annotated[
        str | None,
        option(
            "answer: the text that holds the answer. Default: stdin.", "--context", metavar="TEXT"
        ),
    ] = None,
    prompt_name: Annotated[
        str | None, option("embed: one of the model's prompts, such as query.", metavar="NAME")
    ] = None,
    dimensions: Annotated[
        int | None, option("embed: keep the first N numbers of each vector.", metavar="N")
    ] = None,
    negative_prompt: Annotated[
        str | None, option("text-to-image: what to steer away from.", metavar="TEXT")
    ] = None,
    steps: Annotated[int | None, option("text-to-image: steps of denoising.", metavar="N")] = None,
    guidance_scale: Annotated[
        float | None, option("text-to-image: how closely to follow the prompt.", metavar="X")
    ] = None,
    truncate: Annotated[
        bool, option("Other tasks: cut a text that is too long.", "--truncate")
    ] = False,
    show_prompt: Annotated[
        bool, option("Print what the model would be given, and run nothing.", "--show-prompt")
    ] = False,
    input: Annotated[
        str | None,
        option(
            "Answer each line of a JSON Lines file, file of a folder or page of a PDF; - is stdin.",
            metavar="FILE",
        ),
    ] = None,
    csv: Annotated[bool, option("With --input: write CSV, a row for each line.", "--csv")] = False,
    output: Annotated[
        Path | None, option("Write the result to this file.", "--output", "-o", metavar="FILE")
    ] = None,
    resume: Annotated[
        bool,
        option("With --input and -o: keep the lines that are answered, and go on.", "--resume"),
    ] = False,
    ray: Annotated[
        str | None,
        option("With --input: run on Ray, at HOST:PORT, auto or local.", metavar="ADDRESS"),
    ] = None,
    workers: Annotated[
        int | None, option("With --ray: most engines. Default: all that fit.", metavar="N")
    ] = None,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
    json: options.Json = False,
    **sampling: Any,
) -> None:
    """Chat with an artifact, or give it one input or a file of them.

    On a terminal and without -p, this is a chat. Off a terminal, the prompt is standard input.
    Sampling follows the flags, then the recipe, then the checkpoint. An artifact with another task
    than chat takes -p, --text, --file or --image.
    """
    from rbln_cli import api, platform
    from rbln_cli.cli.common import attachments, stdin
    from rbln_cli.cli.common.encode import run_encoder
    from rbln_cli.cli.common.generate import run_chat
    from rbln_cli.cli.common.overwrite import check_output
    from rbln_cli.tasks.base.request import inlined, parse_request
    from rbln_cli.tasks.base.task import task_of
    from rbln_cli.tasks.chat import Model

    # 1. The flags become a request. Their errors come before any compile or load.
    if sum(names.count("-") for names in (image or [], file or [], [input])) > 1:
        raise RequestError("standard input can be read only once; name a file for all but one")
    image = [str(platform.STDIN) if name == "-" else name for name in image or ()]
    flags = _given(
        prompt=prompt,
        text=text,
        images=image,
        max_image_tokens=max_image_tokens,
        context=context,
        prompt_name=prompt_name,
        dimensions=dimensions,
        negative_prompt=negative_prompt,
        steps=steps,
        guidance_scale=guidance_scale,
        raw=raw or None,
        system=system,
        adapter=adapter,
        truncate=truncate or None,
        json_schema=json_schema,
        tools=tools,
        tool_choice=tool_choice,
        pages=pages,
        **sampling,
    )
    request = parse_request(flags)
    flags = inlined(flags, request)  # a batch's journal hashes them, and /save saves them
    if input is not None and show_prompt:
        raise RequestError("--input holds the prompts, so it does not go with --show-prompt")
    if pages is not None and not (image or file or input):
        raise RequestError("--pages chooses from a PDF or a TIFF; give one with --file or --image")
    if csv and input is None:
        raise RequestError("--csv is for a batch; pass --input FILE")
    if csv and (json or "logprobs" in flags):
        raise RequestError("--csv has no room for what --json or --logprobs gives; drop one")
    if "logprobs" in flags and not json and input is None:
        raise RequestError("--logprobs adds to the JSON record; pass --json as well")
    if input is None and (resume or ray is not None):
        raise RequestError(f"{'--resume' if resume else '--ray'} is for a batch; pass --input FILE")
    if workers is not None and (ray is None or workers < 1):
        raise RequestError("--workers takes a number from 1, and goes with --ray")
    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    files = attachments.read_files(file or [], request.pages)
    paths = [name for name in (*image, *(file or ()), json_schema, tools, input) if name]
    stdin_is_taken = "-" in (input, *(file or ())) or any(map(stdin.is_named_by, paths))
    if ray is not None:
        require_extra("ray", "--ray", "ray", "pyarrow", "pandas")

    with ExitStack() as stack:
        # 2. The artifact says which task this is, and so what the flags and the files mean.
        artifact = options.open_artifact(ref)
        if ray is None:  # with Ray, this machine may lack the device
            model = stack.enter_context(api.load_artifact(artifact, runtime, TerminalProgress()))
        task = task_of(artifact)
        _check_flags(task, [*flags, *_given(show_prompt=show_prompt or None, file=file)], ref)
        check_output(output, paths, ref, adapter, artifact)
        if file_fields := task.file_fields(files, request.text, "context" in flags):
            if "text" in file_fields:
                contents = [file.text for file in files]
                file_fields["text"] = options.in_typed_order(ctx, text=text or (), file=contents)
            flags |= file_fields
            request = parse_request(file_fields, request)
        elif files and input is not None:
            raise RequestError("--input holds the prompts, so name the file in each line's `files`")
        if ray is None:
            request = model.prepare_defaults(request)  # before standard input is waited for

        # 3. Standard input fills the task's main field, unless a flag has.
        if not stdin_is_taken:
            if input is not None:
                stack.enter_context(stdin.left_unread("pass --input - to answer its lines"))
            elif task.stdin_field and not flags.keys() & {task.stdin_field, "text"}:
                request = parse_request({task.stdin_field: stdin.read()}, request)
            else:
                stack.enter_context(stdin.left_unread(task.stdin_advice))

        # 4. It runs.
        if input is not None:
            from rbln_cli.tasks.batch.job import Batch

            # Records on the screen are progress enough, and a bar would cut through them.
            has_bars = str(output or "-") != "-" or not sys.stdout.isatty()
            batch = Batch(artifact, input, output, flags, resume, TerminalProgress(has_bars), csv)
            if ray is None:
                failed = batch.run(model, request)
            else:
                failed = batch.run_on_ray(ray, workers, api.load, runtime)
            if failed:
                raise typer.Exit(1)
        elif isinstance(model, Model):
            run_chat(model, request, flags, files, show_prompt, json, output)
        else:
            names = options.in_typed_order(ctx, text=text or (), file=[file.name for file in files])
            run_encoder(model, request, names or list(request.text), bool(files), json, output)


def _given(**flags: Any) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None and value != []}


def _check_flags(task: "Task", given: list[str], ref: str | None) -> None:
    known = {*task.fields, "adapter", "pages", "show_prompt" if task.name == "chat" else "truncate"}
    if task.takes_files:
        known.add("file")
    for key in given:
        if key not in known:
            flag = {"prompt": "-p", "images": "--image"}.get(key, f"--{key.replace('_', '-')}")
            call = f"rbln run {shlex.quote(ref)} {task.usage}" if ref else f"rbln run {task.usage}"
            raise RequestError(
                f"{flag} does not suit this artifact, whose task is {task.name}; call it as: {call}"
            )
