import json
import subprocess
import sys
import time

import numpy as np
import pytest

from rbln_cli.cli import batch_output
from rbln_cli.errors import RblnError


def answers(path):
    records = map(json.loads, path.read_text().splitlines())
    return [(r["id"], r.get("token_ids"), r.get("error")) for r in records]


def test_a_killed_batch_goes_on_and_only_as_the_same_job(artifact, rbln, here):
    lines = ["{bad", "", *(json.dumps({"prompt": f"Line {n}", "seed": n}) for n in range(200))]
    (source := here / "in.jsonl").write_text("\n".join(lines))
    flags = ["run", artifact("llama", batch_size=3), "--input", source, "--threads", "1"]
    flags += ["--temperature", "1", "--max-new-tokens", "20", "--ignore-eos", "--resume", "-o"]
    rbln(*flags, whole := here / "whole.jsonl", status=1)
    with subprocess.Popen([sys.executable, "-m", "rbln_cli", *flags, out := here / "out"]) as job:
        while not out.exists() or out.stat().st_size < 1000:
            time.sleep(0.002)
        job.kill()
    begun = out.read_bytes()
    assert begun.count(b"\n") < 200
    assert "another set of flags" in rbln(*flags, out, "--top-k", 3, status=2).stderr
    source.write_text("\n".join(lines).replace("Line 0", "Line nought"))
    assert "another input" in rbln(*flags, out, status=2).stderr
    source.write_bytes("\r\n".join(lines).encode("utf-16"))
    assert "200 of 201" in rbln(*flags, out, status=1).stderr
    assert out.read_bytes().startswith(begun) and answers(out) == answers(whole)
    assert sorted(path.name for path in here.iterdir()) == ["in.jsonl", "out", "whole.jsonl"]


def test_records_cut_at_any_byte_are_kept_whole(tmp_path):
    lines = [(1, '{"id": "é"}'), (3, "{bad"), (4, "{}")]
    content = b'{"id": "\\u00e9", "text": ""}\n{"id": 3, "error": ""}\n{"id": 4, "text": ""}\n'
    for size in range(len(content) + 1):
        (path := tmp_path / "out").write_bytes(content[:size])
        kept, done = batch_output.kept_records(path, iter(lines)), content[:size].count(b"\n")
        assert (kept.size, kept.failed) == (content[:size].rfind(b"\n") + 1, done > 1)
        assert list(kept.rest) == lines[done:]
    for other in (b"my notes", b"my notes\n", content[29:], content * 2):
        path.write_bytes(other)
        with pytest.raises(RblnError, match="cannot resume"):
            batch_output.kept_records(path, iter(lines))


def test_an_array_goes_on_from_its_last_whole_line(artifact, rbln, here):
    lines = [{"text": ["a", "b"]}, {"text": ["c", 1]}, {"text": ["d", "e", "f"]}, {"text": "g"}]
    (here / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ("run", artifact("bert"), "--input", "in.jsonl", "-o", "out.npy", "--resume")
    rbln(*flags, status=1)
    whole = np.load("out.npy")
    assert np.isnan(whole[:, 0]).tolist() == [False] * 2 + [True] * 2 + [False] * 4
    np.save("out.npy", whole[:5])
    assert "after 2 lines" in rbln(*flags, status=1).stderr
    assert np.array_equal(np.load("out.npy"), whole, equal_nan=True)
    assert "-o FILE" in rbln(*flags[:4], "--resume", status=2).stderr
