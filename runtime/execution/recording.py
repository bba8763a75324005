"""Recording a bound Plan into command buffers."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from ..format.program import BarrierStep, Copy, Dispatch
from ..vulkan.context import Handles, Submission
from ..vulkan.memory import bound_bytes
from ..vulkan.pipelines import GRID_OFFSET_BYTES, descriptor_types
from ..vulkan.vk import Handle, array, struct, vk
from .binding import BufferBinding
from .budget import INVOCATIONS_PER_WORK, MAX_DISPATCHES
from .plan import Command, PlannedDispatch, RunPlan, Section

Triple = tuple[int, ...]
_ORIGIN = (0, 0, 0)


class Recording:
    """Command buffers to replay. Make one, add to it, and `finish` it."""

    def __init__(self, plan: RunPlan, binding: BufferBinding) -> None:
        self.plan, self.binding = plan, binding
        self.submissions: list[Submission] = []
        self._sections = [(Section(), 0)]  # Each has the position of its first submission.
        self._loaded, self._context = plan.loaded, plan.loaded.context
        self._budget = plan.loaded.budget
        self.budgeted = self._budget.invocations  # The budget may change later, but this keeps its cuts.
        self.fullest = 0  # This is the most invocations in any of the submissions.
        self.handles = Handles(self._context)
        self._sets = self._descriptor_sets()
        self._start()

    def add_inputs(self) -> None:
        for copy in self.binding.copies_in:
            copy.record(self.commands)
        for block, offset, nbytes in self.binding.traps:
            vk.vkCmdFillBuffer(self.commands, block.buffer, offset, nbytes, 0)
        if self.binding.copies_in or self.binding.traps:
            self._context.barrier(self.commands)
        if self.plan.is_elastic:
            self._context.barrier(self.commands, "indirect")

    def add(self, command: Command) -> None:
        if isinstance(command, PlannedDispatch):
            self._launch(command)
        elif isinstance(command, BarrierStep):
            self._context.barrier(self.commands, self._loaded.barrier_kind)
        elif isinstance(command, Section):
            self.cut()
            self._sections.append((command, len(self.submissions)))
            self._context.barrier(self.commands, "indirect")
        else:
            self._copy(command, self.plan.values, self.commands)

    def submissions_for(
        self, values: list[int], params: Mapping[int, int]
    ) -> Iterator[tuple[Submission, Callable[[Handle], None] | None]]:
        """A call's submissions in order. Some come with a function, which records what must run just before them."""
        ends = [*[start for _, start in self._sections[1:]], len(self.submissions)]
        for (section, start), end in zip(self._sections, ends):
            for turn in section.first_turns(values):
                before: Callable[[Handle], None] | None = None
                if isinstance(section.step, Copy):
                    before = partial(self._copy, section.step, values)
                elif section.step is not None and self.plan.has_block_counters:
                    before = partial(self.plan.write_uniforms, values=values, params=params, first_turn=turn)
                yield from itertools.zip_longest(self.submissions[start:end], [before])

    def _copy(self, step: Copy, values: list[int], commands: Handle) -> None:
        spans, nbytes = self.binding.spans, max(values[step.nbytes], 0)
        destination = spans[step.destination].part(values[step.destination_offset], nbytes)
        spans[step.source].part(values[step.source_offset], nbytes).copy_to(destination, commands)

    def finish(self) -> None:
        if self.binding.copies_out:
            self._context.barrier(self.commands)
        for copy in self.binding.copies_out:
            copy.record(self.commands)
        if self.binding.reads_back:
            self._context.barrier(self.commands, "host")
        self.sets_event = not self.submissions and self._context.set_event(self.commands)
        self._end()

    def _start(self) -> None:
        self.commands: Handle = self._context.begin(self.handles)
        self._bound_kernel = -1
        self._dispatches = self._invocations = 0

    def _end(self) -> None:
        self._context.end(self.commands)
        self.fullest = max(self.fullest, self._invocations)
        if not self.submissions:
            # This is the first submission again, with a place in front for the commands that write new uniforms.
            self.with_prologue = Submission(vk.NULL, self.commands)
        self.submissions.append(Submission(self.commands))

    def cut(self) -> None:
        """Ends the current submission, and starts another."""
        self._end()
        self._start()

    def _launch(self, launch: PlannedDispatch) -> None:
        step, grid, uniform_offset, grid_offset = launch
        if grid_offset is not None:  # The plan serves only calls in which all such grids fit one submission.
            grid = (1, 1, 1)
        kernel, pipeline = self._loaded.program.kernels[step.kernel], self._loaded.pipelines[step.kernel]
        weight, compute = self._workgroup_weight(step, grid), vk.PIPELINE_BIND_POINT_COMPUTE
        offsets = [uniform_offset] if kernel.uniform_words else []
        for origin, counts in self._pieces(grid, weight, self._loaded.first_divisible_axis[step.kernel]):
            invocations = math.prod(counts) * weight
            would_overflow = self._dispatches and self._invocations + invocations > self._budget.invocations
            if would_overflow or self._dispatches >= MAX_DISPATCHES:
                self.cut()
            commands = self.commands
            if self._bound_kernel != step.kernel:
                vk.vkCmdBindPipeline(commands, compute, pipeline.handle)
                self._bound_kernel = step.kernel
            sets = self._sets[id(step)]
            vk.vkCmdBindDescriptorSets(commands, compute, pipeline.layout, 0, 1, sets, len(offsets), offsets)
            if kernel.offset_grid:
                words, stage = vk.ffi.new("uint32_t[]", origin), vk.SHADER_STAGE_COMPUTE_BIT
                vk.vkCmdPushConstants(commands, pipeline.layout, stage, 0, GRID_OFFSET_BYTES, words)
            if grid_offset is not None:
                block, start, _ = self.plan.uniform_memory.span
                vk.vkCmdDispatchIndirect(commands, block.buffer, start + grid_offset)
            elif kernel.offset_grid or origin == _ORIGIN:
                vk.vkCmdDispatch(commands, *counts)
            else:
                vk.vkCmdDispatchBase(commands, *origin, *counts)
            self._dispatches += 1
            self._invocations += invocations

    def _workgroup_weight(self, step: Dispatch, grid: Triple) -> int:
        """Returns how many invocations a workgroup counts for. One with long loops counts for more than it has."""
        work = 0 if step.work is None else self.plan.values[step.work]
        by_work = min(work * INVOCATIONS_PER_WORK // math.prod(grid), self._budget.max_workgroup_weight)
        return max(math.prod(self._loaded.program.kernels[step.kernel].workgroup_size), by_work)

    def _pieces(self, grid: Triple, weight: int, first_axis: int) -> Iterable[tuple[Triple, Triple]]:
        """Cuts a grid into boxes that the device accepts and that fit one submission. Each is an origin and a size.

        The axes before `first_axis` are left whole.
        """
        workgroups, limits = max(self._budget.invocations // weight, 1), self._loaded.target.max_workgroups
        if first_axis == len(grid) or math.prod(grid) <= min(workgroups, *limits):
            return [(_ORIGIN, grid)]
        axes = []
        for axis, (count, limit) in enumerate(zip(grid, limits)):
            size = count if axis < first_axis else min(count, limit, workgroups)
            axes.append([(start, min(size, count - start)) for start in range(0, count, size)])
            workgroups = max(workgroups // size, 1)
        return [((x, y, z), (width, height, depth)) for (x, width), (y, height), (z, depth) in itertools.product(*axes)]

    def _descriptor_sets(self) -> dict[int, Handle]:
        """Makes a descriptor set for each Dispatch that runs, and returns pointers to them by the step's id."""
        steps = {
            id(command.step): command.step for command in self.plan.commands if isinstance(command, PlannedDispatch)
        }
        if not steps:
            return {}
        sets, types, null = self._allocate_sets(list(steps.values())), descriptor_types(), vk.NULL
        uniforms = self.plan.uniform_memory.span
        new, write = vk.ffi.new, vk.STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        buffers = {
            i: new("VkDescriptorBufferInfo*", (span.block.buffer, span.offset, bound_bytes(span.nbytes)))
            for i, span in self.binding.spans.items()
        }
        images = {
            i: new("VkDescriptorImageInfo*", (null, texture.view, vk.IMAGE_LAYOUT_GENERAL))
            for i, texture in self.plan.images.items()
        }
        writes = []
        for step, target in zip(steps.values(), sets):
            kernel = self._loaded.program.kernels[step.kernel]
            if kernel.uniform_words:
                span = uniforms.block.buffer, uniforms.offset, bound_bytes(4 * kernel.uniform_words)
                writes.append(
                    (write, null, target, 0, 0, 1, types["uniforms"], null, new("VkDescriptorBufferInfo*", span))
                )
            for binding, (kind, resource) in enumerate(zip(kernel.bindings, step.resources), 1):
                image, buffer = (null, buffers[resource]) if kind == "buffer" else (images[resource], null)
                writes.append((write, null, target, binding, 0, 1, types[kind], image, buffer))
        vk.vkUpdateDescriptorSets(self._context.handle, len(writes), new("VkWriteDescriptorSet[]", writes), 0, null)
        self._set_array = sets  # The pointers below don't keep it alive.
        return {key: sets + i for i, key in enumerate(steps)}

    def _allocate_sets(self, steps: list[Dispatch]) -> Handle:
        counts = Counter({"uniforms": len(steps)})
        counts.update(kind for step in steps for kind in self._loaded.program.kernels[step.kernel].bindings)
        types = descriptor_types()
        sizes = array("VkDescriptorPoolSize", ((types[kind], count) for kind, count in counts.items()))
        info = struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self.handles.create(
                "DescriptorPool", maxSets=len(steps), poolSizeCount=len(counts), pPoolSizes=sizes
            ),
            descriptorSetCount=len(steps),
            pSetLayouts=array("VkDescriptorSetLayout", (self._loaded.pipelines[s.kernel].set_layout for s in steps)),
        )
        sets = vk.ffi.new("VkDescriptorSet[]", len(steps))
        self._context.check(vk.vkAllocateDescriptorSets(self._context.handle, info, sets), "allocate descriptor sets")
        return sets


def record(plan: RunPlan, binding: BufferBinding) -> Recording:
    recording = Recording(plan, binding)
    recording.add_inputs()
    for command in plan.commands:
        recording.add(command)
    recording.finish()
    return recording
