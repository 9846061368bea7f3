"""The real hub client, against a loopback server that holds one tiny model and one adapter."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import tiny

COMMIT = "c" * 40


@pytest.fixture
def hub(checkpoint, here):
    repositories = {"org/tiny": checkpoint("llama")}
    repositories["org/lora"] = tiny.save_adapter(checkpoint("llama"), here / "published")
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0].removeprefix("/api/models").strip("/")
            name, status, headers = "/".join(path.split("/")[:2]), 200, {"X-Repo-Commit": COMMIT}
            asked.append(path)
            if name == "org/gated" and "/resolve/" in path:
                status, body, headers = 401, b"", {"X-Error-Code": "GatedRepo"}
            elif name not in (*repositories, "org/gated"):
                status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
            elif "/resolve/" in path:
                body = (repositories[name] / path.rpartition("/")[2]).read_bytes()
                headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
            else:
                files = repositories.get(name, checkpoint("llama")).iterdir()
                listed = [{"rfilename": file.name} for file in files]
                body = json.dumps({"id": name, "sha": COMMIT, "siblings": listed}).encode()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        server.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(here / "hf"),
        }
        server.env["NO_PROXY"] = server.env["no_proxy"] = "127.0.0.1"
        server.asked = asked
        yield server
        server.shutdown()


def test_a_model_and_an_adapter_come_from_the_hub(hub, rbln, here):
    (here / "a.yaml").write_text("model: org/tiny\nadapters: {a: org/lora}")
    rbln("compile", "a.yaml", "--dry-run", env=hub.env)
    assert not any(path.endswith("/model.safetensors") for path in hub.asked)
    assert json.loads(rbln("compile", "a.yaml", "--json", env=hub.env).stdout)["revision"] == COMMIT

    hub.asked.clear()
    flags = ("run", "a.yaml", "-p", "Hi", "--max-new-tokens", 5, "--adapter")
    reply = rbln(*flags, "a", env=hub.env).stdout
    assert hub.asked == []
    assert rbln(*flags, "org/lora", env=hub.env).stdout == reply
    hub.shutdown()
    hub.server_close()
    offline = rbln("compile", "a.yaml", env=hub.env)
    assert "up to date" in offline.stdout and "out of reach" in offline.stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", ["is gated", "licence at https://huggingface.co/org/gated", "hf auth login"]),
        ("org/absent", ["org/absent", "Check the name"]),
    ],
)
def test_a_refusal_says_what_to_do(name, words, hub, rbln, here):
    (here / "a.yaml").write_text(f"model: {name}")
    error = rbln("compile", "a.yaml", status=2, env=hub.env).stderr
    assert all(word in error for word in words)
