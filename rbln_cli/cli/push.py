from typing import Annotated

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import TerminalProgress, escape_controls, print_json, print_note
from rbln_cli.units import format_bytes


def push(
    ref: Annotated[
        str,
        typer.Argument(
            metavar="REF",
            help="An artifact folder, a recipe, a shipped recipe's name, or hf:org/name.",
            autocompletion=options.complete_ref,
        ),
    ],
    repo: Annotated[
        str, typer.Argument(metavar="REPO", help="org/name on the hub. It is created if need be.")
    ],
    private: Annotated[
        bool, typer.Option("--private", help="Create it private, and refuse a public one.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Upload an artifact to the hub, and print its hf: REF."""
    from dataclasses import asdict

    from rbln_cli import api

    pushed = api.push(ref, repo, private=private, progress=TerminalProgress())
    facts = f"{'private' if pushed.private else 'public'}, {format_bytes(pushed.size_bytes)}"
    if pushed.status == "up_to_date":
        print_note(f"{pushed.url} is up to date ({facts})")
    else:
        print_note(f"Pushed to {pushed.url} ({facts})")
    if json:
        print_json(asdict(pushed))
    else:
        print(escape_controls(pushed.ref))
