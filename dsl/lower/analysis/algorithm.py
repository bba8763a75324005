"""The algorithm as lowering sees it: Functions, each with its stages and the region that is needed of it.

Bounds inference builds this from the user's Funcs, and no schedule changes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from pumice.runtime.dtypes import DType

from ...frontend.func import Func
from ...frontend.pipeline import Pipeline
from ...frontend.sources import Input, Source
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.expressions import Call, Local, calls_in
from ...ir.node import Node, Op, index_type
from ...ir.reducers import Reducer


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable that a stage loops over. The steps of a `reduction` axis depend on each other."""

    name: str = field(compare=False)
    var: Local
    span: Interval
    dimension: int | None = None  # for a Var, the dimension of the Func that it indexes
    reduction: bool = False

    @staticmethod
    def over(name: str, span: Interval, dimension: int | None = None, reduction: bool = False) -> Axis:
        lo, hi = max(span.lo.lo, index_type.min), min(span.hi.hi, index_type.max)
        limit = None if span.lo.op is span.hi.op is Op.CONST else ix.add(span.hi, 1)
        var = Local(name, index_type, lo, max(lo, hi), 2 + (dimension or 0), limit)
        return Axis(name, var, span, dimension, reduction)


@dataclass(eq=False)
class Function:
    """A Func, Input or constant, as lowering sees it. Only a Func has stages.

    `region` is the box of points that the pipeline needs, in the calls where the host condition `is_needed` holds.
    """

    source: Source = field(compare=False)
    name: str = field(compare=False)
    dtypes: tuple[DType, ...]
    axis_names: tuple[str, ...] = field(compare=False)
    region: Box = ()
    is_needed: Node = ix.FALSE
    stages: list[Stage] = field(default_factory=list, compare=False)
    is_output: bool = False
    fold: FoldLoop | None = None

    def calls(self, indices: Iterable[Node]) -> tuple[Call[Function], ...]:
        """A call for each value of its tuple."""
        arguments = tuple(indices)
        return tuple(Call(self, component, dtype, arguments) for component, dtype in enumerate(self.dtypes))

    @property
    def updated_input(self) -> Input | None:
        """The Input whose array it updates in place, if it does."""
        return self.source.in_place if isinstance(self.source, Func) else None

    def new_axes(self) -> tuple[Axis, ...]:
        return tuple(Axis.over(name, span, d) for d, (name, span) in enumerate(zip(self.axis_names, self.region)))

    @property
    def folds(self) -> tuple[FoldLoop, ...]:
        """Its fold and those around that, outermost first."""
        return (*self.fold.outer, self.fold) if self.fold else ()

    @property
    def is_state(self) -> bool:
        return self.fold is not None and self in self.fold.next_values

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Stage:
    """One definition of a Func: function[indices] = values where `condition` holds, over `axes`, outermost first."""

    function: Function
    number: int  # 0 for the first definition
    axes: tuple[Axis, ...]
    indices: tuple[Node, ...]
    values: tuple[Node, ...]
    where: str = field(compare=False)
    condition: Node = ix.TRUE
    reducer: Reducer | None = None
    only_guards_tail: bool = False  # whether `condition` is no user's, and merely ends a split that doesn't divide

    @property
    def name(self) -> str:
        return f"{self.function.name}.update({self.number - 1})" if self.number else self.function.name

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.indices, *self.values, self.condition)

    @cached_property
    def calls(self) -> list[Call[Function]]:
        return calls_in(self.expressions)

    @property
    def is_pointwise(self) -> bool:
        """Whether it writes every point of its function, each from a loop over that point alone."""
        return sum(axis.dimension is not None for axis in self.axes) == len(self.indices)

    @property
    def accumulates(self) -> bool:
        """Whether all steps of its reduction axes read and write one point, which can then stay in a register."""
        steps = {axis.var for axis in self.axes if axis.reduction}
        return all(steps.isdisjoint(index.free) and self.function not in index.free for index in self.indices) and all(
            call.args == self.indices for call in self.calls if call.callee is self.function
        )

    def mapped(self, change: Callable[[Node], Node]) -> Stage:
        reducer = self.reducer and self.reducer.mapped(change)
        indices, values = tuple(map(change, self.indices)), tuple(map(change, self.values))
        return replace(self, indices=indices, values=values, condition=change(self.condition), reducer=reducer)


@dataclass(eq=False)
class FoldLoop:
    """The loop of a `pu.fold`, along `axis`.

    A state's first stage sets its initial value. Its second runs at the end of every step, and copies the Function
    that `next_values` gives for it.
    """

    axis: Axis
    next_values: dict[Function, Function] = field(default_factory=dict)
    stopped: Function | None = None  # with `until`, the state that says whether an earlier step ended the fold
    outer: tuple[FoldLoop, ...] = ()  # the folds in whose steps it runs, outermost first

    @property
    def parent(self) -> FoldLoop | None:
        return self.outer[-1] if self.outer else None

    @cached_property
    def counter(self) -> Local:
        """Counts the steps, when the host runs the loop."""
        return ix.variable(self.axis.name, self.axis.span.extent, 1)


@dataclass(frozen=True)
class Requirement:
    """A host condition that each call must meet. `{0}`, `{1}`... in the message stand for `details`."""

    condition: Node
    message: str
    details: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Algorithm:
    pipeline: Pipeline
    functions: dict[Source, Function]  # producers first
    requirements: list[Requirement]
    host_index: Callable[[Node], Node]  # a user's expression of sizes and Params, as an index or a condition


def ragged_bounds(stage: Stage) -> list[tuple[Node, Node]]:
    """For each ragged RVar of the stage, the index that counts its steps, and the i32 at which they end."""
    tests = [each.args for each in build.conjuncts(stage.condition) if each.op is Op.LT]
    return [(build.cast(index_type, step), count.args[0]) for step, count in tests if count.op is Op.TRIP_COUNT]


def ragged_axes(stage: Stage) -> set[Axis]:
    return {axis for counter, _ in ragged_bounds(stage) for axis in stage.axes if axis.var in counter.free}


def copy_stage(target: Function, source: Function, number: int, where: str) -> Stage:
    axes = target.new_axes()
    indices = tuple(axis.var for axis in axes)
    return Stage(target, number, axes, indices, source.calls(indices), where)


def escaped(text: str) -> str:
    """`text` made safe to put in a Requirement's message."""
    return text.replace("{", "{{").replace("}", "}}")
