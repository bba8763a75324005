"""Gives translation the operations that spell out an operator which has no definition."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import pumice as pu
import torch

from ..folding import drop_unused, fold_constants
from ..graph import ModelGraph, Operation, Subgraph, TensorValue, argument_key, leaves, symbols_in
from .control_flow import CONTROL_FLOW, control_flow_steps
from .decompose import RuleTracer, operands, rules_for
from .guards import Guards
from .mutation import remove_mutation
from .operations import operation_of, target_of
from .reader import empty_graph, read_module
from .strides import settle_strides


class TracedDecompositions:
    """Each trace of one of PyTorch's rules goes through the passes that a whole model does."""

    def __init__(self, guards: Guards) -> None:
        self._guards, self._tracer = guards, RuleTracer(guards.required)

    def rules(self, operation: Operation) -> Sequence[Any]:
        if not operation.has_schema:
            return [control_flow_steps] if operation.kind in CONTROL_FLOW else []
        is_ours = any(isinstance(each, Subgraph) for each in operation.arguments.values())
        return [] if is_ours else rules_for(target_of(operation))

    def spelled_out(self, operation: Operation, rule: Any, used: Container[TensorValue]) -> list[Operation]:
        if not operation.has_schema:
            return control_flow_steps(operation, self._guards)
        key = argument_key(operation.arguments, lambda value: (value.dtype, value.shape))
        given, expected = operands(operation), leaves(operation.result)
        for pure in (False, True):
            module = self._tracer.trace(operation, rule, key, pure)
            inner = empty_graph(given)
            inner.outputs = read_module(module, given, inner.operations, inside=operation)
            if len(inner.outputs) != len(expected) and expected != [None]:
                raise pu.UnsupportedError(
                    f"PyTorch's decomposition of it gives {len(inner.outputs)} results, not {len(expected)}"
                )
            if remove_mutation(inner):
                break
        else:
            raise pu.UnsupportedError("PyTorch's decomposition of it writes to a tensor in place")
        pairs = [(old, new) for old, new in zip(expected, inner.outputs) if old in used]
        if not all(isinstance(new, TensorValue) for _, new in pairs):
            raise pu.UnsupportedError("PyTorch's decomposition of it gives a result that is no tensor")
        inner.outputs = [new for _, new in pairs]
        if symbols_in(given):
            self._guards.note_operations(inner.operations)
        _settle_as_traced(inner, module)
        fold_constants(inner)
        drop_unused(inner)
        alias = torch.ops.aten.alias.default
        steps = [operation_of(operation.name, alias, [new], {}, old, operation.where) for old, new in pairs]
        return inner.operations + steps


def _settle_as_traced(inner: ModelGraph, module: torch.fx.GraphModule) -> None:
    """Normalises the strides in a decomposition, which refer to the dense tensors that it was traced on."""
    pairs = zip(inner.inputs, module.graph.find_nodes(op="placeholder"))
    traced = {value: node.meta["val"] for value, node in pairs if isinstance(value, TensorValue)}
    real = {value: value.example for value in traced}
    try:
        for value, example in traced.items():
            value.example = example
        settle_strides(inner)
    finally:
        for value, example in real.items():
            value.example = example
