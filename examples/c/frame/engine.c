#include "engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) check(call, #call)

enum { MOST_DEVICES = 16, MOST_FAMILIES = 16, MOST_TEXEL_BYTES = 16 };

static void check(VkResult result, const char *call) {
    if (result >= 0) return;
    fprintf(stderr, "%s returned %d\n", call, (int)result);
    exit(1);
}

static VkPhysicalDevice choose_device(VkInstance instance) {
    VkPhysicalDevice devices[MOST_DEVICES];
    uint32_t count = MOST_DEVICES;
    CHECK(vkEnumeratePhysicalDevices(instance, &count, devices));
    CHECK(count ? VK_SUCCESS : VK_ERROR_INCOMPATIBLE_DRIVER);
    for (uint32_t i = 0; i < count; i++) {
        VkPhysicalDeviceProperties properties;
        vkGetPhysicalDeviceProperties(devices[i], &properties);
        if (properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU) return devices[i];
    }
    return devices[0];
}

void engine_open(engine *e) {
    pumice_vulkan *vulkan = memset(&e->vulkan, 0, sizeof e->vulkan);
    vulkan->get_instance_proc_addr = vkGetInstanceProcAddr;
    VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo instance = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    CHECK(vkCreateInstance(&instance, NULL, &vulkan->instance));
    vulkan->physical_device = choose_device(vulkan->instance);

    VkQueueFamilyProperties families[MOST_FAMILIES];
    uint32_t count = MOST_FAMILIES;
    vkGetPhysicalDeviceQueueFamilyProperties(vulkan->physical_device, &count, families);
    while (vulkan->queue_family + 1 < count && !(families[vulkan->queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT))
        vulkan->queue_family++;
    const float priority = 1;
    VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = vulkan->queue_family,
                                     .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceCreateInfo device = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue};
    CHECK(vkCreateDevice(vulkan->physical_device, &device, NULL, &vulkan->device));
    vkGetDeviceQueue(vulkan->device, vulkan->queue_family, 0, &vulkan->queue);
    VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    .queueFamilyIndex = vulkan->queue_family};
    CHECK(vkCreateCommandPool(vulkan->device, &pool, NULL, &e->pool));
}

void engine_close(engine *e) {
    vkDestroyCommandPool(e->vulkan.device, e->pool, NULL);
    vkDestroyDevice(e->vulkan.device, NULL);
    vkDestroyInstance(e->vulkan.instance, NULL);
}

static VkDeviceMemory allocate(engine *e, VkMemoryRequirements needs, VkMemoryPropertyFlags flags) {
    VkPhysicalDeviceMemoryProperties offered;
    vkGetPhysicalDeviceMemoryProperties(e->vulkan.physical_device, &offered);
    VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, .allocationSize = needs.size};
    while (!(needs.memoryTypeBits >> info.memoryTypeIndex & 1) ||
           (offered.memoryTypes[info.memoryTypeIndex].propertyFlags & flags) != flags)
        info.memoryTypeIndex++;
    VkDeviceMemory memory;
    CHECK(vkAllocateMemory(e->vulkan.device, &info, NULL, &memory));
    return memory;
}

void engine_create_image(engine *e, VkFormat format, uint32_t width, uint32_t height, engine_image *image) {
    VkDevice device = e->vulkan.device;
    VkMemoryRequirements needs;
    image->extent = (VkExtent2D){width, height};
    VkImageCreateInfo info = {.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                              .imageType = VK_IMAGE_TYPE_2D,
                              .format = format,
                              .extent = {width, height, 1},
                              .mipLevels = 1,
                              .arrayLayers = 1,
                              .samples = VK_SAMPLE_COUNT_1_BIT,
                              .usage = VK_IMAGE_USAGE_TRANSFER_SRC_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT};
    CHECK(vkCreateImage(device, &info, NULL, &image->image));
    vkGetImageMemoryRequirements(device, image->image, &needs);
    image->image_memory = allocate(e, needs, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    CHECK(vkBindImageMemory(device, image->image, image->image_memory, 0));

    VkBufferCreateInfo buffer = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                 .size = (VkDeviceSize)width * height * MOST_TEXEL_BYTES,
                                 .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    CHECK(vkCreateBuffer(device, &buffer, NULL, &image->buffer));
    vkGetBufferMemoryRequirements(device, image->buffer, &needs);
    image->buffer_memory =
        allocate(e, needs, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
    CHECK(vkBindBufferMemory(device, image->buffer, image->buffer_memory, 0));
    CHECK(vkMapMemory(device, image->buffer_memory, 0, VK_WHOLE_SIZE, 0, &image->pixels));
}

void engine_destroy_image(engine *e, engine_image *image) {
    vkDestroyImage(e->vulkan.device, image->image, NULL);
    vkDestroyBuffer(e->vulkan.device, image->buffer, NULL);
    vkFreeMemory(e->vulkan.device, image->image_memory, NULL);
    vkFreeMemory(e->vulkan.device, image->buffer_memory, NULL);
}

static VkBufferImageCopy whole(const engine_image *image) {
    return (VkBufferImageCopy){.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1},
                               .imageExtent = {image->extent.width, image->extent.height, 1}};
}

void engine_draw(VkCommandBuffer commands, const engine_image *image) {
    VkImageMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
                                    .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                    .dstAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                    .newLayout = VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL,
                                    .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                    .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                    .image = image->image,
                                    .subresourceRange = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1}};
    VkPipelineStageFlags transfer = VK_PIPELINE_STAGE_TRANSFER_BIT;
    vkCmdPipelineBarrier(commands, transfer, transfer, 0, 0, NULL, 0, NULL, 1, &barrier);
    VkBufferImageCopy region = whole(image);
    vkCmdCopyBufferToImage(commands, image->buffer, image->image, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, 1, &region);
}

void engine_show(VkCommandBuffer commands, const engine_image *image) {
    VkBufferImageCopy region = whole(image);
    vkCmdCopyImageToBuffer(commands, image->image, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL, image->buffer, 1, &region);
    VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                               .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                               .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL,
                         0, NULL);
}

void engine_create_job(engine *e, engine_job *job) {
    VkCommandBufferAllocateInfo request = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = e->pool, .commandBufferCount = 1};
    CHECK(vkAllocateCommandBuffers(e->vulkan.device, &request, &job->commands));
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO, .flags = VK_FENCE_CREATE_SIGNALED_BIT};
    CHECK(vkCreateFence(e->vulkan.device, &fence, NULL, &job->fence));
}

void engine_destroy_job(engine *e, engine_job *job) {
    vkFreeCommandBuffers(e->vulkan.device, e->pool, 1, &job->commands);
    vkDestroyFence(e->vulkan.device, job->fence, NULL);
}

void engine_begin(engine_job *job) {
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    CHECK(vkBeginCommandBuffer(job->commands, &info));
}

void engine_submit(engine *e, engine_job *job) {
    CHECK(vkEndCommandBuffer(job->commands));
    CHECK(vkResetFences(e->vulkan.device, 1, &job->fence));
    VkSubmitInfo info = {
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &job->commands};
    CHECK(vkQueueSubmit(e->vulkan.queue, 1, &info, job->fence));
}

void engine_wait(engine *e, engine_job *job) {
    CHECK(vkWaitForFences(e->vulkan.device, 1, &job->fence, VK_TRUE, UINT64_MAX));
}
