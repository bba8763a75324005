/* Streaming a module's constants from its weights to the device. Each goes there once, whichever entries use it.
 *
 * A file is mapped a piece at a time, so the process never holds more of it than one piece.
 */
#include "pumice_program.h"

typedef struct uploader {
    pumice_module *module;
    pumice_device *device;
    /* The weights are in memory, or else in a file from `offset` on. */
    bool is_in_file;
    const unsigned char *memory;
    const char *path;
    FILE *opened;
    int descriptor;
    uint64_t offset;
    pumice_block staging;     /* made when first needed */
    VkCommandBuffer commands; /* NULL between batches */
} uploader;

static pumice_status wrong_weights(const uploader *up) {
    pumice_fail(PUMICE_ERROR_FORMAT, "The weights %s%s", up->path ? "in " : "given", up->path ? up->path : "");
    if (up->is_in_file && (up->offset || !up->path)) pumice_append(" at offset %" PRIu64, up->offset);
    pumice_append(" are damaged, or come from another build of '%s'. Use the file that was written with its C code.",
                  up->module->tables.name);
    return PUMICE_ERROR_FORMAT;
}

static pumice_status open_file(uploader *up, const pumice_create_options *options) {
    const pumice_module_tables *tables = &up->module->tables;
    up->is_in_file = true;
    up->offset = options->weights_offset;
    up->descriptor = options->weights_descriptor;
    if (!options->has_weights_descriptor) {
        up->path = options->load.weights_path ? options->load.weights_path : tables->weights_file;
        up->opened = pumice_open_file(up->path, false);
        up->descriptor = up->opened ? pumice_descriptor_of(up->opened) : -1;
    }
    uint64_t nbytes;
    if (pumice_file_size(up->descriptor, &nbytes))
        return up->offset <= nbytes && tables->weights_nbytes <= nbytes - up->offset ? PUMICE_OK : wrong_weights(up);
    if (!up->path)
        return pumice_fail(PUMICE_ERROR_FORMAT,
                           "The weights of '%s' can't be read from descriptor %d. Pass that of an open, regular file.",
                           tables->name, up->descriptor);
    return pumice_fail(
        PUMICE_ERROR_FORMAT,
        "The weights of '%s' can't be read from %s. Set pumice_load_options.weights_path to the path of %s.",
        tables->name, up->path, tables->weights_file);
}

static pumice_status open_weights(uploader *up, const pumice_create_options *options) {
    const pumice_module_tables *tables = &up->module->tables;
    if (!tables->weights_file) {
        up->memory = (const unsigned char *)tables->weights;
        return PUMICE_OK;
    }
    if (options->has_weights_descriptor && (options->load.weights || options->load.weights_path))
        return PUMICE_REFUSE("The weights of '%s' are given by a descriptor and in another way. Set only one.",
                             tables->name);
    if (!options->load.weights) return open_file(up, options);
    up->memory = (const unsigned char *)options->load.weights;
    return options->load.weights_nbytes == tables->weights_nbytes ? PUMICE_OK : wrong_weights(up);
}

/* Reads the part of a blob that starts at `start` into mapped memory. The last part settles the checksum. */
static pumice_status read_part(uploader *up, const pumice_blob *blob, uint64_t start, pumice_span destination,
                               uint32_t *checksum) {
    size_t nbytes = (size_t)destination.nbytes;
    uint64_t offset = up->offset + blob->offset + start;
    const unsigned char *data = up->is_in_file ? pumice_map_file(up->descriptor, offset, nbytes) : up->memory + offset;
    if (!data)
        return pumice_fail(PUMICE_ERROR_FORMAT,
                           "The weights of '%s' can't be mapped. Check that their file is open for reading and that "
                           "memory is free, or pass their content in pumice_load_options.weights.",
                           up->module->tables.name);
    memcpy(destination.host, data, nbytes);
    *checksum = pumice_checksum(*checksum, data, nbytes);
    if (up->is_in_file) pumice_unmap_file(data, offset, nbytes);
    return start + nbytes < blob->nbytes || *checksum == blob->checksum ? PUMICE_OK : wrong_weights(up);
}

static pumice_status flush(uploader *up) {
    VkCommandBuffer commands = up->commands;
    up->commands = NULL;
    up->staging.used = 0;
    return commands ? pumice_submit_and_wait(up->device, commands) : PUMICE_OK;
}

/* Finds room in the batch being recorded, or starts another. */
static pumice_status stage(uploader *up, uint64_t nbytes, pumice_span *span) {
    if (up->staging.used + nbytes > up->staging.span.nbytes || (up->device->quirks & PUMICE_QUIRK_SERIAL_PREPACK))
        PUMICE_TRY(flush(up));
    if (nbytes > up->staging.span.nbytes) { /* an image is uploaded whole, however large */
        uint64_t usual = PUMICE_MIN(up->module->tables.weights_nbytes, PUMICE_STAGING_BYTES);
        pumice_block_destroy(up->device, &up->staging);
        PUMICE_TRY(pumice_block_create(up->device, PUMICE_MAX(nbytes, usual), true, &up->staging));
    }
    if (!up->commands) PUMICE_TRY(pumice_begin_once(up->device, &up->commands));
    *span = pumice_part(up->staging.span, up->staging.used, nbytes);
    up->staging.used += pumice_bound_bytes(nbytes);
    return PUMICE_OK;
}

