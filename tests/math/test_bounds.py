"""Each function keeps the bound in docs/math.md over its whole domain."""

from functools import partial

import ml_dtypes
import numpy as np
import pumice as pu
import pytest
from accuracy import BOUNDS, assert_within, case, check, errors_of, exact_result, function_named, run_on, ulp_errors
from sloppy_driver import SloppyDriver

WIDE = [np.float32, np.float64]


def test_every_function_has_a_bound():
    exported = {name for name in pu.__all__ if getattr(getattr(pu, name), "__module__", "") == "pumice.frontend.math"}
    tested_elsewhere = {"round", "fma", "lerp", "strict_add", "strict_mul"}  # See test_exact_results.py.
    accurate = {name for name in exported if not name.startswith("fast_")} - tested_elsewhere
    assert accurate == BOUNDS.keys() - {"remainder", "floor_divide"}


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", BOUNDS)
def test_on_the_least_accurate_driver(name, dtype):
    check(name, dtype, SloppyDriver(fuses=True, flushes=True).run)
    check(name, dtype, SloppyDriver(fuses=False, flushes=False).run)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", BOUNDS)
def test_on_the_device(name, dtype, device):
    check(name, dtype, partial(run_on, device))


@pytest.mark.parametrize("name", BOUNDS)
def test_on_swiftshader(name, swiftshader):
    check(name, np.float32, partial(run_on, swiftshader))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", BOUNDS)
def test_many_arguments(name, dtype, device):
    check(name, dtype, partial(run_on, device), count=60_000)
    check(name, dtype, SloppyDriver(fuses=False, flushes=True).run, count=60_000)
    case.cache_clear()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["exp", "exp2", "sigmoid", "tanh", "log", "sin", "rsqrt"])
def test_every_16_bit_value(name, dtype, device):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        x = x[~(np.abs(x.astype(np.float32)) < np.finfo(np.float32).tiny)]
    result = run_on(device, function_named(name), x)
    assert result.dtype == dtype
    assert_within(0.51, ulp_errors(result, exact_result(name, x)), result, [x])


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", ["power", "fmod", "remainder", "floor_divide"])
def test_constant_second_operands(name, dtype):
    (x,), _ = case("exp", dtype)
    x = x[~(np.abs(x) < 2.0**-60) | (x == 0)]
    for constant in (-3, -2, -1, -0.5, 0, 0.25, 0.5, 1, 2, 2.2, 3, 8, 9, np.inf, np.nan):
        arrays = [x, np.full_like(x, constant)]
        result = SloppyDriver(True, True).run(lambda a, b=float(constant): function_named(name)(a, b), x)
        errors = errors_of(name, result, arrays, [exact_result(name, *arrays)])
        assert_within(BOUNDS[name][dtype], errors, result, arrays)


@pytest.mark.parametrize("driver", ["device", "swiftshader"])
@pytest.mark.parametrize(
    ("name", "lo", "hi", "allowed"),
    [
        ("exp2", -125, 127, lambda x, ulp: (3 + 2 * abs(x)) * ulp),
        ("exp", -87, 88, lambda x, ulp: (3 + 5 * abs(x)) * ulp),
        ("log2", 1e-3, 30, lambda x, ulp: np.where((x >= 0.5) & (x <= 2), 2.0**-21, 5 * ulp)),
        ("log", 1e-3, 30, lambda x, ulp: np.where((x >= 0.5) & (x <= 2), 2.0**-21, 5 * ulp)),
        ("sin", -3.1415, 3.1415, lambda x, ulp: 2.0**-11),
        ("cos", -3.1415, 3.1415, lambda x, ulp: 2.0**-11),
        ("tanh", -100, 100, lambda x, ulp: 2.0**-20),
    ],
)
def test_fast_forms(name, lo, hi, allowed, driver, request):
    x = np.linspace(lo, hi, 20_001, dtype=np.float32)
    exact = exact_result(name, x)
    result = run_on(request.getfixturevalue(driver), getattr(pu, f"fast_{name}"), x)
    assert np.all(np.abs(result - exact) <= allowed(x, np.spacing(np.abs(exact).astype(np.float32))))
