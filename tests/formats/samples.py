"""Freezes today's formats: tiny artifacts, a saved chat, and what each of them gives.

Run `python -m tests.formats.samples` when a format's version goes up. An archive that has been
released is never written again.
"""

import json
import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import rbln_cli
from rbln_cli.artifact.manifest import FORMAT_VERSION
from rbln_cli.verify.check import verify
from tests import tiny

INT8 = {"quantization": {"weights": "int8"}}
HALF = {"dtype": "float16"}
# Between them they have every op, number format and kind of module.
RECIPES = {
    "gemma3": {"adapters": {"a": "adapter"}},
    "idefics3": {"quantization": {"weights": "int4", "kv_caches": "fp8"}, "vision_tower": INT8},
    "blip2": {"dtype": "bfloat16"},
    "bart": HALF,
    "clip": HALF,
    "depth_anything": HALF,
}
TEXT = "The cat sat on the mat, and looked at the door."
IMAGE = "picture.png"  # its name in the released archives


def outputs(model, image):
    if (task := model.manifest.task) == "chat":
        adapter = next(iter(model.manifest.adapters), None)
        return model.forward(TEXT, images=[image], adapter=adapter, positions=[-2, -1]).logits
    if task == "summarize":
        reply = model.summarize(TEXT, num_beams=1, max_new_tokens=4, logprobs=20)
        return np.array([top.logprob for entry in reply.logprobs[:2] for top in entry.top])
    return model.depth(image) if task == "depth" else model.embed(TEXT, image)


def write(folder):
    tiny.image().save(image := folder / IMAGE)
    for family, keys in RECIPES.items():
        source = tiny.save(family, Path(family))
        if "adapters" in keys:
            tiny.save_adapter(source, Path("adapter"))
        sizes = {} if family in ("bart", "clip", "depth_anything") else {"max_seq_len": 256}
        Path("a.yaml").write_text(json.dumps({"model": family, "target": "cpu"} | sizes | keys))
        model = rbln_cli.load(rbln_cli.compile("a.yaml", output=folder / family))
        assert verify(model, adapter=next(iter(keys.get("adapters", ())), None)).ok, family
        np.save(folder / f"{family}.npy", outputs(model, image))
        manifest = folder / family / "manifest.json"
        manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))

    chat = rbln_cli.load(folder / "gemma3").chat(system="Sé breve.", adapter="a", max_new_tokens=6)
    chat.set(temperature=0.8, seed=1, stop=["END"])
    chat.send("What is this?", images=[image])
    chat.save(folder / "chat.json")
    (folder / "reply.json").write_text(json.dumps(chat.send("And now?").token_ids))


if __name__ == "__main__":
    path = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        (frozen := Path(scratch, "frozen")).mkdir()
        write(frozen)
        with tarfile.open(path, "x:xz") as archive:
            archive.add(frozen, ".")
