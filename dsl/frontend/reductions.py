"""Inline reductions. An empty one gives its operation's identity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pumice.runtime.dtypes import DType, f32, i32, u32

from ..ir.expressions import Carried, ParamRef, Reduce, RVarRef, SizeRef
from ..ir.node import Node, walk
from .carried import ValueTypes
from .expr import ComplexExpr, Expr, ExprLike, as_complex, as_node, is_complex
from .location import definition_error
from .misuse import ValueTuple
from .promotion import converted
from .variables import RVar

Axes = RVar | Sequence[RVar]


def _axes(over: tuple[Axes, ...]) -> list[RVarRef]:
    given = [axis for item in over for axis in (item if isinstance(item, tuple | list) else (item,))]
    axes = [axis.node for axis in given if isinstance(axis, RVar)]
    if not axes or len({axis.name for axis in axes}) < len(given):
        raise definition_error(f"a reduction needs one or more RVars of distinct names to run over, not {given}")
    return axes


def _reduction(kind: str, term: Node, axes: list[RVarRef], dtype: DType, part: int = 0) -> Expr:
    nested = tuple(sorted(axes, key=lambda axis: axis.serial))
    return Expr(Reduce(kind, (term,), nested, dtype, part))


def _accumulate(kind: str, term: ExprLike, over: tuple[Axes, ...]) -> Expr:
    node = as_node(term)
    if kind in ("sum", "prod") and node.dtype.bits < 32:
        node = converted(node, {"float": f32, "uint": u32}.get(node.dtype.kind, i32))
    return _reduction(kind, node, _axes(over), node.dtype)


def sum(term: ExprLike, *over: Axes) -> Expr:
    """The sum over these RVars, in at least 32 bits."""
    if is_complex(term):
        z = as_complex(term)
        return ComplexExpr(sum(z.real, *over), sum(z.imag, *over))  # type: ignore[return-value]
    return _accumulate("sum", term, over)


def prod(term: ExprLike, *over: Axes) -> Expr:
    """The product over these RVars, in at least 32 bits."""
    return _accumulate("prod", term, over)


def max_over(term: ExprLike, *over: Axes) -> Expr:
    """The largest value over these RVars, or NaN if any is."""
    return _accumulate("max", term, over)


def min_over(term: ExprLike, *over: Axes) -> Expr:
    """The smallest value over these RVars, or NaN if any is."""
    return _accumulate("min", term, over)


def _search(kind: str, term: ExprLike, over: tuple[Axes, ...]) -> Any:
    axes = _axes(over)
    nested = sorted(axes, key=lambda axis: axis.serial)
    positions = tuple(_reduction(kind, as_node(term), axes, i32, 1 + nested.index(axis)) for axis in axes)
    return positions[0] if len(positions) == 1 else ValueTuple(positions)


def argmax(term: ExprLike, *over: Axes) -> Any:
    """Where the largest value, or a NaN, first occurs: an index for one RVar, and a tuple for several."""
    return _search("argmax", term, over)


def argmin(term: ExprLike, *over: Axes) -> Any:
    """Where the smallest value, or a NaN, first occurs: an index for one RVar, and a tuple for several."""
    return _search("argmin", term, over)


def reduce(value: Any, *over: Axes, op: Callable[[Any, Any], Any], identity: Any) -> Any:
    """Combines `value` over these RVars by `op(earlier, later)`, which must be associative, but needn't commute.

    `value` may be a tuple, and then so are `op`'s operands, its result and `identity`. `op` must leave a value alone
    when its other operand is `identity`, which is also the result of an empty reduction.
    """
    if not callable(op):
        raise definition_error("op= of pu.reduce takes a function of two values, such as pu.maximum")
    types, rvars = ValueTypes.of(value, "pu.reduce"), tuple(sorted(_axes(over), key=lambda axis: axis.serial))
    earlier, later = types.new_symbols("earlier"), types.new_symbols("later")
    combined = types.nodes(op(types.packed(earlier), types.packed(later)), "the result of op")
    neutral = types.nodes(identity, "identity")
    for node in walk((*combined, *neutral)):
        if isinstance(node, Reduce) or not all(isinstance(each, Carried | ParamRef | SizeRef) for each in node.free):
            raise definition_error(
                f"op and identity of pu.reduce may use only their operands, Sizes and Params, but one uses {node}; "
                "make that a part of the values"
            )
    args = (*types.nodes(value, "value"), *neutral, *combined)
    results = [Reduce("reduce", args, rvars, each.dtype, n, (*earlier, *later)) for n, each in enumerate(earlier)]
    return types.packed(results)
