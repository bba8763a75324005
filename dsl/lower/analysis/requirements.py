"""The checks that a call must pass before anything is dispatched. Those that always hold are dropped."""

from __future__ import annotations

from pumice.runtime.errors import DefinitionError

from ...frontend.sources import Input
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Interval
from ...ir.node import Node, Op, fits_index, index_type, needs_whole_operands, walk
from ...ir.prover import facts_of, unless_proven
from .algorithm import Function, Requirement, Stage, escaped
from .required_regions import RequiredRegion


class Requirements:
    def __init__(self) -> None:
        self.by_condition: dict[Node, Requirement] = {}

    def add(self, applies: Node, condition: Node, message: str, *details: Node) -> None:
        """`condition` must hold in every call in which `applies` does."""
        if condition is not ix.TRUE and applies is not ix.FALSE:
            condition = build.any_of((build.invert(applies), unless_proven(condition, facts_of(applies))))
            if condition is not ix.TRUE:
                self.by_condition.setdefault(condition, Requirement(condition, message, details))

    def add_within(self, producer: Function, required: RequiredRegion, stage: Stage) -> None:
        """What `stage` needs of `producer` must lie inside its shape."""
        for axis, (span, whole) in enumerate(zip(required.box, producer.region)):
            inside = build.all_of((ix.nonnegative(span.lo), ix.less_equal(span.hi, whole.hi)))
            if inside is ix.TRUE:
                continue
            is_input = isinstance(producer.source, Input)
            message = (
                escaped(f"{stage.where}: {stage.name} needs {producer.name} from ") + "{0} to {1}"
                + escaped(f" on axis {axis}, but {producer.name} is too small: its size there is ") + "{2}; "
                + ("pass a larger array" if is_input else "give it a larger shape")
                + ", or read it through a boundary such as pu.repeat_edge"
            )  # fmt: skip
            if inside is ix.FALSE and required.is_needed is ix.TRUE and not is_input:
                raise DefinitionError(message.format(*span, whole.extent))
            self.add(required.is_needed, inside, message, *span, whole.extent)

    def add_fit(self, roots: list[Node], ranges: dict[Node, Interval], applies: Node, context: str) -> None:
        """Indices, and whatever is divided or compared to make them, must fit 32 bits."""
        exact = dict.fromkeys(root for root in roots if root.dtype is index_type)
        for node in walk(roots):
            if needs_whole_operands(node):
                exact.update(dict.fromkeys(node.args))
                divisor = node.args[-1]
                if node.op in (Op.FLOOR_DIV, Op.MOD) and divisor.lo == 0 and divisor.is_host:
                    message = f"{context} divides an index by {divisor}, which is 0; pass sizes that make it positive"
                    self.add(applies, ix.less(0, divisor), escaped(message))
        bounds = Bounds(ranges)
        for node in exact:
            if not fits_index(node):
                lo, hi = bounds(node)
                fits = build.all_of((ix.less_equal(index_type.min, lo), ix.less_equal(hi, index_type.max)))
                message = escaped(f"{context}: the index arithmetic {node} would overflow 32 bits: it runs from ")
                self.add(applies, fits, message + "{0} to {1}; pass smaller sizes or Params", lo, hi)
