"""Recurrences over several states at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .expr import Expr
from .func import Fold, Func, open_fold
from .location import definition_error
from .sources import Source
from .variables import RVar, Var


def fold(axis: RVar, init: Source | Sequence[Source], step: Callable[..., Any]) -> Any:
    """Steps states of any ranks together along `axis`, and returns their final values as Funcs.

    `step` takes a Func for each state's current value (after `axis` itself, if it has one more parameter). It returns
    each state's next value: a Func, or an expression in the Vars of that state's `init`. Its Funcs may use `axis`.
    """
    initial = [init] if isinstance(init, Source) else list(init) if isinstance(init, tuple | list) else []
    if not isinstance(axis, RVar) or not initial or not all(isinstance(source, Source) for source in initial):
        raise definition_error("pu.fold takes an RVar, then init=, a Func or a tuple of Funcs with the initial states")
    if open_fold.get() is not None:
        raise definition_error("a fold can't be nested in another's step; write the inner one as an update")
    group = Fold(axis.node)
    for source in initial:
        state = Func(f"{source.name}_state", None if source.extents is None else source.shape)
        state[_indices(source)] = source[_indices(source)]
        state.fold, state._used_at = group, state.where
        group.states.append(state)
    token = open_fold.set(group)
    try:
        wants_axis = len(inspect.signature(step).parameters) == len(initial) + 1
        results = step(axis, *group.states) if wants_axis else step(*group.states)
        results = [results] if isinstance(init, Source) or not isinstance(results, tuple | list) else results
        if len(results) != len(initial):
            raise definition_error(f"the fold has {len(initial)} states, but its step returns {len(results)} values")
        group.next_values = [_next_value(group, state, result) for state, result in zip(group.states, results)]
    finally:
        open_fold.reset(token)
    return group.states[0] if isinstance(init, Source) else tuple(group.states)


def _indices(source: Source) -> tuple[Expr, ...]:
    if isinstance(source, Func) and source.definitions:
        return tuple(map(Expr, source.definitions[0].indices))
    return tuple(Var(f"d{axis}") for axis in range(source.ndim))


def _next_value(group: Fold, state: Func, result: Any) -> Func:
    """`result` as a Func of the body, so that it is complete before any state changes."""
    if isinstance(result, Func) and result in group.body:
        next_value = result
    else:
        next_value = Func(f"{state.name.removesuffix('_state')}_next")
        next_value[_indices(state)] = result[_indices(state)] if isinstance(result, Source) else result
        if next_value not in group.body:
            next_value.fold = group
            group.body.append(next_value)
    if (next_value.ndim, next_value.value_types) != (state.ndim, state.value_types):
        raise definition_error(
            f"{state.name} has rank {state.ndim} and type {state.value_types}, but its next value {next_value.name} "
            f"has rank {next_value.ndim} and type {next_value.value_types}; make them agree"
        )
    return next_value
