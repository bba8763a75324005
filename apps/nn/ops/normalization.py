"""Softmax and the norms. Each computes its statistics in f32, in small Funcs, and then applies them in one more."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..promotion import compute_type, convert, map_elements, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, axes_of, product
from ..tensor import Index, Tensor, define, splat
from .reductions import moments, outside, reduce_over
from .views import reshape


def normalized_exponentials(x: Tensor, dim: int, dtype: pu.DType, log: bool = False, safe: bool = False) -> Tensor:
    """Softmax or its logarithm. A row of minus infinity gives NaN, or zeros if `safe`."""
    axes = axes_of(dim, x.ndim)
    row_max = reduce_over(x.shape, axes, pu.max_over, lambda i: widen(x[i]), role="max")

    def shifted(i: Index) -> pu.Expr:
        return widen(x[i]) - row_max[outside(i, axes)]

    def total(term: Callable[[Index], pu.Expr], role: str) -> Tensor:
        return reduce_over(x.shape, axes, pu.sum, term, role=role)

    if log:
        # Each maximum adds exactly 1. Summing the rest apart keeps a tiny loss, which `log(1 + tiny)` would round to 0.
        rest = total(lambda i: pu.select(shifted(i) == 0, 0, pu.exp(shifted(i))), "total")
        maxima = total(lambda i: pu.cast(row_max.dtype, shifted(i) == 0), "maxima")
        row_sum = map_elements(lambda small, ones: pu.log1p(small + (ones - 1)), rest, maxima, role="log")
    else:
        row_sum = total(lambda i: pu.exp(shifted(i)), "total")

    def element(i: Index) -> pu.Expr:
        row = outside(i, axes)
        value = shifted(i) - row_sum[row] if log else pu.exp(shifted(i)) / row_sum[row]
        return convert(pu.select(row_max[row] == -math.inf, 0, value) if safe else value, dtype)

    return define(x.shape, element)


@operator("softmax.int")
def softmax(x: Tensor, dim: int, dtype: pu.DType | None = None) -> Tensor:
    return normalized_exponentials(to_dtype(x, dtype), dim, dtype or x.dtype)


@operator("log_softmax.int")
def log_softmax(x: Tensor, dim: int, dtype: pu.DType | None = None) -> Tensor:
    return normalized_exponentials(to_dtype(x, dtype), dim, dtype or x.dtype, log=True)


@operator("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: pu.DType | None = None) -> Tensor:
    return normalized_exponentials(to_dtype(x, dtype), dim, dtype or x.dtype, safe=True)


operator("_softmax")(lambda x, dim, half_to_float: softmax(x, dim, pu.f32 if half_to_float else None))
operator("_log_softmax")(lambda x, dim, half_to_float: log_softmax(x, dim, pu.f32 if half_to_float else None))


def _standardized(
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    statistic_at: Callable[[Index], Index],
    weight: Tensor | None,
    bias: Tensor | None,
    parameter_at: Callable[[Index], Index],
) -> Tensor:
    """(x - mean) * rstd * weight + bias. The two functions map an index of `x` to a statistic's and a parameter's."""

    def element(i: Index) -> pu.Expr:
        value = widen(x[i]) if mean is None else widen(x[i]) - widen(mean[statistic_at(i)])
        value *= rstd[statistic_at(i)]
        if weight is not None:
            value *= widen(weight[parameter_at(i)])
        return convert(value if bias is None else value + widen(bias[parameter_at(i)]), x.dtype)

    return define(x.shape, element)


def _reciprocal_std(variance: Tensor, eps: float) -> Tensor:
    return map_elements(lambda value: pu.rsqrt(widen(value) + eps), variance, role="rstd")


def _as_returned(
    statistics: Sequence[Tensor], shape: Sequence[Extent], x: Tensor, weight: Tensor | None
) -> list[Tensor]:
    """The statistics in the shape and type in which PyTorch's native operators return them beside their result."""
    return [reshape(to_dtype(each, (x if weight is None else weight).dtype), shape) for each in statistics]


