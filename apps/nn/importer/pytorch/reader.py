"""Graph import: reads PyTorch's FX graphs into ours.

Afterwards each operation has every argument of its schema by name, weights are constants, and arithmetic on sizes is no
longer a chain of nodes but an expression in the place that uses it.

    n = sym_size(x, 0); m = n * 2; y = view(x, [m, 4])    becomes    y = view(self=x, size=[2*s0, 4])
"""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pumice as pu
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ...contents import is_uniform
from ..graph import Elements, ModelGraph, Operation, Symbolic, map_leaves, numbers_in, values_in
from .operations import SYMBOLIC_TYPES, computed_constants, known_value, operation_of, plain, traced_value
from .tensors import constant_of, inner_tensors, storage_key

aten = torch.ops.aten
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
GENERATED_FILE = "<eval_with_key>"  # FX gives this name to the code that it writes for a graph.
_TORCH_FOLDER = f"{os.sep}torch{os.sep}"
# These say what tracing assumed, and the checks on a call's arguments cover that.
_NOTES = {aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size}
_OF_ARGUMENTS = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION
_SHAPE_QUERIES = {aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset}


@lru_cache(maxsize=4096)
def _source_line(stack_trace: str) -> str:
    """The innermost frame outside PyTorch's own layers."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(GENERATED_FILE)]
    frames = [frame for frame in frames if _TORCH_FOLDER not in frame[0]] or frames
    return f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""


def _described(name: str, example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [_described(f"{name}_{position}", item) for position, item in enumerate(example)]
    return traced_value(name, example) if isinstance(example, torch.Tensor) else plain(example)


def _inlined_body(node: torch.fx.Node) -> int | None:
    """Which argument is the body, if the node is a wrapper that makes no difference to inference."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_autocast" and not node.args[2]:
        return 4
    return 1 if name == "wrap_with_set_grad_enabled" else None


def empty_graph(inputs: list[Any]) -> ModelGraph:
    return ModelGraph(inputs, [], [], "PyTorch", computed_constants)


def read_module(
    module: torch.fx.GraphModule, arguments: Sequence[Any], operations: list[Operation], inside: Operation | None = None
) -> Any:
    """Appends the module's operations and returns its outputs. Those of a decomposition are `inside` another."""
    known: dict[torch.fx.Node, Any] = {}
    remaining = iter(arguments)

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return known[leaf] if isinstance(leaf, torch.fx.Node) else plain(leaf)

    for node in module.graph.nodes:
        name = f"{inside.name}_{node.name}" if inside else node.name
        args, kwargs = map_leaves(resolve, node.args), map_leaves(resolve, dict(node.kwargs))
        example = node.meta.get("val")
        packet = getattr(node.target, "overloadpacket", None)
        if node.op == "placeholder":
            known[node] = next(remaining)
        elif node.op == "output":
            return args[0]
        elif node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            if isinstance(attribute, torch.nn.Module) and any(map(is_fake, attribute.buffers())):
                raise pu.UnsupportedError(
                    f"Export lost the values of a tensor in the branch {name}. Pass the tensor to the branch as an "
                    "operand, or compile the original model and not a graph that was traced from it."
                )
            known[node] = known_value(name, attribute) if isinstance(attribute, torch.Tensor) else attribute
        elif node.op == "call_module" or packet in _NOTES:
            known[node] = None
        elif node.target is operator.getitem and isinstance(args[0], list):
            known[node] = args[0][args[1]]
        elif (body := _inlined_body(node)) is not None:
            known[node] = read_module(args[body], args[body + 1 :], operations, inside)
        elif isinstance(example, (*SYMBOLIC_TYPES, int, float)) and (packet in _SHAPE_QUERIES or not values_in(args)):
            known[node] = plain(example)
        else:
            where = inside.where if inside else _source_line(node.meta.get("stack_trace") or "") or node.name
            known[node] = _described(name, example)
            operations.append(operation_of(name, node.target, args, kwargs, known[node], where))
    raise pu.FormatError("The exported graph has no outputs. Export the model again.")


def _starting_value(buffer: torch.Tensor) -> Elements:
    """A copy of the buffer. One that repeats a single value, as an empty cache does, takes no memory."""
    elements = constant_of(buffer)
    if isinstance(elements, np.ndarray) and elements.size and is_uniform(elements):
        return np.broadcast_to(np.array(elements.flat[0]), elements.shape)
    return constant_of(buffer.detach().cpu().clone())


def read_program(exported: ExportedProgram, state: Collection[str] = ()) -> ModelGraph:
    """The buffers named in `state` are read anew at each call, like those that the program itself changes."""
    specs = exported.graph_signature
    changed = {spec.target for spec in specs.output_specs if spec.kind not in _OF_ARGUMENTS} | {*state}
    stored = exported.state_dict | exported.constants
    graph = empty_graph([])
    placeholders, arguments, buffers = [], {}, {}  # an argument and a buffer may have the same name
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), specs.input_specs):
        entry: Any
        if spec.kind is InputKind.USER_INPUT:
            is_literal = isinstance(spec.arg, ConstantArgument)
            entry = arguments[node.name] = spec.arg.value if is_literal else _described(node.name, node.meta["val"])
            graph.inputs.append(entry)
        elif spec.target is None or not isinstance(tensor := stored.get(spec.target), torch.Tensor):
            raise pu.UnsupportedError(f"The model holds {node.name}, which is no tensor. Export it without that.")
        elif tensor.is_meta:
            raise pu.ArgumentError(
                f"The model's {spec.target} is on the meta device, with no values. Load its weights."
            )
        elif spec.target in changed:
            entry = buffers[spec.target] = traced_value(node.name, node.meta["val"])
            graph.state[entry] = spec.target, _starting_value(tensor)
        else:
            entry = known_value(node.name, tensor)
            graph.borrowed.update(map(storage_key, [tensor, *inner_tensors(tensor)]))
        placeholders.append(entry)
    hints = {str(n): n.example.node.hint for n in numbers_in(graph.inputs) if isinstance(n, Symbolic)}
    graph.example_sizes = {name: hint for name, hint in hints.items() if type(hint) is int and hint >= 0}
    for result, spec_out in zip(read_module(exported.graph_module, placeholders, graph.operations), specs.output_specs):
        by_target = arguments if spec_out.kind in _OF_ARGUMENTS else buffers
        if spec_out.kind is OutputKind.USER_OUTPUT:
            graph.outputs.append(result)
        elif spec_out.target in by_target and not isinstance(result, Symbolic):
            graph.updates[by_target[spec_out.target]] = result
        else:
            raise pu.UnsupportedError(f"The model returns a {spec_out.kind.name}. Export it for inference.")
    return graph
