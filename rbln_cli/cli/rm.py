from typing import Annotated

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import TerminalProgress, escape_controls
from rbln_cli.units import format_bytes


def rm(
    refs: Annotated[
        list[str],
        typer.Argument(
            metavar="REF...",
            help="An artifact's folder, or the recipe or checkpoint that it was compiled from.",
            autocompletion=options.complete_ref,
        ),
    ],
) -> None:
    """Remove artifacts, and nothing else. If one is refused, none is removed."""
    from rbln_cli import inventory

    for name, size_bytes in inventory.remove(refs, TerminalProgress()):
        print(escape_controls(f"Removed {name} ({format_bytes(size_bytes)})"))
