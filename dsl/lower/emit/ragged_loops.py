"""Loop trimming for ragged RVars: ends each of their loops at the real extent, and not at `max`.

    for ko in M // 4: for ki in 4: f[y] += a[...] if 4*ko + ki < trip_count(n[y])

    becomes    for ko in min(M // 4, (n[y] + 3) // 4): ...

The condition stays, so a loop only loses iterations that would have done nothing. Each test of it would be a branch,
which keeps the loads of unrolled steps from overlapping. So steps that add to registers are predicated instead, and any
others get a second copy without the test, for when they are all inside the extent.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from functools import partial

from pumice.runtime.dtypes import i32
from pumice.runtime.format.program import MAX_EXTENT

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Load, Space
from ...ir.expressions import Builtin, HardwareId, Shuffle
from ...ir.node import Node, Op, index_type, walk
from ...ir.statements import (
    Atomic,
    Barrier,
    Body,
    If,
    Statement,
    Store,
    expressions,
    map_bodies,
    map_expressions,
    walk_statements,
)
from ..analysis.algorithm import Function, ragged_bounds
from ..analysis.recurrences import is_speculable
from ..describe.description import KernelLoop, StageInstance
from ..kernel.partition_loops import unrolls_whole
from ..plan.errors import schedule_error
from ..plan.loops import Role
from .access import Iteration


def trimmed_extents(at: Iteration, computed_at: dict[KernelLoop, list[Function]]) -> dict[KernelLoop, Node]:
    """For each serial loop of a ragged RVar, how many of its iterations can have any effect."""
    found: dict[KernelLoop, Node] = {}
    for counter, count in ragged_bounds(at.instance.nest.stage):
        position = build.substitute(counter, at.instance.coordinates)
        for loop, stride, offset in _stepping_loops(at.instance, position):
            _require_known_before(at.instance, loop, count, computed_at)
            steps = ix.clamp(build.cast(index_type, at.lower(count)), 0, MAX_EXTENT)
            needed = ix.ceildiv(ix.maximum(ix.sub(steps, offset), 0), stride)
            found[loop] = ix.minimum(found.get(loop, loop.extent), needed)
    return found


def without_branches(at: Iteration, loop: KernelLoop, body: Body) -> Body:
    """`body` is that of a trimmed loop."""
    instance = at.instance
    inner = instance.loops[instance.loops.index(loop) + 1 :]
    if not all(map(unrolls_whole, body)) or any(each.role is Role.SERIAL and each.repeats for each in inner):
        return body
    last = build.substitution({each.var: ix.sub(each.extent, 1) for each in inner if each.repeats})
    tests: dict[Node, Node] = {}
    for counter, count in ragged_bounds(instance.nest.stage):
        position, limit = build.substitute(counter, instance.coordinates), at.lower(count)
        if loop.var in position.free and last(position) is not position:
            test = partial(build.binary, Op.LT, b=limit)
            tests[test(build.cast(i32, at.lower(counter)))] = test(build.cast(i32, at.lower(last(position))))
    if not tests:
        return body
    writes = [each for each in walk_statements(body) if isinstance(each, Store | Atomic)]
    if is_speculable(expressions(body)) and all(each.buffer.space is Space.REGISTER for each in writes):
        return _predicated(body, build.all_of(tests), {each.var for each in (loop, *inner)})
    interior = map_expressions(body, build.substitution(dict.fromkeys(tests, ix.TRUE)))
    return (If(build.all_of(tests.values()), interior, body),)


def _predicated(body: Body, is_inside: Node, steps: Set[Node]) -> Body:
    """Every step is computed and only some are kept. The others read a buffer's first element, which stays cached."""
    tested = set(walk((is_inside,)))

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Load) or node.buffer.space is not Space.GLOBAL or steps.isdisjoint(node.free):
            return None
        return node if node in tested else build.load(node.buffer, args[0], build.all_of((args[1], is_inside)))

    def kept(statement: Statement) -> Statement:
        if not isinstance(statement, Store):
            return map_bodies(statement, lambda inner: tuple(map(kept, inner)))
        (value,), registers, slot = statement.values, statement.buffer, statement.index
        exists = build.all_of((ix.nonnegative(slot), ix.less(slot, registers.size)))  # A tail's slots may not.
        return Store(
            registers, slot, (build.select(statement.guard, value, build.load(registers, slot, exists)),), exists
        )

    return tuple(map(kept, map_expressions(body, build.Rewriter(rule))))


def _stepping_loops(instance: StageInstance, position: Node) -> Iterator[tuple[KernelLoop, int, Node]]:
    """The serial loops that move `position`, each with its stride and the least position at its first iteration."""
    # After an rfactor, a pure loop moves it. If that loop also stores the initial values, no iteration can be skipped.
    always_stores = instance.nest.initial is not None or instance.nest.epilogue is not None
    for number, loop in enumerate(instance.loops):
        if always_stores and not loop.reduction:
            continue
        if loop.role is Role.SERIAL and loop.repeats and loop.var in position.free:
            stride = ix.coefficient_of(position, loop.var)
            if not stride or stride < 0:
                problem = f"{loop.name} mixes an RVar whose extent depends on data with another, so it can't end early"
                raise schedule_error(None, problem, instance.nest, ["split that RVar, but don't fuse it"])
            # Leaving out the threads' own offsets makes them all agree, at the price of one idle iteration for some.
            later = {each.var for each in (*instance.loops[number:], *instance.threads)}
            terms, constant = ix.split_terms(position)
            least = [(atom if later.isdisjoint(atom.free) else atom.lo, weight) for atom, weight in terms.items()]
            yield loop, stride, ix.linear(least, constant)


def _require_known_before(
    instance: StageInstance, loop: KernelLoop, count: Node, computed_at: dict[KernelLoop, list[Function]]
) -> None:
    used = build.substitute(count, instance.coordinates).free
    for inner in instance.loops[instance.loops.index(loop) :]:
        late = [each.name for each in computed_at.get(inner, ()) if each in used]
        if late or (inner.repeats and inner.var in used):
            problem = f"the extent of {loop.name} depends on {late[0] if late else inner.name}, which is inside it"
            fix = f"compute {late[0]} outside {loop.name}" if late else f"reorder({inner.name}, {loop.name})"
            raise schedule_error(None, problem, instance.nest, [fix])


def require_no_divergent_barrier(instance: StageInstance, loop: KernelLoop, extent: Node, body: Body) -> None:
    """Threads that wait for each other inside a loop must all take the same number of its iterations."""
    shuffles = any(isinstance(node, Shuffle) for node in walk(expressions(body), lambda node: node.is_opaque))
    meets = shuffles or any(isinstance(each, Barrier) for each in walk_statements(body))
    if meets and not _is_uniform(extent.free):
        problem = (
            f"the extent of {loop.name} depends on data and differs between the threads of a workgroup, "
            "but they must all meet at a barrier inside it"
        )
        choices = [f"compute what they share outside {loop.name}", "bind the Vars that the extent uses to gpu_blocks"]
        raise schedule_error(None, problem, instance.nest, choices)


def _is_uniform(free: Iterable[object]) -> bool:
    """Whether a value with these dependences is the same in all the threads of a workgroup."""
    return not any(
        (isinstance(each, HardwareId) and each.kind is not Builtin.WORKGROUP)
        or (isinstance(each, Buffer) and each.space is Space.REGISTER)
        for each in free
    )
