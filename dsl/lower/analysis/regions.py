"""Bounds inference for whole Funcs: from the outputs' shapes back to what each input must hold.

A Func with a shape covers exactly that. Any other covers what its consumers and its own updates touch. No schedule is
involved, so which calls are refused never depends on one.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from pumice.runtime.errors import DefinitionError
from pumice.runtime.format.program import MAX_EXTENT

from ...frontend.func import Definition, Fold, Func
from ...frontend.pipeline import Pipeline
from ...frontend.schedule import axis_names
from ...frontend.sources import Input, Source
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.node import Node, Op, make
from ...ir.reducers import recognise
from .fields import Algorithm, Axis, Field, FoldGroup, Stage, copy_stage, literal, nonempty
from .gathers import with_tested_indices_clamped
from .needs import Need, covers, hull, merge_boxes, needs_of
from .ranges import Ranges
from .requirements import Requirements
from .translate import Translator


def infer_regions(pipeline: Pipeline) -> Algorithm:
    return _Inference(pipeline).run()


class _Inference:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        unused = [item for item in pipeline.inputs if isinstance(item, Input)]
        self.fields = {
            source: Field(source, pipeline.names[source], source.dtypes, axis_names(source))
            for source in (*unused, *pipeline.sources)
        }
        self.host = Translator(self.fields, pipeline.sizes, {})
        self.ranges = Ranges(self.host.index)
        self.needs: dict[Field, list[Need]] = {field: [] for field in self.fields.values()}
        self.requirements = Requirements()
        self.live = _needed_sources(pipeline)
        self.absorbed: set[tuple[Field, Box]] = set()
        self.folds: dict[Fold, FoldGroup] = {}

    def run(self) -> Algorithm:
        for output in self.pipeline.outputs:
            self.fields[output].is_output = True
        for field in self.fields.values():
            self._declare(field)
        for _, group in groupby(reversed(self.fields.values()), lambda field: field.fold or field):
            self._infer(list(group))
        self.requirements.add_fit(list(self.host.must_fit), {}, ix.TRUE, f"a size in {self.pipeline.name}")
        return Algorithm(self.pipeline, self.fields, list(self.requirements.by_condition.values()), self.host.index)

    def _declare(self, field: Field) -> None:
        source = field.source
        if _has_fixed_region(field):
            extents = [self.host.index(extent) for extent in source.extents or ()]
            field.region = tuple(Interval.sized(0, extent) for extent in extents)
            field.active = nonempty(field.region)
            for axis, extent in enumerate(extents):
                message = f"{source.where}: axis {axis} of {field.name} would have the size "
                valid = build.all_of((ix.nonnegative(extent), ix.less_equal(extent, MAX_EXTENT)))
                self.requirements.add(ix.TRUE, valid, literal(message) + "{0}; pass sizes that make it valid", extent)
        if isinstance(source, Func) and source.fold is not None:
            if source.fold not in self.folds:
                self.folds[source.fold] = FoldGroup(self._reduction_axis(source.fold.axis))
            field.fold = self.folds[source.fold]
            if source in source.fold.states and source in self.live:
                field.fold.following[field] = self.fields[source.fold.following[source.fold.states.index(source)]]

    def _reduction_axis(self, rvar: Node) -> Axis:
        span = Interval.sized(self.host.index(rvar.value.start), self.host.index(rvar.value.extent))
        return Axis.over(rvar.value.name, span, reduction=True)

    def _infer(self, group: list[Field]) -> None:
        """Infers one Func, or a whole fold. Either may need more of itself, so repeat until that settles."""
        ordered = sorted(group, key=lambda field: not field.is_state)
        for _ in range(len(group) + 3):
            pending = {field: len(self.needs[field]) for field in group}
            for field in ordered:
                self._size(field)
                pending[field] = len(self.needs[field])
                self._translate(field)
            growing = [field for field in ordered if self._absorb_late_needs(field, pending[field])]
            if not growing:
                return
        raise DefinitionError(
            f"{growing[0].source.where}: {growing[0].name} needs ever more of itself; declare its shape, "
            "and keep the indices of its updates inside that"
        )

    def _size(self, field: Field) -> None:
        if self.needs[field]:
            field.region, field.active = hull(self.needs[field])
        elif not _has_fixed_region(field):
            field.region = (Interval.sized(0, 0),) * field.source.ndim

    def _absorb_late_needs(self, field: Field, count: int) -> bool:
        late = [need for need in self.needs[field][count:] if (field, need.box) not in self.absorbed]
        del self.needs[field][count:]
        if not late or (count and all(covers(field.region, need.box) for need in late)):
            return False
        if count:
            self.absorbed.update((field, need.box) for need in late)
            self.needs[field] = [Need(merge_boxes([field.region, *[need.box for need in late]]), field.active)]
        else:
            self.needs[field] = [hull(late)]
        return True

    def _translate(self, field: Field) -> None:
        source = field.source
        if not isinstance(source, Func):
            return
        field.stages = [self._stage(field, number, each) for number, each in enumerate(source.definitions)]
        if field.fold is not None and field.is_state:
            field.stages.append(copy_stage(field, field.fold.following[field], 1, source.where))
        for stage in field.stages:
            ranges, active = self._domain(stage.field, stage.axes, stepping=field.fold is not None)
            if field.is_state and stage.number == 0:
                active = field.active
            for producer, needs in needs_of(stage, ranges, active).items():
                if not _has_fixed_region(producer):
                    self.needs[producer] += needs
                else:
                    for need in needs:
                        self.requirements.add_within(producer, need, stage)

    def _domain(self, field: Field, axes: tuple[Axis, ...], stepping: bool) -> tuple[dict[Node, Interval], Node]:
        axes += (field.fold.axis,) if field.fold and stepping else ()
        runs = nonempty(axis.span for axis in axes if axis.dimension is None)
        return {axis.var: axis.span for axis in axes}, build.all_of((field.active, runs))

    def _stage(self, field: Field, number: int, definition: Definition) -> Stage:
        definition = with_tested_indices_clamped(field.source, _as_search(field.source, definition))
        pure = {
            index: Axis.over(index.value, field.region[d], d)
            for d, index in enumerate(definition.indices)
            if index.op is Op.VAR
        }
        named = pure | {rvar: self._reduction_axis(rvar) for rvar in definition.rvars}
        variables = {node: axis.var for node, axis in named.items()}
        func = field.source
        if isinstance(func, Func) and func.fold and field.fold:
            variables[func.fold.axis] = field.fold.axis.var
        context = f"{definition.where}: {field.name}"
        translator = Translator(self.fields, self.pipeline.sizes, variables, self.ranges, context)
        indices = tuple(translator.bounded_index(index, field.name) for index in definition.indices)
        values = tuple(map(translator.value, definition.values))
        reducer = recognise(func.calls(definition.indices), definition.values, definition.rvars) if number else None
        if reducer and not any(func in node.free for node in (definition.condition, *definition.indices)):
            reducer = replace(reducer, terms=tuple(map(translator.value, reducer.terms)))
        else:
            reducer = None
        axes, condition = tuple(named.values()), translator.value(definition.condition)
        stage = Stage(field, number, axes, indices, values, definition.where, condition, reducer)
        self.requirements.add_fit([*translator.must_fit, condition, *values], *self._domain(field, axes, True), context)
        return replace(stage, axes=tuple(_independent_if_so(stage, axis) for axis in axes)) if number else stage


def _needed_sources(pipeline: Pipeline) -> set[Source]:
    """All but the states of folds that no result depends on."""
    pending: list[Source] = [*pipeline.outputs, *[f for f in pipeline.sources if isinstance(f, Func) and f.in_place]]
    found: set[Source] = set()
    while pending:
        if (source := pending.pop()) not in found and isinstance(source, Func):
            found.add(source)
            pending += [item for each in source.definitions for item in each.free if isinstance(item, Source)]
            if source.fold is not None and source in source.fold.states:
                pending.append(source.fold.following[source.fold.states.index(source)])
    return found


def _has_fixed_region(field: Field) -> bool:
    return field.source.extents is not None or (field.is_output and field.source.ndim == 0)


def _as_search(func: Source, definition: Definition) -> Definition:
    """`pu.when(new > best, (new, r))` as the selects that an argmax is recognised by, if it is one."""
    if func not in definition.condition.free or any(index.op is not Op.VAR for index in definition.indices):
        return definition
    current = func.calls(definition.indices)
    pairs = zip(definition.values, current)
    values = tuple(make(Op.SELECT, old.dtype, (definition.condition, new, old)) for new, old in pairs)
    is_search = recognise(current, values, definition.rvars) is not None
    return replace(definition, values=values, condition=ix.TRUE) if is_search else definition


def _independent_if_so(stage: Stage, axis: Axis) -> Axis:
    """An RVar whose every step touches its own slice, as in f[start + r] = ..., may run in parallel like a Var."""
    others = {other.var for other in stage.axes if other is not axis}
    own_reads = [call for call in stage.calls if call.value[0] is stage.field]
    for d, index in enumerate(stage.indices):
        alone = ix.coefficient_of(index, axis.var) and others.isdisjoint(index.free) and not index.is_opaque
        if alone and all(call.args[d] is index for call in own_reads):
            return replace(axis, reduction=False)
    return axis
