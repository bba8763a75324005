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

import numpy as np
import pumice as pu
import torch
from pumice import DeviceArray

from .calling import GuardError, Interface, bind_size, require_apart
from .importer.graph import ModelGraph, Operation, Symbolic, TensorValue, leaves
from .importer.pytorch.modes import plain_inference
from .importer.pytorch.operations import call, plain
from .importer.pytorch.tensors import tensor_of, to_numpy, to_torch
from .importer.symbols import evaluate
from .importer.translate import Fallback, Part
from .ops.elimination import BAD_MATRIX
from .step_limits import StepLimits

_KEPT_VARIANTS = 32


class BadIndexError(pu.CheckError, IndexError):
    """The data that a model was given failed a check, such as an index that lies beyond its table."""


class BadMatrixError(pu.CheckError, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix that a model factorises is singular, or is not positive-definite."""


def _check_error(message: str) -> pu.CheckError:
    """An error that is also of the type which PyTorch raises for the same data."""
    return (BadMatrixError if BAD_MATRIX in message else BadIndexError)(message)


class LoadedPart:
    """A Part and the function that runs it: its compiled pipeline, or the interpreter if there is no device."""

    def __init__(self, part: Part, compiled: pu.Compiled | None) -> None:
        self.inputs, self.outputs, self.checks, self.compiled = part.inputs, part.outputs, part.checks, compiled
        self.run: Callable[..., Any] = compiled or partial(pu.interpret, part.pipeline)
        self.in_place = part.in_place
        self.limits = StepLimits(part.loop_flags)
        if part.loop_flags:
            self.run = partial(self.limits.run, self.run)
        # Sizes that no input's shape gives are passed by keyword.
        extents = [extent for value in part.inputs for extent in value.shape if isinstance(extent, Symbolic)]
        self.size_names = set(part.pipeline.sizes) - {str(extent) for extent in extents}
        if compiled:
            self.size_names = {size.name for size in compiled.program.sizes if size.source is None}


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
        self, flat: Sequence[Any], sizes: dict[Any, Any], buffers: dict[str, Any], stop: int | None = None
    ) -> tuple[dict[Any, Any], dict[Any, Any], list[tuple[Any, str]]]:
        """Returns every value that a step gave, the sizes with those that the data decided, and the checks' flags."""
        values = dict(zip(self.inputs, flat))
        for value, name in self.buffer_names.items():
            values[value] = buffers[name]
        for written in self.written_arguments:
            require_apart(written, self.inputs, flat)
        flags: list[tuple[Any, str]] = []
        for step in self.steps[:stop]:
            if isinstance(step, LoadedPart):
                # An array on the host is written to only once the call has succeeded, so the part gets a copy.
                on_host = [old for old in step.inputs if old in step.in_place and type(values[old]) is not DeviceArray]
                copies = {old: np.array(to_numpy(_as_torch(values[old])), order="C") for old in on_host}
                results = self._run_part(step, values | copies if copies else values, sizes)
                values.update({self.updates[old]: copy for old, copy in copies.items()})
                values.update(zip(step.outputs, results))
                flags += zip(results[len(step.outputs) :], step.checks)
            else:
                sizes = run_in_pytorch(step.operation, values, sizes)
        return values, sizes, flags

    def _run_part(self, part: LoadedPart, values: dict[Any, Any], sizes: dict[Any, Any]) -> Any:
        arrays, keywords = _arguments(part, values, sizes)
        try:
            return part.run(*arrays, **keywords) or ()
        except pu.CheckError as failure:
            raise _check_error(self.interface.names.spell(str(failure))) from None

    def raise_failures(self, flags: list[tuple[Any, str]]) -> None:
        for flag, message in flags:
            if np.asarray(flag) > 0:
                raise _check_error(self.interface.names.spell(message))

    def result(self, position: int, values: dict[Any, Any], sizes: dict[Any, Any], device: pu.Device | None) -> Any:
        """An output on `device`, or else as a tensor.

        The importer drops copies, so a result that could share its elements with anything else is copied here.
        """
        output = self.outputs[position]
        if not isinstance(output, TensorValue):
            return evaluate(output.expr, sizes) if isinstance(output, Symbolic) else output
        found = values[output] if output.constant is None else tensor_of(output.constant)
        if device is not None:
            return _on_device(_as_torch(found).clone() if output in self.written_arguments else found, device)
        is_shared = isinstance(found, torch.Tensor) or position in self._repeated
        return _as_torch(found).detach().cpu().clone() if is_shared else _as_torch(found)


class CompiledModel:
    """Call it as you would the module. Tensors give tensors; device arrays give device arrays, without waiting.

    A call that the model's graph is not valid for goes to a variant: another trace, compiled on first use.
    """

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
        return {name: _as_torch(array).clone() for name, array in self._buffers.items()}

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
        values, sizes, _ = graph.run(flat, sizes, self._buffers, graph.steps.index(part))
        arrays, keywords = _arguments(part, values, sizes)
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
        with self._buffers_lock:
            values, sizes, flags = graph.run(flat, sizes, self._buffers)
            if home is None:
                graph.raise_failures(flags)
            outputs = [graph.result(position, values, sizes, home) for position in range(len(graph.outputs))]
            if graph.updates:
                self._commit(graph, values)
        if home is not None and flags:
            check = partial(graph.raise_failures, flags)
            outputs = [each.checked(check) if type(each) is DeviceArray else each for each in outputs]
        return outputs

    def _commit(self, graph: LoadedGraph, values: dict[Any, Any]) -> None:
        """Gives the buffers and the arguments that the model writes to their new values."""
        updated = {
            old: values[new] if new.constant is None else tensor_of(new.constant)
            for old, new in graph.updates.items()
            if old not in graph.in_place or type(values[old]) is not DeviceArray
        }
        for old, new in updated.items():
            if old in graph.buffer_names:
                is_borrowed = any(new is values[each] for each in graph.inputs)
                self._buffers[graph.buffer_names[old]] = self._kept(_as_torch(new) if is_borrowed else new)
        # Every new value is read before any is written, since one may be another argument as it was.
        copies = [(values[old], _as_torch(updated[old]).clone()) for old in graph.written_arguments if old in updated]
        for argument, new in copies:
            if isinstance(argument, DeviceArray):
                argument.copy_from(to_numpy(new))
            else:
                _as_torch(argument).detach().copy_(new)

    def _kept(self, array: Any) -> Any:
        return _as_torch(array).clone() if self.device is None else _on_device(array, self.device)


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


def _arguments(part: LoadedPart, values: dict[Any, Any], sizes: dict[Any, Any]) -> tuple[list[Any], dict[str, int]]:
    arrays = [to_numpy(a) if isinstance(a := values[value], torch.Tensor) else a for value in part.inputs]
    return arrays, {s.name: size for s, size in sizes.items() if s.name in part.size_names} if part.size_names else {}


def _as_torch(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else to_torch(np.asarray(array))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Some operators need the layout that a `contiguous` or `clone` gave, and the importer drops those."""
    if tensor.layout is not torch.strided or (tensor.is_contiguous() and not tensor.storage_offset()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def run_in_pytorch(operation: Operation, values: dict[Any, Any], sizes: dict[Any, Any]) -> dict[Any, Any]:
    """Adds the results to `values`, and returns `sizes` with those that the data decided."""

    def resolve(leaf: TensorValue | Symbolic) -> Any:
        if isinstance(leaf, Symbolic):
            return evaluate(leaf.expr, sizes)
        return _dense(_as_torch(values[leaf]).cpu() if leaf.constant is None else tensor_of(leaf.constant))

    with plain_inference():
        results = call(operation, resolve)
    found = dict(sizes)
    for wanted, result in zip(leaves(operation.result), leaves(results)):
        values[wanted] = result
        for number, actual in (
            zip(wanted.shape, result.shape) if isinstance(wanted, TensorValue) else [(wanted, result)]
        ):
            if isinstance(number, Symbolic):
                bind_size(number, actual, found)
        example = wanted.example if isinstance(wanted, TensorValue) else None
        offset = plain(example.storage_offset()) if example is not None and example.layout is torch.strided else 0
        if isinstance(offset, Symbolic):  # the data may decide where a view starts, too
            bind_size(offset, result.storage_offset(), found)
    return found
