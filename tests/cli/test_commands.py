import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from tests import tiny

COMMAND = [sys.executable, "-m", "rbln_cli"]
SHORT = ["--max-new-tokens", "8", "--ignore-eos"]


def test_the_version_is_the_package_s(rbln):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert rbln("--version").stdout == f"rbln {project['version']}\n"


def test_the_shell_completes_commands_and_recipes(rbln, here):
    for words, expected in (("rbln co", "compile"), ("rbln compile llav", "llava-next.yaml")):
        env = {
            "_RBLN_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        assert rbln(env=os.environ | env).stdout.split() == [expected]


def test_compile_then_inspect_and_run_with_no_ref(recipe, artifact, rbln, here):
    assert "rbln compile" in rbln("run", "-p", "Hi", status=2).stderr
    done = rbln(
        "compile", recipe("gemma3"), "-o", "my model", "--set", "batch_size=2", "--target", "cpu"
    )
    assert done.stdout.startswith("Compiled my model (target cpu")
    shown = rbln("inspect")
    assert "my model" in shown.stderr
    assert all(
        word in shown.stdout for word in ("vision_tower", "decoder_batch_2", "window 8", "total")
    )
    record = json.loads(rbln("inspect", "--json").stdout)
    assert (record["target"], record["task"], record["adapters"]) == ("cpu", "chat", [])
    assert record["config"] == json.loads(Path("my model/rbln_config.json").read_text())
    assert (
        len(record["graphs"]) == 4
        and record["memory"]["total_bytes"] > record["memory"]["weights_bytes"]
    )
    assert rbln("inspect", "--graph", "prefill").stdout.count("paged_attention") == 3
    assert "did you mean 'prefill'" in rbln("inspect", "--graph", "prefil", status=2).stderr

    tiny.image().save("a.png")
    reply = rbln("run", "--image", "a.png", *SHORT)
    for stream in (done.stdout, done.stderr, reply.stdout, reply.stderr):
        assert "\x1b" not in stream and "\r" not in stream
    other = os.environ | {"RBLN_ARTIFACT": str(artifact("llama"))}
    assert "LlamaForCausalLM" in rbln("inspect", env=other).stdout


def test_run_json_has_the_promised_fields(artifact, rbln):
    record = json.loads(
        rbln("run", artifact("llama"), "-p", "Hi", "--json", "--logprobs", 2, *SHORT).stdout
    )
    assert list(record) == ["text", "token_ids", "finish_reason", "usage", "timings", "logprobs"]
    assert list(record["usage"]) == [
        "prompt_tokens",
        "image_tokens",
        "cached_tokens",
        "completion_tokens",
    ]
    assert list(record["timings"]) == ["vision_ms", "ttft_ms", "decode_tokens_per_s"]
    first = record["logprobs"][0]
    assert list(first["top"][1]) == ["token_id", "token", "logprob"]
    assert first["logprob"] == first["top"][0]["logprob"] < 0


def test_the_prompt_may_be_standard_input(artifact, rbln, here):
    show = ("run", artifact("gemma3"), "--show-prompt")
    assert (
        rbln(*show, input="Héllo\r\n".encode("utf-16")).stdout == rbln(*show, "-p", "Héllo").stdout
    )
    tiny.image().save("a.png")
    assert "Describe this image." in rbln(*show, "--image", "a.png").stdout
    assert "no prompt" in rbln(*show, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", "Hi", "--image", "absent.png"], "absent.png"),
        (["-p", "word " * 300], "max_seq_len is 256"),
        (["-p", "Hi", "--temperature", "-1"], "temperature"),
        (["-p", "Hi", "--threads", "0"], "threads"),
        (["-p", "Hi", "--adapter", "absent"], "absent"),
        (["--input", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_mistake_exits_2_and_prints_no_result(flags, cause, artifact, rbln):
    done = rbln("run", artifact("gemma3"), *flags, status=2)
    assert cause in done.stderr and done.stdout == ""


def test_run_imports_neither_torch_nor_transformers(recipe, checkpoint, rbln, here):
    import rbln_cli

    path = recipe("gemma3", adapters={"a": tiny.save_adapter(checkpoint("gemma3"), here / "a")})
    rbln_cli.compile(path)
    tiny.image().save("a.png")
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    log = rbln("run", path, "--image", "a.png", "--adapter", "a", *SHORT, env=env).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "transformers", "huggingface_hub"}


def test_every_instruction_set_can_be_forced(artifact, rbln):
    flags = ("run", artifact("llama"), "-p", "Hi", *SHORT)
    assert rbln(*flags, env=os.environ | {"RBLN_CPU_ISA": "plain"}).stdout == rbln(*flags).stdout
    assert "plain" in rbln(*flags, env=os.environ | {"RBLN_CPU_ISA": "sse9"}, status=2).stderr


def test_it_ignores_an_open_stdin_and_stops_quietly_when_its_reader_goes(artifact):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    for closed, status in ((False, 0), (True, 141)):
        with subprocess.Popen(
            [*COMMAND, "run", artifact("llama"), "-p", "Hi", *SHORT], **pipes
        ) as process:
            if closed:
                process.stdout.close()
            assert process.wait(60) == status and b"Error" not in process.stderr.read()


def test_a_batch_keeps_order_and_reports_bad_lines(artifact, load, rbln, here):
    (here / "set").mkdir()
    tiny.image().save("set/a.png")
    lines = [
        json.dumps({"id": "long", "prompt": "One", "max_new_tokens": "30"}),
        "{not json",
        "",
        json.dumps({"id": 7, "prompt": "Two", "images": ["a.png"]}),
        json.dumps({"id": "lost", "prompt": "Three", "images": ["absent.png"]}),
        json.dumps(
            {"messages": [{"role": "user", "content": "Four"}], "temperature": 1, "seed": 3}
        ),
        "[1]",
        json.dumps({"prompt_token_ids": [20, 30]}),
    ]
    Path("set/in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    flags = ("run", artifact("gemma3", batch_size=3), "--input", "set/in.jsonl", *SHORT)
    done = rbln(*flags, "-o", "out.jsonl", status=1)
    records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [record["id"] for record in records] == ["long", 2, 7, "lost", 6, 7, 8]
    assert [len(record.get("token_ids", ())) for record in records] == [30, 0, 8, 0, 8, 0, 8]
    assert list(records[3]) == ["id", "error"] and "absent.png" in records[3]["error"]
    alone = load("gemma3").generate("Two", images=[tiny.image()], max_new_tokens=8, ignore_eos=True)
    assert records[2]["token_ids"] == alone.token_ids and records[-1]["usage"]["prompt_tokens"] == 2
    assert done.stdout == "" and "4 of 7" in done.stderr
    assert "overwritten" in rbln(*flags, "-o", "set/in.jsonl", status=2).stderr


def test_a_batch_on_a_pipe_answers_each_line_as_it_comes_and_ctrl_c_exits_130(artifact):
    command = [*COMMAND, "run", artifact("llama", batch_size=3), "--input", "-", *SHORT]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        for number in (1, 2):
            print(json.dumps({"prompt": "Hi"}), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == number
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_ctrl_c_ends_a_command_that_is_stuck_in_native_code():
    stuck = "lambda **_: print(flush=True) or sum(itertools.repeat(0))"  # and holds the GIL
    script = f"import itertools; from rbln_cli.cli import main; main.app = {stuck}; main.main()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(60) == 130
        finally:
            process.kill()
