"""rfactor: splits an associative update into partial results, and an update that merges them."""

from __future__ import annotations

from dataclasses import replace

from ...frontend.schedule import Directive
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval
from ...ir.node import Node
from ..analysis.fields import Axis, Field, Stage, nonempty
from .loops import SEQUENTIAL_ROLES, Fuse, Loop, Nest, Role, Split
from .model import Placement, Plan
from .reshape import Reshaper


def rfactor(plan: Plan, placement: Placement, nest: Nest, directive: Directive) -> None:
    loop_name, var_name, handle = directive.args
    loop = _checked_loop(Reshaper(nest, directive), loop_name, var_name)
    stage, field = nest.stage, placement.field
    assert stage.reducer is not None

    # Each RVar loop, as it has been split so far, becomes an axis of the partial update.
    extents = nest.extents({axis: axis.span.extent for axis in stage.axes})
    stepping = [each for each in nest.loops if all(axis.dimension is None for axis in nest.axes_of(each))]
    new_axes = {each: Axis.over(each.name, Interval.sized(0, extents[each]), None, True) for each in stepping}
    kept = new_axes[loop] = Axis.over(var_name, new_axes[loop].span, 0)
    counters = {each: new_axes[each].var if each in new_axes else ix.ZERO for each in nest.loops}
    offsets, guards = nest.offsets(counters, extents)
    moved = build.substitution(
        {axis.var: ix.add(axis.span.lo, offsets[axis]) for axis in stage.axes if axis.dimension is None}
    )
    in_range = [guard for each, guard in guards if all(axis.dimension is None for axis in nest.axes_of(each))]

    active = build.all_of((field.active, nonempty((kept.span,))))
    partial = Field(
        handle, handle.name, field.dtypes, (var_name, *field.axis_names), (kept.span, *field.region), active
    )
    partial.fold = field.fold
    pure = {axis: replace(axis, dimension=axis.dimension + 1) for axis in stage.axes if axis.dimension is not None}
    indices = (kept.var, *map(moved, stage.indices))
    reducer = replace(stage.reducer, terms=tuple(map(moved, stage.reducer.terms)), absorb=stage.reducer.merge)
    axes = (kept, *pure.values(), *[axis for axis in new_axes.values() if axis is not kept])
    condition = build.all_of((moved(stage.condition), *in_range))
    values = reducer.merge(partial.calls(indices), reducer.terms)
    first_axes = partial.new_axes()
    partial.stages = [
        Stage(partial, 0, first_axes, tuple(axis.var for axis in first_axes), reducer.identity, directive.where),
        Stage(partial, 1, axes, indices, values, directive.where, condition, reducer),
    ]
    derived = plan.add(partial)
    derived.redirects = placement.redirects
    _carry_pure_steps(nest, derived.nests[1], pure)
    order = [derived.nests[1].named(var_name if each is loop else each.name) for each in nest.loops]
    derived.nests[1].reorder([each for each in order if each is not None])
    for old, new in zip(nest.loops, order):
        if new is not None and old in nest.roles:
            derived.nests[1].roles[new], derived.nests[1].scheduled = nest.role(old), True

    merging = Nest(_merge_stage(stage, partial, loop_name))
    _carry_pure_steps(
        nest, merging, {old: new for old in pure for new in merging.roots if new.dimension == old.dimension}
    )
    merging.reordered = True  # the partial results don't follow the order of the steps
    placement.nests[directive.definition] = merging


def _checked_loop(reshaper: Reshaper, loop_name: str, var_name: str) -> Loop:
    nest = reshaper.nest
    (loop,) = reshaper.find(loop_name)
    stepping = [each for each in nest.loops if all(axis.dimension is None for axis in nest.axes_of(each))]
    if loop not in stepping:
        raise reshaper.error(f"{loop_name} is not an RVar's loop", [each.name for each in stepping])
    reshaper.require_associative("regroups the update's steps")
    if reshaper.directive.variant:
        raise reshaper.error("a specialization may change only loops", ["rfactor before specializing"])
    mixed = [each for each in nest.loops if len({axis.dimension is None for axis in nest.axes_of(each)}) > 1]
    if mixed or nest.role(loop) is not Role.SERIAL or len(nest.having(*SEQUENTIAL_ROLES)) < len(nest.loops):
        raise reshaper.error(
            "loops are already bound or fused", ["rfactor first, then schedule each of the two stages"]
        )
    if var_name != loop_name and (nest.named(var_name) or var_name in nest.stage.field.axis_names):
        raise reshaper.error(f"the name {var_name} would stand for two loops", ["a Var that this Func doesn't use yet"])
    return loop


def _merge_stage(stage: Stage, partial: Field, loop_name: str) -> Stage:
    assert stage.reducer is not None
    own = {axis.dimension: axis for axis in stage.axes}
    axes = [own.get(axis.dimension, axis) for axis in stage.field.new_axes()]
    step = Axis.over(loop_name, partial.region[0], None, True)
    indices: tuple[Node, ...] = tuple(axis.var for axis in axes)
    reducer = replace(stage.reducer, terms=partial.calls((step.var, *indices)))
    values = reducer.absorb(stage.field.calls(indices), reducer.terms)
    return Stage(stage.field, stage.number, (*axes, step), indices, values, stage.where, ix.TRUE, reducer)


def _carry_pure_steps(old: Nest, new: Nest, axes: dict[Axis, Axis]) -> None:
    """Repeats on `new` the splits and fuses that `old` made of its Vars."""
    loops = {old.roots[before]: new.roots[after] for before, after in axes.items()}
    for step in old.steps:
        if isinstance(step, Split) and step.parent in loops:
            loops[step.outer], loops[step.inner] = new.split(
                loops[step.parent], step.outer.name, step.inner.name, step.factor
            )
        elif isinstance(step, Fuse) and step.outer in loops:
            loops[step.fused] = new.fuse((loops[step.outer], loops[step.inner]), step.fused.name)
    new.reorder([loops[each] for each in old.loops if each in loops])
