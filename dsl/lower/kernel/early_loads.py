"""Load hoisting, for `load_early`: issues at the start of a kernel the loads that would otherwise follow a barrier.

    norm = ...; barrier; sum += weights[t] * ...    becomes    w = weights[t]; norm = ...; barrier; sum += w * ...

Drivers move no load across a barrier, so the kernel would wait for memory once before it and once after. Only loads of
memory that the kernel doesn't write can move. The SPIR-V writer evaluates each node once, so a Let suffices.
"""

from __future__ import annotations

from itertools import dropwhile

from ...ir import build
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
    later = dropwhile(lambda each: not isinstance(each, st.Barrier), kernel.body)
    room = context.target.model.registers(kernel.subgroup_size) // _SHARE_OF_REGISTERS

    def can_move(load: Node) -> bool:
        reads = [item for item in load.free if isinstance(item, Buffer)]
        is_fixed = all(buffer.space is Space.GLOBAL and buffer not in written for buffer in reads)
        return is_fixed and not any(isinstance(item, Local) for item in load.free)

    early = []
    for node in walk([root for each in later for root in st.operands(each)], lambda node: node.is_opaque):
        if isinstance(node, Load) and can_move(node):
            room -= -(-node.lanes * node.dtype.itemsize // 4)
            if room < 0:
                break
            early.append(st.Let(build.local("early", node.dtype), build.lane(node, 0) if node.lanes > 1 else node))
    return kernel.with_body((*early, *kernel.body))
