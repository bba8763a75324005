"""Bounds inference for whole Funcs: from the outputs' shapes back to what each input must hold.

A Func with a shape covers exactly that. Any other covers what its consumers read and its own updates touch. So Funcs
are visited consumers first, and each passes its required regions on to its producers:

    rows[y, x] = img[y, x] + img[y, x + 1]           out  covers [0, H - 1] × [0, W - 1], its shape
    out[y, x] = rows[y - 1, x] + rows[y + 1, x]      rows covers [-1, H]    × [0, W - 1]
                                                     img  must hold [-1, H] × [0, W], so no call can pass

What is required of an Input, or of a Func with a shape, becomes a check on each call. No schedule is involved, so which
calls are refused never depends on one. `describe/compute_regions.py` repeats the analysis inside a kernel's loops.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.errors import DefinitionError
from pumice.runtime.format.program import MAX_EXTENT

from ...frontend.directives import axis_names
from ...frontend.func import Definition, Fold, Func, by_fold
from ...frontend.pipeline import Pipeline, direct_uses
from ...frontend.sources import Input, Source
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval, covers, nonempty
from ...ir.effects import notices_in
from ...ir.expressions import RVarRef, VarRef
from ...ir.node import Node, Op, make
from ...ir.path_conditions import with_path_conditions
from ...ir.reducers import recognise
from .algorithm import Algorithm, Axis, FoldLoop, Function, Stage, copy_stage, escaped
from .races import with_parallel_axes
from .required_regions import RequiredRegion, bounding_region, required_regions
from .requirements import Requirements
from .searches import with_search_reducer
from .tested_indices import with_tested_indices_clamped
from .translate import Translator
from .user_values import bounds_of_user_values


def infer_bounds(pipeline: Pipeline) -> Algorithm:
    return _Inference(pipeline).run()


class _Inference:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        unused = [item for item in pipeline.inputs if isinstance(item, Input)]
        self.functions = {
            source: Function(source, pipeline.names[source], source.dtypes, axis_names(source))
            for source in (*unused, *pipeline.sources)
        }
        self.host = Translator(self.functions, pipeline.sizes, {})
        self.value_bounds = bounds_of_user_values(self.host.index)
        self.required: dict[Function, list[RequiredRegion]] = {function: [] for function in self.functions.values()}
        self.requirements = Requirements()
        self.live = _needed_sources(pipeline)
        # The spans that an axis has already grown to hold, each under its tests of sizes. The prover may not see that
        # it holds them, so they are remembered.
        self.absorbed: set[tuple[Function, int, Interval, Node]] = set()
        self.update_tests: set[Node] = set()  # what each `pu.when` tests
        self.folds: dict[Fold, FoldLoop] = {}

    def run(self) -> Algorithm:
        for output in self.pipeline.outputs:
            self.functions[output].is_output = True
        for function in self.functions.values():
            self._declare(function)
        for _, group in reversed(by_fold(self.functions)):
            self._infer([self.functions[source] for source in _consumers_first(group, 0)])
        self.requirements.add_fit(list(self.host.must_fit), {}, ix.TRUE, f"a size in {self.pipeline.name}")
        return Algorithm(self.pipeline, self.functions, list(self.requirements.by_condition.values()), self.host.index)

    def _declare(self, function: Function) -> None:
        source = function.source
        if _has_fixed_region(function):
            extents = [self.host.index(extent) for extent in source.extents or ()]
            function.region = tuple(Interval.sized(0, extent) for extent in extents)
            function.is_needed = nonempty(function.region)
            for axis, extent in enumerate(extents):
                message = f"{source.where}: axis {axis} of {function.name} would have the size "
                valid = build.all_of((ix.nonnegative(extent), ix.less_equal(extent, MAX_EXTENT)))
                self.requirements.add(ix.TRUE, valid, escaped(message) + "{0}; pass sizes that make it valid", extent)
        if isinstance(source, Func) and source.fold is not None:
            if source.fold not in self.folds:
                self.folds[source.fold] = FoldLoop(
                    self._reduction_axis(source.fold.axis), outer=tuple(self.folds[each] for each in source.folds[:-1])
                )
            function.fold = self.folds[source.fold]
            if source.fold.until and source is source.fold.states[-1] and source in self.live:
                function.fold.stopped = function
            if source in source.fold.states and source in self.live:
                function.fold.next_values[function] = self.functions[
                    source.fold.next_values[source.fold.states.index(source)]
                ]

    def _reduction_axis(self, rvar: RVarRef) -> Axis:
        span = Interval.sized(self.host.index(rvar.start), self.host.index(rvar.extent))
        return Axis.over(rvar.name, span, reduction=True)

    def _infer(self, group: list[Function]) -> None:
        """Infers one Func, or a whole fold. Either may read itself outside its region, so repeat to a fixed point."""
        for _ in range(len(group) + 3):
            pending = {function: len(self.required[function]) for function in group}
            for function in group:
                self._set_region(function)
                pending[function] = len(self.required[function])
                self._translate(function)
            growing = [function for function in group if self._grows(function, pending[function])]
            if not growing:
                return
        raise DefinitionError(
            f"{growing[0].source.where}: {growing[0].name} needs ever more of itself; declare its shape, "
            "and keep the indices of its updates inside that"
        )

    def _set_region(self, function: Function) -> None:
        if self.required[function]:
            function.region, function.is_needed = bounding_region(self.required[function])
        elif not _has_fixed_region(function):
            function.region = (Interval.sized(0, 0),) * function.source.ndim

    def _grows(self, function: Function, count: int) -> bool:
        """Whether its region must grow to hold what was required of it after the first `count` regions."""
        late = self.required[function][count:]
        del self.required[function][count:]
        spans = {(function, d, span, self._size_tests(each)) for each in late for d, span in enumerate(each.box)}
        is_held = all(covers((function.region[d],), (span,)) for _, d, span, _ in spans - self.absorbed)
        if not late or (count and is_held):
            return False
        if count:
            self.absorbed |= spans
            added = [RequiredRegion(r.box, build.all_of((function.is_needed, self._size_tests(r)))) for r in late]
            self.required[function] = [bounding_region([RequiredRegion(function.region, function.is_needed), *added])]
        else:
            self.required[function] = [bounding_region(late)]
        return True

    def _size_tests(self, region: RequiredRegion) -> Node:
        """The part of its condition that a `pu.when` states. The rest changes as regions grow, and may never settle."""
        return build.all_of(part for part in build.conjuncts(region.is_needed) if part in self.update_tests)

    def _translate(self, function: Function) -> None:
        """Makes its stages, over its region as it now stands, and records what they require of others."""
        source = function.source
        if not isinstance(source, Func):
            return
        function.stages = [self._stage(function, number, each) for number, each in enumerate(source.definitions)]
        if function.fold is not None and function.is_state:
            fold, step = function.fold, copy_stage(function, function.fold.next_values[function], 1, source.where)
            if fold.stopped is not None and fold.stopped is not function:
                step = replace(step, condition=build.invert(fold.next_values[fold.stopped].calls(())[0]))
            function.stages.append(step)
        for stage in function.stages:
            self.update_tests.update(build.conjuncts(stage.condition))
            ranges, runs = self._domain(stage.function, stage.axes)
            if function.is_state and stage.number == 0:
                runs = function.is_needed
            for producer, regions in required_regions(stage, ranges, runs).items():
                if not _has_fixed_region(producer):
                    self.required[producer] += regions
                else:
                    for region in regions:
                        self.requirements.add_within(producer, region, stage)

    def _domain(self, function: Function, axes: tuple[Axis, ...]) -> tuple[dict[Node, Interval], Node]:
        """The range of each variable of a stage, and the host condition under which it runs at all."""
        axes += tuple(fold.axis for fold in function.folds)
        has_steps = nonempty(axis.span for axis in axes if axis.dimension is None)
        return {axis.var: axis.span for axis in axes}, build.all_of((function.is_needed, has_steps))

    def _stage(self, function: Function, number: int, definition: Definition) -> Stage:
        if self.pipeline.derived:  # The host's value is used throughout, since a device might round otherwise.
            definition = definition.mapped(build.substitution_as_written(self.pipeline.derived))
        definition = with_tested_indices_clamped(function.source, _as_search(function.source, definition))
        pure: dict[Node, Axis] = {
            index: Axis.over(index.name, function.region[d], d)
            for d, index in enumerate(definition.indices)
            if isinstance(index, VarRef)
        }
        named = pure | {rvar: self._reduction_axis(rvar) for rvar in definition.rvars}
        variables: dict[Node, Node] = {node: axis.var for node, axis in named.items()}
        func = function.source
        if isinstance(func, Func):
            variables |= {fold.axis: self.folds[fold].axis.var for fold in func.folds}
            definition = _with_no_effects_after_stopping(func, definition)
        context = f"{definition.where}: {function.name}"
        translator = Translator(self.functions, self.pipeline.sizes, variables, self.value_bounds, context)
        indices = tuple(translator.bounded_index(index, function.name) for index in definition.indices)
        values = tuple(map(translator.value, definition.values))
        reducer = recognise(func.calls(definition.indices), definition.values, definition.rvars) if number else None
        if not (reducer and reducer.ops) and (own := definition.reducer):
            combined, neutral = (tuple(map(translator.value, each)) for each in (own.combined, own.neutral))
            reducer = replace(own, combined=combined, neutral=neutral)
        if reducer and not any(func in node.free for node in (definition.condition, *definition.indices)):
            reducer = reducer.mapped(translator.value)
        else:
            reducer = None
        axes, condition = tuple(named.values()), translator.value(definition.condition)
        stage = Stage(function, number, axes, indices, values, definition.where, condition, reducer)
        stage, positions = with_search_reducer(with_parallel_axes(stage))
        self.requirements.add_fit(
            [*translator.must_fit, *positions, condition, *values], *self._domain(function, axes), context
        )
        return stage


def _consumers_first(sources: list[Source], depth: int) -> list[Source]:
    """A fold's states come before its body, since only they are read from outside."""
    ordered: list[Source] = []
    for fold, group in reversed(by_fold(sources, depth)):
        count = len(fold.states) if fold else 1
        ordered += [*reversed(group[:count]), *_consumers_first(group[count:], depth + 1)]
    return ordered


