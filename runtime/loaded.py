"""The parts of a Program that sit on the device for as long as it is loaded."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from . import spirv_tools, transfer
from .context import Handles
from .errors import UnsupportedError
from .memory import Lease, Memory, Span
from .pipelines import create_pipelines
from .program import Array, Copy, CopyToImage, Dispatch, Program
from .requirements import unmet_needs
from .target import Target
from .texture import Texture, prepare
from .values import Evaluator, walk


def image_excess(name: str, extent: tuple[int, ...], target: Target) -> str | None:
    limit = target.max_image_3d if len(extent) == 3 else target.max_image_2d
    return f"a texture of {extent} for '{name}'; the device allows {limit} a side" if max(extent) > limit else None


class LoadedProgram:
    """Pipelines, constants, and facts about the program that every call needs."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self.program, self.memory, self.context = program, memory, memory.context
        self.target = self.context.capabilities.target
        steps = list(walk(program.steps))
        self.dispatches = [step for step in steps if isinstance(step, Dispatch)]
        self.barrier_kind = "all" if any(isinstance(step, Copy | CopyToImage) for step in steps) else "compute"
        self.bound_buffers = {
            resource
            for step in self.dispatches
            for resource, kind in zip(step.resources, program.kernels[step.kernel].bindings)
            if kind == "buffer"
        }
        # The arrays of a call: its inputs, then the outputs that don't update one of them.
        self.inputs = [declared for declared in program.inputs if isinstance(declared, Array)]
        by_buffer = {declared.buffer: declared for declared in self.inputs}
        for output in program.outputs:
            by_buffer.setdefault(output.buffer, output)
        self.arrays = list(by_buffer.values())
        positions = {buffer: i for i, buffer in enumerate(by_buffer)}
        self.output_positions = [positions[output.buffer] for output in program.outputs]

        fixed = Evaluator(program)([0] * len(program.sizes), dict.fromkeys(range(len(program.inputs)), 0))
        extents = {
            i: tuple(fixed[ref] for ref in image.extent)
            for i, image in enumerate(program.images)
            if image.constant is not None
        }
        self._require_support(extents)
        if spirv_tools.validation_enabled():
            for kernel in program.kernels:
                spirv_tools.validate(kernel.spirv, program.target.vulkan_version)
        self._handles = Handles(self.context)
        self._leases: dict[int, Lease] = {}
        self.constant_buffers: dict[int, Span] = {}
        self.constant_images: dict[int, Texture] = {}
        with self.context.using():
            self.pipelines = create_pipelines(self.context, self._handles, program.kernels)
            self._upload_constants(extents)

    def _require_support(self, extents: dict[int, tuple[int, ...]]) -> None:
        program, limit = self.program, self.target.max_buffer_bytes
        needs = unmet_needs(program, self.target, self.context.capabilities.subgroup_sizes)
        needs += filter(None, (image_excess(program.images[i].name, e, self.target) for i, e in extents.items()))
        for buffer in (program.buffers[i] for i in sorted(self.bound_buffers)):
            if buffer.kind == "constant" and (nbytes := program.constants[buffer.source].nbytes) > limit:
                needs.append(f"{nbytes:,} bytes in the constant '{buffer.name}'; the device binds {limit:,}")
        if needs:
            raise UnsupportedError(
                f"'{program.name}' can't run on {self.target.name}. It needs:\n"
                + "".join(f"  - {need}\n" for need in needs)
                + "Build it for this device's target, or choose another device."
            )

    def _upload_constants(self, extents: dict[int, tuple[int, ...]]) -> None:
        program = self.program
        items: list[tuple[Span | Texture, NDArray[Any]]] = []
        for i, buffer in enumerate(program.buffers):
            if buffer.kind == "constant":
                data = program.constants[buffer.source]
                if buffer.source not in self._leases:
                    self._leases[buffer.source] = self.memory.allocate(data.nbytes)
                    items.append((self._leases[buffer.source].span, data))
                self.constant_buffers[i] = self._leases[buffer.source].span.part(0, data.nbytes)
        for i, image in enumerate(program.images):
            if image.constant is not None:
                self.constant_images[i] = Texture(self.memory, image.dtype, extents[i])
                items.append((self.constant_images[i], program.constants[image.constant]))
        prepare(self.context, self.constant_images.values())
        transfer.upload(self.memory, items, one_by_one="serial_prepack" in self.context.capabilities.quirks)

    def read_constants(self) -> list[tuple[int, bytes]]:
        """Each constant's position in Program.constants, with the bytes that the device holds for it."""
        program = self.program
        places: list[tuple[int, Span | Texture]] = []
        places += [(program.buffers[i].source, span) for i, span in self.constant_buffers.items()]
        places += [(program.images[i].constant or 0, texture) for i, texture in self.constant_images.items()]
        with self.context.using():
            return [(position, transfer.download(self.memory, place).tobytes()) for position, place in places]
