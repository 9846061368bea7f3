"""Stand-ins for a checkpoint's arrays, whose numbers are made only as a part of them is read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from rbln_cli.artifact.tensors import Array


class _Lazy:
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(frozen=True)
class Matrix(_Lazy):
    """A float32 matrix. Indexing it makes those rows."""

    shape: tuple[int, int]
    rows: Callable[[Array], Array]  # from their numbers
    dtype: ClassVar = np.dtype(np.float32)

    def __getitem__(self, index: Any) -> Array:
        return self.rows(np.arange(len(self))[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def reshape(self, *shape: Any) -> Self | Array:
        is_same = shape in ((self.shape,), (-1, self.shape[1]))
        return self if is_same else self[:].reshape(*shape)

    def transpose(self, *axes: Any) -> Array:
        return self[:].transpose(*axes)

    def take(self, numbers: Array) -> "Matrix":
        """Some of the rows, in another order."""
        return Matrix((len(numbers), self.shape[1]), lambda rows: self.rows(numbers[rows]))


@dataclass(frozen=True)
class Stack(_Lazy):
    """An array of [experts, ...], of which one expert is read at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    expert: Callable[[int], Any]

    def __getitem__(self, index: int | tuple[slice, slice]) -> Any:
        """One expert, or the same rows of all of them."""
        if not isinstance(index, tuple):
            return self.expert(index)
        rows = index[1]
        shape = (len(self), len(range(self.shape[1])[rows]), *self.shape[2:])
        return Stack(shape, self.dtype, lambda number: self.expert(number)[rows])

    def __iter__(self) -> Iterator[Array]:
        return map(self.expert, range(len(self)))

    def reshape(self, shape: tuple[int, ...]) -> Self:
        assert shape == self.shape
        return self

    def transpose(self, *axes: int) -> "Stack":
        assert axes == (0, 2, 1)
        shape = tuple(self.shape[axis] for axis in axes)
        return Stack(shape, self.dtype, lambda number: self.expert(number).transpose())
