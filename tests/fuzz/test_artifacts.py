"""A damaged artifact whose hashes agree gives a result or an RblnError, and nothing else."""

import hashlib
import json
import shutil
from contextlib import suppress

import numpy as np
import pytest

import rbln_cli
from rbln_cli.artifact import summary
from rbln_cli.artifact.reader import Artifact
from rbln_cli.targets.cpu import _native, program
from tests import tiny
from tests.fuzz.mutations import each_seed, garbled, mutated

pytestmark = pytest.mark.slow
INT8 = {"quantization": {"weights": "int8"}}
KINDS = {
    "gemma3": {"quantization": {"weights": "int4", "kv_caches": "fp8"}, "vision_tower": INT8},
    "idefics3": {"dtype": "bfloat16"},
    "llava_next": {"dtype": "float16"},
    "blip2": {},
    "llama": {"quantization": {"bits": 10}},
    "qwen3_5_moe": {"quantization": {"weights": "int4"}},
    "qwen3_vl": {},
    "qwen2_5_vl": {},
    "gemma4": INT8,
    "gemma4_moe": {},
    "bart": {},
    "bert_masked": INT8,
    "clip": {},
    "colpali": {},
    "depth_anything": {},
    "mpnet_reranker": INT8,
    "modernbert_mean": {},
    "roberta_tagger": {},
    "xl": INT8,
}
IMAGE = tiny.image()
REQUESTS = {
    "chat": {"prompt": "The cat sat.", "images": [IMAGE], "max_new_tokens": 3},
    "summarize": {"prompt": "The cat sat.", "max_new_tokens": 3},
    "fill-mask": {"text": "The [MASK] sat."},
    "rerank": {"prompt": "Who?", "text": ["The cat sat."]},
    "text-to-image": {"prompt": "A cat", "steps": 1, "output": "cat.png"},
    "depth": {"images": [IMAGE], "output": "depth.png"},
}


@pytest.fixture(autouse=True)
def on_the_heap(monkeypatch, here):
    """AddressSanitizer sees the ends of what malloc gives, and not those of a mapping."""
    reserve, weights = program.reserve, Artifact.weights

    def allocate(size):
        return np.zeros(size, np.uint8) if size < 1 << 24 else reserve(size)

    def copies(artifact, module):
        return {name: tensor.copy() for name, tensor in weights(artifact, module).items()}

    monkeypatch.setattr(program, "reserve", allocate)
    monkeypatch.setattr(Artifact, "weights", copies)


def damaged(content, name, rng):
    if name.endswith(".safetensors"):
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(mutated(json.loads(content[8:end]), rng)).encode()
        header += b" " * (-(8 + len(header)) % rng.choice((64, 64, 1)))
        return len(header).to_bytes(8, "little") + header + content[end:]
    if not name.endswith(".json") or rng.random() < 0.05:
        return garbled(content.decode(), rng).encode()
    tree = json.loads(content)
    part = rng.choice(
        [
            None,
            *sorted(
                {"ops", "values", "decoder", "text", "vision", "classes", "diffusion"} & {*tree}
            ),
        ]
    )
    if part and tree[part]:
        return json.dumps(tree | {part: mutated(tree[part], rng)}).encode()
    return json.dumps(mutated(tree, rng)).encode()


@pytest.mark.parametrize("subject", ["manifest", "graphs", "others"])
@pytest.mark.parametrize("family", KINDS)
def test_every_outcome_is_a_result_or_a_clean_error(
    family, subject, artifact, pipeline, here, monkeypatch
):
    sizes = {"max_seq_len": 64} if family in tiny.OTHERS else {}
    source = pipeline(family) if family == "xl" else family
    folder = shutil.copytree(artifact(source, **KINDS[family] | sizes), here / "copy")
    whole, manifest = (folder / "manifest.json").read_bytes(), Artifact(folder).manifest
    graphs = [m.path(f"{name}.json") for m in manifest.modules.values() for name in m.graphs]
    unread = ("config.json", "rbln_config.json")
    others = [n for n in manifest.files if n not in graphs and n.rpartition("/")[2] not in unread]
    names = {"manifest": ["manifest.json"], "graphs": graphs, "others": others}[subject]
    request, results = REQUESTS.get(manifest.task, {"text": "A cat", "images": [IMAGE]}), []
    if not manifest.vision:
        request = request | {"images": None}

    def replace(name, content):
        (folder / name).unlink()  # it may still be mapped
        (folder / name).write_bytes(content)

    def attempt(rng):
        monkeypatch.setenv("RBLN_CPU_ISA", rng.choice(_native.supported_isas()))
        before = (folder / (name := rng.choice(names))).read_bytes()
        replace(name, content := damaged(before, name, rng))
        if name in manifest.files:
            record, digest = json.loads(whole), hashlib.sha256(content).hexdigest()
            record["files"][name] = {"size_bytes": len(content), "sha256": digest}
            replace("manifest.json", json.dumps(record).encode())
        try:
            with suppress(rbln_cli.RblnError):
                opened = Artifact(folder)
                summary.summarize(folder, opened.manifest, {}, opened.all_graphs())
            with suppress(rbln_cli.RblnError, MemoryError):
                results.extend(rbln_cli.load(folder, threads=2).run_batch([request]))
        finally:
            replace(name, before)
            replace("manifest.json", whole)

    each_seed(attempt)
    assert any(not isinstance(result, Exception) for result in results), "none got to run"
