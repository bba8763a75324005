"""The two-pass scan template: each kernel that reads a scan's blocks computes those that it needs in shared memory.

    carried.split(block, block, line, 32).gpu_blocks(block)     the first pass keeps only each block's total
    out.split(i, i, part, 32 * 32).gpu_blocks(i)                the second scans the blocks again, and adds the carry
    local.compute_at(carried, block);  local_clone.compute_at(out, i)

So the input is read twice and the result is written once. Storing the blocks would take a write and a read more than
one of those passes. A single pass would need workgroups to wait for each other, which Vulkan doesn't allow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from ...frontend.func import Func
from ...frontend.variables import Var
from ...lower.analysis.algorithm import Axis
from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.blocked_scans import BlockStep, ScannedBlocks, as_scanned_blocks, step_of
from ..analysis.estimates import point_bytes
from ..analysis.graph import updates_in_place
from ..analysis.loop_nests import Dataflow, FusedNest
from ..choices import Decision
from ..machine import LOAD_COST
from ..templates.context import SchedulingContext
from ..templates.loops import LoopVar, StageLoops

_LONGEST_SERIAL_BLOCK = 64  # Threads share the steps of a longer one.
_MOST_REPEATED_OPERATIONS = 64  # In an element of the input, which each pass computes anew.
_RUN = 4


@dataclass(frozen=True)
class ScanPass:
    """The kernel of one reader of the blocks."""

    reader: FusedNest
    blocks: ScannedBlocks
    nests: Sequence[FusedNest]  # The blocks' first definition and their update.
    steps: dict[int, BlockStep]  # For each of their dimensions that the reader's tile may span.
    is_last: bool  # The last reader takes the Func itself, and the others take clones.


def match_two_pass_scans(context: SchedulingContext, flow: Dataflow, taken: set[FusedNest]) -> Iterator[ScanPass]:
    """Finds the blocks whose readers can all compute them. `taken` has the nests that already head a kernel."""
    if not context.model.has_fast_shared_memory:
        return
    for func, nests in reversed(flow.writers.items()):
        blocks, readers = as_scanned_blocks(func), flow.readers.get(func, [])
        if blocks is None or not _is_worth_recomputing(context, blocks, nests, readers):
            continue
        is_free = all(nest.fused_into is None and nest not in taken and not nest.nested for nest in (*nests, *readers))
        steps = [found for reader in readers if is_free and (found := _steps(context, blocks, reader))]
        if len(steps) == len(readers) and any(each[blocks.within - 1].points > 1 for each in steps):
            taken.update(readers)
            for nest in nests:
                nest.fused_into = readers[-1]
            for reader, own in zip(readers, steps):
                flow.fusable.pop(reader.output, None)
                yield ScanPass(reader, blocks, nests, own, reader is readers[-1])


def _is_worth_recomputing(
    context: SchedulingContext, blocks: ScannedBlocks, nests: Sequence[FusedNest], readers: Sequence[FusedNest]
) -> bool:
    if len(nests) != 2 or not 0 < len(readers) <= 2 or _most_lines(context, blocks) < 2:
        return False
    if context.is_tuned(nests[1]):  # A record from a build that stored the blocks keeps the kernels that it measured.
        return False
    if len(readers) > 1 and nests[0].operations + LOAD_COST * len(nests[0].reads) > _MOST_REPEATED_OPERATIONS:
        return False
    if blocks.length <= _LONGEST_SERIAL_BLOCK:
        return _most_lines(context, blocks) >= 16
    is_last_dimension = blocks.within == len(blocks.func.region) - 1
    return is_last_dimension and len(blocks.recurrence.state) == 1 and blocks.recurrence.scan_op is not None


def _most_lines(context: SchedulingContext, blocks: ScannedBlocks) -> int:
    """How many blocks' worth of elements fit in shared memory."""
    return context.target.max_shared_bytes // ((blocks.length + 1) * point_bytes(blocks.func))


