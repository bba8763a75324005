/* Recording once for a length that grows from call to call, as the used part of a cache does.
 *
 * When a call differs from an earlier one only in its sizes or Params, it is recorded for a capacity: larger numbers,
 * at which its buffers and textures are laid out. So is the first call of an entry that keeps data, as a decode step
 * does. Grids that vary are read from memory beside the uniforms, so any later call that fits replays the commands.
 *
 * A copy or a loop that varies starts a section, which is submitted in a way that the call decides. The copy is
 * recorded in front of its section by each call. The loop is recorded as blocks of turns: 16 + 16 + 4 + 1 make 37.
 */
#include "pumice_program.h"

/* A number that has grown gets this much room, or as much again as it has, unless that takes too much memory. */
#define HEADROOM 8192
/* Device memory may double, plus this much. The spare part of host arrays is small, since every call copies it. */
#define SPARE_DEVICE_BYTES (UINT64_C(16) << 20)
#define SPARE_HOST_BYTES (UINT64_C(256) << 10)
/* After this many equal calls in a row, an exact recording takes over, as direct dispatches are a little faster. */
#define SETTLED_CALLS 64
/* An input's extent may as well be a prompt's as a cache's. It is guessed to be a length only with this much room. */
#define MOST_HALVINGS_OF_GUESS 3
#define MOST_HALVINGS 13
#define TEXEL_VALUES 4

typedef enum length_kind { GROWN_LENGTH, LIKELY_LENGTH, POSSIBLE_LENGTH, NO_LENGTH } length_kind;

static bool any_varies(const pumice_recording *recording, const pumice_ref *refs, uint32_t count) {
    for (uint32_t i = 0; recording->is_for_capacity && i < count; i++)
        if (recording->program->entry.values.items[refs[i]].op != PUMICE_OP_CONST) return true;
    return false;
}

bool pumice_is_indirect(const pumice_recording *recording, const pumice_step *step) {
    return step->kind == PUMICE_STEP_DISPATCH && any_varies(recording, step->refs, 3);
}

/* How many of a step's refs are the numbers of a copy or a loop. */
static uint32_t recorded_numbers(const pumice_step *step) {
    return step->kind == PUMICE_STEP_COPY ? 3 : step->kind == PUMICE_STEP_REPEAT ? 1 : 0;
}

