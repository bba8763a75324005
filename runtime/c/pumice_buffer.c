/* Device memory that the application holds. */
#include "pumice_internal.h"

static pumice_status create(pumice_device *device, VkBuffer borrowed, uint64_t nbytes, pumice_buffer **created) {
    PUMICE_TRY(pumice_require_usable(device));
    pumice_buffer *buffer;
    PUMICE_NEW(device, buffer, pumice_buffer, 1);
    buffer->device = device;
    buffer->serial = ++device->serials;
    buffer->nbytes = buffer->block.span.nbytes = nbytes;
    buffer->block.span.buffer = borrowed;
    device->references++;
    pumice_status status = borrowed ? PUMICE_OK : pumice_block_create(device, nbytes, false, &buffer->block);
    if (status)
        pumice_buffer_destroy(buffer);
    else
        *created = buffer;
    return status;
}

pumice_status pumice_buffer_create(pumice_device *device, uint64_t nbytes, pumice_buffer **buffer) {
    if (!buffer) return pumice_null_argument(device, "place for the buffer");
    *buffer = NULL;
    if (!device) return pumice_null_argument(NULL, "device");
    return pumice_report(device, create(device, VK_NULL_HANDLE, nbytes, buffer));
}

pumice_status pumice_buffer_wrap(pumice_device *device, VkBuffer handle, uint64_t nbytes, pumice_buffer **buffer) {
    if (!buffer) return pumice_null_argument(device, "place for the buffer");
    *buffer = NULL;
    if (!device || !handle) return pumice_null_argument(device, device ? "VkBuffer" : "device");
    return pumice_report(device, create(device, handle, nbytes, buffer));
}

/* Moves one piece between `data` and `place`, by way of `visible`, which is the same span if that is mapped. */
static pumice_status move(pumice_device *device, pumice_span place, pumice_span visible, unsigned char *data,
                          bool is_write) {
    if (is_write) memcpy(visible.host, data, (size_t)place.nbytes);
    if (is_write && place.host) return PUMICE_OK;
    VkCommandBuffer commands;
    PUMICE_TRY(pumice_begin_once(device, &commands));
    if (!place.host) pumice_copy(device, commands, is_write ? visible : place, is_write ? place : visible);
    pumice_barrier(device, commands, PUMICE_BARRIER_HOST);
    PUMICE_TRY(pumice_submit_and_wait(device, commands));
    if (!is_write) memcpy(data, visible.host, (size_t)place.nbytes);
    return PUMICE_OK;
}

/* Copies between `data` and a span of device memory, after earlier work, and waits for the copy. */
pumice_status pumice_transfer(pumice_device *device, pumice_span place, unsigned char *data, bool is_write) {
    uint64_t nbytes = place.nbytes;
    PUMICE_TRY(pumice_wait(device, device->submitted));
    if (!nbytes) return PUMICE_OK;
    if (!is_write && !device->reads_in_place) place.host = NULL;
    if (place.host) return move(device, place, place, data, is_write);

    pumice_block staging;
    pumice_status status = pumice_block_create(device, PUMICE_MIN(nbytes, PUMICE_STAGING_BYTES), true, &staging);
    for (uint64_t done = 0; !status && done < nbytes; done += PUMICE_STAGING_BYTES) {
        uint64_t piece = PUMICE_MIN(nbytes - done, PUMICE_STAGING_BYTES);
        status =
            move(device, pumice_part(place, done, piece), pumice_part(staging.span, 0, piece), data + done, is_write);
    }
    pumice_block_destroy(device, &staging);
    return status;
}

static pumice_status transfer(pumice_buffer *buffer, uint64_t offset, unsigned char *data, uint64_t nbytes,
                              bool is_write) {
    if (offset > buffer->nbytes || nbytes > buffer->nbytes - offset)
        return pumice_fail(PUMICE_ERROR_ARGUMENT,
                           "%" PRIu64 " bytes at offset %" PRIu64 " don't fit a buffer of %" PRIu64
                           ". Copy less, or use a larger buffer.",
                           nbytes, offset, buffer->nbytes);
    return pumice_transfer(buffer->device, pumice_part(buffer->block.span, offset, nbytes), data, is_write);
}

static pumice_status checked_transfer(pumice_buffer *buffer, uint64_t offset, void *data, size_t nbytes,
                                      bool is_write) {
    if (!buffer) return pumice_null_argument(NULL, "buffer");
    if (!data && nbytes) return pumice_null_argument(buffer->device, "data");
    return pumice_report(buffer->device, transfer(buffer, offset, (unsigned char *)data, nbytes, is_write));
}

pumice_status pumice_buffer_write(pumice_buffer *buffer, uint64_t offset, const void *data, size_t nbytes) {
    return checked_transfer(buffer, offset, (void *)(uintptr_t)data, nbytes, true);
}

pumice_status pumice_buffer_read(pumice_buffer *buffer, uint64_t offset, void *data, size_t nbytes) {
    return checked_transfer(buffer, offset, data, nbytes, false);
}

/* Checks that an array has `nbytes` of memory, on the host or on this device. */
pumice_status pumice_check_place(const pumice_device *device, const char *subject, const pumice_array *array,
                                 uint64_t nbytes) {
    const pumice_buffer *buffer = array->buffer;
    if (!buffer)
        return array->host || !nbytes ? PUMICE_OK
                                      : PUMICE_REFUSE("%s has no memory. Set its host or its buffer.", subject);
    if (array->host) return PUMICE_REFUSE("%s has both host memory and a buffer. Set only one.", subject);
    if (buffer->device != device)
        return PUMICE_REFUSE("%s belongs to another device. Create the pipeline and its buffers on the same one.",
                             subject);
    if (array->offset > buffer->nbytes || nbytes > buffer->nbytes - array->offset)
        return PUMICE_REFUSE("%s needs %" PRIu64 " bytes at offset %" PRIu64 ", but its buffer has %" PRIu64
                             ". Use a larger buffer.",
                             subject, nbytes, array->offset, buffer->nbytes);
    return PUMICE_OK;
}

void pumice_buffer_destroy(pumice_buffer *buffer) {
    if (!buffer) return;
    pumice_device *device = buffer->device;
    pumice_drain(device);
    if (buffer->block.memory) pumice_block_destroy(device, &buffer->block);
    pumice_release(device, buffer);
    pumice_device_destroy(device);
}
