"""The parts of a Program that sit on the device for as long as it is loaded."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from .. import spirv_tools
from ..errors import UnsupportedError
from ..format.program import Array, Copy, Program
from ..format.requirements import unmet_needs
from ..format.values import bound_buffers, fixed_values, walk
from ..vulkan import transfer
from ..vulkan.context import Handles
from ..vulkan.memory import DeviceMemory, Lease, MemorySpan
from ..vulkan.pipelines import create_pipelines
from ..vulkan.texture import DeviceImage, prepare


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
