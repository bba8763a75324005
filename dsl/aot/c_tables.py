"""A pipeline or a module as the constant tables of pumice_tables.h."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np
from pumice.runtime import cache
from pumice.runtime.dtypes import DType, i64
from pumice.runtime.errors import UnsupportedError
from pumice.runtime.format.arguments import describe
from pumice.runtime.format.deferred import made_in_order
from pumice.runtime.format.program import (
    Array,
    Copy,
    Dispatch,
    HostValue,
    Kernel,
    ModuleProgram,
    Program,
    Repeat,
    SizeSpec,
    StateSpec,
    Step,
    distinct_constants,
)
from pumice.runtime.format.requirements import DeviceNeed, needs
from pumice.runtime.format.values import bound_buffers, structural_refs

from .c_blobs import NO_BLOB, Blobs
from .c_interface import CParameter, parameters
from .c_text import array, braces, string, word_rows
from .variants import entries_by_variant

TABLES_VERSION = 1
MAX_RANK = 16
NONE = "PUMICE_NONE"


def _dtype(dtype: DType) -> str:
    return f"PUMICE_{dtype.name.upper()}"


def _or_none(index: int | None) -> object:
    return NONE if index is None else index


def tables(program: Program | ModuleProgram, name: str, weights_file: str | None, file: BinaryIO) -> str:
    """Writes the weights to `file`, and returns the C source of NAME_tables(). A file in memory is embedded."""
    variants, arrays, weights = entries_by_variant(program), StaticArrays(name), Blobs(file)
    constants = distinct_constants(entry for entries in variants for entry in entries)
    blobs = {id(constant): weights.add(data) for constant, data in zip(constants, made_in_order(constants))}
    states = arrays.counted("pumice_state", "states", [_state(state, weights) for state in program.states])
    rows: list[list[object]] = []
    for entries in variants:
        all_needs = dict.fromkeys(need for entry in entries for need in needs(entry))
        need_list = arrays.counted("pumice_need", "needs", list(map(_need, all_needs)))
        entry_rows = [EntryTables(entry, arrays).row(blobs) for entry in entries]
        rows.append([string(entries[0].target.name), need_list, arrays.counted("pumice_entry", "entries", entry_rows)])
    embedded = arrays.words("weights", file.getvalue()) if isinstance(file, io.BytesIO) else "NULL"
    fields = [string(program.name), string(weights_file), embedded, weights.nbytes, states]
    fields.append(arrays.counted("pumice_variant", "variants", rows))
    signature = f"const pumice_module_tables *{name}_tables(void)"
    return (
        f"{arrays.source()}\n{signature};\n{signature} {{\n    static const pumice_module_tables tables = {{\n"
        + "".join(f"        {field},\n" for field in fields)
        + "    };\n    return &tables;\n}\n"
    )


def is_uniform(state: StateSpec) -> bool:
    """Whether every element starts with the same bits, so that only one needs storing."""
    bits = np.ascontiguousarray(state.init).reshape(-1).view(f"u{state.dtype.itemsize}")
    return bool(bits.size and bits.min() == bits.max())


def _state(state: StateSpec, weights: Blobs) -> list[object]:
    if len(state.shape) > MAX_RANK:
        raise UnsupportedError(f"The state '{state.name}' has more than {MAX_RANK} axes, C's limit. Merge some.")
    initial, word = NO_BLOB, 0
    if state.nbytes and is_uniform(state):
        element = state.init.reshape(-1)[:1]
        low, high = np.resize(element, 8 // state.dtype.itemsize).view("<u4").tolist()
        initial, word = (NO_BLOB, low) if low == high else (weights.add(element), 0)
    elif state.nbytes:
        initial = weights.add(state.init)
    return [string(state.name), _dtype(state.dtype), len(state.shape), braces(state.shape or [0]), initial, hex(word)]


def _need(need: DeviceNeed) -> list[object]:
    amounts = braces(_dtype(amount) if isinstance(amount, DType) else amount for amount in need.amounts)
    return [f"PUMICE_NEED_{need.kind}", amounts, string(need.feature), string(need.text)]


class StaticArrays:
    """The static arrays of one C file. Equal ones are defined once, whichever entries and variants use them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._defined: dict[tuple[str, tuple[object, ...]], str] = {}
        # Short lists, such as shapes, are runs of one array for each element type.
        self._pools: dict[str, list[object]] = {}
        self._runs: dict[tuple[str, tuple[object, ...]], str] = {}

    def source(self) -> str:
        pools = [array(kind, self._pool_name(kind), items) for kind, items in self._pools.items()]
        return "\n".join([*pools, *(array(kind, name, rows) for (kind, rows), name in self._defined.items())])

    def counted(self, kind: str, label: str, rows: Sequence[object]) -> str:
        """The initialiser of a PUMICE_LIST."""
        texts = [braces(row) if isinstance(row, list) else row for row in rows]
        return braces([self._define(kind, label, texts), len(rows)])

    def words(self, label: str, data: bytes) -> str:
        return self._define("uint32_t", label, word_rows(data))

    def run(self, kind: str, items: Sequence[object]) -> str:
        if not items:
            return "NULL"
        key = kind, tuple(items)
        if key not in self._runs:
            pool = self._pools.setdefault(kind, [])
            self._runs[key] = f"{self._pool_name(kind)} + {len(pool)}"
            pool += items
        return self._runs[key]

    def _define(self, kind: str, label: str, rows: Sequence[object]) -> str:
        if not rows:  # C has no empty arrays
            return "NULL"
        return self._defined.setdefault((kind, tuple(rows)), f"{self._name}_{label}_{len(self._defined)}")

    def _pool_name(self, kind: str) -> str:
        return f"{self._name}_{kind.removeprefix('pumice_')}_pool"


