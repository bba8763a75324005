"""How much a kernel computes and moves at given sizes: its place on a roofline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from ..ir.buffers import Buffer
from ..ir.expressions import MathCall
from ..ir.node import Node, Op, index_type, walk
from ..lower.analysis.algorithm import Function
from ..lower.describe.description import KernelDescription, StageInstance
from ..lower.plan.loops import THREAD_ROLES

_FREE = (Op.CALL, Op.CAST, Op.BITCAST)


class KernelWork(NamedTuple):
    """`operations` include those that a schedule repeats. `nbytes` counts each element of device memory once."""

    operations: int
    nbytes: int
    matrix_operations: int  # those of `operations` that matrix units do


def work_of(kernel: KernelDescription, at_sizes: Callable[[Node], Node]) -> KernelWork:
    operations, matrix_operations, accesses = 0, 0, Counter[Function]()
    for instance in kernel.stages:
        nest, points = instance.nest, _points(kernel, instance, at_sizes)
        operations += points * sum(map(_operations, walk(nest.stage.values)))
        if instance.tile and instance.tile.unit:
            matrix_operations += 2 * points
        for function in (nest.destination, *[call.callee for call in nest.calls()]):
            accesses[function] += points
    elements = Counter[Buffer]()
    for function, storage in kernel.device_storage.items():
        elements.update({buffer: accesses[function] * storage.buffers.count(buffer) for buffer in storage.buffers})
    nbytes = sum(min(max(at_sizes(each.size).hi, 0), count) * each.dtype.itemsize for each, count in elements.items())
    return KernelWork(operations, nbytes, matrix_operations)


def _operations(node: Node) -> int:
    """A math function counts as one, and index arithmetic as none."""
    if not node.args or node.op in _FREE or node.dtype is index_type or not node.is_opaque:
        return 0
    return 2 if isinstance(node, MathCall) and node.name == "fma" else 1


def _points(kernel: KernelDescription, instance: StageInstance, at_sizes: Callable[[Node], Node]) -> int:
    extents = [span.extent for span in instance.spans.values()]
    copies = 1
    if realization := kernel.realization_of.get(instance.function):
        region = realization.region
        extents += [loop.extent for loop in region.path if loop.role not in THREAD_ROLES]
        copies = kernel.workgroup.group.size if region.is_private else region.group.count
    return copies * prod(max(at_sizes(extent).hi, 0) for extent in extents)
