"""The FastAPI routes, the listening socket and the uvicorn server."""

import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from rbln_cli.errors import RblnError
from rbln_cli.server import limits
from rbln_cli.server.connection import LimitedHttpProtocol
from rbln_cli.server.embeddings import EmbeddingRequest
from rbln_cli.server.limits import ApiError
from rbln_cli.server.middleware import AdmissionMiddleware, json_response
from rbln_cli.server.origins import OriginMiddleware
from rbln_cli.server.requests import ChatRequest, CompletionRequest
from rbln_cli.server.rerank import RerankRequest, RerankRequestV2
from rbln_cli.server.responses import ChatResponse, CompletionResponse
from rbln_cli.server.service import Service
from rbln_cli.tasks.embed import Embedder
from rbln_cli.tasks.rerank import Reranker

# Longer than clients' pools keep idle connections, so the server never closes one that is in use.
KEEP_ALIVE_SECONDS = 120
SWITCH_SECONDS = 0.0005


def make_app(
    service: Service,
    api_key: str | None,
    max_queue: int,
    origins: Collection[str],
    on_ready: Callable[[], None],
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start()
        on_ready()
        yield
        service.stop()

    app = FastAPI(openapi_url=None, lifespan=lifespan, redirect_slashes=False)
    app.add_middleware(AdmissionMiddleware, api_key, max_queue, service.queue, service.metrics)
    app.add_middleware(OriginMiddleware, allowed=origins, has_key=bool(api_key))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.generate(request.state.rbln, ChatRequest, ChatResponse)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await service.generate(request.state.rbln, CompletionRequest, CompletionResponse)

    @app.post("/v1/embeddings")
    async def embed(request: Request) -> Response:
        return await service.encode(request.state.rbln, EmbeddingRequest, Embedder)

    @app.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        return await service.encode(request.state.rbln, RerankRequest, Reranker)

    @app.post("/v2/rerank")  # where Cohere's newer client sends the same
    async def rerank_v2(request: Request) -> Response:
        return await service.encode(request.state.rbln, RerankRequestV2, Reranker)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [*map(service.describe, service.served)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.describe(name))

    @app.get("/health")
    async def health() -> Response:
        try:
            service.check_health()
        except ApiError as error:
            return json_response({"status": "failed"} | error.body(), error.status)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"there is no {request.method} {request.url.path[:100]}; POST to /v1/chat/completions, "
            "/v1/completions, /v1/embeddings or /v1/rerank, or GET /v1/models, /health or /metrics"
        )
        return json_response(ApiError(message).body(), error.status_code)

    return app


def bind(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise RblnError(
            f"cannot listen on {host} port {port}: {cause}; choose another --host or --port"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that has stopped reading
        timeout_ms = 1000 * limits.CLIENT_TIMEOUT_SECONDS
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return listener


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets requests finish. Ctrl-C does not wait, and there is nothing to save."""
        if sig == signal.SIGINT:
            os._exit(128 + sig)
        self.should_exit = True


def run(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        use_colors=False,
        http=LimitedHttpProtocol,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    # The engine's thread releases the GIL dozens of times in a step, and each time waits this long
    # to get it back from a busy pool thread.
    sys.setswitchinterval(SWITCH_SECONDS)
    _Server(config).run([listener])
