"""A call's arguments, from NAME=VALUE words."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import pumice as pu
from pumice.runtime.examples import Example
from pumice.runtime.program import Array, Program, Scalar, SizeSpec

from ._arrays import read_array

Parameter = Array | Scalar | SizeSpec
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def read_arguments(program: Program, words: Mapping[str, str]) -> dict[str, Any]:
    """Arrays come from files, and numbers from the words themselves."""
    parameters: list[Parameter] = [*program.inputs, *[size for size in program.sizes if size.source is None]]
    names = [parameter.name for parameter in parameters]
    unknown, missing = [name for name in words if name not in names], [name for name in names if name not in words]
    if unknown or missing:
        problem = f"has no input {unknown[0]}" if unknown else f"needs {', '.join(missing)}"
        usage = " ".join(f"{p.name}={'FILE' if isinstance(p, Array) else 'NUMBER'}" for p in parameters)
        raise click.UsageError(f"{program.name} {problem}. Give it: {usage or 'no inputs'}")
    return {parameter.name: _read(program, parameter, words[parameter.name]) for parameter in parameters}


def interpreted_example(
    program: Program, pipeline: pu.Pipeline, words: Mapping[str, str], rtol: float, atol: float
) -> Example:
    arguments = read_arguments(program, words)
    sizes = copy.deepcopy(arguments)  # the pipeline may update an input in place
    inputs = [sizes.pop(each.name) for each in program.inputs]
    return Example(arguments, pu.interpret(pipeline, *inputs, **sizes), rtol, atol)


def _read(program: Program, parameter: Parameter, text: str) -> Any:
    if isinstance(parameter, Array):
        path = Path(text).expanduser()  # not every shell expands ~ after an =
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
