from pathlib import Path
from typing import Annotated, Any

import typer

from rbln_cli.cli import options
from rbln_cli.cli.terminal import TerminalProgress, aside, print_json, print_table
from rbln_cli.errors import ArtifactError, suggest
from rbln_cli.units import format_bytes


def inspect(
    ref: options.Ref = None,
    graph: Annotated[
        str | None, typer.Option(metavar="NAME", help="List this graph's ops.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Check every file's hash.")] = False,
    json: options.Json = False,
) -> None:
    """Show what an artifact is: its model, graphs, cache, adapters and memory."""
    from rbln_cli import refs
    from rbln_cli.artifact.reader import Artifact
    from rbln_cli.artifact.summary import list_ops, summarize

    artifact = Artifact(refs.find_artifact(ref, compile_first=False))
    manifest = artifact.manifest
    aside(f"Using {refs.shown(artifact.path)} (target {manifest.target})")
    if check:
        with TerminalProgress().task("Checking", len(manifest.files), "files") as update:
            for done, name in enumerate(manifest.files, 1):
                artifact.check(name)
                update(done)
        aside(f"All {len(manifest.files)} files match their hashes")
    graphs = {role: artifact.graphs(module) for role, module in manifest.modules.items()}
    summary = summarize(artifact.path, manifest, artifact.json("rbln_config.json"), graphs)
    if graph is not None:
        named = {name: found for module in graphs.values() for name, found in module.items()}
        named |= {manifest.modules[r].path(n): g for r in graphs for n, g in graphs[r].items()}
        if graph not in named:
            raise ArtifactError(f"there is no graph '{graph}'; {suggest(graph, named)}")
        summary["ops"] = list_ops(named[graph])
    if json:
        print_json(summary)
    elif graph is not None:
        _print_ops(summary["ops"])
    else:
        print_summary(summary)


def _print_ops(ops: list[dict[str, Any]]) -> None:
    def operands(op: dict[str, Any]) -> str:
        pairs = (op["inputs"] | op["attributes"] | op["tensors"]).items()
        return " ".join(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in pairs)

    rows = [(op["name"], op["kind"], op["shape"], operands(op)) for op in ops]
    print_table(rows, ("", "Op", "Shape", "Operands"))


def print_summary(summary: dict[str, Any]) -> None:
    from rbln_cli import refs

    cache, revision = summary["cache"], summary["revision"]
    print_table(
        [
            ("Artifact", refs.shown(Path(summary["path"]))),
            ("Model", summary["model"] + (f" @ {revision[:7]}" if revision else "")),
            ("Architecture", summary["architecture"]),
            ("Task", summary["task"]),
            ("Target", summary["target"]),
            ("Context", f"{cache['max_seq_len']} tokens, batch size {cache['batch_size']}"),
        ]
    )
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("Module", "Weights", "Parameters", "Size"): [
            (m["name"], m["weights"], f"{m['parameters']:,}", format_bytes(m["size_bytes"]))
            for m in summary["modules"]
        ],
        ("Graph", "Module", "Input", "Output", "Ops"): [
            (g["name"], g["module"], _end(g["inputs"], 0), _end(g["outputs"], -1), g["num_ops"])
            for g in summary["graphs"]
        ],
        ("KV cache", "Format", "Layers", "Blocks", "Block size", "Size"): [
            (
                f"sliding, window {pool['window']}" if pool["window"] else "global",
                cache["format"],
                pool["layers"],
                pool["num_blocks"],
                cache["block_size"],
                format_bytes(pool["size_bytes"]),
            )
            for pool in cache["pools"]
        ],
        ("Adapter", "Changes", "Rank", "Size"): [
            (a["name"], " ".join(a["target_modules"]), a["rank"], format_bytes(a["size_bytes"]))
            for a in summary["adapters"]
        ],
        ("Memory, with a full cache", "Estimate"): [
            (part.removesuffix("_bytes").replace("kv_", "KV "), format_bytes(size))
            for part, size in summary["memory"].items()
            if size and part != "budget_bytes"
        ],
    }
    for (header, rows), numbers in zip(tables.items(), (2, 1, 4, 2, 1), strict=True):
        if rows:
            print()
            print_table(rows, header, right=numbers)
    if summary["memory"]["total_bytes"] > (budget := summary["memory"]["budget_bytes"]):
        aside(f"This does not fit the {format_bytes(budget)} that it may use here")


def _end(shapes: dict[str, list[int]], index: int) -> str:
    name = list(shapes)[index]
    return f"{name} {shapes[name]}"
