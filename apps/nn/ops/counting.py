"""Histograms, and their opposite: repeating each element as often as a count says."""

from __future__ import annotations

import pumice as pu

from ..promotion import convert, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, axis_of, same
from ..tensor import Tensor, define, reduction_vars, require, splat
from .indexing import index_select
from .reductions import amax, amin, sum_
from .running import cumsum
from .scattering import scattered
from .sorting import searchsorted
from .views import expand, reshape


@operator("histc")
def histc(x: Tensor, bins: Extent = 100, min: float = 0, max: float = 0) -> Tensor:
    """Equal bounds stand for the range of the data. If that is one point, it is widened by 1 on each side."""
    if not x.dtype.is_float or not all(isinstance(bound, int | float) for bound in (min, max)) or min > max:
        raise pu.UnsupportedError("it needs floats, and bounds that are numbers in order")
    if x.is_empty:
        return splat([bins], 0, x.dtype)
    flat = reshape(x, [x.numel])
    (r,) = reduction_vars(flat.shape)
    value = widen(flat[r])
    low, high = convert(min, value.dtype), convert(max, value.dtype)
    if min == max:
        least, greatest = widen(amin(flat)[()]), widen(amax(flat)[()])
        is_finite = pu.isfinite(least) & pu.isfinite(greatest)
        require((), lambda _: is_finite | (x.numel == 0), "The range of a histogram is not finite")
        margin = pu.cast(value.dtype, least == greatest)
        low, high = least - margin, greatest + margin
    # A device's quotient may be slightly low, which would move a value on an edge to the bin below. `//` is exact.
    at = pu.clamp(pu.cast(pu.i32, (value - low) * convert(bins, value.dtype) // (high - low)), 0, bins - 1)
    is_inside = (value >= low) & (value <= high)
    return to_dtype(scattered(splat([bins], 0, pu.i32), (at,), pu.cast(pu.i32, 1), "sum", True, is_inside), x.dtype)


@operator("repeat_interleave.Tensor")
def repeated_positions(repeats: Tensor, output_size: Extent = None) -> Tensor:
    """Without `output_size`, the importer has the host read the total, and gives that."""
    if output_size is None:
        raise pu.UnsupportedError("its shape depends on the data")
    total = sum_(repeats)
    require(repeats.shape, lambda i: repeats[i] >= 0, "A number of repeats is negative")
    require((), lambda _: total[()] == output_size, "The numbers of repeats don't add up to output_size")
    places = define([output_size], lambda i: pu.cast(pu.i64, i[0]), "places")
    return to_dtype(searchsorted(cumsum(repeats, 0), places, right=True), repeats.dtype)


@operator("repeat_interleave.self_Tensor")
def repeat_interleave(x: Tensor, repeats: Tensor, dim: int | None = None, output_size: Extent = None) -> Tensor:
    source, axis = (reshape(x, [x.numel]), 0) if dim is None else (x, axis_of(dim, x.ndim))
    counts = expand(repeats, [source.shape[axis]]) if same(repeats.numel, 1) else repeats
    return index_select(source, axis, repeated_positions(counts, output_size))
