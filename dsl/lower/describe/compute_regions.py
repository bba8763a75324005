"""Bounds inference inside a kernel: the box of a Function that one iteration of its compute level needs.

The loops outside the compute level are held fixed, those inside it run over their whole extents, and interval analysis
does the rest. For a blur whose `rows` is computed at the block loop `xo` of 8 × 16 tiles:

    out reads rows[8*yo + yi + {-1, 0, 1}, 16*xo + xi],  with yi in [0, 7] and xi in [0, 15]
    so rows is computed over  [8*yo - 1, 8*yo + 8] × [16*xo, 16*xo + 15],  a box of 10 × 16

Thread loops are the subtle part, because they are not really nested. A Function that each thread keeps in its own
registers holds every thread loop fixed. One in shared memory is computed by a group of threads for all of them, so the
thread loops of that group vary even if they lie outside the compute level. That is cooperative staging.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from math import prod

from pumice.runtime.errors import ScheduleError

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Box, Interval, covers, mapped_box, merge_boxes
from ...ir.buffers import Space
from ...ir.node import Node, Op
from ...ir.prover import upper_bound
from ..analysis.algorithm import Function
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, LoopNest, Role, Split
from ..plan.placements import Placement
from .description import ComputeRegion, KernelLoop, LoopPath, StageInstance
from .layouts import vector_width
from .thread_groups import ThreadGroup

# Shared memory and registers need a constant size, and an upper bound on an extent serves if it is at most this.
_LARGEST_FIXED_EXTENT = 1 << 20
# A buffer can be sized by the call, so there a larger bound, which may be only a Size's own limit, would waste memory.
_LARGEST_FIXED_EXTENT_IN_BUFFERS = 1 << 10

# A nest that reads the Function, and its instance in this kernel if it has one.
Consumer = tuple[LoopNest, StageInstance | None]


def infer_compute_region(
    placement: Placement,
    path: LoopPath,
    store_path: LoopPath,
    consumers: Sequence[Consumer],
    root_threads: Sequence[KernelLoop],
    placed: Collection[StageInstance],
    assume: Callable[[Node], Node],
) -> ComputeRegion:
    """`path` leads to the compute level, and `store_path` to the store level. `placed` is the stages placed so far."""
    users = _checked_users(placement, store_path if placement.function.is_state else path, consumers)
    enclosing = [each for each in placed if each.loops[0] in path]
    inner_threads = [loop for each in enclosing for loop in each.threads if loop not in store_path]
    group = path[-1].group
    in_one_thread = group.size == 1 or (any(loop.role in THREAD_ROLES for loop in store_path) and not inner_threads)
    space, is_private = _choose_space(placement, path, users, in_one_thread)

    if is_private:
        fixed = {*path, *inner_threads}
    else:
        fixed = set(path) - set(_loops_within_group(path, group, root_threads))
        if selecting := _loops_selecting_a_part(placement, path, root_threads):
            group = group.partition(prod(int(loop.extent) for loop in root_threads[len(selecting) :]))
            fixed.update(selecting)
    threads = [loop for each in placed for loop in each.threads]

    def region_in(space: Space) -> ComputeRegion:
        box, outer_box = _required_box(placement, users, fixed, threads, space, assume), None
        if store_path != path:
            between = {loop for loop in path[len(store_path) :] if loop.role not in THREAD_ROLES}
            outer_box = _required_box(placement, users, fixed - between, threads, space, assume)
            outer_box = _folded(placement, box, outer_box)
        return ComputeRegion(path, box, outer_box, space, group, is_private)

    region = region_in(space)
    if space is Space.GLOBAL or _has_constant_size(region.stored_box):
        return region
    if placement.space is not None or is_private:
        raise _size_error(placement, region, users[0])
    return region_in(Space.GLOBAL)


def _folded(placement: Placement, box: Box, stored: Box) -> Box:
    """Storage folding: along a folded axis there is room only for what one iteration needs."""
    for dimension, count in placement.folded.items():
        if box[dimension].extent.hi > count:
            function, extent = placement.function, box[dimension].extent
            problem = (
                f"one iteration needs {extent} positions of {function.name} along {function.axis_names[dimension]}"
            )
            choices = [f"fold_storage by {extent} or more", "compute_at a loop further in"]
            raise schedule_error(placement.fold_storage, problem, None, choices)
    return tuple(Interval.sized(0, placement.folded[d]) if d in placement.folded else s for d, s in enumerate(stored))


def region_holds(region: ComputeRegion, other: ComputeRegion, function: Function) -> bool:
    spans = zip(region.box, other.box, function.region)
    return all(mine == whole or covers((mine,), (theirs,)) for mine, theirs, whole in spans)


def region_covering(region: ComputeRegion, other: ComputeRegion, placement: Placement) -> ComputeRegion:
    """`region`, grown to hold `other`. Along an axis where that has no constant bound, it takes the whole Function."""
    merged = map(_with_fixed_extent, merge_boxes((region.box, other.box)))
    box = tuple(s if s.extent.op is Op.CONST else whole for s, whole in zip(merged, placement.function.region))
    if region.space is not Space.GLOBAL and not _has_constant_size(box):
        problem = f"the steps of the fold need a part of {placement.function.name} that has no constant size"
        raise schedule_error(placement.storage_directive, problem, None, ['store_in("buffer")', "compute_root()"])
    return replace(region, box=box, outer_box=None)


def _has_constant_size(box: Box) -> bool:
    return all(span.extent.op is Op.CONST for span in box)


def _choose_space(
    placement: Placement, path: LoopPath, users: Sequence[StageInstance], in_one_thread: bool
) -> tuple[Space, bool]:
    """Its storage, and whether each thread has a private copy. By default that is so if only one thread needs it."""
    has_threads = any(nest.having(*THREAD_ROLES) or nest.tile or nest.matrix for nest in placement.nests)
    feeds_tile = any(loop.role is Role.TILE for user in users for loop in user.path[len(path) :])
    space = placement.space or (Space.REGISTER if in_one_thread and not (has_threads or feeds_tile) else Space.SHARED)
    is_private = space is Space.REGISTER and not has_threads
    if is_private and feeds_tile:
        choices = ['store_in("shared")', "gpu_matrix, to spread it as the tile is"]
        raise schedule_error(placement.storage_directive, "a tile's threads share what it reads", None, choices)
    return space, is_private


def _loops_within_group(path: LoopPath, group: ThreadGroup, root_threads: Sequence[KernelLoop]) -> list[KernelLoop]:
    """The thread loops on `path` that tell the threads of this group apart. The others say which group it is."""
    selecting, count = [], 1
    for loop in root_threads:
        if count < group.count:
            selecting.append(loop)
            count *= int(loop.extent)
    return [loop for loop in path if loop.role in THREAD_ROLES and loop not in selecting]


def _loops_selecting_a_part(
    placement: Placement, path: LoopPath, root_threads: Sequence[KernelLoop]
) -> list[KernelLoop]:
    """The root's outer thread loops, if each setting of them is to have a copy of the Function.

    That is so if it is computed at a thread loop with others inside it, as for one row of threads, or if it is spread
    over lanes under a loop over subgroups.
    """
    if path[-1].group.count > 1:
        return []
    roles = {nest.role(loop) for nest in placement.nests for loop in nest.having(*THREAD_ROLES)}
    outer = [loop for loop in root_threads if loop in path]
    if roles == {Role.LANE} and any(loop.role is Role.SUBGROUP for loop in outer):
        outer = [loop for loop in outer if loop.role is Role.SUBGROUP]
    elif path[-1] not in outer:
        return []
    return outer if outer == list(root_threads[: len(outer)]) and len(outer) < len(root_threads) else []


def _checked_users(placement: Placement, path: LoopPath, consumers: Sequence[Consumer]) -> list[StageInstance]:
    """The consumers' instances, all of whose reads must lie inside `path`."""
    function, around_reads = placement.function, []
    for nest, user in consumers:
        loops = user.path if user else ()
        if user and any(call.callee is function for call in nest.calls_outside_reduction()):
            loops = loops[: len(user.outer) + user.reduction_start]
        around_reads.append(loops)
    for (nest, _), loops in zip(consumers, around_reads):
        if loops[: len(path)] != path:
            common = [same[0] for same in zip(*around_reads) if len(set(same)) == 1 and same[0].name]
            blocks = sum(loop.role is Role.BLOCK for loop in common)
            choices = [f"compute_at the loop {loop.name}" for loop in common[max(blocks - 1, 0) :]]
            problem = f"{nest.stage.name} uses {function.name} outside that loop"
            blamed = placement.compute_directive or placement.store_in
            raise schedule_error(blamed, problem, nest, [*choices, "compute_root()"])
    return [user for _, user in consumers if user is not None]


