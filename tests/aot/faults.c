/* Runs each scenario again and again, failing each host allocation and each Vulkan call in turn.
 * The test writes wrappers.h, which has a wrapper for every Vulkan function that can fail, create or destroy. */
#define VK_NO_PROTOTYPES
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "everything.h"
#include "tally.h"

static long nth, countdown, failures, live_objects, live_allocations, handled;
static const char *failed; /* what was made to fail, until the call that it was in has been judged */
static VkResult fault = VK_ERROR_OUT_OF_DEVICE_MEMORY;

#define REQUIRE(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "line %d, after failing %s: %s (%s)\n", __LINE__, failed ? failed : "nothing", #condition, \
                    pumice_error_message());                                                                           \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)

static bool should_fail(const char *name) {
    if (--countdown) return false;
    failures++;
    puts(failed = name);
    return true;
}

#include "wrappers.h"

static void *allocate(void *user, size_t nbytes) {
    REQUIRE(user == &live_allocations);
    if (should_fail("allocate")) return NULL;
    live_allocations++;
    return malloc(nbytes);
}

static void release(void *user, void *memory) {
    --*(long *)user;
    free(memory);
}

static void on_error(void *user, pumice_status status, const char *message) {
    REQUIRE(user == &live_allocations && status != PUMICE_OK && strlen(message) > 20);
    handled++;
}

/* Returns whether the call must be tried again. */
static bool judge(pumice_status status) {
    /* A wait before something is destroyed has another way to wait. */
    bool absorbed = failed && !status && (!strcmp(failed, "vkWaitForFences") || !strcmp(failed, "vkGetFenceStatus"));
    absorbed |= failed && !status && !strcmp(failed, "a fence alone");
    bool must_fail = failed && !absorbed;
    REQUIRE(status == (must_fail ? PUMICE_ERROR_MEMORY : PUMICE_OK) && handled == must_fail);
    failed = NULL;
    handled = countdown = 0;
    return must_fail;
}

/* Fails the nth thing that the call does, if it does that many. */
#define ATTEMPT(call) \
    for (countdown = nth; judge(call);) continue

enum { N = 8, LONG_RAMP = 300000 };
static int32_t a[N] = {1, 2, 3, 4, 5, 6, 7, 8}, total[N], ramp[LONG_RAMP];

static pumice_status run(everything_handle *handle, pumice_buffer *buffer, int64_t n, int64_t m) {
    int64_t half = n / 2;
    pumice_array a_array = pumice_host_array(a, PUMICE_I32, 1, &n),
                 total_array = pumice_host_array(total, PUMICE_I32, 1, &n);
    pumice_array ramp_array = pumice_host_array(ramp, PUMICE_I32, 1, &m),
                 tail = pumice_buffer_array(buffer, 0, PUMICE_I32, 1, &half);
    return everything_run(handle, &a_array, &total_array, m, 0, 0, 1, m, &ramp_array, &tail);
}

static void scenario(const pumice_device_options *options) {
    pumice_device *device;
    everything_handle *handle;
    pumice_buffer *buffer;
    int32_t tail[N / 2] = {0};
    memset(total, 0, sizeof total);
    ATTEMPT(pumice_device_create(options, &device));
    ATTEMPT(everything_create(device, NULL, &handle));
    ATTEMPT(pumice_buffer_create(device, sizeof tail, &buffer));
    ATTEMPT(pumice_buffer_write(buffer, 0, tail, sizeof tail));
    ATTEMPT(run(handle, buffer, 4, 2));
    ATTEMPT(run(handle, buffer, N, LONG_RAMP)); /* outgrows the memory and the textures */
    ATTEMPT(pumice_buffer_read(buffer, 0, tail, sizeof tail));
    ATTEMPT(pumice_device_wait(device));
    REQUIRE(total[0] == 4 * (1 + 0x03020100) + 2 && ramp[LONG_RAMP - 1] == 2 * LONG_RAMP - 1 &&
            tail[3] == 8 + 0x1F1E1D1C);
    everything_destroy(handle);
    pumice_device_destroy(device);
    pumice_buffer_destroy(buffer);
    REQUIRE(!failed && !handled && !live_objects && !live_allocations);
}

