"""Gives storage to the Funcs that are computed inside one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Buffer, Space
from ..analysis.fields import Field
from ..plan.errors import schedule_error
from ..plan.loops import Role
from ..plan.model import Placement
from .boxes import Local
from .prefetch import prefetch_buffers
from .realize import Realization
from .storage import Dense, Distributed, Storage, dense_layout, mapped_box
from .teams import linearised

# Far beyond any device's registers. NVIDIA's driver fails to compile some kernels with 16 KiB.
MOST_REGISTER_BYTES = 1 << 13


class Allocation:
    def __init__(
        self, kernel: Realization, root_storage: Callable[[Field], Dense], on_device: Callable[[Node], Node]
    ) -> None:
        self._kernel, self._root_storage, self._on_device = kernel, root_storage, on_device
        self._storage: dict[Field, Storage] = {}
        self.communal: dict[Buffer, Placement] = {}  # the buffers that a workgroup's threads share, and whose each is
        for member in kernel.members:
            self._storage[member.field] = self._allocate(member, kernel.locals[member])

    def communal_buffers(self, placement: Placement) -> list[Buffer]:
        return [buffer for buffer in self._storage[placement.field].buffers if buffer in self.communal]

    @property
    def spare_shared_bytes(self) -> int:
        used = sum(buffer.nbytes.hi for buffer in self.communal if buffer.space is Space.SHARED)
        return self._kernel.target.max_shared_bytes - used

    def storage_of(self, field: Field) -> Storage:
        if field not in self._storage:
            whole = self._root_storage(field)
            box = mapped_box(whole.layout.box, self._on_device)
            strides = tuple(map(self._on_device, whole.layout.strides))
            self._storage[field] = replace(whole, layout=replace(whole.layout, box=box, strides=strides))
        return self._storage[field]

    def _allocate(self, placement: Placement, local: Local) -> Storage:
        field, box = placement.field, mapped_box(local.stored, self._on_device)
        storage: Storage
        if local.space is Space.REGISTER and not local.is_private:
            owner = self._kernel.holders.get(placement) or self._kernel.instances[placement.nests[0]]
            if local.stored is not local.box or not owner.nest.stage.is_pointwise:
                problem = f"{field.name} can't be spread over registers with store_at, or if its update scatters"
                raise schedule_error(placement.blame, problem, owner.nest, ['store_in("shared")'])
            storage = Distributed(owner, box, self._on_device)
        else:
            layout = dense_layout(placement, box)
            copies = self._copies(placement, local)
            counts = [count for _, count in copies]
            stride = ix.round_up(layout.size, 16) if any(count is not ix.ONE for count in counts) else layout.size
            base = ix.mul(linearised([number for number, _ in copies], counts), stride)
            size = ix.product([stride, *counts])
            storage = Dense(tuple(Buffer(field.name, dtype, local.space, size) for dtype in field.dtypes), layout, base)
        if local.space is Space.REGISTER:
            held = [buffer for each in (*self._storage.values(), storage) for buffer in each.buffers]
            need = sum(buffer.nbytes.hi for buffer in held if buffer.space is Space.REGISTER)
            if need > MOST_REGISTER_BYTES:
                problem = f"{field.name} brings a thread's registers to {need} bytes, over {MOST_REGISTER_BYTES}"
                raise schedule_error(
                    placement.blame, problem, placement.nests[0], ["compute_at a loop further in", "compute_root()"]
                )
        else:
            self.communal |= dict.fromkeys(storage.buffers, placement)
        return storage

    def _copies(self, placement: Placement, local: Local) -> list[tuple[Node, Node]]:
        """Which copy of its storage a stage uses, and of how many: by workgroup, team and half of a double buffer."""
        if local.space is Space.REGISTER:
            return []
        copies = [(local.team.number, ix.const(local.team.count))]
        if local.space is Space.GLOBAL:
            copies += [(level.var, level.extent) for level in self._kernel.root.levels if level.role is Role.BLOCK]
        if prefetch_buffers(placement) == 2:
            copies.append((ix.mod(local.path[-1].var, 2), ix.const(2)))
        return copies