def _required_box(
    placement: Placement, users: Sequence[StageInstance], fixed: set[KernelLoop], threads: Sequence[KernelLoop],
    space: Space, assume: Callable[[Node], Node],
) -> Box:  # fmt: skip
    """The box around all the users' reads, with constant extents where those can be found."""
    function = placement.function
    needed = merge_boxes(dict.fromkeys(box for user in users for box in _reads(function, user, fixed, threads, assume)))
    box, limit = [], _LARGEST_FIXED_EXTENT_IN_BUFFERS if space is Space.GLOBAL else _LARGEST_FIXED_EXTENT
    for d, (span, whole) in enumerate(zip(needed, mapped_box(function.region, assume))):
        width = upper_bound(span.extent)
        # An update that scatters along an axis, or steps along it, needs all of that axis.
        is_pure = all(
            any(axis.var is stage.indices[d] and axis.dimension == d for axis in stage.axes)
            for stage in function.stages
        )
        if not is_pure or (whole.extent.hi < width and space is not Space.REGISTER):
            box.append(_with_fixed_extent(whole, limit))
        elif width > (_LARGEST_FIXED_EXTENT if span.extent.op is Op.CONST else limit):
            box.append(_with_fixed_extent(span if span.extent.is_host else whole, limit))
        else:
            box.append(_aligned(placement, d, Interval.sized(span.lo, max(width, 0)), space))
    return tuple(box)


