"""Runs the steps of a translated graph: its pipelines, and the operators that are left to PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pumice as pu
import torch
from pumice import DeviceArray

from .calling import bind_size
from .importer.graph import ModelGraph, Operation, Symbolic, TensorValue, leaves
from .importer.pytorch.modes import plain_inference
from .importer.pytorch.operations import call, plain
from .importer.pytorch.tensors import tensor_of, to_numpy, to_torch
from .importer.symbols import evaluate
from .importer.translate import Fallback, Part
from .long_loops import LongLoops, Sizes
from .step_limits import StepLimits

# Parts that may still be running, each with the function that waits for it and raises its error.
DeferredChecks: TypeAlias = list[tuple["LoadedPart", Callable[[], None]]]


class BadIndexError(pu.CheckError, IndexError):
    """The data that a model was given failed a check, such as an index that lies beyond its table."""


class BadMatrixError(pu.CheckError, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix that a model factorises is singular, or is not positive-definite."""


# Each is also of the type that PyTorch raises for the same data.
_ERRORS = {"index": BadIndexError, "matrix": BadMatrixError}


class LoadedPart:
    """A Part and the function that runs it: its compiled pipeline, or the interpreter if there is no device."""

    def __init__(self, part: Part, compiled: pu.Compiled | None, long_loops: LongLoops | None = None) -> None:
        self.inputs, self.outputs, self.in_place, self.compiled = part.inputs, part.outputs, part.in_place, compiled
        self.limits, self._long_loops, self._check_kinds = StepLimits(part.loop_flags), long_loops, part.check_kinds
        self._call: Callable[..., Any] = compiled or partial(pu.interpret, part.pipeline)
        # Sizes that no input's shape gives are passed by keyword.
        extents = [extent for value in part.inputs for extent in value.shape if isinstance(extent, Symbolic)]
        self._size_names = set(part.pipeline.sizes) - {str(extent) for extent in extents}
        if compiled:
            self._size_names = {size.name for size in compiled.program.sizes if size.source is None}
        self._deferring = compiled.defer_checks if compiled and compiled.program.traps else None

    def arguments(self, values: dict[Any, Any], sizes: Sizes) -> tuple[list[Any], dict[str, int]]:
        names = self._size_names
        return _arrays(self.inputs, values), {s.name: n for s, n in sizes.items() if s.name in names} if names else {}

    def run(self, values: dict[Any, Any], sizes: Sizes, deferred: DeferredChecks | None) -> Sequence[Any]:
        """Returns its outputs. Given `deferred`, it adds its checks to that, and doesn't wait for them."""
        arrays, keywords = self.arguments(values, sizes)
        if (loops := self._long_loops) is None:
            return self._attempt(arrays, deferred, keywords)
        count, fits = len(deferred or ()), partial(loops.fit_one_run, sizes)
        results = self.limits.run_if_short(lambda **limits: self._attempt(arrays, deferred, keywords | limits), fits)
        if results is not None:
            return results
        del (deferred or [])[count:]
        return loops.run(_arrays(loops.inputs, values), sizes)

    def _attempt(self, arrays: list[Any], deferred: DeferredChecks | None, sizes: dict[str, int]) -> Sequence[Any]:
        if deferred is not None and self._deferring is not None:
            results, check = self._deferring(*arrays, **sizes)
            deferred.append((self, check))
            return results or ()
        try:
            return self._call(*arrays, **sizes) or ()
        except pu.CheckError as failure:
            raise self.with_its_type(failure) from None

    def with_its_type(self, failure: pu.CheckError) -> pu.CheckError:
        return _ERRORS[self._check_kinds.get(str(failure), "index")](str(failure))


def run_checks(deferred: DeferredChecks) -> None:
    for part, check in deferred:
        try:
            check()
        except pu.CheckError as failure:
            raise part.with_its_type(failure) from None


def run_steps(
    steps: Sequence[LoadedPart | Fallback],
    values: dict[Any, Any],
    sizes: Sizes,
    updates: dict[TensorValue, TensorValue],
    deferred: DeferredChecks | None = None,
) -> Sizes:
    """Adds every value that a step gives to `values`, and returns `sizes` with those that the data decided."""
    for step in steps:
        if isinstance(step, Fallback):
            # It waits for the device anyway, and must not be given the results of a call that has failed.
            if deferred and step.operation.inputs:
                run_checks(deferred)
            sizes = run_in_pytorch(step.operation, values, sizes)
            continue
        copies = _copies_to_update(step, values) if step.in_place else {}
        values.update(zip(step.outputs, step.run(values | copies if copies else values, sizes, deferred)))
        for old, copy in copies.items():
            values[updates[old]] = copy
    return sizes


def _copies_to_update(part: LoadedPart, values: dict[Any, Any]) -> dict[TensorValue, Any]:
    """An array on the host is written to only once the call has succeeded, so the part gets a copy of it."""
    on_host = [old for old in part.in_place if old in values and type(values[old]) is not DeviceArray]
    return {old: np.array(to_numpy(as_torch(values[old])), order="C") for old in on_host}


def run_graph(
    graph: ModelGraph, steps: Sequence[LoadedPart | Fallback], arrays: Sequence[Any], sizes: Sizes
) -> list[Any]:
    """Runs a graph that only gives tensors, from NumPy arrays to NumPy arrays."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    run_steps(steps, values, sizes, {})
    return [values[each] if each.array is None else each.array for each in graph.outputs]


def _arrays(wanted: Sequence[TensorValue], values: dict[Any, Any]) -> list[Any]:
    return [to_numpy(array) if isinstance(array := values[each], torch.Tensor) else array for each in wanted]


def as_torch(array: Any) -> torch.Tensor:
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
        return _dense(as_torch(values[leaf]).cpu() if leaf.constant is None else tensor_of(leaf.constant))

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
