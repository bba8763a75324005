"""Device memory: large blocks, cut into regions that are cached by size when they are freed.

The device runs submissions in order, so a freed region can go to new device work at once. The host must wait before
it writes to one.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.program import ARENA_ALIGNMENT, CHUNK_BYTES
from .context import DeviceContext, Handles
from .memory_types import LOCAL, VISIBLE, MemoryType, choose_memory, first_type
from .vk import Handle, OutOfMemoryError, struct, vk

_MIB = 1 << 20
_SMALLEST_BLOCK, _LARGEST_SHARED_BLOCK = 4 * _MIB, 256 * _MIB
_block_numbers = itertools.count(1)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def bound_bytes(nbytes: int) -> int:
    """Returns how many bytes a kernel may touch of a buffer that holds `nbytes`, since it moves whole chunks."""
    return round_up(nbytes or 1, CHUNK_BYTES)


def _size_class(nbytes: int) -> int:
    """Rounds up by at most a sixteenth, so that similar sizes share regions."""
    return round_up(nbytes or 1, min(max(1 << nbytes.bit_length() >> 5, ARENA_ALIGNMENT), 2 * _MIB))


class MemoryBlock:
    """One VkDeviceMemory. Unless it is for images, one VkBuffer covers it."""

    def __init__(self, heap: Heap, size: int) -> None:
        context = heap.context
        self.size = size
        self.address = next(_block_numbers) << 48  # never reused, even by another device
        self.gaps = [(0, size)]  # the (start, end) of each free range, in order
        self.handles = Handles(context)
        self.buffer: Handle = None
        if heap.holds_buffers:
            self.buffer, requirements = _create_buffer(self.handles, context, size)
            size = requirements.size
        memory = vk.ffi.new("VkDeviceMemory*")
        info = struct("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=heap.memory_type)
        context.check(vk.vkAllocateMemory(context.handle, info, vk.NULL, memory), f"allocate {size:,} bytes")
        self.memory = self.handles.adopt(vk.vkFreeMemory, memory[0])
        if heap.holds_buffers:
            context.check(vk.vkBindBufferMemory(context.handle, self.buffer, self.memory, 0), "bind memory")
        if heap.mapped:
            pointer = vk.ffi.new("void**")
            result = vk.vkMapMemory(context.handle, self.memory, 0, size, 0, pointer)
            # Out of address space, lavapipe reports success and hands over the -1 with which mmap failed.
            has_no_address = result == vk.SUCCESS and int(vk.ffi.cast("intptr_t", pointer[0])) in (0, -1)
            if has_no_address or result == vk.ERROR_MEMORY_MAP_FAILED:
                result = vk.ERROR_OUT_OF_HOST_MEMORY
            context.check(result, f"map {size:,} bytes")
            self.host: NDArray[np.uint8] = np.frombuffer(vk.ffi.buffer(pointer[0], size), np.uint8)

    @property
    def is_empty(self) -> bool:
        return self.gaps == [(0, self.size)]

    def take(self, size: int) -> int | None:
        for i, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[i : i + 1] = [(start + size, end)] if start + size < end else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]


class MemorySpan(NamedTuple):
    """Some bytes of a block."""

    block: MemoryBlock
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> MemorySpan:
        return MemorySpan(self.block, self.offset + offset, nbytes)

    def host(self) -> NDArray[np.uint8]:
        return self.block.host[self.offset : self.offset + self.nbytes]

    def overlaps(self, other: MemorySpan) -> bool:
        start, end = max(self.offset, other.offset), min(self.offset + self.nbytes, other.offset + other.nbytes)
        return self.block is other.block and start < end

    def copy_to(self, destination: MemorySpan, commands: Handle) -> None:
        if self.nbytes:
            region = vk.ffi.new("VkBufferCopy*", (self.offset, destination.offset, self.nbytes))
            vk.vkCmdCopyBuffer(commands, self.block.buffer, destination.block.buffer, 1, region)


class Lease:
    """Owns a region of memory. Dropping the lease returns the region to its heap's cache."""

    __slots__ = ("_cache", "span")

    def __init__(self, span: MemorySpan, cache: list[MemorySpan]) -> None:
        self.span, self._cache = span, cache

    def __del__(self) -> None:
        self._cache.append(self.span)  # Appending is atomic, so it needs no lock.


