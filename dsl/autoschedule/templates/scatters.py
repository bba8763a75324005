"""Associative updates whose steps choose the point that they change, as in a histogram.

Integers use atomics. Floats get a private copy of the result for each thread instead, so that runs repeat exactly.
"""

from __future__ import annotations

from ..analysis.loop_nests import Work
from ..machine import ceil_div, floor_power
from .context import Context
from .loops import Loop, Loops, total
from .pointwise import flat_threads, schedule_map
from .reductions import ordered_steps

_FEW_STEPS = 128
_LONGEST_ROW = 32
_MOST_PRIVATE_POINTS = 1 << 22


def schedule_scatter(context: Context, work: Work) -> None:
    sizes, machine, field, reducer = context.sizes, context.machine, work.stage.field, work.stage.reducer
    points, steps = sizes.count(work.pure), sizes.count(work.steps)
    if reducer is None or reducer.ops is None or steps < _FEW_STEPS or points >= machine.busy_threads:
        return schedule_map(context, work)
    own = {axis.dimension for axis in work.pure}
    scattered = [d for d in range(len(field.region)) if d not in own]
    names = [axis.name for axis in work.pure] + [field.axis_names[d] for d in scattered]
    extents = [field.region[d].extent for d in scattered]
    is_fixed = all(extent.lo == extent.hi > 0 for extent in extents)
    can_factor = is_fixed and None not in own and len(set(names)) == len(names) and not field.fold
    bins = [Loop(field.axis_names[d], extent.hi, True) for d, extent in zip(scattered, extents)]
    is_exact = all(dtype.bits == 32 and dtype.is_integer for dtype in field.dtypes)
    fits = _fits(context, work, bins)
    if is_exact and can_factor and fits and bins and steps >= 64 * total(bins) and not context.target.is_cpu:
        return _in_shared_memory(context, work, bins)
    if is_exact:
        return _with_atomics(context, work)
    copies = min(
        floor_power((steps / 4) ** 0.5 * 4),
        _MOST_PRIVATE_POINTS // sizes.points(field),
        steps // total(bins) if can_factor else 0,
    )
    return _in_private_copies(context, work, bins, copies) if copies >= 4 else schedule_map(context, work)


def _with_atomics(context: Context, work: Work) -> None:
    loops = context.loops(work)
    loops.stage.atomic()
    steps, pure = loops.each(ordered_steps(context, work)), loops.each(context.layouts.pure_axes(work))
    threads, width = context.machine.threads, min(floor_power(pure[-1].extent), 32) if pure else 1
    outer, column = loops.peel(loops.fuse(pure, "columns"), width, "column") if pure else ([], [])
    block, thread = loops.split(loops.fuse(steps, "steps"), max(threads // width, 1), "thread", "block")
    loops.arrange([*outer, block], [thread, *column])


def _in_shared_memory(context: Context, work: Work, bins: list[Loop]) -> None:
    """Each workgroup counts its share in shared memory, and then adds that to the whole."""
    loops, axes, units = context.loops(work), ordered_steps(context, work), context.target.compute_units
    steps, pure = loops.each(axes), loops.each(work.pure)
    threads, lanes = min(256, context.machine.most_threads), min(context.widest_vector(work, axes[-1]), 4)
    # If a step updates a short row, one thread does all of it, and finds its place only once.
    row = pure[-1:] if pure and pure[-1].is_fixed and work.pure[-1].dimension == len(work.indices) - 1 else []
    row = row if total(row) <= _LONGEST_ROW and _fits(context, work, [*bins, *row]) else []
    pure, bins, lanes = pure[: len(pure) - len(row)], [*bins, *row], 1 if row else lanes
    most = max(total(steps) * total(row) // max(4 * total(bins), threads * lanes), 1)
    count = min(ceil_div(4 * units, total(pure)), most)
    count = context.choose(work, "parts", count, [n for n in (count // 2, count * 2) if 1 <= n <= most])
    outer, lane = loops.split_lanes(steps[-1], lanes)
    pieces, thread = loops.split(loops.fuse([*steps[:-1], outer], "along"), threads, "thread")
    rounds, piece = loops.split(pieces, count, "piece", "round")
    partial, _ = loops.rfactor(piece)
    partial.stage.atomic()
    partial.arrange([], [thread], [rounds], [], lane or row)

    loops.current += [each for each in bins if each not in row]
    loops.stage.atomic()
    turns, adder = loops.split(loops.fuse(bins, "bins"), threads, "adder", "turn")
    loops.arrange([*pure, piece], [adder], [turns])
    context.schedule[partial.source].compute_at(loops.stage, piece.var).store_in("shared")


def _fits(context: Context, work: Work, bins: list[Loop]) -> bool:
    return total(bins) * 4 * len(work.target.dtypes) <= context.target.max_shared_bytes // 2


def _in_private_copies(context: Context, work: Work, bins: list[Loop], copies: int) -> None:
    loops, threads = context.loops(work), context.machine.threads
    steps, pure = loops.each(ordered_steps(context, work)), loops.each(work.pure)
    rounds, piece = loops.split(loops.fuse(steps, "steps"), copies, "piece", "round")
    partial, part = loops.rfactor(piece)
    context.schedule[partial.source].compute_root()
    partial.arrange(*flat_threads(partial, [*pure, part], min(threads, 32)), [rounds])
    _merge_copies(loops, [*pure, *bins], bins, piece, threads)


def _merge_copies(loops: Loops, points: list[Loop], bins: list[Loop], piece: Loop, threads: int) -> None:
    loops.current += bins
    rounds, merger = loops.split(piece, max(threads // 4, 1), "merger")
    blocks, columns = flat_threads(loops, points, min(4, threads)) if points else ([], [])
    loops.arrange(blocks, [merger, *columns], [rounds])
