"""What the tests of target npu share."""

import copy
import json

import numpy as np
import torch

from rbln_cli.cli.main import app
from rbln_cli.engine.job import ForwardJob
from rbln_cli.targets.npu import sdk
from tests import oracle, tiny

FLASH = {"max_seq_len": 2048, "kvcache_partition_len": 1024}
REFUSED = {"dinov2": "no class for Dinov2Model", "opt_350m": "as OPT-350m does"}
ABSENT = ("smolvlm", "phi3", "smollm3", "granite", "qwen3_5_moe", "qwen3_5_moe_text")
REFUSED |= dict.fromkeys([*ABSENT, "gemma4_unified"], "no class for")
UNPROVED = ("mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_text", "gemma4_text", "qwen2_5_vl")
UNPROVED += ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma4", "gemma4_moe")
REFUSED |= dict.fromkeys(UNPROVED, "does not yet run")
IMAGES = [tiny.image(0), tiny.image(1)]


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
