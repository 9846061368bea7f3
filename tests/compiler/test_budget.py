"""`quantization.bits`: what it costs in bytes, and what it buys in accuracy."""

import itertools
import json
from importlib import resources

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import RecipeError
from rbln_cli.artifact import packing
from rbln_cli.artifact.reader import Artifact
from rbln_cli.artifact.tensors import to_bfloat16, to_float32
from rbln_cli.compiler import budget, eager, sensitivity
from rbln_cli.compiler.feedback import Feedback, Hessian
from rbln_cli.prompt.tokenizer import Tokenizer
from rbln_cli.verify.inputs import TEXT
from rbln_cli.verify.measure import ALLOWANCES, Limits, compare
from tests import oracle, tiny
from tests.targets.cpu.kernels import noise

IDS = tiny.token_ids(200)
CALIBRATION = (resources.files("rbln_cli.compiler") / "calibration.txt").read_text().split("---\n")


def bits(count):
    return {"quantization": {"bits": count}}


@pytest.fixture(autouse=True)
def one_passage(request, monkeypatch):
    """As for a huge model, and for speed, except where the estimate is held closely."""
    if "keeps_to_its_budget" not in request.node.name:
        monkeypatch.setattr(sensitivity, "MAX_SAVED_BYTES", 0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("whole"), **tiny.WHOLE_GROUPS)


def mean_kl(path, source, texts=(TEXT,), length=200):
    """On prose. A random model's error on random ids is several times larger."""
    model, reference = rbln_cli.load(path), tiny.load_reference(source)
    tokenizer = Tokenizer(model.artifact.text("tokenizer.json"))
    passages = [tokenizer.encode(text, True)[:length] for text in texts]
    ours = np.concatenate([model.forward(prompt_token_ids=ids).logits for ids in passages])
    theirs = np.concatenate([oracle.their_logits(reference, ids) for ids in passages])
    return compare("", ours, theirs, Limits(1, None)).mean_kl


def spent(path):
    return Artifact(path).manifest.modules["decoder"].budget


def test_more_bits_give_less_error_and_the_file_keeps_to_its_budget(source, artifact):
    reference = tiny.load_reference(source)
    weights = sum(tensor.numel() for tensor in reference.parameters() if tensor.ndim == 2)
    errors = []
    for count in (4.8, 5.6, 6.6, 9):
        path = artifact(source, max_seq_len=eager.PASSAGE_TOKENS, **bits(count))
        tensors = Artifact(path).weights(Artifact(path).manifest.modules["decoder"])
        size = sum(t.nbytes for name, t in tensors.items() if t.ndim == 2 or "factors" in name)
        assert min(count, 8.25) - 0.3 < 8 * size / weights <= count
        assert spent(path).mean_bits == pytest.approx(8 * size / weights, abs=1e-3)
        errors.append(mean_kl(path, source))
        if count < 8:  # at 8, the activations' rounding is as large, and it is not estimated
            on_its_own_text = mean_kl(path, source, CALIBRATION, eager.PASSAGE_TOKENS)
            assert 0.5 < on_its_own_text / spent(path).estimated_kl < 2
    assert all(after < before / 2 for before, after in itertools.pairwise(errors))


def test_the_bits_go_where_the_error_is(source, artifact, tmp_path):
    """One layer's MLP is made to add almost nothing, and the other's much."""
    folder = tiny.save("llama", tmp_path, **tiny.WHOLE_GROUPS)
    state = load_file(folder / "model.safetensors")
    state["model.layers.0.mlp.down_proj.weight"] *= 0.01
    state["model.layers.1.mlp.down_proj.weight"] *= 10
    save_file(state, folder / "model.safetensors")
    formats = spent(artifact(folder, **bits(5.6))).formats
    for part in ("gate_proj", "down_proj"):
        assert formats[f"decoder.layers.0.mlp.{part}.weight"] == "int4"
        assert formats[f"decoder.layers.1.mlp.{part}.weight"] != "int4"


