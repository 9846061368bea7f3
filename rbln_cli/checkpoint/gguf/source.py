"""A GGUF file, whole or in parts, as a `Source`. Its settings files are made from its header."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from rbln_cli.checkpoint.source import Source
from rbln_cli.errors import RecipeError, require_extra
from rbln_cli.hub import client as hub
from rbln_cli.platform import map_file

if TYPE_CHECKING:
    from rbln_cli.checkpoint.gguf.config import Architecture
    from rbln_cli.checkpoint.gguf.header import TensorInfo
    from rbln_cli.checkpoint.gguf.tokenizer import Vocabulary

FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json")
MAX_VECTOR = 1024  # numbers in a tensor that the config is made from
_PART = re.compile(r"(.*)-\d{5}(-of-(\d{5})\.gguf)")
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Contents(NamedTuple):
    architecture: "Architecture"
    config: dict[str, Any]
    vocabulary: "Vocabulary"
    tensors: "dict[str, tuple[str, TensorInfo]]"  # each with the part that holds it


def parts_of(name: str) -> list[str]:
    """A large model is split into files that count from 1, of which any stands for all."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{number:05}{found[2]}" for number in range(1, int(found[3]) + 1)] or [name]


class GgufSource(Source):
    """Nothing is read until it is needed, so a run that only compares hashes stays quick."""

    def __init__(self, name: str, listing: hub.Listing, file: str, task: str | None) -> None:
        self._parts, self._file = parts_of(file), name if name.endswith(file) else f"{name}/{file}"
        if absent := [part for part in self._parts if part not in listing.names]:
            raise hub.UnreachableError(f"{name} has no {absent[0]}; check the name, or download it")
        super().__init__(name, hub.Folder(Path(name), [], listing.commit), task, listing)

    @property
    def weight_files(self) -> list[str]:
        return self._parts

    def with_folder(self, folder: hub.Folder) -> Self:
        fetched = copy(self)
        fetched.folder = fetched.listing = folder
        fetched.path, fetched.names = folder.path, folder.names
        return fetched

    def has(self, name: str) -> bool:
        return name in FILES

    def text(self, name: str) -> str:
        contents = self._contents
        makers: dict[str, Callable[[], Any]] = {
            "config.json": lambda: contents.config,
            "generation_config.json": contents.vocabulary.generation_config,
            "tokenizer_config.json": contents.vocabulary.tokenizer_config,
        }
        with self._explained():
            if name in makers:
                return json.dumps(makers[name](), indent=2, allow_nan=False)
            try:
                return contents.vocabulary.tokenizer_json()
            except Exception as error:  # which is what the tokenizers library raises
                raise ValueError(f"its vocabulary is damaged: {error}") from None

    @contextmanager
    def settings_folder(self) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            for name in FILES:
                Path(folder, name).write_text(self.text(name), "utf-8")
            yield Path(folder)

    @cached_property
    def is_quantized(self) -> bool:
        return any(info.type.name not in _FLOATS for _, info in self._contents.tensors.values())

    def count_weights(self) -> float:
        return float(
            sum(np.prod(info.shape, dtype=float) for _, info in self._contents.tensors.values())
        )

    def stored_tensors(self) -> dict[str, Any]:
        from rbln_cli.checkpoint.gguf.tensors import open_tensors

        architecture, config, _, infos = self._contents
        with self._explained():
            files = {}
            for part in self._parts:
                with (self.path / part).open("rb") as file:
                    files[part] = map_file(file.fileno())
            tensors = {name: (files[part], info) for name, (part, info) in infos.items()}
            return open_tensors(tensors, architecture, config)

    @cached_property
    def _contents(self) -> _Contents:
        require_extra("gguf", f"{self._file}, which is GGUF,", "gguf")
        from rbln_cli.checkpoint.gguf import config, tensors
        from rbln_cli.checkpoint.gguf.header import read_header
        from rbln_cli.checkpoint.gguf.tokenizer import Vocabulary

        assert self.listing
        with self._explained():
            headers = {}
            for part in self._parts:
                with self.listing.open(part) as stream:
                    headers[part] = read_header(stream)
            metadata = headers[self._parts[0]].metadata
            architecture, keys = config.find_architecture(metadata)
            if metadata.get("split.count", 0) not in (0, len(headers)):
                raise ValueError(
                    "it is one part of several, and must keep its name of -0000N-of-0000M"
                )
            infos = {
                n: (part, t) for part, header in headers.items() for n, t in header.tensors.items()
            }
            if "token_embd.weight" not in infos:
                raise ValueError("it lacks token_embd.weight")
            vocabulary = Vocabulary(metadata)
            shapes = {name: tuple(info.shape) for name, (_, info) in infos.items()}
            file = config.File(keys, shapes, lambda name: self._vector(name, infos))
            settings = config.make_config(architecture, file, shapes["token_embd.weight"][0])
            for name, (_, info) in infos.items():
                tensors.transformers_name(name, settings)
                tensors.check_type(name, info)
            largest = max(
                (info for _, info in infos.values()), key=lambda info: info.end - info.start
            )
            settings["dtype"] = _FLOATS.get(largest.type.name, "bfloat16")
            settings |= {f"{name}_token_id": vocabulary.id(name) for name in ("bos", "eos")}
            return _Contents(architecture, settings | {"pad_token_id": None}, vocabulary, infos)

    def _vector(self, name: str, infos: "dict[str, tuple[str, TensorInfo]]") -> list[float]:
        assert self.listing
        if name not in infos:
            raise ValueError(f"it lacks {name}")
        part, info = infos[name]
        if info.type.name != "F32" or len(info.shape) > 1 or info.shape[0] > MAX_VECTOR:
            raise ValueError(f"its {name} is not a short vector of F32")
        with self.listing.open(part, min(info.start, 1 << 46)) as stream:
            if len(content := stream.read(info.end - info.start)) < info.end - info.start:
                raise ValueError(f"it is cut short before {name}")
        return np.frombuffer(content, "<f4").tolist()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from rbln_cli.checkpoint.gguf.metadata import Unsupported

        try:
            yield
        except Unsupported as error:
            raise RecipeError(
                f"{self._file} has {error}, which is not supported in GGUF; compile the model's "
                "own checkpoint, or see docs/checkpoints.md for the files that can be read"
            ) from None
        except (OSError, ValueError, IndexError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RecipeError(
                f"cannot read {self._file}: {cause}; download or convert it again"
            ) from None
