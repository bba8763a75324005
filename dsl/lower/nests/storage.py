"""Where each point of a Func lives. Every access is guarded by its storage's own bounds, unless that is proven."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import lcm, prod

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.node import Node
from ...ir.statements import Buffer, Space
from ..plan.defaults import TEXEL_LANES
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, Loop, Split
from ..plan.model import Placement
from .boxes import vector_width
from .instance import Instance
from .teams import linearised


@dataclass(frozen=True)
class Layout:
    """A box laid out densely: the points that it holds, how far apart they are, and the elements in all."""

    box: Box
    strides: tuple[Node, ...]
    size: Node


def dense_layout(placement: Placement, box: Box, is_callers: bool = False) -> Layout:
    box = box if is_callers else tuple(_rounded(placement, d, span) for d, span in enumerate(box))
    strides, size = [ix.ZERO] * len(box), ix.ONE
    for d in reversed(placement.order):
        strides[d] = size
        extent = ix.add(box[d].extent, placement.padding.get(d, 0))
        if d == placement.order[-1] and len(box) > 1 and not is_callers:
            extent = ix.round_up(extent, _row_multiple(placement, d))
        size = ix.mul(size, extent)
    return Layout(box, tuple(strides), size)


def _rounded(placement: Placement, dimension: int, span: Interval) -> Interval:
    """Room for the whole tiles of `tail="round"`, and for whole texels."""
    factors = [TEXEL_LANES] * (placement.space is Space.TEXTURE and dimension == placement.order[-1])
    for nest in placement.nests:
        root = next((loop for axis, loop in nest.roots.items() if axis.var is nest.target_indices[dimension]), None)
        factors += [s.factor for s in nest.steps if isinstance(s, Split) and s.parent is root and s.tail == "round"]
    return Interval.sized(span.lo, ix.round_up(span.extent, lcm(*factors)))


def _row_multiple(placement: Placement, dimension: int) -> int:
    """Rows start on whole vectors of their producer's, unless the schedule pads them itself."""
    if placement.space is Space.TEXTURE:
        return TEXEL_LANES
    if not placement.nests or dimension in placement.padding:
        return 1
    width = vector_width(placement.nests[0], dimension)
    return min(width & -width, CHUNK_BYTES // min(dtype.itemsize for dtype in placement.field.dtypes))


def _inside(offsets: Sequence[Node], box: Box) -> list[Node]:
    return [test for at, span in zip(offsets, box) for test in (ix.nonnegative(at), ix.less(at, span.extent))]


@dataclass(frozen=True)
class Dense:
    buffers: tuple[Buffer, ...]  # one for each value of a tuple
    layout: Layout
    base: Node = ix.ZERO

    def address(self, indices: Sequence[Node], user: Instance) -> tuple[Node, list[Node]]:
        """An element's position, and the conditions under which there is one."""
        offsets = [ix.sub(index, span.lo) for index, span in zip(indices, self.layout.box)]
        return ix.add(self.base, *map(ix.mul, offsets, self.layout.strides)), _inside(offsets, self.layout.box)


class Distributed:
    """Registers spread over a team. The loops of the first stage, run backwards, say which thread has each point."""

    def __init__(self, owner: Instance, box: Box, on_device: Callable[[Node], Node]) -> None:
        self._owner, self._box, self._on_device = owner, box, on_device
        nest = owner.nest
        own = [loop for loop in nest.loops if not loop.reduction and nest.axes_of(loop)]
        self._threads = [loop for loop in own if nest.role(loop) in THREAD_ROLES]
        self._slots = [loop for loop in own if loop not in self._threads]
        size = ix.product(owner.extents[loop] for loop in self._slots)
        field = owner.placement.field
        self.buffers = tuple(Buffer(field.name, dtype, Space.REGISTER, size) for dtype in field.dtypes)

    def address(self, indices: Sequence[Node], user: Instance) -> tuple[Node, list[Node]]:
        owner = self._owner
        offsets = [ix.sub(index, span.lo) for index, span in zip(indices, self._box)]
        axes = {axis.var: axis for axis in owner.nest.stage.axes}
        at: Mapping[Loop, Node]
        if user is owner:
            at = {loop: self._on_device(level.var) for loop, level in owner.level_of.items()}
        else:
            at = owner.nest.counters({axes[v]: o for v, o in zip(owner.nest.target_indices, offsets)}, owner.extents)
        for loop in (*self._threads, *self._slots):
            if loop not in at or (loop in self._threads and at[loop] is not self._on_device(owner.level_of[loop].var)):
                raise self._foreign_access(user, loop.name)
        if user.nest.stage.field is owner.placement.field and _shares(user) > _shares(owner):
            name = owner.placement.field.name
            problem = f"each thread would do only a part of {user.nest.stage.name} on its own copy of {name}"
            choices = ['store_in("shared")', f"the same thread loops for {name} and {user.nest.stage.name}"]
            raise schedule_error(owner.placement.blame, problem, user.nest, choices)
        slot = linearised([at[loop] for loop in self._slots], [owner.extents[loop] for loop in self._slots])
        return slot, [] if user is owner else _inside(offsets, self._box)

    def _foreign_access(self, user: Instance, loop: str) -> Exception:
        placement = self._owner.placement
        name = placement.field.name
        problem = (
            f"{user.nest.stage.name} uses a point of {name} that is in another thread's registers: "
            f"{name} is spread over threads along {loop}, as\n{self._owner.nest.describe()}"
        )
        choices = [
            'store_in("shared")',
            f"the same thread loops for {name} and {user.nest.stage.name}, reading only its own points",
        ]
        return schedule_error(placement.blame, problem, user.nest, choices)


def _shares(instance: Instance) -> int:
    """Into how many parts its threads divide a stage's stores. Threads that reduce together all store the total."""
    if instance.tile:
        return instance.tile.layout.threads
    nest = instance.nest
    dividing = [level for level in instance.threads if not (level.loop.reduction and nest.stage.accumulates)]
    return prod(level.extent.value for level in dividing if nest.axes_of(level.loop))


Storage = Dense | Distributed


def mapped_box(box: Box, change: Callable[[Node], Node]) -> Box:
    return tuple(Interval(change(span.lo), change(span.hi)) for span in box)
