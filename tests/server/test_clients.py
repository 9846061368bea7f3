"""Real clients, each with its defaults, against a real server that has three models."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import torch

import rbln_cli
from tests import tiny, tool_models
from tests.tool_models import TOOLS

ASKED = [{"role": "user", "content": "Is it cold?"}]
SAMPLED = {"temperature": 1, "seed": 3}
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


@pytest.fixture(scope="module")
def paths(artifact, tmp_path_factory):
    agent = tool_models.save("hermes", tmp_path_factory.mktemp("agent"))
    return {
        "agent": artifact(agent, max_seq_len=4096, prefill_chunk_size=256, batch_size=2),
        "plain": artifact("llama", batch_size=3),
        "embedder": artifact("bert"),
    }


@pytest.fixture(scope="module")
def server(serve, paths):
    names = [word for name in paths for word in ("--model-name", name)]
    with serve(*paths.values(), *names, "--threads", "1") as started:
        yield started


def test_each_name_gives_its_own_model_s_answers_under_load(server, paths):
    assert [model.id for model in server.client.models.list()] == list(paths)
    models = {name: rbln_cli.load(path, threads=1) for name, path in paths.items()}

    def is_right(job):
        name, seed = job
        if name == "embedder":
            found = server.client.embeddings.create(model=name, input=f"a {seed}").data[0]
            return np.array_equal(found.embedding, models[name].embed(f"a {seed}")[0])
        found = server.chat(model=name, temperature=1, seed=seed, max_tokens=30).choices[0]
        expected = models[name].generate("Hi", temperature=1, seed=seed, max_new_tokens=30)
        return found.message.content == expected.text

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_right, [(name, seed) for seed in range(4) for name in paths]))
    with pytest.raises(openai.BadRequestError, match="gives embeddings"):
        server.chat(model="embedder")
    with pytest.raises(openai.BadRequestError, match="gives text"):
        server.client.embeddings.create(model="plain", input="a")


def test_a_model_answers_to_its_checkpoint_s_name_too(server, checkpoint):
    assert server.chat(model=str(checkpoint("llama")), max_tokens=1).model == "plain"


def test_two_models_cannot_share_a_name(paths, rbln):
    done = rbln("serve", paths["plain"], paths["plain"], "--port", 0, status=2)
    assert "another model is called" in done.stderr and "--model-name" in done.stderr


def test_a_call_is_the_same_whole_and_streamed_and_its_result_goes_back(server):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    fields = {"model": "agent", "tools": TOOLS, **SAMPLED, **NO_THINKING}
    completions = server.client.chat.completions
    whole = completions.create(messages=ASKED, tool_choice=choice, **fields).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert 1 <= json.loads(call.function.arguments)["days"] <= 7
    with completions.stream(
        messages=ASKED, tool_choice=choice, **fields | {"tools": [strict_weather()]}
    ) as stream:
        parsed = stream.get_final_completion().choices[0].message
    assert parsed.tool_calls[0].function.parsed_arguments.unit in "CF"
    chunks = list(completions.create(messages=ASKED, tool_choice=choice, stream=True, **fields))
    (delta,) = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    assert (delta.index, delta.function.arguments) == (0, call.function.arguments)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    for message in (whole.message, parsed, whole.message.model_dump()):
        result = {"role": "tool", "tool_call_id": call.id, "content": "3 degrees"}
        answer = completions.create(messages=[*ASKED, message, result], max_tokens=3, **fields)
        assert answer.usage.completion_tokens == 3


def strict_weather():
    class Weather(pydantic.BaseModel):
        unit: str = pydantic.Field(pattern="^[CF]$")

    return openai.pydantic_function_tool(Weather, name="get_weather")


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_runs_a_whole_tool_loop(streaming, server, paths):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langchain_openai import ChatOpenAI

    @tool
    def negate(value: bool) -> str:
        """Gives the opposite."""
        return str(not value)

    chat = ChatOpenAI(model="agent", base_url=f"{server.url}/v1", api_key="k", streaming=streaming)
    messages = [HumanMessage("Negate it.")]
    messages.append(chat.bind_tools([negate], tool_choice="negate", **NO_THINKING).invoke(messages))
    (call,) = messages[-1].tool_calls
    messages.append(negate.invoke(call))
    assert messages[-1].content == str(not call["args"]["value"])
    answer = chat.bind_tools([negate], max_tokens=9, temperature=0).invoke(messages)
    function = {"name": "negate", "arguments": call["args"]}
    calls = [{"id": call["id"], "type": "function", "function": function}]
    same = [
        {"role": "user", "content": "Negate it."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": messages[-1].content, "tool_call_id": call["id"]},
    ]
    tools = [convert_to_openai_tool(negate)]
    expected = rbln_cli.load(paths["agent"]).generate(messages=same, tools=tools, max_new_tokens=9)
    assert answer.content == expected.text


def test_thinking_is_apart_only_for_a_request_that_asks(server):
    unfinished = [*ASKED, {"role": "assistant", "content": "<think>So"}]
    fields = {"model": "agent", "messages": unfinished, "max_tokens": 12, **SAMPLED}
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    create = server.client.chat.completions.create
    plain = create(**fields, extra_body=going_on).choices[0].message
    apart = create(**fields, reasoning_effort="low", extra_body=going_on).choices[0].message
    assert not hasattr(plain, "reasoning_content")
    assert (apart.reasoning_content, apart.content) == (plain.content.lstrip(), "")
    chunks = create(**fields, reasoning_effort="low", stream=True, extra_body=going_on)
    deltas = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks]
    assert "".join(deltas) == apart.reasoning_content


def test_what_cannot_change_an_answer_is_accepted_and_unused_tools_are_logged(serve, paths):
    with serve(paths["plain"], "--threads", "1") as server:
        expected = server.chat(max_tokens=5).choices[0].message.content
        labels = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "safety_identifier": "s"}
        assert (
            server.chat(max_tokens=5, tools=TOOLS, **labels).choices[0].message.content == expected
        )
        silent = [*ASKED, {"role": "assistant", "content": None, "name": "a"}, *ASKED]
        assert server.chat(messages=silent, max_tokens=1).choices
        server.process.terminate()
        assert "template has no tools" in server.process.stderr.read()


def test_echo_gives_the_prompt_s_logprobs_as_transformers_does(server, reference):
    ids = tiny.token_ids(40)
    with torch.inference_mode():
        theirs = reference("llama")(torch.tensor([ids])).logits[0].log_softmax(1)
    create = server.client.completions.create
    for new in (0, 1, 0):  # the last would hit the prefix cache
        done = create(model="plain", prompt=ids, echo=True, logprobs=2, max_tokens=new)
        found = done.choices[0].logprobs
        assert len(found.tokens) == 40 + new == done.usage.total_tokens
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
        expected = theirs[range(39), ids[1:]].tolist()
        assert found.token_logprobs[1:40] == pytest.approx(expected, abs=1e-3)
    fields = {"model": "plain", "prompt": "The tide é", "max_tokens": 4, "temperature": 0}
    echoed = create(**fields, echo=True, logprobs=0).choices[0]
    assert echoed.text == "The tide é" + create(**fields).choices[0].text
    assert echoed.logprobs.text_offset[-4] == len("The tide é")
    chunks = create(**fields, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == echoed.text


_TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}}}
test_split: test
doc_to_text: "{{{{question}}}}"
"""
_KINDS = {
    "choose": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: answer",
    "roll": 'output_type: loglikelihood_rolling\ndoc_to_target: "{{question}}"',
}


