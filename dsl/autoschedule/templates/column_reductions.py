"""Column reductions: a pure axis is the contiguous one, so neighbouring threads take neighbouring results.

    total[j] = sum(a[k, j], k)

    total.update(0).split(j, block, column, 32).split(k, round, thread, 8)
         .reorder(block, thread, column, round).gpu_blocks(block).gpu_threads(thread, column)

A workgroup is a rectangle. It is a few columns wide, and the threads down each column share that column's reduction.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from .context import SchedulingContext
from .loops import LoopVar, StageLoops, trip_count
from .row_reductions import MAX_UNROLLED_ROUNDS, choose_splits


def schedule_column_reduction(
    context: SchedulingContext, nest: FusedNest, loops: StageLoops, pure: list[LoopVar], per_thread: list[LoopVar],
    reduction: list[LoopVar], lanes: int, runs: Sequence[LoopVar] = (),
) -> None:  # fmt: skip
    """Each thread runs the `per_thread` loops in full, and takes `lanes` neighbours along the last of `pure`.

    `runs` are further reduction loops, which are short and contiguous. Each thread runs those in full too.
    """
    outer, lane = loops.split_lanes(pure[-1], lanes)
    columns, steps = loops.fuse([*pure[:-1], outer], "columns"), loops.fuse(reduction, "steps")
    height, width = _choose_workgroup(context, nest, columns.extent, steps.extent, lanes)
    block, column = loops.split(columns, width, "column", "block")
    splits = choose_splits(context, nest, block.extent, ceil_div(steps.extent, height))
    rounds, thread = loops.split(steps, height, "thread", "round")

    def bind(
        stage: StageLoops, blocks: list[LoopVar], thread: LoopVar, rounds: LoopVar, runs: Sequence[LoopVar]
    ) -> None:
        is_short = rounds.is_fixed and rounds.extent <= MAX_UNROLLED_ROUNDS
        serial, unrolled = ([], [rounds]) if is_short else stage.split_if_needed(rounds, 4, "burst")
        inner, vectorized = (lane, runs) if runs else ([], lane)
        stage.bind(blocks, [thread, column], serial, [*unrolled, *per_thread, *inner], vectorized)

    if splits > 1:
        rounds, split = loops.split(rounds, splits, "piece")
        partial, part = loops.rfactor_to_kernel(split)
        bind(partial, [part, block], thread, rounds, runs)
        runs = ()
        rounds, thread = loops.split(split, min(context.machine.max_threads // width, ceil_power(splits / 4)), "merger")
    bind(loops, [block], thread, rounds, runs)


def _choose_workgroup(
    context: SchedulingContext, nest: FusedNest, columns: int, length: int, lanes: int
) -> tuple[int, int]:
    """The threads down each column, and the columns. Wide workgroups coalesce best, but narrow ones are more."""
    machine, units = context.machine, context.machine.compute_units
    is_large = columns >= 32 * units or length * columns * lanes >= 1 << 22
    width = min(32 if is_large else 8 if columns >= 8 * units else 4, ceil_power(columns), machine.max_threads)
    most = min(machine.max_threads // width, ceil_power(length))
    best = min(most, 256 // width, ceil_power(length / 4), ceil_power(4 * machine.busy_threads / columns))
    options = [n for n in (best // 2, 2 * best, 4 * best) if 1 <= n <= most]
    return context.choose(nest, Decision.THREADS_PER_COLUMN, best, options), width


def schedule_without_barriers(
    context: SchedulingContext, loops: StageLoops, pure: list[LoopVar], reduction: list[LoopVar]
) -> None:
    """Each thread reduces a part on its own, and a second kernel merges them. On a CPU that beats any barrier."""
    machine = context.machine
    splits = min(ceil_power(4 * machine.busy_threads / trip_count(pure)), floor_power(trip_count(reduction) / 64))
    rounds, split = loops.split(loops.fuse(reduction, "steps"), max(splits, 2), "piece", "round")
    partial, part = loops.rfactor_to_kernel(split)
    partial.bind(*partial.spread_over_threads([part, *pure], machine.workgroup_threads), [rounds])
    if pure:
        loops.bind(*loops.spread_over_threads(pure, machine.workgroup_threads))
