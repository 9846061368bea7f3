"""Keys, queues, clients that misbehave, and signals."""

import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import tiny

ENDLESS = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "n": 4}


@pytest.fixture(scope="module")
def path(artifact, tmp_path_factory):
    source = tiny.save("llama", tmp_path_factory.mktemp("long"), max_position_embeddings=32768)
    return artifact(source, batch_size=4, max_seq_len=32768, kvcache_block_size=16)


def test_the_key_guards_all_of_v1(serve, path):
    with serve(path, env=os.environ | {"RBLN_API_KEY": "key"}) as server:
        assert server.chat(max_tokens=1).usage.completion_tokens == 1
        stranger = server.client.with_options(api_key="other")
        for call in (stranger.models.list, lambda: stranger.get("/absent", cast_to=object)):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert server.metrics()["requests_total401"] == 2
        assert server.client.get(f"{server.url}/health", cast_to=object) == {"status": "ok"}


@pytest.mark.isolated
def test_it_warns_when_it_is_exposed_without_a_key(serve, path):
    for flags in ((), ("--api-key", "key")):
        with serve(path, "--host", "0.0.0.0", *flags) as server:
            assert ("warning: anyone" in server.log) == (not flags)


def test_what_cannot_be_served_is_refused(path, artifact, rbln):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in rbln("serve", path, "--port", taken.getsockname()[1], status=2).stderr
    assert "empty" in rbln("serve", path, "--api-key", "", status=2).stderr
    assert "depth" in rbln("serve", artifact("depth_anything"), "--port", 0, status=2).stderr


def test_an_empty_key_in_the_environment_is_named(serve, path, monkeypatch):
    monkeypatch.setenv("RBLN_API_KEY", "")
    with serve(path) as server:
        assert "RBLN_API_KEY is empty" in server.log


def test_a_full_queue_is_429_and_a_hang_up_frees_its_blocks(serve, path):
    with serve(path, "--max-queue", "2", "--threads", "1") as server:
        assert "warning" not in server.log
        with server.open(ENDLESS), server.open(ENDLESS | {"stream": True}):
            busy = server.wait_for(queue_length=2, sequences_running=4, sequences_waiting=4)
            assert busy["kv_cache_blocks_used"] > 0
            with pytest.raises(openai.RateLimitError):
                server.chat()
        found = server.wait_for(queue_length=0, kv_cache_blocks_used=0, requests_total499=2)
        assert found["completion_tokens_total"] < 4 * 30_000
        assert server.chat(max_tokens=1).usage.completion_tokens == 1


def test_a_reader_that_has_stopped_stalls_nobody(serve, path):
    wordy = ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20, "max_tokens": 1200}
    with serve(path, "--max-queue", "1", "--threads", "1") as server, server.open(wordy) as link:
        server.wait_for(completion_tokens_total=4800, queue_length=0)
        assert server.chat(max_tokens=1).usage.completion_tokens == 1
        assert server.metrics()["requests_total200"] == 1  # the first is still being sent
        tail = b""
        while b"data: [DONE]" not in tail:
            tail = tail[-20:] + link.recv(1 << 20)


def test_mixed_clients_lose_no_answer_and_leak_no_block(serve, artifact, load):
    keys = {"batch_size": 4, "kvcache_num_blocks": 70}
    model = load("llama", threads=1, **keys)

    def visit(seed):
        chance = random.Random(seed)
        prompt, length = "The cat " * chance.randrange(1, 20), chance.randrange(1, 90)
        asked = {"seed": seed, "temperature": 1, "extra_body": {"ignore_eos": True}}
        with server.chat(prompt, max_tokens=length, stream=True, **asked) as stream:
            if seed % 5 == 0:
                return True
            text = "".join(chunk.choices[0].delta.content for chunk in stream)
        same = {"seed": seed, "temperature": 1, "ignore_eos": True, "max_new_tokens": length}
        return text == model.generate(prompt, **same).text

    with serve(artifact("llama", **keys), "--threads", "1") as server:
        with ThreadPoolExecutor(12) as pool:
            assert all(pool.map(visit, range(60)))
        found = server.wait_for(queue_length=0, kv_cache_blocks_used=0, sequences_waiting=0)
        assert found["time_to_first_token_seconds_count"] >= 48 and found["cached_tokens_total"] > 0


def test_sigterm_finishes_running_requests_and_ctrl_c_does_not_wait(serve, path):
    with serve(path, "--threads", "1") as server:
        asked = {"max_tokens": 1500, "extra_body": {"ignore_eos": True}}
        stream = server.chat(stream=True, stream_options={"include_usage": True}, **asked)
        server.process.terminate()
        assert [*stream][-1].usage.completion_tokens == 1500
        assert server.process.wait(30) == 0
    with serve(path, "--threads", "1") as server, server.open(ENDLESS):
        server.wait_for(sequences_running=4)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130
