"""What is counted and reported. Nothing here depends on how long anything takes."""

import csv
import io
import itertools
import json
import time
from types import SimpleNamespace

import pytest
from PIL import Image

from rbln_cli import RblnError
from rbln_cli.bench.base import Case
from rbln_cli.bench.baseline import Baseline
from rbln_cli.bench.chat import ChatBench
from rbln_cli.bench.encoders import EncoderBench
from rbln_cli.bench.report import plan_cases
from rbln_cli.cli.bench import _allowed_percent
from tests import tiny

QUICK = ("--prompt-tokens", 20, "--new-tokens", 5, "--repeats", 2)


def spy(model, monkeypatch):
    """Records each step, and makes the clock tick once for each."""
    steps, run = [], model.runner.executor.run
    monkeypatch.setattr(model.runner.executor, "run", lambda step: steps.append(step) or run(step))
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(steps)))
    return steps


def test_every_repeat_does_all_the_work_though_the_model_ends_at_once(
    own_checkpoint, load, monkeypatch
):
    folder = own_checkpoint("gemma3")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(385))}))
    model, encoded = load(folder), itertools.count()
    steps, encode = spy(model, monkeypatch), model.runner.executor.execute
    monkeypatch.setattr(model.runner.executor, "execute", lambda *a: (next(encoded), encode(*a))[1])
    bench = ChatBench(model, Case(1, 60, 9), [tiny.image()])
    for _ in range(3):
        steps.clear()
        bench.sample()
        assert sum(len(step.token_ids) for step in steps) == 60 + 8
    assert next(encoded) == 3


def test_rates_are_summed_over_a_batch_that_stays_full(load, monkeypatch):
    model = load("llama", batch_size=4)
    steps = spy(model, monkeypatch)
    sample = ChatBench(model, Case(4, 40, 10)).sample()
    assert [len(step.token_ids) for step in steps if step.graph != "prefill"] == [4] * 9
    assert (sample.decode_tokens_per_s, sample.tpot_ms) == (4, 1000)
    assert sample.prefill_tokens_per_s == 160 / (len(steps) - 9)


def test_depth_is_in_the_context_and_not_in_the_time(load, monkeypatch):
    model = load("gemma3_text")
    steps = spy(model, monkeypatch)
    assert ChatBench(model, Case(1, 32, 3, depth=100)).sample().prefill_tokens_per_s == 16
    assert steps[-1].positions == [133]


def test_flags_beat_the_recipe_and_defaults_fit_the_context(load):
    assert plan_cases(load("llama"), {}) == [Case(1, 192, 64)]
    model = load(
        "llama",
        batch_size=2,
        bench={"prompt_tokens": [8, 16], "new_tokens": 4, "batch_sizes": [1, 2]},
    )
    assert plan_cases(model, {"batch_sizes": [2]}) == [Case(2, 8, 4), Case(2, 16, 4)]
    for asked, cause in (
        ({"batch_sizes": [3]}, "--set batch_size=3"),
        ({"depth": [250]}, "max_seq_len is 256"),
    ):
        with pytest.raises(RblnError, match=cause):
            plan_cases(model, asked)


def test_json_output_and_the_comparison_with_a_baseline(artifact, rbln, here):
    flags = ("bench", artifact("llama"), *QUICK)
    report = json.loads(rbln(*flags, "--json", "--threads", 1).stdout)
    (result,) = report["results"]
    assert (report["machine"]["threads"], report["machine"]["target"]) == (1, "cpu") and report[
        "machine"
    ]["isa"]
    assert (
        result["batch_size"],
        result["prompt_tokens"],
        result["new_tokens"],
        len(result["samples"]),
    ) == (1, 20, 5, 2)
    assert all(
        result[name] > 0 for name in ("ttft_ms", "tpot_ms", "peak_rss_bytes", "bandwidth_share")
    )
    for changes, status, words in (
        ({"prefill_tokens_per_s": 1e-9, "decode_tokens_per_s": 1e-9}, 0, "within 5%"),
        ({"decode_tokens_per_s": 1e15}, 1, "decode_tokens_per_s went from"),
        ({"prompt_tokens": 21}, 2, "no figures for batch 1, prompt 20"),
    ):
        (here / "base.json").write_text(
            json.dumps(report | {"results": [result | changes]}), "utf-16"
        )
        assert (
            words
            in rbln(
                *flags, "--baseline", "base.json", "--max-regression", "5%", status=status
            ).stderr
        )
    assert "needs --baseline" in rbln(*flags, "--max-regression", 5, status=2).stderr


