"""Builds the importer's graph, one operator at a time, and knows what can be known of each result before a call.

The type and shape of a result come from calling the operator's definition on placeholders. An operator on constants is
computed at once, and one on sizes is followed by `on_host`. A value that a shape depends on, and that neither gives,
is read back from the device.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any, Protocol

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]
from numpy.typing import NDArray
from pumice.toolkit import MAX_EXTENT

from ..nn.importer.graph import (
    Operation,
    OperatorSchema,
    Symbolic,
    TensorValue,
    argument_key,
    language_type,
    leaves,
    map_leaves,
    symbols_in,
)
from ..nn.importer.symbols import as_expression
from ..nn.promotion import convert
from ..nn.registry import OperatorDefinition, lookup, operator
from ..nn.scope import DefinitionScope, within
from ..nn.sizes import Extent, flat_index
from ..nn.tensor import Tensor, define
from .on_host import MOVES, as_sizes, can_follow, followed
from .sizes import Number, SizeFacts, Undecided, normal

_LONGEST_SHAPE = 64  # A tensor of more elements is not taken for a list of sizes.
_LARGEST_GROWTH = 1 << 16  # Folding may make a constant that has this many elements more than its operands.


class DataDependence(pu.UnsupportedError):
    """A shape or a choice depends on data, in a place where nothing can be read back."""


class Oracle(Protocol):
    """Knows the elements of tensors in the call that is being read."""

    def elements(self, value: TensorValue) -> NDArray[Any]: ...

    def bind(self, value: TensorValue, pattern: NDArray[Any]) -> None:
        """Notes that the graph relies on these elements. A symbol among them stands for any positive number."""


@operator("onnx::call", fold=False)
def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: Sequence[Any]) -> Any:
    return function(*args, **dict(kwargs))


@operator("onnx::sizes")
def _sizes_as_tensor(sizes: Sequence[Extent], shape: Sequence[int], dtype: pu.DType) -> Tensor:
    elements = [convert(size, dtype) for size in sizes]
    return define(shape, lambda i: elements[0] if len(elements) == 1 else pu.mux(flat_index(i, shape), elements))


def identifier(name: str) -> str:
    """A name from the file as one that the language, and C, accept."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return word if word[:1].isalpha() else f"t{word}"


def shape_of(x: TensorValue) -> list[Number]:
    return [extent.expr if isinstance(extent, Symbolic) else extent for extent in x.shape]


def type_of(x: TensorValue) -> pu.DType:
    return language_type(x.dtype)


def graph_number(leaf: Any) -> Any:
    if not isinstance(leaf, sympy.Basic):
        return leaf
    return number if isinstance(number := normal(leaf), int) else Symbolic(number)


def new_value(name: str, dtype: pu.DType, shape: Sequence[Number]) -> TensorValue:
    return TensorValue(name, dtype, tuple(map(graph_number, shape)))


@cache
def _signature(definition: OperatorDefinition) -> inspect.Signature:
    return inspect.signature(definition.function)


def _definition(kind: str) -> OperatorDefinition:
    definition = lookup(kind)
    assert definition is not None, kind
    return definition


def _placeholder(leaf: Any, keeps_constants: bool = True) -> Any:
    if isinstance(leaf, TensorValue):
        if keeps_constants and leaf.array is not None:
            return Tensor.constant(leaf.array)
        return Tensor.input("operand", type_of(leaf), [_placeholder(extent) for extent in leaf.shape])
    return as_expression(leaf.expr) if isinstance(leaf, Symbolic) else leaf


def computed_constants(operation: Operation) -> list[NDArray[Any]]:
    """The results of an operation on constants, from its definition, which NumPy interprets."""
    if operation.kind in MOVES:
        given = map_leaves(lambda leaf: leaf.array if isinstance(leaf, TensorValue) else leaf, operation.arguments)
        with suppress(Undecided):  # The definition says what is wrong with an index.
            return [np.asarray(MOVES[operation.kind](*given.values()))]
    with within(DefinitionScope()) as scope:
        results = leaves(_definition(operation.kind).apply(map_leaves(_placeholder, operation.arguments)))
    for check in scope.checks:
        if pu.interpret(check.failed) > 0:
            raise pu.ArgumentError(check.message)
    return [np.asarray(pu.interpret(result.func())) for result in results]


