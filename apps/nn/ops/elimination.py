"""LU and Cholesky factorisations, and the inverses, determinants and solutions that follow from them.

Each is a fold with one step for each column, in which every element of every matrix in the batch changes in parallel.
That suits batches of small matrices. Large ones are left to LAPACK, which works in blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pumice as pu

from ..promotion import map_elements
from ..registry import operator
from ..sizes import Extent, broadcast_shapes, fixed, same_shape
from ..tensor import Index, Tensor, define, require, splat
from .control_flow import stepped
from .views import squeeze, transpose, unsqueeze

_MAX_ORDER = 512


def matrix_shape(a: Tensor) -> tuple[int, int]:
    """The rows and columns of matrices that are to be factorised."""
    rows, columns = (fixed(extent, "the size of a matrix") for extent in a.shape[-2:])
    if a.dtype not in (pu.f32, pu.f64):
        raise pu.UnsupportedError(f"it needs f32 or f64, not {a.dtype}")
    if min(rows, columns) > _MAX_ORDER:
        raise pu.UnsupportedError(f"a matrix may have at most {_MAX_ORDER} rows and columns")
    return rows, columns


def identity_like(a: Tensor, rows: Extent, columns: Extent) -> Tensor:
    return define((*a.shape[:-2], rows, columns), lambda i: pu.cast(a.dtype, i[-2] == i[-1]), "identity")


def triangle(a: Tensor, rows: Extent, columns: Extent, upper: bool, unit: bool = False) -> Tensor:
    """One triangle of the top left corner of `a`, with ones on the diagonal if it is a `unit` triangle."""

    def element(i: Index) -> pu.Expr:
        value = pu.select(i[-2] <= i[-1] if upper else i[-2] >= i[-1], a[i], 0)
        return pu.select(i[-2] == i[-1], 1, value) if unit else value

    return define((*a.shape[:-2], rows, columns), element, "triangle")


def _first_failure(a: Tensor, fails: Callable[[pu.Expr], pu.Expr]) -> Tensor:
    """LAPACK's `info`: the position of the first element of the diagonal that fails, counting from 1, or else 0."""
    count = min(a.shape[-2:])
    k = pu.RVar("k", count)
    first = define(a.shape[:-2], lambda i: pu.min_over(pu.select(fails(a[(*i, k, k)]), k, count), k), "first")
    return map_elements(lambda at: pu.select(at < count, at + 1, 0), first, role="info")


@operator("_linalg_check_errors")
def check_info(info: Tensor, api_name: str = "", is_matrix: bool = True) -> None:
    problem = "not positive-definite" if "cholesky" in api_name else "singular"
    require(info.shape, lambda i: info[i] == 0, f"A matrix is {problem}", kind="matrix")


def _exchanged(position: pu.Expr, a: pu.Expr, b: pu.Expr) -> pu.Expr:
    return pu.select(position == a, b, pu.select(position == b, a, position))


class LUFactors(NamedTuple):
    packed: Tensor  # U, and below the diagonal L
    pivots: Tensor  # LAPACK's: the row that each step exchanged its own with, counting from 1
    info: Tensor


@operator("linalg_lu_factor_ex", "_lu_with_info")
def lu_factor(a: Tensor, pivot: bool = True, check_errors: bool = False) -> LUFactors:
    """Gaussian elimination with partial pivoting. As in LAPACK, a column of zeros is passed over."""
    if not pivot:
        raise pu.UnsupportedError("it needs pivoting")
    (rows, columns), batch = matrix_shape(a), a.shape[:-2]
    r = pu.RVar("row", rows)

    def step(j: pu.Expr, m: Tensor, pivots: Tensor) -> list[Tensor]:
        best = define(batch, lambda i: pu.argmax(pu.select(r < j, -1, pu.abs(m[(*i, r, j)])), r), "pivot")

        def element(i: Index) -> pu.Expr:
            *outer, row, column = i
            top, own = (pu.clamp(_exchanged(each, j, best[outer]), 0, rows - 1) for each in (j, row))
            old, leading = m[(*outer, own, column)], m[(*outer, top, j)]
            multiple = m[(*outer, own, j)] / pu.select(leading == 0, 1, leading)
            new = pu.select(column == j, multiple, old - multiple * m[(*outer, top, column)])
            return pu.select((row > j) & (column >= j), new, old)

        noted = define(pivots.shape, lambda i: pu.select(i[-1] == j, best[i[:-1]] + 1, pivots[i]), "pivots")
        return [define(m.shape, element, "eliminated"), noted]

    count = min(rows, columns)
    packed, pivots = stepped(count, [a, splat((*batch, count), 0, pu.i32)], step)
    info = _first_failure(packed, lambda value: value == 0)
    if check_errors:
        check_info(info)
    return LUFactors(packed, pivots, info)


