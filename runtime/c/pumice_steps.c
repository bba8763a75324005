/* A program at one call's sizes: the turns of its steps in order, their limits and their uniforms. */
#include "pumice_program.h"

#define MAX_COMMANDS (1 << 22)
#define MAX_UPDATE_BYTES 65536 /* of one vkCmdUpdateBuffer */

typedef struct walker {
    pumice_program *program;
    pumice_visitor visit;
    void *context;
    pumice_turn turn;
} walker;

static uint64_t uniform_slot_bytes(const pumice_program *program, const pumice_step *step) {
    uint64_t words =
        step->kind == PUMICE_STEP_DISPATCH ? program->tables->kernels.items[step->kernel].uniform_words : 0;
    uint64_t alignment = PUMICE_MAX(program->device->properties.limits.minUniformBufferOffsetAlignment, 1);
    return words ? pumice_round_up(pumice_bound_bytes(4 * words), alignment) : 0;
}

static bool has_empty_grid(const pumice_program *program, const pumice_step *step) {
    const int64_t *values = program->values;
    return step->kind == PUMICE_STEP_DISPATCH &&
           (values[step->refs[0]] <= 0 || values[step->refs[1]] <= 0 || values[step->refs[2]] <= 0);
}

static pumice_status walk(walker *state, const pumice_step *steps, uint32_t count, uint32_t depth) {
    for (uint32_t i = 0; i < count; i += 1 + steps[i].body_length) {
        const pumice_step *step = &steps[i];
        if (step->kind == PUMICE_STEP_REPEAT) {
            for (uint32_t turn = 0; turn < pumice_amount(state->program, step->refs[0]); turn++) {
                state->turn.counters[depth] = turn;
                PUMICE_TRY(walk(state, step + 1, step->body_length, depth + 1));
            }
        } else if (!has_empty_grid(state->program, step)) {
            state->turn.step = step;
            PUMICE_TRY(state->visit(state->program, &state->turn, state->context));
            state->turn.uniform_offset += (uint32_t)uniform_slot_bytes(state->program, step);
        }
    }
    return PUMICE_OK;
}

/* Only for sizes that passed pumice_check_limits. */
pumice_status pumice_walk(pumice_program *program, pumice_visitor visit, void *context) {
    walker state = {program, visit, context, {NULL, 0, {0}}};
    return walk(&state, program->tables->steps.items, program->tables->steps.count, 0);
}

/* Stops counting just past the limit, so that it can't overflow. */
static uint64_t count_commands(const pumice_program *program, const pumice_step *steps, uint32_t count) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < count; i += 1 + steps[i].body_length) {
        uint64_t turns = steps[i].kind == PUMICE_STEP_REPEAT ? pumice_amount(program, steps[i].refs[0]) : 1;
        uint64_t body = count_commands(program, steps + i + 1, steps[i].body_length);
        total += PUMICE_MIN(turns, MAX_COMMANDS + 1) * PUMICE_MAX(body, 1);
        total = PUMICE_MIN(total, MAX_COMMANDS + 1);
    }
    return total;
}

static pumice_status refuse(const pumice_program *program, uint64_t amount, const char *unit, const char *name,
                            uint64_t limit) {
    return pumice_fail(PUMICE_ERROR_ARGUMENT,
                       "At these sizes '%s' is too large for %s: it needs %" PRIu64
                       " %s for '%s'; the limit is %" PRIu64 ". Process the data in smaller parts.",
                       program->tables->name, program->device->properties.deviceName, amount, unit, name, limit);
}

static pumice_status check_turn(pumice_program *program, const pumice_turn *turn, void *uniform_bytes) {
    const pumice_step *step = turn->step;
    if (step->kind != PUMICE_STEP_DISPATCH) return PUMICE_OK;
    *(uint64_t *)uniform_bytes += uniform_slot_bytes(program, step);
    for (int axis = 0; axis < 3; axis++) {
        uint64_t count = pumice_amount(program, step->refs[axis]), limit = UINT32_MAX;
        if (!program->tables->kernels.items[step->kernel].offset_grid)
            limit = program->device->properties.limits.maxComputeWorkGroupCount[axis];
        if (count > limit) return refuse(program, count, "workgroups along one axis", step->name, limit);
    }
    return PUMICE_OK;
}

