"""Code versioning on the fragment layout: checks at run time an assumption that Vulkan doesn't guarantee.

A fragment is a cooperative matrix, spread over the lanes of a subgroup. A kernel that moves one straight to or from
registers must know which lane holds which element. Vulkan leaves that to the driver, and drivers have changed it
between versions. So the kernel first passes a numbered matrix through a fragment, to see where the numbers arrive:

    body    becomes    if each lane got the numbers that were expected: body
                       else: body, with those moves going through shared memory

Afterwards the kernel is right under any layout, and fast under the expected one. A runtime that has run
`layout_probe` on its device says so by a specialization constant, and the driver then keeps only the first version.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import cache
from typing import TypeGuard

from pumice.runtime.dtypes import DType, f16, u32
from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Fragment, Space
from ...ir.expressions import Builtin, Shuffle
from ...ir.node import Node, Op
from ..describe.fragment_order import knows_fragment_layout, likely_patch
from ..describe.tile_shapes import matrix_unit
from .context import KernelContext

FragmentKind = tuple[Fragment | None, DType]
_SUBGROUPS_TO_KEEP_TEST = 4
_WAIT = st.Barrier(subgroup=True)


def guard_fragment_layout(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    target = context.target
    probed = _probed_kinds(target) if knows_fragment_layout(target) else []
    is_large = 0 < _SUBGROUPS_TO_KEEP_TEST * kernel.subgroup_size <= kernel.workgroup_size[0]
    if probed and is_large and not _branches_between_products(kernel.body):
        # Large attention without lazy rescaling keeps its own test, since NVIDIA's driver schedules it worse without.
        probed = [(kind, dtype) for kind, dtype in probed if kind and kind.use != "a"]
    return kernel.with_body(with_layout_test(kernel, "hidden_fragments" in target.quirks, probed))


def with_layout_test(kernel: st.KernelIR, always_fail: bool, probed: Container[FragmentKind] = ()) -> st.Body:
    if not any(map(_moves_registers, st.walk_statements(kernel.body))):
        return kernel.body
    fallback = _MovesThroughShared(kernel)
    body = fallback.body(kernel.body, lambda move: move.through_shared)
    if not (moves := [each for each in st.walk_statements(body) if _moves_registers(each)]):
        return body
    wrong = Buffer("layout.wrong", u32, Space.REGISTER, ix.ONE)
    kinds = dict.fromkeys((each.fragments.fragment, each.fragments.dtype) for each in moves)
    test = [statement for kind in kinds for statement in fallback.test(*kind, wrong)]
    # A layout belongs to a type of fragment, so every subgroup comes to the same verdict, and takes the same branch.
    verdict = build.load(wrong, ix.ZERO)
    for bit in range(kernel.subgroup_size.bit_length() - 1):
        other = st.Let(build.local("other", u32), Shuffle(verdict, 1 << bit))
        test += other, st.Store(wrong, ix.ZERO, (build.binary(Op.OR, verdict, other.var),))
    start = st.Store(wrong, ix.ZERO, (build.const(u32, always_fail),))
    agrees = build.binary(Op.EQ, verdict, build.const(u32, 0))
    if not all(kind in probed for kind in kinds):  # Both versions stay, and run fastest if they never join.
        return (start, *test, st.If(agrees, body, fallback.body(body)))
    unless_confirmed = st.If(ix.less(ix.hardware_id(Builtin.LAYOUT_CONFIRMED, 0, 2), 1), tuple(test))
    return _versioned(body, (start, unless_confirmed), agrees, fallback)


def layout_probe(target: Target) -> st.KernelIR | None:
    """A kernel of one subgroup that only tests layouts. Each lane writes zero if it got what was expected."""
    if not (kinds := _probed_kinds(target)):
        return None
    lanes = target.subgroup_size
    kernel = st.KernelIR("layout_probe", (lanes, 1, 1), (), subgroup_size=lanes)
    wrong, moves = Buffer("wrong", u32, Space.REGISTER, ix.ONE), _MovesThroughShared(kernel)
    failures, lane = Buffer("failures", u32, Space.GLOBAL, ix.const(lanes)), ix.hardware_id(Builtin.LANE, 0, lanes)
    tests = [statement for kind in kinds for statement in moves.test(*kind, wrong)]
    start, report = (
        st.Store(wrong, ix.ZERO, (build.const(u32, 0),)),
        st.Store(failures, lane, (build.load(wrong, ix.ZERO),)),
    )
    return kernel.with_body((start, *tests, report))


def _probed_kinds(target: Target) -> list[FragmentKind]:
    """The fragments that streamed products and attention move, in f16."""
    if (unit := matrix_unit(f16, f16, target)) is None:
        return []
    patch = likely_patch(unit, target.subgroup_size)
    return [
        (Fragment(unit.rows, unit.depth, "a", patch), f16),
        (Fragment(unit.depth, unit.columns, "b", patch), f16),
        (Fragment(unit.rows, unit.columns, "accumulator", patch), unit.accumulator),
    ]


def _branches_between_products(body: st.Body) -> bool:
    """Whether a loop both multiplies fragments and branches on its data, as one that rescales lazily does."""
    return any(
        any(isinstance(each, st.FragmentMultiply) for each in loop.body)
        and any(isinstance(each, st.If) and each.condition.is_opaque for each in loop.body)
        for loop in st.walk_statements(body)
        if isinstance(loop, st.For)
    )


def _versioned(body: st.Body, test: st.Body, agrees: Node, fallback: _MovesThroughShared) -> st.Body:
    """Copies only the statements from the first move to the last, so that both versions share a tile's epilogue."""
    moving = [n for n, each in enumerate(body) if any(map(_moves_registers, st.walk_statements((each,))))]
    first, end = moving[0], moving[-1] + 1
    if len(moving) == 1 and isinstance(branch := body[first], st.If) and not branch.otherwise:
        return (*body[:first], st.If(branch.condition, _versioned(branch.body, test, agrees, fallback)), *body[end:])
    if any(isinstance(each, st.Let) for each in body[first:end]):  # What follows may use its variable.
        end = len(body)
    # The test runs while the kernel's first loads are in flight, before anything waits for them.
    waits = (n for n, each in enumerate(body[:first]) if not _only_sets_registers(each))
    early, copied = next(waits, first), body[first:end]
    return (*body[:early], *test, *body[early:first], st.If(agrees, copied, fallback.body(copied)), *body[end:])


