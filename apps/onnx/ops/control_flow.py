"""If, Loop and Scan. Each becomes a fold on the device if its shapes stay the same and depend on no data.

Otherwise the host reads the condition back, and the branch that is taken, or each step in turn, is inlined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import pumice as pu

from ...nn.importer.graph import ModelGraph, Operation, OperatorSchema, Subgraph, TensorValue
from ...nn.importer.rewrites import rewrite
from ...nn.promotion import convert
from ...nn.tensor import Tensor, require
from ..builder import DataDependence, GraphBuilder, graph_number, new_value, shape_of, type_of, with_shape
from ..graphs import graph_of
from ..sizes import Number, larger
from ..table import reads
from .axes import checked_axis
from .shapes import concat, unsqueeze_axes

Body = Callable[..., list[Any]]
_MOST_INLINED_STEPS = 1000


def _tensors(values: Sequence[Any]) -> list[TensorValue]:
    if not all(isinstance(each, TensorValue) for each in values):
        raise DataDependence("a sequence or an optional in it depends on the data")
    return list(values)


def _like(graph: GraphBuilder, values: Sequence[Any], *leading: Number) -> list[TensorValue]:
    return [new_value(graph.name, type_of(each), [*leading, *shape_of(each)]) for each in _tensors(values)]


def _alike(graph: GraphBuilder, given: Sequence[Any], wanted: Sequence[TensorValue]) -> list[TensorValue]:
    """`given`, with its shapes spelled exactly as those of `wanted`, since a definition can't see the guards."""
    if [each.dtype for each in _tensors(given)] != [each.dtype for each in wanted]:
        raise pu.FormatError("its subgraph gives other outputs than it must")
    for a, b in zip(wanted, given):
        if len(a.shape) != len(b.shape) or not all(map(graph.facts.is_equal, shape_of(a), shape_of(b))):
            raise DataDependence(f"whether a shape in it is that of {a} or of {b} depends on the data")
    return [b if b.shape == a.shape else graph.apply(with_shape, b, shape_of(a)) for a, b in zip(wanted, given)]


def _traced(graph: GraphBuilder, body: Callable[[], list[Any]]) -> ModelGraph:
    with graph.subgraph() as operations:
        return graph_of(operations, _tensors(body()))


def _as_argument(body: ModelGraph, own: Sequence[TensorValue], operands: Sequence[TensorValue]) -> Subgraph:
    """The body gets inputs of its own for the operands, since translation binds them anew at each use."""
    inner = [TensorValue(each.name, each.dtype, each.shape) for each in operands]
    body.inputs = [*own, *inner]
    body.substitute(dict(zip(operands, inner)))
    rewrite(body)
    return Subgraph(body)


def _added(graph: GraphBuilder, kind: str, arguments: dict[str, Any], results: list[TensorValue]) -> list[TensorValue]:
    graph.add(
        Operation(graph.name, kind, arguments, results, graph.where, OperatorSchema(integers=frozenset({"count"})))
    )
    return results


def _checked(x: Tensor, condition: Tensor, wanted: bool, message: str) -> Tensor:
    require(condition.shape, lambda i: convert(condition[i], pu.bool_) == wanted, message)
    return x


def _branches_on_device(graph: GraphBuilder, condition: TensorValue, branches: Sequence[Body]) -> list[TensorValue]:
    bodies: list[ModelGraph] = []
    for position, branch in enumerate(branches):
        try:
            bodies.append(_traced(graph, lambda: _alike(graph, branch(), bodies[0].outputs) if bodies else branch()))  # noqa: B023
        except pu.ArgumentError as problem:
            if graph.can_read_back:
                raise
            # A branch that can't take these shapes is an error only in a call that chooses it.
            first, *others = _tensors(branches[1 - position]())
            message = f"The branch that is chosen doesn't suit these shapes. {problem}".rstrip(".")
            return [graph.apply(_checked, first, condition, bool(position), message), *others]
    operands, results = list(dict.fromkeys(bodies[0].inputs + bodies[1].inputs)), _like(graph, bodies[0].outputs)
    if_true, if_false = (_as_argument(body, [], operands) for body in bodies)
    arguments = {"predicate": condition, "if_true": if_true, "if_false": if_false, "operands": operands}
    return _added(graph, "pumice::cond", arguments, results)


@reads("If")
def if_(graph: GraphBuilder, condition: TensorValue, *, then_branch: Body, else_branch: Body) -> Any:
    condition = graph.reshape(condition, [])
    if graph.followed_sizes(condition) is None:
        try:
            return tuple(_branches_on_device(graph, condition, [then_branch, else_branch]))
        except (pu.UnsupportedError, pu.ArgumentError):
            if not graph.can_read_back:
                raise
    return tuple((then_branch if graph.integer(condition) else else_branch)())


def _folded(
    graph: GraphBuilder,
    steps: Any,
    going: TensorValue | None,
    carried: Sequence[Any],
    scanned: Sequence[TensorValue],
    body: Body,
) -> list[TensorValue]:
    """`pumice::loop`, whose definition says what the body takes and gives."""
    rows = [new_value(graph.name, type_of(each), shape_of(each)[1:]) for each in scanned]
    own = [new_value(graph.name, pu.i64, []), *_like(graph, carried), *rows]
    states = slice(going is not None, (going is not None) + len(carried))

    def step() -> list[TensorValue]:
        given = list(body(*own))
        given[states] = _alike(graph, given[states], carried)
        return given

    traced = _traced(graph, step)
    results = _like(graph, carried) + _like(graph, traced.outputs[states.stop :], steps)
    operands = [each for each in traced.inputs if each not in own]
    arguments = {"count": graph_number(steps), "going": going, "carried": list(carried), "scanned": list(scanned)}
    return _added(
        graph, "pumice::loop", arguments | {"operands": operands, "body": _as_argument(traced, own, operands)}, results
    )


