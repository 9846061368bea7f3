"""As much of the Hugging Face hub as its real client needs, on a loopback port."""

import base64
import hashlib
import json
import os
import re
import runpy
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

WRITE_TOKEN, READ_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34
PART_BYTES = 1 << 17  # a larger file is uploaded in parts


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def is_lfs(name):
    return name.endswith((".safetensors", ".rbln"))


def object_id(name, content):
    if is_lfs(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)  # the files of each
    refs: dict = field(default_factory=dict)


class Refusal(Exception):
    """A status, the hub's code for it, and a message."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.objects, self.parts, self.asked = {}, {}, {}, []
        self.before = lambda path: None  # called ahead of each answer
        self.xet_refusal = None  # if set, large files are on Xet, whose store gives this status
        self.garble = {}  # by file name: from its bytes to those that are sent
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def use_xet(self, refusal):
        """For child processes: Xet reads its settings once."""
        self.xet_refusal = refusal
        self.setenv(
            HF_HUB_DISABLE_XET=0,
            HF_HUB_DISABLE_TELEMETRY=1,
            HF_XET_TELEMETRY_ENABLED=0,
            HF_XET_CLIENT_RETRY_BASE_DELAY="1ms",
            HF_XET_CLIENT_RETRY_MAX_ATTEMPTS=1,
        )

    def files(self, name):
        repository = self.repositories[name]
        return repository.commits.get(repository.refs.get("main"), {})

    def commit(self, name, changes):
        """None removes a file."""
        repository = self.repositories.setdefault(name, Repository())
        files = {k: v for k, v in (self.files(name) | changes).items() if v is not None}
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit], repository.refs["main"] = files, commit
        return commit

    def downloads(self):
        """The names of the files that were asked for since the last call."""
        asked, self.asked = self.asked, []
        return {path.split("/", 5)[5] for path in asked if "/resolve/" in path}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.asked.append(path)
        try:
            self.server.before(path)
            for pattern, route in ROUTES.items():
                if match := re.fullmatch(pattern.replace("REPO", "([^/]+/[^/]+)"), path):
                    return route(self, *map(unquote, match.groups("main")))
            raise Refusal(404, "", "No such route")
        except Refusal as refusal:
            status, code, message = refusal.args
            reply = {"error": message, "url": f"{self.server.url}/org/name"}
            self.send(reply, status, {"X-Error-Code": code, "X-Error-Message": message})

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass

    def send(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def find(self, name, revision):
        repository = self.server.repositories.get(name)
        if not repository or (repository.private and self.token not in (WRITE_TOKEN, READ_TOKEN)):
            raise Refusal(404, "RepoNotFound", "Repository not found")
        if (commit := repository.refs.get(revision, revision)) not in repository.commits:
            raise Refusal(404, "RevisionNotFound", "Invalid rev id")
        return repository, commit, repository.commits[commit]

    def need_writer(self):
        if self.token != WRITE_TOKEN:  # it is quoted, as a careless proxy might
            raise Refusal(403 if self.token == READ_TOKEN else 401, "", f"Refused {self.token}")

    def info(self, name, revision):
        repository, commit, files = self.find(name, revision)
        listed = [{"rfilename": file} for file in files]
        self.send({"id": name, "sha": commit, "private": repository.private, "siblings": listed})

    def tree(self, name, revision):
        files = self.find(name, revision)[2].items()
        self.send(
            [{"type": "file", "path": k, "size": len(v), "oid": object_id(k, v)} for k, v in files]
        )

    def resolve(self, name, revision, file):
        repository, commit, files = self.find(name, revision)
        if repository.gated:
            raise Refusal(401, "GatedRepo", "Access is restricted")
        if file not in files:
            headers = {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
            return self.send({"error": "Entry not found"}, 404, headers)
        content = files[file]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{object_id(file, content)}"'}
        if self.server.xet_refusal and is_lfs(file):
            route = f"{self.server.url}/api/models/{name}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": object_id(file, content), "X-Xet-Refresh-Route": route}
        sent = self.server.garble.get(file, bytes)(content)
        return self.send(sent, 200, headers | {"Content-Length": len(content)})

    def xet_token(self, _):
        url, expiry = f"{self.server.url}/xet", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "secret"}
        reply = {"casUrl": url, "accessToken": "secret", "exp": expiry}
        self.send(reply, 200, headers | {"X-Xet-Token-Expiration": expiry})

    def xet_store(self):
        raise Refusal(self.server.xet_refusal, "", "The store is blocked")

    def create(self):
        self.need_writer()
        asked = json.loads(self.body)
        if (name := f"{asked['organization']}/{asked['name']}") in self.server.repositories:
            raise Refusal(409, "", "You already created this model repo")
        private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.server.repositories[name] = Repository(private)
        self.server.commit(name, {".gitattributes": b"*.safetensors filter=lfs"})
        self.send({"url": f"{self.server.url}/{name}"})

    def preupload(self, name):
        self.need_writer()
        held = self.server.files(name)
        modes = [
            {"path": path, "uploadMode": "lfs" if is_lfs(path) else "regular"}
            | {"shouldIgnore": False, "oid": object_id(path, held[path]) if path in held else None}
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.send({"files": modes})

    def batch(self, _):
        self.need_writer()
        objects = json.loads(self.body)["objects"]
        for entry in (entry for entry in objects if entry["oid"] not in self.server.objects):
            url = f"{self.server.url}/lfs/{entry['oid']}"
            starts = range(0, entry["size"], PART_BYTES)
            parts = {str(number): f"{url}/{start}" for number, start in enumerate(starts, 1)}
            header = parts | {"chunk_size": str(PART_BYTES)} if len(parts) > 1 else {}
            entry["actions"] = {"upload": {"href": f"{url}?signature=secret", "header": header}}
        self.send({"objects": objects})

    def part(self, oid, start):
        self.server.parts.setdefault(oid, {})[int(start)] = self.body
        self.send(b"", 200, {"ETag": start})

    def store(self, oid):
        parts = sorted(self.server.parts.get(oid, {0: self.body}).items())
        content = b"".join(part for _, part in parts)
        if hashlib.sha256(content).hexdigest() != oid:
            raise Refusal(400, "", "The object does not match its id")
        self.server.objects[oid] = content
        self.send({})

    def commit(self, name):
        self.need_writer()
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, self.find(name, "main")[1]):
            raise Refusal(412, "", "A commit has happened since")
        read = {
            "file": lambda value: base64.b64decode(value["content"]),
            "lfsFile": lambda value: self.server.objects[value["oid"]],
            "deletedFile": lambda value: None,
        }
        changes = {line["value"]["path"]: read[line["key"]](line["value"]) for line in lines}
        commit = self.server.commit(name, changes)
        self.send({"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"})


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/(?:validate-yaml|agent-harnesses)": lambda handler: handler.send({}),
    "/api/models/REPO(?:/revision/([^/]+))?": Handler.info,
    "/api/models/REPO/tree/([^/]+)": Handler.tree,
    "/api/models/REPO/preupload/main": Handler.preupload,
    "/api/models/REPO/commit/main": Handler.commit,
    "/api/models/REPO/xet-(?:read|write)-token/.+": Handler.xet_token,
    "/xet/.*": Handler.xet_store,
    r"/REPO\.git/info/lfs/objects/batch": Handler.batch,
    r"/lfs/(\w+)": Handler.store,
    r"/lfs/(\w+)/(\d+)": Handler.part,
    "/REPO/resolve/([^/]+)/(.+)": Handler.resolve,
}


@pytest.fixture
def hub(here, monkeypatch):
    """The only hub that this process and its children know. `hub.setenv` changes a setting."""
    from huggingface_hub import close_session, constants

    def setenv(**values):
        for key, value in values.items():
            monkeypatch.setenv(key, str(value))
        # The client read the environment when it was imported.
        for key, value in runpy.run_path(constants.__file__).items():
            if key.isupper() and type(value) in (str, bool):
                monkeypatch.setattr(constants, key, value)
        close_session()

    for key in list(os.environ):
        if key.startswith(("HF_", "HUGGING")) or key.lower().endswith("_proxy"):
            monkeypatch.delenv(key)
    server, sleep = Hub(), time.sleep
    server.setenv = setenv
    setenv(HF_ENDPOINT=server.url, HF_HOME=here / "hf", HF_HUB_DISABLE_XET=1)
    # The client waits for seconds between its tries.
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds if seconds < 1 else 0))
    yield server
    server.stop()
    close_session()
