"""Storage that is spread over the registers of several threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from pumice.runtime.errors import ScheduleError

from ...ir import index as ix
from ...ir.bounds import Box
from ...ir.buffers import Buffer, Space
from ...ir.node import Node
from ..analysis.algorithm import Axis
from ..describe.description import StageInstance
from ..describe.layouts import DenseStorage, inside_box
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES


class DistributedStorage:
    """Each point is in the registers of the thread that computes it in the Function's first stage, its `owner`.

    To find a point, the owner's splits and fuses are run backwards, which gives a value for each of its loops. The
    thread loops must come out as this very thread, symbolically, or the schedule is refused. The other loops give the
    slot in its registers.
    """

    def __init__(self, owner: StageInstance, box: Box, on_device: Callable[[Node], Node]) -> None:
        self._owner, self._box, self._on_device = owner, box, on_device
        nest, function = owner.nest, owner.function
        pure = [loop for loop in nest.loops if not loop.reduction and nest.axes_of(loop)]
        self._threads = [loop for loop in pure if nest.role(loop) in THREAD_ROLES]
        self._slots = [loop for loop in pure if loop not in self._threads]
        size = ix.product(owner.extents[loop] for loop in self._slots)
        self.buffers = tuple(Buffer(function.name, dtype, Space.REGISTER, size) for dtype in function.dtypes)

    def address(self, indices: Sequence[Node], user: StageInstance) -> tuple[Node, list[Node]]:
        """An element's slot, and the conditions under which there is one."""
        owner = self._owner
        offsets = [ix.sub(index, span.lo) for index, span in zip(indices, self._box)]
        if user is owner:
            at = {origin: self._on_device(loop.var) for origin, loop in owner.loop_of.items()}
        else:
            axes: dict[Node, Axis] = {axis.var: axis for axis in owner.nest.stage.axes}
            along_axes = {axes[var]: offset for var, offset in zip(owner.nest.destination_indices, offsets)}
            at = owner.nest.counters(along_axes, owner.extents)
        for loop in (*self._threads, *self._slots):
            if loop not in at or (loop in self._threads and at[loop] is not self._on_device(owner.loop_of[loop].var)):
                raise self._other_thread_error(user, loop.name)
        if user.nest.stage.function is owner.function and _writer_count(user) > _writer_count(owner):
            name = owner.function.name
            problem = f"each thread would do only a part of {user.nest.stage.name} on its own copy of {name}"
            choices = ['store_in("shared")', f"the same thread loops for {name} and {user.nest.stage.name}"]
            raise schedule_error(owner.storage_directive, problem, user.nest, choices)
        slot = ix.linearised([at[loop] for loop in self._slots], [owner.extents[loop] for loop in self._slots])
        return slot, [] if user is owner else inside_box(offsets, self._box)

    def _other_thread_error(self, user: StageInstance, loop: str) -> ScheduleError:
        name = self._owner.function.name
        problem = (
            f"{user.nest.stage.name} uses a point of {name} that is in another thread's registers: "
            f"{name} is spread over threads along {loop}, as\n{self._owner.nest.format()}"
        )
        choices = [
            'store_in("shared")',
            f"the same thread loops for {name} and {user.nest.stage.name}, reading only its own points",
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
