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

/* Vulkan promises every buffer a type that is LOCAL and one that is VISIBLE, and every image a LOCAL one. */
uint32_t pumice_memory_type(const pumice_device *device, uint32_t allowed, VkMemoryPropertyFlags preferred,
                            VkMemoryPropertyFlags fallback) {
    const VkMemoryPropertyFlags choices[] = {preferred, fallback, 0};
    for (size_t choice = 0; choice < PUMICE_COUNT(choices); choice++)
        for (uint32_t i = 0; i < device->memory.memoryTypeCount; i++)
            if ((allowed >> i & 1) &&
                (device->memory.memoryTypes[i].propertyFlags & choices[choice]) == choices[choice])
                return i;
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
    uint64_t capacity = device->memory.memoryHeaps[device->memory.memoryTypes[type].heapIndex].size;
    uint64_t limit = PUMICE_MIN(capacity, device->max_allocation);
    if (nbytes > limit) return too_large(device, nbytes, limit);
    PUMICE_STRUCT(VkMemoryAllocateInfo, info, MEMORY_ALLOCATE_INFO);
    info.allocationSize = nbytes;
    info.memoryTypeIndex = type;
    VkDeviceMemory created;
    PUMICE_TRY(pumice_vk(device, device->vk.AllocateMemory(device->handle, &info, NULL, &created), "allocate memory"));
    *memory = created;
    /* A software driver's allocation can fail silently, and only mapping it shows that. */
    bool needs_probe = device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU &&
                       (device->memory.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT);
    return host || needs_probe ? map(device, created, host) : PUMICE_OK;
}

static pumice_status fill_block(pumice_device *device, uint64_t nbytes, bool is_staging, pumice_block *block) {
    if (nbytes > device->max_allocation) return too_large(device, nbytes, device->max_allocation);
    PUMICE_STRUCT(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
    info.size = block->span.nbytes = pumice_bound_bytes(nbytes);
    info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    PUMICE_CREATE(device, Buffer, info, block->span.buffer);
    VkMemoryRequirements needs;
    device->vk.GetBufferMemoryRequirements(device->handle, block->span.buffer, &needs);

    /* With unified memory the host reads and writes kernels' buffers directly. */
    bool may_map = device->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU &&
                   !(device->quirks & PUMICE_QUIRK_STAGED_TRANSFERS);
    uint32_t type = is_staging
                        ? pumice_memory_type(device, needs.memoryTypeBits, CACHED, VISIBLE)
                        : pumice_memory_type(device, needs.memoryTypeBits, may_map ? LOCAL | CACHED : LOCAL, LOCAL);
    bool is_mapped = is_staging || (may_map && (device->memory.memoryTypes[type].propertyFlags & CACHED) == CACHED);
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
        if ((*link)->used) {
            link = &(*link)->next;
        } else {
            remove_block(device, link);
            pool->moved = true;
        }
    }
    PUMICE_NEW(device, *link, pumice_block, 1);
    uint64_t roomy = PUMICE_MIN(PUMICE_MAX(2 * held, SMALLEST_BLOCK), LARGEST_SHARED_BLOCK);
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
    return PUMICE_OK;
}

void pumice_pool_rewind(pumice_pool *pool) {
    for (pumice_block *block = pool->blocks; block; block = block->next) block->used = 0;
}

void pumice_pool_destroy(pumice_device *device, pumice_pool *pool) {
    while (pool->blocks) remove_block(device, &pool->blocks);
}
