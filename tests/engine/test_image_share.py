"""How the engine shares its time between an image and the other requests, on a made-up clock."""

from types import SimpleNamespace

import pytest

from rbln_cli.engine import engine
from rbln_cli.targets.cpu import executor
from tests import tiny

STEP_SECONDS, SLICE_SECONDS = 0.005, 0.05


@pytest.mark.parametrize(("is_interactive", "low", "high"), [(True, 0.4, 0.5), (False, 0, 0.1)])
def test_a_stream_keeps_its_share_and_a_batch_gives_way(
    is_interactive, low, high, load, monkeypatch
):
    model, clock = load("gemma3", batch_size=2, max_seq_len=512), [0.0]
    run_ops = model.runner.executor._run_ops

    def timed(role, program, step):
        for done in run_ops(role, program, step):
            if role == "vision":
                clock[0] += SLICE_SECONDS
                yield done
        clock[0] += STEP_SECONDS if role == "decoder" else 0

    monkeypatch.setattr(executor, "SLICE_SECONDS", 0)  # a slice is one op
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(model.runner.executor, "_run_ops", timed)
    stream = model.prepare(model.parse({"prompt": "Hi", "ignore_eos": True}))
    image = model.prepare(model.parse({"images": [tiny.image()], "max_new_tokens": 1}))
    stream.is_interactive = image.is_interactive = is_interactive
    model.submit(stream)
    model.submit(image)
    while image.vision_progress < 1:
        model.step()
    assert not stream.finished and low < len(stream.token_ids) * STEP_SECONDS / clock[0] < high
