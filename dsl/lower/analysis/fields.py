"""The algorithm as lowering sees it. A schedule changes none of this."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from pumice.runtime.dtypes import DType

from ...frontend.pipeline import Pipeline
from ...frontend.sources import Source
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.node import Node, Op, Variable, index_type, make, walk
from ...ir.reducers import Reducer


@dataclass(frozen=True, eq=False)
class Axis:
    """A variable that a stage loops over. The steps of a `reduction` axis depend on each other."""

    name: str
    var: Node
    span: Interval
    dimension: int | None = None  # for a Var, the dimension of the Func that it indexes
    reduction: bool = False

    @staticmethod
    def over(name: str, span: Interval, dimension: int | None = None, reduction: bool = False) -> Axis:
        lo, hi = max(span.lo.lo, index_type.min), min(span.hi.hi, index_type.max)
        limit = None if span.lo.op is span.hi.op is Op.CONST else ix.add(span.hi, 1)
        var = make(Op.LOCAL, index_type, (), Variable(name, lo, max(lo, hi), 2 + (dimension or 0), limit))
        return Axis(name, var, span, dimension, reduction)


@dataclass(eq=False)
class Field:
    """A Func, Input or constant. Its `region` is needed whenever the host condition `active` holds."""

    source: Source
    name: str
    dtypes: tuple[DType, ...]
    axis_names: tuple[str, ...]
    region: Box = ()
    active: Node = ix.FALSE
    stages: list[Stage] = field(default_factory=list)
    is_output: bool = False
    fold: FoldGroup | None = None

    def calls(self, indices: Iterable[Node]) -> tuple[Node, ...]:
        arguments = tuple(indices)
        return tuple(make(Op.CALL, dtype, arguments, (self, part)) for part, dtype in enumerate(self.dtypes))

    def new_axes(self) -> tuple[Axis, ...]:
        return tuple(Axis.over(name, span, d) for d, (name, span) in enumerate(zip(self.axis_names, self.region)))

    @property
    def is_state(self) -> bool:
        return self.fold is not None and self in self.fold.following

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Stage:
    """One definition: field[indices] = values where `condition` holds, over `axes`, outermost first."""

    field: Field
    number: int  # 0 for the first definition
    axes: tuple[Axis, ...]
    indices: tuple[Node, ...]
    values: tuple[Node, ...]
    where: str
    condition: Node = ix.TRUE
    reducer: Reducer | None = None

    @property
    def name(self) -> str:
        return f"{self.field.name}.update({self.number - 1})" if self.number else self.field.name

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.indices, *self.values, self.condition)

    @cached_property
    def calls(self) -> list[Node]:
        return calls_in(self.expressions)

    @property
    def is_pointwise(self) -> bool:
        """Whether it writes every point of its field, each from a loop over that point alone."""
        return sum(axis.dimension is not None for axis in self.axes) == len(self.indices)

    @property
    def accumulates(self) -> bool:
        """Whether all steps of its reduction axes read and write one point, which can then stay in a register."""
        steps = {axis.var for axis in self.axes if axis.reduction}
        return all(steps.isdisjoint(index.free) and self.field not in index.free for index in self.indices) and all(
            call.args == self.indices for call in self.calls if call.value[0] is self.field
        )

    def mapped(self, change: Callable[[Node], Node]) -> Stage:
        reducer = self.reducer and replace(self.reducer, terms=tuple(map(change, self.reducer.terms)))
        indices, values = tuple(map(change, self.indices)), tuple(map(change, self.values))
        return replace(self, indices=indices, values=values, condition=change(self.condition), reducer=reducer)


@dataclass(eq=False)
class FoldGroup:
    """Each state's second stage, run at the end of every step along `axis`, copies its entry in `following`."""

    axis: Axis
    following: dict[Field, Field] = field(default_factory=dict)

    @cached_property
    def counter(self) -> Node:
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
    fields: dict[Source, Field]  # producers first
    requirements: list[Requirement]
    host_index: Callable[[Node], Node]  # a user's expression of sizes and Params, as an index or a condition


def calls_in(roots: Iterable[Node]) -> list[Node]:
    return [node for node in walk(roots) if node.op is Op.CALL]


def copy_stage(target: Field, source: Field, number: int, where: str) -> Stage:
    axes = target.new_axes()
    indices = tuple(axis.var for axis in axes)
    return Stage(target, number, axes, indices, source.calls(indices), where)


def nonempty(box: Iterable[Interval]) -> Node:
    return build.all_of(ix.less_equal(*span) for span in box)


def literal(text: str) -> str:
    """`text` made safe to put in a Requirement's message."""
    return text.replace("{", "{{").replace("}", "}}")
