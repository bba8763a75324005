"""Measures candidates on the device: how long they take, and whether their results are right."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.dtypes import DType
from pumice.runtime.execution.array import DeviceArray
from pumice.runtime.execution.device import Device
from pumice.runtime.execution.executable import Executable
from pumice.runtime.execution.profile import Profile
from pumice.runtime.format.arguments import host_array

from ..frontend.func import Func
from ..frontend.pipeline import Pipeline
from ..frontend.sources import Input
from ..ir.node import walk

OutputCheck = Callable[..., object]

_PROFILE_RUNS = 5
_FIRST_WARM_UP, _LONGEST_WARM_UP = 0.6, 0.8  # seconds
_STEADY = 1.03  # The device is warm once the control runs within this factor of its best time.
# Two right results may differ by this fraction of the largest value. The narrowest float in the pipeline decides.
_TOLERANCES = {"bf16": 4e-2, "f16": 1e-2, "f32": 1e-3, "f64": 1e-9}


class Measurer:
    """Keeps one call's arguments on the device, and runs each candidate on them."""

    def __init__(
        self, pipeline: Pipeline, arguments: Mapping[str, Any], device: Device, check: OutputCheck | None
    ) -> None:
        self._device, self._check, self._tolerance = device, check, _tolerance(pipeline)
        arrays = {each.name for each in pipeline.inputs if isinstance(each, Input)}
        self._arrays = {name: _to_numpy(arguments[name], name) for name in arguments if name in arrays}
        self._sizes = dict(arguments)
        self._inputs = {each.name: self._sizes.pop(each.name) for each in pipeline.inputs}
        # Only a host array is sure to suit an input that declares strides. Its transfers are not timed.
        self._strided = {each.name for each in pipeline.offset_sizes}
        self._inputs |= {name: self._copy_of(name) for name in self._arrays}
        self._updated = [each.in_place.name for each in pipeline.sources if isinstance(each, Func) and each.in_place]
        self._reference: list[NDArray[Any]] | None = None
        self._control: Executable | None = None
        self._control_seconds = math.inf

    def _copy_of(self, name: str) -> DeviceArray | NDArray[Any]:
        return self._arrays[name].copy() if name in self._strided else self._device.array(self._arrays[name])

    def time(self, executable: Executable) -> float:
        self._warm_up(executable)
        return self._time(executable)

    def profile(self, executable: Executable) -> Profile:
        self._warm_up(executable)
        return executable.profile(*self._inputs.values(), **{"runs": _PROFILE_RUNS} | self._sizes)

    def _time(self, executable: Executable) -> float:
        return executable.time(*self._inputs.values(), **self._sizes)

    def _warm_up(self, executable: Executable) -> None:
        """Keeps the GPU busy until its clocks are up.

        A GPU that idles during a build runs several times slower afterwards. The first program ever measured serves as
        a control: it is run until it is as fast as it has been before.
        """
        if self._device.target.is_cpu:
            return
        start, is_first = time.monotonic(), self._control is None
        control = self._control = self._control or executable
        while time.monotonic() - start < (_FIRST_WARM_UP if is_first else _LONGEST_WARM_UP):
            seconds = self._time(control)
            self._control_seconds = min(seconds, self._control_seconds)
            if not is_first and seconds <= _STEADY * self._control_seconds:
                break

    def is_right(self, executable: Executable) -> bool:
        """Applies the caller's check. Without one, compares the results with those of the first program checked."""
        fresh = {name: self._copy_of(name) for name in self._updated if name in self._arrays}
        executable.reset()
        outputs = executable(*(self._inputs | fresh).values(), **self._sizes)
        results = [np.asarray(each) for each in (outputs if isinstance(outputs, tuple) else (outputs,))]
        if self._check is not None:
            try:
                verdict = self._check(*results)
                return verdict is None or bool(verdict)
            except AssertionError:
                return False
        results += [np.asarray(each) for each in fresh.values()]
        results += [np.asarray(executable.state[name]) for name in self._updated if name not in fresh]
        self._reference = self._reference or results
        return all(_is_close(*pair, self._tolerance) for pair in zip(results, self._reference))


def _to_numpy(value: Any, name: str) -> NDArray[Any]:
    return value.numpy() if isinstance(value, DeviceArray) else host_array(value, f"Argument '{name}'")


def _tolerance(pipeline: Pipeline) -> float:
    funcs = [source for source in pipeline.sources if isinstance(source, Func)]
    nodes = walk(node for func in funcs for each in func.definitions for node in each.expressions)
    dtypes: set[DType] = {node.dtype for node in nodes}
    return max(_TOLERANCES.get(dtype.name, 0) for dtype in dtypes)


def _is_close(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    """Another schedule may round floats differently, and so an integer that was cast from one may differ by 1."""
    if expected.dtype.kind == "c":
        actual, expected = (each.ravel().view(np.float32) for each in (actual, expected))
    words = f"u{expected.itemsize}"
    differs = actual.reshape(-1).view(words) != expected.reshape(-1).view(words)
    if not differs.any():
        return True
    if not tolerance or expected.dtype.kind == "b":
        return False
    got, wanted = (each.reshape(-1)[differs].astype(np.float64) for each in (actual, expected))
    sample = expected.reshape(-1)[:: max(expected.size >> 20, 1)].astype(np.float64)
    largest = max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in (wanted, sample))
    limit = max(tolerance * largest, expected.dtype.kind in "iu")
    return bool(np.allclose(got, wanted, rtol=0, atol=limit, equal_nan=True))
