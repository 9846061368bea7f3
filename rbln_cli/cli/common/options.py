"""Arguments and flags that several commands take."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperCommand

from rbln_cli.cli.common.terminal import TerminalProgress, print_note
from rbln_cli.errors import RblnError
from rbln_cli.sampling import SETTING_TYPES, Search

if TYPE_CHECKING:
    from rbln_cli import refs
    from rbln_cli.artifact.reader import Artifact
    from rbln_cli.targets import RuntimeOptions
    from rbln_cli.tasks.base.model import LoadedModel

T = TypeVar("T")


class Command(TyperCommand):
    """Tells the user when a flag that takes one value is repeated. The last value counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for flag, count in Counter(given).items():
            if count > 1 and not (flag.multiple or flag.is_flag or ctx.resilient_parsing):
                print_note(
                    f"{flag.opts[0]} takes one value and was given {count}; the last is used"
                )
        ctx.meta["typed"] = [flag.name for flag in given]
        return super().parse_args(ctx, args)


def in_typed_order(ctx: typer.Context, **values: Sequence[T]) -> list[T]:
    """Merges the values of repeatable flags, by those flags' names."""
    remaining = {name: iter(given) for name, given in values.items()}
    return [next(remaining[name]) for name in ctx.meta["typed"] if name in remaining]


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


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
        help="An artifact, a recipe, a checkpoint's hub id or path, or hf:org/name[@revision]. "
        "Default: $RBLN_ARTIFACT, else the artifact last compiled from this directory.",
        autocompletion=complete_ref,
    ),
]
Refs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[REF]...", help="One or more, each as for run.", autocompletion=complete_ref
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")]
Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image", metavar="FILE", help="An image, or a PDF's or TIFF's pages. Repeatable."
    ),
]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="An adapter from the recipe, a PEFT folder or a hub id."),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="cpu: by default, the usable physical cores of one socket."),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="IDS", help="npu: the devices to use, such as 0,1. cuda: one, such as 1 or cpu."
    ),
]
DeviceMap = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=IDS", help="npu: devices for one graph or submodule. Repeatable."),
]
ActivateProfiler = Annotated[
    bool | None,
    typer.Option("--activate-profiler/--no-activate-profiler", help="npu: the vendor's profiler."),
]
Timeout = Annotated[
    int | None, typer.Option(metavar="SECONDS", min=1, help="npu: how long to wait for a device.")
]


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each sampling setting, in place of its `**sampling`."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    added = []
    for key, hint in get_type_hints(Search).items():
        flag, value_type = f"--{key.replace('_', '-')}", get_args(hint)[0]
        description = get_args(SETTING_TYPES[key])[1].description
        if value_type is bool:
            info = option(description, f"{flag}/--no-{flag[2:]}")
        elif value_type in (int, float):
            info = option(description, flag, metavar="N" if value_type is int else "X")
        elif get_origin(value_type) is dict:
            hint, info = str | None, option(description, flag, metavar="JSON")
        else:
            hint = list[str] | None
            info = option(f"{description} Repeatable.", flag, metavar="TEXT")
        annotation: Any = Annotated[hint, info]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        added.append(inspect.Parameter(key, kind, default=None, annotation=annotation))
    place = list(signature.parameters).index("raw") + 1  # in --help, they follow the prompt's flags
    parameters = [*own[:place], *added, *own[place:]]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def numbers(text: str, flag: str, least: int = 0) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and least <= int(word[:12]) < 1 << 24 for word in words):
        raise RblnError(f"{flag} takes whole numbers from {least}, such as 1,4; not '{text}'")
    return [int(word) for word in words]


def runtime_options(
    threads: int | None,
    device: str | None,
    device_map: list[str] | None,
    activate_profiler: bool | None,
    timeout: int | None,
) -> "RuntimeOptions":
    from rbln_cli.targets import RuntimeOptions

    pairs = [entry.partition("=") for entry in device_map or ()]
    for name, count in Counter(name for name, _, _ in pairs).items():
        if count > 1:
            print_note(f"--device-map names {name} {count} times; the last is used")
    return RuntimeOptions(
        threads,
        numbers(device, "--device") if device and not device[0].isalpha() else device,
        {name: numbers(ids, f"--device-map {name}=") for name, _, ids in pairs} or None,
        activate_profiler,
        timeout,
    )


def open_artifact(ref: str | None) -> "Artifact":
    from rbln_cli import refs

    return refs.open_artifact(ref, _compile_in_subprocess, TerminalProgress())


def load_model(ref: str | None, runtime: "RuntimeOptions") -> "LoadedModel[Any]":
    from rbln_cli import api

    return api.load_artifact(open_artifact(ref), runtime, TerminalProgress())


def load_models(
    refs: list[str] | None, runtime: "RuntimeOptions", stack: ExitStack
) -> list["LoadedModel[Any]"]:
    named: list[str | None] = [*refs] if refs else [None]
    return [stack.enter_context(load_model(ref, runtime)) for ref in named]


def _compile_in_subprocess(recipe: "refs.Ref") -> None:
    """So that this process does not carry torch's memory from then on."""
    import subprocess

    command = [sys.executable, "-Pm", "rbln_cli", "compile", "--", str(recipe)]
    if status := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        raise typer.Exit(status if status > 0 else 128 - status)