def _loop_on_device(
    graph: GraphBuilder, limit: Any, going: Any, carried: Sequence[Any], body: Body
) -> list[TensorValue]:
    """`body` takes the step's number and the carried values."""
    with graph.subgraph():
        goes_on, *given = _tensors(body(new_value(graph.name, pu.i64, []), *_like(graph, carried)))
        can_stop = going is not None and graph.followed_sizes(goes_on) != [True]
    has_rows, known = len(given) > len(carried), graph.followed_sizes(limit) if limit else None
    if not can_stop and limit and (has_rows or (known and (not going or graph.followed_sizes(going)))):
        steps = larger(graph.size(limit), 0) if not going or graph.integer(going) else 0
        return _folded(graph, steps, None, carried, [], lambda *now: body(*now)[1:])

    def counting(step: TensorValue, done: TensorValue, *now: TensorValue) -> list[TensorValue]:
        goes_on, *given = body(step, *now)
        return [
            graph.reshape(goes_on, []) if can_stop else always,
            graph.apply("add.Tensor", done, 1),
            *given[: len(now)],
        ]

    always, start = graph.constant(True), [graph.of_sizes(0), *carried]
    done, *results = _folded(graph, known[0] if known else limit, going or always, start, [], counting)
    # The rows need their room beforehand, so a second run stacks them, once the host knows how many there are.
    return _folded(graph, graph.size(done), None, carried, [], lambda *now: body(*now)[1:]) if has_rows else results


def _stacked(graph: GraphBuilder, rows: Sequence[Sequence[Any]], wanted: int) -> list[TensorValue]:
    if wanted and not rows:
        raise pu.UnsupportedError("it takes no step, so the shapes of its scan outputs are unknown")
    return [concat(graph, *[unsqueeze_axes(graph, x, axes=[0]) for x in _tensors(each)], axis=0) for each in zip(*rows)]


def _require_few(steps: int, obstacle: Exception) -> None:
    if steps > _MOST_INLINED_STEPS:
        raise pu.UnsupportedError(
            f"it has over {_MOST_INLINED_STEPS} steps, which are too many to compile one by one. "
            f"It can't be one loop on the device, because: {obstacle}"
        )


@reads("Loop", takes_any_value=True)
def loop(graph: GraphBuilder, limit: Any = None, going: Any = None, *carried: Any, body: Body) -> Any:
    if not limit and not going:
        raise pu.UnsupportedError("it has neither a trip count nor a condition, so it never ends")
    limit, going = (each and graph.reshape(_tensors([each])[0], []) for each in (limit, going))

    def step(number: TensorValue, *now: Any) -> list[Any]:
        return body(number, graph.constant(True), *now)

    try:
        return tuple(_loop_on_device(graph, limit, going, carried, step))
    except DataDependence as problem:
        obstacle = problem
    rows, now = [], list(carried)
    for number in count():
        if (limit and graph.facts.is_at_most(graph.size(limit), number)) or (going and not graph.integer(going)):
            break
        _require_few(number + 1, obstacle)
        goes_on, *given = step(graph.of_sizes(number), *now)
        going, now = going and goes_on, given[: len(now)]
        rows.append(given[len(now) :])
    return (*now, *_stacked(graph, rows, len(graph.wanted_outputs) - len(now)))


def _moved(graph: GraphBuilder, x: TensorValue, source: int, destination: int) -> TensorValue:
    axes = list(range(len(x.shape)))
    axes.insert(checked_axis(destination, len(axes)), axes.pop(checked_axis(source, len(axes))))
    return graph.permute(x, axes)


@reads("Scan", since=9)
def scan(
    graph: GraphBuilder,
    *inputs: TensorValue,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    def turned(x: TensorValue, directions: Sequence[int], n: int) -> Any:
        return graph.apply("flip", x, [0]) if n < len(directions) and directions[n] else x

    def axis(axes: Sequence[int], n: int) -> int:
        return axes[n] if n < len(axes) else 0

    if not 0 < num_scan_inputs <= len(inputs):
        raise pu.FormatError(f"it has {len(inputs)} inputs, and can't scan {num_scan_inputs} of them")
    carried, given = list(inputs[:-num_scan_inputs]), enumerate(inputs[-num_scan_inputs:])
    scanned = [turned(_moved(graph, x, axis(scan_input_axes, n), 0), scan_input_directions, n) for n, x in given]
    steps = shape_of(scanned[0])[0]
    scanned = [graph.shaped_as(x, [steps, *shape_of(x)[1:]], "a scanned input") for x in scanned]
    try:
        results = _folded(graph, steps, None, carried, scanned, lambda _, *now: body(*now))
    except DataDependence as obstacle:
        _require_few(graph.facts.fixed(steps), obstacle)
        now, rows = carried, []
        for number in range(graph.facts.fixed(steps)):
            results = body(*now, *[graph.apply("select.int", x, 0, number) for x in scanned])
            now = results[: len(now)]
            rows.append(results[len(now) :])
        results = now + _stacked(graph, rows, len(graph.wanted_outputs) - len(now))
    stacks = enumerate(results[len(carried) :])
    return (
        *results[: len(carried)],
        *[_moved(graph, turned(x, scan_output_directions, n), 0, axis(scan_output_axes, n)) for n, x in stacks],
    )
