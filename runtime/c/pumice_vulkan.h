/* Running pipelines on an application's own VkDevice, queue, buffers, images and command buffers. */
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

/* ---- Images ---- */

/* A rectangle of a 2D colour image with one sample a texel. An input needs TRANSFER_SRC usage, and an output needs
 * TRANSFER_DST. Texels are copied on the device, bit for bit and in the format's own order of channels. */
typedef struct pumice_vulkan_image {
    size_t size;
    VkImage image;
    VkFormat format;
    VkRect2D area;
    uint32_t mip_level, array_layer;
    /* The layout before the call. UNDEFINED is only for an output, and discards all that the image held. */
    VkImageLayout layout;
    /* The layout to leave it in. By default the one before. */
    VkImageLayout final_layout;
} pumice_vulkan_image;

/* A view of shape (height, width, channels), or (height, width) if there is one channel. It points at `image`.
 * Its dtype is that of a channel's bits, such as u8 for UNORM. Any dtype and further axes that fill a texel will do. */
pumice_view pumice_view_of_image(const pumice_vulkan_image *image);

/* ---- Frames ---- */

/* A frame holds the memory and descriptors for the commands that NAME_record writes, whichever handles they run.
 * Make one for each of the application's frames in flight, and submit the commands to the queue that Pumice was given.
 * The other three calls need all of the frame's commands to have finished, or never to be submitted. */
pumice_status pumice_frame_create(pumice_device *device, pumice_frame **frame);
/* Returns the first error that the commands found in their data, such as an index out of range. */
pumice_status pumice_frame_check(pumice_frame *frame);
/* Ends the life of the recorded commands, and keeps their memory for the next ones. */
void pumice_frame_reset(pumice_frame *frame);
void pumice_frame_destroy(pumice_frame *frame);

#ifdef __cplusplus
}
#endif
#endif
