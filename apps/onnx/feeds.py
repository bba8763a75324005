"""A model's inputs and outputs as it declares them, and the checks on what a call feeds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import pumice as pu
from pumice import DeviceArray

from ..nn.importer.graph import TensorValue, describe
from .builder import identifier, new_value
from .sizes import Number, SizeFacts
from .tensors import ELEMENT_TYPES, type_label


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. `type` is such as "tensor(float)", and an axis is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(declared: onnx.ValueInfoProto) -> NodeArg:
        return NodeArg(declared.name, _type_text(declared.type), declared_shape(declared.type) or [])


def _type_text(declared: onnx.TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"seq({_type_text(declared.sequence_type.elem_type)})"
    if declared.HasField("optional_type"):
        return f"optional({_type_text(declared.optional_type.elem_type)})"
    return f"tensor({type_label(declared.tensor_type.elem_type)})"


def declared_shape(declared: onnx.TypeProto) -> list[int | str | None] | None:
    """None if not even the rank is declared. Exporters write -1 or "?" for a size that has no name."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in declared.tensor_type.shape.dim
    ]


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """An input that has an initializer needn't be fed."""
    stored = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    return [each for each in graph.input if each.name not in stored]


class FeedChecker:
    """It reads the declarations once, since a call of a small model takes less time than walking them would."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._checks = {each.name: _check_for(each.name, each.type) for each in graph.input}
        self._required = [each.name for each in required_inputs(graph) if not each.type.HasField("optional_type")]
        self._absent = {each.name: None for each in required_inputs(graph) if each.name not in self._required}

    def checked(self, feeds: Any) -> dict[str, Any]:
        """For each input that has no initializer, or that is fed: an array, a list of them, or None."""
        if not isinstance(feeds, dict | Mapping):
            raise pu.ArgumentError(f"The feeds are a {type(feeds).__name__}. Give a dict from input names to arrays.")
        if unknown := [name for name in feeds if name not in self._checks]:
            raise pu.ArgumentError(f"The model has no input {unknown[0]!r}. Its inputs are {self._required}.")
        if missing := [name for name in self._required if name not in feeds]:
            raise pu.ArgumentError(f"The feeds lack {', '.join(map(repr, missing))}. Give each of {self._required}.")
        given = {**self._absent, **feeds}
        return {name: check(given[name]) for name, check in self._checks.items() if name in given}


def _check_for(name: str, declared: onnx.TypeProto) -> Callable[[Any], Any]:
    if declared.HasField("optional_type"):
        present = _check_for(name, declared.optional_type.elem_type)
        return lambda given: None if given is None else present(given)
    if declared.HasField("sequence_type"):
        return partial(_checked_sequence, name, _check_for(name, declared.sequence_type.elem_type))
    return partial(_checked_tensor, name, ELEMENT_TYPES.get(declared.tensor_type.elem_type), declared_shape(declared))


def _checked_sequence(name: str, check: Callable[[Any], Any], given: Any) -> list[Any]:
    if not isinstance(given, list | tuple):
        raise pu.ArgumentError(f"The input '{name}' is a sequence. Give a list of arrays.")
    return [*map(check, given)]


def _checked_tensor(name: str, dtype: pu.DType | None, shape: Sequence[Any] | None, given: Any) -> Any:
    if not isinstance(given, np.ndarray | DeviceArray):
        try:
            is_plain = type(given) in (list, tuple, int, float, bool)
            given = np.asarray(given, dtype.numpy if dtype and is_plain else None)
        except (TypeError, ValueError, OverflowError) as problem:
            raise pu.ArgumentError(f"The input '{name}' is no array ({describe(problem)}). Give one.") from None
    if (given.dtype != dtype.numpy) if dtype else pu.DType.from_numpy(given.dtype) not in ELEMENT_TYPES.values():
        wanted = dtype.numpy if dtype else "real numbers"
        raise pu.ArgumentError(f"The input '{name}' holds {given.dtype}, but the model takes {wanted}. Convert it.")
    if shape is not None and (
        len(shape) != given.ndim or any(type(a) is int and a != b for a, b in zip(shape, given.shape))
    ):
        raise pu.ArgumentError(f"The input '{name}' has the shape {list(given.shape)}. Give it the shape {shape}.")
    return given


class InputMaker:
    """Makes the graph's inputs. Axes share a symbol if they have one name, and are equal in this call."""

    def __init__(self, facts: SizeFacts, names: Sequence[str]) -> None:
        self._facts, self._symbols = facts, dict[tuple[str, int], Any]()
        self._names = {identifier(name) for name in names}

    def value(self, name: str, declared: onnx.TypeProto, given: Any) -> Any:
        """`given` is what `FeedChecker` gives. Only its types and shapes are read."""
        if given is None:
            return None
        if declared.HasField("optional_type"):
            declared = declared.optional_type.elem_type
        if isinstance(given, list):
            return [self.value(f"{name}_{n}", declared.sequence_type.elem_type, each) for n, each in enumerate(given)]
        axes = zip(declared_shape(declared) or [None] * given.ndim, given.shape)
        dtype = pu.DType.from_numpy(given.dtype)
        assert dtype is not None
        return new_value(identifier(name), dtype, [self._extent(name, axis, *both) for axis, both in enumerate(axes)])

    def _extent(self, name: str, axis: int, declared: int | str | None, actual: int) -> Number:
        if isinstance(declared, int) or not actual:
            return actual
        word = identifier(declared if declared and any(map(str.isalnum, declared)) else f"{name}_axis{axis}")
        word = f"{word}_size" if word in self._names else word
        if (word, actual) not in self._symbols:
            self._symbols[word, actual] = self._facts.new_symbol(word, actual)
        return self._symbols[word, actual]


def bound_inputs(wanted: Any, given: Any, values: dict[TensorValue, Any], sizes: dict[Any, int]) -> bool:
    """Adds a feed's arrays to `values`, and their sizes to `sizes`. Gives False if the graph isn't for such a feed."""
    if isinstance(wanted, list) and isinstance(given, list):
        return len(wanted) == len(given) and all(bound_inputs(*pair, values, sizes) for pair in zip(wanted, given))
    if wanted is None or given is None:
        return wanted is given
    values[wanted] = given
    if len(wanted.shape) != given.ndim or pu.DType.from_numpy(given.dtype) is not wanted.dtype:
        return False
    pairs = zip(wanted.shape, given.shape)
    return all(n == (extent if type(extent) is int else sizes.setdefault(extent.expr, n)) for extent, n in pairs)
