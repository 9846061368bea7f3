"""Language models through the unmodified optimum-rbln: edges, batches and caches."""

import numpy as np
import pytest
import torch

import rbln_cli
from rbln_cli import PromptTooLongError, RequestError
from rbln_cli.targets.npu import sdk
from tests import oracle, tiny
from tests.targets.npu.checks import (
    FLASH,
    IMAGES,
    assert_matches,
    assert_replies_match,
    in_process,
    load_reference,
)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "opt", "gemma2", "gemma3", "idefics3", "qwen3_5", "gemma4_moe"]
)
def test_flash_attention_matches_across_a_partition(family, npu, npu_recipe, npu_checkpoint):
    """Images may touch, and the batch may be larger than one."""
    model = rbln_cli.load(npu_recipe(family, batch_size=2, **FLASH))
    reference = tiny.load_reference(npu_checkpoint(family))
    for length in (65, 1022):
        assert_matches(model, reference, npu, prompt_token_ids=tiny.token_ids(length, length))
    if family in tiny.VISION_FAMILIES:
        lead = "The tide. " * 190  # up to a partition's end
        messages, inputs = oracle.their_inputs(npu_checkpoint(family), [lead, *IMAGES, "What?"])
        assert_matches(model, reference, npu, inputs, messages=messages)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma3", "idefics3", "llava_next"])
def test_plain_optimum_rbln_loads_our_artifact(family, npu, npu_recipe, npu_checkpoint):
    outcome = rbln_cli.compile(npu_recipe(family))
    theirs = sdk.vendor_class(outcome.manifest.architecture).from_pretrained(
        outcome.path, export=False
    )
    ids = torch.tensor([tiny.token_ids(70)])
    extra = {"token_type_ids": torch.zeros_like(ids)} if family == "gemma3" else {}
    made = theirs.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, **extra
    )
    model = rbln_cli.load(outcome)
    assert (
        made[0, 70:].tolist() == model.generate(prompt_token_ids=ids[0], max_new_tokens=5).token_ids
    )


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"decoder_batch_sizes": [2]}),
        ("llama", {"use_attention_mask": True, "decoder_batch_sizes": [1, 1, 3]}),
        ("llama", FLASH | {"kvcache_num_blocks": 4}),
        ("gemma3_text", {"decoder_batch_sizes": [1, 3]}),
        ("mistral", {}),  # every layer slides
        ("qwen2", {"use_attention_mask": True}),
        ("opt", {}),
        ("gpt_oss", {"decoder_batch_sizes": [1, 3]}),
        ("qwen3_5_text", {}),
        ("qwen3_vl", {"decoder_batch_sizes": [2]}),
    ],
)
def test_requests_join_and_leave_a_batch(family, keys, npu, npu_recipe, npu_checkpoint):
    model = rbln_cli.load(npu_recipe(family, batch_size=3, **keys))
    lengths = [5, 130, 64, 1020 if "max_seq_len" in keys else 9, 70, 1, 131]
    prompts = [tiny.token_ids(length, length % 2) for length in lengths]
    requests = [{"prompt_token_ids": ids, "max_new_tokens": 3 + len(ids) % 11} for ids in prompts]
    replies = model.generate_batch(requests, logprobs=0, ignore_eos=True)
    assert_replies_match(replies, prompts, [load_reference(npu_checkpoint(family))] * 7, npu)


def test_rows_are_sorted_where_the_device_needs_it(
    stand_in, npu_recipe, npu_checkpoint, monkeypatch
):
    monkeypatch.setenv("REBEL_STAND_IN_DEVICES", "RBLN-CR13")
    outcome = rbln_cli.compile(npu_recipe("llama", batch_size=3, **FLASH))
    assert outcome.vendor_config["_requires_batch_sort"]
    prompts = [tiny.token_ids(length) for length in (5, 30)]
    replies = rbln_cli.load(outcome).generate_batch(
        [{"prompt_token_ids": p} for p in prompts], logprobs=0, max_new_tokens=4
    )
    assert_replies_match(replies, prompts, [tiny.load_reference(npu_checkpoint("llama"))] * 2, 1e-4)


def test_recurrent_states_keep_their_rows_and_are_never_reused(
    stand_in, npu_recipe, npu_checkpoint, monkeypatch
):
    monkeypatch.setenv("REBEL_STAND_IN_DEVICES", "RBLN-CR13")
    outcome = rbln_cli.compile(npu_recipe("qwen3_5_text", batch_size=2, **FLASH))
    assert not outcome.vendor_config["_requires_batch_sort"]
    model, prompts = rbln_cli.load(outcome), [tiny.token_ids(n) for n in (70, 140, 150)]
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    replies = model.generate_batch(requests, logprobs=0, max_new_tokens=4)
    references = [tiny.load_reference(npu_checkpoint("qwen3_5_text"))] * 3
    assert_replies_match(replies, prompts, references, 1e-4)
    assert not any(reply.usage.cached_tokens for reply in replies)


@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_a_chat_reuses_whole_chunks(family, npu, npu_recipe):
    path, options = (
        npu_recipe(family, max_seq_len=512, batch_size=2),
        {"max_new_tokens": 4, "logprobs": 0},
    )
    chat = rbln_cli.load(path).chat(**options)
    first = chat.send("The tide. " * 15, IMAGES[:1] if family == "idefics3" else [])
    second = chat.send("And then?")
    assert (
        second.usage.cached_tokens
        >= first.usage.prompt_tokens // 64 * 64
        > 0
        == second.timings.vision_ms
    )
    assert second.usage.cached_tokens % 64 == 0
    other = chat.model.generate(
        **options, prompt="The tide. " * 15, images=IMAGES[1:] if family == "idefics3" else []
    )
    assert (other.usage.cached_tokens == 0) == (family == "idefics3")
    cold = rbln_cli.load(path).generate(messages=chat.messages[:-1], **options)
    np.testing.assert_allclose(*([s.logprob for s in r.logprobs] for r in (second, cold)), atol=npu)


def test_a_full_context_finishes_with_reason_length(npu, npu_recipe):
    model = rbln_cli.load(npu_recipe("gemma3", max_seq_len=192))
    reply = model.generate("Hi", images=IMAGES[:1], ignore_eos=True)
    assert (reply.finish_reason, reply.usage.prompt_tokens + len(reply.token_ids)) == (
        "length",
        192,
    )
    with pytest.raises(PromptTooLongError, match=r"once its chunks are padded.*192"):
        model.generate("Hi", images=IMAGES)
    with pytest.raises(RequestError, match="cannot honour --speculate"):
        model.generate("Hi", speculate=True)
    assert model.generate("Hi", max_new_tokens=1).token_ids


def test_bench_sweeps_batches_with_an_image(npu, npu_recipe, here, capsys):
    IMAGES[0].save("a.png")
    path = rbln_cli.compile(npu_recipe("idefics3", batch_size=2)).path
    flags = (
        "--batch-sizes",
        "1,2",
        "--prompt-tokens",
        150,
        "--new-tokens",
        4,
        "--image",
        "a.png",
    )
    report = in_process(capsys, "bench", path, *flags)
    assert report["machine"]["target"] == "npu" and report["machine"]["npu"].startswith("RBLN-")
    assert all(r["decode_tokens_per_s"] > 0 and r["vision_ms"] > 0 for r in report["results"])
