"""Holds a reply to a JSON Schema. The processes of `matcher.py` say which tokens may come next."""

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

from rbln_cli.engine.job import Floats
from rbln_cli.errors import RequestError, require_extra

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MAX_SCHEMA_CHARACTERS = 1_000_000
COMPILE_SECONDS, TOKEN_SECONDS = 5, 2  # of processor time
MEMORY_BYTES = 2 << 30
KEPT_SCHEMAS = 32
QUICK_SECONDS = 0.5  # a schema that takes longer to compile is large too, so only one is kept
_TOO_COSTLY = (
    f"it nests too deeply, or needs more than the limits of {COMPILE_SECONDS} s to compile, "
    f"{TOKEN_SECONDS} s for a token and {MEMORY_BYTES >> 30} GB of memory"
)


class _Process:
    """It lives as long as this object does."""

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
        """For one that only forks, and so has nothing else to say."""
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
    """One reply's place in its schema. It has a process from its first token to its last."""

    def __init__(self, compiled: _Process, mask: bytes) -> None:
        self._process: _Process | None = compiled
        self._mask, self._has_forked, self._is_offered = mask, False, False

    def masked(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._mask, np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def offer(self, token: int) -> None:
        """Starts the work of `advance` on this token, and does not wait for it."""
        assert self._process
        if not self._has_forked:
            self._process, self._has_forked = self._process.fork(), True
        self._process.send(token, TOKEN_SECONDS)
        self._is_offered = True

    def wait(self, seconds: float) -> bool:
        """False if the work on an offered token is still not done after so long."""
        return not (self._is_offered and self._process) or self._process.connection.poll(seconds)

    def advance(self, token: int) -> bool:
        """True once the value is whole, and nothing can be added to it."""
        if not self._is_offered:
            self.offer(token)
        assert self._process
        self._is_offered = False
        try:
            self._mask = self._process.receive()
        except ValueError as error:
            self.close()
            raise RequestError(
                f"the JSON Schema could not be followed: {error}; simplify that part"
            ) from None
        return not self._mask

    def close(self) -> None:
        self._process = None


class Grammars:
    """Compiles schemas for one vocabulary, and keeps the latest."""

    def __init__(self, definition: str, vocab_size: int, end_ids: Sequence[int]) -> None:
        """`definition` is a tokenizer.json, and `vocab_size` covers it and the logits."""
        require_extra("schema", "a JSON Schema", "llguidance", "jsonschema")
        vocabulary = self._vocabulary = _start()
        vocabulary.send(definition, vocab_size, list(end_ids), MEMORY_BYTES)
        try:
            vocabulary.receive("the process that reads it ended; check that memory is not short")
        except ValueError as error:
            raise RequestError(f"this model's tokenizer cannot follow a schema: {error}") from None
        self._kept: dict[str, tuple[_Process, bytes]] = {}  # least recently used first
        self._large, self._lock = "", Lock()

    @property
    def has_ended(self) -> bool:
        return self._vocabulary.has_ended

    def _compiled(self, schema: str) -> tuple[_Process, bytes]:
        started, found = time.monotonic(), self._kept.get(schema)
        if found is None or found[0].has_ended:
            found = _compile(self._vocabulary, schema)
        with self._lock:
            if time.monotonic() - started > QUICK_SECONDS:
                self._kept.pop(self._large, None)
                self._large = schema
            self._kept.pop(schema, None)
            self._kept[schema] = found
            if len(self._kept) > KEPT_SCHEMAS:
                del self._kept[next(iter(self._kept))]
        return found

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        try:
            text = json.dumps(schema, allow_nan=False, default=_as_dict)
        except RecursionError:
            raise _unsupported("it nests too deeply") from None
        except (TypeError, ValueError) as error:
            raise RequestError(f"json_schema is not JSON: {error}") from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(
                f"the JSON Schema is longer than the limit of {MAX_SCHEMA_CHARACTERS:,} characters"
            )
        return Constraint(*self._compiled(text))


def _start() -> _Process:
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


def _compile(vocabulary: _Process, schema: str) -> tuple[_Process, bytes]:
    """With the first token's mask."""
    compiled = vocabulary.fork()
    compiled.send(schema, COMPILE_SECONDS)
    try:
        return compiled, compiled.receive()
    except ValueError as error:
        raise _unsupported(str(error)) from None


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _unsupported(cause: str) -> RequestError:
    return RequestError(f"the JSON Schema is not supported: {cause}; change or drop that part")
