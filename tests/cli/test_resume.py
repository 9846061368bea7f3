import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rbln_cli.cli.common.terminal import TerminalProgress
from rbln_cli.errors import RblnError
from rbln_cli.tasks.batch.job import Batch
from rbln_cli.tasks.batch.lines import Line, resolve_paths
from rbln_cli.tasks.batch.output import kept_records
from tests import tiny

BRIEF = {"max_new_tokens": 2}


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


def test_records_cut_at_any_byte_are_kept_whole(tmp_path):
    lines = [Line(1, '{"id": "é"}'), Line(3, "{bad"), Line(4, "{}")]
    content = b'{"id": "\\u00e9", "text": ""}\n{"id": 3, "error": ""}\n{"id": 4, "text": ""}\n'
    for size in range(len(content) + 1):
        (path := tmp_path / "out").write_bytes(content[:size])
        kept, done = kept_records(path, iter(lines)), content[:size].count(b"\n")
        assert (kept.size, kept.failed) == (content[:size].rfind(b"\n") + 1, done > 1)
        assert list(kept.rest) == lines[done:]
    for other in (b"my notes", b"my notes\n", content[29:], content * 2):
        path.write_bytes(other)
        with pytest.raises(RblnError, match="cannot resume"):
            kept_records(path, iter(lines))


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


def write_lines(lines):
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    Path("in.jsonl").write_text("".join(f"{text}\n" for text in texts))


def run_job(model, lines=None, output="out.jsonl", resume=True, name="in.jsonl", **flags):
    """As `rbln run --input` does it. Gives the exit status."""
    if lines is not None:
        write_lines(lines)
    flags = BRIEF | flags if model.manifest.task == "chat" else flags
    batch = Batch(model.artifact, name, Path(output), flags, resume, TerminalProgress())
    return 1 if batch.run(model, model.prepare_defaults(model.parse(flags))) else 0


def piped(lines):
    reader, writer = os.pipe()
    os.write(writer, "".join(json.dumps(line) + "\n" for line in lines).encode())
    os.close(writer)
    return f"/dev/fd/{reader}"


def test_a_finished_job_is_resumed_only_as_the_same_job(load, here):
    model, lines = load("llama"), [{"prompt": "a"}, {"prompt": "b"}]
    run_job(model, lines)
    finished = Path("out.jsonl").read_bytes()
    for cause, other, given, flags in (
        ("input, which differs at line 2", model, [lines[0], {"prompt": "c"}], {}),
        ("set of flags", model, lines, {"system": "Be brief."}),
        ("artifact", load("llama3"), lines, {}),
        ("artifact", load("llama", generation={"system": "Only the manifest differs."}), lines, {}),
    ):
        with pytest.raises(RblnError, match=f"begun with another {cause}"):
            run_job(other, given, **flags)
    with pytest.raises(RblnError, match="differs at line 1"):
        run_job(model, name=piped(lines[::-1]))
    assert run_job(model, name=piped(lines)) == 0 and Path("out.jsonl").read_bytes() == finished

    run_job(model, [*lines, {"prompt": "added later"}])
    run_job(model, output="whole.jsonl")
    assert Path("out.jsonl").read_bytes().startswith(finished)
    assert answers(here / "out.jsonl") == answers(here / "whole.jsonl")
    run_job(model, lines[::-1], resume=False)
    assert run_job(model) == 0


@pytest.mark.parametrize("kind", ["adapter", "json_schema", "images", "messages"])
def test_a_file_that_was_saved_over_stops_a_resume_and_is_no_output(kind, load, checkpoint, here):
    def save(version):
        if kind == "adapter":
            tiny.save_adapter(checkpoint("gemma3"), here / "tuned", seed=version)
        (here / "s.json").write_text(json.dumps({"const": version}))
        tiny.image(version).save("a.png")

    part = {"type": "image_url", "image_url": {"url": "a.png"}}
    line, named = {
        "adapter": ({"prompt": "a", "adapter": "tuned"}, "tuned/adapter_config.json"),
        "json_schema": ({"prompt": "a", "json_schema": "s.json"}, "s.json"),
        "images": ({"prompt": "a", "images": ["a.png"]}, "a.png"),
        "messages": ({"messages": [{"role": "user", "content": [part]}]}, "a.png"),
    }[kind]
    model, flags = load("gemma3"), {key: line[key] for key in line.keys() & {"adapter", "images"}}
    save(1)
    before = Path(named).read_bytes()
    for name in ("in.jsonl", piped([line])):
        with pytest.raises(RblnError, match="is an input"):
            run_job(model, [line], named, resume=False, name=name)
    assert Path(named).read_bytes() == before
    assert run_job(model, [line]) == run_job(model) == 0
    run_job(model, [{"prompt": "a"}], "by_flags.jsonl", **flags)
    save(2)
    with pytest.raises(RblnError, match="of line 1 has changed"):
        run_job(model, [line])
    if flags:
        with pytest.raises(RblnError, match="that a flag gives"):
            run_job(model, [{"prompt": "a"}], "by_flags.jsonl", **flags)


