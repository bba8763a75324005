"""QR factorisation by Householder reflections, with LAPACK's choice of signs. Each step of a fold applies one."""

from __future__ import annotations

import pumice as pu

from ..registry import operator
from ..sizes import fixed
from ..tensor import Index, Tensor, define, splat
from . import views
from .control_flow import stepped
from .elimination import identity_like, matrix_shape, triangle


def _reflected(x: Tensor, vector: Tensor, scale: Tensor) -> Tensor:
    """`x - scale * vector @ vector.T @ x`, for a batch of vectors."""
    r = pu.RVar("row", x.shape[-2])
    shape = (*x.shape[:-2], x.shape[-1])
    dots = define(shape, lambda i: pu.sum(vector[(*i[:-1], r)] * x[(*i[:-1], r, i[-1])], r), "dots")
    return define(x.shape, lambda i: x[i] - scale[i[:-2]] * vector[i[:-1]] * dots[(*i[:-2], i[-1])], "reflected")


def _vector(packed: Tensor, j: pu.Expr, divisor: Tensor | None = None) -> Tensor:
    """The j-th reflection's vector: zeros, then a one on the diagonal, then the rest of that column."""

    def element(i: Index) -> pu.Expr:
        below = packed[(*i, j)] if divisor is None else packed[(*i, j)] / divisor[i[:-1]]
        return pu.select(i[-1] > j, below, pu.cast(packed.dtype, i[-1] == j))

    return define(packed.shape[:-1], element, "vector")


@operator("geqrf")
def geqrf(a: Tensor) -> list[Tensor]:
    """R with the reflections' vectors below it, and their scales."""
    (rows, columns), batch = matrix_shape(a), a.shape[:-2]
    r = pu.RVar("row", rows)

    def step(j: pu.Expr, m: Tensor, scales: Tensor) -> list[Tensor]:
        def below(i: Index) -> pu.Expr:
            return pu.select(r > j, m[(*i, r, j)], 0)

        # Dividing by the largest element keeps the squares from overflowing or underflowing.
        peak = define(batch, lambda i: pu.max_over(pu.abs(below(i)), r), "peak")
        squares = define(batch, lambda i: pu.sum((below(i) / peak[i]) ** 2, r), "squares")

        def new_diagonal(i: Index) -> pu.Expr:
            old = m[(*i, j, j)]
            return pu.select(peak[i] == 0, old, -pu.copysign(pu.hypot(old, peak[i] * pu.sqrt(squares[i])), old))

        diagonal = define(batch, new_diagonal, "diagonal")
        gap = define(batch, lambda i: pu.select(peak[i] == 0, 1, m[(*i, j, j)] - diagonal[i]), "gap")
        scale = define(batch, lambda i: pu.select(peak[i] == 0, 0, -gap[i] / diagonal[i]), "scale")
        vector = _vector(m, j, gap)
        rest = _reflected(m, vector, scale)

        def element(i: Index) -> pu.Expr:
            *outer, row, column = i
            own = pu.select(row == j, diagonal[outer], vector[i[:-1]])
            return pu.select((row < j) | (column < j), m[i], pu.select(column == j, own, rest[i]))

        noted = define(scales.shape, lambda i: pu.select(i[-1] == j, scale[i[:-1]], scales[i]), "scales")
        return [define(m.shape, element, "packed"), noted]

    count = min(rows, columns)
    return stepped(count, [a, splat((*batch, count), 0, a.dtype)], step)


@operator("ormqr")
def multiplied_by_q(
    packed: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """The product of `input3` and the reflections that `geqrf` gave. `input2` has their scales."""
    if not left:
        flipped = multiplied_by_q(packed, input2, views.transpose(input3, -2, -1), True, not transpose)
        return views.transpose(flipped, -2, -1)
    matrix_shape(packed)
    count = fixed(input2.shape[-1], "the number of reflections")

    def step(done: pu.Expr, x: Tensor) -> list[Tensor]:
        j = done if transpose else count - 1 - done
        return [_reflected(x, _vector(packed, j), define(x.shape[:-2], lambda i: input2[(*i, j)], "scale"))]

    return stepped(count, [input3], step)[0]


@operator("linalg_householder_product")
def householder_product(packed: Tensor, tau: Tensor) -> Tensor:
    return multiplied_by_q(packed, tau, identity_like(packed, *packed.shape[-2:]))


@operator("linalg_qr")
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    (rows, columns), (packed, scales) = matrix_shape(a), geqrf(a)
    inner = rows if mode == "complete" else min(rows, columns)
    q = splat((0,), 0, a.dtype) if mode == "r" else multiplied_by_q(packed, scales, identity_like(a, rows, inner))
    return q, triangle(packed, inner, columns, upper=True)
