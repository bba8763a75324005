"""Spells `torch.cond`, `torch.while_loop`, `scan` and `map` with the two operators of `ops/control_flow.py`.

PyTorch's operation stays in the graph until translation, so that it can run on the CPU if a body can't be translated.
A loop's condition is tested once before the loop, and then at the end of each step:

    while_loop(test, step, x)    becomes    loop(going=test(x), body=lambda x: (test(step(x)), step(x)), x)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pumice as pu
import torch

from ..folding import drop_unused, fold_constants, merge_duplicates
from ..graph import ModelGraph, Operation, Subgraph, Symbolic, TensorValue, leaves, symbols_in
from ..rewrites import rewrite
from .device_numbers import DeviceNumbers, keep_numbers_on_device
from .guards import Guards
from .mutation import remove_mutation
from .operations import operation_of, plain
from .reader import empty_graph, read_module
from .strides import reads_memory

CONTROL_FLOW = "cond", "while_loop", "scan", "map_impl"


def control_flow_steps(operation: Operation, guards: Guards) -> list[Operation]:
    given = operation.arguments["args"]
    if operation.arguments["kwargs"] or not all(isinstance(each, TensorValue) for each in leaves(operation.result)):
        raise pu.UnsupportedError("it changes its operands, or gives a result that is no tensor")
    reader, before = _BodyReader(operation, guards), list[Operation]()
    match operation.kind:
        case "cond":
            predicate, if_true, if_false, operands = given
            arguments = {"predicate": predicate, "operands": _variable(operands)}
            arguments |= {"if_true": reader.branch(if_true, operands), "if_false": reader.branch(if_false, operands)}
            return [Operation(operation.name, "pumice::cond", arguments, operation.result, operation.where)]
        case "while_loop":
            before, arguments = reader.while_loop(*given)
        case "scan":
            arguments = reader.scan(*given)
        case _:
            arguments = reader.scan(given[0], [], *given[1:])
    return [*before, Operation(operation.name, "pumice::loop", arguments, operation.result, operation.where)]


def may_loop(operation: Operation) -> bool:
    """Whether it is a loop, or a branch with one somewhere inside."""
    if operation.kind != "cond":
        return operation.kind in CONTROL_FLOW
    bodies = [each for branch in operation.arguments["args"][1:3] for each in branch.modules()]
    nodes = [node for body in bodies if isinstance(body, torch.fx.GraphModule) for node in body.graph.nodes]
    return any(getattr(node.target, "__name__", "") in CONTROL_FLOW[1:] for node in nodes)


def _is_variable(operand: Any) -> bool:
    return isinstance(operand, TensorValue) and operand.constant is None


def _variable(operands: Sequence[Any]) -> list[TensorValue]:
    """The operands that a body takes as arguments. It holds the others, so that they can be folded and packed."""
    return [each for each in operands if _is_variable(each)]


def _parameter(like: TensorValue, skipped_axes: int = 0) -> TensorValue:
    example = None if skipped_axes else like.example
    return TensorValue(like.name, like.dtype, like.shape[skipped_axes:], example=example)


def _bound(operands: Sequence[Any]) -> list[Any]:
    return [_parameter(each) if _is_variable(each) else each for each in operands]


class _BodyReader:
    def __init__(self, operation: Operation, guards: Guards) -> None:
        self._operation, self._guards = operation, guards
        self._step = TensorValue(f"{operation.name}_step", pu.i64, ())

    def _read(self, module: torch.fx.GraphModule, arguments: Sequence[Any], graph: ModelGraph) -> list[Any]:
        """Appends the module's operations to `graph`. An int that a loop carries is given and taken as a tensor."""
        operations, given = list[Operation](), []
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments):
            number = plain(node.meta.get("val"))
            if isinstance(number, Symbolic) and isinstance(argument, TensorValue):
                item, where = torch.ops.aten.item.default, self._operation.where
                operations.append(operation_of(node.name, item, [argument], {}, number, where))
                argument = number
            given.append(argument)
        results = leaves(read_module(module, given, operations, inside=self._operation))
        numbers = DeviceNumbers(operations, self._operation)
        results = [each if isinstance(each, TensorValue) else numbers.tensor(each, operations) for each in results]
        part = empty_graph(graph.inputs)
        part.operations, part.outputs = operations, results
        keep_numbers_on_device(part)
        graph.operations += part.operations
        return results

    def _prepared(self, graph: ModelGraph) -> Subgraph:
        """After the passes that a whole model goes through."""
        if symbols_in([each.arguments for each in graph.operations]):
            self._guards.note_operations(graph.operations)
        known = symbols_in(self._operation.arguments)
        graph.operations = [each for each in graph.operations if not _asserts_about(each, known)]
        if reads_memory(graph) or not remove_mutation(graph):
            raise pu.UnsupportedError("its body depends on how tensors are laid out, or writes through a view")
        fold_constants(graph)
        merge_duplicates(graph)
        drop_unused(graph)
        rewrite(graph)
        return Subgraph(graph)

    def branch(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> Subgraph:
        bound = _bound(operands)
        graph = empty_graph(_variable(bound))
        graph.outputs = self._read(module, bound, graph)
        return self._prepared(graph)

    def scan(self, module: Any, carried: list[Any], scanned: list[Any], operands: list[Any]) -> dict[str, Any]:
        changing, bound = [*map(_parameter, carried), *[_parameter(each, 1) for each in scanned]], _bound(operands)
        graph = empty_graph([self._step, *changing, *_variable(bound)])
        graph.outputs = self._read(module, [*changing, *bound], graph)
        arguments = {"count": scanned[0].shape[0], "going": None, "carried": carried, "scanned": scanned}
        return arguments | {"operands": _variable(operands), "body": self._prepared(graph)}

    def while_loop(
        self, test: Any, step: Any, carried: list[Any], operands: list[Any]
    ) -> tuple[list[Operation], dict[str, Any]]:
        """The operations that come before the loop, and its arguments."""
        first = empty_graph([])
        numbers = DeviceNumbers([], self._operation)
        start = [each if isinstance(each, TensorValue) else numbers.tensor(each, first.operations) for each in carried]
        first.outputs = [*self._read(test, [*start, *operands], first), *start]
        self._prepared(first)
        going, *start = first.outputs

        changing, bound = [*map(_parameter, start)], _bound(operands)
        graph = empty_graph([self._step, *changing, *_variable(bound)])
        following = self._read(step, [*changing, *bound], graph)
        graph.outputs = [*self._read(test, [*following, *bound], graph), *following]
        body = self._prepared(graph)
        count, is_exact = _trip_count(graph, start)
        if is_exact:
            going, graph.outputs = None, graph.outputs[1:]
            drop_unused(graph)
        arguments = {"count": count, "going": going, "carried": start, "scanned": []}
        return first.operations, arguments | {"operands": _variable(operands), "body": body}


def _asserts_about(operation: Operation, sizes: set[Any]) -> bool:
    """Such an assertion has become a guard."""
    return operation.is_one_of("_assert_scalar") and symbols_in(operation.first) <= sizes


def _whole_number(operand: Any) -> Any:
    """An int, a size or an integer constant as a SymPy expression or an int, and anything else as None."""
    if isinstance(operand, TensorValue):
        array = operand.array
        return array.item() if array is not None and array.size == 1 and array.dtype.kind == "i" else None
    if isinstance(operand, Symbolic):
        return operand.expr if operand.expr.is_integer else None
    return operand if type(operand) is int else None


def _trip_count(body: ModelGraph, start: Sequence[TensorValue]) -> tuple[Any, bool]:
    """The most steps that a test such as `i < n` allows a counter that goes up by 1, and if it is the only test."""
    producers = {value: operation for operation in body.operations for value in operation.outputs}
    going, *following = body.outputs
    tests = [going]
    for value in tests:
        test = producers.get(value)
        if test and test.is_one_of("__and__", "bitwise_and", "logical_and"):
            tests += test.inputs
        elif test and test.is_one_of("lt", "le") and following.count(test.first) == 1:
            position = following.index(test.first)
            bound = test.arguments["other"]
            if (made := producers.get(bound)) and made.is_one_of("scalar_tensor") and bound.dtype is pu.i64:
                bound = made.first
            first, end = _whole_number(start[position]), _whole_number(bound)
            if first is not None and end is not None and _counts(producers.get(test.first), body.inputs[position + 1]):
                count = end - first + int(test.is_one_of("le"))
                return count if isinstance(count, int) else Symbolic(count), value is going
    return None, False


def _counts(operation: Operation | None, counter: TensorValue) -> bool:
    if operation is None or not operation.is_one_of("add") or counter.dtype not in (pu.i32, pu.i64):
        return False
    terms = [operation.first, operation.arguments["other"]]
    return operation.arguments["alpha"] == 1 and counter in terms and 1 in map(_whole_number, terms)
