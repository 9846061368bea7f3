"""Every way in fills the same request, and every task's record is whole."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import transformers
import typer.main

import rbln_cli
from rbln_cli import RequestError
from rbln_cli.cli.main import app
from rbln_cli.sampling import SETTING_TYPES
from rbln_cli.tasks import TASK_NAMES, find_task
from rbln_cli.tasks.base.request import TaskRequest, parse_request

PROGRAM = """
import rbln_cli

with rbln_cli.load() as model:
    reveal_type(model.generate("Hi", temperature=0.5).usage.prompt_tokens)
    reveal_type(model.fill_mask("a [MASK]")[0]["score"])
    reveal_type(model.summarize("a", num_beams=2).text)
    model.generate("Hi", temprature=0.5)
    model.generat("Hi")
retriever: rbln_cli.Retriever = rbln_cli.load()
reveal_type(retriever.embed("a").append)
rbln_cli.lod()
"""


def test_a_request_is_typed_and_frozen():
    request = parse_request({"text": "a", "top_k": "3", "stop": "b", "adapter": 2024})
    assert (request.text, request.adapter) == (("a",), "2024")
    assert (request.sampling.top_k, request.sampling.stop) == (3, ("b",))
    with pytest.raises(dataclasses.FrozenInstanceError):
        request.prompt = "b"
    with pytest.raises(RequestError, match="top_k cannot be -1"):
        parse_request({"top_k": -1})


def test_a_null_unsets_a_default_for_a_chat_and_keeps_it_for_an_encoder(load):
    defaults = parse_request({"system": "a", "seed": 1, "top_k": 2, "truncate": True})
    request = load("llama").parse({"system": None, "seed": None}, defaults)
    assert (request.system, request.sampling.seed, request.sampling.top_k) == (None, None, 2)
    assert load("bert").parse({"text": "a", "truncate": None}, defaults).truncate


def test_every_sampling_setting_is_a_flag():
    flags = {flag.opts[0] for flag in typer.main.get_command(app).commands["run"].params}
    assert {f"--{key.replace('_', '-')}" for key in SETTING_TYPES} <= flags


@pytest.mark.parametrize("name", TASK_NAMES)
def test_a_task_s_record_names_things_that_exist(name):
    task = find_task(name)
    assert task.name == name and callable(getattr(task.model_class, task.method))
    assert getattr(rbln_cli, task.model_class.__name__) is task.model_class
    assert hasattr(diffusers if name == "text-to-image" else transformers, task.auto_class)
    assert set(task.fields) <= {*SETTING_TYPES, *TaskRequest.__annotations__}


@pytest.mark.slow
def test_mypy_follows_load(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", program]
    root = Path(__file__).parents[2]
    report = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    lines = [line for line in report.splitlines() if "program.py:" in line]
    revealed = [line.replace("builtins.", "").split('"')[1] for line in lines if "Revealed" in line]
    assert revealed[:3] == ["int", "float", "str"] and revealed[3].startswith("def (")
    assert [line.split(":")[1] for line in lines if ": error" in line] == ["8", "9", "12"]
