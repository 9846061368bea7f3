"""Replaces each quantized matrix of a checkpoint by a float32 one, whose rows are made on demand.

In every layout a weight is (code - zero point) * scale, and blocks of weights share the last two.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rbln_cli.artifact.tensors import FLOAT8, Array
from rbln_cli.checkpoint.lazy import Matrix, Stack
from rbln_cli.checkpoint.quantized.layouts import Layout
from rbln_cli.checkpoint.quantized.numbers import EXPONENT_BIAS, FP4_PAIRS, as_floats, unpack
from rbln_cli.errors import RecipeError
from rbln_cli.units import ceil_div

Tensors = dict[str, Any]
Rows = Callable[[Array], Array]  # from the numbers of some rows to those rows
# The scales of activations and of the KV cache. We keep those in formats of our own.
_UNUSED_SCALES = re.compile(
    r".*[._]((input|output|activation|kv|[qkv])_(global_)?(scale|zero_point)|input_scale_ub)"
)
_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # where each of eight outputs is in its word


def widen(stored: Tensors, layout: Layout, source: str) -> Tensors:
    tensors = {name: t for name, t in stored.items() if not _UNUSED_SCALES.fullmatch(name)}
    for name, tensor in stored.items():
        module, _, last = name.rpartition(".")
        try:
            if last == "qweight" and layout.kind != "scaled":
                read = _awq if layout.kind == "awq" else _gptq
                tensors[f"{module}.weight"] = read(tensors, module, layout)
            elif last == "weight_packed":
                tensors[f"{module}.weight"] = _packed(tensors, f"{module}.weight", layout)
            elif tensor.dtype in (FLOAT8, np.int8) and _is_weight(name, tensor):
                tensors[name] = _scaled(tensors, name, layout)
        except (KeyError, ValueError) as error:
            cause = f"there is no {error}" if isinstance(error, KeyError) else error
            raise RecipeError(
                f"{source} has a quantized {name} that does not fit its settings: {cause}; check "
                "that its config.json and weights belong together"
            ) from None
    return tensors


def _is_weight(name: str, tensor: Array) -> bool:
    return tensor.ndim > 1 and not name.endswith(("_scale", "_scale_inv", "_zero_point"))


def _matrix(
    shape: tuple[int, int],
    codes: Rows,
    scales: Array,
    zeros: Rows | None,
    layout: Layout,
    groups: Array | None = None,
    decode_scales: Callable[[Array], Array] = as_floats,
) -> Matrix:
    """`zeros` gives rows shaped like those of `scales`. `groups` has each input's column of scales,
    where inputs were quantized in another order than their own."""
    blocks = {(min(rows, shape[0]), min(columns, shape[1])) for rows, columns in layout.blocks}
    fitting = [
        b for b in blocks if scales.shape == (ceil_div(shape[0], b[0]), ceil_div(shape[1], b[1]))
    ]
    if len(fitting) != 1:
        raise ValueError(f"it is {list(shape)}, and its scales are {list(scales.shape)}")
    height, width = fitting[0]
    if layout.needs_zero_points and zeros is None:
        raise ValueError("it is not symmetric, and has no zero points")
    if groups is None:
        if layout.needs_order:
            raise ValueError("its inputs were reordered (desc_act), and it has no g_idx")
    elif groups.shape != shape[1:] or groups.dtype.kind != "i":
        raise ValueError("its g_idx does not have a group for each input")
    elif not 0 <= groups.min() <= groups.max() < scales.shape[1]:
        raise ValueError("its g_idx names a group that has no scale")

    def rows(numbers: Array) -> Array:
        columns = np.arange(shape[1]) // width if groups is None else groups
        values = codes(numbers).astype(np.float32)
        if zeros:
            values -= zeros(numbers // height)[:, columns]
        with np.errstate(over="ignore", invalid="ignore"):  # packing refuses what is not finite
            return values * decode_scales(scales[numbers // height])[:, columns]

    return Matrix(shape, rows)


def _expect(name: str, tensor: Array, dtype: Any, shape: tuple[int, ...] | None = None) -> Array:
    if (
        tensor.dtype != dtype
        or tensor.ndim != 2
        or 0 in tensor.shape
        or tensor.shape != (shape or tensor.shape)
    ):
        raise ValueError(f"its {name} is {tensor.dtype} {list(tensor.shape)}")
    return tensor


def _as_grid(scales: Array) -> Array:
    """ModelOpt gives a block's scale axes of size 1 to broadcast over."""
    if scales.ndim == 4 and scales.shape[1::2] == (1, 1):
        return scales[:, 0, :, 0]
    return scales.reshape(-1, 1) if scales.ndim < 2 else scales


def _scaled(tensors: Tensors, name: str, layout: Layout) -> Matrix | Stack:
    """A byte for each weight: FP8 or int8. Despite its name, a scale_inv multiplies too."""
    codes = tensors[name]
    scales = tensors.pop(f"{name}_scale_inv" if f"{name}_scale_inv" in tensors else f"{name}_scale")
    stored_zeros = tensors.pop(f"{name}_zero_point", None)
    groups = _groups(tensors, f"{name}_g_idx")
    if scales.dtype == np.uint8:
        raise ValueError("its scales are powers of two")

    def matrix(codes: Array, scales: Array) -> Matrix:
        grid = _as_grid(scales)
        zeros = None if stored_zeros is None else _rows_of(stored_zeros.reshape(grid.shape))
        shape = _expect("weight", codes, codes.dtype).shape
        return _matrix(shape, _rows_of(codes), grid, zeros, layout, groups)

    if codes.ndim == 2:
        return matrix(codes, scales)
    if scales.shape[:1] != codes.shape[:1] or len(codes) == 0:
        raise ValueError(f"it is {list(codes.shape)}, and its scales are {list(scales.shape)}")
    experts = [matrix(codes[number], scales[number]) for number in range(len(codes))]
    return Stack(codes.shape, Matrix.dtype, experts.__getitem__)


