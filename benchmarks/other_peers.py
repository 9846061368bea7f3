"""transformers and OpenVINO GenAI, each run in a process of its own."""

import json
import shutil
import sys
import time
from functools import cache
from pathlib import Path

from benchmarks.common import CACHE, run

_SCRIPT = Path(__file__).with_name("python_peer.py")
_OPENVINO = CACHE / "openvino/bin"


@cache
def best_torch_dtype() -> str:
    """The one in which torch multiplies large matrices fastest here."""
    import torch

    def seconds(dtype: str) -> float:
        a = torch.randn(512, 1024).to(getattr(torch, dtype))
        torch.nn.functional.linear(a, a)
        started = time.perf_counter()
        for _ in range(5):
            torch.nn.functional.linear(a, a)
        return time.perf_counter() - started

    return min(("float32", "bfloat16", "float16"), key=seconds)


def transformers_peer(
    kind: str, checkpoint: Path, threads: int, dtype: str, *work: object
) -> list[float]:
    return json.loads(run(sys.executable, _SCRIPT, kind, checkpoint, threads, dtype, *work).stdout)


def openvino_model(name: str, checkpoint: Path, weights: str) -> Path:
    """OpenVINO's exporter pins a version of transformers, so it has its own environment."""
    folder, draft = CACHE / f"openvino-models/{name}-{weights}", CACHE / "openvino-models/draft"
    if not (_OPENVINO / "optimum-cli").exists():
        run(sys.executable, "-m", "venv", _OPENVINO.parent)
        run(_OPENVINO / "pip", "install", "torch==2.13.0")
        run(
            _OPENVINO / "pip",
            "install",
            "openvino-genai",
            "optimum-intel",
            "nncf",
            "transformers==5.0.0",
        )
        run(_OPENVINO / "pip", "uninstall", "-y", "openvino-telemetry")
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        flags = ("--task", "text-generation-with-past", "--weight-format", weights)
        flags += ("--sym", "--group-size", "64") if weights == "int4" else ()  # type: ignore[assignment]
        run(_OPENVINO / "optimum-cli", "export", "openvino", "-m", checkpoint, *flags, draft)
        draft.rename(folder)
    return folder


def openvino_peer(model: Path, threads: int, *work: object) -> list[float]:
    output = run(_OPENVINO / "python", _SCRIPT, "openvino", model, threads, "", *work).stdout
    return json.loads(output.splitlines()[-1])
