"""Strength reduction for a running maximum or minimum of floats, which must be NaN if any term is.

A GPU's own instruction drops NaN, so each step would take two comparisons and a select. It is cheaper to use that
instruction, and to note any NaN on the side:

    for k: m = maximum(m, x[k])    becomes    for k: m = fmax(m, x[k]); saw_nan |= isnan(x[k])
                                              m = NaN if saw_nan else m

It is used for the rows of a tile, as in attention, where arithmetic and not memory sets the pace.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from pumice.runtime.dtypes import bool_, f32
from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer
from ...ir.node import Node, Op
from ...ir.reducers import NanIgnoringMaximum, Reducer
from ...ir.statements import Body, Store


class RunningExtremum(NamedTuple):
    """The code for one accumulator: before the reduction's loops, in them, and after them."""

    start: Body
    step: Body
    finish: Body


def is_float_extremum(reducer: Reducer, target: Target) -> bool:
    """A driver that needn't preserve NaN could drop the test for one, so it keeps the plain form."""
    is_extremum = reducer.ops in ((Op.MAX,), (Op.MIN,)) and not isinstance(reducer, NanIgnoringMaximum)
    return is_extremum and reducer.terms[0].dtype is f32 and "preserve_nan32" in target.features


def running_extremum(reducer: Reducer, accumulators: Buffer, slot: Node, term: Node, counts: Node) -> RunningExtremum:
    """Takes `term` into one slot of `accumulators`, at the steps where `counts` holds."""
    name = "NMax" if reducer.ops == (Op.MAX,) else "NMin"
    flags = replace(accumulators, name=f"{accumulators.name}.saw_nan", dtype=bool_)
    extremum, saw_nan = build.load(accumulators, slot), build.load(flags, slot)
    step = (
        Store(accumulators, slot, (build.native(name, extremum, term),), counts),
        Store(flags, slot, (build.binary(Op.OR, saw_nan, build.native("IsNan", term)),), counts),
    )
    result = build.select(saw_nan, build.const(f32, math.nan), extremum)
    return RunningExtremum((Store(flags, slot, (ix.FALSE,)),), step, (Store(accumulators, slot, (result,)),))
