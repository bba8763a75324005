/* Refusing calls that don't fit a program, as pumice.runtime.format.arguments does. */
#include "pumice_program.h"

static void append_shape(const pumice_array *array) {
    pumice_append_tuple(array->shape, array->rank);
}

static pumice_status check_kind(const pumice_parameter *parameter, const pumice_view *view) {
    const pumice_array *array = &view->array;
    if (!view->size)
        return PUMICE_REFUSE("%s is NULL. Pass a pumice_array, or a pumice_view where the call takes those.",
                             parameter->subject);
    if (array->dtype != parameter->dtype)
        return PUMICE_REFUSE("%s has dtype %s, but %s is needed. Convert it.", parameter->subject,
                             pumice_dtype_name(array->dtype), pumice_dtype_name(parameter->dtype));
    if (array->rank != parameter->rank)
        return PUMICE_REFUSE("%s has rank %d, but rank %d is needed. Reshape it, or add or drop an axis.",
                             parameter->subject, array->rank, parameter->rank);
    return PUMICE_OK;
}

static pumice_status check_extents(const pumice_parameter *parameter, const pumice_array *array) {
    bool is_negative = false,
         is_huge = pumice_array_nbytes(array) > (uint64_t)PUMICE_MAX_EXTENT * pumice_dtype_bytes(array->dtype);
    for (int axis = 0; axis < array->rank; axis++) {
        is_negative |= array->shape[axis] < 0;
        is_huge |= array->shape[axis] > PUMICE_MAX_EXTENT;
    }
    if (!is_negative && !is_huge) return PUMICE_OK;
    PUMICE_REFUSE("%s %s shape ", parameter->subject, is_negative ? "would have the negative" : "has");
    append_shape(array);
    if (is_negative)
        pumice_append(": an input is too small. Pass larger inputs or sizes.");
    else
        pumice_append(", but the limit is %" PRId64 " elements. Process the data in smaller parts.", PUMICE_MAX_EXTENT);
    return PUMICE_ERROR_ARGUMENT;
}

static pumice_status check_size(const pumice_program *program, const pumice_size *size) {
    int64_t given = pumice_size_given(program, size);
    if (given >= 0 && given <= size->max && given % size->multiple_of == 0) return PUMICE_OK;
    const char *subject = program->entry.parameters.items[size->parameter].subject;
    PUMICE_REFUSE("Size '%s' is %" PRId64, size->name, given);
    if (size->axis == PUMICE_OFFSET_OF)
        pumice_append(", from the address of %s", subject);
    else if (size->axis != PUMICE_NONE)
        pumice_append(", from %saxis %" PRIu32 " of %s", size->axis < PUMICE_STRIDE_OF(0) ? "" : "the stride on ",
                      size->axis % PUMICE_MAX_RANK, subject);
    if (given < 0)
        pumice_append(", which is out of range. Pass 0 to %" PRId64 ".", size->max);
    else if (given > size->max)
        pumice_append(", but its max is %" PRId64 ". Pass less data, or raise the max.", size->max);
    else
        pumice_append(", but must be a multiple of %" PRId64 ". Pad the data, or declare the size without multiple_of.",
                      size->multiple_of);
    return PUMICE_ERROR_ARGUMENT;
}

static void expected_layout(const pumice_program *program, const pumice_parameter *parameter, pumice_array *array) {
    array->dtype = parameter->dtype;
    array->rank = parameter->rank;
    for (int axis = 0; axis < parameter->rank; axis++) array->shape[axis] = program->values[parameter->shape[axis]];
}

static pumice_status check_shape(const pumice_program *program, uint32_t position) {
    const pumice_entry *entry = &program->entry;
    const pumice_parameter *parameter = &entry->parameters.items[position];
    const pumice_array *array = &program->operands[position].view.array;
    pumice_array expected;
    expected_layout(program, parameter, &expected);
    if (memcmp(array->shape, expected.shape, (size_t)array->rank * sizeof *array->shape) == 0) return PUMICE_OK;
    PUMICE_REFUSE("%s has shape ", parameter->subject);
    append_shape(array);
    pumice_append(", but ");
    append_shape(&expected);
    pumice_append(" is needed");
    const char *joint = " when";
    for (uint32_t i = 0; i < entry->sizes.count; i++) {
        const pumice_size *size = &entry->sizes.items[i];
        if (size->axis >= PUMICE_STRIDE_OF(0) && size->axis != PUMICE_NONE) continue; /* no shape depends on it */
        pumice_append("%s %s = %" PRId64, joint, size->name, pumice_size_given(program, size));
        joint = ",";
    }
    pumice_append(". Pass an array of that shape.");
    return PUMICE_ERROR_ARGUMENT;
}