def _with_no_effects_after_stopping(func: Func, definition: Definition) -> Definition:
    """The step at which `until` holds is computed, and then discarded. It must not print, or fail a check."""
    tests = [fold.until for fold in func.folds if fold.until and func not in fold.states]
    if not tests or not notices_in(definition.expressions):
        return definition
    goes_on = build.all_of(build.invert(test.calls(())[0]) for test in tests if func not in _read_in_step(test))
    terms = definition.reducer.terms if definition.reducer else ()
    return definition.mapped(with_path_conditions([(root, goes_on) for root in (*definition.expressions, *terms)]))


def _read_in_step(func: Func) -> set[Source]:
    """`func`, and all that its fold's step computes for it."""
    found, pending = set[Source](), list[Source]([func])
    while pending:
        if (source := pending.pop()) not in found and isinstance(source, Func) and func.fold in source.folds:
            found.add(source)
            pending += direct_uses(source) if func.fold and source not in func.fold.states else ()
    return found


def _needed_sources(pipeline: Pipeline) -> set[Source]:
    """All but the states of folds that no result depends on."""
    pending: list[Source] = [*pipeline.outputs, *[f for f in pipeline.sources if isinstance(f, Func) and f.in_place]]
    found: set[Source] = set()
    while pending:
        if (source := pending.pop()) not in found and isinstance(source, Func):
            found.add(source)
            pending += [item for each in source.definitions for item in each.free if isinstance(item, Source)]
            if source.fold is not None and source in source.fold.states:
                pending.append(source.fold.next_values[source.fold.states.index(source)])
                pending += source.fold.states[-1:] if source.fold.until else ()
    return found


def _has_fixed_region(function: Function) -> bool:
    return function.source.extents is not None or (function.is_output and function.source.ndim == 0)


def _as_search(func: Source, definition: Definition) -> Definition:
    """If the update is an argmax written as `pu.when(new > best, (new, r))`, the same update written with selects."""
    if func not in definition.condition.free or any(index.op is not Op.VAR for index in definition.indices):
        return definition
    current = func.calls(definition.indices)
    pairs = zip(definition.values, current)
    values = tuple(make(Op.SELECT, old.dtype, (definition.condition, new, old)) for new, old in pairs)
    is_search = recognise(current, values, definition.rvars) is not None
    return replace(definition, values=values, condition=ix.TRUE) if is_search else definition
