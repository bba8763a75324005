"""Matching a call's arguments to a pipeline, as a compiled pipeline does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pumice.runtime.errors import ArgumentError
from pumice.runtime.format.arguments import host_array, integer_value, require_dtype, scalar_value
from pumice.runtime.format.program import MAX_EXTENT, Scalar, SizeSpec

from ..frontend.pipeline import Pipeline
from ..frontend.sources import Input
from ..frontend.variables import Param
from ..ir.expressions import Const, SizeRef
from ..ir.node import Node, walk
from .intervals import exact_value
from .operations import Data, apply


def bind(pipeline: Pipeline, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The argument for each input, and for each size that no input's shape gives."""
    arrays = [declared for declared in pipeline.inputs if isinstance(declared, Input)]
    sourced = {extent.name for array in arrays for extent in array.extents or () if isinstance(extent, SizeRef)}
    sourced |= pipeline.layout_sizes
    inputs, sizes = [item.name for item in pipeline.inputs], [name for name in pipeline.sizes if name not in sourced]
    given = dict(zip(inputs, positional))
    if len(positional) > len(inputs):
        problem = f"takes {len(inputs)} arguments by position, but got {len(positional)}"
    elif unknown := [name for name in keywords if name not in inputs + sizes]:
        problem = f"has no argument '{unknown[0]}'"
    elif repeated := [name for name in keywords if name in given]:
        problem = f"got '{repeated[0]}' both by position and by keyword"
    elif missing := [name for name in inputs + sizes if name not in given and name not in keywords]:
        described = {item.name: describe(item, "argument") for item in pipeline.inputs}
        problem = "is missing " + ", ".join(described.get(name, f"argument '{name}'") for name in missing)
    else:
        return given | dict(keywords)
    usage = ", ".join(inputs + [f"{name}=..." for name in sizes])
    raise ArgumentError(f"'{pipeline.name}' {problem}. Call it as {pipeline.name}({usage}).")


def describe(declared: Input | Param, role: str = "Argument") -> str:
    where = declared.where if isinstance(declared, Input) else declared.node.parameter.where
    return f"{role} '{declared.name}' (declared at {where})"


def checked(pipeline: Pipeline, given: Mapping[str, Any]) -> tuple[dict[Input, Data], dict[str, Data]]:
    """Each input's array, and the value of each Param and size."""
    arrays = {item: _array(item, given[item.name]) for item in pipeline.inputs if isinstance(item, Input)}
    scalars = {item.name: _scalar(item, given[item.name]) for item in pipeline.inputs if isinstance(item, Param)}
    sizes = {name: given[name] for name in pipeline.sizes if name in given}
    for declared, array in arrays.items():
        for extent, length in zip(declared.extents or (), array.shape):
            if isinstance(extent, SizeRef):
                sizes.setdefault(extent.name, length)
    sizes |= dict.fromkeys(pipeline.layout_sizes, 0)  # No definition reads these.
    for name, size in pipeline.sizes.items():
        length = integer_value(SizeSpec(name, None), sizes[name], 0, MAX_EXTENT)
        if length > size.hi or length % size.multiple_of:
            need = f"its max is {size.hi}" if length > size.hi else f"must be a multiple of {size.multiple_of}"
            raise ArgumentError(f"Size '{name}' is {length}, but {need}. Resize the data, or change the Size.")
        scalars[name] = np.int32(length)
    for formula in pipeline.derived:
        values: dict[Node, Data] = {}
        for node in walk((formula,)):
            if node.args:
                with np.errstate(all="ignore"):
                    values[node] = apply(node, [values[arg] for arg in node.args])
            else:
                values[node] = node.dtype.numpy.type(node.value) if isinstance(node, Const) else scalars[repr(node)]
        scalars[repr(formula)] = values[formula]
    for declared, array in arrays.items():
        shape = tuple(exact_value(extent, scalars) for extent in declared.extents or ())
        if array.shape != shape:
            raise ArgumentError(
                f"{describe(declared)} has shape {array.shape}, but {shape} is needed. Pass an array of that shape."
            )
    return arrays, scalars


def _array(declared: Input, value: object) -> Data:
    array = host_array(value, describe(declared))
    require_dtype(array.dtype, declared.dtype, describe(declared))
    if array.ndim != declared.ndim:
        raise ArgumentError(
            f"{describe(declared)} has shape {array.shape}, of rank {array.ndim}, but rank {declared.ndim} is needed. "
            "Reshape it, or add or drop an axis."
        )
    return array.astype(declared.dtype.numpy, copy=False)


def _scalar(declared: Param, value: object) -> Data:
    dtype = declared.dtype
    number = scalar_value(Scalar(declared.name, dtype, declared.node.parameter.where), value)
    return np.array(number, f"u{dtype.itemsize}").view(dtype.numpy) if dtype.is_float else np.array(number, dtype.numpy)


def destination(value: Any, like: Data, subject: str) -> Data:
    """A view of the caller's array that a result can be written to."""
    array = host_array(value, subject) if hasattr(value, "__dlpack__") else None
    if array is None or not array.flags.writeable:
        raise ArgumentError(f"{subject} is written to, but can't be. Pass a writable NumPy array.")
    if array.shape != like.shape or array.dtype.newbyteorder("=") != like.dtype:
        raise ArgumentError(
            f"{subject} is {array.dtype} of shape {array.shape}. Pass {like.dtype} of shape {like.shape}."
        )
    return array