/* A run that fails may have changed the state or its output, so each attempt sets both first. */
static pumice_status add_from_start(tally_handle *handle, const pumice_view *view) {
    const uint32_t numbers[] = {10, 20, 0, 30, 40};
    pumice_status status = tally_reset(handle, "total");
    if (!status) status = pumice_buffer_write(view->array.buffer, 0, numbers, sizeof numbers);
    return status ? status : tally_add_run_views(handle, view, view);
}

/* test_c_faults.py defines the module. */
static void module_scenario(const pumice_device_options *options) {
    const int64_t shape[] = {2, 2}, pitch[] = {3, 1};
    uint32_t doubled[5] = {0}, sums[4];
    pumice_device *device;
    pumice_buffer *buffer;
    tally_handle *first, *second;
    FILE *weights = fopen("tally.weights", "rb");
    pumice_create_options given = {sizeof given, {0}, true, fileno(weights), 0, NULL};
    REQUIRE(!pumice_device_create(options, &device));
    ATTEMPT(tally_create_with(device, &given, &first));
    ATTEMPT(tally_create_instance(first, &second));
    fclose(weights);
    ATTEMPT(pumice_buffer_create(device, sizeof doubled, &buffer));
    pumice_array on_host = pumice_host_array(sums, PUMICE_U32, 2, shape);
    pumice_array on_device = pumice_buffer_array(buffer, 0, PUMICE_U32, 2, shape);
    pumice_view view = pumice_view_of(on_device, pitch);

    ATTEMPT(add_from_start(second, &view));
    ATTEMPT(pumice_buffer_read(buffer, 0, doubled, sizeof doubled));
    REQUIRE(doubled[0] == 22 && doubled[2] == 0 && doubled[4] == 88);
    ATTEMPT(tally_state_read(second, "total", &on_device));
    ATTEMPT(tally_state_write(first, "total", &on_device));
    ATTEMPT(tally_state_read(first, "total", &on_host));
    REQUIRE(sums[0] == 11 && sums[3] == 44);
    ATTEMPT(tally_reset(second, NULL));
    ATTEMPT(tally_state_write(second, "total", &on_host));
    for (int32_t length = 1; length <= 3; length++) { /* the second is recorded for a capacity */
        uint32_t sum;
        pumice_array out = pumice_host_array(&sum, PUMICE_U32, 0, NULL);
        ATTEMPT(tally_cycle_run(second, 100 * length, &out));
        REQUIRE(sum == 50u * (uint32_t)length * (11 + 22));
    }
    tally_destroy(first);
    pumice_device_destroy(device);
    tally_destroy(second);
    pumice_buffer_destroy(buffer);
    REQUIRE(!failed && !handled && !live_objects && !live_allocations);
}

static engine application;

