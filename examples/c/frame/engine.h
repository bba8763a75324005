/* Stands for an application's own Vulkan code: a device, images, and command buffers with fences. It exits on errors.
 */
#ifndef ENGINE_H
#define ENGINE_H

#include "pumice_vulkan.h"

typedef struct engine {
    pumice_vulkan vulkan;
    VkCommandPool pool;
} engine;

/* An image, with mapped memory through which the host fills it and reads it. */
typedef struct engine_image {
    VkImage image;
    void *pixels;
    VkExtent2D extent;
    VkBuffer buffer;
    VkDeviceMemory image_memory, buffer_memory;
} engine_image;

typedef struct engine_job {
    VkCommandBuffer commands;
    VkFence fence;
} engine_job;

void engine_open(engine *e);
void engine_close(engine *e);

void engine_create_image(engine *e, VkFormat format, uint32_t width, uint32_t height, engine_image *image);
void engine_destroy_image(engine *e, engine_image *image);
/* Copies `pixels` to the image, as a renderer would draw it, and leaves it in TRANSFER_DST_OPTIMAL. */
void engine_draw(VkCommandBuffer commands, const engine_image *image);
/* Copies the image, which must be in TRANSFER_SRC_OPTIMAL, to `pixels`. */
void engine_show(VkCommandBuffer commands, const engine_image *image);

void engine_create_job(engine *e, engine_job *job);
void engine_destroy_job(engine *e, engine_job *job);
void engine_begin(engine_job *job);
void engine_submit(engine *e, engine_job *job);
/* Returns once the job's latest submission, if it has had one, has finished. */
void engine_wait(engine *e, engine_job *job);

#endif
