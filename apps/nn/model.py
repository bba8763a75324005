"""A compiled model, called like the module that it came from."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import pumice as pu
import torch
from pumice import DeviceArray

from .calling import Interface, bind_size, require_apart
from .importer.graph import Graph, Operation, Symbolic, Value, leaves, plain
from .importer.symbols import evaluate
from .importer.tensors import to_numpy, to_torch
from .importer.translate import Fallback, Part


class BadIndexError(pu.ArgumentError, IndexError):
    """Data that a model was given failed a check, as an index beyond its table does."""


class LoadedPart:
    """A Part with what runs it. Without a device, that is the interpreter."""

    def __init__(self, part: Part, compiled: pu.Compiled | None) -> None:
        self.inputs, self.outputs, self.checks, self.compiled = part.inputs, part.outputs, part.checks, compiled
        self.run: Callable[..., Any] = compiled or partial(pu.interpret, part.pipeline)
        # Sizes that no input's shape gives are passed by keyword.
        extents = [extent for value in part.inputs for extent in value.shape if isinstance(extent, Symbolic)]
        self.size_names = set(part.pipeline.sizes) - {str(extent) for extent in extents}
        if compiled:
            self.size_names = {size.name for size in compiled.program.sizes if size.source is None}


class CompiledModel:
    """Call it as you would the module. Tensors give tensors; device arrays give device arrays, without waiting."""

    def __init__(
        self, interface: Interface, graph: Graph, steps: Sequence[LoadedPart | Fallback], device: pu.Device | None
    ) -> None:
        self.device = device
        self._interface, self._steps = interface, steps
        self._inputs, self._outputs, self._updates = graph.inputs, graph.outputs, graph.updates
        self._repeated = {n for n, each in enumerate(graph.outputs) if each in (*graph.inputs, *graph.outputs[:n])}
        self._initial_state = graph.state
        self._lock = threading.Lock() if graph.state else nullcontext()
        self._state: dict[Value, Any] = {}
        self.reset()

    @property
    def parts(self) -> list[pu.Compiled]:
        """The compiled pipelines, in the order in which they run."""
        return [step.compiled for step in self._steps if isinstance(step, LoadedPart) and step.compiled]

    @property
    def programs(self) -> list[pu.Program]:
        return [part.program for part in self.parts]

    @property
    def program(self) -> pu.Program:
        return self._only_part().program

    def _only_part(self) -> pu.Compiled:
        if len(parts := self.parts) != 1:
            raise pu.UnsupportedError(f"The model has {len(parts)} Vulkan parts, not one. Use .programs or .parts.")
        return parts[0]

    @property
    def fallbacks(self) -> list[str]:
        """The operators that PyTorch runs on the CPU."""
        operations = [step.operation for step in self._steps if isinstance(step, Fallback) and step.reason]
        return list(dict.fromkeys(operation.label for operation in operations))

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Copies of the buffers that calls change. The original module's are left alone."""
        return {name: _as_torch(self._state[value]).clone() for value, (name, _) in self._initial_state.items()}

    def reset(self) -> None:
        """Gives those buffers the values that they had when the model was compiled."""
        self._state = {value: self._kept(start) for value, (_, start) in self._initial_state.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._interface.unflatten(self.call_flat(self._interface.flatten(args, kwargs)))

    def accepts(self, flat: Sequence[Any]) -> bool:
        """Whether `call_flat` takes arguments of these types and shapes."""
        try:
            self._interface.sizes(flat)
        except pu.ArgumentError:
            return False
        return True

    def call_flat(self, flat: Sequence[Any]) -> list[Any]:
        """A call whose arguments and results are flat lists, whatever their nesting in the model."""
        on_device = DeviceArray in map(type, flat)
        with self._lock:
            values, sizes, flags = self._run(flat, len(self._steps))
            if not on_device:
                _raise_failures(flags)
            outputs = [self._result(position, values, sizes, on_device) for position in range(len(self._outputs))]
            if self._updates:
                self._commit(values)
        if on_device and flags:
            outputs = [
                each.checked(partial(_raise_failures, flags)) if type(each) is DeviceArray else each for each in outputs
            ]
        return outputs

    def profile(self, *args: Any, **kwargs: Any) -> Any:
        """Times each kernel of a model that has one Vulkan part."""
        return self._with_arguments(self._only_part().profile, args, kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """The report on a model that has one Vulkan part. Given a call's arguments, it has each kernel's time."""
        explain = self._only_part().explain
        return self._with_arguments(explain, args, kwargs) if args or kwargs else explain()

    def _with_arguments(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        position, part = next((i, step) for i, step in enumerate(self._steps) if isinstance(step, LoadedPart))
        values, sizes, _ = self._run(self._interface.flatten(args, kwargs), position)
        arrays, keywords = _arguments(part, values, sizes)
        return method(*arrays, **keywords)

    def _run(self, flat: Sequence[Any], stop: int) -> tuple[dict[Any, Any], dict[Any, Any], list[tuple[Any, str]]]:
        sizes = self._interface.sizes(flat)
        values = dict(zip(self._inputs, flat)) | self._state
        for written in self._updates.keys() - self._state.keys() if self._updates else ():
            require_apart(written, self._inputs, flat)
        flags: list[tuple[Any, str]] = []
        for step in self._steps[:stop]:
            if isinstance(step, LoadedPart):
                arrays, keywords = _arguments(step, values, sizes)
                results = step.run(*arrays, **keywords)
                values.update(zip(step.outputs, results))
                flags += zip(results[len(step.outputs) :], step.checks)
            else:
                sizes = run_in_pytorch(step.operation, values, sizes)
        return values, sizes, flags

    def _result(self, position: int, values: dict[Any, Any], sizes: dict[Any, Any], on_device: bool) -> Any:
        """The importer drops copies, so a result that could share its elements with anything else is copied here."""
        output = self._outputs[position]
        if not isinstance(output, Value):
            return evaluate(output.expr, sizes) if isinstance(output, Symbolic) else output
        found = values[output] if output.constant is None else output.constant
        if on_device:
            is_overwritten = output in self._updates and output not in self._state
            return self._on_device(_as_torch(found).clone() if is_overwritten else found)
        is_shared = isinstance(found, torch.Tensor) or position in self._repeated
        return _as_torch(found).detach().cpu().clone() if is_shared else _as_torch(found)

    def _commit(self, values: dict[Any, Any]) -> None:
        updated = {old: values[new] if new.constant is None else new.constant for old, new in self._updates.items()}
        for old, new in updated.items():
            if old in self._state:
                is_borrowed = any(new is values[each] for each in self._inputs)
                self._state[old] = self._kept(_as_torch(new) if is_borrowed else new)
        # Every new value is read before any is written, since one may be another input as it was.
        copies = [(values[old], _as_torch(new).clone()) for old, new in updated.items() if old not in self._state]
        for argument, new in copies:
            if isinstance(argument, DeviceArray):
                argument.copy_from(to_numpy(new))
            else:
                _as_torch(argument).detach().copy_(new)

    def _kept(self, array: Any) -> Any:
        return _as_torch(array).clone() if self.device is None else self._on_device(array)

    def _on_device(self, array: Any) -> Any:
        if type(array) is DeviceArray or self.device is None:
            return array
        return self.device.array(to_numpy(array) if isinstance(array, torch.Tensor) else array)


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

    def resolve(leaf: Value | Symbolic) -> Any:
        if isinstance(leaf, Symbolic):
            return evaluate(leaf.expr, sizes)
        return _dense(_as_torch(values[leaf]).cpu() if leaf.constant is None else leaf.constant)

    with torch.no_grad():
        results = operation.call(resolve)
    found = dict(sizes)
    for wanted, result in zip(leaves(operation.result), leaves(results)):
        values[wanted] = result
        for number, actual in zip(wanted.shape, result.shape) if isinstance(wanted, Value) else [(wanted, result)]:
            if isinstance(number, Symbolic):
                bind_size(number, actual, found)
        example = wanted.example if isinstance(wanted, Value) else None
        offset = plain(example.storage_offset()) if example is not None and example.layout is torch.strided else 0
        if isinstance(offset, Symbolic):  # the data may decide where a view starts, too
            bind_size(offset, result.storage_offset(), found)
    return found


def _raise_failures(flags: list[tuple[Any, str]]) -> None:
    for flag, message in flags:
        if np.asarray(flag) > 0:
            raise BadIndexError(message)
