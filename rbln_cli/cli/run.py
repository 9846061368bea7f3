import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from rbln_cli.cli.common import options
from rbln_cli.cli.common.options import option
from rbln_cli.cli.common.terminal import TerminalProgress
from rbln_cli.errors import RequestError, require_extra


def run(
    ref: options.Ref = None,
    prompt: Annotated[
        str | None, option("Answer this once.", "--prompt", "-p", metavar="TEXT")
    ] = None,
    image: options.Images = None,
    file: Annotated[
        list[str] | None,
        option("A text file to work on; - is stdin. Repeatable.", "--file", metavar="FILE"),
    ] = None,
    system: Annotated[str | None, option("The system prompt.", metavar="TEXT")] = None,
    adapter: options.Adapter = None,
    raw: Annotated[bool, option("Skip the chat template, and continue the text.", "--raw")] = False,
    max_new_tokens: Annotated[int | None, option("Most tokens in a reply.", metavar="N")] = None,
    temperature: Annotated[float | None, option("0 is greedy.", metavar="T")] = None,
    top_k: Annotated[int | None, option("Sample among K tokens; 0 is all.", metavar="K")] = None,
    top_p: Annotated[float | None, option("Sample within this probability.", metavar="P")] = None,
    min_p: Annotated[
        float | None, option("Drop tokens below this share of the likeliest.", metavar="P")
    ] = None,
    repetition_penalty: Annotated[
        float | None, option("Above 1, discourages repeats.", metavar="X")
    ] = None,
    seed: Annotated[int | None, option("Makes sampling repeatable.", metavar="N")] = None,
    stop: Annotated[
        list[str] | None, option("End the reply at this text. Repeatable.", metavar="TEXT")
    ] = None,
    ignore_eos: Annotated[
        bool | None,
        option("Carry on past the end-of-reply token.", "--ignore-eos/--no-ignore-eos"),
    ] = None,
    logprobs: Annotated[
        int | None, option("With --json: log-probabilities, and the top N of each.", metavar="N")
    ] = None,
    json_schema: Annotated[
        str | None, option("Reply with JSON that fits this JSON Schema.", metavar="FILE")
    ] = None,
    speculate: Annotated[
        bool | None,
        option("The same reply, sooner where it quotes the prompt.", "--speculate/--no-speculate"),
    ] = None,
    text: Annotated[
        list[str] | None,
        option("Other tasks: a text, label or query. Repeatable.", "--text", metavar="TEXT"),
    ] = None,
    context: Annotated[
        str | None,
        option(
            "answer: the text that holds the answer. Default: stdin.", "--context", metavar="TEXT"
        ),
    ] = None,
    truncate: Annotated[
        bool, option("Other tasks: cut a text that is too long.", "--truncate")
    ] = False,
    num_beams: Annotated[int | None, option("summarize: candidates to keep.", metavar="N")] = None,
    min_new_tokens: Annotated[int | None, option("summarize: fewest tokens.", metavar="N")] = None,
    show_prompt: Annotated[
        bool, option("Print what the model would be given, and run nothing.", "--show-prompt")
    ] = False,
    input: Annotated[
        str | None, option("Answer each line of a JSON Lines file; - is stdin.", metavar="FILE")
    ] = None,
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
) -> None:
    """Chat with an artifact, or give it one input or a file of them.

    On a terminal and without -p, this is a chat. Off a terminal, the prompt is standard input.
    Sampling follows the flags, then the recipe, then the checkpoint. An artifact with another task
    than chat takes --text, --file or --image.
    """
    from rbln_cli import refs
    from rbln_cli.cli import attachments
    from rbln_cli.cli.batch import Batch
    from rbln_cli.cli.common import stdin
    from rbln_cli.cli.overwrite import check_output
    from rbln_cli.cli.results import run_once
    from rbln_cli.cli.talk import talk
    from rbln_cli.sampling import Search, read_settings
    from rbln_cli.tasks.base.request import read_schema
    from rbln_cli.tasks.batch_file import ready_defaults
    from rbln_cli.tasks.chat import Model

    sampling = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop or None,
        "ignore_eos": ignore_eos,
        "speculate": speculate,
        "logprobs": logprobs,
        "num_beams": num_beams,
        "min_new_tokens": min_new_tokens,
    }
    read_settings(sampling, Search)
    flags = {"prompt": prompt, "text": text, "images": image, "context": context, "raw": raw}
    flags |= {"system": system, "adapter": adapter, "truncate": truncate}
    fields: dict[str, Any] = {key: value for key, value in sampling.items() if value is not None}
    fields |= {key: value for key, value in flags.items() if value or value == ""}
    if input is not None and (prompt is not None or show_prompt):
        raise RequestError(
            "--input holds the prompts, so it goes with neither -p nor --show-prompt"
        )
    if input == "-" and "-" in (file or ()):
        raise RequestError(
            "standard input can be read only once; name a file for --input or --file"
        )
    if logprobs is not None and not json and input is None:
        raise RequestError("--logprobs adds to the JSON record; pass --json as well")
    if input is None and (resume or ray is not None):
        raise RequestError(f"{'--resume' if resume else '--ray'} is for a batch; pass --input FILE")
    if workers is not None and (ray is None or workers < 1):
        raise RequestError("--workers takes a number from 1, and goes with --ray")
    if json_schema is not None:
        fields["json_schema"] = read_schema(json_schema)
    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    files = attachments.read_files(file or [])
    named = [name for name in (*(image or ()), *(file or ()), json_schema, input) if name]
    stdin_taken = "-" in (input, *(file or ())) or any(map(stdin.is_named_by, named))
    with ExitStack() as stack:
        if ray is None:
            model = stack.enter_context(options.load_model(ref, runtime))
            artifact = model.artifact
        else:  # the model is not loaded here: this machine may lack the device
            require_extra("ray", "--ray", "ray", "pyarrow", "pandas")
            artifact = refs.open_artifact(options.find_artifact(ref), TerminalProgress())
        task = artifact.manifest.task
        switches = {"show_prompt": show_prompt, "file": files}
        _check_flags(task, [*fields, *(key for key, on in switches.items() if on)], ref)
        check_output(output, named, ref, adapter, artifact)
        if task != "chat":
            fields = attachments.as_fields(files, task, fields)
        elif files and input is not None:
            raise RequestError("--input holds the prompts, so put the text of --file in its lines")

        # A bad image is refused before standard input is waited for.
        defaults = fields if ray is not None else ready_defaults(model, fields)
        piped = None if stdin_taken or input is not None else _piped_field(task, fields)
        if piped and (piped_text := stdin.read()) is not None:
            defaults[piped] = piped_text
        elif not (piped or stdin_taken):
            stack.enter_context(stdin.left_unread(_stdin_advice(task, input)))

        if input is not None and ray is not None:
            Batch(artifact, input, output, fields, resume).run_on_ray(ray, runtime, workers)
        elif input is not None:
            Batch(artifact, input, output, fields, resume).run_here(model, defaults)
        elif isinstance(model, Model):
            talk(model, defaults, files, show_prompt, json, output)
        else:
            run_once(model, defaults, [file.name for file in files], json, output)


