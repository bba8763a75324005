"""Runs a graph whose loops have more steps than one run of a pipeline should.

The runtime records every step of a fold, so a pipeline has room for only so many. Past that, the host takes over the
outermost loops. Everything is still computed on the device, by smaller pipelines that are compiled on first use:

    y = f(x); y = loop(body, y); z = g(y)    becomes    y = f(x); while going: going, y = some_steps(body, y); z = g(y)

A body that has loops of its own runs one step at a time. It is a graph like any other, so it may come back here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]
from numpy.typing import NDArray

from .importer.graph import ModelGraph, Operation, Subgraph, Symbolic, TensorValue, inputs_of
from .importer.symbols import evaluate
from .importer.translate import identifier
from .step_limits import FIRST_LIMIT, limit_name

Sizes: TypeAlias = dict[Any, Any]
# It takes an array for each of a graph's inputs, and gives one for each output.
GraphRunner: TypeAlias = Callable[[Sequence[Any], Sizes], Sequence[Any]]
# It also takes whether each of the graph's loops has a count that is known to fit one run.
GraphLoader: TypeAlias = Callable[[ModelGraph, bool], GraphRunner]

# How many operations one run may have once its loops are unrolled, and the fewest that a step counts as.
MOST_OPERATIONS, _STEP_OPERATIONS = 1 << 17, 32
_STEPS = sympy.Symbol("steps_of_run", integer=True, nonnegative=True)
_RUN = Symbolic(_STEPS)


@dataclass(frozen=True)
class _LoopCost:
    count: Any
    limit: str
    operations: int  # in one step, without those of the inner loops
    inner: Sequence[_LoopCost]

    def unrolled(self, sizes: Sizes, limits: Mapping[str, int]) -> int:
        steps: int = limits[self.limit] if self.limit in limits else max(_number(self.count, {}, sizes), 0)
        return steps * (self.operations + sum(each.unrolled(sizes, limits) for each in self.inner))


def _bodies(operation: Operation) -> list[Operation]:
    subgraphs = [each for each in operation.arguments.values() if isinstance(each, Subgraph)]
    return [inner for each in subgraphs for inner in each.graph.operations]


def _loop_costs(operations: Sequence[Operation]) -> list[_LoopCost]:
    """The outermost loops, also those in branches."""
    found = []
    for operation in operations:
        inner = _loop_costs(body := _bodies(operation))
        if operation.is_one_of("pumice::loop"):
            limit = limit_name(identifier(operation.name))
            found.append(_LoopCost(operation.arguments["count"], limit, max(len(body), _STEP_OPERATIONS), inner))
        else:
            found += inner
    return found


def _number(argument: Any, values: Mapping[TensorValue, Any], sizes: Sizes) -> Any:
    if isinstance(argument, TensorValue):
        return _array(argument, values).item()
    return evaluate(argument.expr, sizes) if isinstance(argument, Symbolic) else argument


def _array(value: TensorValue, values: Mapping[TensorValue, Any]) -> NDArray[Any]:
    return np.asarray(values[value] if value.array is None else value.array)


class LongLoops:
    """A graph whose branches and loops are spelled with the operators of `ops/control_flow.py`."""

    def __init__(self, graph: ModelGraph, load: GraphLoader) -> None:
        self.inputs = graph.inputs
        self._graph, self._load, self._costs = graph, load, _loop_costs(graph.operations)

    def fit_one_run(self, sizes: Sizes, limits: Mapping[str, int]) -> bool:
        return sum(cost.unrolled(sizes, limits) for cost in self._costs) <= MOST_OPERATIONS

    def run(self, arrays: Sequence[Any], sizes: Sizes) -> list[NDArray[Any]]:
        values = dict(zip(self._graph.inputs, map(np.asarray, arrays), strict=True))
        for step in self._steps:
            step(values, sizes)
        return [_array(value, values) for value in self._graph.outputs]

    @cached_property
    def _steps(self) -> list[Callable[[dict[TensorValue, Any], Sizes], None]]:
        steps: list[Callable[[dict[TensorValue, Any], Sizes], None]] = []
        needed = set(self._graph.outputs)
        for has_loops, group in groupby(reversed(self._graph.operations), lambda each: bool(_loop_costs([each]))):
            operations = list(group)
            if has_loops:
                steps += [(_ResumedLoop if each.is_one_of("pumice::loop") else _HostBranch)(each, self._loaded)
                          for each in operations]  # fmt: skip
            else:
                steps.append(_Between(operations[::-1], needed, self._loaded))
            needed.update(value for operation in operations for value in operation.inputs)
        return steps[::-1]

    def _loaded(self, inputs: Sequence[Any], operations: Sequence[Operation], outputs: Sequence[Any]) -> GraphRunner:
        """Compiles some operations. A pipeline's inputs need distinct names, so they are copied and numbered."""
        renamed = {each: TensorValue(f"{each.name}_{n}", each.dtype, each.shape) for n, each in enumerate(inputs)}
        copies, sizes = [replace(each) for each in operations], {*self._graph.sizes, _STEPS}
        graph = replace(self._graph, inputs=[*renamed.values()], operations=copies, outputs=[*outputs], sizes=sizes)
        graph.substitute(renamed)
        return self._load(graph, all(cost.count is _RUN for cost in _loop_costs(copies)))


