import numpy as np
import pumice as pu
import pytest
from pumice.frontend.pipeline import as_pipeline

rng = np.random.default_rng(0)


@pytest.mark.parametrize("length", [0, 1, 2, 31, 32, 33, 64, 65, 4096, 4097, 2**20 + 4099])
@pytest.mark.parametrize("fixed", [False, True])
def test_sums_of_every_length(length, fixed):
    data = rng.integers(-(2**31), 2**31, length, np.int32)
    result = pu.interpret(pu.scan(pu.Input("a", pu.i32, (length if fixed else "N",))), data)
    np.testing.assert_array_equal(result, np.add.accumulate(data, dtype=np.int32))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_each_axis(axis):
    data = rng.normal(size=(3, 70, 37)).astype(np.float32)
    result = pu.interpret(pu.scan(pu.Input("a", pu.f32, ("A", "B", "C")), axis, pu.maximum), data)
    np.testing.assert_array_equal(result, np.maximum.accumulate(data, axis))


def test_tuples_with_an_operation_that_does_not_commute():
    x, a, maps = pu.Var("x"), pu.Input("a", pu.u32, ("N", 2)), pu.Func("maps", ("N",))
    maps[x] = a[x, 0] | 1, a[x, 1]
    composed = pu.scan(maps, x, lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]))
    data, state, expected = rng.integers(0, 2**32, (9000, 2), np.uint32), 0, []
    for scale, shift in data.tolist():
        expected.append(state := (state * (scale | 1) + shift) % 2**32)
    assert pu.interpret(composed, data)[1].tolist() == expected


def test_the_longest_scan_has_few_stages():
    assert len(as_pipeline(pu.scan(pu.Input("a", pu.i32, ("N",)))).sources) <= 6


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.minimum, np.maximum, np.bitwise_xor], ids=repr)
def test_a_ufunc_as_the_operation(ufunc):
    data = np.random.default_rng(0).integers(-9, 9, 200, np.int32)
    scanned = pu.interpret(pu.scan(pu.Input("a", pu.i32, ("N",)), 0, ufunc), data)
    np.testing.assert_array_equal(scanned, ufunc.accumulate(data, dtype=np.int32))


@pytest.mark.parametrize("length", [0, 1, 33, 4097])
def test_reversed_with_an_operation_that_does_not_commute(length, device):
    a, data = pu.Input("a", pu.i32, (2, "N")), rng.integers(-1, 2, (2, length), np.int32)
    next_nonzero = pu.scan(a, 1, lambda earlier, later: pu.select(later != 0, later, earlier), reverse=True)
    expected = data.copy()
    for i in reversed(range(length - 1)):
        expected[:, i] = np.where(data[:, i], data[:, i], expected[:, i + 1])
    np.testing.assert_array_equal(pu.interpret(next_nonzero, data), expected)
    np.testing.assert_array_equal(pu.compile(next_nonzero, device=device)(data), expected)
