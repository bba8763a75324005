/* Loading a module onto a device, making instances of it, and taking it off again. */
#include "pumice_program.h"

static pumice_status start_program(pumice_module *module, const pumice_entry *entry) {
    pumice_device *device = module->device;
    pumice_program *program = &module->programs[module->program_count++];
    program->entry = *entry;
    program->module = module;
    program->device = device;
    pumice_budget_start(program);
    PUMICE_NEW(device, program->operands, pumice_operand, entry->parameters.count);
    PUMICE_NEW(device, program->stride_sizes, int64_t, entry->sizes.count);
    PUMICE_NEW(device, program->values, int64_t, pumice_number_count(entry));
    PUMICE_NEW(device, program->uploaded, int64_t, pumice_number_count(entry));
    PUMICE_NEW(device, program->key, uint64_t, pumice_key_length(entry));
    PUMICE_NEW(device, program->constants, pumice_span, entry->constants.count);
    PUMICE_NEW(device, program->textures, pumice_texture, entry->images.count);
    pumice_derive(entry, program->values); /* for the extents of constant images */
    return PUMICE_OK;
}

static pumice_status load(pumice_module *module, const pumice_create_options *options) {
    pumice_device *device = module->device;
    const pumice_variant *variant;
    PUMICE_TRY(pumice_choose_variant(device, &module->tables, options->target, &variant));
    module->target = variant->target;
    module->staging.is_staging = true;
    PUMICE_NEW(device, module->programs, pumice_program, variant->entries.count);
    for (uint32_t i = 0; i < variant->entries.count; i++) PUMICE_TRY(start_program(module, &variant->entries.items[i]));
    PUMICE_TRY(pumice_upload_constants(module, options));
    for (uint32_t i = 0; i < module->program_count; i++)
        PUMICE_TRY(pumice_pipelines_create(&module->programs[i], options->load.one_by_one));
    return PUMICE_OK;
}

static void destroy_program(pumice_program *program) {
    pumice_device *device = program->device;
    pumice_recordings_destroy(&program->recordings);
    pumice_pipelines_destroy(program);
    for (uint32_t i = 0; program->textures && i < program->entry.images.count; i++)
        if (!program->textures[i].is_borrowed) pumice_texture_destroy(device, &program->textures[i]);
    pumice_pool_destroy(device, &program->uniform_pool);
    pumice_release(device, program->operands);
    pumice_release(device, program->stride_sizes);
    pumice_release(device, program->values);
    pumice_release(device, program->uploaded);
    pumice_release(device, program->key);
    pumice_release(device, program->constants);
    pumice_release(device, program->textures);
}

static void destroy_module(pumice_module *module) {
    pumice_device *device = module->device;
    pumice_drain(device);
    for (uint32_t i = 0; i < module->program_count; i++) destroy_program(&module->programs[i]);
    pumice_pool_destroy(device, &module->constant_pool);
    pumice_pool_destroy(device, &module->scratch);
    pumice_pool_destroy(device, &module->staging);
    pumice_release(device, module->initial_states);
    pumice_release(device, module->programs);
    pumice_release(device, module);
    pumice_device_destroy(device);
}

static void destroy_instance(pumice_handle *handle) {
    pumice_device *device = handle->module->device;
    handle->module->handle_count--;
    pumice_pool_destroy(device, &handle->state_pool);
    pumice_release(device, handle->states);
    pumice_release(device, handle);
}

static pumice_status create_instance(pumice_module *module, pumice_handle **created) {
    PUMICE_TRY(pumice_require_usable(module->device));
    pumice_handle *handle;
    PUMICE_NEW(module->device, handle, pumice_handle, 1);
    handle->module = module;
    handle->references = 1;
    handle->serial = ++module->device->serials;
    module->handle_count++;
    pumice_status status = pumice_states_create(handle);
    if (status)
        destroy_instance(handle);
    else
        *created = handle;
    return status;
}

static pumice_status create(const pumice_module_tables *tables, pumice_device *device,
                            const pumice_create_options *options, pumice_handle **created) {
    PUMICE_TRY(pumice_check_struct_size("The call", "pumice_create_options", options->size, sizeof *options));
    PUMICE_TRY(pumice_require_usable(device));
    pumice_module *module;
    PUMICE_NEW(device, module, pumice_module, 1);
    module->tables = *tables;
    module->device = device;
    device->references++;
    pumice_status status = load(module, options);
    if (!status) status = create_instance(module, created);
    if (status) destroy_module(module);
    return status;
}

pumice_status pumice_handle_create_with(const pumice_module_tables *tables, pumice_device *device,
                                        const pumice_create_options *options, pumice_handle **handle) {
    if (!options) return pumice_handle_create(tables, device, NULL, handle);
    if (!handle) return pumice_null_argument(device, "place for the handle");
    *handle = NULL;
    pumice_device *own = NULL;
    if (!device) {
        PUMICE_TRY(pumice_device_create(NULL, &own));
        device = own;
    }
    pumice_status status = pumice_report(device, create(tables, device, options, handle));
    pumice_device_destroy(own); /* the module keeps it open */
    return status;
}

pumice_status pumice_handle_create(const pumice_module_tables *tables, pumice_device *device,
                                   const pumice_load_options *options, pumice_handle **handle) {
    pumice_create_options all;
    memset(&all, 0, sizeof all);
    all.size = sizeof all;
    if (options) all.load = *options;
    return pumice_handle_create_with(tables, device, &all, handle);
}

pumice_status pumice_handle_create_instance(pumice_handle *original, pumice_handle **handle) {
    if (!handle) return pumice_null_argument(original ? original->module->device : NULL, "place for the handle");
    *handle = NULL;
    if (!original) return pumice_null_argument(NULL, "handle");
    return pumice_report(original->module->device, create_instance(original->module, handle));
}

const char *pumice_handle_target(const pumice_handle *handle) {
    return handle ? handle->module->target : "";
}

/* Drops one reference: the application's, or a frame's. */
void pumice_handle_release(pumice_handle *handle) {
    if (!handle || --handle->references) return;
    pumice_module *module = handle->module;
    destroy_instance(handle);
    if (!module->handle_count) destroy_module(module);
}

void pumice_handle_destroy(pumice_handle *handle) {
    if (handle) pumice_drain(handle->module->device);
    pumice_handle_release(handle);
}
