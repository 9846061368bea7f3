"""`rbln verify`: holds an artifact against the checkpoint that it was made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import transformers

from rbln_cli import hub, machine
from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.memory import ELEMENT_BYTES
from rbln_cli.compiler.source import Source, find_source
from rbln_cli.errors import RblnError, suggest
from rbln_cli.prompt.picture import PictureLike, read_picture
from rbln_cli.recipe.schema import Recipe
from rbln_cli.tasks.model import Model
from rbln_cli.tasks.reading import Reading
from rbln_cli.tasks.task import Task
from rbln_cli.units import format_bytes
from rbln_cli.verify import chat_cases, reading_cases
from rbln_cli.verify.measure import Case, Limits, limits_for
from rbln_cli.verify.reference import Reference

DTYPES = ("float32", "bfloat16", "float16")
TORCH_BYTES = 400 << 20  # with transformers, once imported
_GIVE_LOGITS = ("chat", "fill-mask", "summarize")


class Report(msgspec.Struct, frozen=True):
    ok: bool
    max_abs_diff: float
    mean_kl: float | None  # these two are of the cases that compare logits
    top1_agreement: float | None
    max_kl: float
    reference: str
    cases: list[Case]


def verify(
    model: Model | Reading[Any],
    images: Sequence[PictureLike] = (),
    adapter: str | None = None,
    text: str | None = None,
    source: str | None = None,
    reference_dtype: str = "float32",
    max_kl: float | None = None,
) -> Report:
    manifest, adapter = model.manifest, adapter or model.adapters.merged
    if reference_dtype not in DTYPES:
        raise RblnError(f"unknown dtype '{reference_dtype}'; {suggest(reference_dtype, DTYPES)}")
    if max_kl is not None and not max_kl >= 0:
        raise RblnError(f"the limit on KL must be 0 or more, not {max_kl}")
    if max_kl is not None and manifest.task not in _GIVE_LOGITS:
        raise RblnError(f"the task {manifest.task} gives no logits for a limit on KL; drop it")
    preparer = model.prompts if isinstance(model, Model) else model.passages
    if text is not None and (not text.strip() or preparer.tokenizer is None):
        raise RblnError(
            "the text is empty"
            if preparer.tokenizer
            else "this model has no tokenizer to read text"
        )
    pictures = [read_picture(image) for image in images]
    preparer.check_pictures(pictures)
    lora = model.adapters.find(adapter)
    _check_memory(manifest, reference_dtype)
    with model.progress.task("Loading the checkpoint into transformers"):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        reference = Reference(_find_checkpoint(model, source), reference_dtype, model.artifact)
        if lora and adapter:
            entry = manifest.adapters.get(adapter)
            if entry and not entry.path:
                raise RblnError(f"this folder does not hold adapter '{adapter}' to compare with")
            factor = entry.scaling_factor if entry else 1.0
            reference.add_adapter(model.adapters.folder(adapter), factor, manifest.prefixes)
    limits = limits_for(manifest, reference.stored_dtype, reference_dtype)
    limits = limits if max_kl is None else Limits(max_kl, None)

    with model.progress.task("Comparing"):
        kind: Any = chat_cases if isinstance(model, Model) else reading_cases
        cases: list[Case] = list(kind.cases(model, reference, lora, text, pictures, limits))

    def mean(name: str) -> float | None:
        found = [(x, case.positions) for case in cases if (x := getattr(case, name)) is not None]
        return (
            float(np.average([x for x, _ in found], weights=[n for _, n in found]))
            if found
            else None
        )

    return Report(
        ok=all(case.ok for case in cases),
        max_abs_diff=max(case.max_abs_diff for case in cases),
        mean_kl=mean("mean_kl"),
        top1_agreement=mean("top1_agreement"),
        max_kl=limits.mean_kl,
        reference=f"transformers{' with PEFT' if lora else ''} in {reference_dtype}",
        cases=cases,
    )


def _check_memory(manifest: Manifest, dtype: str) -> None:
    needed = ELEMENT_BYTES[dtype] * sum(module.parameters for module in manifest.modules.values())
    if (needed := needed + TORCH_BYTES) > (allowed := machine.memory_bytes()):
        way = "pass --reference-dtype bfloat16, or " * (dtype == "float32")
        raise RblnError(
            f"transformers needs {format_bytes(needed)} for this model in {dtype}, and the machine "
            f"allows {format_bytes(allowed)}; {way}verify on a larger one"
        )


def _find_checkpoint(model: Task[Any], name: str | None) -> Source:
    recorded, target = model.manifest.source, model.manifest.target
    if not (name or recorded.model):
        raise RblnError("this folder does not record its checkpoint; name it with --source")
    recipe = Recipe(
        model=hub.folder_or_hub_id(name, Path.cwd()) if name else recorded.model,
        revision=None if name else recorded.revision,
        subfolder=None if name else model.manifest.recipe.get("subfolder"),
        target=target,  # type: ignore[arg-type]
        task=model.manifest.task,  # type: ignore[arg-type]
    )
    try:
        source = find_source(recipe, weights=True, progress=model.progress)
    except hub.UnreachableError as fault:
        raise RblnError(f"verify needs the checkpoint: {fault}. Name it with --source") from None
    built, own = source.family.build(source.config()), model.manifest.decoder or model.manifest.text
    theirs = built.decoder or built.text
    sizes = [
        (part.vocab_size, part.hidden_size) if part else None
        for part in (own, theirs and theirs.config)
    ]
    if source.architecture != model.manifest.architecture or sizes[0] != sizes[1]:
        raise RblnError(
            f"{source.name} is not this artifact's model; name {recorded.model} with --source"
        )
    return source
