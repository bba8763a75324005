"""Finds the first node at which a compiled model differs from PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import pumice as pu
import torch

from .assembly import Options, assembled, chosen_device
from .calling import Interface
from .importer.graph import ElementType, ModelGraph, TensorValue
from .importer.pytorch.exporting import exported_program, split_inputs
from .importer.pytorch.load import pure_graph
from .importer.pytorch.tensors import tensor_of
from .importer.rewrites import rewrite
from .model import run_in_pytorch

_HALF_TOLERANCES: dict[ElementType, float] = {pu.f16: 1e-2, pu.bf16: 5e-2}


@dataclass(frozen=True)
class NodeError:
    """How far one node's result is from PyTorch's, by relative L2 error."""

    name: str
    operator: str
    where: str
    error: float
    tolerance: float

    def __str__(self) -> str:
        return f"{self.name} ({self.operator} at {self.where}): error {self.error:.2g}, tolerance {self.tolerance:g}"


@dataclass(frozen=True)
class Comparison:
    nodes: list[NodeError]

    @property
    def first_divergence(self) -> NodeError | None:
        return next((node for node in self.nodes if node.error > node.tolerance), None)

    def __str__(self) -> str:
        if first := self.first_divergence:
            return f"Node {self.nodes.index(first) + 1} of {len(self.nodes)} is the first to diverge: {first}"
        worst = max(self.nodes, key=lambda node: node.error, default=None)
        return f"All {len(self.nodes)} nodes agree with PyTorch." + (f" The furthest is {worst}" if worst else "")


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Infinite if the shapes differ, or the places of NaNs and infinities do."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = (each.to(torch.promote_types(each.dtype, torch.float64)) for each in (found, expected))
    alike = (found == expected) | (found.isnan() & expected.isnan())
    gap = float(torch.linalg.vector_norm(torch.where(alike, 0, found - expected)))
    size = float(torch.linalg.vector_norm(torch.where(expected.isfinite(), expected, 0)))
    return math.inf if math.isnan(gap) else gap / (size or 1.0)


def _reference_values(graph: ModelGraph, interface: Interface, inputs: Any) -> dict[Any, Any]:
    flat = interface.flatten(*split_inputs(inputs))
    values = dict(zip(graph.inputs, flat)) | {value: tensor_of(start) for value, (_, start) in graph.state.items()}
    sizes = interface.sizes(flat)
    for operation in graph.operations:
        sizes = run_in_pytorch(operation, values, sizes)
    return values


def compare(
    model: Any,
    inputs: Any,
    *,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    device: pu.Device | int | str | None = None,
    storage: str | None = None,
) -> Comparison:
    """Runs a model in PyTorch and on the device, and compares every node that survives compilation.

    The default tolerance is 1e-4, or 1e-2 where there is f16 and 5e-2 where there is bf16; integers must be equal.
    """
    options, opened = Options(precision, storage=storage), chosen_device(device)
    exported = exported_program(model, inputs, dynamic_shapes)
    graph = pure_graph(exported)
    interface = Interface(exported, graph)
    expected = _reference_values(graph, interface, inputs)
    origins = {value: operation for operation in graph.operations for value in operation.outputs}
    rewrite(graph, precision=precision)
    kept = {*graph.roots, *[value for operation in graph.operations for value in operation.inputs]}
    watched = [value for value in origins if value in kept]
    compiled = assembled(exported, replace(graph, outputs=watched, updates={}), "compared", options, opened)
    found = compiled.call_flat(interface.flatten(*split_inputs(inputs)))
    loosest = max([1e-2 if precision else 1e-4, *[_HALF_TOLERANCES.get(value.dtype, 0) for value in watched]])

    def judged(value: TensorValue, result: torch.Tensor) -> NodeError:
        allowed = tolerance if tolerance is not None else loosest if value.dtype.is_float else 0
        origin = origins[value]
        return NodeError(value.name, origin.label, origin.where, relative_error(result, expected[value]), allowed)

    return Comparison(list(map(judged, watched, found)))
