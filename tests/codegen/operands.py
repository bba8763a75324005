"""Awkward and random values of every type."""

import numpy as np
from pumice.ir.constant_folding import convert
from pumice.runtime.dtypes import bf16, f16, f64

_POWERS = (7, 8, 15, 16, 24, 31, 32, 53, 63, 64)


def edge_values(dtype):
    """Limits, ties, and values that go wrong if they are rounded twice. No f32 subnormals: devices may flush those."""
    if dtype.kind == "bool":
        return [False, True]
    if dtype.is_integer:
        values = [0, 1, 2, 3, 7, 33, 2049, 65519, 65520] + [2**p + d for p in _POWERS for d in (-1, 0, 1)]
        values += [2**p + 2 ** (p - bits) + d for p in (30, 31, 62, 63) for bits in (8, 24) for d in (-1, 0, 1)]
        return sorted({x for value in values for x in (value, -value) if dtype.min <= x <= dtype.max})
    values = [0.0, 0.5, 1.0, 1.5, 2.5, 0.1, 255.5, 3e9, 65504.0, 65519.0, 65520.0, 1e30, 3.4e38, np.inf]
    values += [2.0**p * factor for p in _POWERS for factor in (1, 1 - 2**-24, 1 - 2**-53)]
    values += [1 + odd * 2.0**-bits + d for bits in (8, 11, 24) for odd in (1, 3) for d in (0, 2**-30, -(2**-30))]
    values += [2.0**-14, 2.0**-24, 2.0**-25, 1.5 * 2**-24, 2.0**-25 + 2**-60, 1023.5 * 2**-24]
    magnitudes = sorted({convert(value, dtype) for value in values})
    return [np.nan, *magnitudes, *[-value for value in magnitudes]]


def random_values(dtype, count, rng):
    """Of all magnitudes, as division and the casts take different paths for different lengths."""
    if dtype.kind == "bool":
        return rng.random(count) < 0.5
    if dtype.is_integer:
        full = rng.integers(dtype.min, dtype.max, count, dtype.numpy, endpoint=True)
        return full >> rng.integers(0, dtype.bits, count).astype(dtype.numpy)
    exponents = rng.integers(-12, 12, count) if dtype is f16 else rng.integers(-30, 66, count)
    return np.ldexp(rng.standard_normal(count), exponents).astype(dtype.numpy)


def operand_pairs(dtype, random_count):
    """Two arrays: every pair of edge values, and then random ones."""
    rng = np.random.default_rng(dtype.bits)
    edges = np.array(edge_values(dtype), dtype.numpy)
    grids = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    return [np.concatenate([grid, random_values(dtype, random_count, rng)]) for grid in grids]


def differences(actual, expected, ulps=0):
    """Where two arrays differ. Any NaN equals any other; zeros must agree in sign unless an error is allowed."""
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    if actual.dtype.kind in "biu":
        return actual != expected
    bits = [array.view(f"i{array.itemsize}").astype(np.int64) for array in (actual, expected)]
    with np.errstate(invalid="ignore"):
        wide = [array.astype(f64.numpy) for array in (actual, expected)]
    agree = (np.abs(bits[0] - bits[1]) <= ulps) & ((bits[0] < 0) == (bits[1] < 0))
    if actual.dtype in (np.float32, bf16.numpy):
        agree |= (wide[0] == 0) & (wide[1] != 0) & (np.abs(wide[1]) < 2.0**-126)
    return ~(agree | (np.isnan(wide[0]) & np.isnan(wide[1])))
