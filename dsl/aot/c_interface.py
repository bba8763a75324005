"""A pipeline's or a module's C functions: NAME.h, and their definitions for NAME.c."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pumice.runtime.dtypes import DType, bool_, f32, f64
from pumice.runtime.format.program import Array, ModuleProgram, Program, Scalar, SizeSpec
from pumice.runtime.format.values import amounts

from .c_text import MARK, braces, comment, word
from .variants import entries_by_variant


@dataclass(frozen=True)
class CParameter:
    """One argument of NAME_run."""

    declared: Array | Scalar | SizeSpec
    variable: str
    is_input: bool
    output: Array | None  # This is the output that the argument holds after a run.


def parameters(program: Program) -> list[CParameter]:
    """Lists NAME_run's arguments: the inputs, the sizes that no input gives, and the outputs that update nothing."""
    outputs = {each.buffer: each for each in program.outputs if program.buffers[each.buffer].kind != "state"}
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
        if size.is_keyword:
            add(size, "given", None)
    for output in outputs.values():
        add(output, "out", output)
    return list(found.values())


def _number_type(dtype: DType) -> str:
    named = {bool_: "bool", f32: "float", f64: "double"}
    return named.get(dtype) or f"{'' if dtype.is_signed else 'u'}int{dtype.bits}_t"


class CFunction(NamedTuple):
    remark: str  # the header's comment above it
    result: str
    name: str
    parameters: list[str]
    statements: list[str]

    @property
    def signature(self) -> str:
        start = f"{self.result}{'' if self.result.endswith('*') else ' '}{self.name}("
        separator = ", " if len(start + ", ".join(self.parameters)) < 118 else ",\n" + " " * len(start)
        return start + separator.join(self.parameters) + ")"


def _declaration(parameter: CParameter, array_type: str) -> str:
    declared = parameter.declared
    if isinstance(declared, Array):
        return f"{array_type} *{parameter.variable}"
    return f"{_number_type(declared.dtype) if isinstance(declared, Scalar) else 'int64_t'} {parameter.variable}"


def _argument(parameter: CParameter, is_view: bool) -> str:
    declared, variable = parameter.declared, parameter.variable
    if isinstance(declared, Array):
        return "{NULL, 0}" if is_view else f"{{{variable}, 0}}"
    if isinstance(declared, Scalar) and declared.dtype in (f32, f64):
        return f"{{NULL, pumice_{declared.dtype}_bits({variable})}}"
    return f"{{NULL, (uint64_t){variable}}}"


def _description(program: Program, parameter: CParameter) -> str:
    declared = parameter.declared
    if isinstance(declared, SizeSpec):
        return f"the size {declared.name}"
    if isinstance(declared, Scalar):
        is_half = declared.dtype.is_float and declared.dtype.bits == 16
        return f"{declared.dtype}, as its bits" if is_half else str(declared.dtype)
    formulas = amounts(program)
    text = f"{declared.dtype}[{', '.join(str(formulas[ref]) for ref in declared.shape)}]"
    if declared.strides is not None:
        text += f" with strides ({', '.join(str(formulas[ref]) for ref in declared.strides)})"
    return f"{text}, updated in place" if parameter.is_input and parameter.output else text


def _listing(rows: list[tuple[str, str]]) -> str:
    width = max((len(comment(label)) for label, _ in rows), default=0)
    return "".join(f"\n *   {comment(label):{width}}  {comment(text)}" for label, text in rows) + ("\n" if rows else "")


def _entry_functions(program: Program, name: str, stem: str, number: int) -> Iterator[CFunction]:
    given, handle, start = (
        parameters(program),
        f"{name}_handle *handle",
        f"(pumice_handle *)handle, {number}, arguments",
    )
    arrays = [_declaration(each, "const pumice_array") for each in given]
    layouts = [_declaration(each, "const pumice_array" if each.is_input else "pumice_array") for each in given]
    views = [_declaration(each, "const pumice_view") for each in given]
    # C has no empty arrays, so an entry without arguments passes one that is never read.
    with_arrays, without_arrays = (
        f"const pumice_argument arguments[] = {braces([_argument(each, is_view) for each in given] or ['{NULL, 0}'])};"
        for is_view in (False, True)
    )
    pointers = ", ".join(each.variable if isinstance(each.declared, Array) else "NULL" for each in given) or "NULL"
    with_views = [without_arrays, f"const pumice_view *const views[] = {{{pointers}}};"]
    listing = _listing([(each.variable, _description(program, each)) for each in given])
    yield CFunction(
        f"Runs '{comment(program.name)}'. The call waits if an output is in host memory, or if it checks its data."
        f"\n * Otherwise it may return once the work is submitted.{listing}",
        *("pumice_status", f"{stem}_run", [handle, *arrays]),
        [with_arrays, f"return pumice_entry_run({start}, NULL);"],
    )
    yield CFunction(
        "Sets each output's dtype, rank and shape to what these inputs give. No elements are touched.",
        *("pumice_status", f"{stem}_shapes", [handle, *layouts]),
        [with_arrays, f"return pumice_entry_shapes({start});"],
    )
    yield CFunction(
        "Runs it on arrays that may have strides, or be images.",
        *("pumice_status", f"{stem}_run_views", [handle, *views]),
        [*with_views, f"return pumice_entry_run({start}, views);"],
    )
    yield CFunction(
        "Writes the run into a VkCommandBuffer, outside any render pass, and submits nothing. See pumice_vulkan.h.",
        "pumice_status",
        f"{stem}_record",
        [handle, "pumice_frame *frame", "struct VkCommandBuffer_T *commands", *views],
        [*with_views, f"return pumice_entry_record({start}, views, frame, commands);"],
    )


