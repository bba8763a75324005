/* A program at a recording's sizes: the turns of its steps in order, their limits and their uniforms. */
#include "pumice_program.h"

#define MAX_COMMANDS (1 << 22)
#define MAX_UPDATE_BYTES 65536 /* of one vkCmdUpdateBuffer */

typedef struct walker {
    pumice_recording *recording;
    pumice_visitor visit;
    void *context;
    pumice_turn turn;
} walker;

static uint64_t uniform_slot_bytes(const pumice_program *program, const pumice_step *step) {
    uint64_t words = step->kind == PUMICE_STEP_DISPATCH ? program->entry.kernels.items[step->kernel].uniform_words : 0;
    uint64_t alignment = PUMICE_MAX(program->device->properties.limits.minUniformBufferOffsetAlignment, 1);
    return words ? pumice_round_up(pumice_bound_bytes(4 * words), alignment) : 0;
}

static bool has_empty_grid(const int64_t *values, const pumice_step *step) {
    return step->kind == PUMICE_STEP_DISPATCH &&
           (values[step->refs[0]] <= 0 || values[step->refs[1]] <= 0 || values[step->refs[2]] <= 0);
}

static pumice_status visit(walker *state, const pumice_step *step, uint32_t depth) {
    state->turn.step = step;
    state->turn.depth = depth;
    PUMICE_TRY(state->visit(state->recording, &state->turn, state->context));
    state->turn.uniform_offset += (uint32_t)uniform_slot_bytes(state->recording->program, step);
    return PUMICE_OK;
}

static pumice_status walk(walker *state, const pumice_step *steps, uint32_t count, uint32_t depth);

static pumice_status walk_turns(walker *state, const pumice_step *loop, uint64_t turns, uint32_t depth) {
    for (uint32_t turn = 0; turn < turns; turn++) {
        state->turn.counters[depth] = turn;
        PUMICE_TRY(walk(state, loop + 1, loop->body_length, depth + 1));
    }
    return PUMICE_OK;
}

static pumice_status walk_blocks(walker *state, const pumice_step *loop) {
    for (state->turn.block_turns = PUMICE_LONGEST_BLOCK; state->turn.block_turns; state->turn.block_turns /= 2) {
        PUMICE_TRY(visit(state, loop, 0));
        PUMICE_TRY(walk_turns(state, loop, state->turn.block_turns, 0));
    }
    return visit(state, loop, 0);
}

static pumice_status walk(walker *state, const pumice_step *steps, uint32_t count, uint32_t depth) {
    const pumice_recording *recording = state->recording;
    for (const pumice_step *step = steps; step < steps + count; step += 1 + step->body_length) {
        if (step->kind != PUMICE_STEP_REPEAT) {
            if (pumice_is_indirect(recording, step) || !has_empty_grid(recording->values, step))
                PUMICE_TRY(visit(state, step, depth));
        } else if (pumice_starts_section(recording, step, depth)) {
            PUMICE_TRY(walk_blocks(state, step));
        } else {
            PUMICE_TRY(walk_turns(state, step, pumice_amount(recording->values, step->refs[0]), depth));
        }
    }
    return PUMICE_OK;
}

/* Only for sizes that passed pumice_check_limits. */
pumice_status pumice_walk(pumice_recording *recording, pumice_visitor visitor, void *context) {
    walker state = {recording, visitor, context, {NULL, 0, 0, 0, {0}}};
    return walk(&state, recording->program->entry.steps.items, recording->program->entry.steps.count, 0);
}

/* Stops counting just past the limit, so that it can't overflow. */
static uint64_t count_commands(const int64_t *values, const pumice_step *steps, uint32_t count) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < count; i += 1 + steps[i].body_length) {
        uint64_t turns = steps[i].kind == PUMICE_STEP_REPEAT ? pumice_amount(values, steps[i].refs[0]) : 1;
        uint64_t body = count_commands(values, steps + i + 1, steps[i].body_length);
        total += PUMICE_MIN(turns, MAX_COMMANDS + 1) * PUMICE_MAX(body, 1);
        total = PUMICE_MIN(total, MAX_COMMANDS + 1);
    }
    return total;
}

/* Whether the call in hand is within the limit on steps. */
bool pumice_has_few_commands(const pumice_program *program) {
    return count_commands(program->values, program->entry.steps.items, program->entry.steps.count) <= MAX_COMMANDS;
}

static pumice_status refuse(const pumice_program *program, uint64_t amount, const char *unit, const char *name,
                            uint64_t limit) {
    return pumice_fail(PUMICE_ERROR_ARGUMENT,
                       "At these sizes '%s' is too large for %s: it needs %" PRIu64
                       " %s for '%s'; the limit is %" PRIu64 ". Process the data in smaller parts.",
                       program->entry.name, program->device->properties.deviceName, amount, unit, name, limit);
}

