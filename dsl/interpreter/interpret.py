"""`pu.interpret`: a whole pipeline, one Func after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from pumice.runtime.errors import ArgumentError, CheckError
from pumice.runtime.format import log

from ..frontend.func import Fold, Func, by_fold
from ..frontend.module import Module
from ..frontend.pipeline import Outputs, Pipeline, as_pipeline, direct_uses
from ..frontend.sources import Constant, Input, Source
from .arguments import bind, checked, describe, destination
from .definitions import realise
from .evaluator import FIRST_FAILURE, ArrayEvaluator
from .grid import ValueGrid, coordinates
from .modules import HostState, InterpretedModule
from .regions import Box, volume


def interpret(outputs: Outputs | Module, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """What the definitions give, evaluated by NumPy with no schedule and no device. Call it as a compiled pipeline.

    A pipeline's States start from their initial values each time. Given only a Module, it returns one to use as a
    compiled module is used, whose state is NumPy arrays.
    """
    if not isinstance(outputs, Module):
        pipeline = as_pipeline(outputs)
        return _call(pipeline, HostState(pipeline.name, pipeline.states), *args, out=out, **kwargs)
    if args or kwargs or out is not None:
        raise ArgumentError(f'{outputs.name} is a module. Call an entry, as in pu.interpret(module)["name"](...).')
    return InterpretedModule(outputs, _call)


def _call(pipeline: Pipeline, state: HostState, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    given = bind(pipeline, args, kwargs)
    arrays, scalars = checked(pipeline, given)
    arrays |= {each: state[each.name] for each in pipeline.states}
    given |= {each.name: state[each.name] for each in pipeline.states}
    machine = ArrayEvaluator(scalars, realise)
    constants = {source: source.data for source in pipeline.sources if isinstance(source, Constant)}
    for source, array in (*arrays.items(), *constants.items()):
        parts = [array.real, array.imag] if source.complex_at else [array]
        machine.grids[source] = ValueGrid(tuple(map(range, array.shape)), parts, [None] * len(parts))
    funcs = [source for source in pipeline.sources if isinstance(source, Func)]
    results = list(dict.fromkeys([*pipeline.outputs, *[func for func in funcs if func.in_place]]))
    groups = [group for _, group in by_fold(funcs)]
    with np.errstate(all="ignore"):
        machine.regions.infer(groups, results)
        for group, dead in zip(groups, _last_uses(groups, results, machine.regions.deferred)):
            _run(machine, group, 0)
            for source in dead:
                machine.grids.pop(source, None)
    if machine.printed_lines > log.MOST_LINES:
        print(log.lost_lines(machine.printed_lines))
    for func in results:
        _require_no_fault(machine, func)
    return _deliver(pipeline, {func: _values(func, machine.grids[func]) for func in results}, given, out)


def _values(func: Func, grid: ValueGrid) -> list[Any]:
    """An array for each value, with the two parts of a complex one put together."""
    groups = func.grouped(grid.arrays)
    return [np.stack(parts, -1).view(np.complex64)[..., 0] if len(parts) == 2 else parts[0] for parts in groups]


def _last_uses(groups: list[list[Func]], results: list[Func], deferred: set[Source]) -> list[list[Source]]:
    """For each group, the Funcs that nothing reads after it. A deferred Func reads whenever it is read."""
    last: dict[Source, int] = dict.fromkeys(results, len(groups))
    for position in reversed(range(len(groups))):
        for func in reversed(groups[position]):
            until = last.get(func, position) if func in deferred else position
            for source in direct_uses(func):
                last[source] = max(last.get(source, 0), until)
    dead: list[list[Source]] = [[] for _ in range(len(groups) + 1)]
    for source, position in last.items():
        dead[position].append(source)
    return dead[:-1]


def _compute(machine: ArrayEvaluator, funcs: Sequence[Func]) -> None:
    for func in funcs:
        if func in machine.regions.boxes and func not in machine.regions.deferred:
            machine.grids[func] = realise(machine, func, machine.regions.boxes[func])


def _run(machine: ArrayEvaluator, funcs: Sequence[Func], depth: int) -> None:
    """Computes Funcs that are inside `depth` folds, and runs the folds among them."""
    for fold, group in by_fold(funcs, depth):
        if fold is None:
            _compute(machine, group)
        else:
            _run_fold(machine, fold, group[len(fold.states) :])


def _run_fold(machine: ArrayEvaluator, fold: Fold, body: Sequence[Func]) -> None:
    _compute(machine, fold.states)
    pairs = [pair for pair in zip(fold.states, fold.next_values) if pair[0] in machine.grids]
    stops = fold.next_values[-1]
    test_length = body.index(stops) + 1 if fold.until else 0
    for step in machine.regions.steps(fold.axis):
        machine.fold_step[fold.axis] = np.int32(step)
        if fold.until is not None:
            _run(machine, body[:test_length], len(fold.nest))
            _require_no_fault(machine, stops)
            if machine.grids[stops].arrays[0]:
                break
        _run(machine, body[test_length:], len(fold.nest))
        machine.grids |= {state: _values_on(machine, after, machine.grids[state].box) for state, after in pairs}


def _values_on(machine: ArrayEvaluator, func: Func, box: Box) -> ValueGrid:
    if func in machine.grids and machine.grids[func].box == box:
        return machine.grids[func]
    if not volume(box):
        return realise(machine, func, box)
    indices, shape = func.definitions[0].indices, tuple(map(len, box))
    values = machine.evaluate(func.calls(indices), dict(zip(indices, coordinates(box))))
    faults = [None if value.fault is None else np.broadcast_to(value.fault, shape) for value in values]
    return ValueGrid(box, [np.broadcast_to(value.data, shape).copy() for value in values], faults)


def _require_no_fault(machine: ArrayEvaluator, func: Func) -> None:
    for faults in machine.grids[func].faults:
        if faults is not None and faults.max(initial=0) >= FIRST_FAILURE:
            raise CheckError(list(machine.failures)[faults.max() - FIRST_FAILURE].parts[0])
        if faults is not None and faults.any():
            point = np.unravel_index(np.argmax(faults != 0), faults.shape)
            source = list(machine.strays)[faults[point] - 1]
            subject = describe(source) if isinstance(source, Input) else f"'{source.name}' (declared at {source.where})"
            raise ArgumentError(
                f"{subject} is too small: {func.name}{list(map(int, point))} reads outside its shape "
                f"{tuple(map(len, machine.regions.shape(source)))}. Make it larger, pu.clamp the index, or give it a "
                "boundary such as pu.repeat_edge."
            )


def _deliver(pipeline: Pipeline, results: dict[Func, list[Any]], given: dict[str, Any], out: Any) -> Any:
    """Writes the caller's arrays, once nothing can fail, and returns an array for each value of each output."""
    slots = [(func, part) for func in pipeline.outputs for part in range(len(func.value_types))]
    supplied = [None] * len(slots) if out is None else out if isinstance(out, tuple | list) else [out]
    if len(supplied) != len(slots):
        raise ArgumentError(f"out= has {len(supplied)} arrays, but there are {len(slots)} outputs. Pass one for each.")
    targets = {slot: (array, f"Output '{slot[0].name}'") for slot, array in zip(slots, supplied) if array is not None}
    targets |= {(func, 0): (given[func.in_place.name], describe(func.in_place)) for func in results if func.in_place}
    views = {(f, part): destination(array, results[f][part], name) for (f, part), (array, name) in targets.items()}
    for (func, part), view in views.items():
        view[...] = results[func][part]
    arrays = [targets[func, part][0] if (func, part) in targets else results[func][part].copy() for func, part in slots]
    return tuple(arrays) if pipeline.returns_tuple or len(arrays) > 1 else arrays[0]
