"""Opens an artifact. Every file is mapped at once, so no later compile can change it.

The reader is strict: a key, op or operand that this release does not know is refused.
"""

import copy
import errno
import hashlib
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

import msgspec

from rbln_cli import platform
from rbln_cli.artifact import format1
from rbln_cli.artifact.manifest import FORMAT_VERSION, MANIFEST, WEIGHTS, Manifest, Module
from rbln_cli.artifact.recipe_keys import RecipeKeys
from rbln_cli.artifact.tensors import Array, view_tensors
from rbln_cli.artifact.writer import recover
from rbln_cli.errors import ArtifactError, RblnError
from rbln_cli.graph import Graph
from rbln_cli.graph.operands import find_unknown
from rbln_cli.platform import Buffer
from rbln_cli.tasks import TASK_NAMES

T = TypeVar("T")
LARGE_SUFFIXES = (".safetensors", ".rbln")  # only `check` hashes these files
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`(?: - at `\$\.(.*)`)?", re.S)


class _Version(msgspec.Struct):
    format_version: int


class Snapshot(platform.NativePath):
    """One commit's folder in the hub's cache, where each file is a link that the hub client made.

    Only a path of this type has its links followed. The type comes from resolving an `hf:` REF,
    so nothing that a folder holds or is called can claim it.
    """

    @property
    def repo(self) -> str:
        return self.parents[1].name.removeprefix("models--").replace("--", "/")


class Artifact:
    _is_closed = False

    def __init__(self, path: Path, manifest_only: bool = False) -> None:
        self.path = path
        recover(path)
        while True:
            try:
                folder = platform.open_folder(path)
            except OSError as error:
                raise ArtifactError(f"cannot open {path}: {error.strerror}") from None
            try:
                self._open_manifest(folder)
                if not manifest_only:
                    self._open_files(folder)
                return
            except ArtifactError:
                if not path.exists() or os.path.samestat(os.fstat(folder), path.stat()):
                    raise  # otherwise a compile has just replaced it: open the new one
            finally:
                os.close(folder)

    @property
    def name(self) -> str:
        return self.path.repo if isinstance(self.path, Snapshot) else self.path.resolve().name

    @property
    def ref(self) -> str:
        """A REF by which another process finds this artifact."""
        if isinstance(self.path, Snapshot):
            return f"hf:{self.path.repo}@{self.path.name}"
        return str(self.path.absolute())

    @property
    def digest(self) -> str:
        """One hash of the contents of all the files."""
        return hashlib.sha256(msgspec.json.encode(self.manifest.files, order="sorted")).hexdigest()

    def share(self) -> Self:
        """The same mappings, for an owner who may `close` them without affecting any other."""
        return copy.copy(self)

    def close(self) -> None:
        """Drops the mappings. Each holds a descriptor until no owner or tensor refers to it."""
        self._files: dict[str, Buffer] = {}
        self._is_closed = True

    def _open_manifest(self, folder: int) -> None:
        self._files = {MANIFEST: self._map(folder, MANIFEST)}
        version = self.decode(MANIFEST, _Version).format_version
        if version > FORMAT_VERSION:
            raise ArtifactError(
                f"{self.path} has format version {version}, and this rbln reads up to version "
                f"{FORMAT_VERSION}; upgrade rbln, or compile the recipe again"
            )
        self.manifest = format1.with_caches(self.decode(MANIFEST, Manifest))
        self.decode(MANIFEST, RecipeKeys)
        if self.manifest.task not in TASK_NAMES:
            raise self.unknown(MANIFEST, f"the task {self.manifest.task!r:.60}")
        for name in (*self.manifest.files, *(a.path for a in self.manifest.adapters.values())):
            parts = PurePosixPath(name).parts
            if not parts or parts[0].startswith("/") or ".." in parts or "\0" in name:
                raise self.damaged(MANIFEST, f"it lists {name!r}, which is outside the artifact")

    def _open_files(self, folder: int) -> None:
        for name, expected in self.manifest.files.items():
            self._files[name] = self._map(folder, name)
            if (size := len(self._files[name])) != expected.size_bytes:
                raise self.damaged(name, f"it has {size:,} bytes, not {expected.size_bytes:,}")
            if not name.endswith(LARGE_SUFFIXES):
                self.check(name)

    def _map(self, folder: int, name: str) -> Buffer:
        try:
            content = platform.map_inside(
                folder, name, follow_links=isinstance(self.path, Snapshot)
            )
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise ArtifactError(
                    f"{self.path / name} is a symbolic link; an artifact must hold its own files "
                    "(copy it with cp -rL)"
                ) from None
            if error.errno == errno.ENOMEM:
                raise MemoryError from None
            if error.errno in (errno.EACCES, errno.EMFILE):
                raise ArtifactError(f"cannot read {self.path / name}: {error.strerror}") from None
            if name == MANIFEST and error.errno == errno.ENOENT:
                raise ArtifactError(
                    f"{self.path} is not an artifact: it has no {MANIFEST}; `rbln compile` makes "
                    "one from a recipe"
                ) from None
            raise self.damaged(name, str(error.strerror).lower()) from None
        if content is None:
            raise self.damaged(name, "it is not a plain file")
        return content

    def damaged(self, name: str, cause: object) -> ArtifactError:
        advice = "copy the artifact again, or compile it again"
        if isinstance(self.path, Snapshot):
            advice = (
                f"run `hf cache rm model/{self.path.repo}` to have it downloaded again. If that "
                "does not help, its owner must push it again"
            )
        return ArtifactError(f"{self.path / name} is damaged: {cause}; {advice}")

    def unknown(self, name: str, what: str) -> ArtifactError:
        return ArtifactError(
            f"{self.path / name} has {what}, which this rbln does not know; upgrade rbln, or "
            "compile the recipe again with --force"
        )

    def check(self, name: str) -> None:
        if hashlib.sha256(self.read(name)).hexdigest() != self.manifest.files[name].sha256:
            raise self.damaged(name, "its hash is not the one in the manifest")

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> Buffer:
        if self._is_closed:
            raise RblnError("this model has been closed; load it again")
        if name not in self._files:
            raise self.damaged(MANIFEST, f"it does not list {name}")
        return self._files[name]

    def text(self, name: str) -> str:
        content = self.read(name)
        try:
            text = str(content, "utf-8")
        except UnicodeDecodeError as error:
            raise self.damaged(name, error) from None
        platform.drop_pages(content)  # a text is read once, and may be tens of megabytes
        return text

    def decode(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.read(name), type=kind)
        except (ValueError, RecursionError) as error:
            if match := _UNKNOWN_FIELD.fullmatch(str(error)):
                place = f" under {match[2]}" if match[2] else ""
                raise self.unknown(name, f"the key {match[1]!r:.60}{place}") from None
            raise self.damaged(name, error) from None

    def json(self, name: str) -> dict[str, Any]:
        return self.decode(name, dict[str, Any])

    def tensors(self, name: str) -> dict[str, Array]:
        try:
            return view_tensors(self.read(name))
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, error) from None

    def weights(self, module: Module) -> dict[str, Array]:
        return self.tensors(module.path(WEIGHTS))

    def graphs(self, module: Module) -> dict[str, Graph]:
        return {name: self._graph(module.path(f"{name}.json")) for name in module.graphs}

    def _graph(self, name: str) -> Graph:
        graph = self.decode(name, Graph)
        for number, op in enumerate(graph.ops):
            if unknown := find_unknown(op):
                raise self.unknown(name, f"{unknown} in op {number}")
        return format1.with_cache_numbers(graph)

    def all_graphs(self) -> dict[str, dict[str, Graph]]:
        """By role and name. The vendor's graphs are opaque, and are left out."""
        modules = self.manifest.modules.items()
        return {role: self.graphs(m) for role, m in modules if self.has(m.path(WEIGHTS))}
