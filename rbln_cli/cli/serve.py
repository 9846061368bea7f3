import ipaddress
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.options import option
from rbln_cli.cli.common.terminal import print_note
from rbln_cli.errors import RblnError, require_extra
from rbln_cli.server.limits import MAX_QUEUE

if TYPE_CHECKING:
    from rbln_cli.server.models import Servable
    from rbln_cli.tasks.base.model import LoadedModel


def serve(
    refs: options.Refs = None,
    host: Annotated[
        str, option("The address to listen on. Default: 127.0.0.1.", "--host", metavar="HOST")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=65535, show_default=False, help="0 is any. Default: 8000."
        ),
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="RBLN_API_KEY",
            show_envvar=False,
            help="Require this key for /v1 and /v2. Default: $RBLN_API_KEY.",
        ),
    ] = None,
    model_name: Annotated[
        list[str] | None,
        option("What clients call each REF. Default: its artifact's name.", metavar="NAME"),
    ] = None,
    max_queue: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=1,
            show_default=False,
            help=f"Most requests running or waiting; more get 429. Default: {MAX_QUEUE}.",
        ),
    ] = MAX_QUEUE,
    allow_origin: Annotated[
        list[str] | None,
        option(
            "Let web pages from here, as in http://localhost:3000, use the server. Repeatable.",
            metavar="ORIGIN",
        ),
    ] = None,
    truncate: Annotated[
        bool,
        option("Cut an input to embed or rerank that is too long.", "--truncate"),
    ] = False,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
) -> None:
    """Serve artifacts to clients of OpenAI's protocol.

    Each must chat, embed or rerank. SIGTERM lets running requests finish; Ctrl-C stops at once.
    """
    require_extra("serve", "rbln serve", "fastapi", "uvicorn", "httptools", "prometheus_client")
    from rbln_cli.server import app, origins
    from rbln_cli.server.models import served_names
    from rbln_cli.server.service import Service
    from rbln_cli.tasks.chat import Model

    api_key = api_key and api_key.strip()
    if api_key == "":
        raise RblnError("the API key is empty; give one, or drop --api-key to serve without")
    if api_key is None and os.environ.get("RBLN_API_KEY") == "":
        print_note("warning: RBLN_API_KEY is empty, so this server asks for no key")
    allowed = [origins.parse_origin(origin) for origin in allow_origin or ()]
    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    names = _model_names(model_name or [], len(refs or [None]))
    with app.bind(host, port) as listener, ExitStack() as stack:
        models = list(map(_servable, options.load_models(refs, runtime, stack)))
        if truncate and all(isinstance(model, Model) for model in models):
            raise RblnError("--truncate cuts inputs to embed or rerank; drop it for a chat model")
        names = [name or model.artifact.name for name, model in zip(names, models, strict=True)]
        service = Service(served_names(list(zip(names, models, strict=True))), truncate)
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            print_note(
                f"warning: anyone who can reach {address} may use this server; set --api-key"
            )
        if not api_key and set(allowed) & set(origins.OPEN_TO_ALL):
            print_note(
                "warning: any web page may use this server; name an origin, or set --api-key"
            )
        for name, model in zip(names, models, strict=True):
            if isinstance(model, Model) and model.runner.batch_size == 1:
                print_note(
                    f"{name} writes one reply at a time; compile with --set batch_size=8 for more"
                )
        url_host = f"[{address}]" if ":" in address else address
        banner = f"Serving {', '.join(names)} at http://{url_host}:{port}/v1"
        routes = app.make_app(service, api_key, max_queue, allowed, lambda: print_note(banner))
        app.run(routes, listener)


def _model_names(given: list[str], count: int) -> list[str]:
    """One for each REF. An empty one stands for its artifact's name."""
    if count == 1 and len(given) > 1:
        print_note(f"--model-name takes one value and was given {len(given)}; the last is used")
    elif given and len(given) != count:
        raise RblnError(f"give --model-name once for each of the {count} REFs, or not at all")
    return given[-count:] or [""] * count


def _servable(model: "LoadedModel[Any]") -> "Servable":
    """Its adapters are read now, so that a damaged one stops the server before it starts."""
    from rbln_cli.server.models import Servable
    from rbln_cli.tasks.embed import Embedder

    advice = "use `rbln run --input -`, which answers each line as it comes"
    if not isinstance(model, Servable):
        raise RblnError(
            f"the server has no route for this model's task, {model.task.name}; {advice}"
        )
    if isinstance(model, Embedder) and not model.manifest.text:
        raise RblnError(
            f"this model embeds only images, and OpenAI's protocol sends only text; {advice}"
        )
    for adapter in model.manifest.adapters:
        model.adapters.find(adapter)
    return model
