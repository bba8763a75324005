"""Sequences and optionals. They exist only while a graph is read: as a list of tensors, and as a value or None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pumice as pu

from ...nn.importer.graph import TensorValue
from ..builder import GraphBuilder, shape_of
from ..table import Flag, reads
from .axes import checked_axis
from .shapes import concat, pieces, squeeze_axes, unsqueeze_axes


def _tensors(sequence: Any) -> list[TensorValue]:
    if not isinstance(sequence, list) or not all(isinstance(each, TensorValue) for each in sequence):
        raise pu.FormatError("it needs a sequence of tensors")
    return list(sequence)


def _position(graph: GraphBuilder, given: TensorValue, length: int, highest: int) -> int:
    position = graph.integer(*_tensors([given]))
    if not -length <= position <= highest:
        raise pu.ArgumentError(f"a sequence of {length} tensors has no position {position}")
    return position


@reads("SequenceEmpty")
def sequence_empty(graph: GraphBuilder, *, dtype: int = 1) -> list[TensorValue]:
    """An empty list has no need of its elements' type."""
    return []


@reads("SequenceConstruct")
def sequence_construct(graph: GraphBuilder, *tensors: TensorValue) -> list[TensorValue]:
    return list(tensors)


@reads("SequenceLength", takes_any_value=True)
def sequence_length(graph: GraphBuilder, sequence: Any) -> TensorValue:
    return graph.of_sizes(len(_tensors(sequence)))


@reads("SequenceAt", takes_any_value=True)
def sequence_at(graph: GraphBuilder, sequence: Any, position: TensorValue) -> TensorValue:
    tensors = _tensors(sequence)
    return tensors[_position(graph, position, len(tensors), len(tensors) - 1)]


@reads("SequenceInsert", takes_any_value=True)
def sequence_insert(
    graph: GraphBuilder, sequence: Any, tensor: TensorValue, position: TensorValue | None = None
) -> Any:
    tensors = _tensors(sequence)
    tensors.insert(_position(graph, position, len(tensors), len(tensors)) if position else len(tensors), tensor)
    return _tensors(tensors)


@reads("SequenceErase", takes_any_value=True)
def sequence_erase(graph: GraphBuilder, sequence: Any, position: TensorValue | None = None) -> list[TensorValue]:
    tensors = _tensors(sequence)
    del tensors[_position(graph, position or graph.of_sizes(-1), len(tensors), len(tensors) - 1)]
    return tensors


@reads("SplitToSequence")
def split_to_sequence(
    graph: GraphBuilder, x: TensorValue, split: TensorValue | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> list[TensorValue]:
    axis = checked_axis(axis, len(x.shape))
    if split and split.shape:
        return list(pieces(graph, x, axis, graph.sizes(split)))
    extent, length = graph.facts.fixed(shape_of(x)[axis]), graph.integer(split) if split else 1
    if length < 1:
        raise pu.ArgumentError(f"it can't make pieces of the size {length}")
    parts = pieces(graph, x, axis, [min(length, extent - start) for start in range(0, extent, length)])
    return [each if keepdims or split else squeeze_axes(graph, each, axes=[axis]) for each in parts]


@reads("ConcatFromSequence", takes_any_value=True)
def concat_from_sequence(graph: GraphBuilder, sequence: Any, *, axis: int, new_axis: Flag = 0) -> Any:
    if not (tensors := _tensors(sequence)):
        raise pu.ArgumentError("its sequence is empty")
    return concat(graph, *[unsqueeze_axes(graph, x, axes=[axis]) if new_axis else x for x in tensors], axis=axis)


@reads("SequenceMap", takes_any_value=True)
def sequence_map(graph: GraphBuilder, first: Any, *others: Any, body: Callable[..., list[Any]]) -> Any:
    length = len(_tensors(first))
    if any(isinstance(each, list) and len(each) != length for each in others):
        raise pu.ArgumentError("its sequences differ in length")
    rows = [body(*[each[n] if isinstance(each, list) else each for each in (first, *others)]) for n in range(length)]
    return tuple([row[n] for row in rows] for n in range(len(graph.wanted_outputs)))


@reads("Optional", takes_any_value=True)
def optional(graph: GraphBuilder, value: Any = None, *, type: Any = None) -> Any:
    """An absent value has no need of its type."""
    return value


@reads("OptionalHasElement", takes_any_value=True)
def optional_has_element(graph: GraphBuilder, value: Any = None) -> TensorValue:
    return graph.constant(value is not None)


@reads("OptionalGetElement", takes_any_value=True)
def optional_get_element(graph: GraphBuilder, value: Any) -> Any:
    if value is None:
        raise pu.ArgumentError("its optional is absent")
    return value
