"""The reader refuses what it does not know, and knows all that the compiler writes."""

import inspect
import json

import msgspec
import pytest
from typer.testing import CliRunner

import rbln_cli
from rbln_cli import ArtifactError
from rbln_cli.artifact import recipe_keys
from rbln_cli.artifact.reader import Artifact
from rbln_cli.cli.main import app
from rbln_cli.graph.operands import CHOICES, OPERANDS
from rbln_cli.models import ops
from rbln_cli.recipe.schema import Recipe
from tests import tiny
from tests.artifact.test_reader import edit

ADVICE = "which this rbln does not know; upgrade rbln, or compile the recipe again"
# What fusing and packing add to the parameters of an op's definition.
ADDED = {
    "linear": {
        "residual",
        "remainder",
        "input_factors",
        "format",
        "activation",
        "gated",
        "remainder_format",
    },
    "convolution": {"format", "residual"},
    "embed": {"remainder", "remainder_format", "format", "count"},
    "rms_norm": {"residual"},
    "layer_norm": {"residual"},
    "attention": {"quantized"},
    "lookup": {"format", "scales"},
    "experts": {
        "gate_up",
        "gate_up_bias",
        "input_factors",
        "format",
        "down_format",
        "intermediate_size",
    },
}
# Keys of a recipe that say where its files go, or that are other spellings of recorded keys.
NEVER_RECORDED = {
    *("output", "cache_dir", "force_download", "local_files_only", "lora_config.adapters"),
    *("vlm", "language_model", "text_model", "vision_model", "tensor_parallel_size"),
    *("vision_tower.image_size", "vision_tower.interpolate_pos_encoding"),
}


def test_the_table_of_operands_matches_the_definitions():
    definitions = {
        name: set(inspect.signature(function).parameters)
        for name, function in inspect.getmembers(ops, inspect.isfunction)
        if function.__module__ == ops.__name__ and not name.startswith("_")
    }
    del definitions["relative_bias"]  # a part of attention
    del definitions["slice_columns"]  # compiled to a view
    definitions["linear"].remove("axes")  # applied when the weight is packed
    definitions["experts"] -= {"gate", "up", "gate_bias", "up_bias"}  # packed together
    expected = {kind: names | ADDED.get(kind, set()) for kind, names in definitions.items()}
    assert {kind: set(" ".join(known).split()) for kind, known in OPERANDS.items()} == expected
    assert set(CHOICES["activation"]) == set(ops.ACTIVATIONS)


def test_the_table_of_operands_is_what_the_compiler_writes(recipe, pipeline, tmp_path):
    int8, int4 = ({"quantization": {"weights": weights}} for weights in ("int8", "int4"))
    cases = [(family, {}) for family in (*tiny.FAMILIES, *tiny.OTHERS)]
    cases += [("gemma3", int4 | {"vision_tower": int8}), ("clip", {"output_attentions": True})]
    cases += [("mpnet_embed", {}), ("modernbert_mean", {})]
    cases += [
        ("mixtral", int4),
        ("gemma4_text", int8),
        (pipeline("lcm"), {}),
        (pipeline("sd2"), {}),
    ]
    cases += [
        (tiny.save("gemma3_text", tmp_path, **tiny.LARGE_HEAD), {"quantization": {"bits": 7}})
    ]
    written = {("layer_norm", "inputs", "residual")}  # fused if it arises, as in no family yet
    for family, keys in cases:
        for graphs in rbln_cli.compile(recipe(family, **keys), dry_run=True).graphs.values():
            for op in (op for graph in graphs.values() for op in graph.ops):
                for field in ("inputs", "tensors", "attributes"):
                    written |= {(op.kind, field, name) for name in getattr(op, field)}
    assert written == {
        (kind, field, name)
        for kind, known in OPERANDS.items()
        for field, names in known._asdict().items()
        for name in names.split()
    }


def dotted_keys(kind, prefix=""):
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            if prefix + field.name not in NEVER_RECORDED:
                yield prefix + field.name
                yield from dotted_keys(field.type, f"{prefix}{field.name}.")
    elif isinstance(kind, msgspec.inspect.Metadata):
        yield from dotted_keys(kind.type, prefix)
    elif isinstance(kind, msgspec.inspect.DictType):
        yield from dotted_keys(kind.value_type, prefix)
    elif isinstance(kind, msgspec.inspect.UnionType):
        for member in kind.types:
            yield from dotted_keys(member, prefix)


def test_the_reader_knows_the_keys_of_the_recipe_schema():
    known, schema = map(msgspec.inspect.type_info, (recipe_keys._RECIPE, Recipe))
    assert set(dotted_keys(known)) == set(dotted_keys(schema))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda op: op.update(kind="wavelet"), "the kind 'wavelet' in op 3"),
        (lambda op: op["inputs"].update(mask=0), "the linear input 'mask' in op 3"),
        (lambda op: op["tensors"].update(zeros="norm.weight"), "the linear tensor 'zeros' in op 3"),
        (lambda op: op["attributes"].update(clip=8), "the linear attribute 'clip' in op 3"),
        (lambda op: op["attributes"].update(bias=1), "the linear attribute 'bias' in op 3"),
        (lambda op: op["attributes"].update(format="int2"), "the linear format 'int2' in op 3"),
        (
            lambda op: op["attributes"].update(activation="mish"),
            "the linear activation 'mish' in op 3",
        ),
        (lambda op: op.update(cache="state"), "the key 'cache' under ops[3]"),
    ],
)
def test_an_unknown_part_of_an_op_is_named(change, words, target, own_artifact):
    folder = own_artifact("llama", target=target)
    edit(folder, "prefill.json", lambda graph: change(graph["ops"][3]))
    with pytest.raises(ArtifactError) as caught:
        rbln_cli.load(folder, device="cpu" if target == "cuda" else None)
    assert f"prefill.json has {words}, {ADVICE}" in str(caught.value)
    inspected = CliRunner().invoke(app, ["inspect", str(folder)])
    assert str(inspected.exception) == str(caught.value)


def test_an_unknown_input_of_a_graph_is_named(own_artifact):
    folder = own_artifact("llama")
    edit(folder, "prefill.json", lambda graph: graph["inputs"].update(mask=0))
    with pytest.raises(ArtifactError, match=f"prefill.json has the input 'mask', {ADVICE}"):
        rbln_cli.load(folder)


def test_a_check_refuses_modules_that_do_not_suit_the_task(own_artifact):
    folder = own_artifact("llama")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"task": "depth"}))
    inspected = CliRunner().invoke(app, ["inspect", "--check", str(folder)])
    assert "do not suit the task 'depth'" in str(inspected.exception)


@pytest.mark.parametrize(
    ("family", "place"),
    [
        ("gemma3", ()),
        ("gemma3", ("source",)),
        ("gemma3", ("modules", "decoder")),
        ("gemma3", ("decoder",)),
        ("gemma3", ("vision",)),
        ("gemma3", ("files", "config.json")),
        ("gemma3", ("recipe",)),
        ("gemma3", ("recipe", "generation")),
        ("gemma3", ("recipe", "quantization")),
        ("clip", ("text",)),
        ("clip", ("embedding",)),
    ],
)
def test_an_unknown_key_of_the_manifest_is_named(family, place, own_artifact):
    folder = own_artifact(family)
    section = manifest = json.loads((folder / "manifest.json").read_text())
    for key in place:
        section = section.setdefault(key, {})
    section["new_key"] = 1
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ArtifactError, match=rf"manifest\.json has the key 'new_key'.*{ADVICE}"):
        Artifact(folder)
