/* Device memory: blocks, and pools that are cut from them. */
#include "pumice_internal.h"

#define SMALLEST_BLOCK (UINT64_C(1) << 20)
#define LARGEST_SHARED_BLOCK (UINT64_C(64) << 20)

#define LOCAL VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
#define VISIBLE (VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)
#define CACHED (VISIBLE | VK_MEMORY_PROPERTY_HOST_CACHED_BIT)

uint64_t pumice_round_up(uint64_t number, uint64_t multiple) {
    return (number + multiple - 1) / multiple * multiple;
}

/* How much a kernel may touch of a buffer that holds `nbytes`. */
uint64_t pumice_bound_bytes(uint64_t nbytes) {
    return pumice_round_up(PUMICE_MAX(nbytes, 1), PUMICE_CHUNK_BYTES);
}

pumice_span pumice_part(pumice_span span, uint64_t offset, uint64_t nbytes) {
    pumice_span part = {span.buffer, span.offset + offset, nbytes, span.host ? span.host + offset : NULL};
    return part;
}

void pumice_copy(pumice_device *device, VkCommandBuffer commands, pumice_span source, pumice_span destination) {
    VkBufferCopy region = {source.offset, destination.offset, source.nbytes};
    if (source.nbytes) device->vk.CmdCopyBuffer(commands, source.buffer, destination.buffer, 1, &region);
}

static bool has(const pumice_device *device, uint32_t type, VkMemoryPropertyFlags flags) {
    return (device->memory.memoryTypes[type].propertyFlags & flags) == flags;
}

static uint64_t heap_bytes(const pumice_device *device, uint32_t type) {
    return device->memory.memoryHeaps[device->memory.memoryTypes[type].heapIndex].size;
}

/* Vulkan promises every buffer a type that is LOCAL and one that is VISIBLE, and every image a LOCAL one. */
uint32_t pumice_memory_type(const pumice_device *device, uint32_t allowed, VkMemoryPropertyFlags preferred,
                            VkMemoryPropertyFlags fallback) {
    const VkMemoryPropertyFlags choices[] = {preferred, fallback, 0};
    for (size_t choice = 0; choice < PUMICE_COUNT(choices); choice++)
        for (uint32_t i = 0; i < device->memory.memoryTypeCount; i++)
            if ((allowed >> i & 1) && has(device, i, choices[choice])) return i;
    return 0;
}

static pumice_status too_large(const pumice_device *device, uint64_t nbytes, uint64_t limit) {
    return pumice_fail(PUMICE_ERROR_MEMORY,
                       "Could not allocate %" PRIu64 " bytes: %s allows %" PRIu64 " in one piece. "
                       "Process the data in smaller parts.",
                       nbytes, device->properties.deviceName, limit);
}

static pumice_status map(pumice_device *device, VkDeviceMemory memory, unsigned char **host) {
    void *address = NULL;
    VkResult result = device->vk.MapMemory(device->handle, memory, 0, VK_WHOLE_SIZE, 0, &address);
    /* Out of address space, lavapipe reports success and hands over the -1 with which mmap failed. */
    bool has_no_address = result == VK_SUCCESS && (!address || (intptr_t)address == -1);
    if (has_no_address || result == VK_ERROR_MEMORY_MAP_FAILED) result = VK_ERROR_OUT_OF_HOST_MEMORY;
    PUMICE_TRY(pumice_vk(device, result, "map memory"));
    if (host) *host = (unsigned char *)address;
    return PUMICE_OK;
}

/* Also maps the memory, unless `host` is NULL. The caller frees `memory`, even after an error. */
pumice_status pumice_allocate_memory(pumice_device *device, uint64_t nbytes, uint32_t type, VkDeviceMemory *memory,
                                     unsigned char **host) {
    uint64_t limit = PUMICE_MIN(heap_bytes(device, type), device->max_allocation);
    if (nbytes > limit) return too_large(device, nbytes, limit);
    PUMICE_STRUCT(VkMemoryAllocateInfo, info, MEMORY_ALLOCATE_INFO);
    info.allocationSize = nbytes;
    info.memoryTypeIndex = type;
    VkDeviceMemory created;
    PUMICE_TRY(pumice_vk(device, device->vk.AllocateMemory(device->handle, &info, NULL, &created), "allocate memory"));
    *memory = created;
    /* A software driver's allocation can fail silently, and only mapping it shows that. */
    bool needs_probe = device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU && has(device, type, VISIBLE);
    return host || needs_probe ? map(device, created, host) : PUMICE_OK;
}

/* The type in which the host can map kernels' buffers, or PUMICE_NONE. pumice.runtime.vulkan.memory_types says why. */
static uint32_t shared_type(const pumice_device *device, uint32_t allowed) {
    VkPhysicalDeviceType kind = device->properties.deviceType;
    if (kind == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU || (device->quirks & PUMICE_QUIRK_STAGED_TRANSFERS))
        return PUMICE_NONE;
    /* Some drivers let the host see only a small window of the device's memory. */
    uint64_t local_bytes = heap_bytes(device, pumice_memory_type(device, allowed, LOCAL, 0));
    for (uint32_t i = 0; i < device->memory.memoryTypeCount; i++)
        if (heap_bytes(device, i) < local_bytes) allowed &= ~(1u << i);
    uint32_t type = pumice_memory_type(device, allowed, LOCAL | CACHED, LOCAL | VISIBLE);
    VkMemoryPropertyFlags needed = LOCAL | (kind == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ? VISIBLE : CACHED);
    return has(device, type, needed) ? type : PUMICE_NONE;
}

