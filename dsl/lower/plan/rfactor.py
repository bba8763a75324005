"""rfactor: splits an associative update into partial results, and an update that merges them.

    total[()] += a[256*ko + ki]     becomes, with rfactor(ko, v),     partial[v] = 0
                                                                      partial[v] += a[256*v + ki]
                                                                      total[()] += partial[ko]

The reduction loop `ko` has become the pure loop `v`, which may run in parallel.
"""

from __future__ import annotations

from dataclasses import replace

from ...frontend.directives import Directive
from ...frontend.func import Func
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval, nonempty
from ...ir.node import Node
from ..analysis.algorithm import Axis, Function, Stage
from .loop_directives import LoopEditor
from .loops import SEQUENTIAL_ROLES, Fuse, Loop, LoopNest, Role, Split
from .placements import Placement, Plan


def rfactor(
    plan: Plan, placement: Placement, nest: LoopNest, directive: Directive, loop_name: str, var_name: str, handle: Func
) -> None:
    loop = _checked_loop(LoopEditor(nest, directive), loop_name, var_name)
    stage, function = nest.stage, placement.function
    assert stage.reducer is not None

    # Each RVar loop, as it has been split so far, becomes an axis of the partial update.
    extents = nest.extents({axis: axis.span.extent for axis in stage.axes})
    rvar_loops = [each for each in nest.loops if all(axis.dimension is None for axis in nest.axes_of(each))]
    new_axes = {each: Axis.over(each.name, Interval.sized(0, extents[each]), None, True) for each in rvar_loops}
    kept = new_axes[loop] = Axis.over(var_name, new_axes[loop].span, 0)
    counters = {each: new_axes[each].var if each in new_axes else ix.ZERO for each in nest.loops}
    offsets, guards = nest.offsets(counters, extents)
    moved = build.substitution(
        {axis.var: ix.add(axis.span.lo, offsets[axis]) for axis in stage.axes if axis.dimension is None}
    )
    in_range = [guard for each, guard in guards if all(axis.dimension is None for axis in nest.axes_of(each))]

    is_needed = build.all_of((function.is_needed, nonempty((kept.span,))))
    partial = Function(
        handle, handle.name, function.dtypes, (var_name, *function.axis_names), (kept.span, *function.region), is_needed
    )
    partial.fold = function.fold
    pure = {axis: replace(axis, dimension=axis.dimension + 1) for axis in stage.axes if axis.dimension is not None}
    indices = (kept.var, *map(moved, stage.indices))
    reducer = stage.reducer.out_of_order().mapped(moved)
    axes = (kept, *pure.values(), *[axis for axis in new_axes.values() if axis is not kept])
    condition = build.all_of((moved(stage.condition), *in_range))
    values = reducer.merge(partial.calls(indices), reducer.terms)
    first_axes, only_guards_tail = partial.new_axes(), stage.condition is ix.TRUE or stage.only_guards_tail
    partial.stages = [
        Stage(partial, 0, first_axes, tuple(axis.var for axis in first_axes), reducer.identity, directive.where),
        Stage(partial, 1, axes, indices, values, directive.where, condition, reducer, only_guards_tail),
    ]
    derived = plan.add(partial)
    derived.redirects = placement.redirects
    _repeat_pure_splits(nest, derived.nests[1], pure)
    order = [derived.nests[1].named(var_name if each is loop else each.name) for each in nest.loops]
    derived.nests[1].reorder([each for each in order if each is not None])
    for old, new in zip(nest.loops, order):
        if new is not None and old in nest.roles:
            derived.nests[1].bind([new], nest.role(old))
            derived.nests[1].scheduled = True

    merging = LoopNest.of(_merge_stage(stage, partial, loop_name))
    _repeat_pure_splits(
        nest, merging, {old: new for old in pure for new in merging.roots if new.dimension == old.dimension}
    )
    merging.reordered = True  # the partial results don't follow the order of the steps
    placement.nests[directive.definition] = merging


def _checked_loop(editor: LoopEditor, loop_name: str, var_name: str) -> Loop:
    nest = editor.nest
    (loop,) = editor.find(loop_name)
    rvar_loops = [each for each in nest.loops if all(axis.dimension is None for axis in nest.axes_of(each))]
    if loop not in rvar_loops:
        raise editor.error(f"{loop_name} is not an RVar's loop", [each.name for each in rvar_loops])
    editor.require_associative("regroups the update's steps")
    if nest.deterministic:
        raise editor.error(
            "the update is already deterministic", ["rfactor first, then schedule each of the two stages"]
        )
    is_first = nest.keeps_reduction_order() and (nest.reduction_order() or [])[:1] == [loop]
    if nest.stage.reducer and not nest.stage.reducer.commutes and not is_first:
        problem = "the operation may not commute, so each partial result must take consecutive steps"
        raise editor.error(problem, ["rfactor the outermost reduction loop, before any reorder of them"])
    if editor.directive.variant:
        raise editor.error("a specialization may change only loops", ["rfactor before specializing"])
    mixed = [each for each in nest.loops if len({axis.dimension is None for axis in nest.axes_of(each)}) > 1]
    if mixed or nest.role(loop) is not Role.SERIAL or len(nest.having(*SEQUENTIAL_ROLES)) < len(nest.loops):
        raise editor.error("loops are already bound or fused", ["rfactor first, then schedule each of the two stages"])
    if var_name != loop_name and (nest.named(var_name) or var_name in nest.stage.function.axis_names):
        raise editor.error(f"the name {var_name} would stand for two loops", ["a Var that this Func doesn't use yet"])
    return loop


def _merge_stage(stage: Stage, partial: Function, loop_name: str) -> Stage:
    assert stage.reducer is not None
    own = {axis.dimension: axis for axis in stage.axes}
    axes = [own.get(axis.dimension, axis) for axis in stage.function.new_axes()]
    step = Axis.over(loop_name, partial.region[0], None, True)
    indices: tuple[Node, ...] = tuple(axis.var for axis in axes)
    reducer = replace(stage.reducer, terms=partial.calls((step.var, *indices)))
    values = reducer.append(stage.function.calls(indices), reducer.terms)
    return Stage(stage.function, stage.number, (*axes, step), indices, values, stage.where, ix.TRUE, reducer)


def _repeat_pure_splits(old: LoopNest, new: LoopNest, axes: dict[Axis, Axis]) -> None:
    """Repeats on `new` the splits and fuses that `old` made of its Vars."""
    loops = {old.roots[before]: new.roots[after] for before, after in axes.items()}
    for split in old.splits:
        if isinstance(split, Split) and split.parent in loops:
            loops[split.outer], loops[split.inner] = new.split(
                loops[split.parent], split.outer.name, split.inner.name, split.factor
            )
        elif isinstance(split, Fuse) and split.outer in loops:
            loops[split.fused] = new.fuse((loops[split.outer], loops[split.inner]), split.fused.name)
    new.reorder([loops[each] for each in old.loops if each in loops])
