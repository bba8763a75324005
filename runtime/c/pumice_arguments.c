/* Refusing calls that don't fit a program, as pumice.runtime.format.arguments does. */
#include "pumice_program.h"

#define REFUSE(...) pumice_fail(PUMICE_ERROR_ARGUMENT, __VA_ARGS__)

static void append_shape(const pumice_array *array) {
    pumice_append("(");
    for (int axis = 0; axis < array->rank; axis++) pumice_append("%s%" PRId64, axis ? ", " : "", array->shape[axis]);
    pumice_append(array->rank == 1 ? ",)" : ")");
}

static pumice_status check_kind(const pumice_parameter *parameter, const pumice_array *array) {
    if (!array) return REFUSE("%s is NULL. Pass a pumice_array.", parameter->subject);
    if (array->dtype != parameter->dtype)
        return REFUSE("%s has dtype %s, but %s is needed. Convert it.", parameter->subject,
                      pumice_dtype_name(array->dtype), pumice_dtype_name(parameter->dtype));
    if (array->rank != parameter->rank)
        return REFUSE("%s has rank %d, but rank %d is needed. Reshape it, or add or drop an axis.", parameter->subject,
                      array->rank, parameter->rank);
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
    REFUSE("%s %s shape ", parameter->subject, is_negative ? "would have the negative" : "has");
    append_shape(array);
    if (is_negative)
        pumice_append(": an input is too small. Pass larger inputs or sizes.");
    else
        pumice_append(", but the limit is %" PRId64 " elements. Process the data in smaller parts.", PUMICE_MAX_EXTENT);
    return PUMICE_ERROR_ARGUMENT;
}

static pumice_status check_size(const pumice_tables *tables, const pumice_size *size, int64_t given) {
    if (given >= 0 && given <= size->max && given % size->multiple_of == 0) return PUMICE_OK;
    REFUSE("Size '%s' is %" PRId64, size->name, given);
    if (size->axis != PUMICE_NONE)
        pumice_append(", from axis %" PRIu32 " of %s", size->axis, tables->parameters.items[size->parameter].subject);
    if (given < 0)
        pumice_append(", which is out of range. Pass 0 to %" PRId64 ".", size->max);
    else if (given > size->max)
        pumice_append(", but its max is %" PRId64 ". Pass less data, or raise the max.", size->max);
    else
        pumice_append(", but must be a multiple of %" PRId64 ". Pad the data, or declare the size without multiple_of.",
                      size->multiple_of);
    return PUMICE_ERROR_ARGUMENT;
}

void pumice_expected_layout(const pumice_program *program, const pumice_parameter *parameter, pumice_array *array) {
    array->dtype = parameter->dtype;
    array->rank = parameter->rank;
    for (int axis = 0; axis < parameter->rank; axis++) array->shape[axis] = program->values[parameter->shape[axis]];
}

static pumice_status check_shape(const pumice_program *program, const pumice_argument *arguments, uint32_t position) {
    const pumice_tables *tables = program->tables;
    const pumice_parameter *parameter = &tables->parameters.items[position];
    const pumice_array *array = arguments[position].array;
    pumice_array expected;
    pumice_expected_layout(program, parameter, &expected);
    if (memcmp(array->shape, expected.shape, (size_t)array->rank * sizeof *array->shape) == 0) return PUMICE_OK;
    REFUSE("%s has shape ", parameter->subject);
    append_shape(array);
    pumice_append(", but ");
    append_shape(&expected);
    pumice_append(" is needed");
    for (uint32_t i = 0; i < tables->sizes.count; i++) {
        const pumice_size *size = &tables->sizes.items[i];
        pumice_append("%s %s = %" PRId64, i ? "," : " when", size->name, pumice_size_given(size, arguments));
    }
    pumice_append(". Pass an array of that shape.");
    return PUMICE_ERROR_ARGUMENT;
}

