"""What the tests of target npu share."""

import copy
import json
import re

import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from rbln_cli.cli.main import app
from rbln_cli.engine.job import ForwardJob
from rbln_cli.targets.npu import sdk
from tests import oracle, tiny

FLASH = {"max_seq_len": 2048, "kvcache_partition_len": 1024}
REFUSED = {"dinov2": "no class for Dinov2Model", "opt_350m": "as OPT-350m does"}
ABSENT = ("smolvlm", "phi3", "smollm3", "granite", "qwen3_5_moe", "qwen3_5_moe_text")
REFUSED |= dict.fromkeys([*ABSENT, "gemma4_unified"], "no class for")
ENCODERS = ["roberta_masked", "roberta_classifier", "roberta_reranker", "xlmroberta_embed"]
ENCODERS += ["xlmroberta_reranker", "distilbert_answering", "modernbert_masked"]
LACKED = ["bert_reranker", "bert_tagger", "distilbert_classifier", "mpnet_embed", "embedding_gemma"]
REFUSED |= dict.fromkeys(LACKED, "no class for")
IMAGES = [tiny.image(0), tiny.image(1)]


def to_mxfp4(folder):
    """Gives a gpt-oss checkpoint random experts in the format that it is published in."""
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        count, inputs, outputs = tensors.pop(name).shape
        shape, drawn = (
            (count, outputs, inputs // 32),
            {"generator": generator, "dtype": torch.uint8},
        )
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **drawn)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, **drawn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.amend(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def load_reference(checkpoint):
    """transformers unpacks MXFP4 into bfloat16, whatever it is asked for."""
    if "mxfp4" not in (checkpoint / "config.json").read_text():
        return tiny.load_reference(checkpoint)
    unpacked = tf.Mxfp4Config(dequantize=True)
    return tf.GptOssForCausalLM.from_pretrained(
        checkpoint,
        dtype=torch.float32,
        quantization_config=unpacked,
        experts_implementation="eager",
    ).float()


def assert_matches(model, reference, tolerance, inputs=None, forced=(11, 12, 13), **request):
    """After a prefill of the whole prompt, and then token by token."""
    prompt = model.build_prompt(**request)
    positions = range(len(prompt.token_ids) - 1, len(prompt.token_ids) + len(forced))
    probe = ForwardJob(
        prompt, model.adapters.find(request.get("adapter")), positions, ["logits"], forced
    )
    theirs = oracle.their_logits(reference, [*prompt.token_ids, *forced], inputs)[positions.start :]
    np.testing.assert_allclose(model.run_forward(probe)["logits"], theirs, atol=tolerance, rtol=0)
    return probe


def assert_replies_match(replies, prompts, references, tolerance):
    for reply, ids, reference in zip(replies, prompts, references, strict=True):
        logits = oracle.their_logits(reference, ids + reply.token_ids)[len(ids) - 1 : -1]
        theirs = torch.tensor(logits).log_softmax(1)[range(len(logits)), reply.token_ids]
        np.testing.assert_allclose(
            [step.logprob for step in reply.logprobs], theirs, atol=tolerance
        )


def made_by_the_vendor(source, architecture, folder, **options):
    options = copy.deepcopy(options) | {"npu": "RBLN-CA22", "create_runtimes": False}
    sdk.vendor_class(architecture).from_pretrained(
        source, export=True, rbln_config=options
    ).save_pretrained(folder)
    return folder


def in_process(capsys, *arguments):
    """A command's JSON. A new process would spend seconds importing the SDK."""
    capsys.readouterr()
    assert not app([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(capsys.readouterr().out)
