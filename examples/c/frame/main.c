/* Runs a pipeline inside an application's frames, from one VkImage to another, with two frames in flight.
 * Each frame draws a white line, smears it further than the last did, and prints one row of the result. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "smear.h"

enum { WIDTH = 8, HEIGHT = 4, IN_FLIGHT = 2, FRAMES = 5 };
static const VkFormat format = VK_FORMAT_R8G8B8A8_UNORM;

/* All that one frame in flight needs for itself. */
typedef struct slot {
    engine_job job;
    engine_image scene, screen;
    pumice_frame *frame;
} slot;

static void check(pumice_status status) {
    if (status == PUMICE_OK) return;
    fprintf(stderr, "%s\n", pumice_error_message());
    exit(1);
}

static pumice_vulkan_image describe(const engine_image *image, VkImageLayout layout, VkImageLayout final_layout) {
    return (pumice_vulkan_image){.size = sizeof(pumice_vulkan_image),
                                 .image = image->image,
                                 .format = format,
                                 .area = {.extent = image->extent},
                                 .layout = layout,
                                 .final_layout = final_layout};
}

static void record_frame(smear_handle *smear, slot *s, int number) {
    unsigned char(*pixels)[WIDTH][4] = s->scene.pixels;
    memset(pixels, 0, HEIGHT * sizeof *pixels);
    for (int y = 0; y < HEIGHT; y++) memset(pixels[y][1], 255, 4);
    engine_begin(&s->job);
    engine_draw(s->job.commands, &s->scene);

    /* Pumice records the barriers on both sides, and the changes of layout. */
    pumice_vulkan_image scene = describe(&s->scene, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, VK_IMAGE_LAYOUT_GENERAL);
    pumice_vulkan_image screen = describe(&s->screen, VK_IMAGE_LAYOUT_UNDEFINED, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL);
    pumice_view in = pumice_view_of_image(&scene), out = pumice_view_of_image(&screen);
    check(smear_record(smear, s->frame, s->job.commands, &in, number, &out));

    engine_show(s->job.commands, &s->screen);
}

static void finish_frame(engine *e, slot *s) {
    engine_wait(e, &s->job);
    check(pumice_frame_check(s->frame));
    pumice_frame_reset(s->frame);
    unsigned char(*pixels)[WIDTH][4] = s->screen.pixels;
    for (int x = 0; x < WIDTH; x++) printf("%3d%c", pixels[HEIGHT - 1][x][0], x + 1 < WIDTH ? ' ' : '\n');
}

int main(void) {
    engine e;
    engine_open(&e);
    pumice_device_options options = {.vulkan = &e.vulkan};
    pumice_device *device;
    smear_handle *smear;
    check(pumice_device_create(&options, &device));
    check(smear_create(device, NULL, &smear));
    slot slots[IN_FLIGHT];
    for (slot *s = slots; s < slots + IN_FLIGHT; s++) {
        engine_create_job(&e, &s->job);
        engine_create_image(&e, format, WIDTH, HEIGHT, &s->scene);
        engine_create_image(&e, format, WIDTH, HEIGHT, &s->screen);
        check(pumice_frame_create(device, &s->frame));
    }

    for (int number = 0; number < FRAMES + IN_FLIGHT; number++) {
        slot *s = &slots[number % IN_FLIGHT];
        if (number >= IN_FLIGHT) finish_frame(&e, s);
        if (number >= FRAMES) continue;
        record_frame(smear, s, number);
        engine_submit(&e, &s->job);
    }

    for (slot *s = slots; s < slots + IN_FLIGHT; s++) {
        pumice_frame_destroy(s->frame);
        engine_destroy_image(&e, &s->scene);
        engine_destroy_image(&e, &s->screen);
        engine_destroy_job(&e, &s->job);
    }
    smear_destroy(smear);
    pumice_device_destroy(device);
    engine_close(&e);
    return 0;
}
