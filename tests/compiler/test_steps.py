"""A compile takes each of its steps once, and only when it needs to."""

import json

import pytest
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import RecipeError
from rbln_cli.checkpoint import sentence_transformers
from rbln_cli.compiler import graph_backend
from rbln_cli.models import Family
from tests import tiny
from tests.loopback_hub import contents
from tests.loopback_hub import hub as hub


@pytest.fixture
def calls_to(monkeypatch):
    """Gives a list that grows by one at each call of a function."""

    def watch(owner, name):
        function, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(arguments)
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return watch


@pytest.fixture
def hub_recipe(hub, checkpoint, here):
    hub.commit("org/tiny", contents(checkpoint("llama")))
    (here / "a.yaml").write_text("model: org/tiny\ntarget: cpu")
    return "a.yaml"


def test_the_hub_is_asked_for_one_listing(hub, hub_recipe):
    def compile_and_count():
        hub.asked.clear()
        status = rbln_cli.compile(hub_recipe).status
        return status, sum("/api/models/" in str(request) for request in hub.asked)

    assert compile_and_count() == ("compiled", 1)
    assert compile_and_count() == ("up_to_date", 1)
    hub.commit("org/tiny", {"added_tokens.json": b"{}"})
    assert compile_and_count() == ("compiled", 1)


def test_neither_a_dry_run_nor_a_refusal_asks_for_the_weights(hub, hub_recipe):
    rbln_cli.compile(hub_recipe, dry_run=True)
    for keys, cause in (({"max_seq_len": 513}, "513"), ({"memory_budget": "1KB"}, "needs")):
        with pytest.raises(RecipeError, match=cause):
            rbln_cli.compile(hub_recipe, overrides=keys)
    assert "config.json" in str(hub.asked) and "model.safetensors" not in str(hub.asked)


def test_the_model_is_built_once_with_a_resized_tower_and_an_untied_head(
    own_checkpoint, recipe, calls_to
):
    weights = own_checkpoint("blip2") / "model.safetensors"
    state = load_file(weights)
    table = next(tensor for name, tensor in state.items() if name.endswith("embed_tokens.weight"))
    save_file(state | {"language_model.lm_head.weight": -table}, weights)
    path = recipe(weights.parent, image_size=[32, 20], interpolate_pos_encoding=True)
    builds = calls_to(Family, "build")
    outcome = rbln_cli.compile(path)
    assert len(builds) == 1 and outcome.manifest.vision.height == 32
    assert outcome.graphs["decoder"]["prefill"].ops[-1].tensors["weight"] == "lm_head.weight"


@pytest.mark.parametrize("family", ["gemma3", "clip"])
def test_each_module_is_captured_once(family, recipe, calls_to):
    captures = calls_to(graph_backend, "capture")
    outcome = rbln_cli.compile(recipe(family, max_seq_len=None))
    assert [role for _, role, _ in captures] == list(outcome.manifest.modules)


def test_an_undeclared_dtype_is_taken_from_the_tensors(own_checkpoint, recipe, calls_to):
    weights = own_checkpoint("llama") / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(weights).items()}, weights)
    tiny.amend(weights.with_name("config.json"), dtype=None)
    builds = calls_to(Family, "build")
    assert rbln_cli.compile(recipe(weights.parent)).manifest.dtype == "bfloat16"
    assert len(builds) == 1


def test_the_sentence_transformers_files_are_read_once(own_checkpoint, recipe, calls_to):
    folder = own_checkpoint("bert")
    steps = [{"type": "sentence_transformers.models.Transformer"}]
    (folder / "modules.json").write_text(json.dumps(steps))
    reads = calls_to(sentence_transformers, "read")
    rbln_cli.compile(recipe(folder, pooling="cls", max_seq_len=None))
    assert len(reads) == 1


def test_calibration_runs_only_when_int4_weights_are_packed(recipe, calls_to):
    path = recipe("llama", quantization={"weights": "int4"})
    calibrations = calls_to(graph_backend, "input_power")
    rbln_cli.compile(path, dry_run=True)
    rbln_cli.compile(path, overrides={"quantization.weights": "int8"})
    assert not calibrations
    rbln_cli.compile(path)
    assert rbln_cli.compile(path, overrides={"batch_size": 2}).status == "compiled"
    assert len(calibrations) == 1
