"""Associative operations: how inline reductions are spelled as updates, and how such updates are recognised."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pumice.runtime.dtypes import DType, bool_, i32

from . import build
from .expressions import Call, Carried, MathCall, Reduce
from .node import Node, Op, make, walk

Values = tuple[Node, ...]
_OPS = {"sum": Op.ADD, "prod": Op.MUL, "max": Op.MAX, "min": Op.MIN, "argmax": Op.MAX, "argmin": Op.MIN}
_ASSOCIATIVE = (Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR)


def identity(op: Op, dtype: DType) -> Node:
    if op is Op.MIN or op is Op.MAX:
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
        return build.const(dtype, highest if op is Op.MIN else lowest)
    return build.const(dtype, {Op.MUL: 1, Op.AND: -1}.get(op, 0))


def _operation(kind: str, dtype: DType) -> Op:
    op = _OPS[kind]
    return {Op.MIN: Op.AND, Op.MAX: Op.OR}[op] if dtype is bool_ else op


def initial_values(reduction: Reduce) -> Values:
    if reduction.operands:
        return reduction.identity
    kind, dtype = reduction.kind, reduction.args[0].dtype
    starts = [rvar.start for rvar in reduction.rvars] if kind.startswith("arg") else []
    positions = [start if start.dtype is i32 else make(Op.CAST, i32, (start,)) for start in starts]
    return (identity(_operation(kind, dtype), dtype), *positions)


def reduction_step(reduction: Reduce, current: Values, terms: Values, positions: Values) -> Values:
    """The values after the step at `positions` has taken `terms` into the `current` ones."""
    if not reduction.operands:
        return builtin_step(reduction.kind, current, terms[0], positions)
    return tuple(map(build.substitution_as_written(dict(zip(reduction.operands, current + terms))), reduction.combined))


def builtin_step(kind: str, current: Values, term: Node, positions: Values) -> Values:
    if not kind.startswith("arg"):
        return (make(_operation(kind, term.dtype), term.dtype, (current[0], term)),)
    wins = _beats(_OPS[kind], term, current[0], term.dtype.is_float)
    return tuple(make(Op.SELECT, old.dtype, (wins, new, old)) for new, old in zip((term, *positions), current))


def _beats(op: Op, new: Node, old: Node, nan_wins: bool) -> Node:
    if not nan_wins:
        return make(Op.LT, bool_, (old, new) if op is Op.MAX else (new, old))
    no_better = make(Op.LE, bool_, (new, old) if op is Op.MAX else (old, new))
    return make(Op.AND, bool_, (make(Op.NOT, bool_, (no_better,)), make(Op.EQ, bool_, (old, old))))


@dataclass(frozen=True)
class Reducer:
    """An update that takes `terms` into its current values by an associative operation, so its steps may be regrouped.

    If the values are independent, as in a sum, `ops` has the operation on each. Otherwise it is None, and this is one
    of the subclasses.
    """

    terms: Values
    ops: tuple[Op, ...] | None

    @property
    def identity(self) -> Values:
        return tuple(identity(op, term.dtype) for op, term in zip(self.ops or (), self.terms))

    @property
    def commutes(self) -> bool:
        """If not, `merge` needs the earlier steps first, and a schedule must keep the steps in their order."""
        return True

    def mapped(self, change: Callable[[Node], Node]) -> Reducer:
        return replace(self, terms=tuple(map(change, self.terms)))

    def merge(self, a: Values, b: Values) -> Values:
        """Combines two partial results, whichever steps they came from."""
        return tuple(map(build.binary, self.ops or (), a, b))

    def append(self, earlier: Values, later: Values) -> Values:
        """Like `merge`, where all the steps of `earlier` come first."""
        return self.merge(earlier, later)

    def out_of_order(self) -> Reducer:
        """This reducer, for an update whose steps no longer come in their defined order."""
        return self


@dataclass(frozen=True)
class NanIgnoringMaximum(Reducer):
    """A maximum of floats that may ignore NaN among its terms, and so takes one instruction for each."""

    def merge(self, a: Values, b: Values) -> Values:
        return (build.native("NMax", *a, *b),)

    def append(self, earlier: Values, later: Values) -> Values:
        """This joins the terms' maximum to the starting value, whose NaN still counts."""
        return super().merge(earlier, later)


