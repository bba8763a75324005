"""Matrix products."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.elimination import determinant
from ...nn.ops.products import axis_labels, matrix_product, with_bias
from ...nn.promotion import compute_type, convert, map_elements
from ...nn.tensor import Tensor
from ..builder import GraphBuilder, shape_of, type_of
from ..sizes import Number
from ..table import reads
from .axes import checked_axis, require_rank


def aligned_factors(graph: GraphBuilder, a: TensorValue, b: TensorValue) -> list[TensorValue]:
    """The operands of `a @ b`, with equal extents spelled alike."""
    left, right = shape_of(a), shape_of(b)
    across, down = checked_axis(-1, len(left)), checked_axis(-2 if len(right) > 1 else 0, len(right))
    graph.facts.require_equal(left[across], right[down], "the inner sizes of the product")
    left[across] = right[down] = right[down] if isinstance(right[down], int) else left[across]
    batch = graph.broadcast_shape(left[:-2], right[:-2])
    return [
        graph.respelled(x, graph.spelled_as(shape[:-2], batch) + shape[-2:]) for x, shape in ((a, left), (b, right))
    ]


@reads("MatMul")
def matmul(graph: GraphBuilder, a: TensorValue, b: TensorValue) -> Any:
    return graph.apply("matmul", *aligned_factors(graph, a, b))


def _scaled_product(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    product = matrix_product(a, b, transpose_b=True)
    if a.dtype.is_float:
        return with_bias(product, c, a.dtype, beta, alpha)
    if not (alpha.is_integer() and beta.is_integer()):
        raise pu.UnsupportedError("a product of integers needs whole numbers for alpha and beta")
    terms = product, 0 if c is None else c
    return map_elements(lambda v, w: convert(v * convert(alpha, v.dtype) + w * convert(beta, v.dtype), a.dtype), *terms)


@reads("Gemm", since=7)
def gemm(
    graph: GraphBuilder,
    a: TensorValue,
    b: TensorValue,
    c: TensorValue | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    require_rank(b.shape, [2], "its second factor")
    last = checked_axis(-1, len(a.shape))
    a = graph.permute(a, [*range(last - 1), last, last - 1]) if transA and last else a
    rows = b if transB else graph.permute(b, [1, 0])
    a = graph.shaped_as(a, [*shape_of(a)[:-1], shape_of(rows)[1]], "its first factor")
    c = c and graph.aligned_to(c, [*shape_of(a)[:-1], shape_of(rows)[0]])
    if alpha == 1 and (c is None or (beta == 1 and c.shape == rows.shape[:1])):
        return graph.apply("linear", a, rows, c)
    return graph.apply(_scaled_product, a, rows, c, alpha, beta)


@reads("Einsum")
def einsum(graph: GraphBuilder, *operands: TensorValue, equation: str) -> Any:
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    ranks = [len(each.shape) for each in operands]
    if len(terms) != len(operands) or any(len(term.replace("...", "")) > rank for term, rank in zip(terms, ranks)):
        raise pu.ArgumentError(f"the equation '{equation}' doesn't fit inputs of the ranks {ranks}")
    labels, result = axis_labels(equation, ranks)
    if [*map(len, labels)] != ranks or not set(result) <= set("".join(labels)) or len(set(result)) < len(result):
        raise pu.ArgumentError(f"the equation '{equation}' doesn't fit inputs of the ranks {ranks}")
    extents: dict[str, list[list[Number]]] = defaultdict(list)
    for term, each in zip(labels, operands):
        for label, extent in zip(term, shape_of(each)):
            extents[label].append([extent])
    common = {label: graph.broadcast_shape(*found)[0] for label, found in extents.items()}
    aligned = [graph.aligned_to(each, [common[label] for label in term]) for term, each in zip(labels, operands)]
    return graph.apply("einsum", equation, aligned)


@reads("Det")
def determinant_of(graph: GraphBuilder, x: TensorValue) -> Any:
    checked_axis(-2, len(x.shape))
    x = graph.with_fixed_axes(x, [-2, -1])
    if x.shape[-2] != x.shape[-1]:
        raise pu.ArgumentError(f"its input is {x}, but its matrices must be square")
    return graph.cast(graph.apply(determinant, graph.cast(x, compute_type(type_of(x))))[0], type_of(x))
