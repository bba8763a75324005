/* Recording a bound run into command buffers: the runtime's own, or one of the application's. */
#include "pumice_program.h"

typedef struct recorder {
    pumice_device *device;
    pumice_barrier_kind barrier_kind;
    VkCommandBuffer commands;
    uint32_t bound_kernel, timestamps;
    uint64_t dispatches, invocations;
    bool after_barrier;
} recorder;

/* Starts a recording of the call in hand. The caller destroys it, even after an error. */
pumice_status pumice_recording_create(pumice_program *program, pumice_frame *frame, pumice_recording **created) {
    PUMICE_NEW(program->device, *created, pumice_recording, 1);
    pumice_recording *recording = *created;
    recording->program = program;
    recording->frame = frame;
    PUMICE_NEW(program->device, recording->values, int64_t, program->entry.values.count);
    memcpy(recording->values, program->values, program->entry.values.count * sizeof *program->values);
    return PUMICE_OK;
}

static pumice_status start_submission(pumice_recording *recording, recorder *r) {
    uint32_t count = recording->submission_count;
    if (!(count & (count - 1))) { /* the list is full at each power of two */
        pumice_submission *longer;
        PUMICE_NEW(r->device, longer, pumice_submission, PUMICE_MAX(2 * (uint64_t)count, 1));
        for (uint32_t i = 0; i < count; i++) longer[i] = recording->submissions[i];
        pumice_release(r->device, recording->submissions);
        recording->submissions = longer;
    }
    PUMICE_TRY(pumice_begin_replayed(r->device, &recording->submissions[recording->submission_count++].commands));
    r->commands = recording->submissions[count].commands;
    r->bound_kernel = PUMICE_NONE;
    r->dispatches = r->invocations = 0;
    return PUMICE_OK;
}

static pumice_status dispatch_piece(pumice_recording *recording, recorder *r, const pumice_turn *turn,
                                    const uint64_t *start, const uint64_t *piece, uint64_t weight) {
    const pumice_program *program = recording->program;
    const pumice_functions *vk = &r->device->vk;
    const pumice_step *step = turn->step;
    const pumice_kernel *kernel = &program->entry.kernels.items[step->kernel];
    const pumice_pipeline *pipeline = &program->pipelines[step->kernel];
    uint32_t origin[3], counts[3];
    for (int axis = 0; axis < 3; axis++) {
        origin[axis] = (uint32_t)start[axis];
        counts[axis] =
            (uint32_t)PUMICE_MIN(piece[axis], pumice_amount(recording->values, step->refs[axis]) - start[axis]);
    }
    uint64_t invocations = (uint64_t)counts[0] * counts[1] * counts[2] * weight;
    bool is_full =
        r->dispatches >= PUMICE_MAX_DISPATCHES || (r->dispatches && r->invocations + invocations > program->budget);
    if (is_full && !recording->frame) {
        PUMICE_TRY(pumice_end(r->device, r->commands));
        PUMICE_TRY(start_submission(recording, r));
    }
    if (r->bound_kernel != step->kernel)
        vk->CmdBindPipeline(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->handle);
    r->bound_kernel = step->kernel;
    const VkDescriptorSet *set = &recording->sets[step - program->entry.steps.items];
    vk->CmdBindDescriptorSets(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->layout, 0, 1, set,
                              kernel->uniform_words ? 1 : 0, &turn->uniform_offset);
    if (kernel->offset_grid)
        vk->CmdPushConstants(r->commands, pipeline->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, PUMICE_GRID_BYTES, origin);
    if (pumice_is_indirect(recording, step))
        vk->CmdDispatchIndirect(r->commands, recording->uniforms.buffer,
                                recording->uniforms.offset + pumice_grid_offset(recording, step));
    else if (kernel->offset_grid || !(origin[0] | origin[1] | origin[2]))
        vk->CmdDispatch(r->commands, counts[0], counts[1], counts[2]);
    else
        vk->CmdDispatchBase(r->commands, origin[0], origin[1], origin[2], counts[0], counts[1], counts[2]);
    r->dispatches++;
    r->invocations += invocations;
    recording->fullest = PUMICE_MAX(recording->fullest, r->invocations);
    return PUMICE_OK;
}

/* What one workgroup counts for, in invocations. One with long loops counts for more than it has. */
uint64_t pumice_workgroup_weight(const pumice_program *program, const int64_t *values, const pumice_step *step) {
    uint64_t work = pumice_amount(values, step->refs[3]);
    uint64_t weight = PUMICE_MIN(work, UINT64_MAX / PUMICE_INVOCATIONS_PER_WORK) * PUMICE_INVOCATIONS_PER_WORK;
    for (int axis = 0; axis < 3; axis++) weight /= PUMICE_MAX(pumice_amount(values, step->refs[axis]), 1);
    /* This cap makes each piece of a grid large enough to fill the device. */
    weight = PUMICE_MIN(weight, program->budget / (4 * program->device->compute_units));
    return PUMICE_MAX(weight, program->entry.kernels.items[step->kernel].invocations);
}