@pytest.mark.parametrize("format", packing.GRIDS)
def test_feedback_is_gptq_and_removes_the_error_that_it_says(format):
    """For inputs that lie mostly in a few directions, against the whole Hessian's factor."""
    rows, directions = noise(0, 256, 192), to_bfloat16(noise(1, 192, 8))
    diagonal, grid = 0.5 + noise(2, 192) ** 2, packing.GRIDS[format]
    whole = np.diag(diagonal) + to_float32(directions) @ to_float32(directions).T
    feedback = Feedback(Hessian(diagonal, directions))

    def weights(scales, codes):
        steps = to_float32(scales).reshape(256, -1).repeat(64, axis=1)
        return steps, steps * (codes.reshape(256, -1) + np.float32(grid.low))

    def cost(rounded):
        return np.einsum("ri,ij,rj", rounded - rows, whole, rounded - rows)

    steps, ours = weights(*feedback.round(rows, grid))
    factor, theirs = np.linalg.cholesky(np.linalg.inv(whole.astype(float))), rows.astype(float)
    for i in range(192):
        rounded = np.rint(theirs[:, i] / steps[:, i]).clip(*grid) * steps[:, i]
        theirs[:, i:] -= np.outer(theirs[:, i] - rounded, factor[i:, i] / factor[i, i])
    assert np.isclose(ours, theirs, atol=1e-4).all(axis=1).mean() > 0.95  # a tie may tip a row
    _, nearest = weights(*packing.round_to_grid(rows.reshape(-1, 64), grid))
    assert cost(ours) / cost(nearest) == pytest.approx(feedback.error_left, rel=0.25)
    assert feedback.error_left < 0.3


@pytest.mark.parametrize("format", budget.ERRORS)
def test_the_table_of_errors_is_what_packing_gives(format):
    rows = noise(0, 64, 4096)
    parts = enumerate(format.split("+"))
    found = sum(packing.unpack(packing.pack_integers(rows, format, i), f, 4096) for i, f in parts)
    assert np.square(found - rows).mean() == pytest.approx(budget.ERRORS[format], rel=0.1)


@pytest.mark.parametrize("count", [5.0, 6.0, 7.0, 8.8])
def test_a_large_tied_head_runs_in_each_of_its_formats(count, artifact, tmp_path):
    source = tiny.save("gemma3_text", tmp_path, **tiny.LARGE_HEAD)
    path = artifact(source, **bits(count))
    head = {5.0: "int4", 6.0: "int5", 7.0: "int4+int2", 8.8: "int4+int4"}[count]
    assert spent(path).formats["decoder.embed_tokens.weight"] == head
    assert mean_kl(path, source) < 4 * spent(path).estimated_kl + 1e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *[(name, {}) for name in ("opt", "phi3", "granite", "qwen3_5", "qwen3_vl", "gemma4")],
        ("gpt_oss", {"num_experts_per_tok": 5}),
        ("gemma4_moe", {"top_k_experts": 5}),
    ],
)
def test_every_kind_of_layer_is_measured(family, changes, recipe, tmp_path):
    """With a little more than the narrowest formats need. The estimate is of the real error."""
    source = tiny.save(family, tmp_path, **changes)
    with pytest.raises(RecipeError, match="at their narrowest") as refusal:
        rbln_cli.compile(recipe(source, **bits(4)), dry_run=True)
    least = float(str(refusal.value).partition("raise it to ")[2].split()[0])
    path = rbln_cli.compile(recipe(source, **bits(least + 1))).path
    assert len(set(spent(path).formats.values())) > 1
    assert 0.2 < mean_kl(path, source) / spent(path).estimated_kl < 5


