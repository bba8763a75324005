/* The Pumice runtime: runs pipelines that were compiled ahead of time. Each pipeline's own header includes this one.
 *
 * Zero every options struct before filling it in, and set its `size`, if it has one, to its sizeof. Zero always asks
 * for the default, and later versions add fields only at the end. One thread at a time may use a device and the things
 * made from it.
 */
#ifndef PUMICE_H
#define PUMICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum pumice_status {
    PUMICE_OK = 0,
    PUMICE_ERROR_ARGUMENT = 1,    /* a call's arguments don't fit the pipeline */
    PUMICE_ERROR_UNSUPPORTED = 2, /* the device lacks something that the pipeline needs */
    PUMICE_ERROR_DEVICE = 3,      /* no device could be opened, or the driver failed */
    PUMICE_ERROR_FORMAT = 4,      /* the weights are missing, damaged, or another build's */
    PUMICE_ERROR_MEMORY = 5       /* out of host or device memory */
} pumice_status;

/* The cause of this thread's latest error, and a fix, in UTF-8. Valid until the thread's next call to Pumice. */
const char *pumice_error_message(void);

/* ---- Devices ---- */

typedef struct pumice_device pumice_device;
struct pumice_vulkan;

typedef struct pumice_device_options {
    /* An index or part of a name. By default PUMICE_DEVICE's, or else the best device. */
    const char *name;
    /* Where compiled pipelines are kept; "" for nowhere. By default PUMICE_CACHE_DIR, or else the user's cache. */
    const char *cache_directory;
    /* Passed to the three functions below. */
    void *user;
    /* Both or neither. They replace malloc and free, and must align as those do. */
    void *(*allocate)(void *user, size_t nbytes);
    void (*release)(void *user, void *memory);
    /* Called once by each call that fails, just before it returns. */
    void (*on_error)(void *user, pumice_status status, const char *message);
    /* Vulkan objects to use instead of making new ones: see pumice_vulkan.h. */
    const struct pumice_vulkan *vulkan;
} pumice_device_options;

/* `options` may be NULL. */
pumice_status pumice_device_create(const pumice_device_options *options, pumice_device **device);
const char *pumice_device_name(const pumice_device *device);
/* Returns once all submitted work has finished. */
pumice_status pumice_device_wait(pumice_device *device);
/* The device closes once its pipelines and buffers are destroyed too. Every destroy function accepts NULL. */
void pumice_device_destroy(pumice_device *device);

/* ---- Device memory ---- */

typedef struct pumice_buffer pumice_buffer;

pumice_status pumice_buffer_create(pumice_device *device, uint64_t nbytes, pumice_buffer **buffer);
/* Both wait for earlier work, and for the copy. */
pumice_status pumice_buffer_write(pumice_buffer *buffer, uint64_t offset, const void *data, size_t nbytes);
pumice_status pumice_buffer_read(pumice_buffer *buffer, uint64_t offset, void *data, size_t nbytes);
/* Waits for submitted work first. */
void pumice_buffer_destroy(pumice_buffer *buffer);

/* ---- Arrays ---- */

typedef enum pumice_dtype {
    PUMICE_BOOL = 1, /* a byte, 0 or 1 */
    PUMICE_I8 = 2,
    PUMICE_I16 = 3,
    PUMICE_I32 = 4,
    PUMICE_I64 = 5,
    PUMICE_U8 = 6,
    PUMICE_U16 = 7,
    PUMICE_U32 = 8,
    PUMICE_U64 = 9,
    PUMICE_F16 = 10,
    PUMICE_BF16 = 11,
    PUMICE_F32 = 12,
    PUMICE_F64 = 13,
    PUMICE_C64 = 14 /* two floats: the real part, then the imaginary */
} pumice_dtype;

#define PUMICE_MAX_RANK 16

/* Describes dense elements, the last index contiguous, and owns nothing. Set `host` or `buffer`, not both. */
typedef struct pumice_array {
    pumice_dtype dtype;
    int rank;
    int64_t shape[PUMICE_MAX_RANK];
    void *host;
    pumice_buffer *buffer;
    uint64_t offset; /* in bytes, into `buffer` */
} pumice_array;

pumice_array pumice_host_array(const void *data, pumice_dtype dtype, int rank, const int64_t *shape);
pumice_array pumice_buffer_array(pumice_buffer *buffer, uint64_t offset, pumice_dtype dtype, int rank,
                                 const int64_t *shape);
/* The size of all the elements; UINT64_MAX if the description makes no sense. */
uint64_t pumice_array_nbytes(const pumice_array *array);

/* ---- Views: arrays with a row pitch, interleaved channels or a crop, and images ---- */

struct pumice_vulkan_image;

/* Describes elements that need not be dense, and owns nothing. NAME_run_views and NAME_record take these. */
typedef struct pumice_view {
    size_t size;
    pumice_array array;                      /* the dtype, the shape, and where the first element lies */
    int64_t strides[PUMICE_MAX_RANK];        /* in elements, and none negative */
    const struct pumice_vulkan_image *image; /* if set, the elements are its texels: see pumice_vulkan.h */
} pumice_view;

/* `strides` has one for each axis. NULL means that the array is dense. */
pumice_view pumice_view_of(pumice_array array, const int64_t *strides);
/* Narrows a view to `extent` elements from `start` along one axis. */
pumice_status pumice_view_crop(pumice_view *view, int axis, int64_t start, int64_t extent);

/* ---- Pipelines and modules: see NAME_create in each one's header ---- */

typedef struct pumice_load_options {
    /* For a pipeline whose weights are in a side file: its path. By default NAME.weights, in the current folder. */
    const char *weights_path;
    /* Or that file's content, which is needed only until NAME_create returns. */
    const void *weights;
    size_t weights_nbytes;
    /* Hands kernels to the driver one at a time, to measure what the default of one call for all gains. */
    bool one_by_one;
} pumice_load_options;

/* For NAME_create_with. */
typedef struct pumice_create_options {
    size_t size;
    pumice_load_options load;
    /* An open file to take the weights from instead, as AAsset_openFileDescriptor64 gives on Android. Pumice neither
     * closes it nor moves its position, and needs it only until NAME_create_with returns. */
    bool has_weights_descriptor;
    int weights_descriptor;
    /* Where the weights start, in that file or in the one at load.weights_path. */
    uint64_t weights_offset;
    /* Of several targets that were built, the one to load. By default the first whose needs the device meets. */
    const char *target;
} pumice_create_options;

/* For NAME_record: see pumice_vulkan.h. The second is what a VkCommandBuffer points to. */
typedef struct pumice_frame pumice_frame;
struct VkCommandBuffer_T;

#ifdef __cplusplus
}
#endif
#endif