/* A piece is the largest part of the grid that the device accepts and that fits one submission. */
static void cut_grid(const pumice_recording *recording, const pumice_step *step, uint64_t *grid, uint64_t *piece) {
    const pumice_program *program = recording->program;
    uint64_t budget = PUMICE_MAX(program->budget / pumice_workgroup_weight(program, recording->values, step), 1);
    for (int axis = 0; axis < 3; axis++) {
        piece[axis] = grid[axis] = pumice_amount(recording->values, step->refs[axis]);
        uint64_t limit = PUMICE_MIN(budget, program->device->properties.limits.maxComputeWorkGroupCount[axis]);
        if (axis >= program->pipelines[step->kernel].first_divisible_axis) piece[axis] = PUMICE_MIN(grid[axis], limit);
        budget = PUMICE_MAX(budget / PUMICE_MAX(piece[axis], 1), 1);
    }
}

bool pumice_is_one_piece(const pumice_recording *recording, const pumice_step *step) {
    uint64_t grid[3], piece[3];
    cut_grid(recording, step, grid, piece);
    return memcmp(grid, piece, sizeof grid) == 0;
}

static pumice_status dispatch(pumice_recording *recording, recorder *r, const pumice_turn *turn) {
    uint64_t grid[3], piece[3], start[3] = {0, 0, 0};
    uint64_t weight = pumice_workgroup_weight(recording->program, recording->values, turn->step);
    cut_grid(recording, turn->step, grid, piece);
    if (pumice_is_indirect(recording, turn->step)) return dispatch_piece(recording, r, turn, start, piece, weight);
    for (start[0] = 0; start[0] < grid[0]; start[0] += piece[0])
        for (start[1] = 0; start[1] < grid[1]; start[1] += piece[1])
            for (start[2] = 0; start[2] < grid[2]; start[2] += piece[2])
                PUMICE_TRY(dispatch_piece(recording, r, turn, start, piece, weight));
    return PUMICE_OK;
}

static void mark_time(const pumice_recording *recording, recorder *r) {
    if (!recording->timestamps) return;
    pumice_barrier(r->device, r->commands, PUMICE_BARRIER_ALL);
    r->device->vk.CmdWriteTimestamp(r->commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, recording->timestamps,
                                    r->timestamps++);
}

void pumice_record_copy(const pumice_recording *recording, const pumice_step *step, const int64_t *values,
                        VkCommandBuffer commands) {
    const pumice_place *from = &recording->places[step->resources[0]], *to = &recording->places[step->resources[1]];
    uint64_t nbytes = pumice_amount(values, step->refs[2]);
    pumice_copy(recording->program->device, commands,
                pumice_part(from->inside, pumice_amount(values, step->refs[0]), nbytes),
                pumice_part(to->inside, pumice_amount(values, step->refs[1]), nbytes));
}

static pumice_status start_section(pumice_recording *recording, recorder *r, const pumice_turn *turn) {
    PUMICE_TRY(pumice_end(r->device, r->commands));
    PUMICE_TRY(start_submission(recording, r));
    pumice_submission *first = &recording->submissions[recording->submission_count - 1];
    bool follows_loop = turn->step->kind == PUMICE_STEP_REPEAT && !turn->block_turns;
    first->step = follows_loop ? NULL : turn->step;
    first->turns = PUMICE_MAX(turn->block_turns, 1);
    r->after_barrier = true;
    return PUMICE_OK;
}

static pumice_status record_turn(pumice_recording *recording, const pumice_turn *turn, void *context) {
    recorder *r = (recorder *)context;
    const pumice_step *step = turn->step;
    if (pumice_starts_section(recording, step, turn->depth)) return start_section(recording, r, turn);
    if (step->kind == PUMICE_STEP_DISPATCH) {
        PUMICE_TRY(dispatch(recording, r, turn));
    } else if (step->kind == PUMICE_STEP_COPY) {
        pumice_record_copy(recording, step, recording->values, r->commands);
    } else if (!r->after_barrier) {
        pumice_barrier(r->device, r->commands, r->barrier_kind);
    }
    r->after_barrier = step->kind == PUMICE_STEP_BARRIER;
    if (!r->after_barrier) mark_time(recording, r);
    return PUMICE_OK;
}

