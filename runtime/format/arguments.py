"""Matching a call's arguments to a Program, and refusing those that don't fit."""

from __future__ import annotations

import math
import operator
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import DType, bf16, from_numpy
from ..errors import ArgumentError
from .parts import MAX_EXTENT, Array, ProgramData, Scalar, SizeSpec
from .strides import Strided, may_overlap_itself, same_places, set_layout_sizes, strided_arrays
from .values import ValueEvaluator

_FLOAT_CODES = {"f16": "<e", "f32": "<f", "f64": "<d"}


def describe(declared: Array | Scalar | SizeSpec, role: str = "Argument") -> str:
    where = "" if isinstance(declared, SizeSpec) else declared.where
    return f"{role} '{declared.name}'" + (f" (declared at {where})" if where else "")


def host_array(value: Any, subject: str) -> NDArray[Any]:
    """Returns a NumPy view of an array, a tensor or the like. `subject` names the value in errors."""
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"{subject} is a masked array, whose mask would be lost. Pass its .filled(value).")
    try:
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{subject} can't be read as an array: {error}. Pass a NumPy array.") from error
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"{subject} is a {type(value).__name__}, not an array of numbers. Pass a NumPy array.")
    return array


def _from_dlpack(tensor: Any) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return _from_torch(torch, tensor)
    array = np.from_dlpack(tensor)
    if array.flags.owndata and array.size:  # NumPy answers a null pointer with uninitialised memory of its own.
        raise ValueError("it has no memory to share")
    return array


def _from_torch(torch: Any, tensor: Any) -> NDArray[Any]:
    """Reads a tensor without DLPack, which exports the memory of a lazy tensor as if it held the elements.

    For example, `z.conj().imag` is `z`'s own memory and a flag that says to negate it. Such a tensor is copied, and the
    copy is read-only, since a write to it would never reach the caller.
    """
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    if is_lazy:
        tensor = tensor.clone()
    if tensor.dtype is torch.bfloat16 and not tensor.requires_grad:  # NumPy has no bfloat16 of its own.
        array: NDArray[Any] = tensor.view(torch.int16).numpy().view(bf16.numpy)
    else:
        array = tensor.numpy()
    if is_lazy:
        array.flags.writeable = False
    return array


def require_dtype(given: np.dtype[Any], wanted: DType, subject: str) -> None:
    if from_numpy(given) is not wanted:
        module = "ml_dtypes" if wanted.name == "bf16" else "np"
        raise ArgumentError(
            f"{subject} has dtype {given}, but {wanted} is needed. Convert it with .astype({module}.{wanted.numpy})."
        )


def integer_value(declared: Scalar | SizeSpec, value: Any, low: int, high: int) -> int:
    try:
        number = int(value) if isinstance(value, np.bool_) else operator.index(value)
    except TypeError:
        raise ArgumentError(f"{describe(declared)} is {value!r:.60}, but an integer is needed. Pass an int.") from None
    if not low <= number <= high:
        raise ArgumentError(f"{describe(declared)} is {number}, which is out of range. Pass {low} to {high}.")
    return number


def scalar_value(declared: Scalar, value: Any) -> int:
    """Checks a Param's argument. It returns the value of an integer or bool, and the bits of a float."""
    dtype = declared.dtype
    if not dtype.is_float:
        return integer_value(declared, value, dtype.min, dtype.max)
    try:
        if type(value) is not float and (isinstance(value, str | bytes) or np.ndim(value) or np.iscomplexobj(value)):
            raise TypeError
        number = float(value)
        if dtype.name in _FLOAT_CODES:
            return int.from_bytes(struct.pack(_FLOAT_CODES[dtype.name], number), "little")
        with np.errstate(over="ignore"):
            rounded = np.array(number).astype(dtype.numpy)
        if math.isfinite(number) and not np.isfinite(rounded):
            raise OverflowError
        return int(rounded.view(np.uint16))
    except (TypeError, ValueError):
        raise ArgumentError(f"{describe(declared)} is {value!r:.60}, but one number is needed. Pass a float.") from None
    except OverflowError:
        raise ArgumentError(
            f"{describe(declared)} is out of range for {dtype}. Pass a smaller number, or declare a wider type."
        ) from None


