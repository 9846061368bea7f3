"""`rbln verify`: compares an artifact with the checkpoint that it was made from."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import transformers

from rbln_cli import platform
from rbln_cli.artifact import state
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.memory import ELEMENT_BYTES
from rbln_cli.artifact.packing import QUANTIZED
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import ArtifactError, RblnError, listing, suggest
from rbln_cli.prompt.images.loading import ImageInput, LoadedImage, load_pages
from rbln_cli.tasks.base.encoder import EncoderModel
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.chat import Model
from rbln_cli.tasks.text_to_image import ImageGenerator
from rbln_cli.units import format_bytes
from rbln_cli.verify import (
    chat_cases,
    chat_checks,
    embed,
    inputs,
    labels,
    measure,
    originals,
    summarize,
)
from rbln_cli.verify.encoder_cases import AnswerCases, EncoderCases, RetrieveCases
from rbln_cli.verify.measure import Case, Check, Limits, limits_for
from rbln_cli.verify.reference import Reference
from rbln_cli.verify.sides import Sides

DTYPES = ("float32", "bfloat16", "float16")
TORCH_BYTES = 400 << 20  # with transformers, once imported


class Report(msgspec.Struct, frozen=True):
    ok: bool
    max_abs_diff: float
    mean_kl: float | None  # these two are of the cases that compare logits, or of a user's text
    top1_agreement: float | None
    max_kl: float
    reference: str
    cases: list[Case]
    checks: list[Check]
    notes: list[str]  # what was left out


def verify(
    model: LoadedModel[Any],
    images: Sequence[ImageInput] = (),
    adapter: str | None = None,
    text: str | None = None,
    source: str | None = None,
    reference_dtype: str = "float32",
    max_kl: float | None = None,
) -> Report:
    assert isinstance(model, Model | EncoderModel)
    manifest = model.manifest
    adapter = adapter or model.adapters.merged
    if reference_dtype not in DTYPES:
        raise RblnError(f"unknown dtype '{reference_dtype}'; {suggest(reference_dtype, DTYPES)}")
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise RblnError(f"the limit on KL must be 0 or more, and finite; not {max_kl}")
    if max_kl is not None and not model.task.gives_logits:
        raise RblnError(f"the task {manifest.task} gives no logits for a limit on KL; drop it")
    if text is not None and not text.strip():
        raise RblnError("the text is empty")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if isinstance(model, ImageGenerator):
        if images:
            raise RblnError(f"the task {manifest.task} takes no image; drop --image")
        model.adapters.find(adapter)
        return _verify_pipeline(model, text, source, reference_dtype)
    builder = model.prompts if isinstance(model, Model) else model.input_builder
    if text is not None and builder.tokenizer is None:
        raise RblnError("this model has no tokenizer, so it cannot be given a text")
    pages = [page for image in images for page in load_pages(image)]
    builder.check_images(pages)
    lora = model.adapters.find(adapter)
    _check_memory(manifest, reference_dtype)

    with (
        warnings.catch_warnings(action="ignore"),
        originals.open_checkpoint(model, source, reference_dtype) as checkpoint,
    ):
        reference = Reference(checkpoint.loadable, reference_dtype, model)
        _check_same_model(model, reference, source)
        isa = model.runner.describe().get("isa")
        limits = limits_for(manifest, reference.stored_dtype, reference_dtype, isa)
        limits = limits if max_kl is None else Limits(max_kl, None)
        sides = Sides(model, reference, adapter, lora, limits)
        checks = _hash_checks(model.artifact, sides.note)
        _note_changes(sides.note, "The checkpoint", checkpoint.folder, manifest.source.files)
        if checkpoint.loadable != checkpoint.folder:
            sides.note(
                "transformers is given this checkpoint as rbln widens it, so that step is not "
                "checked; --source with the original model shows what its quantization costs"
            )
        with model.progress.task("Loading the checkpoint into transformers"):
            _load_reference(sides)
        if text and len(text) > inputs.MAX_CHARACTERS:
            sides.note(
                f"Left out the last {len(text) - inputs.MAX_CHARACTERS:,} characters of the text: "
                f"only its first {inputs.MAX_CHARACTERS:,} are compared"
            )
            text = text[: inputs.MAX_CHARACTERS]
        # A user's text has its own progress bar.
        with nullcontext() if text else model.progress.task("Comparing"):
            cases, task_checks = _compare(sides, text, pages)
        checks += task_checks

    if not all(case.ok for case in cases):
        _note_rounding(sides)
    judged = cases[:1] if text else cases
    library = "sentence-transformers" if reference.sentence_model else "transformers"
    return Report(
        ok=all(case.ok for case in cases) and all(check.ok for check in checks),
        max_abs_diff=max(case.max_abs_diff for case in cases),
        mean_kl=measure.mean(judged, "mean_kl"),
        top1_agreement=measure.mean(judged, "top1_agreement"),
        max_kl=limits.mean_kl,
        reference=f"{library}{' with PEFT' if lora else ''} in {reference_dtype}",
        cases=cases,
        checks=checks,
        notes=sides.notes,
    )


def _verify_pipeline(
    model: ImageGenerator, text: str | None, name: str | None, dtype: str
) -> Report:
    from rbln_cli.verify import pipeline

    manifest, notes = model.manifest, list[str]()

    def note(message: str) -> None:
        notes.append(message)
        model.progress.note(message)

    _check_memory(manifest, dtype)
    source = pipeline.find_checkpoint(model, name)
    _note_changes(note, "The checkpoint", source.path, manifest.source.files)
    limits = limits_for(manifest, "float32", dtype, model.runner.describe().get("isa"))
    with warnings.catch_warnings(action="ignore"):
        with model.progress.task("Loading the checkpoint into diffusers"):
            reference = pipeline.load_reference(model, source, dtype, note)
        with model.progress.task("Comparing"):
            comparison = pipeline.PipelineCases(model, reference, text)
            cases = list(comparison.cases(limits))
            checks = _hash_checks(model.artifact, note) + comparison.checks()
    return Report(
        ok=all(case.ok for case in cases) and all(check.ok for check in checks),
        max_abs_diff=max(case.max_abs_diff for case in cases),
        mean_kl=None,
        top1_agreement=None,
        max_kl=limits.mean_kl,
        reference=f"diffusers{' with PEFT' if manifest.adapters else ''} in {dtype}",
        cases=cases,
        checks=checks,
        notes=notes,
    )


def _note_rounding(sides: Sides[Any]) -> None:
    decoder = sides.model.manifest.modules.get("decoder")
    if decoder and (decoder.budget or decoder.format in QUANTIZED):
        format = f"in {decoder.budget.mean_bits:.2f} bits" if decoder.budget else decoder.format
        sides.note(
            f"The weights are {format}, and some models magnify rounding; to tell that from a "
            "fault, verify a compile without quantization"
        )


def _compare(
    sides: Sides[Any], text: str | None, images: list[LoadedImage]
) -> tuple[list[Case], list[Check]]:
    """Chooses a task's cases and checks. An encoder task with none of its own needs no entry."""
    match sides.model.task.name:
        case "chat":
            return list(chat_cases.cases(sides, text, images)), chat_checks.checks(sides)
        case "embed":
            return embed.EmbedCases(sides).run(text, images), embed.checks(sides)
        case "summarize":
            return summarize.SummaryCases(sides).run(text, images), summarize.checks(sides)
        case "retrieve":
            return RetrieveCases(sides).run(text, images), []
        case "answer":
            return AnswerCases(sides).run(text, images), []
        case "rerank":
            return labels.RerankCases(sides).run(text, images), labels.checks(sides)
        case "classify" if sides.model.manifest.classes:
            return labels.ClassifyCases(sides).run(text, images), labels.checks(sides)
        case "tag":
            return EncoderCases(sides).run(text, images), labels.checks(sides)
        case _:
            return EncoderCases(sides).run(text, images), []


