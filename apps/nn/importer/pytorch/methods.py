"""Imports several methods of one model, as graphs that agree on its state.

A buffer that any method changes is state in all of them. Graphs know it by one name, however each of them reaches it.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pumice as pu
import torch
from torch.export import ExportedProgram

from ...contents import Contents
from ..graph import ModelGraph, TensorValue
from .exporting import OWNER, MethodModule, fresh_inputs, observations, saved_programs, split_inputs, trace
from .load import pure_graph
from .modes import current_autocast, plain_inference
from .python_state import refuse_state_between_methods
from .tensors import ViewKey, storage_key, view_key
from .watching import watching


def exported_methods(model: Any, example_inputs: Any, dynamic_shapes: Any) -> dict[str, ExportedProgram]:
    if isinstance(model, torch.nn.Module):
        return _traced_methods(model, example_inputs, dynamic_shapes)
    programs = saved_programs(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    if not isinstance(programs, Mapping) or not all(isinstance(each, ExportedProgram) for each in programs.values()):
        raise pu.ArgumentError(
            f"{model!r:.60} has no methods to compile. Pass a torch.nn.Module, the path of a .pt2 file, or a dict of "
            "ExportedPrograms by name."
        )
    if example_inputs is not None or dynamic_shapes is not None:
        raise pu.ArgumentError("The methods are exported already, so leave out example_inputs and dynamic_shapes.")
    return dict(programs)


def _traced_methods(model: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> dict[str, ExportedProgram]:
    if not isinstance(example_inputs, Mapping) or not example_inputs:
        raise pu.ArgumentError('example_inputs takes a call of each method, as in {"encode": (x,), "step": ()}.')
    if not isinstance(dynamic_shapes, Mapping | None) or not set(dynamic_shapes or ()) <= set(example_inputs):
        raise pu.ArgumentError(f"dynamic_shapes takes a dict by method, and those are {list(example_inputs)}.")
    calls = {name: split_inputs(inputs) for name, inputs in example_inputs.items()}
    modules = {
        name: MethodModule(model, _method(model, name), len(args), list(kwargs))
        for name, (args, kwargs) in calls.items()
    }
    shapes, autocast = dynamic_shapes or {}, current_autocast()
    programs = {name: trace(modules[name], *calls[name], shapes.get(name), autocast) for name in calls}
    seen = {name: found for name, program in programs.items() if (found := observations(program))}
    kept = {buffer for each in seen.values() for buffer in each.assigned_buffers}
    for name in [name for name in seen if seen[name].dropped_changes]:
        for other in [other for other in calls if other != name]:
            with plain_inference(), watching():
                inputs = fresh_inputs(calls[other]), fresh_inputs(calls[name]), fresh_inputs(calls[other])
                subject = f"{name} changes {seen[name].dropped_changes[0]}, and {other} depends on that"
                refuse_state_between_methods(modules[other], modules[name].function, kept, inputs, subject)
    return programs


def _method(model: torch.nn.Module, name: Any) -> Any:
    if isinstance(name, str) and callable(method := getattr(model, name, None)):
        return model if name == "forward" else method  # Calling the module itself runs its hooks too.
    own = [each for each, member in vars(type(model)).items() if inspect.isfunction(member) and each[0] != "_"]
    raise pu.ArgumentError(
        f"{type(model).__name__} has no method {name!r}. It has {', '.join(own) or 'forward'}. To trace forward under "
        f"another name, set model.{name} = model.forward first."
    )


def method_graphs(programs: Mapping[str, ExportedProgram]) -> dict[str, ModelGraph]:
    graphs = {name: pure_graph(program) for name, program in programs.items()}
    names: dict[ViewKey, str] = {}  # of each tensor that some method changes
    for name, graph in graphs.items():
        for buffer, _ in graph.state.values():
            names.setdefault(view_key(_stored(programs[name])[buffer]), buffer)
    changed = {buffer for graph in graphs.values() for buffer, _ in graph.state.values()}
    for name, program in programs.items():
        renamed = _state_names(name, program, names, changed)
        own = {buffer for buffer, _ in graphs[name].state.values()}
        missed = {
            each for each in renamed.keys() & _read_tensors(program) if renamed[each] not in map(renamed.get, own)
        }
        if missed:  # They were taken to be constants.
            graphs[name] = pure_graph(program, state=renamed)
        _rename_state(graphs[name], renamed)
    _require_one_start(graphs)
    return graphs


def _stored(program: ExportedProgram) -> dict[str, torch.Tensor]:
    return {name: each for name, each in (program.state_dict | program.constants).items() if torch.is_tensor(each)}


def _read_tensors(program: ExportedProgram) -> set[str]:
    inputs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    return {spec.target for spec, node in inputs if spec.target is not None and node.users}


def _state_names(method: str, program: ExportedProgram, names: dict[ViewKey, str], changed: set[str]) -> dict[str, str]:
    """For each of the program's own names for a tensor that some method changes, the name that all methods use."""
    found, read, storages = {}, _read_tensors(program), {key[0]: name for key, name in names.items()}
    for own, tensor in _stored(program).items():
        if view_key(tensor) in names or own in changed:
            found[own] = names.get(view_key(tensor), own)
        elif own in read and tensor.numel() and storage_key(tensor) in storages:
            raise pu.UnsupportedError(
                f"{method} reads {own}, a view of the state {storages[storage_key(tensor)]} that was taken ahead of "
                "time. Take the view inside the method."
            )
    return found


def _rename_state(graph: ModelGraph, renamed: Mapping[str, str]) -> None:
    chosen: dict[str, TensorValue] = {}
    state, graph.state, aliases = graph.state, {}, {}
    for value in sorted(state, key=lambda value: value not in graph.updates):
        name, start = renamed[state[value][0]].removeprefix(f"{OWNER}."), state[value][1]
        if chosen.setdefault(name, value) is value:
            graph.state[value] = name, start
        else:
            aliases[value] = chosen[name]
    graph.substitute(aliases)


def _require_one_start(graphs: Mapping[str, ModelGraph]) -> None:
    first: dict[str, tuple[str, Contents]] = {}
    for method, graph in graphs.items():
        for value, (name, start) in graph.state.items():
            if not isinstance(start, np.ndarray):
                raise pu.UnsupportedError(f"The buffer {name} is {value}, and can't be kept on a device. Convert it.")
            other, contents = first.setdefault(name, (method, Contents(start)))
            if contents != Contents(start):
                raise pu.ArgumentError(
                    f"{other} and {method} both have a buffer named {name}, but it starts differently in each. Export "
                    "them from one model without calling it in between, or rename one of the buffers."
                )
