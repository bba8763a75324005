/* The arrays that an instance keeps on the device from call to call: resetting, reading and writing them by name. */
#include "pumice_program.h"

static pumice_array layout_of(const pumice_state *state) {
    return pumice_host_array(NULL, state->dtype, state->rank, state->shape);
}

static void record_reset(pumice_handle *handle, VkCommandBuffer commands, uint32_t index) {
    pumice_module *module = handle->module;
    pumice_device *device = module->device;
    pumice_span state = handle->states[index], initial = module->initial_states[index];
    if (!initial.nbytes) {
        device->vk.CmdFillBuffer(commands, state.buffer, state.offset, pumice_bound_bytes(state.nbytes),
                                 module->tables.states.items[index].word);
        return;
    }
    pumice_copy(device, commands, initial, state);
    /* A value that is too wide for vkCmdFillBuffer spreads by doubling. */
    for (uint64_t done = initial.nbytes; done < state.nbytes; done *= 2) {
        uint64_t more = PUMICE_MIN(done, state.nbytes - done);
        pumice_barrier(device, commands, PUMICE_BARRIER_ALL);
        pumice_copy(device, commands, pumice_part(state, 0, more), pumice_part(state, done, more));
    }
}

static pumice_status submit(pumice_device *device, VkCommandBuffer commands) {
    PUMICE_TRY(pumice_end(device, commands));
    return pumice_submit(device, NULL, commands, false);
}

static pumice_status reset(pumice_handle *handle, uint32_t first, uint32_t count) {
    if (!count) return PUMICE_OK;
    VkCommandBuffer commands;
    PUMICE_TRY(pumice_begin_once(handle->module->device, &commands));
    for (uint32_t i = first; i < first + count; i++) record_reset(handle, commands, i);
    return submit(handle->module->device, commands);
}

pumice_status pumice_states_create(pumice_handle *handle) {
    pumice_device *device = handle->module->device;
    const pumice_state *states = handle->module->tables.states.items;
    uint32_t count = handle->module->tables.states.count;
    PUMICE_NEW(device, handle->states, pumice_span, count);
    for (uint32_t i = 0; i < count; i++) {
        pumice_array layout = layout_of(&states[i]);
        handle->states[i].nbytes = pumice_array_nbytes(&layout);
        handle->state_pool.expected += pumice_round_up(pumice_bound_bytes(handle->states[i].nbytes), PUMICE_ALIGNMENT);
    }
    for (uint32_t i = 0; i < count; i++)
        PUMICE_TRY(pumice_pool_take(device, &handle->state_pool, handle->states[i].nbytes, &handle->states[i]));
    return reset(handle, 0, count);
}

static pumice_status find(const pumice_handle *handle, const char *name, uint32_t *index) {
    const pumice_module_tables *tables = &handle->module->tables;
    if (!name) return PUMICE_REFUSE("The state's name is NULL. Pass a string.");
    for (*index = 0; *index < tables->states.count; ++*index)
        if (strcmp(name, tables->states.items[*index].name) == 0) return PUMICE_OK;
    PUMICE_REFUSE("'%s' has no state '%.200s'. %s", tables->name, name,
                  tables->states.count ? "Choose from:" : "It has none.");
    for (uint32_t i = 0; i < tables->states.count; i++)
        pumice_append(" '%s'%s", tables->states.items[i].name, i + 1 < tables->states.count ? "," : ".");
    return PUMICE_ERROR_ARGUMENT;
}

static pumice_status check_array(const pumice_device *device, const pumice_state *state, const pumice_array *array) {
    char subject[256];
    snprintf(subject, sizeof subject, "The array for state '%.200s'", state->name);
    if (!array) return PUMICE_REFUSE("%s is NULL. Pass a pumice_array.", subject);
    if (array->dtype == state->dtype && array->rank == state->rank &&
        memcmp(array->shape, state->shape, (size_t)state->rank * sizeof *state->shape) == 0)
        return pumice_check_place(device, subject, array, pumice_array_nbytes(array));
    PUMICE_REFUSE("%s has dtype %s and shape ", subject, pumice_dtype_name(array->dtype));
    pumice_append_tuple(array->shape, PUMICE_MIN(array->rank, PUMICE_MAX_RANK));
    pumice_append(", but %s and ", pumice_dtype_name(state->dtype));
    pumice_append_tuple(state->shape, state->rank);
    pumice_append(" are needed. Pass such an array.");
    return PUMICE_ERROR_ARGUMENT;
}

static pumice_status copy(pumice_handle *handle, const char *name, const pumice_array *array, bool is_write) {
    pumice_device *device = handle->module->device;
    uint32_t index = 0;
    PUMICE_TRY(find(handle, name, &index));
    PUMICE_TRY(check_array(device, &handle->module->tables.states.items[index], array));
    pumice_span state = handle->states[index];
    if (!array->buffer) return pumice_transfer(device, state, (unsigned char *)array->host, is_write);
    pumice_span other = pumice_part(array->buffer->block.span, array->offset, state.nbytes);
    VkCommandBuffer commands;
    PUMICE_TRY(pumice_begin_once(device, &commands));
    pumice_copy(device, commands, is_write ? other : state, is_write ? state : other);
    return submit(device, commands);
}

pumice_status pumice_handle_reset(pumice_handle *handle, const char *name) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    uint32_t first = 0;
    pumice_status status = name ? find(handle, name, &first) : PUMICE_OK;
    if (!status) status = reset(handle, first, name ? 1 : handle->module->tables.states.count);
    return pumice_report(handle->module->device, status);
}

pumice_status pumice_handle_state_shape(pumice_handle *handle, const char *name, pumice_array *array) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    if (!array) return pumice_null_argument(handle->module->device, "array");
    uint32_t index = 0;
    PUMICE_TRY(pumice_report(handle->module->device, find(handle, name, &index)));
    const pumice_state *state = &handle->module->tables.states.items[index];
    array->dtype = state->dtype;
    array->rank = state->rank;
    memcpy(array->shape, state->shape, sizeof array->shape);
    return PUMICE_OK;
}

pumice_status pumice_handle_state_read(pumice_handle *handle, const char *name, const pumice_array *array) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    return pumice_report(handle->module->device, copy(handle, name, array, false));
}

pumice_status pumice_handle_state_write(pumice_handle *handle, const char *name, const pumice_array *array) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    return pumice_report(handle->module->device, copy(handle, name, array, true));
}
