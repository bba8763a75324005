/* Messages, and the caller's error handler and allocator. */
#include "pumice_internal.h"

#include <stdarg.h>

#ifdef _MSC_VER
static __declspec(thread) char message[4096];
#else
static __thread char message[4096];
#endif

const char *pumice_error_message(void) {
    return message;
}

pumice_status pumice_fail(pumice_status status, const char *format, ...) {
    va_list details;
    va_start(details, format);
    vsnprintf(message, sizeof message, format, details);
    va_end(details);
    return status;
}

void pumice_append(const char *format, ...) {
    size_t length = strlen(message);
    va_list details;
    va_start(details, format);
    vsnprintf(message + length, sizeof message - length, format, details);
    va_end(details);
}

pumice_status pumice_vk(pumice_device *device, VkResult result, const char *action) {
    if (result >= 0) return PUMICE_OK;
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return pumice_fail(PUMICE_ERROR_MEMORY, "Could not %s: out of %s memory. Free some, or use smaller sizes.",
                           action, result == VK_ERROR_OUT_OF_HOST_MEMORY ? "host" : "device");
    if (result == VK_ERROR_DEVICE_LOST) {
        device->is_lost = true;
        return pumice_require_usable(device);
    }
    return pumice_fail(PUMICE_ERROR_DEVICE,
                       "Could not %s: the driver returned VkResult %d. Update the driver, "
                       "or choose another device.",
                       action, (int)result);
}

pumice_status pumice_report(const pumice_device *device, pumice_status status) {
    if (status && device && device->options.on_error) device->options.on_error(device->options.user, status, message);
    return status;
}

pumice_status pumice_null_argument(const pumice_device *device, const char *name) {
    return pumice_report(device, pumice_fail(PUMICE_ERROR_ARGUMENT, "The %s is NULL. Pass a valid pointer.", name));
}

pumice_status pumice_check_struct_size(const char *subject, const char *type, size_t given, size_t expected) {
    if (given == expected) return PUMICE_OK;
    return pumice_fail(PUMICE_ERROR_ARGUMENT, "%s has a %s whose size field is %" PRIu64 ". Set it to sizeof(%s).",
                       subject, type, (uint64_t)given, type);
}

void *pumice_allocate(const pumice_device_options *options, uint64_t count, size_t item_bytes) {
    if (count <= SIZE_MAX / item_bytes) {
        size_t nbytes = PUMICE_MAX((size_t)count * item_bytes, 1);
        void *memory = options->allocate ? options->allocate(options->user, nbytes) : malloc(nbytes);
        if (memory) return memset(memory, 0, nbytes);
    }
    pumice_fail(PUMICE_ERROR_MEMORY, "Out of host memory. Free some, or use smaller sizes.");
    return NULL;
}

void pumice_release(const pumice_device *device, void *memory) {
    if (!memory) return;
    if (device->options.release)
        device->options.release(device->options.user, memory);
    else
        free(memory);
}
