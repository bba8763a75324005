"""Proves that a fold's results don't depend on the exact value of its running maximum.

An online softmax subtracts a maximum only to keep its exponentials in range. Any other value would multiply each of a
row's sums by one factor, which cancels when they are divided:

    weights = exp(logits - new_max)                        WEIGHT
    rescale = exp(row_max - new_max)                       RESCALE
    new_sum = row_sum * rescale + Σ weights                OLD * RESCALE + WEIGHT    is NEW
    new_acc = acc * rescale + Σ weights * values           the same
    out = acc / row_sum                                    OLD / OLD                 is INDEPENDENT

The proof works like a check of physical units. Each value gets a `Scaling`, and each operation must have a rule for it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from pumice.runtime.dtypes import f16

from ...ir.expressions import Call, Const, MathCall
from ...ir.node import Node, Op, walk
from .algorithm import Function, Stage

# The exponential functions, each with the base-2 logarithm of its base.
EXPONENTIALS = {"exp2": 1.0, "fast_exp2": 1.0, "exp": math.log2(math.e), "fast_exp": math.log2(math.e)}
_BELOW_EVERY_LOGIT = -1e30


class Scaling(Enum):
    """How a value would change if the maxima were other numbers."""

    INDEPENDENT = auto()  # It wouldn't.
    ZERO = auto()  # It is zero or NaN, which fits any scaling.
    WEIGHT = auto()  # It is proportional to exp(-new_max), and small enough for f16.
    NEW = auto()  # It is proportional to exp(-new_max).
    OLD = auto()  # It is proportional to exp(-row_max), as the states are.
    RESCALE = auto()  # NEW / OLD
    INVERSE = auto()  # 1 / OLD
    UNKNOWN = auto()


class Exponential(NamedTuple):
    """2 to the power of `(minuend - maximum) * steepness`."""

    minuend: Call[Function]
    maximum: Call[Function]
    steepness: float


class OnlineSoftmax(NamedTuple):
    weights: dict[Node, Exponential]
    rescales: dict[Node, Exponential]
    steepness: float  # By how many bits an exponential grows when its logit grows by 1.


def match_online_softmax(
    stages: Mapping[Function, Sequence[Stage]], readers: Sequence[Stage], maximum: Function, logits: Function
) -> OnlineSoftmax | None:
    """`readers` are the stages outside the fold that read it.

    The caller must know that a step's Funcs read only their own rows. A fold whose next states are
    `select(is_visible, new, old)`, as in causal attention, doesn't match.
    """
    assert maximum.fold is not None
    new_values = maximum.fold.next_values
    state, start = next((each for each in new_values if new_values[each] is maximum), None), stages[maximum][0]
    if state is None or start.values != state.calls(start.indices):
        return None
    members = [each for each in stages if each.fold is maximum.fold]
    nodes = walk(root for each in members for stage in stages[each] for root in stage.expressions)
    found = {node: each for node in nodes if (each := _as_exponential(node)) and each.maximum.callee is maximum}
    weights, rescales = ({n: e for n, e in found.items() if e.minuend.callee is each} for each in (logits, state))
    if len(rates := {each.steepness for each in found.values()}) != 1:
        return None

    sums = [each for each in new_values if each is not state]
    known = dict.fromkeys((state, maximum), Scaling.UNKNOWN) | dict.fromkeys(sums, Scaling.OLD)
    checker = _Checker(known, dict.fromkeys(weights, Scaling.WEIGHT) | dict.fromkeys(rescales, Scaling.RESCALE))
    checker.add_step([each for each in members if each not in known], stages)
    holds = (
        known[logits] is Scaling.INDEPENDENT
        and not any(each.is_output for each in members)
        and _initial_value(state, stages) <= _BELOW_EVERY_LOGIT
        and all(_initial_value(each, stages) == 0 for each in sums)
        and all(known[new_values[each]] is Scaling.NEW for each in sums)
        and all(_reads_one_row(stage, maximum) and checker.are_independent(stage.expressions) for stage in readers)
    )
    return OnlineSoftmax(weights, rescales, rates.pop()) if holds else None


def _initial_value(state: Function, stages: Mapping[Function, Sequence[Stage]]) -> float:
    """The constant that a state starts as, or NaN if it isn't one."""
    value = stages[state][0].values[0]
    while isinstance(value, Call) and len(own := stages.get(value.callee, ())) == 1 and len(own[0].values) == 1:
        (value,) = own[0].values
    return value.value if isinstance(value, Const) else math.nan


