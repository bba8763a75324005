"""Keeps the integers and bools that `.item()` gives on the device, as tensors of rank 0, where their uses allow that.

Otherwise the host would have to read each back between two pipelines, which it can't do inside a loop.

    u0 = item(i); y = select(x, 0, u0 + 1)    becomes    j = add(i, 1); y = index(x, [j])
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..folding import merge_duplicates
from ..graph import ModelGraph, Operation, Symbolic, TensorValue, leaves, symbols_in
from .operations import operation_of, target_of

aten = torch.ops.aten
# The keys are the names of SymPy's classes.
_ARITHMETIC = {
    "Add": aten.add.Tensor, "Mul": aten.mul.Tensor, "FloorDiv": aten.floor_divide.default, "Mod": aten.remainder.Tensor,
    "PythonMod": aten.remainder.Tensor, "Max": aten.maximum.default, "Min": aten.minimum.default,
}  # fmt: skip
_TESTS = {
    "Equality": aten.eq.Tensor, "Unequality": aten.ne.Tensor, "StrictLessThan": aten.lt.Tensor,
    "LessThan": aten.le.Tensor, "StrictGreaterThan": aten.gt.Tensor, "GreaterThan": aten.ge.Tensor,
    "And": aten.logical_and.default, "Or": aten.logical_or.default,
}  # fmt: skip
_BINARY = "add", "sub", "mul", "div", "remainder", "eq", "ne", "lt", "le", "gt", "ge"


def _item_symbol(operation: Operation) -> Any:
    """The symbol of the integer that the operation reads from a tensor, if it does. A bool is `symbol == 1`."""
    if not operation.is_one_of("item", "_local_scalar_dense") or not isinstance(operation.result, Symbolic):
        return None
    expr = operation.result.expr
    symbol = expr.lhs if isinstance(expr, sympy.Eq) and expr.rhs == 1 else expr
    return symbol if symbol.is_Symbol and operation.first.dtype.kind not in ("float", "complex") else None


def _is_computable(expr: Any) -> bool:
    known = _ARITHMETIC | _TESTS
    return all(
        type(part).__name__ in known if part.args else part.is_integer for part in sympy.preorder_traversal(expr)
    )


class DeviceNumbers:
    """Computes numbers as tensors, from the tensors that some of `operations` read their symbols from."""

    def __init__(self, operations: Iterable[Operation], origin: Operation) -> None:
        self.sources = {symbol: each.first for each in operations if (symbol := _item_symbol(each)) is not None}
        self._origin = origin

    def _step(self, steps: list[Operation], target: Any, gives: pu.DType, *args: Any, **kwargs: Any) -> TensorValue:
        result = TensorValue(f"{self._origin.name}_number", gives, ())
        steps.append(operation_of(result.name, target, args, kwargs, result, self._origin.where))
        return result

    def tensor(self, number: Any, steps: list[Operation]) -> TensorValue:
        """An i64 or a bool. The operations that compute it are appended to `steps`."""
        if isinstance(number, int):
            return TensorValue.known("number", np.bool_(number) if type(number) is bool else np.int64(number))
        if not isinstance(number, Symbolic) or not _is_computable(number.expr):
            raise pu.UnsupportedError(f"the number {number} can't be computed on the device")
        return self._computed(steps, number.expr)

    def _computed(self, steps: list[Operation], expr: Any) -> TensorValue:
        if expr.is_Integer:
            return self.tensor(int(expr), steps)
        if expr in self.sources:
            source = self.sources[expr]
            if source.shape:
                source = self._step(steps, aten.reshape.default, source.dtype, source, [])
            return source if source.dtype is pu.i64 else self._step(steps, aten.to.dtype, pu.i64, source, torch.int64)
        if expr.is_Symbol:
            return self._step(steps, aten.scalar_tensor.default, pu.i64, Symbolic(expr), dtype=torch.int64)
        name = type(expr).__name__
        target, dtype = (_TESTS[name], pu.bool_) if name in _TESTS else (_ARITHMETIC[name], pu.i64)
        return reduce(partial(self._step, steps, target, dtype), [self._computed(steps, each) for each in expr.args])


def _is_run(operation: Operation) -> bool:
    """Whether it takes the positions from a `start` on. Their number is in a shape, so its `end` says nothing more."""
    return operation.is_one_of("slice", "narrow", "slice_scatter", "arange") and operation.arguments.get("step", 1) == 1


def _from_tensor_start(operation: Operation, start: TensorValue) -> list[Operation]:
    given, result = operation.arguments, operation.result
    x, dim = operation.first, given.get("dim", 0) % len(result.shape)
    shape = given.get("src", result).shape[dim : dim + 1]
    steps, positions = (TensorValue(f"{operation.name}_{role}", pu.i64, shape) for role in ("steps", "positions"))
    indices, last = [*[None] * dim, positions], tuple[Any, ...]()
    if operation.is_one_of("arange"):
        last = aten.to.dtype, positions, result.dtype
    elif "src" not in given:
        last = aten.index.Tensor, x, indices
    elif statically_known_true(given["start"].example >= 0):
        last = aten.index_copy.default, x, dim, positions, given["src"]
    else:
        last = aten.index_put.default, x, indices, given["src"]
    calls = ((aten.arange.default, *shape), steps), ((aten.add.Tensor, steps, start), positions), (last, result)
    return [operation_of(value.name, target, args, {}, value, operation.where) for (target, *args), value in calls]


def _with_a_tensor(operation: Operation) -> tuple[Any, Callable[[TensorValue], Operation | list[Operation]]] | None:
    """A number among the arguments, and what makes an equivalent operation that takes a tensor in its place."""
    given = operation.arguments

    def as_operation(target: Any, *args: Any, **kwargs: Any) -> Operation:
        return operation_of(operation.name, target, args, kwargs, operation.result, operation.where)

    if operation.kind == "cond":
        return given["args"][0], lambda n: as_operation(target_of(operation), n, *given["args"][1:], **given["kwargs"])
    if operation.is_one_of("_assert_scalar"):
        return operation.first, lambda n: as_operation(aten._assert_async.msg, n, given["assert_msg"])
    if operation.is_one_of("scalar_tensor"):
        return operation.first, lambda n: as_operation(aten.to.dtype, n, operation.result.dtype)
    if _is_run(operation):
        return given.get("start"), partial(_from_tensor_start, operation)
    if operation.is_one_of("pumice::cached_attention"):
        return given["length"], lambda n: replace(operation, arguments=given | {"end": n, "length": None})
    if operation.is_one_of("full"):
        one = TensorValue(f"{operation.name}_one", operation.result.dtype, ())
        return given["fill_value"], lambda n: [
            operation_of(one.name, aten.to.dtype, [n, one.dtype], {}, one, operation.where),
            as_operation(aten.expand.default, one, given["size"]),
        ]
    if operation.kind in ("aten::select.int", "aten::select_scatter.default"):
        x, skipped = operation.first, [None] * (given["dim"] % len(operation.first.shape))
        if "src" in given:
            return given["index"], lambda n: as_operation(aten.index_put.default, x, [*skipped, n], given["src"])
        return given["index"], lambda n: as_operation(aten.index.Tensor, x, [*skipped, n])
    if operation.is_one_of(*_BINARY) and operation.kind.endswith((".Tensor", ".Scalar")):
        x, target = operation.first, target_of(operation).overloadpacket.Tensor
        # A number never widens the type of a tensor, but another tensor of rank 0 may.
        if isinstance(x, TensorValue) and (x.shape or x.dtype.is_float or x.dtype is pu.i64):
            rest = {name: value for name, value in given.items() if name not in ("self", "other")}
            return given["other"], lambda n: as_operation(target, x, n, **rest)
    return None


def _needed_on_host(graph: ModelGraph, symbols: set[Any]) -> set[Any]:
    needed = symbols_in([graph.outputs, list(graph.updates.values())])
    for operation in graph.operations:
        number = (_with_a_tensor(operation) or [None])[0]
        used = [leaf for leaf in leaves(operation.arguments) if isinstance(leaf, Symbolic)]
        if isinstance(number, Symbolic) and _is_computable(number.expr):
            used.remove(number)
            used = [] if _is_run(operation) else used
        needed |= symbols_in([used, operation.inputs, operation.outputs])
    return needed & symbols


def keep_numbers_on_device(graph: ModelGraph) -> None:
    graph.operations = [step for operation in graph.operations for step in _with_tensor_results(operation)]
    symbols = {symbol for each in graph.operations if (symbol := _item_symbol(each)) is not None}
    if not symbols:
        return
    symbols -= _needed_on_host(graph, symbols)
    items = [each for each in graph.operations if _item_symbol(each) in symbols]
    steps: list[Operation] = []
    for operation in graph.operations:
        found = _with_a_tensor(operation)
        if found is not None and isinstance(found[0], Symbolic) and symbols_in(found[0]) & symbols:
            number = DeviceNumbers(items, operation).tensor(found[0], steps)
            steps += leaves(found[1](number))
        elif operation not in items:
            steps.append(operation)
    graph.operations = steps
    merge_duplicates(graph)


def _while_loop_giving_tensors(*arguments: Any) -> Sequence[torch.Tensor]:
    return [torch.as_tensor(each) for each in torch.ops.higher_order.while_loop(*arguments)]


def _with_tensor_results(operation: Operation) -> list[Operation]:
    """A loop that carries ints gives them as tensors, which are then read like any other."""
    if operation.kind != "while_loop" or not any(isinstance(each, Symbolic) for each in operation.result):
        return [operation]
    items = []
    for position, number in enumerate(operation.result):
        if isinstance(number, Symbolic):
            value = operation.result[position] = TensorValue(f"{operation.name}_{position}", pu.i64, ())
            items.append(operation_of(value.name, aten.item.default, [value], {}, number, operation.where))
    operation.arguments["function"] = _while_loop_giving_tensors
    return [operation, *items]
