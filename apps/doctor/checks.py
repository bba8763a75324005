"""The kernels that are checked, in groups. Each group exercises one thing that a driver could get wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from .. import linalg

x, y, xo, yo, xi, yi = pu.vars("x y xo yo xi yi")


@dataclass(frozen=True)
class KernelCheck:
    name: str
    output: pu.Func
    arguments: tuple[Any, ...]
    schedule: pu.Schedule | None = None
    tolerance: float = 0  # This is relative to the larger of 1 and the expected value.


@dataclass(frozen=True)
class CheckGroup:
    checks: Callable[[pu.Target], Iterator[KernelCheck]]
    feature: str | None = None  # The group is left out on a device that lacks this.
    switches: tuple[str, ...] = ()  # These quirks may avoid a failure. The least drastic comes first.


def _random(dtype: pu.DType, *shape: int) -> NDArray[Any]:
    """Floats are small whole numbers, so that their sums are exact in any order. Integers span their type."""
    random = np.random.default_rng(shape)
    if dtype.is_float:
        return random.integers(-8, 9, shape).astype(dtype.numpy)
    return random.integers(dtype.min, dtype.max, shape, dtype.numpy, endpoint=True)


def _pointwise(name: str, data: NDArray[Any], body: Callable[[pu.Expr], pu.Expr], tolerance: float = 0) -> KernelCheck:
    dtype = pu.DType.from_numpy(data.dtype)
    assert dtype is not None
    source, result = pu.Input("a", dtype, ("N",)), pu.Func("result", ("N",))
    result[x] = body(source[source.shape[0] - 1 - x])
    return KernelCheck(name, result, (data,), tolerance=tolerance)


def _arithmetic(dtype: pu.DType, target: pu.Target) -> Iterator[KernelCheck]:
    yield _pointwise(f"{dtype} arithmetic", _random(dtype, 1001), lambda a: pu.maximum(a * 3 + 1, a) - a // 7)


def _basics(target: pu.Target) -> Iterator[KernelCheck]:
    yield from _arithmetic(pu.i32, target)
    source, k, total = pu.Input("a", pu.i32, ("N",)), pu.RVar("k", "N"), pu.Func("total", (5,))
    total[x] = pu.sum(source[k] ^ x, k)
    schedule = pu.Schedule()
    schedule[total].update(0).gpu_tile(x, xo, xi, 8)
    length = 1000 if "short_loops" in target.quirks else 100_000
    yield KernelCheck("a long loop", total, (_random(pu.i32, length),), schedule)


def _long_runs(target: pu.Target) -> Iterator[KernelCheck]:
    """On an integrated GPU this grid is cut into several submissions, and the driver adds each piece's origin."""
    source, result, schedule = pu.Input("a", pu.i32, (1024, 1024)), pu.Func("result", (1024, 1024)), pu.Schedule()
    result[y, x] = source[y, x] ^ (y * 1024 + x)
    schedule[result].gpu_tile((y, x), (yo, xo), (yi, xi), (2, 64))
    yield KernelCheck("a large grid", result, (_random(pu.i32, 1024, 1024),), schedule)


def _floats(target: pu.Target) -> Iterator[KernelCheck]:
    values = np.linspace(-9, 9, 1001, dtype=np.float32)
    yield _pointwise("math functions", values, lambda a: pu.sin(a) + pu.tanh(a) + pu.log(1 + pu.exp(a)), 1e-5)
    yield _pointwise("f32 rounding", values, lambda a: a + 1000)
    if "preserve_nan32" in target.features:
        specials = np.array([np.nan, np.inf, -np.inf, 0, 1], np.float32)
        yield _pointwise("NaN and infinity", specials, lambda a: pu.select(pu.isnan(a * 0), a, 7))


def _halves(target: pu.Target) -> Iterator[KernelCheck]:
    yield _pointwise("f16 arithmetic", _random(pu.f16, 1001), lambda a: a * a - 3)
    ties = np.arange(2048, 3049, dtype=np.float32)
    yield _pointwise("f16 rounding", ties, lambda a: pu.cast(pu.f32, pu.cast(pu.f16, a)))


def _doubles(target: pu.Target) -> Iterator[KernelCheck]:
    yield _pointwise("f64 arithmetic", _random(pu.f64, 1001), lambda a: a * (1 + 2.0**-40) + 1)


def _shared_memory(target: pu.Target) -> Iterator[KernelCheck]:
    image, rows, blurred = pu.Input("a", pu.i32, ("H", "W")), pu.Func("rows"), pu.Func("blurred", ("H", "W"))
    edge, schedule = pu.repeat_edge(image), pu.Schedule()
    rows[y, x] = edge[y, x - 1] + edge[y, x + 1]
    blurred[y, x] = rows[y - 1, x] + rows[y + 1, x]
    schedule[blurred].gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
    schedule[rows].compute_at(blurred, xo).store_in("shared").gpu_threads(y, x)
    yield KernelCheck("a stencil", blurred, (_random(pu.i32, 45, 70),), schedule)
    yield _product(pu.f32, target)


