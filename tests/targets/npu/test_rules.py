"""All that works on target npu without the SDK."""

import json
from contextlib import nullcontext

import pytest
import transformers as tf

import rbln_cli
from benchmarks import pipelines, published
from rbln_cli import RblnError, RecipeError
from rbln_cli.models import FAMILIES
from rbln_cli.recipe.load import shipped_recipes
from rbln_cli.targets.npu.families import NPU_FAMILIES, vendor_task
from tests import tiny
from tests.targets.npu import true_shapes
from tests.targets.npu.checks import REFUSED

pytestmark = pytest.mark.usefixtures("without_sdk")
FLASH = {"max_seq_len": 4096, "kvcache_partition_len": 1024}
TEXT_INPUTS = ["input_ids", "attention_mask"]


@pytest.fixture
def long_llama(tmp_path):
    tf.LlamaConfig(**tiny.LLAMA | {"max_position_embeddings": 1 << 17}).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"npu": "RBLN-X"}, "'RBLN-X' is unknown.*RBLN-CA22"),
        ({"prefill_chunk_size": 100}, "multiple of 64, such as 128"),
        ({"max_seq_len": 200}, "multiple of prefill_chunk_size 64, such as 192"),
        ({"max_seq_len": 65536}, "ATOM's limit.*32768"),
        ({"max_seq_len": 32768, "npu": "RBLN-CR03"}, "REBEL's limit.*16384"),
        (FLASH | {"kvcache_partition_len": 512}, "outside ATOM's 1024 to 32768; set it to 1024"),
        (FLASH | {"kvcache_partition_len": 4096}, "set kvcache_partition_len to 2048"),
        ({"attn_impl": "flash_attn", "kvcache_partition_len": 1024}, "set max_seq_len to 2048"),
        (FLASH | {"attn_impl": "eager"}, "for flash attention"),
        (FLASH | {"kvcache_block_size": 64}, "must be 1024"),
        (FLASH | {"batch_size": 2, "kvcache_num_blocks": 4}, "from 5 to 8"),
        ({"batch_size": 2, "kvcache_num_blocks": 1}, "too few; use 2"),
        ({"batch_size": 2, "decoder_batch_sizes": [4]}, "set batch_size to 4"),
        ({"use_position_ids": True}, "use_position_ids must be false"),
        ({"quantization": {"weights": "int8"}}, "already quantized"),
        ({"quantization": {"kv_caches": "fp8"}}, "other than fp16"),
        ({"rbln_config": {"max_seq_len": 100}}, "move max_seq_len out"),
    ],
)
def test_each_rule_names_a_valid_value(keys, message, npu_recipe, long_llama):
    with pytest.raises(RecipeError, match=message):
        rbln_cli.compile(npu_recipe(long_llama, **keys))


@pytest.mark.parametrize(
    ("positions", "advice"),
    [(8192, "set that to 1024, and max_seq_len to 2048"), (1024, "set attn_impl: eager")],
)
def test_flash_attention_s_advice_fits_a_short_model(positions, advice, npu_recipe, tmp_path):
    tf.LlamaConfig(**tiny.LLAMA | {"max_position_embeddings": positions}).save_pretrained(tmp_path)
    with pytest.raises(RecipeError, match=advice):
        rbln_cli.compile(npu_recipe(tmp_path, attn_impl="flash_attn"))


def test_all_errors_are_reported_at_once(npu_recipe):
    keys = {"prefill_chunk_size": 128, "image_prefill_chunk_size": 128, "kvcache_block_size": 16}
    with pytest.raises(RecipeError) as caught:
        rbln_cli.compile(npu_recipe("gemma3", use_inputs_embeds=False, **keys))
    assert [line.split()[0] for line in str(caught.value).splitlines()] == [
        *keys,
        "use_inputs_embeds",
    ]


def test_several_adapters_on_gemma_are_explained(npu_recipe, npu_checkpoint, tmp_path):
    adapter = tiny.save_adapter(npu_checkpoint("gemma3_text"), tmp_path)
    with pytest.raises(RecipeError, match=r"cannot switch adapters on Gemma 3.*only one, merged"):
        rbln_cli.compile(npu_recipe("gemma3_text", adapters={"a": adapter, "b": adapter}))


def test_a_compile_without_the_sdk_says_how_to_install_it(npu_recipe, long_llama):
    words = r"(?s)pip install .*optimum-rbln==0\.12\.0.*rebel-compiler==0\.12\.0.*--target cpu,"
    with pytest.raises(RblnError, match=words):
        rbln_cli.compile(npu_recipe(long_llama))


