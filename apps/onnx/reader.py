"""Walks an ONNX graph, and has each node's reader add its operations to a builder.

A function is inlined, whether it is the model's own or the body with which the standard defines an operator. A name
stands for a TensorValue, a list of them if it is a sequence, or None if it is an optional that is absent.
"""

from __future__ import annotations

import inspect
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx
import pumice as pu
from onnx import AttributeProto
from onnx.defs import OpSchema

from ..nn.importer.graph import TensorValue, leaves, values_in
from . import ops as ops  # Importing the operators fills the table.
from .builder import GraphBuilder, identifier, shape_of, type_of
from .files import AGAIN, names_read, needed_nodes, node_label
from .ops.phases import as_phase, phase_names
from .survey import local_functions, node_problems, opsets_of, plain_attribute
from .table import domain_of, reader_of, schema_of, users_definition
from .tensors import TYPE_CODES, PackedNibbles, stored_value

_DEEPEST_CALLS = 50
_LONGEST_NAME = 40
_ERRORS = pu.ArgumentError, pu.FormatError, pu.UnsupportedError, pu.DefinitionError


@dataclass
class _Frame:
    """What the nodes of one graph or function can see."""

    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # those that a function was called with
    caller: str = ""  # the label of the node that called the function
    depth: int = 0
    phases: set[str] = field(default_factory=set)  # the names that hold the phase of an oscillator


def initializers(graph: onnx.GraphProto) -> dict[str, Any]:
    dense = {each.name: stored_value(_short_name(each.name), each) for each in graph.initializer}
    return dense | {
        each.values.name: stored_value(_short_name(each.values.name), each) for each in graph.sparse_initializer
    }


def _short_name(name: str) -> str:
    return identifier(name[-_LONGEST_NAME:])


class GraphReader:
    """One reading of a model, for one call's shapes."""

    def __init__(self, model: onnx.ModelProto, graph: GraphBuilder, values: Mapping[str, Any]) -> None:
        """`values` has the model's initializers and inputs."""
        self._model, self._graph, self._functions = model, graph, local_functions(model)
        self._top = _Frame(ChainMap(dict(values)), opsets_of(model))
        self._open: list[tuple[_Frame, Counter[str]]] = []  # each graph being read, and the uses that are yet to come

    @property
    def named_values(self) -> Mapping[str, Any]:
        """What the names in the main graph stand for, as far as it has been read."""
        return self._top.values

    def read_outputs(self, outputs: Sequence[str]) -> list[Any]:
        found = self._read_nodes(self._model.graph.node, outputs, self._top)
        if any(isinstance(each, PackedNibbles) for each in leaves(found)):
            raise pu.UnsupportedError("An output has 4 bits, and there is no element type for that.")
        return found

    def live_values(self) -> Iterator[TensorValue]:
        """The values whose elements a node that isn't finished yet reads."""
        for frame, uses in self._open:
            yield from values_in([frame.values.get(name) for name, count in uses.items() if count])

    def _read_nodes(self, nodes: Iterable[onnx.NodeProto], outputs: Sequence[str], frame: _Frame) -> list[Any]:
        ordered = needed_nodes(nodes, outputs)
        reads = [set() if node.op_type in ("Shape", "Size") else names_read(node) for node in ordered]
        uses = Counter([*outputs, *[name for names in reads for name in names]])
        frame.phases = phase_names(ordered)
        self._open.append((frame, uses))
        try:
            for node, names in zip(ordered, reads):
                self._read_node(node, frame)
                uses.subtract(names)
        finally:
            self._open.pop()
        return [_named(name, frame) for name in outputs]

    def _read_node(self, node: onnx.NodeProto, frame: _Frame) -> None:
        graph, inputs = self._graph, [_named(name, frame) for name in node.input]
        outer = graph.name, graph.where, graph.wanted_outputs
        graph.where = frame.caller or f"Node {node_label(node)} ({node.op_type})"
        graph.name, graph.wanted_outputs = _short_name(node.name or node.op_type), [*map(bool, node.output)]
        try:
            results = self._results(_with_references_resolved(node, frame), inputs, frame)
            results = list(results) if isinstance(results, tuple) else [results]
            if any(node.output[len(results) :]):
                raise pu.UnsupportedError(f"it has {len(node.output)} outputs, but its reader gives {len(results)}")
        except _ERRORS as problem:
            if str(problem).startswith("Node ") and not isinstance(problem, pu.DefinitionError):
                raise
            kind = pu.UnsupportedError if isinstance(problem, pu.DefinitionError) else type(problem)
            raise kind(f"{graph.where}: {str(problem).removeprefix(f'{graph.where}: ').rstrip('.')}.") from problem
        finally:
            graph.name, graph.where, graph.wanted_outputs = outer
        frame.values.update({name: result for name, result in zip(node.output, results) if name})

    def _results(self, node: onnx.NodeProto, inputs: list[Any], frame: _Frame) -> Any:
        """One result, or a tuple of them."""
        domain = domain_of(node.domain)
        opset = frame.opsets.get(domain, 1)
        # The survey couldn't see inside the standard's functions, nor the attributes that a function passes on.
        if frame.caller and (problem := next(node_problems(node, frame.opsets, self._functions), None)):
            raise pu.UnsupportedError(f"it needs {problem}")
        definition, reader = users_definition(domain, node.op_type), reader_of(domain, node.op_type, opset)
        if not definition and (function := self._functions.get((domain, node.op_type, node.overload))):
            return self._inlined(function, node, inputs, frame, function.attribute_proto)
        schema = schema_of(domain, node.op_type, opset)
        if definition or not reader or not reader.takes_any_value:
            _require_tensors(node, inputs, None if definition else schema)
        if definition or reader:
            attributes = {each.name: self._attribute(each, frame) for each in node.attribute}
            if definition:
                _require_parameters(definition.function, inputs, attributes)
                results = self._graph.apply(definition.function, *inputs, **attributes)
                return tuple(results) if isinstance(results, list) else results
            assert reader is not None
            if schema is None:
                _require_parameters(reader.read, [self._graph, *inputs], attributes)
            result = reader.read(self._graph, *inputs, **attributes)
            is_phase = not frame.phases.isdisjoint(node.output)
            return as_phase(self._graph, node.op_type, inputs, attributes, result) if is_phase else result
        assert schema is not None
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        if (function := _standard_function(schema, opset, node, inputs)) is None:  # Some need to know a size.
            inputs = [each and self._graph.with_fixed_axes(each) for each in inputs]
            function = _standard_function(schema, opset, node, inputs)
        if function is None:
            raise pu.UnsupportedError("the standard gives no function for it with these attributes and types")
        return self._inlined(function, node, inputs, frame, defaults)

    def _attribute(self, attribute: AttributeProto, frame: _Frame) -> Any:
        value = plain_attribute(attribute)
        if isinstance(value, onnx.GraphProto):
            return self._subgraph(value, frame)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            stored = stored_value(self._graph.name, value)
            return self._graph.shared(stored) if isinstance(stored, TensorValue) else stored
        return value

    def _subgraph(self, body: onnx.GraphProto, frame: _Frame) -> Callable[..., list[Any]]:
        """A function that reads the subgraph for the inputs that it is given."""
        constants, outputs = initializers(body), [each.name for each in body.output]

        def read(*inputs: Any) -> list[Any]:
            if len(inputs) != len(body.input):
                raise pu.FormatError(f"its subgraph takes {len(body.input)} inputs, not {len(inputs)}")
            own = constants | {declared.name: given for declared, given in zip(body.input, inputs)}
            return self._read_nodes(body.node, outputs, replace(frame, values=frame.values.new_child(own)))

        return read

    def _inlined(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[Any],
        frame: _Frame,
        defaults: Iterable[AttributeProto],
    ) -> tuple[Any, ...]:
        if frame.depth > _DEEPEST_CALLS:
            raise pu.FormatError(f"the function {function.name} calls itself")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        attributes = {each.name: each for each in (*defaults, *node.attribute)}
        opsets = {**frame.opsets, **opsets_of(function)}
        inner = _Frame(ChainMap(values), opsets, attributes, self._graph.where, frame.depth + 1)
        wanted = [own if name else "" for own, name in zip(function.output, node.output)]
        return tuple(self._read_nodes(function.node, wanted, inner))


