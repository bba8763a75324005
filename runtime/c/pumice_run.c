/* Calling a program: check the arguments, find or make their recording, and replay it. */
#include "pumice_program.h"

#define MAX_RECORDINGS 32

size_t pumice_key_length(const pumice_tables *tables) {
    return tables->structural.count + 2 * (size_t)tables->parameters.count;
}

/* Calls with equal keys can share a recording. */
static void make_key(pumice_program *program, const pumice_argument *arguments) {
    const pumice_tables *tables = program->tables;
    uint64_t *next = program->key;
    for (uint32_t i = 0; i < tables->structural.count; i++)
        *next++ = (uint64_t)program->values[tables->structural.items[i]];
    for (uint32_t i = 0; i < tables->parameters.count; i++) {
        const pumice_buffer *buffer = arguments[i].array ? arguments[i].array->buffer : NULL;
        *next++ = buffer ? buffer->serial : 0;
        *next++ = buffer ? arguments[i].array->offset : 0;
    }
}

static void forget_stale_recordings(pumice_program *program) {
    if (program->scratch.moved || program->staging.moved || program->uniform_pool.moved || program->textures_moved ||
        program->budget_changed)
        pumice_recordings_destroy(program, &program->recordings);
    program->scratch.moved = program->staging.moved = program->uniform_pool.moved = program->textures_moved = false;
    program->budget_changed = false;
}

/* Takes the recording of the call in hand out of the list. If there is none, makes room for one. */
static pumice_recording *take_recording(pumice_program *program) {
    size_t key_bytes = pumice_key_length(program->tables) * sizeof *program->key;
    pumice_recording **link = &program->recordings;
    for (int seen = 1; *link; seen++, link = &(*link)->next) {
        pumice_recording *recording = *link;
        if (memcmp(recording->key, program->key, key_bytes) == 0) {
            *link = recording->next;
            return recording;
        }
        if (seen == MAX_RECORDINGS) break;
    }
    pumice_recordings_destroy(program, link);
    return NULL;
}

static pumice_status new_recording(pumice_program *program, const pumice_argument *arguments, pumice_recording **made) {
    size_t key_length = pumice_key_length(program->tables);
    PUMICE_NEW(program->device, *made, pumice_recording, 1);
    PUMICE_NEW(program->device, (*made)->key, uint64_t, key_length);
    memcpy((*made)->key, program->key, key_length * sizeof *program->key);
    PUMICE_TRY(pumice_bind(program, arguments, *made));
    forget_stale_recordings(program);
    return pumice_record(program, *made, 0);
}

/* Copies the host's inputs in, or its outputs out. */
static void exchange(const pumice_program *program, const pumice_recording *recording, const pumice_argument *arguments,
                     bool inwards) {
    for (uint32_t i = 0; i < program->tables->parameters.count; i++) {
        const pumice_parameter *parameter = &program->tables->parameters.items[i];
        const pumice_array *array = arguments[i].array;
        if (!array || !array->host) continue;
        const pumice_span *mapped = &recording->places[parameter->buffer].outside;
        if (inwards && parameter->is_input) memcpy(mapped->host, array->host, (size_t)mapped->nbytes);
        if (!inwards && parameter->is_output) memcpy(array->host, mapped->host, (size_t)mapped->nbytes);
    }
}

static pumice_status check_traps(const pumice_tables *tables, const pumice_recording *recording) {
    for (uint32_t i = 0; i < tables->buffers.count; i++) {
        if (tables->buffers.items[i].kind != PUMICE_RANGE_TRAP) continue;
        const pumice_span *trap = &recording->places[i].outside;
        if (tables->prints.count) pumice_print_log(tables, (const uint32_t *)(const void *)trap->host, trap->nbytes);
        uint32_t code;
        memcpy(&code, trap->host, sizeof code);
        if (code > tables->traps.count)
            return pumice_fail(PUMICE_ERROR_DEVICE, "A kernel of '%s' misbehaved. Update the driver.", tables->name);
        if (code) return pumice_fail(PUMICE_ERROR_ARGUMENT, "%s", tables->traps.items[code - 1]);
    }
    return PUMICE_OK;
}

