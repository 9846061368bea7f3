"""The tests that every family runs. A new family is a row in tiny.FAMILIES or tiny.OTHERS."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import rbln_cli
from rbln_cli.artifact.tensors import to_float32
from rbln_cli.checkpoint.find import fetch_weights, find_source
from rbln_cli.checkpoint.tensors import CheckpointTensors
from rbln_cli.errors import RecipeError
from rbln_cli.models import FAMILIES, find_family
from rbln_cli.recipe.load import load_recipe
from rbln_cli.verify.check import verify
from tests import oracle, oracle_tasks, tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_moved_chat_artifact_matches_transformers(
    family, own_checkpoint, reference, recipe, rbln, here
):
    source, request, inputs = own_checkpoint(family), ["-p", "What is it?"], None
    if family in tiny.VISION_FAMILIES:
        tiny.image().save("a.png")
        request += ["--image", "a.png"]
        inputs = oracle.their_inputs(source, [tiny.image(), "What is it?"])[1]
    shutil.move(rbln_cli.compile(recipe(source)).path, "moved")
    shutil.rmtree(source)

    flags = ["--json", "--logprobs", 1000, "--max-new-tokens", 20, "--ignore-eos"]
    record = json.loads(rbln("run", "moved", *request, *flags).stdout)
    ids = json.loads(rbln("run", "moved", *request, "--json", "--show-prompt").stdout)[
        "prompt_token_ids"
    ]
    assert inputs is None or ids == inputs["input_ids"][0].tolist()
    logits = oracle.their_logits(reference(family), ids + record["token_ids"], inputs)[
        len(ids) - 1 : -1
    ]
    assert record["token_ids"] == logits.argmax(1).tolist()
    for step, theirs in zip(record["logprobs"], torch.tensor(logits).log_softmax(1), strict=True):
        ours = [top["logprob"] for top in sorted(step["top"], key=lambda top: top["token_id"])]
        np.testing.assert_allclose(ours, theirs, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", tiny.OTHERS)
def test_a_moved_artifact_of_another_task_matches_transformers(
    family, own_checkpoint, recipe, rbln, here
):
    source = own_checkpoint(family)
    outcome = rbln_cli.compile(recipe(source))
    flags, theirs = oracle_tasks.example(outcome.manifest, source)
    shutil.move(outcome.path, "moved")
    shutil.rmtree(source)
    oracle_tasks.assert_record(json.loads(rbln("run", "moved", *flags, "--json").stdout), theirs)


@pytest.mark.parametrize(
    "family",
    [*tiny.OTHERS, "gemma2", "llava_next", "blip2", "smolvlm", "phi3", "gpt_oss", *tiny.ANY_SHAPE],
)
def test_verify_passes(family, load):
    report = verify(load(family, output_hidden_states=True))
    assert report.ok and 0 < report.max_abs_diff < oracle.TOLERANCE, report


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_eager_model_matches_transformers(family, recipe, reference):
    source = fetch_weights(find_source(load_recipe(recipe(family))))
    model = source.family.build(source.config())
    checkpoint = CheckpointTensors(source, model.prefixes)
    checkpoint.check_and_untie(model)
    state = {
        name: torch.tensor(to_float32(np.stack([*checkpoint.tensors[name]])))
        for name in model.state_dict()
    }
    model.load_state_dict(state, assign=True)
    ids, rows = tiny.token_ids(30), torch.arange(30)[:, None]
    config = model.decoder.config
    embeds = torch.zeros(30, config.hidden_size * (1 + config.deepstack_layers))
    positions = rows * torch.tensor([1, 0] if config.long_rope_after else [1, 1, 1])
    ours = model.decoder(torch.tensor(ids)[:, None], embeds, rows, rows + 1, rows, positions)
    theirs = oracle.their_logits(reference(family), ids)
    np.testing.assert_allclose(ours["logits"], theirs, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(("chunk", "block"), [(5, 3), (8, 8), (20, 16)])
@pytest.mark.parametrize("family", ["llama3", "gemma3_text"])
def test_lengths_around_every_edge_match(family, chunk, block, load, reference):
    model = load(family, prefill_chunk_size=chunk, kvcache_block_size=block)
    edges = [size * count for size in (chunk, block, tiny.WINDOW) for count in (1, 2)]
    for length in sorted({1, *(edge + step for edge in edges for step in (-1, 0, 1))}):
        oracle.assert_matches(
            model, reference(family), prompt_token_ids=tiny.token_ids(length, length)
        )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_context_of_several_attention_spans_matches(family, load, reference):
    model = load(family, max_seq_len=512, prefill_chunk_size=100, kvcache_block_size=16)
    ids = tiny.token_ids(300)
    oracle.assert_matches(model, reference(family), prompt_token_ids=ids[:250], forced=ids[250:])


@pytest.mark.parametrize(
    ("keys", "max_error"),
    [
        ({"dtype": "float16"}, 0.003),
        ({"dtype": "bfloat16"}, 0.02),
        (
            {
                "quantization": {"weights": "int8"},
                "vision_tower": {"quantization": {"weights": "int8"}},
            },
            0.05,
        ),
        ({"quantization": {"weights": "int4"}}, 0.25),
        ({"quantization": {"kv_caches": "fp8"}}, 0.1),
    ],
    ids=["float16", "bfloat16", "int8", "int4", "fp8 cache"],
)
@pytest.mark.parametrize("family", ["gemma3", "idefics3", "blip2", "qwen3_vl", "gemma4"])
def test_narrow_formats_stay_close(family, keys, max_error, load, reference, checkpoint):
    messages, inputs = oracle.their_inputs(checkpoint(family), [tiny.image(), "What is it?"])
    ids, ours = oracle.our_logits(load(family, **keys), tiny.token_ids(8), messages=messages)
    theirs = oracle.their_logits(reference(family), ids, inputs)
    assert 1e-5 < (ours - theirs).std() / theirs.std() < max_error


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {}),
        ("phi3", {}),
        *[(name, {"num_experts_per_tok": 5}) for name in ("mixtral", "gpt_oss", "qwen3_5_moe")],
        ("gemma4_moe", {"top_k_experts": 5}),
    ],
)
def test_quantized_states_and_experts_stay_as_close(family, changes, load, tmp_path):
    """Some random models magnify any error, so ours is measured against what rounding the weights
    to bfloat16 costs transformers. The limits above are 6 and 30 times that, for Gemma 3. Every
    expert is chosen, because rounding can tip a router's close choice."""
    source = tiny.save(family, tmp_path, **changes)
    ids, model = tiny.token_ids(50), tiny.load_reference(source)
    theirs = oracle.their_logits(model, ids)
    for matrix in (tensor for tensor in model.parameters() if tensor.ndim > 1):
        matrix.data = matrix.data.bfloat16().float()
    unit = (oracle.their_logits(model, ids) - theirs).std()
    for weights, times in (("int8", 6), ("int4", 30)):
        ours = load(source, quantization={"weights": weights}).forward(prompt_token_ids=ids).logits
        assert unit < (ours - theirs).std() < times * unit, weights


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),
        ("qwen3_5", ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj", "qkv"]),
        ("qwen2_5_vl", ["q_proj", "gate_proj", "mlp.0"]),
        ("gemma4", r".*(language_model.*(_proj|_gate|_projection)|\.linear)"),
        ("gpt_oss", ["q_proj", "o_proj"]),
    ],
)
def test_an_adapter_matches_peft(family, targets, checkpoint, load, tmp_path):
    source, request, inputs = checkpoint(family), {"prompt": "What is it?"}, None
    adapter = tiny.save_adapter(source, tmp_path / "adapter", target_modules=targets)
    if family in tiny.VISION_FAMILIES:
        messages, inputs = oracle.their_inputs(source, [tiny.image(), "What is it?"])
        request = {"messages": messages}
    theirs = tiny.load_reference(source, adapter)
    oracle.assert_matches(load(family), theirs, inputs, adapter=adapter, **request)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("Qwen3NextForCausalLM", "Qwen3ForCausalLM"), ("PhiForCausalLM", "Phi3ForCausalLM")],
)
def test_an_unsupported_architecture_names_the_nearest(name, nearest):
    with pytest.raises(RecipeError, match=nearest) as raised:
        find_family("other", [name], None)
    assert str(raised.value).count("For") == 4


