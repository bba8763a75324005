/* The application's VkImages as arguments. Kernels read and write buffers, so the texels are copied on the device. */
#include "pumice_internal.h"

typedef struct texel_format {
    VkFormat format;
    pumice_dtype dtype;
    int channels;
} texel_format;

/* clang-format off */
#define ONE(format, dtype, channels) {VK_FORMAT_##format, PUMICE_##dtype, channels}
#define FAMILY(bits, kind, dtype) \
    ONE(R##bits##_##kind, dtype, 1), ONE(R##bits##G##bits##_##kind, dtype, 2), \
    ONE(R##bits##G##bits##B##bits##A##bits##_##kind, dtype, 4)

static const texel_format formats[] = {
    FAMILY(8, UNORM, U8), FAMILY(8, SRGB, U8), FAMILY(8, UINT, U8), FAMILY(8, SNORM, I8), FAMILY(8, SINT, I8),
    FAMILY(16, UNORM, U16), FAMILY(16, UINT, U16), FAMILY(16, SNORM, I16), FAMILY(16, SINT, I16),
    FAMILY(16, SFLOAT, F16), FAMILY(32, UINT, U32), FAMILY(32, SINT, I32), FAMILY(32, SFLOAT, F32),
    ONE(B8G8R8A8_UNORM, U8, 4), ONE(B8G8R8A8_SRGB, U8, 4), ONE(B8G8R8A8_UINT, U8, 4),
    ONE(A8B8G8R8_UNORM_PACK32, U8, 4), ONE(A8B8G8R8_SRGB_PACK32, U8, 4), ONE(R5G6B5_UNORM_PACK16, U16, 1),
    ONE(A2B10G10R10_UNORM_PACK32, U32, 1), ONE(A2R10G10B10_UNORM_PACK32, U32, 1), ONE(B10G11R11_UFLOAT_PACK32, U32, 1),
};
/* clang-format on */

static const texel_format *find_format(VkFormat format) {
    for (size_t i = 0; i < PUMICE_COUNT(formats); i++)
        if (formats[i].format == format) return &formats[i];
    return NULL;
}

pumice_view pumice_view_of_image(const pumice_vulkan_image *image) {
    const texel_format *texel = image && image->size == sizeof *image ? find_format(image->format) : NULL;
    pumice_array array = pumice_host_array(NULL, PUMICE_U8, 0, NULL); /* a call that takes it will say what is wrong */
    if (texel) {
        const int64_t shape[] = {image->area.extent.height, image->area.extent.width, texel->channels};
        array = pumice_host_array(NULL, texel->dtype, texel->channels > 1 ? 3 : 2, shape);
    }
    pumice_view view = pumice_view_of(array, NULL);
    view.image = image;
    return view;
}

VkImageLayout pumice_final_layout(const pumice_vulkan_image *image) {
    return image->final_layout != VK_IMAGE_LAYOUT_UNDEFINED ? image->final_layout : image->layout;
}

static pumice_status check_texels(const char *subject, const pumice_view *view, const texel_format *texel) {
    const pumice_array *array = &view->array;
    VkExtent2D extent = view->image->area.extent;
    uint32_t texel_bytes = (uint32_t)texel->channels * pumice_dtype_bytes(texel->dtype);
    if (array->rank >= 2 && array->shape[0] == extent.height && array->shape[1] == extent.width &&
        pumice_array_nbytes(array) == (uint64_t)extent.height * extent.width * texel_bytes)
        return PUMICE_OK;
    return PUMICE_REFUSE("%s doesn't describe its image, whose area is %" PRIu32 " high and %" PRIu32
                         " wide with %" PRIu32 " bytes a texel. Make the view with pumice_view_of_image.",
                         subject, extent.height, extent.width, texel_bytes);
}

pumice_status pumice_check_image(const pumice_device *device, const char *subject, const pumice_view *view,
                                 bool is_input) {
    const pumice_vulkan_image *image = view->image;
    PUMICE_TRY(pumice_check_struct_size(subject, "pumice_vulkan_image", image->size, sizeof *image));
    if (!device->is_borrowed)
        return PUMICE_REFUSE("%s is an image, which needs the VkDevice that made it. Set pumice_device_options.vulkan.",
                             subject);
    if (!image->image) return PUMICE_REFUSE("%s has no VkImage. Set one.", subject);
    if (view->array.host || view->array.buffer)
        return PUMICE_REFUSE("%s has both an image and other memory. Set only one.", subject);
    const texel_format *texel = find_format(image->format);
    if (!texel)
        return PUMICE_REFUSE(
            "%s has VkFormat %d, which Pumice can't copy. Use an uncompressed colour format of 1, 2 or "
            "4 channels.",
            subject, (int)image->format);
    const VkRect2D *area = &image->area;
    if (area->offset.x < 0 || area->offset.y < 0 || !area->extent.width || !area->extent.height)
        return PUMICE_REFUSE("%s has an empty area, or one that starts outside its image. Set the area.", subject);
    if (is_input && image->layout == VK_IMAGE_LAYOUT_UNDEFINED)
        return PUMICE_REFUSE("%s is read, but its layout is UNDEFINED. Set the layout that the image is in.", subject);
    VkImageLayout last = pumice_final_layout(image);
    if (last == VK_IMAGE_LAYOUT_UNDEFINED || last == VK_IMAGE_LAYOUT_PREINITIALIZED)
        return PUMICE_REFUSE("%s can't be left UNDEFINED or PREINITIALIZED. Set its final_layout.", subject);
    return check_texels(subject, view, texel);
}

bool pumice_is_same_image(const pumice_vulkan_image *a, const pumice_vulkan_image *b) {
    return a->image == b->image && a->mip_level == b->mip_level && a->array_layer == b->array_layer;
}

static bool intervals_overlap(int64_t a_start, int64_t a_extent, int64_t b_start, int64_t b_extent) {
    return PUMICE_MAX(a_start, b_start) < PUMICE_MIN(a_start + a_extent, b_start + b_extent);
}

bool pumice_images_overlap(const pumice_vulkan_image *a, const pumice_vulkan_image *b) {
    return pumice_is_same_image(a, b) &&
           intervals_overlap(a->area.offset.x, a->area.extent.width, b->area.offset.x, b->area.extent.width) &&
           intervals_overlap(a->area.offset.y, a->area.extent.height, b->area.offset.y, b->area.extent.height);
}

static void change_layout(pumice_device *device, VkCommandBuffer commands, const pumice_vulkan_image *image,
                          VkImageLayout before, VkImageLayout after) {
    VkImageSubresourceRange range = {VK_IMAGE_ASPECT_COLOR_BIT, image->mip_level, 1, image->array_layer, 1};
    PUMICE_STRUCT(VkImageMemoryBarrier, barrier, IMAGE_MEMORY_BARRIER);
    barrier.srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT;
    barrier.dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;
    barrier.oldLayout = before;
    barrier.newLayout = after;
    barrier.srcQueueFamilyIndex = barrier.dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED;
    barrier.image = image->image;
    barrier.subresourceRange = range;
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    device->vk.CmdPipelineBarrier(commands, stages, stages, 0, 0, NULL, 0, NULL, 1, &barrier);
}

/* Copies the image, which is in `layout`, to dense `texels` or from them. It ends in its final layout. */
void pumice_copy_image(pumice_device *device, VkCommandBuffer commands, const pumice_vulkan_image *image,
                       VkImageLayout layout, pumice_span texels, bool is_read) {
    VkImageLayout during = is_read ? VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL : VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL;
    if (layout == VK_IMAGE_LAYOUT_GENERAL) during = layout;
    VkImageSubresourceLayers layers = {VK_IMAGE_ASPECT_COLOR_BIT, image->mip_level, image->array_layer, 1};
    VkOffset3D origin = {image->area.offset.x, image->area.offset.y, 0};
    VkExtent3D extent = {image->area.extent.width, image->area.extent.height, 1};
    VkBufferImageCopy region = {texels.offset, 0, 0, layers, origin, extent};
    change_layout(device, commands, image, layout, during);
    if (is_read)
        device->vk.CmdCopyImageToBuffer(commands, image->image, during, texels.buffer, 1, &region);
    else
        device->vk.CmdCopyBufferToImage(commands, texels.buffer, image->image, during, 1, &region);
    change_layout(device, commands, image, during, pumice_final_layout(image));
}
