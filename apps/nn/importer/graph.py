"""The graph that the importer's passes work on. It is the same whichever framework the model came from.

Operators have ATen's names, as their definitions in `ops` do, but a name is only a string.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pumice as pu
from numpy.typing import NDArray

_CONTAINERS = (list, tuple, dict)
CASTS = ("to", "_to_copy", "type_as")


@dataclass(frozen=True)
class Symbolic:
    """A number that changes from call to call."""

    expr: Any  # SymPy's
    example: Any = field(default=None, compare=False)  # the reader's own notes, which the shared passes never look at

    @property
    def is_guarded_to_be_one(self) -> bool:
        """Whether the reader relied on this size being 1, although it is an expression."""
        return False

    def __repr__(self) -> str:
        return str(self.expr)


@dataclass(frozen=True)
class ForeignType:
    """An element type that the language lacks, such as complex128. Only the model's own framework computes with it."""

    name: str
    kind: str
    itemsize: int

    @property
    def is_float(self) -> bool:
        return self.kind == "float"


ElementType: TypeAlias = pu.DType | ForeignType


def type_name(dtype: ElementType) -> str:
    """Such as "float32"."""
    return dtype.name if isinstance(dtype, ForeignType) else dtype.numpy.name


def language_type(dtype: ElementType) -> pu.DType:
    if isinstance(dtype, ForeignType):
        raise pu.UnsupportedError(f"there is no element type for {dtype.name}")
    return dtype


@dataclass(frozen=True, eq=False)
class ForeignConstant:
    """A constant that only the model's own framework can read, such as a sparse tensor."""

    held: Any
    reason: str  # why it is no array


Elements: TypeAlias = NDArray[Any] | ForeignConstant


@dataclass(eq=False)
class TensorValue:
    """A tensor. `constant` holds its elements if they are known when compiling."""

    name: str
    dtype: ElementType
    shape: tuple[Any, ...]
    constant: Elements | None = None
    example: Any = None  # the reader's own notes, which the shared passes never look at

    @staticmethod
    def known(name: str, elements: Any) -> TensorValue:
        array = np.asarray(elements)
        dtype = pu.DType.from_numpy(array.dtype)
        if dtype is None:
            raise pu.UnsupportedError(f"there is no element type for {array.dtype}")
        return TensorValue(name, dtype, array.shape, array)

    @property
    def array(self) -> NDArray[Any] | None:
        """The constant, if a pass can read it."""
        return None if isinstance(self.constant, ForeignConstant) else self.constant

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(extent, Symbolic) for extent in self.shape)

    def __repr__(self) -> str:
        return f"{type_name(self.dtype)}{list(self.shape)}"


def leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, _CONTAINERS):
        return [nested]
    found = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        if isinstance(item, _CONTAINERS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: map_leaves(function, item) for key, item in nested.items()}
    if isinstance(nested, _CONTAINERS):
        return [map_leaves(function, item) for item in nested]
    return function(nested)


def values_in(nested: Any) -> list[TensorValue]:
    if isinstance(nested, TensorValue):
        return [nested]
    return [leaf for leaf in leaves(nested) if isinstance(leaf, TensorValue)]


def numbers_in(nested: Any) -> list[Any]:
    """The leaves, with each tensor replaced by its extents."""
    return [n for leaf in leaves(nested) for n in (leaf.shape if isinstance(leaf, TensorValue) else (leaf,))]


def symbols_in(nested: Any) -> set[Any]:
    return {symbol for n in numbers_in(nested) if isinstance(n, Symbolic) for symbol in n.expr.free_symbols}


def broadcast_shape(*values: TensorValue) -> tuple[Any, ...]:
    """It has at least one axis."""
    rank = max(1, *[len(each.shape) for each in values])
    aligned = [(1,) * (rank - len(each.shape)) + each.shape for each in values]
    return tuple(next((extent for extent in extents if extent != 1), 1) for extents in zip(*aligned))


def argument_key(nested: Any, of_value: Callable[[TensorValue], Hashable] = id) -> Hashable:
    """A key that is equal only for arguments that mean the same: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(nested, list | tuple | dict):
        return tuple(argument_key(item, of_value) for item in (nested.values() if isinstance(nested, dict) else nested))
    if isinstance(nested, TensorValue):
        return of_value(nested)
    return repr(nested) if isinstance(nested, int | float | complex) or not isinstance(nested, Hashable) else (nested,)


def describe(problem: BaseException, whole: bool = False) -> str:
    """The type and message of another library's exception, to quote in ours. Unless `whole`, only its first line."""
    text = str(problem).strip()
    return f"{type(problem).__name__}: {text if whole else text.partition(chr(10))[0]}".removesuffix(": ")


