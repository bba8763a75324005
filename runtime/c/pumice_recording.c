/* Recording a bound run into command buffers. */
#include "pumice_program.h"

typedef struct recorder {
    pumice_device *device;
    pumice_recording *recording;
    pumice_barrier_kind barrier_kind;
    VkCommandBuffer commands;
    uint32_t bound_kernel, timestamps;
    uint64_t dispatches, invocations;
    bool after_barrier;
} recorder;

static pumice_status start_submission(recorder *r) {
    pumice_recording *recording = r->recording;
    uint32_t count = recording->submission_count;
    if (!(count & (count - 1))) { /* the list is full at each power of two */
        VkCommandBuffer *longer;
        PUMICE_NEW(r->device, longer, VkCommandBuffer, PUMICE_MAX(2 * (uint64_t)count, 1));
        for (uint32_t i = 0; i < count; i++) longer[i] = recording->submissions[i];
        pumice_release(r->device, recording->submissions);
        recording->submissions = longer;
    }
    PUMICE_TRY(pumice_begin_replayed(r->device, &recording->submissions[recording->submission_count++]));
    r->commands = recording->submissions[count];
    r->bound_kernel = PUMICE_NONE;
    r->dispatches = r->invocations = 0;
    return PUMICE_OK;
}

static pumice_status dispatch_piece(pumice_program *program, recorder *r, const pumice_turn *turn,
                                    const uint64_t *start, const uint64_t *piece, uint64_t weight) {
    const pumice_functions *vk = &r->device->vk;
    const pumice_step *step = turn->step;
    const pumice_kernel *kernel = &program->tables->kernels.items[step->kernel];
    const pumice_pipeline *pipeline = &program->pipelines[step->kernel];
    uint32_t origin[3], counts[3];
    for (int axis = 0; axis < 3; axis++) {
        origin[axis] = (uint32_t)start[axis];
        counts[axis] = (uint32_t)PUMICE_MIN(piece[axis], pumice_amount(program, step->refs[axis]) - start[axis]);
    }
    uint64_t invocations = (uint64_t)counts[0] * counts[1] * counts[2] * weight;
    if (r->dispatches >= PUMICE_MAX_DISPATCHES || (r->dispatches && r->invocations + invocations > program->budget)) {
        PUMICE_TRY(pumice_end(r->device, r->commands));
        PUMICE_TRY(start_submission(r));
    }
    if (r->bound_kernel != step->kernel)
        vk->CmdBindPipeline(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->handle);
    r->bound_kernel = step->kernel;
    const VkDescriptorSet *set = &r->recording->sets[step - program->tables->steps.items];
    vk->CmdBindDescriptorSets(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->layout, 0, 1, set,
                              kernel->uniform_words ? 1 : 0, &turn->uniform_offset);
    if (kernel->offset_grid)
        vk->CmdPushConstants(r->commands, pipeline->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, PUMICE_GRID_OFFSET_BYTES,
                             origin);
    if (kernel->offset_grid || !(origin[0] | origin[1] | origin[2]))
        vk->CmdDispatch(r->commands, counts[0], counts[1], counts[2]);
    else
        vk->CmdDispatchBase(r->commands, origin[0], origin[1], origin[2], counts[0], counts[1], counts[2]);
    r->dispatches++;
    r->invocations += invocations;
    r->recording->fullest = PUMICE_MAX(r->recording->fullest, r->invocations);
    return PUMICE_OK;
}

/* What one workgroup counts for, in invocations. One with long loops counts for more than it has. */
static uint64_t workgroup_weight(const pumice_program *program, const pumice_step *step) {
    uint64_t work = step->refs[3] == PUMICE_NONE ? 0 : pumice_amount(program, step->refs[3]);
    uint64_t weight = PUMICE_MIN(work, UINT64_MAX / PUMICE_INVOCATIONS_PER_WORK) * PUMICE_INVOCATIONS_PER_WORK;
    for (int axis = 0; axis < 3; axis++) weight /= pumice_amount(program, step->refs[axis]);
    /* This cap makes each piece of a grid large enough to fill the device. */
    weight = PUMICE_MIN(weight, program->budget / (4 * program->device->compute_units));
    return PUMICE_MAX(weight, program->tables->kernels.items[step->kernel].invocations);
}

static pumice_status dispatch(pumice_program *program, recorder *r, const pumice_turn *turn) {
    int first_axis = program->pipelines[turn->step->kernel].first_divisible_axis;
    uint64_t weight = workgroup_weight(program, turn->step);
    /* A piece is the largest part of the grid that the device accepts and that fits one submission. */
    uint64_t grid[3], piece[3], start[3], budget = PUMICE_MAX(program->budget / weight, 1);
    for (int axis = 0; axis < 3; axis++) {
        piece[axis] = grid[axis] = pumice_amount(program, turn->step->refs[axis]);
        uint64_t limit = PUMICE_MIN(budget, r->device->properties.limits.maxComputeWorkGroupCount[axis]);
        if (axis >= first_axis) piece[axis] = PUMICE_MIN(grid[axis], limit);
        budget = PUMICE_MAX(budget / piece[axis], 1);
    }
    for (start[0] = 0; start[0] < grid[0]; start[0] += piece[0])
        for (start[1] = 0; start[1] < grid[1]; start[1] += piece[1])
            for (start[2] = 0; start[2] < grid[2]; start[2] += piece[2])
                PUMICE_TRY(dispatch_piece(program, r, turn, start, piece, weight));
    return PUMICE_OK;
}

