"""The openai client against a real server. The Python API gives the expected answers."""

import base64
import io
import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from PIL import Image

import rbln_cli
from rbln_cli.sampling import SAMPLING_KEYS
from rbln_cli.server import requests
from rbln_cli.server.fields import parse_body
from rbln_cli.server.limits import ApiError
from tests import tiny

LONG = {"max_tokens": 24, "extra_body": {"ignore_eos": True}}
SAME = {"max_new_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(artifact, checkpoint, tmp_path_factory):
    adapter = tiny.save_adapter(checkpoint("gemma3"), tmp_path_factory.mktemp("adapter"))
    return artifact("gemma3", batch_size=3, adapters={"pirate": adapter})


@pytest.fixture(scope="module")
def server(serve, path):
    with serve(path, "--threads", "1") as started:
        yield started


@pytest.fixture(scope="module")
def model(path):
    return rbln_cli.load(path, threads=1)


def shown(image, **more):
    image.save(buffer := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def test_a_chat_with_an_image_is_the_model_s_own_reply(server, model):
    parts = [shown(tiny.image(), detail="auto"), {"type": "text", "text": "What <eos>?"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    expected = model.generate("What <eos>?", images=[tiny.image()], system="Be brief.", **SAME)
    first, again = (server.chat(messages=messages, **LONG) for _ in range(2))
    (choice,) = first.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert first.usage.total_tokens == expected.usage.prompt_tokens + 24
    assert again.usage.prompt_tokens_details.cached_tokens > 0
    assert type(first).model_validate(first.model_dump()).model == server.name


def test_the_base_is_listed_first_and_an_adapter_is_a_model(server, model, path):
    assert [one.id for one in server.client.models.list()] == [path.name, "pirate"]
    assert server.client.models.retrieve("pirate").parent == path.name
    text = server.chat(model="pirate", **LONG).choices[0].message.content
    assert text == model.generate("Hi", adapter="pirate", **SAME).text
    assert text != model.generate("Hi", **SAME).text
    for name in ("pirat", str(path / "adapters/pirate")):
        with pytest.raises(openai.NotFoundError) as caught:
            server.chat(model=name)
        assert caught.value.code == "model_not_found"


def test_a_stream_adds_up_to_the_whole(server, model):
    asked = LONG | {"n": 4, "seed": 5, "temperature": 2, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(**asked)
    *chunks, last = server.chat(**asked, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.completion_tokens == 4 * 24
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens
    for index, choice in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        expected = model.generate("Hi", seed=5 + index, temperature=2, logprobs=2, **SAME)
        assert "".join(c.delta.content for c in own) == choice.message.content == expected.text
        assert own[0].delta.role == "assistant"
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
        entries = [entry for c in own[1:] for entry in c.logprobs.content]
        assert entries == choice.logprobs.content
        assert [(e.logprob, e.top_logprobs[1].logprob) for e in entries] == [
            (e.logprob, e.top[1].logprob) for e in expected.logprobs
        ]


def test_the_openai_package_puts_a_stream_together(server):
    """It needs the choices to first appear in order, though there are more than a batch."""
    asked = LONG | {"n": 5, "seed": 5, "temperature": 2, "logprobs": True}
    asked |= {"model": server.name, "messages": [{"role": "user", "content": "Hi"}]}
    completions, usage = server.client.chat.completions, {"include_usage": True}
    with completions.stream(**asked, stream_options=usage) as stream:
        chunks = [event.chunk.to_dict() for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
    assert [chunk["usage"] for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    for ours, whole in zip(joined.choices, completions.create(**asked).choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert (ours.index, ours.logprobs.content) == (whole.index, whole.logprobs.content)


def test_a_schema_s_description_is_not_dropped_in_silence(server):
    def note(**more):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {}, **more}}
        messages = [{"role": "user", "content": "Hi"}]
        create = server.client.chat.completions.with_raw_response.create
        found = create(model=server.name, messages=messages, max_tokens=1, response_format=form)
        return found.headers.get("rbln-note")

    assert note() is None and "not shown to the model" in note(description="A receipt")


def test_a_name_that_the_template_passes_over_is_noted(server):
    messages = [{"role": "user", "content": "Hi", "name": "Zoë\n"}]
    create = server.client.chat.completions.with_raw_response.create
    found = create(model=server.name, messages=messages, max_tokens=1)
    assert "'name'" in found.headers["rbln-note"]


def test_a_schema_that_crashes_its_compiler_is_only_refused(server):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(4000)}
    chain = {"$ref": "#/$defs/d0", "$defs": links | {"d4000": {"const": 1}}}
    with pytest.raises(openai.BadRequestError, match="nests too deeply"):
        server.chat(response_format=schema(chain))
    assert server.chat(response_format=schema({"const": 1})).choices[0].message.content == "1"


def test_a_body_that_is_slow_to_parse_is_refused_unparsed(server):
    for item, count, cause in (
        (b"{},", 400_001, b"400,000 objects"),
        (b'"",', 2_000_001, b"2,000,000 values"),
        (b"9" * 4000 + b",", 500, b"digits in long numbers"),
    ):
        with server.open(b'{"messages": [%b0]}' % (item * count)) as link:
            assert cause in server.answer(link)[1]


def test_stop_and_both_spellings_of_the_length(server):
    text = server.chat(seed=1, temperature=2, **LONG).choices[0].message.content
    stop = next(letter for letter in text[3:] if letter.isalnum())
    (choice,) = server.chat(seed=1, temperature=2, stop=stop, **LONG).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    reply = server.chat(max_completion_tokens=3, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == 3


def test_completions_take_texts_and_ids(server, model):
    def complete(prompt, **more):
        return server.client.completions.create(model=server.name, prompt=prompt, **LONG | more)

    found = complete(["One", [2, 30, 40]], n=2, logprobs=1)
    expected = [model.generate("One", raw=True, **SAME)] * 2
    expected += [model.generate(prompt_token_ids=[2, 30, 40], **SAME)] * 2
    assert [choice.text for choice in found.choices] == [reply.text for reply in expected]
    assert found.usage.prompt_tokens == expected[0].usage.prompt_tokens + 3
    assert len(found.choices[0].logprobs.tokens) == len(found.choices[0].logprobs.text_offset) == 24
    assert "".join(c.choices[0].text for c in complete("One", stream=True)) == expected[0].text
    assert complete("One", max_tokens=None).usage.completion_tokens == 16


def test_response_format_gives_what_the_client_can_parse(server):
    class Receipt(pydantic.BaseModel):
        shop: str = pydantic.Field(max_length=6)
        paid: bool

    messages = [{"role": "user", "content": "Hi"}]
    found = server.client.chat.completions.parse(
        model=server.name, messages=messages, response_format=Receipt, logprobs=True
    )
    (choice,) = found.choices
    jsonschema.validate(json.loads(choice.message.content), Receipt.model_json_schema())
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelt.decode() == choice.message.content
    (cut,) = server.chat(response_format={"type": "json_object"}, max_tokens=1).choices
    assert (cut.message.content[0], cut.finish_reason) == ("{", "length")


def test_unsupported_parameters_are_accepted_at_neutral_values(server):
    said = server.chat(**LONG).choices[0].message.model_dump()
    turns = [{"role": "user", "content": "Hi"}, said, {"role": "user", "content": "Go on"}]
    idle = {"frequency_penalty": 0, "logit_bias": {}, "user": "me", "stop": [], "tools": None}
    assert server.chat(messages=turns, max_tokens=1, **idle).usage.completion_tokens == 1


def task_request(model, **fields):
    body = json.dumps({"prompt": "a", **fields}).encode()
    (request,) = parse_body([body], requests.CompletionRequest).to_task_requests(model, None)
    return request


def test_every_sampling_setting_is_a_parameter(model):
    assert set(SAMPLING_KEYS) - set(requests.CompletionRequest.__struct_fields__) == {
        "max_new_tokens"
    }
    sampling = task_request(model, max_tokens=3, min_p=0.5, stop="b").sampling
    assert (sampling.max_new_tokens, sampling.min_p, sampling.stop) == (3, 0.5, ("b",))


@pytest.mark.parametrize("key", SAMPLING_KEYS)
def test_a_quoted_number_is_refused_with_its_param(key, model):
    with pytest.raises(ApiError) as caught:
        task_request(model, **{key: [1] if key == "stop" else "1"})
    assert caught.value.param.startswith(key)


def url(text):
    return [{"type": "image_url", "image_url": {"url": text}}]


def schema(given):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": given}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty cannot be"),
        ({"logit_bias": {"99999": 1}}, "outside the model's vocabulary"),
        ({"tools": "tools.json"}, "tools: expected a list"),
        ({"extra_body": {"files": ["a.txt"]}}, "files is not supported"),
        ({"extra_body": {"add_generation_prompt": False}}, "the opposite"),
        ({"extra_body": {"temprature": 1}}, "use 'temperature'"),
        ({"extra_body": {"images": ["a.png"]}}, "images is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"n": 129}, "128"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stream": True, "stream_options": {"other": 1}}, "stream_options.other"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content: it is missing"),
        ({"messages": [{"role": "user", "content": "a", "nam": "b"}]}, "messages[0].nam"),
        ({"messages": [{"role": "user", "content": ""}] * 10_001}, "10000"),
        ({"content": "word " * 300}, "max_seq_len is 256"),
        ({"content": url("http://127.0.0.1:1/a.png")}, "fetches no URL"),
        ({"content": url(__file__)}, "reads no file"),
        ({"content": [{"type": "image", "path": __file__}]}, "'text' or 'image_url'"),
        ({"content": url("data:image/png;base64,AAAA")}, "not an image"),
        ({"content": url("data:,") * 17}, "limit of 16"),
        ({"content": [shown(Image.new("1", (12_000, 12_000)))]}, "128,000,000 pixels"),
        ({"response_format": schema(__file__)}, "json_schema.schema"),
        ({"response_format": schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_openai_s_error(server, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(**fields)
    assert cause in caught.value.body["message"] and caught.value.type == "invalid_request_error"
    assert list(caught.value.body) == ["message", "type", "param", "code"]


def test_other_mistakes_have_their_statuses(server):
    for sent, status in (
        ({"body": b"{not json"}, b"400"),
        ({"body": b"[" * 100_000}, b"400"),
        ({"body": b"{", "length": 65 << 20}, b"413"),
        ({"body": {}, "path": "/v1/images"}, b"404"),
        ({"body": {}, "path": "/v1/models"}, b"405"),
        ({"body": {"input": "a"}, "path": "/v1/embeddings"}, b"400"),
    ):
        with server.open(**sent) as link:
            assert link.recv(12).endswith(status)


def test_a_body_that_is_too_large_gets_413(server):
    with pytest.raises(openai.APIStatusError, match="64 MB") as caught:
        server.chat("a" * (65 << 20))
    assert caught.value.status_code == 413


def test_embeddings(serve, artifact, load):
    texts = [f"text number {number}" for number in range(40)]
    expected = (model := load("bert")).embed(texts)
    with serve(artifact("bert"), "--model-name", "org/mine") as server:
        create = server.client.embeddings.create
        for more in ({}, {"encoding_format": "float", "dimensions": expected.shape[1]}):
            found = create(model="org/mine", input=texts, **more)
            assert np.array_equal(np.float32([row.embedding for row in found.data]), expected)
        ids = model.tokenize(texts[0])
        found = create(model="org/mine", input=ids)
        assert found.data[0].embedding == expected[0].tolist()
        assert found.usage.prompt_tokens == len(ids)
        for fields in ({"input": "a", "dimensions": 999}, {"input": []}, {"input": "a " * 999}):
            with pytest.raises(openai.BadRequestError):
                create(model="org/mine", **fields)
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            server.chat()
