"""No request, upload or web page harms another client."""

import http.client
import json
import random
import select
import socket
from contextlib import ExitStack, suppress

import openai
import pytest

from rbln_cli import RblnError
from rbln_cli.server import bodies
from rbln_cli.server.origins import parse_origin
from tests import tiny

HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ENDLESS = {"messages": HELLO["messages"], "ignore_eos": True}
LIMITS = """from rbln_cli.server import limits
limits.MAX_QUEUED_BYTES, limits.MAX_LOGPROBS = 1 << 20, 2000
"""
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def path(artifact, tmp_path_factory):
    source = tiny.save("llama", tmp_path_factory.mktemp("long"), max_position_embeddings=65536)
    return artifact(source, batch_size=1, max_seq_len=65536, kvcache_block_size=16)


@pytest.fixture(scope="module")
def server(serve, path):
    origins = ("--allow-origin", "HTTP://Localhost:3000/", "--allow-origin", "https://a.example")
    with serve(path, "--threads", "1", "--max-queue", "3", *origins, first=LIMITS) as started:
        yield started


def send(server, method="POST", path="/v1/chat/completions", **headers):
    link = http.client.HTTPConnection("127.0.0.1", server.port)
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    link.request(method, path, json.dumps(HELLO) if method == "POST" else None, named)
    response = link.getresponse()
    response.body = response.read()
    link.close()
    return response


def test_a_short_request_gets_a_turn_among_128_endless_choices(server):
    alone = server.chat(max_tokens=8).choices[0].message.content
    with server.open(ENDLESS | {"n": 128}):
        server.wait_for(sequences_running=1, sequences_waiting=127)
        assert server.chat(max_tokens=8).choices[0].message.content == alone
        assert server.metrics()["sequences_waiting"] == 127
    server.wait_for(queue_length=0, kv_cache_blocks_used=0, sequences_waiting=0)


def test_a_long_prompt_holds_up_no_other_and_its_stream_waits_for_its_first_token(server):
    long = {"messages": [{"role": "user", "content": "7 " * 30_000}], "stream": True}
    with server.open(long) as link:
        server.wait_for(sequences_running=1)
        assert server.chat(max_tokens=2).usage.completion_tokens == 2
        heard = link.recv(1 << 16)
        assert heard.startswith(b"HTTP/1.1 200") and heard.endswith(b"\r\n\r\n")
        assert not select.select([link], [], [], 0)[0]
    server.wait_for(queue_length=0, kv_cache_blocks_used=0)


def test_an_answer_s_log_probabilities_have_a_limit(server):
    asked = {"logprobs": True, "top_logprobs": 19, "extra_body": {"ignore_eos": True}}
    assert server.chat(max_tokens=100, **asked).usage.completion_tokens == 100
    with pytest.raises(openai.BadRequestError, match="2,000 log-probabilities"):
        server.chat(max_tokens=101, **asked)


def test_queued_bytes_are_limited_and_uploads_do_not_fill_the_queue(server):
    padded = json.dumps(HELLO).encode().ljust(400_000)
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(server.open(b" " * 200_000, length=250_000))
        for _ in range(1000):
            with server.open(padded) as link:
                if (found := server.answer(link))[0] != 200:
                    break
        assert found[0] == 429 and b"1 MB of bodies" in found[1]
        assert send(server).status == 200
    server.wait_for(queue_length=0)
    assert any(server.answer(server.open(padded))[0] == 200 for _ in range(1000))


def test_slow_headers_and_slow_bodies_time_out(serve, path):
    def trickle(link):
        with link, suppress(ConnectionError):
            while not select.select([link], [], [], 0.02)[0]:
                link.send(b"a")
            return link.recv(12)

    with serve(path, first=f"{LIMITS}limits.CLIENT_TIMEOUT_SECONDS = 1") as server:
        head = socket.create_connection(("127.0.0.1", server.port))
        head.sendall(b"POST /v1/completions HTTP/1.1\r\nX-Slow: ")
        assert trickle(server.open(b"{", length=1_000_000)).endswith(b"408")
        assert not trickle(head)


def test_headers_have_a_limit(server):
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nX-Long: ".ljust(65_537, b"a"))
        assert server.answer(link) == (400, b"The headers are past the limit of 64 kB.")
    assert send(server, X_Long="a" * 60_000).status == 200


