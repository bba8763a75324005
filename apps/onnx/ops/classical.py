"""The numeric operators of the domain ai.onnx.ml: preprocessing, linear regression and ensembles of decision trees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ...nn.importer.graph import TensorValue
from ...nn.ops.reductions import amax, sum_
from ...nn.promotion import convert, map_elements, to_dtype
from ...nn.tensor import Index, Tensor, define
from ..builder import GraphBuilder, shape_of
from ..table import defines, reads
from .axes import require_length, require_rank
from .elementwise import binary

_COMPARISONS = "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"


@reads("ai.onnx.ml::Scaler")
def scaler(graph: GraphBuilder, x: TensorValue, *, offset: Sequence[float], scale: Sequence[float]) -> Any:
    require_rank(x.shape, [1, 2], "its input")
    working = pu.f64 if x.dtype is pu.f64 else pu.f32
    centred = binary(graph, "sub.Tensor", graph.cast(x, working), graph.constant(offset, working))
    return graph.cast(binary(graph, "mul.Tensor", centred, graph.constant(scale, working)), pu.f32)


@defines("ai.onnx.ml::Normalizer")
def normalizer(given: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    require_rank(given.shape, [1, 2], "its input")
    x = to_dtype(given, pu.f32)
    terms = x if norm == "MAX" else map_elements(pu.abs if norm == "L1" else lambda v: v * v, x, role="terms")
    total = amax(terms, -1, keepdim=True) if norm == "MAX" else sum_(terms, -1, keepdim=True)
    return map_elements(lambda v, n: pu.select(n == 0, v, v / (pu.sqrt(n) if norm == "L2" else n)), x, total)


@defines("ai.onnx.ml::Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return map_elements(lambda value: convert(value > threshold, x.dtype), x)


@reads("ai.onnx.ml::ArrayFeatureExtractor")
def extract_features(graph: GraphBuilder, x: TensorValue, indices: TensorValue) -> Any:
    rows = x if len(x.shape) > 1 else graph.reshape(x, [1, math.prod(shape_of(x))])
    return graph.apply("index_select", rows, -1, graph.reshape(indices, [math.prod(shape_of(indices))]))


def _as_rows(graph: GraphBuilder, x: TensorValue) -> TensorValue:
    require_rank(x.shape, [1, 2], "its input")
    return graph.with_fixed_axes(x if len(x.shape) == 2 else graph.reshape(x, [1, *shape_of(x)]), [1])


@reads("ai.onnx.ml::LinearRegressor")
def linear_regressor(
    graph: GraphBuilder,
    x: TensorValue,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: Literal["NONE"] = "NONE",
    targets: int = 1,
) -> Any:
    rows = graph.cast(_as_rows(graph, x), pu.f32)
    require_length(coefficients, targets * rows.shape[1], "coefficients")
    require_length(intercepts or [0] * targets, targets, "intercepts")
    weight = graph.constant(np.reshape(coefficients, (targets, rows.shape[1])), pu.f32)
    return graph.apply("linear", rows, weight, graph.constant(intercepts, pu.f32) if intercepts else None)


def _depth(children: NDArray[Any], roots: NDArray[Any]) -> int:
    """The most branches on a path from a root. A leaf's children are -1."""
    level = roots
    for depth in range(len(children)):
        level = np.unique(children[level])
        if not len(level := level[level >= 0]):
            return depth
    raise pu.FormatError("one of its trees has a cycle")


