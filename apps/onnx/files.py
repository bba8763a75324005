"""Opens an ONNX model, with the weights that it keeps in other files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeAlias

import onnx
import pumice as pu
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper

from ..nn.importer.graph import describe

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
AGAIN = "Export or download the model again."


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and the names that its subgraphs take from around them."""
    found = set(node.input)
    for graph in subgraphs(node):
        inside = {name for each in graph.node for name in names_read(each)} | {each.name for each in graph.output}
        own = [*graph.input, *graph.initializer]
        found |= inside - {each.name for each in own} - {name for each in graph.node for name in each.output}
    return found - {""}


def needed_nodes(nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, each after those that it reads. Some exporters write them out of order."""
    listed = list(nodes)
    makers = {name: position for position, node in enumerate(listed) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (position := pending.pop()) not in sources:
            sources[position] = sorted({makers[name] for name in names_read(listed[position]) if name in makers})
            pending += sources[position]
    if all(source < position for position, each in sources.items() for source in each):
        return [listed[position] for position in sorted(sources)]
    try:
        return [listed[position] for position in TopologicalSorter(sources).static_order()]
    except CycleError as cycle:
        raise pu.FormatError(f"The node {node_label(listed[cycle.args[1][0]])} depends on itself. {AGAIN}") from None


def node_label(node: onnx.NodeProto) -> str:
    """Its name, or for want of one, that of its first output."""
    return repr(node.name or next(filter(None, node.output), node.op_type))


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = list(all_nodes([*model.graph.node, *[node for function in model.functions for node in function.node]]))
    for graph in [model.graph, *[each for node in nodes for each in subgraphs(node)]]:
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for attribute in (each for node in nodes for each in node.attribute):
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _texts(model: onnx.ModelProto) -> Iterator[object]:
    """The names in a model. Protobuf gives bytes for one that it can't decode."""
    nodes = list(all_nodes([*model.graph.node, *[node for function in model.functions for node in function.node]]))
    for node in nodes:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
    for graph in [model.graph, *[each for node in nodes for each in subgraphs(node)]]:
        yield from (each.name for each in (graph, *graph.input, *graph.output, *graph.initializer))
        yield from (dim.dim_param for each in graph.input for dim in each.type.tensor_type.shape.dim)


def load_model(source: ModelSource) -> onnx.ModelProto:
    """A model of our own, which holds all its weights."""
    path, subject = None, "The model"
    model = onnx.ModelProto()
    try:
        if isinstance(source, onnx.ModelProto):
            model.CopyFrom(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            model.ParseFromString(bytes(source))
        elif isinstance(source, str | os.PathLike):
            path, subject = Path(source), str(source)
            model.ParseFromString(path.read_bytes())
        else:
            raise pu.ArgumentError(f"A {type(source).__name__} is no ONNX model. Give a path, bytes or a ModelProto.")
    except OSError as problem:
        raise pu.ArgumentError(f"Can't read {path}: {problem.strerror}. Give the path of an .onnx file.") from None
    except DecodeError:
        raise pu.FormatError(f"{subject} is damaged, or is no ONNX model. {AGAIN}") from None
    if not model.graph.output or not model.opset_import:
        lacking = "opset" if model.graph.output else "outputs"
        raise pu.FormatError(f"{subject} has no {lacking}, so it is damaged, or is no ONNX model. {AGAIN}")
    if any(isinstance(text, bytes) for text in _texts(model)):
        raise pu.FormatError(f"{subject} is damaged: a name in it isn't UTF-8. {AGAIN}")
    for tensor in filter(external_data_helper.uses_external_data, stored_tensors(model)):
        _load_external_data(tensor, path)
    return model


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Empties the initializers, and gives a copy, since a message frees its memory only as a whole."""
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name))
    light = onnx.ModelProto()
    light.CopyFrom(model)
    return light


def _load_external_data(tensor: onnx.TensorProto, model_path: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"The tensor '{tensor.name}' is kept in {location!r}"
    if model_path is None:
        raise pu.ArgumentError(f"{subject}, beside the model's file. Give the path of that file, not its bytes.")
    try:
        path = (model_path.parent / location).resolve()
        # A model hub's cache makes both files links into one store, so the folder that the model lies in counts too.
        folders = model_path.parent.resolve(), model_path.resolve().parent
        if Path(location).is_absolute() or ".." in Path(location).parts or not any(map(path.is_relative_to, folders)):
            raise pu.FormatError(f"{subject}, which is outside the model's folder. Move it there, and export again.")
        offset, size = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", size - offset))
        if not path.is_file() or not 0 <= offset <= offset + length <= size:
            raise pu.FormatError(f"{subject}, at bytes {offset} to {offset + length} of its {size}. {AGAIN}")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except pu.PumiceError:
        raise
    except (OSError, ValueError) as problem:
        raise pu.FormatError(
            f"{subject}, which can't be read ({describe(problem)}). Put it beside the model."
        ) from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