static pumice_status create_buffer(pumice_device *device, uint64_t nbytes, VkBuffer *buffer,
                                   VkMemoryRequirements *needs) {
    PUMICE_STRUCT(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
    info.size = nbytes;
    info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                 VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT;
    PUMICE_CREATE(device, Buffer, info, *buffer);
    device->vk.GetBufferMemoryRequirements(device->handle, *buffer, needs);
    return PUMICE_OK;
}

/* All buffers of one usage allow the same types of memory, so a small one answers for the rest. */
pumice_status pumice_choose_memory(pumice_device *device) {
    VkBuffer sample;
    VkMemoryRequirements needs;
    memset(&needs, 0, sizeof needs);
    PUMICE_TRY(create_buffer(device, PUMICE_CHUNK_BYTES, &sample, &needs));
    device->vk.DestroyBuffer(device->handle, sample, NULL);
    uint32_t allowed = needs.memoryTypeBits, shared = shared_type(device, allowed);
    device->is_unified = shared != PUMICE_NONE;
    device->device_type = device->is_unified ? shared : pumice_memory_type(device, allowed, LOCAL, 0);
    device->host_type = pumice_memory_type(device, allowed, CACHED, VISIBLE);
    bool is_uncached = has(device, device->host_type, CACHED) && !has(device, device->device_type, CACHED);
    device->reads_in_place = device->is_unified && !is_uncached && !(device->quirks & PUMICE_QUIRK_UNCACHED_MEMORY);
    return PUMICE_OK;
}

static pumice_status fill_block(pumice_device *device, uint64_t nbytes, bool is_staging, pumice_block *block) {
    if (nbytes > device->max_allocation) return too_large(device, nbytes, device->max_allocation);
    VkMemoryRequirements needs;
    memset(&needs, 0, sizeof needs);
    block->span.nbytes = pumice_bound_bytes(nbytes);
    PUMICE_TRY(create_buffer(device, block->span.nbytes, &block->span.buffer, &needs));
    uint32_t type = is_staging ? device->host_type : device->device_type;
    bool is_mapped = is_staging || device->is_unified;
    PUMICE_TRY(pumice_allocate_memory(device, needs.size, type, &block->memory, is_mapped ? &block->span.host : NULL));
    return pumice_vk(device, device->vk.BindBufferMemory(device->handle, block->span.buffer, block->memory, 0),
                     "bind memory");
}

/* Leaves the block empty after an error. */
pumice_status pumice_block_create(pumice_device *device, uint64_t nbytes, bool is_staging, pumice_block *block) {
    memset(block, 0, sizeof *block);
    pumice_status status = fill_block(device, nbytes, is_staging, block);
    if (status) pumice_block_destroy(device, block);
    return status;
}

void pumice_block_destroy(pumice_device *device, pumice_block *block) {
    if (block->span.buffer) pumice_drain(device);
    device->vk.DestroyBuffer(device->handle, block->span.buffer, NULL);
    device->vk.FreeMemory(device->handle, block->memory, NULL);
    memset(block, 0, sizeof *block);
}

static void remove_block(pumice_device *device, pumice_block **link) {
    pumice_block *block = *link;
    *link = block->next;
    pumice_block_destroy(device, block);
    pumice_release(device, block);
}

/* Adds a block. Those that have served nothing since the rewind are too small, so they go. */
static pumice_status grow(pumice_device *device, pumice_pool *pool, uint64_t nbytes, pumice_block **added) {
    uint64_t held = 0;
    pumice_block **link = &pool->blocks;
    while (*link) {
        held += (*link)->span.nbytes;
        if ((*link)->used || pool->is_pinned) {
            link = &(*link)->next;
        } else {
            remove_block(device, link);
            pool->moved = true;
        }
    }
    PUMICE_NEW(device, *link, pumice_block, 1);
    uint64_t roomy =
        PUMICE_MIN(pool->expected ? pool->expected : PUMICE_MAX(2 * held, SMALLEST_BLOCK), LARGEST_SHARED_BLOCK);
    pumice_status status = pumice_block_create(device, PUMICE_MAX(nbytes, roomy), pool->is_staging, *link);
    if (status) remove_block(device, link);
    *added = *link;
    return status;
}

pumice_status pumice_pool_take(pumice_device *device, pumice_pool *pool, uint64_t nbytes, pumice_span *span) {
    uint64_t size = pumice_round_up(PUMICE_MAX(nbytes, 1), PUMICE_ALIGNMENT);
    pumice_block *block = pool->blocks;
    while (block && block->span.nbytes - block->used < size) block = block->next;
    if (!block) PUMICE_TRY(grow(device, pool, size, &block));
    *span = pumice_part(block->span, block->used, nbytes);
    block->used += size;
    pool->expected -= PUMICE_MIN(pool->expected, size);
    return PUMICE_OK;
}

void pumice_pool_rewind(pumice_pool *pool) {
    for (pumice_block *block = pool->blocks; block; block = block->next) block->used = 0;
}

void pumice_pool_destroy(pumice_device *device, pumice_pool *pool) {
    while (pool->blocks) remove_block(device, &pool->blocks);
}