def _steps(context: SchedulingContext, blocks: ScannedBlocks, reader: FusedNest) -> dict[int, BlockStep] | None:
    """How each index into the blocks follows an axis of the reader, if that is a plain loop over all of its points."""
    stage, calls = reader.stage, reader.reads_of(blocks.func)
    if stage.number or stage.function.fold or updates_in_place(stage.function) or reader.has_while_loop:
        return None
    steps = {}
    for d, indices in enumerate(zip(*[call.args for call in calls])):
        if d == blocks.within or (len(set(indices)) == 1 and indices[0].is_host and d != blocks.within - 1):
            continue
        step = step_of(indices[0], stage)
        if step is None or len(set(indices)) > 1 or (d != blocks.within - 1 and indices[0] is not step.axis.var):
            return None
        steps[d] = step
    # A broadcast would scan each block many times, and a transpose would scatter its writes.
    axes = [axis for axis in context.layouts.output_axes(reader) if context.sizes.extent(axis) > 1]
    followed = [step.axis for step in steps.values()]
    is_in_order = axes[-1:] == [axis for axis in followed if axis in axes][-1:]
    is_broadcast = any(axis.var not in calls[0].free for axis in axes)
    counter = blocks.within - 1
    is_skewed = any(step.axis.var in calls[0].args[counter].free for d, step in steps.items() if d != counter)
    return steps if is_in_order and not (is_broadcast or is_skewed) and len(set(followed)) == len(steps) else None


