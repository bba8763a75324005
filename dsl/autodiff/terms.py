"""Small builders for the expressions and Funcs that differentiation makes. They work on the user's kind of node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from pumice.runtime.dtypes import DType, bool_, f32, f64
from pumice.runtime.errors import UnsupportedError

from ..frontend.expr import ComplexExpr, Expr, When
from ..frontend.func import Definition, Func
from ..frontend.sources import Source
from ..frontend.variables import Var
from ..ir.build import const
from ..ir.index import FALSE, TRUE
from ..ir.node import Node, Op, make


def refusal(where: str, what: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"{where}: pu.grad can't differentiate {what}; {advice}")


def adjoint_type(dtype: DType) -> DType:
    """Adjoints are sums of many terms, so those of 16-bit floats are kept in f32."""
    return f64 if dtype is f64 else f32


def zero(dtype: DType) -> Node:
    return const(dtype, 0)


def total(terms: Iterable[Node]) -> Node:
    return reduce(lambda a, b: make(Op.ADD, a.dtype, (a, b)), terms)


def conjunction(conditions: Iterable[Node]) -> Node:
    parts = [part for part in dict.fromkeys(conditions) if part is not TRUE]
    return FALSE if FALSE in parts else reduce(lambda a, b: make(Op.AND, bool_, (a, b)), parts) if parts else TRUE


def disjunction(conditions: Iterable[Node]) -> Node:
    parts = [part for part in dict.fromkeys(conditions) if part is not FALSE]
    return TRUE if TRUE in parts else reduce(lambda a, b: make(Op.OR, bool_, (a, b)), parts) if parts else FALSE


def negation(condition: Node) -> Node:
    return condition.args[0] if condition.op is Op.NOT else make(Op.NOT, bool_, (condition,))


def split_conjunction(condition: Node) -> tuple[Node, ...]:
    """Conditions that all hold exactly where this one does."""
    parts, pending = [], [condition]
    while pending:
        part = pending.pop()
        if part.op is Op.AND:
            pending += part.args[::-1]
        elif part.op is Op.NOT and part.args[0].op is Op.OR:
            pending += map(negation, part.args[0].args[::-1])
        elif part is not TRUE:
            parts.append(part)
    return tuple(dict.fromkeys(parts))


def choice(condition: Node, if_true: Node, if_false: Node) -> Node:
    if condition is TRUE or condition is FALSE:
        return if_true if condition is TRUE else if_false
    return make(Op.SELECT, if_true.dtype, (condition, if_true, if_false))


def reads_data(node: Node) -> bool:
    return any(isinstance(item, Source) for item in node.free)


def guarded(guards: Sequence[Node], value: Node) -> Node:
    """`value` where all the guards hold, and zero or false elsewhere.

    Guards on indices go outermost, because the guards that read data may be in bounds only under them.
    """
    on_data = conjunction(filter(reads_data, guards))
    inner = on_data if value is TRUE else choice(on_data, value, zero(value.dtype))
    on_indices = conjunction(guard for guard in guards if not reads_data(guard))
    result = TRUE if inner is TRUE else choice(on_indices, inner, zero(value.dtype))
    # Bounds inference reads only the conjuncts of an update's condition, and not what is inside a select.
    return conjunction((on_indices, result)) if value is TRUE else result


def fresh_name(name: str, taken: set[str]) -> str:
    """A name like `name` that isn't in `taken`, to which it is added."""
    found, number = name, 1
    while found in taken:
        number += 1
        found = f"{name}{number}"
    taken.add(found)
    return found


def fresh_vars(names: Iterable[str], taken: set[str]) -> tuple[Node, ...]:
    return tuple(Var(fresh_name(name, taken)).node for name in names)


def func_like(source: Source, name: str) -> Func:
    """A new Func with the shape of `source`, if that has one."""
    return Func(name, None if source.extents is None else source.shape)


def define(
    func: Func, indices: Sequence[Node], values: Sequence[Node], condition: Node = TRUE, rvars: Sequence[Any] = ()
) -> Func:
    """Gives `func` its next definition, through the front end, so that it is checked and can be printed."""
    written = Definition(tuple(indices), tuple(values), condition, tuple(rvars), func.where).naming_its_rvars()
    parts = func.grouped(list(map(Expr, values)))
    value = tuple(ComplexExpr(*part) if len(part) == 2 else part[0] for part in parts)
    func[tuple(map(Expr, indices))] = value if written.condition is TRUE else When(written.condition, value)
    return func