def _with_fixed_extent(span: Interval, limit: int = _LARGEST_FIXED_EXTENT) -> Interval:
    width = upper_bound(span.extent)
    return Interval.sized(span.lo, max(width, 0)) if width <= limit else span


def _reads(
    function: Function, user: StageInstance, fixed: set[KernelLoop], threads: Sequence[KernelLoop],
    assume: Callable[[Node], Node],
) -> Iterator[Box]:  # fmt: skip
    """The box that each of the user's calls covers, as every loop that isn't fixed runs over its extent.

    A user that each thread computes for itself may vary with any of `threads`, and not only with those around it.
    """
    moving = {loop.var: loop.span for loop in (*user.path, *threads) if loop not in fixed and loop.var is not ix.ZERO}
    moving |= {axis.var: axis.span for loop in user.path if (axis := loop.fold_axis) and loop not in fixed}
    coordinates = user.coordinates
    # A tile's padding depends on the device, and must not widen what it reads. Nor must threads that have no point.
    if user.tile or user.nest.matrix or _has_idle_threads(user):
        coordinates, stand_ins = user.unpadded_coordinates({loop.var for loop in fixed})
        moving |= {var: Interval.sized(0, var.hi + 1) for var in stand_ins}
    relaxed = Bounds(moving)
    calls = [call for call in user.nest.calls() if call.callee is function]
    if not fixed.isdisjoint(user.loop_of.values()):
        at = build.substitution(coordinates)
        return (tuple(relaxed(at(assume(index))) for index in call.args) for call in calls)
    # All the user's loops move, so its own box says what it covers, and more tightly than its split loops would.
    over_box = Bounds({axis.var: span for axis, span in user.spans.items()})
    spans = ([over_box(assume(index)) for index in call.args] for call in calls)
    return (tuple(Interval(relaxed(span.lo).lo, relaxed(span.hi).hi) for span in box) for box in spans)


def _has_idle_threads(user: StageInstance) -> bool:
    """Whether a thread loop was split from a shorter one, to make the workgroup larger than the stage needs."""
    splits = [
        each for each in user.nest.splits if isinstance(each, Split) and user.nest.role(each.inner) in THREAD_ROLES
    ]
    return any(user.extents[each.parent].hi < each.factor for each in splits)


def _aligned(placement: Placement, dimension: int, span: Interval, space: Space) -> Interval:
    """Starts a vectorized box on a whole vector, so that its producer's loads are aligned."""
    width = vector_width(placement.nests[0], dimension)
    base, offset = ix.split_constant(span.lo)
    if space is Space.REGISTER or ix.alignment(base) % width:
        return span
    return Interval(ix.sub(span.lo, offset % width), span.hi)


def _size_error(placement: Placement, region: ComputeRegion, user: StageInstance) -> ScheduleError:
    function = placement.function
    axis, span = next(pair for pair in zip(function.axis_names, region.stored_box) if pair[1].extent.op is not Op.CONST)
    problem = (
        f"{region.space.value} storage needs a constant size, "
        f"but {function.name} spans {span.extent} along {axis} there"
    )
    choices = [
        "compute_at a loop inside the one over that axis",
        "a pu.Size with max=",
        'store_in("buffer")',
        "compute_root()",
    ]
    return schedule_error(placement.storage_directive, problem, user.nest, choices)
