"""Evaluating Program.values on the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from .parts import Array, Copy, Dispatch, ProgramData, Ref, Repeat, Step


def _float(bits: int) -> np.float32:
    return np.uint32(bits & 0xFFFFFFFF).view(np.float32)


def _on_floats(operation: Callable[..., np.float32]) -> Callable[..., int]:
    def apply(*operands: int) -> int:
        with np.errstate(all="ignore"):
            return int(operation(*map(_float, operands)).view(np.uint32))

    return apply


_FLOAT_OPERATIONS: dict[str, Callable[..., int]] = {
    "fadd": _on_floats(np.add),
    "fmul": _on_floats(np.multiply),
    "fdiv": _on_floats(np.divide),
    "fmin": _on_floats(np.minimum),
    "fmax": _on_floats(np.maximum),
    "ffloor": _on_floats(np.floor),
    "frint": _on_floats(np.rint),
    "float": lambda whole: int(np.float32((whole + 2**31) % 2**32 - 2**31).view(np.uint32)),
    "int": lambda bits: int(min(max(float(np.nan_to_num(_float(bits))), -(2**31)), 2**31 - 1)),
}
_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "lt": lambda a, b: int(a < b),
    "eq": lambda a, b: int(a == b),
    "select": lambda condition, a, b: a if condition else b,
    **_FLOAT_OPERATIONS,
}
_FORMS = {
    "add": "({} + {})", "mul": "({} * {})", "div": "({} // {})", "mod": "({} % {})", "min": "min({}, {})",
    "max": "max({}, {})", "lt": "({} < {})", "eq": "({} == {})", "select": "select({}, {}, {})",
}  # fmt: skip
_LONGEST = 70

# A number, or a formula where it depends on sizes that aren't known.
Amount = int | str


class ValueEvaluator:
    def __init__(self, program: ProgramData) -> None:
        self._constants = [value.operands[0] if value.op == "const" else 0 for value in program.values]
        self._varying = [(i, value.op, value.operands) for i, value in enumerate(program.values) if value.op != "const"]
        # The positions in Program.inputs of the Params that some value depends on.
        self.params = frozenset(value.operands[0] for value in program.values if value.op == "param")

    def __call__(self, sizes: Sequence[int], params: Mapping[int, int]) -> list[int]:
        values = self._constants.copy()
        for i, op, operands in self._varying:
            if op == "size":
                values[i] = sizes[operands[0]]
            elif op == "param":
                values[i] = params[operands[0]]
            else:
                values[i] = _OPERATIONS[op](*[values[operand] for operand in operands])
        return values


def fixed_values(program: ProgramData) -> list[int]:
    """Evaluates Program.values without a call. Only the values that depend on no size or Param are meaningful."""
    return ValueEvaluator(program)([0] * len(program.sizes), dict.fromkeys(range(len(program.inputs)), 0))


def amounts(program: ProgramData, values: Sequence[int] = ()) -> list[Amount]:
    """Returns Program.values for display. They are the numbers in `values` if it is given, and otherwise formulas."""
    found: list[Amount] = list(values)
    for value in program.values[len(found) :]:
        first = value.operands[0]
        if value.op == "const":
            found.append(first)
        elif value.op in ("size", "param"):
            found.append((program.sizes if value.op == "size" else program.inputs)[first].name)
        elif value.op in _FLOAT_OPERATIONS:
            found.append("?")
        elif value.op == "select" and found[value.operands[2]] == 0:  # This only guards an empty region.
            found.append(found[value.operands[1]])
        else:
            text = _FORMS[value.op].format(*[found[ref] for ref in value.operands]).replace("+ -", "- ")
            found.append(text if len(text) <= _LONGEST else "?")
    return found


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Yields every step once, including those inside a Repeat."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from walk(step.steps)


def bound_buffers(program: ProgramData) -> set[int]:
    return {
        resource
        for step in walk(program.steps)
        if isinstance(step, Dispatch)
        for resource, kind in zip(step.resources, program.kernels[step.kernel].bindings)
        if kind == "buffer"
    }


def structural_refs(program: ProgramData) -> list[Ref]:
    """Lists the varying values on which a run's commands depend. All others reach the device only as uniforms."""
    refs = set(program.arenas)
    for declared in (*program.inputs, *program.outputs):
        if isinstance(declared, Array):
            refs.update(declared.shape, declared.strides or (), () if declared.offset is None else [declared.offset])
    for buffer in program.buffers:
        refs.update(ref for ref in (buffer.nbytes, buffer.offset) if ref is not None)
    for image in program.images:
        refs.update(image.extent)
    for step in walk(program.steps):
        if isinstance(step, Dispatch):
            refs.update(step.grid if step.work is None else (*step.grid, step.work))
        elif isinstance(step, Copy):
            refs.update((step.source_offset, step.destination_offset, step.nbytes))
        elif isinstance(step, Repeat):
            refs.add(step.count)
    return sorted(ref for ref in refs if program.values[ref].op != "const")
