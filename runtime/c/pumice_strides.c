/* The strides that kernels see of arrays that are declared with them.
 *
 * An array on the device brings its own, which must fit the declaration. One in host memory is copied anyway, so its
 * stand-in gets strides that do.
 */
#include "pumice_program.h"

const pumice_ref *pumice_declared_strides(const pumice_entry *entry, uint32_t parameter) {
    return entry->strides.count ? entry->strides.items[parameter] : NULL;
}

void pumice_forget_strides(pumice_program *program) {
    for (uint32_t i = 0; i < program->entry.sizes.count; i++) program->stride_sizes[i] = -1;
}

/* The size that an array's stride on this axis is declared as, if only strides give that size. Else PUMICE_NONE. */
static uint32_t stride_size(const pumice_program *program, uint32_t parameter, int axis) {
    const pumice_entry *entry = &program->entry;
    const pumice_ref *declared = pumice_declared_strides(entry, parameter);
    if (!declared || axis >= entry->parameters.items[parameter].rank) return PUMICE_NONE;
    const pumice_value *value = &entry->values.items[declared[axis]];
    if (value->op != PUMICE_OP_SIZE) return PUMICE_NONE;
    uint32_t source = entry->sizes.items[value->operands[0]].axis;
    return source >= PUMICE_STRIDE_OF(0) && source < PUMICE_OFFSET_OF ? (uint32_t)value->operands[0] : PUMICE_NONE;
}

/* A stride that steps past all of an array's axes whose strides are known. The others still count as zero. */
static int64_t stride_past_known(const pumice_program *program, uint32_t parameter) {
    const pumice_array *array = &program->operands[parameter].view.array;
    const pumice_ref *declared = pumice_declared_strides(&program->entry, parameter);
    uint64_t most = (uint64_t)PUMICE_MAX_EXTENT, stride = 1;
    for (int axis = 0; axis < array->rank; axis++) {
        uint64_t known = PUMICE_MIN(pumice_amount(program->values, declared[axis]), most);
        stride = PUMICE_MAX(stride, PUMICE_MIN(known * (uint64_t)array->shape[axis], most));
    }
    return (int64_t)stride;
}

static void choose_stride(pumice_program *program, uint32_t size) {
    pumice_evaluate(program);
    int64_t stride = 1;
    for (uint32_t i = 0; i < program->entry.parameters.count; i++)
        for (int axis = 0; axis < PUMICE_MAX_RANK; axis++)
            if (stride_size(program, i, axis) == size) stride = PUMICE_MAX(stride, stride_past_known(program, i));
    uint64_t multiple = (uint64_t)program->entry.sizes.items[size].multiple_of;
    program->stride_sizes[size] = (int64_t)pumice_round_up((uint64_t)stride, multiple);
}

/* Gives a number to each size that is a stride: a device array's own, or else one that packs the stand-ins. */
void pumice_choose_strides(pumice_program *program) {
    uint32_t count = program->entry.parameters.count;
    for (uint32_t i = 0; i < count; i++) {
        const pumice_view *view = &program->operands[i].view;
        if (program->operands[i].route == PUMICE_ROUTE_HOST_COPY || !pumice_array_nbytes(&view->array)) continue;
        for (int axis = 0; axis < view->array.rank; axis++) {
            uint32_t size = stride_size(program, i, axis);
            if (size != PUMICE_NONE && view->array.shape[axis] > 1 && program->stride_sizes[size] < 0)
                program->stride_sizes[size] = view->strides[axis];
        }
    }
    for (int axis = PUMICE_MAX_RANK; axis--;) /* the last axis gets the least stride */
        for (uint32_t i = 0; i < count; i++) {
            uint32_t size = stride_size(program, i, axis);
            if (size != PUMICE_NONE && program->stride_sizes[size] < 0) choose_stride(program, size);
        }
}

/* Checks an array against its declared strides, once the values are evaluated, and lays out a host array's stand-in. */
pumice_status pumice_apply_strides(pumice_program *program, uint32_t parameter) {
    const pumice_ref *declared = pumice_declared_strides(&program->entry, parameter);
    pumice_operand *operand = &program->operands[parameter];
    if (!declared || !pumice_array_nbytes(&operand->view.array)) return PUMICE_OK;
    pumice_view seen = operand->view;
    bool all_match = true, is_host = operand->route == PUMICE_ROUTE_HOST_COPY;
    for (int axis = 0; axis < seen.array.rank; axis++) {
        seen.strides[axis] = program->values[declared[axis]];
        all_match &= seen.array.shape[axis] == 1 || seen.strides[axis] == operand->view.strides[axis];
    }
    uint64_t nbytes = pumice_extent_bytes(&seen.array, seen.strides);
    const char *problem = NULL;
    if (!is_host && !all_match)
        problem = ". Pass a view with those, or declare the others.";
    else if (nbytes / pumice_dtype_bytes(seen.array.dtype) > (uint64_t)PUMICE_MAX_EXTENT)
        problem = ", which are negative or reach further than 32-bit indices do. Process the data in smaller parts.";
    else if (is_host && pumice_overlaps_itself(&seen))
        problem = ", at which its elements would overlap. Pass a smaller array.";
    if (problem) {
        pumice_refuse_strides(program->entry.parameters.items[parameter].subject, &operand->view);
        pumice_append(", and is declared with strides ");
        pumice_append_tuple(seen.strides, seen.array.rank);
        pumice_append("%s", problem);
        return PUMICE_ERROR_ARGUMENT;
    }
    if (is_host) {
        memcpy(operand->strides, seen.strides, sizeof operand->strides);
        operand->nbytes = nbytes;
    }
    return PUMICE_OK;
}
