"""Storage that is spread over the registers of several threads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod

from pumice.runtime.errors import ScheduleError

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Shuffle
from ...ir.node import Node
from ..analysis.algorithm import Axis
from ..describe.description import StageInstance
from ..describe.layouts import DenseStorage, inside_box
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, Loop

_MOST_OFFERED_SLOTS = 32


class DistributedStorage:
    """Each point is in the registers of the thread that computes it in the Function's first stage, its `owner`.

    To find a point, the owner's splits and fuses are run backwards, which gives a value for each of its loops. The
    thread loops say which thread has it, and the other loops give the slot in its registers. That must be this very
    thread, symbolically, or the schedule is refused. Only if the Function `has_lanes` may a thread read another's.
    """

    def __init__(self, owner: StageInstance, box: Box, on_device: Callable[[Node], Node], has_lanes: bool) -> None:
        self._owner, self._box, self._on_device, self._has_lanes = owner, box, on_device, has_lanes
        nest, function = owner.nest, owner.function
        pure = [loop for loop in nest.loops if not loop.reduction and nest.axes_of(loop)]
        self._threads = [loop for loop in pure if nest.role(loop) in THREAD_ROLES]
        self._slots = [loop for loop in pure if loop not in self._threads]
        size = ix.product(owner.extents[loop] for loop in self._slots)
        self.buffers = tuple(Buffer(function.name, dtype, Space.REGISTER, size) for dtype in function.dtypes)

    def address(self, indices: Sequence[Node], user: StageInstance) -> tuple[Node, list[Node]]:
        """An element's slot, and the conditions under which there is one."""
        owner, offsets = self._owner, self._offsets(indices)
        at = self._loops_at(offsets, user)
        if others := self._other_threads(at):
            raise self._other_thread_error(user, others[0].name)
        if user.nest.stage.function is owner.function and _writer_count(user) > _writer_count(owner):
            name = owner.function.name
            problem = f"each thread would do only a part of {user.nest.stage.name} on its own copy of {name}"
            choices = ['store_in("shared")', f"the same thread loops for {name} and {user.nest.stage.name}"]
            raise schedule_error(owner.storage_directive, problem, user.nest, choices)
        return self._slot(at), [] if user is owner else inside_box(offsets, self._box)

    def exchanged(self, indices: Sequence[Node], component: int, user: StageInstance) -> Node | None:
        """The value at a point that another lane may hold, or None if it is no such read."""
        if not self._has_lanes or user.tile:
            return None
        owner, buffer, at = self._owner, self.buffers[component], self._loops_at(self._offsets(indices), user)
        if not self._other_threads(at):
            return None
        digits = [ix.mod(at[t.origin], t.extent) if t.origin in at else self._on_device(t.var) for t in owner.threads]
        group, source = owner.group, ix.linearised(digits, [loop.extent for loop in owner.threads])
        # The exchange is among the fewest neighbouring threads that include both the reader and the source.
        reader = ix.mod(group.rank, prod(int(loop.extent) for loop in owner.threads))
        widths = [1 << n for n in range(1, group.size.bit_length()) if group.size % (1 << n) == 0]
        is_whole = reader is group.rank
        width = next((w for w in widths if is_whole and ix.floordiv(source, w) is ix.floordiv(reader, w)), group.size)

        def from_source(slot: Node) -> Node:
            exists = build.all_of((ix.nonnegative(slot), ix.less(slot, buffer.size)))
            return Shuffle(build.load(buffer, slot, exists), width - 1, ix.mod(source, width))

        slot = self._slot(at)
        if not slot.is_opaque and slot.free.isdisjoint(self._on_device(group.rank).free | group.number.free):
            return from_source(slot)
        # Each lane offers one slot at a time, and lanes differ in which they want.
        slots = range(max(slot.lo, 0), min(slot.hi, buffer.size.hi - 1) + 1)
        if len(slots) > _MOST_OFFERED_SLOTS:
            raise self._other_thread_error(user, self._other_threads(at)[0].name)
        value: Node = build.const(buffer.dtype, 0)
        for each in slots:
            value = build.select(ix.less(slot, each), value, from_source(ix.const(each)))
        return value

    def _offsets(self, indices: Sequence[Node]) -> list[Node]:
        return [ix.sub(index, span.lo) for index, span in zip(indices, self._box)]

    def _loops_at(self, offsets: Sequence[Node], user: StageInstance) -> Mapping[Loop, Node]:
        """The value of each of the owner's loops when it computed this point."""
        owner = self._owner
        if user is owner:
            return {origin: self._on_device(loop.var) for origin, loop in owner.loop_of.items()}
        axes: dict[Node, Axis] = {axis.var: axis for axis in owner.nest.stage.axes}
        along_axes = {axes[var]: offset for var, offset in zip(owner.nest.destination_indices, offsets)}
        at = owner.nest.counters(along_axes, owner.extents)
        if unknown := [loop for loop in (*self._threads, *self._slots) if loop not in at]:
            raise self._other_thread_error(user, unknown[0].name)
        return at

    def _other_threads(self, at: Mapping[Loop, Node]) -> list[Loop]:
        return [loop for loop in self._threads if at[loop] is not self._on_device(self._owner.loop_of[loop].var)]

    def _slot(self, at: Mapping[Loop, Node]) -> Node:
        return ix.linearised([at[loop] for loop in self._slots], [self._owner.extents[loop] for loop in self._slots])

    def _other_thread_error(self, user: StageInstance, loop: str) -> ScheduleError:
        name = self._owner.function.name
        problem = (
            f"{user.nest.stage.name} uses a point of {name} that is in another thread's registers: "
            f"{name} is spread over threads along {loop}, as\n{self._owner.nest.format()}"
        )
        choices = [
            'store_in("shared")',
            f"the same thread loops for {name} and {user.nest.stage.name}, reading only its own points",
            *([] if self._has_lanes else [f"gpu_lanes({loop}) for {name}, since lanes can exchange values"]),
        ]
        return schedule_error(self._owner.storage_directive, problem, user.nest, choices)


def _writer_count(instance: StageInstance) -> int:
    """Into how many parts its threads divide a stage's stores. Threads that reduce together all store the total."""
    if instance.tile:
        return instance.tile.layout.threads
    nest = instance.nest
    dividing = [loop for loop in instance.threads if not (loop.reduction and nest.stage.accumulates)]
    return prod(int(loop.extent) for loop in dividing if nest.axes_of(loop.origin))


FunctionStorage = DenseStorage | DistributedStorage