bool pumice_starts_section(const pumice_recording *recording, const pumice_step *step, uint32_t depth) {
    return depth == 0 && any_varies(recording, step->refs, recorded_numbers(step));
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

static bool are_within(const pumice_recording *recording, const pumice_ref *refs, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (!is_within(recording, refs[i])) return false;
    return true;
}

/* A grid may be smaller at the capacity than in the call, as that of a kernel for sizes that aren't aligned is.
 * Submissions were cut without knowing such work, so all of it must fit in one. */
static bool steps_fit(const pumice_recording *recording) {
    const pumice_program *program = recording->program;
    const pumice_step *steps = program->entry.steps.items, *after_loop = steps;
    double unforeseen = 0;
    for (const pumice_step *step = steps; step < steps + program->entry.steps.count; step++) {
        bool is_in_loop = step < after_loop;
        if (!is_in_loop) after_loop = step + 1 + step->body_length;
        if (is_in_loop && !are_equal(recording, step->refs, recorded_numbers(step))) return false;
        if (step->kind != PUMICE_STEP_DISPATCH || are_within(recording, step->refs, 4)) continue;
        if (!pumice_is_indirect(recording, step)) return false;
        double invocations = (double)pumice_workgroup_weight(program, program->values, step);
        for (int axis = 0; axis < 3; axis++) {
            uint64_t count = pumice_amount(program->values, step->refs[axis]);
            if (count > program->device->properties.limits.maxComputeWorkGroupCount[axis]) return false;
            invocations *= (double)count;
        }
        unforeseen += invocations * (is_in_loop ? PUMICE_MAX_DISPATCHES : 1);
    }
    return unforeseen <= (double)program->budget && pumice_has_few_commands(program);
}

/* The bytes that the runtime allocates for the stand-ins of one route, and with the device's for everything else. */
static double allocated(const pumice_program *program, const int64_t *values, pumice_route route) {
    const pumice_entry *entry = &program->entry;
    double total = 0;
    for (uint32_t i = 0; route == PUMICE_ROUTE_DEVICE_COPY && i < entry->arenas.count; i++)
        total += (double)pumice_amount(values, entry->arenas.items[i]);
    for (uint32_t i = 0; route == PUMICE_ROUTE_DEVICE_COPY && i < entry->images.count; i++) {
        const pumice_image *image = &entry->images.items[i];
        VkExtent3D extent = pumice_image_extent(values, image);
        double texels = image->constant == PUMICE_NONE ? (double)extent.width * extent.height * extent.depth : 0;
        total += texels * TEXEL_VALUES * (double)pumice_dtype_bytes(image->dtype);
    }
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
        if (!are_within(recording, entry->images.items[i].extent, entry->images.items[i].rank)) return false;
    if (!steps_fit(recording)) return false;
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

static bool keeps_data(const pumice_program *program) {
    for (uint32_t i = 0; i < program->entry.parameters.count; i++)
        if (program->entry.parameters.items[i].is_input && program->entry.parameters.items[i].is_output) return true;
    return program->module->tables.states.count != 0;
}

/* For a first call: whether a size or a Param could be the length of a decode step. */
static length_kind guess_length(const pumice_program *program, pumice_ref ref) {
    const pumice_entry *entry = &program->entry;
    const pumice_value *value = &entry->values.items[ref];
    if (value->op == PUMICE_OP_PARAM || entry->sizes.items[value->operands[0]].axis == PUMICE_NONE)
        return LIKELY_LENGTH;
    if (entry->sizes.items[value->operands[0]].axis >= PUMICE_MAX_RANK) return NO_LENGTH;
    bool are_slices = true, is_updated = false;
    for (uint32_t i = 0; i < entry->parameters.count; i++) {
        const pumice_parameter *parameter = &entry->parameters.items[i];
        const pumice_array *array = &program->operands[i].view.array;
        for (int axis = 0; parameter->is_input && axis < parameter->rank; axis++) {
            if (parameter->shape[axis] != ref) continue;
            are_slices &= array->buffer && (array->buffer->nbytes - array->offset) / 2 >= program->operands[i].nbytes;
            is_updated |= parameter->is_output;
        }
    }
    return are_slices ? LIKELY_LENGTH : is_updated ? NO_LENGTH : POSSIBLE_LENGTH;
}

/* Sets the recording's values to cover this call and any earlier one, with the headroom halved some number of times. */
static bool add_headroom(pumice_recording *recording, const pumice_recording *earlier, length_kind kind, int halvings) {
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
        recording->values[i] = earlier ? PUMICE_MAX(now, earlier->values[i]) : now;
        bool is_length = earlier ? now > earlier->values[i] : guess_length(recording->program, i) == kind;
        if (!is_length || now < 0 || now >= most) continue;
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

/* A long texture is folded into a few wide rows, and such an image has no room for the lengths before that. */
static int halvings_for_textures(pumice_recording *recording, const pumice_recording *earlier, length_kind kind) {
    const pumice_entry *entry = &recording->program->entry;
    uint64_t most_rows = 0;
    for (int halvings = MOST_HALVINGS; entry->images.count && halvings >= 0; halvings--) {
        if (!add_headroom(recording, earlier, kind, halvings)) return halvings + 1;
        uint64_t rows = 0;
        for (uint32_t i = 0; i < entry->images.count; i++)
            rows += pumice_amount(recording->values, entry->images.items[i].extent[1]);
        if (rows < most_rows) return halvings + 1;
        most_rows = rows;
    }
    return 0;
}

static bool find_capacity(pumice_recording *recording, const pumice_recording *earlier, length_kind kind) {
    const pumice_entry *entry = &recording->program->entry;
    int most = kind == POSSIBLE_LENGTH ? MOST_HALVINGS_OF_GUESS : MOST_HALVINGS;
    for (int halvings = halvings_for_textures(recording, earlier, kind); halvings <= most; halvings++) {
        if (!add_headroom(recording, earlier, kind, halvings)) continue;
        if (!earlier && are_equal(recording, entry->structural.items, entry->structural.count)) return false;
        if (pumice_serves_call(recording) && is_affordable(recording)) return true;
    }
    return false;
}

/* Makes a new recording one for a capacity, if the call in hand allows it. `earlier` is NULL for a first call. */
void pumice_choose_capacity(pumice_recording *recording, const pumice_recording *earlier) {
    const pumice_program *program = recording->program;
    if (!earlier && !keeps_data(program)) return;
    recording->is_for_capacity = true;
    if (earlier ? find_capacity(recording, earlier, GROWN_LENGTH)
                : find_capacity(recording, NULL, LIKELY_LENGTH) || find_capacity(recording, NULL, POSSIBLE_LENGTH))
        return;
    recording->is_for_capacity = false;
    memcpy(recording->values, program->values, program->entry.values.count * sizeof *program->values);
}
