"""Times matrix products with many tiles, as data for the cost model's fit.

There are thousands of tiles, and time for about a hundred. So they are chosen by Thompson sampling: each is the best
that hasn't been timed, under a random variation of the rates fitted so far. That spends the time where the model is
about to make its choices, and soon finds any tile that it wrongly believes to be fast.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import astuple
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pumice.runtime.device_model import MatmulRates
from pumice.runtime.dtypes import DTYPES, f16, f32
from pumice.runtime.execution.array import DeviceArray
from pumice.runtime.execution.device import Device
from pumice.runtime.execution.executable import Executable
from pumice.runtime.target import Target

from ...autoschedule import choose_schedule
from ...autoschedule.choices import Choices, Decision
from ...cache import decode_programs, encode_programs
from ...compiler import build
from ...frontend.expr import cast
from ...frontend.func import Func
from ...frontend.pipeline import Pipeline
from ...frontend.sources import Input
from ...frontend.variables import RVar, vars
from ...lower.analysis.bounds_inference import infer_bounds
from ...tiling.candidates import MatmulConfig
from ...tiling.cost_model import rank_by_rates
from ...tiling.resources import MatmulOperands, MatmulProblem
from .measurements import ProductShape, ProductTime
from .probes import Probes

T = TypeVar("T")

# Rows, columns and depth. They range from filling the device many times over to leaving most of it idle, and from a
# sum so long that it must be split to one so short that writing the result takes most of the time.
_SIZES = (
    (3072, 3072, 2048), (200, 1024, 1024), (1280, 640, 1536), (96, 160, 32768), (6400, 256, 64), (56, 640, 2560),
    (160, 2560, 512), (800, 128, 320),
)  # fmt: skip
_LONGEST_SECONDS = 5e-3  # For one product at the peak rate of plain arithmetic.
_SPREAD = 0.8  # The standard deviation of a rate's logarithm, in a random variation.


def shapes_to_time(target: Target, operations_per_second: float) -> list[ProductShape]:
    """Each size in f32, and in f16 too if that has matrix units. On a slow device, the large ones shrink."""
    dtypes = [f32] if MatmulOperands.of(target, f16, f16).unit is None else [f16, f32]
    shapes = []
    for n, (rows, columns, depth) in enumerate(_SIZES):
        while rows * columns * depth > max(_LONGEST_SECONDS * operations_per_second, 64**3):
            largest = max(rows, columns, depth)
            rows, columns, depth = (side // 2 if side == largest else side for side in (rows, columns, depth))
        shapes += [ProductShape(dtype.name, rows, columns, depth, is_transposed=n % 3 > 0) for dtype in dtypes]
    return shapes


def problem_of(shape: ProductShape, target: Target) -> MatmulProblem:
    dtype = DTYPES[shape.dtype]
    unit = MatmulOperands.of(target, dtype, dtype).unit
    operands = MatmulOperands((dtype.itemsize, dtype.itemsize), unit, is_k_major=(True, shape.is_transposed))
    return MatmulProblem(1, shape.rows, shape.columns, shape.depth, shape.depth, operands)


def next_config(
    shape: ProductShape, target: Target, timed: Iterable[ProductTime], random: np.random.Generator | None
) -> MatmulConfig | None:
    """The best tile for this shape that hasn't been timed: by the target's rates, or by a `random` variation."""
    problem = problem_of(shape, target)
    rates = target.model.matmul_rates(problem.operands.unit is not None)
    if random is not None:
        *costs, overlap = astuple(rates)
        rates = MatmulRates(*(costs * random.lognormal(0, _SPREAD, len(costs))), overlap)  # type: ignore[call-arg]
    done = {each.config for each in timed if each.shape == shape}
    return next((each for each in rank_by_rates(problem, target, rates, len(done) + 1) if each not in done), None)


class ProductTimer:
    def __init__(self, device: Device, probes: Probes, executor: Executor | None) -> None:
        self._device, self._probes, self._executor = device, probes, executor
        self._operands: dict[ProductShape, list[DeviceArray]] = {}

    def time(self, jobs: Sequence[tuple[ProductShape, MatmulConfig]], target: Target) -> Iterator[ProductTime]:
        """All are compiled first, so that the device's clocks have to rise only once."""
        codes = (self._executor.map if self._executor else map)(partial(_build_product, target), jobs)
        loaded = [(Executable(decode_programs(code, ())[0], self._device), *job) for code, job in zip(codes, jobs)]
        for shape, _ in jobs:
            if shape not in self._operands:
                self._operands[shape] = [self._random_array(each) for each in _operands(shape)]
        self._probes.warm_up()
        for executable, shape, config in loaded:
            yield ProductTime(shape, config, executable.time(*self._operands[shape]))

    def _random_array(self, operand: Input) -> DeviceArray:
        """A GPU draws less power for zeros than for real data, and so would run faster."""
        values = np.random.default_rng(0).standard_normal(tuple(map(int, operand.shape)), np.float32)
        return self._device.array(values.astype(operand.dtype.numpy))


class _ForcedTile(Choices):
    """Makes the autoscheduler take one tile, so that what is timed is exactly what it would write."""

    def __init__(self, config: MatmulConfig) -> None:
        super().__init__()
        self._config: Any = config

    def choose(self, subject: str, decision: str, best: T, others: Iterable[T]) -> T:
        forced: dict[str, Any] = {Decision.MATMUL_TILE: self._config, Decision.STREAM_WEIGHTS: False}
        return forced.get(decision, best)  # type: ignore[no-any-return]


def _operands(shape: ProductShape) -> tuple[Input, Input]:
    right = (shape.columns, shape.depth) if shape.is_transposed else (shape.depth, shape.columns)
    return Input("a", DTYPES[shape.dtype], (shape.rows, shape.depth)), Input("b", DTYPES[shape.dtype], right)


def _build_product(target: Target, job: tuple[ProductShape, MatmulConfig]) -> bytes:
    shape, config = job
    (a, b), (i, j), k = _operands(shape), vars("i j"), RVar("k", shape.depth)
    total, out = Func("total"), Func("out", (shape.rows, shape.columns))
    total[i, j] = 0.0
    total[i, j] += cast(f32, a[i, k]) * cast(f32, b[j, k] if shape.is_transposed else b[k, j])
    out[i, j] = cast(a.dtype, total[i, j])
    pipeline = Pipeline("product", [a, b], out)
    schedule = choose_schedule(infer_bounds(pipeline), target, {}, _ForcedTile(config))
    code = encode_programs([build(pipeline, schedule=schedule, target=target)], ())
    assert code is not None
    return code
