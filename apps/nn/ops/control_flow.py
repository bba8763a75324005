"""Branches and loops over whole tensors, as folds. Their bodies are functions from Tensors to a list of Tensors.

A fold needs a greatest number of steps. Where a loop has none, it gets a limit, and `step_limits.py` or a check makes
sure that no result of an unfinished loop is returned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pumice as pu

from ..promotion import convert
from ..registry import complex_operator, operator
from ..scope import DataCheck, current_scope
from ..sizes import Extent, is_fixed, larger, most, same, same_shape, smaller
from ..step_limits import FIRST_LIMIT, HIGHEST_LIMIT, limit_name
from ..tensor import Scalar, Tensor, define, new_func, splat
from .views import reshape

Body = Callable[..., list[Tensor]]
_ROWS_NEED_A_COUNT = "it has a row for each step, and the number of steps depends on the data"


def stepped(
    count: Extent, start: Sequence[Tensor], step: Body, until: Callable[..., Any] | None = None
) -> list[Tensor]:
    """Replaces the tensors `count` times by what `step(t, *tensors)` gives, or until `until(t, *tensors)` holds."""
    kept = [position for position, each in enumerate(start) if not each.is_empty]
    if same(count, 0) or not kept:
        return list(start)
    t = pu.RVar(f"{current_scope().name}_step", count)

    def tensors(states: Sequence[pu.Func]) -> list[Tensor]:
        found = dict(zip(kept, states))
        return [Tensor(found[n], each.shape) if n in found else each for n, each in enumerate(start)]

    def next_values(*states: pu.Func) -> list[pu.Source]:
        results, sources = step(t, *tensors(states)), list[pu.Source]()
        for old, new in zip(start, results, strict=True):
            if not same_shape(old.shape, new.shape):
                raise pu.UnsupportedError(
                    f"a result's shape must be the same each time, not {old.shape} and {new.shape}"
                )
        for result in [results[position] for position in kept]:
            sources.append(result.func() if result.source in sources else result.source)
        return sources

    stops = until and (lambda *states: until(t, *tensors(states)))
    return tensors(pu.fold(t, [start[position].func() for position in kept], next_values, stops))


def _with_checks_apart(body: Body, *arguments: Any) -> tuple[list[Tensor], list[DataCheck]]:
    checks = current_scope().checks
    before = len(checks)
    results = body(*arguments)
    added, checks[before:] = checks[before:], []
    return results, added


def _checked_steps(
    count: Extent, start: Sequence[Tensor], step: Body, until: Callable[..., Any] | None = None
) -> list[Tensor]:
    """`stepped`, for a step that may check its data. If it does, one more state keeps each check's highest flag."""
    unchecked, checks = _with_checks_apart(stepped, count, start, step, until)
    if not checks:
        return unchecked

    def step_and_check(t: pu.Expr, highest: Tensor, *states: Tensor) -> list[Tensor]:
        results, made = _with_checks_apart(step, t, *states)
        flags = [check.failed[()] for check in made]
        return [define(highest.shape, lambda i: pu.maximum(highest[i], pu.mux(i[0], flags)), "flags"), *results]

    stops = until and (lambda t, _, *states: until(t, *states))
    highest, *results = stepped(count, [splat((len(checks),), pu.i32.min, pu.i32), *start], step_and_check, stops)
    for position, check in enumerate(checks):
        with pu.located(check.failed.where):
            failed = new_func((), "failed")
            failed[()] = highest[position]
        current_scope().checks.append(replace(check, failed=failed))
    return results


def _only_element(value: Tensor | Scalar, dtype: pu.DType) -> pu.Expr:
    return convert(reshape(value, ())[()] if isinstance(value, Tensor) else value, dtype)


def _zeros(shape: Sequence[Extent], dtype: pu.DType) -> Tensor:
    return define(shape, lambda _: pu.cast(dtype, 0), "zeros")


def _if(holds: pu.Expr, body: Body, operands: Sequence[Any], otherwise: list[Tensor]) -> list[Tensor]:
    """What the body gives if the condition holds, as a fold of one step that may end before it."""

    def step(_: pu.Expr, taken: Tensor, *__: Tensor) -> list[Tensor]:
        def inside(x: Tensor) -> Tensor:
            """A fold's step has only the Funcs that depend on its states. Any other would be computed beforehand."""
            return define(x.shape, lambda i: pu.select(taken[()], x[i], pu.cast(x.dtype, 0)), "operand")

        return [taken, *body(*[inside(x) if isinstance(x, Tensor) and x.data is None else x for x in operands])]

    start = [define((), lambda _: holds, "taken"), *otherwise]
    return _checked_steps(1, start, step, lambda *_: ~start[0][()])[1:]