def _creator(remark: str, name: str, function: str, declarations: list[str], arguments: str) -> CFunction:
    statements = [
        "pumice_handle *created = NULL;",
        f"pumice_status status = pumice_handle_{function}({arguments}, handle ? &created : NULL);",
        f"if (handle) *handle = ({name}_handle *)created;",
        "return status;",
    ]
    return CFunction(
        remark, "pumice_status", f"{name}_{function}", [*declarations, f"{name}_handle **handle"], statements
    )


def _state_functions(program: Program, name: str) -> Iterator[CFunction]:
    remark = "Makes a handle that shares the kernels and weights of `original`, and has a fresh state of its own."
    yield _creator(remark, name, "create_instance", [f"{name}_handle *original"], "(pumice_handle *)original")
    listing = _listing([(state.name, f"{state.dtype}{list(state.shape)}") for state in program.states])
    for function, array, remark in [
        ("reset", None, f"Gives a state its initial value again, or with a NULL name all of them.{listing}"),
        ("state_shape", "pumice_array", "Sets the array's dtype, rank and shape to the state's."),
        ("state_read", "const pumice_array", "Copies a state to an array. It waits if that is in host memory."),
        ("state_write", "const pumice_array", "Copies an array to a state. It waits if that is in host memory."),
    ]:
        declarations = [f"{name}_handle *handle", "const char *name", *([f"{array} *array"] if array else [])]
        call = f"return pumice_handle_{function}((pumice_handle *)handle, name{', array' if array else ''});"
        yield CFunction(remark, "pumice_status", f"{name}_{function}", declarations, [call])


def functions(program: Program | ModuleProgram, name: str, weights_file: str | None) -> Iterator[CFunction]:
    entries, is_module = entries_by_variant(program)[0], isinstance(program, ModuleProgram)
    loading = "Loads it. With a NULL device it opens the default one for itself; `options` may be NULL too."
    if weights_file:
        loading += f"\n * Its weights are in {weights_file}: see pumice_load_options."
    for function, options, remark in [
        ("create", "load", loading),
        ("create_with", "create", "Loads it, with more options."),
    ]:
        declarations = ["pumice_device *device", f"const pumice_{options}_options *options"]
        yield _creator(remark, name, function, declarations, f"{name}_tables(), device, options")
    stems: list[str] = []
    for number, entry in enumerate(entries):
        stem = f"{name}_{word(entry.name) or 'entry'}" if is_module else name
        while stem in stems:
            stem += str(number)
        stems.append(stem)
        yield from _entry_functions(entry, name, stem, number)
    if is_module or program.states:
        yield from _state_functions(entries[0], name)
    yield CFunction(
        "The name of the target whose kernels were loaded.",
        *("const char *", f"{name}_target", [f"const {name}_handle *handle"]),
        ["return pumice_handle_target((const pumice_handle *)handle);"],
    )
    yield CFunction(
        "Waits for submitted work, and frees the handle.",
        *("void", f"{name}_destroy", [f"{name}_handle *handle"]),
        ["pumice_handle_destroy((pumice_handle *)handle);"],
    )


def header(program: Program | ModuleProgram, name: str, weights_file: str | None) -> str:
    kind = "module" if isinstance(program, ModuleProgram) else "pipeline"
    targets = ", ".join(f"'{comment(each.target.name)}'" for each in program.variants)
    declarations = "".join(f"/* {f.remark} */\n{f.signature};\n\n" for f in functions(program, name, weights_file))
    return f"""{MARK}
/* The {kind} '{comment(program.name)}', built for the target{"s" if program.fallbacks else ""} {targets}. */
#ifndef PUMICE_GENERATED_{name}_H
#define PUMICE_GENERATED_{name}_H

#include "pumice.h"

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {name}_handle {name}_handle;

{declarations}#ifdef __cplusplus
}}
#endif
#endif
"""


def definitions(program: Program | ModuleProgram, name: str) -> str:
    return "".join(
        f"\n{function.signature} {{\n" + "".join(f"    {line}\n" for line in function.statements) + "}\n"
        for function in functions(program, name, None)
    )