RESULT = {"batch_size": 1, "prompt_tokens": 8, "new_tokens": 2, "depth": 0, "image_tokens": 9}
RESULT |= {"adapter": None, "prefill_tokens_per_s": 50, "decode_tokens_per_s": 20, "vision_ms": 4}


def compare(path, *earlier, **now):
    path.write_text(json.dumps({"results": [RESULT | changes for changes in earlier]}))
    return Baseline(path).compare([SimpleNamespace(**RESULT | now)])


@pytest.mark.parametrize("figure", ["prefill_tokens_per_s", "decode_tokens_per_s", "vision_ms"])
def test_a_baseline_that_could_not_fail_is_refused(figure, tmp_path):
    for value in (float("nan"), "nan", float("inf"), -float("inf"), 0, -3, None):
        with pytest.raises(RblnError, match=figure):
            compare(tmp_path / "a.json", {figure: value})
        if value in (0, None):
            with pytest.raises(RblnError, match="this run does not"):
                compare(tmp_path / "a.json", {}, **{figure: value})


def test_a_case_that_a_baseline_holds_twice_is_compared_with_both(tmp_path):
    changes = compare(tmp_path / "a.json", {"decode_tokens_per_s": 40}, {}, vision_ms=5)
    assert [round(change.slower_percent) for change in changes] == [0, 50, 20, 0, 0, 20]


def test_a_limit_that_could_not_fail_is_refused_or_named(tmp_path, capsys):
    for text in ("nan", "inf", "-5", "1e400", "9" * 400):
        with pytest.raises(RblnError, match="takes a percentage"):
            _allowed_percent(text, tmp_path)
    assert _allowed_percent("100", tmp_path) == 100 and "never fail" in capsys.readouterr().err


def test_each_page_of_a_tiff_is_timed(load, here):
    tiny.image(0).save("scan.tif", save_all=True, append_images=[tiny.image(1)])
    model = load("clip_vision")
    bench = EncoderBench(model, Case(1, 0, 0), ["scan.tif"])
    result = bench.result([bench.sample()], 0, None)
    assert result.image_tokens == 2 * model.manifest.vision.tokens_per_tile


def test_table_csv_plot_and_profile(artifact, checkpoint, rbln, here):
    tiny.image().save("a.png")
    flags = ("bench", artifact("gemma3", batch_size=2), *QUICK, "--batch-sizes", "1,2")
    shown = rbln(
        *flags, "--image", "a.png", "--plot", "out/a.png", "--profile", "trace.json"
    ).stdout
    assert all(word in shown for word in ("Vision", "GB/s", "linear mlp.fc1", "paged_attention"))
    assert Image.open("out/a.png").width > 500
    events = json.loads((here / "trace.json").read_text())["traceEvents"]
    assert {event["cat"] for event in events} == {
        "compiled_model",
        "prefill",
        "image_prefill",
        "decoder_batch_2",
    }
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)
    tiny.save_adapter(checkpoint("gemma3"), here / "=a,b")
    rows = list(csv.DictReader(io.StringIO(rbln(*flags, "--csv", "--adapter", "=a,b").stdout)))
    assert [(row["batch_size"], row["adapter"]) for row in rows] == [("1", "'=a,b"), ("2", "'=a,b")]
