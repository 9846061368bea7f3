"""The families with experts, recurrent layers, shared caches or images of any shape."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rbln_cli
from rbln_cli.artifact import packing
from rbln_cli.engine.ngram_proposer import NgramProposer
from rbln_cli.targets.cuda import decoding, executor, torch_backend, weights
from rbln_cli.targets.cuda.operands import Matrix
from tests import oracle, tiny
from tests.artifact.test_reader import edit

TEXT = ["llama_yarn", "llama_dynamic", "phi3", "smollm3", "granite", "mixtral", "qwen3_moe"]
TEXT += ["gpt_oss", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text"]
VISION = ["smolvlm", *tiny.ANY_SHAPE]
# Between them, these have every op that a quantized format changes.
PACKED = ["gpt_oss", "qwen3_5_moe_text", "gemma4"]
QUANTIZED = [pytest.param(f, marks=() if f in PACKED else pytest.mark.slow) for f in TEXT + VISION]
BATCH = {"batch_size": 4, "decoder_batch_sizes": [1, 4]}


class Recording(TorchDispatchMode):
    """A mock of a CUDA graph: it replays the same torch calls on the same memory, and no Python."""

    def __init__(self, run, device):
        super().__init__()
        self.calls = []
        with self:
            run()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        if op == torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        assert not waits, f"{op} waits for the device"
        result = op(*arguments, **options or {})
        if not op.is_view:
            self.calls.append((op, arguments, options or {}, result))
        return result

    def replay(self):
        for op, arguments, options, result in self.calls:
            fresh = op(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                old.copy_(new)


@pytest.fixture
def replaying(on_device, device, monkeypatch):
    """Loads a model whose caches start as NaN, and whose decode steps are replayed."""

    def load(family, **keys):
        model = on_device(family, **BATCH, **keys)
        caches, decoders = model.runner.executor.caches, model.runner.executor.decoders
        for cache in caches.kv.values():
            cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
        for states in caches.states.values():
            states.fill_(torch.nan)
        for decoder in decoders.values():
            decoder.can_capture = True
        return model

    if device == "cpu":
        monkeypatch.setattr(decoding, "capture", Recording)
    return load


def assert_replies_match(model, reference, prompts, **options):
    requests = [{"prompt_token_ids": ids, "max_new_tokens": 3 + len(ids) % 7} for ids in prompts]
    replies = list(model.generate_batch(requests, logprobs=0, ignore_eos=True, **options))
    for ids, reply in zip(prompts, replies, strict=True):
        logits = oracle.their_logits(reference, ids + reply.token_ids)[len(ids) - 1 : -1]
        theirs = torch.tensor(logits).log_softmax(1).max(1).values
        ours = [step.logprob for step in reply.logprobs]
        np.testing.assert_allclose(ours, theirs, atol=oracle.TOLERANCE, rtol=0)
    return replies


def two_images(checkpoint):
    content = [tiny.image(), "What is it?", tiny.image(1, width=14, height=45), "And this?"]
    return oracle.their_inputs(checkpoint, content)


@pytest.mark.parametrize("family", TEXT + VISION)
def test_prompts_batches_and_cache_hits_match(family, replaying, reference, checkpoint):
    model, theirs = replaying(family), reference(family)
    for length in (1, 17, 70):
        oracle.assert_matches(model, theirs, prompt_token_ids=tiny.token_ids(length))
    if family in VISION:
        messages, inputs = two_images(checkpoint(family))
        oracle.assert_matches(model, theirs, inputs, messages=messages)
    prompts = [tiny.token_ids(length, length) for length in (5, 18, 3, 9, 38)]
    assert_replies_match(model, theirs, prompts)
    (turn,) = assert_replies_match(model, theirs, [prompts[-1] + tiny.token_ids(6)])
    assert turn.usage.cached_tokens >= 28
    assert model.runner.executor.decoders["decoder_batch_4"].cuda_graphs


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
def test_rejected_drafts_leave_no_trace(family, replaying, reference, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda _, ids, count: [ids[-1], 20][:count])
    prompts = [tiny.token_ids(length) for length in (6, 19)]
    assert_replies_match(replaying(family), reference(family), prompts, speculate=True)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("family", QUANTIZED)
def test_packed_weights_match_the_floats_that_they_hold(family, format, replaying, monkeypatch):
    """With float32 products and caches, so that no rounding tips a router's choice."""
    load_packed, allocate = weights.Weights._load_matrix, executor.allocate_caches

    def load_unpacked(self, op, outputs, groups):
        stored = op.attributes["format"]
        if stored not in packing.QUANTIZED or "remainder" in op.tensors:
            return load_packed(self, op, outputs, groups)
        panels = self.arrays[op.tensors["weight"]]
        rows = packing.unpack(panels.reshape(-1, panels.shape[-1]), stored, groups * packing.GROUP)
        rows = torch.from_numpy(rows * self.arrays.get(op.tensors.get("input_factors"), 1))
        return Matrix(weights._interleave_gate_up(rows, op)[:outputs].to(self.device))

    def allocate_float32(manifest, *rest):
        decoder = replace(manifest.decoder, cache_format="float32")
        return allocate(replace(manifest, decoder=decoder), *rest)

    def logits():
        model = replaying(family, quantization={"weights": format})
        return oracle.our_logits(model, [11, 12, 13], prompt_token_ids=tiny.token_ids(20))[1]

    monkeypatch.setenv("RBLN_CUDA_KERNELS", "torch")
    monkeypatch.setattr(executor, "allocate_caches", allocate_float32)
    for module in (executor, torch_backend):
        monkeypatch.setattr(module, "product_dtype", lambda *_: torch.float32)
    packed = logits()
    monkeypatch.setattr(weights.Weights, "_load_matrix", load_unpacked)
    unpacked = logits()
    assert unpacked.std() > 0.3
    np.testing.assert_allclose(packed, unpacked, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(("format", "max_error"), [("int8", 0.05), ("int4", 0.25)])
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_most_positions_of_a_quantized_model_stay_close(
    family, format, max_error, replaying, reference
):
    model = replaying(family, quantization={"weights": format})
    ids, ours = oracle.our_logits(model, [11, 12, 13], prompt_token_ids=tiny.token_ids(50))
    theirs = oracle.their_logits(reference(family), ids)
    assert 1e-5 < np.median((ours - theirs).std(1)) / theirs.std() < max_error


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_5_text", ["in_proj_qkv", "in_proj_a", "q_proj"]), ("gemma4_text", "all-linear")],
)
def test_an_adapter_matches_peft(family, targets, replaying, checkpoint, tmp_path):
    adapter = tiny.save_adapter(checkpoint(family), tmp_path / "adapter", target_modules=targets)
    theirs = tiny.load_reference(checkpoint(family), adapter)
    ids = tiny.token_ids(20)
    oracle.assert_matches(replaying(family), theirs, adapter=adapter, prompt_token_ids=ids)


def test_the_per_layer_table_stays_on_the_host(replaying):
    program = replaying("gemma4_text").runner.executor.programs["decoder"]["prefill"]
    (op,) = (op for op in program.graph.ops if op.kind == "lookup")
    assert not program.weights.arrays[op.tensors["table"]].flags.owndata
    assert op.tensors["table"] not in program.weights._tensors
    assert [len(table.rows) for table in program.host_tables] == [16]


def test_a_damaged_lookup_is_refused(own_artifact):
    def damage(graph):
        next(op for op in graph["ops"] if op["kind"] == "lookup")["attributes"]["default_id"] = 999

    path = own_artifact("gemma4_text", target="cuda", **BATCH)
    edit(path, "prefill.json", damage)
    with pytest.raises(rbln_cli.ArtifactError, match=r"prefill\.json is damaged"):
        rbln_cli.load(path, device="cpu")
