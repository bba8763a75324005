/* How kernels reach each array of a call, and the copies to and from its stand-in if it needs one.
 *
 * Kernels use a device array where it lies if they can. A stand-in is needed for host memory, an image, strides that
 * the pipeline doesn't declare, a misaligned array, and one of two that overlap while either is written. Copies on the
 * device are recorded anew for each call, so a recording doesn't depend on the arrays that they copy.
 */
#include "pumice_program.h"

#define MAX_DEVICE_SEGMENTS 65536
#define REGIONS_PER_COMMAND 256

/* Steps through the longest pieces of an array that are contiguous both where it lies and in its stand-in. */
typedef struct segments {
    const pumice_operand *operand;
    int axes[PUMICE_MAX_RANK]; /* from the least stride to the greatest; those from `first` on are stepped along */
    int first, count;
    int64_t index[PUMICE_MAX_RANK];
    uint64_t left, nbytes;
    uint64_t outside, inside; /* the byte offsets of this piece */
} segments;

static segments first_segment(const pumice_operand *operand, bool inwards) {
    const pumice_array *array = &operand->view.array;
    uint64_t total = pumice_array_nbytes(array), length = 1;
    segments each = {operand, {0}, 0, 0, {0}, total != 0, pumice_extent_bytes(array, operand->strides), 0, 0};
    bool has_same_strides = true;
    for (int axis = 0; axis < array->rank; axis++) {
        if (array->shape[axis] == 1) continue;
        has_same_strides &= operand->strides[axis] == operand->view.strides[axis];
        int *place = each.axes + each.count++;
        for (; place > each.axes && operand->strides[place[-1]] > operand->strides[axis]; place--) place[0] = place[-1];
        *place = axis;
    }
    /* Gaps may be read, though not written, so an input with the same strides on both sides is one piece. */
    if (!total || (inwards && has_same_strides)) return each;
    for (; each.first < each.count; each.first++) {
        int axis = each.axes[each.first];
        if ((uint64_t)operand->strides[axis] != length || (uint64_t)operand->view.strides[axis] != length) break;
        length *= (uint64_t)array->shape[axis];
    }
    each.nbytes = length * pumice_dtype_bytes(array->dtype);
    each.left = total / each.nbytes;
    return each;
}

static void next_segment(segments *each) {
    const pumice_operand *operand = each->operand;
    uint64_t item_bytes = pumice_dtype_bytes(operand->view.array.dtype);
    each->left--;
    for (int i = each->first; i < each->count; i++) {
        int axis = each->axes[i];
        bool wraps = ++each->index[axis] == operand->view.array.shape[axis];
        uint64_t steps = wraps ? 1 - (uint64_t)each->index[axis] : 1; /* negative, modulo 2 ** 64, if it wraps */
        each->outside += steps * (uint64_t)operand->view.strides[axis] * item_bytes;
        each->inside += steps * (uint64_t)operand->strides[axis] * item_bytes;
        if (!wraps) return;
        each->index[axis] = 0;
    }
}

/* Where the range that kernels see of an array in place starts in its buffer. */
uint64_t pumice_bound_offset(const pumice_operand *operand) {
    return operand->view.array.offset - (uint64_t)operand->lead * pumice_dtype_bytes(operand->view.array.dtype);
}

static uint64_t binding_alignment(const pumice_device *device) {
    return PUMICE_MAX(device->properties.limits.minStorageBufferOffsetAlignment, PUMICE_CHUNK_BYTES);
}

/* Whether the ranges that kernels would see of two arrays meet, though their elements may not. */
static bool ranges_meet(const pumice_device *device, const pumice_view *a, const pumice_view *b) {
    if (!b->array.buffer || a->array.buffer->block.span.buffer != b->array.buffer->block.span.buffer) return false;
    uint64_t a_bytes = pumice_extent_bytes(&a->array, a->strides), b_bytes = pumice_extent_bytes(&b->array, b->strides);
    uint64_t start = PUMICE_MAX(a->array.offset, b->array.offset);
    return a_bytes && b_bytes &&
           start - start % binding_alignment(device) < PUMICE_MIN(a->array.offset + a_bytes, b->array.offset + b_bytes);
}

