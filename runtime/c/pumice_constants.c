/* Streaming a program's constants from its weights to the device. */
#include "pumice_program.h"

typedef struct uploader {
    pumice_device *device;
    const pumice_tables *tables;
    /* The weights are in a file, or else in memory. */
    const char *path;
    FILE *file;
    const unsigned char *memory;
    uint64_t staging_bytes;
    pumice_block staging;     /* made when first needed */
    VkCommandBuffer commands; /* NULL between batches */
} uploader;

static pumice_status wrong_weights(const uploader *up) {
    return pumice_fail(PUMICE_ERROR_FORMAT,
                       "The weights %s%s are damaged, or come from another build of '%s'. Use the file that was "
                       "written with its C code.",
                       up->file ? "in " : "given", up->file ? up->path : "", up->tables->name);
}

static pumice_status open_weights(uploader *up, const pumice_load_options *options) {
    const pumice_tables *tables = up->tables;
    if (!tables->weights_file) {
        up->memory = (const unsigned char *)tables->weights;
        return PUMICE_OK;
    }
    if (options->weights) {
        up->memory = (const unsigned char *)options->weights;
        return options->weights_nbytes == tables->weights_nbytes ? PUMICE_OK : wrong_weights(up);
    }
    up->path = options->weights_path ? options->weights_path : tables->weights_file;
    up->file = pumice_open_file(up->path, false);
    if (up->file) return PUMICE_OK;
    return pumice_fail(
        PUMICE_ERROR_FORMAT,
        "The weights of '%s' can't be read from %s. Set pumice_load_options.weights_path to the path of %s.",
        tables->name, up->path, tables->weights_file);
}

/* Reads the part of a blob that starts at `start` into mapped memory. The last part settles the checksum. */
static pumice_status read_part(uploader *up, const pumice_blob *blob, uint64_t start, pumice_span destination,
                               uint32_t *checksum) {
    size_t nbytes = (size_t)destination.nbytes;
    const void *data = destination.host;
    if (!up->file) {
        data = up->memory + blob->offset + start;
        memcpy(destination.host, data, nbytes);
    } else if (!pumice_seek(up->file, blob->offset + start) || fread(destination.host, 1, nbytes, up->file) != nbytes) {
        return wrong_weights(up);
    }
    *checksum = pumice_checksum(*checksum, data, nbytes);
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
    if (!up->staging.memory) PUMICE_TRY(pumice_block_create(up->device, up->staging_bytes, true, &up->staging));
    if (up->staging.used + nbytes > up->staging_bytes || (up->device->quirks & PUMICE_QUIRK_SERIAL_PREPACK))
        PUMICE_TRY(flush(up));
    if (!up->commands) PUMICE_TRY(pumice_begin_once(up->device, &up->commands));
    *span = pumice_part(up->staging.span, up->staging.used, nbytes);
    up->staging.used += pumice_bound_bytes(nbytes);
    return PUMICE_OK;
}

static pumice_status upload_buffer(uploader *up, const pumice_blob *blob, pumice_span destination) {
    uint32_t checksum = 0;
    for (uint64_t start = 0; start < blob->nbytes; start += PUMICE_STAGING_BYTES) {
        pumice_span part = pumice_part(destination, start, PUMICE_MIN(blob->nbytes - start, PUMICE_STAGING_BYTES));
        pumice_span visible = part;
        if (!part.host) PUMICE_TRY(stage(up, part.nbytes, &visible));
        PUMICE_TRY(read_part(up, blob, start, visible, &checksum));
        if (!part.host) pumice_copy(up->device, up->commands, visible, part);
    }
    return PUMICE_OK;
}

static pumice_status upload_image(uploader *up, const pumice_blob *blob, const pumice_texture *texture) {
    uint32_t checksum = 0;
    pumice_span visible;
    PUMICE_TRY(stage(up, blob->nbytes, &visible));
    PUMICE_TRY(read_part(up, blob, 0, visible, &checksum));
    pumice_texture_prepare(up->device, up->commands, texture);
    pumice_texture_fill(up->device, up->commands, visible, texture);
    return PUMICE_OK;
}

static pumice_status upload_all(pumice_program *program, uploader *up) {
    const pumice_tables *tables = program->tables;
    const pumice_blob *blobs = tables->constants.items;
    /* An image is uploaded whole. */
    up->staging_bytes = PUMICE_MIN(tables->weights_nbytes, PUMICE_STAGING_BYTES);
    for (uint32_t i = 0; i < tables->images.count; i++)
        if (tables->images.items[i].constant != PUMICE_NONE)
            up->staging_bytes = PUMICE_MAX(up->staging_bytes, blobs[tables->images.items[i].constant].nbytes);

    for (uint32_t i = 0; i < tables->buffers.count; i++) {
        const pumice_range *buffer = &tables->buffers.items[i];
        if (buffer->kind != PUMICE_RANGE_CONSTANT || program->constants[buffer->source].buffer) continue;
        pumice_span *span = &program->constants[buffer->source];
        PUMICE_TRY(pumice_pool_take(up->device, &program->constant_pool, blobs[buffer->source].nbytes, span));
        PUMICE_TRY(upload_buffer(up, &blobs[buffer->source], *span));
    }
    for (uint32_t i = 0; i < tables->images.count; i++) {
        const pumice_image *image = &tables->images.items[i];
        if (image->constant == PUMICE_NONE) continue;
        PUMICE_TRY(
            pumice_texture_create(up->device, image, pumice_image_extent(program, image), &program->textures[i]));
        PUMICE_TRY(upload_image(up, &blobs[image->constant], &program->textures[i]));
        program->textures[i].is_prepared = true;
    }
    return flush(up);
}

pumice_status pumice_upload_constants(pumice_program *program, const pumice_load_options *options) {
    uploader up;
    memset(&up, 0, sizeof up);
    up.device = program->device;
    up.tables = program->tables;
    pumice_status status = open_weights(&up, options);
    if (!status) status = upload_all(program, &up);
    if (up.file) fclose(up.file);
    pumice_block_destroy(up.device, &up.staging);
    return status;
}