/* Replaces {0}, {1}... and doubled braces, and leaves all else. */
static pumice_status fail_check(const pumice_check *check, const int64_t *values) {
    PUMICE_REFUSE("%s", "");
    for (const char *next = check->message; *next; next++) {
        size_t digits = *next == '{' ? strspn(next + 1, "0123456789") : 0;
        unsigned long detail = digits && next[digits + 1] == '}' ? strtoul(next + 1, NULL, 10) : check->detail_count;
        if (detail < check->detail_count) {
            pumice_append("%" PRId64, values[check->details[detail]]);
            next += digits + 1;
        } else {
            pumice_append("%c", *next);
            next += (*next == '{' || *next == '}') && next[1] == *next;
        }
    }
    return PUMICE_ERROR_ARGUMENT;
}

static bool is_input_array(const pumice_parameter *parameter) {
    return parameter->is_input && parameter->buffer != PUMICE_NONE;
}

/* Copies the arguments into the program's operands. An array that is NULL leaves its view zeroed. */
static pumice_status collect(pumice_program *program, const pumice_argument *arguments,
                             const pumice_view *const *views) {
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        const pumice_parameter *parameter = &program->entry.parameters.items[i];
        pumice_operand *operand = &program->operands[i];
        memset(operand, 0, sizeof *operand);
        operand->bits = arguments[i].bits;
        if (arguments[i].array) operand->view = pumice_view_of(*arguments[i].array, NULL);
        if (!views || !views[i]) continue;
        PUMICE_TRY(pumice_check_struct_size(parameter->subject, "pumice_view", views[i]->size, sizeof(pumice_view)));
        operand->view = *views[i];
        if (!operand->view.image) continue;
        PUMICE_TRY(pumice_check_image(program->device, parameter->subject, &operand->view, parameter->is_input));
        pumice_dense_strides(&operand->view.array, operand->view.strides);
    }
    return PUMICE_OK;
}

static pumice_status evaluate(pumice_program *program) {
    const pumice_entry *entry = &program->entry;
    for (uint32_t i = 0; i < entry->sizes.count; i++) PUMICE_TRY(check_size(program, &entry->sizes.items[i]));
    if (pumice_evaluate(program)) return PUMICE_OK;
    return PUMICE_REFUSE("The sizes and Params of this call to '%s' overflow 64 bits. Pass smaller ones.", entry->name);
}

static pumice_status check_conditions(const pumice_program *program) {
    for (uint32_t i = 0; i < program->entry.checks.count; i++)
        if (!program->values[program->entry.checks.items[i].condition])
            return fail_check(&program->entry.checks.items[i], program->values);
    return PUMICE_OK;
}

/* Checks all that follows from the inputs' shapes, and evaluates the values. Strides and offsets count as zero. */
static pumice_status check_inputs(pumice_program *program) {
    const pumice_parameter *parameters = program->entry.parameters.items;
    uint32_t count = program->entry.parameters.count;
    pumice_forget_strides(program);
    for (uint32_t i = 0; i < count; i++) {
        if (!is_input_array(&parameters[i])) continue;
        PUMICE_TRY(check_kind(&parameters[i], &program->operands[i].view));
        PUMICE_TRY(check_extents(&parameters[i], &program->operands[i].view.array));
    }
    PUMICE_TRY(evaluate(program));
    for (uint32_t i = 0; i < count; i++)
        if (is_input_array(&parameters[i])) PUMICE_TRY(check_shape(program, i));
    PUMICE_TRY(check_conditions(program));
    for (uint32_t i = 0; i < count; i++) {
        if (parameters[i].is_input) continue;
        pumice_array expected;
        expected_layout(program, &parameters[i], &expected);
        PUMICE_TRY(check_extents(&parameters[i], &expected));
    }
    return PUMICE_OK;
}