def _named(name: str, frame: _Frame) -> Any:
    if name and name not in frame.values:
        raise pu.FormatError(f"The model reads '{name}', which nothing gives. {AGAIN}")
    return frame.values[name] if name else None


def _with_references_resolved(node: onnx.NodeProto, frame: _Frame) -> onnx.NodeProto:
    """In a function, an attribute may stand for one of the caller's."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    resolved = onnx.NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for each in node.attribute:
        if (given := frame.attributes.get(each.ref_attr_name) if each.ref_attr_name else each) is not None:
            resolved.attribute.append(given)
            resolved.attribute[-1].name = each.name
    return resolved


@cache
def _type_parameters(domain: str, op_type: str, version: int) -> list[str | None]:
    """For each input, the name of its type, which the other inputs of that name must share."""
    schema = onnx.defs.get_schema(op_type, version, domain)
    return [each.type_str if each.is_homogeneous else None for each in schema.inputs]


def _require_tensors(node: onnx.NodeProto, inputs: Sequence[Any], schema: OpSchema | None) -> None:
    if other := next(
        (name for name, each in zip(node.input, inputs) if not isinstance(each, TensorValue | None)), None
    ):
        raise pu.UnsupportedError(f"its input '{other}' is a sequence or has 4 bits, and it takes only plain tensors")
    names = _type_parameters(schema.domain, schema.name, schema.since_version) if schema else []
    first: dict[str, TensorValue] = {}
    for position, each in enumerate(inputs if names else ()):
        name = names[min(position, len(names) - 1)]
        if name and each and first.setdefault(name, each).dtype is not each.dtype:
            raise pu.FormatError(f"its inputs {first[name]} and {each} must have one type")


def _require_parameters(function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except TypeError as problem:
        raise pu.UnsupportedError(f"its inputs and attributes don't fit its definition: {problem}") from None


def _standard_function(
    schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[Any]
) -> onnx.FunctionProto | None:
    """The body that the standard gives for this node, which may depend on its attributes and on its inputs' types."""

    def type_proto(value: TensorValue | None) -> onnx.TypeProto:
        if value is None:
            return onnx.TypeProto()
        shape = [extent if isinstance(extent, int) else None for extent in shape_of(value)]
        return onnx.helper.make_tensor_type_proto(TYPE_CODES[type_of(value)], shape)

    def newest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= opset), default=min(versions))

    if schema.has_function:
        body = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    else:
        version, types = newest(schema.context_dependent_function_opset_versions), [*map(type_proto, inputs)]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    return onnx.FunctionProto.FromString(body) if body else None
