"""The arrays that a call writes: those passed as `out=`, inputs updated in place, and new ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..format.arguments import describe, host_array, require_dtype
from ..format.program import Array
from .array import DeviceArray
from .binding import AnyArray, overlapping_outputs
from .loaded import LoadedProgram
from .plan import RunPlan


class CallOutputs:
    def __init__(self, loaded: LoadedProgram) -> None:
        self._loaded = loaded
        self._array_positions = [i for i, each in enumerate(loaded.program.inputs) if isinstance(each, Array)]
        self.updated = [i for i in loaded.output_positions if i < len(loaded.inputs)]

    def supplied(
        self, plan: RunPlan, arguments: Sequence[Any], arrays: list[AnyArray], out: Any
    ) -> dict[int, AnyArray]:
        """Returns the caller's arrays that the call will write, by their position in LoadedProgram.arrays."""
        outputs, declared = self._loaded.program.outputs, self._loaded.arrays
        hidden = self._loaded.program.hidden_outputs
        given = (*_out_entries(out, len(outputs) - hidden), *[None] * hidden)
        if len(given) != len(outputs):
            names = ", ".join(output.name for output in outputs[: len(outputs) - hidden])
            raise ArgumentError(
                f"out= has {len(given) - hidden} arrays, but the outputs are ({names}). Pass one for each."
            )
        supplied: dict[int, AnyArray] = {}
        for output, i, entry in zip(outputs, self._loaded.output_positions, given):
            if i < len(arrays):
                updated = arguments[self._array_positions[i]]
                if entry is not None and entry is not updated:
                    raise ArgumentError(
                        f"{describe(output, 'Output')} updates '{declared[i].name}' in place. Pass None for it in out=."
                    )
                entry = updated
            if type(entry) is DeviceArray and entry._layout == plan.layouts[i]:
                supplied[i] = entry
            elif entry is not None:
                supplied[i] = _writable(entry, output, plan.layouts[i][0])
        on_host = [(i, array) for i, array in supplied.items() if isinstance(array, np.ndarray)]
        for (i, first), (j, second) in itertools.combinations(on_host, 2):
            if np.shares_memory(first, second):
                raise overlapping_outputs(declared[i].name, declared[j].name)
        return supplied

    def restore_callers_objects(self, arrays: list[Any], arguments: Sequence[Any], out: Any) -> None:
        """Replaces the NumPy views in `arrays` with the tensors behind them, so the caller gets those back."""
        for i, entry in zip(self._loaded.output_positions, _out_entries(out, len(self._loaded.program.outputs))):
            if i in self.updated:
                arrays[i] = arguments[self._array_positions[i]]
            elif entry is not None:
                arrays[i] = entry


def _out_entries(out: Any, count: int) -> Sequence[Any]:
    return [None] * count if out is None else out if isinstance(out, tuple | list) else [out]


def _writable(entry: Any, output: Array, shape: tuple[int, ...]) -> AnyArray:
    subject = f"The array for {describe(output, 'output')}"
    array = entry if isinstance(entry, DeviceArray) else host_array(entry, subject)
    require_dtype(array.dtype, output.dtype, subject)
    if array.shape != shape:
        raise ArgumentError(f"{subject} has shape {array.shape}, but {shape} is needed. Pass an array of that shape.")
    is_view = isinstance(entry, np.ndarray) or hasattr(entry, "__dlpack__")
    if isinstance(array, np.ndarray) and not (is_view and array.flags.writeable):
        raise ArgumentError(
            f"{subject} is read-only or a lazy view, but the call writes to it. Pass a writable NumPy array."
        )
    return array
