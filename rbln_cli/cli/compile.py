import time
from typing import Annotated

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import TerminalProgress, escape_controls, print_json, print_note
from rbln_cli.units import format_bytes


def compile(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE",
            help="A YAML file, a shipped recipe's name, or a checkpoint's hub id, folder or GGUF.",
            autocompletion=options.complete_ref,
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="DIR", help="Default: artifacts/<recipe name>."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="auto, cpu, cuda or npu. Default: auto.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Override a dotted recipe key. Repeatable."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show graphs and memory, without reading weights.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Compile even if up to date.")] = False,
    json: options.Json = False,
) -> None:
    """Compile a recipe into a self-contained artifact."""
    from rbln_cli import api, model_names, refs
    from rbln_cli.cli.inspect import note_if_too_large, print_summary
    from rbln_cli.recipe.load import find_recipe

    if not model_names.parse(recipe):
        print_note(f"Using the recipe {refs.display_path(find_recipe(recipe))}")
    started = time.monotonic()
    outcome = api.compile(
        recipe,
        output=output,
        target=target,
        overrides=overrides or (),
        force=force,
        dry_run=dry_run,
        progress=TerminalProgress(),
    )
    manifest, path = outcome.manifest, escape_controls(refs.display_path(outcome.path))
    summary = outcome.summary()
    size = format_bytes(sum(file.size_bytes for file in manifest.files.values()))
    if json:
        print_json({"status": outcome.status, "output": str(outcome.path)} | summary)
        note_if_too_large(summary)
    elif outcome.status == "dry_run":
        print_summary(summary)
        print_note("This was a dry run: nothing was written")
    elif outcome.status == "up_to_date":
        print(f"{path} is up to date (target {manifest.target}, {size})")
    else:
        seconds = time.monotonic() - started
        print(f"Compiled {path} (target {manifest.target}, {size}) in {seconds:.0f} s")
