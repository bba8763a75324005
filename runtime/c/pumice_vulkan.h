/* Running pipelines on an application's own VkDevice, queue and VkBuffers. */
#ifndef PUMICE_VULKAN_H
#define PUMICE_VULKAN_H

#include <vulkan/vulkan_core.h>

#include "pumice.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For pumice_device_options.vulkan. Pumice destroys none of these, and they must outlive its device. */
typedef struct pumice_vulkan {
    /* By default Pumice finds the Vulkan loader. If only this is set, Pumice opens a device through it. */
    PFN_vkGetInstanceProcAddr get_instance_proc_addr;
    VkInstance instance;
    uint32_t api_version; /* the instance's VkApplicationInfo.apiVersion; 0 means 1.1 */
    VkPhysicalDevice physical_device;
    VkDevice device;
    /* What `device` was created with, read only during pumice_device_create. NULL means no optional features. */
    const VkDeviceCreateInfo *device_info;
    /* A compute queue, which no other thread may use during a call to Pumice. */
    VkQueue queue;
    uint32_t queue_family;
} pumice_vulkan;

/* Lends Pumice the first `nbytes` of a VkBuffer with STORAGE_BUFFER, TRANSFER_SRC and TRANSFER_DST usage.
 * Call pumice_buffer_destroy before destroying the VkBuffer. */
pumice_status pumice_buffer_wrap(pumice_device *device, VkBuffer handle, uint64_t nbytes, pumice_buffer **buffer);

#ifdef __cplusplus
}
#endif
#endif