def _as_exponential(node: Node) -> Exponential | None:
    if not isinstance(node, MathCall) or node.name not in EXPONENTIALS:
        return None
    (exponent,), steepness = node.args, EXPONENTIALS[node.name]
    if exponent.op is Op.MUL and isinstance(factor := exponent.args[1], Const) and 0 < factor.value < math.inf:
        exponent, steepness = exponent.args[0], steepness * factor.value
    match exponent.args if exponent.op is Op.SUB else ():
        case Call() as minuend, Call() as maximum:
            return Exponential(minuend, maximum, steepness)
    return None


def _reads_one_row(stage: Stage, maximum: Function) -> bool:
    return len({call.args[: len(maximum.region)] for call in stage.calls if call.callee.fold is maximum.fold}) == 1


class _Checker:
    """A Func that is not in `functions` lies outside the fold, and so is INDEPENDENT."""

    def __init__(self, functions: dict[Function, Scaling], exponentials: Mapping[Node, Scaling]) -> None:
        self._functions, self._exponentials = functions, exponentials

    def add_step(self, members: Sequence[Function], stages: Mapping[Function, Sequence[Stage]]) -> None:
        """Finds the scaling of each of a step's Funcs, which come producers first."""
        self._functions |= dict.fromkeys(members, Scaling.UNKNOWN)
        for function in members:
            for stage in stages[function]:
                before, after = self._functions[function], self._of_stage(stage)
                self._functions[function] = after
                # An update may leave some points as they were, and its later iterations read what earlier ones wrote.
                if stage.number and (before not in (after, Scaling.ZERO) or self._of_stage(stage) is not after):
                    self._functions[function] = Scaling.UNKNOWN

    def _of_stage(self, stage: Stage) -> Scaling:
        is_plain = len(stage.values) == 1 and self.are_independent((*stage.indices, stage.condition))
        return self.scaling(stage.values[0]) if is_plain else Scaling.UNKNOWN

    def are_independent(self, roots: Sequence[Node]) -> bool:
        return all(self.scaling(root) in (Scaling.INDEPENDENT, Scaling.ZERO) for root in roots)

    def scaling(self, root: Node) -> Scaling:
        found: dict[Node, Scaling] = {}
        for node in walk((root,)):
            found[node] = self._exponentials.get(node) or self._of_operation(node, [found[arg] for arg in node.args])
        return found[root]

    def _of_operation(self, node: Node, operands: list[Scaling]) -> Scaling:
        if isinstance(node, Const):
            return Scaling.ZERO if node.value == 0 or math.isnan(node.value) else Scaling.INDEPENDENT
        if {*operands} <= {Scaling.INDEPENDENT, Scaling.ZERO}:
            return (
                self._functions.get(node.callee, Scaling.INDEPENDENT) if isinstance(node, Call) else Scaling.INDEPENDENT
            )
        match node.op, *operands:
            case (Op.CAST, Scaling.WEIGHT) if node.dtype.is_float:
                return Scaling.WEIGHT
            case (Op.SELECT, Scaling.INDEPENDENT, *arms) if Scaling.ZERO in arms:
                return operands[2] if operands[1] is Scaling.ZERO else operands[1]
            case (Op.DIV, Scaling.INDEPENDENT, Scaling.OLD):
                return Scaling.INVERSE
            case (Op.DIV, Scaling.OLD, Scaling.OLD) | (Op.EQ | Op.NE, Scaling.OLD, Scaling.ZERO):
                return Scaling.INDEPENDENT
            case (Op.ADD, *terms) if {*terms} <= {Scaling.NEW, Scaling.WEIGHT, Scaling.ZERO}:
                return Scaling.NEW
            case (Op.MUL, *factors) if {*factors} == {Scaling.OLD, Scaling.RESCALE}:
                return Scaling.NEW
            case (Op.MUL, *factors) if {*factors} == {Scaling.OLD, Scaling.INVERSE}:
                return Scaling.INDEPENDENT
            case (Op.MUL, *factors) if {*factors} == {Scaling.WEIGHT, Scaling.INDEPENDENT}:
                # Sums of widened f16 values are far from overflowing, even with larger weights.
                value = node.args[factors.index(Scaling.INDEPENDENT)]
                return Scaling.NEW if value.op is Op.CAST and value.args[0].dtype is f16 else Scaling.UNKNOWN
        return Scaling.UNKNOWN
