import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rbln_cli.cli import options
from rbln_cli.cli.options import option
from rbln_cli.cli.terminal import harmless, print_json
from rbln_cli.errors import RequestError

if TYPE_CHECKING:
    from rbln_cli.tasks.model import Model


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
    speculate: Annotated[
        bool | None,
        option("The same reply, sooner where it quotes the prompt.", "--speculate/--no-speculate"),
    ] = None,
    show_prompt: Annotated[
        bool, option("Print what the model would be given, and run nothing.", "--show-prompt")
    ] = False,
    input: Annotated[
        str | None, option("Answer each line of a JSON Lines file; - is stdin.", metavar="FILE")
    ] = None,
    output: Annotated[
        Path | None, option("Write the result to this file.", "--output", "-o", metavar="FILE")
    ] = None,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
    json: options.Json = False,
) -> None:
    """Chat with an artifact, answer one prompt, or work through a file of them.

    On a terminal and without -p, this is a chat. Off a terminal, the prompt is standard input.
    Sampling follows the flags, then the recipe, then the checkpoint.
    """
    from rbln_cli.prompt.picture import read_picture
    from rbln_cli.sampling import read_sampling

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
    }
    read_sampling(sampling)
    settings: dict[str, Any] = {**sampling, "system": system, "adapter": adapter}
    interactive = prompt is None and input is None and sys.stdin is not None and sys.stdin.isatty()
    if input is not None and (prompt is not None or show_prompt):
        raise RequestError(
            "--input holds the prompts, so it goes with neither -p nor --show-prompt"
        )
    if logprobs is not None and not json and input is None:
        raise RequestError("--logprobs adds to the JSON record; pass --json as well")
    if interactive and (json or raw or show_prompt or output):
        if not image:
            raise RequestError(
                "--json, --raw, --show-prompt and -o take one prompt; give it with -p"
            )
        interactive = False
    elif prompt is None and input is None and not interactive:
        prompt = _read_stdin(bool(image))
    pictures = [read_picture(name) for name in image or ()]
    inputs = settings | {"images": pictures, "raw": raw}

    with options.load_model(ref, threads, device, device_map, activate_profiler, timeout) as model:
        model.adapters.find(adapter)
        if interactive:
            from rbln_cli.cli.chat import ChatSession

            ChatSession(model.chat(**settings), pictures).run()
        elif input is not None:
            from rbln_cli.cli.batch import run_batch

            run_batch(model, input, output, inputs)
        else:
            _answer_once(model, prompt, inputs, show_prompt, json, output)


def _read_stdin(has_image: bool) -> str | None:
    from rbln_cli.prompt.builder import MAX_PROMPT_CHARACTERS
    from rbln_cli.textfile import read_stream

    text = ""
    if sys.stdin is not None:
        text = read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_CHARACTERS, RequestError)
    if text.strip():
        return text.removesuffix("\n")
    if not has_image:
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
            last = ""
            for last in reply or [built.text if built else ""]:
                print(last if output else harmless(last), end="", file=out, flush=True)
            if not last.endswith("\n"):
                print(file=out)
    if reply and not json and reply.result().finish_reason == "length":
        model.progress.note("The reply was cut off at the token limit")
