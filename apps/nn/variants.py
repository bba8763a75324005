"""Traces and compiles a model again, for a call that its first graph is not valid for."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pumice as pu
import torch
from torch.export import Dim, ExportedProgram

from .calling import GuardError, Interface, memory_layout
from .importer.graph import ModelGraph, TensorValue, describe
from .importer.pytorch.exporting import observations, trace
from .importer.pytorch.load import pure_graph
from .importer.pytorch.modes import current_autocast
from .importer.pytorch.tensors import storage_key, torch_type
from .importer.rewrites import rewrite
from .model import LoadedGraph
from .weights import WeightCopies

aten = torch.ops.aten


def _outside_tensors(exported: ExportedProgram) -> list[torch.Tensor]:
    """The tensors that the model reads which are neither its parameters, its buffers nor literals in its code."""
    names = exported.graph_signature.inputs_to_lifted_tensor_constants
    nodes = [node for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    read = [node for node in nodes if any(user.target is not aten.lift_fresh_copy.default for user in node.users)]
    return [exported.constants[names[node.name]] for node in read]


class VariantCompiler:
    """It works on a copy of the module, so every variant has the weights and settings that the first graph had."""

    def __init__(
        self,
        model: Any,
        exported: ExportedProgram,
        graph: ModelGraph,
        weights: WeightCopies,
        load: Callable[[ExportedProgram, ModelGraph], LoadedGraph],
        precision: str | None,
    ) -> None:
        self._precision = precision
        self._inputs, self._weights, self._load = graph.inputs, weights, load
        self._buffers = {name for name, _ in graph.state.values()}
        self._autocast = current_autocast()
        seen = observations(exported)
        self._dynamic_axes = seen.dynamic_axes if seen else {}
        self._outside = [weights.copy_of(tensor) for tensor in _outside_tensors(exported)]
        self._model, self._obstacle = None, ""
        try:
            self._model = copy.deepcopy(model, self._copied_tensors(model, exported))
        except (TypeError, RuntimeError, pickle.PicklingError) as problem:
            self._obstacle = f"The module can't be copied: {describe(problem)}"

    def _copied_tensors(self, model: Any, exported: ExportedProgram) -> dict[int, Any]:
        """A memo for `deepcopy`, which makes the module's copy share its weights with the compiled graphs."""
        tensors = [*exported.state_dict.values(), *exported.constants.values()]
        for module in model.modules() if isinstance(model, torch.nn.Module) else ():
            tensors += vars(module).values()  # `deepcopy` would refuse one that has a gradient function.
        return {id(each): self._copy_of(each) for each in tensors if isinstance(each, torch.Tensor)}

    def _copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        copied = self._weights.copy_of(tensor)
        return torch.nn.Parameter(copied, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else copied

    def __call__(self, interface: Interface, flat: Sequence[Any], failure: GuardError) -> LoadedGraph:
        """Sizes of 0 and 1 become fixed. Other dynamic sizes stay dynamic if they can, so one variant serves many."""
        examples = [self._example(wanted, given) for wanted, given in zip(self._inputs, flat)]
        shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for position, axes in self._dynamic_axes.items():
            if kept := {axis: Dim.AUTO for axis in axes if examples[position].shape[axis] > 1}:
                shapes[examples[position]] = kept
        obstacle, cause = self._obstacle, None
        for dynamic_shapes in () if obstacle else (shapes, None) if len(shapes) else (None,):
            try:
                variant = self._compile(*interface.arrange(examples), dynamic_shapes)
                variant.interface.sizes(flat)
                return variant
            except (pu.UnsupportedError, pu.ArgumentError) as problem:
                obstacle, cause = str(problem), problem
        raise pu.ArgumentError(
            f"{failure.cause}. Compiling the model again for this call failed. {obstacle}"
        ) from cause

    def _example(self, wanted: Any, given: Any) -> Any:
        if not isinstance(wanted, TensorValue):
            return given
        device = "cpu" if wanted.example is None else wanted.example.device
        strides, offset = memory_layout(given)
        length = offset + 1 + int(np.dot(np.maximum(np.int64(given.shape) - 1, 0), strides))
        return torch.empty(length, dtype=torch_type(wanted.dtype), device=device).as_strided(
            given.shape, strides, offset
        )

    def _restore_weights(self, exported: ExportedProgram) -> None:
        """`deepcopy` doesn't copy what a function refers to, so some tensors may still be the caller's own.

        One that was changed in place has a copy from before. One that was replaced can only be suspected: a new tensor
        appears, and a copy of the same shape goes unused.
        """
        for table in exported.state_dict, exported.constants:
            table.update({name: self._copy_of(tensor) for name, tensor in table.items() if self._weights.has(tensor)})
        now = _outside_tensors(exported)
        used = set(map(storage_key, now))
        unused = {(each.dtype, each.shape) for each in self._outside if storage_key(each) not in used}
        if any((each.dtype, each.shape) in unused and not self._weights.has(each) for each in now):
            raise pu.UnsupportedError("It uses a weight that the model didn't use when it was compiled.")

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> LoadedGraph:
        exported = trace(self._model, args, kwargs, dynamic_shapes, self._autocast)
        self._restore_weights(exported)
        graph = pure_graph(exported, state=self._buffers)
        if others := sorted({name for name, _ in graph.state.values()} - self._buffers):
            raise pu.UnsupportedError(f"It changes {others[0]}, which the model's first graph takes to be constant.")
        rewrite(graph, precision=self._precision)
        return self._load(exported, graph)