class GraphBuilder:
    """What the reader of each ONNX operator works with. Without an oracle, no shape may depend on data."""

    def __init__(self, oracle: Oracle | None = None) -> None:
        self.facts, self._oracle = SizeFacts(), oracle
        self.operations: list[Operation] = []
        self.producers: dict[TensorValue, Operation] = {}
        self.seed = TensorValue("seed", pu.i64, ())  # an input of any graph that draws random numbers
        self.streams, self.is_in_subgraph = count(), False
        self.name = self.where = ""  # of the node that is being read
        self.wanted_outputs: list[bool] = []  # for each output of that node, whether it has a name
        self._results: dict[Hashable, Any] = {}
        self._result_types: dict[Hashable, Any] = {}
        self._contents: dict[TensorValue, NDArray[Any]] = {}  # the elements of tensors that hold sizes
        self._undecided: set[TensorValue] = set()  # those whose elements could be followed at the price of a guard

    def constant(self, elements: Any, dtype: pu.DType | None = None) -> TensorValue:
        value = TensorValue.known(self.name, np.asarray(elements, dtype.numpy if dtype else None))
        return self.shared(value)

    def shared(self, constant: TensorValue) -> TensorValue:
        """Equal small constants become one value, so that equal operations on them are seen to be equal."""
        array = constant.array
        if array is None or array.size > _LONGEST_SHAPE:
            return constant
        first: TensorValue = self._results.setdefault((array.dtype, array.shape, array.tobytes()), constant)
        return first

    def of_sizes(self, sizes: Any, dtype: pu.DType = pu.i64) -> TensorValue:
        """The tensor that holds a size, or a list or an array of them."""
        array = np.array(sizes, object)
        if all(isinstance(each, int) for each in array.flat):
            return self.constant(array.tolist() if array.size else array, dtype)
        value: TensorValue = self.apply("onnx::sizes", list(array.flat), array.shape, dtype)
        self._contents[value] = array
        return value

    def apply(self, definition: str | Callable[..., Any], /, *args: Any, folds: bool = True, **kwargs: Any) -> Any:
        """Adds an operation, and gives its result or its list of results.

        `definition` is a function of Tensors, or the name of a registered one, which rewrites can then recognise.
        Unless it `folds`, an operation on constants is left to the device, which keeps a packed weight packed.
        """
        if isinstance(definition, str):
            kind = definition if "::" in definition else f"aten::{definition}{'' if '.' in definition else '.default'}"
            bound = _signature(_definition(kind)).bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = dict(bound.arguments)
        else:
            kind, arguments = "onnx::call", {"function": definition, "args": args, "kwargs": sorted(kwargs.items())}
        arguments = map_leaves(graph_number, arguments)
        key = kind, argument_key(arguments, lambda value: value)
        if key not in self._results:
            schema = OperatorSchema(integers=frozenset(arguments))
            operation = Operation(self.name, kind, arguments, None, self.where, schema)
            operation.result = self._inferred_result(operation)
            self._results[key] = self._simplified(operation, folds and (kind == "onnx::call" or _definition(kind).fold))
        return self._results[key]

    def add(self, operation: Operation) -> Any:
        self.operations.append(operation)
        self.producers.update(dict.fromkeys(operation.outputs, operation))
        return operation.result

    def _inferred_result(self, operation: Operation) -> Any:
        def described(result: Any) -> Any:
            if not isinstance(result, Tensor):
                raise pu.UnsupportedError(f"its definition gives {result!r:.60}, which is no Tensor")
            shape = [self.facts.of_extent(extent) for extent in result.shape]
            if not all(self.facts.is_at_most(0, extent) for extent in shape):
                raise pu.ArgumentError(f"its result would have the shape {[*map(self.facts.hint, shape)]}")
            return new_value("", result.dtype, shape)

        # The library's definitions give the same shapes whatever a constant holds, but a user's may look inside.
        definition = _definition(operation.kind)
        function = operation.arguments.get("function", definition.function)
        is_ours = getattr(function, "__module__", "").startswith("pumice.")
        key = operation.kind, argument_key(operation.arguments, lambda v: (v.dtype, v.shape) if is_ours else v)
        if key not in self._result_types:
            given = map_leaves(partial(_placeholder, keeps_constants=not is_ours), operation.arguments)
            with within(DefinitionScope()), pu.located(self.where):
                self._result_types[key] = map_leaves(described, definition.apply(given))
        return map_leaves(lambda value: replace(value, name=self.name), self._result_types[key])

    def _simplified(self, operation: Operation, folds: bool) -> Any:
        """The operation's result: as constants or sizes if it can be, and otherwise as the graph computes it."""
        inputs, result = operation.inputs, operation.result
        is_fixed = not symbols_in([operation.arguments, result])
        is_constant = is_fixed and all(each.array is not None for each in inputs)
        if is_constant and operation.kind in MOVES:
            return self._folded(operation)
        if is_fixed and self._can_follow(operation) and not (is_constant and result.dtype.is_float):
            try:
                with self.facts.without_guards():
                    sizes = self._followed(operation)
                if not result.dtype.is_float or all(isinstance(each, int) for each in sizes.flat):
                    return self.of_sizes(sizes, result.dtype)
                self._contents[result] = sizes
            except (Undecided, OverflowError):
                self._undecided.add(result)
        if is_constant and folds:
            growth = sum(math.prod(each.shape) for each in operation.outputs) - sum(math.prod(v.shape) for v in inputs)
            if growth <= _LARGEST_GROWTH:
                return self._folded(operation)
        return self.add(operation)

    def _folded(self, operation: Operation) -> Any:
        for value, array in zip(operation.outputs, computed_constants(operation)):
            value.constant = array
        return map_leaves(self.shared, operation.result)

    def _can_follow(self, operation: Operation) -> bool:
        values = [*operation.inputs, *operation.outputs]
        return (
            can_follow(operation.kind)
            and all(v.array is not None or v in self._contents or v in self._undecided for v in operation.inputs)
            and all(math.prod(each.shape) <= _LONGEST_SHAPE for each in values)
            and all(each.dtype in (pu.bool_, pu.i32, pu.i64, pu.f32, pu.f64) for each in values)
        )

    def _followed(self, operation: Operation) -> NDArray[Any]:
        given = map_leaves(
            lambda leaf: self._sizes_in(leaf) if type(leaf) is TensorValue else leaf, operation.arguments
        )
        return followed(self.facts, operation.kind, list(given.values()))

    def _sizes_in(self, value: TensorValue) -> NDArray[Any]:
        if value.array is not None:
            return as_sizes(value.array)
        if value not in self._contents:
            if value not in self._undecided or not self.facts.may_guard:
                raise Undecided
            self._contents[value] = self._followed(self.producers[value])
        return self._contents[value]

    def followed_sizes(self, value: TensorValue) -> list[Number] | None:
        """The elements of an integer or bool tensor, if they don't depend on data."""
        try:
            return list(self._sizes_in(value).flat)
        except Undecided:
            return None

    def sizes(self, value: TensorValue) -> list[Number]:
        """The elements of an integer tensor. If data decides them, each positive one becomes a new symbol."""
        if value.dtype.is_float:
            raise pu.FormatError(f"it needs integers, but is given {value}")
        if (found := self.followed_sizes(value)) is not None:
            return found
        actual = self._read_back(value)
        pattern = actual.astype(object)
        for place, number in np.ndenumerate(actual):
            if 0 < number <= MAX_EXTENT and value.dtype is not pu.bool_:
                pattern[place] = self.facts.new_symbol(f"size_{len(self.facts.hints)}", int(number))
        self._bind(value, pattern)
        self._contents[value] = pattern
        return list(pattern.flat)

    def size(self, value: TensorValue) -> Number:
        return self._only(self.sizes(value))

    def integers(self, value: TensorValue) -> list[int]:
        """The elements as ints. The graph then serves only calls in which the tensor holds these."""
        return [self.facts.fixed(size) for size in self.sizes(value)]

    def integer(self, value: TensorValue) -> int:
        return self.facts.fixed(self.size(value))

    def numbers(self, value: TensorValue) -> list[Any]:
        """Like `integers`, for a tensor of any type."""
        if not value.dtype.is_float:
            return self.integers(value)
        actual = value.array
        if actual is None:
            actual = self._read_back(value)
            self._bind(value, actual)
        return [float(each) for each in actual.flat]

    def number(self, value: TensorValue) -> Any:
        return self._only(self.numbers(value))

    @staticmethod
    def _only(elements: list[Any]) -> Any:
        if len(elements) != 1:
            raise pu.ArgumentError(f"it needs one number, but is given {len(elements)}")
        return elements[0]

    def _read_back(self, value: TensorValue) -> NDArray[Any]:
        if self._oracle is None or self.is_in_subgraph:
            raise DataDependence("a size or a choice in it depends on the data")
        return self._oracle.elements(value)

    def _bind(self, value: TensorValue, pattern: NDArray[Any]) -> None:
        assert self._oracle is not None
        self._oracle.bind(value, pattern)

    @property
    def can_read_back(self) -> bool:
        return self._oracle is not None and not self.is_in_subgraph

    @contextmanager
    def subgraph(self) -> Iterator[list[Operation]]:
        """Collects the operations of a branch or of a loop's body apart from the others."""
        outer = self.operations, self._results, self.is_in_subgraph
        self.operations, self._results, self.is_in_subgraph = [], dict(self._results), True
        try:
            yield self.operations
        finally:
            self.operations, self._results, self.is_in_subgraph = outer

    def reshape(self, x: TensorValue, shape: Sequence[Number]) -> TensorValue:
        if [*map(normal, shape)] == shape_of(x):
            return x
        self.facts.require_equal(math.prod(shape_of(x)), math.prod(shape), "the elements that it has and needs")
        result: TensorValue = self.apply("reshape", x, shape)
        return result

    def permute(self, x: TensorValue, axes: Sequence[int]) -> TensorValue:
        result: TensorValue = x if list(axes) == sorted(axes) else self.apply("permute", x, list(axes))
        return result

    def cast(self, x: TensorValue, dtype: pu.DType) -> TensorValue:
        result: TensorValue = x if x.dtype is dtype else self.apply("to.dtype", x, dtype)
        return result

    def with_fixed_axes(self, x: TensorValue, axes: Sequence[int] | None = None) -> TensorValue:
        """`x` with ints for these extents, or for all. The graph then serves only calls in which it has those."""
        named = range(len(x.shape)) if axes is None else [axis % len(x.shape) for axis in axes]
        return self.respelled(x, [self.facts.fixed(n) if axis in named else n for axis, n in enumerate(shape_of(x))])

    def respelled(self, x: TensorValue, shape: Sequence[Number]) -> TensorValue:
        """`x` with other expressions for its dynamic extents, which guards make equal to its own."""
        kept = [own if isinstance(own, int) else normal(other) for own, other in zip(shape_of(x), shape)]
        result: TensorValue = x if kept == shape_of(x) else self.apply(with_shape, x, kept)
        return result

    def broadcast_shape(self, *shapes: Sequence[Number]) -> list[Number]:
        """NumPy's rule. A dynamic extent stretches only if it is 1 in this call and meets another that isn't."""
        rank = max(map(len, shapes), default=0)
        result = []
        for extents in zip(*[[1] * (rank - len(shape)) + list(shape) for shape in shapes]):
            others = [each for each in dict.fromkeys(extents) if each != 1]
            longest = [each for each in others if self.facts.hint(each) != 1] or others or [1]
            result.append(longest[0] if len(longest) == 1 else min(longest, key=_complexity))
            for each in others:
                if not self.facts.is_equal(each, result[-1] if each in longest else 1):
                    actual = " and ".join(str([*map(self.facts.hint, shape)]) for shape in shapes)
                    raise pu.ArgumentError(f"the shapes {actual} don't broadcast")
        return result

    def spelled_as(self, shape: Sequence[Number], whole: Sequence[Number]) -> list[Number]:
        """`shape`, which must broadcast to `whole`, with each extent spelled as 1 or as that of `whole`."""
        hint, facing = self.facts.hint, whole[len(whole) - len(shape) :]
        spelled = [1 if own == 1 or hint(own) == 1 != hint(other) else other for own, other in zip(shape, facing)]
        if len(shape) > len(whole) or not all(map(self.facts.is_equal, shape, spelled)):
            raise pu.ArgumentError(f"the shape {[*map(hint, shape)]} doesn't broadcast to {[*map(hint, whole)]}")
        return spelled

    def aligned_to(self, x: TensorValue, shape: Sequence[Number]) -> TensorValue:
        return self.respelled(x, self.spelled_as(shape_of(x), shape))

    def shaped_as(self, x: TensorValue, shape: Sequence[Number], what: str) -> TensorValue:
        """`x`, which must have this shape, with its extents spelled so."""
        if len(x.shape) != len(shape) or not all(map(self.facts.is_equal, shape_of(x), shape)):
            actual, wanted = ([*map(self.facts.hint, each)] for each in (shape_of(x), shape))
            raise pu.ArgumentError(f"{what} must have the shape {wanted}, not {actual}")
        return self.respelled(x, shape)

    def aligned(self, *values: TensorValue) -> list[TensorValue]:
        """The operands of an elementwise operator, in shapes that its definition broadcasts rightly."""
        shape = self.broadcast_shape(*map(shape_of, values))
        return [self.aligned_to(each, shape) for each in values]


def _complexity(size: Number) -> int:
    return -1 if isinstance(size, int) else int(sympy.count_ops(size))


def with_shape(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    return Tensor(x.source, shape)
