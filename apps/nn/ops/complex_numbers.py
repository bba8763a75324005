"""Operators that take or give complex tensors.

They have a table of their own, since a definition for real tensors could be silently wrong for complex ones. An
operator that is linear, such as a view, a sum or a gather, is its real definition applied to each part.
"""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

from ..promotion import convert, map_elements
from ..registry import complex_operator, lookup
from ..sizes import Extent
from ..tensor import Tensor, define
from . import creation, elementwise, indexing, joining, products, reductions, running, scattering, slicing, views

_LINEAR = """
    alias alias_copy as_strided as_strided_copy as_strided_scatter broadcast_to cat.default chunk clone constant_pad_nd
    contiguous cumsum.default detach diagonal.default diagonal_copy diagonal_scatter expand flatten.using_ints flip
    gather.default index.Tensor index_add.default index_put.default index_select.default lift_fresh lift_fresh_copy
    masked_fill mean.default mean.dim narrow.default numpy_T pad permute permute_copy prims::view_of reflection_pad1d
    repeat reshape resolve_conj resolve_neg roll scatter_add.default select.int select_scatter slice.Tensor
    slice_copy.Tensor slice_scatter split.Tensor split_with_sizes squeeze stack sum.default sum.dim_IntList t
    transpose.int tril triu unbind.int unflatten.int unfold _unsafe_index.Tensor _unsafe_index_put _unsafe_view
    unsqueeze view.default view_copy.default
"""
# Besides its first, these are the parameters of a linear operator that hold elements and not positions.
_ELEMENT_PARAMETERS = frozenset({"source", "src", "value", "values"})


def as_complex(value: Any) -> Any:
    """An element of any type, or a number, as a c64 value."""
    return pu.cast(pu.c64, convert(value, pu.f32) if isinstance(value, pu.Expr) else value)


def joined(real: Tensor, imag: Tensor) -> Tensor:
    return map_elements(pu.complex, real, imag)


