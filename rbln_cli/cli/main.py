"""The `rbln` command, and the one place where an error becomes an exit status."""

import errno
import gc
import os
import sys
from typing import Annotated, NoReturn

import typer

from rbln_cli.cli import (
    bench,
    compile,
    doctor,
    eval,
    init,
    inspect,
    list,
    push,
    rm,
    run,
    schema,
    serve,
    verify,
)
from rbln_cli.cli.common import interrupt, options
from rbln_cli.cli.common.terminal import print_error
from rbln_cli.errors import RblnError
from rbln_cli.version import __version__

USER_ERROR, BROKEN_PIPE = 2, 141  # exit statuses
OUT_OF_MEMORY = "out of memory; lower max_seq_len or batch_size, quantize, or close other programs"

app = typer.Typer(
    name="rbln",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    compile.compile,
    run.run,
    inspect.inspect,
    bench.bench,
    verify.verify,
    eval.eval,
    serve.serve,
    init.init,
    list.list,
    rm.rm,
    push.push,
    doctor.doctor,
    schema.schema,
):
    app.command(cls=options.Command)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rbln {__version__}")
        raise typer.Exit


@app.callback()
def rbln(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile transformers models from YAML recipes, then run, inspect, measure and verify them.

    Start with `rbln compile smolvlm.yaml`, then `rbln run --image cat.jpg`.
    """


def main() -> NoReturn:
    # Our kernels have their own threads. OpenBLAS's would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # at the default, collecting is a fifth of the time to import torch
    for stream in (sys.stdout, sys.stderr):
        encoding = "utf-8" if stream.encoding == "ascii" else None  # a locale that nobody chose
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
    interrupt.watch()
    try:
        try:
            app(prog_name="rbln")
        finally:
            sys.stdout.flush()
    except SystemExit as exit:
        if exit.code == interrupt.INTERRUPTED:
            os._exit(interrupt.INTERRUPTED)  # or Python may die of the signal as it shuts down
        # typer turns a closed pipe into status 1.
        if not isinstance(exit.__context__, BrokenPipeError):
            raise
        _leave_quietly()
    except BrokenPipeError:
        _leave_quietly()
    except KeyboardInterrupt:
        os._exit(interrupt.INTERRUPTED)
    except RblnError as error:
        print_error(str(error))
    except MemoryError:
        print_error(OUT_OF_MEMORY)
    except OSError as error:
        cause = OUT_OF_MEMORY if error.errno == errno.ENOMEM else error.strerror or str(error)
        print_error(f"{error.filename}: {cause}" if error.filename else cause)
    sys.exit(USER_ERROR)


def _leave_quietly() -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python fails to flush it again on exit
    sys.exit(BROKEN_PIPE)
