"""Subgroup size selection: pins a kernel to a size only if it needs one, and then to one that suits it.

Earlier passes number threads by subgroup and lane, at the Target's usual size. On a device that has several sizes, a
wider subgroup can leave each thread fewer registers. So this pass looks at what the kernel really does:

- Matrix units fix the size, since the layout of their fragments depends on it.
- Shuffles need only a size that holds both lanes of each. A kernel that is short of registers takes a narrower one.
- Any other kernel is left unpinned, for the driver to choose:

    a[32*subgroup.x + lane.x], subgroups of 32    becomes    a[invocation.x]
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Space
from ...ir.expressions import Builtin, HardwareId, Shuffle
from ...ir.node import Node
from .context import KernelContext


def choose_subgroup_size(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    narrowest, widest = context.target.subgroup_size_range
    statements = list(st.walk_statements(kernel.body)) if kernel.subgroup_size and narrowest < widest else []
    if not statements or any(isinstance(each, st.FragmentStatement) for each in statements):
        return kernel
    values = [each.value for each in statements if isinstance(each, st.Let)]
    masks = [value.mask for value in values if isinstance(value, Shuffle)]
    size = _roomy_size(kernel, max(narrowest, 1 << max(masks).bit_length()), context.target) if masks else 0
    return kernel if size == kernel.subgroup_size else _renumbered(kernel, size)


def _roomy_size(kernel: st.KernelIR, narrowest: int, target: Target) -> int:
    """Halves the size while the kernel's own variables take over half of the registers, and halving gains some."""
    needed = sum(each.nbytes.hi for each in st.buffers_used(kernel.body) if each.space is Space.REGISTER) // 4
    size, registers = kernel.subgroup_size, target.model.registers
    narrowest = max(narrowest, -(-kernel.workgroup_size[0] // target.max_subgroups))
    while size // 2 >= narrowest and 2 * needed > registers(size) and registers(size // 2) > registers(size):
        size //= 2
    return size


def _renumbered(kernel: st.KernelIR, size: int) -> st.KernelIR:
    threads = kernel.workgroup_size[0]
    if size:
        ids = ix.hardware_id(Builtin.SUBGROUP, 0, threads // size), ix.hardware_id(Builtin.LANE, 0, size)
        rank = ix.linearised(ids, (1, size))
    else:
        rank = ix.hardware_id(Builtin.INVOCATION, 0, threads)
    old = dict(zip((Builtin.SUBGROUP, Builtin.LANE), ix.digits(rank, (1, kernel.subgroup_size))))

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        return old.get(node.kind) if isinstance(node, HardwareId) else None

    return replace(kernel, body=st.map_expressions(kernel.body, build.Rewriter(rule)), subgroup_size=size)
