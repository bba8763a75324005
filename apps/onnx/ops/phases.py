"""The phases of oscillators, rounded at exactly the points where ONNX Runtime rounds them.

A vocoder sums its pitch into a phase, scales and resamples that, and takes the sine:

    Sin(Resize(CumSum(Resize(pitch)) * 2 * π * 300))

The phase soon passes 100,000, where one f32 is 0.008 from the next. So its rounding errors are a noise in the sine,
and the network that follows reads that noise. A more accurate phase is therefore a different sound: Kokoro's spectra
move by 3e-2. Only the nodes between a running sum and a sine are read in this way, since it is the slower one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import onnx
import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.promotion import map_elements
from ...nn.sizes import Extent, replaced
from ...nn.tensor import Index, Tensor, define, index_vars, new_func
from ..builder import GraphBuilder, shape_of
from .axes import checked_axis
from .creation import rounded_quotient

_MOVES = "Identity", "Reshape", "Resize", "Squeeze", "Transpose", "Unsqueeze"


def phase_names(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The results of each running sum that leads to a sine, of the nodes between the two, and of those that feed it."""
    producers = {node.output[0]: node for node in nodes if node.output and not node.domain}

    def chain(name: str, kinds: Sequence[str]) -> Iterator[onnx.NodeProto]:
        """Walks back through nodes of these kinds, along each one's first operand that isn't a constant."""
        while (node := producers.get(name)) and node.op_type in kinds:
            yield node
            computed = [each for each in node.input if each in producers and producers[each].op_type != "Constant"]
            name = computed[0] if computed else ""

    found: set[str] = set()
    for sine in (node for node in nodes if node.op_type in ("Sin", "Cos") and node.input):
        path = list(chain(sine.input[0], ["CumSum", "Mul", *_MOVES]))
        if any(node.op_type == "CumSum" for node in path):
            found.update(node.output[0] for node in path)
    return found


def _summed_in_order(x: Tensor, axis: int) -> Tensor:
    totals, i, step = new_func(x.shape, "totals"), index_vars(x.ndim), pu.RVar("step", x.shape[axis] - 1, start=1)
    totals[i] = x[i]
    at = replaced(i, axis, step)
    totals[at] = pu.strict_add(totals[replaced(i, axis, step - 1)], x[at])
    return Tensor(totals)


def _multiplied(a: Tensor, b: Tensor) -> Tensor:
    return map_elements(pu.strict_mul, a, b)


def _interpolated(x: Tensor, count: Extent, scale: float) -> Tensor:
    """Resizes the last of three axes. ONNX Runtime sums the eight corners of a cell, although two axes don't change."""
    last = x.shape[2] - 1

    def element(i: Index) -> pu.Expr:
        centre = rounded_quotient(pu.cast(pu.f32, i[2]) + 0.5, pu.cast(pu.f32, scale))
        position = pu.clamp(pu.strict_add(centre, -0.5), 0, pu.cast(pu.f32, last))
        below = pu.clamp(pu.cast(pu.i32, position), 0, last)
        # At the end of an axis both neighbours are the same element, and each counts for half.
        fraction = pu.select(below == last, 0.5, position - pu.floor(position))
        left = pu.strict_mul(pu.strict_add(1, -fraction), x[i[0], i[1], below])
        right = pu.strict_mul(fraction, x[i[0], i[1], pu.minimum(below + 1, last)])
        halves = [pu.select(i[axis] == x.shape[axis] - 1, 0.5, 0.0) for axis in (0, 1)]
        total = pu.cast(pu.f32, 0)
        for of_batch, of_channel, term in product(*[(1 - half, half) for half in halves], (left, right)):
            total = pu.strict_add(total, of_batch * of_channel * term)
        return total

    return define((*x.shape[:2], count), element)


def as_phase(
    graph: GraphBuilder, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], usual: TensorValue
) -> Any:
    """What takes the place of a node's `usual` result, whose reader has already checked the node."""
    if usual.dtype is not pu.f32 or usual.constant is not None or 0 in usual.shape:
        return usual
    x, chosen = inputs[0], {name: value for name, value in attributes.items() if value}
    if op_type == "Mul":
        return graph.apply(_multiplied, *graph.aligned(*inputs))
    if op_type == "CumSum" and not chosen:
        return graph.apply(_summed_in_order, x, checked_axis(graph.integer(inputs[1]), len(x.shape)))
    if op_type == "Resize" and chosen.get("mode") == "linear" and not chosen.keys() & {"antialias", "axes"}:
        scales = graph.numbers(inputs[2]) if len(inputs) > 2 and inputs[2] and inputs[2].shape == (3,) else []
        if scales[:2] == [1, 1] and chosen.get("coordinate_transformation_mode", "half_pixel") == "half_pixel":
            return graph.apply(_interpolated, x, shape_of(usual)[2], scales[2])
    return usual
