"""Load hoisting, for `load_early`: issues loads from device memory well before their values are needed.

Drivers move no load across a barrier, so a kernel would wait for memory once before it and once after:

    norm = ...; barrier; sum += weights[t] * ...    becomes    w = weights[t]; norm = ...; barrier; sum += w * ...

Nor do they move one into an earlier iteration of a loop, so the outermost loops are software pipelined:

    for i: use(weights[i])    becomes    w = weights[0]; for i: next = weights[i + 1]; use(w); w = next

Only loads of memory that the kernel doesn't write can move. The SPIR-V writer evaluates each node once, so a Let
suffices to move an expression.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import dropwhile

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Load, Space
from ...ir.expressions import Local
from ...ir.node import Node, walk
from .context import KernelContext

_SHARE_OF_REGISTERS = 3  # The values may take one in so many.


def issue_loads_early(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    if not kernel.loads_early:
        return kernel
    written = set(map(st.written_buffer, st.walk_statements(kernel.body)))
    registers = context.target.model.registers(kernel.subgroup_size) // _SHARE_OF_REGISTERS

    def movable_loads(statements: Iterable[st.Statement], variables: set[Local]) -> list[Load]:
        """Those that use just these variables, as far as the registers hold them."""
        found, room = [], registers
        for node in walk(_own_operands(statements), lambda node: node.is_opaque):
            if isinstance(node, Load) and {item for item in node.free if isinstance(item, Local)} == variables:
                reads = [item for item in node.free if isinstance(item, Buffer)]
                if all(buffer.space is Space.GLOBAL and buffer not in written for buffer in reads):
                    room -= -(-node.lanes * node.dtype.itemsize // 4)
                    if room < 0:
                        break
                    found.append(node)
        return found

    body: list[st.Statement] = []
    for each in kernel.body:
        if isinstance(each, st.For) and each.extent.lo > 1 and not _has(each, st.Break):
            body += _pipelined(each, movable_loads(each.body, {each.var}))
        else:
            body.append(each)
    later = dropwhile(lambda each: not isinstance(each, st.Barrier), body)
    early = movable_loads(later, set())
    return kernel.with_body((*map(_evaluated, early), *body))


def _own_operands(statements: Iterable[st.Statement]) -> list[Node]:
    """Nested bodies are left out, since their loads may be out of bounds where they don't run."""
    return [root for each in statements for root in st.operands(each)]


def _has(loop: st.For, kind: type[st.Statement]) -> bool:
    return any(isinstance(each, kind) for each in st.walk_statements(loop.body))


def _lanes(node: Node) -> tuple[Node, ...]:
    count = node.lanes if isinstance(node, Load) else 1
    return tuple(build.lane(node, n) for n in range(count)) if count > 1 else (node,)


def _evaluated(node: Node) -> st.Let:
    return st.Let(build.local("early", node.dtype), _lanes(node)[0])


def _pipelined(loop: st.For, loads: Sequence[Load]) -> st.Body:
    """The last iteration loads its own values again, which costs less than a branch."""
    current, following = ([_registers_for(load) for load in loads] for _ in range(2))
    step = ix.minimum(ix.add(loop.var, 1), ix.sub(loop.extent, 1))
    first, ahead = (build.substitution({loop.var: each}) for each in (ix.ZERO, step))
    body = st.map_expressions(loop.body, build.substitution(dict(zip(loads, current))))
    body = (*_assigned(following, map(ahead, loads)), *body, *_assigned(current, following))
    return (*_assigned(current, map(first, loads)), *_invariants(loop), replace(loop, body=body))


def _registers_for(load: Load) -> Load:
    """A read of new registers that can hold the load's values."""
    registers = Buffer(
        f"{load.buffer.name}.held", load.dtype, Space.REGISTER, ix.const(load.lanes), packed=load.lanes > 1
    )
    return Load(registers, ix.ZERO, ix.TRUE, load.lanes)


def _assigned(targets: Sequence[Load], values: Iterable[Node]) -> st.Body:
    """A load whose guard has turned out false is a single zero, which then fills all the lanes."""
    return tuple(
        st.Store(target.buffer, ix.ZERO, _lanes(value) if isinstance(value, Load) else (value,) * target.lanes)
        for target, value in zip(targets, values)
    )


def _invariants(loop: st.For) -> list[st.Let]:
    """Loop-invariant code motion: what every iteration would compute from the same data is computed before them."""
    if _has(loop, st.Barrier):
        return []
    statements = list(st.walk_statements((loop,)))
    variables = {each.var for each in statements if isinstance(each, st.For | st.Let)}
    written = set(map(st.written_buffer, statements))

    def varies(node: Node) -> bool:
        return not node.free.isdisjoint(variables) or not node.free.isdisjoint(written)

    users = filter(varies, walk(_own_operands(loop.body), varies))
    operands = dict.fromkeys(arg for node in users for arg in node.args)
    return [_evaluated(each) for each in operands if each.is_opaque and not varies(each)]
