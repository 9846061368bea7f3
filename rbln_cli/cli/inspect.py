from pathlib import Path
from typing import Annotated, Any

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import TerminalProgress, print_json, print_note, print_table
from rbln_cli.errors import ArtifactError, listing, suggest
from rbln_cli.units import format_bytes, format_shares


def inspect(
    ref: options.Ref = None,
    graph: Annotated[
        str | None, typer.Option(metavar="NAME", help="List this graph's ops.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Check every file's hash.")] = False,
    json: options.Json = False,
) -> None:
    """Show an artifact's model, graphs, cache, adapters and memory."""
    from rbln_cli import refs, targets
    from rbln_cli.artifact.manifest import VENDOR_CONFIG
    from rbln_cli.artifact.reader import Artifact

    path = refs.find_artifact(ref, progress=TerminalProgress())
    graphs = {}
    if (config := refs.read_vendor_config(path)) is not None:
        summary = refs.summarize_vendor_folder(path, config)
        if check:
            raise ArtifactError(f"optimum-rbln made {path}, so it has no hashes; drop --check")
    else:
        artifact = Artifact(path)
        manifest, graphs = artifact.manifest, artifact.all_graphs()
        config = artifact.json(VENDOR_CONFIG)
        summary = targets.find(manifest.target).summarize(path, manifest, config, graphs)
    print_note(f"Using {refs.display_path(path)} (target {summary['target']})")
    if check:
        from rbln_cli.tasks.base.task import task_of

        task_of(artifact)  # refuses modules that do not suit the task; it is slow to import
        with TerminalProgress().task("Checking", len(manifest.files), "files") as update:
            for done, name in enumerate(manifest.files, 1):
                artifact.check(name)
                update(done)
        print_note(f"All {len(manifest.files)} files match their hashes")
    if graph is not None:
        summary["ops"] = _ops(graph, summary, graphs)
    if json:
        print_json(summary)
        note_if_too_large(summary)
    elif graph is not None:
        _print_ops(summary["ops"])
    else:
        print_summary(summary)


def _ops(name: str, summary: dict[str, Any], graphs: dict[str, Any]) -> list[dict[str, Any]]:
    from rbln_cli.artifact.summary import list_ops

    named = {f"{entry['module']}/{entry['name']}": entry for entry in summary["graphs"]}
    if matches := [key for key in named if key.endswith(f"/{name}")]:
        name = matches[-1]
        if len(matches) > 1:
            print_note(f"This is {name}; to see another, name one of {listing(matches)}")
    if name not in named:
        known = dict.fromkeys([*(entry["name"] for entry in named.values()), *named])
        raise ArtifactError(f"there is no graph '{name}'; {suggest(name, known)}")
    # The summary lists graphs in the same order.
    for entry, graph in zip(
        summary["graphs"], (g for m in graphs.values() for g in m.values()), strict=False
    ):
        if entry is named[name]:
            return list_ops(graph)
    print_note("The vendor's graphs do not show their ops; these are its inputs")
    blank = {"kind": "input", "inputs": {}, "tensors": {}, "attributes": {}}
    return [blank | {"name": key, "shape": shape} for key, shape in named[name]["inputs"].items()]


def _print_ops(ops: list[dict[str, Any]]) -> None:
    def operands(op: dict[str, Any]) -> str:
        pairs = (op["inputs"] | op["attributes"] | op["tensors"]).items()
        return " ".join(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in pairs)

    rows = [(op["name"], op["kind"], op["shape"], operands(op)) for op in ops]
    print_table(rows, ("", "Op", "Shape", "Operands"))


