"""Reverses a `pu.scan` as a whole, by another scan that runs the other way.

A scan is the recurrence `y[i] = op(y[i - 1], x[i])`. The whole adjoint of `y[i]` is its own, `g[i]`, plus what the next
element passes back through `A[i]`, the transposed derivative of `op` by its first operand:

    total[i] = g[i] + A[i] * total[i + 1]

That is a linear recurrence, and composing such affine maps is associative. For a running sum, `A` is 1 and drops out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice.runtime.dtypes import f32, f64

from ..frontend.expr import Expr
from ..frontend.func import Definition, Func, ScanStep
from ..frontend.promotion import converted
from ..frontend.scan import scan
from ..ir import build
from ..ir.expressions import Call
from ..ir.index import TRUE
from ..ir.node import Node, Op
from ..ir.reducers import recognise
from .adjoints import Adjoints
from .chain_rule import GuardedValue, backpropagate
from .terms import adjoint_type, define, func_like, guarded, negation, total, zero


def reverse_scan(adjoints: Adjoints, func: Func, step: ScanStep, adjoint: dict[int, Func]) -> None:
    point, where = func.definitions[0].indices, func.where
    values = adjoints.prepared(func, Definition(point, step.values, TRUE, (), where)).values
    components = [component for component, dtype in enumerate(func.dtypes) if dtype.is_float]
    totals = _total_adjoints(func, step, values, components, adjoint).calls(point)[-len(components) :]
    seeds = [converted(each, adjoint_type(func.dtypes[component])) for component, each in zip(components, totals)]
    domain, has_earlier = adjoints.domain(func, func.definitions[0]), _has_neighbour(func, step, step.reverse)
    pairs = [(values[component], seed) for component, seed in zip(components, seeds)]
    for read, part in backpropagate(pairs, adjoints.active - {func}, where):
        adjoints.add(read, domain, GuardedValue((has_earlier, *part.guards), part.value))
    for component, seed in zip(components, seeds) if step.source in adjoints.active else ():
        adjoints.add(step.source.calls(point)[component], domain, GuardedValue((negation(has_earlier),), seed))


def _has_neighbour(func: Func, step: ScanStep, above: bool) -> Node:
    position = Expr(func.definitions[0].indices[step.axis])
    has_one: Expr = position + 1 < func.shape[step.axis] if above else position >= 1
    return has_one.node


def _total_adjoints(
    func: Func, step: ScanStep, values: tuple[Node, ...], components: list[int], adjoint: dict[int, Func]
) -> Func:
    """A Func whose last values are the whole adjoints of these components."""
    point, count = func.definitions[0].indices, len(components)
    dtype = f64 if f64 in func.dtypes else f32
    own = [converted(adjoint[each].calls(point)[0], dtype) if each in adjoint else zero(dtype) for each in components]
    reducer = recognise(func.calls(step.earlier), values, ())
    is_sum = reducer is not None and reducer.ops is not None and all(reducer.ops[c] is Op.ADD for c in components)

    matrix: dict[tuple[int, int], list[Node]] = {(row, column): [] for row in components for column in components}
    position = Expr(point[step.axis])
    at_next = build.substitution_as_written({position.node: (position - 1 if step.reverse else position + 1).node})
    for column in [] if is_sum else components:
        one = build.const(adjoint_type(func.dtypes[column]), 1)
        for read, (guards, value) in backpropagate([(values[column], one)], {func}, func.where):
            assert isinstance(read, Call)
            guards = (_has_neighbour(func, step, not step.reverse), *map(at_next, guards))
            matrix[read.component, column].append(converted(guarded(guards, at_next(value)), dtype))
    entries = [] if is_sum else [total(terms or [zero(dtype)]) for terms in matrix.values()]

    def dot(row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        return Expr(total((a * b).node for a, b in zip(row, column)))

    def compose(first: Any, second: Any) -> tuple[Expr, ...]:
        first, second = (each if isinstance(each, tuple) else (each,) for each in (first, second))
        if is_sum:
            return tuple(a + b for a, b in zip(first, second))
        rows = [second[n * count : (n + 1) * count] for n in range(count)]
        product = [dot(row, first[n : count * count : count]) for row in rows for n in range(count)]
        return *product, *[offset + dot(row, first[-count:]) for row, offset in zip(rows, second[-count:])]

    maps = define(func_like(func, f"d_{func.name}_steps"), point, [*entries, *own])
    return scan(maps, step.axis, compose, reverse=not step.reverse)
