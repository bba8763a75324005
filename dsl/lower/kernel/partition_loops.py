"""Loop partitioning: gives each unrolled tile a second copy for the interior of the image, with no guards or clamps.

    unrolled i in 4:                                   if 0 < x and x + 4 < W:
        out[x + i] = a[clamp(x + i - 1)] if x + i < W      unrolled i in 4: out[x + i] = a[x + i - 1]
                                               ->      else:
                                                           the loop as it was

One test for the whole tile replaces a test at each of its points, and the interior copy is simple enough for
`vectorize.py` to merge its accesses. Only straight-line code is partitioned, so no branch ever surrounds a barrier.

The edge copy is slow, so it must be rare. In a feature map of 14 × 14, most tiles touch an edge. There, a guard that
holds or fails for whole vectors of channels is simply kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.bounds import Bounds, Interval
from ...ir.buffers import Load, Space
from ...ir.node import Node, Op, index_type, walk
from ...ir.prover import at_most, facts_of
from .context import KernelContext

# If a guarded store's value needs at least this many loads, it is computed outside the guard.
_MANY_LOADS = 3
# Guards on whole vectors are kept if one of them would send more than this share of the tiles to the edge copy.
_RARE_EDGE = 1 / 48


def partition_loops(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    return kernel.with_body(_partitioned(kernel.body))


def _partitioned(body: st.Body) -> st.Body:
    if len(body) == 1 and isinstance(body[0], st.Store | st.Atomic):
        plain, needed = _without_common_guard(body, {})
        return body if needed is ix.TRUE else (st.If(needed, plain),)
    result: list[st.Statement] = []
    for each in body:
        can_branch = unrolls_whole(each) and not _shuffles(each)
        result += _with_interior_copy(each) if can_branch else (st.map_bodies(each, _partitioned),)
    return tuple(result)


def _shuffles(statement: st.Statement) -> bool:
    """Lanes that shuffle must run together, and a test for the interior could send them down different branches."""
    return any(isinstance(s, st.Let) and s.value.op is Op.SHUFFLE for s in st.walk_statements((statement,)))


def unrolls_whole(statement: st.Statement) -> bool:
    """Whether this is an unrolled loop that will become straight-line code."""
    return isinstance(statement, st.For) and all(
        each.kind is not st.LoopKind.SERIAL
        if isinstance(each, st.For)
        else isinstance(each, st.Store | st.Atomic | st.Let)
        for each in st.walk_statements((statement,))
    )


def _with_interior_copy(tile: st.Statement) -> st.Body:
    loops = [each for each in st.walk_statements((tile,)) if isinstance(each, st.For)]
    ranges: dict[Node, Interval] = {loop.var: Interval.sized(0, loop.extent) for loop in loops}
    body, needed = _without_common_guard((tile,), ranges)
    wanted = _wanted_conditions(body, ranges)
    if kept := _common_edges(wanted, loops, ranges):
        body = _computed_before_guards(body)
    fast, inside = _assume_interior(body, ranges, wanted - kept)
    fast, aligned = _assume_aligned(fast, loops)
    test = build.all_of((inside, aligned))
    if test is not ix.TRUE and not kept:
        body = _computed_before_guards(body)
    if test is not ix.FALSE:
        body = fast if test is ix.TRUE else (st.If(test, fast, body),)
    return body if needed is ix.TRUE else (st.If(needed, body),)


def _computed_before_guards(body: st.Body) -> st.Body:
    """Moves the values of guarded stores out of their guards.

    Otherwise each of a stencil's points would be computed in a branch of its own, sharing no loads with the others.
    """
    result: list[st.Statement] = []
    for each in body:
        if isinstance(each, st.Store) and each.guard is not ix.TRUE and _loads_from_memory(each) >= _MANY_LOADS:
            lets = [st.Let(build.local("edge", value.dtype), value) for value in each.values]
            result += [*lets, replace(each, values=tuple(let.var for let in lets))]
        else:
            result.append(st.map_bodies(each, _computed_before_guards))
    return tuple(result)


def _loads_from_memory(store: st.Store) -> int:
    nodes = walk(store.values, lambda node: node.is_opaque)
    return sum(isinstance(node, Load) and node.buffer.space is not Space.REGISTER for node in nodes)


def _without_common_guard(body: st.Body, ranges: Mapping[Node, Interval]) -> tuple[st.Body, Node]:
    """A guard on all of a tile's stores can skip the whole tile, and often implies the guards of its loads."""
    guards = [
        build.conjuncts(each.guard) for each in st.walk_statements(body) if isinstance(each, st.Store | st.Atomic)
    ]
    common = [
        part
        for part in (guards[0] if guards else ())
        if not part.is_opaque and ranges.keys().isdisjoint(part.free) and all(part in others for others in guards)
    ]
    if not common:
        return body, ix.TRUE
    needed = build.all_of(common)
    facts, symbols = facts_of(needed), needed.free
    loads = [node for node in walk(st.expressions(body), lambda node: node.is_opaque) if isinstance(node, Load)]
    implied = [
        part
        for part in {part for guard in {load.guard for load in loads} for part in build.conjuncts(guard)}
        if part.op is Op.NONNEGATIVE and not symbols.isdisjoint(part.free) and at_most(0, part.args[0], facts)
    ]
    return st.map_expressions(body, build.substitution(dict.fromkeys((*common, *implied), ix.TRUE))), needed


