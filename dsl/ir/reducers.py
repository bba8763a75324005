"""Associative operations: how inline reductions are spelled as updates, and how such updates are recognised."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from pumice.runtime.dtypes import DType, bool_, i32

from . import build
from .node import Node, Op, make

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


def initial_values(kind: str, dtype: DType, rvars: Values) -> Values:
    starts = [rvar.value.start for rvar in rvars] if kind.startswith("arg") else []
    positions = [start if start.dtype is i32 else make(Op.CAST, i32, (start,)) for start in starts]
    return (identity(_operation(kind, dtype), dtype), *positions)


def reduction_step(kind: str, current: Values, term: Node, rvars: Values) -> Values:
    if not kind.startswith("arg"):
        return (make(_operation(kind, term.dtype), term.dtype, (current[0], term)),)
    wins = _beats(_OPS[kind], term, current[0], term.dtype.is_float)
    return tuple(make(Op.SELECT, old.dtype, (wins, new, old)) for new, old in zip((term, *rvars), current))


def _beats(op: Op, new: Node, old: Node, nan_wins: bool) -> Node:
    if not nan_wins:
        return make(Op.LT, bool_, (old, new) if op is Op.MAX else (new, old))
    no_better = make(Op.LE, bool_, (new, old) if op is Op.MAX else (old, new))
    return make(Op.AND, bool_, (make(Op.NOT, bool_, (no_better,)), make(Op.EQ, bool_, (old, old))))


@dataclass(frozen=True)
class Reducer:
    """An update of the form current = absorb(current, terms), whose terms may be merged in any order and grouping."""

    terms: Values
    identity: Values
    merge: Callable[[Values, Values], Values]
    absorb: Callable[[Values, Values], Values]
    ops: tuple[Op, ...] | None  # the operation on each value, if they are independent


def recognise(current: Values, values: Values, rvars: Values) -> Reducer | None:
    """The reduction that takes the calls `current` to `values`, if it is one. Works on the user's own expressions."""
    func = current[0].value[0]
    parts = [_split_operation(old, new) for old, new in zip(current, values)]
    if all(parts):
        ops, terms = zip(*filter(None, parts))

        def merge(a: Values, b: Values) -> Values:
            return tuple(map(build.binary, ops, a, b))

        found: Reducer | None = Reducer(terms, tuple(map(identity, ops, [t.dtype for t in terms])), merge, merge, ops)
    else:
        found = _recognise_search(current, values, rvars)
    return found if found and not any(func in term.free for term in found.terms) else None


def _split_operation(current: Node, value: Node) -> tuple[Op, Node] | None:
    """(op, term) with value == op(current, term), looking through chains such as current + a - b."""
    if value.op is Op.MATH and value.value == "fma" and value.args[2] is current:
        return Op.ADD, make(Op.MUL, value.dtype, value.args[:2])
    op = Op.ADD if value.op is Op.SUB else value.op
    func, others = current.value[0], []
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
                return _search_reducer(op, nan_wins, terms)
    return None


def _search_reducer(op: Op, nan_wins: bool, terms: Values) -> Reducer:
    def choose(take_b: Node, a: Values, b: Values) -> Values:
        return tuple(build.select(take_b, new, old) for old, new in zip(a, b))

    def absorb(a: Values, b: Values) -> Values:
        return choose(_beats(op, b[0], a[0], nan_wins), a, b)

    def merge(a: Values, b: Values) -> Values:
        earlier = build.const(bool_, False)
        for old, new in zip(a[:0:-1], b[:0:-1]):
            earlier = build.select(build.binary(Op.EQ, new, old), earlier, build.binary(Op.LT, new, old))
        tie = build.invert(_beats(op, a[0], b[0], True)) if nan_wins else build.binary(Op.EQ, a[0], b[0])
        return choose(build.any_of((_beats(op, b[0], a[0], nan_wins), build.all_of((tie, earlier)))), a, b)

    worst = identity(_operation(op.name.lower(), terms[0].dtype), terms[0].dtype)
    return Reducer(terms, (worst, *[identity(Op.MIN, i32)] * (len(terms) - 1)), merge, absorb, None)
