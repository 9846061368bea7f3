"""Finds the files of a pipeline's components. Only those that a compile reads are downloaded."""

import re
from functools import cached_property
from typing import Any

from rbln_cli.artifact.manifest import SCHEDULER
from rbln_cli.checkpoint.pipeline.config import INDEX, read_config
from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RecipeError, listing
from rbln_cli.hub import client as hub
from rbln_cli.models import PIPELINES, Family
from rbln_cli.models.diffusion.config import PipelineConfig

_SETTINGS = re.compile(
    r"model_index\.json|scheduler/scheduler_config\.json|(text_encoder(_2)?|unet|vae)/config\.json"
    r"|tokenizer(_2)?/[^/]+\.(json|txt)"
)
# In the order in which diffusers prefers them. {0} is a dot and the variant, or nothing.
_WEIGHT_FILES = (
    r"model{0}\.safetensors",
    r"model({0}-\d+-of-\d+\.safetensors|-\d+-of-\d+{0}\.safetensors|\.safetensors\.index{0}\.json)",
    r"model{0}\.bin",
    r"model({0}-\d+-of-\d+\.bin|\.bin\.index{0}\.json)",
)
_STEM = r"(diffusion_)?(pytorch_)?"
_VARIANT = re.compile(rf"unet/{_STEM}model\.(\w+)(-\d+-of-\d+)?\.(safetensors|bin)")


def is_settings(name: str) -> bool:
    return bool(_SETTINGS.fullmatch(name))


class PipelineSource(Source):
    def __init__(
        self,
        name: str,
        folder: hub.Folder,
        task: str | None,
        listing: hub.Listing | None,
        variant: str | None,
    ) -> None:
        super().__init__(name, folder, task, listing)
        self.variant = variant

    def with_folder(self, folder: hub.Folder) -> "PipelineSource":
        return PipelineSource(self.name, folder, self.task, self.listing, self.variant)

    @cached_property
    def family(self) -> Family:
        index = self.json(INDEX)
        kind = index.get("_class_name")
        family = next((family for family in PIPELINES if family.architecture == kind), None)
        if "optimum.rbln" in str(index.get("unet")):
            raise RecipeError(
                f"optimum-rbln has already compiled {self.name}; name the pipeline that it was "
                "made from, or load it with optimum-rbln"
            )
        if family is None:
            known = listing(family.architecture for family in PIPELINES)
            raise RecipeError(
                f"the pipeline {kind!s:.80} is not supported, only {known}; run it with diffusers"
            )
        if self.task not in (None, family.task):
            raise RecipeError(f"a pipeline cannot do the task {self.task}; leave task out")
        return family

    @property
    def components(self) -> list[str]:
        second = ["text_encoder_2"] if "XL" in self.architecture else []
        return ["text_encoder", *second, "unet", "vae"]

    def config(self) -> PipelineConfig:
        return read_config(self, self.name, self.components)

    @property
    def variants(self) -> set[str]:
        matches = map(_VARIANT.fullmatch, (self.listing or self.folder).names)
        return {match[3] for match in matches if match}

    def files_of(self, component: str, variant: str | None) -> list[str]:
        names, suffix = (self.listing or self.folder).names, variant and re.escape(f".{variant}")
        patterns = (f"{component}/{_STEM}{kind.format(suffix or '')}" for kind in _WEIGHT_FILES)
        matches = ([name for name in names if re.fullmatch(pattern, name)] for pattern in patterns)
        return next(filter(None, matches), [])

    def _weights_of(self, component: str) -> list[str]:
        """As in diffusers, a component that lacks the variant gives its usual weights."""
        return self.files_of(component, self.variant) or self.files_of(component, None)

    @property
    def weight_files(self) -> list[str]:
        return [name for component in self.components for name in self._weights_of(component)]

    def check_weight_files(self) -> None:
        """Refuses a choice of weights that the list of files shows to be wrong."""
        advice = f"set variant to {' or '.join(sorted(self.variants))}" if self.variants else ""
        if self.variant and not any(self.files_of(part, self.variant) for part in self.components):
            raise RecipeError(
                f"{self.name} has no variant '{self.variant}'; {advice or 'leave variant out'}"
            )
        for component in self.components:
            if not self._weights_of(component):
                advice = "" if self.variant else advice
                raise RecipeError(
                    f"{self.name} has no weights in {component}/; "
                    f"{advice or 'download or save the whole pipeline again'}"
                )

    def stored_tensors(self) -> dict[str, Any]:
        """Each name starts with its component's."""
        self.check_weight_files()
        return {
            f"{component}.{name}": tensor
            for component in self.components
            for name, tensor in self.read_shards(self._weights_of(component), component).items()
        }

    @property
    def scheduler_config(self) -> dict[str, Any]:
        """model_index.json names the class, whichever class saved the scheduler's own file."""
        entry = self.json(INDEX).get("scheduler")
        name = str(entry[-1]) if isinstance(entry, list) and entry else ""
        return self.json(SCHEDULER) | {"_class_name": name}

    def left_out(self) -> dict[str, Any]:
        """The arguments with which diffusers loads only what a compile reads."""
        if "XL" in self.architecture:
            return {"feature_extractor": None, "image_encoder": None, "add_watermarker": False}
        absent = dict.fromkeys(("safety_checker", "feature_extractor", "image_encoder"))
        return absent | {"requires_safety_checker": False}

    def load(self, dtype: Any, **replaced: Any) -> Any:
        """diffusers' own pipeline. A component that is `replaced` by None is not loaded."""
        import diffusers

        kind = getattr(diffusers, self.architecture)
        return kind.from_pretrained(
            self.path, torch_dtype=dtype, variant=self.variant, **self.left_out(), **replaced
        )
