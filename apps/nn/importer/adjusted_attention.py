"""Finds attention whose scores go through any chain of simple steps before the softmax, as FlexAttention allows.

    softmax(where(shown, tanh(einsum("bhqd,bhkd->bhqk", q, k)) * 50, -1e9)) @ v

has the adjustments tanh, mul and keep. FlashAttention has no place for them, so this is only for attention to a cache.
Every row of the scores becomes a batch of its own with one query, which makes einsums and reshapes simple to follow.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pumice as pu

from ..ops.cached_attention import Adjustment, hiding_limit
from .editing import RESHAPES, Editor, as_number, derived, reshaping
from .graph import CASTS, Operation, TensorValue, leaves

Labels: TypeAlias = list[Hashable]  # one for each axis, as in an einsum
Rows: TypeAlias = tuple[Any, ...]  # the shape of the scores, without the keys' axis
_ONE_QUERY = "one query"
_LEAST_SCALE = 1 / 64  # A hidden score that is scaled by less might no longer be far below the others.
_STEPS = "mul", "div", "tanh", "add", "sub", "masked_fill", "where", *CASTS, *RESHAPES


@dataclass
class AdjustedAttention:
    """`steps` give the operands, and `finish` turns `attended`, which has one query in each batch, into the result."""

    steps: list[Operation]
    value: TensorValue
    query: TensorValue
    key: TensorValue
    adjustments: list[Adjustment]
    hiding: list[Adjustment]  # the last of them that may hide keys
    sink: TensorValue | None  # a logit for each row that takes part in the softmax, but has no value
    attended: TensorValue
    finish: list[Operation]


def _labelled_operands(product: Operation) -> tuple[list[tuple[TensorValue, Labels]], Labels] | None:
    """The two operands of a product with the labels of their axes, and the labels of its result."""
    if product.is_one_of("einsum"):
        equation = product.first.replace(" ", "")
    elif product.is_one_of("matmul", "bmm", "mm"):
        equation = "...ik,...kj->...ij"
    else:
        return None
    given, arrow, result = equation.partition("->")
    terms, values = [*given.split(","), result], [*product.inputs, product.result]
    if not arrow or len(values) != 3:
        return None
    found: list[Labels] = []
    for term, value in zip(terms, values):
        before, dots, after = term.partition("...")
        labels: Labels = [*before, *range(len(before + after) - len(value.shape) if dots else 0, 0), *after]
        if not len(labels) == len(set(labels)) == len(value.shape):
            return None
        found.append(labels)
    return list(zip(values, found[:2])), found[2]


@dataclass
class _Aligner:
    """Makes the views that give each operand the batch axes of the weights, and two axes after those."""

    origin: Operation
    steps: list[Operation] = field(default_factory=list)
    reshapes: list[tuple[Rows, Rows]] = field(default_factory=list)  # those still ahead of the scores, last first

    def _view(self, kind: str, x: TensorValue, shape: Sequence[Any], /, **arguments: Any) -> TensorValue:
        result = TensorValue(f"{x.name}_aligned", x.dtype, tuple(shape))
        self.steps.append(derived(self.origin, f"aten::{kind}.default", {"self": x, **arguments}, result))
        return result

    def _reshaped(self, x: TensorValue, shape: Sequence[Any]) -> TensorValue:
        return self._view("reshape", x, shape, shape=list(shape)) if tuple(shape) != x.shape else x

    def arranged(self, x: TensorValue, own: Labels, wanted: Labels) -> TensorValue:
        """With an extent of 1 for each label that it lacks."""
        extents, order = dict(zip(own, x.shape)), [own.index(label) for label in wanted if label in own]
        if order != sorted(order):
            x = self._view("permute", x, [x.shape[axis] for axis in order], dims=order)
        x = self._reshaped(x, [extents.get(label, 1) for label in wanted])
        for before, after in reversed(self.reshapes):
            whole = [*before, *x.shape[-2:]]
            x = self._reshaped(self._view("expand", x, whole, size=whole), [*after, *x.shape[-2:]])
        return x

    def beside_scores(self, x: TensorValue) -> TensorValue:
        own: Labels = [*range(-len(x.shape), 0)]
        return self.arranged(x, own, [*own[:-1], _ONE_QUERY, -1])


def _leads_to_product(value: Any, editor: Editor) -> bool:
    """Whether the value may be the scores, and is no mere bias."""
    step = editor.private_producer(value, *_STEPS, "einsum", "matmul", "bmm", "mm")
    return step is not None and (not step.is_one_of(*_STEPS) or any(_leads_to_product(x, editor) for x in step.inputs))


def _step_back(step: Operation, aligner: _Aligner, editor: Editor) -> tuple[TensorValue, Adjustment | None] | None:
    """The scores before a step, and what it does to them."""
    given, result = step.arguments, step.result
    scores = next((each for each in step.inputs if _leads_to_product(each, editor)), None)
    if scores is None or not scores.dtype.is_float or scores.shape[-1:] != result.shape[-1:]:
        return None
    others = [each for each in list(given.values())[:3] if each is not scores]
    if step.is_one_of(*CASTS, *RESHAPES):
        if scores.shape != result.shape:
            aligner.reshapes.append((scores.shape[:-1], result.shape[:-1]))
        keeps_values = scores is step.first and (step.is_one_of(*CASTS) or scores.dtype is result.dtype)
        return (scores, None) if keeps_values else None
    if step.is_one_of("tanh"):
        return scores, ["tanh"]
    if step.is_one_of("mul", "div"):
        factor, divides = as_number(others[0]), step.is_one_of("div")
        if not factor or given.get("rounding_mode") or (divides and scores is not step.first):
            return None
        return scores, ["mul", 1 / factor if divides else factor]
    if step.is_one_of("add", "sub"):
        term, sign = others[0], -1 if step.is_one_of("sub") else 1
        is_plain = given["alpha"] == 1 and (sign == 1 or scores is step.first)
        return (
            (scores, ["add", aligner.beside_scores(term), sign]) if is_plain and isinstance(term, TensorValue) else None
        )
    mask, filler = others
    if (number := as_number(filler)) is None or mask.dtype is not pu.bool_:
        return None
    kind = "keep" if step.is_one_of("where") and scores is given["self"] else "fill"
    return scores, [kind, aligner.beside_scores(mask), number]


def _hiding(adjustments: list[Adjustment], dtype: pu.DType) -> list[Adjustment]:
    """The biases and the fills with a very low number that no later step could undo."""
    found: list[Adjustment] = []
    scale = 1.0
    for adjustment in reversed(adjustments):
        kind, *operands = adjustment
        scale *= operands[0] if kind == "mul" else 1
        if kind == "tanh" or scale < _LEAST_SCALE or (kind in ("fill", "keep") and operands[1] > hiding_limit(dtype)):
            break
        if kind != "mul":
            found.insert(0, adjustment)
    return found


def adjusted_attention(operation: Operation, editor: Editor) -> AdjustedAttention | None:
    """If the operation is the product of such a softmax with some values."""
    labelled = _labelled_operands(operation)
    if labelled is None:
        return None
    operands, result_labels = labelled
    for (weights, own), (value, value_labels) in operands, operands[::-1]:
        widths = [label for label in value_labels if label not in own]
        if len(widths) != 1 or not own or own[-1] not in value_labels or {*result_labels} != {*own[:-1], *widths}:
            continue
        aligner, labels = _Aligner(operation), [*own[:-1], *widths]
        aligned = aligner.arranged(value, value_labels, [*own, *widths])
        if found := _scores_behind(weights, aligner, editor):
            extents, dtype = dict(zip(result_labels, operation.result.shape)), operation.result.dtype
            shape = [extents[label] for label in labels]
            attended = TensorValue(f"{operation.name}_attended", dtype, (*shape[:-1], 1, shape[-1]))
            rows = TensorValue(f"{operation.name}_rows", dtype, tuple(shape))
            order = {"self": rows, "dims": [labels.index(label) for label in result_labels]}
            finish = [
                reshaping(operation, attended, rows),
                derived(operation, "aten::permute.default", order, operation.result),
            ]
            return AdjustedAttention(aligner.steps, aligned, *found, attended, finish)
    return None


def _is_along_keys(operation: Operation) -> bool:
    return leaves(operation.arguments.get("dim")) in ([-1], [len(operation.inputs[0].shape) - 1])


def _softmax_operand(weights: TensorValue, editor: Editor) -> TensorValue | None:
    softmax = editor.private_producer(weights, "softmax", "_softmax")
    return softmax.first if softmax and _is_along_keys(softmax) else None


def _softmax_with_sink(weights: TensorValue, editor: Editor) -> tuple[TensorValue, TensorValue] | None:
    """The scores and the sink of `softmax(cat([scores, sink]))[..., :-1]`, perhaps with the maximum subtracted."""
    cut = editor.private_producer(weights, "slice")
    if not cut or not _is_along_keys(cut) or cut.arguments["start"] not in (0, None) or cut.arguments["step"] != 1:
        return None
    joined = _softmax_operand(cut.first, editor)
    shift = editor.private_producer(joined, "sub")
    if shift and len(shift.inputs) == 2 and shift.inputs[1].shape[-1:] == (1,):  # It doesn't change the softmax.
        joined = shift.first
    joining = editor.producer(joined, "cat")
    if not joining or not _is_along_keys(joining) or len(joining.inputs) != 2:
        return None
    scores, sink = joining.inputs
    return (scores, sink) if scores.shape == weights.shape and sink.shape[-1] == 1 else None


def _scores_behind(
    weights: TensorValue, aligner: _Aligner, editor: Editor
) -> tuple[TensorValue, TensorValue, list[Adjustment], list[Adjustment], TensorValue | None] | None:
    """The query, the key, the adjustments, those of them that may hide keys, and the sink."""
    while step := editor.private_producer(weights, *CASTS, *RESHAPES):
        if step.first.shape[-1:] != weights.shape[-1:] or not (step.first.dtype.is_float and weights.dtype.is_float):
            return None
        if step.first.shape != weights.shape:
            aligner.reshapes.append((step.first.shape[:-1], weights.shape[:-1]))
        weights = step.first
    scores, sink = _softmax_with_sink(weights, editor) or (_softmax_operand(weights, editor), None)
    if scores is None:
        return None
    sink, adjustments, types = sink and aligner.beside_scores(sink), list[Adjustment](), {scores.dtype}
    while step := editor.private_producer(scores, *_STEPS):
        if (found := _step_back(step, aligner, editor)) is None:
            return None
        scores = found[0]
        adjustments[:0] = [found[1]] if found[1] else []
        types.add(scores.dtype)
    product = editor.private_producer(scores, "einsum", "matmul", "bmm", "mm")
    if (labelled := _labelled_operands(product) if product else None) is None:
        return None
    operands, labels = labelled
    (query, query_labels), (key, key_labels) = operands[::-1] if labels[-1] in operands[0][1] else operands
    depths = {*query_labels, *key_labels} - {*labels}
    if len(depths) != 1 or labels[-1] in query_labels or not depths <= {*query_labels} & {*key_labels}:
        return None
    query = aligner.arranged(query, query_labels, [*labels[:-1], _ONE_QUERY, *depths])
    key = aligner.arranged(key, key_labels, [*labels, *depths])
    return query, key, adjustments, _hiding(adjustments, pu.f16 if pu.f16 in types else pu.f32), sink
