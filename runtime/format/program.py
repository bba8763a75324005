"""The Program, which is the contract between the compiler and the runtimes. Its fields are described in `parts`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ArgumentError
from . import pmx
from .examples import Example
from .parts import (
    ARENA_ALIGNMENT,
    CHUNK_BYTES,
    INVOCATION_OPERATIONS,
    MAX_EXTENT,
    SUBMISSION_WORK,
    WORK_OPERATIONS,
    ArgumentCheck,
    Array,
    BarrierStep,
    BindingKind,
    BufferSpec,
    Copy,
    Dispatch,
    HostValue,
    Image,
    Kernel,
    ProgramData,
    Ref,
    Repeat,
    Scalar,
    SizeSpec,
    Step,
    Uniform,
    ValueOp,
)
from .values import ValueEvaluator

__all__ = [
    "ARENA_ALIGNMENT",
    "CHUNK_BYTES",
    "INVOCATION_OPERATIONS",
    "MAX_EXTENT",
    "SUBMISSION_WORK",
    "WORK_OPERATIONS",
    "ArgumentCheck",
    "Array",
    "BarrierStep",
    "BindingKind",
    "BufferSpec",
    "Bundle",
    "Copy",
    "Dispatch",
    "HostValue",
    "Image",
    "Kernel",
    "Program",
    "Ref",
    "Repeat",
    "Scalar",
    "SizeSpec",
    "Step",
    "Uniform",
    "ValueOp",
    "read",
]


@dataclass(frozen=True, eq=False)
class Program(ProgramData):
    """A compiled pipeline: its kernels and constants, and the steps that run them. It belongs to no device."""

    def save(self, path: str | os.PathLike[str], *, examples: Iterable[Example] = ()) -> None:
        """Writes a .pmx file for `pumice.load`. With examples it is a bundle, which `pumice verify` replays."""
        pmx.write(path, self, examples)

    def evaluate(self, numbers: Mapping[str, int]) -> list[int]:
        """Computes `values` from the sizes and integer Params, given by name. Shapes and grids index the result."""
        evaluator = ValueEvaluator(self)
        try:
            sizes = [numbers[size.name] for size in self.sizes]
            params = {position: numbers[self.inputs[position].name] for position in evaluator.params}
        except KeyError as missing:
            raise ArgumentError(f"The sizes in '{self.name}' depend on {missing}. Give a number for it.") from None
        return evaluator(sizes, params)

    def split_arguments(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Turns a call's arguments by name into the inputs in order, and the sizes that must stay keywords."""
        sizes = dict(arguments)
        return [sizes.pop(each.name) for each in self.inputs], sizes


class Bundle(NamedTuple):
    program: Program
    examples: tuple[Example, ...]


def read(path: str | os.PathLike[str], *, examples: bool = True) -> Bundle:
    """Returns the Program and the examples in a .pmx file, after verifying them. It needs no Vulkan."""
    data, found = pmx.read(path, examples=examples)
    return Bundle(Program(**vars(data)), found)
