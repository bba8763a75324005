"""Replaying a bundle, which is a .pmx file with examples, to see that a device gives the expected outputs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import DType, c64
from ..errors import ArgumentError
from ..format.examples import Example, call_arguments
from ..format.program import read
from .device import DeviceLike
from .module import LoadedModule, on_device
from .profile import Profile


@dataclass(frozen=True)
class OutputComparison:
    """One output of one example, against what was expected."""

    example: int
    output: str
    largest_error: float
    wrong: int  # This many elements are beyond the example's tolerance.
    size: int

    def __str__(self) -> str:
        return (
            f"example {self.example}, {self.output}: {'MISMATCH' if self.wrong else 'ok'}, "
            f"largest error {self.largest_error:.3g}, {self.wrong} of {self.size} wrong"
        )


@dataclass(frozen=True)
class Verification:
    comparisons: tuple[OutputComparison, ...]
    profile: Profile  # This is the first example's.

    @property
    def ok(self) -> bool:
        return not any(comparison.wrong for comparison in self.comparisons)

    def __str__(self) -> str:
        return "\n".join(map(str, self.comparisons)) + f"\n\n{self.profile}"


def verify(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Verification:
    """Runs a bundle's examples in order, starting from the initial state, and profiles the first."""
    program, examples = read(path)
    if not examples:
        raise ArgumentError(
            f"{os.fspath(path)} has no examples to replay. Add some with program.save(path, examples=[...])."
        )
    loaded = on_device(program, device)
    entries = loaded if isinstance(loaded, LoadedModule) else {program.name: loaded}
    comparisons = []
    for number, example in enumerate(examples):
        entry = entries[str(example.entry)]
        inputs, sizes = entry.program.split_arguments(call_arguments(entry.program, example))
        if number == 0:
            profile = entry.profile(*inputs, **sizes)
        results = entry(*inputs, **sizes)
        for output, got, expected in zip(
            entry.program.outputs, results if entry.program.returns_tuple else [results], example.expected
        ):
            errors, matches = _compare(output.dtype, np.asarray(got).reshape(-1), expected.reshape(-1), example)
            wrong = matches.size - int(np.count_nonzero(matches))
            comparisons.append(OutputComparison(number, output.name, float(errors.max(initial=0)), wrong, matches.size))
    return Verification(tuple(comparisons), profile)


def _compare(
    dtype: DType, got: NDArray[Any], expected: NDArray[Any], example: Example
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns each element's distance from the expected value, and whether that is within the tolerance."""
    if dtype is c64:  # The real and imaginary parts count as elements of their own.
        got, expected = (each.astype(np.complex64).view(np.float32) for each in (got, expected))
    elif not dtype.is_float:
        errors = np.maximum(got, expected).astype(np.uint64) - np.minimum(got, expected).astype(np.uint64)
        return errors, errors <= example.atol
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        same, finite = (
            (got == expected) | (np.isnan(got) & np.isnan(expected)),
            np.isfinite(got) & np.isfinite(expected),
        )
        errors = np.where(same, 0, np.where(finite, np.abs(got - expected), np.inf))
        return errors, same | (finite & (errors <= example.atol + example.rtol * np.abs(expected)))
