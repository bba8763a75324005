"""Matrix products.

The sum is a Func of its own, `acc[...] = sum(cast(a[...]) * cast(b[...]))`, since that is the form that a
schedule can give to matrix units. Bias and rounding follow as elementwise Funcs, which fuse into the same kernel.
"""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..promotion import compute_type, convert, map_elements, promote_types, require_representable, to_dtype
from ..registry import operator
from ..scope import current_scope
from ..sizes import Extent, broadcast_shapes, same
from ..tensor import Index, Scalar, Tensor, define, require
from .elementwise import scaled


def fits_half(data: NDArray[Any]) -> bool:
    return bool(not data.size or max(data.max(), -data.min()) <= np.finfo(np.float16).max)


def operand(x: Tensor) -> Tensor:
    """`x` as a product reads it: rounded to f16 if the precision allows. Weights too large for f16 stay as they are."""
    scope = current_scope()
    if not scope.half_operands or x.dtype is not pu.f32:
        return x
    if x.source not in scope.halved:
        if x.data is None:
            scope.halved[x.source] = define(x.shape, lambda i: pu.cast(pu.f16, x[i]), "half")
        else:
            fits = fits_half(x.data)
            scope.halved[x.source] = Tensor.constant(x.data.astype(np.float16), x.source.name) if fits else x
    halved: Tensor = scope.halved[x.source]
    return halved


