"""Recognises recurrences: updates in which each step reads only what the last few steps wrote.

    f[y, r] = a * f[y, r - 1] + x[y, r]                 an exponential filter
    f[r] = x[r] + b * f[r - 1] + c * f[r - 2]           a filter of the second order
    f[y] = f[y] * z[y] + coefficients[r]                Horner's rule, whose steps all write one point

Those values are the recurrence's *state*, and can be carried in registers. If a step is linear in the state, any run of
steps is linear too, so runs can be summarised on their own and then combined. That lets threads share a line.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pumice.runtime.dtypes import DType, f32, f64, u32

from ...ir import build
from ...ir import index as ix
from ...ir.expressions import Call, MathCall
from ...ir.node import Node, Op, walk
from ...ir.reducers import Values
from .algorithm import Axis, Function, Stage, ragged_bounds

MOST_CARRIED = 8
MOST_SCANNED = 4  # A summary grows with the square of the state.
_OTHER_SCANS = (Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR)


@dataclass(frozen=True)
class Recurrence:
    axis: Axis
    state: tuple[Call[Function], ...]  # what a step reads of the earlier ones, the latest first
    values: Values  # what the step leaves at its point, which is the old value where its condition fails
    writes_each_step: bool  # or else all steps write one point

    @property
    def following(self) -> Values:
        """The state after a step."""
        return (*self.values, *self.state)[: len(self.state)]

    @cached_property
    def dependent(self) -> dict[Node, None]:
        """The parts of a step that depend on the state, operands first."""
        found: dict[Node, None] = dict.fromkeys(self.state)
        for node in walk(self.values, lambda node: node not in self.state):
            if any(arg in found for arg in node.args):
                found[node] = None
        return dict.fromkeys(list(found)[len(self.state) :])

    def depends(self, node: Node) -> bool:
        return node in self.state or node in self.dependent

    @cached_property
    def scan_op(self) -> Op | None:
        """How a step takes in the state, if threads can share the steps. It is ADD for any linear step."""
        dtype = self.state[0].dtype
        if any(each.dtype is not dtype for each in (*self.state, *self.dependent)) or len(self.state) > MOST_SCANNED:
            return None
        for op in _OTHER_SCANS if len(self.state) == 1 else ():
            # A product of 16-bit floats would round differently by far too much.
            if self.is_plain_scan(op) and (op is not Op.MUL or not dtype.is_float or dtype.bits >= 32):
                return op
        has_exact_sums = dtype in (f32, f64) or dtype.is_integer
        return Op.ADD if has_exact_sums and all(map(self._is_linear, self.dependent)) else None

    def is_plain_scan(self, op: Op) -> bool:
        """Whether a step only combines the state with terms by `op`, keeps it or drops it, as a running sum does."""

        def is_plain(node: Node) -> bool:
            pattern = [self.depends(arg) for arg in node.args]
            if node.op is Op.SELECT:
                return not pattern[0]
            return sum(pattern) == 1 and (node.op is op or (op is Op.ADD and node.op is Op.SUB and pattern[0]))

        return len(self.state) == 1 and all(map(is_plain, self.dependent))

    def _is_linear(self, node: Node) -> bool:
        pattern = [self.depends(arg) for arg in node.args]
        match node.name if isinstance(node, MathCall) else node.op:
            case Op.ADD | Op.SUB | Op.NEG:
                return True
            case Op.MUL | "fma":
                return not all(pattern[:2])
            case Op.DIV | "lerp":
                return not pattern[-1]
            case Op.SELECT:
                return not pattern[0]
        return False

    def linear_step(self, state: Sequence[Node], with_terms: bool) -> Values:
        """`following`, from other values of the state, which may be wider. It may leave out the added terms."""
        dtype = state[0].dtype
        found: dict[Node, Node] = dict(zip(self.state, state))

        def addend(node: Node) -> Node:
            return found.get(node) or (build.cast(dtype, node) if with_terms else build.const(dtype, 0))

        for node in self.dependent:
            factors = [found.get(arg) or build.cast(dtype, arg) for arg in node.args]
            addends = [addend(arg) for arg in node.args]
            found[node] = _linear_operation(node, factors, addends, dtype)
        return tuple(map(addend, self.following))

    def reach_step(self, reach: Sequence[Node]) -> Values:
        """Follows which values of an earlier state each one depends on, as the bits of a u32. A select may drop one."""
        found: dict[Node, Node] = dict(zip(self.state, reach))
        nothing = build.const(u32, 0)
        for node in self.dependent:
            found[node], operands = nothing, [found.get(arg, nothing) for arg in node.args]
            for operand in operands:
                found[node] = build.binary(Op.OR, found[node], operand)
            if node.op is Op.SELECT:
                found[node] = build.select(node.args[0], *operands[1:])
        return tuple(found.get(value, nothing) for value in self.following)

    @property
    def may_drop_state(self) -> bool:
        return any(node.op is Op.SELECT for node in self.dependent) or not all(map(self.depends, self.values))


def _linear_operation(node: Node, factors: Sequence[Node], addends: Sequence[Node], dtype: DType) -> Node:
    """`node` on new operands, each taken from `factors` if it scales the state and from `addends` if not."""
    match node.name if isinstance(node, MathCall) else node.op:
        case Op.SELECT:
            return build.select(node.args[0], *addends[1:])
        case Op.NEG:
            return build.negate(addends[0])
        case Op.MUL | Op.DIV:
            return build.binary(node.op, *factors)
        case "lerp":
            return MathCall("lerp", dtype, (*addends[:2], factors[2]))
        case "fma":
            scales_state = any(factor is addend for factor, addend in zip(factors[:2], addends[:2]))
            product = build.binary(Op.MUL, *factors[:2]) if scales_state else addends[0]
            return build.binary(Op.ADD, product, addends[2])
    return build.binary(node.op, *addends)


def as_recurrence(stage: Stage) -> Recurrence | None:
    """A reduction into one point doesn't count, since it has better ways to run in parallel."""
    function, axes = stage.function, [axis for axis in stage.axes if axis.reduction]
    if len(axes) != 1 or stage.reducer is not None or ragged_bounds(stage) or function in stage.condition.free:
        return None
    if any(index.is_opaque for index in stage.indices) or not is_speculable(stage.expressions):
        return None
    (axis,), own = axes, function.calls(stage.indices)
    values = tuple(build.select(stage.condition, new, old) for new, old in zip(stage.values, own))
    reads = {call.args for call in stage.calls if call.callee is function}
    if stage.accumulates:
        return Recurrence(axis, own, values, writes_each_step=False) if reads else None
    if not any(ix.coefficient_of(index, axis.var) for index in stage.indices):
        return None
    points = _earlier_points(stage.indices, axis, reads - {stage.indices}, MOST_CARRIED // len(own))
    state = tuple(call for point in points for call in function.calls(point))
    return Recurrence(axis, state, values, writes_each_step=True) if state else None


def _earlier_points(written: Values, axis: Axis, reads: set[Values], most: int) -> list[Values]:
    """The points that the last steps wrote, as far back as any of `reads` goes. It is empty if one goes elsewhere."""

    def shifted(point: Values, steps: int) -> Values:
        replacements: Mapping[Node, Node] = {axis.var: ix.add(axis.var, steps)}
        return tuple(map(build.substitution(replacements), point))

    if len(reads) == 1 and all(shifted(point, 1) == written for point in reads):
        return list(reads)  # The first step may read any point, as it does in f[max(r - 1, 0)].
    points = [shifted(written, -distance) for distance in range(1, most + 1)]
    return points[: max(map(points.index, reads)) + 1] if reads and reads.issubset(points) else []


def is_speculable(roots: Sequence[Node]) -> bool:
    """Whether these can be evaluated at steps that are never taken, with no effect and at a cost that is known."""
    nodes = walk(roots, lambda node: node.is_opaque)
    return all(node.op not in (Op.WHILE_LOOP, Op.EFFECT) for node in nodes)