static pumice_status submit_all(pumice_program *program, const pumice_recording *recording, VkCommandBuffer prologue) {
    pumice_device *device = program->device;
    bool is_measured = pumice_is_worth_measuring(program, recording);
    double longest = 0;
    if (is_measured) PUMICE_TRY(pumice_wait(device, device->submitted));
    for (uint32_t i = 0; i < recording->submission_count; i++) {
        double start = is_measured ? pumice_seconds() : 0;
        PUMICE_TRY(pumice_submit(device, i ? NULL : prologue, recording->submissions[i]));
        program->last_submission = device->submitted;
        if (!is_measured) continue;
        PUMICE_TRY(pumice_wait(device, device->submitted));
        double seconds = pumice_seconds() - start;
        longest = PUMICE_MAX(longest, seconds);
    }
    if (is_measured) pumice_budget_adjust(program, recording, longest);
    return PUMICE_OK;
}

pumice_status pumice_replay(pumice_program *program, const pumice_recording *recording,
                            const pumice_argument *arguments) {
    pumice_device *device = program->device;
    if (recording->writes_host_memory) {
        PUMICE_TRY(pumice_wait(device, program->last_submission));
        exchange(program, recording, arguments, true);
    }
    size_t state_bytes = pumice_state_length(program->tables) * sizeof *program->values;
    VkCommandBuffer prologue = NULL;
    if (recording->uniforms.nbytes &&
        !(program->has_uploaded && memcmp(program->uploaded, program->values, state_bytes) == 0)) {
        program->has_uploaded = false;
        PUMICE_TRY(pumice_begin_once(device, &prologue));
        PUMICE_TRY(pumice_write_uniforms(program, recording->uniforms, prologue));
        PUMICE_TRY(pumice_end(device, prologue));
    }
    PUMICE_TRY(submit_all(program, recording, prologue));
    if (prologue) {
        memcpy(program->uploaded, program->values, state_bytes);
        program->has_uploaded = true;
    }
    if (!recording->reads_back) return PUMICE_OK;
    PUMICE_TRY(pumice_wait(device, device->submitted));
    PUMICE_TRY(check_traps(program->tables, recording));
    exchange(program, recording, arguments, false);
    return PUMICE_OK;
}

static pumice_status run(pumice_program *program, const pumice_argument *arguments) {
    PUMICE_TRY(pumice_require_usable(program->device));
    PUMICE_TRY(pumice_check_inputs(program, arguments));
    PUMICE_TRY(pumice_check_storage(program, arguments));
    forget_stale_recordings(program);
    make_key(program, arguments);
    pumice_recording *recording = take_recording(program);
    pumice_status status = recording ? PUMICE_OK : new_recording(program, arguments, &recording);
    if (status) {
        pumice_recordings_destroy(program, &recording);
        return status;
    }
    recording->next = program->recordings;
    program->recordings = recording;
    return pumice_replay(program, recording, arguments);
}

pumice_status pumice_program_run(pumice_program *program, const pumice_argument *arguments) {
    if (!program) return pumice_null_argument(NULL, "handle");
    return pumice_report(program->device, run(program, arguments));
}

pumice_status pumice_program_shapes(pumice_program *program, const pumice_argument *arguments) {
    if (!program) return pumice_null_argument(NULL, "handle");
    PUMICE_TRY(pumice_report(program->device, pumice_check_inputs(program, arguments)));
    for (uint32_t i = 0; i < program->tables->parameters.count; i++) {
        const pumice_parameter *parameter = &program->tables->parameters.items[i];
        /* NAME_shapes takes its outputs without const. */
        if (!parameter->is_input && arguments[i].array)
            pumice_expected_layout(program, parameter, (pumice_array *)(uintptr_t)arguments[i].array);
    }
    return PUMICE_OK;
}