static pumice_status check_memory(const pumice_program *program, uint32_t position) {
    const pumice_parameter *parameter = &program->entry.parameters.items[position];
    const pumice_view *view = &program->operands[position].view;
    uint64_t nbytes = pumice_extent_bytes(&view->array, view->strides);
    const char *problem = NULL;
    if (nbytes == UINT64_MAX)
        problem = ", of which one is negative or too large. Give them in elements, from 0 up.";
    else if (parameter->is_output && pumice_overlaps_itself(view))
        problem = ", so its elements overlap, and it is written. Give each element a place of its own.";
    if (!problem)
        return view->image ? PUMICE_OK : pumice_check_place(program->device, parameter->subject, &view->array, nbytes);
    pumice_refuse_strides(parameter->subject, view);
    pumice_append("%s", problem);
    return PUMICE_ERROR_ARGUMENT;
}

/* Checks the outputs' descriptions, and where every array lies. */
static pumice_status check_storage(const pumice_program *program) {
    const pumice_parameter *parameters = program->entry.parameters.items;
    const pumice_operand *operands = program->operands;
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        if (parameters[i].buffer == PUMICE_NONE) continue;
        if (!parameters[i].is_input) {
            PUMICE_TRY(check_kind(&parameters[i], &operands[i].view));
            PUMICE_TRY(check_shape(program, i));
        }
        PUMICE_TRY(check_memory(program, i));
        for (uint32_t j = 0; parameters[i].is_output && j < i; j++)
            if (parameters[j].is_output && pumice_views_overlap(&operands[i].view, &operands[j].view))
                return PUMICE_REFUSE("%s and %s overlap, and both are written. Pass separate arrays.",
                                     parameters[j].subject, parameters[i].subject);
    }
    return PUMICE_OK;
}

/* Makes these arguments the call in hand, if they fit. */
pumice_status pumice_accept_call(pumice_program *program, pumice_handle *handle, const pumice_argument *arguments,
                                 const pumice_view *const *views) {
    const pumice_entry *entry = &program->entry;
    program->handle = handle;
    PUMICE_TRY(pumice_require_usable(program->device));
    PUMICE_TRY(collect(program, arguments, views));
    PUMICE_TRY(check_inputs(program));
    PUMICE_TRY(check_storage(program));
    for (uint32_t i = 0; i < entry->parameters.count; i++)
        if (entry->parameters.items[i].buffer != PUMICE_NONE) PUMICE_TRY(pumice_choose_route(program, i));
    if (!entry->strides.count) return PUMICE_OK;
    pumice_choose_strides(program);
    PUMICE_TRY(evaluate(program));
    for (uint32_t i = 0; i < entry->parameters.count; i++) PUMICE_TRY(pumice_apply_strides(program, i));
    return check_conditions(program);
}

pumice_status pumice_entry_shapes(pumice_handle *handle, uint32_t entry, const pumice_argument *arguments) {
    if (!handle) return pumice_null_argument(NULL, "handle");
    pumice_program *program = &handle->module->programs[entry];
    const pumice_parameter *parameters = program->entry.parameters.items;
    /* The outputs' descriptions may be uninitialised, so they aren't read. */
    for (uint32_t i = 0; i < program->entry.parameters.count; i++) {
        memset(&program->operands[i], 0, sizeof *program->operands);
        program->operands[i].bits = arguments[i].bits;
        if (parameters[i].is_input && arguments[i].array)
            program->operands[i].view = pumice_view_of(*arguments[i].array, NULL);
    }
    PUMICE_TRY(pumice_report(program->device, check_inputs(program)));
    for (uint32_t i = 0; i < program->entry.parameters.count; i++)
        if (!parameters[i].is_input && arguments[i].array) /* NAME_shapes takes its outputs without const */
            expected_layout(program, &parameters[i], (pumice_array *)(uintptr_t)arguments[i].array);
    return PUMICE_OK;
}
