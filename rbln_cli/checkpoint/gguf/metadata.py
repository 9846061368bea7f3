"""A GGUF file's metadata, which remembers the keys that were read, so that none is passed over."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

_REQUIRED: Any = object()


class Unsupported(ValueError):
    """The file is sound, and has something that we cannot compute."""


class Metadata:
    """The keys that start with one prefix. Its methods raise ValueError."""

    def __init__(self, stored: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._stored = {
            k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)
        }
        self._read: set[str] = set()

    def get(self, key: str, kind: Any = int, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if key not in self._stored:
            if default is _REQUIRED:
                raise ValueError(f"it lacks {self._prefix}{key}")
            return default
        try:
            return msgspec.convert(self._stored[key], kind)
        except msgspec.ValidationError as error:
            raise ValueError(f"its {self._prefix}{key} is wrong: {error}") from None

    def present(self, kind: Any, **keys: str) -> dict[str, Any]:
        """The values of those `keys` that the file has, each under the name that it is given as."""
        return {name: self.get(key, kind) for name, key in keys.items() if key in self._stored}

    def expect(self, key: str, *allowed: object) -> None:
        """The key may also be absent."""
        if (value := self.get(key, Any, None)) not in (None, *allowed):
            raise Unsupported(f"{self._prefix}{key} {value!r:.60}")

    def check_all_read(self, is_known: Callable[[str], bool] = lambda key: False) -> None:
        """A value of zero, or an empty one, asks for nothing."""
        for key, value in self._stored.items():
            if value and key not in self._read and not is_known(key):
                raise Unsupported(f"the key {self._prefix}{key:.80}")
