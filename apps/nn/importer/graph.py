"""The graph that the importer's passes work on."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (list, tuple, dict)


@dataclass(frozen=True)
class Symbolic:
    """A number that changes from call to call. Unlike PyTorch's own, it can be compared without adding a guard."""

    expr: Any  # SymPy's
    example: Any = field(compare=False)

    @property
    def is_guarded_to_be_one(self) -> bool:
        """Tracing relied on this size being 1, as it does when it broadcasts an axis such as that of `x[1::3]`."""
        return self.example.node.hint == 1 and statically_known_true(self.example == 1)

    def __repr__(self) -> str:
        return str(self.expr)


def plain(number: Any) -> Any:
    """A traced number as a Symbolic, or as a Python number if it is fixed."""
    if not isinstance(number, SYMBOLIC_TYPES):
        return number
    expr = number.node.expr
    return Symbolic(expr, number) if expr.free_symbols else number.node.pytype(expr)


@dataclass(eq=False)
class TensorValue:
    """A tensor. `constant` holds its elements if they are known when compiling."""

    name: str
    dtype: torch.dtype
    shape: tuple[Any, ...]
    constant: torch.Tensor | None = None
    example: torch.Tensor | None = None  # as traced, with its strides

    @staticmethod
    def traced(name: str, example: torch.Tensor) -> TensorValue:
        return TensorValue(name, example.dtype, tuple(map(plain, example.shape)), example=example)

    @staticmethod
    def known(name: str, constant: torch.Tensor) -> TensorValue:
        return TensorValue(name, constant.dtype, tuple(constant.shape), constant.detach().cpu(), constant)

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(extent, Symbolic) for extent in self.shape)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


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
    return [leaf for leaf in leaves(nested) if isinstance(leaf, TensorValue)]


def numbers_in(nested: Any) -> list[Any]:
    """The leaves, with each tensor replaced by its extents."""
    return [n for leaf in leaves(nested) for n in (leaf.shape if isinstance(leaf, TensorValue) else (leaf,))]


def symbols_in(nested: Any) -> set[Any]:
    return {symbol for n in numbers_in(nested) if isinstance(n, Symbolic) for symbol in n.expr.free_symbols}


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
    names: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    integers: frozenset[str]  # the parameters that take only integers, or lists of them


@cache
def signature(target: torch._ops.OpOverload) -> OperatorSchema:
    arguments = target._schema.arguments
    return OperatorSchema(
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if not each.kwarg_only),
        {each.name: each.default_value for each in arguments if each.has_default_value()},
        frozenset(each.name for each in arguments if "int" in str(each.type)),
    )


@dataclass(eq=False)
class Operation:
    """`arguments` has every name in the target's schema; a target without a schema has "args" and "kwargs"."""

    name: str
    target: Any
    arguments: dict[str, Any]
    result: Any  # a TensorValue, a Symbolic, None, or a list of them
    where: str

    @staticmethod
    def of(name: str, target: Any, args: Any, kwargs: dict[str, Any], result: Any, where: str) -> Operation:
        if not isinstance(target, torch._ops.OpOverload):
            return Operation(name, target, {"args": args, "kwargs": kwargs}, result, where)
        schema = signature(target)
        given = schema.defaults | dict(zip(schema.positional, args)) | kwargs
        return Operation(name, target, {each: given[each] for each in schema.names}, result, where)

    @property
    def has_schema(self) -> bool:
        return isinstance(self.target, torch._ops.OpOverload)

    @property
    def kind(self) -> str:
        """Such as "aten::add.Tensor"."""
        if self.has_schema:
            return str(self.target).replace(".", "::", 1)
        return getattr(self.target, "__name__", str(self.target))

    @property
    def label(self) -> str:
        """As PyTorch prints it: "aten.add.Tensor"."""
        return self.kind.replace("::", ".")

    def is_one_of(self, *names: str) -> bool:
        """Whether it is any overload of these ATen operators."""
        return self.has_schema and self.target.namespace == "aten" and self.target._opname in names

    @property
    def inputs(self) -> list[TensorValue]:
        return values_in(self.arguments)

    @property
    def outputs(self) -> list[TensorValue]:
        return values_in(self.result)

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    @property
    def gives_size(self) -> bool:
        """Whether its result has a size or a number that only running it can tell."""
        symbols = symbols_in(self.result)
        return bool(symbols and symbols - symbols_in(self.arguments))

    @property
    def is_complex(self) -> bool:
        return any(value.dtype.is_complex for value in (*self.inputs, *self.outputs))

    @property
    def is_random(self) -> bool:
        if not self.has_schema or torch.Tag.nondeterministic_seeded not in self.target.tags:
            return False
        return all(
            self.arguments.get(switch) not in (False, 0) for switch in ("train", "training", "dropout", "dropout_p")
        )

    def call(self, resolve: Callable[[Any], Any]) -> Any:
        """Runs the target in PyTorch, on what `resolve` makes of each TensorValue and Symbolic."""
        given = map_leaves(
            lambda leaf: resolve(leaf) if isinstance(leaf, TensorValue | Symbolic) else leaf, self.arguments
        )
        if not self.has_schema:
            return self.target(*[tuple(a) if isinstance(a, list) else a for a in given["args"]], **given["kwargs"])
        # A tensor may be laid out otherwise than when it was traced, and then can't be viewed without a copy.
        target = torch.ops.aten.reshape.default if self.target is torch.ops.aten.view.default else self.target
        return target(*[given.pop(name) for name in signature(self.target).positional], **given)

    def __repr__(self) -> str:
        return f"{self.label}({', '.join(map(repr, self.inputs))}) -> {self.result}"


@dataclass
class ModelGraph:
    inputs: list[Any]  # for each flattened argument: a TensorValue, a Symbolic, or the one value that it may have
    operations: list[Operation]
    outputs: list[Any]
    state: dict[TensorValue, tuple[str, torch.Tensor]] = field(default_factory=dict)  # buffers that change: name, start
    updates: dict[TensorValue, TensorValue] = field(
        default_factory=dict
    )  # what an input or a buffer holds after a call
    guards: Any = None  # the Guards of a whole model; a decomposition's graph has none
    borrowed: set[int] = field(default_factory=set)  # the storages of constants that the caller can still change

    @property
    def roots(self) -> list[TensorValue]:
        return values_in([self.outputs, list(self.updates.values())])

    @property
    def example_sizes(self) -> dict[str, int]:
        """What each dynamic size was when the model was traced, where that is known."""
        hints = {str(n): n.example.node.hint for n in numbers_in(self.inputs) if isinstance(n, Symbolic)}
        return {name: hint for name, hint in hints.items() if type(hint) is int and hint >= 0}

    def substitute(self, replacements: dict[TensorValue, TensorValue]) -> None:
        def replace(leaf: Any) -> Any:
            while isinstance(leaf, TensorValue) and leaf in replacements:
                leaf = replacements[leaf]
            return leaf

        if replacements:
            for operation in self.operations:
                operation.arguments = map_leaves(replace, operation.arguments)
            self.outputs, self.updates = map_leaves(replace, self.outputs), map_leaves(replace, self.updates)
