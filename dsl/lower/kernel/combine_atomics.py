"""Combines a thread's neighbouring atomics where their addresses turn out to be equal, which saves traffic.

    atomic add(f[i], a)                atomic add(f[i], a) if i != j
    atomic add(f[j], b)       ->       atomic add(f[j], select(i == j, a + b, b))

The gradient of an interpolation is the usual case: the lower taps of one pixel mostly hit the points that the upper
taps of the next one do. Atomics may happen in any order, so this changes no result that was defined.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from pumice.runtime.dtypes import i32

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Space
from ...ir.node import Op
from .context import KernelContext

_FEWEST = 8  # A shorter run is a few unrelated steps that were unrolled, which seldom meet.
_WINDOW = 7  # Each is compared with so many later ones.


def combine_atomics(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    has_any = any(_scattered_to(each) for each in st.walk_statements(kernel.body))
    return kernel.with_body(_combined(kernel.body)) if has_any else kernel


def _scattered_to(statement: st.Statement) -> tuple[Buffer, Op] | None:
    if not isinstance(statement, st.Atomic) or statement.buffer.space is not Space.GLOBAL:
        return None
    return (statement.buffer, statement.op) if statement.index.is_opaque else None


def _combined(body: st.Body) -> st.Body:
    result: list[st.Statement] = []
    for key, group in groupby(body, _scattered_to):
        run = list(group)
        atomics = [each for each in run if isinstance(each, st.Atomic)]
        if key is not None and len(atomics) >= _FEWEST:
            result += _combined_run(atomics)
        else:
            result += [st.map_bodies(each, _combined) for each in run]
    return tuple(result)


def _combined_run(run: list[st.Atomic]) -> list[st.Statement]:
    """Each atomic passes its value on to the first later one that has its address.

    The values are evaluated first, since loads inside the new branches would wait for each other.
    """
    lets = [st.Let(build.local("term", each.value.dtype), each.value) for each in run]
    run = [replace(each, value=let.var) for each, let in zip(run, lets)]
    for position, each in enumerate(run):
        is_left = each.guard
        for later, other in enumerate(run[position + 1 : position + 1 + _WINDOW], position + 1):
            gap = ix.sub(each.index, other.index)
            if gap.lo <= 0 <= gap.hi:
                meets = build.all_of((build.binary(Op.EQ, build.cast(i32, gap), build.const(i32, 0)), other.guard))
                both = build.binary(each.op, each.value, other.value)
                run[later] = replace(other, value=build.select(build.all_of((is_left, meets)), both, other.value))
                is_left = build.all_of((is_left, build.invert(meets)))
        run[position] = replace(each, guard=is_left)
    sums = [st.Let(build.local("combined", each.value.dtype), each.value) for each in run]
    return [*lets, *sums, *[replace(each, value=let.var) for each, let in zip(run, sums)]]