@operator("pumice::cond", fold=False)
@complex_operator("pumice::cond")
def cond(predicate: Tensor | Scalar, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[Tensor]:
    """Both bodies take the operands, and give results of the same shapes. Only the chosen one's checks count."""
    if isinstance(predicate, Tensor) and predicate.splat is not None:
        predicate = predicate.splat
    if isinstance(predicate, int | float):
        return (if_true if predicate else if_false)(*operands)
    holds = _only_element(predicate, pu.bool_)
    zeros = [_zeros(x.shape, x.dtype) for x in _with_checks_apart(if_false, *operands)[0]]
    return _if(~holds, if_false, operands, _if(holds, if_true, operands, zeros))


@operator("pumice::loop", fold=False)
@complex_operator("pumice::loop")
def loop(
    count: Extent,
    going: Tensor | Scalar | None,
    carried: Sequence[Tensor],
    scanned: Sequence[Tensor],
    operands: Sequence[Any],
    body: Body,
) -> list[Tensor]:
    """Runs the body at most `count` times, and for as long as `going` holds. Either may be a Tensor, or None.

    The body takes the step's number, the carried tensors, one row of each scanned tensor, and the operands. It gives
    whether to go on, unless `going` is None; then the next carried tensors; and then any others, of which each step's
    become a row of a result. The loop gives the last carried tensors, and those stacked rows.
    """

    def run_body(t: pu.Expr, *now: Tensor) -> list[Tensor]:
        scope = current_scope()
        rows = [define(x.shape[1:], lambda i, x=x: x[(t, *i)], "row") for x in scanned]  # type: ignore[misc]
        scope.loop_steps.append(t)
        try:
            return body(define((), lambda _: pu.cast(pu.i64, t), "number"), *now, *rows, *operands)
        finally:
            scope.loop_steps.pop()

    if going is None and not isinstance(count, Tensor):
        if is_fixed(count) and count > HIGHEST_LIMIT and current_scope().max_steps is not None:
            raise pu.UnsupportedError(f"a loop in one pipeline may have at most {HIGHEST_LIMIT:,} steps")
        return _counted_loop(larger(count, 0), carried, run_body)
    if scanned:
        raise pu.UnsupportedError(_ROWS_NEED_A_COUNT)
    if going is None:
        return _open_loop(count, True, carried, lambda *now: [splat((), True, pu.bool_), *run_body(*now)])
    return _open_loop(count, going, carried, run_body)


def _counted_loop(count: Extent, carried: Sequence[Tensor], body: Body) -> list[Tensor]:
    rows = _with_checks_apart(body, pu.cast(pu.i32, 0), *carried)[0][len(carried) :]

    def step(t: pu.Expr, *states: Tensor) -> list[Tensor]:
        def with_row(stack: Tensor, row: Tensor) -> Tensor:
            return define(stack.shape, lambda i: pu.select(i[0] == t, row[i[1:]], stack[i]), "stacked")

        results = body(t, *states[: len(carried)])
        return [*results[: len(carried)], *map(with_row, states[len(carried) :], results[len(carried) :])]

    return _checked_steps(count, [*carried, *[_zeros((count, *x.shape), x.dtype) for x in rows]], step)


def _open_loop(count: Extent, going: Tensor | Scalar, carried: Sequence[Tensor], body: Body) -> list[Tensor]:
    """Its first state counts the steps that are known to be needed: those so far, and one more if the loop goes on."""
    scope = current_scope()
    name, is_bounded = limit_name(scope.name), count is not None and not isinstance(count, Tensor)

    def needed(done: Any, goes_on: Tensor | Scalar) -> Tensor:
        holds = _only_element(goes_on, pu.bool_)
        if count is not None:
            holds &= pu.cast(pu.i64, done) < _only_element(count, pu.i64)
        return define((), lambda _: done + pu.cast(pu.i32, holds), "needed")

    def step(t: pu.Expr, _: Tensor, *states: Tensor) -> list[Tensor]:
        goes_on, *results = body(t, *states)
        if len(results) > len(states):
            raise pu.UnsupportedError(_ROWS_NEED_A_COUNT)
        return [needed(t + 1, goes_on), *results]

    def at_most(limit: Extent) -> list[Tensor]:
        return _checked_steps(limit, [needed(0, going), *carried], step, lambda t, steps, *_: steps[()] <= t)

    if is_bounded and most(count) <= FIRST_LIMIT:
        return at_most(larger(count, 0))[1:]
    if scope.max_steps is None:
        steps, *results = at_most(pu.Size(name))
        beyond = new_func((), "beyond")
        beyond[()] = steps[()] - pu.Size(name)
        scope.checks.append(DataCheck(beyond, f"A loop hasn't ended after {HIGHEST_LIMIT:,} steps", name))
        return results
    is_stated = is_bounded and not (is_fixed(count) and count > HIGHEST_LIMIT)
    limit = smaller(larger(count, 0), HIGHEST_LIMIT) if is_stated else scope.max_steps
    steps, *results = at_most(limit)
    message = f"A loop hasn't ended after {most(limit):,} steps" + ("" if is_stated else ". Give a higher max_steps")
    return [define(x.shape, lambda i, x=x: pu.require(steps[()] <= limit, x[i], message)) for x in results]  # type: ignore[misc]
