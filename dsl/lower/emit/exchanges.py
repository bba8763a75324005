"""Lane exchanges: turns each read of another thread's registers into statements, before the one that uses it.

    out[x] = shuffle(f[0], lane + 1) if x < N    becomes    other = shuffle(f[0], lane + 1)
                                                            out[x] = other if x < N

Every lane must take part, so the exchange leaves the guard behind. If the threads concerned aren't one subgroup, as on
a device with narrower ones or none, the value goes through shared memory instead.
"""

from __future__ import annotations

from pumice.runtime.dtypes import DType
from pumice.runtime.errors import ScheduleError

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Carried, Shuffle
from ...ir.node import Node
from ..describe.thread_groups import Workgroup


def expand_exchanges(body: st.Body, workgroup: Workgroup) -> st.Body:
    mailboxes: dict[DType, Buffer] = {}
    rank, lanes = workgroup.group.rank, workgroup.subgroup_size

    def exchange(shuffle: Shuffle, value: Node, source: Node) -> tuple[st.Body, Node]:
        result, width = build.local("other", value.dtype), shuffle.mask + 1
        if lanes and lanes % width == 0:
            return (st.Let(result, Shuffle(value, shuffle.mask, source)),), result
        size = ix.round_up(workgroup.group.size, width)
        mailbox = mailboxes.setdefault(value.dtype, Buffer("exchange", value.dtype, Space.SHARED, size))
        received = build.load(mailbox, ix.add(ix.mul(ix.floordiv(rank, width), width), source))
        return (st.Store(mailbox, rank, (value,)), st.Barrier(), st.Let(result, received), st.Barrier()), result

    def expanded(body: st.Body) -> st.Body:
        statements: list[st.Statement] = []

        def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
            if not isinstance(node, Shuffle) or len(args) == 1:
                return None
            if any(isinstance(item, Carried) for item in node.free):
                raise ScheduleError(
                    "a while_loop chooses which lane's registers to read, but lanes leave it at different steps; "
                    'give that Func store_in("shared")'
                )
            before, result = exchange(node, *args)
            statements.extend(before)
            return result

        for each in body:
            changed = st.map_operands(each, build.Rewriter(rule))
            statements.append(st.map_bodies(changed, expanded))
        return tuple(statements)

    return expanded(body)