operator("linalg_lu_factor")(lambda a, pivot=True: lu_factor(a, pivot, check_errors=True)[:2])


def _row_order(pivots: Tensor, rows: int, inverse: bool = False) -> Tensor:
    """For each row of the factors, the row of the matrix that it came from. The inverse says where each one went."""
    count = pivots.shape[-1]
    require(pivots.shape, lambda i: (pivots[i] >= 1) & (pivots[i] <= rows), "A pivot is out of range")

    def element(i: Index) -> Any:
        def follow(step: pu.Expr, row: pu.Expr) -> Any:
            j = pu.clamp(step if inverse else count - 1 - step, 0, count - 1)
            return step + 1, _exchanged(row, j, pivots[(*i[:-1], j)] - 1)

        return pu.while_loop(lambda step, _: step < count, follow, (0, i[-1]), count)[1] if count else i[-1]

    return define((*pivots.shape[:-1], rows), element, "order")


@operator("lu_unpack")
def lu_unpack(packed: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> list[Tensor]:
    rows, columns = matrix_shape(packed)
    count, results = min(rows, columns), [splat((0,), 0, packed.dtype)] * 3
    if unpack_pivots:
        order = _row_order(LU_pivots, rows)
        results[0] = define((*order.shape, rows), lambda i: pu.cast(packed.dtype, order[(*i[:-2], i[-1])] == i[-2]))
    if unpack_data:
        results[1:] = triangle(packed, rows, count, upper=False, unit=True), triangle(packed, count, columns, True)
    return results


operator("linalg_lu")(lambda a, pivot=True: lu_unpack(*lu_factor(a, pivot)[:2]))


@operator("linalg_solve_triangular")
def solve_triangular(a: Tensor, B: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Substitution. Each step finishes one row of the solution, and subtracts it from those that are left."""
    if not left:
        return _transposed(solve_triangular(_transposed(a), _transposed(B), not upper, True, unitriangular))
    (order, _), batch = matrix_shape(a), broadcast_shapes(a.shape[:-2], B.shape[:-2])
    shape = (*batch, *B.shape[-2:])

    def step(count: pu.Expr, x: Tensor) -> list[Tensor]:
        j = order - 1 - count if upper else count

        def element(i: Index) -> pu.Expr:
            *outer, row, column = i
            leading, own = (a.broadcast_at((*outer, each, j), (*batch, order, order)) for each in (j, row))
            solved = x[(*outer, j, column)] if unitriangular else x[(*outer, j, column)] / leading
            return pu.select(row == j, solved, pu.select(row < j if upper else row > j, x[i] - own * solved, x[i]))

        return [define(shape, element, "substituted")]

    return stepped(order, [define(shape, lambda i: B.broadcast_at(i, shape), "right")], step)[0]


def _transposed(a: Tensor) -> Tensor:
    return transpose(a, -2, -1)


@operator("triangular_solve")
def triangular_solve(
    b: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(_transposed(A) if transpose else A, b, upper != transpose, unitriangular=unitriangular)
    shape = (*x.shape[:-2], *A.shape[-2:])
    return x, define(shape, lambda i: A.broadcast_at(i, shape))


def _rows_in_order(b: Tensor, order: Tensor) -> Tensor:
    batch, rows = broadcast_shapes(b.shape[:-2], order.shape[:-1]), order.shape[-1]
    shape = (*batch, *b.shape[-2:])

    def element(i: Index) -> pu.Expr:
        row = pu.clamp(order.broadcast_at(i[:-1], shape[:-1]), 0, rows - 1)
        return b.broadcast_at((*i[:-2], row, i[-1]), shape)

    return splat(shape, 0, b.dtype) if b.is_empty else define(shape, element, "permuted")


@operator("linalg_lu_solve")
def lu_solve(packed: Tensor, pivots: Tensor, B: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _transposed(lu_solve(packed, pivots, _transposed(B), True, not adjoint))
    order = _row_order(pivots, matrix_shape(packed)[0], inverse=adjoint)
    if adjoint:
        half = solve_triangular(_transposed(packed), B, upper=False)
        return _rows_in_order(solve_triangular(_transposed(packed), half, upper=True, unitriangular=True), order)
    half = solve_triangular(packed, _rows_in_order(B, order), upper=False, unitriangular=True)
    return solve_triangular(packed, half, upper=True)


operator("lu_solve")(lambda b, LU_data, LU_pivots: lu_solve(LU_data, LU_pivots, b))


@operator("_linalg_solve_ex")
def solve(a: Tensor, B: Tensor, left: bool = True, check_errors: bool = False) -> list[Tensor]:
    """As in PyTorch, `B` is a batch of vectors if its shape is that of `a` without the last axis."""
    if B.ndim == a.ndim - 1 > 1 and not same_shape(B.shape, a.shape[:-1]):
        for extent in (*B.shape, *a.shape):
            fixed(extent, "a size that tells vectors from matrices")
    are_vectors = B.ndim == 1 or same_shape(B.shape, a.shape[:-1])
    factors = lu_factor(a, check_errors=check_errors)
    x = lu_solve(factors.packed, factors.pivots, unsqueeze(B, -1) if are_vectors else B, left)
    return [squeeze(x, -1) if are_vectors else x, *factors]


operator("linalg_solve")(lambda a, B, left=True: solve(a, B, left, check_errors=True)[0])


@operator("linalg_inv_ex")
def inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    packed, pivots, info = lu_factor(a, check_errors=check_errors)
    return lu_solve(packed, pivots, identity_like(a, *a.shape[-2:])), info


operator("linalg_inv")(lambda a: inverse(a, check_errors=True)[0])


def _signed_diagonal(factors: LUFactors, k: pu.RVar, outer: Index) -> pu.Expr:
    """A factor of the determinant. Each exchange of rows changes the sign."""
    value = factors.packed[(*outer, k, k)]
    return pu.select(factors.pivots[(*outer, k)] == k + 1, value, -value)


@operator("_linalg_det")
def determinant(a: Tensor) -> list[Tensor]:
    factors, k = lu_factor(a), pu.RVar("k", a.shape[-1])
    return [define(a.shape[:-2], lambda i: pu.prod(_signed_diagonal(factors, k, i), k)), *factors[:2]]


@operator("_linalg_slogdet")
def log_determinant(a: Tensor) -> list[Tensor]:
    factors, k = lu_factor(a), pu.RVar("k", a.shape[-1])
    sign = define(a.shape[:-2], lambda i: pu.prod(pu.sign(_signed_diagonal(factors, k, i)), k), "sign")
    logarithm = define(a.shape[:-2], lambda i: pu.sum(pu.log(pu.abs(factors.packed[(*i, k, k)])), k))
    return [sign, logarithm, *factors[:2]]


@operator("linalg_cholesky_ex")
def cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """It reads only the triangle that it gives."""
    order, _ = matrix_shape(a)

    def step(j: pu.Expr, m: Tensor) -> list[Tensor]:
        def element(i: Index) -> pu.Expr:
            *outer, row, column = i
            root = pu.sqrt(m[(*outer, j, j)])
            own, other = (m[(*outer, each, j)] / root for each in (row, column))
            return pu.select(column < j, m[i], pu.select(column == j, own, m[i] - own * other))

        return [define(m.shape, element, "eliminated")]

    (packed,) = stepped(order, [_transposed(a) if upper else a], step)
    info = _first_failure(packed, lambda value: ~(value > 0))
    if check_errors:
        check_info(info, "cholesky")
    lower = triangle(packed, order, order, upper=False)
    return _transposed(lower) if upper else lower, info


operator("linalg_cholesky", "cholesky")(lambda a, upper=False: cholesky(a, upper, check_errors=True)[0])


@operator("cholesky_solve")
def cholesky_solve(b: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = _transposed(input2) if upper else input2
    return solve_triangular(_transposed(lower), solve_triangular(lower, b, upper=False), upper=True)


@operator("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    check_info(_first_failure(factor, lambda value: value == 0))
    return cholesky_solve(identity_like(factor, *matrix_shape(factor)), factor, upper)
