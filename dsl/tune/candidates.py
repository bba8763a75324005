"""Builds candidates: runs the autoscheduler with some decisions overridden, and compiles the schedule that results.

    candidate = builder.submit({(kernel, "lanes"): 8}).result()

Builds can run in other processes, or on other machines. The pipeline is pickled for them without its constants'
elements, and only code comes back, so a model's weights never travel.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from pumice.runtime.errors import ScheduleError, UnsupportedError
from pumice.runtime.format.program import Program
from pumice.runtime.target import Target

from ..autoschedule import choose_schedule
from ..autoschedule.choices import Choices, Key
from ..cache import decode_programs, encode_programs
from ..compiler import build
from ..frontend.func import Func
from ..frontend.pipeline import Pipeline
from ..frontend.sources import Constant, State
from ..ir.node import walk
from ..lower.analysis.algorithm import Algorithm
from ..lower.analysis.bounds_inference import infer_bounds
from ..lower.launch.workers import usable_cores
from ..processes import WorkerPool

# The driver's compiler runs in this process, and can't keep up with more workers than this.
_DEFAULT_WORKERS = 3


@dataclass(frozen=True)
class Candidate:
    """`code` is the program without its constants, or None if the target can't run this schedule."""

    choices: Choices
    schedule: str
    code: bytes | None


@dataclass(frozen=True)
class _BuildJob:
    algorithm: Algorithm
    target: Target
    sizes: Mapping[str, int]

    @property
    def arrays(self) -> list[Constant | State]:
        return [source for source in self.algorithm.pipeline.sources if isinstance(source, Constant | State)]

    def build(self, overrides: Mapping[Key, Any]) -> Candidate:
        choices, pipeline = Choices(overrides), self.algorithm.pipeline
        schedule = choose_schedule(self.algorithm, self.target, self.sizes, choices)
        try:
            code = encode_programs([build(pipeline, schedule=schedule, target=self.target)], self.arrays)
        except (ScheduleError, UnsupportedError):
            if not overrides:
                raise
            code = None
        return Candidate(choices, schedule.to_text(pipeline), code)


class CandidateBuilder:
    def __init__(self, pipeline: Pipeline, target: Target, sizes: Mapping[str, int], executor: Executor | None) -> None:
        self._job, self._executor = _BuildJob(infer_bounds(pipeline), target, sizes), executor
        self._packed = b"" if executor is None else _pack(pipeline, target, sizes)

    def build(self, overrides: Mapping[Key, Any]) -> Candidate:
        return self._job.build(overrides)

    def submit(self, overrides: Mapping[Key, Any]) -> Future[Candidate]:
        if self._executor is not None:
            return self._executor.submit(_build_packed, self._packed, overrides)
        done: Future[Candidate] = Future()
        done.set_result(self.build(overrides))
        return done

    def program(self, code: bytes) -> Program:
        return decode_programs(code, self._job.arrays)[0]


@contextmanager
def executor_or_default(given: Executor | None) -> Iterator[Executor | None]:
    """The caller's executor, or else a pool of processes if there are cores to spare, or else None.

    The pool is forked, because spawned workers would import the caller's script again, and run it if it has no guard.
    """
    if given is not None or usable_cores() < 4:
        yield given
        return
    with WorkerPool(_DEFAULT_WORKERS) as pool:
        yield pool


class _Pickler(pickle.Pickler):
    """Replaces each constant array with a stand-in."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            ends = (item.min(), item.max()) if item.size and item.dtype.kind in "iu" else (0, 0)
            return _stand_in, (item.dtype, item.shape, *ends)
        return NotImplemented


def _stand_in(dtype: np.dtype[Any], shape: tuple[int, ...], low: int, high: int) -> Any:
    """An array of this shape whose values span `low` to `high`, and which takes almost no memory.

    A build reads nothing of a constant but the range of its integers, which bounds them when they are used as indices.
    """
    if low == high:
        return np.broadcast_to(np.array(low, dtype), shape)
    longest = int(np.argmax(shape))
    line = np.full([extent if axis == longest else 1 for axis, extent in enumerate(shape)], low, dtype)
    line.flat[-1] = high
    return np.broadcast_to(line, shape)


def _pack(pipeline: Pipeline, target: Target, sizes: Mapping[str, int]) -> bytes:
    # Operands are pickled before the nodes that use them, so that a long chain doesn't overflow the stack.
    funcs = [source for source in pipeline.sources if isinstance(source, Func)]
    nodes = list(walk(node for func in funcs for each in func.definitions for node in each.expressions))
    file = io.BytesIO()
    _Pickler(file).dump((nodes, pipeline, target, dict(sizes)))
    return file.getvalue()


@lru_cache(maxsize=1)
def _unpack(packed: bytes) -> _BuildJob:
    _, pipeline, target, sizes = pickle.loads(packed)
    return _BuildJob(infer_bounds(pipeline), target, sizes)


def _build_packed(packed: bytes, overrides: Mapping[Key, Any]) -> Candidate:
    return _unpack(packed).build(overrides)
