"""Joins programs that were built apart, each for its own target, into one that has them as its variants."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np
from pumice.runtime.errors import ArgumentError, FormatError
from pumice.runtime.format.pmx.structure import check_variants
from pumice.runtime.format.program import ConstantArray, ModuleProgram, Program, distinct_constants, from_variants
from pumice.runtime.host_copy import bytes_of

AnyProgram = TypeVar("AnyProgram", bound=Program | ModuleProgram)


def combine_variants(programs: Sequence[AnyProgram]) -> AnyProgram:
    """One program from builds of a pipeline or module for several targets. Loading takes the first that fits.

    Constants with equal bytes are stored once. The builds must take the same arguments and have the same states.
    """
    if not programs or {type(each) for each in programs} not in ({Program}, {ModuleProgram}):
        raise ArgumentError(f"combine_variants takes a list of Programs or of ModulePrograms, not {programs!r:.60}.")
    variants = [entries for each in programs for entries in entries_by_variant(each)]
    if len(variants) == 1:
        return programs[0]
    first, states = programs[0], variants[0][0].states
    if any(_states_of(entries[0]) != _states_of(variants[0][0]) for entries in variants):
        raise ArgumentError(f"The builds of '{first.name}' differ in their states. Give them all the same.")
    by_content: dict[bytes, ConstantArray] = {}
    shared = {
        id(each): by_content.setdefault(hashlib.sha256(bytes_of(np.asarray(each)).data).digest(), each)
        for each in distinct_constants(entry for entries in variants for entry in entries)
    }
    joined = [
        [replace(e, constants=tuple(shared[id(c)] for c in e.constants), states=states, fallbacks=()) for e in entries]
        for entries in variants
    ]
    try:
        check_variants(joined, is_module=isinstance(first, ModuleProgram))
    except FormatError as problem:
        raise ArgumentError(f"The builds of '{first.name}' can't be one program, because {problem}.") from None
    return cast(AnyProgram, from_variants(joined, first.name if isinstance(first, ModuleProgram) else None))


def entries_by_variant(program: Program | ModuleProgram) -> list[list[Program]]:
    """For each target, the module's entries, or the pipeline alone."""
    return [list(each.entries.values()) if isinstance(each, ModuleProgram) else [each] for each in program.variants]


def _states_of(program: Program) -> list[object]:
    return [(each.name, each.dtype, each.shape, each.init.shape, each.init.tobytes()) for each in program.states]
