"""Lets a kernel move fragments straight to and from registers, though Vulkan leaves their layout to the driver.

Drivers have changed that layout between versions, so it is never trusted. The kernel first passes a numbered matrix
through a fragment. If each lane gets what was expected, it runs as written; if not, a second copy of it runs, in which
these moves go through shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pumice.runtime.dtypes import DType, u32

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.node import Builtin, Node, Op
from ..nests.teams import digits, hardware_id, linearised

_WAIT = st.Barrier(subgroup=True)


def check_fragment_lanes(kernel: st.KernelIR, distrust: bool) -> st.Body:
    """With `distrust`, the test always fails."""
    moves = [each for each in st.walk_statements(kernel.body) if _is_direct(each)]
    if not moves:
        return kernel.body
    detour = _Detour(kernel)
    wrong = st.Buffer("layout.wrong", u32, st.Space.SHARED, ix.ONE)
    test: list[st.Statement] = [st.Store(wrong, ix.ZERO, (build.const(u32, distrust),), detour.is_first), st.Barrier()]
    kinds = {
        (each.fragments.fragment, each.fragments.dtype): each for each in moves if isinstance(each, st.FragmentMove)
    }
    for move in kinds.values():
        test += detour.test(replace(move.fragments, name="layout.sample", size=ix.ONE), wrong)
    agrees = build.binary(Op.EQ, build.load(wrong, ix.ZERO), build.const(u32, 0))
    return (*test, st.Barrier(), st.If(agrees, kernel.body, detour.body(kernel.body)))


def _is_direct(statement: st.Statement) -> bool:
    return isinstance(statement, st.FragmentMove) and statement.buffer.space is st.Space.REGISTER


class _Detour:
    def __init__(self, kernel: st.KernelIR) -> None:
        self._subgroups = kernel.workgroup_size[0] // kernel.subgroup_size
        self._subgroup = hardware_id(Builtin.SUBGROUP, 0, self._subgroups)
        self._lane = hardware_id(Builtin.LANE, 0, kernel.subgroup_size)
        self._windows: dict[tuple[DType, int], st.Buffer] = {}
        self.is_first = ix.less(ix.add(self._subgroup, self._lane), 1)

    def body(self, body: st.Body) -> st.Body:
        result: list[st.Statement] = []
        for each in body:
            is_move = isinstance(each, st.FragmentMove) and _is_direct(each)
            result += self._move(each) if is_move else (st.map_bodies(each, self.body),)  # type: ignore[arg-type]
        return tuple(result)

    def _move(self, move: st.FragmentMove) -> st.Body:
        kind, registers = move.fragments.fragment, move.buffer
        assert kind is not None
        size = kind.rows * kind.columns
        window = st.Buffer("layout.window", registers.dtype, st.Space.SHARED, ix.const(self._subgroups * size))
        window, base = self._windows.setdefault((registers.dtype, size), window), ix.mul(self._subgroup, size)
        whole = replace(move, buffer=window, index=base, stride=ix.const(kind.columns))
        pairs = zip(move.held_positions(), [ix.add(base, at) for at in self._expected_positions(kind)])
        if move.store:
            copies = [st.Store(registers, own, (build.load(window, at),)) for own, at in pairs]
            return (_WAIT, whole, _WAIT, *copies)
        copies = [st.Store(window, at, (build.load(registers, own),)) for own, at in pairs]
        return (_WAIT, *copies, _WAIT, whole)

    def _expected_positions(self, kind: st.Fragment) -> Iterator[Node]:
        assert kind.patch is not None
        (row_lanes, column_lanes, vector), (rows, columns) = kind.patch, kind.held
        row_lane, column_lane = digits(self._lane, (row_lanes, column_lanes))
        for row in range(rows):
            for repeat, element in (divmod(column, vector) for column in range(columns)):
                place = (ix.const(row), row_lane, ix.const(repeat), column_lane, ix.const(element))
                yield linearised(place, (rows, row_lanes, columns // vector, column_lanes, vector))

    def test(self, sample: st.Buffer, wrong: st.Buffer) -> st.Body:
        assert sample.fragment is not None
        numbers = [build.cast(sample.dtype, at) for at in self._expected_positions(sample.fragment)]
        seen = st.Buffer("layout.seen", sample.dtype, st.Space.REGISTER, ix.const(len(numbers)))
        move = st.FragmentMove(sample, ix.ZERO, seen, ix.ZERO, ix.const(sample.fragment.held[1]))
        pairs = list(zip(move.held_positions(), numbers))
        differs = build.any_of(build.binary(Op.NE, build.load(seen, own), number) for own, number in pairs)
        return (
            *[st.Store(seen, own, (number,)) for own, number in pairs],
            *self._move(move),
            replace(move, store=True),
            st.Atomic(wrong, ix.ZERO, Op.OR, build.const(u32, 1), differs),
        )
