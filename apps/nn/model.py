"""A compiled model, called like the module that it came from."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import pumice as pu
import torch
from pumice import DeviceArray

from .calling import GuardError, Interface, require_apart
from .importer.graph import ModelGraph, Symbolic, TensorValue
from .importer.pytorch.tensors import tensor_of, to_numpy
from .importer.symbols import evaluate
from .importer.translate import Fallback
from .steps import DeferredChecks, LoadedPart, as_torch, run_checks, run_steps

_KEPT_VARIANTS = 32


class LoadedGraph:
    """One trace of a model, ready to run: its steps in order, and what its arguments must satisfy."""

    def __init__(self, interface: Interface, graph: ModelGraph, steps: Sequence[LoadedPart | Fallback]) -> None:
        self.interface, self.steps = interface, steps
        self.inputs, self.outputs, self.updates = graph.inputs, graph.outputs, graph.updates
        self.buffer_names = {value: name for value, (name, _) in graph.state.items()}
        self.initial_buffers = dict(graph.state.values())
        self.written_arguments = [value for value in graph.updates if value not in graph.state]
        self.in_place = {old for step in steps if isinstance(step, LoadedPart) for old in step.in_place}
        self._repeated = {n for n, each in enumerate(graph.outputs) if each in (*graph.inputs, *graph.outputs[:n])}

    def run(
        self,
        flat: Sequence[Any],
        sizes: dict[Any, Any],
        buffers: dict[str, Any],
        deferred: DeferredChecks | None = None,
        stop: int | None = None,
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Returns every value that a step gave, and the sizes with those that the data decided."""
        values = dict(zip(self.inputs, flat))
        for value, name in self.buffer_names.items():
            values[value] = buffers[name]
        for written in self.written_arguments:
            require_apart(written, self.inputs, flat)
        try:
            return values, run_steps(self.steps[:stop], values, sizes, self.updates, deferred)
        except pu.CheckError as failure:
            raise self._in_users_words(failure) from None

    def raise_failures(self, deferred: DeferredChecks) -> None:
        try:
            run_checks(deferred)
        except pu.CheckError as failure:
            raise self._in_users_words(failure) from None

    def _in_users_words(self, failure: pu.CheckError) -> pu.CheckError:
        return type(failure)(self.interface.names.spell(str(failure)))

    def result(self, position: int, values: dict[Any, Any], sizes: dict[Any, Any], device: pu.Device | None) -> Any:
        """An output on `device`, or else as a tensor.

        The importer drops copies, so a result that could share its elements with anything else is copied here.
        """
        output = self.outputs[position]
        if not isinstance(output, TensorValue):
            return evaluate(output.expr, sizes) if isinstance(output, Symbolic) else output
        found = values[output] if output.constant is None else tensor_of(output.constant)
        if device is not None:
            return _on_device(as_torch(found).clone() if output in self.written_arguments else found, device)
        is_shared = isinstance(found, torch.Tensor) or position in self._repeated
        return as_torch(found).detach().cpu().clone() if is_shared else as_torch(found)