def schedule_scan_pass(context: SchedulingContext, kernel: ScanPass) -> None:
    blocks, reader, source = kernel.blocks, kernel.reader, kernel.blocks.func.source
    lines = _lines_per_workgroup(context, kernel)
    tile = {step.axis: lines[d] * step.points for d, step in kernel.steps.items()}
    if blocks.length > _LONGEST_SERIAL_BLOCK:
        threads = min(ceil_power(blocks.length) // _RUN, 2 * context.machine.workgroup_threads)
    else:
        # Threads beyond one for each line are idle during the scan. They only help to move the lines quickly.
        best = max(4 * prod(lines.values()), context.machine.min_workgroup_threads)
        threads = context.choose(reader, Decision.WORKGROUP_THREADS, best, (best // 2, 2 * best))
    threads, loops = min(threads, context.machine.max_threads), context.loops(reader)
    block = _bind_reader(context, reader, loops, tile, threads)
    assert isinstance(source, Func)
    if not kernel.is_last:
        source = context.schedule.clone(source, loops.source)
    shared = context.schedule[source].compute_at(loops.stage, block.var).store_in("shared")
    if blocks.length <= _LONGEST_SERIAL_BLOCK:
        shared.pad_storage(Var(blocks.func.axis_names[blocks.within]), 1)  # Then no two lines start in the same bank.
    if not kernel.steps[blocks.within - 1].is_aligned:
        lines[blocks.within - 1] += 1
    _bind_blocks(context, kernel, source, lines | {blocks.within: blocks.length}, threads)


def _lines_per_workgroup(context: SchedulingContext, kernel: ScanPass) -> dict[int, int]:
    """The tile of the blocks that a workgroup needs, along each dimension but the scanned one."""
    blocks, counter = kernel.blocks, kernel.blocks.within - 1
    if blocks.length > _LONGEST_SERIAL_BLOCK:
        return dict.fromkeys(kernel.steps, 1)
    shape, is_aligned = context.sizes.shape(blocks.func), kernel.steps[counter].is_aligned
    # Small workgroups do best, since many of them on a compute unit hide each other's barriers.
    most = floor_power(_most_lines(context, blocks) / (1 if is_aligned else 2))
    width = min(context.machine.subgroup_threads, most)
    best = width if is_aligned or prod(shape[blocks.within + 1 :]) < 8 else min(2 * width, most)
    options = [n for n in (best // 2, 2 * best, 4 * best) if 8 <= n <= most]
    left, lines = context.choose(kernel.reader, Decision.LINES_PER_WORKGROUP, best, options), {}
    # The innermost dimensions are served first. A tile that needs one block more is long and narrow, to waste less.
    for d in sorted(kernel.steps, reverse=True):
        room = min(left, width if is_aligned else width // 2) if d > counter else left
        lines[d] = min(room, ceil_power(shape[d]))
        # Tiles that run past the end of a row are wasted in part, so take smaller ones from more rows.
        while d == counter and d and lines[d] > 4 and ceil_div(shape[d], lines[d]) * lines[d] > 1.1 * shape[d]:
            lines[d] //= 2
        if d == counter and not is_aligned:
            lines[d] = max(lines[d], min(left, 8))
        left //= lines[d]
    return lines


def _bind_reader(
    context: SchedulingContext, reader: FusedNest, loops: StageLoops, tile: dict[Axis, int], threads: int
) -> LoopVar:
    """Gives each workgroup a tile. Returns the innermost loop over workgroups."""
    outer, inner, axes = list[LoopVar](), list[LoopVar](), context.layouts.output_axes(reader)
    for axis in (*axes, *[axis for axis in reader.pure_axes if axis not in axes]):
        if tile.get(axis, 1) == 1:
            outer.append(loops[axis])
        else:
            whole, part = loops.split(loops[axis], tile[axis], f"{axis.name}_inner")
            outer, inner = [*outer, whole], [*inner, part]
    if not inner:
        outer[-1], part = loops.split(outer[-1], 1, "point")
        inner = [part]
    if (spare := threads // prod(tile.values())) > 1:
        # The spare threads only help with the blocks. They go in a loop of their own, so that the tile stays as it is.
        once, widened = loops.split(inner[0], inner[0].extent * spare, "thread")
        loops.bind(outer, [widened, *inner[1:]], [once])
        return outer[-1]
    lanes = context.vector_width(reader, axes[-1]) if tile.get(axes[-1], 1) > 1 else 1
    lanes = min(lanes, inner[-1].extent, max(prod(tile.values()) // threads, 1))
    _spread(loops, outer, inner, lanes, threads, is_reader=True)
    return outer[-1]


def _bind_blocks(context: SchedulingContext, kernel: ScanPass, source: Func, box: dict[int, int], threads: int) -> None:
    """The workgroup loads the `box` of the blocks together, and then scans them."""
    (first, update), blocks = kernel.nests, kernel.blocks

    def loops_of(nest: FusedNest) -> StageLoops:
        own = context.loops(nest).current
        sized = [
            loop if axis.dimension is None else LoopVar(loop.name, box.get(axis.dimension, 1), False)
            for axis, loop in zip(nest.stage.axes, own)
        ]
        return StageLoops(context.schedule, source, nest.stage.number, sized)

    loops = loops_of(first)
    wanted = 1 if blocks.length > _LONGEST_SERIAL_BLOCK else context.vector_width(first, first.pure_axes[-1])
    lanes = context.choose(kernel.reader, Decision.VECTOR_WIDTH, min(wanted, loops.current[-1].extent), (1,))
    _spread(loops, [], list(loops.current), lanes, threads, is_reader=False)

    loops = loops_of(update)
    steps, pure = loops[blocks.recurrence.axis], loops.over(update.pure_axes)
    if blocks.length > _LONGEST_SERIAL_BLOCK:
        rounds, run = loops.split(steps, _RUN, "run")
        rounds, sharer = loops.split(rounds, threads, "sharer")
        loops.bind([], [], [*pure, rounds, sharer], [run])
        loops.stage.gpu_threads(sharer.var)
    else:
        most = floor_power(context.model.max_unrolled_operations / (4 * (update.operations + 2 * LOAD_COST)))
        serial, unrolled = loops.split_if_needed(steps, min(most, steps.extent if steps.is_fixed else 8), "step")
        loops.bind([], pure, serial, unrolled)


def _spread(
    loops: StageLoops, blocks: list[LoopVar], tile: list[LoopVar], lanes: int, threads: int, is_reader: bool
) -> None:
    """Threads take the tile's vectors in turn. A few rounds are unrolled, so that their loads overlap."""
    last, lane = loops.split_lanes(tile[-1], lanes)
    rounds, thread = loops.split(loops.fuse([*tile[:-1], last], "vector"), threads, "thread", "round")
    serial, unrolled = loops.split_if_needed(rounds, min(rounds.extent, 16 // lanes, 8), "burst")
    if is_reader:
        loops.bind(blocks, [thread], serial, unrolled, lane)
    else:
        loops.bind(blocks, [thread], serial, [*unrolled, *lane])