def test_choosing_a_family_imports_neither_torch_nor_transformers():
    code = (
        "import sys; from rbln_cli.models import find_family; "
        "assert find_family('qwen3', ['Qwen3Model'], None).task == 'embed'; "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.architecture)
def test_each_architecture_is_a_transformers_class(family):
    assert hasattr(transformers, family.architecture)


def build(family, recipe, **config_changes):
    source = find_source(load_recipe(recipe(family)))
    config = source.config()
    config.update(config_changes)
    return source.family.build(config)


@pytest.mark.parametrize("family", ["llama3", "gemma3", "bart", "bert_masked"])
def test_untying_the_head_equals_building_it_untied(family, recipe):
    def description(model):
        shapes = [(name, tensor.shape) for name, tensor in model.named_parameters()]
        return shapes, model.tie, model.prefixes, model.fallbacks

    model = build(family, recipe)
    head, table = model.tie
    model.untie_head()
    assert model.get_parameter(head).shape == model.get_parameter(table).shape
    assert description(model) == description(build(family, recipe, tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("family", "expected"),
    [("clip", (16, 32, 33)), ("blip2", (16, 32, 6)), ("gemma3", (24, 24, 9))],
)
def test_a_tower_is_resized_only_if_it_interpolates(family, expected, recipe):
    model = build(family, recipe)
    model.resize_tower((16, 32))
    spec = model.vision.spec
    assert (spec.height, spec.width, spec.tokens_per_tile) == expected
