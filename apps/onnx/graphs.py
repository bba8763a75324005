"""Cuts graphs out of a builder's operations, and turns one into a pipeline."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import pumice as pu

from ..nn.importer.graph import ModelGraph, Operation, Symbolic, TensorValue
from ..nn.importer.translate import GraphTranslator, Part
from .builder import computed_constants
from .sizes import SizeFacts, unused_name


def graph_of(
    operations: Sequence[Operation], outputs: Sequence[TensorValue], known: Container[TensorValue] = ()
) -> ModelGraph:
    """Copies of the operations that `outputs` need. Its inputs are the values that are `known`, or that none gives."""
    needed, kept = dict.fromkeys(outputs), []
    for operation in reversed(operations):
        if any(value in needed and value not in known for value in operation.outputs):
            kept.append(replace(operation))
            needed |= dict.fromkeys(operation.inputs)
    made = {value for operation in kept for value in operation.outputs}
    inputs = [value for value in needed if value.constant is None and value not in made]
    return ModelGraph(inputs, kept[::-1], list(outputs), "the graph", computed_constants)


def require_precision(precision: str | None) -> None:
    if precision not in (None, "fp16"):
        raise pu.ArgumentError(f'precision is {precision!r}. Give "fp16", or None to keep the model\'s types.')


def translated(
    graph: ModelGraph,
    facts: SizeFacts,
    name: str,
    precision: str | None,
    target: pu.Target | None,
    max_steps: int | None,
) -> Part:
    """The graph as one pipeline. Translation may add guards to `facts`."""
    taken = {symbol.name for symbol in facts.hints}
    for value in graph.inputs:  # Nodes needn't have names of their own, but a pipeline's inputs must.
        value.name = unused_name(value.name, taken)
        taken.add(value.name)
    whole = replace(graph, inputs=[*graph.inputs, *map(Symbolic, facts.hints)], guards=facts)
    translator = GraphTranslator(whole, precision == "fp16", target, max_steps=max_steps)
    if refused := translator.fallbacks:
        lines = "".join(f"  {each.operation.where}: {each.reason}\n" for each in refused)
        raise pu.UnsupportedError(f"These nodes can't run on Vulkan:\n{lines}Export the model without them.")
    return translator.whole(name)


def estimates(pipeline: pu.Pipeline, facts: SizeFacts) -> dict[str, int]:
    return {symbol.name: hint for symbol, hint in facts.hints.items() if symbol.name in pipeline.sizes}
