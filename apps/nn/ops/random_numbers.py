"""Random numbers. An element is a function of the call's seed, its position, and which draw of the model it is in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import pumice as pu

from ..promotion import Operand, convert, to_dtype, widen
from ..registry import operator
from ..scope import current_scope
from ..sizes import Extent, broadcast_shapes, is_fixed, same
from ..tensor import Index, Tensor, define, require
from .reductions import amax, argmax
from .running import cumsum
from .sorting import searchsorted, sort, topk

_SIGNIFICANT_BITS = {pu.bf16: 8, pu.f16: 11, pu.f32: 24}
_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class _Draw:
    """One random tensor's numbers, which are independent of those of every other draw."""

    def __init__(self, shape: Sequence[Extent]) -> None:
        scope = current_scope()
        if scope.new_stream is None:
            raise pu.UnsupportedError("it is random, and there is no seed")
        self._shape, (self._seed, self._stream) = shape, scope.new_stream()
        for step in scope.loop_steps:  # Each step of a loop draws with a key of its own.
            self._seed = self._seed * _ODD_MULTIPLIER + pu.cast(pu.i64, step)

    def _counter(self, index: Index) -> tuple[pu.Expr, int]:
        position = pu.cast(pu.u32, 0)
        for i, extent in zip(index, self._shape):
            position = position * pu.cast(pu.u32, extent) + pu.cast(pu.u32, i)
        return position, self._stream

    def bits(self, index: Index) -> pu.Expr:
        """A u64."""
        low, high, _, _ = pu.random.philox(self._seed, *self._counter(index))
        return pu.cast(pu.u64, high) << 32 | pu.cast(pu.u64, low)

    def uniform(self, index: Index, dtype: pu.DType = pu.f32) -> pu.Expr:
        """An f32 in [0, 1) that `dtype` holds exactly, so that converting it can't round it up to 1."""
        count = _SIGNIFICANT_BITS[dtype]
        return pu.cast(pu.f32, pu.random.bits(self._seed, *self._counter(index)) >> 32 - count) * 2.0**-count

    def inside(self, index: Index) -> pu.Expr:
        """An f32 that is uniform strictly between 0 and 1."""
        return (pu.cast(pu.f32, pu.random.bits(self._seed, *self._counter(index)) >> 9) + 0.5) * 2.0**-23

    def normal(self, index: Index) -> pu.Expr:
        return pu.random.normal(self._seed, *self._counter(index))

    def doubles(self, index: Index) -> list[pu.Expr]:
        """Two f64s in [0, 1), of 53 bits each."""
        words = [pu.cast(pu.f64, word) for word in pu.random.philox(self._seed, *self._counter(index))]
        return [(high + pu.floor(low * 2.0**-11) * 2.0**-21) * 2.0**-32 for high, low in (words[:2], words[2:])]

    def normal_double(self, index: Index) -> pu.Expr:
        first, second = self.doubles(index)
        return pu.sqrt(-2 * pu.log1p(-first)) * pu.cos(math.tau * second)


def _drawn(shape: Sequence[Extent], dtype: pu.DType, element: Callable[[_Draw, Index], pu.Expr]) -> Tensor:
    if dtype is pu.f64:
        raise pu.UnsupportedError("it is drawn in f32, which has too few bits for f64")
    draw = _Draw(shape)
    return define(shape, lambda i: convert(element(draw, i), dtype))


def _at(value: Operand, index: Index, shape: Sequence[Extent]) -> pu.Expr:
    return convert(value.broadcast_at(index, shape) if isinstance(value, Tensor) else value, pu.f32)


def _require_parameter(value: Operand, holds: Callable[[pu.Expr], pu.Expr], message: str) -> None:
    shape = value.shape if isinstance(value, Tensor) else ()
    require(shape, lambda i: holds(_at(value, i, shape)), message)


@operator("rand.default")
def rand(size: Sequence[Extent], dtype: pu.DType | None = None) -> Tensor:
    result = dtype or pu.f32
    if not result.is_float:
        raise pu.UnsupportedError(f"it needs a float type, not {result}")
    draw = _Draw(size)
    return define(size, lambda i: draw.doubles(i)[0] if result is pu.f64 else convert(draw.uniform(i, result), result))


@operator("randn.default")
def randn(size: Sequence[Extent], dtype: pu.DType | None = None) -> Tensor:
    return define(size, _Draw(size).normal_double) if dtype is pu.f64 else _drawn(size, dtype or pu.f32, _Draw.normal)


operator("rand_like.default")(lambda x, dtype=None: rand(x.shape, dtype or x.dtype))
operator("randn_like.default")(lambda x, dtype=None: randn(x.shape, dtype or x.dtype))


@operator("uniform")
def uniform(x: Tensor, from_: float = 0, to: float = 1) -> Tensor:
    if not is_fixed(from_, to) or not from_ <= to:
        raise pu.UnsupportedError("its bounds must be numbers, in order")
    fractions = rand(x.shape, x.dtype)

    def element(index: Index) -> pu.Expr:
        value = convert(widen(fractions[index]) * (to - from_) + from_, x.dtype)
        return pu.select(value >= convert(to, x.dtype), convert(from_, x.dtype), value)  # It may have rounded up.

    return define(x.shape, element)


