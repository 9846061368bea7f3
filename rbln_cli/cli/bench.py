import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.options import option
from rbln_cli.cli.common.terminal import (
    escape_controls,
    print_error,
    print_json,
    print_note,
    print_table,
)
from rbln_cli.errors import RblnError
from rbln_cli.outfile import spreadsheet_text
from rbln_cli.units import format_bytes

if TYPE_CHECKING:
    from rbln_cli.bench.baseline import Baseline
    from rbln_cli.bench.report import Report

MAX_REGRESSION_PERCENT = 10.0


def bench(
    ref: options.Ref = None,
    prompt_tokens: Annotated[
        str | None, option("Prompt lengths. Default: 512.", metavar="N,...")
    ] = None,
    new_tokens: Annotated[
        str | None, option("Reply lengths. Default: 128.", metavar="N,...")
    ] = None,
    batch_sizes: Annotated[str | None, option("Batch sizes. Default: 1.", metavar="N,...")] = None,
    depth: Annotated[
        str | None, option("Tokens already in the context. Default: 0.", metavar="N,...")
    ] = None,
    steps: Annotated[
        str | None, option("text-to-image: steps. Default: up to 4.", metavar="N,...")
    ] = None,
    image: options.Images = None,
    adapter: options.Adapter = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Timed runs of each case. Default: 3.")
    ] = None,
    csv: Annotated[bool, option("Print the result as CSV.", "--csv")] = False,
    plot: Annotated[
        Path | None,
        option("Draw it too: .png, .svg or .pdf. Needs the extra `plot`.", metavar="FILE"),
    ] = None,
    baseline: Annotated[
        Path | None,
        option("An earlier --json result. Exits 1 if this one is slower.", metavar="FILE"),
    ] = None,
    max_regression: Annotated[
        str | None, option("How much slower than the baseline passes. Default: 10.", metavar="PCT")
    ] = None,
    profile: Annotated[
        Path | None, option("Show time by op, and write a trace for Perfetto.", metavar="FILE")
    ] = None,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
    json: options.Json = False,
) -> None:
    """Measure an artifact's speed and memory. Comma lists sweep every combination."""
    import msgspec

    from rbln_cli import refs
    from rbln_cli.bench import plot as plotting
    from rbln_cli.bench import profile as profiling
    from rbln_cli.bench.baseline import Baseline
    from rbln_cli.bench.report import measure, plan_cases, prepare
    from rbln_cli.outfile import check_not_input, open_output

    sweep = {}
    for key, text in (
        ("prompt_tokens", prompt_tokens),
        ("new_tokens", new_tokens),
        ("batch_sizes", batch_sizes),
        ("depth", depth),
        ("steps", steps),
    ):
        if text is not None:
            flag = "--" + key.replace("_", "-")
            sweep[key] = options.numbers(text, flag, 0 if key == "depth" else 1)
    if json and csv:
        raise RblnError("--json and --csv both go to stdout; choose one")
    allowed = _allowed_percent(max_regression, baseline)
    earlier = Baseline(baseline) if baseline else None
    if plot:
        plotting.check_plottable(plot)
    for output in filter(None, (plot, profile)):
        check_not_input(output, [*map(Path, image or ()), *filter(None, [baseline])])

    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    with options.load_model(ref, runtime) as model:
        if profile:
            profiling.check_profilable(model)
        cases = plan_cases(model, sweep)
        report = measure(model, cases, repeats, image or (), adapter)
        events = profiling.record(prepare(model, cases, image or (), adapter)) if profile else []
    ops = profiling.by_op(events)
    if json:
        print_json(msgspec.to_builtins(report) | ({"profile": ops} if profile else {}))
    elif csv:
        _print_csv(report)
    else:
        _print_report(report, ops)
        if model.manifest.vision and not any(result.vision_ms for result in report.results):
            print_note("Add --image FILE to time the vision tower too")
    if profile:
        with open_output(profile) as out:
            print_json(profiling.trace(events), out)
        print_note(f"Wrote {profile}; open it at https://ui.perfetto.dev")
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        plotting.plot(
            report, f"{refs.display_path(model.artifact.path)} on {_machine(report)}", plot
        )
        print_note(f"Wrote {plot}")
    if earlier and not _passes(earlier, report, allowed):
        raise typer.Exit(1)