class EntryTables:
    def __init__(self, program: Program, arrays: StaticArrays) -> None:
        self._program, self._arrays, self._parameters = program, arrays, parameters(program)

    def row(self, blobs: Mapping[int, str]) -> list[object]:
        """The fields of its pumice_entry. `blobs` has the initialiser for each constant, by its id."""
        program, counted, bound = self._program, self._arrays.counted, bound_buffers(self._program)
        buffers = [
            [string(b.name), f"PUMICE_RANGE_{b.kind.upper()}", b.nbytes, b.source, _or_none(b.offset), i in bound]
            for i, b in enumerate(program.buffers)
        ]
        images = [
            [string(image.name), _dtype(image.dtype), len(image.extent), braces(image.extent), _or_none(image.constant)]
            for image in program.images
        ]
        checks = [
            [check.condition, string(check.message), self._arrays.run("uint32_t", check.details), len(check.details)]
            for check in program.checks
        ]
        digest = cache.key(*(part for kernel in program.kernels for part in (kernel.spirv, str(kernel.subgroup_size))))
        return [
            string(program.name),
            string(digest),
            counted("pumice_parameter", "parameters", [self._parameter(each) for each in self._parameters]),
            counted("pumice_ref *const", "strides", self._strides()),
            counted("pumice_size", "sizes", list(self._sizes())),
            counted("pumice_value", "values", [self._value(value) for value in program.values]),
            counted("pumice_ref", "structural", structural_refs(program)),
            counted("pumice_check", "checks", checks),
            counted("pumice_range", "buffers", buffers),
            counted("pumice_ref", "arenas", program.arenas),
            counted("pumice_image", "images", images),
            counted("pumice_blob", "constants", [blobs[id(constant)] for constant in program.constants]),
            counted("pumice_kernel", "kernels", [self._kernel(kernel) for kernel in program.kernels]),
            counted("pumice_step", "steps", self._steps(program.steps)),
            counted("char *const", "traps", [string(message) for message in program.traps]),
            counted("char *const", "prints", [string(template) for template in program.prints]),
        ]

    def _refuse(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"'{self._program.name}' can't be written as C: {problem}.")

    def _parameter(self, parameter: CParameter) -> list[object]:
        declared = parameter.declared
        buffer, shape = (declared.buffer, declared.shape) if isinstance(declared, Array) else (None, ())
        if len(shape) > MAX_RANK:
            raise self._refuse(f"'{declared.name}' has more than {MAX_RANK} axes. Merge some")
        subject = string(describe(declared, "Argument" if parameter.is_input else "Output"))
        dtype = i64 if isinstance(declared, SizeSpec) else declared.dtype
        layout = _dtype(dtype), _or_none(buffer), len(shape), self._arrays.run("uint32_t", shape)
        return [subject, *layout, parameter.is_input, parameter.output is not None]

    def _strides(self) -> list[str]:
        declared = [each.declared.strides if isinstance(each.declared, Array) else None for each in self._parameters]
        if all(strides is None for strides in declared):
            return []
        # An array of rank 0 has no strides, but its pointer still says that it was declared with them.
        return ["NULL" if strides is None else self._arrays.run("uint32_t", strides or [0]) for strides in declared]

    def _sizes(self) -> Iterator[list[object]]:
        declared = [parameter.declared for parameter in self._parameters]
        by_buffer = {each.buffer: position for position, each in enumerate(declared) if isinstance(each, Array)}
        for size in self._program.sizes:
            source: tuple[int, object]
            if size.stride_of is not None:
                source = by_buffer[size.stride_of[0]], f"PUMICE_STRIDE_OF({size.stride_of[1]})"
            elif size.offset_of is not None:
                source = by_buffer[size.offset_of], "PUMICE_OFFSET_OF"
            else:
                source = size.source or (declared.index(size), NONE)
            yield [string(size.name), *source, size.multiple_of, size.max]

    def _value(self, value: HostValue) -> list[object]:
        if not all(i64.min <= operand <= i64.max for operand in value.operands):
            raise self._refuse(f"its sizes involve {value.operands[0]}, which is over 64 bits. Use smaller numbers")
        operands = braces("INT64_MIN" if operand == i64.min else int(operand) for operand in value.operands)
        return [f"PUMICE_OP_{value.op.upper()}", operands]

    def _kernel(self, kernel: Kernel) -> list[object]:
        x, y, z = kernel.workgroup_size
        bindings = self._arrays.run(
            "pumice_binding_kind", [f"PUMICE_BINDING_{kind.upper()}" for kind in kernel.bindings]
        )
        code = self._arrays.words("spirv", kernel.spirv), len(kernel.spirv) // 4
        interface = bindings, len(kernel.bindings), kernel.uniform_words, kernel.subgroup_size, kernel.offset_grid
        return [string(kernel.name), *code, x * y * z, *interface]

    def _steps(self, steps: Sequence[Step]) -> list[list[object]]:
        rows = []
        for step in steps:
            if isinstance(step, Dispatch):
                uniforms = [braces([f"PUMICE_UNIFORM_{each.kind.upper()}", each.index]) for each in step.uniforms]
                amounts = *step.grid, _or_none(step.work)
                rows.append(self._step("DISPATCH", step.name, amounts, step.resources, uniforms, kernel=step.kernel))
            elif isinstance(step, Copy):
                label = f"copy to {self._program.buffers[step.destination].name}"
                refs = step.source_offset, step.destination_offset, step.nbytes
                rows.append(self._step("COPY", label, refs, (step.source, step.destination)))
            elif isinstance(step, Repeat):
                body = self._steps(step.steps)
                rows += [self._step("REPEAT", None, (step.count,), body_length=len(body)), *body]
            else:
                rows.append(self._step("BARRIER", None))
        return rows

    def _step(
        self,
        kind: str,
        label: str | None,
        refs: Sequence[object] = (0,),
        resources: Sequence[int] = (),
        uniforms: Sequence[str] = (),
        kernel: int = 0,
        body_length: int = 0,
    ) -> list[object]:
        runs = self._arrays.run("uint32_t", resources), self._arrays.run("pumice_uniform", uniforms), len(uniforms)
        return [f"PUMICE_STEP_{kind}", string(label), kernel, body_length, braces(refs), *runs]
