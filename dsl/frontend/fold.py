"""Recurrences over several states at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..ir.expressions import Call, RVarRef, VarRef, calls_in
from ..ir.node import Node
from .carried import ValueTypes
from .expr import Expr, condition_node
from .func import Fold, Func, join_body, open_folds
from .location import definition_error
from .sources import Source
from .variables import RVar, Var

MOST_NESTED_FOLDS = 8


def fold(
    axis: RVar, init: Source | Sequence[Source], step: Callable[..., Any], until: Callable[..., Any] | None = None
) -> Any:
    """Steps states of any ranks together along `axis`, and returns their final values as Funcs.

    `step` takes a Func for each state's current value (after `axis` itself, if it has one more parameter). It returns
    each state's next value: a Func, or an expression in the Vars of that state's `init`. Its Funcs may use `axis`.

    `until` takes the same Funcs, and gives one condition for the whole fold. It is tested before each step.
    `step` may run other folds.
    """
    initial = [init] if isinstance(init, Source) else list(init) if isinstance(init, tuple | list) else []
    if not isinstance(axis, RVar) or not initial or not all(isinstance(source, Source) for source in initial):
        raise definition_error("pu.fold takes an RVar, then init=, a Func or a tuple of Funcs with the initial states")
    outer = open_folds.get()
    if any(each.axis is axis.node for each in outer):
        raise definition_error(f"a fold around this one already steps along {axis.name}; give it an RVar of its own")
    if len(outer) >= MOST_NESTED_FOLDS:
        raise definition_error(f"folds nest up to {MOST_NESTED_FOLDS} deep; step through several with one RVar")
    if axis.node.counter is not None:
        raise definition_error(f"a fold takes the same steps at all points, so {axis.name} can't have max=; use until=")
    states = tuple(map(_state_from, initial))
    with defining_fold(axis.node, states) as group:
        results = _called(step, axis, states)
        results = [results] if isinstance(init, Source) or not isinstance(results, tuple | list) else results
        if len(results) != len(initial):
            raise definition_error(f"the fold has {len(initial)} states, but its step returns {len(results)} values")
        group.next_values = [_next_value(group, state, result) for state, result in zip(group.states, results)]
        if until is not None:
            _stop_when(group, _called(until, axis, states))
    return states[0] if isinstance(init, Source) else states


def _state_from(source: Source) -> Func:
    state = Func(f"{source.name}_state", None if source.extents is None else source.shape)
    state[_indices(source)] = source[_indices(source)]
    return state


@contextmanager
def defining_fold(axis: RVarRef, states: Sequence[Func]) -> Iterator[Fold]:
    """Makes these Funcs the states of a new Fold. Funcs that are defined meanwhile, and use its step, join its body."""
    group, outer = Fold(axis), open_folds.get()
    for state in states:
        _add_state(group, state)
        state._used_at = state.where
    token = open_folds.set((*outer, group))
    try:
        yield group
    finally:
        open_folds.reset(token)
    if used := [each for each in outer if each in group.uses]:
        group.parent = used[-1]
        group.parent.uses += used
    group.uses.clear()


def _add_state(group: Fold, state: Func) -> None:
    if state.fold is not None:  # Its initial value comes from the step of a fold around this one.
        state.fold.body.remove(state)
        group.uses.append(state.fold)
    state.fold = group
    group.states.append(state)


def _is_conditional(group: Fold, condition: Node) -> bool:
    """Whether the fold has one step, and a condition that is known beforehand. It can then skip that step."""
    folds = [item.fold for item in condition.free if isinstance(item, Func) and item.fold]
    is_invariant = group.axis not in condition.free and not any(group in each.nest for each in folds)
    return is_invariant and group.axis.extent.lo == group.axis.extent.hi == 1


def _called(function: Callable[..., Any], axis: RVar, states: tuple[Func, ...]) -> Any:
    wants_axis = len(inspect.signature(function).parameters) == len(states) + 1
    return function(axis, *states) if wants_axis else function(*states)


def _stop_when(group: Fold, condition: Any) -> None:
    node = condition_node(condition[()] if isinstance(condition, Source) else condition, "until=")
    free = node.free.difference(each.axis for each in open_folds.get())
    if loose := sorted(item.name for item in free if isinstance(item, VarRef | RVarRef)):
        raise definition_error(
            f"until= gives one condition for the whole fold, but this one differs along {loose[0]}; "
            "reduce it, as in pu.max_over(abs(residual[k]), k) < 1e-6"
        )
    name = group.states[0].name.removesuffix("_state")
    if isinstance(node, Call) and not node.args and node.callee in group.body and len(node.callee.dtypes) == 1:
        group.until = node.callee
        if len(group.until.written) == 1:  # As text, the condition is always such a Func.
            node = group.until.written[0].values[0]
    else:
        group.until = _in_body(group, f"{name}_until", (), Expr(node))
    stopped = Func(f"{name}_stopped")
    stopped[()] = Expr(node) if _is_conditional(group, node) else False
    _add_state(group, stopped)
    group.next_values.append(_in_body(group, f"{name}_stops", (), stopped[()] | group.until[()]))


def _in_body(group: Fold, name: str, indices: tuple[Expr, ...], value: Any) -> Func:
    func = Func(name)
    func[indices] = value
    join_body(group, func)
    return func


def _indices(source: Source) -> tuple[Expr, ...]:
    if isinstance(source, Func) and source.definitions:
        return tuple(map(Expr, source.definitions[0].indices))
    return tuple(Var(f"d{axis}") for axis in range(source.ndim))


def _vars_of(value: Any, state: Func) -> tuple[Expr, ...]:
    """The Vars of the state's `init`. If `value` uses others, those at which it reads the state."""
    own = _indices(state)
    nodes = ValueTypes.of(value, "a fold's step").nodes(value, "the next value")
    used = {item for node in nodes for item in node.free if isinstance(item, VarRef)}
    reads = {call.args for call in calls_in(nodes) if call.callee is state and len(call.args) == len(used)}
    reads = {indices for indices in reads if set(indices) == used}
    return own if used <= {var.node for var in own} or len(reads) != 1 else tuple(map(Expr, reads.pop()))


def _next_value(group: Fold, state: Func, result: Any) -> Func:
    """`result` as a Func of the body, so that it is complete before any state changes."""
    if isinstance(result, Func) and result in group.body:
        next_value = result
    else:
        value = result[_indices(state)] if isinstance(result, Source) else result
        next_value = _in_body(group, f"{state.name.removesuffix('_state')}_next", _vars_of(value, state), value)
    if (next_value.ndim, next_value.value_types) != (state.ndim, state.value_types):
        raise definition_error(
            f"{state.name} has rank {state.ndim} and type {state.value_types}, but its next value {next_value.name} "
            f"has rank {next_value.ndim} and type {next_value.value_types}; make them agree"
        )
    return next_value
