"""A Program as JSON, and back. Every key is spelled out here, since files outlive code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from ...dtypes import ARRAY_DTYPES, DTYPES, DType
from ...profiles import target_from_json, target_to_json
from ...target import FEATURES, Target
from ..deferred import ConstantArray
from ..parts import (
    ArgumentCheck,
    Array,
    BarrierStep,
    BufferSpec,
    Copy,
    Dispatch,
    HostValue,
    Image,
    Kernel,
    ProgramData,
    Ref,
    Repeat,
    Scalar,
    SizeSpec,
    StateSpec,
    Step,
    Uniform,
)
from .fields import JsonField
from .structure import MAX_DEPTH, OPERAND_COUNTS

Json = dict[str, Any]


def encode(program: ProgramData, kernel_files: Sequence[str], constants: Sequence[object]) -> Json:
    """`kernel_files` and `constants` say where the SPIR-V and the arrays are kept."""
    return {
        "name": program.name,
        "target": target_to_json(program.target),
        "inputs": list(map(_encode_argument, program.inputs)),
        "outputs": list(map(_encode_argument, program.outputs)),
        "returns_tuple": program.returns_tuple,
        "hidden_outputs": program.hidden_outputs,
        "sizes": list(map(_encode_size, program.sizes)),
        "values": [[value.op, *map(int, value.operands)] for value in program.values],
        "checks": [
            {"condition": check.condition, "message": check.message, "details": check.details}
            for check in program.checks
        ],
        "buffers": [
            {"name": each.name, "kind": each.kind, "bytes": each.nbytes, "source": each.source, "offset": each.offset}
            for each in program.buffers
        ],
        "arenas": program.arenas,
        "images": [
            {"name": image.name, "dtype": image.dtype.name, "extent": image.extent, "constant": image.constant}
            for image in program.images
        ],
        "constants": constants,
        "kernels": list(map(_encode_kernel, program.kernels, kernel_files)),
        "steps": list(map(_encode_step, program.steps)),
        "traps": program.traps,
        **({"prints": program.prints} if program.prints else {}),
    }


def _encode_argument(argument: Array | Scalar) -> Json:
    common = {"name": argument.name, "dtype": argument.dtype.name, "where": argument.where}
    if isinstance(argument, Scalar):
        return {"kind": "scalar", **common}
    layout = {} if argument.strides is None else {"strides": argument.strides, "offset": argument.offset}
    return {"kind": "array", **common, "shape": argument.shape, "buffer": argument.buffer, **layout}


def _encode_size(size: SizeSpec) -> Json:
    origins = {"stride_of": size.stride_of, "offset_of": size.offset_of}
    common = {"name": size.name, "source": size.source, "multiple_of": size.multiple_of, "max": size.max}
    return common | {key: origin for key, origin in origins.items() if origin is not None}


def encode_state(state: StateSpec, init: object) -> Json:
    return {"name": state.name, "dtype": state.dtype.name, "shape": state.shape, "init": init}


def needs_version_2(program: ProgramData) -> bool:
    """Whether a reader of version 1 would misunderstand it."""
    if any(value.op == "int" for value in program.values):
        return True
    arrays = [each for each in (*program.inputs, *program.outputs) if isinstance(each, Array)]
    has_strides = any(each.strides is not None for each in arrays)
    return bool(program.states or program.prints) or has_strides or program.hidden_outputs == len(program.outputs)


def _encode_kernel(kernel: Kernel, file: str) -> Json:
    return {
        "name": kernel.name,
        "file": file,
        "workgroup_size": kernel.workgroup_size,
        "bindings": kernel.bindings,
        "uniform_words": kernel.uniform_words,
        "offset_grid": kernel.offset_grid,
        "subgroup_size": kernel.subgroup_size,
        "shared_bytes": kernel.shared_bytes,
        "features": sorted(kernel.features),
    }


def _encode_step(step: Step) -> Json:
    match step:
        case Dispatch():
            return {
                "kind": "dispatch",
                "name": step.name,
                "kernel": step.kernel,
                "grid": step.grid,
                "resources": step.resources,
                "uniforms": [[uniform.kind, uniform.index] for uniform in step.uniforms],
                **({} if step.work is None else {"work": step.work}),
            }
        case Copy():
            return {
                "kind": "copy",
                "source": step.source,
                "source_offset": step.source_offset,
                "destination": step.destination,
                "destination_offset": step.destination_offset,
                "bytes": step.nbytes,
            }
        case BarrierStep():
            return {"kind": "barrier"}
        case Repeat():
            return {"kind": "repeat", "count": step.count, "steps": list(map(_encode_step, step.steps))}


def decode(
    root: JsonField,
    spirv: Callable[[str], bytes],
    constants: Sequence[ConstantArray],
    states: Sequence[StateSpec],
) -> ProgramData:
    """Reads a manifest. It checks only types, and leaves `structure.check_program` to see that the parts agree."""
    return ProgramData(
        name=root["name"].text(),
        target=_target(root["target"]),
        inputs=root["inputs"].each(_input),
        outputs=root["outputs"].each(_array),
        returns_tuple=root["returns_tuple"].flag(),
        sizes=root["sizes"].each(_size),
        values=root["values"].each(_value),
        checks=root["checks"].each(_check),
        buffers=root["buffers"].each(_buffer),
        arenas=root["arenas"].each(_ref),
        images=root["images"].each(_image),
        constants=tuple(constants),
        kernels=root["kernels"].each(lambda field: _kernel(field, spirv)),
        steps=root["steps"].each(_step),
        traps=root["traps"].each(JsonField.text),
        prints=root["prints"].each(JsonField.text) if "prints" in root.mapping() else (),
        hidden_outputs=root["hidden_outputs"].integer(),
        states=tuple(states),
    )


def decode_state(field: JsonField, array: Callable[[JsonField], NDArray[Any]]) -> StateSpec:
    dtype = ARRAY_DTYPES[field["dtype"].one_of(ARRAY_DTYPES)]
    return StateSpec(field["name"].text(), dtype, field["shape"].each(JsonField.integer), array(field["init"]))


def _ref(field: JsonField) -> Ref:
    return Ref(field.integer())


def _dtype(field: JsonField) -> DType:
    return DTYPES[field.one_of(DTYPES)]


def _target(field: JsonField) -> Target:
    """Reads the target, ignoring what a later Pumice may have added. The kernels state what they really need."""
    known = target_to_json(Target())
    description = {key: value for key, value in field.mapping().items() if key in known}
    description["features"] = [name for name in field["features"].each(JsonField.text) if name in FEATURES]
    return target_from_json(description)


def _input(field: JsonField) -> Array | Scalar:
    if field["kind"].one_of(("array", "scalar")) == "array":
        return _array(field)
    return Scalar(field["name"].text(), _dtype(field["dtype"]), field["where"].text())


def _array(field: JsonField) -> Array:
    field["kind"].one_of(("array",))
    shape, buffer = field["shape"].each(_ref), field["buffer"].integer()
    dtype = ARRAY_DTYPES[field["dtype"].one_of(ARRAY_DTYPES)]
    strides = field.get("strides").optional(lambda strides: strides.each(_ref))
    offset = field.get("offset").optional(_ref)
    return Array(field["name"].text(), dtype, shape, buffer, field["where"].text(), strides, offset)


def _size(field: JsonField) -> SizeSpec:
    return SizeSpec(
        name=field["name"].text(),
        source=field["source"].optional(_pair),
        multiple_of=field["multiple_of"].integer(),
        max=field["max"].integer(),
        stride_of=field.get("stride_of").optional(_pair),
        offset_of=field.get("offset_of").optional(JsonField.integer),
    )


def _pair(field: JsonField) -> tuple[int, int]:
    first, second = field.items(2)
    return first.integer(), second.integer()


def _value(field: JsonField) -> HostValue:
    if not (parts := field.items()):
        raise field.wrong("an operation and its operands")
    return HostValue(parts[0].one_of(OPERAND_COUNTS), tuple(map(JsonField.integer, parts[1:])))


def _check(field: JsonField) -> ArgumentCheck:
    return ArgumentCheck(_ref(field["condition"]), field["message"].text(), field["details"].each(_ref))


def _buffer(field: JsonField) -> BufferSpec:
    return BufferSpec(
        name=field["name"].text(),
        kind=field["kind"].one_of(("argument", "constant", "state", "temporary", "trap")),
        nbytes=_ref(field["bytes"]),
        source=field["source"].integer(),
        offset=field["offset"].optional(_ref),
    )


def _image(field: JsonField) -> Image:
    constant = field["constant"].optional(JsonField.integer)
    return Image(field["name"].text(), _dtype(field["dtype"]), field["extent"].each(_ref), constant)


def _kernel(field: JsonField, spirv: Callable[[str], bytes]) -> Kernel:
    x, y, z = map(JsonField.integer, field["workgroup_size"].items(3))
    return Kernel(
        name=field["name"].text(),
        spirv=spirv(field["file"].text()),
        workgroup_size=(x, y, z),
        bindings=field["bindings"].each(lambda kind: kind.one_of(("buffer", "sampled_image", "storage_image"))),
        uniform_words=field["uniform_words"].integer(),
        offset_grid=field["offset_grid"].flag(),
        subgroup_size=field["subgroup_size"].integer(),
        shared_bytes=field["shared_bytes"].integer(),
        features=frozenset(field["features"].each(JsonField.text)),
    )


def _uniform(field: JsonField) -> Uniform:
    kind, index = field.items(2)
    return Uniform(kind.one_of(("value", "param", "param_high", "counter")), index.integer())


def _step(field: JsonField, depth: int = 0) -> Step:
    match field["kind"].one_of(("dispatch", "copy", "barrier", "repeat")):
        case "dispatch":
            x, y, z = map(_ref, field["grid"].items(3))
            resources, uniforms = field["resources"].each(JsonField.integer), field["uniforms"].each(_uniform)
            work = _ref(field["work"]) if "work" in field.mapping() else None
            return Dispatch(field["name"].text(), field["kernel"].integer(), (x, y, z), resources, uniforms, work)
        case "copy":
            return Copy(
                source=field["source"].integer(),
                source_offset=_ref(field["source_offset"]),
                destination=field["destination"].integer(),
                destination_offset=_ref(field["destination_offset"]),
                nbytes=_ref(field["bytes"]),
            )
        case "repeat":
            if depth == MAX_DEPTH:
                raise field.wrong(f"inside fewer than {MAX_DEPTH} other repeats")
            return Repeat(_ref(field["count"]), field["steps"].each(lambda step: _step(step, depth + 1)))
    return BarrierStep()
