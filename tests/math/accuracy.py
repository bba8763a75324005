"""The documented bounds, arguments that cover each function's domain, and exact results to compare with."""

import operator
import re
from functools import cache
from pathlib import Path

import ml_dtypes
import mpmath
import numpy as np
import pumice as pu
import scipy.special

ROWS = re.findall(
    r"^\| (`.+`) \| ([\d.]+) \| ([\d.]+) \|", (Path(__file__).parents[2] / "docs/math.md").read_text(), re.M
)
BOUNDS = {
    name: {np.float32: float(single), np.float64: float(double)}
    for names, single, double in ROWS
    for name in re.findall(r"\w+", names)
}
BINARY = {"arctan2", "hypot", "power", "fmod", "remainder", "floor_divide", "copysign"}
OPERATORS = {"remainder": operator.mod, "floor_divide": operator.floordiv}
# Where angles count as large, and how far off the reduced angle may then be.
LARGE_ANGLES = {np.float32: (2.0**15, 2.0**-27), np.float64: (2.0**26, 2.0**-59)}


def function_named(name):
    return OPERATORS.get(name) or getattr(pu, name)


def error_function(name, x):
    result = getattr(scipy.special, name)(x.astype(np.float64)).astype(x.dtype)
    if x.dtype != np.float64:
        inside = (np.abs(x) < 28) & (x != 0)
        with mpmath.workprec(80):
            result[inside] = [x.dtype.type(str(getattr(mpmath, name)(float(value)))) for value in x[inside]]
    return result


REFERENCES = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: error_function("erf", x),
    "erfc": lambda x: error_function("erfc", x),
}


def exact_result(name, *arrays):
    with np.errstate(all="ignore"):
        wide = [array.astype(np.longdouble if array.itemsize == 8 else np.float64) for array in arrays]
        return (REFERENCES.get(name) or getattr(np, name))(*wide)


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-30, 1e-6, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3]
    sizes += [10, 100, 1e4, 1 / info.eps + 1, 1e30, info.max / 3, info.max, np.inf]
    return np.array([*sizes, *[-size for size in sizes], np.nan], dtype)


def spread(dtype, count, random):
    """Values of every magnitude, with more of them where formulas change or lose accuracy."""
    info = np.finfo(dtype)
    anything = np.frombuffer(random.bytes(count * info.bits // 8), dtype)
    uniform = [random.uniform(-end, end, count) for end in (1, 2, 5, 30, 1.2 * np.log(info.max), 1e5)]
    signs = random.choice([-1, 1], count)
    scaled = signs * 2 ** random.uniform(-30, 30, count)
    near_one = signs * (1 + random.choice([-1, 1], count) * 2 ** random.uniform(-info.nmant, -1, count))
    quarter_turns = np.rint(2 ** random.uniform(0, 27, count)) * (np.pi / 2)
    extremes = random.choice([np.log(info.max), np.log(info.tiny), info.maxexp, info.minexp], count)
    groups = [*uniform, scaled, near_one, quarter_turns, extremes + random.uniform(-1, 1, count)]
    return np.concatenate([np.where(np.isnan(anything), 0, anything), *groups], dtype=dtype)


@cache
def case(name, dtype, count=1500):
    """A function's arguments, and its exact results with subnormal arguments kept or flushed."""
    random, special = np.random.default_rng(1), special_values(dtype)
    count //= 15 if name.startswith("erf") and dtype is np.float64 else 1
    a, b = spread(dtype, count, random), random.permutation(spread(dtype, count, random))
    if name == "power":
        with np.errstate(all="ignore"):
            in_range = (random.uniform(-1, 1, a.size) * np.log(np.finfo(dtype).max) / np.log(np.abs(a))).astype(dtype)
        a, b = np.concatenate([a, np.abs(a), a]), np.concatenate([b, in_range, np.rint(in_range)])
    pairs = [np.append(grid, rest) for grid, rest in zip(np.meshgrid(special, special), (a, b))]
    arrays = pairs if name in BINARY else [np.append(special, a)]
    flushed = [np.where(np.abs(array) < np.finfo(dtype).tiny, np.copysign(0, array), array) for array in arrays]
    exact, alternatives = exact_result(name, *arrays), []
    for choice in [flushed, [arrays[0], flushed[-1]], [flushed[0], arrays[-1]]] if name in BINARY else [flushed]:
        changed = np.any([np.abs(new) < np.abs(old) for new, old in zip(choice, arrays)], axis=0)
        alternatives.append(exact.copy())
        alternatives[-1][changed] = exact_result(name, *[array[changed] for array in choice])
    if name == "remainder":
        vanishes = np.abs(exact_result("fmod", *arrays)) < np.finfo(dtype).tiny
        alternatives.append(np.where(vanishes, np.copysign(0, arrays[1]), exact))
    return arrays, [exact, *alternatives]


def ulp_errors(result, exact, slack=0):
    """Infinite where a NaN or the sign of a zero is wrong. `slack` is an absolute error that doesn't count."""
    if result.dtype == bool:
        return np.where(result == exact, 0, np.inf)
    info = ml_dtypes.finfo(result.dtype)
    overflow = np.ldexp(exact.dtype.type(1), info.maxexp)
    with np.errstate(all="ignore"):
        got, wanted = (np.clip(values.astype(exact.dtype), -overflow, overflow) for values in (result, exact))
        exponent = np.clip(np.frexp(wanted)[1], info.minexp + 1, info.maxexp)
        errors = np.maximum(np.abs(got - wanted) - slack, 0) / np.ldexp(exact.dtype.type(1), exponent - info.nmant - 1)
        may_vanish = np.abs(wanted) < float(info.tiny) * (1 + 16 * float(info.eps)) if info.minexp < -14 else False
        errors = np.where(may_vanish & (got == 0), 0, errors)
        is_special = (exact == 0) | np.isinf(exact)
        errors = np.where(is_special & ((result != exact) | (np.signbit(got) != np.signbit(exact))), np.inf, errors)
    return np.where(np.isnan(got) | np.isnan(exact), np.where(np.isnan(got) == np.isnan(exact), 0, np.inf), errors)


def errors_of(name, result, arrays, candidates):
    slack = 0
    if name in ("sin", "cos", "tan"):
        start, shift = LARGE_ANGLES[arrays[0].dtype.type]
        slack = np.where(np.abs(arrays[0]) >= start, shift * (1 + 2 * (name == "tan") * candidates[0] ** 2), 0)
    return np.min([ulp_errors(result, exact, slack) for exact in candidates], axis=0)


def assert_within(bound, errors, result, arrays):
    worst = np.argsort(-errors)[:4]
    report = [f"{[array[i] for array in arrays]} gave {result[i]!r}, {errors[i]:.3g} ULP off" for i in worst]
    assert errors.max() <= bound, "\n".join(report)


def check(name, dtype, run, **options):
    """`run(function, *arrays)` must keep the function's documented bound."""
    arrays, candidates = case(name, dtype, **options)
    result = run(function_named(name), *arrays)
    assert_within(BOUNDS[name][dtype], errors_of(name, result, arrays, candidates), result, arrays)


def run_on(device, function, *arrays):
    inputs = [pu.Input(f"in{i}", pu.constant(array[:1]).dtype, ("N",)) for i, array in enumerate(arrays)]
    x, xo, xi = pu.vars("x xo xi")
    result = pu.Func("result", shape=("N",))
    result[x] = function(*[source[x] for source in inputs])
    schedule = pu.Schedule()
    schedule[result].gpu_tile(x, xo, xi, 64)
    return pu.compile(pu.Pipeline("math", inputs, result), schedule=schedule, device=device)(*arrays)