/* Of two arrays whose ranges meet, whether this is the one that needs a stand-in. */
static bool gives_way(const pumice_program *program, uint32_t position, uint32_t other) {
    const pumice_parameter *parameters = program->entry.parameters.items;
    if (!parameters[position].is_output && !parameters[other].is_output) return false;
    /* Two outputs share no element. A copy only spares the validation layers' warning, so it is made if it is cheap. */
    if (parameters[position].is_output && parameters[other].is_output)
        return position > other && first_segment(&program->operands[position], false).left <= MAX_DEVICE_SEGMENTS;
    /* An output with gaps takes many pieces to copy, and of one that is updated a call may write very little. */
    uint32_t written = parameters[position].is_output ? position : other;
    bool copies_input = parameters[written].is_input || pumice_declared_strides(&program->entry, written);
    return copies_input == (written == other);
}

static bool is_usable_in_place(const pumice_program *program, uint32_t position, uint64_t lead_bytes) {
    const pumice_operand *operand = &program->operands[position];
    const pumice_array *array = &operand->view.array;
    bool is_declared = pumice_declared_strides(&program->entry, position) != NULL;
    if (is_declared ? lead_bytes % pumice_dtype_bytes(array->dtype) != 0
                    : lead_bytes || first_segment(operand, false).left > 1)
        return false;
    uint64_t touched = pumice_bound_bytes(lead_bytes + operand->nbytes);
    if (array->offset - lead_bytes + touched > array->buffer->block.span.nbytes) return false;
    /* Kernels write a dense array in whole chunks, so the last one must hold nothing else of the caller's. */
    if (program->entry.parameters.items[position].is_output && !is_declared && touched > operand->nbytes &&
        array->offset + operand->nbytes < array->buffer->nbytes)
        return false;
    for (uint32_t i = 0; i < program->entry.parameters.count; i++)
        if (i != position && ranges_meet(program->device, &operand->view, &program->operands[i].view) &&
            gives_way(program, position, i))
            return false;
    return true;
}

/* Every array of the call must have been checked. */
pumice_status pumice_choose_route(pumice_program *program, uint32_t position) {
    const pumice_parameter *parameter = &program->entry.parameters.items[position];
    pumice_operand *operand = &program->operands[position];
    const pumice_array *array = &operand->view.array;
    if (pumice_declared_strides(&program->entry, position))
        memcpy(operand->strides, operand->view.strides, sizeof operand->strides);
    else
        pumice_dense_strides(array, operand->strides);
    operand->nbytes = pumice_extent_bytes(array, operand->strides);
    operand->route = array->buffer || operand->view.image ? PUMICE_ROUTE_DEVICE_COPY : PUMICE_ROUTE_HOST_COPY;
    if (!array->buffer) return PUMICE_OK;

    uint64_t lead_bytes = array->offset % binding_alignment(program->device);
    if (is_usable_in_place(program, position, lead_bytes)) {
        operand->route = PUMICE_ROUTE_IN_PLACE;
        operand->lead = (int64_t)(lead_bytes / pumice_dtype_bytes(array->dtype));
        operand->nbytes += lead_bytes;
        return PUMICE_OK;
    }
    uint64_t pieces = first_segment(operand, !parameter->is_output).left;
    if (pieces <= MAX_DEVICE_SEGMENTS) return PUMICE_OK;
    return PUMICE_REFUSE("%s can't be used where it lies, and a copy would take %" PRIu64
                         " pieces; the limit is %d. %s",
                         parameter->subject, pieces, MAX_DEVICE_SEGMENTS,
                         pumice_declared_strides(&program->entry, position)
                             ? "Align it to its elements, and give its buffer a multiple of 16 bytes."
                             : "Declare its strides in the pipeline, or pass a dense array.");
}