def _only_sets_registers(statement: st.Statement) -> bool:
    return all(
        isinstance(each, st.If | st.Let | st.FragmentFill)
        or (isinstance(each, st.Store) and each.buffer.space is Space.REGISTER)
        for each in st.walk_statements((statement,))
    )


def _moves_registers(statement: st.Statement) -> TypeGuard[st.FragmentMove]:
    return isinstance(statement, st.FragmentMove) and statement.buffer.space is Space.REGISTER


class _MovesThroughShared:
    def __init__(self, kernel: st.KernelIR) -> None:
        self._subgroups = kernel.workgroup_size[0] // kernel.subgroup_size
        self._subgroup = ix.hardware_id(Builtin.SUBGROUP, 0, self._subgroups)
        self._lane = ix.hardware_id(Builtin.LANE, 0, kernel.subgroup_size)
        self._staging: dict[tuple[DType, int], Buffer] = {}
        self._expected_positions = cache(self._positions_in_lane)

    def body(self, body: st.Body, applies: Callable[[st.FragmentMove], bool] = lambda _: True) -> st.Body:
        result: list[st.Statement] = []
        for each in body:
            if _moves_registers(each) and applies(each):
                result += self._move(each)
            else:
                result.append(st.map_bodies(each, lambda inner: self.body(inner, applies)))
        return tuple(result)

    def _move(self, move: st.FragmentMove) -> st.Body:
        kind, registers = move.fragments.fragment, move.buffer
        assert kind is not None
        size = kind.rows * kind.columns
        staging = Buffer("layout.staging", registers.dtype, Space.SHARED, ix.const(self._subgroups * size))
        staging, base = self._staging.setdefault((registers.dtype, size), staging), ix.mul(self._subgroup, size)
        is_transposed = kind.use == "b"
        stride = ix.const(kind.rows if is_transposed else kind.columns)
        whole = replace(move, buffer=staging, index=base, stride=stride, column_major=is_transposed)
        pairs = zip(move.held_positions(), [ix.add(base, at) for at in self._expected_positions(kind)])
        if move.store:
            copies = [st.Store(registers, own, (build.load(staging, at),)) for own, at in pairs]
            return (_WAIT, whole, _WAIT, *copies)
        copies = [st.Store(staging, at, (build.load(registers, own),)) for own, at in pairs]
        return (_WAIT, *copies, _WAIT, whole)

    def _positions_in_lane(self, kind: Fragment) -> list[Node]:
        assert kind.patch is not None
        (row_lanes, column_lanes, vector), (rows, columns) = kind.patch, kind.held
        row_lane, column_lane = ix.digits(self._lane, (row_lanes, column_lanes))
        places = [
            (ix.const(row), row_lane, ix.const(column // vector), column_lane, ix.const(column % vector))
            for row in range(rows)
            for column in range(columns)
        ]
        return [ix.linearised(place, (rows, row_lanes, columns // vector, column_lanes, vector)) for place in places]

    def test(self, kind: Fragment | None, dtype: DType, wrong: Buffer) -> st.Body:
        """Fills a fragment with each element's own position, and sets `wrong` if a lane gets others than expected."""
        sample = Buffer("layout.sample", dtype, Space.FRAGMENT, ix.ONE, fragment=kind)
        assert sample.fragment is not None
        numbers = [build.cast(sample.dtype, at) for at in self._expected_positions(sample.fragment)]
        seen = Buffer("layout.seen", sample.dtype, Space.REGISTER, ix.const(len(numbers)))
        move = st.FragmentMove(sample, ix.ZERO, seen, ix.ZERO, ix.const(sample.fragment.held[1]))
        pairs = list(zip(move.held_positions(), numbers))
        differs = build.any_of(build.binary(Op.NE, build.load(seen, own), number) for own, number in pairs)
        return (
            *[st.Store(seen, own, (number,)) for own, number in pairs],
            *self._move(move),
            replace(move, store=True),
            st.Store(wrong, ix.ZERO, (build.const(u32, 1),), differs),
        )
