"""A call's arguments, from NAME=VALUE words."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import click
import numpy as np
import pumice as pu
from numpy.typing import NDArray
from pumice import Program
from pumice.aot import Example
from pumice.toolkit import MAX_EXTENT, Array, Scalar, SizeSpec

from ._arrays import read_array
from ._options import typed_path
from ._sources import chosen_entry

Parameter = Array | Scalar | SizeSpec
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def read_arguments(program: Program, words: Mapping[str, str]) -> dict[str, Any]:
    """Turns NAME=VALUE words into a call's arguments. The value of an array is the name of its file."""
    parameters: list[Parameter] = [*program.inputs, *[size for size in program.sizes if size.is_keyword]]
    names = [parameter.name for parameter in parameters]
    unknown, missing = [name for name in words if name not in names], [name for name in names if name not in words]
    if unknown or missing:
        problem = f"has no input {unknown[0]}" if unknown else f"needs {', '.join(missing)}"
        usage = " ".join(f"{p.name}={'FILE' if isinstance(p, Array) else 'NUMBER'}" for p in parameters)
        raise click.UsageError(f"{program.name} {problem}. Give it: {usage or 'no inputs'}")
    return {parameter.name: _read(program, parameter, words[parameter.name]) for parameter in parameters}


def sample_arguments(program: Program, words: Mapping[str, str]) -> dict[str, Any]:
    """Like `read_arguments`, but an array without a file is random, and any size may be given."""
    if missing := unknown_numbers(program, words):
        raise click.UsageError(f"{program.name} needs {', '.join(missing)}. Give each as NAME=NUMBER.")
    named = [size for size in program.sizes if size.source or size.is_keyword]
    parameters: dict[str, Parameter] = {each.name: each for each in (*program.inputs, *named)}
    if unknown := [name for name in words if name not in parameters]:
        raise click.UsageError(f"{program.name} has no input or size {unknown[0]}. It has {', '.join(parameters)}.")
    given = {name: _read(program, parameters[name], text) for name, text in words.items()}
    sizes = []
    for size in named:
        array = given.get(program.inputs[size.source[0]].name) if size.source else None
        if array is not None and size.source:
            sizes.append(array.shape[size.source[1]] if size.source[1] < array.ndim else 0)
            if (stated := given.pop(size.name, sizes[-1])) != sizes[-1]:
                file = words[program.inputs[size.source[0]].name]
                raise click.UsageError(f"{size.name} is {stated}, but {file} has the shape {array.shape}. Remove one.")
        else:
            sizes.append(given.pop(size.name) if size.source else given[size.name])
    values = program.evaluate(given | {size.name: number for size, number in zip(named, sizes)})
    for each in program.inputs:
        if isinstance(each, Array) and each.name not in given:
            given[each.name] = _random(each, [values[ref] for ref in each.shape])
    return given


def unknown_numbers(program: Program, words: Mapping[str, str]) -> list[str]:
    """Returns the names of the sizes and Params for which the words give no value."""
    sizes = [s for s in program.sizes if s.is_keyword or (s.source and program.inputs[s.source[0]].name not in words)]
    scalars = [each for each in program.inputs if isinstance(each, Scalar)]
    needed: list[Parameter] = [*sizes, *scalars]
    return [each.name for each in needed if each.name not in words]


def _random(declared: Array, shape: list[int]) -> NDArray[Any]:
    """Makes a random array. Integers of over 16 bits are only 0 or 1, since they are often used as indices."""
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_EXTENT:
        raise click.UsageError(f"{declared.name} can't have the shape {tuple(shape)}. Give other sizes.")
    dtype, random = declared.dtype, np.random.default_rng(0)
    if dtype.is_float or dtype is pu.c64:
        return np.asarray(random.random(shape, np.float32), dtype.numpy)
    return np.asarray(random.integers(0, dtype.max if dtype.bits <= 16 else 1, shape, dtype.numpy, endpoint=True))


def interpreted_example(
    program: Program | pu.ModuleProgram,
    source: Any,
    entry: str | None,
    words: Mapping[str, str],
    rtol: float,
    atol: float,
) -> Example:
    """`source` is the pipeline or module that the program was built from."""
    if isinstance(program, pu.ModuleProgram):
        entry = str(chosen_entry(program, entry))
        program, source = program[entry], source[entry]
    else:
        chosen_entry(program, entry)
    arguments = read_arguments(program, words)
    inputs, sizes = program.split_arguments(copy.deepcopy(arguments))  # An input may be updated in place.
    return Example(arguments, pu.interpret(source, *inputs, **sizes), rtol, atol, program.name)


def argument_names(program: Program) -> list[str]:
    return [each.name for each in program.inputs] + [size.name for size in program.sizes if size.is_keyword]


def _read(program: Program, parameter: Parameter, text: str) -> Any:
    if isinstance(parameter, Array):
        path = typed_path(text)
        if not path.exists() or path.is_dir():
            raise click.UsageError(
                f"{parameter.name} is an array, and there is no file {text!r}. Give a .npy or an image."
            )
        extents = [program.values[ref] for ref in parameter.shape]
        return read_array(path, parameter.dtype, tuple(v.operands[0] if v.op == "const" else None for v in extents))
    dtype = parameter.dtype if isinstance(parameter, Scalar) else pu.i32
    try:
        if dtype.is_integer:
            return int(text, 16 if "x" in text.lower() else 10)
        return float(text) if dtype.is_float else _TRUTH[text.lower()]
    except (ValueError, KeyError):
        wanted = "a number such as 0.5" if dtype.is_float else "an integer" if dtype.is_integer else "true or false"
        raise click.UsageError(f"{parameter.name} is {text!r}, but must be {wanted}.") from None
