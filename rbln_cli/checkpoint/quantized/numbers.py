"""The narrow kinds of number that quantized checkpoints hold."""

import numpy as np

from rbln_cli.artifact.tensors import FLOAT8, Array, to_float32

EXPONENT_BIAS = 127  # of a scale that is stored as a power of two


def _minifloats(exponent_bits: int, mantissa_bits: int) -> Array:
    """The value of each code. The highest bit is the sign."""
    codes, steps = np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits
    exponents, bias = codes >> mantissa_bits, (1 << (exponent_bits - 1)) - 1
    sizes = np.ldexp((exponents > 0) + codes % steps / steps, np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_FP4, _FP8 = _minifloats(2, 1), _minifloats(4, 3)
_FP8[[0x7F, 0xFF]] = np.nan
FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # by byte, low nibble first


def as_floats(tensor: Array) -> Array:
    return _FP8[tensor.view(np.uint8)] if tensor.dtype == FLOAT8 else to_float32(tensor)


def unpack(words: Array, bits: int) -> Array:
    """The unsigned integers along the last axis of int32 words, each word's lowest first."""
    shifts = np.arange(0, 32, bits, dtype=np.int32)
    codes = words[..., None] >> shifts & (1 << bits) - 1
    return codes.reshape(*words.shape[:-1], words.shape[-1] * len(shifts))