def _piped_field(task: str, fields: dict[str, Any]) -> str | None:
    """The field that standard input stands for, unless a flag gives it."""
    key = {"chat": "prompt", "summarize": "prompt", "answer": "context"}.get(task)
    return None if fields.keys() & {key, "text"} else key


def _stdin_advice(task: str, input: str | None) -> str:
    if input is not None:
        return "pass --input - to answer its lines"
    if task == "depth":
        return "pass --image /dev/stdin for an image"
    if task in ("answer", "summarize"):
        return f"pass --file - in place of {'--context' if task == 'answer' else '-p or --text'}"
    return "pass --file - to add its text, or --image /dev/stdin for an image"


def _check_flags(task: str, given: list[str], ref: str | None) -> None:
    from rbln_cli.tasks.base.model import task_class

    model = task_class(task)
    known = {*model.FIELDS, "adapter", "show_prompt" if task == "chat" else "truncate"}
    if known & {"prompt", "text"}:
        known.add("file")
    if wrong := [key for key in given if key not in known]:
        flag = {"prompt": "-p", "images": "--image"}.get(
            wrong[0], f"--{wrong[0].replace('_', '-')}"
        )
        call = " ".join(filter(None, ["rbln run", ref and shlex.quote(ref), model.USAGE]))
        raise RequestError(
            f"{flag} does not suit this artifact, whose task is {task}; call it as: {call}"
        )
