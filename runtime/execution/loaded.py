"""The parts of a Program that sit on the device for as long as it is loaded."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from .. import spirv_tools
from ..errors import UnsupportedError
from ..format.program import Array, Copy, Kernel, Program
from ..format.requirements import unmet_needs
from ..format.spirv_scan import reads_workgroup_count
from ..format.values import bound_buffers, fixed_values, walk
from ..vulkan import transfer
from ..vulkan.context import Handles
from ..vulkan.memory import DeviceMemory, Lease, MemorySpan
from ..vulkan.pipelines import create_pipelines
from ..vulkan.texture import DeviceImage, prepare
from .budget import SubmissionBudget


class LoadedProgram:
    """Pipelines, constants, and facts about the program that every call needs."""

    def __init__(self, program: Program, memory: DeviceMemory) -> None:
        self.program, self.memory, self.context = program, memory, memory.context
        self.target = self.context.capabilities.target
        has_copies = any(isinstance(step, Copy) for step in walk(program.steps))
        self.barrier_kind = "all" if has_copies else "compute"
        self.bound_buffers = bound_buffers(program)
        # The arrays of a call: its inputs, then the outputs that don't update one of them.
        self.inputs = [declared for declared in program.inputs if isinstance(declared, Array)]
        by_buffer = {declared.buffer: declared for declared in self.inputs}
        for output in program.outputs:
            by_buffer.setdefault(output.buffer, output)
        self.arrays = list(by_buffer.values())
        positions = {buffer: i for i, buffer in enumerate(by_buffer)}
        self.output_positions = [positions[output.buffer] for output in program.outputs]

        self._require_support()
        has_short_submissions = "short_submissions" in self.context.capabilities.quirks
        self.budget = SubmissionBudget(self.target.compute_units, is_measured=has_short_submissions)
        self.first_divisible_axis = [_first_divisible_axis(kernel, has_short_submissions) for kernel in program.kernels]
        if spirv_tools.validation_enabled():
            for kernel in program.kernels:
                spirv_tools.validate(kernel.spirv, program.target.vulkan_version)
        self._handles = Handles(self.context)
        self._leases: dict[int, Lease] = {}
        self.constant_buffers: dict[int, MemorySpan] = {}
        self.constant_images: dict[int, DeviceImage] = {}
        with self.context.using():
            self.pipelines = create_pipelines(self.context, self._handles, program.kernels)
            self._upload_constants()

    def _require_support(self) -> None:
        if needs := unmet_needs(self.program, self.target, self.context.capabilities.subgroup_sizes):
            raise UnsupportedError(
                f"'{self.program.name}' can't run on {self.target.name}. It needs:\n"
                + "".join(f"  - {need}\n" for need in needs)
                + "Build it for this device's target, or choose another device."
            )

    def _upload_constants(self) -> None:
        program, fixed = self.program, fixed_values(self.program)
        items: list[tuple[MemorySpan | DeviceImage, NDArray[Any]]] = []
        for i, buffer in enumerate(program.buffers):
            if buffer.kind == "constant":
                data = program.constants[buffer.source]
                if buffer.source not in self._leases:
                    self._leases[buffer.source] = self.memory.allocate(data.nbytes)
                    items.append((self._leases[buffer.source].span, data))
                self.constant_buffers[i] = self._leases[buffer.source].span.part(0, data.nbytes)
        for i, image in enumerate(program.images):
            if image.constant is not None:
                self.constant_images[i] = DeviceImage(
                    self.memory, image.dtype, tuple(fixed[ref] for ref in image.extent)
                )
                items.append((self.constant_images[i], program.constants[image.constant]))
        prepare(self.context, self.constant_images.values())
        transfer.upload(self.memory, items, one_by_one="serial_prepack" in self.context.capabilities.quirks)

    def read_constants(self) -> list[tuple[int, bytes]]:
        """Each constant's position in Program.constants, with the bytes that the device holds for it."""
        program = self.program
        places: list[tuple[int, MemorySpan | DeviceImage]] = []
        places += [(program.buffers[i].source, span) for i, span in self.constant_buffers.items()]
        places += [(program.images[i].constant or 0, texture) for i, texture in self.constant_images.items()]
        with self.context.using():
            return [(position, transfer.download(self.memory, place).tobytes()) for position, place in places]


def _first_divisible_axis(kernel: Kernel, can_dispatch_from_base: bool) -> int:
    """A kernel's grid may be cut along this axis and the later ones. With 3 it may not be cut at all.

    A kernel with `offset_grid` adds a piece's origin itself. For any other, vkCmdDispatchBase adds it, which breaks the
    one assumption that kernels make about the number of workgroups: that along x it exceeds the workgroup's index.
    """
    if kernel.offset_grid:
        return 0
    if not can_dispatch_from_base:
        return 3
    return 1 if reads_workgroup_count(kernel.spirv) else 0