@operator("native_layer_norm")
def native_layer_norm(
    x: Tensor, normalized_shape: Sequence[Extent], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    split = x.ndim - len(normalized_shape)
    mean, variance = moments(x, range(split, x.ndim))
    rstd = _reciprocal_std(variance, eps)
    result = _standardized(x, mean, rstd, lambda i: i[:split], weight, bias, lambda i: i[split:])
    return [result, *_as_returned([mean, rstd], (*x.shape[:split], *[1] * len(normalized_shape)), x, weight)]


@operator("layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[Extent],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return native_layer_norm(x, normalized_shape, weight, bias, eps)[0]


@operator("rms_norm")
def rms_norm(
    x: Tensor, normalized_shape: Sequence[Extent], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    split, working = x.ndim - len(normalized_shape), compute_type(x.dtype)
    squares = reduce_over(x.shape, range(split, x.ndim), pu.sum, lambda i: widen(x[i]) * widen(x[i]), role="squares")
    mean_square = map_elements(lambda total: total / convert(product(x.shape[split:]), working), squares, role="mean")
    rstd = _reciprocal_std(mean_square, (2.0**-52 if working is pu.f64 else 2.0**-23) if eps is None else eps)
    return _standardized(x, None, rstd, lambda i: i[:split], weight, None, lambda i: i[split:])


def _group_norm_with_statistics(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    width = x.shape[1] // groups
    split = define(
        (x.shape[0], groups, width, *x.shape[2:]), lambda i: x[(i[0], i[1] * width + i[2], *i[3:])], "groups"
    )
    mean, variance = moments(split, range(2, split.ndim))
    rstd = _reciprocal_std(variance, eps)
    result = _standardized(x, mean, rstd, lambda i: (i[0], i[1] // width), weight, bias, lambda i: i[1:2])
    return [result, *_as_returned([mean, rstd], mean.shape, x, weight)]


@operator("group_norm")
def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return _group_norm_with_statistics(x, num_groups, weight, bias, eps)[0]


@operator("native_group_norm")
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, N: Extent, C: Extent, HxW: Extent, group: int, eps: float
) -> list[Tensor]:
    result, *statistics = _group_norm_with_statistics(reshape(x, (N, C, HxW)), group, weight, bias, eps)
    return [reshape(result, x.shape), *statistics]


def _as_scale_and_shift(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor] | None:
    """Folds a norm's constants into two, in f32. Their terms may cancel, but by less than a 16-bit result can show."""
    if any(each is not None and each.data is None for each in (mean, variance, weight, bias)):
        return None

    def values(tensor: Tensor | None, default: float = 0) -> NDArray[np.float64]:
        return np.asarray(default if tensor is None else tensor.data, np.float64)

    with np.errstate(all="ignore"):
        scale = values(weight, 1) / np.sqrt(values(variance) + eps)
        folded = [each.astype(np.float32) for each in (scale, values(bias) - values(mean) * scale)]
    if not np.isfinite(folded).all():
        return None
    return Tensor.constant(folded[0], "scale"), Tensor.constant(folded[1], "shift")


@operator("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = False,
    momentum: float = 0.1,  # It matters only in training with running statistics, which is refused.
    eps: float = 1e-5,
) -> Tensor:
    if running_mean is None or running_var is None:
        running_mean, running_var = moments(x, [axis for axis in range(x.ndim) if axis != 1])
    elif training:
        raise pu.UnsupportedError("it would update its running statistics; call .eval() on the model")
    elif x.dtype.bits == 16 and (folded := _as_scale_and_shift(running_mean, running_var, weight, bias, eps)):
        scale, shift = folded
        return define(x.shape, lambda i: convert(widen(x[i]) * scale[i[1]] + shift[i[1]], x.dtype))
    rstd = _reciprocal_std(running_var, eps)
    return _standardized(x, running_mean, rstd, lambda i: i[1:2], weight, bias, lambda i: i[1:2])


@operator("_native_batch_norm_legit_no_training")
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    nothing = splat([0], 0, running_mean.dtype)
    return [batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps), nothing, nothing]


@operator("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if running_mean is not None:
        return batch_norm(x, weight, bias, running_mean, running_var, use_input_stats, momentum, eps)
    mean, variance = moments(x, range(2, x.ndim))
    return _standardized(x, mean, _reciprocal_std(variance, eps), lambda i: i[:2], weight, bias, lambda i: i[1:2])
