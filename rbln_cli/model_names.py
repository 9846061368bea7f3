"""A REF that names a checkpoint, by its hub id or its path, and the recipe that it stands for."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rbln_cli import targets
from rbln_cli.artifact.manifest import MANIFEST, VENDOR_CONFIG
from rbln_cli.artifact.state import ARTIFACTS, FOLDER
from rbln_cli.errors import RecipeError
from rbln_cli.hub.client import HUB_ID, local_path
from rbln_cli.progress import Progress
from rbln_cli.textfile import keep, user_path

if TYPE_CHECKING:
    from rbln_cli.recipe.schema import Recipe

_GGUF_ON_HUB = re.compile(r"([^/]+/[^/]+)/(?:(?:blob|resolve)/([^/]+)/)?(.+\.gguf)")


class ModelName(NamedTuple):
    given: str
    model: str  # a hub id, or an absolute path
    revision: str | None = None
    gguf_file: str | None = None  # in a repository on the hub

    def suggested_recipe(self, progress: Progress) -> str:
        from rbln_cli.compiler.suggest import suggest_recipe

        return suggest_recipe(self.model, self.revision, self.gguf_file, progress)

    def bare_recipe(self) -> "Recipe":
        """Enough to find its artifact."""
        return self._load(json.dumps({"model": self.model}), ())

    def recipe(self, assignments: Sequence[str], progress: Progress, anew: bool) -> "Recipe":
        """A hub id's settings are kept unless `anew`, so that a later run needs no network."""
        name = "/".join(filter(None, (self.model, self.gguf_file)))
        digest = hashlib.sha256(f"{name}@{self.revision}".encode()).hexdigest()
        kept = FOLDER / f"recipes/{digest[:16]}.yaml"
        is_local = Path(self.model).is_absolute()
        if kept.is_file() and not anew:
            return self._load(kept.read_text(), assignments)
        text = self.suggested_recipe(progress)
        if not is_local:
            keep(kept, text)
        return self._load(text, assignments)

    def _load(self, text: str, assignments: Sequence[str]) -> "Recipe":
        from rbln_cli.recipe.load import load_recipe

        name = Path(self.gguf_file or self.model).name
        path = Path(f"{name.removesuffix('.gguf')}.yaml")  # which names the output
        return load_recipe(path, assignments, targets.automatic, text)

    def describe(self, recipe: "Recipe") -> str:
        quantization = recipe.quantization
        weights = quantization and (quantization.weights or quantization.bits)
        tower = recipe.vision_tower and recipe.vision_tower.quantization
        settings = {
            "target": recipe.target,
            "bits" if isinstance(weights, float) else "weights": weights,
            "vision_tower": tower and tower.weights,
            "variant": recipe.variant,
            "image_size": recipe.image_size and "{} by {}".format(*recipe.image_size),
            "steps": recipe.generation and recipe.generation.steps,
            "max_seq_len": recipe.max_seq_len,
            "batch_size": recipe.batch_size,
            "max_image_tokens": recipe.max_image_tokens,
            **{key: json.dumps(value) for key, value in (recipe.image or {}).items()},
        }
        chosen = ", ".join(f"{key} {value}" for key, value in settings.items() if value)
        return f"Settings: {chosen}. To change them, start from `rbln init {self.given}`"


def parse(ref: str | os.PathLike[str]) -> ModelName | None:
    """None for any other REF. What looks like a mistyped path is never sent to the hub."""
    given, path = os.fspath(ref), user_path(ref, RecipeError)
    if path.exists():
        is_ours = (path / MANIFEST).exists() or (path / VENDOR_CONFIG).exists()
        is_checkpoint = any(
            any(path.glob(name)) for name in ("config.json", "model_index.json", "*.gguf")
        )
        is_checkpoint |= path.suffix.lower() == ".gguf"
        return ModelName(given, local_path(path)) if is_checkpoint and not is_ours else None
    repo, _, revision = given.removeprefix("https://huggingface.co/").partition("@")
    gguf_file = None
    if found := _GGUF_ON_HUB.fullmatch(repo):
        repo, revision, gguf_file = found[1], revision or found[2], found[3]
    owner, has_owner, _ = repo.partition("/")
    is_path = (
        owner == ARTIFACTS.name or Path(owner).exists() or repo.endswith((".yaml", ".yml", ".gguf"))
    )
    if is_path or not (isinstance(ref, str) and has_owner and HUB_ID.fullmatch(repo)):
        return None
    return ModelName(given, repo, revision or None, gguf_file)
