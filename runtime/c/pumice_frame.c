/* Recording runs into the application's command buffers.
 *
 * The runtime can't tell when those commands run, so all that they refer to belongs to a frame, and stays untouched
 * until the application resets that frame.
 */
#include "pumice_program.h"

static pumice_status create(pumice_device *device, pumice_frame **frame) {
    PUMICE_TRY(pumice_require_usable(device));
    if (!device->is_borrowed)
        return PUMICE_REFUSE("A frame needs the VkDevice of its command buffers. Set pumice_device_options.vulkan.");
    PUMICE_NEW(device, *frame, pumice_frame, 1);
    (*frame)->device = device;
    (*frame)->staging.is_staging = true;
    device->references++;
    return PUMICE_OK;
}

pumice_status pumice_frame_create(pumice_device *device, pumice_frame **frame) {
    if (!frame) return pumice_null_argument(device, "place for the frame");
    *frame = NULL;
    if (!device) return pumice_null_argument(NULL, "device");
    return pumice_report(device, create(device, frame));
}

static void remove_texture(pumice_device *device, pumice_frame_texture **link) {
    pumice_frame_texture *held = *link;
    *link = held->next;
    pumice_texture_destroy(device, &held->texture);
    pumice_release(device, held);
}

/* Gives a recording a texture of its frame for one of its images. */
pumice_status pumice_frame_lend_texture(pumice_recording *recording, uint32_t index) {
    pumice_device *device = recording->frame->device;
    const pumice_image *image = &recording->program->entry.images.items[index];
    VkExtent3D extent = pumice_image_extent(recording->values, image);
    pumice_frame_texture **link = &recording->frame->textures;
    while (*link && ((*link)->last_call == recording->frame->calls || (*link)->dtype != image->dtype ||
                     (*link)->rank != image->rank || memcmp(&(*link)->texture.extent, &extent, sizeof extent) != 0))
        link = &(*link)->next;
    if (!*link) {
        PUMICE_NEW(device, *link, pumice_frame_texture, 1);
        (*link)->dtype = image->dtype;
        (*link)->rank = image->rank;
        pumice_status status = pumice_texture_create(device, image, extent, &(*link)->texture);
        if (status) remove_texture(device, link);
        PUMICE_TRY(status);
    }
    (*link)->last_call = recording->frame->calls;
    recording->textures[index] = (*link)->texture;
    return PUMICE_OK;
}

/* Does all that can fail, so that a call that fails has written no command. */
static pumice_status prepare(pumice_program *program, pumice_frame *frame, pumice_recording **recording) {
    if (frame->device != program->device)
        return PUMICE_REFUSE("The frame belongs to another device. Create it on the same one as '%s'.",
                             program->entry.name);
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        const pumice_parameter *parameter = &program->entry.parameters.items[i];
        if (parameter->is_output && program->operands[i].view.array.host)
            return PUMICE_REFUSE(
                "%s is in host memory, which recorded commands can't write. Pass a buffer or an image.",
                parameter->subject);
    }
    frame->calls++;
    frame->scratch.is_pinned = frame->recordings != NULL;
    PUMICE_TRY(pumice_recording_create(program, frame, recording));
    PUMICE_TRY(pumice_bind(*recording));
    return pumice_describe(*recording);
}

static void write_commands(pumice_recording *recording, VkCommandBuffer commands) {
    const pumice_program *program = recording->program;
    pumice_device *device = program->device;
    pumice_barrier(device, commands, PUMICE_BARRIER_APPLICATION);
    for (uint32_t i = 0; i < program->entry.images.count; i++)
        if (!recording->textures[i].is_prepared) pumice_texture_prepare(device, commands, &recording->textures[i]);
    pumice_write_uniforms(recording, commands, 0);
    pumice_copy_on_device(recording, commands, true);
    pumice_record_into(recording, commands);
    if (pumice_has_device_copies(program, false)) {
        pumice_barrier(device, commands, PUMICE_BARRIER_ALL);
        pumice_copy_on_device(recording, commands, false);
    }
    pumice_barrier(device, commands, PUMICE_BARRIER_APPLICATION);
}

/* Commands that are never submitted must show no error, whatever their memory held before. */
static void clear_traps(const pumice_recording *recording) {
    const pumice_entry *entry = &recording->program->entry;
    for (uint32_t i = 0; i < entry->buffers.count; i++)
        if (entry->buffers.items[i].kind == PUMICE_RANGE_TRAP)
            memset(recording->places[i].outside.host, 0, (size_t)recording->places[i].outside.nbytes);
}

pumice_status pumice_entry_record(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments,
                                  const pumice_view *const *views, pumice_frame *frame, VkCommandBuffer commands) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    pumice_program *program = &handle->module->programs[entry];
    if (!frame || !commands) return pumice_null_argument(program->device, frame ? "command buffer" : "frame");
    pumice_recording *recording = NULL, **last = &frame->recordings;
    pumice_status status = pumice_accept_call(program, handle, arguments, views);
    if (!status) status = prepare(program, frame, &recording);
    if (status) {
        pumice_recordings_destroy(&recording);
        return pumice_report(program->device, status);
    }
    pumice_copy_on_host(recording, true);
    clear_traps(recording);
    write_commands(recording, commands);
    recording->handle = handle;
    handle->references++;
    while (*last) last = &(*last)->next;
    *last = recording;
    return PUMICE_OK;
}

pumice_status pumice_frame_check(pumice_frame *frame) {
    if (!frame) return pumice_null_argument(NULL, "frame");
    for (const pumice_recording *recording = frame->recordings; recording; recording = recording->next)
        PUMICE_TRY(pumice_report(frame->device, pumice_check_traps(recording)));
    return PUMICE_OK;
}

void pumice_frame_reset(pumice_frame *frame) {
    if (!frame) return;
    pumice_recordings_destroy(&frame->recordings);
    pumice_pool_rewind(&frame->staging);
    /* A texture that the whole frame didn't use is of a size that has passed. */
    for (pumice_frame_texture **link = &frame->textures; *link;) {
        if ((*link)->last_call) {
            (*link)->last_call = 0;
            link = &(*link)->next;
        } else {
            remove_texture(frame->device, link);
        }
    }
}

void pumice_frame_destroy(pumice_frame *frame) {
    if (!frame) return;
    pumice_device *device = frame->device;
    pumice_recordings_destroy(&frame->recordings);
    while (frame->textures) remove_texture(device, &frame->textures);
    pumice_pool_destroy(device, &frame->scratch);
    pumice_pool_destroy(device, &frame->staging);
    pumice_release(device, frame);
    pumice_device_destroy(device);
}
