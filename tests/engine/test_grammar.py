"""Random weights say anything, so whatever validates does so by the constraint alone."""

import json
import os

import jsonschema
import pytest

from rbln_cli import RequestError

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
def test_a_schema_that_could_not_be_kept_is_refused(fields, cause, load):
    with pytest.raises(RequestError, match=cause):
        load("llama").generate("Hi", **fields)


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
