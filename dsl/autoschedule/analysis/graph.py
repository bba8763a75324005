"""The pipeline as the autoscheduler sees it, and what it recognises in a definition."""

from __future__ import annotations

from collections.abc import Mapping

from pumice.runtime.target import Target

from ...frontend.func import Func
from ...ir.node import Op
from ...lower.analysis.fields import Algorithm, Field, FoldGroup, Stage
from ..choices import Choices
from ..machine import Machine
from .estimates import Sizes, typical_sizes


class Graph:
    def __init__(self, algorithm: Algorithm, target: Target, estimates: Mapping[str, int], choices: Choices) -> None:
        self.target, self.machine, self.choices = target, Machine.of(target), choices
        self.sizes = Sizes(typical_sizes(algorithm, estimates))
        self.funcs = [field for field in algorithm.fields.values() if field.stages]  # producers first
        # What a form of kernel places itself, with the weight of each of its points: 1, or more if recomputed.
        self.claimed: dict[Field, int] = {}
        self.position = {field: position for position, field in enumerate(self.funcs)}
        self.consumers: dict[Field, dict[Field, None]] = {field: {} for field in algorithm.fields.values()}
        self.fold_members: dict[FoldGroup | None, list[Field]] = {}
        for field in self.funcs:
            self.fold_members.setdefault(field.fold, []).append(field)
            for stage in field.stages:
                for call in stage.calls:
                    if call.value[0] is not field:
                        self.consumers[call.value[0]][field] = None

    @staticmethod
    def is_given_out(field: Field) -> bool:
        """Whether it is one of the caller's arrays."""
        return field.is_output or (isinstance(field.source, Func) and field.source.in_place is not None)

    @staticmethod
    def is_carried(field: Field) -> bool:
        """Whether it is a fold's state, or the next value of one."""
        return field.fold is not None and (field.is_state or field in field.fold.following.values())

    def must_store(self, field: Field) -> bool:
        return len(field.stages) != 1 or self.is_given_out(field) or self.is_carried(field) or field in self.claimed


def is_view(field: Field) -> bool:
    """Whether it only moves, pads, joins or widens what it reads."""
    pending = list(field.stages[0].values) if len(field.stages) == 1 else []
    while pending:
        node = pending.pop()
        if node.op is Op.SELECT and not node.args[0].is_opaque:
            pending += node.args[1:]
        elif node.op is Op.CAST and node.dtype.bits >= node.args[0].dtype.bits:
            pending += node.args
        elif node.is_opaque and (node.op is not Op.CALL or any(index.is_opaque for index in node.args)):
            return False
    return len(field.stages) == 1


def accumulates(stage: Stage) -> bool:
    """Whether an update reduces into each point of its Func, so that the point can stay in a register."""
    return stage.number > 0 and stage.is_pointwise and stage.accumulates and not stage.field.is_state


def is_accumulation(field: Field) -> bool:
    """Whether it is an initial value and one such update."""
    source = field.source
    in_place = isinstance(source, Func) and source.in_place is not None
    return len(field.stages) == 2 and accumulates(field.stages[1]) and not in_place and not Graph.is_carried(field)
