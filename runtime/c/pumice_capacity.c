/* Recording once for a length that grows from call to call, as the used part of a cache does.
 *
 * When a call differs from an earlier one only in its sizes or Params, it is recorded for a capacity: larger numbers,
 * at which its buffers are laid out. Grids that vary are read from memory beside the uniforms, so any later call that
 * fits those buffers and grids replays the same commands.
 */
#include "pumice_program.h"

/* A number that has grown gets this much room, or as much again as it has, unless that takes too much memory. */
#define HEADROOM 8192
/* Device memory may double, plus this much. The spare part of host arrays is small, since every call copies it. */
#define SPARE_DEVICE_BYTES (UINT64_C(16) << 20)
#define SPARE_HOST_BYTES (UINT64_C(256) << 10)
/* After this many equal calls in a row, an exact recording takes over, as direct dispatches are a little faster. */
#define SETTLED_CALLS 64

bool pumice_is_indirect(const pumice_recording *recording, const pumice_step *step) {
    if (!recording->is_for_capacity || step->kind != PUMICE_STEP_DISPATCH) return false;
    for (int axis = 0; axis < 3; axis++)
        if (recording->program->entry.values.items[step->refs[axis]].op != PUMICE_OP_CONST) return true;
    return false;
}

uint64_t pumice_grid_offset(const pumice_recording *recording, const pumice_step *step) {
    return recording->grids_offset + PUMICE_GRID_BYTES * (uint64_t)(step - recording->program->entry.steps.items);
}

static bool are_equal(const pumice_recording *recording, const pumice_ref *refs, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (recording->program->values[refs[i]] != recording->values[refs[i]]) return false;
    return true;
}

static bool is_within(const pumice_recording *recording, pumice_ref ref) {
    return pumice_amount(recording->program->values, ref) <= pumice_amount(recording->values, ref);
}

static bool step_fits(const pumice_recording *recording, const pumice_step *step) {
    if (step->kind == PUMICE_STEP_COPY) return are_equal(recording, step->refs, 3);
    if (step->kind == PUMICE_STEP_REPEAT) return are_equal(recording, step->refs, 1);
    for (int i = 0; step->kind == PUMICE_STEP_DISPATCH && i < 4; i++)
        if (!is_within(recording, step->refs[i])) return false;
    return true;
}

/* The bytes that the runtime allocates for the stand-ins of one route, and with the device's for temporaries too. */
static double allocated(const pumice_program *program, const int64_t *values, pumice_route route) {
    const pumice_entry *entry = &program->entry;
    double total = 0;
    for (uint32_t i = 0; route == PUMICE_ROUTE_DEVICE_COPY && i < entry->arenas.count; i++)
        total += (double)pumice_amount(values, entry->arenas.items[i]);
    for (uint32_t i = 0; i < entry->parameters.count; i++)
        if (program->operands[i].route == route)
            total += (double)pumice_amount(values, entry->buffers.items[entry->parameters.items[i].buffer].nbytes);
    return total;
}

/* Whether a recording with the right key can run the call in hand. */
bool pumice_serves_call(const pumice_recording *recording) {
    const pumice_entry *entry = &recording->program->entry;
    if (!recording->is_for_capacity) return are_equal(recording, entry->structural.items, entry->structural.count);
    for (uint32_t i = 0; i < entry->buffers.count; i++)
        if (!is_within(recording, entry->buffers.items[i].nbytes)) return false;
    for (uint32_t i = 0; i < entry->images.count; i++)
        if (!are_equal(recording, entry->images.items[i].extent, entry->images.items[i].rank)) return false;
    for (uint32_t i = 0; i < entry->steps.count; i++)
        if (!step_fits(recording, &entry->steps.items[i])) return false;
    const pumice_program *program = recording->program;
    return allocated(program, recording->values, PUMICE_ROUTE_HOST_COPY) <=
           allocated(program, program->values, PUMICE_ROUTE_HOST_COPY) + (double)SPARE_HOST_BYTES;
}

