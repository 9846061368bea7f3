"""Tests that take `npu` run optimum-rbln over the stand-in, and on hardware if it is here."""

import os
import sys
from importlib import import_module, util
from pathlib import Path

import pytest

from rbln_cli.targets.npu import sdk
from tests import tiny
from tests.targets.npu.checks import to_mxfp4

STAND_IN = Path(__file__).parent / "stand_in"
HARDWARE = util.find_spec("rebel") is not None
# MXFP4 has blocks of 32, and optimum-rbln's transformers ignores any other limit.
GPT_OSS = {"hidden_size": 64, "intermediate_size": 96, "swiglu_limit": 7.0}
# What an image's tokens see in a full-attention layer matters only if another layer follows.
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}


@pytest.fixture
def stand_in(monkeypatch):
    if HARDWARE or not sdk.installed("optimum-rbln"):
        pytest.skip("needs optimum-rbln without rebel-compiler: make test-npu")
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    monkeypatch.setenv("REBEL_STAND_IN_DEVICES", "RBLN-CA22 " * 4)
    import rebel

    # Gemma 4's processor imports helpers from a module that needs torchvision, which a whole
    # install of optimum-rbln has. The PIL module has the same ones.
    images = "transformers.models.gemma4.image_processing"
    monkeypatch.setitem(sys.modules, f"{images}_gemma4", import_module(f"{images}_pil_gemma4"))
    rebel.RUNTIMES.clear()
    return rebel


@pytest.fixture(params=["stand-in", pytest.param("hardware", marks=pytest.mark.npu)])
def npu(request):
    """The tolerance for logits, beside their spread of about 1. A device computes in 16 bits."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
        return 1e-4
    if not HARDWARE or not sdk.devices():
        pytest.skip("needs a Rebellions NPU")
    return 0.1


@pytest.fixture
def without_sdk(monkeypatch):
    monkeypatch.setitem(sys.modules, "rebel", None)


@pytest.fixture(scope="session")
def npu_checkpoint(tmp_path_factory):
    """The NPU needs images of 64 tokens, and contexts of 2048 for flash attention. It has no
    cap on attention scores, which test_vendor_bugs.py deals with. Its Gemma 4 shares no keys and
    values, and its gpt-oss is in MXFP4."""
    known = {}

    def saved(family, **changes):
        if (key := repr((family, changes))) not in known:
            usual = {"max_position_embeddings": 4096} if family in tiny.FAMILIES else {}
            usual |= {"side": 8} if family == "gemma3" else {}
            usual |= {"attn_logit_softcapping": None} if family.startswith("gemma2") else {}
            usual |= {"num_kv_shared_layers": 0} if family.startswith("gemma4") else {}
            usual |= ALTERNATING if family == "gemma4_moe" else {}
            usual |= GPT_OSS if family == "gpt_oss" else {}
            known[key] = tiny.save(family, tmp_path_factory.mktemp(family), **usual | changes)
            if family == "gpt_oss":
                to_mxfp4(known[key])
        return known[key]

    return saved


@pytest.fixture
def npu_recipe(recipe, npu_checkpoint):
    def write(model, **keys):
        chunk = None if "colpali" in Path(model).name else 64  # ColPali's text is one chunk
        keys = {"target": "npu", "kvcache_block_size": None, "prefill_chunk_size": chunk} | keys
        return recipe(npu_checkpoint(model) if isinstance(model, str) else model, **keys)

    return write
