"""A pipeline's C functions: NAME.h, and their definitions for NAME.c."""

from __future__ import annotations

from dataclasses import dataclass

from pumice.runtime.dtypes import DType, bool_, f32, f64
from pumice.runtime.format.program import Array, Program, Scalar, SizeSpec
from pumice.runtime.format.values import amounts

from .c_text import MARK, comment, word


@dataclass(frozen=True)
class CParameter:
    """One argument of NAME_run."""

    declared: Array | Scalar | SizeSpec
    variable: str
    is_input: bool
    output: Array | None  # This is the output that the argument holds after a run.


def parameters(program: Program) -> list[CParameter]:
    """Lists NAME_run's arguments: the inputs, the sizes that no input gives, and the outputs that update no input."""
    outputs = {output.buffer: output for output in program.outputs}
    found: dict[str, CParameter] = {}

    def add(declared: Array | Scalar | SizeSpec, role: str, output: Array | None) -> None:
        # With a role in front, no name can be a keyword or a macro.
        variable = f"{role}_{word(declared.name)}"
        while variable in found:
            variable += str(len(found))
        found[variable] = CParameter(declared, variable, role != "out", output)

    for argument in program.inputs:
        updated = outputs.pop(argument.buffer, None) if isinstance(argument, Array) else None
        add(argument, "inout" if updated else "in", updated)
    for size in program.sizes:
        if size.source is None:
            add(size, "given", None)
    for output in outputs.values():
        add(output, "out", output)
    return list(found.values())


def _number_type(dtype: DType) -> str:
    named = {bool_: "bool", f32: "float", f64: "double"}
    return named.get(dtype) or f"{'' if dtype.is_signed else 'u'}int{dtype.bits}_t"


def _declaration(parameter: CParameter, outputs_are_const: bool) -> str:
    declared = parameter.declared
    if isinstance(declared, Array):
        return f"{'const ' if parameter.is_input or outputs_are_const else ''}pumice_array *{parameter.variable}"
    return f"{_number_type(declared.dtype) if isinstance(declared, Scalar) else 'int64_t'} {parameter.variable}"


def _argument(parameter: CParameter) -> str:
    declared, variable = parameter.declared, parameter.variable
    if isinstance(declared, Array):
        return f"{{{variable}, 0}}"
    if isinstance(declared, Scalar) and declared.dtype in (f32, f64):
        return f"{{NULL, pumice_{declared.dtype}_bits({variable})}}"
    return f"{{NULL, (uint64_t){variable}}}"


def _signature(name: str, function: str, given: list[CParameter]) -> str:
    start = f"pumice_status {name}_{function}("
    parts = [f"{name}_handle *handle", *(_declaration(parameter, function == "run") for parameter in given)]
    separator = ", " if len(start + ", ".join(parts)) < 118 else ",\n" + " " * len(start)
    return start + separator.join(parts) + ")"


def _create(name: str) -> str:
    arguments = f"pumice_device *device, const pumice_load_options *options, {name}_handle **handle"
    return f"pumice_status {name}_create({arguments})"


def _description(program: Program, parameter: CParameter) -> str:
    declared = parameter.declared
    if isinstance(declared, SizeSpec):
        return f"the size {declared.name}"
    if isinstance(declared, Scalar):
        is_half = declared.dtype.is_float and declared.dtype.bits == 16
        return f"{declared.dtype}, as its bits" if is_half else str(declared.dtype)
    formulas = amounts(program)
    shape = ", ".join(str(formulas[ref]) for ref in declared.shape)
    remark = ", updated in place" if parameter.is_input and parameter.output else ""
    return f"{declared.dtype}[{shape}]{remark}"


def header(program: Program, name: str, weights_file: str | None) -> str:
    given = parameters(program)
    width = max(len(parameter.variable) for parameter in given)
    listing = "".join(f" *   {p.variable:{width}}  {comment(_description(program, p))}\n" for p in given)
    weights = f"\n * Its weights are in {weights_file}: see pumice_load_options." if weights_file else ""
    return f"""{MARK}
/* The pipeline '{comment(program.name)}', built for the target '{comment(program.target.name)}'. */
#ifndef PUMICE_GENERATED_{name}_H
#define PUMICE_GENERATED_{name}_H

#include "pumice.h"

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {name}_handle {name}_handle;

/* Loads the pipeline. With a NULL device it opens the default one for itself; `options` may be NULL too.{weights} */
{_create(name)};

/* Runs it. The call waits if an output is in host memory; otherwise it may return once the work is submitted.
{listing} */
{_signature(name, "run", given)};

/* Sets each output's dtype, rank and shape to what these inputs give. No elements are touched. */
{_signature(name, "shapes", given)};

void {name}_destroy({name}_handle *handle);

#ifdef __cplusplus
}}
#endif
#endif
"""


def definitions(program: Program, name: str) -> str:
    given = parameters(program)
    calls = "".join(
        f"""
{_signature(name, function, given)} {{
    const pumice_argument arguments[] = {{{", ".join(map(_argument, given))}}};
    return pumice_program_{function}((pumice_program *)handle, arguments);
}}
"""
        for function in ("run", "shapes")
    )
    return f"""
{_create(name)} {{
    pumice_program *program = NULL;
    pumice_status status = pumice_program_create({name}_tables(), device, options, handle ? &program : NULL);
    if (handle) *handle = ({name}_handle *)program;
    return status;
}}
{calls}
void {name}_destroy({name}_handle *handle) {{
    pumice_program_destroy((pumice_program *)handle);
}}
"""
