"""Converts operations between the graph's terms and PyTorch's, and runs them in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import pumice as pu
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph import ForeignType, Operation, OperatorSchema, Symbolic, TensorValue, describe, leaves, map_leaves
from .modes import plain_inference
from .tensors import constant_of, element_type, tensor_of, torch_type

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These say where and how PyTorch keeps a result, which changes none of its elements.
_PLACEMENT = frozenset({"device", "pin_memory", "memory_format", "non_blocking", "copy"})
_UNINITIALIZED = "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"


class TracedNumber(Symbolic):
    """Its example is PyTorch's own symbolic number. Unlike that, it can be compared without adding a guard."""

    @property
    def is_guarded_to_be_one(self) -> bool:
        """Tracing relies on a size being 1 when it broadcasts an axis such as that of `x[1::3]`."""
        return self.example.node.hint == 1 and statically_known_true(self.example == 1)


def plain(number: Any) -> Any:
    """A traced number as a Symbolic, or as a Python number if it is fixed."""
    if not isinstance(number, SYMBOLIC_TYPES):
        return number
    expr = number.node.expr
    return TracedNumber(expr, number) if expr.free_symbols else number.node.pytype(expr)


def traced_value(name: str, example: torch.Tensor) -> TensorValue:
    """The value keeps the example, for its strides."""
    return TensorValue(name, element_type(example.dtype), tuple(map(plain, example.shape)), example=example)


def known_value(name: str, tensor: torch.Tensor) -> TensorValue:
    return TensorValue(name, element_type(tensor.dtype), tuple(tensor.shape), constant_of(tensor), tensor)


@dataclass(frozen=True)
class ParameterNames:
    names: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: dict[str, Any]


@cache
def signature(target: torch._ops.OpOverload) -> ParameterNames:
    arguments = target._schema.arguments
    return ParameterNames(
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if not each.kwarg_only),
        {each.name: each.default_value for each in arguments if each.has_default_value()},
    )


@cache
def _schema(target: torch._ops.OpOverload, is_dense: bool) -> OperatorSchema:
    return OperatorSchema(
        signature(target).defaults,
        frozenset(each.name for each in target._schema.arguments if "int" in str(each.type)),
        _PLACEMENT | {"layout"} if is_dense else _PLACEMENT,
        torch.Tag.nondeterministic_seeded in target.tags,
    )


def operation_of(name: str, target: Any, args: Any, kwargs: dict[str, Any], result: Any, where: str) -> Operation:
    """Its arguments have every name in the target's schema. Without one, they are "args", "kwargs" and "function"."""
    args, kwargs = map_leaves(lambda leaf: element_type(leaf) if type(leaf) is torch.dtype else leaf, [args, kwargs])
    if not isinstance(target, torch._ops.OpOverload):
        kind = getattr(target, "__name__", str(target))
        return Operation(name, kind, {"args": args, "kwargs": kwargs, "function": target}, result, where, None)
    parameters = signature(target)
    given = parameters.defaults | dict(zip(parameters.positional, args)) | kwargs
    arguments, schema = (
        {each: given[each] for each in parameters.names},
        _schema(target, given.get("layout") is torch.strided),
    )
    return Operation(name, str(target).replace(".", "::", 1), arguments, result, where, schema)


def target_of(operation: Operation) -> Any:
    """The overload that an operation names, or the function of one that has no schema."""
    if not operation.has_schema:
        return operation.arguments["function"]
    library, _, qualified = operation.kind.partition("::")
    name, _, overload = qualified.partition(".")
    return getattr(getattr(getattr(torch.ops, library), name), overload)


def torch_arguments(nested: Any, resolve: Callable[[Any], Any]) -> Any:
    """Arguments as PyTorch takes them, with what `resolve` makes of each TensorValue and Symbolic."""

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, TensorValue | Symbolic):
            return resolve(leaf)
        return torch_type(leaf) if isinstance(leaf, pu.DType | ForeignType) else leaf

    return map_leaves(converted, nested)


def call(operation: Operation, resolve: Callable[[Any], Any]) -> Any:
    """Runs the operation in PyTorch."""
    target, given = target_of(operation), torch_arguments(operation.arguments, resolve)
    if not operation.has_schema:
        return target(*[tuple(a) if isinstance(a, list) else a for a in given["args"]], **given["kwargs"])
    given = signature(target).defaults | given  # A rewrite may have left some out.
    positional = [given.pop(name) for name in signature(target).positional]
    # A tensor may be laid out otherwise than when it was traced, and then can't be viewed without a copy.
    return (torch.ops.aten.reshape.default if target is torch.ops.aten.view.default else target)(*positional, **given)


def computed_constants(operation: Operation) -> list[Any]:
    """The results of an operation that constant folding has chosen."""

    def stand_in(value: TensorValue) -> torch.Tensor:
        if value.constant is None:  # The operator reads only its shape and type.
            return torch.zeros((), dtype=torch_type(value.dtype)).expand(value.shape)
        return tensor_of(value.constant)

    with plain_inference():
        try:
            results = _called_in_any_precision(operation, stand_in)
        except Exception as problem:  # tracing saw no elements, and an operator may raise anything
            raise pu.UnsupportedError(
                f"{operation.where}: {operation} fails on its constants: {describe(problem)}"
            ) from problem
        results = results.zero_() if operation.is_one_of(*_UNINITIALIZED) else results
    return [constant_of(each) if isinstance(each, torch.Tensor) else each for each in leaves(results)]


def _called_in_any_precision(operation: Operation, operand: Callable[[TensorValue], torch.Tensor]) -> Any:
    """PyTorch's CPU lacks some kernels for 16-bit floats that its GPUs have. Those are run in f32, and then rounded."""

    def widened(value: TensorValue) -> torch.Tensor:
        return operand(value).float() if value.dtype in (pu.f16, pu.bf16) else operand(value)

    try:
        return call(operation, operand)
    except NotImplementedError:
        pairs = zip(leaves(call(operation, widened)), leaves(operation.result))
        return [
            each.to(torch_type(traced.dtype)) if isinstance(traced, TensorValue) else each for each, traced in pairs
        ]