@dataclass(frozen=True)
class ArgReducer(Reducer):
    """An argmax or argmin, whose values are the best term so far and its position. Of equal terms, the first wins."""

    op: Op  # MAX or MIN
    nan_wins: bool
    in_order: bool = True

    @property
    def identity(self) -> Values:
        dtype = self.terms[0].dtype
        worst = identity(_operation(self.op.name.lower(), dtype), dtype)
        return worst, *[identity(Op.MIN, i32) for _ in self.terms[1:]]

    def merge(self, a: Values, b: Values) -> Values:
        b_is_earlier: Node = build.const(bool_, False)
        for old, new in zip(a[:0:-1], b[:0:-1]):
            b_is_earlier = build.select(build.binary(Op.EQ, new, old), b_is_earlier, build.binary(Op.LT, new, old))
        tie = build.invert(_beats(self.op, a[0], b[0], True)) if self.nan_wins else build.binary(Op.EQ, a[0], b[0])
        wins = build.any_of((_beats(self.op, b[0], a[0], self.nan_wins), build.all_of((tie, b_is_earlier))))
        return _choose(wins, b, a)

    def append(self, earlier: Values, later: Values) -> Values:
        if not self.in_order:
            return self.merge(earlier, later)
        return _choose(_beats(self.op, later[0], earlier[0], self.nan_wins), later, earlier)

    def out_of_order(self) -> Reducer:
        return replace(self, in_order=False)


@dataclass(frozen=True)
class CustomReducer(Reducer):
    """The operation of a `pu.reduce`. It takes the first half of `operands` and the second to `combined`."""

    operands: tuple[Carried, ...]
    combined: Values
    neutral: Values

    @property
    def identity(self) -> Values:
        return self.neutral

    @property
    def commutes(self) -> bool:
        """Whether swapping the operands visibly changes nothing. Failing to see it costs only a little speed."""
        half, forms = len(self.operands) // 2, dict[Hashable, int]()
        swapped = self.merge(self.operands[half:], self.operands[:half])
        numbers: dict[Node, int] = {}
        for node in walk((*swapped, *self.combined)):
            operands = [numbers[arg] for arg in node.args]
            is_symmetric = node.op in (*_ASSOCIATIVE, Op.EQ, Op.NE)
            form = (node.op, node.dtype, node.payload, *(sorted(operands) if is_symmetric else operands))
            numbers[node] = forms.setdefault(form if node.args else node, len(forms))
        return all(numbers[a] == numbers[b] for a, b in zip(swapped, self.combined))

    def merge(self, a: Values, b: Values) -> Values:
        return tuple(map(build.substitution(dict(zip(self.operands, (*a, *b)))), self.combined))


def _choose(condition: Node, if_true: Values, if_false: Values) -> Values:
    return tuple(build.select(condition, a, b) for a, b in zip(if_true, if_false))


def recognise(current: Sequence[Call[Any]], values: Values, rvars: Values) -> Reducer | None:
    """The reduction that takes the calls `current` to `values`, if it is one. Works on the user's own expressions."""
    parts = [_split_operation(old, new) for old, new in zip(current, values)]
    if all(parts):
        ops, terms = zip(*filter(None, parts))
        found: Reducer | None = Reducer(terms, ops)
    else:
        found = _recognise_search(tuple(current), values, rvars)
    return found if found and not any(current[0].callee in term.free for term in found.terms) else None


def _split_operation(current: Call[Any], value: Node) -> tuple[Op, Node] | None:
    """(op, term) with value == op(current, term), looking through chains such as current + a - b."""
    if isinstance(value, MathCall) and value.name == "fma" and value.args[2] is current:
        return Op.ADD, make(Op.MUL, value.dtype, value.args[:2])
    op = Op.ADD if value.op is Op.SUB else value.op
    func, others = current.callee, []
    if op not in _ASSOCIATIVE:
        return None
    while value is not current:
        if value.op is Op.SUB and op is Op.ADD:
            value, other = value.args[0], make(Op.NEG, value.dtype, value.args[1:])
        elif value.op is op:
            value, other = value.args if func in value.args[0].free else value.args[::-1]
        else:
            return None
        others.append(other)
    term = others.pop()
    while others:
        term = make(op, term.dtype, (term, others.pop()))
    return op, term


def _recognise_search(current: Values, values: Values, rvars: Values) -> Reducer | None:
    """(best, *position) = select(term beats best, (term, *rvars), (best, *position))"""
    if any(new.op is not Op.SELECT or new.args[::2] != (values[0].args[0], old) for new, old in zip(values, current)):
        return None
    terms = tuple(value.args[1] for value in values)
    for op in (Op.MAX, Op.MIN):
        for nan_wins in (False, True):
            if terms[1:] == rvars and values[0].args[0] is _beats(op, terms[0], current[0], nan_wins):
                return ArgReducer(terms, None, op, nan_wins)
    return None
