/* Images with four values a texel, kept in the GENERAL layout. */
#include "pumice_internal.h"

static const VkImageSubresourceRange whole_image = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

static VkFormat format_of(pumice_dtype dtype) {
    switch (dtype) {
    case PUMICE_BOOL:
    case PUMICE_U8: return VK_FORMAT_R8G8B8A8_UINT;
    case PUMICE_I8: return VK_FORMAT_R8G8B8A8_SINT;
    case PUMICE_BF16:
    case PUMICE_U16: return VK_FORMAT_R16G16B16A16_UINT;
    case PUMICE_I16: return VK_FORMAT_R16G16B16A16_SINT;
    case PUMICE_F16: return VK_FORMAT_R16G16B16A16_SFLOAT;
    case PUMICE_U32: return VK_FORMAT_R32G32B32A32_UINT;
    case PUMICE_I32: return VK_FORMAT_R32G32B32A32_SINT;
    default: return VK_FORMAT_R32G32B32A32_SFLOAT; /* no wider type has an image */
    }
}

/* A new texture must pass through pumice_texture_prepare before any other use. Destroy it after an error too. */
pumice_status pumice_texture_create(pumice_device *device, const pumice_image *image, VkExtent3D extent,
                                    pumice_texture *texture) {
    PUMICE_STRUCT(VkImageCreateInfo, info, IMAGE_CREATE_INFO);
    info.imageType = image->rank == 3 ? VK_IMAGE_TYPE_3D : VK_IMAGE_TYPE_2D;
    info.format = format_of(image->dtype);
    info.extent = texture->extent = extent;
    info.mipLevels = info.arrayLayers = 1;
    info.samples = VK_SAMPLE_COUNT_1_BIT;
    info.usage = VK_IMAGE_USAGE_SAMPLED_BIT | VK_IMAGE_USAGE_STORAGE_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT;
    PUMICE_CREATE(device, Image, info, texture->image);

    VkMemoryRequirements needs;
    device->vk.GetImageMemoryRequirements(device->handle, texture->image, &needs);
    uint32_t type = pumice_memory_type(device, needs.memoryTypeBits, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0);
    PUMICE_TRY(pumice_allocate_memory(device, needs.size, type, &texture->memory, NULL));
    PUMICE_TRY(pumice_vk(device, device->vk.BindImageMemory(device->handle, texture->image, texture->memory, 0),
                         "bind an image's memory"));

    PUMICE_STRUCT(VkImageViewCreateInfo, view, IMAGE_VIEW_CREATE_INFO);
    view.image = texture->image;
    view.viewType = image->rank == 3 ? VK_IMAGE_VIEW_TYPE_3D : VK_IMAGE_VIEW_TYPE_2D;
    view.format = info.format;
    view.subresourceRange = whole_image;
    PUMICE_CREATE(device, ImageView, view, texture->view);
    return PUMICE_OK;
}

void pumice_texture_prepare(pumice_device *device, VkCommandBuffer commands, const pumice_texture *texture) {
    PUMICE_STRUCT(VkImageMemoryBarrier, barrier, IMAGE_MEMORY_BARRIER);
    barrier.dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;
    barrier.newLayout = VK_IMAGE_LAYOUT_GENERAL;
    barrier.srcQueueFamilyIndex = barrier.dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED;
    barrier.image = texture->image;
    barrier.subresourceRange = whole_image;
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    device->vk.CmdPipelineBarrier(commands, stages, stages, 0, 0, NULL, 0, NULL, 1, &barrier);
}

void pumice_texture_fill(pumice_device *device, VkCommandBuffer commands, pumice_span source,
                         const pumice_texture *texture) {
    VkBufferImageCopy region = {source.offset, 0, 0, {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1}, {0, 0, 0}, texture->extent};
    device->vk.CmdCopyBufferToImage(commands, source.buffer, texture->image, VK_IMAGE_LAYOUT_GENERAL, 1, &region);
}

void pumice_texture_destroy(pumice_device *device, pumice_texture *texture) {
    if (texture->image) pumice_drain(device);
    device->vk.DestroyImageView(device->handle, texture->view, NULL);
    device->vk.DestroyImage(device->handle, texture->image, NULL);
    device->vk.FreeMemory(device->handle, texture->memory, NULL);
    memset(texture, 0, sizeof *texture);
}
