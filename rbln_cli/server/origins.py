"""Which web pages may use the server.

A browser lets any page send a POST to loopback, and names the page in `Origin`. That header is
never compared with `Host`, since a page whose name has been rebound to 127.0.0.1 controls both.
"""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from rbln_cli.errors import RblnError
from rbln_cli.server.limits import ApiError
from rbln_cli.server.middleware import NOTE_HEADER, error_response

OPEN_TO_ALL = ("*", "null")  # any page can make a sandboxed frame, whose origin is null
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def parse_origin(origin: str) -> str:
    """Normalizes an --allow-origin value to the form that browsers send."""
    if origin in OPEN_TO_ALL:
        return origin
    if not (match := _ORIGIN.fullmatch(origin.strip().lower())):
        raise RblnError(
            f"--allow-origin cannot be '{origin}'; give a scheme, a host and any port, with no "
            "path, as in http://localhost:3000"
        )
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{port}".removesuffix(_DEFAULT_PORTS.get(scheme, ""))


class OriginMiddleware:
    def __init__(self, app: ASGIApp, allowed: Collection[str], has_key: bool) -> None:
        self._app, self._has_key = app, has_key
        self._cors = CORSMiddleware(
            app,
            allow_origins=allowed,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("retry-after", NOTE_HEADER),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin is not None and self._cors.is_allowed_origin(origin):
            await self._cors(scope, receive, send)
        elif origin is None or (self._has_key and scope["method"] != "OPTIONS"):
            await self._app(scope, receive, send)
        else:
            value = origin[:200] if origin == "null" or _ORIGIN.fullmatch(origin) else "'*'"
            advice = f"to let them, start it with --allow-origin {value}"
            message = f"pages from {origin[:200]} may not use this server; {advice}"
            error = ApiError(message, status=403, code="origin_not_allowed")
            await error_response(error)(scope, receive, send)
