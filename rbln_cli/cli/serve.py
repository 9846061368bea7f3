import ipaddress
from typing import Annotated

import typer

from rbln_cli.cli.common import options
from rbln_cli.cli.common.options import option
from rbln_cli.cli.common.terminal import print_note
from rbln_cli.errors import RblnError, require_extra
from rbln_cli.server.limits import MAX_QUEUE


def serve(
    ref: options.Ref = None,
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
            help="Require this key for all of /v1. Default: $RBLN_API_KEY.",
        ),
    ] = None,
    model_name: Annotated[
        str | None, option("What clients call it. Default: the artifact's name.", metavar="NAME")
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
        option("Cut an input to embed that is too long, instead of refusing it.", "--truncate"),
    ] = False,
    threads: options.Threads = None,
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    activate_profiler: options.ActivateProfiler = None,
    timeout: options.Timeout = None,
) -> None:
    """Serve an artifact to clients of OpenAI's protocol.

    Its task must be chat, embed or classify. SIGTERM lets running requests finish; Ctrl-C stops
    at once.
    """
    require_extra("serve", "rbln serve", "fastapi", "uvicorn", "httptools", "prometheus_client")
    from rbln_cli.server import app, origins
    from rbln_cli.server.service import Service
    from rbln_cli.tasks.chat import Model
    from rbln_cli.tasks.embed import Embedder

    api_key = api_key and api_key.strip()
    if api_key == "":
        raise RblnError("the API key is empty; give one, or drop --api-key to serve without")
    allowed = [origins.parse_origin(origin) for origin in allow_origin or ()]
    runtime = options.runtime_options(threads, device, device_map, activate_profiler, timeout)
    with app.bind(host, port) as listener, options.load_model(ref, runtime) as model:
        advice = "use `rbln run --input -`, which answers each line as it comes"
        if not isinstance(model, Model | Embedder):
            task = model.task.name
            raise RblnError(f"OpenAI's protocol has no route for the task {task}; {advice}")
        if truncate and isinstance(model, Model):
            raise RblnError("--truncate cuts inputs to embed, and this model writes text; drop it")
        if isinstance(model, Embedder) and not model.manifest.text:
            raise RblnError(
                f"this model embeds only images, and OpenAI's protocol sends only text; {advice}"
            )
        name = model_name or model.artifact.name
        if name in model.manifest.adapters:
            raise RblnError(f"an adapter is called '{name}' too; choose another --model-name")
        for adapter in model.manifest.adapters:
            model.adapters.find(adapter)
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            print_note(
                f"warning: anyone who can reach {address} may use this server; set --api-key"
            )
        if not api_key and set(allowed) & set(origins.OPEN_TO_ALL):
            print_note(
                "warning: any web page may use this server; name an origin, or set --api-key"
            )
        if isinstance(model, Model) and model.runner.batch_size == 1:
            print_note(
                "Replies take turns, one at a time; compile with --set batch_size=8 for more"
            )
        url_host = f"[{address}]" if ":" in address else address
        banner = f"Serving {name} at http://{url_host}:{port}/v1"
        service = Service(model, name, truncate)
        routes = app.make_app(service, api_key, max_queue, allowed, lambda: print_note(banner))
        app.run(routes, listener)