def multiplied(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    """One term of a product, in the type that it accumulates in."""
    dtype = promote_types(a.dtype, b.dtype)
    wide = compute_type(dtype) if dtype.is_float or dtype.bits >= 32 else pu.i32
    return pu.cast(wide, a) * pu.cast(wide, b)


def with_bias(acc: Tensor, bias: Tensor | None, dtype: pu.DType, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * bias + alpha * acc, rounded once. As in BLAS, a beta of 0 ignores even a NaN in the bias."""
    for factor in (alpha, beta):
        require_representable(factor, compute_type(dtype))
    if bias is None or same(beta, 0):
        return map_elements(lambda total: convert(scaled(total, alpha), dtype), acc)
    return map_elements(
        lambda total, b: convert(scaled(total, alpha) + scaled(convert(b, total.dtype), beta), dtype), acc, bias
    )


def matrix_product(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    """`a @ b` by NumPy's rules, not yet rounded.

    An outer product, such as gives the angles of a rotary embedding, is elementwise. It gains nothing from f16.
    """
    is_outer = same(a.shape[-1], 1)
    if not is_outer:
        a, b = operand(a), operand(b)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-2:-1] if transpose_b else b.shape[1:][-1:]
    k: Any = 0 if is_outer else pu.RVar("k", a.shape[-1])

    def element(i: Index) -> pu.Expr:
        outer, row, column = i[: len(batch)], i[len(batch) :][: len(rows)], i[len(batch) + len(rows) :]
        left = a.broadcast_at((*outer, *row, k), (*batch, *a.shape[-2:]))
        right = b.broadcast_at((*outer, *column, k) if transpose_b else (*outer, k, *column), (*batch, *b.shape[-2:]))
        return multiplied(left, right) if is_outer else pu.sum(multiplied(left, right), k)

    return define((*batch, *rows, *columns), element, "acc")


@operator("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(matrix_product(x, weight, transpose_b=True), bias, x.dtype)


@operator("matmul", "vdot")
def matmul(x: Tensor, other: Tensor) -> Tensor:
    return with_bias(matrix_product(x, other), None, x.dtype)


operator("mm.default", "bmm.default")(lambda x, mat2: matmul(x, mat2))
operator("_int_mm")(lambda x, mat2: matrix_product(x, mat2))
operator("mv")(lambda x, vec: matmul(x, vec))
operator("dot")(lambda x, tensor: matmul(x, tensor))


@operator("_grouped_mm")
def grouped_mm(x: Tensor, mat2: Tensor, offs: Tensor | None = None) -> Tensor:
    """Multiplies each run of rows by a matrix of its own, as a mixture of experts does. `offs` has each run's end.

    Rows past the last run give zeros.
    """
    if offs is None:
        return matmul(x, mat2)
    if (x.ndim, mat2.ndim) != (2, 3):
        raise pu.UnsupportedError("only the rows of the first operand can be in groups")
    groups, depth, columns = mat2.shape
    require(offs.shape, lambda i: offs[i] >= offs[(pu.maximum(i[0] - 1, 0),)], "The groups' offsets must not decrease")
    each, k, a, b = pu.RVar("group", groups), pu.RVar("k", depth), operand(x), operand(mat2)
    group = define(x.shape[:1], lambda i: pu.sum(pu.cast(pu.i32, offs[(each,)] <= i[0]), each), "group")

    def element(i: Index) -> pu.Expr:
        return pu.sum(multiplied(a[i[0], k], b[pu.clamp(group[i[:1]], 0, groups - 1), k, i[1]]), k)

    acc = define((x.shape[0], columns), element, "acc")
    return define(acc.shape, lambda i: convert(pu.select(group[i[:1]] < groups, acc[i], 0), x.dtype))


operator("transformers::grouped_mm_fallback")(lambda x, weight, offs: grouped_mm(x, weight, offs))


@operator("addmm.default")
def addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return with_bias(matrix_product(mat1, mat2), bias, mat1.dtype, beta, alpha)


operator("baddbmm.default")(lambda x, batch1, batch2, beta=1, alpha=1: addmm(x, batch1, batch2, beta, alpha))
operator("addbmm")(
    lambda x, batch1, batch2, beta=1, alpha=1: with_bias(
        _contract([("bik", operand(batch1)), ("bkj", operand(batch2))], "ij"), x, batch1.dtype, beta, alpha
    )
)
operator("addmv")(lambda x, mat, vec, beta=1, alpha=1: addmm(x, mat, vec, beta, alpha))


@operator("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    batch = string.ascii_uppercase[: input1.ndim - 1]
    left = _contract([(f"{batch}i", input1), ("oij", weight)], f"{batch}oj")
    return with_bias(_contract([(f"{batch}oj", left), (f"{batch}j", input2)], f"{batch}o"), bias, input1.dtype)


def axis_labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and for each axis of the result.

    The axes that "..." stands for are labelled with digits. For example, "...ij,j" on tensors of ranks 4 and 1 gives
    ["01ij", "j"] and "01i".
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    digits = (string.digits + string.punctuation)[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spelled = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden)]
    return spelled, right.replace("...", digits)


def _contract(terms: Sequence[tuple[str, Tensor]], result: str) -> Tensor:
    """Multiplies one or two labelled operands, and sums over each label that `result` lacks."""
    extents: dict[str, Extent] = {}
    for labels, tensor in terms:
        for label, extent in zip(labels, tensor.shape):
            (extents[label],) = broadcast_shapes([extents.get(label, 1)], [extent])
    over = {label: pu.RVar(f"k{n}", extents[label]) for n, label in enumerate(extents) if label not in result}

    def element(index: Index) -> pu.Expr:
        at = over | dict(zip(result, index))
        values = [x.broadcast_at(tuple(at[c] for c in labels), [extents[c] for c in labels]) for labels, x in terms]
        term = multiplied(*values) if len(values) == 2 else values[0]
        return pu.sum(term, list(over.values())) if over else term

    return define([extents[label] for label in result], element, "acc")


@operator("einsum")
def einsum(equation: str, tensors: Sequence[Tensor], path: Sequence[int] | None = None) -> Tensor:
    """Contracts two operands at a time: in the order of `path`, or else from the left."""
    labels, result = axis_labels(equation, [tensor.ndim for tensor in tensors])
    dtype = tensors[0].dtype
    if any(tensor.dtype is not dtype for tensor in tensors) or dtype is pu.bool_:
        raise pu.UnsupportedError("the operands must be numbers of one type")
    pending = list(zip(labels, tensors))
    for step in range(max(len(pending) - 1, 1)):
        chosen = path[2 * step : 2 * step + 2] if path else (0, -1 if step else 1)[: len(pending)]
        pair = [pending[position] for position in chosen]
        pending = [term for position, term in enumerate(pending) if position not in [c % len(pending) for c in chosen]]
        needed = result + "".join(term for term, _ in pending)
        kept = "".join(dict.fromkeys(c for term, _ in pair for c in term if c in needed)) if pending else result
        narrowed = [(term, operand(tensor) if len(pair) == 2 else tensor) for term, tensor in pair]
        pending.append((kept, to_dtype(_contract(narrowed, kept), dtype)))
    return pending[0][1]
