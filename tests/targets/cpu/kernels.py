"""Runs one op of the extension, with NaN all around its operands."""

import numpy as np

from rbln_cli.targets.cpu import _native


def run_op(isa, kind, shape, values, /, threads=2, step=None, **operands):
    """`values` go in the arena, with a stride wider than their rows."""
    arrays = {**values, "out": np.full(shape, np.nan, np.float32)}
    arena = np.full(
        sum(a.shape[0] * (a.shape[1] + 3) for a in arrays.values()) + 16, np.nan, np.float32
    )
    views, offset = {}, 1
    for name, array in arrays.items():
        rows, width = array.shape
        views[name] = arena[offset : offset + rows * (width + 3)].reshape(rows, -1)
        views[name][:, :width].view(array.dtype)[:] = array
        operands[name] = _native.Value(4 * offset, rows, width, width + 3, 0 if step else -1)
        offset += views[name].size
    program = _native.Program(arena.view(np.uint8))
    program.add(kind, {name: operand for name, operand in operands.items() if operand is not None})
    _native.Machine(isa, threads).run(program, step or _native.Step((), (), (), []), 0, 60.0)
    assert np.isnan(views["out"][:, shape[1] :]).all(), "it wrote past the end of a row"
    return views["out"][:, : shape[1]].copy()


def twin(function, *arguments):
    """An op's PyTorch twin, in float64."""
    import torch

    def convert(argument):
        if not isinstance(argument, np.ndarray):
            return argument
        return torch.tensor(
            argument, dtype=torch.float64 if argument.dtype.kind == "f" else torch.long
        )

    return function(*map(convert, arguments)).numpy()


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
