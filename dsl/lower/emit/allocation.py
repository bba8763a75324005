"""Allocation: gives buffers to the Functions that are computed inside one kernel, and finds those of all others."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from pumice.runtime.dtypes import DType

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import mapped_box
from ...ir.buffers import Buffer, Space
from ...ir.node import Node
from ...ir.prover import facts_of, unless_proven
from ..analysis.algorithm import Function
from ..describe.description import KernelDescription, Realization
from ..describe.layouts import DenseStorage, buffers_for
from ..plan.errors import schedule_error
from ..plan.loops import Role
from .distributed import DistributedStorage, FunctionStorage

# This is far beyond any device's registers. NVIDIA's driver fails to compile some kernels with 16 KiB.
MOST_REGISTER_BYTES = 1 << 13


class KernelMemory:
    """The storage of every Function that one kernel uses. `on_device` puts thread ids in place of loop variables."""

    def __init__(self, kernel: KernelDescription, on_device: Callable[[Node], Node]) -> None:
        self.kernel, self._on_device = kernel, on_device
        self._facts = facts_of(kernel.runs)
        self._guards: dict[Node, Node] = {}
        self.storage: dict[Function, FunctionStorage] = {
            function: replace(whole, layout=whole.layout.mapped(on_device), base=on_device(whole.base))
            for function, whole in kernel.device_storage.items()
        }
        # The buffers through which this kernel's threads pass values to each other, and whose each one is.
        self.communal: dict[Buffer, Realization] = {}
        for realization in kernel.realizations:
            storage = self.storage[realization.function] = self._allocate(realization)
            if realization.region.space is Space.REGISTER:
                self._check_registers(realization)
            else:
                self.communal |= dict.fromkeys(storage.buffers, realization)

    def space_of(self, function: Function) -> Space:
        return self.storage[function].buffers[0].space

    def communal_buffers(self, function: Function) -> list[Buffer]:
        return [buffer for buffer in self.storage[function].buffers if buffer in self.communal]

    @property
    def spare_shared_bytes(self) -> int:
        used = sum(buffer.nbytes.hi for buffer in self.communal if buffer.space is Space.SHARED)
        return self.kernel.target.max_shared_bytes - used

    @property
    def fresh_in(self) -> dict[Buffer, frozenset[Node]]:
        """For each communal buffer, the variables of the loops in each of whose iterations it is computed anew."""
        return {
            buffer: frozenset(loop.var for loop in each.region.path)
            for buffer, each in self.communal.items()
            if each.region.outer_box is None and not each.prefetch_buffers
        }

    @property
    def has_exchanges(self) -> bool:
        return any(each.has_lanes for each in self.kernel.realizations)

    def scratch_for_workgroups(self, name: str, dtype: DType, size: int) -> tuple[Buffer, Node]:
        """Device memory with `size` elements for each workgroup, and where this workgroup's part starts."""
        blocks = [loop for loop in self.kernel.root.loops if loop.role is Role.BLOCK]
        counts = [loop.extent for loop in blocks]
        whole = build.select(self.kernel.runs, ix.product([size, *counts]), ix.ZERO)
        return Buffer(name, dtype, Space.GLOBAL, whole), ix.mul(ix.linearised([b.var for b in blocks], counts), size)

    def guard(self, conditions: Iterable[Node]) -> Node:
        """All of these conditions, less those that can be proved to hold whenever the kernel runs."""
        parts = []
        for condition in conditions:
            if condition not in self._guards:
                self._guards[condition] = unless_proven(condition, self._facts)
            parts.append(self._guards[condition])
        return build.all_of(parts)

    def _allocate(self, realization: Realization) -> FunctionStorage:
        function, region = realization.function, realization.region
        if realization.layout is None:
            assert realization.register_owner is not None
            box = mapped_box(region.stored_box, self._on_device)
            return DistributedStorage(realization.register_owner, box, self._on_device, realization.has_lanes)
        layout, copies = realization.layout.mapped(self._on_device), self._copies(realization)
        counts = [count for _, count in copies]
        stride = ix.round_up(layout.size, 16) if any(count is not ix.ONE for count in counts) else layout.size
        base = ix.mul(ix.linearised([number for number, _ in copies], counts), stride)
        size = ix.product([stride, *counts])
        return DenseStorage(buffers_for(function, region.space, size), layout, base)

    def _copies(self, realization: Realization) -> list[tuple[Node, Node]]:
        """Which copy of its storage a stage uses, and of how many: by thread group, workgroup, and double buffer."""
        region = realization.region
        if region.space is Space.REGISTER:
            return []
        copies = [(region.group.number, ix.const(region.group.count))]
        if region.space is Space.GLOBAL:
            copies += [(loop.var, loop.extent) for loop in self.kernel.root.loops if loop.role is Role.BLOCK]
        if realization.prefetch_buffers == 2:
            copies.append((ix.mod(region.path[-1].var, 2), ix.const(2)))
        return copies

    def _check_registers(self, latest: Realization) -> None:
        buffers = [buffer for storage in self.storage.values() for buffer in storage.buffers]
        need = sum(buffer.nbytes.hi for buffer in buffers if buffer.space is Space.REGISTER)
        if need > MOST_REGISTER_BYTES:
            problem = f"{latest.function.name} brings a thread's registers to {need} bytes, over {MOST_REGISTER_BYTES}"
            choices = ["compute_at a loop further in", "compute_root()"]
            raise schedule_error(latest.storage_directive, problem, latest.stages[0].nest, choices)
