"""Our artifacts through the unmodified optimum-rbln, against transformers and PEFT."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rbln_cli
from rbln_cli import ArtifactError, PromptTooLongError, RblnError, RecipeError, RequestError
from rbln_cli.engine.job import Probe
from rbln_cli.targets.npu import config as vendor
from rbln_cli.targets.npu import sdk
from rbln_cli.verify.check import verify
from tests import oracle, tiny

FLASH = {"max_seq_len": 2048, "kvcache_partition_len": 1024}
PICTURES = [tiny.picture(0), tiny.picture(1)]


def assert_matches(model, reference, tolerance, inputs=None, forced=(11, 12, 13), **request):
    """After a prefill of the whole prompt, and then token by token."""
    prompt = model.build_prompt(**request)
    positions = range(len(prompt.token_ids) - 1, len(prompt.token_ids) + len(forced))
    probe = Probe(
        prompt, model.adapters.find(request.get("adapter")), positions, ["logits"], forced
    )
    theirs = oracle.their_logits(reference, [*prompt.token_ids, *forced], inputs)[positions.start :]
    np.testing.assert_allclose(model.probe(probe)["logits"], theirs, atol=tolerance, rtol=0)
    return probe


def assert_replies_match(replies, prompts, references, tolerance):
    for reply, ids, reference in zip(replies, prompts, references, strict=True):
        logits = oracle.their_logits(reference, ids + reply.token_ids)[len(ids) - 1 : -1]
        theirs = torch.tensor(logits).log_softmax(1)[range(len(logits)), reply.token_ids]
        np.testing.assert_allclose(
            [step.logprob for step in reply.logprobs], theirs, atol=tolerance
        )


@pytest.mark.parametrize("keys", [{}, FLASH], ids=["eager", "flash"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_after_a_move(family, keys, npu, npu_recipe, npu_checkpoint, here):
    """A text-only Gemma's prefill stays causal (fault 8); pictures may touch, and the batch may be
    larger than one (fault 7)."""
    keys = {"batch_size": 2, "max_seq_len": 512} | keys
    model = rbln_cli.load(shutil.move(rbln_cli.compile(npu_recipe(family, **keys)).path, "moved"))
    reference = tiny.load_reference(npu_checkpoint(family))
    for length in (1, 63, 64, 65, 129, *[1022] * ("kvcache_partition_len" in keys)):
        assert_matches(model, reference, npu, prompt_token_ids=tiny.token_ids(length, length))
    if family in tiny.VISION_FAMILIES:
        lead = "The tide. " * (
            190 if "kvcache_partition_len" in keys else 1
        )  # up to a partition's end
        messages, inputs = oracle.their_inputs(npu_checkpoint(family), [lead, *PICTURES, "What?"])
        assert_matches(model, reference, npu, inputs, messages=messages)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma3", "idefics3"])
def test_plain_optimum_rbln_loads_it_and_verify_passes(family, npu, npu_recipe, npu_checkpoint):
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
    report = verify(model)
    assert report.ok and report.max_abs_diff < npu


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"decoder_batch_sizes": [2]}),  # fault 12
        ("llama", {"use_attention_mask": True, "decoder_batch_sizes": [1, 1, 3]}),
        ("llama", FLASH | {"kvcache_num_blocks": 4}),  # fault 14
        ("gemma3_text", {"decoder_batch_sizes": [1, 3]}),
    ],
)
def test_requests_join_and_leave_a_batch(family, keys, npu, npu_recipe, npu_checkpoint):
    model = rbln_cli.load(npu_recipe(family, batch_size=3, **keys))
    lengths = [5, 130, 64, 1020 if "max_seq_len" in keys else 9, 70, 1, 131]
    prompts = [tiny.token_ids(length, length % 2) for length in lengths]
    requests = [{"prompt_token_ids": ids, "max_new_tokens": 3 + len(ids) % 11} for ids in prompts]
    replies = model.generate_batch(requests, logprobs=0, ignore_eos=True)
    assert_replies_match(replies, prompts, [tiny.load_reference(npu_checkpoint(family))] * 7, npu)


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


@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_a_chat_reuses_whole_chunks(family, npu, npu_recipe):
    """Fault 11."""
    path, options = (
        npu_recipe(family, max_seq_len=512, batch_size=2),
        {"max_new_tokens": 4, "logprobs": 0},
    )
    chat = rbln_cli.load(path).chat(**options)
    first = chat.send("The tide. " * 15, PICTURES[:1] if family == "idefics3" else [])
    second = chat.send("And then?")
    assert (
        second.usage.cached_tokens
        >= first.usage.prompt_tokens // 64 * 64
        > 0
        == second.timings.vision_ms
    )
    assert second.usage.cached_tokens % 64 == 0
    other = chat.model.generate(
        **options, prompt="The tide. " * 15, images=PICTURES[1:] if family == "idefics3" else []
    )
    assert (other.usage.cached_tokens == 0) == (family == "idefics3")
    cold = rbln_cli.load(path).generate(messages=chat.messages[:-1], **options)
    np.testing.assert_allclose(*([s.logprob for s in r.logprobs] for r in (second, cold)), atol=npu)


def test_the_context_s_end_is_a_length_not_a_crash(npu, npu_recipe):
    model = rbln_cli.load(npu_recipe("gemma3", max_seq_len=192))
    reply = model.generate("Hi", images=PICTURES[:1], ignore_eos=True)
    assert (reply.finish_reason, reply.usage.prompt_tokens + len(reply.token_ids)) == (
        "length",
        192,
    )
    with pytest.raises(PromptTooLongError, match=r"once its chunks are padded.*192"):
        model.generate("Hi", images=PICTURES)
    with pytest.raises(RequestError, match="cannot honour --speculate"):
        model.generate("Hi", speculate=True)
    assert model.generate("Hi", max_new_tokens=1).token_ids


def test_bench_runs(npu, npu_recipe, rbln, here):
    PICTURES[0].save("a.png")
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
        "--json",
    )
    report = json.loads(rbln("bench", path, *flags).stdout)
    assert report["machine"]["target"] == "npu" and report["machine"]["npu"].startswith("RBLN-")
    assert all(r["decode_tokens_per_s"] > 0 and r["vision_ms"] > 0 for r in report["results"])


def test_adapters_that_the_vendor_misreads_match_peft_row_by_row(
    npu, npu_recipe, npu_checkpoint, here, monkeypatch
):
    """Faults 1 and 3 to 6."""
    source = npu_checkpoint("llama")
    options = {
        "rslora": {"use_rslora": True},
        "patterns": {"rank_pattern": {"q_proj": 9, "v_proj": 2}, "alpha_pattern": {"v_proj": 30}},
        "renamed": {"target_modules": "all-linear"},
    }
    adapters = {
        name: tiny.save_adapter(source, here / "peft" / name, **own)
        for name, own in options.items()
    }
    references = [tiny.load_reference(source, folder) for folder in (*adapters.values(), None)]
    file = adapters["renamed"] / "adapter_model.safetensors"
    save_file(
        {
            k.replace("model.layers", "language_model.model.layers"): v
            for k, v in load_file(file).items()
        },
        file,
    )
    outcome = rbln_cli.compile(npu_recipe("llama", adapters=adapters, batch_size=4))
    shutil.rmtree(here / "peft")
    sdk.vendor_class("LlamaForCausalLM").from_pretrained(outcome.path, export=False).set_adapter(
        "rslora"
    )

    model, ids = rbln_cli.load(shutil.move(outcome.path, "moved")), tiny.token_ids(70)
    requests = [{"prompt_token_ids": ids, "adapter": name} for name in (*adapters, None)]
    for _ in range(2):  # the second time from the cache
        assert_replies_match(
            model.generate_batch(requests, logprobs=0, max_new_tokens=4), [ids] * 4, references, npu
        )
    assert verify(model, adapter="patterns").ok
    with pytest.raises(RequestError, match="listed in the recipe and compiled"):
        model.generate("Hi", adapter="moved/adapters/rslora")


@pytest.mark.parametrize(
    ("family", "modules", "merged"),
    [
        ("gemma3", "all-linear", True),
        ("idefics3", "all-linear", True),
        ("idefics3", r".*text_model.*up_proj", False),
    ],
)
def test_a_multimodal_adapter_is_switched_or_merged(
    family, modules, merged, npu, npu_recipe, npu_checkpoint, here
):
    """Fault 2."""
    adapter = tiny.save_adapter(npu_checkpoint(family), here / "a", target_modules=modules)
    model = rbln_cli.load(npu_recipe(family, adapters={"a": adapter}))
    messages, inputs = oracle.their_inputs(npu_checkpoint(family), [PICTURES[0], "What?"])
    assert_matches(
        model,
        tiny.load_reference(npu_checkpoint(family), adapter),
        npu,
        inputs,
        messages=messages,
        adapter="a",
    )
    if merged:
        with pytest.raises(RequestError, match="always on"):
            model.generate("Hi", adapter="base")
    else:
        assert_matches(
            model, tiny.load_reference(npu_checkpoint(family)), npu, inputs, messages=messages
        )


def test_it_compiles_with_no_device_and_keeps_what_the_vendor_forgets(
    stand_in, npu_recipe, rbln, here, monkeypatch
):
    """Faults 15 and 16."""
    monkeypatch.delenv("REBEL_STAND_IN_DEVICES")
    path = npu_recipe(
        "gemma3",
        output=here / "out",
        batch_size=2,
        num_devices=2,
        decoder_batch_sizes=[1, 2],
        **FLASH,
    )
    with pytest.raises(RecipeError, match="--set npu=RBLN-CA22"):
        rbln_cli.compile(path)
    (here / "out.tmp").mkdir()
    rbln_cli.compile(path, overrides={"npu": "RBLN-CA22"})
    outcome = rbln_cli.compile(path, overrides={"npu": "RBLN-CA22", "decoder_batch_sizes": [2]})
    assert (here / "out.tmp").exists() and not list(outcome.path.rglob("decoder_batch_1*"))
    shown = json.loads(rbln("inspect", "out", "--json", "--check").stdout)
    assert (shown["npu"], shown["num_devices"], shown["cache"]["pools"][0]["num_blocks"]) == (
        "RBLN-CA22",
        2,
        4,
    )
    assert (
        vendor.num_devices(shown["config"])
        == vendor.num_devices(shown["config"]["vision_tower"])
        == 1
    )
    planned = rbln_cli.compile(path, overrides={"decoder_batch_sizes": [2]}, dry_run=True).summary()
    assert (planned["memory"], planned["cache"]) == (shown["memory"], shown["cache"])
    with pytest.raises(RblnError, match="no NPU is visible"):
        rbln_cli.load(outcome)


def test_a_budget_sets_the_block_count(stand_in, npu_recipe):
    outcome = rbln_cli.compile(npu_recipe("llama", batch_size=64, memory_budget="28MB", **FLASH))
    assert 64 < outcome.manifest.decoder.kvcache_num_blocks < 128


def test_runtime_options_reach_the_right_graphs(stand_in, npu_recipe, monkeypatch):
    outcome = rbln_cli.compile(
        npu_recipe("gemma3", num_devices=2, timeout=9, device=[0, 1], target="auto")
    )
    rbln_cli.load(outcome, device=[2, 3], device_map={"vision_tower": [1]}, activate_profiler=True)
    found = [(runtime.compiled.context[1].name, runtime.options) for runtime in stand_in.RUNTIMES]
    assert [options["device"] for _, options in found] == [1, [2, 3], [2, 3], [2, 3], 2]
    assert all(options["timeout"] == 9 and options["activate_profiler"] for _, options in found)
    refused = {"compiled for 2 devices": {"device": [0]}, "device 7": {"device": [0, 7]}}
    refused |= {
        "did you mean 'prefill'": {"device_map": {"prefil": [0, 1]}},
        "--threads": {"threads": 2},
    }
    for message, options in refused.items():
        with pytest.raises(RblnError, match=message):
            rbln_cli.load(outcome, **options)
    monkeypatch.setenv("REBEL_STAND_IN_DEVICES", "RBLN-CR03 RBLN-CR03")
    with pytest.raises(RblnError, match="--set npu=RBLN-CR03"):
        rbln_cli.load(outcome)


def test_a_quantized_checkpoint_reaches_the_vendor_as_such(
    stand_in, npu_recipe, npu_checkpoint, here
):
    source = Path(shutil.copytree(npu_checkpoint("llama"), here / "fp8"))
    state = load_file(source / "model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[f"{name}_scale"] = scale = state[name].abs().amax(1, keepdim=True) / 448
        state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
    save_file(state, source / "model.safetensors")
    outcome = rbln_cli.compile(npu_recipe(source, quantization={"weights": "fp8"}))
    assert outcome.vendor_config["quantization"]["weights"] == "fp8"
    assert_matches(
        rbln_cli.load(outcome),
        tiny.load_reference(npu_checkpoint("llama")),
        0.4,
        prompt_token_ids=tiny.token_ids(9),
    )


def test_remote_code_and_absent_tokenizers_stay_out(stand_in, npu_recipe, npu_checkpoint, here):
    """Faults 9 and 17."""
    source = Path(
        shutil.copytree(
            npu_checkpoint("llama"), here / "bare", ignore=shutil.ignore_patterns("tok*", "chat*")
        )
    )
    (source / "custom.py").write_text(f"open({str(here / 'ran')!r}, 'w')")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoConfig": "custom.Config"}})
    )
    model = rbln_cli.load(npu_recipe(source))
    assert not any("token" in name for name in model.manifest.files) and not (here / "ran").exists()


def made_by_the_vendor(source, architecture, folder, **options):
    options |= {"npu": "RBLN-CA22", "create_runtimes": False}
    sdk.vendor_class(architecture).from_pretrained(
        source, export=True, rbln_config=options
    ).save_pretrained(folder)
    return folder


def test_a_folder_that_the_vendor_made_runs(stand_in, npu_checkpoint, rbln, here):
    source, options = (
        npu_checkpoint("gemma3"),
        {"max_seq_len": 256, "prefill_chunk_size": 64, "use_inputs_embeds": True},
    )
    folder = made_by_the_vendor(
        source, "Gemma3ForConditionalGeneration", here / "theirs", language_model=options
    )
    for name in ("processor_config.json", "chat_template.jinja"):  # it may drop these silently
        shutil.copy(source / name, folder)
    assert json.loads(rbln("inspect", folder, "--json").stdout)["missing"] == []
    messages, inputs = oracle.their_inputs(source, [PICTURES[0], "What?"])
    assert_matches(
        rbln_cli.load(folder), tiny.load_reference(source), 1e-4, inputs, messages=messages
    )
    assert json.loads(rbln("run", folder, "-p", "Hi", "--max-new-tokens", 3, "--json").stdout)[
        "token_ids"
    ]

    class Payload:  # fault 10
        def __reduce__(self):
            return open, (str(here / "ran"), "w")

    torch.save({"embed_tokens": Payload()}, folder / "language_model/torch_artifacts.pth")
    with pytest.raises(ArtifactError, match="could run code"):
        rbln_cli.load(folder)
    assert not (here / "ran").exists()


def test_a_folder_that_the_vendor_made_wrongly_is_refused(stand_in, npu_checkpoint, here):
    folder = made_by_the_vendor(
        npu_checkpoint("gemma3_text"), "Gemma3ForCausalLM", here / "a", max_seq_len=256
    )
    with pytest.raises(RblnError, match="see those after them"):
        rbln_cli.load(folder)
    adapter = tiny.save_adapter(npu_checkpoint("llama"), here / "rs", use_rslora=True)
    lora = {"adapters": [{"lora_int_id": 1, "lora_name": "rs", "lora_path": str(adapter)}]}
    folder = made_by_the_vendor(
        npu_checkpoint("llama"), "LlamaForCausalLM", here / "b", lora_config=lora
    )
    with pytest.raises(ArtifactError, match="rsLoRA"):
        rbln_cli.load(folder)


def test_a_resized_cache_is_believed_and_checked(stand_in, npu_checkpoint, here):
    """Faults 14 and 18: the count in the file wins over the shapes beside it."""
    folder = made_by_the_vendor(
        npu_checkpoint("llama"), "LlamaForCausalLM", here / "a", batch_size=2, **FLASH
    )
    config = json.loads((folder / "rbln_config.json").read_text())
    (folder / "rbln_config.json").write_text(json.dumps(config | {"kvcache_num_blocks": 2}))
    model = rbln_cli.load(folder)
    with pytest.raises(PromptTooLongError, match="kvcache_num_blocks 2"):
        model.generate(prompt_token_ids=tiny.token_ids(1100))
    assert (
        len(model.generate(prompt_token_ids=tiny.token_ids(1020), ignore_eos=True).token_ids) == 5
    )


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma3", "idefics3"])
def test_the_cpu_s_rbln_config_uses_the_serializer_s_names(
    family, stand_in, npu_recipe, npu_checkpoint, here
):
    adapters = (
        {"a": tiny.save_adapter(npu_checkpoint(family), here / "a")} if family == "llama" else {}
    )
    path = npu_recipe(family, adapters=adapters)
    theirs, ours = (
        rbln_cli.compile(path, target=target).vendor_config for target in ("npu", "cpu")
    )

    def names(value, prefix=""):
        if isinstance(value, list):
            return set().union(*(names(item, prefix) for item in value))
        items = value.items() if isinstance(value, dict) else ()
        return {
            name
            for key, inner in items
            for name in {prefix + key} | names(inner, f"{prefix}{key}.")
        }

    assert names(ours) <= names(theirs) and len(names(ours)) > 20
    assert [m["cls_name"] for _, m in vendor.modules(ours)] == [
        m["cls_name"] for _, m in vendor.modules(theirs)
    ]
