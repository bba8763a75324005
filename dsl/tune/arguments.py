"""The arguments of the call that a pipeline is tuned for, and the sizes that they imply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from pumice.runtime.errors import ArgumentError

from ..frontend.pipeline import Pipeline
from ..frontend.sources import Input
from ..ir.expressions import SizeRef


def named_arguments(pipeline: Pipeline, arguments: object) -> dict[str, Any]:
    names = [each.name for each in pipeline.inputs]
    if isinstance(arguments, Sequence) and not isinstance(arguments, str) and len(arguments) == len(names):
        return dict(zip(names, arguments))
    if isinstance(arguments, Mapping) and all(name in arguments for name in names):
        return dict(arguments)
    raise ArgumentError(
        f"Tuning {pipeline.name} needs a typical call's arguments. "
        f"Give a dict or a list with {', '.join(names) or 'nothing in it'}."
    )


def sizes_of(pipeline: Pipeline, arguments: Mapping[str, Any]) -> dict[str, int]:
    """The Sizes and integer Params of a call. Whether they are valid is left to the call itself."""
    sizes = {name: int(value) for name, value in arguments.items() if isinstance(value, Integral)}
    for each in pipeline.inputs:
        if isinstance(each, Input):
            for extent, size in zip(each.extents or (), np.shape(arguments[each.name])):
                if isinstance(extent, SizeRef):
                    sizes[extent.name] = size
    return dict(sorted(sizes.items()))
