"""The whole way from a model to a graph that is ready to translate."""

from __future__ import annotations

import importlib
import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import pumice as pu
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .folding import drop_unused, fold_constants, merge_duplicates
from .graph import Graph
from .lstm_states import refuse_misshapen_states, tracing_states_rightly
from .mutation import may_hide_a_view, remove_mutation
from .reader import read_program
from .strides import settle_strides


def exported_program(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> ExportedProgram:
    """Exports a module or a function, or opens a .pt2 file."""
    if isinstance(model, ExportedProgram | str | os.PathLike):
        if dynamic_shapes is not None:
            raise pu.ArgumentError("The model is exported already, so pass dynamic_shapes to torch.export.export.")
        return model if isinstance(model, ExportedProgram) else _open(os.fspath(model))
    if not callable(model):
        raise pu.ArgumentError(f"{model!r:.60} is no model. Pass a torch.nn.Module, an ExportedProgram or a .pt2 path.")
    if example_inputs is None:
        raise pu.ArgumentError("A module needs example_inputs to be exported, as in nn.compile(model, (x,)).")
    args, kwargs = _unshared(split_inputs(example_inputs))
    with torch.no_grad(), tracing_states_rightly():
        module = model if isinstance(model, torch.nn.Module) else _Function(model)
        if module is not model and isinstance(dynamic_shapes, tuple | list):
            dynamic_shapes = {"args": tuple(dynamic_shapes)}
        try:
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        except Exception as problem:  # the model's own code ran, and may have raised anything
            raise pu.UnsupportedError(f"torch.export can't trace the model: {problem}") from problem
    if module is not model:
        _credit_to(model, exported)
    return exported


def _credit_to(function: Any, exported: ExportedProgram) -> None:
    """Export notes only lines of `forward` methods, which for a function is the line of our wrapper."""
    code = getattr(function, "__code__", None)
    frame = f'File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
    for node in exported.graph.nodes:
        if trace := node.meta.get("stack_trace"):
            node.meta["stack_trace"] = re.sub(rf'File "{re.escape(__file__)}", line \d+', lambda _: frame, trace)


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or a list holds positional arguments, a mapping holds keywords, and anything else is the argument."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _unshared(inputs: Any) -> Any:
    """Export would take two arguments that share their memory to do so in every call."""
    seen: set[int] = set()

    def alone(tensor: torch.Tensor) -> torch.Tensor:
        address = tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
        is_repeated = address in seen
        seen.add(address)
        return tensor.clone() if is_repeated else tensor

    return pytree.tree_map_only(torch.Tensor, alone, inputs)


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _open(path: str) -> ExportedProgram:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise pu.FormatError(f"{path} can't be read. Check the path.")
    if not zipfile.is_zipfile(path):
        raise pu.FormatError(f"{path} is not a .pt2 archive. Save the model with torch.export.save.")
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # defines the operators of quantised graphs
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as problem:  # damage shows up as errors of many kinds
        raise pu.FormatError(
            f"{path} can't be loaded by PyTorch {torch.__version__}: {problem} Save it with torch.export.save."
        ) from problem


def _functionalized(exported: ExportedProgram) -> ExportedProgram:
    # Dropout that is off returns its very input, but tracing would make that a copy and lose any write through it.
    dropouts = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default)
    idle = {node: node.args for node in dropouts if not all(node.args[1:])}
    # The same goes for any operator that is kept whole but may return a view.
    rules = torch.export.default_decompositions()
    targets = {node.target for node in exported.graph.nodes}
    opened = {target: rules[target] for target in targets if may_hide_a_view(target) and target in rules}
    try:
        for node, args in idle.items():
            node.target, node.args = torch.ops.aten.alias.default, args[:1]
        with warnings.catch_warnings(), tracing_states_rightly():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of what it has deprecated
            functional: ExportedProgram = exported.run_decompositions(opened)
            return functional
    except Exception as problem:  # as when it writes to buffers that share memory, or to a plain attribute
        raise pu.UnsupportedError(
            f"PyTorch can't rewrite the model's in-place operators: {problem}. "
            "Register each tensor that the model changes as a buffer that shares no memory."
        ) from problem
    finally:
        for node, args in idle.items():
            node.target, node.args = torch.ops.aten.dropout.default, args


def pure_graph(exported: ExportedProgram, frozen: Mapping[int, torch.Tensor] | None = None) -> Graph:
    """The model's own operators, without mutation, constant subgraphs, or repeated and unused work.

    `frozen` gives inputs, by position, that become constants unless the model changes them.
    """
    graph = read_program(exported)
    refuse_misshapen_states(graph)
    if not remove_mutation(graph):
        graph = read_program(_functionalized(exported))
    for position, tensor in (frozen or {}).items():
        if graph.inputs[position] not in graph.updates:
            graph.inputs[position].constant = tensor.detach().cpu()
    settle_strides(graph)
    fold_constants(graph)
    merge_duplicates(graph)
    drop_unused(graph)
    return graph
