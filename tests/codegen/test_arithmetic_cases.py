"""Arithmetic that other GPU compilers have got wrong, with the right values written out."""

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.execution.executable import Executable
from pumice.runtime.spirv_tools import disassemble

X = pu.Var("x")


@pytest.fixture
def evaluate(machine):
    def run(length, *expressions, **arguments):
        device, target = machine
        outputs = [pu.Func(f"out{i}", shape=(length,)) for i in range(len(expressions))]
        for output, expression in zip(outputs, expressions):
            output[X] = expression
        program = pu.build(outputs, schedule=pu.Schedule(), target=target)
        return [array.tolist() for array in Executable(program, device)(**arguments)]

    return run


def test_negative_operands(evaluate):
    n = pu.Param("n", pu.i32)
    found = evaluate(6, (X - 4) % 3, (X - 4) // 3, (X - 4) % n, (X - 4) // n, n=3)
    assert found == [[2, 0, 1, 2, 0, 1], [-2, -1, -1, -1, 0, 0]] * 2


def test_saturating_casts_folded_or_not(evaluate):
    loaded = pu.Input("a", pu.f32, (3,))[X]
    found = evaluate(
        3,
        *[pu.cast(dtype, loaded) for dtype in (pu.u32, pu.i32)],
        *[
            pu.select(X == 0, pu.cast(dtype, -1.0), pu.select(X == 1, pu.cast(dtype, 3e9), pu.cast(dtype, np.nan)))
            for dtype in (pu.u32, pu.i32)
        ],
        a=np.array([-1, 3e9, np.nan], np.float32),
    )
    assert found == [[0, 3_000_000_000, 0], [-1, 2**31 - 1, 0]] * 2


def test_an_over_wide_shift_folded_or_not(evaluate):
    count = pu.Input("count", pu.i32, (1,))[X]
    assert evaluate(1, 1 << count, pu.cast(pu.i32, 1) << 32, count=np.array([32], np.int32)) == [[0], [0]]


def test_bools(evaluate):
    flags = pu.Input("flags", pu.bool_, (4,))[X]
    given = np.array([True, True, False, False])
    found = evaluate(4, pu.cast(pu.u8, X > 1), pu.cast(pu.f32, X > 1), X > 1, ~flags, flags=given)
    assert found == [[0, 0, 1, 1]] * 4


def test_a_literal_is_rounded_once(evaluate):
    assert evaluate(1, pu.cast(pu.f16, 1 + 2**-11 + 2**-30)) == [[1.0009765625]]


def test_a_nan_index_stays_in_the_table(evaluate):
    lut, v = pu.Input("lut", pu.i32, (5,)), pu.Input("v", pu.f32, (2,))[X]
    looked_up = lut[pu.cast(pu.i32, pu.clamp(v, 1.0, 5.0)) - 1]
    [(from_nan, from_three)] = evaluate(
        2, looked_up, lut=np.arange(10, 15, dtype=np.int32), v=np.array([np.nan, 3], np.float32)
    )
    assert 10 <= from_nan < 15 and from_three == 12


def test_params_of_every_width(evaluate):
    values = {pu.bool_: True, pu.i8: -7, pu.u16: 65535, pu.i64: -(2**40) - 3, pu.u64: 2**63 + 5}
    values |= {pu.f16: -1.5, pu.bf16: 3.25, pu.f32: 0.125}
    params = [pu.Param(f"p_{dtype}", dtype) for dtype in values]
    found = evaluate(1, *params, **{f"p_{dtype}": value for dtype, value in values.items()})
    assert found == [[value] for value in values.values()]


def test_a_long_loop_runs_to_its_end(evaluate):
    k = pu.RVar("k", 100_000)
    total = pu.sum(pu.Input("ones", pu.i32, (100_000,))[k], k)
    assert evaluate(1, total, ones=np.ones(100_000, np.int32)) == [[100_000]]


@pytest.mark.parametrize("dtype", [pu.i8, pu.i32, pu.i64], ids=str)
def test_signed_values_that_only_the_driver_folds(swiftshader, dtype):
    """SwiftShader runs spirv-opt, which folds floats only in modules with no float controls."""
    zero, out = pu.Input("a", pu.i32, (1,))[X] * 0, pu.Func("out", (1,))
    n, f = pu.cast(dtype, zero - 7), pu.cast(pu.f32, zero) - 2.5
    values = [n, pu.cast(dtype, f), pu.minimum(n, 2), pu.maximum(n, 2), abs(n), n // 2, n % 2, n >> 1, n < 2]
    out[X] = tuple(pu.cast(pu.f32, value) for value in values)
    found = Executable(pu.build(out, target=pu.Target.portable()), swiftshader)(np.ones(1, np.int32))
    assert [array.item() for array in found] == [-7, -2, -7, 2, 7, -4, 1, -4, 1]


@pytest.mark.parametrize(("extremum", "reference"), [(pu.maximum, np.max), (pu.minimum, np.min)])
@pytest.mark.parametrize("negated", [lambda e: -e, lambda e: 0 - e, lambda e: e * -1, lambda e: ~(e - 1)])
def test_extremes_of_negated_integers(device, extremum, reference, negated):
    """NVIDIA's driver loses one of the signs if it is given SMax or SMin."""
    a, y, out = pu.Input("a", pu.i32, (512, 4)), pu.Var("y"), pu.Func("out", (512,))
    out[y] = extremum(*[negated(a[y, k]) for k in range(4)])
    data = np.random.default_rng(0).integers(-9, 9, (512, 4), np.int32)
    np.testing.assert_array_equal(pu.compile(out, device=device)(data), reference(-data, 1))


@pytest.mark.parametrize("dtype", [pu.i8, pu.u8, pu.i16, pu.u16, pu.u32], ids=str)
def test_extremes_of_other_negated_types(device, dtype):
    """NVIDIA's driver loses a sign, or forgets that the negative of a narrow type's least value wraps."""
    a, most, least = pu.Input("a", dtype, (512, 2)), pu.Func("most", (512,)), pu.Func("least", (512,))
    most[X] = pu.maximum(a[X, 0], -a[X, 0], a[X, 1] - 3)
    least[X] = pu.minimum(a[X, 1] % 8, -a[X, 0]) + (-a[X, 1] >> 1)
    rng, compiled = np.random.default_rng(0), pu.compile([most, least], device=device)
    data = (rng.integers(-9, 9, (512, 2)) + (rng.integers(0, 2, (512, 2)) << dtype.bits - 1)).astype(dtype.numpy)
    first, second = data.T
    expected = np.max([first, -first, second - 3], 0), np.minimum(second % 8, -first) + (-second >> 1)
    np.testing.assert_array_equal(compiled(data), expected)
    code = disassemble(compiled.program.kernels[0].spirv)
    assert "Max" not in code if dtype.bits == 32 else "NumWorkgroups" in code


@pytest.mark.parametrize("wide", [pu.i64, pu.u64])
def test_the_low_bit_of_a_wide_integer_plus_a_flag(device, wide):
    """If NVIDIA's driver sees the mask, it narrows each of these to one bit, and takes the quotient to be odd."""
    a, b = pu.Input("a", wide, (512,)), pu.Input("b", wide, (512,))
    quotient, flag = a[X] // b[X], a[X] % b[X] != 0
    total, narrow = quotient + pu.cast(wide, flag), pu.cast(pu.i32, quotient) - pu.cast(pu.i32, flag)
    outputs = [pu.Func(f"out{n}", (512,)) for n in range(4)]
    for output, value in zip(outputs, (total % 2, 1 & total, narrow & 1, pu.cast(pu.i32, total) % 2), strict=True):
        output[X] = value
    x, y = np.random.default_rng(0).integers(1, 99, (2, 512)).astype(wide.numpy)
    for output in outputs:
        compiled = pu.compile(output, device=device)
        np.testing.assert_array_equal(compiled(a=x, b=y), (x // y + (x % y != 0)) % 2)
        assert "NumWorkgroups" in disassemble(compiled.program.kernels[0].spirv)  # It hides the mask.


def test_a_wide_remainder_by_a_sum_of_flags(device):
    """If NVIDIA's driver sees that the divisor is 1 or 2, it leaves the dividend's high word in the result."""
    a, out = pu.Input("a", pu.u64, (512, 4)), pu.Func("out", (512,))
    p, q, v, w = (a[X, k] for k in range(4))
    out[X] = -(p % 8 - v * pu.cast(pu.u64, w <= q) // 3) % (pu.cast(pu.u64, p < q) + pu.cast(pu.u64, v < w))
    data, compiled = np.random.default_rng(0).integers(0, 2**64, (512, 4), np.uint64), pu.compile(out, device=device)
    p, q, v, w = data.T
    np.testing.assert_array_equal(compiled(data), (v * (w <= q) // 3 - p % 8) % 2 * ((p < q) & (v < w)))
    assert "NumWorkgroups" in disassemble(compiled.program.kernels[0].spirv)  # It hides the flags and the divisor.


def test_two_hidden_negations_do_not_cancel(device):
    a, out = pu.Input("a", pu.i8, (256,)), pu.Func("out", (256,))
    out[X] = -(a[X] // a[X] * a[X]) >> 1
    data = np.arange(-128, 128, dtype=np.int8)
    np.testing.assert_array_equal(pu.compile(out, device=device)(data), -data >> 1)


@pytest.mark.parametrize(
    "formula", [lambda x: (3 - x) / 3, lambda x: (x - 3) * 0.7, lambda x: (x + 1e8) - 1e8, lambda x: 1e-9 + (x - 3)]
)
def test_a_driver_merges_no_constants(device, formula):
    """A driver that is free to regroup these gives a small error where the result is exactly 0, or loses a term."""
    a, out = pu.Input("a", pu.f32, (64,)), pu.Func("out", (64,))
    out[X] = formula(a[X])
    data = np.full(64, 3, np.float32)
    np.testing.assert_array_equal(pu.compile(out, device=device)(data), formula(data))


@pytest.mark.parametrize("has_maximum", [False, True])
def test_absolute_values_alone_need_no_selects(device, has_maximum):
    """Selects in place of the maximum inside `abs` would make a sum of absolute differences a sixth slower."""
    a, y, out = pu.Input("a", pu.i32, (512, 2)), pu.Var("y"), pu.Func("out", (512,))
    first, second = pu.abs(a[y, 0]), pu.abs(a[y, 1])
    out[y] = pu.maximum(first, second) if has_maximum else first + second
    data, compiled = np.random.default_rng(0).integers(-9, 9, (512, 2), np.int32), pu.compile(out, device=device)
    np.testing.assert_array_equal(compiled(data), (np.max if has_maximum else np.sum)(np.abs(data), 1))
    assert ("SMax" in disassemble(compiled.program.kernels[0].spirv)) is not has_maximum


def test_an_index_that_is_clamped_from_negated_data(device):
    a, out = pu.Input("a", pu.i32, (512,)), pu.Func("out", (512,))
    out[X] = pu.repeat_edge(a)[-a[X]]
    data, compiled = np.random.default_rng(0).integers(-600, 99, 512, np.int32), pu.compile(out, device=device)
    np.testing.assert_array_equal(compiled(data), data[np.clip(-data, 0, 511)])
    assert "SMax" not in disassemble(compiled.program.kernels[0].spirv)