def _histogram(dtype: pu.DType, target: pu.Target) -> Iterator[KernelCheck]:
    source, k, counts = pu.Input("a", pu.i32, ("N",)), pu.RVar("k", "N"), pu.Func("counts", (64,), dtype)
    counts[x] = 0
    counts[source[k] & 63] += 1
    schedule = pu.Schedule()
    schedule[counts].update().atomic().gpu_tile(k, xo, xi, 64)
    yield KernelCheck(f"a histogram in {dtype}", counts, (_random(pu.i32, 5001),), schedule)


def _textures(target: pu.Target) -> Iterator[KernelCheck]:
    image, table = pu.Input("a", pu.f32, (9, 20)), pu.constant(_random(pu.f32, 9, 20) * 2)
    added, flipped, schedule = pu.Func("added"), pu.Func("flipped", (9, 20)), pu.Schedule()
    added[y, x] = image[y, x] + table[y, x]
    flipped[y, x] = added[8 - y, x]
    schedule[added].compute_root().store_in("texture")
    schedule[table].store_in("texture")
    yield KernelCheck("constant and written textures", flipped, (_random(pu.f32, 9, 20),), schedule)


def _subgroups(target: pu.Target) -> Iterator[KernelCheck]:
    source, k, sums = pu.Input("a", pu.i32, (7, "W")), pu.RVar("k", "W"), pu.Func("sums", (7,))
    sums[y] = pu.sum(source[y, k], k)
    schedule = pu.Schedule()
    update = schedule[sums].update(0).split(k, xo, xi, target.subgroup_size)
    update.reorder(xi, xo).gpu_blocks(y).gpu_lanes(xi)
    yield KernelCheck("a sum across lanes", sums, (_random(pu.i32, 7, 333),), schedule)


def _integer_dots(target: pu.Target) -> Iterator[KernelCheck]:
    words, vector, k = pu.Input("a", pu.u32, (7, 4)), pu.Input("b", pu.i8, (32,)), pu.RVar("k", 32)
    code, sums = words[y, k // 8] >> pu.cast(pu.u32, k % 8 * 4) & 15, pu.Func("sums", (7,))
    sums[y] = pu.sum(pu.cast(pu.i32, code) * pu.cast(pu.i32, vector[k]), k)
    schedule = pu.Schedule()
    schedule[sums].update(0).hoist_factors(k)
    yield KernelCheck("a product of nibbles and bytes", sums, (_random(pu.u32, 7, 4), _random(pu.i8, 32)), schedule)


def _product(dtype: pu.DType, target: pu.Target) -> KernelCheck:
    layer = linalg.Matmul(pu.Input("a", dtype, (72, 96)), pu.Input("b", dtype, (96, 80)))
    arguments = _random(dtype, 72, 96), _random(dtype, 96, 80)
    return KernelCheck(f"a product of {dtype}", layer.out, arguments, layer.schedule(target))


def _matrix_units(target: pu.Target) -> Iterator[KernelCheck]:
    for dtype in dict.fromkeys(shape.operand for shape in target.matrix_shapes):
        yield _product(dtype, target)


GROUPS = {
    "basics": CheckGroup(_basics, switches=("staged_transfers", "short_loops")),
    "long runs": CheckGroup(_long_runs, switches=("-short_submissions",)),
    "floats": CheckGroup(_floats),
    "shared memory": CheckGroup(_shared_memory, switches=("no_subgroups",)),
    "atomics": CheckGroup(partial(_histogram, pu.i32)),
    "textures": CheckGroup(_textures, switches=("serial_prepack",)),
    # These are emulated on a device that lacks the type, so they run everywhere.
    "int8": CheckGroup(partial(_arithmetic, pu.i8)),
    "int16": CheckGroup(partial(_arithmetic, pu.i16)),
    "int64": CheckGroup(partial(_arithmetic, pu.i64)),
    "float16": CheckGroup(_halves, switches=("no_float16",)),
    "float64": CheckGroup(_doubles, "float64"),
    "float atomics": CheckGroup(partial(_histogram, pu.f32), "atomic_float_add"),
    "64-bit atomics": CheckGroup(partial(_histogram, pu.i64), "atomic_int64"),
    "integer dot products": CheckGroup(_integer_dots, "integer_dot"),
    "subgroups": CheckGroup(_subgroups, "subgroups", ("no_subgroups",)),
    "matrix units": CheckGroup(_matrix_units, "cooperative_matrix", ("hidden_fragments", "no_matrix_units")),
}