class CallSignature:
    """A Program's parameters: its inputs, then the sizes that no input's shape gives."""

    def __init__(self, program: ProgramData) -> None:
        self.program = program
        self.parameters: list[Array | Scalar | SizeSpec] = [*program.inputs]
        self.parameters += [size for size in program.sizes if size.is_keyword]
        self.evaluator = ValueEvaluator(program)
        self.strided = strided_arrays(program)
        self._names = [parameter.name for parameter in self.parameters]
        # A model has many caches of one shape, and a call at a new position would check each of them again.
        self._output_of_each_shape = [*{each.shape: each for each in reversed(program.outputs)}.values()][::-1]

    def awaits(self, name: str, positional: Sequence[object]) -> bool:
        """Whether the program still needs an argument of this name. If so, a keyword such as `out` is for that."""
        return name in self._names[len(positional) :]

    def bind(self, positional: Sequence[object], keywords: Mapping[str, object]) -> list[object]:
        """Returns one argument for each parameter, or raises an error that shows how to call the program."""
        remaining = self._names[len(positional) :]
        too_many = len(positional) > len(self.program.inputs)
        if not too_many and len(keywords) == len(remaining) and all(name in keywords for name in remaining):
            return [*positional, *[keywords[name] for name in remaining]]
        if too_many:
            problem = f"takes {len(self.program.inputs)} arguments by position, but got {len(positional)}"
        elif unknown := [name for name in keywords if name not in self._names]:
            problem = f"has no argument '{unknown[0]}'"
        elif repeated := [name for name in keywords if name not in remaining]:
            problem = f"got '{repeated[0]}' both by position and by keyword"
        else:
            missing = (p for p in self.parameters[len(positional) :] if p.name not in keywords)
            problem = "is missing " + ", ".join(describe(parameter, "argument") for parameter in missing)
        usage = ", ".join(f"{p.name}=..." if isinstance(p, SizeSpec) else p.name for p in self.parameters)
        raise ArgumentError(f"'{self.program.name}' {problem}. Call it as {self.program.name}({usage}).")

    def evaluate(self, arguments: Sequence[Any], on_device: Mapping[int, Strided] | None = None) -> list[int]:
        """Checks a call and returns Program.values. Each argument is an array, or has already been made an int.

        `on_device` has, by buffer, the device arrays that are given for arguments that declare strides.
        """
        program = self.program
        arrays = [(p, argument) for p, argument in zip(program.inputs, arguments) if isinstance(p, Array)]
        for declared, array in arrays:
            require_dtype(array.dtype, declared.dtype, describe(declared))
            if len(array.shape) != len(declared.shape):
                raise ArgumentError(
                    f"{describe(declared)} has shape {array.shape}, of rank {len(array.shape)}, but rank "
                    f"{len(declared.shape)} is needed. Reshape it, or add or drop an axis."
                )
            _check_extents(declared, array.shape, "Argument")
        by_keyword = iter(arguments[len(program.inputs) :])
        sizes = [
            arguments[s.source[0]].shape[s.source[1]] if s.source else next(by_keyword) if s.is_keyword else 0
            for s in program.sizes
        ]
        params = {position: arguments[position] for position in self.evaluator.params}
        if self.strided:
            set_layout_sizes(program, sizes, lambda sizes: self.evaluator(sizes, params), on_device or {})
        for spec, size in zip(program.sizes, sizes):
            self._check_size(spec, size)
        values = self.evaluator(sizes, params)
        for declared, array in arrays:
            if array.shape != (shape := tuple(values[ref] for ref in declared.shape)):
                given = ", ".join(f"{s.name} = {n}" for s, n in zip(program.sizes, sizes) if s.source or s.is_keyword)
                raise ArgumentError(
                    f"{describe(declared)} has shape {array.shape}, but {shape} is needed"
                    f"{f' when {given}' if given else ''}. Pass an array of that shape."
                )
        for declared in self.strided:
            self._check_strides(declared, values, (on_device or {}).get(declared.buffer))
        for check in program.checks:
            if not values[check.condition]:
                raise ArgumentError(_fill(check.message, [values[ref] for ref in check.details]))
        for output in self._output_of_each_shape:
            _check_extents(output, tuple(values[ref] for ref in output.shape), "Output")
        return values

    def _check_strides(self, declared: Array, values: Sequence[int], given: Strided | None) -> None:
        shape, strides = (tuple(values[ref] for ref in refs) for refs in (declared.shape, declared.strides or ()))
        if given and given.shape == shape and not same_places(shape, given.strides, strides):
            raise ArgumentError(
                f"{describe(declared)} has the strides {given.strides}, in elements, but {strides} are needed. "
                'Pass an array with those, or declare a stride by a name, such as "pitch", to accept any.'
            )
        is_only_read = given is not None and all(each.buffer != declared.buffer for each in self.program.outputs)
        if min(strides, default=0) < 0 or (not is_only_read and may_overlap_itself(shape, strides)):
            raise ArgumentError(
                f"{describe(declared)} would have the shape {shape} and the strides {strides}, in elements, "
                "which are negative or overlap. Pass a smaller array, or declare larger strides."
            )

    def _check_size(self, spec: SizeSpec, size: int) -> None:
        origin = ""
        if spec.offset_of is not None and size % spec.multiple_of:
            array = next(each for each in self.strided if each.buffer == spec.offset_of)
            raise ArgumentError(
                f"{describe(array)} must start on a multiple of {spec.multiple_of * array.dtype.itemsize} bytes. "
                "Start the slice elsewhere, or declare a smaller align."
            )
        if spec.stride_of:
            array = next(each for each in self.strided if each.buffer == spec.stride_of[0])
            origin = f", the stride of axis {spec.stride_of[1]} of {describe(array, 'argument')}"
        if spec.source:
            origin = f", from axis {spec.source[1]} of {describe(self.program.inputs[spec.source[0]], 'argument')}"
        if size > spec.max:
            raise ArgumentError(
                f"Size '{spec.name}' is {size}{origin}, but its max is {spec.max}. Pass less data, or raise the max."
            )
        if size % spec.multiple_of:
            raise ArgumentError(
                f"Size '{spec.name}' is {size}{origin}, but must be a multiple of {spec.multiple_of}. "
                "Pad the data, or declare the size without multiple_of."
            )


def _fill(message: str, details: list[int]) -> str:
    """Replaces {0}, {1}... and doubled braces. str.format would be unsafe, since the message comes from a file."""
    replacements = {"{{": "{", "}}": "}"} | {f"{{{i}}}": str(detail) for i, detail in enumerate(details)}
    return re.sub(r"\{\{|\}\}|\{\d+\}", lambda match: replacements.get(match[0], match[0]), message)


def _check_extents(declared: Array, shape: tuple[int, ...], role: str) -> None:
    if any(extent < 0 for extent in shape):
        raise ArgumentError(
            f"{describe(declared, role)} would have the negative shape {shape}: an input is too small. "
            "Pass larger inputs or sizes."
        )
    if max((math.prod(shape), *shape)) > MAX_EXTENT:
        raise ArgumentError(
            f"{describe(declared, role)} has shape {shape}, but the limit is {MAX_EXTENT:,} elements. "
            "Process the data in smaller parts."
        )