def _allowed_percent(text: str | None, baseline: Path | None) -> float:
    if text is None:
        return MAX_REGRESSION_PERCENT
    if baseline is None:
        raise RblnError("--max-regression needs --baseline FILE to compare with")
    number = text.removesuffix("%")
    if not number.replace(".", "", 1).isdecimal() or math.isinf(float(number)):
        raise RblnError(f"--max-regression takes a percentage, such as 5; not '{text}'")
    if (percent := float(number)) >= 100:
        print_note(f"--max-regression {text} can never fail: no run loses 100% of its speed")
    return percent


def _passes(baseline: "Baseline", report: "Report", allowed: float) -> bool:
    for key in ("cpu", "target", "isa", "threads", "device"):
        now = report.machine.get(key)
        if key in report.machine and baseline.machine.get(key, now) != now:
            print_note(f"The baseline's {key} was {baseline.machine[key]}, not {now}")
    changes = baseline.compare(report.results)
    slower = [change for change in changes if change.slower_percent > allowed]
    for change in slower:
        print_error(
            f"regression at {change.case}: {change.figure} went from {change.before:,.1f} to "
            f"{change.now:,.1f}, {change.slower_percent:.1f}% slower (limit {allowed:g}%)"
        )
    if not slower:
        print_note(f"All {len(changes)} figures are within {allowed:g}% of the baseline, or better")
    return not slower


def _machine(report: "Report") -> str:
    facts = report.machine
    parts = [facts.get("npu") or facts.get("device") or facts["cpu"], f"target {facts['target']}"]
    parts.append(facts["isa"])
    parts += [f"{facts[key]} {key}" for key in ("kernels", "threads") if facts.get(key)]
    return ", ".join(filter(None, parts))


def _print_report(report: "Report", ops: list[dict[str, Any]]) -> None:
    def rate(value: float | None, spread: float | None) -> str:
        return f"{value:,.1f} +/-{spread:.0%}" if value else ""

    def milliseconds(value: float | None) -> str:
        return f"{value:,.1f} ms" if value else ""

    bandwidth = report.machine["memory_bandwidth_bytes_per_s"]
    suffix = f"; memory reads at {bandwidth / 1e9:.1f} GB/s" if bandwidth else ""
    print(f"{escape_controls(_machine(report))}{suffix}\n")
    first = "First token" if any(r.new_tokens for r in report.results) else "Time"
    header = ["Batch", "Depth", "Prompt", "New", "Vision", first, "Per token", "Inputs/s"]
    header += [
        "Steps",
        "Per step",
        "VAE",
        "Prefill tok/s",
        "Decode tok/s",
        "Of bandwidth",
        "Peak memory",
    ]
    rows = [
        (
            *(r.batch_size, r.depth or "", r.prompt_tokens or "", r.new_tokens or ""),
            *map(milliseconds, (r.vision_ms, r.ttft_ms, r.tpot_ms)),
            f"{r.inputs_per_s:,.2f}" if r.inputs_per_s else "",
            getattr(r, "steps", ""),
            *(milliseconds(getattr(r, name, None)) for name in ("step_ms", "vae_ms")),
            rate(r.prefill_tokens_per_s, r.prefill_spread),
            rate(r.decode_tokens_per_s, r.decode_spread),
            f"{r.bandwidth_share:.0%}" if r.bandwidth_share else "",
            format_bytes(r.peak_rss_bytes),
        )
        for r in report.results
    ]
    print_table(rows, header, right=len(header))
    if ops:
        print()
        times = [
            (o["graph"], o["op"], o["calls"], f"{o['total_ms']:,.2f} ms", f"{o['share']:.1%}")
            for o in ops
        ]
        print_table(times, ("Graph", "Op", "Calls", "Time", "Share"), right=3)


def _print_csv(report: "Report") -> None:
    import csv

    import msgspec

    def cell(value: object) -> object:
        return spreadsheet_text(escape_controls(value)) if isinstance(value, str) else value

    records = [msgspec.structs.asdict(result) | report.machine for result in report.results]
    first = ["batch_size", "prompt_tokens", "new_tokens", "depth"]
    names = [name for name in dict.fromkeys([*first, *records[0]]) if name != "samples"]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([cell(record[name]) for name in names] for record in records)
