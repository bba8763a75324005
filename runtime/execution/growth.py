"""Elastic plans, which let a length change from call to call without a new recording for each value.

When a call differs from the last only in its grids and the sizes of its buffers, the sizes and Params that changed are
scaled up as far as a small budget of memory allows. The plan's buffers are laid out for those larger numbers. Nothing
is assumed about how a size grows with them, since `serves` checks each later call.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ..format.program import Copy, Ref, Repeat
from ..format.values import ValueEvaluator, walk
from ..vulkan.memory import bound_bytes
from .budget import INVOCATIONS_PER_WORK
from .loaded import LoadedProgram
from .plan import PlannedDispatch, RunPlan

_MOST_SPARE_BYTES = 32 << 20
# A result whose size changes is copied out of the plan's memory. Past this size, a new recording costs less.
_MOST_COPIED_BYTES = 4 << 20
_SCALES = (1.25, 1.5, *[2**power for power in range(1, 17)])


class ElasticPlan(RunPlan):
    def __init__(self, loaded: LoadedProgram, values: list[int], room: list[int]) -> None:
        super().__init__(loaded, values, room)
        varying, kernels = loaded.varying_refs, loaded.program.kernels
        self._fixed = _fixed_refs(loaded)
        self._sizes = _size_refs(loaded)
        steps = [command.step for command in self.commands if isinstance(command, PlannedDispatch)]
        # How often each kind of dispatch whose grid or work may change occurs.
        self._dispatches = Counter(
            (step.grid, step.work, math.prod(kernels[step.kernel].workgroup_size))
            for step in steps
            if step.work in varying or not varying.isdisjoint(step.grid)
        )

    def serves(self, values: Sequence[int]) -> bool:
        own, room, loaded = self.values, self.room, self.loaded
        if any(values[ref] != own[ref] for ref in self._fixed) or any(values[ref] > room[ref] for ref in self._sizes):
            return False
        # Submissions were cut without knowing this work, so all of it must fit in one.
        invocations, limits = 0, loaded.target.max_workgroups
        for (grid, work, workgroup), count in self._dispatches.items():
            counts, by_work = [values[ref] for ref in grid], 0 if work is None else values[work]
            if loaded.varying_refs.isdisjoint(grid):
                invocations += count * max(by_work - own[work or 0], 0) * INVOCATIONS_PER_WORK
            elif any(workgroups > limit for workgroups, limit in zip(counts, limits)):
                return False
            elif min(counts) > 0:
                invocations += count * max(math.prod(counts) * workgroup, by_work * INVOCATIONS_PER_WORK)
        return invocations <= loaded.budget.invocations


def room_to_grow(
    loaded: LoadedProgram, earlier: Sequence[int], values: list[int], allocated: Mapping[int, int]
) -> list[int] | None:
    """Program.values for the largest sizes that an elastic plan should serve, if one can serve both these calls.

    `allocated` has, by buffer, the bytes of the whole device array that an input is part of. Growing that far is free.
    """
    program, refs = loaded.program, _size_refs(loaded)
    results = [program.buffers[array.buffer].nbytes for array in loaded.arrays[len(loaded.inputs) :]]
    if sum(values[ref] for ref in results if ref in refs) > _MOST_COPIED_BYTES:
        return None
    if any(values[ref] != earlier[ref] for ref in _fixed_refs(loaded)):
        return None
    evaluate, found = ValueEvaluator(program), None
    in_use = [(ref, values[ref]) for ref in program.arenas]
    for array in loaded.arrays:
        size = program.buffers[array.buffer].nbytes
        in_use.append((size, max(values[size], allocated.get(array.buffer, 0))))
    for scale in _SCALES:
        sizes, params = [0] * len(program.sizes), {}
        for ref, value in enumerate(program.values):
            if value.op in ("size", "param"):
                number, position = values[ref], value.operands[0]
                if number != earlier[ref]:
                    number = math.ceil(max(number, earlier[ref], 1) * scale)
                if value.op == "param":
                    params[position] = number
                else:
                    spec = program.sizes[position]
                    largest = loaded.memory.alignment if spec.offset_of is not None else spec.max
                    sizes[position] = min(-(-number // spec.multiple_of) * spec.multiple_of, largest)
        room = evaluate(sizes, params)
        spare = sum(max(room[ref] - nbytes, 0) for ref, nbytes in in_use)
        if spare > _MOST_SPARE_BYTES or any(bound_bytes(room[ref]) > loaded.target.max_buffer_bytes for ref in refs):
            break
        if all(room[ref] >= values[ref] for ref in refs):
            found = room
    return found


def _size_refs(loaded: LoadedProgram) -> list[Ref]:
    return sorted(loaded.varying_refs.intersection(buffer.nbytes for buffer in loaded.program.buffers))


def _fixed_refs(loaded: LoadedProgram) -> list[Ref]:
    """The varying values that are written into a recording: loop counts, copies and the extents of images."""
    refs = {ref for image in loaded.program.images for ref in image.extent}
    for step in walk(loaded.program.steps):
        if isinstance(step, Repeat):
            refs.add(step.count)
        elif isinstance(step, Copy):
            refs.update((step.source_offset, step.destination_offset, step.nbytes))
    return sorted(refs & loaded.varying_refs)