def _hash_checks(artifact: Artifact, note: Callable[[str], None]) -> list[Check]:
    """A damaged weight may be one that no input here would read."""
    damaged = []
    if not all(entry.sha256 for entry in artifact.manifest.files.values()):
        note("The files are not checked: optimum-rbln made this folder, so it has no hashes")
        return []
    for name in artifact.manifest.files:
        try:
            artifact.check(name)
        except ArtifactError:
            damaged.append(name)
    fault = f"{listing(damaged)} is damaged: its hash is not the one in the manifest"
    return [measure.check("file hashes", fault if damaged else None)]


def _load_reference(sides: Sides[Any]) -> None:
    model, reference, name = sides.model, sides.reference, sides.adapter
    if getattr(reference.config, "auto_map", None):
        sides.note(
            "The checkpoint names code of its own, which is not run; transformers' class is used"
        )
    if not (sides.lora and name):
        reference.load()
        return
    entry = model.manifest.adapters.get(name)
    folder = originals.find_adapter(model, os.fspath(name))
    if folder is None:
        if not (entry and entry.path):
            raise RblnError(f"this folder does not hold adapter '{name}' to compare with")
        sides.note(f"The folder that adapter '{name}' came from is not here; using the artifact's")
        folder = model.adapters.folder(name)
    else:
        _note_changes(
            sides.note, f"Adapter '{name}'", folder, model.manifest.source.adapters.get(name)
        )
    if reference.has_sentence_files and (folder / "modules.json").is_file():
        sides.note(f"Adapter '{name}' has sentence-transformers' files, which are not compared")
    reference.load()
    factor = entry.scaling_factor if entry else 1.0
    if not reference.add_adapter(folder, factor, model.manifest.prefixes):
        sides.note(f"PEFT does not find all of adapter '{name}' by its names, so they are renamed")


