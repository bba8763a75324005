"""Reductions down columns: neighbouring threads take neighbouring results, and those behind them share the steps."""

from __future__ import annotations

from ..analysis.loop_nests import Work
from ..machine import ceil_div, ceil_power, floor_power
from .context import Context
from .loops import Loop, Loops, total
from .pointwise import flat_threads

MOST_UNROLLED_ROUNDS = 8
_LONGEST_SOLO = 64  # loads by each thread, beyond which a second kernel pays if the device is idle


def choose_parts(context: Context, work: Work, workgroups: int, loads: int) -> int:
    """Among how many times more workgroups to divide a reduction in which each thread would do `loads`."""
    wanted = 8 * context.target.compute_units // workgroups
    is_long = loads > (_LONGEST_SOLO // 3 if wanted >= 64 else _LONGEST_SOLO)
    best = min(wanted, loads // 8) if is_long and wanted >= 4 else 1
    return context.choose(work, "parts", best, [n for n in (1, best // 2, best * 2, best * 4) if 1 <= n <= loads // 2])


def down_columns(
    context: Context, work: Work, loops: Loops, pure: list[Loop], own: list[Loop], steps: list[Loop], lanes: int
) -> None:
    """Each thread has all of the `own` loops, and `lanes` of the last pure one."""
    machine, units = context.machine, context.target.compute_units
    outer, lane = loops.split_lanes(pure[-1], lanes)
    columns, step = loops.fuse([*pure[:-1], outer], "columns"), loops.fuse(steps, "steps")
    is_large = columns.extent >= 32 * units or step.extent * columns.extent * lanes >= 1 << 22
    width = min(32 if is_large else 8 if columns.extent >= 8 * units else 4, ceil_power(columns.extent))
    width = min(width, machine.most_threads)
    most = min(machine.most_threads // width, ceil_power(step.extent))
    depth = min(most, 256 // width, ceil_power(step.extent / 4), ceil_power(4 * machine.busy_threads / columns.extent))
    depth = context.choose(work, "depth", depth, [n for n in (depth // 2, 2 * depth, 4 * depth) if 1 <= n <= most])
    block, column = loops.split(columns, width, "column", "block")
    parts = choose_parts(context, work, block.extent, ceil_div(step.extent, depth))
    rounds, thread = loops.split(step, depth, "thread", "round")
    if parts > 1:
        rounds, piece = loops.split(rounds, parts, "piece")
        partial, part = loops.rfactor(piece)
        partial.schedule[partial.source].compute_root()
        _bind(partial, [part, block], [thread, column], rounds, own, lane)
        rounds, thread = loops.split(piece, min(machine.most_threads // width, ceil_power(parts / 4)), "merger")
    _bind(loops, [block], [thread, column], rounds, own, lane)


def _bind(
    loops: Loops, blocks: list[Loop], threads: list[Loop], rounds: Loop, own: list[Loop], lane: list[Loop]
) -> None:
    is_short = rounds.is_fixed and rounds.extent <= MOST_UNROLLED_ROUNDS
    serial, unrolled = ([], [rounds]) if is_short else loops.peel(rounds, 4, "burst")
    loops.arrange(blocks, threads, serial, [*unrolled, *own], lane)


def in_chunks(context: Context, loops: Loops, pure: list[Loop], steps: list[Loop]) -> None:
    """On a processor, barriers cost more than a second kernel: each thread reduces a share on its own."""
    machine = context.machine
    count = min(ceil_power(4 * machine.busy_threads / total(pure)), floor_power(total(steps) / 64))
    rounds, piece = loops.split(loops.fuse(steps, "steps"), max(count, 2), "piece", "round")
    partial, part = loops.rfactor(piece)
    partial.schedule[partial.source].compute_root()
    partial.arrange(*flat_threads(partial, [part, *pure], machine.threads), [rounds])
    if pure:
        loops.arrange(*flat_threads(loops, pure, machine.threads))
