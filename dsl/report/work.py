"""How much a kernel computes and moves at given sizes: its place on a roofline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from ..ir.node import Node, Op, index_type, walk
from ..ir.statements import buffers_used
from ..lower.nests.instance import Instance
from ..lower.plan.loops import THREAD_ROLES
from ..lower.plan.model import edge_calls
from .outline import Outline

_FREE = (Op.CALL, Op.CAST, Op.BITCAST)


class Work(NamedTuple):
    """`operations` include those that a schedule repeats. `nbytes` counts each element of device memory once."""

    operations: int
    nbytes: int


def work_of(outline: Outline, at_sizes: Callable[[Node], Node]) -> Work:
    operations, accesses = 0, Counter[str]()
    for instance in outline.instances:
        nest, points = instance.nest, _points(outline, instance, at_sizes)
        operations += points * sum(map(_operations, walk(nest.stage.values)))
        accesses[nest.target.name] += points
        for call in (*nest.stage.calls, *edge_calls(nest)):
            accesses[call.value[0].name] += points
    nbytes = 0
    for buffer in buffers_used(outline.kernel.body):
        if buffer.is_on_device:
            size = max(at_sizes(buffer.size).hi, 0)
            nbytes += min(size, accesses.get(buffer.name, size)) * buffer.dtype.itemsize
    return Work(operations, nbytes)


def _operations(node: Node) -> int:
    """A math function counts as one, and index arithmetic as none."""
    if not node.args or node.op in _FREE or node.dtype is index_type or not node.is_opaque:
        return 0
    return 2 if node.op is Op.MATH and node.value == "fma" else 1


def _points(outline: Outline, instance: Instance, at_sizes: Callable[[Node], Node]) -> int:
    extents = [span.extent for span in instance.spans.values()]
    copies = 1
    if local := outline.realization.locals.get(instance.placement):
        extents += [level.extent for level in local.path if level.role not in THREAD_ROLES]
        copies = outline.realization.workgroup.team.size if local.is_private else local.team.count
    return copies * prod(max(at_sizes(extent).hi, 0) for extent in extents)
