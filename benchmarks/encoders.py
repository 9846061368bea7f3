"""Encoders against ONNX Runtime, and BART against transformers, on real weights.

But for reranking, every text of a batch has the same length, so neither side gains from skipping
padding. ONNX Runtime
gets the faster of a plain export and one that its transformer optimizer has fused. Errors are the
root mean square of the difference from transformers in float32, over the spread of its values.
Name sections to run only those: texts, rerank, tower, bart.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import rbln_cli
from benchmarks.common import CACHE, alternate, compiled, downloaded, print_sections
from rbln_cli import platform
from rbln_cli.engine.executor import encode_image
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.verify.inputs import TEXT

THREADS, TOKENS = platform.default_threads(), 128
FORMATS = {"float32": None, "int8": "int8"}


class Hidden(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        return self.model(*given).last_hidden_state


class Logits(Hidden):
    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        return self.model(*given).logits


class Tower(Hidden):
    """For a whole tile. transformers works out which patches are padding, and ONNX cannot."""

    def __init__(self, whole: Any) -> None:
        super().__init__(whole.vision_model)
        self.connector = whole.connector

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        model, embeddings = self.model, self.model.embeddings
        rows = embeddings.patch_embedding(*given).flatten(2).transpose(1, 2)
        rows = model.encoder(rows + embeddings.position_embedding.weight).last_hidden_state
        return self.connector(model.post_layernorm(rows))


def sessions(name: str, module: Hidden, example: dict[str, Any], format: str) -> list[Any]:
    folder, config = CACHE / "onnx" / name, module.model.config
    if not (folder / "fused-int8.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        plain = str(folder / "plain-float32.onnx")
        by_token = {1: "tokens"} if isinstance(module, Logits) else {}
        axes = {key: {0: "batch"} | by_token for key in example}
        tensors = tuple(map(torch.tensor, example.values()))
        torch.onnx.export(
            module, tensors, plain, input_names=list(example), dynamic_axes=axes, dynamo=False
        )
        kind = "bert" if "input_ids" in example else "clip"
        fused = optimize_model(
            plain, kind, config.num_attention_heads, config.hidden_size, opt_level=0
        )
        fused.save_model_to_file(str(folder / "fused-float32.onnx"))
        for own in ("plain", "fused"):
            paths = (folder / f"{own}-{end}.onnx" for end in FORMATS)
            quantize_dynamic(
                *paths,
                op_types_to_quantize=["MatMul", "Attention"],
                per_channel=True,
                # Without VNNI its sums of full-range weights overflow.
                reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),
                extra_options={"DefaultTensorType": 1},
            )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return [
        onnxruntime.InferenceSession(folder / f"{own}-{format}.onnx", options)
        for own in ("plain", "fused")
    ]


def seconds(work: Callable[[], object]) -> float:
    """Of a call in a run of calls, after the other side's threads have stopped spinning."""
    time.sleep(0.2)
    started = time.perf_counter()
    work()
    first = time.perf_counter() - started
    if first > 0.3:
        return first
    started, count = time.perf_counter(), int(0.3 / first)
    for _ in range(count):
        work()
    return (time.perf_counter() - started) / count


def row(
    label: str,
    format: str,
    ours: Callable[[], Any],
    theirs: list[Any],
    given: dict[str, Any],
    exact: Any,
) -> list[str]:
    sides: list[Callable[[], Any]] = [
        ours,
        *(partial(session.run, None, given) for session in theirs),
    ]
    errors = [
        np.sqrt(np.mean((np.reshape(side(), exact.shape) - exact) ** 2)) / exact.std()
        for side in sides
    ]
    times = alternate([partial(seconds, side) for side in sides], rounds=7)
    best = min((1, 2), key=times.__getitem__)
    cells = [
        f"{1000 * times[0]:,.1f} ms",
        f"{1000 * times[best]:,.1f} ms",
        f"{times[best] / times[0]:.2f}",
    ]
    return [label, format, *cells, f"{errors[0]:.2g}", f"{errors[best]:.2g}"]


def read(model: Any, ids: Any) -> list[Any]:
    return [
        found["last_hidden_state"]
        for found in model.encode_texts([TextInput(own) for own in ids.tolist()], None)
    ]


def see(model: Any, tile: Any) -> Any:
    def work() -> Any:
        yield (yield from encode_image(model.runner.executor, tile, None))

    return list(work())[-1]["image_features"]


def text_rows() -> Iterator[list[str]]:
    for name, label in (("minilm", "MiniLM"), ("bert", "BERT-base")):
        source = downloaded(name)
        module = Hidden(
            transformers.AutoModel.from_pretrained(source, attn_implementation="eager")
        ).eval()
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
        texts = [(TEXT * 2)[start:] for start in range(0, 32 * 40, 40)]
        ids = tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="np").input_ids
        exact = module(torch.tensor(ids)).numpy()
        for format, weights in FORMATS.items():
            model = rbln_cli.load(
                compiled(f"{name}-{format}", name, task="embed", quantization__weights=weights)
            )
            for batch in (1, 32):
                given = {"input_ids": ids[:batch], "attention_mask": np.ones_like(ids[:batch])}
                theirs, ours = (
                    sessions(name, module, given, format),
                    partial(read, model, ids[:batch]),
                )
                yield row(f"{label}, batch {batch}", format, ours, theirs, given, exact[:batch])