/* Replaces {0}, {1}... and doubled braces, and leaves all else. */
static pumice_status fail_check(const pumice_check *check, const int64_t *values) {
    REFUSE("%s", "");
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

/* Checks all that follows from the inputs' descriptions, and evaluates the program's values. */
pumice_status pumice_check_inputs(pumice_program *program, const pumice_argument *arguments) {
    const pumice_tables *tables = program->tables;
    const pumice_parameter *parameters = tables->parameters.items;
    for (uint32_t i = 0; i < tables->parameters.count; i++) {
        if (!is_input_array(&parameters[i])) continue;
        PUMICE_TRY(check_kind(&parameters[i], arguments[i].array));
        PUMICE_TRY(check_extents(&parameters[i], arguments[i].array));
    }
    for (uint32_t i = 0; i < tables->sizes.count; i++)
        PUMICE_TRY(check_size(tables, &tables->sizes.items[i], pumice_size_given(&tables->sizes.items[i], arguments)));
    if (!pumice_evaluate(tables, arguments, program->values))
        return REFUSE("The sizes and Params of this call to '%s' overflow 64 bits. Pass smaller ones.", tables->name);
    for (uint32_t i = 0; i < tables->parameters.count; i++)
        if (is_input_array(&parameters[i])) PUMICE_TRY(check_shape(program, arguments, i));
    for (uint32_t i = 0; i < tables->checks.count; i++)
        if (!program->values[tables->checks.items[i].condition])
            return fail_check(&tables->checks.items[i], program->values);
    for (uint32_t i = 0; i < tables->parameters.count; i++) {
        if (parameters[i].is_input) continue;
        pumice_array expected;
        pumice_expected_layout(program, &parameters[i], &expected);
        PUMICE_TRY(check_extents(&parameters[i], &expected));
    }
    return PUMICE_OK;
}

bool pumice_arrays_overlap(const pumice_array *a, const pumice_array *b) {
    if (!a->buffer != !b->buffer || (a->buffer && a->buffer->block.span.buffer != b->buffer->block.span.buffer))
        return false;
    uint64_t a_start = a->buffer ? a->offset : (uintptr_t)a->host, b_start = b->buffer ? b->offset : (uintptr_t)b->host;
    uint64_t a_end = a_start + pumice_array_nbytes(a), b_end = b_start + pumice_array_nbytes(b);
    return PUMICE_MAX(a_start, b_start) < PUMICE_MIN(a_end, b_end);
}

static pumice_status check_place(const pumice_device *device, const char *subject, const pumice_array *array) {
    uint64_t nbytes = pumice_array_nbytes(array);
    const pumice_buffer *buffer = array->buffer;
    if (!buffer)
        return array->host || !nbytes ? PUMICE_OK : REFUSE("%s has no memory. Set its host or its buffer.", subject);
    if (array->host) return REFUSE("%s has both host memory and a buffer. Set only one.", subject);
    if (buffer->device != device)
        return REFUSE("%s belongs to another device. Create the pipeline and its buffers on the same one.", subject);
    if (array->offset > buffer->nbytes || nbytes > buffer->nbytes - array->offset)
        return REFUSE("%s needs %" PRIu64 " bytes at offset %" PRIu64 ", but its buffer has %" PRIu64
                      ". Use a larger buffer.",
                      subject, nbytes, array->offset, buffer->nbytes);
    return PUMICE_OK;
}

/* Checks the outputs' descriptions, and where every array lies. */
pumice_status pumice_check_storage(pumice_program *program, const pumice_argument *arguments) {
    const pumice_parameter *parameters = program->tables->parameters.items;
    for (uint32_t i = 0; i < program->tables->parameters.count; i++) {
        if (parameters[i].buffer == PUMICE_NONE) continue;
        if (!parameters[i].is_input) {
            PUMICE_TRY(check_kind(&parameters[i], arguments[i].array));
            PUMICE_TRY(check_shape(program, arguments, i));
        }
        PUMICE_TRY(check_place(program->device, parameters[i].subject, arguments[i].array));
        for (uint32_t j = 0; parameters[i].is_output && j < i; j++)
            if (parameters[j].is_output && pumice_arrays_overlap(arguments[i].array, arguments[j].array))
                return REFUSE("%s and %s overlap, and both are written. Pass separate arrays.", parameters[j].subject,
                              parameters[i].subject);
    }
    return PUMICE_OK;
}