/* A call that fails must record nothing, or the state would be added to twice. */
static void frame_scenario(const pumice_device_options *usual) {
    pumice_vulkan vulkan = application.vulkan;
    vulkan.get_instance_proc_addr = usual->vulkan->get_instance_proc_addr;
    pumice_device_options options = *usual;
    options.vulkan = &vulkan;
    pumice_device *device;
    pumice_buffer *buffer;
    pumice_frame *frame;
    tally_handle *tally;
    everything_handle *everything;
    REQUIRE(!pumice_device_create(&options, &device) && !pumice_buffer_create(device, 1024, &buffer));
    REQUIRE(!tally_create(device, NULL, &tally) && !everything_create(device, NULL, &everything));
    ATTEMPT(pumice_frame_create(device, &frame));

    engine_job job;
    engine_image image;
    engine_create_job(&application, &job);
    engine_create_image(&application, VK_FORMAT_R32_UINT, 2, 2, &image);
    memcpy(image.pixels, a, 4 * sizeof *a);
    engine_begin(&job);
    engine_draw(job.commands, &image);
    pumice_vulkan_image texels = {sizeof texels,
                                  image.image,
                                  VK_FORMAT_R32_UINT,
                                  {{0, 0}, {2, 2}},
                                  0,
                                  0,
                                  VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL,
                                  VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL};
    pumice_view view = pumice_view_of_image(&texels), views[4];
    ATTEMPT(tally_add_record(tally, frame, job.commands, &view, &view));
    const int64_t extents[] = {N, N, 2, N / 2};
    views[0] = pumice_view_of(pumice_host_array(a, PUMICE_I32, 1, extents), NULL);
    for (int i = 1; i < 4; i++)
        views[i] = pumice_view_of(pumice_buffer_array(buffer, 256 * (uint64_t)i, PUMICE_I32, 1, extents + i), NULL);
    ATTEMPT(everything_record(everything, frame, job.commands, views, views + 1, 0, 0, 0, 1, 2, views + 2, views + 3));
    engine_show(job.commands, &image);
    engine_submit(&application, &job);
    engine_wait(&application, &job);
    ATTEMPT(pumice_frame_check(frame));
    int32_t tail[N / 2];
    ATTEMPT(pumice_buffer_read(buffer, 768, tail, sizeof tail));
    REQUIRE(((uint32_t *)image.pixels)[3] == 2 * (4 + 4) && tail[3] == 8 + 0x1F1E1D1C);

    engine_destroy_job(&application, &job);
    engine_destroy_image(&application, &image);
    tally_destroy(tally);
    everything_destroy(everything);
    pumice_buffer_destroy(buffer);
    pumice_device_destroy(device);
    pumice_frame_destroy(frame);
    REQUIRE(!failed && !handled && !live_objects && !live_allocations);
}

static void sweep(void (*each)(const pumice_device_options *), const pumice_device_options *options) {
    each(options);
    do {
        nth++;
        failures = 0;
        each(options);
    } while (failures);
    nth = 0;
}

static void lose_the_device(const pumice_device_options *options) {
    pumice_device *device;
    everything_handle *handle;
    pumice_buffer *buffer;
    REQUIRE(!pumice_device_create(options, &device) && !everything_create(device, NULL, &handle));
    REQUIRE(!pumice_buffer_create(device, 16, &buffer) && !run(handle, buffer, N, 2));
    fault = VK_ERROR_DEVICE_LOST;
    countdown = 1;
    for (int call = 1; call <= 2; call++)
        REQUIRE(run(handle, buffer, N, 2) == PUMICE_ERROR_DEVICE && handled == call &&
                strstr(pumice_error_message(), "was lost"));
    everything_destroy(handle);
    pumice_buffer_destroy(buffer);
    pumice_device_destroy(device);
    failed = NULL;
    handled = 0;
    scenario(options);
}

/* Usage: faults CACHE_FOLDER pipeline|module|frame */
int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    void *entry = dlsym(dlopen(getenv("PUMICE_VULKAN_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    memcpy(&real_vkGetInstanceProcAddr, &entry, sizeof entry);
    pumice_device *keeper; /* keeps the driver loaded, which saves time */
    REQUIRE(!pumice_device_create(NULL, &keeper));
    pumice_vulkan vulkan = {.get_instance_proc_addr = wrap_vkGetInstanceProcAddr};
    pumice_device_options options = {NULL, argv[1], &live_allocations, allocate, release, on_error, &vulkan};
    if (!strcmp(argv[2], "pipeline")) {
        sweep(scenario, &options);
        lose_the_device(&options);
    } else if (!strcmp(argv[2], "module")) {
        sweep(module_scenario, &options);
    } else {
        engine_open(&application);
        sweep(frame_scenario, &options);
        engine_close(&application);
    }
    pumice_device_destroy(keeper);
    return 0;
}