def _normal(mean: Operand, std: Operand, shape: Sequence[Extent], dtype: pu.DType) -> Tensor:
    if not (isinstance(std, int | float) and std >= 0):
        _require_parameter(std, lambda value: value >= 0, "A standard deviation is negative")
    return _drawn(shape, dtype, lambda draw, i: _at(mean, i, shape) + _at(std, i, shape) * draw.normal(i))


@operator("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Operand, std: Operand = 1) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    return _normal(mean, std, broadcast_shapes(*[each.shape for each in tensors]), tensors[0].dtype)


operator("normal.float_float")(lambda mean, std, size, dtype=None: _normal(mean, std, size, dtype or pu.f32))
operator("normal_functional")(lambda x, mean=0, std=1: _normal(mean, std, x.shape, x.dtype))


@operator("log_normal")
def log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    return _drawn(x.shape, x.dtype, lambda draw, i: pu.exp(mean + std * draw.normal(i)))


@operator("exponential")
def exponential(x: Tensor, lambd: float = 1) -> Tensor:
    return _drawn(x.shape, x.dtype, lambda draw, i: -pu.log(draw.inside(i)) / lambd)


@operator("cauchy")
def cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    return _drawn(x.shape, x.dtype, lambda draw, i: median + sigma * pu.tan(math.pi * (draw.inside(i) - 0.5)))


@operator("geometric")
def geometric(x: Tensor, p: float) -> Tensor:
    return _drawn(x.shape, x.dtype, lambda draw, i: pu.ceil(pu.log(draw.inside(i)) / pu.log1p(-p)))


@operator("bernoulli.default", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Tensor, p: Operand | None = None) -> Tensor:
    chance = x if p is None else p
    if not (isinstance(chance, int | float) and 0 <= chance <= 1):
        _require_parameter(chance, lambda value: (value >= 0) & (value <= 1), "A probability is not between 0 and 1")
    return _drawn(x.shape, x.dtype, lambda draw, i: draw.uniform(i) < _at(chance, i, x.shape))


def _integer_type(dtype: pu.DType | int | None) -> pu.DType:
    """These schemas give their default, int64, as PyTorch's number for it."""
    return dtype if isinstance(dtype, pu.DType) else pu.i64


@operator("randint.low")
def randint(low: Extent, high: Extent, size: Sequence[Extent], dtype: pu.DType | None = None) -> Tensor:
    result = _integer_type(dtype)
    largest = 2 ** _SIGNIFICANT_BITS.get(result, 53) if result.is_float else min(result.max, pu.i64.max)
    smallest = -largest if result.is_float else result.min
    if not is_fixed(low, high):
        if result is not pu.i64:
            raise pu.UnsupportedError("bounds that vary need the type int64")
        require((), lambda _: convert(low, pu.i64) < convert(high, pu.i64), "The range of a random integer is empty")
    elif not smallest <= low < high <= largest + 1:
        raise pu.UnsupportedError(f"its range is empty, or more than {result} can hold")
    draw, start = _Draw(size), pu.cast(pu.u64, low)
    span = pu.cast(pu.u64, high) - start
    return define(size, lambda i: convert(pu.cast(pu.i64, start + draw.bits(i) % span), result))


operator("randint.default")(lambda high, size, dtype=None: randint(0, high, size, dtype))
operator("randint_like.default")(lambda x, high, dtype=None: randint(0, high, x.shape, dtype or x.dtype))
operator("randint_like.low_dtype")(lambda x, low, high, dtype=None: randint(low, high, x.shape, dtype or x.dtype))
operator("random.to")(lambda x, to: randint(0, to, x.shape, x.dtype))


@operator("randperm.default")
def randperm(n: Extent, dtype: pu.DType | None = None) -> Tensor:
    """The order of random keys, which have so many bits that ties don't matter."""
    return to_dtype(sort(define((n,), _Draw((n,)).bits, "keys"))[1], _integer_type(dtype))


@operator("multinomial")
def multinomial(weights: Tensor, num_samples: Extent, replacement: bool = False) -> Tensor:
    if not weights.dtype.is_float or weights.dtype is pu.f64 or weights.is_empty:
        raise pu.UnsupportedError("it needs some weights, in f32 or a narrower float type")
    x = to_dtype(weights, pu.f32)
    largest = amax(x, [-1], keepdim=True)
    _require_parameter(x, lambda value: (value >= 0) & pu.isfinite(value), "A weight is negative, infinite or NaN")
    _require_parameter(largest, lambda value: value > 0, "A row of weights has only zeros")
    if same(num_samples, 1) or not replacement:
        # Adding Gumbel noise to the logarithms ranks the categories as drawing them one after another would.
        keys = _drawn(x.shape, pu.f32, lambda draw, i: pu.log(x[i]) - pu.log(-pu.log(draw.inside(i))))
        return argmax(keys, -1, keepdim=True) if same(num_samples, 1) else topk(keys, num_samples)[1]
    # Running sums of integers are exact, so a category of weight 0 has no share at all.
    shares = define(x.shape, lambda i: pu.cast(pu.i64, x[i] / largest.broadcast_at(i, x.shape) * 2.0**32), "shares")
    ends, shape = cumsum(shares, -1), (*x.shape[:-1], num_samples)
    draw = _Draw(shape)
    places = define(shape, lambda i: pu.cast(pu.i64, draw.bits(i) >> 1) % ends[(*i[:-1], x.shape[-1] - 1)], "places")
    return searchsorted(ends, places, right=True)
