/* Runs the code that Pumice 0.1.0 generated, as a module of one entry. What it calls a program is a handle. */
#include "pumice_internal.h"

#define SHARE(destination, list) \
    (destination.list.items = tables->list.items, destination.list.count = tables->list.count)

pumice_status pumice_program_create(const pumice_tables *tables, pumice_device *device,
                                    const pumice_load_options *options, pumice_program **program) {
    pumice_entry entry;
    memset(&entry, 0, sizeof entry);
    entry.name = tables->name;
    entry.kernel_digest = tables->kernel_digest;
    SHARE(entry, parameters);
    SHARE(entry, sizes);
    SHARE(entry, values);
    SHARE(entry, structural);
    SHARE(entry, checks);
    SHARE(entry, buffers);
    SHARE(entry, arenas);
    SHARE(entry, images);
    SHARE(entry, constants);
    SHARE(entry, kernels);
    SHARE(entry, steps);
    SHARE(entry, traps);
    const pumice_variant variant = {"", {tables->needs.items, tables->needs.count}, {&entry, 1}};
    const pumice_module_tables module = {tables->name, tables->weights_file, tables->weights, tables->weights_nbytes,
                                         {NULL, 0},    {&variant, 1}};
    pumice_handle *handle = NULL;
    pumice_status status = pumice_handle_create(&module, device, options, program ? &handle : NULL);
    if (program) *program = (pumice_program *)handle;
    return status;
}

pumice_status pumice_program_shapes(pumice_program *program, const pumice_argument *arguments) {
    return pumice_entry_shapes((pumice_handle *)program, 0, arguments);
}

pumice_status pumice_program_run(pumice_program *program, const pumice_argument *arguments) {
    return pumice_entry_run((pumice_handle *)program, 0, arguments, NULL);
}

pumice_status pumice_program_profile(pumice_program *program, const pumice_argument *arguments, double *seconds) {
    return pumice_entry_profile((pumice_handle *)program, 0, arguments, seconds);
}

void pumice_program_destroy(pumice_program *program) {
    pumice_handle_destroy((pumice_handle *)program);
}
