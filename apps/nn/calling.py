"""Checks a call's arguments against what a model was exported for, and finds its dynamic sizes."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]
import torch
from pumice import DeviceArray
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .importer.graph import ModelGraph, Symbolic, TensorValue, language_type
from .importer.pytorch.exporting import argument_names, observations
from .importer.pytorch.guards import SizeNames
from .importer.pytorch.operations import plain
from .importer.pytorch.tensors import to_numpy, torch_type
from .importer.symbols import evaluate, holds

_ARRAYS = (torch.Tensor, DeviceArray, np.ndarray)
_REMEMBERED_CALLS = 1024
_RELAYOUT = "Lay it out as the example was, or export the model for this layout."
_UNBOUNDED_DIMS = torch.export.Dim.AUTO, torch.export.Dim.DYNAMIC


class GuardError(pu.ArgumentError):
    """The arguments may well suit the model, but the graph that was traced from it is not valid for them."""

    def __init__(self, cause: str, fix: str = "Export it for these sizes, or pass the module to nn.compile.") -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix

    def __reduce__(self) -> Any:
        return GuardError, (self.cause, self.fix)


class Interface:
    """How a graph is called: the nesting of its arguments and results, and the conditions on its arguments."""

    def __init__(self, exported: ExportedProgram, graph: ModelGraph) -> None:
        graph.guards.finish(graph.inputs)
        self._inputs, self._guards = graph.inputs, graph.guards
        self._argument_names = argument_names(exported)
        self.names = SizeNames(self._argument_names, graph.inputs)
        seen = observations(exported)
        # The user set no limits on these (position, axis) pairs, so whatever limits them comes from tracing.
        self._free_axes = {
            (position, axis)
            for position, dims in (seen.dynamic_axes if seen else {}).items()
            for axis, dim in dims.items()
            if dim in _UNBOUNDED_DIMS
        }
        self._layouts = [
            (n, each)
            for n, each in enumerate(graph.inputs)
            if isinstance(each, TensorValue) and each in graph.guards.fixed_layouts
        ]
        self._in_spec, self._out_spec = exported.call_spec
        positional, keywords = self._in_spec.child(0), self._in_spec.child(1)
        self._keywords = list(keywords.context)
        is_flat = not self._keywords and positional == pytree.tree_structure((0,) * positional.num_children)
        self._flat_arity = positional.num_children if is_flat else -1
        self._is_single = self._out_spec.is_leaf()
        self._ranges = exported.range_constraints
        self._verdicts: dict[Any, dict[Any, Any] | GuardError] = {}

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        if len(args) == self._flat_arity and not kwargs:
            return args
        if set(kwargs) == set(self._keywords):
            flat, spec = pytree.tree_flatten((args, {name: kwargs[name] for name in self._keywords}))
            if spec == self._in_spec:
                return flat
        wanted_args, wanted_kwargs = pytree.tree_unflatten(self._inputs, self._in_spec)
        wanted = ", ".join([*map(repr, wanted_args), *[f"{name}={each!r}" for name, each in wanted_kwargs.items()]])
        raise pu.ArgumentError(
            f"The model was exported for the arguments ({self.names.spell(wanted)}). Pass them in that arrangement."
        )

    def arrange(self, flat: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `flatten`."""
        args, kwargs = pytree.tree_unflatten(flat, self._in_spec)
        return args, kwargs

    def unflatten(self, outputs: list[Any]) -> Any:
        return outputs[0] if self._is_single else pytree.tree_unflatten(outputs, self._out_spec)

    def accepts(self, flat: Sequence[Any]) -> bool:
        try:
            self.sizes(flat)
        except pu.ArgumentError:
            return False
        return True

    def sizes(self, flat: Sequence[Any]) -> dict[Any, Any]:
        """Checks the arguments, and returns the value of each symbol. The result is shared between calls."""
        given = tuple(map(_summary, flat))
        verdict = self._verdicts.get(given)
        if verdict is None:
            if len(self._verdicts) >= _REMEMBERED_CALLS:
                self._verdicts.clear()
            try:
                verdict = self._check(given)
            except GuardError as error:
                verdict = copy.copy(error)  # The copy has no traceback, which would keep the arguments alive.
            self._verdicts[given] = verdict
        if isinstance(verdict, GuardError):
            raise copy.copy(verdict)
        for position, wanted in self._layouts:
            self._check_layout(position, wanted, flat[position], verdict)
        return verdict

    def _check(self, given: tuple[tuple[Any, Any], ...]) -> dict[Any, Any]:
        extents: list[tuple[str, bool, Any, Any]] = []  # its name, whether it is free, the traced and the actual size
        for position, (name, wanted, (kind, found)) in enumerate(zip(self._argument_names, self._inputs, given)):
            if isinstance(wanted, TensorValue):
                self._check_tensor(position, wanted, kind, found)
                for axis, pair in enumerate(zip(wanted.shape, found)):
                    extents.append((f"Axis {axis} of '{name}'", (position, axis) in self._free_axes, *pair))
            elif isinstance(wanted, Symbolic) and kind in (int, float):
                extents.append((f"Argument '{name}'", False, wanted, found))
            elif (kind, found) != _literal(wanted):
                raise pu.ArgumentError(
                    f"Argument '{name}' is {found!r:.60}, but the model was exported for "
                    f"{self.names.spell(repr(wanted))}. Pass that."
                )
        sizes: dict[Any, Any] = {}
        dynamic = [entry for entry in extents if isinstance(entry[2], Symbolic)]
        for _, _, wanted, found in sorted(dynamic, key=lambda entry: not entry[2].expr.is_Symbol):
            bind_size(wanted, found, sizes)
        # A limit that the user set is an error even if a variant could serve the call, so those come first.
        for subject, is_free, wanted, found in sorted(extents, key=lambda entry: entry[1]):
            self._check_extent(subject, is_free, wanted, found, sizes)
        self._check_guards(sizes)
        return sizes

    def _check_tensor(self, position: int, wanted: TensorValue, dtype: Any, shape: Any) -> None:
        name, traced = self._argument_names[position], self.names.spell(repr(wanted))
        if not isinstance(dtype, torch.dtype | np.dtype):
            raise pu.ArgumentError(f"Argument '{name}' is a {dtype.__name__}. Pass a tensor: {traced}.")
        is_right_type = dtype == (
            language_type(wanted.dtype).numpy if isinstance(dtype, np.dtype) else torch_type(wanted.dtype)
        )
        wrong_axes = [
            axis
            for axis, (extent, found) in enumerate(zip(wanted.shape, shape))
            if not isinstance(extent, Symbolic) and extent != found and (position, axis) not in self._free_axes
        ]
        if len(shape) != len(wanted.shape):
            fix = "Pass that shape, or compile with dynamic_shapes."
        elif wrong_axes:
            fix = f"Pass that size on axis {wrong_axes[0]}, or compile with dynamic_shapes."
        elif not is_right_type:
            fix = "Convert it."
        else:
            return
        found = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
        raise pu.ArgumentError(f"Argument '{name}' is {found}, but the model was exported for {traced}. {fix}")

    def _check_extent(self, subject: str, is_free: bool, wanted: Any, found: Any, sizes: dict[Any, Any]) -> None:
        if not isinstance(wanted, Symbolic):
            if wanted != found:
                raise GuardError(f"{subject} is {found}, but tracing fixed it at {wanted}")
            return
        expr = wanted.expr
        if not expr.free_symbols <= sizes.keys():
            cause = f"{subject} is {found}, but must have the form {re.sub(r'[a-z]+[0-9]+', 'n', str(expr))}"
        elif (needed := evaluate(expr, sizes)) != found:
            cause = f"{subject} is {found}, but must be {self.names.as_python(expr)}, which is {needed}"
        else:
            limits = self._ranges.get(expr)
            # Export writes a lower limit of 2 where none was asked for.
            if not is_free and limits is not None and (found > limits.upper or found < limits.lower > 2):
                span = f"{limits.lower} to {limits.upper}" if limits.upper.is_Integer else f"{limits.lower} or more"
                error = f"{subject} is {found}, but the model was exported for {span}"
                if subject.startswith("Argument"):
                    raise GuardError(error)
                raise pu.ArgumentError(f"{error}. Export it with a wider range.")
            return
        raise GuardError(cause, "Make them agree.") if is_free else pu.ArgumentError(f"{cause}. Make them agree.")

    def _check_guards(self, sizes: dict[Any, Any]) -> None:
        for guard in self._guards.required:
            if guard.free_symbols <= sizes.keys() and not holds(guard, sizes):
                actual = self.names.state(guard.free_symbols, sizes)
                raise GuardError(f"{actual}, but the model was traced assuming {self.names.as_python(guard)}")
        incidental = [guard for guard in self._guards.incidental if guard.free_symbols <= sizes.keys()]
        if all(size >= 2 for size in sizes.values()) and all(holds(guard, sizes) for guard in incidental):
            return
        if failure := self._guards.shape_checks.first_failure(sizes):
            problem, symbols = failure
            raise GuardError(f"{self.names.state(symbols, sizes)}, and {problem}")

    def _check_layout(self, position: int, wanted: TensorValue, given: Any, sizes: dict[Any, Any]) -> None:
        def actual(traced: Any) -> Any:
            number = plain(traced)
            if not isinstance(number, Symbolic):
                return number
            return evaluate(number.expr, sizes) if number.expr.free_symbols <= sizes.keys() else traced.node.hint

        example = wanted.example
        if example is None or example.layout is not torch.strided or 0 in given.shape:
            return
        strides, offset = memory_layout(given)
        subject, fix = f"The model's result depends on how '{self._argument_names[position]}' lies in memory", _RELAYOUT
        for axis, (extent, stride, traced) in enumerate(zip(given.shape, strides, example.stride())):
            if extent > 1 and stride != actual(traced):
                raise GuardError(f"{subject}, and axis {axis} has a stride of {stride}, not {actual(traced)}", fix)
        if self._guards.fixes_offsets and offset != actual(example.storage_offset()):
            raise GuardError(f"{subject}, and it starts {offset} elements into its storage", fix)