def _note_changes(
    note: Callable[[str], None], what: str, folder: Path, recorded: dict[str, str] | None
) -> None:
    """Notes source files that changed after the compile, since no case may show the change."""
    before = {folder / name: digest for name, digest in (recorded or {}).items()}
    now = state.hash_files(filter(Path.is_file, before))
    if names := [str(path.relative_to(folder)) for path in now if now[path] != before[path]]:
        note(
            f"{what} has another {listing(names)} than was compiled; if it is newer, compile again"
        )


def _check_memory(manifest: Manifest, dtype: str) -> None:
    parameters = sum(module.parameters for module in manifest.modules.values())
    needed = ELEMENT_BYTES[dtype] * parameters + TORCH_BYTES
    if needed > (allowed := platform.memory_bytes()):
        advice = "pass --reference-dtype bfloat16, or " if dtype == "float32" else ""
        raise RblnError(
            f"transformers needs {format_bytes(needed)} for this model in {dtype}, and the machine "
            f"allows {format_bytes(allowed)}; {advice}verify on a larger one"
        )


def _check_same_model(model: LoadedModel[Any], reference: Reference, name: str | None) -> None:
    """Another kind or size of model cannot be fed the same inputs."""

    def sizes(config: Any) -> list[object]:
        text = config.get_text_config()
        return [getattr(text, key, None) for key in ("vocab_size", "hidden_size")]

    stored, recorded = model.artifact.json("config.json"), model.manifest.source.model
    kind = type(reference.config)
    same_type = stored.get("model_type") == kind.get_config_dict(reference.folder)[0]["model_type"]
    if not same_type or sizes(kind.from_dict(stored)) != sizes(reference.config):
        advice = f"name {recorded or 'its own'} with --source" if name else "compile it again"
        raise RblnError(f"{name or recorded} is not this artifact's model; {advice}")