static void mark_time(recorder *r) {
    if (!r->recording->timestamps) return;
    pumice_barrier(r->device, r->commands, PUMICE_BARRIER_ALL);
    r->device->vk.CmdWriteTimestamp(r->commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, r->recording->timestamps,
                                    r->timestamps++);
}

static pumice_status record_turn(pumice_program *program, const pumice_turn *turn, void *context) {
    recorder *r = (recorder *)context;
    const pumice_step *step = turn->step;
    const pumice_place *places = r->recording->places;
    if (step->kind == PUMICE_STEP_DISPATCH) {
        PUMICE_TRY(dispatch(program, r, turn));
    } else if (step->kind == PUMICE_STEP_COPY) {
        uint64_t nbytes = pumice_amount(program, step->refs[2]);
        pumice_span source =
            pumice_part(places[step->resources[0]].inside, pumice_amount(program, step->refs[0]), nbytes);
        pumice_span destination =
            pumice_part(places[step->resources[1]].inside, pumice_amount(program, step->refs[1]), nbytes);
        pumice_copy(r->device, r->commands, source, destination);
    } else if (!r->after_barrier) {
        pumice_barrier(r->device, r->commands, r->barrier_kind);
    }
    r->after_barrier = step->kind == PUMICE_STEP_BARRIER;
    if (!r->after_barrier) mark_time(r);
    return PUMICE_OK;
}

static void record_inputs(const pumice_tables *tables, recorder *r) {
    const pumice_place *places = r->recording->places;
    bool any = false;
    for (uint32_t i = 0; i < tables->parameters.count; i++) {
        const pumice_parameter *parameter = &tables->parameters.items[i];
        if (parameter->buffer == PUMICE_NONE || !parameter->is_input || !places[parameter->buffer].is_copied) continue;
        pumice_copy(r->device, r->commands, places[parameter->buffer].outside, places[parameter->buffer].inside);
        any = true;
    }
    for (uint32_t i = 0; i < tables->buffers.count; i++) {
        if (tables->buffers.items[i].kind != PUMICE_RANGE_TRAP) continue;
        r->device->vk.CmdFillBuffer(r->commands, places[i].inside.buffer, places[i].inside.offset,
                                    places[i].inside.nbytes, 0);
        any = true;
    }
    if (any) pumice_barrier(r->device, r->commands, PUMICE_BARRIER_ALL);
    r->after_barrier = true;
}

static void copy_out(recorder *r, uint32_t buffer) {
    const pumice_place *place = &r->recording->places[buffer];
    if (!place->is_copied) return;
    if (!r->after_barrier) pumice_barrier(r->device, r->commands, PUMICE_BARRIER_ALL);
    r->after_barrier = true;
    pumice_copy(r->device, r->commands, place->inside, place->outside);
}

static void record_outputs(const pumice_tables *tables, recorder *r) {
    r->after_barrier = false; /* one among the steps may not cover copies */
    for (uint32_t i = 0; i < tables->parameters.count; i++)
        if (tables->parameters.items[i].is_output) copy_out(r, tables->parameters.items[i].buffer);
    for (uint32_t i = 0; i < tables->buffers.count; i++)
        if (tables->buffers.items[i].kind == PUMICE_RANGE_TRAP) copy_out(r, i);
    if (r->recording->reads_back) pumice_barrier(r->device, r->commands, PUMICE_BARRIER_HOST);
}

/* With timestamps, there is one before the steps and one after each turn of a step other than a barrier. */
pumice_status pumice_record(pumice_program *program, pumice_recording *recording, uint32_t timestamp_count) {
    const pumice_tables *tables = program->tables;
    recorder r = {program->device, recording, PUMICE_BARRIER_COMPUTE, NULL, 0, 0, 0, 0, false};
    for (uint32_t i = 0; i < tables->steps.count; i++)
        if (tables->steps.items[i].kind == PUMICE_STEP_COPY) r.barrier_kind = PUMICE_BARRIER_ALL;
    PUMICE_TRY(pumice_describe(program, recording));
    PUMICE_TRY(start_submission(&r));
    if (timestamp_count) {
        PUMICE_STRUCT(VkQueryPoolCreateInfo, info, QUERY_POOL_CREATE_INFO);
        info.queryType = VK_QUERY_TYPE_TIMESTAMP;
        info.queryCount = timestamp_count;
        PUMICE_CREATE(r.device, QueryPool, info, recording->timestamps);
        r.device->vk.CmdResetQueryPool(r.commands, recording->timestamps, 0, timestamp_count);
    }
    record_inputs(tables, &r);
    mark_time(&r);
    PUMICE_TRY(pumice_walk(program, record_turn, &r));
    record_outputs(tables, &r);
    return pumice_end(r.device, r.commands);
}

/* Destroys a recording and all that follow it. */
void pumice_recordings_destroy(pumice_program *program, pumice_recording **first) {
    pumice_device *device = program->device;
    while (*first) {
        pumice_recording *recording = *first;
        *first = recording->next;
        pumice_drain(device);
        if (recording->submission_count)
            device->vk.FreeCommandBuffers(device->handle, device->command_pool, recording->submission_count,
                                          recording->submissions);
        device->vk.DestroyDescriptorPool(device->handle, recording->descriptor_pool, NULL);
        device->vk.DestroyQueryPool(device->handle, recording->timestamps, NULL);
        pumice_release(device, recording->key);
        pumice_release(device, recording->places);
        pumice_release(device, recording->sets);
        pumice_release(device, recording->submissions);
        pumice_release(device, recording);
    }
}
