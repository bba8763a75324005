/* Submitting work and waiting for it. Every command buffer starts with a barrier, so work runs strictly in order.
 *
 * A submission is completed once its results are there, and retired once a fence has said so. Only then may its command
 * buffers be reused, or its objects destroyed. With the quirk slow_fences, work for an idle device gets no fence, and
 * ends by setting an event that the host polls. */
#include "pumice_internal.h"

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
    } else if (slot->is_fenced) {
        PUMICE_TRY(pumice_vk(device, device->vk.ResetFences(device->handle, 1, &slot->fence), "reset a fence"));
        slot->is_fenced = false;
    }
    return PUMICE_OK;
}

/* Waking from a blocking wait can take half a millisecond, so a wait polls first. How long depends on the kind of
 * device: a spinning core takes power from an integrated GPU, and takes time from a software driver. */
static double poll_seconds(const pumice_device *device) {
    VkPhysicalDeviceType kind = device->properties.deviceType;
    if (kind == VK_PHYSICAL_DEVICE_TYPE_CPU) return 0;
    return kind == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 20e-3 : 2e-3;
}

static VkResult wait_for_fence(pumice_device *device, VkFence fence, double polling_seconds) {
    VkResult result = VK_NOT_READY;
    if (polling_seconds > 0) {
        double deadline = pumice_seconds() + polling_seconds;
        do {
            for (int poll = 0; poll < 16 && result > 0; poll++)
                result = device->vk.GetFenceStatus(device->handle, fence);
        } while (result > 0 && pumice_seconds() < deadline);
    }
    while (result > 0) result = device->vk.WaitForFences(device->handle, 1, &fence, VK_TRUE, UINT64_MAX);
    return result;
}

/* Whether the event is set within the time for polling. If not, or if the device is lost, a fence will tell. */
static bool poll_event(pumice_device *device) {
    VkResult result = VK_EVENT_RESET;
    double deadline = pumice_seconds() + poll_seconds(device);
    do {
        for (int poll = 0; poll < 16 && result == VK_EVENT_RESET; poll++)
            result = device->vk.GetEventStatus(device->handle, device->event);
    } while (result == VK_EVENT_RESET && pumice_seconds() < deadline);
    return result == VK_EVENT_SET;
}

/* Waits for a slot's fence. If the slot was submitted without it, the fence is submitted now. */
static VkResult wait_for_slot(pumice_device *device, pumice_slot *slot) {
    if (slot->is_fenced) return wait_for_fence(device, slot->fence, poll_seconds(device));
    VkResult result = device->vk.QueueSubmit(device->queue, 0, NULL, slot->fence);
    if (result < 0) return result;
    slot->is_fenced = true;
    return wait_for_fence(device, slot->fence, 0);
}

/* Returns once the first `count` submissions have finished. */
pumice_status pumice_wait(pumice_device *device, uint64_t count) {
    PUMICE_TRY(pumice_require_usable(device));
    for (; device->completed < count; device->completed++) {
        /* This is free of charge while the device works. */
        if (device->submitted - device->retired < PUMICE_MAX_IN_FLIGHT) PUMICE_TRY(ready_fence(device));
        pumice_slot *slot = slot_after(device, device->completed);
        if (!slot->is_fenced && poll_event(device)) continue;
        PUMICE_TRY(pumice_vk(device, wait_for_slot(device, slot), "wait for the device"));
        device->retired = device->completed + 1;
    }
    return PUMICE_OK;
}

/* Waits before things are destroyed, when there is no one to tell of an error. */
void pumice_drain(pumice_device *device) {
    if (device->retired == device->submitted) return;
    pumice_slot *last = slot_after(device, device->submitted - 1);
    if (wait_for_slot(device, last) < 0 && device->vk.QueueWaitIdle(device->queue) < 0) device->is_lost = true;
    device->retired = device->completed = device->submitted;
}

static pumice_status free_next_slot(pumice_device *device) {
    while (device->submitted - device->retired == PUMICE_MAX_IN_FLIGHT)
        PUMICE_TRY(pumice_wait(device, device->completed + 1));
    return pumice_require_usable(device);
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

/* Records the last command of a submission that a wait may poll for. Returns false if this device has none. */
bool pumice_set_event(pumice_device *device, VkCommandBuffer commands) {
    if (device->event) device->vk.CmdSetEvent(commands, device->event, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
    return device->event != VK_NULL_HANDLE;
}

/* `prologue` may be NULL. `sets_event` says that the last command, and no other, is that of pumice_set_event. */
pumice_status pumice_submit(pumice_device *device, VkCommandBuffer prologue, VkCommandBuffer commands,
                            bool sets_event) {
    PUMICE_TRY(free_next_slot(device));
    PUMICE_TRY(ready_fence(device));
    pumice_slot *slot = slot_after(device, device->submitted);
    const VkCommandBuffer both[] = {prologue, commands};
    PUMICE_STRUCT(VkSubmitInfo, info, SUBMIT_INFO);
    info.commandBufferCount = prologue ? 2 : 1;
    info.pCommandBuffers = prologue ? both : both + 1;
    /* The submission that takes the last free slot has a fence, so that the slots can be used again. */
    bool is_polled = sets_event && device->completed == device->submitted &&
                     device->submitted + 1 < device->retired + PUMICE_MAX_IN_FLIGHT;
    if (is_polled)
        PUMICE_TRY(pumice_vk(device, device->vk.ResetEvent(device->handle, device->event), "reset an event"));
    VkFence fence = is_polled ? VK_NULL_HANDLE : slot->fence;
    PUMICE_TRY(pumice_vk(device, device->vk.QueueSubmit(device->queue, 1, &info, fence), "submit work"));
    slot->is_fenced = !is_polled;
    device->submitted++;
    return PUMICE_OK;
}

pumice_status pumice_submit_and_wait(pumice_device *device, VkCommandBuffer commands) {
    PUMICE_TRY(pumice_end(device, commands));
    PUMICE_TRY(pumice_submit(device, NULL, commands, false));
    return pumice_wait(device, device->submitted);
}
