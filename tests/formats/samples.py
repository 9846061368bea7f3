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
from tests.diffusion import pipelines

INT8 = {"quantization": {"weights": "int8"}}
HALF = {"dtype": "float16"}
# The families in each version's archive. Between them they have every op, number format and kind
# of module.
FAMILIES = {
    1: ["gemma3", "idefics3", "blip2", "bart", "clip", "depth_anything"],
    2: [
        *("qwen3_5_moe", "gemma4", "gpt_oss", "llama", "mpnet_reranker", "modernbert_mean"),
        *("qwen3_vl", "bert_tagger", "embedding_gemma", "depth_anything", "sd1"),
    ],
}
# Of today's version. One that is left out has HALF.
RECIPES = {
    "qwen3_5_moe": {"max_image_tokens": 16},  # in 16 bits, rounding tips a choice of experts
    "qwen3_vl": HALF | {"max_image_tokens": 16},
    "gemma4": INT8,
    "llama": {"quantization": {"bits": 6.5}},
    "bert_tagger": HALF | {"output_attentions": True},
    "sd1": INT8,
}
TEXT = "The cat sat on the mat, and looked at the door."
IMAGE = "picture.png"  # its name in the released archives
CHAT = {1: "gemma3", 2: "qwen3_5_moe"}  # the artifact of each version's saved chat


def outputs(model, image):
    match model.manifest.task:
        case "chat":
            adapter, images = next(iter(model.manifest.adapters), None), [image]
            images = images if model.manifest.vision else []
            return model.forward(TEXT, images=images, adapter=adapter, positions=[-2, -1]).logits
        case "summarize":
            reply = model.summarize(TEXT, num_beams=1, max_new_tokens=4, logprobs=20)
            return np.array([top.logprob for entry in reply.logprobs[:2] for top in entry.top])
        case "depth":
            return model.depth(image)
        case "rerank":
            return model.rerank("Who sat?", TEXT.split())
        case "tag":
            encoded = model.encode(TEXT)
            return np.concatenate([encoded["logits"], encoded.attentions[0][0]], axis=1)
        case "classify" if not model.manifest.vision:
            return model.classify(TEXT.split())
        case "text-to-image":
            return np.array(model.generate_image("A cat", steps=2, seed=1, guidance_scale=1), float)
    return model.embed(TEXT, image if model.manifest.vision else ())


def save(family):
    if family in pipelines.PIPELINES:
        return pipelines.save(family, Path(family))
    folder = tiny.save(family, Path(family), **tiny.WHOLE_GROUPS if family == "llama" else {})
    if family == "embedding_gemma":
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        steps = [modules.Transformer(family), modules.Pooling(40), modules.Dense(40, 24)]
        SentenceTransformer(modules=steps).save(family, create_model_card=False)
    return folder


def write(folder):
    tiny.image().save(image := folder / IMAGE)
    for family in FAMILIES[FORMAT_VERSION]:
        keys = {"model": str(save(family)), "target": "cpu"} | RECIPES.get(family, HALF)
        keys |= {"max_seq_len": 256} if family not in ("depth_anything", "sd1") else {}
        Path("a.yaml").write_text(json.dumps(keys))
        model = rbln_cli.load(rbln_cli.compile("a.yaml", output=folder / family))
        assert verify(model).ok and model.manifest.format_version == FORMAT_VERSION, family
        np.save(folder / f"{family}.npy", outputs(model, image))
        manifest = folder / family / "manifest.json"
        manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))
    write_chat(folder, image)


def write_chat(folder, image):
    """Random weights neither think nor call a tool, so those turns are written by hand."""
    model = rbln_cli.load(folder / CHAT[FORMAT_VERSION])
    chat = model.chat(system="Sé breve.", max_new_tokens=6, temperature=0.8, seed=1)
    chat.send("What is this?", images=[image])
    chat.save(path := folder / "chat.json")
    saved = json.loads(path.read_text())
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    saved["messages"][1:1] = [
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Noise"},
    ]
    path.write_text(json.dumps(saved | {"format_version": FORMAT_VERSION}))
    chat.load(path)
    chat.save(path)
    (folder / "reply.json").write_text(json.dumps(chat.send("And now?").token_ids))


if __name__ == "__main__":
    os.environ["RBLN_CPU_ISA"] = "avx2"
    path = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        (frozen := Path(scratch, "frozen")).mkdir()
        write(frozen)
        with tarfile.open(path, "x:xz") as archive:
            archive.add(frozen, ".")
