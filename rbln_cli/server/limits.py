"""What a client may ask of the server, and the error that it gets for anything else."""

from typing import Any

MAX_BODY_BYTES = 64 << 20
MAX_PICTURES = 16
MAX_PIXELS = 128_000_000  # of all a request's pictures together
MAX_CHOICES = 128  # prompts times `n`
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 1000
MAX_TOP_LOGPROBS = 20
MAX_EMBEDDINGS = 2048
MAX_QUEUE = 256  # requests in hand, running or waiting
PATIENCE_SECONDS = 60  # with a client that has stopped sending its request, or reading its answer

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()  # it may quote the request
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
