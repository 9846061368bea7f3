from contextlib import ExitStack
from typing import Annotated

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import TerminalProgress, print_json, print_table
from rbln_cli.units import format_bytes


def eval(
    text_file: Annotated[
        str, typer.Option(metavar="FILE", help="The text, of any length; - is stdin.")
    ],
    refs: options.Refs = None,
    window: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=2, help="Tokens read at once. Default: max_seq_len, up to 8,192."
        ),
    ] = None,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
    json: options.Json = False,
) -> None:
    """Give each artifact's perplexity on a text, and its distance from the first artifact."""
    import msgspec

    from rbln_cli import platform
    from rbln_cli.evaluate import evaluate
    from rbln_cli.textfile import read_pieces, user_path

    path = platform.STDIN if text_file == "-" else user_path(text_file)
    if path.is_file() or path.is_dir() or not path.exists():
        next(read_pieces(path), "")  # so that its errors come before any compile
    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    with ExitStack() as stack:
        models = options.load_models(refs, runtime, stack)
        results = evaluate(models, path, window, TerminalProgress())
    if json:
        print_json({"results": msgspec.to_builtins(results)})
        return
    rows = [
        (
            result.artifact,
            f"{result.tokens:,}",
            f"{result.perplexity:.4f}",
            f"{result.mean_kl:.2g}" if number and result.mean_kl is not None else "",
            f"{result.top1_agreement:.1%}" if number and result.top1_agreement is not None else "",
            format_bytes(result.size_bytes),
        )
        for number, result in enumerate(results)
    ]
    print_table(rows, ("Artifact", "Tokens", "Perplexity", "Mean KL", "Top-1", "Size"), right=5)