def memory_layout(array: Any) -> tuple[tuple[int, ...], int]:
    """An argument's strides and its offset into its storage, in elements."""
    if isinstance(array, torch.Tensor):
        return array.stride(), int(array.storage_offset())
    if isinstance(array, np.ndarray) and min(array.strides, default=0) >= 0:
        return tuple(stride // array.itemsize for stride in array.strides), 0
    return torch.empty(array.shape, device="meta").stride(), 0


def _summary(argument: Any) -> tuple[Any, Any]:
    if not isinstance(argument, _ARRAYS):
        return _literal(argument)
    if getattr(argument, "is_meta", False):
        raise pu.ArgumentError("An argument is on the meta device, with no values. Pass a tensor on the CPU.")
    return argument.dtype, argument.shape


def _literal(argument: Any) -> tuple[type, Any]:
    return type(argument), argument if isinstance(argument, int | float | str | None) else type(argument).__name__


def require_apart(written: TensorValue, inputs: Sequence[Any], flat: Sequence[Any]) -> None:
    """Refuses a written argument that overlaps another, or itself. We write after the call, too late for an alias."""
    arrays = {
        wanted: to_numpy(given) if isinstance(given, torch.Tensor) and given.is_cpu else given
        for wanted, given in zip(inputs, flat)
        if isinstance(wanted, TensorValue) and getattr(given, "layout", torch.strided) is torch.strided
    }
    target = arrays.pop(written, None)
    axes = zip(target.shape, target.strides) if isinstance(target, np.ndarray) and target.size else ()
    if any(extent > 1 and stride == 0 for extent, stride in axes):
        raise pu.ArgumentError(
            f"The model writes to '{written.name}', which is expanded, so that it repeats its elements. Pass a clone."
        )
    for wanted, other in arrays.items():
        are_on_host = isinstance(target, np.ndarray) and isinstance(other, np.ndarray)
        if np.shares_memory(target, other) if are_on_host else target is other:
            raise pu.ArgumentError(
                f"The model writes to '{written.name}', which shares its elements with '{wanted.name}'. Pass a clone."
            )


def bind_size(wanted: Symbolic, found: Any, sizes: dict[Any, Any]) -> None:
    """Solves for the one symbol of `wanted` that has no value yet, if there is one."""
    unknown = wanted.expr.free_symbols - sizes.keys()
    if wanted.expr.is_Symbol:
        sizes.setdefault(wanted.expr, found)
    elif len(unknown) == 1 and isinstance(found, int):
        (symbol,) = unknown
        if isinstance(found, bool):  # a traced bool is the test that an integer is 1
            sizes[symbol] = int(found)
            return
        solutions = [each for each in sympy.solve(wanted.expr.subs(sizes) - found, symbol) if each.is_Integer]
        if solutions:
            sizes[symbol] = int(solutions[0])
