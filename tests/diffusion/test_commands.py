import json
import sys

import numpy as np
import pexpect
import pytest
from PIL import Image
from typer.testing import CliRunner

import rbln_cli
from rbln_cli import RblnError, RequestError
from rbln_cli.cli.main import app
from tests.diffusion.pipelines import PROMPT
from tests.loopback_hub import WRITE_TOKEN
from tests.loopback_hub import hub as hub


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_run_writes_a_png_that_can_be_made_again(painter, rbln, here):
    model = painter("sd1")
    flags = ("--negative-prompt", "안개", "--steps", 2, "--guidance-scale", 3, "--json")
    done = rbln("run", model.artifact.path, "-p", PROMPT, "-o", "new/out.png", *flags)
    record, image = json.loads(done.stdout), Image.open("new/out.png")
    assert record == {"output": "new/out.png", "width": 32, "height": 32, "seed": record["seed"]}
    assert "has no safety checker" in done.stderr and "Warning" not in done.stderr
    settings = {"negative_prompt": "안개", "seed": str(record["seed"]), "steps": "2"}
    assert image.text == settings | {"prompt": PROMPT, "guidance_scale": "3.0"}
    assert np.array_equal(image, model.generate_image(**image.text))


def test_a_file_that_is_not_named_replaces_none(painter, here):
    outputs = [painter("sd1").run(prompt="../A cat!", steps=1, seed=3)["output"] for _ in range(2)]
    assert outputs == ["a-cat-3.png", "a-cat-3-2.png"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "needs a prompt"),
        ({"output": "a.jpg"}, "written as PNG"),
        ({"output": "/dev/null/a.png"}, "cannot write"),
        ({"negative_prompt": "caf\udce9", "guidance_scale": 0}, "not valid Unicode"),
        ({"steps": 0}, "steps cannot be 0"),
        ({"steps": 1000}, "PNDMScheduler fails"),
        ({"guidance_scale": float("nan")}, "guidance_scale cannot be"),
        ({"seed": -1}, "leave it out for a random one"),
        ({"adapter": "org/style"}, "must be listed in the recipe"),
        ({"temperature": 1}, "no field 'temperature'"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(fields, cause, painter, here):
    with pytest.raises(RequestError, match=cause):
        painter("sd1").run(**{"prompt": "a"} | fields)
    assert list(here.iterdir()) == []


def test_a_batch_goes_on_past_a_bad_line(painter, here):
    lines = [{"prompt": "a", "output": "a.png"}, {"prompt": "b", "output": "a.png"}, {"seed": 4}]
    (here / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    model = painter("sd1")
    flags = ("--input", "in.jsonl", "-p", "c", "--steps", 1, "--seed", 9)
    with pytest.raises(rbln_cli.RblnError, match="lines 1 and 2 would both write"):
        invoke("run", model.artifact.path, *flags)
    assert "earlier line" in str([*model.run_batch(lines[:2], steps=1)][1])
    lines[1]["output"] = "b.jpg"
    (here / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = map(
        json.loads, invoke("run", model.artifact.path, *flags, status=1).stdout.splitlines()
    )
    first, second, third = records
    assert (first["seed"], third["output"]) == (9, "c-4.png") and "as PNG" in second["error"]
    assert np.array_equal(Image.open("a.png"), model.generate_image("a", steps=1, seed=9))


def test_a_batch_writes_over_no_image(painter, here):
    path, line = painter("sd1").artifact.path, '{"prompt": "a", "steps": 1, "output": "a.png"}\n'
    (here / "in.jsonl").write_text(line)
    invoke("run", path, "--input", "in.jsonl", "-o", "out.jsonl")
    image = (here / "a.png").read_bytes()
    (here / "in.jsonl").write_text(2 * line)
    with pytest.raises(rbln_cli.RblnError, match="would both write"):
        invoke("run", path, "--input", "in.jsonl", "-o", "out.jsonl", "--resume")
    with pytest.raises(rbln_cli.RblnError, match="would not be an image"):
        invoke("run", path, "--input", "in.jsonl", "-o", "a.png")
    assert (here / "a.png").read_bytes() == image


def test_inspect_and_bench(painter, here):
    path = painter("xl").artifact.path
    summary = json.loads(invoke("inspect", path, "--json").stdout)
    names = ["text_encoder", "text_encoder_2", "unet", "vae"]
    assert [module["name"] for module in summary["modules"]] == names
    assert all((path / name / "rbln_config.json").is_file() for name in names)
    assert "50, at a guidance scale of 5" in invoke("inspect", path).stdout
    assert "group_norm" in invoke("inspect", path, "--graph", "unet").stdout

    saved = json.loads(invoke("bench", path, "--steps", "1,2", "--repeats", 1, "--json").stdout)
    assert [result["steps"] for result in saved["results"]] == [1, 2]
    saved["results"][0]["step_ms"] /= 1000
    (here / "old.json").write_text(json.dumps(saved))
    flags = ("--steps", 1, "--baseline", "old.json", "--profile", "trace.json", "--plot", "a.svg")
    result = invoke("bench", path, "--repeats", 1, *flags, status=1)
    assert "step_ms went from" in result.stderr and "Per step" in result.stdout
    for command in (("bench", path, "--depth", 4), ("run", path, "-p", "a", "--file", "old.json")):
        with pytest.raises(RblnError, match="does not suit"):
            invoke(*command)


def test_a_pushed_artifact_paints_the_same(painter, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    model = painter("xl")
    rbln_cli.push(model.artifact.path, "org/xl")
    pulled = rbln_cli.load("hf:org/xl", progress=rbln_cli.Progress())
    assert np.array_equal(*(each.generate_image("a", steps=1, seed=1) for each in (model, pulled)))


@pytest.mark.slow
def test_a_terminal_shows_the_steps_and_ctrl_c_leaves_no_file(painter, here, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    flags = ["-p", "a", "--steps", "999", "-o", "out.png"]
    command = ["-m", "rbln_cli", "run", str(painter("xl", image_size=128).artifact.path), *flags]
    child = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120)
    child.expect(r"\d+ of 999 steps")
    child.sendintr()
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 130 and "Traceback" not in child.before
    assert not (here / "out.png").exists()