@pytest.mark.slow
def test_lm_eval_s_scores_equal_its_hf_back_end_s(server, checkpoint, here):
    words = ["tide", "moon", "salt", "wave", "shore", "wind"]
    with (here / "data.jsonl").open("w") as file:
        for n, word in enumerate(words * 2):
            choices = [words[(n + step) % 6] for step in range(3)]
            item = {"question": f"What follows the {word}, {n} times?", "choices": choices}
            print(json.dumps(item | {"answer": n % 3}), file=file)
    for name, kind in _KINDS.items():
        (here / f"{name}.yaml").write_text(_TASK.format(name=name, data=here / "data.jsonl") + kind)

    def scores(backend, arguments):
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
        command += ["--tasks", "choose,roll", "--include_path", ".", "--device", "cpu"]
        done = subprocess.run([*command, "--output_path", backend], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        (path,) = (here / backend).rglob("results*.json")
        results = json.loads(path.read_text())["results"].values()
        return {
            key: value
            for task in results
            for key, value in task.items()
            if "," in key and "stderr" not in key
        }

    folder, url = checkpoint("llama"), f"{server.url}/v1/completions"
    ours = scores("local-completions", f"model=plain,tokenizer={folder},base_url={url}")
    theirs = scores("hf", f"pretrained={folder},dtype=float32")
    assert {"acc,none", "bits_per_byte,none"} <= ours.keys()
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_langchain_knows_a_prompt_that_is_too_long(server):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model="plain", base_url=f"{server.url}/v1", api_key="key").invoke("a " * 999)


def test_a_stream_is_kept_alive_during_a_call_and_its_failure_is_counted(serve, paths):
    twice = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2}
    schema = {"type": "object", "properties": {"a": twice | {"uniqueItems": True}}}
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": schema | {"required": ["a"]}},
    }
    body = {"messages": ASKED, "tools": [tool], "tool_choice": "required", "stream": True}
    first = "from rbln_cli.server import service; service.SILENCE_SECONDS = 0"
    with serve(paths["agent"], first=first) as server:
        _, events = server.answer(server.open(body | NO_THINKING["extra_body"]))
        assert b": generating\n\n" in events and b'data: {"error"' in events
        server.wait_for(failed_streams_total=1)