def _common_edges(conditions: set[Node], loops: list[st.For], ranges: Mapping[Node, Interval]) -> set[Node]:
    """All of these conditions, if none differs between a vector's lanes and one fails in many tiles. Otherwise none."""
    lanes, bounds = {loop.var for loop in loops if loop.kind is st.LoopKind.VECTORIZED}, Bounds(ranges)
    margins = [condition.args[0] for condition in conditions]
    if not lanes or any(not lanes.isdisjoint(margin.free) for margin in margins):
        return set()

    def fails_often(margin: Node) -> bool:
        if margin.is_opaque or not bounds.varies(margin) or any(symbol.is_host for symbol in margin.free):
            return False
        test = ix.nonnegative(bounds(margin).lo)
        worst = test.args[0] if test.op is Op.NONNEGATIVE else ix.ZERO
        return -worst.lo > _RARE_EDGE * (worst.hi - worst.lo + 1)

    return conditions if any(map(fails_often, margins)) else set()


def _assume_interior(body: st.Body, ranges: Mapping[Node, Interval], wanted: set[Node]) -> tuple[st.Body, Node]:
    """The tile without its guards and clamps, and the condition under which that is right."""
    bounds, tests = Bounds(ranges), []

    def assume(margin: Node) -> bool:
        """Assumes that `margin` is nonnegative all over the tile, if it usually is.

        It usually is if at least three quarters of its range is nonnegative, or if it grows with a size.
        """
        if margin.is_opaque or not bounds.varies(margin):
            return False
        worst = bounds(margin).lo
        usual = worst.hi >= -3 * worst.lo or (worst.hi >= 0 and any(symbol.is_host for symbol in worst.free))
        if usual:
            tests.append(ix.nonnegative(worst))
        return usual

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node in wanted:
            return ix.TRUE if assume(args[0]) else None
        if node.dtype is index_type and node.op in (Op.MIN, Op.MAX) and args[0].is_host != args[1].is_host:
            limit, moving = args if args[0].is_host else args[::-1]
            larger, smaller = (limit, moving) if node.op is Op.MIN else (moving, limit)
            margin = ix.sub(larger, smaller)
            # Both sides fit 32 bits, but a difference that went below them would wrap round and pass the test.
            cannot_wrap = margin.lo >= index_type.min or larger.lo >= -1 or smaller.hi <= 0
            return moving if cannot_wrap and assume(margin) else None
        return None

    fast = st.map_expressions(body, build.Rewriter(rule, frozenset(ranges)))
    return fast, build.all_of(tests)


def _wanted_conditions(body: st.Body, ranges: Mapping[Node, Interval]) -> set[Node]:
    """The guards of accesses and the tests of boundaries, less any that exclude each other, as in a concatenation."""
    conditions = [each.guard for each in st.walk_statements(body) if isinstance(each, st.Store | st.Atomic)]
    for node in walk(st.expressions(body), lambda node: not ranges.keys().isdisjoint(node.free)):
        if isinstance(node, Load):
            conditions.append(node.guard)
        elif node.op is Op.SELECT and node.dtype is index_type:
            conditions.append(node.args[0])
    wanted = {part for condition in set(conditions) for part in build.conjuncts(condition) if part.op is Op.NONNEGATIVE}
    tightest: dict[Node, int] = {}
    for part in wanted:
        varying, slack = ix.split_constant(part.args[0])
        tightest[varying] = min(slack, tightest.get(varying, slack))

    def is_excluded(part: Node) -> bool:
        varying, slack = ix.split_constant(part.args[0])
        return slack + tightest.get(ix.mul(varying, -1), -slack) < 0

    return {part for part in wanted if not is_excluded(part)}


def _assume_aligned(body: st.Body, loops: list[st.For]) -> tuple[st.Body, Node]:
    """The tile, simplified for rows that are a whole number of vectors long, and the condition for that.

    `a[W*y + 4*x + lane]` is aligned only if W is a multiple of 4. Replacing W by `4 * (W // 4)` makes that visible.
    """
    vectors = [loop for loop in loops if loop.kind is st.LoopKind.VECTORIZED]
    if not vectors:
        return body, ix.TRUE
    accesses = [(node.buffer, node.index) for node in walk(st.expressions(body)) if isinstance(node, Load)]
    accesses += [(each.buffer, each.index) for each in st.walk_statements(body) if isinstance(each, st.Store)]
    unrolled, multiples = {loop.var for loop in loops}, dict[Node, int]()
    for buffer, index in accesses:
        terms = ix.split_terms(index)[0]
        lanes = [int(loop.extent) for loop in vectors if terms.get(loop.var) == 1]
        if buffer.space is not Space.GLOBAL or not lanes:
            continue
        width = min(lanes[0] & -lanes[0], CHUNK_BYTES // buffer.dtype.itemsize)
        strays = [atom for atom, weight in terms.items() if weight % width and atom not in unrolled]
        sizes = Counter(factor for atom in strays for factor in dict.fromkeys(ix.factors(atom)) if factor.is_host)
        size = next((factor for factor, count in sizes.items() if count == len(strays)), None)
        if size is not None:
            multiples[size] = max(width, multiples.get(size, 1))
    if not multiples:
        return body, ix.TRUE
    whole = build.substitution({size: ix.mul(ix.floordiv(size, n), n) for size, n in multiples.items()})
    return st.map_expressions(body, whole), build.all_of(ix.less(ix.mod(size, n), 1) for size, n in multiples.items())
