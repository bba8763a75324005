"""Lazy rescaling: an online softmax moves its maximum only when a logit exceeds that by a wide margin.

    new_max = max(row_max, block_max)    becomes    new_max = block_max if block_max - row_max > 8 else row_max

After the first block of keys that is rare. So the sums seldom need rescaling, and a tile branches around that work.
The weights may now reach 2⁸, which f16 holds as precisely as 1. `analysis/online_softmax.py` proves that the results
stay the same, apart from rounding.

The logits must be scores times a constant. The maximum is taken of the scores, and the constant joins the subtraction:

    exp2(scores * c - new_max)    becomes one fused multiply-add, and an exp2
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.runtime.dtypes import f16, f32

from ...ir import build
from ...ir import index as ix
from ...ir.expressions import Call, Const
from ...ir.node import Node, Op
from ...ir.reducers import NanIgnoringMaximum, Values
from ..analysis.algorithm import FoldLoop, Function
from ..analysis.factors import two_factors
from ..analysis.online_softmax import OnlineSoftmax, match_online_softmax
from ..describe.tile_shapes import before_widening, matrix_unit
from .loops import LoopNest
from .placements import Plan

_HEADROOM_BITS = 8
_FEWEST_STEPS = 4  # The first step always rescales, so a shorter loop would gain too little.
# A subgroup with one row of fragments has nothing to do while it waits at the branch, which slows a longer loop.
_MOST_STEPS_WITH_ONE_FRAGMENT_ROW = 11
_FEWEST_SUBGROUPS = 4  # Fewer are chosen for small problems, where latency counts and the branch adds to it.
_LARGEST_SCALE = 2.0**32  # Times any sum of f16 products, this is far from overflowing.
# With a steeper exponential, the maximum's own rounding could use up the range of f16. With a shallower one, even huge
# logits tell more than which of them are the largest, and `scale_for_row` would change the result.
_LEAST_STEEPNESS, _MOST_STEEPNESS = 1, 2
# Below this, f32 holds every integer. So a logit that is rounded is within 1/2 of one that isn't.
_EXACT_INTEGERS = 2.0**24


@dataclass(frozen=True)
class LaggingMaximum(NanIgnoringMaximum):
    """A maximum of unscaled scores. It keeps its old value unless the largest, scaled, exceeds that by `headroom`."""

    headroom: Const
    scale: Const

    def append(self, earlier: Values, later: Values) -> Values:
        (old,), (score,) = earlier, later
        logit = build.binary(Op.MUL, score, self.scale_for_row(build.binary(Op.MUL, score, self.scale)))
        return (build.select(build.binary(Op.LT, self.headroom, build.binary(Op.SUB, logit, old)), logit, old),)

    def scale_for_row(self, logit: Node) -> Node:
        """The scale for a row whose largest logit is this one.

        The maximum is rounded, but a fused multiply-add doesn't round the logit. If that is huge, their difference
        could make even the largest weight infinite or zero. Such a row is scaled by the next power of two instead,
        which is exact. Its logits are too coarse to tell more than which of them are the largest.
        """
        is_precise = build.binary(Op.LT, build.native("FAbs", logit), build.const(f32, _EXACT_INTEGERS))
        return build.select(is_precise, self.scale, build.const(f32, 2.0 ** math.ceil(math.log2(self.scale.value))))


def rescale_lazily(plan: Plan) -> None:
    steps = defaultdict[FoldLoop, list[LoopNest]](list)
    for function, placed in plan.placements.items():
        if function.fold:
            steps[function.fold] += placed.nests
    if not (paying := {fold: step for fold, step in steps.items() if _pays(plan, fold, step)}):
        return
    stages = {function: [each.stage for each in placed.nests] for function, placed in plan.placements.items()}
    readers = plan.find_readers()
    for step in paying.values():
        outside = [reader.stage for each in step for reader in readers[each.stage.function] if reader not in step]
        for nest in step:
            maximum, reducer = nest.stage.function, nest.stage.reducer
            if isinstance(reducer, NanIgnoringMaximum) and isinstance(term := reducer.terms[0], Call):
                logits = term.callee
                softmax = match_online_softmax(stages, outside, maximum, logits)
                if softmax and (scale := _take_out_scale(plan, logits, readers[logits], maximum, softmax)):
                    _let_maximum_lag(step, nest, softmax, scale)


def _pays(plan: Plan, fold: FoldLoop, step: Sequence[LoopNest]) -> bool:
    products = [each for each in step if each.tile]
    if not products or not all(_is_f16_matrix_product(each, plan) for each in products):
        return False
    first, unit = products[0], matrix_unit(f16, f16, plan.target)
    assert first.tile is not None and unit is not None
    subgroups = first.tile.subgroups[0] if first.tile.subgroups else 0
    rows = first.extents({axis: axis.span.extent for axis in first.stage.axes})[first.tile.row].hi
    most_steps = math.inf if rows > subgroups * unit.rows else _MOST_STEPS_WITH_ONE_FRAGMENT_ROW
    return subgroups >= _FEWEST_SUBGROUPS and _FEWEST_STEPS <= fold.axis.span.extent.hi <= most_steps


def _is_f16_matrix_product(nest: LoopNest, plan: Plan) -> bool:
    """Whether it multiplies f16 on matrix units. Only then is the rest of a step a large part of its time."""
    if not nest.tile or not nest.tile.matrix_units or not nest.stage.reducer or not matrix_unit(f16, f16, plan.target):
        return False
    term = nest.stage.reducer.terms[0]
    return term.op is Op.MUL and all(before_widening(each).dtype is f16 for each in two_factors(nest.stage, term))


def _take_out_scale(
    plan: Plan, logits: Function, readers: Sequence[LoopNest], maximum: Function, softmax: OnlineSoftmax
) -> Const | None:
    """If the logits are scores times a constant, perhaps masked, this redefines them without it, and returns it."""
    nest, *updates = plan.placements[logits].nests
    without_weights = build.substitution(dict.fromkeys(softmax.weights, build.const(f32, 1)))
    others = [root for each in readers if each.stage.function is not maximum for root in each.stage.expressions]
    has_other_readers = any(logits in without_weights(root).free for root in others)
    if updates or has_other_readers or not _LEAST_STEEPNESS <= softmax.steepness <= _MOST_STEEPNESS:
        return None
    (value,), minus_infinity = nest.stage.values, build.const(f32, -math.inf)
    is_unmasked, unmasked = (
        value.args[:2] if value.op is Op.SELECT and value.args[2] is minus_infinity else (ix.TRUE, value)
    )
    match unmasked.args if unmasked.op is Op.MUL else ():
        case Call() as score, Const() as scale:
            if 0 < scale.value < _LARGEST_SCALE and _is_sum_of_f16_products(score.callee, plan):
                nest.stage = replace(nest.stage, values=(build.select(is_unmasked, score, minus_infinity),))
                return scale
    return None


def _is_sum_of_f16_products(scores: Function, plan: Plan) -> bool:
    """Such a sum is bounded, if nothing else is added to it."""
    match plan.placements[scores].nests:
        case [start, product]:
            return start.stage.values == (build.const(f32, 0),) and _is_f16_matrix_product(product, plan)
    return False


def _let_maximum_lag(step: Sequence[LoopNest], maximum: LoopNest, softmax: OnlineSoftmax, scale: Const) -> None:
    """`scale` is what has been taken out of the logits."""
    stage, one = maximum.stage, build.const(f32, 1)
    assert stage.reducer is not None
    headroom = build.const(f32, _HEADROOM_BITS / softmax.steepness)
    reducer = LaggingMaximum(stage.reducer.terms, stage.reducer.ops, headroom, scale)
    values = reducer.append(stage.function.calls(stage.indices), reducer.terms)
    maximum.stage = replace(stage, values=values, reducer=reducer)
    changes: dict[Node, Node] = {
        node: build.select(build.binary(Op.EQ, old, new), one, node) for node, (old, new, _) in softmax.rescales.items()
    }
    for node, (score, new, _) in softmax.weights.items():
        exponent = build.native("Fma", score, reducer.scale_for_row(new), build.negate(new))
        changes[node] = build.substitute(node, {build.binary(Op.SUB, score, new): exponent})
    for nest in step:
        nest.stage = nest.stage.mapped(build.substitution(changes))