def test_a_dry_run_estimates_memory_per_device(npu_recipe, long_llama):
    keys = FLASH | {"batch_size": 4, "dtype": "bfloat16"}
    one, four = (
        rbln_cli.compile(npu_recipe(long_llama, num_devices=n, **keys), dry_run=True)
        for n in (1, 4)
    )
    # Keys and values, layers, heads, tokens, head_dim, bytes, batch.
    cache_bytes = 2 * 2 * 2 * 4096 * 10 * 2 * 4
    assert one.summary()["memory"]["kv_cache_bytes"] == cache_bytes
    assert four.summary()["memory"]["total_bytes"] == one.summary()["memory"]["total_bytes"] // 4
    tight = rbln_cli.compile(npu_recipe(long_llama, memory_budget="2MB", **keys), dry_run=True)
    assert tight.summary()["cache"]["pools"][0]["num_blocks"] == 12


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        *((family, {}, f"{cause}.*--target cpu") for family, cause in REFUSED.items()),
        ("blip2", {"image_size": [32, 24], "interpolate_pos_encoding": True}, "only square"),
        ("mistral", {"use_attention_mask": True}, "leave use_attention_mask out"),
        ("qwen2", {"logits_to_keep": 0}, "must be 1 with a sliding window"),
        ("gpt_oss", {"use_attention_mask": True}, "use_attention_mask must be false"),
        ("qwen3_vl", {"use_attention_mask": True}, "use_attention_mask must be false"),
        ("qwen3_5", {"logits_to_keep": 0}, "must be 1 with recurrent layers"),
        ("qwen3_5", {"batch_size": 2, "decoder_batch_sizes": [1]}, "decode a whole batch"),
        ("mixtral", {"quantization": {"weights": "fp8"}}, "move quantization under"),
        ("qwen3_moe", {"quantization": {"weights": "fp8"}}, "for experts or recurrent layers"),
        ("gemma4_moe", {"image_prefill_chunk_size": 64}, "must be 128"),
        ("gemma4_moe", FLASH | {"max_image_tokens": 1120}, "hold an image's chunk of 1152"),
        ("llama_bare", {"logits_to_keep": 1}, "must be 0 for a model with no head"),
        ("llama_bare", {"max_seq_len": 100}, "such as 64"),
        ("llama_bare", {"quantization": {"weights": "fp8"}}, "only text models that chat"),
        ("colpali", {"max_seq_len": 100}, "such as 128"),
        ("colpali", {"prefill_chunk_size": 64}, "must equal max_seq_len"),
        ("colpali", {"attn_impl": "flash_attn"}, "cannot span partitions"),
        ("bert", {"npu": "RBLN-X"}, "'RBLN-X' is unknown"),
        ("bert", {"num_devices": 2}, "on one device"),
        ("bert", {"output_hidden_states": True}, "no output_hidden_states for BertModel"),
        ("clip_text", {"output_attentions": True}, "no output_attentions for CLIPTextModel"),
        ("bert", {"model_input_names": ["input_ids"]}, "needs attention_mask"),
        ("bert", {"model_input_names": [*TEXT_INPUTS, "position_ids"]}, "needs token_type_ids"),
        ("bert_answering", {"model_input_names": TEXT_INPUTS}, "needs token_type_ids"),
        ("bart_bare", {"model_input_names": [*TEXT_INPUTS, "position_ids"]}, "takes no position"),
        ("clip", {"model_input_names": TEXT_INPUTS}, "inputs are fixed"),
    ],
)
def test_what_the_vendor_lacks_is_refused_in_the_plan(family, keys, message, npu_recipe):
    with pytest.raises(RecipeError, match=message):
        rbln_cli.compile(npu_recipe(family, **keys), dry_run=True)


LONG_ROPE = {"short_factor": [1.0] * 5, "long_factor": [2.0] * 5, "factor": 8.0}
LONG_ROPE = tiny.rope("longrope", original_max_position_embeddings=64, **LONG_ROPE)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4", {}, "no layers that share keys and values"),
        ("gemma4_text", {}, "no layers that share keys and values"),
        ("gpt_oss", {}, "only in MXFP4"),
        ("llama", LONG_ROPE, "no LongRoPE"),
        ("qwen3_5_text", tiny.rope("linear", factor=2.0), "no scaled RoPE.*linear"),
        ("qwen2_5_vl", tiny.SLIDING | {"use_sliding_window": True}, "no sliding window"),
        ("mixtral", {"hidden_act": "relu"}, "no experts with the activation relu"),
    ],
)
def test_what_a_vendor_class_lacks_is_refused_by_name(family, changes, message, npu_recipe, here):
    folder = tiny.save(family, here / "model", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(RecipeError, match=f"{message}.*--target cpu"):
        rbln_cli.compile(npu_recipe(folder))


def test_every_family_has_a_row_that_allows_or_refuses_it():
    assert {family.architecture for family in FAMILIES} <= NPU_FAMILIES.keys()
    known = {(family.architecture, family.task) for family in FAMILIES}
    assert {(architecture, vendor_task(architecture)) for architecture, _ in known} <= known


def test_a_family_with_no_row_is_refused(npu_recipe, monkeypatch):
    monkeypatch.delitem(NPU_FAMILIES, "LlamaForCausalLM")
    with pytest.raises(RecipeError, match="no class for LlamaForCausalLM; use --target cpu"):
        rbln_cli.compile(npu_recipe("llama"), dry_run=True)


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("LlamaForCausalLM", "chat"),
        ("PhiForCausalLM", "chat"),
        ("Qwen2VLForConditionalGeneration", "chat"),
        ("BartForConditionalGeneration", "summarize"),
        ("RobertaForMaskedLM", "fill-mask"),
        ("BertForQuestionAnswering", "answer"),
        ("ColQwen2ForRetrieval", "retrieve"),
        ("DPTForDepthEstimation", "depth"),
        ("CLIPModel", "embed"),
        ("T5EncoderModel", "embed"),
    ],
)
def test_a_vendor_class_gets_the_task_of_its_head(architecture, task):
    assert vendor_task(architecture) == task