@dataclass(frozen=True)
class OperatorSchema:
    """What translation needs to know of an operator's parameters."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # A definition need not take an argument that has these.
    integers: frozenset[str] = frozenset()  # the parameters that take only integers, or lists of them
    placement: frozenset[str] = frozenset()  # those that only say where a result is kept, which no definition sees
    is_seeded: bool = False  # whether the operator may draw random numbers


@dataclass(eq=False)
class Operation:
    """One use of an operator. Without a schema it is opaque: only its reader knows what the arguments mean."""

    name: str
    kind: str  # such as "aten::add.Tensor"
    arguments: dict[str, Any]
    result: Any  # a TensorValue, a Symbolic, None, or a list of them
    where: str
    schema: OperatorSchema | None = field(default_factory=OperatorSchema)

    @property
    def has_schema(self) -> bool:
        return self.schema is not None

    @property
    def label(self) -> str:
        """As PyTorch prints it: "aten.add.Tensor"."""
        return self.kind.replace("::", ".")

    def is_one_of(self, *names: str) -> bool:
        """Whether it is any overload of these operators. As in the registry, "aten::" is left out."""
        return self.has_schema and self.kind.partition(".")[0].removeprefix("aten::") in names

    @property
    def inputs(self) -> list[TensorValue]:
        return values_in(self.arguments)

    @property
    def outputs(self) -> list[TensorValue]:
        return values_in(self.result)

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    def with_first(self, value: Any) -> dict[str, Any]:
        """Its arguments with another first one, whose name differs between PyTorch's schemas and our definitions."""
        return self.arguments | {next(iter(self.arguments)): value}

    @property
    def gives_size(self) -> bool:
        """Whether its result has a size or a number that only running it can tell."""
        symbols = symbols_in(self.result)
        return bool(symbols and symbols - symbols_in(self.arguments))

    @property
    def is_complex(self) -> bool:
        return any(value.dtype.kind == "complex" for value in (*self.inputs, *self.outputs))

    @property
    def is_random(self) -> bool:
        if self.schema is None or not self.schema.is_seeded:
            return False
        return all(
            self.arguments.get(switch) not in (False, 0) for switch in ("train", "training", "dropout", "dropout_p")
        )

    def __repr__(self) -> str:
        return f"{self.label}({', '.join(map(repr, self.inputs))}) -> {self.result}"


def inputs_of(operations: Sequence[Operation]) -> list[TensorValue]:
    """What they read that is no constant, and that none of them gives."""
    made = {value for operation in operations for value in operation.outputs}
    read = dict.fromkeys(value for operation in operations for value in operation.inputs)
    return [value for value in read if value not in made and value.constant is None]


@dataclass
class ModelGraph:
    inputs: list[Any]  # for each flattened argument: a TensorValue, a Symbolic, or the one value that it may have
    operations: list[Operation]
    outputs: list[Any]
    source: str  # the framework's name, for messages
    compute: Callable[[Operation], Any]  # gives the Elements of each result of an operation on constants
    state: dict[TensorValue, tuple[str, Elements]] = field(default_factory=dict)  # buffers that change: name, start
    updates: dict[TensorValue, TensorValue] = field(default_factory=dict)  # each input or buffer, after a call
    example_sizes: dict[str, int] = field(default_factory=dict)  # each dynamic size in the example, if it is known
    # A whole model's conditions on its sizes, of which translation uses the list `required`. A subgraph has none.
    guards: Any = None
    borrowed: set[int] = field(default_factory=set)  # the storages of constants that the caller can still change
    sizes: set[Any] = field(default_factory=set)  # in a part of a larger graph, that one's symbols that can be Sizes
    refused: dict[Operation, str] = field(default_factory=dict)  # those that must run on the CPU, each with the reason

    @property
    def roots(self) -> list[TensorValue]:
        return values_in([self.outputs, list(self.updates.values())])

    def substitute(self, replacements: dict[TensorValue, TensorValue]) -> None:
        def replace(leaf: Any) -> Any:
            while isinstance(leaf, TensorValue) and leaf in replacements:
                leaf = replacements[leaf]
            return leaf

        if replacements:
            for operation in self.operations:
                operation.arguments = map_leaves(replace, operation.arguments)
            self.outputs, self.updates = map_leaves(replace, self.outputs), map_leaves(replace, self.updates)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The body of a branch or a loop, as an argument. A definition gets it as a function on Tensors.

    It may hold constants and use the model's sizes, but any other tensor must come in through its inputs.
    """

    graph: ModelGraph
