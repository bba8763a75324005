/* Deciding where each buffer and image of a run lives.
 *
 * Kernels use a device array where it lies if they can. A host array, a misaligned one, or an output that overlaps an
 * input gets a stand-in, which is copied before or after the run.
 */
#include "pumice_program.h"

/* Finds a place that the host can reach. With unified memory, kernels use that same place. */
static pumice_status place_for_host(pumice_program *program, uint64_t nbytes, bool is_read, pumice_place *place) {
    pumice_device *device = program->device;
    bool needs_cache = device->is_unified && is_read && !device->reads_in_place;
    PUMICE_TRY(pumice_pool_take(device, needs_cache ? &program->staging : &program->scratch, nbytes, &place->inside));
    place->outside = place->inside;
    place->is_copied = !device->is_unified;
    return place->is_copied ? pumice_pool_take(device, &program->staging, nbytes, &place->outside) : PUMICE_OK;
}

static bool is_usable_in_place(const pumice_program *program, const pumice_argument *arguments, uint32_t position) {
    const pumice_array *array = arguments[position].array;
    const pumice_buffer *buffer = array->buffer;
    uint64_t alignment =
        PUMICE_MAX(program->device->properties.limits.minStorageBufferOffsetAlignment, PUMICE_CHUNK_BYTES);
    uint64_t nbytes = pumice_array_nbytes(array), touched = pumice_bound_bytes(nbytes);
    if (array->offset % alignment || array->offset + touched > buffer->block.span.nbytes) return false;
    if (!program->tables->parameters.items[position].is_output) return true;
    /* Kernels write whole chunks, so the last one must hold nothing else of the caller's. */
    if (touched > nbytes && array->offset + nbytes < buffer->nbytes) return false;
    for (uint32_t i = 0; i < program->tables->parameters.count; i++)
        if (i != position && arguments[i].array && pumice_arrays_overlap(array, arguments[i].array)) return false;
    return true;
}

static pumice_status place_argument(pumice_program *program, const pumice_argument *arguments, uint32_t position,
                                    pumice_recording *recording) {
    const pumice_parameter *parameter = &program->tables->parameters.items[position];
    const pumice_array *array = arguments[position].array;
    pumice_place *place = &recording->places[parameter->buffer];
    uint64_t nbytes = pumice_array_nbytes(array);
    if (!array->buffer) {
        recording->writes_host_memory |= parameter->is_input;
        recording->reads_back |= parameter->is_output;
        return place_for_host(program, nbytes, parameter->is_output, place);
    }
    place->inside = place->outside = pumice_part(array->buffer->block.span, array->offset, nbytes);
    place->is_copied = !is_usable_in_place(program, arguments, position);
    return place->is_copied ? pumice_pool_take(program->device, &program->scratch, nbytes, &place->inside) : PUMICE_OK;
}

static pumice_status place_arena(pumice_program *program, uint32_t index, pumice_place *places) {
    const pumice_tables *tables = program->tables;
    /* An empty temporary at the very end is still bound as one chunk. */
    pumice_span arena;
    PUMICE_TRY(pumice_pool_take(program->device, &program->scratch,
                                pumice_amount(program, tables->arenas.items[index]) + PUMICE_CHUNK_BYTES, &arena));
    for (uint32_t i = 0; i < tables->buffers.count; i++) {
        const pumice_range *buffer = &tables->buffers.items[i];
        if (buffer->kind == PUMICE_RANGE_TEMPORARY && buffer->source == index)
            places[i].inside =
                pumice_part(arena, pumice_amount(program, buffer->offset), pumice_amount(program, buffer->nbytes));
    }
    return PUMICE_OK;
}

static pumice_status resize_textures(pumice_program *program) {
    pumice_device *device = program->device;
    uint32_t count = program->tables->images.count;
    bool any_new = false;
    for (uint32_t i = 0; i < count; i++) {
        const pumice_image *image = &program->tables->images.items[i];
        pumice_texture *texture = &program->textures[i];
        VkExtent3D extent = pumice_image_extent(program, image);
        if (texture->is_prepared && memcmp(&extent, &texture->extent, sizeof extent) == 0) continue;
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

pumice_status pumice_bind(pumice_program *program, const pumice_argument *arguments, pumice_recording *recording) {
    const pumice_tables *tables = program->tables;
    uint64_t uniform_bytes;
    PUMICE_TRY(pumice_check_limits(program, &uniform_bytes));
    PUMICE_NEW(program->device, recording->places, pumice_place, tables->buffers.count);
    pumice_pool_rewind(&program->scratch);
    pumice_pool_rewind(&program->staging);
    pumice_pool_rewind(&program->uniform_pool);
    program->has_uploaded = false; /* the uniforms may be about to move */
    if (uniform_bytes)
        PUMICE_TRY(pumice_pool_take(program->device, &program->uniform_pool, uniform_bytes, &recording->uniforms));

    for (uint32_t i = 0; i < tables->arenas.count; i++) PUMICE_TRY(place_arena(program, i, recording->places));
    for (uint32_t i = 0; i < tables->parameters.count; i++)
        if (arguments[i].array) PUMICE_TRY(place_argument(program, arguments, i, recording));
    for (uint32_t i = 0; i < tables->buffers.count; i++) {
        const pumice_range *buffer = &tables->buffers.items[i];
        if (buffer->kind == PUMICE_RANGE_CONSTANT) recording->places[i].inside = program->constants[buffer->source];
        if (buffer->kind == PUMICE_RANGE_TRAP) {
            recording->reads_back = true;
            PUMICE_TRY(place_for_host(program, pumice_amount(program, buffer->nbytes), true, &recording->places[i]));
        }
    }
    return resize_textures(program);
}
