"""Orthogonal polynomials, by their three-term recurrences. The degree may differ from element to element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pumice as pu

from ..promotion import Operand, convert, pointwise
from ..registry import operator
from ..tensor import Tensor, require

_MAX_DEGREE = 1 << 12
# From x, k, and the polynomials of degrees k and k - 1, to that of degree k + 1.
Recurrence = Callable[[pu.Expr, pu.Expr, pu.Expr, pu.Expr], pu.Expr]


def _register(name: str, linear: Callable[[pu.Expr], pu.Expr], following: Recurrence, shifted: bool = False) -> None:
    """`linear` is the polynomial of degree 1. A shifted one is orthogonal from 0 to 1, and not from -1 to 1."""

    def element(argument: pu.Expr, n: pu.Expr) -> pu.Expr:
        x, degree = 2 * argument - 1 if shifted else argument, pu.cast(pu.i32, n)

        def step(k: pu.Expr, current: pu.Expr, previous: pu.Expr) -> Any:
            return k + 1, following(x, pu.cast(x.dtype, k), current, previous), current

        one = pu.cast(x.dtype, 1)
        _, value, _ = pu.while_loop(lambda k, _, __: k < degree, step, (1, linear(x), one), _MAX_DEGREE)
        return pu.select(degree < 0, 0, pu.select(degree == 0, one, value))

    @operator(f"special_{name}")
    def polynomial(x: Operand, n: Operand) -> Tensor:
        message = f"The degree of a polynomial is over {_MAX_DEGREE:,}"
        if isinstance(n, Tensor):
            require(n.shape, lambda i: ~(convert(n[i], pu.f32) > _MAX_DEGREE), message)
        elif isinstance(n, pu.Expr) or n > _MAX_DEGREE:
            raise pu.UnsupportedError(f"its degree must be fixed, and at most {_MAX_DEGREE:,}")
        return pointwise(element, x, n, to_float=True)


def _chebyshev(x: pu.Expr, k: pu.Expr, current: pu.Expr, previous: pu.Expr) -> pu.Expr:
    return 2 * x * current - previous


_LINEAR_CHEBYSHEV = {"t": lambda x: x, "u": lambda x: 2 * x, "v": lambda x: 2 * x - 1, "w": lambda x: 2 * x + 1}
for _kind, _linear in _LINEAR_CHEBYSHEV.items():
    _register(f"chebyshev_polynomial_{_kind}", _linear, _chebyshev)
    _register(f"shifted_chebyshev_polynomial_{_kind}", _linear, _chebyshev, shifted=True)
_register("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_register("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_register("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_register("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
