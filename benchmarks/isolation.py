"""How long a steady client and /health wait while `rbln serve` has one hostile request in hand.

Name sections to run only those: chat, tools, alone, images, embed, shared. It exits 1 if any wait
is too long.
"""

import base64
import http.client
import io
import json
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common import CACHE, RBLN, compiled, downloaded, print_sections, started
from rbln_cli import platform
from rbln_cli.verify.inputs import TEXT

WATCH_SECONDS = 8  # then the hostile client hangs up
MAX_SECONDS = 1
CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RERANK = "/v1/rerank"
WORDS = TEXT.split()
Body = dict[str, Any]
Hostile = Callable[[], Body | bytes | None]
WAITS: list[float] = []  # the longest of each client, beside each request


def chat(content: Any = "Count.", **more: Any) -> Body:
    return {"messages": [{"role": "user", "content": content}], "ignore_eos": True} | more


def constrained(schema: Body, **more: Any) -> Body:
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return chat(response_format=form, ignore_eos=None, **more)


def pattern(regex: str, **more: Any) -> Body:
    return constrained({"type": "string", "pattern": f"^{regex}$"}, **more)


def chain(length: int) -> Body:
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return constrained({"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 1}}})


def tools(count: int, parameters: Body, **more: Any) -> Body:
    functions = ({"name": f"f{n}", "parameters": parameters} for n in range(count))
    offered = [{"type": "function", "function": function} for function in functions]
    return chat(tools=offered, tool_choice="required", ignore_eos=None, **more)


def keys(count: int, schema: Body) -> Body:
    return {"type": "object", "properties": {f"k{n}": schema for n in range(count)}}


def images(count: int, side: int, format: str = "PNG", noisy: bool = False) -> Body:
    def part(shade: int) -> Body:
        size = (side, side)
        image = Image.effect_noise(size, 99) if noisy else Image.new("L", size, shade)
        image.save(buffer := io.BytesIO(), format)
        url = f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return chat([*map(part, range(count))], max_tokens=1)


LOGPROBS = {"logprobs": True, "top_logprobs": 20}
CHATS: dict[str, Hostile] = {
    "None": lambda: None,
    "A schema of 4,000 chained `$ref`s": partial(chain, 4000),
    "A `pattern` of 30,000 `a?`": lambda: pattern("a?" * 30_000),
    "Slow masks in mid-reply, `n: 8`": lambda: pattern("b" + "a?" * 10_000, n=8),
    "An `enum` of 30,000 objects": lambda: constrained({"enum": [{"a": n} for n in range(30_000)]}),
    "A prompt of 4 million characters": lambda: chat("a cat " * 666_000),
    "4 million characters of control tokens": lambda: chat("<|im_end|>" * 399_000),
    "10,000 messages": lambda: {"messages": [{"role": "user", "content": "a" * 390}] * 10_000},
    "60 MB of `{},`": lambda: b'{"messages": [%b{}]}' % (b"{}," * 20_000_000),
    "60 MB of escapes": lambda: b'{"user": "%b"}' % (b"\\u00e9" * 10_000_000),
    "399,000 keys": lambda: {f"key{n}": None for n in range(399_000)},
    "2 million numbers": lambda: b'{"n": [%b0]}' % ((b"9" * 18 + b",") * 1_999_000),
    "A prompt of 7,500 tokens": lambda: chat(" a" * 7450, max_tokens=1),
    "16 stops of 1,000 characters, `n: 8`": lambda: chat(stop=[" 1" * 500] * 16, n=8),
    "`speculate`, `n: 8`": lambda: chat("one two three " * 12, speculate=True, n=8),
    "`n: 128`": lambda: chat(n=128),
    "`n: 128` of 7,500 tokens": lambda: chat(" b" * 7450, n=128, repetition_penalty=1.1),
}
LONG_ANSWER = "7,680 tokens with `top_logprobs: 20`"
CHATS[LONG_ANSWER] = lambda: chat(n=8, max_tokens=960, **LOGPROBS)
ECHO = {"prompt": " c" * 7450, "max_tokens": 0, "echo": True, "logprobs": 20}
CHATS["`echo` of 7,500 tokens with `logprobs: 20`"] = lambda: ECHO
TOOLS: dict[str, Hostile] = {
    "None": lambda: None,
    "512 tools of 64 keys": lambda: tools(512, keys(64, {"type": "integer"})),
    "A tool with a `pattern` of 30,000 `a?`": lambda: tools(1, keys(1, {"pattern": "a?" * 30_000})),
    "A tool with 20,000 keys": lambda: tools(1, keys(20_000, {"type": "string"})),
    "Required calls, `n: 128`": lambda: tools(8, keys(8, {"type": "string"}), n=128),
}
# It names each tool, so that a request's cost lies in its grammar, and not in its prompt.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    '{% if tools %}Write <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
ALONE: dict[str, Hostile] = {
    name: CHATS[name] for name in ("None", "`n: 128`", "A prompt of 7,500 tokens")
}
IMAGES: dict[str, Hostile] = {
    "None": lambda: None,
    "An image of 127 million pixels": partial(images, 1, 11_300),
    "An image of 60 MB": partial(images, 1, 6700, "BMP", noisy=True),
    "4 images": partial(images, 4, 2000),
}
EMBEDDINGS: dict[str, Hostile] = {
    "None": lambda: None,
    "2,048 inputs of 250 tokens": lambda: {"input": ["a " * 250] * 2048},
    "2,048 inputs of one word": lambda: {"input": ["a"] * 2048},
    "15 inputs of 4 million characters": lambda: {"input": ["a" * 4_000_000] * 15},
}
RERANKS: dict[str, Hostile] = {
    "None": lambda: None,
    "2,048 documents of 500 tokens": lambda: {"query": "a", "documents": ["a " * 500] * 2048},
    "A query of 4 million characters, and 2,048 documents": lambda: {
        "query": "a " * 2_000_000,
        "documents": ["a"] * 2048,
    },
    "15 documents of 4 million characters": lambda: {
        "query": "a",
        "documents": ["a" * 4_000_000] * 15,
    },
}


@contextmanager
def sent(port: int, path: str, body: bytes | None) -> Iterator[http.client.HTTPConnection]:
    link = http.client.HTTPConnection("127.0.0.1", port)
    try:
        link.request("POST" if body else "GET", path, body)
        yield link
    finally:
        link.close()


def longest_wait(port: int, path: str, body: Body | None) -> float:
    """For the answer; or, in a stream, for the first chunk or the next."""
    times = [time.perf_counter()]
    with sent(port, path, json.dumps(body).encode() if body else None) as link:
        response = link.getresponse()
        assert response.status == 200, response.read()
        times += [time.perf_counter() for _ in response]
    return max(later - earlier for earlier, later in pairwise(times))


def steady(path: str, number: int) -> Body:
    text = f"{number} {' '.join(WORDS[:10])}"
    if path == RERANK:
        return {"query": "What?", "documents": [text]}
    return {"input": text} if path == EMBED else chat(text, max_tokens=4, stream=True)


def hostile_status(port: int, path: str, body: bytes | None, timeout_s: float | None) -> str:
    """Reads the response without parsing it, to leave this process's GIL to the others."""
    if body is None:
        time.sleep(2)
        return ""
    with suppress(TimeoutError), sent(port, path, body) as link:
        assert isinstance(link.sock, socket.socket)
        link.sock.settimeout(timeout_s)
        response = link.getresponse()
        response.read()
        return str(response.status)
    return "Hung up"


def route_of(body: Body | bytes | None, default: str) -> str:
    fields = body if isinstance(body, dict) else {}
    routes = {"messages": CHAT, "prompt": COMPLETE, "input": EMBED, "query": RERANK}
    return next((route for key, route in routes.items() if key in fields), default)


def beside(port: int, path: str, given: Body | bytes | None, timeout_s: float | None) -> list[str]:
    """`path` is the steady client's."""
    body = json.dumps(given).encode() if isinstance(given, dict) else given
    done, waits = threading.Event(), {path: [0.0], "/health": [0.0]}

    def keep_asking(route: str) -> None:
        try:
            while not done.wait(0.05):
                own = steady(path, time.time_ns() % 10_000) if route == path else None
                waits[route].append(longest_wait(port, route, own))
        except (OSError, AssertionError):
            waits[route].append(float("inf"))

    clients = [threading.Thread(target=keep_asking, args=[route]) for route in waits]
    for client in clients:
        client.start()
    try:
        status = hostile_status(port, route_of(given, path), body, timeout_s)
        time.sleep(0.5)  # clearing up after it is part of its cost
    finally:
        done.set()
    for client in clients:
        client.join()
    WAITS.extend(map(max, waits.values()))
    return [status, *(f"{max(seconds):.2f} s" for seconds in waits.values())]


def rows(
    artifact: Path, path: str, hostiles: Mapping[str, Hostile], *flags: str | Path
) -> Iterator[list[str]]:
    with started(*RBLN, "serve", artifact, *flags) as port:
        longest_wait(port, path, steady(path, 0))
        for name, make in hostiles.items():
            timeout_s = None if name == LONG_ANSWER else WATCH_SECONDS
            yield [name, *beside(port, path, make(), timeout_s)]


def chat_rows() -> Iterator[list[str]]:
    return rows(compiled("smollm2-served", "smollm2"), CHAT, CHATS)


def tool_rows() -> Iterator[list[str]]:
    folder = CACHE / "smollm2-tools"
    if not folder.exists():
        shutil.copytree(downloaded("smollm2"), folder)
        (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return rows(compiled("smollm2-tools", "smollm2", model=str(folder)), CHAT, TOOLS)


def shared_rows() -> Iterator[list[str]]:
    """The steady client uses one model, and the hostile request the other."""
    chat, embedder = compiled("smollm2-served", "smollm2"), compiled("minilm-served", "minilm")
    embeddings = "2,048 inputs of 250 tokens"
    yield from rows(chat, CHAT, {embeddings: EMBEDDINGS[embeddings]}, embedder)
    yield from rows(chat, EMBED, {name: ALONE[name] for name in list(ALONE)[1:]}, embedder)


def alone_rows() -> Iterator[list[str]]:
    return rows(
        compiled("smollm2-alone", "smollm2", batch_size=1, decoder_batch_sizes=[1]), CHAT, ALONE
    )


def image_rows() -> Iterator[list[str]]:
    return rows(compiled("smolvlm-served", "smolvlm"), CHAT, IMAGES)


def embedding_rows() -> Iterator[list[str]]:
    return rows(compiled("minilm-served", "minilm"), EMBED, EMBEDDINGS, "--truncate")


def rerank_rows() -> Iterator[list[str]]:
    return rows(compiled("reranker-served", "reranker"), RERANK, RERANKS, "--truncate")


if __name__ == "__main__":
    columns = ("Its status", "A steady client's longest wait", "`/health`'s")
    sections = {
        "chat": (("Hostile request to SmolLM2", *columns), chat_rows),
        "tools": (("With a template that has tools", *columns), tool_rows),
        "alone": (("With `batch_size: 1`", *columns), alone_rows),
        "images": (("To SmolVLM", *columns), image_rows),
        "embed": (("To MiniLM, with `--truncate`", *columns), embedding_rows),
        "rerank": (("To a reranker, with `--truncate`", *columns), rerank_rows),
        "shared": (("To the other of SmolLM2 and MiniLM", *columns), shared_rows),
    }
    print(f"{platform.processor_name()}, {platform.default_threads()} threads\n")
    print_sections(sections)
    sys.exit(max(WAITS) > MAX_SECONDS)