@pytest.mark.parametrize("target", ["cpu", "npu"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_seq_len": 8192}, "8192 is past the model's 4096 positions"),
        ({"batch_size": 2, "decoder_batch_sizes": [4]}, "above batch_size 2"),
        ({"phases": ["decode"]}, r"phases must be \[prefill, decode\]"),
        ({"logits_to_keep": 2}, "logits_to_keep must be 1, or 0"),
    ],
)
def test_the_shared_decoder_rules_hold_on_each_target(target, keys, message, npu_recipe):
    with pytest.raises(RecipeError, match=message):
        rbln_cli.compile(npu_recipe("llama", target=target, **keys), dry_run=True)


def test_unused_keys_are_named(npu_recipe, notes):
    keys = {"max_seq_len": [16, 32], "attn_impl": "eager", "output_attentions": True}
    rbln_cli.compile(npu_recipe("clip", **keys), dry_run=True, progress=notes)
    assert [note.partition(" has no effect")[0] for note in notes] == [
        "attn_impl",
        "prefill_chunk_size",
        "a list for max_seq_len",
        "output_attentions for texts",
    ]


DOWNLOADED = [name for name in shipped_recipes() if "smol" in name and name not in published.MODELS]
REFUSED_RECIPES = REFUSED | {"gemma4": "share keys and values"}
REFUSED_RECIPES |= dict.fromkeys(["smolvlm2", "phi4-mini", "qwen3.5-moe"], "no class for")
REFUSED_RECIPES |= dict.fromkeys(
    ["reranker", "sentiment", "ner", "mpnet", "embeddinggemma", "lcm"], "no class for"
)
del REFUSED_RECIPES["smolvlm"]  # that recipe's model is an Idefics3


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.real if n in DOWNLOADED else ()) for n in shipped_recipes()],
)
def test_every_shipped_recipe_passes_a_dry_run(name, here):
    overrides = {}
    if name in published.MODELS:
        overrides["model"] = str(published.folder(name))
    elif name in pipelines.FOLDERS:
        overrides["model"] = str(pipelines.write_settings(name, here / "model"))
    elif name not in DOWNLOADED:
        true_shapes.config(name).save_pretrained(here / "shape")
        overrides["model"] = "./shape"
    for npu in ("RBLN-CA22", "RBLN-CR03"):
        cause = REFUSED_RECIPES.get(name)
        with pytest.raises(RecipeError, match=cause) if cause else nullcontext():
            summary = rbln_cli.compile(
                name, target="npu", dry_run=True, overrides=overrides | {"npu": npu}
            ).summary()
            assert summary["memory"]["total_bytes"] < summary["memory"]["budget_bytes"]


def test_inspect_needs_only_rbln_config_json(rbln, here):
    def module(name, inputs, **options):
        graph = {
            "compiled_model_name": "compiled_model",
            "input_info": inputs,
            "npu": "RBLN-CA25",
            "num_devices": 2,
        }
        return {
            "cls_name": name,
            "optimum_rbln_version": "0.12.0",
            "_compile_cfgs": [graph],
        } | options

    buckets = [[["input_ids", [1, length], "int64"]] for length in (64, 128)]
    (here / "rbln_config.json").write_text(json.dumps(module("RBLNBertModelConfig", buckets)))
    shown = rbln("inspect", ".").stdout
    assert "2 x RBLN-CA25" in shown and "input_ids [1, 128]" in shown
    assert json.loads(rbln("inspect", ".", "--json").stdout)["missing"] == [
        "config.json",
        "compiled_model.rbln",
    ]
    assert "lacks compiled_model.rbln" in rbln("run", ".", "-p", "Hi", status=2).stderr
    (here / "rbln_config.json").write_text('{"_meta": {}}')
    assert "not from optimum-rbln 0.12" in rbln("inspect", ".", status=2).stderr


def test_doctor_shows_every_target(rbln):
    found = json.loads(rbln("doctor", "--json").stdout)["targets"]
    assert found["cpu"]["ready"] and found["cpu"]["isa"] in found["cpu"]["supported_isas"]
    assert all(state["ready"] != bool(state["missing"]) for state in found.values())
    assert all(name in rbln("doctor").stdout for name in ("cpu", "cuda", "npu"))


def test_cpu_refuses_npu_flags(artifact):
    with pytest.raises(RblnError, match="cpu cannot honour --device-map"):
        rbln_cli.load(artifact("llama"), device_map={"prefill": [0]})
