"""Functions that make and take complex values. The values themselves are `ComplexExpr`, in `expr.py`."""

from __future__ import annotations

from typing import Any

from .expr import ComplexExpr, Expr, ExprLike, as_complex, as_node, complex_part, is_complex


def complex(re: ExprLike, im: ExprLike) -> ComplexExpr:
    """The c64 value re + im * 1j. Both parts become f32."""
    return ComplexExpr(complex_part(re), complex_part(im))


def conj(z: Any) -> Any:
    """The complex conjugate. A real value is left alone."""
    if not is_complex(z):
        return Expr(as_node(z))
    value = as_complex(z)
    return ComplexExpr(value.real, -value.imag)
