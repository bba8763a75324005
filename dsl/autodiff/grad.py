"""`pu.grad`: checks its arguments, sweeps over the pipeline from consumers to producers, and shapes the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from pumice.runtime.dtypes import f32

from ..frontend.directives import axis_names
from ..frontend.func import Func, by_fold, open_folds
from ..frontend.location import definition_error, here
from ..frontend.pipeline import Pipeline, refusing_deep_nesting
from ..frontend.promotion import converted
from ..frontend.sources import Input, Source
from ..frontend.variables import Param
from ..ir import build
from ..ir import index as ix
from ..ir.bounds import Interval
from ..ir.expressions import VarRef
from ..ir.node import Node, Op, index_type
from ..lower.analysis.bounds_inference import infer_bounds
from ..lower.analysis.required_regions import RequiredRegion
from .adjoints import Adjoints, Differentiable, is_own_gradient
from .folds import reverse_fold
from .indices import IndexSpace, LoopScope, within
from .terms import adjoint_type, define, guarded, refusal, zero
from .updates import reverse_func

Cotangents = Source | Sequence[Source] | None
_EVERYWHERE = Interval(ix.const(index_type.min), ix.const(index_type.max))


@overload
def grad(output: Func | Sequence[Func], wrt: Source | Param, cotangent: Cotangents = None) -> Func: ...
@overload
def grad(output: Func | Sequence[Func], wrt: Sequence[Source | Param], cotangent: Cotangents = None) -> list[Func]: ...
def grad(output: Func | Sequence[Func], wrt: Any, cotangent: Cotangents = None) -> Func | list[Func]:
    """The gradient of `output` by `wrt`, an Input, a Param or a Func, as a Func of that shape. A list gives a list.

    Without a cotangent, `output` must have rank 0. Otherwise the cotangent is an Input or Func of the output's shape,
    and the result is the gradient of the sum of `output * cotangent`. A list of outputs takes a list of cotangents.
    """
    if open_folds.get():
        raise refusal(here(), "inside the step of a pu.fold", "call it outside, and step from Python")
    targets = [_checked_target(each) for each in (wrt if isinstance(wrt, list | tuple) else [wrt])]
    pairs = [_seeded(*pair) for pair in _paired(output, cotangent)]
    forward = Pipeline("forward", None, [root for root, _ in pairs])
    with refusing_deep_nesting(forward):
        adjoints = _start(forward, targets)
        for root, seeds in pairs:
            adjoints.pass_through(seeds, root)
        found = _sweep(adjoints, forward)
        results = [_result(adjoints, target, found.get(target, {})) for target in targets]
    # The derivatives may not read every input, but a caller shouldn't have to work out which ones they do.
    arguments = Pipeline("both", None, [each for root, seeds in pairs for each in (root, *seeds.values())]).inputs
    for result, target in zip(results, targets):
        own = (target,) if isinstance(target, Input) else () if isinstance(target, Source) else (Param.of(target),)
        result.arguments = (*arguments, *own)
    return results if isinstance(wrt, list | tuple) else results[0]


def _checked_target(target: object) -> Differentiable:
    if not isinstance(target, Source | Param):
        raise definition_error(f"pu.grad differentiates by Inputs, Params and Funcs, not by {target!r}")
    if isinstance(target, Func) and not target.definitions:
        raise definition_error(f"{target.name} is never defined, so nothing has a gradient by it")
    if isinstance(target, Func) and target.fold and (target.fold.parent or target not in target.fold.states):
        raise refusal(here(), f"by {target.name}, which exists only inside a fold's step", "use what it reads instead")
    _require_floats(target.name, target.dtypes if isinstance(target, Source) else (target.dtype,))
    return target if isinstance(target, Source) else target.node


def _require_floats(name: str, dtypes: Sequence[Any]) -> None:
    if not any(dtype.is_float for dtype in dtypes):
        raise definition_error(f"pu.grad needs floats, but {name} is {dtypes[0]}; use a Func that pu.casts it to one")


def _paired(output: Any, cotangent: Any) -> list[tuple[Func, Source | None]]:
    is_list = isinstance(output, list | tuple)
    outputs = list(output) if is_list else [output]
    cotangents = [None] * len(outputs) if cotangent is None else cotangent if is_list else [cotangent]
    if not outputs or not all(isinstance(each, Func) and each.definitions for each in outputs):
        raise definition_error(f"pu.grad differentiates a Func that is defined, or a list of them, not {output!r}")
    if not isinstance(cotangents, list | tuple) or len(cotangents) != len(outputs):
        raise definition_error(
            f"pu.grad has a list of {len(outputs)} outputs, so it needs a list of as many cotangents"
        )
    return list(zip(outputs, cotangents))


def _seeded(output: Func, cotangent: Source | None) -> tuple[Func, dict[int, Func]]:
    """A copy of the output that has a shape, and the adjoint of each of its float components."""
    _require_floats(output.name, output.dtypes)
    point = output.definitions[0].indices
    shape: tuple[Any, ...]
    weights: Sequence[Node]
    if cotangent is None:
        if output.ndim or len(output.dtypes) > 1:
            raise definition_error(
                f"{output.name} isn't a single real number, so pu.grad needs a cotangent of its shape; pass one, or "
                "sum it into a Func of rank 0"
            )
        shape, weights = (), [build.const(f32, 1)]
    else:
        _check_cotangent(output, cotangent)
        shaped = cotangent if output.extents is None else output
        shape, weights = shaped.shape if output.ndim else (), cotangent.calls(point)
    seeds = {
        component: define(Func(f"d_{output.name}", shape), point, [converted(weight, adjoint_type(dtype))])
        for component, (dtype, weight) in enumerate(zip(output.dtypes, weights))
        if dtype.is_float
    }
    return define(Func(output.name, shape), point, output.calls(point)), seeds


def _check_cotangent(output: Func, cotangent: object) -> None:
    if not isinstance(cotangent, Source) or not cotangent.dtypes:
        raise definition_error(f"the cotangent must be an Input, a pu.constant or a defined Func, not {cotangent!r}")
    fixed = [
        pair for pair in zip(output.extents or (), cotangent.extents or ()) if pair[0].op is pair[1].op is Op.CONST
    ]
    same_shape = cotangent.ndim == output.ndim and all(int(a) == int(b) for a, b in fixed)
    if not same_shape or (len(cotangent.dtypes), cotangent.complex_at) != (len(output.dtypes), output.complex_at):
        raise definition_error(
            f"the cotangent {cotangent.name} must have the shape of {output.name}, and as many values at each point, "
            "which are complex where those are"
        )


def _start(forward: Pipeline, targets: Sequence[Differentiable]) -> Adjoints:
    for func in forward.sources:
        if isinstance(func, Func) and func.in_place is not None:
            what = f"{func.name}, which overwrites {func.in_place.name} in place"
            raise refusal(func.where, what, f"define it as a copy of {func.in_place.name}, and update that")
    regions: dict[Any, RequiredRegion] = {
        source: RequiredRegion(function.region, function.is_needed)
        for source, function in infer_bounds(forward).functions.items()
    }
    regions |= {param.node: RequiredRegion((), ix.TRUE) for param in forward.inputs if isinstance(param, Param)}
    active: set[Any] = set(targets)
    for _, members in by_fold(forward.sources):
        funcs = [each for each in members if isinstance(each, Func)]
        if any(not active.isdisjoint(definition.free) for func in funcs for definition in func.definitions):
            active.update(funcs)
    return Adjoints(IndexSpace(forward.sizes), regions, active, set(targets))


def _sweep(adjoints: Adjoints, forward: Pipeline) -> dict[Differentiable, dict[int, Func]]:
    """The adjoint of everything that has one."""
    found: dict[Any, dict[int, Func]] = {}
    for fold, members in reversed(by_fold(forward.sources)):
        if fold is not None:
            found |= reverse_fold(adjoints, fold, members)
            continue
        (source,) = members
        found[source] = adjoints.collect(source)
        if isinstance(source, Func):
            reverse_func(adjoints, source, found[source])
    return found | {each.node: adjoints.collect(each.node) for each in forward.inputs if isinstance(each, Param)}


def _result(adjoints: Adjoints, target: Differentiable, adjoint: dict[int, Func]) -> Func:
    """The adjoint in the target's own types, and zero wherever the output doesn't read the target."""
    if adjoint and is_own_gradient(target):
        return adjoint[0]
    if isinstance(target, Source):
        point: tuple[Node, ...] = tuple(map(VarRef, axis_names(target)))
        shape, dtypes = None if target.extents is None else target.shape, target.dtypes
        result = Func(f"{target.name}_grad", shape, target.value_types)
    else:
        point, shape, dtypes = (), (), (target.dtype,)
        result = Func(f"{target.name}_grad", shape)
    guards = []
    if adjoint and shape is None:
        box, is_needed = adjoints.regions[target]
        scope = LoopScope(adjoints.space, dict.fromkeys(point, _EVERYWHERE))
        inside = [each for var, span in zip(point, box) for each in within(scope.variables[var], span)]
        guards = list(map(scope.writer(), [is_needed, *inside]))
    values = [
        converted(guarded(guards, adjoint[component].calls(point)[0]), dtype) if component in adjoint else zero(dtype)
        for component, dtype in enumerate(dtypes)
    ]
    return define(result, point, values)
