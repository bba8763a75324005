"""Elastic plans, which let a length change from call to call without a new recording for each value.

The lengths are scaled up as far as a small budget of memory allows, and the plan's buffers and images are laid out for
those larger numbers. Nothing is assumed about how a size grows with them, since `serves` checks each later call.

A length is a size or a Param that differs from the last call's. A program that keeps data from call to call is likely
to be a decode step, so its lengths are guessed at the first call. `pumice_capacity.c` does the same in C.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..format.program import ARENA_ALIGNMENT, Copy, Ref, Repeat
from ..format.values import ValueEvaluator, walk
from ..vulkan.memory import bound_bytes
from .budget import INVOCATIONS_PER_WORK
from .loaded import LoadedProgram
from .plan import MAX_COMMANDS, PlannedDispatch, RunPlan, count_commands

_MOST_SPARE_BYTES = 32 << 20
# A result whose size changes is copied out of the plan's memory. Past this size, a new recording costs less.
_MOST_COPIED_BYTES = 4 << 20
_SCALES = (1.25, 1.5, *[2**power for power in range(1, 17)])
# An input's extent may as well be a prompt's as a cache's. It is guessed to be a length only if it can grow this much.
_LEAST_GUESSED_SCALE = 16
_LEAST_SLICED_SCALE = 2  # An array with this much room is a slice, since allocation rounds up by less.
_TEXEL_VALUES = 4


class ElasticPlan(RunPlan):
    def __init__(self, loaded: LoadedProgram, values: list[int], room: list[int]) -> None:
        super().__init__(loaded, values, room)
        varying, kernels = loaded.varying_refs, loaded.program.kernels
        self._fixed, self._sizes = _fixed_refs(loaded), [*_buffer_refs(loaded), *_image_refs(loaded)]
        self._has_loops = any(isinstance(step, Repeat) for step in loaded.program.steps)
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
        if self._has_loops and count_commands(loaded.program.steps, values) > MAX_COMMANDS:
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
    loaded: LoadedProgram, earlier: Sequence[int] | None, values: list[int], allocated: Mapping[int, int]
) -> list[int] | None:
    """Program.values for the largest sizes that an elastic plan should serve, if this call should have such a plan.

    `allocated` has, by buffer, the bytes of the whole device array that an input is part of. Growing that far is free.
    """
    program = loaded.program
    results = [program.buffers[array.buffer].nbytes for array in loaded.arrays[len(loaded.inputs) :]]
    if sum(values[ref] for ref in results if ref in loaded.varying_refs) > _MOST_COPIED_BYTES:
        return None
    numbers = [Ref(ref) for ref, value in enumerate(program.values) if value.op in ("size", "param")]
    if earlier is None:
        lengths, least_scale = _guessed_lengths(loaded, numbers, values, allocated)
        starts = {ref: values[ref] for ref in lengths}
    elif all(values[ref] == earlier[ref] for ref in _fixed_refs(loaded)):
        starts, least_scale = {ref: max(values[ref], earlier[ref]) for ref in numbers if values[ref] != earlier[ref]}, 1
    else:
        return None
    found, sizes = None, [*_buffer_refs(loaded), *_image_refs(loaded)]
    for scale, room in _affordable_rooms(loaded, values, starts, allocated) if starts else ():
        if scale >= least_scale and all(room[ref] >= values[ref] for ref in sizes):
            found = room
    return found


def _guessed_lengths(
    loaded: LoadedProgram, numbers: list[Ref], values: list[int], allocated: Mapping[int, int]
) -> tuple[Collection[Ref], int]:
    """The numbers that a decode step's length may be, and by what factor they must be able to grow."""
    program, likely, possible = loaded.program, [], []
    updated = [loaded.inputs[i] for i in loaded.output_positions if i < len(loaded.inputs)]
    if not loaded.varying_refs or not (program.states or updated):
        return (), 1
    for ref in numbers:
        position = program.values[ref].operands[0]
        if program.values[ref].op == "param":
            if not program.inputs[position].dtype.is_float:
                likely.append(ref)
        elif program.sizes[position].is_keyword:
            likely.append(ref)
        elif program.sizes[position].source is not None:
            arrays = [each for each in loaded.inputs if ref in each.shape]
            used = {each.buffer: max(values[program.buffers[each.buffer].nbytes], ARENA_ALIGNMENT) for each in arrays}
            if all(allocated.get(buffer, 0) >= _LEAST_SLICED_SCALE * nbytes for buffer, nbytes in used.items()):
                likely.append(ref)
            elif not any(each in updated for each in arrays):
                possible.append(ref)
    if _reach_the_commands(loaded, likely):
        return likely, 1
    return possible if _reach_the_commands(loaded, possible) else (), _LEAST_GUESSED_SCALE


