"""Constant arrays in text: nested lists, or for large ones their little-endian bytes in base64."""

from __future__ import annotations

import base64
import math
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from pumice.runtime.dtypes import DType, bool_, c64

from ..location import definition_error
from ..sources import Constant, State, constant
from .vocabulary import listing
from .write_expressions import number

_LONGEST_LIST = 256


def read_constant(values: Any, dtype: DType | None = None, shape: Any = None) -> Constant:
    if not isinstance(values, str):
        if shape is not None:
            raise definition_error("a list has its own shape; remove shape=")
        return constant(values, dtype)
    if (
        not isinstance(dtype, DType)
        or not isinstance(shape, tuple)
        or not all(type(n) is int and n >= 0 for n in shape)
    ):
        raise definition_error('base64 data needs a type and a shape, as in constant("AAE=", u8, shape=(2,))')
    try:
        data = base64.b64decode(values, validate=True)
    except ValueError as problem:
        raise definition_error(f"this is not base64 ({problem}); print the pipeline again") from None
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise definition_error(f"{len(data)} bytes don't fill {dtype}{list(shape)}; correct the type or the shape")
    words = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"=u{dtype.itemsize}", copy=False).reshape(shape)
    return constant(np.asarray(words != 0) if dtype is bool_ else words.view(dtype.numpy), dtype, copy=False)


def read_state(name: str, dtype: DType, shape: Any, init: Any = 0) -> State:
    return State(name, dtype, shape, init.data if isinstance(init, Constant) else init)


def write_state(state: State, spell_constant: Callable[[Constant], str]) -> str:
    arguments, init = [str(state.dtype), listing(map(str, state.shape))], state.init
    if init.ndim or state.dtype is c64 or (state.dtype.is_float and np.isnan(init)):
        arguments.append(f"init={spell_constant(Constant(state.name, state.dtype, init))}")
    elif any(init.tobytes()):
        arguments.append(f"init={number(init.item(), state.dtype)}")
    return f"State({', '.join(arguments)})"


def write_constant(source: Constant) -> str:
    data, dtype = source.data, source.dtype
    # A literal can't hold a NaN's payload or a complex number, nor a list an empty array's shape.
    if 0 < data.size <= _LONGEST_LIST and dtype is not c64 and not (dtype.is_float and np.isnan(data).any()):
        lines = textwrap.wrap(_nested(data.tolist(), dtype), 96, break_on_hyphens=False, break_long_words=False)
        return "constant({}, {})".format("\n        ".join(lines), dtype)
    words = np.ascontiguousarray(data).view(f"=u{dtype.itemsize}").astype(f"<u{dtype.itemsize}", copy=False)
    return f'constant("{base64.b64encode(words.tobytes()).decode()}", {dtype}, shape={listing(map(str, data.shape))})'


def _nested(values: Any, dtype: DType) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_nested(value, dtype) for value in values)}]"
    return number(values, dtype)
