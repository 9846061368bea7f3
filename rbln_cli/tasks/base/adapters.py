"""Finds the adapter that a request names: one in the artifact, or a PEFT folder or hub id."""

import os
import threading
from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rbln_cli import targets
from rbln_cli.artifact import chat_format, lora
from rbln_cli.artifact.reader import Artifact
from rbln_cli.checkpoint import peft, peft_base, peft_prompts
from rbln_cli.errors import RblnError, RequestError, suggest
from rbln_cli.hub import client as hub
from rbln_cli.progress import Progress
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.tasks.base.request import AdapterName

MAX_CACHED_EXTERNAL = 16


class Adapters:
    def __init__(self, artifact: Artifact, progress: Progress) -> None:
        self._artifact, self._progress = artifact, progress
        manifest = artifact.manifest
        self.all_merged = [name for name, entry in manifest.adapters.items() if entry.merged]
        self.merged = next(iter(self.all_merged), None)
        takes_new = targets.find(manifest.target).takes_new_adapters and not manifest.diffusion
        self._compiled_in = not takes_new
        self._in_artifact: dict[str, lora.Lora] = {}
        self._external: OrderedDict[object, lora.Lora] = OrderedDict()
        self._downloaded: dict[str, Path] = {}
        self._lock = threading.Lock()  # its own, so that a new request never waits for a step

    @cached_property
    def _shapes(self) -> lora.Shapes:
        modules = self._artifact.all_graphs().values()
        return lora.linear_shapes(
            (graph for graphs in modules for graph in graphs.values()),
            self._artifact.manifest.modules.values(),
        )

    def find(self, name: AdapterName | None) -> lora.Lora | None:
        """None is the base model."""
        with self._lock:
            return self._find(name)

    def _find(self, name: AdapterName | None) -> lora.Lora | None:
        if self.merged and name not in (None, *self.all_merged):
            raise RequestError(
                f"adapter '{self.merged}' is merged into this artifact, and is always on; compile "
                "another artifact for the base model or another adapter"
            )
        name = name or self.merged
        if name is None or name in BASE_NAMES:
            return None
        try:
            if isinstance(name, str) and name in self._artifact.manifest.adapters:
                return self._from_artifact(name)
            if self._compiled_in:
                known = suggest(str(name), [*self._artifact.manifest.adapters, BASE_NAMES[0]])
                raise RequestError(
                    f"'{name}' is not in this artifact, and for it a new adapter must be "
                    f"listed in the recipe and compiled; {known}"
                )
            return self._from_folder(self.folder(os.fspath(name)))
        except RblnError as error:
            raise RequestError(str(error)) from None

    def folder(self, name: str) -> Path:
        manifest = self._artifact.manifest
        if name in manifest.adapters:
            return self._artifact.path / manifest.adapters[name].path
        place = Path(hub.folder_or_hub_id(name, Path.cwd()))
        if place.is_absolute() and place.is_dir():
            return place
        if place.is_absolute() or "/" not in name:
            raise RequestError(
                f"'{name}' is neither an adapter in this artifact nor a PEFT folder; "
                f"{suggest(name, [*manifest.adapters, BASE_NAMES[0]])}"
            )
        if name not in self._downloaded:
            self._downloaded[name] = peft.fetch_adapter(hub.Location(name), self._progress)
        return self._downloaded[name]

    def _from_artifact(self, name: str) -> lora.Lora:
        if name not in self._in_artifact:
            artifact, entry = self._artifact, self._artifact.manifest.adapters[name]
            adapter = lora.Lora({}, name)
            if not self._compiled_in:
                adapter = peft.read_lora(
                    name,
                    artifact.json(f"{entry.path}/{lora.CONFIG}"),
                    artifact.tensors(f"{entry.path}/{lora.WEIGHTS[0]}"),
                    self._shapes,
                    artifact.manifest.prefixes,
                    entry.scaling_factor,
                )
            if entry.has_chat_format:
                template = artifact.text(f"{entry.path}/{chat_format.TEMPLATE}")
                tokens = artifact.json(f"{entry.path}/{chat_format.TOKENS}")
                adapter = replace(adapter, chat=chat_format.ChatFormat(template or None, tokens))
            self._in_artifact[name] = adapter
        return self._in_artifact[name]

    def _from_folder(self, folder: Path) -> lora.Lora:
        """Training may save over a folder, so it is read again whenever its files have changed."""
        states = (path.stat() for path in peft.adapter_files(folder))
        key = (folder, *((s.st_ino, s.st_size, s.st_ctime_ns) for s in states))
        if key not in self._external:
            self._external[key] = self._read(folder)
            if len(self._external) > MAX_CACHED_EXTERNAL:
                self._external.popitem(last=False)
        self._external.move_to_end(key)
        return self._external[key]

    def _read(self, folder: Path) -> lora.Lora:
        artifact, name, manifest = self._artifact, str(folder), self._artifact.manifest
        opened = peft.open_adapter(folder, manifest.prefixes)
        tensors = {key: tensor.copy() for key, tensor in opened.tensors.items()}
        adapter = peft.read_lora(name, opened.config, tensors, self._shapes, manifest.prefixes)
        peft_base.check_packed_copies(name, opened.base_copies, artifact)
        is_chat, has_vision = manifest.task == "chat", bool(manifest.vision)
        files = opened.prompt_files
        adapter = peft_prompts.with_chat_format(adapter, files, artifact, is_chat, has_vision)
        for note in adapter.notes:
            self._progress.note(note)
        return adapter