static pumice_status upload_buffer(uploader *up, const pumice_blob *blob, pumice_span *destination) {
    PUMICE_TRY(pumice_pool_take(up->device, &up->module->constant_pool, blob->nbytes, destination));
    uint32_t checksum = 0;
    for (uint64_t start = 0; start < blob->nbytes; start += PUMICE_STAGING_BYTES) {
        pumice_span part = pumice_part(*destination, start, PUMICE_MIN(blob->nbytes - start, PUMICE_STAGING_BYTES));
        pumice_span visible = part;
        if (!part.host) PUMICE_TRY(stage(up, part.nbytes, &visible));
        PUMICE_TRY(read_part(up, blob, start, visible, &checksum));
        if (!part.host) pumice_copy(up->device, up->commands, visible, part);
    }
    return PUMICE_OK;
}

static pumice_status upload_image(uploader *up, pumice_program *program, uint32_t index) {
    const pumice_image *image = &program->entry.images.items[index];
    const pumice_blob *blob = &program->entry.constants.items[image->constant];
    pumice_texture *texture = &program->textures[index];
    PUMICE_TRY(pumice_texture_create(up->device, image, pumice_image_extent(program->values, image), texture));
    uint32_t checksum = 0;
    pumice_span visible;
    PUMICE_TRY(stage(up, blob->nbytes, &visible));
    PUMICE_TRY(read_part(up, blob, 0, visible, &checksum));
    pumice_texture_prepare(up->device, up->commands, texture);
    pumice_texture_fill(up->device, up->commands, visible, texture);
    texture->is_prepared = true;
    return PUMICE_OK;
}

/* Where the blob already lies on the device, if it does. */
static const pumice_span *uploaded_buffer(const pumice_module *module, const pumice_blob *blob) {
    for (const pumice_program *other = module->programs; other < module->programs + module->program_count; other++)
        for (uint32_t i = 0; i < other->entry.constants.count; i++) {
            const pumice_blob *theirs = &other->entry.constants.items[i];
            if (other->constants[i].buffer && theirs->offset == blob->offset && theirs->nbytes == blob->nbytes)
                return &other->constants[i];
        }
    return NULL;
}

/* The texture in which an earlier entry holds the same constant image, if one does. */
static const pumice_texture *earlier_texture(const pumice_program *program, uint32_t index) {
    const pumice_image *image = &program->entry.images.items[index];
    if (image->constant == PUMICE_NONE) return NULL;
    VkExtent3D extent = pumice_image_extent(program->values, image);
    for (const pumice_program *other = program->module->programs; other < program; other++)
        for (uint32_t i = 0; i < other->entry.images.count; i++) {
            const pumice_image *theirs = &other->entry.images.items[i];
            if (theirs->constant != PUMICE_NONE && theirs->dtype == image->dtype && theirs->rank == image->rank &&
                other->entry.constants.items[theirs->constant].offset ==
                    program->entry.constants.items[image->constant].offset &&
                memcmp(&extent, &other->textures[i].extent, sizeof extent) == 0)
                return &other->textures[i];
        }
    return NULL;
}

static pumice_status upload_program(uploader *up, pumice_program *program) {
    const pumice_entry *entry = &program->entry;
    for (uint32_t i = 0; i < entry->buffers.count; i++) {
        const pumice_range *buffer = &entry->buffers.items[i];
        if (buffer->kind != PUMICE_RANGE_CONSTANT) continue;
        const pumice_blob *blob = &entry->constants.items[buffer->source];
        const pumice_span *shared = uploaded_buffer(up->module, blob);
        if (shared)
            program->constants[buffer->source] = *shared;
        else
            PUMICE_TRY(upload_buffer(up, blob, &program->constants[buffer->source]));
    }
    for (uint32_t i = 0; i < entry->images.count; i++) {
        const pumice_texture *shared = earlier_texture(program, i);
        if (shared) {
            program->textures[i] = *shared;
            program->textures[i].is_borrowed = true;
        } else if (entry->images.items[i].constant != PUMICE_NONE) {
            PUMICE_TRY(upload_image(up, program, i));
        }
    }
    return PUMICE_OK;
}

static pumice_status upload_all(uploader *up) {
    pumice_module *module = up->module;
    for (uint32_t i = 0; i < module->program_count; i++) PUMICE_TRY(upload_program(up, &module->programs[i]));
    PUMICE_NEW(up->device, module->initial_states, pumice_span, module->tables.states.count);
    for (uint32_t i = 0; i < module->tables.states.count; i++) {
        const pumice_blob *initial = &module->tables.states.items[i].initial;
        if (initial->nbytes) PUMICE_TRY(upload_buffer(up, initial, &module->initial_states[i]));
    }
    return flush(up);
}

pumice_status pumice_upload_constants(pumice_module *module, const pumice_create_options *options) {
    uploader up;
    memset(&up, 0, sizeof up);
    up.module = module;
    up.device = module->device;
    pumice_status status = open_weights(&up, options);
    if (!status) status = upload_all(&up);
    if (up.opened) fclose(up.opened);
    pumice_block_destroy(up.device, &up.staging);
    return status;
}
