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
from .call import CheckedCall
from .loaded import LoadedProgram
from .state import DeviceState


class CallOutputs:
    def __init__(self, loaded: LoadedProgram, state: DeviceState) -> None:
        self._loaded = loaded
        self._array_positions = [i for i, each in enumerate(loaded.program.inputs) if isinstance(each, Array)]
        self.updated = [i for i in loaded.output_positions if i < len(loaded.inputs)]
        # What a call returns: a position in LoadedProgram.arrays, or a state's own array.
        self._returned = [
            state[loaded.states[each.buffer]] if each.buffer in loaded.states else loaded.positions[each.buffer]
            for each in loaded.returned
        ]

    def results(self, arrays: list[Any], arguments: Sequence[Any], out: Any) -> Any:
        """What the call returns."""
        if out is not None or self.updated:
            self._restore_callers_objects(arrays, arguments, out)
        results = [arrays[each] if type(each) is int else each for each in self._returned]
        return tuple(results) if self._loaded.program.returns_tuple else results[0]

    def supplied(
        self, call: CheckedCall, arguments: Sequence[Any], arrays: list[AnyArray], out: Any
    ) -> dict[int, AnyArray]:
        """Returns the caller's arrays that the call will write, by their position in LoadedProgram.arrays."""
        declared = self._loaded.arrays
        supplied: dict[int, AnyArray] = {}
        for output, i, entry in zip(self._loaded.outputs, self._loaded.output_positions, self.given(out)):
            if i < len(arrays):
                updated = arguments[self._array_positions[i]]
                if entry is not None and entry is not updated:
                    raise ArgumentError(
                        f"{describe(output, 'Output')} updates '{declared[i].name}' in place. Pass None for it in out=."
                    )
                entry = updated
            if type(entry) is DeviceArray and entry._layout == call.layouts[i]:
                supplied[i] = entry
            elif entry is not None:
                supplied[i] = _writable(entry, output, call.layouts[i][0])
        on_host = [(i, array) for i, array in supplied.items() if isinstance(array, np.ndarray)]
        for (i, first), (j, second) in itertools.combinations(on_host, 2):
            if np.shares_memory(first, second):
                raise overlapping_outputs(declared[i].name, declared[j].name)
        return supplied

    def _restore_callers_objects(self, arrays: list[Any], arguments: Sequence[Any], out: Any) -> None:
        """Replaces the NumPy views in `arrays` with the tensors behind them, so the caller gets those back."""
        for i, entry in zip(self._loaded.output_positions, self.given(out)):
            if i in self.updated:
                arrays[i] = arguments[self._array_positions[i]]
            elif entry is not None:
                arrays[i] = entry

    def given(self, out: Any) -> list[Any]:
        """What `out=` gives for each of LoadedProgram.outputs, or None."""
        loaded, given = self._loaded, []
        entries = () if out is None else out if isinstance(out, tuple | list) else [out]
        if out is not None and len(entries) != len(loaded.returned):
            names = ", ".join(output.name for output in loaded.returned)
            raise ArgumentError(f"out= has {len(entries)} arrays, but the outputs are ({names}). Pass one for each.")
        for output, returned, entry in zip(loaded.returned, self._returned, entries):
            if type(returned) is int:
                given.append(entry)
            elif entry is not None and entry is not returned:
                state = loaded.states[output.buffer]
                raise ArgumentError(
                    f"{describe(output, 'Output')} updates the state '{state}' in place. Pass None for it in out=."
                )
        return given + [None] * (len(loaded.outputs) - len(given))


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
