"""A Program at one set of sizes: its commands in order, its images and its uniforms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import ArgumentError
from ..format.program import BarrierStep, Copy, Dispatch, Ref, Repeat, Step, Uniform
from ..vulkan.memory import bound_bytes, round_up
from ..vulkan.texture import DeviceImage, prepare
from ..vulkan.vk import Handle, vk
from .loaded import LoadedProgram

_MAX_COMMANDS = 1 << 22
_MAX_UPDATE_BYTES = 65536  # This is the limit of one vkCmdUpdateBuffer.


class PlannedDispatch(NamedTuple):
    """One execution of a Dispatch, which inside a Repeat has several."""

    step: Dispatch
    grid: tuple[int, ...]
    uniform_offset: int
    grid_offset: int | None = None  # where in the uniform buffer each call writes its grid, if the grid may change


Command = PlannedDispatch | Copy | BarrierStep


class RunPlan:
    """A program's steps unrolled into a list of commands. Making one checks the device's limits.

    Calls share a plan if they agree on every grid, buffer size and loop count, which are the `structural_refs`.

    A plan with `room` is elastic, and serves many sizes. `room` is Program.values at the largest of them, and sizes the
    buffers. The grids that depend on the sizes are read from the uniform buffer, by indirect dispatches.
    """

    def __init__(self, loaded: LoadedProgram, values: list[int], room: list[int] | None = None) -> None:
        program, memory = loaded.program, loaded.memory
        self.loaded, self.values = loaded, values
        self.room, self.is_elastic = room or values, room is not None
        self._varying = loaded.varying_refs if room else frozenset()
        extents = {i: tuple(values[ref] for ref in image.extent) for i, image in enumerate(program.images)}
        self._check_limits(extents)

        self.commands: list[Command] = []
        self._uniforms = _Uniforms(loaded.context.capabilities.limits.minUniformBufferOffsetAlignment)
        self._flatten(program.steps, ())
        self._uniforms.seal()
        self.uniform_memory = memory.allocate(self._uniforms.nbytes)
        # What the uniform buffer will hold once the submitted work has run.
        self.uniform_state: object = None
        self.has_uniforms = bool(self._uniforms.nbytes)

        own = {
            i: DeviceImage(memory, image.dtype, extents[i])
            for i, image in enumerate(program.images)
            if image.constant is None
        }
        prepare(loaded.context, own.values())
        self.images = loaded.constant_images | own
        # What keeping it costs, in commands.
        self.weight = len(self.commands) + (sum(texture.nbytes for texture in own.values()) >> 14)

    def write_uniforms(self, commands: Handle, values: list[int], params: Mapping[int, int]) -> None:
        """Records a write of the uniforms. The data is in the command, so calls still in flight are not disturbed."""
        uniforms, inputs = self._uniforms, self.loaded.program.inputs
        words = uniforms.words
        for source, positions in uniforms.sources:
            if source.kind == "value":
                word = values[source.index]
            else:
                word = params[source.index] & (1 << inputs[source.index].dtype.bits) - 1
                word >>= 32 if source.kind == "param_high" else 0
            word &= 0xFFFFFFFF
            for position in positions:
                words[position] = word
        for grid, offset in uniforms.grids.items():
            words[offset // 4 : offset // 4 + 3] = [max(values[ref], 0) for ref in grid]
        block, offset, _ = self.uniform_memory.span
        for start, size, data in uniforms.pieces:
            vk.vkCmdUpdateBuffer(commands, block.buffer, offset + start, size, data)

    def _refuse(self, need: str) -> ArgumentError:
        return ArgumentError(
            f"At these sizes '{self.loaded.program.name}' is too large for {self.loaded.target.name}: "
            f"it needs {need}. Process the data in smaller parts."
        )

    def _check_limits(self, extents: dict[int, tuple[int, ...]]) -> None:
        program, target = self.loaded.program, self.loaded.target
        for i in self.loaded.bound_buffers:
            buffer = program.buffers[i]
            if bound_bytes(nbytes := self.room[buffer.nbytes]) > target.max_buffer_bytes:
                raise self._refuse(f"{nbytes:,} bytes for '{buffer.name}'; the limit is {target.max_buffer_bytes:,}")
        for i, extent in extents.items():
            if max(extent) > (limit := target.max_image_3d if len(extent) == 3 else target.max_image_2d):
                raise self._refuse(f"a texture of {extent} for '{program.images[i].name}'; the limit is {limit} a side")
        if (count := self._count(program.steps)) > _MAX_COMMANDS:
            raise self._refuse(f"{count:,} steps in one run; the limit is {_MAX_COMMANDS:,}")

    def _count(self, steps: Sequence[Step]) -> int:
        return sum(
            max(self.values[step.count], 0) * max(self._count(step.steps), 1) if isinstance(step, Repeat) else 1
            for step in steps
        )

    def _flatten(self, steps: Sequence[Step], counters: tuple[int, ...]) -> None:
        values, commands, limits = self.values, self.commands, self.loaded.target.max_workgroups
        for step in steps:
            if isinstance(step, Dispatch):
                grid, is_indirect = tuple(values[ref] for ref in step.grid), not self._varying.isdisjoint(step.grid)
                if min(grid) <= 0 and not is_indirect:
                    continue
                kernel = self.loaded.program.kernels[step.kernel]
                if (
                    not kernel.offset_grid
                    and min(grid) > 0
                    and any(count > limit for count, limit in zip(grid, limits))
                ):
                    raise self._refuse(f"{grid} workgroups for '{step.name}'; the limit is {limits}")
                uniform_offset = self._uniforms.place(step.uniforms, kernel.uniform_words, counters)
                grid_offset = self._uniforms.place_grid(step.grid) if is_indirect else None
                commands.append(PlannedDispatch(step, grid, uniform_offset, grid_offset))
            elif isinstance(step, Repeat):
                for turn in range(values[step.count]):
                    self._flatten(step.steps, (*counters, turn))
            elif not isinstance(step, BarrierStep) or (commands and not isinstance(commands[-1], BarrierStep)):
                commands.append(step)


class _Uniforms:
    """Lays out one buffer that holds every dispatch's uniforms. Dispatches with the same ones share a slot."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._slots: dict[tuple[Uniform | int, ...], int] = {}
        self.grids: dict[tuple[Ref, ...], int] = {}
        self.nbytes = 0

    def place_grid(self, grid: tuple[Ref, ...]) -> int:
        offset = self.grids.setdefault(grid, self.nbytes)
        if offset == self.nbytes:
            self.nbytes += round_up(bound_bytes(4 * len(grid)), self._alignment)
        return offset

    def place(self, uniforms: Sequence[Uniform], count: int, counters: tuple[int, ...]) -> int:
        if not count:
            return 0
        content = [counters[uniform.index] if uniform.kind == "counter" else uniform for uniform in uniforms]
        offset = self._slots.setdefault((*content, *[0] * (count - len(content))), self.nbytes)
        if offset == self.nbytes:
            self.nbytes += round_up(bound_bytes(4 * count), self._alignment)
        return offset

    def seal(self) -> None:
        """Ends the layout, and prepares for writing it.

        `words` is the host's copy of the buffer, and `sources` says at which positions in it each varying value goes.
        `pieces` divides it into parts that are small enough for one vkCmdUpdateBuffer.
        """
        self.words = vk.ffi.new("uint32_t[]", self.nbytes // 4)
        sources: dict[Uniform, list[int]] = {}
        for content, offset in self._slots.items():
            for position, word in enumerate(content, offset // 4):
                if isinstance(word, int):
                    self.words[position] = word
                else:
                    sources.setdefault(word, []).append(position)
        self.sources = list(sources.items())
        self.pieces = [
            (start, min(self.nbytes - start, _MAX_UPDATE_BYTES), self.words + start // 4)
            for start in range(0, self.nbytes, _MAX_UPDATE_BYTES)
        ]
        self._slots.clear()
