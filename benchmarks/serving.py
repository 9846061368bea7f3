"""`rbln serve` on loopback, with SmolLM2 in 8 bits: against llama-server, and under a long load.

Name sections to run only those: peers, soak.
"""

import asyncio
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import rbln_cli
from benchmarks import llama_cpp
from benchmarks.common import RBLN, compiled, downloaded, print_sections, started
from rbln_cli import platform
from rbln_cli.units import format_bytes
from rbln_cli.verify.inputs import TEXT

THREADS = platform.default_threads()
CLIENTS, TURNS, PROMPT_WORDS, NEW_TOKENS, ROUNDS = 8, 3, 80, 128, 3
SOAK_CLIENTS, SOAK_REQUESTS, SOAK_KINDS = 64, 2000, 100
WORDS = TEXT.split()
Body = dict[str, Any]


@dataclass
class Response:
    text: str = ""
    tokens: int = 0
    first_token_seconds: float = 0.0


async def ask(port: int, body: Body, timeout_s: float | None = None) -> Response:
    """A bare client, since it shares the cores. HTTP/1.0 spares it the chunked coding. It hangs
    up after `timeout_s` seconds."""
    began, response, content = time.perf_counter(), Response(), json.dumps(body).encode()
    path = "chat/completions" if "messages" in body else "completions"
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
    head = f"POST /v1/{path} HTTP/1.0\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            assert b" 200 " in (status := await reader.readline()), status + await reader.read()
            async for line in reader:
                if not (line := line.removeprefix(b"data: ")).startswith(b"{"):
                    continue
                record = json.loads(line)
                for choice in record["choices"]:
                    message = choice.get("delta") or choice.get("message") or {}
                    response.text += message.get("content") or choice.get("text") or ""
                if response.text and not response.first_token_seconds:
                    response.first_token_seconds = time.perf_counter() - began
                response.tokens = (record.get("usage") or {}).get("completion_tokens", 0)
    writer.close()
    return response


def run_clients(
    port: int, clients: int, work: Sequence[tuple[Body, float | None]]
) -> list[Response]:
    """Each client sends its next request when its last is answered."""

    async def one(semaphore: asyncio.Semaphore, body: Body, timeout_s: float | None) -> Response:
        async with semaphore:
            return await ask(port, body, timeout_s)

    async def everyone() -> list[Response]:
        semaphore = asyncio.Semaphore(clients)
        return await asyncio.gather(*(one(semaphore, *request) for request in work))

    return asyncio.run(everyone())


def streamed(prompt: str, **more: Any) -> Body:
    known = {"messages": [{"role": "user", "content": prompt}], "stream": True}
    return known | {"stream_options": {"include_usage": True}, "ignore_eos": True} | more


def one_round(port: int, seed: int) -> tuple[float, list[float]]:
    """Tokens written per second, and each first token's time. No prompt has been seen before."""
    chance = random.Random(seed)
    prompts = (" ".join(chance.choices(WORDS, k=PROMPT_WORDS)) for _ in range(CLIENTS * TURNS))
    work = [(streamed(text, max_tokens=NEW_TOKENS, temperature=0), None) for text in prompts]
    began = time.perf_counter()
    responses = run_clients(port, CLIENTS, work)
    assert all(response.tokens == NEW_TOKENS for response in responses)
    rate = NEW_TOKENS * len(responses) / (time.perf_counter() - began)
    return rate, [response.first_token_seconds for response in responses]


def peer_rows() -> Iterator[list[object]]:
    file = llama_cpp.gguf("smollm2", downloaded("smollm2"), "Q8_0")
    theirs = (
        llama_cpp.tool("llama-server"),
        "-m",
        file,
        "-t",
        THREADS,
        "-np",
        CLIENTS,
        "--offline",
    )
    commands = {
        "rbln": (*RBLN, "serve", compiled("smollm2-served", "smollm2")),
        "llama-server, flash attention": (*theirs, "-c", 512 * CLIENTS, "-fa", "on"),
        "llama-server, without": (*theirs, "-c", 512 * CLIENTS, "-fa", "off"),
    }
    with ExitStack() as stack:
        ports = [stack.enter_context(started(*command)) for command in commands.values()]
        rounds = [[one_round(port, seed) for port in ports] for seed in range(ROUNDS + 1)][1:]
    sides = list(zip(*rounds, strict=True))
    rates = [statistics.median(rate for rate, _ in side) for side in sides]
    for name, side, rate in zip(commands, sides, rates, strict=True):
        waits = np.percentile([wait for _, own in side for wait in own], (50, 99))
        yield [
            name,
            f"{rate:.0f}",
            f"{rates[0] / rate:.2f}",
            *(f"{1000 * w:,.0f} ms" for w in waits),
        ]


def mixed(model: rbln_cli.Model, seed: int) -> tuple[Body, str]:
    """A request, and the text that it must get."""
    chance = random.Random(seed)
    prompt = " ".join(chance.choices(WORDS, k=chance.randrange(1, 60)))
    length = chance.randrange(1, 40)
    both: Body = {"seed": seed, "temperature": chance.choice((0, 1))}
    body = streamed(prompt, ignore_eos=None)
    own: Body = {}
    if (kind := seed % 4) == 1:
        body, own = {"prompt": prompt, "logprobs": 2}, {"raw": True}
    elif kind == 2:
        body["response_format"], own = {"type": "json_object"}, {"json_schema": {"type": "object"}}
    elif kind == 3:
        body["stream"], both["stop"] = False, "."
    expected = model.generate(prompt, max_new_tokens=length, **both, **own)
    return body | both | {"max_tokens": length}, expected.text


def metrics(port: int) -> dict[str, float]:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        lines = (line.rpartition(" ") for line in response.read().decode().splitlines())
        return {name: float(value) for name, _, value in lines if not name.startswith("#")}


def soak_rows() -> Iterator[list[object]]:
    """The pool is small, so that it fills early and any growth after that is a leak."""
    path = compiled("smollm2-tight", "smollm2", max_seq_len=512, kvcache_num_blocks=64)
    with rbln_cli.load(path) as model:
        kinds = [mixed(model, seed) for seed in range(SOAK_KINDS)]
    chance, part = random.Random(0), SOAK_REQUESTS // 4
    with started(*RBLN, "serve", path) as port:
        for done in range(part, SOAK_REQUESTS + 1, part):
            chosen = chance.choices(kinds, k=part)
            timeout_s = [None if n % 5 else chance.uniform(0, 5) for n in range(part)]
            # Those that hang up ask for more than they will wait for.
            endless = streamed("Count.", max_tokens=400)
            bodies = [
                endless if p else body for (body, _), p in zip(chosen, timeout_s, strict=True)
            ]
            responses = run_clients(port, SOAK_CLIENTS, list(zip(bodies, timeout_s, strict=True)))
            sent = zip(responses, chosen, timeout_s, strict=True)
            kept = [(got.text, wanted) for got, (_, wanted), hangs_up in sent if not hangs_up]
            time.sleep(1)
            now = metrics(port)
            yield [
                done,
                f"{sum(got == wanted for got, wanted in kept)} of {len(kept)}",
                f"{now['rbln_kv_cache_blocks_used']:.0f}",
                format_bytes(int(now["process_resident_memory_bytes"])),
            ]


if __name__ == "__main__":
    sections = {
        "peers": (("", "Tokens/s", "Our ratio", "First token, p50", "p99"), peer_rows),
        "soak": (("Requests", "Right answers", "Blocks held after", "Memory"), soak_rows),
    }
    print(f"{platform.processor_name()}, {THREADS} threads\n")
    print_sections(sections)
