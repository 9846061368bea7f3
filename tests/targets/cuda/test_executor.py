"""The torch executor, against the same references as the CPU's."""

import json

import numpy as np
import pytest
import torch

import rbln_cli
from rbln_cli import RblnError
from rbln_cli.targets.cuda import devices
from rbln_cli.verify.check import verify
from tests import oracle, oracle_tasks, tiny
from tests.artifact.test_reader import edit

CHAT = ["llama3", "gemma3", "idefics3", "gemma2", "opt_350m", "llava_next", "blip2"]
OTHERS = ["bert", "bert_masked", "bert_answering", "bart", "bart_bare", "clip", "siglip"]
OTHERS += ["colpali", "depth_metric", "gemma2_bare"]
OTHERS += ["mpnet_embed", "modernbert_mean", "embedding_gemma", "roberta_tagger", "bert_reranker"]


@pytest.mark.parametrize("family", CHAT)
def test_chat_families_match(family, on_device, reference, checkpoint):
    model = on_device(family)
    for length in (1, 17, 40):
        oracle.assert_matches(model, reference(family), prompt_token_ids=tiny.token_ids(length))
    if family in tiny.VISION_FAMILIES:
        messages, inputs = oracle.their_inputs(checkpoint(family), [tiny.image(), "What is it?"])
        oracle.assert_matches(model, reference(family), inputs, messages=messages)


@pytest.mark.parametrize("family", OTHERS)
def test_the_other_tasks_match(family, on_device):
    report = verify(on_device(family))
    assert report.ok and report.max_abs_diff < oracle.TOLERANCE, report


def test_beams_of_several_texts_match(on_device, reference, checkpoint):
    texts = [*oracle_tasks.TEXTS, "Bread."]
    ours = on_device("bart", batch_size=2).run_batch({"text": text} for text in texts)
    for text, found in zip(texts, ours, strict=True):
        assert (
            found.token_ids
            == oracle_tasks.summary(reference("bart"), checkpoint("bart"), text)["token_ids"]
        )


