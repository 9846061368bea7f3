"""Random weights say anything, so whatever validates does so by the constraint alone."""

import functools
import json
import multiprocessing
import os
import random

import jsonschema
import numpy as np
import pytest

from rbln_cli import RequestError
from rbln_cli.engine import grammar
from tests import vocabularies

WORD = {"type": "string", "maxLength": 5}
RECEIPT = {
    "type": "object",
    "properties": {
        "café": WORD,
        "kind": {"enum": ["cash", "カード", None]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "day": {"type": "string", "format": "date"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/count"}, "maxItems": 3},
    },
    "required": ["café", "kind", "code", "day", "items"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer", "minimum": -3, "maximum": 40}},
}


@pytest.mark.parametrize("family", ["gemma3", "llama"])
@pytest.mark.parametrize("schema", [RECEIPT, WORD, RECEIPT["$defs"]["count"]])
def test_every_reply_validates(family, schema, load):
    model = load(family, batch_size=3)
    requests = [{"prompt": "Hi", "seed": seed, "temperature": seed} for seed in range(8)]
    for reply in model.generate_batch(requests, json_schema=schema, top_k=0, top_p=0.99):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)


def test_a_bare_value_may_start_with_the_space_that_the_model_wants(load):
    model = load("llama")
    space, six = model.prompts.tokenizer.encode(" 6", False)
    asked = {"json_schema": {"enum": [6]}, "temperature": 0, "logit_bias": {space: 100}}
    reply = model.generate("Hi", **asked)
    assert reply.token_ids[:2] == [space, six] and reply.text == "6"
    assert model.generate("Hi", raw=True, **asked).text == "6"


def test_speculation_and_the_recipe_s_stop_change_nothing(load):
    asked = {"json_schema": RECEIPT, "seed": 1, "temperature": 1}
    expected = load("llama").generate("Hi", **asked)
    other = load("llama", generation={"stop": [","], "ignore_eos": True, "speculate": True})
    assert other.generate("Hi", **asked).token_ids == expected.token_ids
    exact = other.generate("Hi", max_new_tokens=len(expected.token_ids), **asked)
    assert exact.finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": {"not": {"type": "string"}}}, "not supported"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "format": "shoe"}}, "shoe"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "not supported"),
        ({"json_schema": {"$ref": "#/absent"}}, "absent"),
        ({"json_schema": {"type": "strng"}}, "strng"),
        ({"json_schema": {"const": "a" * 1_000_000}}, "limit"),
        ({"json_schema": [1]}, "in braces"),
        ({"json_schema": "absent.json"}, "cannot read absent.json"),
        ({"json_schema": WORD, "stop": "a"}, "drop stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_could_not_be_enforced_is_refused(fields, cause, model):
    with pytest.raises(RequestError, match=cause):
        model.generate("Hi", **fields)


def test_the_flag_and_a_batch_line_take_a_file(artifact, rbln, here):
    (here / "my set").mkdir()
    text = json.dumps({"const": {"é": "\x9b31m"}}, ensure_ascii=False, indent=1)
    (schema := here / "my set/schéma.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    flags = ("run", artifact("llama"), "-p", "Hi", "--json-schema", schema)
    assert rbln(*flags).stdout == '{"é": "\\u009b31m"}\n'
    latin = os.environ | {"PYTHONIOENCODING": "latin-1"}
    assert rbln(*flags, env=latin).stdout == '{"\\u00e9": "\\u009b31m"}\n'
    assert "JSON is not whole" in rbln(*flags, "--max-new-tokens", 2).stderr
    lines = [{"prompt": "Hi", "json_schema": one} for one in (schema.name, {"const": 7})]
    (batch := here / "my set/in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = map(json.loads, rbln(*flags[:2], "--input", batch).stdout.splitlines())
    assert [json.loads(record["text"]) for record in records] == [{"é": "\x9b31m"}, 7]


def test_a_quoted_bound_is_a_number_and_quoted_data_stays_text(load):
    parts = {
        "const": {"type": "integer", "minimum": "7", "maximum": "7"},
        "b": {"const": {"minimum": "1"}},
    }
    schema = {
        "type": "object",
        "properties": parts,
        "required": [*parts],
        "additionalProperties": False,
    }
    reply = load("llama").generate("Hi", json_schema=schema)
    assert json.loads(reply.text) == {"const": 7, "b": {"minimum": "1"}}


@pytest.fixture(scope="module")
def model(load):
    return load("llama", batch_size=3)


def replies(model, schema, count=6, **more):
    requests = [{"prompt": "Hi", "seed": seed} for seed in range(count)]
    settings = {"temperature": 50, "top_k": 0, "max_new_tokens": 120} | more
    return list(model.generate_batch(requests, json_schema=schema, **settings))


def allows(model, schema, text):
    """Whether the masks let this be a whole reply, fed a character at a time."""
    constraint, tokenizer = model.constraint(schema), model.prompts.tokenizer
    ids = [id for character in text for id in tokenizer.encode_plain(character)]
    for id in [*ids, model.rules.end_ids[0]]:
        if constraint.apply_mask(np.zeros(tokenizer.size, np.float32))[id] < 0:
            return False
        if constraint.accept_token(id):
            return id in (ids[-1], model.rules.end_ids[0])
    return False


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", "0.5"], ["0", "0.0", "0.51"]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, ["0.25"], ["0"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.01"], ["0", "-0", "-0.0"]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.9", "0.999"], ["0", "1", "1.0"]),
        ({"exclusiveMinimum": 2, "maximum": 2.5}, ["2.01"], ["2", "2." + "0" * 20 + "1"]),
        ({"multipleOf": 0.01, "minimum": 0, "maximum": 1}, ["0.07"], ["0.071"]),
    ],
)
def test_a_bound_is_enforced_exactly(bounds, good, bad, model):
    schema = {"type": "number"} | bounds
    assert [text for text in good + bad if allows(model, schema, text)] == good


def test_a_repeated_key_does_not_count_twice(model):
    schema = {"type": "object", "minProperties": 2}
    assert allows(model, schema, '{"a": {"a": "a"}, "a\\"": ["a", "a"]}')
    assert not allows(model, schema, '{"a": 1, "a": 2}')
    assert not allows(model, schema, '{"": [{}], "": 2}')


def seeded_schema(draw, depth=0):
    kind = draw.choice(["number", "number", "integer", "string", "array", "object"][: 6 - depth])
    if kind in ("number", "integer"):
        low = draw.choice([-10, -1, -0.5, 0, 0, 0.05, 1, 2.25, 99])
        high = low + draw.choice([0.01, 0.5, 1, 10][2 * (kind == "integer") :]) * 1.5
        ends = (draw.choice([f"m{end}imum", f"exclusiveM{end}imum"]) for end in ("in", "ax"))
        return {"type": kind} | dict(zip(ends, (low, high), strict=True))
    if kind == "string":
        return WORD | draw.choice([{"minLength": 2}, {"pattern": "^(a|b+)$"}, {"enum": ["x", 1]}])
    inner = seeded_schema(draw, 2)
    if kind == "array":
        return {"type": kind, "items": inner, "minItems": 1, "maxItems": 2}
    keys = {"patternProperties": {"^(a|bc|def)$": inner}, "additionalProperties": False}
    return {"type": kind, "minProperties": 2, "maxProperties": 3} | keys


@pytest.mark.parametrize("seed", range(30))
def test_replies_to_seeded_schemas_validate(seed, model):
    schema = seeded_schema(random.Random(seed))
    found = replies(model, schema, 3)
    assert not [reply for reply in found if isinstance(reply, RequestError)], schema
    stopped = [reply for reply in found if reply.finish_reason == "stop"]
    assert stopped
    for reply in stopped:
        jsonschema.validate(json.loads(reply.text), schema)


def test_a_reply_that_llguidance_lets_through_wrongly_is_an_error(model):
    """It reads a bound as a float, which has no room for the last digit of this one."""
    exact = {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}
    (reply,) = replies(model, exact, 1)
    assert isinstance(reply, RequestError) and "less than the minimum" in str(reply)


@pytest.mark.parametrize("family", ["gemma3", "llama"])
def test_an_added_token_that_is_not_special_is_text(family, own_checkpoint, load):
    path = own_checkpoint(family) / "tokenizer.json"
    definition = json.loads(path.read_text())
    tag = next(t for t in definition["added_tokens"] if t["content"] in ("<mask>", "<global-img>"))
    definition["model"]["vocab"]["<table>"] = definition["model"]["vocab"].pop(tag["content"])
    tag |= {"content": "<table>", "special": False}
    path.write_text(json.dumps(definition))
    model = load(path.parent)
    reply = model.generate("Hi", json_schema={"const": "<table>"})
    assert (reply.text, reply.finish_reason) == ('"<table>"', "stop")
    assert tag["id"] in reply.token_ids
    inside = model.constraint({"type": "string"})
    inside.accept_token(*model.prompts.tokenizer.encode_plain('"'))
    scores = inside.apply_mask(np.zeros(model.prompts.tokenizer.size, np.float32))
    special = model.prompts.tokenizer.special
    assert scores[tag["id"]] == 0 and not any(scores[id] == 0 for id in special if id < len(scores))
    spelled = special[model.rules.end_ids[0]]
    assert model.generate("Hi", json_schema={"const": spelled}).text == f'"{spelled}"'


def test_a_schema_that_is_too_costly_is_refused_and_harms_no_other(model, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.3)
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(4000)}
    deep = functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})
    for schema in (
        {"$ref": "#/$defs/d0", "$defs": links | {"d4000": {"const": 1}}},
        {"type": "string", "pattern": f"^{'a?' * 30_000}$"},
        {"enum": [{"a": number} for number in range(30_000)]},
        deep,
    ):
        with pytest.raises(RequestError, match="nests too deeply"):
            model.generate("Hi", json_schema=schema)
    assert model.generate("Hi", json_schema={"const": 12}).text == "12"


