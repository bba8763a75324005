"""Whether a Program's parts fit together: every index in range, and every size within the format's limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import get_args

from ...dtypes import from_numpy
from ...errors import FormatError
from .. import log
from ..parts import (
    MAX_EXTENT,
    Array,
    Copy,
    Dispatch,
    FloatOp,
    HostValue,
    ProgramData,
    Repeat,
    Scalar,
    StateSpec,
    Step,
    ValueOp,
)
from ..values import fixed_values

OPERAND_COUNTS: dict[ValueOp, int] = {
    "const": 1, "size": 1, "param": 1, "add": 2, "mul": 2, "div": 2, "mod": 2, "min": 2, "max": 2, "lt": 2, "eq": 2,
    "select": 3, "fadd": 2, "fmul": 2, "fdiv": 2, "fmin": 2, "fmax": 2, "ffloor": 1, "frint": 1, "float": 1, "int": 1,
}  # fmt: skip
MAX_DEPTH = 32  # of Repeats
MAX_RANK = 64
MAX_VARIANTS, MAX_ENTRIES, MAX_STATES = 64, 256, 4096
MAX_VALUE_BITS = 4096  # Without a limit, a few squarings would fill any memory.
MAX_BINDINGS = MAX_UNIFORM_WORDS = 4096
_SPIRV_MAGIC, _SPIRV_HEADER_BYTES = (0x07230203).to_bytes(4, "little"), 20


def check_variants(variants: Sequence[Sequence[ProgramData]], is_module: bool) -> None:
    """Checks each target's programs, and that a caller sees the same module or pipeline whichever is loaded."""
    _require(1 <= len(variants) <= MAX_VARIANTS, f"there must be from 1 to {MAX_VARIANTS} variants")
    first, most = variants[0], MAX_ENTRIES if is_module else 1
    _require(1 <= len(first) <= most, f"there must be from 1 to {most} entries")
    _require(len({each.name for each in first}) == len(first), "two entries have one name")
    _check_states(first[0].states)
    for entries in variants:
        _require(list(map(_interface, entries)) == list(map(_interface, first)), "its variants differ in their calls")
        for program in entries:
            _require(program.states == first[0].states, "its entries differ in their states")
            check_program(program)


def _interface(program: ProgramData) -> object:
    arguments = [(each.name, each.dtype, isinstance(each, Array) and len(each.shape)) for each in program.inputs]
    outputs = [(each.dtype, len(each.shape)) for each in program.outputs]
    keywords = [size.name for size in program.sizes if size.is_keyword]
    return program.name, arguments, keywords, outputs, program.returns_tuple, program.hidden_outputs


def _check_states(states: Sequence[StateSpec]) -> None:
    _require(len(states) <= MAX_STATES, f"there are more than {MAX_STATES} states")
    _require(len({state.name for state in states}) == len(states), "two states have one name")
    for state in states:
        user, shape = f"state {state.name!r:.80}", state.shape
        is_possible = len(shape) <= MAX_RANK and all(0 <= extent <= MAX_EXTENT for extent in shape)
        _require(is_possible and math.prod(max(n, 1) for n in shape) <= MAX_EXTENT, f"{user} has an impossible shape")
        fits = from_numpy(state.init.dtype) is state.dtype and state.init.shape in ((), shape)
        _require(fits, f"{user} is unlike its initial value")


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
            _require(not dtype.is_float or dtype.bits == 32, f"{user} reads a float that isn't f32")
            bound = 1 << dtype.bits
        else:
            _within(operands, bounds, user, "earlier value")
            given = [bounds[operand] for operand in operands]
            if value.op in ("lt", "eq"):
                bound = 1
            elif value.op in get_args(FloatOp):
                bound = 1 << 32
            else:
                bound = sum(given) if value.op == "add" else math.prod(given) if value.op == "mul" else max(given)
        _require(bound.bit_length() <= MAX_VALUE_BITS, f"{user} may need more than {MAX_VALUE_BITS} bits")
        bounds.append(bound)


def _check_signature(program: ProgramData) -> None:
    names = [argument.name for argument in program.inputs] + [size.name for size in program.sizes if size.is_keyword]
    _require(len(set(names)) == len(names), "two arguments have one name")
    returned = len(program.outputs) - program.hidden_outputs
    _require(program.outputs and 0 <= returned <= len(program.outputs), "it has no outputs, or hides more than it has")
    _require(returned or program.returns_tuple, "no output is returned")
    inputs = [argument for argument in program.inputs if isinstance(argument, Array)]
    states = {i for i, buffer in enumerate(program.buffers) if buffer.kind == "state"}
    _require(states.isdisjoint(array.buffer for array in inputs), "an input is a state")
    hidden = {output.buffer for output in program.outputs[returned:]}
    _require(hidden <= {array.buffer for array in inputs} | states, "a hidden output updates no input")
    owners: dict[int, Array] = {}
    for arrays in (inputs, program.outputs):
        _require(len({array.buffer for array in arrays}) == len(arrays), "two inputs, or two outputs, share a buffer")
        for array in arrays:
            user = f"array {array.name!r:.80}"
            _require(len(array.shape) <= MAX_RANK, f"{user} has more than {MAX_RANK} axes")
            _within((*array.shape, *(array.strides or ()), array.offset or 0), program.values, user, "value")
            owner = owners.setdefault(array.buffer, array)
            _require(owner.dtype is array.dtype and len(owner.shape) == len(array.shape), f"{user} is unlike its input")
            _require((owner.strides, owner.offset) == (array.strides, array.offset), f"{user} is unlike its input")
            _require((array.strides is None) == (array.offset is None), f"{user} needs both strides and an offset")
            if array.strides is not None:
                _require(len(array.strides) == len(array.shape), f"{user} needs a stride for each axis")
                _require(array.buffer not in states, f"{user} is a state, but has strides")
    arguments = {i for i, buffer in enumerate(program.buffers) if buffer.kind == "argument"}
    _require(owners.keys() - states == arguments, "the arrays don't match the buffers of kind 'argument'")
    _check_sizes(program, owners)


def _check_sizes(program: ProgramData, arrays: Mapping[int, Array]) -> None:
    strides = {buffer: array.strides for buffer, array in arrays.items() if array.strides is not None}
    for size in program.sizes:
        user = f"size {size.name!r:.80}"
        _require(1 <= size.multiple_of < 1 << 63 and 0 <= size.max <= MAX_EXTENT, f"{user} has impossible limits")
        _require([size.source, size.stride_of, size.offset_of].count(None) >= 2, f"{user} has two sources")
        if size.source:
            _within(size.source[:1], program.inputs, user, "input")
            source = program.inputs[size.source[0]]
            _within(size.source[1:], source.shape if isinstance(source, Array) else (), user, "axis")
        if size.stride_of:
            _within(size.stride_of[1:], strides.get(size.stride_of[0], ()), user, "stride")
        _require(size.offset_of is None or size.offset_of in strides, f"{user} is the offset of no array with strides")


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
        elif buffer.kind == "state":
            _within([buffer.source], program.states, user, "state")
            nbytes = HostValue("const", (program.states[buffer.source].nbytes,))
            _require(program.values[buffer.nbytes] == nbytes, f"{user} and its state differ in size")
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
