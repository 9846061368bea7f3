"""The test that every family takes on an NPU, through the unmodified optimum-rbln."""

import json
import shutil

import pytest

import rbln_cli
from rbln_cli.verify.check import verify
from tests import oracle, oracle_tasks, tiny
from tests.targets.npu.checks import (
    ENCODERS,
    IMAGES,
    REFUSED,
    assert_matches,
    in_process,
    load_reference,
)


@pytest.mark.parametrize(
    "family", [f for f in (*tiny.FAMILIES, *tiny.OTHERS, *ENCODERS) if f not in REFUSED]
)
def test_a_compiled_and_moved_artifact_matches_transformers(
    family, npu, npu_recipe, npu_checkpoint, here, capsys
):
    source = npu_checkpoint(family)
    path = npu_recipe(family, batch_size=2)
    planned, outcome = rbln_cli.compile(path, dry_run=True).summary(), rbln_cli.compile(path)
    model = rbln_cli.load(shutil.move(outcome.path, "moved"))

    if family not in tiny.FAMILIES:
        flags, theirs = oracle_tasks.example(outcome.manifest, source)
        oracle_tasks.assert_record(in_process(capsys, "run", "moved", *flags), theirs, npu)
    else:
        reference = load_reference(source)
        for length in (1, 63, 64, 65, 129):
            assert_matches(model, reference, npu, prompt_token_ids=tiny.token_ids(length, length))
    if family in tiny.VISION_FAMILIES:
        messages, inputs = oracle.their_inputs(source, [IMAGES[0], "What?"])
        assert_matches(model, reference, npu, inputs, messages=messages)

    report = verify(model)
    assert report.ok and report.max_abs_diff < npu, [each for each in report.cases if not each.ok]
    shown = in_process(capsys, "inspect", "moved")
    for key in ("task", "input", "modules", "cache", "memory"):
        assert json.dumps(planned[key]) == json.dumps(shown[key]), key
    short = ["--prompt-tokens", 9] if model.manifest.text or model.manifest.decoder else []
    if model.manifest.decoder:
        short += ["--new-tokens", 2]
    (result,) = in_process(capsys, "bench", "moved", "--repeats", 1, *short)["results"]
    assert result["prefill_tokens_per_s"] > 0
