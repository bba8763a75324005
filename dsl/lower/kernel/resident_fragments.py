"""Register promotion for fragments: keeps them whole across a long loop, where each iteration would assemble them.

                                              Q <- queries; acc <- state
    for step:                                 for step:
        Q <- queries                              acc -> state
        S += Q @ K                                S += Q @ K
        acc <- state * rescale    becomes         acc <- state * rescale
        acc += P @ V                              acc += P @ V
        acc -> state                          acc -> state

Here `<-` assembles a fragment from a lane's registers, and `->` takes it apart. Neither should need an instruction.
But a matrix instruction needs its operands in neighbouring registers. A driver that sees only separate values at the
top of a loop may put them anywhere, and then copy them together in every iteration. So a fragment that never changes is
loaded before the loop, and one that holds a fold's state is what the loop carries.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Load, Space
from ...ir.node import Node, Op
from .context import KernelContext

Place = tuple[Buffer, Node]  # One register, or one fragment of an array of them.
_FEWEST_STEPS = 12  # In a shorter loop, the code before it costs more than it saves.


def keep_fragments_resident(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    return kernel.with_body(_promoted(kernel.body)) if context.target.model.reassembles_fragments else kernel


def _promoted(body: st.Body) -> st.Body:
    result: list[st.Statement] = []
    for each in body:
        if isinstance(each, st.For) and _pays(each):
            loads, each = _hoist_invariant_fragments(each)
            result += (*loads, *_carry_fragments(each))
        else:
            result.append(st.map_bodies(each, _promoted))
    return tuple(result)


def _pays(loop: st.For) -> bool:
    """Whether it is a long loop that never branches around fragments.

    A subgroup with only one row of fragments is faster without this pass.
    """
    has_tall_products = any(isinstance(each, st.FragmentMultiply) and int(each.a.size) > 1 for each in loop.body)
    is_plain = not any(isinstance(each, st.For | st.Break | st.FragmentAdd) for each in loop.body) and all(
        isinstance(inner, st.Store) and inner.buffer.space is Space.REGISTER
        for each in loop.body
        if isinstance(each, st.If)
        for inner in (*each.body, *each.otherwise)
    )
    return has_tall_products and is_plain and loop.extent.hi >= _FEWEST_STEPS


def _copied_register(statement: st.Statement) -> Place | None:
    """The register that this statement copies to another, if that is all that it does."""
    match statement:
        case st.Store(values=[Load() as value]) if statement.guard is value.guard is ix.TRUE:
            are_registers = statement.buffer.space is value.buffer.space is Space.REGISTER
            return (value.buffer, value.index) if are_registers and value.index.op is Op.CONST else None
    return None


def _forget_written(known: dict[Place, Any], statement: st.Statement) -> None:
    """Removes the registers that this statement may overwrite."""
    if isinstance(statement, st.If):
        for each in (*statement.body, *statement.otherwise):
            _forget_written(known, each)
    elif isinstance(statement, st.Store) and statement.index.op is Op.CONST:
        known.pop((statement.buffer, statement.index), None)
    elif isinstance(statement, st.FragmentMove) and statement.store and statement.buffer.space is Space.REGISTER:
        for position in statement.held_positions():
            known.pop((statement.buffer, position), None)
    elif written := st.written_buffer(statement):
        for place in [place for place in known if place[0] is written]:
            del known[place]


def _hoist_invariant_fragments(loop: st.For) -> tuple[st.Body, st.For]:
    """Each left operand that is made of registers which the loop leaves alone gets a fragment of its own.

    It is loaded through shared memory, since only a whole fragment's load makes the driver keep its elements together.
    """
    written = set(map(st.written_buffer, st.walk_statements(loop.body)))
    invariant: dict[Place, Place] = {}  # For each register that holds a copy of an unchanging one, its source.
    resident: dict[Place, Buffer] = {}
    before: list[st.Statement] = []
    body: list[st.Statement] = []
    for each in loop.body:
        _forget_written(invariant, each)
        if isinstance(each, st.Store) and (source := _copied_register(each)) and source[0] not in written:
            invariant[each.buffer, each.index] = source
        elif isinstance(each, st.FragmentMultiply) and (own := resident.get((each.a, each.slots[1]))):
            each = replace(each, a=own, slots=(each.slots[0], ix.ZERO, each.slots[2]))
        elif isinstance(each, st.FragmentMove) and not each.store:
            resident.pop((each.fragments, each.slot), None)
            kind = each.fragments.fragment
            held = each.held_positions() if kind and kind.use == "a" and each.buffer.space is Space.REGISTER else []
            if held and all((each.buffer, at) in invariant for at in held):
                own = resident[each.fragments, each.slot] = replace(each.fragments, size=ix.ONE)
                before += [st.Store(each.buffer, at, (build.load(*invariant[each.buffer, at]),)) for at in held]
                before.append(replace(each, fragments=own, slot=ix.ZERO, through_shared=True))
                continue
        body.append(each)
    return tuple(before), replace(loop, body=tuple(body))


def _carry_fragments(loop: st.For) -> st.Body:
    """Where a step ends by copying a fragment into the state, the next step and the loop's end repeat that copy.

    The first copy stays, but is now dead, so the driver removes it.
    """
    origin = _elements_of_fragments(loop.body)
    carried = {buffer for buffer in {buffer for buffer, _ in origin} if _is_read_first(buffer, loop.body)}
    state = {element: place for place, element in origin.items() if place[0] in carried}
    before: list[st.Statement] = []
    resume: list[st.Statement] = []
    for move in dict.fromkeys(move for move, _ in state):
        pairs = [((move.buffer, at), state[move, at]) for at in move.held_positions() if (move, at) in state]
        if len(pairs) == len(move.held_positions()) and _is_free_between_steps(move, loop.body):
            before += (*[st.Store(*own, (build.load(*kept),)) for own, kept in pairs], replace(move, store=False))
            resume += (move, *[st.Store(*kept, (build.load(*own),)) for own, kept in pairs])
    return (*before, replace(loop, body=(*resume, *loop.body)), *resume)


def _elements_of_fragments(body: st.Body) -> dict[Place, tuple[st.FragmentMove, Node]]:
    """For each register that ends up with an element of a fragment, the move that took it out and where it went."""
    origin: dict[Place, tuple[st.FragmentMove, Node]] = {}
    for each in body:
        element = origin.get(copied) if (copied := _copied_register(each)) else None
        _forget_written(origin, each)
        if isinstance(each, st.Store) and element:
            origin[each.buffer, each.index] = element
        elif isinstance(each, st.FragmentMove) and each.store and each.buffer.space is Space.REGISTER:
            origin |= {(each.buffer, at): (each, at) for at in each.held_positions()}
    return origin


def _is_read_first(buffer: Buffer, body: st.Body) -> bool:
    statements = st.walk_statements(body)
    first = next(each for each in statements if buffer in st.read_buffers(each) or buffer is st.written_buffer(each))
    return buffer in st.read_buffers(first)


def _is_free_between_steps(move: st.FragmentMove, body: st.Body) -> bool:
    """Whether a step begins by loading this fragment afresh, and leaves it alone after the move."""

    def uses_it(each: st.Statement) -> bool:
        if isinstance(each, st.FragmentMultiply):
            return (each.accumulator, each.slots[0]) == place
        return isinstance(each, st.FragmentMove | st.FragmentFill) and (each.fragments, each.slot) == place

    place = move.fragments, move.slot
    first, last = next(filter(uses_it, body)), next(filter(uses_it, reversed(body)))
    return isinstance(first, st.FragmentMove) and not first.store and last is move
