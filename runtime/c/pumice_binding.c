/* Deciding where each buffer and image of a recording lives: in its module's memory, or in its frame's. */
#include "pumice_program.h"

static pumice_pool *scratch_of(const pumice_recording *recording) {
    return recording->frame ? &recording->frame->scratch : &recording->program->module->scratch;
}

/* Finds a place that the host can reach. With unified memory kernels use that same place, except in a frame, whose
 * later recordings would overwrite it before the host has read it or the kernels have. */
static pumice_status place_for_host(pumice_recording *recording, uint64_t nbytes, bool is_read, pumice_place *place) {
    pumice_device *device = recording->program->device;
    pumice_pool *staging = recording->frame ? &recording->frame->staging : &recording->program->module->staging;
    place->is_staged = !device->is_unified || recording->frame;
    bool needs_cache = !place->is_staged && is_read && !device->reads_in_place;
    PUMICE_TRY(pumice_pool_take(device, needs_cache ? staging : scratch_of(recording), nbytes, &place->inside));
    place->outside = place->inside;
    return place->is_staged ? pumice_pool_take(device, staging, nbytes, &place->outside) : PUMICE_OK;
}

static pumice_status place_argument(pumice_recording *recording, uint32_t position) {
    const pumice_program *program = recording->program;
    const pumice_parameter *parameter = &program->entry.parameters.items[position];
    const pumice_operand *operand = &program->operands[position];
    pumice_place *place = &recording->places[parameter->buffer];
    uint64_t nbytes = pumice_amount(recording->values, program->entry.buffers.items[parameter->buffer].nbytes);
    nbytes = PUMICE_MAX(nbytes, operand->nbytes);
    if (operand->route == PUMICE_ROUTE_DEVICE_COPY)
        return pumice_pool_take(program->device, scratch_of(recording), nbytes, &place->inside);
    if (operand->route == PUMICE_ROUTE_HOST_COPY) {
        recording->writes_host_memory |= parameter->is_input;
        recording->reads_back |= parameter->is_output;
        return place_for_host(recording, nbytes, parameter->is_output, place);
    }
    /* A capacity may exceed the buffer, though no array in it does. */
    pumice_span whole = operand->view.array.buffer->block.span;
    uint64_t start = pumice_bound_offset(operand), room = whole.nbytes - start;
    place->inside = pumice_part(whole, start, PUMICE_MIN(nbytes, room - room % PUMICE_CHUNK_BYTES));
    return PUMICE_OK;
}

static pumice_status place_arena(pumice_recording *recording, uint32_t index) {
    const pumice_entry *entry = &recording->program->entry;
    const int64_t *values = recording->values;
    /* An empty temporary at the very end is still bound as one chunk. */
    pumice_span arena;
    PUMICE_TRY(pumice_pool_take(recording->program->device, scratch_of(recording),
                                pumice_amount(values, entry->arenas.items[index]) + PUMICE_CHUNK_BYTES, &arena));
    for (uint32_t i = 0; i < entry->buffers.count; i++) {
        const pumice_range *buffer = &entry->buffers.items[i];
        if (buffer->kind == PUMICE_RANGE_TEMPORARY && buffer->source == index)
            recording->places[i].inside =
                pumice_part(arena, pumice_amount(values, buffer->offset), pumice_amount(values, buffer->nbytes));
    }
    return PUMICE_OK;
}

static pumice_status place_uniforms(pumice_recording *recording, uint64_t nbytes) {
    pumice_program *program = recording->program;
    recording->grids_offset = nbytes;
    if (recording->is_for_capacity) nbytes += (uint64_t)PUMICE_GRID_BYTES * program->entry.steps.count;
    if (!recording->frame) pumice_pool_rewind(&program->uniform_pool);
    if (!nbytes) return PUMICE_OK;
    PUMICE_NEW(program->device, recording->words, uint32_t, nbytes / 4);
    pumice_pool *pool = recording->frame ? scratch_of(recording) : &program->uniform_pool;
    return pumice_pool_take(program->device, pool, nbytes, &recording->uniforms);
}

static pumice_status resize_textures(pumice_recording *recording) {
    pumice_program *program = recording->program;
    pumice_device *device = program->device;
    uint32_t count = program->entry.images.count;
    bool any_new = false;
    for (uint32_t i = 0; i < count; i++) {
        const pumice_image *image = &program->entry.images.items[i];
        pumice_texture *texture = &program->textures[i];
        VkExtent3D extent = pumice_image_extent(recording->values, image);
        bool has_room = extent.width <= texture->extent.width && extent.height <= texture->extent.height &&
                        extent.depth <= texture->extent.depth;
        if (texture->is_prepared && has_room) continue;
        program->textures_moved = any_new = true;
        pumice_texture_destroy(device, texture);
        PUMICE_TRY(pumice_texture_create(device, image, extent, texture));
    }
    if (!any_new) return PUMICE_OK;
    VkCommandBuffer commands;
    PUMICE_TRY(pumice_begin_once(device, &commands));
    for (uint32_t i = 0; i < count; i++)
        if (!program->textures[i].is_prepared) pumice_texture_prepare(device, commands, &program->textures[i]);
    PUMICE_TRY(pumice_submit_and_wait(device, commands));
    for (uint32_t i = 0; i < count; i++) program->textures[i].is_prepared = true;
    return PUMICE_OK;
}

static pumice_status place_textures(pumice_recording *recording) {
    const pumice_program *program = recording->program;
    PUMICE_NEW(program->device, recording->textures, pumice_texture, program->entry.images.count);
    if (!recording->frame) PUMICE_TRY(resize_textures(recording));
    for (uint32_t i = 0; i < program->entry.images.count; i++) {
        recording->textures[i] = program->textures[i];
        if (recording->frame && program->entry.images.items[i].constant == PUMICE_NONE)
            PUMICE_TRY(pumice_frame_lend_texture(recording, i));
    }
    return PUMICE_OK;
}

pumice_status pumice_bind(pumice_recording *recording) {
    pumice_program *program = recording->program;
    const pumice_entry *entry = &program->entry;
    uint64_t uniform_bytes;
    PUMICE_TRY(pumice_check_limits(recording, &uniform_bytes));
    PUMICE_NEW(program->device, recording->places, pumice_place, entry->buffers.count);
    pumice_pool_rewind(scratch_of(recording));
    if (!recording->frame) pumice_pool_rewind(&program->module->staging);
    PUMICE_TRY(place_uniforms(recording, uniform_bytes));

    for (uint32_t i = 0; i < entry->arenas.count; i++) PUMICE_TRY(place_arena(recording, i));
    for (uint32_t i = 0; i < entry->parameters.count; i++)
        if (program->operands[i].route != PUMICE_ROUTE_NUMBER) PUMICE_TRY(place_argument(recording, i));
    for (uint32_t i = 0; i < entry->buffers.count; i++) {
        const pumice_range *buffer = &entry->buffers.items[i];
        pumice_place *place = &recording->places[i];
        if (buffer->kind == PUMICE_RANGE_CONSTANT) place->inside = program->constants[buffer->source];
        if (buffer->kind == PUMICE_RANGE_STATE) place->inside = program->handle->states[buffer->source];
        if (buffer->kind == PUMICE_RANGE_TRAP) {
            recording->reads_back = true;
            PUMICE_TRY(place_for_host(recording, pumice_amount(recording->values, buffer->nbytes), true, place));
        }
    }
    return place_textures(recording);
}
