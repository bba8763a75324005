"""Whether a Program's parts fit together: every index in range, and every size within the format's limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Sized

from ...errors import FormatError
from .. import log
from ..parts import MAX_EXTENT, Array, Copy, Dispatch, ProgramData, Repeat, Scalar, Step, ValueOp
from ..values import fixed_values

OPERAND_COUNTS: dict[ValueOp, int] = {
    "const": 1, "size": 1, "param": 1, "add": 2, "mul": 2, "div": 2, "mod": 2, "min": 2, "max": 2, "lt": 2, "eq": 2,
    "select": 3,
}  # fmt: skip
MAX_DEPTH = 32  # of Repeats
MAX_RANK = 64
MAX_VALUE_BITS = 4096  # Without a limit, a few squarings would fill any memory.
MAX_BINDINGS = MAX_UNIFORM_WORDS = 4096
_SPIRV_MAGIC, _SPIRV_HEADER_BYTES = (0x07230203).to_bytes(4, "little"), 20


def check_program(program: ProgramData) -> None:
    _check_values(program)
    _check_signature(program)
    _check_memory(program)
    _check_kernels(program)
    for check in program.checks:
        _within((check.condition, *check.details), program.values, "a check", "value")
    _check_steps(program, program.steps, 0)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def _within(indices: Iterable[int], table: Sized, user: str, kind: str) -> None:
    for index in indices:
        if not 0 <= index < len(table):
            raise FormatError(f"{user} refers to {kind} {index}, but there are {len(table)}")


def _scalar(program: ProgramData, position: int, user: str) -> Scalar:
    _within([position], program.inputs, user, "input")
    scalar = program.inputs[position]
    if not isinstance(scalar, Scalar):
        raise FormatError(f"{user} reads the array {scalar.name!r:.80} as a number")
    return scalar


def _check_values(program: ProgramData) -> None:
    bounds: list[int] = []  # on each value's magnitude
    for position, value in enumerate(program.values):
        user, operands = f"value {position}", value.operands
        _require(len(operands) == OPERAND_COUNTS[value.op], f"{user} has the wrong number of operands")
        if value.op == "const":
            bound = abs(int(operands[0]))
        elif value.op == "size":
            _within(operands, program.sizes, user, "size")
            bound = MAX_EXTENT
        elif value.op == "param":
            dtype = _scalar(program, operands[0], user).dtype
            _require(not dtype.is_float, f"{user} reads a float")
            bound = 1 << dtype.bits
        else:
            _within(operands, bounds, user, "earlier value")
            given = [bounds[operand] for operand in operands]
            if value.op in ("lt", "eq"):
                bound = 1
            else:
                bound = sum(given) if value.op == "add" else math.prod(given) if value.op == "mul" else max(given)
        _require(bound.bit_length() <= MAX_VALUE_BITS, f"{user} may need more than {MAX_VALUE_BITS} bits")
        bounds.append(bound)


def _check_signature(program: ProgramData) -> None:
    names = [argument.name for argument in program.inputs] + [size.name for size in program.sizes if not size.source]
    _require(len(set(names)) == len(names), "two arguments have one name")
    _require(0 <= program.hidden_outputs < len(program.outputs), "no output is returned")
    inputs = [argument for argument in program.inputs if isinstance(argument, Array)]
    hidden = {output.buffer for output in program.outputs[len(program.outputs) - program.hidden_outputs :]}
    _require(hidden <= {array.buffer for array in inputs}, "a hidden output updates no input")
    owners: dict[int, Array] = {}
    for arrays in (inputs, program.outputs):
        _require(len({array.buffer for array in arrays}) == len(arrays), "two inputs, or two outputs, share a buffer")
        for array in arrays:
            user = f"array {array.name!r:.80}"
            _require(len(array.shape) <= MAX_RANK, f"{user} has more than {MAX_RANK} axes")
            _within(array.shape, program.values, user, "value")
            owner = owners.setdefault(array.buffer, array)
            _require(owner.dtype is array.dtype and len(owner.shape) == len(array.shape), f"{user} is unlike its input")
    arguments = {i for i, buffer in enumerate(program.buffers) if buffer.kind == "argument"}
    _require(owners.keys() == arguments, "the arrays don't match the buffers of kind 'argument'")
    for size in program.sizes:
        user = f"size {size.name!r:.80}"
        _require(1 <= size.multiple_of < 1 << 63 and 0 <= size.max <= MAX_EXTENT, f"{user} has impossible limits")
        if size.source:
            _within(size.source[:1], program.inputs, user, "input")
            source = program.inputs[size.source[0]]
            _within(size.source[1:], source.shape if isinstance(source, Array) else (), user, "axis")


def _check_memory(program: ProgramData) -> None:
    _within(program.arenas, program.values, "an arena", "value")
    for buffer in program.buffers:
        user = f"buffer {buffer.name!r:.80}"
        _within((buffer.nbytes, buffer.offset or 0), program.values, user, "value")
        if buffer.kind == "trap":
            size = program.values[buffer.nbytes]
            fits = size.op == "const" and size.operands[0] == 4 * log.trap_words(program.prints)
            _require(fits, f"{user} doesn't fit the lines that are printed")
        if buffer.kind == "constant":
            _within([buffer.source], program.constants, user, "constant")
        elif buffer.kind == "temporary":
            _within([buffer.source], program.arenas, user, "arena")
    fixed = fixed_values(program)
    for image in program.images:
        user = f"image {image.name!r:.80}"
        _require(len(image.extent) in (2, 3) and image.dtype.bits <= 32, f"{user} has no Vulkan format")
        _within(image.extent, program.values, user, "value")
        if image.constant is not None:
            _within([image.constant], program.constants, user, "constant")
            extent, given = [fixed[ref] for ref in image.extent], program.constants[image.constant].nbytes
            fits = min(extent) > 0 and 4 * image.dtype.itemsize * math.prod(extent) == given
            _require(fits, f"{user} and its constant differ in size")


def _check_kernels(program: ProgramData) -> None:
    for kernel in program.kernels:
        user, code = f"kernel {kernel.name!r:.80}", kernel.spirv
        is_spirv = code.startswith(_SPIRV_MAGIC) and len(code) > _SPIRV_HEADER_BYTES and len(code) % 4 == 0
        _require(is_spirv, f"{user} is not little-endian SPIR-V")
        for what, amount, least, most in (
            ("workgroup side", min(kernel.workgroup_size), 1, 1 << 16),
            ("number of invocations", math.prod(kernel.workgroup_size), 1, 1 << 16),
            ("number of bindings", len(kernel.bindings), 0, MAX_BINDINGS),
            ("number of uniform words", kernel.uniform_words, 0, MAX_UNIFORM_WORDS),
            ("subgroup size", kernel.subgroup_size, 0, 1 << 10),
            ("shared memory", kernel.shared_bytes, 0, 1 << 30),
        ):
            _require(least <= amount <= most, f"the {what} of {user} must be from {least} to {most}")


def _check_steps(program: ProgramData, steps: Sequence[Step], depth: int) -> None:
    for step in steps:
        if isinstance(step, Dispatch):
            _check_dispatch(program, step, depth)
        elif isinstance(step, Copy):
            _within((step.source, step.destination), program.buffers, "a copy", "buffer")
            _within((step.source_offset, step.destination_offset, step.nbytes), program.values, "a copy", "value")
        elif isinstance(step, Repeat):
            _require(depth < MAX_DEPTH, f"repeats are nested more than {MAX_DEPTH} deep")
            _within([step.count], program.values, "a repeat", "value")
            _check_steps(program, step.steps, depth + 1)


def _check_dispatch(program: ProgramData, step: Dispatch, depth: int) -> None:
    user = f"step {step.name!r:.80}"
    _within([step.kernel], program.kernels, user, "kernel")
    _within(step.grid if step.work is None else (*step.grid, step.work), program.values, user, "value")
    kernel = program.kernels[step.kernel]
    fits = len(step.resources) == len(kernel.bindings) and len(step.uniforms) <= kernel.uniform_words
    _require(fits, f"{user} doesn't match its kernel's bindings and uniforms")
    for kind, resource in zip(kernel.bindings, step.resources):
        _within([resource], program.buffers if kind == "buffer" else program.images, user, kind)
    for uniform in step.uniforms:
        if uniform.kind in ("param", "param_high"):
            _scalar(program, uniform.index, user)
        else:
            _within([uniform.index], program.values if uniform.kind == "value" else range(depth), user, uniform.kind)
