/* Submitting work and waiting for it. Every command buffer starts with a barrier, so work runs strictly in order. */
#include "pumice_internal.h"

/* Waking from a blocking wait costs tens of microseconds, so short work is polled for. */
#define POLL_SECONDS 2e-3

void pumice_barrier(pumice_device *device, VkCommandBuffer commands, pumice_barrier_kind kind) {
    VkPipelineStageFlags before = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    PUMICE_STRUCT(VkMemoryBarrier, barrier, MEMORY_BARRIER);
    barrier.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT;
    barrier.dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if (kind != PUMICE_BARRIER_COMPUTE) {
        before |= VK_PIPELINE_STAGE_TRANSFER_BIT;
        barrier.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
        barrier.dstAccessMask |=
            VK_ACCESS_UNIFORM_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    }
    VkPipelineStageFlags after = before;
    if (kind == PUMICE_BARRIER_HOST) {
        after = VK_PIPELINE_STAGE_HOST_BIT;
        barrier.dstAccessMask = VK_ACCESS_HOST_READ_BIT;
    } else if (kind == PUMICE_BARRIER_GRIDS) {
        after = VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT;
        barrier.dstAccessMask = VK_ACCESS_INDIRECT_COMMAND_READ_BIT;
    } else if (kind == PUMICE_BARRIER_APPLICATION) {
        before = after = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
        barrier.srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT;
        barrier.dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;
    }
    device->vk.CmdPipelineBarrier(commands, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}

/* The slot of the submission that follows `count` others. */
static pumice_slot *slot_after(pumice_device *device, uint64_t count) {
    return &device->slots[count % PUMICE_MAX_IN_FLIGHT];
}

/* Readies the next submission's fence. Whatever last used its slot must have finished. */
static pumice_status ready_fence(pumice_device *device) {
    pumice_slot *slot = slot_after(device, device->submitted);
    if (!slot->fence) {
        PUMICE_STRUCT(VkFenceCreateInfo, info, FENCE_CREATE_INFO);
        PUMICE_CREATE(device, Fence, info, slot->fence);
    } else if (slot->needs_reset) {
        PUMICE_TRY(pumice_vk(device, device->vk.ResetFences(device->handle, 1, &slot->fence), "reset a fence"));
        slot->needs_reset = false;
    }
    return PUMICE_OK;
}

static VkResult wait_for_fence(pumice_device *device, VkFence fence) {
    VkResult result = VK_NOT_READY;
    /* Spinning would take a core from a software driver. */
    if (device->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU) {
        double deadline = pumice_seconds() + POLL_SECONDS;
        do {
            for (int poll = 0; poll < 16 && result > 0; poll++)
                result = device->vk.GetFenceStatus(device->handle, fence);
        } while (result > 0 && pumice_seconds() < deadline);
    }
    while (result > 0) result = device->vk.WaitForFences(device->handle, 1, &fence, VK_TRUE, UINT64_MAX);
    return result;
}

/* Returns once the first `count` submissions have finished. */
pumice_status pumice_wait(pumice_device *device, uint64_t count) {
    PUMICE_TRY(pumice_require_usable(device));
    for (; device->completed < count; device->completed++) {
        /* This is free of charge while the device works. */
        if (device->submitted - device->completed < PUMICE_MAX_IN_FLIGHT) PUMICE_TRY(ready_fence(device));
        VkFence fence = slot_after(device, device->completed)->fence;
        PUMICE_TRY(pumice_vk(device, wait_for_fence(device, fence), "wait for the device"));
    }
    return PUMICE_OK;
}

/* Waits before things are destroyed, when there is no one to tell of an error. */
void pumice_drain(pumice_device *device) {
    if (device->completed == device->submitted) return;
    VkFence last = slot_after(device, device->submitted - 1)->fence;
    if (wait_for_fence(device, last) < 0 && device->vk.QueueWaitIdle(device->queue) < 0) device->is_lost = true;
    device->completed = device->submitted;
}

static pumice_status free_next_slot(pumice_device *device) {
    bool is_full = device->submitted - device->completed == PUMICE_MAX_IN_FLIGHT;
    return pumice_wait(device, device->completed + is_full);
}

static pumice_status begin(pumice_device *device, VkCommandBuffer *commands, VkCommandBufferUsageFlags usage) {
    if (*commands) { /* an error may have left it half recorded */
        PUMICE_TRY(pumice_vk(device, device->vk.ResetCommandBuffer(*commands, 0), "record commands"));
    } else {
        PUMICE_STRUCT(VkCommandBufferAllocateInfo, request, COMMAND_BUFFER_ALLOCATE_INFO);
        request.commandPool = device->command_pool;
        request.commandBufferCount = 1;
        VkCommandBuffer created;
        PUMICE_TRY(pumice_vk(device, device->vk.AllocateCommandBuffers(device->handle, &request, &created),
                             "allocate a command buffer"));
        *commands = created;
    }
    PUMICE_STRUCT(VkCommandBufferBeginInfo, info, COMMAND_BUFFER_BEGIN_INFO);
    info.flags = usage;
    PUMICE_TRY(pumice_vk(device, device->vk.BeginCommandBuffer(*commands, &info), "record commands"));
    pumice_barrier(device, *commands, PUMICE_BARRIER_ALL);
    return PUMICE_OK;
}

/* Starts a command buffer that the caller will own, even after an error. `commands` must hold NULL. */
pumice_status pumice_begin_replayed(pumice_device *device, VkCommandBuffer *commands) {
    return begin(device, commands, VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
}

/* Starts a command buffer for the very next submission. */
pumice_status pumice_begin_once(pumice_device *device, VkCommandBuffer *commands) {
    PUMICE_TRY(free_next_slot(device));
    pumice_slot *slot = slot_after(device, device->submitted);
    PUMICE_TRY(begin(device, &slot->commands, VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT));
    *commands = slot->commands;
    return PUMICE_OK;
}

pumice_status pumice_end(pumice_device *device, VkCommandBuffer commands) {
    return pumice_vk(device, device->vk.EndCommandBuffer(commands), "record commands");
}

/* `prologue` may be NULL. */
pumice_status pumice_submit(pumice_device *device, VkCommandBuffer prologue, VkCommandBuffer commands) {
    PUMICE_TRY(free_next_slot(device));
    PUMICE_TRY(ready_fence(device));
    pumice_slot *slot = slot_after(device, device->submitted);
    const VkCommandBuffer both[] = {prologue, commands};
    PUMICE_STRUCT(VkSubmitInfo, info, SUBMIT_INFO);
    info.commandBufferCount = prologue ? 2 : 1;
    info.pCommandBuffers = prologue ? both : both + 1;
    PUMICE_TRY(pumice_vk(device, device->vk.QueueSubmit(device->queue, 1, &info, slot->fence), "submit work"));
    slot->needs_reset = true;
    device->submitted++;
    return PUMICE_OK;
}

pumice_status pumice_submit_and_wait(pumice_device *device, VkCommandBuffer commands) {
    PUMICE_TRY(pumice_end(device, commands));
    PUMICE_TRY(pumice_submit(device, NULL, commands));
    return pumice_wait(device, device->submitted);
}