def _forest(x: Tensor, nodes: Tensor, splits: Tensor, roots: Tensor, leaves: Tensor, depth: int) -> Tensor:
    """Sums the leaves that each row reaches.

    A row of `nodes` has a node's two children, its feature, its comparison, and whether NaN counts as true.
    """
    last = nodes.shape[0] - 1

    def reached(i: Index) -> Any:
        def descend(given: pu.Expr) -> pu.Expr:
            node = pu.clamp(given, 0, last)
            value = convert(x[i[0], pu.clamp(nodes[node, 2], 0, x.shape[1] - 1)], splits.dtype)
            split = splits[node]
            tests = value <= split, value < split, value >= split, value > split, value == split, value != split
            holds = pu.mux(nodes[node, 3], tests) | (pu.isnan(value) & (nodes[node, 4] != 0))
            return pu.select(holds, nodes[node, 0], nodes[node, 1])

        return pu.while_loop(lambda node: nodes[pu.clamp(node, 0, last), 0] >= 0, descend, roots[i[1]], max(depth, 1))

    ends, tree = define((x.shape[0], roots.shape[0]), reached, "reached"), pu.RVar("tree", roots.shape[0])
    return define(
        (x.shape[0], leaves.shape[1]), lambda i: pu.sum(leaves[pu.clamp(ends[i[0], tree], 0, last), i[1]], tree)
    )


@reads("ai.onnx.ml::TreeEnsembleRegressor")
def tree_ensemble_regressor(
    graph: GraphBuilder,
    x: TensorValue,
    *,
    n_targets: int,
    nodes_treeids: Sequence[int],
    nodes_nodeids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_featureids: Sequence[int],
    nodes_values: Sequence[float],
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float],
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    base_values: Sequence[float] = (),
    aggregate_function: Literal["SUM", "AVERAGE"] = "SUM",
    post_transform: Literal["NONE"] = "NONE",
) -> Any:
    """A tree's root is the first of its nodes. `nodes_hitrates` is only a hint."""
    rows, count = _as_rows(graph, x), len(nodes_treeids)
    missing = nodes_missing_value_tracks_true or [0] * count
    branches = nodes_treeids, nodes_modes, nodes_truenodeids, nodes_falsenodeids, nodes_featureids, missing
    for each in (*branches, nodes_nodeids, nodes_values):
        require_length(each, count, "a list of its nodes")
    for each in target_nodeids, target_ids, target_weights:
        require_length(each, len(target_treeids), "a list of its targets")
    require_length(base_values or [0] * n_targets, n_targets, "base_values")
    if unknown := set(nodes_modes) - {"LEAF", *_COMPARISONS}:
        raise pu.UnsupportedError(f"it has a node of the mode {min(unknown)}")
    numbers = {key: number for number, key in enumerate(zip(nodes_treeids, nodes_nodeids))}

    def number(tree: int, node: int) -> int:
        if (tree, node) not in numbers:
            raise pu.FormatError(f"its tree {tree} has no node {node}")
        return numbers[tree, node]

    nodes, leaves = np.full((count, 5), -1, np.int32), np.zeros((count, n_targets))
    for row, (tree, mode, if_true, if_false, feature, nan_holds) in zip(nodes, zip(*branches)):
        if mode != "LEAF":
            if not 0 <= feature < rows.shape[1]:
                raise pu.ArgumentError(f"it tests the feature {feature}, but its input has {rows.shape[1]}")
            row[:] = number(tree, if_true), number(tree, if_false), feature, _COMPARISONS.index(mode), nan_holds
    if not count or not all(0 <= target < n_targets for target in target_ids):
        raise pu.FormatError("it needs some nodes, and targets that are below n_targets")
    np.add.at(leaves, ([*map(number, target_treeids, target_nodeids)], target_ids), target_weights)
    roots = np.unique(nodes_treeids, return_index=True)[1]
    leaves /= len(roots) if aggregate_function == "AVERAGE" else 1
    splits = graph.constant(nodes_values, pu.f64 if x.dtype is pu.f64 else pu.f32)
    tables = graph.constant(nodes), splits, graph.constant(roots, pu.i32), graph.constant(leaves, pu.f32)
    total = graph.apply(_forest, rows, *tables, _depth(nodes[:, :2], roots))
    return binary(graph, "add.Tensor", total, graph.constant(base_values, pu.f32)) if base_values else total