def test_a_slow_mask_delays_only_its_own_reply_and_changes_nothing(model, monkeypatch):
    asked = {"prompt": "Hi", "json_schema": RECEIPT, "seed": 1, "temperature": 1, "speculate": True}
    expected = model.generate(**asked).token_ids
    wait, draw = grammar.Constraint.wait, random.Random(0)
    monkeypatch.setattr(grammar.Constraint, "wait", lambda *_: False)
    model.submit(slow := model.prepare(model.parse(asked)))
    assert len(model.generate("Bye", max_new_tokens=9, ignore_eos=True).token_ids) == 9
    assert not slow.token_ids
    monkeypatch.setattr(grammar.Constraint, "wait", lambda *a: draw.random() < 0.5 and wait(*a))
    model.finish(slow)
    assert slow.token_ids == expected


def test_added_tokens_count_as_what_they_decode_to_and_an_end_token_only_ends():
    tokenizer = vocabularies.gemma_tokenizer()
    tokenizer.add_tokens(["▁▁▁", "<|end|>"])
    quote, spaces, end = tokenizer.convert_tokens_to_ids(["<0x22>", "▁▁▁", "<|end|>"])
    grammars = grammar.GrammarCompiler(
        tokenizer.backend_tokenizer.to_str(), len(tokenizer), [1, end]
    )
    for pattern, allows_spaces in (("^.+$", True), ("^[^ ]+$", False)):
        inside = grammars.constraint({"type": "string", "pattern": pattern})
        inside.accept_token(quote)
        scores = inside.apply_mask(np.zeros(len(tokenizer), np.float32))
        assert (scores[spaces] == 0) == allows_spaces and scores[end] == -np.inf


def test_a_pattern_that_python_reads_otherwise_is_left_to_llguidance(model):
    reply = model.generate("Hi", json_schema={"type": "string", "pattern": "^[[:alpha:]]{3}$"})
    assert json.loads(reply.text).isalpha() and reply.finish_reason == "stop"


def test_a_process_that_was_killed_is_started_again(load):
    model = load("llama")
    assert model.generate("Hi", json_schema={"const": 1}).text == "1"
    grammars = model._grammars(model.rules.end_ids)
    grammars._vocabulary.connection, other_end = multiprocessing.Pipe()
    other_end.close()
    assert model.generate("Hi", json_schema={"const": 2}).text == "2"
