"""Checks a call's arguments against what a model was exported for, and finds its dynamic sizes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]
import torch
from pumice import DeviceArray
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .importer.graph import Symbolic, Value
from .importer.guards import size_guards
from .importer.symbols import evaluate
from .importer.tensors import element_type, to_numpy

_ARRAYS = (torch.Tensor, DeviceArray, np.ndarray)


class Interface:
    def __init__(self, exported: ExportedProgram, inputs: list[Any], products: Collection[Any] = ()) -> None:
        self._inputs, self._products = inputs, products
        self._in_spec, self._out_spec = exported.call_spec
        positional, keywords = self._in_spec.child(0), self._in_spec.child(1)
        self._keywords = list(keywords.context)
        is_flat = not self._keywords and positional == pytree.tree_structure((0,) * positional.num_children)
        self._flat_arity = positional.num_children if is_flat else -1
        self._is_single = self._out_spec.is_leaf()
        self._ranges = exported.range_constraints
        self._guards = size_guards(exported, inputs)
        self._checked = lru_cache(maxsize=1024)(self._check)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        if len(args) == self._flat_arity and not kwargs:
            return args
        if set(kwargs) == set(self._keywords):
            flat, spec = pytree.tree_flatten((args, {name: kwargs[name] for name in self._keywords}))
            if spec == self._in_spec:
                return flat
        wanted_args, wanted_kwargs = pytree.tree_unflatten(self._inputs, self._in_spec)
        wanted = ", ".join([*map(repr, wanted_args), *[f"{name}={each!r}" for name, each in wanted_kwargs.items()]])
        raise pu.ArgumentError(f"The model was exported for the arguments ({wanted}). Pass them in that arrangement.")

    def unflatten(self, outputs: list[Any]) -> Any:
        return outputs[0] if self._is_single else pytree.tree_unflatten(outputs, self._out_spec)

    def sizes(self, flat: Sequence[Any]) -> dict[Any, Any]:
        """The value of each symbol. The result is shared between calls."""
        return self._checked(tuple(map(_summary, flat)))

    def _check(self, given: tuple[tuple[Any, Any], ...]) -> dict[Any, Any]:
        sizes: dict[Any, Any] = {}
        dynamic: list[tuple[str, Symbolic, Any]] = []
        for position, (wanted, (kind, found)) in enumerate(zip(self._inputs, given)):
            if isinstance(wanted, Value):
                _check_tensor(wanted, kind, found)
                axes = enumerate(zip(wanted.shape, found))
                dynamic += [(f"Axis {a} of '{wanted.name}'", w, n) for a, (w, n) in axes if isinstance(w, Symbolic)]
            elif isinstance(wanted, Symbolic) and kind in (int, float):
                dynamic.append((f"Argument {position}", wanted, found))
            elif (kind, found) != _literal(wanted):
                raise pu.ArgumentError(
                    f"Argument {position} is {found!r:.60}, but the model was exported for {wanted!r}. Pass that."
                )
        for subject, wanted, found in sorted(dynamic, key=lambda entry: not entry[1].expr.is_Symbol):
            bind_size(wanted, found, sizes)
            if wanted.expr.free_symbols - sizes.keys() or evaluate(wanted.expr, sizes) != found:
                raise pu.ArgumentError(f"{subject} is {found}, but must be {wanted}, given {sizes}. Make them agree.")
            limits = self._ranges.get(wanted.expr)
            # Export writes a lower limit of 2 where none was asked for.
            if limits is not None and (found > limits.upper or found < limits.lower > 2):
                raise pu.ArgumentError(
                    f"{subject} is {found}, but the model was exported for {limits.lower} to {limits.upper}. "
                    "Export it with a wider range."
                )
        for guard in self._guards:
            if all(sizes.get(symbol, 0) > 1 for symbol in guard.free_symbols) and not evaluate(guard, sizes):
                raise pu.ArgumentError(
                    f"The model was traced assuming {guard}, but {sizes}. Export it for these sizes."
                )
        for product in self._products:
            if product.free_symbols <= sizes.keys() and abs(evaluate(product, sizes)) > pu.i32.max:
                raise pu.ArgumentError(
                    f"The model computes {product}, which overflows 32 bits for {sizes}. Export it for these sizes."
                )
        return sizes


def _summary(argument: Any) -> tuple[Any, Any]:
    if not isinstance(argument, _ARRAYS):
        return _literal(argument)
    if getattr(argument, "is_meta", False):
        raise pu.ArgumentError("An argument is on the meta device, with no values. Pass a tensor on the CPU.")
    return argument.dtype, argument.shape


def _literal(argument: Any) -> tuple[type, Any]:
    return type(argument), argument if isinstance(argument, int | float | str | None) else type(argument).__name__


def _check_tensor(wanted: Value, dtype: Any, shape: Any) -> None:
    if not isinstance(dtype, torch.dtype | np.dtype):
        raise pu.ArgumentError(f"Argument '{wanted.name}' is a {dtype.__name__}. Pass a tensor: {wanted}.")
    is_right_type = dtype == (element_type(wanted.dtype).numpy if isinstance(dtype, np.dtype) else wanted.dtype)
    fits = len(shape) == len(wanted.shape) and all(
        isinstance(w, Symbolic) or w == n for w, n in zip(wanted.shape, shape)
    )
    if not is_right_type or not fits:
        fix = "Convert it." if fits else "Pass that shape, or compile with dynamic_shapes."
        found = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
        raise pu.ArgumentError(f"Argument '{wanted.name}' is {found}, but the model was exported for {wanted}. {fix}")


def require_apart(written: Value, inputs: Sequence[Any], flat: Sequence[Any]) -> None:
    """Writes are made after the call, so no other argument would see them as it does in PyTorch."""
    arrays = {
        wanted: to_numpy(given) if isinstance(given, torch.Tensor) and given.is_cpu else given
        for wanted, given in zip(inputs, flat)
        if isinstance(wanted, Value) and getattr(given, "layout", torch.strided) is torch.strided
    }
    target = arrays.pop(written, None)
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
