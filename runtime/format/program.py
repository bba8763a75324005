"""The Program, which is the contract between the compiler and the runtimes. Its fields are described in `parts`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import ArgumentError, UnknownNameError
from ..target import Target
from . import pmx
from .deferred import ConstantArray, DeferredArray, distinct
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
    StateSpec,
    Step,
    Uniform,
    ValueOp,
)
from .strides import set_layout_sizes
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
    "ConstantArray",
    "Copy",
    "DeferredArray",
    "Dispatch",
    "HostValue",
    "Image",
    "Kernel",
    "ModuleProgram",
    "Program",
    "Ref",
    "Repeat",
    "Scalar",
    "SizeSpec",
    "StateSpec",
    "Step",
    "Uniform",
    "ValueOp",
    "distinct_constants",
    "read",
]


@dataclass(frozen=True, eq=False)
class Program(ProgramData):
    """A compiled pipeline: its kernels and constants, and the steps that run them. It belongs to no device."""

    fallbacks: tuple[Program, ...] = ()  # the same pipeline for other targets, tried in order if this one doesn't fit

    @property
    def variants(self) -> tuple[Program, ...]:
        """It and its fallbacks: one for each target that it was built for."""
        return (self, *self.fallbacks)

    def save(self, path: str | os.PathLike[str], *, examples: Iterable[Example] = ()) -> None:
        """Writes a .pmx file for `pumice.load`. With examples it is a bundle, which `pumice verify` replays."""
        pmx.write(path, pmx.FileContents("pipeline", self.name, [[each] for each in self.variants], tuple(examples)))

    def evaluate(self, numbers: Mapping[str, int]) -> list[int]:
        """Computes `values` from the sizes and integer Params, given by name. Shapes and grids index the result."""
        evaluator = ValueEvaluator(self)
        try:
            sizes = [numbers[size.name] if size.source or size.is_keyword else 0 for size in self.sizes]
            params = {position: numbers[self.inputs[position].name] for position in evaluator.params}
        except KeyError as missing:
            raise ArgumentError(f"The sizes in '{self.name}' depend on {missing}. Give a number for it.") from None
        set_layout_sizes(self, sizes, lambda sizes: evaluator(sizes, params), {})
        return evaluator(sizes, params)

    def split_arguments(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Turns a call's arguments by name into the inputs in order, and the sizes that must stay keywords."""
        sizes = dict(arguments)
        return [sizes.pop(each.name) for each in self.inputs], sizes


@dataclass(frozen=True, eq=False)
class ModuleProgram:
    """A compiled module: a Program for each entry, by name. A weight that entries share is one object in them all."""

    name: str
    entries: Mapping[str, Program]
    fallbacks: tuple[ModuleProgram, ...] = ()  # the same module for other targets, tried in order

    @property
    def variants(self) -> tuple[ModuleProgram, ...]:
        """It and its fallbacks: one for each target that it was built for."""
        return (self, *self.fallbacks)

    @property
    def target(self) -> Target:
        """The target of this variant."""
        return next(iter(self.entries.values())).target

    @property
    def states(self) -> tuple[StateSpec, ...]:
        """Each State's name, dtype, shape and initial value."""
        return next(iter(self.entries.values())).states

    @property
    def constants(self) -> tuple[ConstantArray, ...]:
        """The weights of this variant's entries, each once."""
        return tuple(distinct_constants(self.entries.values()))

    def __getitem__(self, name: str) -> Program:
        if not isinstance(name, str) or name not in self.entries:
            raise UnknownNameError.among(self.entries, name, f"'{self.name}' has no entry")
        return self.entries[name]

    def save(self, path: str | os.PathLike[str], *, examples: Iterable[Example] = ()) -> None:
        """Writes a .pmx file for `pumice.load`. Examples name their entries, and are replayed in order."""
        variants = [list(each.entries.values()) for each in self.variants]
        pmx.write(path, pmx.FileContents("module", self.name, variants, tuple(examples)))


def distinct_constants(programs: Iterable[ProgramData]) -> list[ConstantArray]:
    """The constants of these programs, with each that they share listed once."""
    return distinct(constant for program in programs for constant in program.constants)


def from_variants(variants: Sequence[Sequence[ProgramData]], module: str | None) -> Program | ModuleProgram:
    """Puts together the programs of each target: the entries of the module of this name, or else one pipeline."""
    programs = [[Program(**vars(data)) for data in entries] for entries in variants]
    if module is None:
        return replace(programs[0][0], fallbacks=tuple(entries[0] for entries in programs[1:]))
    first, *others = (ModuleProgram(module, {each.name: each for each in entries}) for entries in programs)
    return replace(first, fallbacks=tuple(others))


class Bundle(NamedTuple):
    program: Program | ModuleProgram
    examples: tuple[Example, ...]


def read(path: str | os.PathLike[str], *, examples: bool = True) -> Bundle:
    """Returns the program and the examples in a .pmx file, after verifying them. It needs no Vulkan."""
    found = pmx.read(path, examples=examples)
    return Bundle(from_variants(found.variants, found.name if found.kind == "module" else None), found.examples)
