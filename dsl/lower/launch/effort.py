"""Estimates a dispatch's work, so that a runtime can cut a long one short of the driver's watchdog."""

from __future__ import annotations

from collections.abc import Sequence

from pumice.runtime.format.program import INVOCATION_OPERATIONS, WORK_OPERATIONS

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, walk
from ...ir.statements import Body, For, If, KernelIR, Space, operands


def dispatch_work(kernel: KernelIR, grid: Sequence[Node]) -> Node | None:
    """Dispatch.work, or None where counting invocations is enough."""
    each = _operations(kernel.body)
    if each.hi <= INVOCATION_OPERATIONS:
        return None
    work = ix.floordiv(ix.product((each, *kernel.workgroup_size, *grid)), WORK_OPERATIONS)
    return work if work.hi else None


def _operations(body: Body) -> Node:
    """Those of one invocation. A branch costs as much as its dearer side."""
    total, parts = 0, []
    for statement in body:
        if isinstance(statement, For):
            parts.append(ix.mul(_turns(statement.extent), _operations(statement.body)))
        elif isinstance(statement, If):
            parts.append(ix.maximum(_operations(statement.body), _operations(statement.otherwise)))
        else:
            total += max(sum(map(_is_work, walk(operands(statement), lambda node: node.is_opaque))), 1)
    return ix.add(total, *parts)


def _is_work(node: Node) -> bool:
    return bool(node.args) and not (node.op is Op.LOAD and node.value[0].space is Space.REGISTER)


def _turns(extent: Node) -> Node:
    """As the first invocation sees it, in the first turn of the loops outside."""
    first = build.substitute(extent, {each: ix.ZERO for each in extent.free if _varies(each)})
    return ix.maximum(first, 0) if first.is_host else ix.ONE


def _varies(symbol: object) -> bool:
    return isinstance(symbol, Node) and not symbol.is_host and not symbol.is_opaque
