"""The interpreter's arithmetic, against Python's exact numbers."""

import math
import operator
from fractions import Fraction

import numpy as np
import pumice as pu
import pytest
from scipy import special

INTEGERS = (pu.i8, pu.i16, pu.i32, pu.i64, pu.u8, pu.u16, pu.u32, pu.u64)
PRECISION = {pu.bf16: 8, pu.f16: 11, pu.f32: 24}
x = pu.Var("x")


def mapped(function, dtype, *columns):
    inputs = [pu.Input(f"a{i}", dtype, ("N",)) for i in range(len(columns))]
    out = pu.Func("out", ("N",))
    out[x] = function(*[source[x] for source in inputs])
    return pu.interpret(out, *[np.array(column, dtype.numpy) for column in columns])


def wrapped(value, dtype):
    return (value - dtype.min) % 2**dtype.bits + dtype.min


def edges(dtype):
    near = (0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, dtype.min, dtype.min + 1, dtype.max - 1, dtype.max)
    return sorted({wrapped(value, dtype) for value in near})


def nearest(value, precision):
    unit = Fraction(2) ** (math.frexp(value)[1] - precision)
    return float(round(Fraction(value) / unit) * unit)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations(dtype):
    def count(b):
        return b if 0 <= b < dtype.bits else dtype.bits

    rules = {op: op for op in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor)}
    rules |= {
        operator.floordiv: lambda a, b: a // b if b else 0,
        operator.mod: lambda a, b: a % b if b else 0,
        operator.lshift: lambda a, b: a << count(b),
        operator.rshift: lambda a, b: a >> count(b),
        operator.pow: lambda a, b: pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0,
        pu.minimum: min,
        pu.maximum: max,
    }
    pairs = [(a, b) for a in edges(dtype) for b in edges(dtype)]
    for function, rule in rules.items():
        result = mapped(function, dtype, *zip(*pairs))
        assert result.tolist() == [wrapped(rule(a, b), dtype) for a, b in pairs], function
    assert mapped(abs, dtype, edges(dtype)).tolist() == [wrapped(abs(a), dtype) for a in edges(dtype)]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("source", [pu.f16, pu.bf16, pu.f32, pu.f64], ids=str)
def test_float_to_integer_truncates_and_saturates(source, dtype):
    with np.errstate(over="ignore"):
        values = np.array(
            [0, -0.9, 1.9, -1.5, 127.5, 256, -129, 3e9, 2.0**63, 2.0**64, -1e30, np.inf, np.nan], source.numpy
        )
    expected = [0 if v != v else int(max(dtype.min, min(dtype.max, v))) for v in values.astype(float).tolist()]
    assert mapped(lambda v: pu.cast(dtype, v), source, values).tolist() == expected


@pytest.mark.parametrize("dtype", PRECISION, ids=str)
def test_narrowing_rounds_once(dtype):
    tie = 1 + 2.0 ** -PRECISION[dtype]
    values = [
        sign * (base + nudge) for sign in (1, -1) for base in (tie, 3 * tie - 2) for nudge in (0, 2**-40, -(2**-40))
    ]
    result = mapped(lambda v: pu.cast(dtype, v), pu.f64, values)
    assert result.astype(float).tolist() == [nearest(value, PRECISION[dtype]) for value in values]


@pytest.mark.parametrize("dtype", [pu.bf16, pu.f32], ids=str)
def test_wide_integers_round_once(dtype):
    tie = 2**62 + 2 ** (62 - PRECISION[dtype])
    values = [sign * (tie + nudge) for sign in (1, -1) for nudge in (0, 1, -1)]
    result = mapped(lambda v: pu.cast(dtype, v), pu.i64, values)
    assert result.astype(float).tolist() == [nearest(value, PRECISION[dtype]) for value in values]


@pytest.mark.parametrize("dtype", [pu.f16, pu.bf16], ids=str)
def test_half_precision_rounds_after_each_operation(dtype):
    big = 2.0 ** PRECISION[dtype]
    assert mapped(lambda v: v + 1 + 1, dtype, [big]).astype(float) == big
    total, k = pu.Func("total", dtype=dtype), pu.RVar("k", 5000)
    total[()] = 0
    total[()] += pu.cast(dtype, k >= 0)
    assert float(pu.interpret(total)) == big


def test_nan_passes_through_minimum_and_maximum():
    for function in (pu.minimum, pu.maximum):
        for dtype in PRECISION:
            assert np.isnan(mapped(function, dtype, [np.nan, 1], [1, np.nan])).all()


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (pu.erf, special.erf),
        (pu.erfc, special.erfc),
        (pu.sigmoid, special.expit),
        (pu.fast_exp, np.exp),
        (lambda v: pu.rsqrt(abs(v)), lambda v: abs(v) ** -0.5),
        (lambda v: pu.fma(v, v, -1.0), lambda v: v * v - 1),
        (lambda v: pu.lerp(v, 2.0, 0.75), lambda v: v / 4 + 1.5),
        (lambda v: v % 1.5, lambda v: v % 1.5),
        (lambda v: v // 1.5, lambda v: v // 1.5),
    ],
)
def test_math_is_the_rounded_float64_result(function, reference):
    values = np.random.default_rng(0).normal(0, 5, 200).astype(np.float32)
    np.testing.assert_array_equal(mapped(function, pu.f32, values), reference(values.astype(float)).astype(np.float32))