static bool is_copied(const pumice_program *program, uint32_t position, pumice_route route, bool inwards) {
    const pumice_parameter *parameter = &program->entry.parameters.items[position];
    return program->operands[position].route == route && (inwards ? parameter->is_input : parameter->is_output);
}

bool pumice_has_device_copies(const pumice_program *program, bool inwards) {
    for (uint32_t i = 0; i < program->entry.parameters.count; i++)
        if (is_copied(program, i, PUMICE_ROUTE_DEVICE_COPY, inwards)) return true;
    return false;
}

/* Copies the host's inputs in, or its outputs out. */
void pumice_copy_on_host(const pumice_recording *recording, bool inwards) {
    const pumice_program *program = recording->program;
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        if (!is_copied(program, i, PUMICE_ROUTE_HOST_COPY, inwards)) continue;
        unsigned char *given = (unsigned char *)program->operands[i].view.array.host;
        unsigned char *mapped = recording->places[program->entry.parameters.items[i].buffer].outside.host;
        for (segments each = first_segment(&program->operands[i], inwards); each.left; next_segment(&each)) {
            if (inwards)
                memcpy(mapped + each.inside, given + each.outside, (size_t)each.nbytes);
            else
                memcpy(given + each.outside, mapped + each.inside, (size_t)each.nbytes);
        }
    }
}

static void copy_segments(pumice_device *device, VkCommandBuffer commands, const pumice_operand *operand,
                          pumice_span stand_in, bool inwards) {
    pumice_span given = pumice_part(operand->view.array.buffer->block.span, operand->view.array.offset, 0);
    VkBufferCopy regions[REGIONS_PER_COMMAND];
    uint32_t count = 0;
    for (segments each = first_segment(operand, inwards); each.left; next_segment(&each)) {
        uint64_t outside = given.offset + each.outside, inside = stand_in.offset + each.inside;
        VkBufferCopy region = {inwards ? outside : inside, inwards ? inside : outside, each.nbytes};
        regions[count++] = region;
        if (count < REGIONS_PER_COMMAND && each.left > 1) continue;
        device->vk.CmdCopyBuffer(commands, inwards ? given.buffer : stand_in.buffer,
                                 inwards ? stand_in.buffer : given.buffer, count, regions);
        count = 0;
    }
}

/* The layout of an argument's image when its turn comes, since the call may have used that image already. */
static VkImageLayout current_layout(const pumice_program *program, uint32_t position, bool inwards) {
    const pumice_vulkan_image *image = program->operands[position].view.image;
    VkImageLayout layout = image->layout;
    uint32_t count = program->entry.parameters.count;
    for (uint32_t turn = 0; turn < (inwards ? position : count + position); turn++) {
        const pumice_vulkan_image *other = program->operands[turn % count].view.image;
        if (is_copied(program, turn % count, PUMICE_ROUTE_DEVICE_COPY, turn < count) && other &&
            pumice_is_same_image(image, other))
            layout = pumice_final_layout(other);
    }
    return layout;
}

/* Records the copies of the device's inputs to their stand-ins, or of its outputs from theirs. */
void pumice_copy_on_device(const pumice_recording *recording, VkCommandBuffer commands, bool inwards) {
    const pumice_program *program = recording->program;
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        if (!is_copied(program, i, PUMICE_ROUTE_DEVICE_COPY, inwards)) continue;
        const pumice_operand *operand = &program->operands[i];
        pumice_span stand_in = recording->places[program->entry.parameters.items[i].buffer].inside;
        if (operand->view.image)
            pumice_copy_image(program->device, commands, operand->view.image, current_layout(program, i, inwards),
                              stand_in, inwards);
        else
            copy_segments(program->device, commands, operand, stand_in, inwards);
    }
}
