"""What a client may ask of the server, and the error that it gets for anything else."""

from typing import Any

MAX_HEAD_BYTES = 64 << 10  # the request line and the headers
MAX_BODY_BYTES = 64 << 20
MAX_QUEUED_BYTES = 512 << 20  # of all the bodies that are arriving, or waiting to be parsed
SMALL_BODY_BYTES = 256 << 10  # a small body is accepted past that total, and has its own pool
# Parsing holds the GIL, so these keep it to a fraction of a second. Strings cost next to nothing.
MAX_JSON_VALUES = 2_000_000
MAX_JSON_NODES = 400_000  # objects, lists and keys
MAX_LONG_DIGITS = 500_000  # in numbers too long for 64 bits, which are parsed the slow way
MAX_MESSAGES = 10_000  # also the limit on the parts of one message
MAX_NAME_CHARACTERS = 256
MAX_IMAGES = 16
MAX_PIXELS = 128_000_000  # of all a request's images together
MAX_CHOICES = 128  # prompts times `n`
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 1000
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2_000_000  # in a response, top ones included
MAX_RANK_FIELDS = 32
MAX_EMBEDDINGS = 2048
MAX_QUEUE = 256  # requests that are running or waiting
CLIENT_TIMEOUT_SECONDS = 60  # for a client that has stopped sending or reading
MIN_UPLOAD_RATE = 256 << 10  # bytes a second, on average, once that timeout has passed

_MESSAGE_CHARACTERS = 2000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, default)
        # The message may quote the request, so it may be long or hold invalid Unicode.
        message = str(self)[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
