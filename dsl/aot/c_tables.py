"""A Program as the constant tables of pumice_tables.h."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from pumice.runtime import cache
from pumice.runtime.dtypes import DType, i64
from pumice.runtime.errors import UnsupportedError
from pumice.runtime.format.arguments import describe
from pumice.runtime.format.program import Array, Copy, Dispatch, HostValue, Kernel, Program, Repeat, SizeSpec, Step
from pumice.runtime.format.requirements import DeviceNeed, needs
from pumice.runtime.format.values import bound_buffers, structural_refs

from .c_blobs import Blobs
from .c_interface import CParameter, parameters
from .c_text import array, braces, string, word_rows

TABLES_VERSION = 1
MAX_RANK = 16
NONE = "PUMICE_NONE"


def _dtype(dtype: DType) -> str:
    return f"PUMICE_{dtype.name.upper()}"


def _or_none(index: int | None) -> object:
    return NONE if index is None else index


class Tables:
    """Writes the C `source` of NAME_tables(). If there is a `weights_file`, the caller writes `weights` to it."""

    def __init__(self, program: Program, name: str, weights_file: str | None) -> None:
        self._program, self._name, self._weights_file = program, name, weights_file
        self._parameters = parameters(program)
        self._definitions: list[str] = []
        # Short lists, such as shapes, are runs of one array for each element type.
        self._pools: dict[str, list[object]] = {}
        self._runs: dict[tuple[str, tuple[object, ...]], str] = {}
        self.weights = Blobs()
        self.source = self._source()

    def _source(self) -> str:
        program, name, bound = self._program, self._name, bound_buffers(self._program)
        buffers = [
            [string(b.name), f"PUMICE_RANGE_{b.kind.upper()}", b.nbytes, b.source, _or_none(b.offset), i in bound]
            for i, b in enumerate(program.buffers)
        ]
        images = [
            [string(image.name), _dtype(image.dtype), len(image.extent), braces(image.extent), _or_none(image.constant)]
            for image in program.images
        ]
        checks = [
            [check.condition, string(check.message), self._run("uint32_t", check.details), len(check.details)]
            for check in program.checks
        ]
        lists = [
            self._list("pumice_need", "needs", [self._need(need) for need in needs(program)]),
            self._list("pumice_parameter", "parameters", [self._parameter(each) for each in self._parameters]),
            self._list("pumice_size", "sizes", list(self._sizes())),
            self._list("pumice_value", "values", [self._value(value) for value in program.values]),
            self._list("pumice_ref", "structural", structural_refs(program)),
            self._list("pumice_check", "checks", checks),
            self._list("pumice_range", "buffers", buffers),
            self._list("pumice_ref", "arenas", program.arenas),
            self._list("pumice_image", "images", images),
            self._list("pumice_blob", "constants", [self.weights.add(np.asarray(c)) for c in program.constants]),
            self._list("pumice_kernel", "kernels", [self._kernel(*pair) for pair in enumerate(program.kernels)]),
            self._list("pumice_step", "steps", self._steps(program.steps)),
            self._list("char *const", "traps", [string(message) for message in program.traps]),
            self._list("char *const", "prints", [string(template) for template in program.prints]),
        ]
        embedded = "NULL" if self._weights_file else self._words("weights", b"".join(self.weights.pieces()))
        digest = cache.key(*(part for kernel in program.kernels for part in (kernel.spirv, str(kernel.subgroup_size))))
        fields = [string(program.name), string(digest), string(self._weights_file), embedded, self.weights.nbytes]
        pools = [array(kind, self._pool_name(kind), items) for kind, items in self._pools.items()]
        body = "".join(f"        {field},\n" for field in (*fields, *lists))
        return "\n".join([*pools, *self._definitions]) + (
            f"\nconst pumice_tables *{name}_tables(void);\nconst pumice_tables *{name}_tables(void) {{\n"
            f"    static const pumice_tables tables = {{\n{body}    }};\n    return &tables;\n}}\n"
        )

    def _list(self, kind: str, label: str, rows: Sequence[object]) -> str:
        if not rows:  # C has no empty arrays
            return "{NULL, 0}"
        name = f"{self._name}_{label}"
        self._definitions.append(array(kind, name, [braces(row) if isinstance(row, list) else row for row in rows]))
        return braces([name, len(rows)])

    def _words(self, label: str, data: bytes) -> str:
        if not data:
            return "NULL"
        self._definitions.append(array("uint32_t", f"{self._name}_{label}", word_rows(data)))
        return f"{self._name}_{label}"

    def _pool_name(self, kind: str) -> str:
        return f"{self._name}_{kind.removeprefix('pumice_')}_pool"

    def _run(self, kind: str, items: Sequence[object]) -> str:
        if not items:
            return "NULL"
        key = kind, tuple(items)
        if key not in self._runs:
            pool = self._pools.setdefault(kind, [])
            self._runs[key] = f"{self._pool_name(kind)} + {len(pool)}"
            pool += items
        return self._runs[key]

    def _refuse(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"'{self._program.name}' can't be written as C: {problem}.")

    def _need(self, need: DeviceNeed) -> list[object]:
        amounts = braces(_dtype(amount) if isinstance(amount, DType) else amount for amount in need.amounts)
        return [f"PUMICE_NEED_{need.kind}", amounts, string(need.feature), string(need.text)]

    def _parameter(self, parameter: CParameter) -> list[object]:
        declared = parameter.declared
        buffer, shape = (declared.buffer, declared.shape) if isinstance(declared, Array) else (None, ())
        if len(shape) > MAX_RANK:
            raise self._refuse(f"'{declared.name}' has more than {MAX_RANK} axes. Merge some")
        subject = string(describe(declared, "Argument" if parameter.is_input else "Output"))
        dtype = i64 if isinstance(declared, SizeSpec) else declared.dtype
        layout = _dtype(dtype), _or_none(buffer), len(shape), self._run("uint32_t", shape)
        return [subject, *layout, parameter.is_input, parameter.output is not None]

    def _sizes(self) -> Iterator[list[object]]:
        declared = [parameter.declared for parameter in self._parameters]
        for size in self._program.sizes:
            yield [string(size.name), *(size.source or (declared.index(size), NONE)), size.multiple_of, size.max]

    def _value(self, value: HostValue) -> list[object]:
        if not all(i64.min <= operand <= i64.max for operand in value.operands):
            raise self._refuse(f"its sizes involve {value.operands[0]}, which is over 64 bits. Use smaller numbers")
        operands = braces("INT64_MIN" if operand == i64.min else int(operand) for operand in value.operands)
        return [f"PUMICE_OP_{value.op.upper()}", operands]

    def _kernel(self, position: int, kernel: Kernel) -> list[object]:
        x, y, z = kernel.workgroup_size
        bindings = self._run("pumice_binding_kind", [f"PUMICE_BINDING_{kind.upper()}" for kind in kernel.bindings])
        code = self._words(f"spirv_{position}", kernel.spirv), len(kernel.spirv) // 4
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
        runs = self._run("uint32_t", resources), self._run("pumice_uniform", uniforms), len(uniforms)
        return [f"PUMICE_STEP_{kind}", string(label), kernel, body_length, braces(refs), *runs]
