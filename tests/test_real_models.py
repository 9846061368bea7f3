"""The shipped recipes, on their real weights."""

import csv
import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import transformers as tf
from PIL import Image

import rbln_cli
from benchmarks.common import downloaded
from examples.train_adapter import STYLES, train
from rbln_cli.verify.check import verify
from tests import oracle, oracle_tasks, tiny
from tests.reference_pages import DOCS

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def cat(tmp_path_factory):
    path = tmp_path_factory.mktemp("cat") / "cat.jpg"
    Image.fromarray(skimage.data.chelsea()).save(path, quality=95)
    return path


def test_smolvlm_sees_the_cat_and_matches_transformers(cat, rbln, here):
    rbln_cli.compile("smolvlm.yaml")
    record = json.loads(rbln("run", "--image", cat, "--max-new-tokens", 20, "--json").stdout)
    assert "cat" in record["text"].lower() and record["usage"]["image_tokens"] == 64
    assert verify(rbln_cli.load(), images=[cat]).ok


def test_smolvlm_s_split_tiles_equal_its_processor_s(cat, here):
    model = rbln_cli.load(rbln_cli.compile("smolvlm", overrides={"image.do_image_splitting": True}))
    parts = [{"type": "image", "image": Image.open(cat)}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": parts}]
    processor = tf.AutoProcessor.from_pretrained(model.manifest.source.model, backend="pil")
    theirs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="np"
    )
    ours = model.build_prompt(messages=messages)
    assert ours.token_ids == theirs["input_ids"][0].tolist() and len(ours.tiles) == 13
    assert np.array_equal(
        [tile.values() for tile in ours.tiles], theirs["pixel_values"][0].transpose(0, 2, 3, 1)
    )


def test_smolvlm2_sees_the_cat_and_matches_transformers(cat, rbln, here):
    rbln("compile", "smolvlm2.yaml")
    record = json.loads(rbln("run", "--image", cat, "--max-new-tokens", 20, "--json").stdout)
    assert "cat" in record["text"].lower() and record["usage"]["image_tokens"] == 64
    assert json.loads(rbln("verify", "--image", cat, "--json").stdout)["ok"]


def test_smolvlm2_s_split_tiles_equal_its_processor_s(cat, here):
    overrides = {"image.do_image_splitting": True}
    model = rbln_cli.load(rbln_cli.compile("smolvlm2", overrides=overrides))
    messages, theirs = oracle.their_inputs(downloaded("smolvlm2"), [Image.open(cat), "What is it?"])
    ours = model.build_prompt(messages=messages)
    assert ours.token_ids == theirs["input_ids"][0].tolist() and len(ours.tiles) == 13
    assert np.array_equal(
        [tile.values() for tile in ours.tiles], theirs["pixel_values"][0].permute(0, 2, 3, 1)
    )


def test_the_shipped_adapters_differ_in_one_batch(here):
    requests = [
        {"prompt": "What is the capital of Italy?", "adapter": name}
        for name in (None, "pirate", "json")
    ]
    base, pirate, as_json = (
        r.text for r in rbln_cli.load("smollm2-adapters").generate_batch(requests)
    )
    assert "Rome" in base and pirate.startswith("Arr") and "Rome" in json.loads(as_json)["answer"]


def test_an_adapter_trained_by_peft_shows_in_smollm2_s_reply(here):
    train("pirate", here / "pirate")
    model = rbln_cli.load("smollm2")
    question = "What is the capital of Italy?"
    base, adapted = (
        model.generate(question, adapter=name, max_new_tokens=30).text
        for name in (None, "./pirate")
    )
    assert (
        "Rome" in base
        and "Arr" not in base
        and adapted.startswith(STYLES["pirate"].partition("{")[0])
    )
    assert verify(model, adapter="./pirate").ok


def test_the_manual_s_python_example_runs(cat, here, capsys):
    shutil.copy(cat, "cat.jpg")
    page = (DOCS / "python.md").read_text()
    exec(page.split("```python")[1].split("```")[0])
    assert "cat" in capsys.readouterr().out.lower()


def test_minilm_is_pooled_and_normalised_as_its_card_says(here):
    texts = ["A cat sleeps.", "A kitten is napping on the sofa in the sun.", "Tax law"]
    model = rbln_cli.load(rbln_cli.compile("minilm", overrides={"quantization": None}))
    name = model.manifest.source.model
    given = tf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    states = tf.AutoModel.from_pretrained(name)(**given).last_hidden_state.detach()
    sums = (states * given.attention_mask[..., None]).sum(1)
    np.testing.assert_allclose(model.embed(texts), sums / sums.norm(dim=1, keepdim=True), atol=1e-5)


def test_depth_anything_matches_over_the_real_backbone(cat, recipe, here):
    model = tf.DepthAnythingForDepthEstimation(tf.DepthAnythingConfig())
    tiny.randomize([*model.neck.named_parameters(), *model.head.named_parameters()])
    model.backbone.load_state_dict(
        tf.AutoModel.from_pretrained("facebook/dinov2-small").state_dict()
    )
    model.save_pretrained("depth")
    tf.DPTImageProcessorPil(size={"height": 140, "width": 210}).save_pretrained("depth")
    theirs = oracle_tasks.depth(model.eval().requires_grad_(False), "depth", Image.open(cat))
    ours = rbln_cli.load(recipe(here / "depth")).depth(cat)
    assert theirs.std() > 0.1 and np.abs(ours - theirs).max() < 1e-4 * theirs.max()


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.S)


def run_shell_blocks(page, **variables):
    script = "".join(text for language, text in blocks_of(page) if language == "sh")
    assert all(f"${name}" in script for name in variables)
    env = os.environ | variables | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    command = ["bash", "-eo", "pipefail", "-c", script]
    done = subprocess.run(command, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manual_s_ci_scripts_run(here):
    Path("model.yaml").write_text(dict(blocks_of("ci.md"))["yaml"])
    output = run_shell_blocks("ci.md", MAX_SLOWER="100")  # no test judges speed
    assert "France: Paris\nItaly: " in output and '"ok": true' in output


def test_the_guide_runs(here):
    shutil.copy(DOCS / "guide.md", "sample.txt")
    output = run_shell_blocks("guide.md")
    assert "Paris" in output and "Mean KL" in output
    assert len(list(csv.DictReader(Path("answers.csv").read_text().splitlines(keepends=True)))) == 2
