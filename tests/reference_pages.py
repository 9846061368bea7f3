"""The parts of the manual that come from the code. `make docs` writes them."""

import re
from pathlib import Path

import typer.main

from rbln_cli.cli.common.repl import COMMANDS
from rbln_cli.cli.main import app
from rbln_cli.recipe.reference import describe_keys

DOCS = Path(__file__).parents[1] / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def flags(command):
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts] if parameter.opts[0][0] == "-" else []
        yield f"`{' '.join(filter(None, [', '.join(names), parameter.metavar]))}`", parameter.help


def sections():
    found = {
        "keys": table(
            ["Key", "Type", "Meaning"], [(f"`{key}`", *rest) for key, *rest in describe_keys()]
        ),
        "chat": table(
            ["Command", "Does"], [(f"`{f'{k} {a}'.strip()}`", m) for k, (a, m) in COMMANDS.items()]
        ),
    }
    for name, command in typer.main.get_command(app).commands.items():
        found[f"rbln {name}"] = (
            table(["Argument", "Meaning"], flags(command)) if command.params else ""
        )
    return {name: text for name, text in found.items() if text}


def refreshed(page):
    pattern = r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)"
    known = sections()
    return re.sub(pattern, lambda m: f"{m[1]}{known[m[2]]}\n{m[3]}", page.read_text(), flags=re.S)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page))
