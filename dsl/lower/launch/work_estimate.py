"""Estimates a dispatch's work, so that a runtime can split a long one before the driver's watchdog ends it."""

from __future__ import annotations

from pumice.runtime.format.program import INVOCATION_OPERATIONS, WORK_OPERATIONS

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Load, Space
from ...ir.node import Node, walk
from ...ir.statements import Body, For, If, KernelIR, operands

_TYPICAL_RAGGED_STEPS = 256


def dispatch_work(kernel: KernelIR) -> Node | None:
    """Dispatch.work, or None where counting invocations is enough."""
    each = _operations(kernel.body)
    if each.hi <= INVOCATION_OPERATIONS:
        return None
    work = ix.floordiv(ix.product((each, *kernel.workgroup_size, *kernel.grid)), WORK_OPERATIONS)
    return work if work.hi else None


def _operations(body: Body) -> Node:
    """The operations of one thread. A branch counts as its more costly side."""
    total, parts = 0, []
    for statement in body:
        if isinstance(statement, For):
            parts.append(ix.mul(_iterations(statement.extent), _operations(statement.body)))
        elif isinstance(statement, If):
            parts.append(ix.maximum(_operations(statement.body), _operations(statement.otherwise)))
        else:
            total += max(sum(map(_is_work, walk(operands(statement), lambda node: node.is_opaque))), 1)
    return ix.add(total, *parts)


def _is_work(node: Node) -> bool:
    return bool(node.args) and not (isinstance(node, Load) and node.buffer.space is Space.REGISTER)


def _iterations(extent: Node) -> Node:
    """A loop's extent as the first thread sees it, in the first iteration of the loops outside."""
    first = build.substitute(extent, {each: ix.ZERO for each in extent.free if _varies(each)})
    if first.is_host:
        return ix.maximum(first, 0)
    # Rows of data share its arrays between them, so they can't all be as long as their `max`.
    return ix.const(max(min(extent.hi, _TYPICAL_RAGGED_STEPS), 1)) if extent.is_opaque else ix.ONE


def _varies(symbol: object) -> bool:
    return isinstance(symbol, Node) and not symbol.is_host and not symbol.is_opaque