def test_a_running_job_stops_when_its_adapter_is_saved_over(load, checkpoint, here, monkeypatch):
    model, folder = load("llama"), tiny.save_adapter(checkpoint("llama"), here / "tuned")
    run_requests = model.run_requests

    def train_after_each(requests):
        for result in run_requests(requests):
            yield result
            tiny.save_adapter(checkpoint("llama"), folder, seed=2)

    monkeypatch.setattr(model, "run_requests", train_after_each)
    with pytest.raises(RblnError, match="'tuned' was saved over during this job"):
        run_job(model, [{"prompt": "a"}] * 3, adapter="tuned")
    assert len(answers(here / "out.jsonl")) == 1


def test_an_output_of_the_first_release_resumes_with_a_note(load, here, capsys):
    model, lines = load("llama"), [{"prompt": "a"}, {"prompt": "b"}]
    Path("out.jsonl").write_text(old := '{"id": 1, "text": "old"}\n')
    marker = here / ".out.jsonl.unfinished"
    flags = hashlib.sha256(json.dumps(BRIEF).encode()).hexdigest()
    marker.write_text(json.dumps({"artifact": model.artifact.digest, "set of flags": flags}))
    with pytest.raises(RblnError, match="another set of flags"):
        run_job(model, lines, seed=1)
    assert run_job(model) == 0 and not marker.exists()
    assert "no record of what made 1 of the answers" in capsys.readouterr().err
    assert Path("out.jsonl").read_text().startswith(old) and len(answers(here / "out.jsonl")) == 2
    assert run_job(model) == 0 and "no record" not in capsys.readouterr().err
    (here / ".out.jsonl.job").unlink()
    assert run_job(model) == 0 and "no record of what made 2" in capsys.readouterr().err
    with pytest.raises(RblnError, match="differs at line 1"):
        run_job(model, lines[::-1])


def test_a_second_job_on_one_output_is_refused(load, here):
    model = load("llama")
    write_lines([{"prompt": "a"}])
    (here / "link").symlink_to("out.jsonl")
    first = Batch(model.artifact, "in.jsonl", Path("out.jsonl"), BRIEF, True, TerminalProgress())
    for output, resume in (("out.jsonl", True), ("link", False)):
        with pytest.raises(RblnError, match="another job is writing"):
            run_job(model, output=output, resume=resume)
    first.run(model, model.parse(BRIEF))
    assert run_job(model) == 0 and len(answers(here / "out.jsonl")) == 1


def test_a_depth_map_may_not_replace_another_line_s_photo(load, here):
    for name in ("a.png", "b.png"):
        tiny.image().save(name)
    lines = [{"images": "a.png", "output": "b.png"}, {"images": "b.png"}]
    with pytest.raises(RblnError, match="photo of line 2, and line 1 would overwrite"):
        run_job(load("depth_anything"), lines)


def test_an_id_that_json_cannot_hold_fails_its_line(load, here):
    ids = ("1e400", "NaN", '{"a": [-1e999]}', "1e300")
    model = load("llama")
    assert run_job(model, [f'{{"id": {id}, "prompt": "a"}}' for id in ids]) == run_job(model) == 1
    lines = Path("out.jsonl").read_text().splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [(one["id"], "error" in one) for one in records] == [
        *((number, True) for number in (1, 2, 3)),
        (1e300, False),
    ]


@pytest.mark.parametrize(("family", "width"), [("bert", 40), ("clip_vision_projected", 18)])
def test_an_array_whose_lines_all_fail_has_rows_of_nan(family, width, load, here):
    model = load(family)
    assert run_job(model, ["{bad", {"text": [1, 2]}], "out.npy") == 1
    assert np.load("out.npy").shape == (3, width) and np.isnan(np.load("out.npy")).all()
    assert run_job(model, [], "none.npy") == 0 and len(np.load("none.npy")) == 0


def test_each_page_of_a_tiff_has_a_row_even_when_its_line_fails(load, here):
    model, pages = load("clip_vision"), [tiny.image(seed) for seed in range(3)]
    pages[0].save("scan.tif", save_all=True, append_images=pages[1:])
    lines = [{"images": "scan.tif", "adapter": "absent"}, *[{"images": "scan.tif"}] * 2]
    run_job(model, lines, "out.npy")
    whole = np.load("out.npy")
    assert np.isnan(whole[:3]).all() and np.array_equal(whole[6:], model.embed(images=pages))
    np.save("out.npy", whole[:7])
    run_job(model, output="out.npy")
    assert np.array_equal(np.load("out.npy"), whole, equal_nan=True)


@pytest.mark.parametrize(
    ("family", "line", "output"),
    [("llama", {"prompt": "a"}, "out.jsonl"), ("bert", {"text": "a"}, "out.npy")],
)
def test_answers_that_another_command_put_in_the_output_are_refused(
    family, line, output, load, here
):
    model = load(family)
    run_job(model, [dict.fromkeys(line, "something else")], f"other-{output}")
    run_job(model, [line], output)
    assert run_job(model, output=output) == 0
    Path(f"other-{output}").replace(output)
    with pytest.raises(RblnError, match="written over its answer to line 1"):
        run_job(model, output=output)


@pytest.mark.parametrize("kind", ["image", "image_url"])
def test_a_part_s_image_is_found_beside_the_input(kind, here):
    (here / "data").mkdir()
    for path in (here / "a.png", here / "data/a.png"):
        path.touch()
    flat, nested = {"type": kind, kind: "a.png"}, {"type": kind, kind: {"url": "a.png"}}
    resolve_paths({"messages": [{"role": "user", "content": [flat, nested]}]}, Path("data"), ())
    assert flat[kind] == nested[kind]["url"] == "data/a.png"