def _rows_of(tensor: Array) -> Rows:
    return lambda numbers: as_floats(tensor[numbers])


def _groups(tensors: Tensors, name: str) -> Array | None:
    """compressed-tensors fills them with -1 where the order is the inputs' own."""
    groups = tensors.pop(name, None)
    return None if groups is None or (groups == -1).all() else groups


def _packed(tensors: Tensors, name: str, layout: Layout) -> Matrix:
    """compressed-tensors packs each row. It adds half their range to integers and to their zero
    points, which it packs down the columns."""
    words, scales = tensors.pop(f"{name}_packed"), _as_grid(tensors.pop(f"{name}_scale"))
    if words.dtype == np.uint8:
        return _fp4(_expect("weight", words, np.uint8), scales, tensors, name, layout)
    outputs, inputs = map(int, tensors.pop(f"{name}_shape").flat)
    count = _expect("weight", words, np.int32).shape[1]
    bits = next((bits for bits in (4, 8) if ceil_div(inputs * bits, 32) == count), None)
    if bits is None or outputs != len(words):
        raise ValueError(f"it is packed as {list(words.shape)}, and is {[outputs, inputs]}")
    middle = 1 << (bits - 1)
    zeros: Callable[[Array], Array] | None = None
    if (stored := tensors.pop(f"{name}_zero_point", None)) is not None:
        if stored.dtype == np.int32:
            _expect(
                "zero point", stored, np.int32, (ceil_div(len(scales) * bits, 32), scales.shape[1])
            )
            zeros = partial(_across_words, stored, bits, -middle)
        else:
            zeros = _rows_of(stored.reshape(scales.shape))

    def codes(numbers: Array) -> Array:
        return unpack(words[numbers], bits)[:, :inputs] - middle

    groups = _groups(tensors, f"{name}_g_idx")
    return _matrix((outputs, inputs), codes, scales, zeros, layout, groups)


def _fp4(pairs: Array, scales: Array, tensors: Tensors, name: str, layout: Layout) -> Matrix:
    """NVFP4's scales are FP8, over one divisor for the tensor. MXFP4's are powers of two."""
    shape = len(pairs), 2 * pairs.shape[1]
    divisor = (
        1 if scales.dtype == np.uint8 else as_floats(tensors.pop(f"{name}_global_scale")).item()
    )

    def decode_scales(stored: Array) -> Array:
        if stored.dtype == np.uint8:
            return np.ldexp(np.float32(1), stored.astype(np.int32) - EXPONENT_BIAS)
        return as_floats(stored) / divisor

    def codes(numbers: Array) -> Array:
        return FP4_PAIRS[pairs[numbers]].reshape(len(numbers), shape[1])

    return _matrix(shape, codes, scales, None, layout, decode_scales=decode_scales)


def _across_words(words: Array, bits: int, offset: int, numbers: Array) -> Array:
    """Rows of a matrix whose words each hold one column of several rows."""
    word, place = np.divmod(numbers.astype(np.int32), 32 // bits)
    return (words[word] >> bits * place[:, None] & (1 << bits) - 1) + offset


def _awq(tensors: Tensors, module: str, layout: Layout) -> Matrix:
    """Its tensors have inputs first. Codes and zero points are packed along the outputs."""
    words = _expect("qweight", tensors.pop(f"{module}.qweight"), np.int32).T
    scales, shape = tensors.pop(f"{module}.scales").T, (8 * len(words), words.shape[1])
    zeros = _expect(
        "qzeros", tensors.pop(f"{module}.qzeros").T, np.int32, (len(words), *scales.shape[1:])
    )

    def rows(packed: Array, numbers: Array) -> Array:
        return _across_words(packed, 4, 0, numbers // 8 * 8 + _AWQ_PLACES[numbers % 8])

    return _matrix(shape, partial(rows, words), scales, partial(rows, zeros), layout)


def _gptq(tensors: Tensors, module: str, layout: Layout) -> Matrix:
    """Its tensors have inputs first. Codes are packed along the inputs, and zero points along the
    outputs."""
    words, bits = _expect("qweight", tensors.pop(f"{module}.qweight"), np.int32).T, layout.bits
    scales, shape = tensors.pop(f"{module}.scales").T, (len(words), words.shape[1] * 32 // bits)
    expected = (ceil_div(len(words) * bits, 32), *scales.shape[1:])
    stored = _expect("qzeros", tensors.pop(f"{module}.qzeros").T, np.int32, expected)

    def zeros(numbers: Array) -> Array:
        return _across_words(stored, bits, layout.zero_offset, numbers) % (1 << bits)

    groups = tensors.pop(f"{module}.g_idx", None)
    return _matrix(
        shape, lambda numbers: unpack(words[numbers], bits), scales, zeros, layout, groups
    )
