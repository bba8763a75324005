"""The names that definitions range over, and the numbers that arrive with each call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pumice.runtime.dtypes import DType, bool_, i32, i64
from pumice.runtime.format.program import MAX_EXTENT

from ..ir.build import Rewriter, const
from ..ir.expressions import Const, Dimension, IntConst, Parameter, ParamRef, RVarRef, SizeRef, VarRef
from ..ir.node import Node, Op, make, walk
from .derived import with_derived_params
from .expr import Expr, ExprLike, as_node, checked_dtype, clamp
from .location import checked_name, definition_error, here, serials
from .promotion import converted

# What the host can evaluate exactly, given a call's sizes and Params.
HOST_OPS = frozenset({
    Op.CONST, Op.SIZE, Op.PARAM, Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX, Op.SELECT,
    Op.LT, Op.LE, Op.EQ, Op.NE,
})  # fmt: skip
_EXACT_TYPES = (bool_, i32, i64)  # arithmetic in any other type is meant to wrap


class Var(Expr):
    """An index that a definition holds for all values of, or a loop's name in a schedule. Equal by name."""

    __slots__ = ("name",)
    node: VarRef

    def __init__(self, name: str) -> None:
        self.name = checked_name(name, "pu.Var")
        super().__init__(VarRef(name))


def vars(names: str) -> tuple[Var, ...]:
    """A Var for each name in a string such as "y x" or "y, x"."""
    return tuple(Var(name) for name in checked_name(names, "pu.vars").replace(",", " ").split())


class RVar(Expr):
    """An index that a reduction or update steps through, upwards from `start`. Several nest in creation order.

    With `max`, it is ragged: `extent` and `start` may read data and use Vars, and the extent is clamped to 0..`max`.
    """

    __slots__ = ("name",)
    node: RVarRef

    def __init__(
        self, name: str, extent: ExprLike | str, start: ExprLike = 0, max: ExprLike | str | None = None
    ) -> None:
        self.name, serial = checked_name(name, "pu.RVar"), next(serials)
        if max is None:
            hint = "; or give max=, and it may be any integer expression"
            first = size_node(start, f"the start of {name}", signed=True, hint=hint)
            super().__init__(RVarRef(name, first, size_node(extent, f"the extent of {name}", hint=hint), serial))
            return
        counter = RVarRef(name, const(i32, 0), size_node(max, f"the max of {name}"), serial)
        first, count = (Size(each).node if isinstance(each, str) else as_node(each) for each in (start, extent))
        if not first.dtype.is_integer or not count.dtype.is_integer:
            raise definition_error(f"the start and extent of {name} must be integers; use pu.cast(pu.i32, ...)")
        if count.dtype.max > i32.max:  # Narrowing it would wrap.
            count = clamp(Expr(count), 0, i32.max).node
        super().__init__(RVarRef(name, converted(first, i32), converted(count, i32), serial, counter))

    @property
    def start(self) -> Expr:
        return Expr(self.node.start)

    @property
    def extent(self) -> Expr:
        return Expr(self.node.extent)


class Size(Expr):
    """A size fixed at each call, by an input's shape or else by a keyword argument. Equal by name."""

    __slots__ = ("name",)
    node: SizeRef

    def __init__(self, name: str, multiple_of: int = 1, max: int | None = None) -> None:
        self.name = checked_name(name, "pu.Size")
        if not isinstance(multiple_of, int | np.integer) or multiple_of < 1:
            raise definition_error(f"multiple_of of size {name} must be a positive integer, not {multiple_of!r}")
        if max is not None and (not isinstance(max, int | np.integer) or not 0 <= max <= MAX_EXTENT):
            raise definition_error(f"max of size {name} must be an integer from 0 to {MAX_EXTENT}, not {max!r}")
        largest = MAX_EXTENT if max is None else int(max)
        super().__init__(SizeRef(i32, Dimension(name, int(multiple_of), largest)))


class Param(Expr):
    """A number passed with each call. Changing it recompiles nothing."""

    __slots__ = ("name",)
    node: ParamRef

    def __init__(self, name: str, dtype: DType) -> None:
        self.name = checked_name(name, "pu.Param")
        super().__init__(ParamRef(checked_dtype(dtype), Parameter(name, dtype, here(), next(serials))))

    @staticmethod
    def of(node: ParamRef) -> Param:
        """A handle on an existing Param."""
        param = Param.__new__(Param)
        param.node, param.name = node, node.name
        return param


def is_host_expression(root: Node) -> bool:
    """Whether `root` is exact arithmetic and logic on sizes and integer Params."""
    return all(
        not node.dtype.is_float
        and (
            (node.op in HOST_OPS and (not node.args or node.dtype in _EXACT_TYPES))
            or (node.op in (Op.AND, Op.OR, Op.NOT) and not node.dtype.is_integer)
            or (node.op is Op.CAST and node.dtype.min <= node.args[0].lo and node.args[0].hi <= node.dtype.max)
        )
        for node in walk((root,))
    )


def _without_shifts(root: Node) -> Node:
    """The host has no shifts, but one by a constant is a product or a quotient."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in (Op.SHL, Op.SHR) and isinstance(count := args[1], IntConst) and 0 <= count.value <= 30:
            power = const(node.dtype, 1 << count.value)
            return make(Op.MUL if node.op is Op.SHL else Op.FLOOR_DIV, node.dtype, (args[0], power))
        return node.with_args(args)

    return Rewriter(rule)(root) if root.args else root


def size_node(size: object, what: str, signed: bool = False, hint: str = "") -> Node:
    node = Size(size).node if isinstance(size, str) else _without_shifts(with_derived_params(as_node(size)))
    if not node.dtype.is_integer or not is_host_expression(node):
        raise definition_error(
            f"{what} is {node}, but must be built from integers, Sizes and integer Params with + - * // % "
            f"pu.minimum, pu.maximum, pu.select and shifts by constants, in i32 or i64, or be f32 arithmetic on "
            f"Sizes and Params that is cast to i32{hint}"
        )
    if isinstance(node, Const) and not (-MAX_EXTENT if signed else 0) <= node.value <= MAX_EXTENT:
        raise definition_error(f"{what} is {node}, but must be between 0 and {MAX_EXTENT}")
    return node


def shape_nodes(shape: object, name: str) -> tuple[Node, ...]:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise definition_error(f'the shape of {name} must be a tuple such as ("H", 3) or (10,), not {shape!r}')
    return tuple(size_node(size, f"axis {axis} of {name}") for axis, size in enumerate(shape))


def public_size(node: Node) -> int | Expr:
    """A fixed size is a plain int, so that Python code can branch on it."""
    return int(node) if node.op is Op.CONST else Expr(node)