pumice_status pumice_check_limits(pumice_program *program, uint64_t *uniform_bytes) {
    const pumice_tables *tables = program->tables;
    const uint64_t *limits = program->device->limits;
    for (uint32_t i = 0; i < tables->buffers.count; i++) {
        const pumice_range *buffer = &tables->buffers.items[i];
        uint64_t nbytes = pumice_amount(program, buffer->nbytes);
        if (buffer->is_bound && pumice_bound_bytes(nbytes) > limits[PUMICE_NEED_BUFFER_BYTES])
            return refuse(program, nbytes, "bytes", buffer->name, limits[PUMICE_NEED_BUFFER_BYTES]);
    }
    for (uint32_t i = 0; i < tables->images.count; i++) {
        const pumice_image *image = &tables->images.items[i];
        uint64_t limit = limits[image->rank == 3 ? PUMICE_NEED_IMAGE_3D : PUMICE_NEED_IMAGE_2D];
        for (uint32_t axis = 0; axis < image->rank; axis++)
            if (pumice_amount(program, image->extent[axis]) > limit)
                return refuse(program, pumice_amount(program, image->extent[axis]), "texels a side", image->name,
                              limit);
    }
    uint64_t commands = count_commands(program, tables->steps.items, tables->steps.count);
    if (commands > MAX_COMMANDS)
        return refuse(program, commands, "or more steps in one run", tables->name, MAX_COMMANDS);
    *uniform_bytes = 0;
    PUMICE_TRY(pumice_walk(program, check_turn, uniform_bytes));
    return *uniform_bytes > UINT32_MAX ? refuse(program, *uniform_bytes, "bytes of uniforms", tables->name, UINT32_MAX)
                                       : PUMICE_OK;
}

static uint32_t uniform_word(const pumice_program *program, const pumice_turn *turn, pumice_uniform source) {
    if (source.kind == PUMICE_UNIFORM_VALUE) return (uint32_t)program->values[source.index];
    if (source.kind == PUMICE_UNIFORM_COUNTER) return turn->counters[source.index];
    const pumice_tables *tables = program->tables;
    uint64_t bits = (uint64_t)program->values[tables->values.count + source.index];
    bits &= UINT64_MAX >> (64 - 8 * pumice_dtype_bytes(tables->parameters.items[source.index].dtype));
    return (uint32_t)(source.kind == PUMICE_UNIFORM_PARAM_HIGH ? bits >> 32 : bits);
}

static pumice_status fill_slot(pumice_program *program, const pumice_turn *turn, void *words) {
    for (uint32_t i = 0; i < turn->step->uniform_count; i++)
        ((uint32_t *)words)[turn->uniform_offset / 4 + i] = uniform_word(program, turn, turn->step->uniforms[i]);
    return PUMICE_OK;
}

/* Records an update that carries its data with it, so earlier calls still in flight keep theirs. */
pumice_status pumice_write_uniforms(pumice_program *program, pumice_span uniforms, VkCommandBuffer commands) {
    pumice_device *device = program->device;
    uint32_t *words;
    PUMICE_NEW(device, words, uint32_t, uniforms.nbytes / 4);
    pumice_walk(program, fill_slot, words);
    for (uint64_t start = 0; start < uniforms.nbytes; start += MAX_UPDATE_BYTES)
        device->vk.CmdUpdateBuffer(commands, uniforms.buffer, uniforms.offset + start,
                                   PUMICE_MIN(uniforms.nbytes - start, MAX_UPDATE_BYTES), words + start / 4);
    pumice_release(device, words);
    return PUMICE_OK;
}