def test_a_compile_reports_its_choices_and_warns_of_a_large_error(
    source, recipe, rbln, notes, monkeypatch
):
    path = recipe(source, **bits(5.6))
    done = rbln("compile", path)
    assert "The weights have 5." in done.stderr and "% int5" in done.stderr
    assert "Warning" not in done.stderr
    (module,) = json.loads(rbln("inspect", path, "--json").stdout)["modules"]
    assert module["weights"] == "mixed" and module["budget"]["bits"] == 5.6
    shown, shares = rbln("inspect", path).stdout, module["budget"]["shares"]
    assert f"{module['budget']['mean_bits']:.2f} bits" in shown
    assert f"{shares['int5']:.0%} int5" in shown and "Estimated KL" in shown
    assert sum(shares.values()) == pytest.approx(1, abs=0.002)
    verdict = json.loads(rbln("verify", path, "--json").stdout)
    assert verdict["ok"] and ALLOWANCES["int6"][0] < verdict["max_kl"] < ALLOWANCES["int4"][0]

    monkeypatch.setattr(budget, "LARGE_KL", module["budget"]["estimated_kl"] / 2)
    assert rbln_cli.compile(path, force=True, progress=notes).manifest.format_version == 2
    assert any("that error is large" in note for note in notes)


def test_the_weights_are_kept_for_a_new_adapter_and_not_for_a_new_budget(
    source, recipe, notes, tmp_path
):
    path = recipe(source, **bits(5.6))
    first = rbln_cli.compile(path).manifest
    adapter = tiny.save_adapter(source, tmp_path, target_modules="all-linear")
    kept = rbln_cli.compile(path, overrides={"adapters": {"a": str(adapter)}}, progress=notes)
    assert "Keeping the packed decoder weights" in notes and kept.manifest.modules == first.modules
    theirs = oracle.their_logits(tiny.load_reference(source, adapter), IDS)
    effect = (theirs - oracle.their_logits(tiny.load_reference(source), IDS)).std()
    ours = rbln_cli.load(kept).forward(prompt_token_ids=IDS, adapter="a").logits
    assert (ours - theirs).std() < 0.3 * effect
    assert spent(rbln_cli.compile(path, overrides={"quantization.bits": 6.6}).path).mean_bits > 6
    assert rbln_cli.compile(path).manifest.files == first.files


def test_a_narrow_head_cannot_vouch_for_an_adapter_s_copy_of_it(source, load, tmp_path):
    adapter = tiny.save_adapter(source, tmp_path, target_modules=["lm_head"])
    with pytest.raises(rbln_cli.RblnError, match=r"too few bits.*list the adapter"):
        load(source, **bits(4.8)).generate("Hi", adapter=adapter)
    listed = load(source, adapters={"a": adapter}, **bits(4.8))
    assert listed.generate("Hi", adapter="a", max_new_tokens=1).token_ids


def test_cuda_gets_only_the_formats_that_it_has_kernels_for(source, artifact):
    formats = spent(artifact(source, target="cuda", **bits(6))).formats
    assert set(formats.values()) == {"int4", "int8"}


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", bits(3.9), "quantization.bits"),
        ("llama", bits(4.5), r"take \d.\d+ bits a weight at their narrowest.*raise it to"),
        ("bert", bits(6), "whole texts is bound by arithmetic"),
        ("bart", bits(6), "whole texts is bound by arithmetic"),
        ("gemma3", {"vision_tower": bits(6)}, "a vision tower is bound by arithmetic"),
    ],
)
def test_a_budget_that_cannot_be_honoured_is_refused_from_the_plan(family, keys, message, recipe):
    with pytest.raises(RecipeError, match=message):
        rbln_cli.compile(recipe(family, **keys), dry_run=True)


def test_a_checkpoint_that_gives_nan_is_refused(recipe, tmp_path):
    folder = tiny.save("llama", tmp_path, **tiny.WHOLE_GROUPS)
    state = load_file(folder / "model.safetensors")
    state["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(state, folder / "model.safetensors")
    with pytest.raises(RecipeError, match="not finite"):
        rbln_cli.compile(recipe(folder, **bits(6)))