def _reach_the_commands(loaded: LoadedProgram, numbers: list[Ref]) -> bool:
    reached = set(numbers)
    for ref, value in enumerate(loaded.program.values):
        if value.op not in ("const", "size", "param") and not reached.isdisjoint(value.operands):
            reached.add(Ref(ref))
    return not reached.isdisjoint(loaded.varying_refs)


def _affordable_rooms(
    loaded: LoadedProgram, values: list[int], starts: Mapping[Ref, int], allocated: Mapping[int, int]
) -> Iterator[tuple[float, list[int]]]:
    """Program.values with the lengths at ever greater multiples of their `starts`."""
    program, target, evaluate = loaded.program, loaded.target, ValueEvaluator(loaded.program)
    in_use = [(ref, values[ref]) for ref in program.arenas]
    for array in loaded.arrays:
        size = program.buffers[array.buffer].nbytes
        in_use.append((size, max(values[size], allocated.get(array.buffer, 0))))
    smaller = values
    for scale in _SCALES:
        grown: dict[int, int] = {ref: math.ceil(max(start, 1) * scale) for ref, start in starts.items()}
        sizes, params = [0] * len(program.sizes), {}
        for ref, value in enumerate(program.values):
            number, position = grown.get(ref, values[ref]), value.operands[0]
            if value.op == "param":
                params[position] = number
            elif value.op == "size":
                spec = program.sizes[position]
                largest = loaded.memory.alignment if spec.offset_of is not None else spec.max
                sizes[position] = min(-(-number // spec.multiple_of) * spec.multiple_of, largest)
        room = evaluate(sizes, params)
        spare = sum(max(room[ref] - nbytes, 0) for ref, nbytes in in_use)
        for image in program.images:
            if max(room[ref] for ref in image.extent) > loaded.longest_side(image):
                return
            texels = [math.prod(each[ref] for ref in image.extent) for each in (room, values)]
            spare += (texels[0] - texels[1]) * _TEXEL_VALUES * image.dtype.itemsize
        largest_buffer = max((room[ref] for ref in _buffer_refs(loaded)), default=0)
        if spare > _MOST_SPARE_BYTES or bound_bytes(largest_buffer) > target.max_buffer_bytes:
            return
        # A long texture is folded into a few wide rows, and such an image has no room for the lengths before that.
        if any(room[ref] < smaller[ref] for ref in _image_refs(loaded)):
            return
        smaller = room
        yield scale, room


def _buffer_refs(loaded: LoadedProgram) -> list[Ref]:
    return sorted(loaded.varying_refs.intersection(buffer.nbytes for buffer in loaded.program.buffers))


def _image_refs(loaded: LoadedProgram) -> list[Ref]:
    return sorted(loaded.varying_refs.intersection(ref for image in loaded.program.images for ref in image.extent))


def _fixed_refs(loaded: LoadedProgram) -> list[Ref]:
    """The varying values that even an elastic plan records: those of the loops and copies inside a loop."""
    refs = set()
    for step in walk([each for outer in loaded.program.steps if isinstance(outer, Repeat) for each in outer.steps]):
        if isinstance(step, Repeat):
            refs.add(step.count)
        elif isinstance(step, Copy):
            refs.update((step.source_offset, step.destination_offset, step.nbytes))
    return sorted(refs & loaded.varying_refs)