@pytest.mark.parametrize("kernels", ["best", "torch"])
def test_rows_with_their_own_adapters_join_and_leave_a_padded_batch(
    kernels, on_device, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("RBLN_CUDA_KERNELS", kernels)
    source = checkpoint("gemma3_text")
    options = [{"target_modules": "all-linear"}, {"r": 3}]
    adapters = [
        tiny.save_adapter(source, tmp_path / str(n), n, **own) for n, own in enumerate(options)
    ]
    model = on_device("gemma3_text", batch_size=4, decoder_batch_sizes=[1, 4])
    for cache in model.runner.executor.caches.kv.values():
        cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    asked = [(30, adapters[0]), (5, None), (17, None), (9, adapters[0]), (21, adapters[1])]
    requests = [
        {"prompt_token_ids": tiny.token_ids(n, n), "adapter": adapter, "max_new_tokens": 6 + n % 7}
        for n, adapter in asked
    ]
    for request, reply in zip(
        requests, model.generate_batch(requests, logprobs=0, ignore_eos=True), strict=True
    ):
        ids, peft = request["prompt_token_ids"], tiny.load_reference(source, request["adapter"])
        logits = torch.tensor(oracle.their_logits(peft, ids + reply.token_ids)[len(ids) - 1 : -1])
        theirs = logits.log_softmax(1).max(1).values
        np.testing.assert_allclose(
            [s.logprob for s in reply.logprobs], theirs, atol=oracle.TOLERANCE
        )


@pytest.mark.parametrize(
    ("keys", "max_error"),
    [
        ({"dtype": "bfloat16"}, 0.03),
        ({"dtype": "float16"}, 0.03),
        (
            {
                "quantization": {"weights": "int8"},
                "vision_tower": {"quantization": {"weights": "int8"}},
            },
            0.05,
        ),
        ({"quantization": {"weights": "int4"}}, 0.25),
        ({"quantization": {"bits": 10}}, 0.25),
        ({"quantization": {"kv_caches": "fp8"}}, 0.1),
    ],
    ids=["bfloat16", "float16", "int8", "int4", "a budget", "fp8 cache"],
)
def test_narrow_formats_stay_close(keys, max_error, on_device, reference, checkpoint):
    messages, inputs = oracle.their_inputs(checkpoint("gemma3"), [tiny.image(), "What is it?"])
    ids, ours = oracle.our_logits(on_device("gemma3", **keys), tiny.token_ids(8), messages=messages)
    theirs = oracle.their_logits(reference("gemma3"), ids, inputs)
    assert 1e-5 < (ours - theirs).std() / theirs.std() < max_error


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantized_weights_are_no_larger_on_the_device(format, on_device):
    model = on_device("gemma3_text", quantization={"weights": format})
    matrices = model.runner.executor.programs["decoder"]["prefill"].weights.matrices.values()
    held = sum(part.untyped_storage().nbytes() for m in matrices for part in (m.values, m.scales))
    assert 0.7 < held / model.manifest.modules["decoder"].weights_bytes <= 1


def test_the_pool_is_fitted_to_free_memory(on_device, monkeypatch):
    def blocks(free_bytes):
        monkeypatch.setattr(devices, "free_bytes", lambda _: free_bytes)
        return on_device("llama", batch_size=4096).runner.scheduler.pools[0].num_free_blocks

    assert 64 < blocks(200 << 20) < blocks(300 << 20) < 4096 * 64
    with pytest.raises(RblnError, match="what is free on"):
        blocks(10 << 20)


@pytest.mark.slow
def test_the_commands_work(device, artifact, rbln, here):
    path, flags = artifact("llama", target="cuda"), ["--device", device, "--json"]
    record = json.loads(
        rbln("bench", path, *flags, "--new-tokens", 4, "--profile", "p.json").stdout
    )
    assert record["machine"]["target"] == "cuda" and record["results"][0]["bandwidth_share"] > 0
    assert {"prefill", "decoder_batch_1"} == {op["graph"] for op in record["profile"]}
    assert json.loads(rbln("inspect", path, "--json").stdout)["target"] == "cuda"


def test_a_device_that_is_not_here_is_named(artifact):
    path = artifact("llama", target="cuda")
    for device, cause in (
        ("cuda:99", "--device cpu|the GPUs here"),
        ("abacus", "no device 'abacus'"),
        ([0, 1], "one device"),
    ):
        with pytest.raises(RblnError, match=cause):
            rbln_cli.load(path, device=device)


def test_a_damaged_graph_is_refused(own_artifact):
    path = own_artifact("llama", target="cuda")
    edit(path, "prefill.json", lambda graph: graph["ops"][0]["attributes"].update(count=9999))
    with pytest.raises(rbln_cli.ArtifactError, match=r"prefill\.json is damaged"):
        rbln_cli.load(path, device="cpu")


def test_each_batch_size_is_captured_once_and_waits_once(gpu, artifact):
    model = rbln_cli.load(
        artifact("gemma3", target="cuda", batch_size=4, decoder_batch_sizes=[1, 4])
    )
    requests = [{"prompt_token_ids": tiny.token_ids(n), "max_new_tokens": n} for n in (5, 9, 30)]
    list(model.generate_batch(requests, ignore_eos=True))
    decoders = model.runner.executor.decoders
    captured = {name: len(decoder.cuda_graphs) for name, decoder in decoders.items()}
    assert captured == {
        "prefill": 0,
        "image_prefill": 0,
        "decoder_batch_4": 1,
        "decoder_batch_1": 1,
    }
    with torch.profiler.profile() as profile:
        model.generate(prompt_token_ids=tiny.token_ids(12, 1), max_new_tokens=7, ignore_eos=True)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["cudaGraphLaunch"], calls["cudaStreamSynchronize"]) == (6, 7)


def test_graphs_still_replay_after_another_is_dropped(gpu, artifact, monkeypatch):
    monkeypatch.setenv("RBLN_CUDA_KERNELS", "torch")  # so that every product is cuBLAS's
    asked = {"prompt_token_ids": tiny.token_ids(9), "max_new_tokens": 8, "ignore_eos": True}
    models = [rbln_cli.load(artifact("llama", target="cuda")) for _ in range(2)]
    replies = [model.generate(**asked).token_ids for model in models]
    for decoder in models[0].runner.executor.decoders.values():
        decoder.cuda_graphs.clear()
    torch.cuda.empty_cache()
    assert models[1].generate(**asked).token_ids == replies[1]
