import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from rbln_cli import RecipeError
from tests import oracle, tiny

IDS = tiny.token_ids(20)
UP = "model.layers.1.mlp.up_proj.weight"


def test_shards_match_and_a_missing_one_is_named(load, reference, tmp_path):
    shards = sorted(tiny.save("gemma3", tmp_path, shard_size="60KB").glob("*.safetensors"))
    assert len(shards) > 2
    oracle.assert_matches(load(tmp_path), reference("gemma3"), prompt_token_ids=IDS)
    shards[1].unlink()
    with pytest.raises(RecipeError, match=shards[1].name):
        load(tmp_path)


def test_a_bfloat16_bin_with_no_tokenizer_matches(load, checkpoint, tmp_path):
    model = tiny.load_reference(checkpoint("llama3"))
    model.config.save_pretrained(tmp_path)
    torch.save(
        {k: v.bfloat16() for k, v in model.state_dict().items()}, tmp_path / "pytorch_model.bin"
    )
    oracle.assert_matches(load(tmp_path), tiny.load_reference(tmp_path), prompt_token_ids=IDS)


def test_a_head_that_differs_is_kept_though_the_config_ties_it(own_checkpoint, load):
    folder = own_checkpoint("llama3")
    state = load_file(folder / "model.safetensors")
    save_file(
        state | {"lm_head.weight": -state["model.embed_tokens.weight"]},
        folder / "model.safetensors",
    )
    oracle.assert_matches(load(folder), tiny.load_reference(folder), prompt_token_ids=IDS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop(UP), f"lacks {UP}"),
        (lambda state: state.pop("lm_head.weight"), "lacks lm_head.weight"),
        (
            lambda state: state.update({"score.weight": torch.zeros(2, 40)}),
            "does not use: score.weight",
        ),
        (lambda state: state.update({UP: torch.zeros(3, 40)}), rf"{UP} .*\[3, 40\].*\[72, 40\]"),
        (lambda state: state[UP].fill_(torch.nan), "NaN"),
    ],
)
def test_a_wrong_tensor_is_named(change, cause, own_checkpoint, load):
    path = own_checkpoint("llama") / "model.safetensors"
    change(state := load_file(path))
    save_file(state, path)
    with pytest.raises(RecipeError, match=cause):
        load(path.parent, quantization={"weights": "int8"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model_type": "mamba", "architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM.*not supported",
        ),
        (
            {"architectures": ["LlamaForSequenceClassification"]},
            "SequenceClassification.*not supported",
        ),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "rotates whole heads",
        ),
        ({"hidden_act": "mish"}, "mish"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq"),
    ],
)
def test_an_unsupported_config_is_refused(changes, cause, own_checkpoint, load):
    path = own_checkpoint("llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(RecipeError, match=cause):
        load(path.parent)


def test_a_truncated_file_is_named(own_checkpoint, load):
    path = own_checkpoint("llama") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RecipeError, match=r"model\.safetensors: it is cut short"):
        load(path.parent)
