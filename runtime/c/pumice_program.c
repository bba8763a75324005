/* Loading a program onto a device, and taking it off again. */
#include "pumice_program.h"

static pumice_status load(pumice_program *program, const pumice_load_options *options) {
    pumice_device *device = program->device;
    const pumice_tables *tables = program->tables;
    PUMICE_TRY(pumice_require_usable(device));
    PUMICE_TRY(pumice_require_support(device, tables));
    program->staging.is_staging = true;
    pumice_budget_start(program);
    PUMICE_NEW(device, program->values, int64_t, pumice_state_length(tables));
    PUMICE_NEW(device, program->uploaded, int64_t, pumice_state_length(tables));
    PUMICE_NEW(device, program->key, uint64_t, pumice_key_length(tables));
    PUMICE_NEW(device, program->constants, pumice_span, tables->constants.count);
    PUMICE_NEW(device, program->textures, pumice_texture, tables->images.count);
    pumice_evaluate(tables, NULL, program->values); /* for the extents of constant images */
    PUMICE_TRY(pumice_upload_constants(program, options));
    return pumice_pipelines_create(program, options->one_by_one);
}

static pumice_status create(const pumice_tables *tables, pumice_device *device, const pumice_load_options *options,
                            pumice_program **created) {
    pumice_program *program;
    PUMICE_NEW(device, program, pumice_program, 1);
    program->tables = tables;
    program->device = device;
    device->references++;
    pumice_status status = load(program, options);
    if (status)
        pumice_program_destroy(program);
    else
        *created = program;
    return status;
}

pumice_status pumice_program_create(const pumice_tables *tables, pumice_device *device,
                                    const pumice_load_options *options, pumice_program **program) {
    if (!program) return pumice_null_argument(device, "place for the handle");
    *program = NULL;
    pumice_load_options defaults;
    memset(&defaults, 0, sizeof defaults);
    pumice_device *own = NULL;
    if (!device) {
        PUMICE_TRY(pumice_device_create(NULL, &own));
        device = own;
    }
    pumice_status status = pumice_report(device, create(tables, device, options ? options : &defaults, program));
    pumice_device_destroy(own); /* the program keeps it open */
    return status;
}

void pumice_program_destroy(pumice_program *program) {
    if (!program) return;
    pumice_device *device = program->device;
    pumice_drain(device);
    pumice_recordings_destroy(program, &program->recordings);
    pumice_pipelines_destroy(program);
    for (uint32_t i = 0; program->textures && i < program->tables->images.count; i++)
        pumice_texture_destroy(device, &program->textures[i]);
    pumice_pool_destroy(device, &program->constant_pool);
    pumice_pool_destroy(device, &program->scratch);
    pumice_pool_destroy(device, &program->staging);
    pumice_pool_destroy(device, &program->uniform_pool);
    pumice_release(device, program->values);
    pumice_release(device, program->uploaded);
    pumice_release(device, program->key);
    pumice_release(device, program->constants);
    pumice_release(device, program->textures);
    pumice_release(device, program);
    pumice_device_destroy(device);
}
