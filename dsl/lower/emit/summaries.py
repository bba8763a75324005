"""The algebra of a parallel scan: summaries of runs of a recurrence's steps, and how they compose.

A run of linear steps takes the state s to `gain @ s + offset`. Its offset is where the steps take a state of zeros, and
each column of its gain is where they take a unit vector if no terms are added. Two runs make one:

    (gain, offset) = (later.gain @ earlier.gain,  later.gain @ earlier.offset + later.offset)

A running sum or maximum needs no gain. If a select can drop the state, as in a segmented sum, `reach` has a bit for
each value of s that still counts. A gain of zero wouldn't do, since a NaN would pass through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pumice.runtime.dtypes import f32, f64, u32

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.reducers import Values, identity
from ..analysis.recurrences import Recurrence


class _Summary(NamedTuple):
    offset: Values
    columns: list[Values]  # of the gain, if there is one
    reach: Values  # for each value of the state, if any can be dropped

    @property
    def flat(self) -> Values:
        return (*self.offset, *[value for column in self.columns for value in column], *self.reach)


class Summaries:
    """A summary is a flat tuple of values. `following` is the summary `symbols`, with one more step in its run."""

    def __init__(self, recurrence: Recurrence, has_f64: bool) -> None:
        assert recurrence.scan_op is not None
        self._op, size, dtype = recurrence.scan_op, len(recurrence.state), recurrence.state[0].dtype
        # The gain of a narrow filter of a higher order has large entries that almost cancel.
        self._dtype = dtype = f64 if dtype is f32 and size > 1 and has_f64 else dtype
        units: list[Values] = [
            tuple(build.const(dtype, int(row == column)) for row in range(size)) for column in range(size)
        ]
        bits = tuple(build.const(u32, 1 << row) for row in range(size))
        self._identity = _Summary(
            (identity(self._op, dtype),) * size,
            [] if recurrence.is_plain_scan(self._op) else units,
            bits if recurrence.may_drop_state else (),
        )
        self.identity = self._identity.flat
        self.symbols: Values = tuple(build.local("summary", value.dtype) for value in self.identity)
        offset, columns, reach = self._parts(self.symbols)
        if columns:
            offset = recurrence.linear_step(offset, with_terms=True)
        else:
            offset = tuple(map(build.substitution(dict(zip(recurrence.state, offset))), recurrence.following))
        columns = [recurrence.linear_step(column, with_terms=False) for column in columns]
        self.following = _Summary(offset, columns, recurrence.reach_step(reach) if reach else ()).flat

    def widened(self, state: Values) -> Values:
        return tuple(build.cast(self._dtype, value) for value in state)

    def applied(self, summary: Sequence[Node], state: Sequence[Node]) -> Values:
        """The state after the run, from the state before it."""
        parts = self._parts(summary)
        return self._product(parts, state, parts.offset)

    def composed(self, earlier: Sequence[Node], later: Sequence[Node]) -> Values:
        first, second = self._parts(earlier), self._parts(later)
        reach = []
        for row in range(len(second.reach)):
            bits: Node = build.const(u32, 0)
            for column, passed in enumerate(first.reach):
                bits = build.select(_reaches(second, row, column), build.binary(Op.OR, bits, passed), bits)
            reach.append(bits)
        columns = [self._product(second, column, self._identity.offset) for column in first.columns]
        return _Summary(self._product(second, first.offset, second.offset), columns, tuple(reach)).flat

    def _product(self, summary: _Summary, vector: Sequence[Node], start: Values) -> Values:
        """`gain @ vector + start`"""
        totals = []
        for row, total in enumerate(start):
            for column, value in enumerate(vector):
                counts = _reaches(summary, row, column)
                if summary.columns and value.dtype.is_float:
                    # The gain of an unstable recurrence may overflow while its state is still zero.
                    counts = build.all_of((counts, build.binary(Op.NE, value, build.const(value.dtype, 0))))
                term = build.binary(Op.MUL, summary.columns[column][row], value) if summary.columns else value
                total = build.select(counts, build.binary(self._op, term, total), total)
            totals.append(total)
        return tuple(totals)

    def _parts(self, flat: Sequence[Node]) -> _Summary:
        size = len(self._identity.offset)
        offset, *rest = (tuple(flat[start : start + size]) for start in range(0, len(flat), size))
        reach = rest.pop() if self._identity.reach else ()
        return _Summary(offset, rest, reach)


def _reaches(summary: _Summary, row: int, column: int) -> Node:
    if not summary.reach:
        return ix.TRUE
    bit = build.binary(Op.AND, summary.reach[row], build.const(u32, 1 << column))
    return build.binary(Op.NE, bit, build.const(u32, 0))
