"""Makes a pipeline whose result is one of another pipeline's intermediate Funcs, for `Compiled.inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pumice.runtime.errors import ArgumentError

from ..frontend.func import Func
from ..frontend.pipeline import Pipeline
from ..frontend.variables import Var
from ..ir import build
from ..ir import index as ix
from ..ir.expressions import ParamRef, SizeRef
from ..ir.node import Node
from ..lower.analysis.bounds_inference import infer_bounds


def exposing(pipeline: Pipeline, wanted: Func | str, numbers: Mapping[str, Any]) -> Pipeline:
    """`numbers` has the call's sizes and Params by name. They decide the region of a Func that has no shape."""
    func = _find(pipeline, wanted)
    if func.extents is not None or func.ndim == 0:
        return Pipeline(func.name, pipeline.inputs, func)
    function = infer_bounds(pipeline).functions[func]

    def evaluated(node: Node) -> int:
        symbols = [each for each in node.free if isinstance(each, SizeRef | ParamRef)]
        return int(build.substitute(node, {each: ix.const(int(numbers[each.name])) for each in symbols}))

    is_needed = evaluated(function.is_needed)
    copy = Func(func.name, [max(evaluated(span.extent), 0) if is_needed else 0 for span in function.region])
    indices = tuple(Var(f"d{axis}") for axis in range(func.ndim))
    copy[indices] = func[tuple(index + evaluated(span.lo) for index, span in zip(indices, function.region))]
    return Pipeline(func.name, pipeline.inputs, copy)


def unshared(pipeline: Pipeline, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with a copy of each array that `pipeline` would update in place."""
    updated = {func.in_place.name for func in pipeline.sources if isinstance(func, Func) and func.in_place}
    return {name: np.asarray(value).copy() if name in updated else value for name, value in arguments.items()}


def _find(pipeline: Pipeline, wanted: Func | str) -> Func:
    funcs = {name: source for source, name in pipeline.names.items() if isinstance(source, Func)}
    func = funcs.get(wanted) if isinstance(wanted, str) else next((f for f in funcs.values() if f is wanted), None)
    if func is None:
        raise ArgumentError(f"{wanted!r:.60} is no Func of {pipeline.name}. Pass one of: {', '.join(funcs):.300}.")
    if func.fold is not None and (func.fold.parent or func not in func.fold.states):
        raise ArgumentError(f"{func.name} has other values at each step of its fold. Inspect a state of the fold.")
    return func
