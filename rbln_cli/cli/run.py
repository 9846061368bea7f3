import shlex
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rbln_cli.cli import options
from rbln_cli.cli.options import option
from rbln_cli.cli.terminal import TerminalProgress, harmless, harmless_json, print_json
from rbln_cli.errors import RequestError, require_extra

if TYPE_CHECKING:
    from rbln_cli.artifact.reader import Artifact
    from rbln_cli.cli.batch import Batch
    from rbln_cli.targets import RuntimeOptions
    from rbln_cli.tasks.model import Model

_PIPED = {"summarize": "prompt", "answer": "context"}  # what standard input stands for


def run(
    ref: options.Ref = None,
    prompt: Annotated[
        str | None, option("Answer this once.", "--prompt", "-p", metavar="TEXT")
    ] = None,
    image: options.Images = None,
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
        int | None, option("With --json: log-probabilities, and N rivals of each.", metavar="N")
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
    """Chat with an artifact, give it one input, or work through a file of them.

    On a terminal and without -p, this is a chat. Off a terminal, the prompt is standard input.
    Sampling follows the flags, then the recipe, then the checkpoint. An artifact with another task
    than chat takes --text, --image or both.
    """
    from rbln_cli.cli.batch import Batch
    from rbln_cli.sampling import Search, read_settings
    from rbln_cli.tasks.batch_file import ready_defaults
    from rbln_cli.tasks.model import Model
    from rbln_cli.tasks.request import read_schema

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
    flags["json_schema"] = json_schema
    fields: dict[str, Any] = {key: value for key, value in sampling.items() if value is not None}
    fields |= {key: value for key, value in flags.items() if value or value == ""}
    if input is not None and (prompt is not None or show_prompt):
        raise RequestError(
            "--input holds the prompts, so it goes with neither -p nor --show-prompt"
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
    if input is not None and ray is not None:
        _run_on_ray(ref, runtime, ray, workers, partial(Batch, input, output, fields, resume))
        return

    with options.load_model(ref, runtime) as model:
        _check_flags(model.manifest.task, [*fields, *["show_prompt"] * show_prompt], ref)
        defaults = ready_defaults(model, fields)
        if input is not None:
            Batch(input, output, fields, resume, model.artifact).run_here(model, defaults)
        elif isinstance(model, Model):
            _talk(model, defaults, show_prompt, json, output)
        else:
            from rbln_cli.cli.results import run_once

            if (key := _PIPED.get(model.manifest.task)) and not fields.keys() & {key, "text"}:
                fields[key] = None if _on_terminal() else _read_stdin(required=False)
            run_once(model, fields, json, output)


def _run_on_ray(
    ref: str | None,
    runtime: "RuntimeOptions",
    address: str,
    workers: int | None,
    open_batch: Callable[["Artifact"], "Batch"],
) -> None:
    """This process never loads the model: its machine may lack the device."""
    require_extra("ray", "--ray", "ray", "pyarrow", "pandas")
    from rbln_cli import cluster, refs

    progress = TerminalProgress()
    artifact = refs.open_artifact(options.find_artifact(ref), progress)
    batch = open_batch(artifact)
    _check_flags(artifact.manifest.task, [*batch.flags], ref)
    job = cluster.Job(artifact.ref, artifact.digest, runtime, Path.cwd(), batch.folder, batch.flags)
    source = (batch.path, batch.kept.last_line) if batch.is_file else batch.kept.rest
    answers = cluster.run_on_cluster(address, artifact, job, source, workers, progress)
    with closing(answers):
        batch.write(answers)


def _on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _check_flags(task: str, given: list[str], ref: str | None) -> None:
    from rbln_cli.tasks.task import task_class

    model = task_class(task)
    known = {*model.FIELDS, "adapter", "show_prompt" if task == "chat" else "truncate"}
    if wrong := [key for key in given if key not in known]:
        flag = {"prompt": "-p", "images": "--image"}.get(
            wrong[0], f"--{wrong[0].replace('_', '-')}"
        )
        call = " ".join(filter(None, ["rbln run", ref and shlex.quote(ref), model.USAGE]))
        raise RequestError(
            f"{flag} does not suit this artifact, whose task is {task}; call it as: {call}"
        )


def _talk(
    model: "Model", fields: dict[str, Any], show_prompt: bool, json: bool, output: Path | None
) -> None:
    prompt, pictures = fields.pop("prompt", None), fields["images"]
    if prompt is None and not _on_terminal():
        prompt = _read_stdin(required=not pictures)
    elif prompt is None and not (json or show_prompt or output or fields.get("raw")):
        from rbln_cli.cli.chat import ChatSession

        del fields["images"]
        ChatSession(model.chat(**fields), pictures).run()
        return
    elif prompt is None and not pictures:
        raise RequestError("--json, --raw, --show-prompt and -o take one prompt; give it with -p")
    _answer_once(model, prompt, fields, show_prompt, json, output)


def _read_stdin(required: bool) -> str | None:
    from rbln_cli.prompt.preparer import MAX_PROMPT_CHARACTERS
    from rbln_cli.textfile import read_stream

    text = ""
    if sys.stdin is not None:
        text = read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_CHARACTERS, RequestError)
    if text.strip():
        return text.removesuffix("\n")
    if required:
        raise RequestError("there is no prompt: pass -p TEXT, pipe text in, or run on a terminal")
    return None


def _answer_once(
    model: "Model",
    prompt: str | None,
    inputs: dict[str, Any],
    show_prompt: bool,
    json: bool,
    output: Path | None,
) -> None:
    import msgspec

    from rbln_cli.cli.destination import destination

    built = model.build_prompt(prompt, **inputs) if show_prompt else None
    reply = None if show_prompt else model.stream(prompt, **inputs)
    with destination(output, inputs=[Path(picture.name) for picture in inputs["images"]]) as out:
        if built and json:
            print_json({"prompt": built.text, "prompt_token_ids": built.token_ids}, out)
        elif reply and json:
            print_json(msgspec.to_builtins(reply.result()), out)
        else:
            last, shown = "", harmless_json if reply and "json_schema" in inputs else harmless
            for last in reply or [built.text if built else ""]:
                print(
                    last if output and not out.isatty() else shown(last),
                    end="",
                    file=out,
                    flush=True,
                )
            if not last.endswith("\n"):
                print(file=out)
    if reply and reply.result().finish_reason == "length":
        if "json_schema" in inputs:
            model.progress.note(
                "The reply was cut off at the token limit, so its JSON is not whole; raise "
                "--max-new-tokens, or bound the schema with maxLength and maxItems"
            )
        elif not json:
            model.progress.note("The reply was cut off at the token limit")