static void record_inputs(const pumice_recording *recording, recorder *r) {
    const pumice_entry *entry = &recording->program->entry;
    const pumice_place *places = recording->places;
    for (uint32_t i = 0; i < entry->parameters.count; i++) {
        const pumice_parameter *parameter = &entry->parameters.items[i];
        if (parameter->buffer == PUMICE_NONE || !parameter->is_input || !places[parameter->buffer].is_staged) continue;
        pumice_copy(r->device, r->commands, places[parameter->buffer].outside, places[parameter->buffer].inside);
        r->after_barrier = false;
    }
    for (uint32_t i = 0; i < entry->buffers.count; i++) {
        if (entry->buffers.items[i].kind != PUMICE_RANGE_TRAP) continue;
        r->device->vk.CmdFillBuffer(r->commands, places[i].inside.buffer, places[i].inside.offset,
                                    places[i].inside.nbytes, 0);
        r->after_barrier = false;
    }
    if (!r->after_barrier) pumice_barrier(r->device, r->commands, PUMICE_BARRIER_ALL);
    r->after_barrier = true;
}

static void copy_out(recorder *r, const pumice_place *place) {
    if (!place->is_staged) return;
    if (!r->after_barrier) pumice_barrier(r->device, r->commands, PUMICE_BARRIER_ALL);
    r->after_barrier = true;
    pumice_copy(r->device, r->commands, place->inside, place->outside);
}

static void record_outputs(const pumice_recording *recording, recorder *r) {
    const pumice_entry *entry = &recording->program->entry;
    r->after_barrier = false; /* one among the steps may not cover copies */
    for (uint32_t i = 0; i < entry->parameters.count; i++)
        if (entry->parameters.items[i].is_output) copy_out(r, &recording->places[entry->parameters.items[i].buffer]);
    for (uint32_t i = 0; i < entry->buffers.count; i++)
        if (entry->buffers.items[i].kind == PUMICE_RANGE_TRAP) copy_out(r, &recording->places[i]);
    if (recording->reads_back) pumice_barrier(r->device, r->commands, PUMICE_BARRIER_HOST);
}

/* It can fail only when it starts another submission. */
static pumice_status record_run(pumice_recording *recording, recorder *r) {
    const pumice_entry *entry = &recording->program->entry;
    for (uint32_t i = 0; i < entry->steps.count; i++)
        if (entry->steps.items[i].kind == PUMICE_STEP_COPY) r->barrier_kind = PUMICE_BARRIER_ALL;
    record_inputs(recording, r);
    mark_time(recording, r);
    PUMICE_TRY(pumice_walk(recording, record_turn, r));
    record_outputs(recording, r);
    return PUMICE_OK;
}

/* With timestamps, there is one before the steps and one after each turn of a step other than a barrier. */
pumice_status pumice_record(pumice_recording *recording, uint32_t timestamp_count) {
    recorder r = {recording->program->device, PUMICE_BARRIER_COMPUTE, NULL, PUMICE_NONE, 0, 0, 0, true};
    PUMICE_TRY(pumice_describe(recording));
    PUMICE_TRY(start_submission(recording, &r));
    recording->submissions[0].turns = 1;
    if (timestamp_count) {
        PUMICE_STRUCT(VkQueryPoolCreateInfo, info, QUERY_POOL_CREATE_INFO);
        info.queryType = VK_QUERY_TYPE_TIMESTAMP;
        info.queryCount = timestamp_count;
        PUMICE_CREATE(r.device, QueryPool, info, recording->timestamps);
        r.device->vk.CmdResetQueryPool(r.commands, recording->timestamps, 0, timestamp_count);
    }
    PUMICE_TRY(record_run(recording, &r));
    recording->sets_event = recording->submission_count == 1 && pumice_set_event(r.device, r.commands);
    return pumice_end(r.device, r.commands);
}

/* Records a frame's run, which has its descriptors already, after a barrier against the commands before it. */
void pumice_record_into(pumice_recording *recording, VkCommandBuffer commands) {
    recorder r = {recording->program->device, PUMICE_BARRIER_COMPUTE, commands, PUMICE_NONE, 0, 0, 0, false};
    record_run(recording, &r);
}

/* Destroys a recording and all that follow it. */
void pumice_recordings_destroy(pumice_recording **first) {
    while (*first) {
        pumice_recording *recording = *first;
        pumice_device *device = recording->program->device;
        *first = recording->next;
        if (recording->program->uploaded_for == recording) recording->program->uploaded_for = NULL;
        if (recording->submission_count) {
            pumice_drain(device);
            for (uint32_t i = 0; i < recording->submission_count; i++)
                device->vk.FreeCommandBuffers(device->handle, device->command_pool, 1,
                                              &recording->submissions[i].commands);
        }
        device->vk.DestroyDescriptorPool(device->handle, recording->descriptor_pool, NULL);
        device->vk.DestroyQueryPool(device->handle, recording->timestamps, NULL);
        pumice_release(device, recording->key);
        pumice_release(device, recording->values);
        pumice_release(device, recording->places);
        pumice_release(device, recording->textures);
        pumice_release(device, recording->words);
        pumice_release(device, recording->sets);
        pumice_release(device, recording->submissions);
        pumice_handle *handle = recording->handle;
        pumice_release(device, recording);
        pumice_handle_release(handle);
    }
}
