from pathlib import Path
from typing import Annotated

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import print_json, print_table, styled


def verify(
    ref: options.Ref = None,
    image: options.Images = None,
    adapter: options.Adapter = None,
    text_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare on this text instead of ours.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The checkpoint. Default: the one that was compiled."),
    ] = None,
    reference_dtype: Annotated[
        str, typer.Option(metavar="DTYPE", help="float32, or bfloat16 or float16 to save memory.")
    ] = "float32",
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Judge by mean KL alone. Default: limits for the precision."
        ),
    ] = None,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
    json: options.Json = False,
) -> None:
    """Compare an artifact's outputs with transformers'. Exits 1 if they differ too much."""
    import msgspec

    from rbln_cli.textfile import read_text
    from rbln_cli.verify import check

    text = read_text(text_file, 1 << 26) if text_file else None
    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    with options.load_model(ref, runtime) as model:
        report = check.verify(model, image or (), adapter, text, source, reference_dtype, max_kl)
    if json:
        print_json(msgspec.json.decode(msgspec.json.encode(report)))
    else:
        header = ("Case", "Result", "Positions", "Max diff", "Relative", "Mean KL", "Top-1")
        rows = [
            (
                case.name,
                "ok" if case.ok else "FAILED",
                case.positions,
                f"{case.max_abs_diff:.2g}",
                f"{case.relative_error:.2g}",
                "" if case.mean_kl is None else f"{case.mean_kl:.2g}",
                "" if case.top1_agreement is None else f"{case.top1_agreement:.1%}",
            )
            for case in report.cases
        ]
        blank = [""] * 5
        checks = [(one.name, "ok" if one.ok else "FAILED", *blank) for one in report.checks]
        print_table([*rows, *checks], header, right=5)
        for result in report.cases + report.checks:
            if result.fault:
                print(styled(f"{result.name}: {result.fault}", "red"))
        verdict = "Matches" if report.ok else "Does not match"
        summary = f"{verdict} {report.reference}: max diff {report.max_abs_diff:.2g}"
        if report.mean_kl is not None:
            summary += f", mean KL {report.mean_kl:.2g} (limit {report.max_kl:.2g})"
            summary += f", top-1 agreement {report.top1_agreement:.1%}"
        print(styled(summary, "green" if report.ok else "red"))
    if not report.ok:
        raise typer.Exit(1)
