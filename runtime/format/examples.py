"""Example calls with the outputs that they should give."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ArgumentError
from .arguments import CallSignature, describe, host_array, integer_value, require_dtype, scalar_value
from .parts import MAX_EXTENT, Array, ProgramData, Scalar


@dataclass(frozen=True, eq=False)
class Example:
    """A call's arguments by name, and the array that it should return, or a tuple of them.

    A float matches within `atol + rtol * abs(expected)`, and NaN matches NaN. An integer matches within `atol`.
    The two parts of a complex value are compared as two floats. For a module, `entry` names the entry to call.
    """

    arguments: Mapping[str, Any]
    expected: Any
    rtol: float = 1e-4
    atol: float = 1e-5
    entry: str | None = None


def checked_example(entries: Sequence[ProgramData], example: Example) -> Example:
    """Checks an example. The result names its entry, and has every argument as an array and its outputs as a tuple."""
    if not isinstance(example, Example) or not isinstance(example.arguments, Mapping):
        raise ArgumentError(f'{example!r:.60} is not an example. Write Example({{"name": value, ...}}, expected).')
    if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in (example.rtol, example.atol)):
        raise ArgumentError("An example's rtol and atol must be finite, and at least 0.")
    called = [each for each in entries if example.entry in (each.name, None)]
    if len(called) != 1:
        names = ", ".join(each.name for each in entries)
        raise ArgumentError(f"An example has entry={example.entry!r:.60}. Name one of {names}.")
    program = called[0]
    signature, arguments = CallSignature(program), {}
    checked: list[Any] = []
    for parameter, given in zip(signature.parameters, signature.bind((), example.arguments)):
        if isinstance(parameter, Array):
            checked.append(host_array(given, describe(parameter)))
            arguments[parameter.name] = checked[-1]
        elif isinstance(parameter, Scalar):
            checked.append(scalar_value(parameter, _item(given)))
            stored = checked[-1].to_bytes(parameter.dtype.itemsize, "little", signed=parameter.dtype.is_signed)
            arguments[parameter.name] = np.frombuffer(stored, parameter.dtype.numpy).reshape(())
        else:
            checked.append(integer_value(parameter, _item(given), 0, MAX_EXTENT))
            arguments[parameter.name] = np.array(checked[-1], np.int64)
    expected = _checked_outputs(program, signature.evaluate(checked), example.expected)
    return Example(arguments, expected, float(example.rtol), float(example.atol), program.name)


def _item(given: Any) -> Any:
    return given.item() if isinstance(given, np.ndarray) and not given.ndim else given


def _checked_outputs(program: ProgramData, values: list[int], given: Any) -> tuple[Any, ...]:
    several = isinstance(given, tuple) or (program.returns_tuple and isinstance(given, list))
    entries, arrays = given if several else (given,), []
    returned = program.outputs[: len(program.outputs) - program.hidden_outputs]
    if len(entries) != len(returned):
        names = ", ".join(output.name for output in returned)
        raise ArgumentError(f"An example expects {len(entries)} arrays, but the outputs are ({names}). Give one each.")
    for output, entry in zip(returned, entries):
        subject = f"The expected array for {describe(output, 'output')}"
        arrays.append(array := host_array(entry, subject))
        require_dtype(array.dtype, output.dtype, subject)
        if array.shape != (shape := tuple(values[ref] for ref in output.shape)):
            raise ArgumentError(f"{subject} has shape {array.shape}, but the example's arguments give {shape}.")
    return tuple(arrays)


def call_arguments(program: ProgramData, example: Example) -> dict[str, Any]:
    """Returns the keywords that replay a checked example. Arrays are copied, since a program may update them."""
    arrays = {argument.name for argument in program.inputs if isinstance(argument, Array)}
    return {name: value.copy() if name in arrays else value.item() for name, value in example.arguments.items()}
