"""Instruction scheduling for register pressure: computes a value as soon as that lets an older one die.

    out[0] = (a + b) + (c + d)                      s = a + b; t = a - b
    out[1] = (a - b) + (c - d)        becomes       u = c + d; v = c - d
    ...                                             out[0] = s + u; out[1] = t + v

The SPIR-V writer evaluates one statement after another, so on the left `a` and `b` stay alive beside their sum. A large
butterfly then needs twice its points in registers, and Intel's and Apple's drivers spill rather than reorder it.

The writer evaluates each node once, so a Let suffices to move it. Only float arithmetic moves, which is harmless
anywhere. Code that fits the registers as it stands is left to the driver.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from ...ir import build
from ...ir import statements as st
from ...ir.node import Node, Op, walk
from .context import KernelContext

_ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG})
_FEWEST_STORES = 16  # Fewer can't have many values in common.
_SHARE_FOR_VALUES = 0.75  # Addresses take the rest of the registers.

Step = Node | st.Statement


def reduce_register_pressure(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    room = context.target.model.registers(kernel.subgroup_size) * _SHARE_FOR_VALUES

    def reordered(body: st.Body) -> st.Body:
        result: list[st.Statement] = []
        for is_store, group in groupby(body, lambda each: isinstance(each, st.Store)):
            run = list(group)
            if is_store and len(run) >= _FEWEST_STORES and (written := _peak(list(_as_written(run)))) > room:
                steps = list(_eagerly(run))
                run = list(_as_statements(steps)) if _peak(steps) < written * _SHARE_FOR_VALUES else run
            result += [st.map_bodies(each, reordered) for each in run]
        return tuple(result)

    return kernel.with_body(reordered(kernel.body))


def _is_arithmetic(node: Node) -> bool:
    return node.op in _ARITHMETIC and node.dtype.is_float


def _operands(step: Step) -> set[Node]:
    """The floats that a step takes from registers."""
    operands = step.args if isinstance(step, Node) else st.operands(step)
    return {each for each in operands if each.dtype.is_float and each.op is not Op.CONST}


def _as_written(stores: Sequence[st.Statement]) -> Iterator[Step]:
    """Each store, after those of its floats that no earlier one needed."""
    seen: set[Node] = set()
    for store in stores:
        fresh = list(walk(st.operands(store), lambda node: node.dtype.is_float and node not in seen))
        seen.update(fresh)
        yield from (node for node in fresh if node.op is not Op.CONST)
        yield store


def _eagerly(stores: Sequence[st.Statement]) -> Iterator[Step]:
    """The same steps, with arithmetic brought forward to where it is ready and is the last use of some operand."""
    steps, done = list(_as_written(stores)), set[Step]()
    users: defaultdict[Node, list[Step]] = defaultdict(list)
    for step in steps:
        for operand in _operands(step):
            users[operand].append(step)

    def frees_a_register(step: Step) -> bool:
        is_ready = isinstance(step, Node) and _is_arithmetic(step) and _operands(step) <= done
        return is_ready and any(users[operand] == [step] for operand in _operands(step))

    for first in steps:
        ready = [first]
        while ready:
            if (step := ready.pop()) in done:
                continue
            done.add(step)
            yield step
            touched = [each for each in (step.args if isinstance(step, Node) else ()) if each in _operands(step)]
            for operand in _operands(step):
                users[operand].remove(step)
            for value in (*touched, *([step] if isinstance(step, Node) else [])):
                ready += filter(frees_a_register, users[value])


def _peak(steps: Sequence[Step]) -> int:
    """The most values that are alive at once."""
    last_use = {operand: position for position, step in enumerate(steps) for operand in _operands(step)}
    changes = [int(isinstance(step, Node)) for step in steps]
    for position in last_use.values():
        changes[position] -= 1
    return max(accumulate(changes))


def _as_statements(steps: Sequence[Step]) -> Iterator[st.Statement]:
    for step in steps:
        if not isinstance(step, Node):
            yield step
        elif _is_arithmetic(step):
            yield st.Let(build.local("sooner", step.dtype), step)
