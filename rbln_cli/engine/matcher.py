"""The processes in which llguidance follows a JSON Schema. `grammar.py` is their other end.

A short schema can overflow llguidance's stack, or keep it busy for minutes, and a thread can be
neither contained nor stopped. So one process holds the vocabulary, and forks one for each schema,
which forks one for each reply. Each works at a low priority within limits that the kernel enforces,
and ends when its connection closes.
"""

import codecs
import json
import os
import re
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rbln_cli import platform
from rbln_cli.engine import json_schema
from rbln_cli.engine.markup.calls import Call
from rbln_cli.engine.markup.format import ReplyFormat, wrap
from rbln_cli.engine.markup.grammar import reply_grammar
from rbln_cli.engine.markup.lark import Lark
from rbln_cli.engine.markup.parser import ReplyParser

NICENESS = 5  # added at each fork
# A small model that may pad its JSON can do so until the token limit, so the layout is fixed.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A schema can ask for these itself, and would then get replies that break it.
_STRICT: Any = {"lenient": False, "coerce_one_of": False}


class Vocabulary:
    """A tokenizer, as `TokenizerWrapper` takes one. Left to read a tokenizer.json, llguidance would
    take any added token like `<table>` for a special one, and allow it nowhere."""

    bos_token_id = None

    def __init__(self, definition: str, size: int, end_ids: list[int]) -> None:
        self._tokenizer = tokenizer = LLTokenizer(definition, size, end_ids or None, [])
        stored = json.loads(definition)
        # A decoder that reads U+2581 as a space does so in an added token too.
        decoder = json.dumps(stored.get("decoder"), ensure_ascii=False)
        space = " " if "\u2581" in decoder else "\u2581"
        plain = {
            token["id"]: token["content"].replace("\u2581", space).encode()
            for token in stored.get("added_tokens") or ()
            if not token["special"] and token["id"] not in end_ids
        }
        self.added = {token["id"]: token["content"] for token in stored.get("added_tokens") or ()}
        self.tokens = [plain.get(id) or tokenizer.decode_bytes([id]) for id in range(size)]
        self._special = set(filter(tokenizer.is_special_token, range(size))) - plain.keys()
        self.special_token_ids = sorted(self._special)
        self.eos_token_id, self.end_ids = tokenizer.eos_token, tokenizer.eos_tokens
        self.with_quotes = [id for id, spelling in enumerate(self.tokens) if b'"' in spelling]
        self.ids: dict[bytes, list[int]] = {}  # a byte may have two tokens
        for id, spelling in enumerate(self.tokens):
            self.ids.setdefault(spelling, []).append(id)
        wrapper: Any = TokenizerWrapper(self)
        self.compiled = LLTokenizer(wrapper, size, self.end_ids, LLTokenizer.json_slices())

    def marked(self, id: int) -> str | bytes:
        """A special token as a `ReplyParser` reads it, or an ordinary one's bytes."""
        return wrap(self.added.get(id, "")) if id in self._special else self.tokens[id]

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, even one that a normaliser would change or that
        mentions a special token."""
        ids = self._tokenizer.tokenize_bytes(text)
        if self._special.isdisjoint(ids) and b"".join(self.tokens[id] for id in ids) == text:
            return ids
        return self._tokenizer.greedy_tokenize(text.decode())


class Matcher:
    """One reply's grammar state. Its methods raise ValueError."""

    def __init__(self, vocabulary: Vocabulary, schema: Any) -> None:
        self._vocabulary, self._text = vocabulary, bytearray()
        self._schema = json_schema.normalize(schema)
        text = json.dumps(self._schema)
        self._keys = json_schema.KeyTracker() if "minProperties" in text else None
        if isinstance(self._schema, dict) and self._schema.get("type") not in ("object", "array"):
            # Many models start a reply with a space. Denied it, they write another number or word.
            lark = Lark({})
            self._start(lark.source(f'" "? {lark.json(self._schema, _LAYOUT | _STRICT)}'))
        else:
            self._start(LLMatcher.grammar_from_json_schema(text, _LAYOUT, _STRICT))
        if warnings := self._matcher.get_grammar_warnings():
            raise ValueError(warnings[0])

    def _start(self, grammar: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(self._vocabulary.compiled, grammar, log_level=0, limits=limits)
        self._check()

    def mask(self) -> bytes:
        """A bit for each token that may come next."""
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        if not self._matcher.is_accepting():  # an end token may also be an ordinary word
            for id in self._vocabulary.end_ids:
                bits[id // 8] &= ~(1 << id % 8)
        if self._keys and self._keys.nesting:
            suspects = set(self._vocabulary.with_quotes)
            for suffix in self._keys.repeating_suffixes():
                for end in range(1, len(suffix) + 1):
                    suspects.update(self._vocabulary.ids.get(suffix[:end], ()))
            for id in suspects:
                if bits[id // 8] >> id % 8 & 1 and self._repeats_a_key(self._keys, id):
                    bits[id // 8] ^= 1 << id % 8
            if not any(bits):
                raise ValueError("minProperties asks for more keys than were left to choose from")
        return bytes(bits)

    def accept_token(self, token: int) -> bytes:
        """Returns the next mask, which is empty once the reply is complete."""
        self._matcher.consume_token(token)
        self._check()
        if token not in self._vocabulary.end_ids:
            self._read(token)
        if not self._matcher.is_stopped():
            return self.mask()
        self._validate()
        return b""

    def _read(self, token: int) -> None:
        self._text += self._vocabulary.tokens[token]
        if self._keys:
            self._keys = self._keys.after(self._vocabulary.tokens[token])

    def _validate(self) -> None:
        if cause := json_schema.find_violation(self._schema, bytes(self._text)):
            raise ValueError(cause)

    def _repeats_a_key(self, keys: json_schema.KeyTracker, token: int) -> bool:
        """Whether the token repeats a key, by itself or with the text that it forces."""
        after = keys.after(self._vocabulary.tokens[token])
        if after and after.repeating_suffixes():
            ahead = self._matcher.deep_copy()
            ahead.consume_token(token)
            after = after.after(ahead.compute_ff_bytes())
        return after is None

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            # The place is one in our own grammar, which would tell a user nothing.
            raise ValueError(re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", cause))


class MarkupMatcher(Matcher):
    """For a reply with thinking or calls. Each call is validated before its reader can see it."""

    def __init__(self, vocabulary: Vocabulary, schema: Any, format: ReplyFormat) -> None:
        self._vocabulary, self._text, self._schema = vocabulary, bytearray(), None
        if schema is not None:
            super().__init__(vocabulary, schema)  # which refuses one that it cannot enforce
        tools = {name: json_schema.normalize(each) for name, each in format.tools.items()}
        self._format = format = msgspec.structs.replace(format, tools=tools)
        self._parser, self._keys = ReplyParser(format), None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            self._compile(format)
        except ValueError:
            for name in tools:  # to say which
                try:
                    self._compile(msgspec.structs.replace(format, tools={name: tools[name]}))
                except ValueError as error:
                    raise ValueError(f"in '{name}', {error}") from None
            raise

    def _compile(self, format: ReplyFormat) -> None:
        try:
            grammar = reply_grammar(format, self._schema, _LAYOUT | _STRICT)
        except (TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"a part of it is not a JSON Schema ({error})") from None
        self._start(LLMatcher.grammar_from_lark(grammar))

    def _read(self, token: int) -> None:
        text = self._vocabulary.marked(token)
        for part in self._parser.push(
            text if isinstance(text, str) else self._decoder.decode(text)
        ):
            if isinstance(part, str):
                self._text += part.encode(errors="replace")
            elif isinstance(part, Call):
                parameters = self._format.tools[part.name]
                if cause := json_schema.find_violation(parameters, part.arguments.encode()):
                    raise ValueError(f"in a call to '{part.name}', {cause}")

    def _validate(self) -> None:
        if self._schema is not None and self._text:
            super()._validate()


def _make_matcher(vocabulary: Vocabulary, text: str) -> Matcher:
    schema, format = json.loads(text)
    if format is None:
        return Matcher(vocabulary, schema)
    return MarkupMatcher(vocabulary, schema, msgspec.convert(format, ReplyFormat))


def _fork_on_request(connection: Connection) -> Connection:
    """Returns only in a child, with the connection that came with the request."""
    while True:
        handle = recv_handle(connection)
        with suppress(OSError):  # if the fork fails, the new connection just closes
            if platform.fork(NICENESS):
                connection.close()
                return Connection(handle)
        os.close(handle)


def _serve(connection: Connection) -> None:
    """Each answer is bytes, or a text that says what went wrong."""
    try:
        definition, size, end_ids, memory_bytes = connection.recv()
        vocabulary = Vocabulary(definition, size, end_ids)
        del definition
        connection.send(b"")

        connection = _fork_on_request(connection)
        platform.limit_memory(memory_bytes)
        schema, seconds = connection.recv()
        with platform.cpu_time_limit(seconds):
            matcher = _make_matcher(vocabulary, schema)
            connection.send(matcher.mask())

        connection = _fork_on_request(connection)
        while True:
            token, seconds = connection.recv()
            with platform.cpu_time_limit(seconds):
                connection.send(matcher.accept_token(token))
    except (ValueError, OverflowError) as error:
        connection.send(str(error)[:300].rstrip(". "))


if __name__ == "__main__":
    platform.disable_core_dumps()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that got it too finishes its replies
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
    platform.wait_for_children()  # a container may have no process that adopts orphans
    os._exit(0)