def rerank_rows() -> Iterator[list[str]]:
    """From texts to scores, so each side's time has its tokenizing."""
    from sentence_transformers import CrossEncoder

    source, query = downloaded("reranker"), "What shelters the fishing boats?"
    default = CrossEncoder(str(source), device="cpu")
    kind = transformers.AutoModelForSequenceClassification
    module = Logits(kind.from_pretrained(source, attn_implementation="eager")).eval()
    model = rbln_cli.load(compiled("reranker-int8", "reranker"))

    def tokens(passages: list[str]) -> dict[str, Any]:
        found = default.tokenizer(
            [query] * len(passages), passages, padding=True, return_tensors="np"
        )
        return {key: found[key] for key in ("input_ids", "attention_mask", "token_type_ids")}

    def onnx(session: Any, passages: list[str]) -> Any:
        return session.run(None, tokens(passages))[0]

    words = (TEXT * 2).split()
    for label, lengths in (("60 words", [60] * 32), ("30 to 123 words", range(30, 126, 3))):
        passages = [" ".join(words[11 * n :][:length]) for n, length in enumerate(lengths)]
        sides: list[Callable[[], Any]] = [
            partial(model.rerank, query, passages),
            partial(default.predict, [(query, passage) for passage in passages]),
            *(
                partial(onnx, session, passages)
                for session in sessions("reranker", module, tokens(passages), "int8")
            ),
        ]
        exact = (
            module.model.double()(**{k: torch.tensor(v) for k, v in tokens(passages).items()})
            .logits.numpy()
            .ravel()
        )
        module.float()
        times = alternate([partial(seconds, side) for side in sides], rounds=9)
        names = {
            0: "rbln, int8",
            min((2, 3), key=times.__getitem__): "ONNX Runtime, int8",
            1: "sentence-transformers",
        }
        for side, name in names.items():
            error = np.sqrt(np.mean((np.ravel(sides[side]()) - exact) ** 2)) / exact.std()
            yield [
                label,
                name,
                f"{1000 * times[side]:,.0f} ms",
                f"{times[side] / times[0]:.2f}",
                f"{error:.2g}",
            ]


def tower_rows() -> Iterator[list[str]]:
    whole = transformers.AutoModel.from_pretrained(
        downloaded("smolvlm"), dtype=torch.float32, attn_implementation="eager"
    )
    module = Tower(whole).eval()
    for format, weights in FORMATS.items():
        keys = {"dtype": "float32", "vision_tower__quantization__weights": weights}
        model = rbln_cli.load(compiled(f"smolvlm-tower-{format}", "smolvlm", **keys))
        (tile,) = model.build_prompt("", images=["cat.jpg"]).tiles
        given = {"pixel_values": np.ascontiguousarray(tile.values().transpose(2, 0, 1)[None])}
        exact = module(torch.tensor(given["pixel_values"])).numpy()
        theirs = sessions("smolvlm", module, given, format)
        yield row(
            "SmolVLM's tower, one tile", format, partial(see, model, tile), theirs, given, exact
        )


def bart_rows() -> Iterator[list[str]]:
    source = downloaded("bart")
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    given = tokenizer(TEXT, return_tensors="pt")
    theirs = partial(reference.generate, **given)
    ids = theirs()[0, 1:].tolist()
    for format, weights in FORMATS.items():
        model = rbln_cli.load(compiled(f"bart-{format}", "bart", quantization__weights=weights))
        same = model.summarize(TEXT).token_ids == ids
        assert same or weights, "in float32 the summary must be transformers'"
        a, b = alternate(
            [partial(seconds, partial(model.summarize, TEXT)), partial(seconds, theirs)], 3
        )
        label = f"{given.input_ids.shape[1]} tokens to {len(ids)}, {format}"
        yield [label, f"{a:.1f} s", f"{b:.1f} s", f"{b / a:.2f}", "Yes" if same else "No"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    onnxruntime.disable_telemetry_events()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    header = ("", "", "rbln", "ONNX Runtime", "Ratio", "Our error", "Its error")
    sections = {
        "texts": (header, text_rows),
        "rerank": (("32 passages of", "", "Time", "Over ours", "Error"), rerank_rows),
        "tower": (header, tower_rows),
        "bart": (("BART", "rbln", "transformers", "Ratio", "The same summary"), bart_rows),
    }
    print(
        f"{platform.processor_name()}, {THREADS} threads, ONNX Runtime {onnxruntime.__version__}\n"
    )
    print_sections(sections, "encoders")
