"""Images with four values a texel, kept in the GENERAL layout."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..dtypes import DType
from .context import DeviceContext, Handles
from .memory import DeviceMemory, MemorySpan, round_up
from .vk import Handle, array, struct, vk


def _format(dtype: DType) -> int:
    kind = "SINT" if dtype.is_signed else "SFLOAT" if dtype.name in ("f16", "f32") else "UINT"
    return int(getattr(vk, f"FORMAT_R{dtype.bits}G{dtype.bits}B{dtype.bits}A{dtype.bits}_{kind}"))


def _whole_image() -> tuple[int, ...]:
    return vk.IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1


class DeviceImage:
    """A VkImage with its memory and view. A new one must pass through `prepare` before any other use."""

    def __init__(self, memory: DeviceMemory, dtype: DType, extent: tuple[int, ...]) -> None:
        context, is_3d = memory.context, len(extent) == 3
        self.nbytes = math.prod(extent) * 4 * dtype.itemsize
        self._extent = (*extent, 1)[:3]
        self._handles = Handles(context)
        usage = vk.IMAGE_USAGE_SAMPLED_BIT | vk.IMAGE_USAGE_STORAGE_BIT
        self.image = self._handles.create(
            "Image",
            imageType=vk.IMAGE_TYPE_3D if is_3d else vk.IMAGE_TYPE_2D,
            format=_format(dtype),
            extent=self._extent,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.SAMPLE_COUNT_1_BIT,
            usage=usage | vk.IMAGE_USAGE_TRANSFER_SRC_BIT | vk.IMAGE_USAGE_TRANSFER_DST_BIT,
        )
        needs = struct("VkMemoryRequirements")
        vk.vkGetImageMemoryRequirements(context.handle, self.image, needs)
        self._lease = memory.allocate(needs.size + needs.alignment, memory.for_images(needs.memoryTypeBits))
        block, offset, _ = self._lease.span
        result = vk.vkBindImageMemory(context.handle, self.image, block.memory, round_up(offset, needs.alignment))
        context.check(result, "bind an image's memory")
        self.view = self._handles.create(
            "ImageView",
            image=self.image,
            viewType=vk.IMAGE_VIEW_TYPE_3D if is_3d else vk.IMAGE_VIEW_TYPE_2D,
            format=_format(dtype),
            subresourceRange=_whole_image(),
        )

    def fill_from(self, source: MemorySpan, commands: Handle) -> None:
        region = self._region(source)
        vk.vkCmdCopyBufferToImage(commands, source.block.buffer, self.image, vk.IMAGE_LAYOUT_GENERAL, 1, region)

    def copy_to(self, destination: MemorySpan, commands: Handle) -> None:
        region = self._region(destination)
        vk.vkCmdCopyImageToBuffer(commands, self.image, vk.IMAGE_LAYOUT_GENERAL, destination.block.buffer, 1, region)

    def _region(self, span: MemorySpan) -> Handle:
        layers = vk.IMAGE_ASPECT_COLOR_BIT, 0, 0, 1
        return struct("VkBufferImageCopy", bufferOffset=span.offset, imageSubresource=layers, imageExtent=self._extent)


def prepare(context: DeviceContext, textures: Iterable[DeviceImage]) -> None:
    """Moves new images to the GENERAL layout."""
    barriers = [
        {
            "sType": vk.STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
            "srcAccessMask": vk.ACCESS_MEMORY_WRITE_BIT,  # by the memory's previous user
            "dstAccessMask": vk.ACCESS_MEMORY_READ_BIT | vk.ACCESS_MEMORY_WRITE_BIT,
            "newLayout": vk.IMAGE_LAYOUT_GENERAL,
            "image": texture.image,
            "subresourceRange": _whole_image(),
        }
        for texture in textures
    ]
    if barriers:
        stages, images = vk.PIPELINE_STAGE_ALL_COMMANDS_BIT, array("VkImageMemoryBarrier", barriers)
        with context.submitting() as commands:
            vk.vkCmdPipelineBarrier(commands, stages, stages, 0, 0, vk.NULL, 0, vk.NULL, len(barriers), images)