class CompiledModel:
    """Call it as you would the module. Tensors give tensors; device arrays give device arrays, without waiting.

    A call that the model's graph is not valid for goes to a variant: another trace, compiled on first use.
    """

    _defers_checks = True  # whether a call on device arrays leaves its errors to be raised by its results

    def __init__(
        self,
        graph: LoadedGraph,
        device: pu.Device | None,
        compile_variant: Callable[[Interface, Sequence[Any], GuardError], LoadedGraph] | None = None,
    ) -> None:
        self.device = device
        self._graph, self._compile_variant = graph, compile_variant
        self._variants: deque[LoadedGraph] = deque(maxlen=_KEPT_VARIANTS)
        self._buffers: dict[str, Any] = {}
        self._make_locks()
        self.reset()
        _live_models.add(self)

    def _make_locks(self) -> None:
        self._variants_lock = threading.Lock()
        self._buffers_lock = threading.Lock() if self._graph.initial_buffers else nullcontext()

    @property
    def parts(self) -> list[pu.Compiled]:
        """The compiled pipelines, in the order in which they run."""
        return [step.compiled for step in self._graph.steps if isinstance(step, LoadedPart) and step.compiled]

    @property
    def programs(self) -> list[pu.Program]:
        return [part.program for part in self.parts]

    @property
    def program(self) -> pu.Program:
        return _only_part(self._graph)[1].program

    @property
    def fallbacks(self) -> list[str]:
        """The operators that PyTorch runs on the CPU."""
        operations = [step.operation for step in self._graph.steps if isinstance(step, Fallback) and step.reason]
        return list(dict.fromkeys(operation.label for operation in operations))

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Copies of the buffers that calls change. The original module's are left alone."""
        return {name: as_torch(array).clone() for name, array in self._buffers.items()}

    def reset(self) -> None:
        """Gives those buffers the values that they had when the model was compiled."""
        self._buffers = {name: self._kept(tensor_of(start)) for name, start in self._graph.initial_buffers.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        flat = self._graph.interface.flatten(args, kwargs)
        graph, sizes = self._graph_for(flat)
        return graph.interface.unflatten(self._call(graph, flat, sizes))

    def accepts(self, flat: Sequence[Any]) -> bool:
        """Whether `call_flat` takes arguments of these types and shapes without compiling a variant."""
        return self._graph.interface.accepts(flat)

    def call_flat(self, flat: Sequence[Any]) -> list[Any]:
        """A call whose arguments and results are flat lists, whatever their nesting in the model."""
        graph, sizes = self._graph_for(flat)
        return self._call(graph, flat, sizes)

    def profile(self, *args: Any, **kwargs: Any) -> Any:
        """Times each kernel of a model that has one Vulkan part."""
        compiled, arrays, keywords = self._only_part_for(args, kwargs)
        return compiled.profile(*arrays, **keywords)

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """The report on a model that has one Vulkan part. Given a call's arguments, it has each kernel's time."""
        if not args and not kwargs:
            return _only_part(self._graph)[1].explain()
        compiled, arrays, keywords = self._only_part_for(args, kwargs)
        return compiled.explain(*arrays, **keywords)

    def _only_part_for(self, args: Any, kwargs: dict[str, Any]) -> tuple[pu.Compiled, list[Any], dict[str, int]]:
        flat = self._graph.interface.flatten(args, kwargs)
        graph, sizes = self._graph_for(flat)
        part, compiled = _only_part(graph)
        values, sizes = graph.run(flat, sizes, self._buffers, stop=graph.steps.index(part))
        arrays, keywords = part.arguments(values, sizes)
        return compiled, arrays, keywords | part.limits.sizes

    def _graph_for(self, flat: Sequence[Any]) -> tuple[LoadedGraph, dict[Any, Any]]:
        """A graph that is valid for these arguments, and the values of its dynamic sizes."""
        try:
            return self._graph, self._graph.interface.sizes(flat)
        except GuardError as error:
            if self._compile_variant is None:
                raise
            failure = error
        with self._variants_lock:
            variant = next((each for each in self._variants if each.interface.accepts(flat)), None)
            if variant is None:
                variant = self._compile_variant(self._graph.interface, flat, failure)
                self._variants.append(variant)
        return variant, variant.interface.sizes(flat)

    def _call(self, graph: LoadedGraph, flat: Sequence[Any], sizes: dict[Any, Any]) -> list[Any]:
        home = self.device if DeviceArray in map(type, flat) else None
        deferred: DeferredChecks | None = [] if home is not None and self._defers_checks else None
        with self._buffers_lock:
            values, sizes = graph.run(flat, sizes, self._buffers, deferred)
            outputs = [graph.result(position, values, sizes, home) for position in range(len(graph.outputs))]
            if graph.updates:
                self._commit(graph, values, deferred or [])
        if deferred:
            check = partial(graph.raise_failures, deferred)
            if DeviceArray not in map(type, outputs):  # No result could raise the error later.
                check()
            outputs = [each.checked(check) if type(each) is DeviceArray else each for each in outputs]
        return outputs

    def _commit(self, graph: LoadedGraph, values: dict[Any, Any], deferred: DeferredChecks) -> None:
        """Gives the buffers and the arguments that the model writes to their new values."""
        updated = {
            old: values[new] if new.constant is None else tensor_of(new.constant)
            for old, new in graph.updates.items()
            if old not in graph.in_place or type(values[old]) is not DeviceArray
        }
        if updated:
            graph.raise_failures(deferred)
        for old, new in updated.items():
            if old in graph.buffer_names:
                is_borrowed = any(new is values[each] for each in graph.inputs)
                self._buffers[graph.buffer_names[old]] = self._kept(as_torch(new) if is_borrowed else new)
        # Every new value is read before any is written, since one may be another argument as it was.
        copies = [(values[old], as_torch(updated[old]).clone()) for old in graph.written_arguments if old in updated]
        for argument, new in copies:
            if isinstance(argument, DeviceArray):
                argument.copy_from(to_numpy(new))
            else:
                as_torch(argument).detach().copy_(new)

    def _kept(self, array: Any) -> Any:
        return as_torch(array).clone() if self.device is None else _on_device(array, self.device)


_live_models: weakref.WeakSet[CompiledModel] = weakref.WeakSet()


def _replace_locks() -> None:
    """A forked child lacks the threads that held the locks, and would wait for them for ever."""
    for model in _live_models:
        model._make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)


def _only_part(graph: LoadedGraph) -> tuple[LoadedPart, pu.Compiled]:
    parts = [(step, step.compiled) for step in graph.steps if isinstance(step, LoadedPart) and step.compiled]
    if len(parts) != 1:
        raise pu.UnsupportedError(f"The model has {len(parts)} Vulkan parts, not one. Use .programs or .parts.")
    return parts[0]


def _on_device(array: Any, device: pu.Device) -> Any:
    if type(array) is DeviceArray:
        return array
    return device.array(to_numpy(array) if isinstance(array, torch.Tensor) else array)
