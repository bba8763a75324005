"""The statements of one stage: its loops, and for a reduction the accumulators that outlive them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Body, Buffer, For, LoopKind, Space
from ..plan.errors import schedule_error
from ..plan.loops import SEQUENTIAL_ROLES, Role
from ..plan.model import Placement
from .access import Point, is_atomic
from .allreduce import allreduce, assignment
from .instance import Instance, Level
from .teams import linearised

# More accumulators than this are not worth keeping in one thread's registers.
MOST_ACCUMULATORS = 1024
_KINDS = {Role.SERIAL: LoopKind.SERIAL, Role.UNROLLED: LoopKind.UNROLLED, Role.VECTORIZED: LoopKind.VECTORIZED}

# Puts a body inside some levels, together with whatever is computed at each.
Enclose = Callable[[Sequence[Level], Body], Body]


def loop_around(level: Level, body: Body) -> Body:
    return (For(level.var, level.extent, body, _KINDS[level.role]),) if level.repeats else body


def bare_loops(levels: Sequence[Level], body: Body) -> Body:
    for level in reversed(levels):
        body = loop_around(level, body)
    return body


def stage_body(
    point: Point, enclose: Enclose, subgroup_size: int, on_device: Callable[[Node], Node], fresh: Node,
    late_index: Placement | None,
) -> Body:  # fmt: skip
    """`fresh` holds at the points that an earlier iteration hasn't already left in storage.

    `late_index` is a Func that says which point is updated, but is computed only inside the reduction's loops.
    """
    instance = point.instance
    nest, stage = instance.nest, instance.nest.stage
    outer, inner = instance.levels[: instance.first_step], instance.levels[instance.first_step :]
    held = [level for level in inner if not level.loop.reduction and level.role in SEQUENTIAL_ROLES]
    size = ix.product(level.extent for level in held)
    across_threads = any(level.loop.reduction for level in instance.threads)
    is_search = stage.reducer is not None and stage.reducer.ops is None
    atomic = is_atomic(instance, point.memory)
    if not inner and nest.initial is None:
        return enclose(outer, _in_place(point, fresh))

    accumulates = stage.accumulates and late_index is None
    needs_partials = (across_threads and not (atomic and not accumulates)) or (nest.reordered and is_search)
    in_registers = nest.final is None and point.memory.storage(stage.field).buffers[0].space is Space.REGISTER
    can_hold = accumulates and size.hi <= MOST_ACCUMULATORS and size.lo == size.hi
    if needs_partials and not stage.accumulates:
        problem = f"each thread would do only a part of {stage.name} on its own copy of {stage.field.name}"
        raise schedule_error(instance.placement.blame, problem, nest, ['store_in("shared")'])
    if needs_partials and late_index is not None:
        problem = f"{late_index.field.name} says where {stage.name} merges its parts, after its reduction loops"
        raise schedule_error(late_index.blame, problem, nest, ["compute_at a loop outside them", "compute_root()"])
    if not can_hold and (needs_partials or nest.final is not None):
        problem = f"{stage.name} would need {size} accumulators in each thread, and the limit is {MOST_ACCUMULATORS}"
        raise schedule_error(None, problem, nest, ["reorder its pure loops outside its reduction loops"])
    if not needs_partials and (in_registers or not can_hold):
        start: Body = ()
        if nest.initial is not None:
            guard = build.all_of((point.in_tile, point.is_writer(stage.field), fresh))
            start = bare_loops(
                held, point.store(stage.field, stage.indices, tuple(map(point.lower, nest.initial)), guard)
            )
        return enclose(outer, start + enclose(inner, _in_place(point, fresh)))

    registers = tuple(Buffer(f"{stage.field.name}.sum", dtype, Space.REGISTER, size) for dtype in stage.field.dtypes)
    slot = linearised([level.var for level in held], [level.extent for level in held])
    totals = tuple(build.load(buffer, slot) for buffer in registers)
    own = stage.field.calls(stage.indices)
    lower = point.lowering(dict(zip(own, totals)))
    from_identity = needs_partials or atomic
    if from_identity:
        assert stage.reducer is not None
        first, step = stage.reducer.identity, stage.reducer.merge(totals, tuple(map(lower, stage.reducer.terms)))
    else:
        first, step = tuple(map(point.lower, nest.initial or own)), tuple(map(lower, stage.values))
    body = bare_loops(held, assignment(registers, slot, first))
    body += enclose(inner, assignment(registers, slot, step, build.all_of((point.in_steps, lower(stage.condition)))))
    if across_threads:
        assert stage.reducer is not None
        body += allreduce(instance, stage.reducer, registers, subgroup_size, on_device)
    return enclose(outer, body + bare_loops(held, point.finish(totals, fresh, from_identity)))


def _in_place(point: Point, fresh: Node) -> Body:
    """One step, straight on the Func's storage."""
    stage = point.instance.nest.stage
    guard = build.all_of(
        (point.in_tile, point.in_steps, point.is_writer(stage.field), point.lower(stage.condition), fresh)
    )
    if stage.reducer is not None and is_atomic(point.instance, point.memory):
        return point.store_atomically(tuple(map(point.lower, stage.reducer.terms)), guard)
    return point.store(stage.field, stage.indices, tuple(map(point.lower, stage.values)), guard)


def tile_levels(instance: Instance) -> tuple[list[Level], Level, list[Level]]:
    """A tensorized nest's pure levels, its one reduction level, and its row, column and depth."""
    return instance.levels[:-4], instance.levels[-4], instance.levels[-3:]
