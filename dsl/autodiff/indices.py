"""Moves integer expressions between the user's form and the index normal form, in which they can be solved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import add, mul

from pumice.runtime.dtypes import bool_, i32, i64

from ..frontend.expr import Expr, cast, maximum, minimum, select
from ..frontend.sources import Source
from ..frontend.variables import RVar
from ..ir import build
from ..ir import index as ix
from ..ir.bounds import Interval
from ..ir.expressions import Dimension, IntConst, ParamRef, RVarRef, SizeRef, Sum
from ..ir.node import Node, Op, fits_index, index_type
from ..ir.prover import at_most
from ..lower.analysis.algorithm import Axis, Function
from ..lower.analysis.translate import Translator
from ..lower.analysis.user_values import bounds_of_user_values
from .terms import reads_data


class _Functions(dict[Source, Function]):
    """The translator wants a Function for each Func that is read, but only its identity matters here."""

    def __missing__(self, source: Source) -> Function:
        return self.setdefault(source, Function(source, source.name, source.dtypes, ()))


@dataclass
class IndexSpace:
    """The sizes of a pipeline, and `steps`: the range of the axis of each fold that is being defined."""

    sizes: Mapping[str, Dimension]
    steps: dict[Node, Interval] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._functions = _Functions()
        self.host_index = Translator(self._functions, self.sizes, {}).index
        self._value_bounds = bounds_of_user_values(self.host_index)

    def span(self, rvar: RVarRef) -> Interval:
        return Interval.sized(self.host_index(rvar.start), self.host_index(rvar.extent))

    def translator(self, variables: Mapping[Node, Node]) -> Translator:
        return Translator(self._functions, self.sizes, variables, self._value_bounds)


class LoopScope:
    """Some of the user's Vars and RVars with their ranges, and the index variable that stands for each."""

    def __init__(self, space: IndexSpace, spans: Mapping[Node, Interval]) -> None:
        spans = {**spans, **space.steps}
        self.variables = {var: variable(str(var), span) for var, span in spans.items()}
        self.ranges = {self.variables[var]: span for var, span in spans.items()}
        self.translator = space.translator(self.variables)

    def index(self, node: Node) -> Node | None:
        """An integer as an index, or a bool as a condition on indices. It is None if the value depends on data."""
        found = None if reads_data(node) else self.translator.index(node)
        return None if found is None or found.is_opaque else found

    def plainly(self, node: Node) -> Node:
        """The variable that an integer always equals, as under a clamp that never acts, or else the integer itself."""
        index = self.index(node)
        for var, local in self.variables.items():
            if index is not None and at_most(index, local) and at_most(local, index):
                return var
        return node

    def writer(self, others: Mapping[Node, Node] | None = None) -> build.Rewriter:
        return user_form({local: var for var, local in self.variables.items()} | dict(others or {}))


def variable(name: str, span: Interval) -> Node:
    return Axis.over(name, span).var


def within(index: Node, span: Interval) -> list[Node]:
    return [ix.less_equal(span.lo, index), ix.less_equal(index, span.hi)]


def rvar_over(name: str, span: Interval, facts: Iterable[Node] = ()) -> RVarRef:
    """A new RVar over `span`, which may be empty unless the host's `facts` say otherwise."""
    extent, write = span.extent, user_form({})
    extent = extent if at_most(0, extent, list(facts)) else ix.maximum(extent, 0)
    return RVar(name, Expr(write(extent)), Expr(write(span.lo))).node


def user_form(variables: Mapping[Node, Node]) -> build.Rewriter:
    """A function from indices and conditions back to the user's expressions. `variables` gives those for Locals."""
    return build.Rewriter(_written, known=variables)


def _written(node: Node, args: tuple[Node, ...]) -> Node:
    operands = list(map(Expr, args))
    result: Expr
    match node:
        case IntConst() if node.dtype is index_type:
            result = _literal(node.value)
        case SizeRef():
            result = Expr(SizeRef(i32, node.dimension))
        case ParamRef():
            result = cast(i32 if fits_index(node) else i64, Expr(ParamRef(node.parameter.dtype, node.parameter)))
        case Sum():
            added, subtracted = _sides(list(zip(operands, node.coefficients)), node.constant)
            result = added if subtracted.node is _literal(0).node else added - subtracted
        case Node(op=Op.NONNEGATIVE):
            result = _comparison(operands[0])
        case Node(op=Op.PRODUCT):
            result = reduce(mul, operands)
        case Node(op=Op.FLOOR_DIV):
            result = operands[0] // operands[1]
        case Node(op=Op.MOD):
            result = operands[0] % operands[1]
        case Node(op=Op.MIN):
            result = minimum(*operands)
        case Node(op=Op.MAX):
            result = maximum(*operands)
        case Node(op=Op.SELECT):
            result = select(*operands)
        case _:
            assert node.dtype is bool_, f"{node} has no form in the language"
            return node.with_args(args)
    return result.node


def _literal(value: int) -> Expr:
    return cast(i32 if i32.min <= value <= i32.max else i64, value)


def _sides(terms: list[tuple[Expr, int]], constant: int) -> tuple[Expr, Expr]:
    """The sum of the positive terms, and that of the negative ones."""

    def side(sign: int) -> Expr:
        parts = [
            atom if weight == sign else _literal(abs(weight)) * atom for atom, weight in terms if weight * sign > 0
        ]
        if constant * sign > 0 or not parts:
            parts.append(_literal(max(constant * sign, 0)))
        return reduce(add, parts)

    return side(1), side(-1)


def _comparison(difference: Expr) -> Expr:
    """`a - b >= 0` is written as `a >= b`."""
    node = difference.node
    return Expr(node.args[0]) >= Expr(node.args[1]) if node.op is Op.SUB else difference >= 0
