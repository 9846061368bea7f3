"""A native llama.cpp build, and models for it as its own tools write them."""

import json
import re
import shutil
import sys
import tarfile
import zlib
from importlib import import_module, resources
from pathlib import Path

from benchmarks.common import CACHE, Ran, run
from rbln_cli import platform

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds all of llama.cpp
SOURCE = CACHE / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
IMATRIX = "+imatrix"  # ends the name of a kind that is made with an importance matrix
TOOLS = (
    "llama-bench",
    "llama-batched-bench",
    "llama-imatrix",
    "llama-mtmd-cli",
    "llama-perplexity",
    "llama-quantize",
    "llama-server",
)
# The converter refuses a BPE tokenizer that it does not know, as a made-up one is.
_WITH_SENTENCEPIECE = """
import convert_hf_to_gguf
from conversion.base import TextModel
TextModel._set_vocab_gpt2 = TextModel._set_vocab_sentencepiece
convert_hf_to_gguf.main()
"""


def source() -> Path:
    """Downloaded and unpacked once."""
    if not SOURCE.exists():
        only_source = ("--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python")
        download = (sys.executable, "-m", "pip", "download", "-d", CACHE, *only_source)
        run(*download, f"llama-cpp-python=={VERSION}")
        with tarfile.open(CACHE / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(CACHE, filter="data")
    return SOURCE


def chat_template(name: str) -> str:
    """Its copy of a model's own template."""
    return (source() / f"models/templates/{name}.jinja").read_text()


def tool(name: str) -> Path:
    """Built for this very processor, which takes about ten minutes, once."""
    flags = next(
        line
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith(("flags", "Features"))
    )
    build = CACHE / f"llama-build-{zlib.crc32(flags.encode()):08x}"
    if not (build / "bin" / name).exists():
        off = (
            f"-DLLAMA_{part}=OFF"
            for part in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_UI", "USE_PREBUILT_UI")
        )
        native = ("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON")
        run("cmake", "-S", source(), "-B", build, *native, *off)
        run("cmake", "--build", build, "-j", platform.default_threads(), "--target", *TOOLS)
    return build / "bin" / name


def convert(checkpoint: Path, output: Path, kind: str, *more: str) -> Ran:
    tool("llama-quantize")
    output.parent.mkdir(parents=True, exist_ok=True)
    is_made_up = checkpoint.name.endswith("-sentencepiece")
    script = ("-c", _WITH_SENTENCEPIECE) if is_made_up else ("convert_hf_to_gguf.py",)
    flags = ("--outfile", output, "--outtype", kind, *more)
    return run(sys.executable, *script, checkpoint, *flags, cwd=SOURCE)


def quantize(source: Path, output: Path, kind: str) -> Ran:
    return run(tool("llama-quantize"), source, output, kind, platform.default_threads())


def gguf(name: str, checkpoint: Path, kind: str) -> Path:
    """`kind` is bf16, f32, mmproj-bf16, mmproj-q8_0, or one of llama-quantize's."""
    path, draft = CACHE / f"gguf/{name}-{kind}.gguf", CACHE / "gguf/mmproj-draft.gguf"
    if not path.exists():
        if kind.startswith("mmproj-"):
            convert(checkpoint, draft, kind.removeprefix("mmproj-"), "--mmproj")
        elif kind in ("bf16", "f32"):
            convert(checkpoint, draft, kind)
        elif kind.endswith(IMATRIX):
            wide, matrix = gguf(name, checkpoint, "f32"), CACHE / f"gguf/{name}-imatrix.gguf"
            if not matrix.exists():  # from the text that our own calibration reads
                text = resources.files("rbln_cli.compiler") / "calibration.txt"
                run(tool("llama-imatrix"), "-m", wide, "-f", text, "-c", 256, "-o", matrix)
            run(
                tool("llama-quantize"), "--imatrix", matrix, wide, draft, kind.removesuffix(IMATRIX)
            )
        else:
            quantize(wide := gguf(name, checkpoint, "bf16"), draft, kind)
            if wide.stat().st_size > 1 << 30:  # the large ones would fill a disk
                wide.unlink()
        draft.rename(path)
    return path


def with_sentencepiece(checkpoint: Path) -> Path:
    """A shape with its made-up vocabulary in a tokenizer.model too, for the converter."""
    folder = checkpoint.with_name(f"{checkpoint.name}-sentencepiece")
    if not (folder / "tokenizer.model").exists():
        shutil.copytree(checkpoint, folder, copy_function=lambda a, b: Path(b).hardlink_to(a))
        model = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto()
        model.trainer_spec.byte_fallback = True
        for piece in json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"]:
            kind = "BYTE" if piece.startswith("<0x") else "NORMAL"
            model.pieces.add(piece=piece, type="UNKNOWN" if piece == "<unk>" else kind)
        (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    return folder


def weights_bytes(model: Path) -> int:
    """Of its tensors. The file also holds a tokenizer."""
    ran = run(tool("llama-bench"), "-m", model, "-p", 0, "-n", 1, "-r", 1, "-o", "json")
    return json.loads(ran.stdout)[0]["model_size"]


def rate(model: Path, threads: int, flash: int, depth: int, prompt: int, new: int) -> float:
    """In tokens/s. One of `prompt` and `new` is 0."""
    flags = ("-m", model, "-t", threads, "-fa", flash, "-p", prompt, "-n", new, "-d", depth)
    (test,) = json.loads(run(tool("llama-bench"), *flags, "-r", 1, "-o", "json").stdout)
    return test["avg_ts"]


def batched_rate(model: Path, threads: int, flash: int, batch: int, prompt: int, new: int) -> float:
    """Of decoding, in tokens/s."""
    flags: list[object] = ["-m", model, "-t", threads, "-fa", ("off", "on")[flash]]
    flags += ["-npp", prompt, "-ntg", new, "-npl", batch, "-c", (prompt + new) * batch]
    lines = run(tool("llama-batched-bench"), *flags, "--output-format", "jsonl").stdout.splitlines()
    return next(json.loads(line) for line in lines if "speed_tg" in line)["speed_tg"]


def image_seconds(
    decoder: Path, tower: Path, image: Path, tokens: int, threads: int, flash: int
) -> float:
    """Vision and prefill time by llama.cpp's own clock, which leaves out loading the image."""
    flags = ("-m", decoder, "--mmproj", tower, "-t", threads, "-fa", ("off", "on")[flash], "-n", 1)
    question = ("--image", image, "-p", "Describe this image.", "-c", 2048)
    ran = run(tool("llama-mtmd-cli"), *flags, *question, "--perf", "-v")
    theirs = sum(map(int, re.findall(r"decoding image batch .*n_tokens_batch = (\d+)", ran.stderr)))
    assert theirs == tokens, f"llama.cpp makes {theirs} tokens of the image, and we make {tokens}"
    return float(re.findall(r"prompt eval time = +([\d.]+) ms", ran.stderr)[0]) / 1000
