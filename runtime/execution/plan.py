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

MAX_COMMANDS = 1 << 22
LONGEST_BLOCK = 16
_MAX_UPDATE_BYTES = 65536  # This is the limit of one vkCmdUpdateBuffer.


class PlannedDispatch(NamedTuple):
    """One execution of a Dispatch, which inside a Repeat has several."""

    step: Dispatch
    grid: tuple[int, ...]
    uniform_offset: int
    grid_offset: int | None = None  # where in the uniform buffer each call writes its grid, if the grid may change


class Section(NamedTuple):
    """In an elastic plan, it starts the commands that are submitted together, in a way that the call's sizes decide.

    With a Copy, each call records that copy in front of them. With a Repeat they are a block of its turns: 16 + 16 + 4
    + 1 of them make 37. Each time that a block is submitted, the counter in its uniforms is written anew.
    """

    step: Copy | Repeat | None = None
    turns: int = 1

    def first_turns(self, values: Sequence[int]) -> range:
        """The loop's counter for each time that a call submits it."""
        if not isinstance(self.step, Repeat):
            return range(1)
        count = max(values[self.step.count], 0)
        done = 0 if self.turns == LONGEST_BLOCK else count - count % (2 * self.turns)
        return range(done, count - count % self.turns, self.turns)


class _TurnInBlock(NamedTuple):
    turn: int


Command = PlannedDispatch | Copy | BarrierStep | Section


def count_commands(steps: Sequence[Step], values: Sequence[int]) -> int:
    return sum(
        max(values[step.count], 0) * max(count_commands(step.steps, values), 1) if isinstance(step, Repeat) else 1
        for step in steps
    )


class RunPlan:
    """A program's steps unrolled into a list of commands. Making one checks the device's limits.

    Calls share a plan if they agree on every grid, buffer size and loop count, which are the `structural_refs`.

    A plan with `room` is elastic, and serves many sizes. `room` is Program.values at the largest of them, and sizes the
    buffers and images. The grids that depend on the sizes are read from the uniform buffer, by indirect dispatches.
    Such copies and loops start a Section.
    """

    def __init__(self, loaded: LoadedProgram, values: list[int], room: list[int] | None = None) -> None:
        program, memory = loaded.program, loaded.memory
        self.loaded, self.values = loaded, values
        self.room, self.is_elastic = room or values, room is not None
        self._varying = loaded.varying_refs if room else frozenset()
        extents = {i: tuple(self.room[ref] for ref in image.extent) for i, image in enumerate(program.images)}
        self._check_limits(extents)

        self.commands: list[Command] = []
        self._uniforms = _Uniforms(loaded.context.capabilities.limits.minUniformBufferOffsetAlignment)
        for step in program.steps:
            self._add_outermost(step)
        self._uniforms.seal()
        self.uniform_memory = memory.allocate(self._uniforms.nbytes)
        # What the uniform buffer will hold once the submitted work has run.
        self.uniform_state: object = None
        self.has_uniforms = bool(self._uniforms.nbytes)
        self.has_block_counters = any(isinstance(source, _TurnInBlock) for source, _ in self._uniforms.sources)

        own = {
            i: DeviceImage(memory, image.dtype, extents[i])
            for i, image in enumerate(program.images)
            if image.constant is None
        }
        prepare(loaded.context, own.values())
        self.images = loaded.constant_images | own
        # What keeping it costs, in commands.
        self.weight = len(self.commands) + (sum(texture.nbytes for texture in own.values()) >> 14)

    def write_uniforms(
        self, commands: Handle, values: list[int], params: Mapping[int, int], first_turn: int = 0
    ) -> None:
        """Records a write of the uniforms. The data is in the command, so calls still in flight are not disturbed."""
        uniforms, inputs = self._uniforms, self.loaded.program.inputs
        words = uniforms.words
        for source, positions in uniforms.sources:
            if isinstance(source, _TurnInBlock):
                word = first_turn + source.turn
            elif source.kind == "value":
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
            if max(extent) > (limit := self.loaded.longest_side(program.images[i])):
                raise self._refuse(f"a texture of {extent} for '{program.images[i].name}'; the limit is {limit} a side")
        if (count := count_commands(program.steps, self.values)) > MAX_COMMANDS:
            raise self._refuse(f"{count:,} steps in one run; the limit is {MAX_COMMANDS:,}")

    def _add_outermost(self, step: Step) -> None:
        if isinstance(step, Repeat) and step.count in self._varying:
            for power in reversed(range(LONGEST_BLOCK.bit_length())):
                self.commands.append(Section(step, 1 << power))
                for turn in range(1 << power):
                    self._flatten(step.steps, (_TurnInBlock(turn),))
            self.commands.append(Section())
        elif isinstance(step, Copy) and self._varying & {step.source_offset, step.destination_offset, step.nbytes}:
            self.commands.append(Section(step))
        else:
            self._flatten([step], ())

    def _flatten(self, steps: Sequence[Step], counters: tuple[int | _TurnInBlock, ...]) -> None:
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
        self._slots: dict[tuple[Uniform | _TurnInBlock | int, ...], int] = {}
        self.grids: dict[tuple[Ref, ...], int] = {}
        self.nbytes = 0

    def place_grid(self, grid: tuple[Ref, ...]) -> int:
        offset = self.grids.setdefault(grid, self.nbytes)
        if offset == self.nbytes:
            self.nbytes += round_up(bound_bytes(4 * len(grid)), self._alignment)
        return offset

    def place(self, uniforms: Sequence[Uniform], count: int, counters: tuple[int | _TurnInBlock, ...]) -> int:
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
        sources: dict[Uniform | _TurnInBlock, list[int]] = {}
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
