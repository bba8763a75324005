"""Finds the first node at which a compiled model differs from PyTorch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pumice as pu
import torch

from .assembly import Options, assembled
from .calling import Interface
from .comparison import Comparison, NodeError, default_tolerance, relative_error
from .importer.graph import ModelGraph, TensorValue
from .importer.pytorch.exporting import exported_program, split_inputs
from .importer.pytorch.load import pure_graph
from .importer.pytorch.tensors import tensor_of, to_numpy
from .importer.rewrites import rewrite
from .steps import run_in_pytorch


def _wide(tensor: torch.Tensor) -> Any:
    return to_numpy(tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float64)))


def _reference_values(graph: ModelGraph, interface: Interface, inputs: Any) -> dict[Any, Any]:
    flat = interface.flatten(*split_inputs(inputs))
    values = dict(zip(graph.inputs, flat)) | {value: tensor_of(start) for value, (_, start) in graph.state.items()}
    sizes = interface.sizes(flat)
    for operation in graph.operations:
        sizes = run_in_pytorch(operation, values, sizes)
    return values


def compare_with_pytorch(
    model: Any,
    inputs: Any,
    tolerance: float | None,
    dynamic_shapes: Any,
    precision: str | None,
    device: pu.Device,
    storage: str | None,
) -> Comparison:
    options = Options(precision, storage=storage)
    exported = exported_program(model, inputs, dynamic_shapes)
    graph = pure_graph(exported)
    interface = Interface(exported, graph)
    expected = _reference_values(graph, interface, inputs)
    origins = {value: operation for operation in graph.operations for value in operation.outputs}
    rewrite(graph, precision=precision)
    kept = {*graph.roots, *[value for operation in graph.operations for value in operation.inputs]}
    watched = [value for value in origins if value in kept]
    compiled = assembled(exported, replace(graph, outputs=watched, updates={}), "compared", options, device)
    found = compiled.call_flat(interface.flatten(*split_inputs(inputs)))
    loosest = default_tolerance([value.dtype for value in watched], precision)

    def judged(value: TensorValue, result: torch.Tensor) -> NodeError:
        allowed = tolerance if tolerance is not None else loosest if value.dtype.is_float else 0
        origin = origins[value]
        return NodeError(
            value.name, origin.label, origin.where, relative_error(_wide(result), _wide(expected[value])), allowed
        )

    return Comparison(list(map(judged, watched, found)), "PyTorch")
