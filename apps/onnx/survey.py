"""Checks a model's nodes before anything is built, so that one error can list all that Pumice lacks for it."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx
import pumice as pu
from onnx import AttributeProto
from onnx.defs import OpSchema

from .files import AGAIN, all_nodes, names_read, needed_nodes, node_label, stored_tensors
from .table import domain_of, reader_of, schema_of, users_definition
from .tensors import ELEMENT_TYPES, PACKED_TYPES, type_label

FunctionKey = tuple[str, str, str]  # a domain, a name and an overload
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype", "output_datatype"
_NAMED_NODES = 5


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in owner.opset_import}


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain_of(each.domain), each.name, each.overload): each for each in model.functions}


def plain_attribute(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if attribute.type == AttributeProto.STRING else value


def has_function_body(schema: OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _require_well_formed(node: onnx.NodeProto, schema: OpSchema) -> None:
    given = {each.name: each for each in node.attribute}
    single = OpSchema.FormalParameterOption.Single
    faults = [
        f"lacks its input {p.name}" for p, name in zip(schema.inputs, node.input) if p.option == single and not name
    ]
    if not schema.min_input <= len(node.input) <= schema.max_input:
        faults.append(f"has {len(node.input)} inputs, which its version {schema.since_version} doesn't take")
    if len(node.output) > schema.max_output:
        faults.append(f"has {len(node.output)} outputs")
    for name, declared in schema.attributes.items():
        if name not in given and declared.required:
            faults.append(f"lacks its attribute {name}")
        elif name in given and given[name].type != int(declared.type):  # type: ignore[call-overload]
            faults.append(f"has the wrong type for its attribute {name}")
    if faults:
        raise pu.FormatError(f"The node {node_label(node)} ({node.op_type}) {faults[0]}. {AGAIN}")


def node_problems(
    node: onnx.NodeProto, opsets: Mapping[str, int], functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> Iterator[str]:
    """What Pumice lacks for this node. One that breaks its operator's schema raises a FormatError."""
    domain = domain_of(node.domain)
    label, opset = f"{domain}::{node.op_type}" if domain else node.op_type, opsets.get(domain, 1)
    schema, reader = schema_of(domain, node.op_type, opset), reader_of(domain, node.op_type, opset)
    handled: dict[str, tuple[Any, ...] | None]
    if definition := users_definition(domain, node.op_type):
        if any(each.kind is inspect.Parameter.VAR_KEYWORD for each in definition.parameters):
            return
        handled = dict.fromkeys(each.name for each in definition.parameters)
    elif function := functions.get((domain, node.op_type, node.overload)):
        handled = dict.fromkeys([*function.attribute, *[each.name for each in function.attribute_proto]])
    elif (reader and (schema or not onnx.defs.has(node.op_type, domain))) or (schema and has_function_body(schema)):
        handled = dict(reader.attributes) if reader else dict.fromkeys(schema.attributes if schema else ())
        if schema:
            _require_well_formed(node, schema)
            handled = {name: values for name, values in handled.items() if name in schema.attributes}
        for each in node.attribute:
            if each.name in _TYPE_ATTRIBUTES and each.i and each.i not in ELEMENT_TYPES:
                yield f"the element type {type_label(each.i)}"
    else:
        yield f"the operator {label}" + (f" in opset {opset}" if onnx.defs.has(node.op_type, domain) else "")
        return
    for attribute in node.attribute:
        if attribute.name not in handled:
            yield f"the attribute {attribute.name} of {label}"
        elif (
            (values := handled[attribute.name])
            and not attribute.ref_attr_name
            and plain_attribute(attribute) not in values
        ):
            yield f"{attribute.name}={plain_attribute(attribute)!r} in {label}"


def _type_problems(declared: onnx.TypeProto) -> Iterator[str]:
    match declared.WhichOneof("value"):
        case "tensor_type":
            if declared.tensor_type.elem_type not in (*ELEMENT_TYPES, onnx.TensorProto.UNDEFINED):
                yield f"the element type {type_label(declared.tensor_type.elem_type)}"
        case "sequence_type" if declared.sequence_type.elem_type.HasField("tensor_type"):
            yield from _type_problems(declared.sequence_type.elem_type)
        case "optional_type":
            yield from _type_problems(declared.optional_type.elem_type)
        case str(kind):
            yield f"values of this {kind.replace('_', ' ')}"


def _require_defined_names(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    stored = [*graph.initializer, *[each.values for each in graph.sparse_initializer]]
    defined = {each.name for each in (*graph.input, *stored)}
    for node in nodes:
        if unknown := sorted(names_read(node) - defined):
            raise pu.FormatError(f"The node {node_label(node)} reads '{unknown[0]}', which nothing gives. {AGAIN}")
        defined.update(node.output)
    if unknown := [each.name for each in graph.output if each.name not in defined]:
        raise pu.FormatError(f"Nothing in the model gives its output '{unknown[0]}'. {AGAIN}")


def require_supported(model: onnx.ModelProto) -> None:
    graph, functions = model.graph, local_functions(model)
    places: dict[str, list[str]] = defaultdict(list)  # for each problem, where it occurs
    nodes = needed_nodes(graph.node, [each.name for each in graph.output])
    _require_defined_names(graph, nodes)
    pending, reached = [(nodes, opsets_of(model))], set()
    for body, opsets in pending:
        for node in all_nodes(body):
            for problem in node_problems(node, opsets, functions):
                places[problem].append(f"node {node_label(node)}")
            key = domain_of(node.domain), node.op_type, node.overload
            if key in functions and key not in reached and not users_definition(*key[:2]):
                reached.add(key)
                pending.append((list(functions[key].node), opsets | opsets_of(functions[key])))
    if (opset := opsets_of(model).get("", 1)) > onnx.defs.onnx_opset_version():
        places[f"opset {opset}"].append(f"onnx {onnx.__version__} knows up to {onnx.defs.onnx_opset_version()}")
    for role, values in ("input", graph.input), ("output", graph.output):
        for value in values:
            for problem in _type_problems(value.type):
                places[problem].append(f"{role} '{value.name}'")
    for tensor in stored_tensors(model):
        if tensor.data_type not in (*ELEMENT_TYPES, *PACKED_TYPES):
            places[f"the element type {type_label(tensor.data_type)}"].append(f"tensor '{tensor.name}'")
    if places:
        lines = "".join(f"  {problem}: {_listed(where)}\n" for problem, where in places.items())
        raise pu.UnsupportedError(
            f"The model needs what Pumice lacks:\n{lines}"
            'Define an operator with @nn.operator("domain::Name"), or export the model without these.'
        )


def _listed(places: list[str]) -> str:
    more = len(places) - _NAMED_NODES
    return ", ".join(places[:_NAMED_NODES]) + (f" and {more} more" if more > 0 else "")
