import http.client
import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families


class Server:
    """The real command, on a loopback port of its own choosing."""

    def __init__(self, process):
        self.process, self.log = process, ""
        while not (found := re.search(r"Serving (.+) at http://.+:(\d+)/v1", self.log)):
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.name, self.port = found[1], int(found[2])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    def chat(self, content="Hi", **fields):
        known = {"model": self.name, "messages": [{"role": "user", "content": content}]}
        return self.client.chat.completions.create(**known | fields)

    def get(self, path):
        """The status, and the JSON."""
        try:
            with urllib.request.urlopen(self.url + path) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as refusal:
            return refusal.code, json.load(refusal)

    def metrics(self):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            "".join([sample.name.removeprefix("rbln_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **wanted):
        for _ in range(3000):
            if wanted.items() <= (found := self.metrics()).items():
                return found
            time.sleep(0.01)
        raise AssertionError(f"{wanted} never came: {found}")

    def open(self, body, path="/v1/chat/completions", length=None):
        """Sends a request, and reads nothing."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        link.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}\r\n\r\n"
        link.sendall(head.encode() + body)
        return link

    def answer(self, link):
        """The status and the body of the answer to `open`."""
        response = http.client.HTTPResponse(link)
        response.begin()
        return response.status, response.read()


@contextmanager
def serving(artifact, *flags, first=None, fails=False, **options):
    """`first` is Python to run before the command, which may lower a limit or plant a fault."""
    start = f"{first}\nimport runpy; runpy.run_module('rbln_cli', run_name='__main__')"
    command = [sys.executable, *(("-c", start) if first else ("-m", "rbln_cli"))]
    command += ["serve", artifact, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
        assert ("Traceback" in process.stderr.read()) == fails


@pytest.fixture(scope="session")
def serve():
    return serving