_Compiler: TypeAlias = Callable[[Sequence[Any], Sequence[Operation], Sequence[Any]], GraphRunner]


class _Between:
    """The operations between two loops."""

    def __init__(self, operations: list[Operation], needed: set[TensorValue], compile: _Compiler) -> None:
        self._inputs = inputs_of(operations)
        self._outputs = [value for operation in operations for value in operation.outputs if value in needed]
        self._run = compile(self._inputs, operations, self._outputs)

    def __call__(self, values: dict[TensorValue, Any], sizes: Sizes) -> None:
        values.update(zip(self._outputs, self._run([values[each] for each in self._inputs], sizes)))


class _HostBranch:
    def __init__(self, branch: Operation, compile: _Compiler) -> None:
        bodies = [branch.arguments[name].graph for name in ("if_false", "if_true")]
        self._branch, self._runs = branch, [compile(each.inputs, each.operations, each.outputs) for each in bodies]

    def __call__(self, values: dict[TensorValue, Any], sizes: Sizes) -> None:
        given = self._branch.arguments
        run = self._runs[bool(_number(given["predicate"], values, sizes))]
        values.update(zip(self._branch.outputs, run([_array(each, values) for each in given["operands"]], sizes)))


class _ResumedLoop:
    """Each run takes what the body does and gives what the body gives, but for several steps if it can."""

    def __init__(self, loop: Operation, compile: _Compiler) -> None:
        self._loop, body = loop, loop.arguments["body"].graph
        (cost,) = _loop_costs([loop])
        self._is_nested = bool(cost.inner)
        self._most_steps = 1 if cost.inner else max(MOST_OPERATIONS // 4 // cost.operations, 1)
        self._run = compile(*((body.inputs, body.operations, body.outputs) if cost.inner else _some_steps(loop)))

    def __call__(self, values: dict[TensorValue, Any], sizes: Sizes) -> None:
        given = self._loop.arguments
        carried, scanned, operands = (
            [_array(each, values) for each in given[name]] for name in ("carried", "scanned", "operands")
        )
        count = math.inf if given["count"] is None else _number(given["count"], values, sizes)
        going = given["going"] is None or _number(given["going"], values, sizes)
        stacks = [[_no_rows(each, sizes)] for each in self._loop.outputs[len(carried) :]]
        done = 0
        while going and done < count:
            # A short loop beside a long one shouldn't pay for many unused steps, so the runs start short.
            steps = int(min(count - done, self._most_steps, max(3 * done, FIRST_LIMIT)))
            rows = [each[done, ...] if self._is_nested else each[done : done + steps] for each in scanned]
            results = list(self._run([np.array(done, np.int64), *carried, *rows, *operands], sizes | {_STEPS: steps}))
            going = given["going"] is None or results.pop(0).item()
            for stack, new in zip(stacks, results[len(carried) :]):
                stack.append(new[None] if self._is_nested else new)
            carried, done = results[: len(carried)], done + steps
        values.update(zip(self._loop.outputs, [*carried, *map(np.concatenate, stacks)]))


def _no_rows(stacked: TensorValue, sizes: Sizes) -> NDArray[Any]:
    assert isinstance(stacked.dtype, pu.DType)
    return np.empty([0, *[_number(extent, {}, sizes) for extent in stacked.shape[1:]]], stacked.dtype.numpy)


def _some_steps(loop: Operation) -> tuple[list[TensorValue], list[Operation], list[TensorValue]]:
    """The inputs, operations and outputs of a graph that goes on with the loop for at most `_STEPS` steps."""
    given, steps = loop.arguments, _RUN
    body, count = given["body"].graph, len(given["carried"])
    number, *rest = body.inputs

    def like(value: TensorValue) -> TensorValue:
        return TensorValue(value.name, value.dtype, value.shape)

    def some_rows(value: TensorValue) -> TensorValue:
        return TensorValue(value.name, value.dtype, (steps, *value.shape[1:]))

    # The body counts from the first step of the whole loop. A loop that may end early carries its condition too.
    first, own_number, own_first = like(number), like(number), like(number)
    going = [] if given["going"] is None else [body.outputs[0]]
    start = [TensorValue.known("going", np.ones(each.shape, np.bool_)) for each in going]
    counting = Operation(number.name, "aten::add.Tensor", {"self": own_number, "other": own_first}, number, loop.where)
    resumed = replace(
        body,
        inputs=[own_number, *map(like, start), *rest, own_first],
        operations=[counting, *body.operations],
        outputs=[*going, *body.outputs],
    )
    carried, scanned, operands = (
        [*map(like, given["carried"])],
        [*map(some_rows, given["scanned"])],
        [*map(like, given["operands"])],
    )
    results = [*map(like, [*going, *loop.outputs[:count]]), *map(some_rows, loop.outputs[count:])]
    arguments: dict[str, Any] = {"count": steps, "going": True if going else None, "carried": [*start, *carried]}
    arguments |= {"scanned": scanned, "operands": [*operands, first], "body": Subgraph(resumed)}
    return [first, *carried, *scanned, *operands], [replace(loop, arguments=arguments, result=results)], results