def _parts(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a tensor, a number, or a list of those."""
    if isinstance(value, list | tuple):
        pairs = list(map(_parts, value))
        return [real for real, _ in pairs], [imag for _, imag in pairs]
    if isinstance(value, Tensor):
        real = define(value.shape, lambda i: as_complex(value[i]).real, "real")
        return real, define(value.shape, lambda i: as_complex(value[i]).imag, "imag")
    if isinstance(value, pu.Expr):
        return value, 0
    return (None, None) if value is None else (value.real, value.imag)


def _register_linear(name: str) -> None:
    real_definition = lookup(name if "::" in name else f"aten::{name}")
    assert real_definition is not None
    function = real_definition.function

    @functools.wraps(function)
    def by_parts(first: Any, **arguments: Any) -> Any:
        if arguments.pop("dtype", None) not in (None, pu.c64):
            raise pu.UnsupportedError("it can't change a complex tensor's type")
        elements = {key: _parts(value) for key, value in arguments.items() if key in _ELEMENT_PARAMETERS}
        real, imag = (
            function(part, **arguments | {key: parts[n] for key, parts in elements.items()})
            for n, part in enumerate(_parts(first))
        )
        return joined(real, imag) if isinstance(real, Tensor) else list(map(joined, real, imag))

    complex_operator(name)(by_parts)


# Importing these modules registers the definitions that the loop below looks up.
_REAL_FAMILIES = elementwise, indexing, joining, reductions, running, scattering, slicing, views
for _name in _LINEAR.split():
    _register_linear(_name)


def _unary(names: str, function: Callable[[Any], Any]) -> None:
    complex_operator(*names.split())(lambda x: map_elements(lambda z: function(as_complex(z)), x))


def _binary(names: str, function: Callable[[Any, Any], Any]) -> None:
    """A real operand stays real, which saves half of a product."""

    def element(*values: Any) -> Any:
        return function(*[convert(value, pu.f32) if isinstance(value, pu.Expr) else value for value in values])

    complex_operator(*names.split())(lambda x, other: map_elements(element, x, other))


def _angle(z: Any) -> pu.Expr:
    return pu.arctan2(z.imag, z.real)


def _log(z: Any) -> Any:
    return pu.complex(pu.log(abs(z)), _angle(z))


def _sqrt(z: Any) -> Any:
    """The larger part comes from a sum that can't cancel, and the smaller from dividing by that."""
    larger = pu.sqrt(abs(z) / 2 + pu.abs(z.real) / 2)
    smaller = pu.select(larger == 0, 0, pu.abs(z.imag) / (2 * larger))
    real, imag = pu.select(z.real >= 0, (larger, smaller), (smaller, larger))
    return pu.complex(real, pu.copysign(imag, z.imag))


def _sinh(z: Any) -> Any:
    return pu.complex(pu.sinh(z.real) * pu.cos(z.imag), pu.cosh(z.real) * pu.sin(z.imag))


def _cosh(z: Any) -> Any:
    return pu.complex(pu.cosh(z.real) * pu.cos(z.imag), pu.sinh(z.real) * pu.sin(z.imag))


def _tanh(z: Any) -> Any:
    """Beyond 20 the result no longer depends on the real part, whose hyperbolic sine would soon overflow."""
    x = pu.select(pu.abs(z.real) > 20, pu.copysign(20.0, z.real), z.real)
    sine, cosine = pu.sinh(x), pu.cos(z.imag)
    return pu.complex(sine * pu.cosh(x), pu.sin(z.imag) * cosine) / (sine * sine + cosine * cosine)


def _times_i(z: Any, sign: int = 1) -> Any:
    return pu.complex(-sign * z.imag, sign * z.real)


_unary("real", lambda z: z.real)
_unary("imag", lambda z: z.imag)
_unary("conj _conj conj_physical _conj_physical", pu.conj)
_unary("neg", python.neg)
_unary("abs", pu.abs)
_unary("angle", _angle)
_unary("exp", pu.exp)
_unary("log", _log)
_unary("log2", lambda z: _log(z) / math.log(2))
_unary("log10", lambda z: _log(z) / math.log(10))
_unary("sqrt", _sqrt)
_unary("sinh", _sinh)
_unary("cosh", _cosh)
_unary("tanh", _tanh)
_unary("sin", lambda z: _times_i(_sinh(_times_i(z)), -1))
_unary("cos", lambda z: _cosh(_times_i(z)))
_unary("tan", lambda z: _times_i(_tanh(_times_i(z)), -1))
_unary("reciprocal", lambda z: 1 / z)
_unary("sgn", lambda z: pu.select(z == 0, 0, z / abs(z)))
_unary("isnan", lambda z: pu.isnan(z.real) | pu.isnan(z.imag))
_binary("mul", python.mul)
_binary("div.Tensor div.Scalar true_divide", python.truediv)
_binary("eq", python.eq)
_binary("ne", python.ne)
complex_operator("complex.default")(lambda real, imag: joined(real, imag))


@complex_operator("polar.default")
def polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    return map_elements(lambda r, phase: pu.complex(r * pu.cos(phase), r * pu.sin(phase)), magnitude, angle)


@complex_operator("add")
def add(x: Any, other: Any, alpha: Any = 1) -> Tensor:
    if isinstance(alpha, pu.Expr):
        raise pu.UnsupportedError("its alpha must be a number")
    return map_elements(lambda a, b: as_complex(a) + as_complex(b) * alpha, x, other)


complex_operator("sub")(lambda x, other, alpha=1: add(x, other, -alpha))
complex_operator("rsub")(lambda x, other, alpha=1: add(other, x, -alpha))


@complex_operator("pow.Tensor_Scalar")
def power(x: Tensor, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float) or (exponent < 0 and not float(exponent).is_integer()):
        raise pu.UnsupportedError("a complex power needs a whole or a positive exponent")
    if float(exponent).is_integer():
        return map_elements(lambda z: as_complex(z) ** int(exponent), x)
    magnitude, angle = map_elements(lambda z: abs(z) ** exponent, x), map_elements(lambda z: _angle(z) * exponent, x)
    return polar(magnitude, angle)


@complex_operator("where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar")
def where(condition: Tensor, self: Any, other: Any) -> Tensor:
    return map_elements(
        lambda c, a, b: pu.select(convert(c, pu.bool_), as_complex(a), as_complex(b)), condition, self, other
    )


@complex_operator("view_as_real", "view_as_real_copy")
def view_as_real(x: Tensor) -> Tensor:
    return define(
        (*x.shape, 2), lambda i: pu.select(i[-1] == 0, as_complex(x[i[:-1]]).real, as_complex(x[i[:-1]]).imag)
    )


@complex_operator("view_as_complex", "view_as_complex_copy")
def view_as_complex(x: Tensor) -> Tensor:
    return define(x.shape[:-1], lambda i: pu.complex(x[(*i, 0)], x[(*i, 1)]))


def _converted(value: Any, dtype: pu.DType) -> Any:
    """A real type takes the real part, except that a bool says whether either part isn't zero."""
    z = as_complex(value)
    if dtype is pu.c64:
        return z
    return z != 0 if dtype is pu.bool_ else convert(z.real, dtype)


@complex_operator("to.dtype", "to.dtype_layout", "to.device", "_to_copy", "prims::convert_element_type")
def to(x: Tensor, dtype: pu.DType | None = None) -> Tensor:
    return define(x.shape, lambda i: _converted(x[i], dtype or x.dtype))


complex_operator("type_as", "to.other")(lambda x, other: to(x, other.dtype))


@complex_operator("copy.default")
def copy(x: Tensor, src: Tensor) -> Tensor:
    return define(x.shape, lambda i: _converted(src.broadcast_at(i, x.shape), x.dtype))


@complex_operator("full.default")
def full(size: Sequence[Extent], fill_value: Any, dtype: pu.DType | None = None) -> Tensor:
    if dtype not in (None, pu.c64):
        return creation.full(size, fill_value, dtype)
    return define(size, lambda _: as_complex(fill_value))


complex_operator("full_like")(lambda x, fill_value, dtype=None: full(x.shape, fill_value, dtype))
complex_operator("new_full")(lambda x, size, fill_value, dtype=None: full(size, fill_value, dtype))
complex_operator("scalar_tensor")(lambda value, dtype=None: full((), value, dtype))


def _filled_with(name: str, overload: str, value: int) -> None:
    complex_operator(f"{name}.{overload}")(lambda size, dtype=None: full(size, value, dtype))
    complex_operator(f"{name}_like")(lambda x, dtype=None: full(x.shape, value, dtype))
    complex_operator(f"new_{name}")(lambda x, size, dtype=None: full(size, value, dtype))


_filled_with("zeros", "default", 0)
_filled_with("ones", "default", 1)
_filled_with("empty", "memory_format", 0)


@complex_operator("matmul")
def matmul(x: Tensor, other: Tensor) -> Tensor:
    """Four real products, which can use the tiles that any product gets."""
    products_of_parts = [products.matmul(a, b) for a in _parts(x) for b in _parts(other)]
    return map_elements(lambda rr, ri, ir, ii: pu.complex(rr - ii, ri + ir), *products_of_parts)


complex_operator("mm.default", "bmm.default")(lambda x, mat2: matmul(x, mat2))
complex_operator("mv")(lambda x, vec: matmul(x, vec))
complex_operator("dot")(lambda x, tensor: matmul(x, tensor))