static pumice_status check_turn(pumice_recording *recording, const pumice_turn *turn, void *uniform_bytes) {
    const pumice_program *program = recording->program;
    const int64_t *values = recording->values;
    const pumice_step *step = turn->step;
    if (step->kind != PUMICE_STEP_DISPATCH) return PUMICE_OK;
    *(uint64_t *)uniform_bytes += uniform_slot_bytes(program, step);
    for (int axis = 0; axis < 3; axis++) {
        uint64_t count = pumice_amount(values, step->refs[axis]), limit = UINT32_MAX;
        if (!program->entry.kernels.items[step->kernel].offset_grid)
            limit = program->device->properties.limits.maxComputeWorkGroupCount[axis];
        if (count > limit) return refuse(program, count, "workgroups along one axis", step->name, limit);
    }
    return PUMICE_OK;
}

pumice_status pumice_check_limits(pumice_recording *recording, uint64_t *uniform_bytes) {
    const pumice_program *program = recording->program;
    const int64_t *values = recording->values;
    const pumice_entry *entry = &program->entry;
    const uint64_t *limits = program->device->limits;
    for (uint32_t i = 0; i < entry->buffers.count; i++) {
        const pumice_range *buffer = &entry->buffers.items[i];
        uint64_t nbytes = pumice_amount(values, buffer->nbytes);
        if (buffer->is_bound && pumice_bound_bytes(nbytes) > limits[PUMICE_NEED_BUFFER_BYTES])
            return refuse(program, nbytes, "bytes", buffer->name, limits[PUMICE_NEED_BUFFER_BYTES]);
    }
    for (uint32_t i = 0; i < entry->images.count; i++) {
        const pumice_image *image = &entry->images.items[i];
        uint64_t limit = limits[image->rank == 3 ? PUMICE_NEED_IMAGE_3D : PUMICE_NEED_IMAGE_2D];
        for (uint32_t axis = 0; axis < image->rank; axis++)
            if (pumice_amount(values, image->extent[axis]) > limit)
                return refuse(program, pumice_amount(values, image->extent[axis]), "texels a side", image->name, limit);
    }
    uint64_t commands = count_commands(values, entry->steps.items, entry->steps.count);
    if (commands > MAX_COMMANDS)
        return refuse(program, commands, "or more steps in one run", entry->name, MAX_COMMANDS);
    *uniform_bytes = 0;
    PUMICE_TRY(pumice_walk(recording, check_turn, uniform_bytes));
    return *uniform_bytes > UINT32_MAX ? refuse(program, *uniform_bytes, "bytes of uniforms", entry->name, UINT32_MAX)
                                       : PUMICE_OK;
}

static uint32_t uniform_word(const pumice_program *program, const pumice_turn *turn, pumice_uniform source,
                             uint32_t first_turn) {
    if (source.kind == PUMICE_UNIFORM_VALUE) return (uint32_t)program->values[source.index];
    if (source.kind == PUMICE_UNIFORM_COUNTER)
        return turn->counters[source.index] + (turn->block_turns && source.index == 0 ? first_turn : 0);
    const pumice_entry *entry = &program->entry;
    uint64_t bits = (uint64_t)program->values[entry->values.count + source.index];
    bits &= UINT64_MAX >> (64 - 8 * pumice_dtype_bytes(entry->parameters.items[source.index].dtype));
    return (uint32_t)(source.kind == PUMICE_UNIFORM_PARAM_HIGH ? bits >> 32 : bits);
}

static pumice_status fill_slot(pumice_recording *recording, const pumice_turn *turn, void *first_turn) {
    const pumice_program *program = recording->program;
    const pumice_step *step = turn->step;
    for (uint32_t i = 0; i < step->uniform_count; i++)
        recording->words[turn->uniform_offset / 4 + i] =
            uniform_word(program, turn, step->uniforms[i], *(uint32_t *)first_turn);
    if (!pumice_is_indirect(recording, step)) return PUMICE_OK;
    uint32_t *grid = recording->words + pumice_grid_offset(recording, step) / 4;
    for (int axis = 0; axis < 3; axis++) grid[axis] = (uint32_t)pumice_amount(program->values, step->refs[axis]);
    return PUMICE_OK;
}

/* Records an update to the uniforms of the call in hand. It carries its data, so calls still in flight keep theirs.
 * The counter of each block starts at `first_turn`. */
void pumice_write_uniforms(pumice_recording *recording, VkCommandBuffer commands, uint32_t first_turn) {
    pumice_device *device = recording->program->device;
    pumice_span uniforms = recording->uniforms;
    pumice_walk(recording, fill_slot, &first_turn);
    for (uint64_t start = 0; start < uniforms.nbytes; start += MAX_UPDATE_BYTES)
        device->vk.CmdUpdateBuffer(commands, uniforms.buffer, uniforms.offset + start,
                                   PUMICE_MIN(uniforms.nbytes - start, MAX_UPDATE_BYTES), recording->words + start / 4);
    if (recording->is_for_capacity) pumice_barrier(device, commands, PUMICE_BARRIER_GRIDS);
}