def print_summary(summary: dict[str, Any]) -> None:
    from rbln_cli import refs

    cache, devices, inputs = summary["cache"], summary.get("num_devices"), summary.get("input", {})
    facts = {
        "Artifact": refs.display_path(Path(summary["path"])),
        "Model": summary["model"],
        "Architecture": summary["architecture"],
        "Task": summary["task"],
        "Target": summary["target"],
    }
    if summary["model"] and summary["revision"]:
        facts["Model"] += f" @ {summary['revision'][:7]}"
    if devices:
        facts["Devices"] = f"{devices} x {summary['npu'] or 'an NPU not yet named'}"
    if cache:
        facts["Context"] = f"{cache['max_seq_len']} tokens, batch size {cache['batch_size']}"
    if "max_seq_len" in inputs:
        facts["Text"] = f"up to {inputs['max_seq_len']} tokens, batch size {inputs['batch_size']}"
    if "pooling" in inputs:
        facts["Pooling"] = inputs["pooling"] + (", normalised" if inputs["normalize"] else "")
    if len(inputs.get("labels", ())) > 1:
        facts["Labels"] = listing(inputs["labels"], 12)
    facts["Prompts"] = ", ".join(inputs.get("prompt_names", ()))
    if "image_size" in inputs:
        facts["Images"] = "{} high by {} wide".format(*inputs["image_size"])
    if "steps" in inputs:
        facts["Prompt"] = f"up to {inputs['prompt_tokens']} tokens"
        facts["Steps"] = f"{inputs['steps']}, at a guidance scale of {inputs['guidance_scale']:g}"
    if "max_image_tokens" in inputs:
        facts["Images"] = (
            f"any shape, in at most {inputs['max_image_tokens']} tokens of "
            f"{inputs['token_size'][0]} pixels a side; a request may ask for up to "
            f"{inputs['image_token_limit']}"
        )
    for budget in (module.get("budget") for module in summary["modules"]):
        if budget and budget["estimated_kl"] is not None:  # a dry run has chosen nothing yet
            facts["Weights"] = format_shares(budget["shares"])
            facts["Estimated KL"] = f"{budget['estimated_kl']:.2g}"
    facts["Missing"] = ", ".join(summary.get("missing", ()))
    print_table([fact for fact in facts.items() if fact[1]])

    rows: list[tuple[object, ...]] = []
    for module in summary["modules"]:
        parameters = f"{module['parameters']:,}" if module["parameters"] else ""
        budget = module.get("budget")
        weights = f"{budget['mean_bits']:.2f} bits" if budget else module["weights"]
        rows.append((module["name"], weights, parameters, _size(module)))
    _print_section(rows, ("Module", "Weights", "Parameters", "Size"), right=2)

    rows = []
    for graph in summary["graphs"]:
        ends = _tensor(graph["inputs"], 0), _tensor(graph["outputs"], -1)
        rows.append((graph["name"], graph["module"], *ends, graph["num_ops"] or ""))
    _print_section(rows, ("Graph", "Module", "Input", "Output", "Ops"), right=1)

    rows = []
    for pool in cache["pools"] if cache else ():
        kind = f"sliding, window {pool['window']}" if pool["window"] else "global"
        counts = pool["layers"], pool["num_blocks"], pool["block_size"]
        rows.append((kind, cache["format"], *counts, _size(pool)))
    if cache and (states := cache.get("states")):
        kind = f"recurrent, {states['snapshots']} snapshots"
        counts = states["layers"], states["num_states"], "-"
        rows.append((kind, states.get("format", "float32"), *counts, _size(states)))
    _print_section(rows, ("KV cache", "Format", "Layers", "Blocks", "Block size", "Size"), right=4)

    rows = [
        (adapter["name"], " ".join(adapter["target_modules"]), adapter["rank"], _size(adapter))
        for adapter in summary["adapters"]
    ]
    _print_section(rows, ("Adapter", "Changes", "Rank", "Size"), right=2)

    rows = [
        (part.removesuffix("_bytes").replace("kv_", "KV "), format_bytes(size))
        for part, size in summary["memory"].items()
        if size and part != "budget_bytes"
    ]
    title = "Memory per device" if devices else "Memory"
    _print_section(rows, (f"{title}, with a full cache" if cache else title, "Estimate"), right=1)
    note_if_too_large(summary)


def note_if_too_large(summary: dict[str, Any]) -> None:
    if (budget := summary["memory"]["budget_bytes"]) and summary["memory"]["total_bytes"] > budget:
        print_note(f"This does not fit the {format_bytes(budget)} that it may use here")


def _print_section(rows: list[tuple[object, ...]], header: tuple[str, ...], right: int) -> None:
    if rows:
        print()
        print_table(rows, header, right)


def _size(entry: dict[str, Any]) -> str:
    return format_bytes(entry["size_bytes"])


def _tensor(shapes: dict[str, list[int]], index: int) -> str:
    return [f"{name} {shape}" for name, shape in shapes.items()][index] if shapes else ""
