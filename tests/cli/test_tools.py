"""Tools and thinking in `run` and in a chat."""

import json

import pytest

import rbln_cli
from rbln_cli import RequestError
from rbln_cli.cli.common.repl import Repl
from rbln_cli.engine.sampler import Sampler
from tests import tool_models
from tests.tool_models import TOOLS

SETTINGS = {"tool_choice": "get_weather", "think": False, "temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def path(artifact, tmp_path_factory):
    folder = tool_models.save("hermes", tmp_path_factory.mktemp("agent"))
    return artifact(folder, max_seq_len=4096, prefill_chunk_size=256)


def test_run_prints_a_call_as_a_line_or_in_its_record(path, rbln, here):
    (here / "tools.json").write_text(json.dumps(TOOLS), "utf-16")
    (call,) = rbln_cli.load(path).generate("Go", tools=TOOLS, **SETTINGS).tool_calls
    flags = ["--tools", "tools.json", "--tool-choice", "get_weather", "--no-think"]
    command = ["run", path, "-p", "Go", *flags, "--temperature", 1, "--seed", 1]
    arguments = json.loads(call.function.arguments)
    assert json.loads(rbln(*command).stdout) == {"name": "get_weather", "arguments": arguments}
    record = json.loads(rbln(*command, "--json").stdout)
    assert record["finish_reason"] == "tool_calls"
    function = {"name": "get_weather", "arguments": call.function.arguments}
    assert record["tool_calls"][0] | {"id": ""} == {
        "id": "",
        "type": "function",
        "function": function,
    }
    assert "overwritten" in rbln(*command, "-o", "tools.json", status=2).stderr


def test_a_chat_takes_results_and_is_saved_whole(path, here):
    model = rbln_cli.load(path)
    session = Repl(chat := model.chat(tools=TOOLS, max_new_tokens=90, **SETTINGS), [])
    session.handle("Go")
    assert session._prompt() == "Result of get_weather: "
    with pytest.raises(RequestError, match="send_results"):
        chat.send("And?")
    chat.save("open.json")
    session.handle("3 degrees")
    session.handle("/retry")
    assert [message.role for message in chat.messages] == ["user", "assistant", "tool", "assistant"]
    (other := model.chat()).load("open.json")
    assert other.send_results("3 degrees").token_ids == session.last.token_ids
    assert json.loads((here / "open.json").read_text())["format_version"] == 2


def test_a_chat_shows_thinking_on_stderr_and_the_answer_on_stdout(path, capsys, monkeypatch):
    model = rbln_cli.load(path)
    ids = iter(model.prompts.tokenizer.encode("<think>\nHm.</think>\n\nYes.<|im_end|>", False))
    monkeypatch.setattr(Sampler, "sample", lambda *_: next(ids))
    capsys.readouterr()
    Repl(chat := model.chat(), []).handle("Go")
    assert tuple(capsys.readouterr()) == ("Yes.\n\n", "Hm.\n\n")
    assert chat.messages[1].fields == {"reasoning_content": "Hm."}
