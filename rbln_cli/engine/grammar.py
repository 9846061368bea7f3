"""Holds a reply to a JSON Schema, or its calls to their tools, by token masks from `matcher.py`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import to_builtins

from rbln_cli.engine.job import Floats
from rbln_cli.engine.markup.format import ReplyFormat
from rbln_cli.errors import RequestError, require_extra

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MAX_SCHEMA_CHARACTERS = 1_000_000
COMPILE_SECONDS, TOKEN_SECONDS = 5, 2  # of processor time
MEMORY_BYTES = 2 << 30
MAX_CACHED_SCHEMAS = 32
SLOW_COMPILE_SECONDS = 0.5  # a slower schema is large too, so only one such is cached
_TOO_COSTLY = (
    f"it nests too deeply, or needs more than the limits of {COMPILE_SECONDS} s to compile, "
    f"{TOKEN_SECONDS} s for a token and {MEMORY_BYTES >> 30} GB of memory"
)


class _Process:
    """A matcher process. It ends when this object is dropped, which closes its connection."""

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection

    def fork(self) -> "_Process":
        from multiprocessing import Pipe, reduction

        try:
            ours, theirs = Pipe()
            with theirs:
                reduction.send_handle(self.connection, theirs.fileno(), 0)
        except OSError as error:
            raise RequestError(
                f"cannot start a process for the JSON Schema: {error.strerror}; raise `ulimit -n` "
                "if files ran out, or else load the model again"
            ) from None
        return _Process(ours)

    @property
    def has_ended(self) -> bool:
        """Only for a process that does nothing but fork, and so never sends anything."""
        return self.connection.poll(0)

    def send(self, *message: Any) -> None:
        with suppress(OSError):  # it has ended, as `receive` will find
            self.connection.send(message)

    def receive(self, if_ended: str = _TOO_COSTLY) -> bytes:
        """Raises ValueError with the cause of a failure."""
        try:
            answer = self.connection.recv()
        except (EOFError, OSError):
            answer = if_ended
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer


class Constraint:
    """One reply's grammar state. At the first token it forks a process from the schema's."""

    def __init__(self, compiled: _Process, mask: bytes, subject: str) -> None:
        self._subject = subject
        self._process: _Process | None = compiled
        self._mask = mask
        self._has_forked = self._is_pending = False

    def apply_mask(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._mask, np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def send_token(self, token: int) -> None:
        """Starts the work of `accept_token` on this token, and does not wait for it."""
        assert self._process
        if not self._has_forked:
            self._process, self._has_forked = self._process.fork(), True
        self._process.send(token, TOKEN_SECONDS)
        self._is_pending = True

    def wait(self, seconds: float) -> bool:
        """False if the mask after the token that was sent is still not ready after so long."""
        return not (self._is_pending and self._process) or self._process.connection.poll(seconds)

    def accept_token(self, token: int) -> bool:
        """Returns True once the reply is complete, and nothing can be added to it."""
        if not self._is_pending:
            self.send_token(token)
        assert self._process
        self._is_pending = False
        try:
            self._mask = self._process.receive()
        except ValueError as error:
            self.close()
            raise RequestError(
                f"{self._subject} could not be followed: {error}; simplify that part"
            ) from None
        return not self._mask

    def close(self) -> None:
        self._process = None


class GrammarCompiler:
    """Compiles schemas for one vocabulary, and caches the latest."""

    def __init__(self, definition: str, vocab_size: int, end_ids: Sequence[int]) -> None:
        """`definition` is a tokenizer.json, and `vocab_size` covers it and the logits."""
        require_extra("schema", "a JSON Schema or a tool", "llguidance", "jsonschema")
        process = self._vocabulary = _start_matcher()
        process.send(definition, vocab_size, list(end_ids), MEMORY_BYTES)
        try:
            process.receive("the process that reads it ended; check that memory is not short")
        except ValueError as error:
            raise RequestError(f"this model's tokenizer cannot follow a schema: {error}") from None
        self._cache: dict[str, tuple[_Process, bytes]] = {}  # least recently used first
        self._slow_schema, self._lock = "", Lock()

    @property
    def has_ended(self) -> bool:
        return self._vocabulary.has_ended

    def _compile(self, schema: str) -> tuple[_Process, bytes]:
        """The schema's process, and the mask of the first token. Raises ValueError."""
        started, compiled = time.monotonic(), self._cache.get(schema)
        if compiled is None or compiled[0].has_ended:
            process = self._vocabulary.fork()
            process.send(schema, COMPILE_SECONDS)
            compiled = process, process.receive()
        with self._lock:
            if time.monotonic() - started > SLOW_COMPILE_SECONDS:
                self._cache.pop(self._slow_schema, None)
                self._slow_schema = schema
            self._cache.pop(schema, None)
            self._cache[schema] = compiled
            if len(self._cache) > MAX_CACHED_SCHEMAS:
                del self._cache[next(iter(self._cache))]
        return compiled

    def constraint(
        self, schema: Mapping[str, Any] | None, format: ReplyFormat | None = None
    ) -> Constraint:
        """With a `format`, the schema is for the reply's content."""
        subject = "a tool's schema" if format and format.tools else "the JSON Schema"
        if format and format.tools and schema is not None:
            subject = "the JSON Schema or a tool's"
        try:
            text = json.dumps([schema, to_builtins(format)], allow_nan=False, default=_as_dict)
        except RecursionError:
            raise _unsupported(subject, "it nests too deeply") from None
        except (TypeError, ValueError) as error:
            raise RequestError(f"json_schema is not JSON: {error}") from None
        if len(text) > MAX_SCHEMA_CHARACTERS + len("[, null]"):
            raise RequestError(
                f"{subject} is longer than the limit of {MAX_SCHEMA_CHARACTERS:,} characters"
            )
        try:
            return Constraint(*self._compile(text), subject)
        except ValueError as error:
            raise _unsupported(subject, str(error)) from None


def _start_matcher() -> _Process:
    from multiprocessing import Pipe

    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rbln_cli.engine.matcher", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # out of the reach of a terminal's Ctrl-C, which a chat survives
        )
    Thread(target=process.wait, name="reap", daemon=True).start()
    return _Process(ours)


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _unsupported(subject: str, cause: str) -> RequestError:
    return RequestError(f"{subject} is not supported: {cause}; change or drop that part")
