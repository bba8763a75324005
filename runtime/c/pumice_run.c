/* Calling an entry: check the arguments, find or make their recording, and replay it. */
#include "pumice_program.h"

#define RECORDINGS_PER_INSTANCE 32

size_t pumice_key_length(const pumice_entry *entry) {
    return 1 + 3 * (size_t)entry->parameters.count;
}

/* The key says where a call's data lies. Calls with equal keys can share a recording, if it serves their sizes. */
static void make_key(pumice_program *program) {
    uint64_t *next = program->key;
    *next++ = program->module->tables.states.count ? program->handle->serial : 0;
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        const pumice_operand *operand = &program->operands[i];
        bool is_in_place = operand->route == PUMICE_ROUTE_IN_PLACE;
        *next++ = operand->route;
        *next++ = is_in_place ? operand->view.array.buffer->serial : 0;
        *next++ = is_in_place ? pumice_bound_offset(operand) : 0;
    }
}

static void forget_stale_recordings(pumice_module *module) {
    for (pumice_program *program = module->programs; program < module->programs + module->program_count; program++) {
        if (program->uniform_pool.moved) program->uploaded_for = NULL;
        if (module->scratch.moved || module->staging.moved || program->uniform_pool.moved || program->textures_moved ||
            program->budget_changed)
            pumice_recordings_destroy(&program->recordings);
        program->uniform_pool.moved = program->textures_moved = program->budget_changed = false;
    }
    module->scratch.moved = module->staging.moved = false;
}

static bool has_key(const pumice_recording *recording) {
    const pumice_program *program = recording->program;
    return memcmp(recording->key, program->key, pumice_key_length(&program->entry) * sizeof *program->key) == 0;
}

/* Takes the recording of the call in hand out of the list. If there is none, makes room for one. */
static pumice_recording *take_recording(pumice_program *program) {
    pumice_recording **link = &program->recordings;
    for (size_t seen = 1; *link; seen++, link = &(*link)->next) {
        pumice_recording *recording = *link;
        if (has_key(recording) && pumice_serves_call(recording)) {
            *link = recording->next;
            recording->next = NULL;
            return recording;
        }
        if (seen >= RECORDINGS_PER_INSTANCE * program->module->handle_count) break;
    }
    pumice_recordings_destroy(link);
    return NULL;
}

static void keep_recording(pumice_recording *recording) {
    recording->next = recording->program->recordings;
    recording->program->recordings = recording;
}

static pumice_status new_recording(pumice_program *program, bool must_be_exact, pumice_recording **made) {
    size_t key_length = pumice_key_length(&program->entry);
    PUMICE_TRY(pumice_recording_create(program, NULL, made));
    PUMICE_NEW(program->device, (*made)->key, uint64_t, key_length);
    memcpy((*made)->key, program->key, key_length * sizeof *program->key);
    const pumice_recording *earlier = program->recordings;
    while (earlier && !has_key(earlier)) earlier = earlier->next;
    if (!must_be_exact) pumice_choose_capacity(*made, earlier);
    PUMICE_TRY(pumice_bind(*made));
    forget_stale_recordings(program->module);
    return pumice_record(*made, 0);
}

/* Prints what the kernels of a finished run logged, and returns the error that they found, if any. */
pumice_status pumice_check_traps(const pumice_recording *recording) {
    const pumice_entry *entry = &recording->program->entry;
    for (uint32_t i = 0; i < entry->buffers.count; i++) {
        if (entry->buffers.items[i].kind != PUMICE_RANGE_TRAP) continue;
        const pumice_span *trap = &recording->places[i].outside;
        if (entry->prints.count) pumice_print_log(entry, (const uint32_t *)(const void *)trap->host, trap->nbytes);
        uint32_t code;
        memcpy(&code, trap->host, sizeof code);
        if (code > entry->traps.count)
            return pumice_fail(PUMICE_ERROR_DEVICE, "A kernel of '%s' misbehaved. Update the driver.", entry->name);
        if (code) return PUMICE_REFUSE("%s", entry->traps.items[code - 1]);
    }
    return PUMICE_OK;
}

static pumice_status submit(pumice_program *program, VkCommandBuffer prologue, VkCommandBuffer commands,
                            bool sets_event) {
    PUMICE_TRY(pumice_submit(program->device, prologue, commands, sets_event));
    program->module->last_submission = program->device->submitted;
    return PUMICE_OK;
}

/* Submits a section once. What its copy or its loop's counter needs is recorded in front of it. */
static pumice_status submit_section(pumice_recording *recording, const pumice_submission *first,
                                    VkCommandBuffer prologue, uint64_t first_turn) {
    pumice_program *program = recording->program;
    if (first->step) {
        PUMICE_TRY(pumice_begin_once(program->device, &prologue));
        if (first->step->kind == PUMICE_STEP_COPY)
            pumice_record_copy(recording, first->step, program->values, prologue);
        else
            pumice_write_uniforms(recording, prologue, (uint32_t)first_turn);
        PUMICE_TRY(pumice_end(program->device, prologue));
    }
    PUMICE_TRY(submit(program, prologue, first->commands, recording->sets_event));
    const pumice_submission *end = recording->submissions + recording->submission_count;
    for (const pumice_submission *next = first + 1; next < end && !next->turns; next++)
        PUMICE_TRY(submit(program, NULL, next->commands, false));
    return PUMICE_OK;
}