/* Counts the call in hand, which the recording serves. Returns whether it is time for an exact one. */
bool pumice_has_settled(pumice_recording *recording) {
    const pumice_program *program = recording->program;
    if (!recording->is_for_capacity) return false;
    bool is_same = program->uploaded_for == recording &&
                   memcmp(program->uploaded, program->values, program->entry.values.count * sizeof(int64_t)) == 0;
    recording->repeats = is_same ? recording->repeats + 1 : 0;
    return recording->repeats == SETTLED_CALLS;
}

/* A size argument that changes the shape of an output asks for another result, and is no length that grows. */
static bool asks_for_other_shapes(const pumice_recording *earlier) {
    const pumice_entry *entry = &earlier->program->entry;
    bool has_other_size = false, has_other_shape = false;
    for (pumice_ref ref = 0; ref < entry->values.count; ref++) {
        const pumice_value *value = &entry->values.items[ref];
        if (value->op == PUMICE_OP_SIZE && entry->sizes.items[value->operands[0]].axis == PUMICE_NONE)
            has_other_size |= !are_equal(earlier, &ref, 1);
    }
    for (uint32_t i = 0; i < entry->parameters.count; i++) {
        const pumice_parameter *parameter = &entry->parameters.items[i];
        if (!parameter->is_input) has_other_shape |= !are_equal(earlier, parameter->shape, (uint32_t)parameter->rank);
    }
    return has_other_size && has_other_shape;
}

/* Sets the recording's values to cover both calls, with the headroom halved some number of times. */
static bool add_headroom(pumice_recording *recording, const pumice_recording *earlier, int halvings) {
    const pumice_entry *entry = &recording->program->entry;
    for (uint32_t i = 0; i < entry->values.count; i++) {
        const pumice_value *value = &entry->values.items[i];
        if (value->op != PUMICE_OP_SIZE && value->op != PUMICE_OP_PARAM) continue;
        int64_t now = recording->program->values[i], most = PUMICE_MAX_EXTENT, multiple = 1;
        if (value->op == PUMICE_OP_SIZE) {
            most = PUMICE_MIN(most, entry->sizes.items[value->operands[0]].max);
            multiple = entry->sizes.items[value->operands[0]].multiple_of;
        } else if (entry->parameters.items[value->operands[0]].dtype == PUMICE_F32) {
            most = 0; /* its bits are no count to add to */
        }
        recording->values[i] = PUMICE_MAX(now, earlier->values[i]);
        if (now <= earlier->values[i] || now < 0 || now >= most) continue;
        int64_t room = PUMICE_MIN(PUMICE_MAX(now, HEADROOM) >> halvings, most - now);
        recording->values[i] += room - room % multiple;
    }
    return pumice_derive(entry, recording->values);
}

static bool is_affordable(pumice_recording *recording) {
    const pumice_entry *entry = &recording->program->entry;
    uint64_t uniform_bytes;
    double needed = allocated(recording->program, recording->program->values, PUMICE_ROUTE_DEVICE_COPY);
    if (allocated(recording->program, recording->values, PUMICE_ROUTE_DEVICE_COPY) >
            2 * needed + (double)SPARE_DEVICE_BYTES ||
        pumice_check_limits(recording, &uniform_bytes))
        return false;
    for (const pumice_step *step = entry->steps.items; step < entry->steps.items + entry->steps.count; step++)
        if (pumice_is_indirect(recording, step) && !pumice_is_one_piece(recording, step)) return false;
    return true;
}

/* Makes a new recording one for a capacity, if the call in hand has grown from `earlier` in a way that allows it. */
void pumice_choose_capacity(pumice_recording *recording, const pumice_recording *earlier) {
    const pumice_program *program = recording->program;
    if (asks_for_other_shapes(earlier)) return;
    recording->is_for_capacity = true;
    for (int halvings = 0; HEADROOM >> halvings; halvings++)
        if (add_headroom(recording, earlier, halvings) && pumice_serves_call(recording) && is_affordable(recording))
            return;
    recording->is_for_capacity = false;
    memcpy(recording->values, program->values, program->entry.values.count * sizeof *program->values);
}
