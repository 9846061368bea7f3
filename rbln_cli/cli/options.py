"""Arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer


def complete_ref(incomplete: str) -> list[str]:
    from rbln_cli.recipe.load import shipped_recipes

    folder, slash, _ = incomplete.rpartition("/")
    entries = (path for path in Path(folder + slash).glob("[!.]*"))
    local = [
        folder + slash + p.name for p in entries if p.is_dir() or p.suffix in (".yaml", ".yml")
    ]
    names = {*local, *(f"{name}.yaml" for name in shipped_recipes())}
    return sorted(name for name in names if name.startswith(incomplete))


Ref = Annotated[
    str | None,
    typer.Argument(
        metavar="[REF]",
        help="An artifact folder, a recipe, or a shipped recipe's name. Default: $RBLN_ARTIFACT, "
        "else the artifact last compiled from this directory.",
        autocompletion=complete_ref,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")]
Images = Annotated[
    list[str] | None, typer.Option("--image", metavar="FILE", help="A picture. Repeatable.")
]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="An adapter from the recipe, a PEFT folder or a hub id."),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="Default: the physical cores that this process may use."),
]
