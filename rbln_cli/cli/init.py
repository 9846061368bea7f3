from typing import Annotated

import typer

from rbln_cli.cli.common.terminal import TerminalProgress


def init(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint's folder or a GGUF file.")
    ],
) -> None:
    """Print a recipe for a checkpoint, sized for this machine."""
    from pathlib import Path

    from rbln_cli.hub.client import folder_or_hub_id
    from rbln_cli.model_names import ModelName, parse

    name = parse(model) or ModelName(model, folder_or_hub_id(model, Path.cwd()))
    print(name.suggested_recipe(TerminalProgress()), end="")
