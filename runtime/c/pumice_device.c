/* Opening and closing a device. */
#include "pumice_internal.h"

static pumice_status borrow(pumice_device *device, const pumice_vulkan *given) {
    if (!given->instance || !given->physical_device || !given->device || !given->queue)
        return pumice_fail(
            PUMICE_ERROR_ARGUMENT,
            "pumice_vulkan is incomplete. Set instance, physical_device, device and queue, or none of them.");
    device->is_borrowed = true;
    device->instance = given->instance;
    device->version = given->api_version ? given->api_version : VK_API_VERSION_1_1;
    device->physical = given->physical_device;
    device->handle = given->device;
    device->queue = given->queue;
    PUMICE_TRY(pumice_start_vulkan(device, given));
    device->family = pumice_compute_family(device, device->physical, given->queue_family, NULL);
    if (device->family == PUMICE_NONE)
        return pumice_fail(PUMICE_ERROR_ARGUMENT,
                           "Queue family %" PRIu32 " can't run compute shaders. Pass a compute queue.",
                           given->queue_family);
    return PUMICE_OK;
}

static pumice_status find_functions(pumice_device *device) {
    pumice_functions *vk = &device->vk;
    bool complete = true;
#define FIND(name) complete &= (vk->name = (PFN_vk##name)vk->GetDeviceProcAddr(device->handle, "vk" #name)) != NULL;
    PUMICE_DEVICE_FUNCTIONS(FIND)
    return complete ? PUMICE_OK : pumice_fail(PUMICE_ERROR_DEVICE, "The driver lacks part of Vulkan 1.1. Update it.");
}

static pumice_status open_device(pumice_device *device, const pumice_device_options *options) {
    if (!options->cache_directory)
        pumice_default_cache_directory(device->cache_directory);
    else if (strlen(options->cache_directory) < PUMICE_PATH_BYTES)
        strcpy(device->cache_directory, options->cache_directory);

    const pumice_vulkan *given = options->vulkan;
    if (given && (given->instance || given->physical_device || given->device || given->queue)) {
        PUMICE_TRY(borrow(device, given));
    } else {
        PUMICE_TRY(pumice_start_vulkan(device, given));
        PUMICE_TRY(pumice_choose_device(device, options->name));
    }
    PUMICE_TRY(pumice_open_device(device, given ? given->device_info : NULL));
    PUMICE_TRY(find_functions(device));
    if (!device->queue) device->vk.GetDeviceQueue(device->handle, device->family, 0, &device->queue);
    PUMICE_STRUCT(VkCommandPoolCreateInfo, pool, COMMAND_POOL_CREATE_INFO);
    pool.flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
    pool.queueFamilyIndex = device->family;
    PUMICE_CREATE(device, CommandPool, pool, device->command_pool);
    /* A wait for the event may submit a fence, which an application that shares its queue would not expect. */
    if ((device->quirks & PUMICE_QUIRK_SLOW_FENCES) && !device->is_borrowed) {
        PUMICE_STRUCT(VkEventCreateInfo, event, EVENT_CREATE_INFO);
        PUMICE_CREATE(device, Event, event, device->event);
    }
    return pumice_choose_memory(device);
}

static pumice_status create(const pumice_device_options *options, pumice_device **created) {
    if (!created) return pumice_null_argument(NULL, "place for the device");
    *created = NULL;
    if (!options->allocate != !options->release)
        return pumice_fail(PUMICE_ERROR_ARGUMENT, "Only one of allocate and release is set. Set both, or neither.");
    pumice_device *device = (pumice_device *)pumice_allocate(options, 1, sizeof *device);
    if (!device) return PUMICE_ERROR_MEMORY;
    device->options = *options;
    device->references = 1;
    pumice_status status = open_device(device, options);
    if (status)
        pumice_device_destroy(device);
    else
        *created = device;
    return status;
}

pumice_status pumice_device_create(const pumice_device_options *options, pumice_device **device) {
    pumice_device_options defaults;
    memset(&defaults, 0, sizeof defaults);
    if (!options) options = &defaults;
    pumice_status status = create(options, device);
    if (status && options->on_error) options->on_error(options->user, status, pumice_error_message());
    return status;
}

const char *pumice_device_name(const pumice_device *device) {
    return device ? device->properties.deviceName : "";
}

pumice_status pumice_require_usable(const pumice_device *device) {
    if (!device->is_lost) return PUMICE_OK;
    return pumice_fail(PUMICE_ERROR_DEVICE, "%s was lost. Create a new device and load the pipeline again.",
                       device->properties.deviceName);
}

pumice_status pumice_device_wait(pumice_device *device) {
    if (!device) return pumice_null_argument(NULL, "device");
    return pumice_report(device, pumice_wait(device, device->submitted));
}

void pumice_device_destroy(pumice_device *device) {
    if (!device || --device->references) return;
    const pumice_functions *vk = &device->vk;
    if (device->command_pool) {
        pumice_drain(device);
        for (size_t i = 0; i < PUMICE_MAX_IN_FLIGHT; i++)
            vk->DestroyFence(device->handle, device->slots[i].fence, NULL);
        vk->DestroyEvent(device->handle, device->event, NULL);
        vk->DestroyCommandPool(device->handle, device->command_pool, NULL);
    }
    if (!device->is_borrowed && device->handle) vk->DestroyDevice(device->handle, NULL);
    if (!device->is_borrowed && device->instance && vk->DestroyInstance) vk->DestroyInstance(device->instance, NULL);
    if (device->loader) pumice_close_loader(device->loader);
    pumice_release(device, device);
}
