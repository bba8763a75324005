"""Expressions as users write them. Nothing is simplified here: the interpreter must see what was written."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NoReturn, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.dtypes import DType, bool_, c64, f32, f64, from_numpy

from ..ir.build import COMPARISONS, const
from ..ir.expressions import MathCall
from ..ir.node import INFIX, Node, Op, make
from .location import definition_error
from .misuse import ValueTuple, misuse
from .promotion import Operand, common_type, converted, fits, promoted

ExprLike: TypeAlias = "Expr | bool | int | float | np.generic"


@dataclass(frozen=True)
class When:
    """What `pu.when` gives. As the right operand, as in `f[x] += pu.when(...)`, it guards the whole operation."""

    condition: Node
    value: Any


def operand(value: object) -> Operand:
    if isinstance(value, Expr):
        return value.node
    if isinstance(value, bool | np.bool_):
        return const(bool_, bool(value))
    # NumPy hands out these two for plain numbers, so they are as weak as Python's.
    if isinstance(value, int | np.int64):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if is_complex(value):
        raise definition_error("a real value is needed here, not a complex one; use its .real or .imag, or pu.abs")
    if isinstance(value, np.generic) and (dtype := from_numpy(value.dtype)):
        return const(dtype, value.item())
    if isinstance(value, np.ndarray):
        raise definition_error("an array is not an expression; wrap it in pu.constant(array) and index that")
    if isinstance(value, When):
        raise definition_error("pu.when guards a whole update, as in f[x] += pu.when(c, v); elsewhere use pu.select")
    if isinstance(value, slice) or value is ...:
        raise definition_error("a slice is not an index; give each axis a Var or an expression, as in f[y, x + 1]")
    if isinstance(value, tuple):
        raise definition_error("a tuple is not an expression; take one of its values, as in f[x][0]")
    if hasattr(value, "dtypes") and (name := getattr(value, "name", None)):
        raise definition_error(f"{name} is not an expression; index it, as in {name}[y, x], or {name}[()] for rank 0")
    raise definition_error(f"{value!r} is not an expression or a number")


def as_node(value: object) -> Node:
    """`value` with a type: a number alone is i32 or f32."""
    return promoted([operand(value)])[0]


def float_operands(*values: object) -> tuple[Node, ...]:
    """`values` in one float type, which is f32 if none is a float."""
    operands = [operand(value) for value in values]
    dtype = common_type([*operands, 0.0])
    return tuple(converted(each, dtype) for each in operands)


def math_call(name: str, *args: Node, dtype: DType | None = None) -> Expr:
    return Expr(MathCall(name, dtype or args[0].dtype, args))


def _binary(op: Op, left: object, right: object) -> Expr:
    if is_complex(left) or is_complex(right):
        return _complex_binary(op, left, right)  # type: ignore[no-any-return]
    args = float_operands(left, right) if op is Op.DIV else promoted([operand(left), operand(right)])
    dtype = args[0].dtype
    if op in COMPARISONS:
        return Expr(make(op, bool_, args))
    if dtype.is_float and op in (Op.FLOOR_DIV, Op.MOD):
        return math_call("floor_divide" if op is Op.FLOOR_DIV else "remainder", *args)
    if dtype.is_float and op in (Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR):
        raise definition_error(
            f"`{INFIX[op]}` needs integers or bools, not {dtype}; it binds tighter than a comparison, "
            "so write (a < b) & (c < d)"
        )
    if dtype is bool_ and op in (Op.MIN, Op.MAX):
        op = Op.AND if op is Op.MIN else Op.OR
    if dtype is bool_ and op not in (Op.AND, Op.OR, Op.XOR):
        raise definition_error(f"`{INFIX[op]}` on two bools is ambiguous; use & | ^, or pu.cast one to a number")
    return Expr(make(op, dtype, args))


def _method(op: Op, reflected: bool = False) -> Callable[[Any, ExprLike], Expr]:
    def apply(self: object, other: ExprLike) -> Any:
        if isinstance(other, When) and not reflected:
            return When(other.condition, _binary(op, self, other.value))
        return _binary(op, other, self) if reflected else _binary(op, self, other)

    return apply


class Expr:
    """A typed value at one point of a Func."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    __add__, __radd__ = _method(Op.ADD), _method(Op.ADD, True)
    __sub__, __rsub__ = _method(Op.SUB), _method(Op.SUB, True)
    __mul__, __rmul__ = _method(Op.MUL), _method(Op.MUL, True)
    __truediv__, __rtruediv__ = _method(Op.DIV), _method(Op.DIV, True)
    __floordiv__, __rfloordiv__ = _method(Op.FLOOR_DIV), _method(Op.FLOOR_DIV, True)
    __mod__, __rmod__ = _method(Op.MOD), _method(Op.MOD, True)
    __and__, __rand__ = _method(Op.AND), _method(Op.AND, True)
    __or__, __ror__ = _method(Op.OR), _method(Op.OR, True)
    __xor__, __rxor__ = _method(Op.XOR), _method(Op.XOR, True)
    __lshift__, __rlshift__ = _method(Op.SHL), _method(Op.SHL, True)
    __rshift__, __rrshift__ = _method(Op.SHR), _method(Op.SHR, True)
    __lt__, __gt__ = _method(Op.LT), _method(Op.LT, True)
    __le__, __ge__ = _method(Op.LE), _method(Op.LE, True)

    def __eq__(self, other: ExprLike) -> Expr:  # type: ignore[override]
        return _binary(Op.EQ, self, other)

    def __ne__(self, other: ExprLike) -> Expr:  # type: ignore[override]
        return _binary(Op.NE, self, other)

    def __hash__(self) -> int:
        return hash(self.node)

    def __neg__(self) -> Expr:
        if self.dtype is bool_:
            raise definition_error("a bool can't be negated with `-`; use `~`")
        return Expr(make(Op.NEG, self.dtype, (self.node,)))

    def __pos__(self) -> Expr:
        return self

    def __invert__(self) -> Expr:
        if self.dtype.is_float:
            raise definition_error(f"`~` needs an integer or a bool, not {self.dtype}; write ~(a < b)")
        return Expr(make(Op.NOT, self.dtype, (self.node,)))

    def __abs__(self) -> Expr:
        return math_call("abs", self.node) if self.dtype.is_float or self.dtype.is_signed else Expr(self.node)

    def __pow__(self, other: ExprLike) -> Expr:
        return raised(self, other)

    def __rpow__(self, other: ExprLike) -> Expr:
        return raised(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy comes here for `np.float32(2) * expr`, and for its functions, which can't take an expression."""
        if method != "__call__" or options or ufunc not in _OPERATOR_UFUNCS:
            name = _OWN_NAMES.get(ufunc.__name__, ufunc.__name__)
            raise misuse(
                f"np.{ufunc.__name__} works on arrays, not on expressions; use Pumice's own, such as pu.{name}"
            )
        return _OPERATOR_UFUNCS[ufunc](*[x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs])

    def __index__(self) -> NoReturn:
        _failed_index.set(self)
        raise self._index_error()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        """NumPy hides the error from `__index__`, and then tries to make an array of indices. So it is raised again."""
        if _failed_index.get() is self:
            _failed_index.set(None)
            raise self._index_error()
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def _index_error(self) -> Exception:
        return misuse(
            f"{self!r} has no value until the pipeline runs, so it can't index a list or an array, or be a Python int; "
            "look values up with pu.constant(table)[index], and loop with a pu.RVar"
        )

    def __float__(self) -> NoReturn:
        raise misuse(
            f"{self!r} has no value until the pipeline runs, so it can't be a Python float; "
            "use pu.cast(pu.f32, ...) for float(...), and functions such as pu.sqrt for those of `math`"
        )

    def __bool__(self) -> NoReturn:
        raise definition_error(
            "an expression has no truth value until the pipeline runs; use & | ~ for `and`, `or` and `not`, "
            "pu.select for `if`, and pu.minimum or pu.maximum for `min` or `max`"
        )

    def __repr__(self) -> str:
        return repr(self.node)


def raised(base: object, exponent: Any) -> Expr:
    if is_complex(base):
        return as_complex(base) ** exponent  # type: ignore[no-any-return]
    args = promoted([operand(base), operand(exponent)])
    if args[0].dtype is bool_:
        raise definition_error("the power of two bools is ambiguous; pu.cast one to a number")
    return math_call("power", *args)


_OPERATOR_UFUNCS: dict[np.ufunc, Callable[[Any, Any], Expr]] = {
    np.add: partial(_binary, Op.ADD), np.subtract: partial(_binary, Op.SUB), np.multiply: partial(_binary, Op.MUL),
    np.divide: partial(_binary, Op.DIV), np.floor_divide: partial(_binary, Op.FLOOR_DIV),
    np.remainder: partial(_binary, Op.MOD), np.power: raised, np.bitwise_and: partial(_binary, Op.AND),
    np.bitwise_or: partial(_binary, Op.OR), np.bitwise_xor: partial(_binary, Op.XOR),
    np.left_shift: partial(_binary, Op.SHL), np.right_shift: partial(_binary, Op.SHR),
    np.less: partial(_binary, Op.LT), np.less_equal: partial(_binary, Op.LE),
    np.greater: lambda a, b: _binary(Op.LT, b, a), np.greater_equal: lambda a, b: _binary(Op.LE, b, a),
    np.equal: lambda a, b: _binary(Op.EQ, b, a), np.not_equal: lambda a, b: _binary(Op.NE, b, a),
}  # fmt: skip
_OWN_NAMES = {"absolute": "abs", "fabs": "abs", "clip": "clamp", "fmin": "minimum", "fmax": "maximum"}
_failed_index: ContextVar[Expr | None] = ContextVar("failed_index", default=None)


def checked_dtype(dtype: object, may_be_complex: bool = False) -> DType:
    if dtype is c64 and not may_be_complex:
        raise definition_error("a real type is needed here, not c64; make a complex value from two with pu.complex")
    if not isinstance(dtype, DType):
        raise definition_error(f"{dtype!r} is not an element type; use one such as pu.f32, pu.i32 or pu.u8")
    return dtype


def cast(dtype: DType, value: ExprLike) -> Expr:
    """Converts. Integers wrap; floats round to even; float to integer truncates, saturates and takes NaN to 0."""
    if checked_dtype(dtype, may_be_complex=True) is c64:
        return as_complex(value)  # type: ignore[return-value]
    source = operand(value)
    if isinstance(source, Node):
        return Expr(converted(source, dtype))
    if dtype.is_float or isinstance(source, int) or not fits(source, f32):
        return Expr(const(dtype, source))
    return Expr(converted(const(f32, source), dtype))


def bitcast(dtype: DType, value: ExprLike) -> Expr:
    """The same bits, read as another type of the same width."""
    source = as_node(value)
    if checked_dtype(dtype).bits != source.dtype.bits or bool_ in (dtype, source.dtype):
        raise definition_error(
            f"pu.bitcast needs two number types of one width, not {source.dtype} and {dtype}; use pu.cast"
        )
    return Expr(source if source.dtype is dtype else make(Op.BITCAST, dtype, (source,)))


def condition_node(condition: object, user: str) -> Node:
    node = as_node(condition)
    if node.dtype is not bool_:
        raise definition_error(f"the condition of {user} must be a bool, not {node.dtype}; compare it, as in `c != 0`")
    return node


@overload
def select(condition: ExprLike, if_true: ExprLike, if_false: ExprLike) -> Expr: ...
@overload
def select(condition: ExprLike, if_true: tuple[ExprLike, ...], if_false: tuple[ExprLike, ...]) -> tuple[Expr, ...]: ...
@overload
def select(condition: ExprLike, if_true: ComplexExpr, if_false: ComplexExpr | ExprLike) -> ComplexExpr: ...
def select(condition: ExprLike, if_true: Any, if_false: Any) -> Any:
    """One of two values, or of two tuples. Under a condition on indices, the other needn't be in bounds."""
    if isinstance(if_true, tuple) and isinstance(if_false, tuple) and len(if_true) == len(if_false):
        return ValueTuple(select(condition, a, b) for a, b in zip(if_true, if_false))
    if is_complex(if_true) or is_complex(if_false):
        z, w = as_complex(if_true), as_complex(if_false)
        return ComplexExpr(select(condition, z.real, w.real), select(condition, z.imag, w.imag))
    a, b = promoted([operand(if_true), operand(if_false)])
    return Expr(make(Op.SELECT, a.dtype, (condition_node(condition, "pu.select"), a, b)))


def minimum(first: ExprLike, second: ExprLike, *more: ExprLike) -> Expr:
    """The smallest, or NaN if any is."""
    return reduce(partial(_binary, Op.MIN), more, _binary(Op.MIN, first, second))


def maximum(first: ExprLike, second: ExprLike, *more: ExprLike) -> Expr:
    """The largest, or NaN if any is."""
    return reduce(partial(_binary, Op.MAX), more, _binary(Op.MAX, first, second))


def clamp(value: ExprLike, lo: ExprLike, hi: ExprLike) -> Expr:
    """`value` brought into [lo, hi]. If `lo` is above `hi`, the result is `lo`."""
    x, low, high = map(Expr, promoted([operand(value), operand(lo), operand(hi)]))
    return maximum(minimum(x, high), low)


class ComplexExpr:
    """A c64 value at one point of a Func. It is two f32 expressions, so the compiler sees nothing complex."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Expr, imag: Expr) -> None:
        self.real, self.imag = real, imag

    @property
    def dtype(self) -> DType:
        return c64

    __add__, __radd__ = _method(Op.ADD), _method(Op.ADD, True)
    __sub__, __rsub__ = _method(Op.SUB), _method(Op.SUB, True)
    __mul__, __rmul__ = _method(Op.MUL), _method(Op.MUL, True)
    __truediv__, __rtruediv__ = _method(Op.DIV), _method(Op.DIV, True)
    __floordiv__, __mod__ = _method(Op.FLOOR_DIV), _method(Op.MOD)
    __lt__, __gt__ = _method(Op.LT), _method(Op.LT, True)
    __le__, __ge__ = _method(Op.LE), _method(Op.LE, True)
    __array_ufunc__, __bool__ = Expr.__array_ufunc__, Expr.__bool__

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]
        return _binary(Op.EQ, self, other)

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]
        return _binary(Op.NE, self, other)

    def __hash__(self) -> int:
        return hash((self.real, self.imag))

    def __neg__(self) -> ComplexExpr:
        return ComplexExpr(-self.real, -self.imag)

    def __pos__(self) -> ComplexExpr:
        return self

    def __abs__(self) -> Expr:
        return math_call("hypot", self.real.node, self.imag.node)

    def __pow__(self, exponent: int) -> Any:
        if not isinstance(exponent, int | np.integer):
            raise definition_error(f"the exponent of a complex value must be a Python int, not {exponent!r}")
        if exponent <= 1:
            return self if exponent == 1 else as_complex(1) if exponent == 0 else (1 / self) ** -int(exponent)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __repr__(self) -> str:
        return f"complex({self.real!r}, {self.imag!r})"


def is_complex(value: object) -> bool:
    return isinstance(value, ComplexExpr | complex | np.complexfloating)


def complex_part(value: object) -> Expr:
    part = operand(value)
    if isinstance(part, Node) and part.dtype is f64:
        raise definition_error("the parts of a complex value are f32, which can't hold an f64; pu.cast it to pu.f32")
    return Expr(converted(part, f32))


def as_complex(value: Any) -> ComplexExpr:
    if isinstance(value, ComplexExpr):
        return value
    real, imag = (float(value.real), float(value.imag)) if is_complex(value) else (value, 0)
    return ComplexExpr(complex_part(real), complex_part(imag))


def _complex_binary(op: Op, left: object, right: object) -> Any:
    z, w = as_complex(left), as_complex(right)
    a, b, c, d = z.real, z.imag, w.real, w.imag
    match op:
        case Op.ADD | Op.SUB:
            return ComplexExpr(_binary(op, a, c), _binary(op, b, d))
        case Op.MUL | Op.DIV if not is_complex(right):
            return ComplexExpr(_binary(op, a, c), _binary(op, b, c))
        case Op.MUL if not is_complex(left):
            return ComplexExpr(a * c, a * d)
        case Op.MUL if left is right:  # A square needs one product fewer.
            return ComplexExpr(a * a - b * b, (a + a) * b)
        case Op.MUL:
            return ComplexExpr(a * c - b * d, a * d + b * c)
        case Op.DIV:
            # The divisor is scaled down first, since its squared magnitude would overflow long before the quotient.
            scale = maximum(abs(c), abs(d))
            p, q = c / scale, d / scale
            return ComplexExpr((a * p + b * q) / (c * p + d * q), (b * p - a * q) / (c * p + d * q))
        case Op.EQ:
            return (a == c) & (b == d)
        case Op.NE:
            return (a != c) | (b != d)
    raise definition_error(
        f"complex values have + - * / == and !=, but no `{INFIX.get(op, op.name.lower())}`; use .real, .imag or pu.abs"
    )
