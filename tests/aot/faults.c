/* Runs one scenario again and again, failing each host allocation and each Vulkan call in turn.
 * The test writes wrappers.h, which has a wrapper for every Vulkan function that can fail, create or destroy. */
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "everything.h"
#include "pumice_vulkan.h"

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

/* Usage: faults CACHE_FOLDER */
int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    void *entry = dlsym(dlopen(getenv("PUMICE_VULKAN_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    memcpy(&real_vkGetInstanceProcAddr, &entry, sizeof entry);
    pumice_device *keeper; /* keeps the driver loaded, which saves time */
    REQUIRE(!pumice_device_create(NULL, &keeper));
    pumice_vulkan vulkan = {.get_instance_proc_addr = wrap_vkGetInstanceProcAddr};
    pumice_device_options options = {NULL, argv[1], &live_allocations, allocate, release, on_error, &vulkan};
    scenario(&options);
    do {
        nth++;
        failures = 0;
        scenario(&options);
    } while (failures);
    nth = 0;
    lose_the_device(&options);
    pumice_device_destroy(keeper);
    return 0;
}
