"""Results that must be exact, and not only close."""

import numpy as np
import pumice as pu
import pytest
from accuracy import run_on
from numpy.testing import assert_allclose, assert_array_equal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_powers_and_their_logarithms(dtype, device):
    bases, exponents = (grid.ravel().astype(dtype) for grid in np.meshgrid(np.arange(-12, 13), np.arange(7)))
    assert_array_equal(run_on(device, pu.power, bases, exponents), bases.astype(int) ** exponents.astype(int))
    counts = np.arange(-37, 38)
    assert_array_equal(run_on(device, pu.log10, (10.0**counts).astype(dtype)), counts)
    assert_array_equal(run_on(device, pu.log2, (2.0**counts).astype(dtype)), counts)
    assert_array_equal(run_on(device, pu.exp2, counts.astype(dtype)), 2.0**counts)


def test_floor_division_of_moderate_quotients(device):
    random = np.random.default_rng(0)
    b = np.append(random.uniform(-3, 3, 4000), random.uniform(2e-38, 1e-36, 1000)).astype(np.float32)
    a = b * random.integers(-(2**20) + 1, 2**20, b.size).astype(np.float32)
    assert_array_equal(run_on(device, lambda a, b: a // b, a, b), a.astype(np.float64) // b)


def test_gelu_saturates(device):
    def gelu(x):
        return 0.5 * x * (1 + pu.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    assert_array_equal(run_on(device, gelu, np.float32([-100, -14, 14, 100])), [0, 0, 14, 100])
    assert_array_equal(run_on(device, pu.tanh, np.float32([100, -100, 1e-6])), np.float32([1, -1, 1e-6]))


def test_lerp_fma_and_fast_power(device):
    a, b, t = np.random.default_rng(0).uniform(0.1, 2, (3, 300)).astype(np.float32)
    t[:100], t[100:200] = 0, 1
    blended = run_on(device, pu.lerp, a, b, t)
    assert_array_equal(blended[:200], np.where(t == 0, a, b)[:200])
    assert_allclose(blended, a + t * (b - a), atol=1e-6)
    assert_allclose(run_on(device, pu.fma, a, b, t), a * b + t, rtol=3e-7)
    assert_allclose(run_on(device, pu.fast_power, a, b), a**b, rtol=4e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_integers(dtype, device):
    info = np.iinfo(dtype)
    values = [n for n in (info.min, info.min + 1, -3, -2, -1, 0, 1, 2, 3, 7, 40, info.max) if n >= info.min]
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))

    def power(base, exponent):
        return pow(base, exponent, 1 << 64) if exponent >= 0 or abs(base) == 1 else 0

    expected = np.array(list(map(power, a.tolist(), b.tolist())), np.uint64).astype(dtype)
    assert_array_equal(run_on(device, pu.power, a, b), expected, strict=True)
    assert_array_equal(run_on(device, lambda x: pu.floor(x) ** 5, a), a**5, strict=True)
    assert_array_equal(run_on(device, pu.abs, a), np.abs(a), strict=True)
    assert_array_equal(run_on(device, pu.sign, a), np.sign(a), strict=True)


def test_result_types():
    n, half = pu.Param("n", pu.u8), pu.Param("half", pu.f16)
    results = [pu.sqrt(n), pu.rint(n), n**2, n**0.5, pu.exp(half), pu.hypot(half, n), pu.isnan(half)]
    assert [result.dtype for result in results] == [pu.f32, pu.u8, pu.u8, pu.f32, pu.f16, pu.f16, pu.bool_]
    with pytest.raises(pu.DefinitionError, match="two bools"):
        pu.power(n > 1, n > 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_strict_arithmetic_is_neither_fused_nor_reordered(dtype, device):
    def formula(add, times, a, b):
        return add(add(times(times(a, 3.1), 7.3), times(a, b)), -b)

    a, b = np.random.default_rng(0).uniform(1, 2, (2, 1000)).astype(dtype)
    found = run_on(device, lambda a, b: formula(pu.strict_add, pu.strict_mul, a, b), a, b)
    assert_array_equal(found, formula(np.add, np.multiply, a, b))