@pytest.mark.parametrize("seed", range(20))
def test_characters_inside_strings_do_not_count_towards_the_json_limits(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(bodies, "SLICE_BYTES", draw.randint(1, 9))
    texts = ["".join(draw.choices('\\"{,:é\n', k=draw.randrange(9))) for _ in range(30)]
    outside = b"".join(bodies._outside_strings(json.dumps({"a": texts}).encode()))
    assert outside == b"{: [" + b", " * 29 + b"]}"


def test_only_named_pages_may_use_a_keyless_server(server):
    rebound = f"evil.example:{server.port}"
    for origin in ("https://evil.example", "null", f"{PAGE}0", f"http://{rebound}", ""):
        for method in ("POST", "OPTIONS"):
            found = send(server, method, Origin=origin, Host=rebound)
            assert found.status == 403 and f"--allow-origin {origin}".encode() in found.body
            assert not found.getheader("access-control-allow-origin")
    assert send(server, "GET", "/metrics", Origin="null").status == 403
    assert (found := send(server)).status == 200 and not found.getheader("vary")
    for origin, path, status in (
        (PAGE, "/v1/chat/completions", 200),
        ("https://a.example", "/v1/embeddings", 400),
    ):
        found = send(server, path=path, Origin=origin)
        assert (found.status, found.getheader("access-control-allow-origin")) == (status, origin)


def test_a_preflight_needs_no_key_and_the_request_still_does(serve, path):
    asks = {"Access_Control_Request_Method": "POST"}
    asks["Access_Control_Request_Headers"] = "authorization,x-stainless-os"
    with serve(path, "--api-key", "key", "--allow-origin", PAGE) as server:
        found = send(server, "OPTIONS", Origin=PAGE, **asks)
        assert (found.status, found.getheader("access-control-allow-origin")) == (200, PAGE)
        assert found.getheader("access-control-allow-headers") == "authorization,x-stainless-os"
        found = send(server, Origin=PAGE)
        assert (found.status, found.getheader("access-control-allow-origin")) == (401, PAGE)
        assert send(server, "OPTIONS", Origin="null", **asks).status == 403
        assert send(server, Origin="null", Authorization="Bearer key").status == 200


def test_an_origin_is_spelled_as_browsers_do():
    assert parse_origin("https://A.example:443/") == "https://a.example"
    assert parse_origin("http://[::1]:8080") == "http://[::1]:8080"
    for wrong in ("localhost:3000", "https://a.example/app", "https://*.example", ""):
        with pytest.raises(RblnError, match="a scheme, a host"):
            parse_origin(wrong)


@pytest.mark.parametrize("method", ["submit", "cancel"])
def test_when_the_engine_s_thread_dies_requests_fail_and_health_says_so(method, serve, path):
    fault = f"from rbln_cli.engine.engine import Engine\nEngine.{method} = lambda *_: 1 / 0"
    with serve(path, "--threads", "1", first=fault, fails=True) as server:
        assert server.get("/health") == (200, {"status": "ok"})
        with server.open(ENDLESS) as link:
            if method == "cancel":
                with server.open(ENDLESS):
                    server.wait_for(sequences_running=2)
            assert server.answer(link)[0] == 503
        status, record = server.get("/health")
        assert (status, record["status"]) == (503, "failed")
        assert send(server).status == 503
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_slow_preparing_holds_up_only_requests_of_its_own_kind(serve, path):
    stuck = """import threading
from rbln_cli.server import service
prepare = service._prepare
service._prepare = lambda *a: threading.Event().wait() if a[2].seed == 7 else prepare(*a)"""
    image = {"type": "image_url", "image_url": "data:,"}
    kinds = (
        {"messages": [{"role": "user", "content": "a" * 300_000}]},
        {"messages": [{"role": "user", "content": [image]}]},
        {"response_format": {"type": "json_object"}},
    )
    with serve(path, "--threads", "1", first=stuck) as server, ExitStack() as stack:
        for kind in kinds * 5:
            stack.enter_context(server.open(HELLO | kind | {"seed": 7}))
        server.wait_for(queue_length=15)
        assert server.chat(max_tokens=1, timeout=60).usage.completion_tokens == 1