static pumice_status submit_sections(pumice_recording *recording, VkCommandBuffer prologue) {
    for (uint32_t i = 0; i < recording->submission_count; i++) {
        const pumice_submission *first = &recording->submissions[i];
        if (!first->turns) continue;
        uint64_t turns = first->turns, count = 1, done = 0;
        if (first->step && first->step->kind == PUMICE_STEP_REPEAT) {
            count = pumice_amount(recording->program->values, first->step->refs[0]);
            done = turns == PUMICE_LONGEST_BLOCK ? 0 : count - count % (2 * turns);
        }
        for (; done + turns <= count; done += turns)
            PUMICE_TRY(submit_section(recording, first, i ? NULL : prologue, done));
    }
    return PUMICE_OK;
}

static pumice_status submit_all(pumice_recording *recording, VkCommandBuffer prologue) {
    if (recording->is_for_capacity) return submit_sections(recording, prologue);
    pumice_program *program = recording->program;
    pumice_device *device = program->device;
    bool is_measured = pumice_is_worth_measuring(program, recording);
    double longest = 0;
    if (is_measured) PUMICE_TRY(pumice_wait(device, device->submitted));
    for (uint32_t i = 0; i < recording->submission_count; i++) {
        double start = is_measured ? pumice_seconds() : 0;
        PUMICE_TRY(submit(program, i ? NULL : prologue, recording->submissions[i].commands, recording->sets_event));
        if (!is_measured) continue;
        PUMICE_TRY(pumice_wait(device, device->submitted));
        double seconds = pumice_seconds() - start;
        longest = PUMICE_MAX(longest, seconds);
    }
    if (is_measured) pumice_budget_adjust(program, recording, longest);
    return PUMICE_OK;
}

/* Whether the device will hold the uniforms of the call in hand already. Exact recordings of one size agree on them. */
static bool has_uniforms(const pumice_recording *recording) {
    const pumice_program *program = recording->program;
    const pumice_recording *holder = program->uploaded_for;
    if (!recording->uniforms.nbytes) return true;
    if (!holder || (holder != recording && (holder->is_for_capacity || recording->is_for_capacity))) return false;
    return holder->uniforms.buffer == recording->uniforms.buffer &&
           memcmp(program->uploaded, program->values, pumice_number_count(&program->entry) * sizeof(int64_t)) == 0;
}

/* Submits the recording, after the commands that only this call needs before it. */
static pumice_status submit_with_inputs(pumice_recording *recording) {
    pumice_program *program = recording->program;
    bool needs_uniforms = !has_uniforms(recording);
    if (!needs_uniforms && !pumice_has_device_copies(program, true)) return submit_all(recording, NULL);
    VkCommandBuffer prologue;
    PUMICE_TRY(pumice_begin_once(program->device, &prologue));
    if (needs_uniforms) pumice_write_uniforms(recording, prologue, 0);
    pumice_copy_on_device(recording, prologue, true);
    PUMICE_TRY(pumice_end(program->device, prologue));
    program->uploaded_for = NULL;
    PUMICE_TRY(submit_all(recording, prologue));
    memcpy(program->uploaded, program->values, pumice_number_count(&program->entry) * sizeof(int64_t));
    program->uploaded_for = recording;
    return PUMICE_OK;
}

pumice_status pumice_replay(pumice_recording *recording) {
    pumice_program *program = recording->program;
    pumice_device *device = program->device;
    if (recording->writes_host_memory) {
        PUMICE_TRY(pumice_wait(device, program->module->last_submission));
        pumice_copy_on_host(recording, true);
    }
    PUMICE_TRY(submit_with_inputs(recording));
    if (pumice_has_device_copies(program, false)) {
        VkCommandBuffer epilogue;
        PUMICE_TRY(pumice_begin_once(device, &epilogue));
        pumice_copy_on_device(recording, epilogue, false);
        PUMICE_TRY(pumice_end(device, epilogue));
        PUMICE_TRY(submit(program, NULL, epilogue, false));
    }
    if (!recording->reads_back) return PUMICE_OK;
    PUMICE_TRY(pumice_wait(device, device->submitted));
    PUMICE_TRY(pumice_check_traps(recording));
    pumice_copy_on_host(recording, false);
    return PUMICE_OK;
}

static pumice_status run(pumice_program *program) {
    forget_stale_recordings(program->module);
    make_key(program);
    pumice_recording *recording = take_recording(program);
    bool has_settled = recording && pumice_has_settled(recording);
    if (has_settled) {
        keep_recording(recording);
        recording = NULL;
    }
    pumice_status status = recording ? PUMICE_OK : new_recording(program, has_settled, &recording);
    if (status) {
        pumice_recordings_destroy(&recording);
        return status;
    }
    keep_recording(recording);
    return pumice_replay(recording);
}

pumice_status pumice_entry_run(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments,
                               const pumice_view *const *views) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    pumice_program *program = &handle->module->programs[entry];
    pumice_status status = pumice_accept_call(program, handle, arguments, views);
    return pumice_report(program->device, status ? status : run(program));
}