class Heap:
    """The blocks of one memory type. Hold the context's lock."""

    def __init__(
        self, context: DeviceContext, memory_type: int, capacity: int, holds_buffers: bool, mapped: bool
    ) -> None:
        self.context, self.memory_type, self.holds_buffers, self.mapped = context, memory_type, holds_buffers, mapped
        self.blocks: list[MemoryBlock] = []
        self._cached: defaultdict[int, list[MemorySpan]] = defaultdict(list)
        self.capacity = capacity
        self._idle_limit = min(capacity // 16, 4096 * _MIB)

    def cache_for(self, nbytes: int) -> list[MemorySpan]:
        """The freed regions that suit this size. The list lasts as long as the heap."""
        return self._cached[_size_class(nbytes)]

    def allocate(self, nbytes: int) -> Lease:
        limit = min(self.context.capabilities.max_allocation, self.capacity)
        if nbytes > limit:
            raise OutOfMemoryError(
                f"Could not allocate {nbytes:,} bytes: {self.context.info.name} allows {limit:,} in one piece. "
                "Process the data in smaller parts."
            )
        cache, size = self.cache_for(nbytes), min(_size_class(nbytes), limit)
        span = cache.pop() if cache else self._cut(size)
        if span is None:
            self._empty_cache()
            span = self._cut(size) or self._grow(size)
        return Lease(span, cache)

    def release_idle_blocks(self) -> None:
        self._empty_cache()
        self.context.wait(self.context.submitted)
        for block in [block for block in self.blocks if block.is_empty]:
            self.blocks.remove(block)
            del block.handles  # Stale recordings may still refer to the block, but not to its memory.
        self.context.collect()

    def _cut(self, size: int) -> MemorySpan | None:
        for block in self.blocks:
            # A small region would keep a huge block from ever being released.
            if block.size <= max(_LARGEST_SHARED_BLOCK, 2 * size) and (offset := block.take(size)) is not None:
                return MemorySpan(block, offset, size)
        return None

    def _empty_cache(self) -> None:
        for cache in self._cached.values():
            while cache:
                block, offset, nbytes = cache.pop()
                block.give_back(offset, offset + nbytes)

    def _grow(self, size: int) -> MemorySpan:
        if sum(block.size for block in self.blocks if block.is_empty) > self._idle_limit:
            self.release_idle_blocks()
        held = sum(block.size for block in self.blocks)
        block = MemoryBlock(self, max(size, min(max(held, _SMALLEST_BLOCK), _LARGEST_SHARED_BLOCK, self._idle_limit)))
        block.take(size)
        self.blocks.append(block)
        return MemorySpan(block, 0, size)


class DeviceMemory:
    """A device's heaps: `device` for kernels, `host` for staging, and one for each kind of image memory."""

    def __init__(self, context: DeviceContext) -> None:
        self.context = context
        properties = struct("VkPhysicalDeviceMemoryProperties")
        vk.vkGetPhysicalDeviceMemoryProperties(context.info.handle, properties)
        self._types = {
            index: MemoryType(entry.propertyFlags, properties.memoryHeaps[entry.heapIndex].size)
            for index, entry in enumerate(properties.memoryTypes[0 : properties.memoryTypeCount])
        }
        self._heaps: dict[tuple[int, bool, bool], Heap] = {}
        allowed = _create_buffer(Handles(context), context, CHUNK_BYTES)[1].memoryTypeBits
        choice = choose_memory(self._allowed(allowed), context.info.kind, context.capabilities.quirks)
        self.unified, self.reads_in_place = choice.is_unified, choice.reads_in_place
        self.device = self._heap(choice.device, holds_buffers=True, mapped=self.unified)
        self.host = self._heap(choice.host, holds_buffers=True, mapped=True)
        # The host writes to these regions without waiting, so each is held until the device has finished with it.
        self._in_transit = Heap(context, choice.host, self._types[choice.host].heap_bytes, True, True)
        self._held: deque[tuple[int, Lease]] = deque()
        self.alignment: int = max(CHUNK_BYTES, context.capabilities.limits.minStorageBufferOffsetAlignment)

    def for_images(self, allowed: int) -> Heap:
        return self._heap(first_type(self._allowed(allowed), LOCAL, 0), holds_buffers=False, mapped=False)

    def allocate(self, nbytes: int, heap: Heap | None = None) -> Lease:
        """Allocates from a heap, by default the device's. Cached memory is given up before this fails."""
        heap = heap or self.device
        try:
            return heap.allocate(nbytes)
        except OutOfMemoryError:
            pass
        for other in (*self._heaps.values(), self._in_transit):
            other.release_idle_blocks()
        return heap.allocate(nbytes)

    def idle_host_memory(self, nbytes: int) -> Lease:
        """Mapped memory that no submitted work uses. Once some does, pass it to `hold_while_in_use`."""
        while self._held and self._held[0][0] <= self.context.completed:
            self._held.popleft()
        return self.allocate(nbytes, self._in_transit)

    def hold_while_in_use(self, lease: Lease) -> None:
        self._held.append((self.context.submitted, lease))

    @property
    def reserved_bytes(self) -> int:
        return sum(block.size for heap in (*self._heaps.values(), self._in_transit) for block in heap.blocks)

    def _allowed(self, bits: int) -> dict[int, MemoryType]:
        return {index: entry for index, entry in self._types.items() if bits >> index & 1}

    def _heap(self, index: int, holds_buffers: bool, mapped: bool) -> Heap:
        if self.context.info.kind == "cpu" and self._types[index].has(VISIBLE):
            mapped = True  # A software driver's allocation can fail silently, and only mapping it shows that.
        key = index, holds_buffers, mapped
        if key not in self._heaps:
            self._heaps[key] = Heap(self.context, index, self._types[index].heap_bytes, holds_buffers, mapped)
        return self._heaps[key]


def _create_buffer(owner: Handles, context: DeviceContext, size: int) -> tuple[Handle, Handle]:
    usage = vk.BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.BUFFER_USAGE_UNIFORM_BUFFER_BIT
    usage |= vk.BUFFER_USAGE_TRANSFER_SRC_BIT | vk.BUFFER_USAGE_TRANSFER_DST_BIT | vk.BUFFER_USAGE_INDIRECT_BUFFER_BIT
    buffer, requirements = owner.create("Buffer", size=size, usage=usage), struct("VkMemoryRequirements")
    vk.vkGetBufferMemoryRequirements(context.handle, buffer, requirements)
    return buffer, requirements
