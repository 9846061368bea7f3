"""Folders that optimum-rbln itself made."""

import json
import shutil

import pytest
import torch

import rbln_cli
from rbln_cli import ArtifactError, PromptTooLongError, RblnError
from rbln_cli.verify.check import verify
from tests import oracle, oracle_tasks, tiny
from tests.targets.npu.checks import FLASH, IMAGES, assert_matches, in_process, made_by_the_vendor


def vendor_folder(source, folder, **options):
    name = json.loads((source / "config.json").read_text())["architectures"][0]
    made_by_the_vendor(source, name, folder, **options)
    for file in (*source.glob("*processor_config.json"), *source.glob("*.jinja")):
        shutil.copy(file, folder)  # it may drop these silently
    return folder


def test_a_folder_that_the_vendor_made_runs(stand_in, npu_checkpoint, here, capsys):
    source, options = (
        npu_checkpoint("gemma3"),
        {"max_seq_len": 256, "prefill_chunk_size": 64, "use_inputs_embeds": True},
    )
    folder = vendor_folder(source, here / "theirs", language_model=options)
    assert in_process(capsys, "inspect", folder)["missing"] == []
    messages, inputs = oracle.their_inputs(source, [IMAGES[0], "What?"])
    assert_matches(
        rbln_cli.load(folder), tiny.load_reference(source), 1e-4, inputs, messages=messages
    )
    assert in_process(capsys, "run", folder, "-p", "Hi", "--max-new-tokens", 3)["token_ids"]

    class Payload:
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


def test_the_block_count_of_a_resized_cache_is_enforced(stand_in, npu_checkpoint, here):
    """The count in the file wins over the shapes beside it."""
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


LANGUAGE = {"max_seq_len": 256, "use_inputs_embeds": True}
MADE = {
    "mistral": {"max_seq_len": 256, "batch_size": 2},
    "llava_next": {"language_model": LANGUAGE},
    "blip2": {"language_model": LANGUAGE, "qformer": {"image_text_hidden_size": 36}},
    "qwen3_bare": {"max_seq_len": 200, "batch_size": 2},  # its second chunk would overrun
    "bert": {"max_seq_len": [32, 128], "batch_size": 2},
    "bert_answering": {"max_seq_len": 128},
    "bart_bare": {"max_seq_len": 128},
    "clip_text": {"batch_size": 3},
    "clip_vision_projected": {"batch_size": 2, "output_hidden_states": True},
    "siglip": {"image_size": [32, 28], "interpolate_pos_encoding": True},
    "colpali": {"batch_size": 2, "vlm": {"language_model": {"max_seq_len": 128}}},
    "depth_anything": {"image_size": [20, 28]},
}


@pytest.mark.parametrize("family", MADE)
def test_verify_and_bench_take_each_family(family, stand_in, npu_checkpoint, here, capsys):
    source = npu_checkpoint(family)
    folder = vendor_folder(source, here / "theirs", **MADE[family])
    assert in_process(capsys, "inspect", folder)["missing"] == []
    report = in_process(capsys, "verify", folder, "--source", source)
    assert report["ok"] and report["max_abs_diff"] < oracle.TOLERANCE
    short = ["--new-tokens", 2, "--prompt-tokens", 9] if family in tiny.FAMILIES else []
    assert in_process(capsys, "bench", folder, "--repeats", 1, *short)["results"][0]["ttft_ms"] > 0


def test_bart_rows_become_beams_and_verify_shows_a_dropped_bias(
    stand_in, npu_checkpoint, here, capsys
):
    source = npu_checkpoint("bart")
    folder = vendor_folder(source, here / "theirs", batch_size=7, use_attention_mask=True)
    model = rbln_cli.load(folder)
    assert (model.runner.slots, model.runner.max_beams) == (2, 3)
    assert not verify(model, source=str(source)).ok
    unbiased, text = tiny.load_reference(source), oracle_tasks.TEXTS[1]
    unbiased.final_logits_bias.zero_()
    expected = oracle_tasks.summary(unbiased, source, text)
    oracle_tasks.assert_record(in_process(capsys, "run", folder, "-p", text), expected)
    assert in_process(capsys, "bench", folder, "--repeats", 1, "--new-tokens", 3)["results"]


def test_the_class_that_was_compiled_decides_the_task(stand_in, npu_checkpoint, here):
    source = npu_checkpoint("qwen2")
    model = rbln_cli.load(made_by_the_vendor(source, "Qwen2Model", here / "a", max_seq_len=128))
    assert model.manifest.task == "embed" and verify(model, source=str(source)).ok


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"model_input_names": ["input_ids"]}, "attend to its padding"),
        ("llava_next_siglip", {"language_model": LANGUAGE}, r"image_features.*\[1, 36, 48\]"),
        ("blip2", {"language_model": LANGUAGE}, r"encoder_hidden_states.*\[1, 37, 24\]"),
        ("llama_bare", {"use_attention_mask": True, "use_position_ids": True}, "see those after"),
        ("llama_bare", {"max_seq_len": 64}, "overruns its cache"),
        ("llama_bare", {"logits_to_keep": 1}, "logits_to_keep"),
        ("mistral", {"logits_to_keep": 0}, "logits_to_keep"),
        ("siglip", {"output_attentions": True}, "attention weights"),
    ],
)
def test_options_that_would_go_wrong_are_refused(
    family, options, message, stand_in, npu_checkpoint, here
):
    folder = vendor_folder(npu_checkpoint(family), here / "theirs", **options)
    with pytest.raises(RblnError, match=message):
        rbln_cli.load(folder).encode(image=IMAGES[0])
