/* Evaluating a program's values: exactly, or not at all. */
#include "pumice_program.h"

/* A call's numbers are the entry's values, followed by the bits of each argument. They decide every uniform. */
size_t pumice_number_count(const pumice_entry *entry) {
    return (size_t)entry->values.count + entry->parameters.count;
}

int64_t pumice_size_given(const pumice_program *program, const pumice_size *size) {
    const pumice_operand *operand = &program->operands[size->parameter];
    if (size->axis == PUMICE_NONE) return (int64_t)operand->bits;
    if (size->axis == PUMICE_OFFSET_OF) return operand->lead;
    if (size->axis >= PUMICE_STRIDE_OF(0))
        return PUMICE_MAX(program->stride_sizes[size - program->entry.sizes.items], 0);
    return operand->view.array.shape[size->axis];
}

static bool product_fits(int64_t a, int64_t b) {
    if (a == (int32_t)a && b == (int32_t)b) return true;
    if (a > 0) return b > 0 ? a <= INT64_MAX / b : b >= INT64_MIN / a;
    return !a || (b > 0 ? a >= INT64_MIN / b : b >= INT64_MAX / a);
}

/* Returns whether the result fits 64 bits. */
static bool apply(pumice_op op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case PUMICE_OP_ADD:
        if (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) return false;
        *result = a + b;
        break;
    case PUMICE_OP_MUL:
        if (!product_fits(a, b)) return false;
        *result = a * b;
        break;
    case PUMICE_OP_DIV:
        if (a == INT64_MIN && b == -1) return false;
        *result = b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
        break;
    case PUMICE_OP_MOD:
        *result = b == 0 || b == -1 ? 0 : a % b;
        if (*result && (*result < 0) != (b < 0)) *result += b;
        break;
    case PUMICE_OP_MIN: *result = PUMICE_MIN(a, b); break;
    case PUMICE_OP_MAX: *result = PUMICE_MAX(a, b); break;
    case PUMICE_OP_LT: *result = a < b; break;
    default: *result = a == b;
    }
    return true;
}

static float as_float(int64_t bits) {
    uint32_t word = (uint32_t)bits;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}

/* Rounds to the nearest whole number, ties to even, with no need for the maths library. From 2^23 on, all are whole. */
static float nearest_whole(float x) {
    if (!(x > -8388608.f && x < 8388608.f)) return x;
    volatile float shifted = x + (x < 0 ? -8388608.f : 8388608.f);
    return shifted - (x < 0 ? -8388608.f : 8388608.f);
}

/* An f32 is held as its bits. */
static int64_t apply_float(pumice_op op, int64_t first, int64_t second) {
    float a = as_float(first), b = as_float(second), result;
    switch (op) {
    case PUMICE_OP_INT: return a != a ? 0 : a >= 2147483648.f ? INT32_MAX : a <= -2147483648.f ? INT32_MIN : (int32_t)a;
    case PUMICE_OP_FADD: result = a + b; break;
    case PUMICE_OP_FMUL: result = a * b; break;
    case PUMICE_OP_FDIV: result = a / b; break;
    case PUMICE_OP_FMIN: result = a != a || a < b ? a : b; break;
    case PUMICE_OP_FMAX: result = a != a || a > b ? a : b; break;
    case PUMICE_OP_FFLOOR: result = nearest_whole(a) > a ? nearest_whole(a) - 1 : nearest_whole(a); break;
    case PUMICE_OP_FRINT: result = nearest_whole(a); break;
    default: result = (float)(int32_t)(uint32_t)first;
    }
    uint32_t word;
    memcpy(&word, &result, sizeof word);
    return word;
}

/* Computes the other values from the sizes and Params among them. Returns whether every one fits 64 bits. */
bool pumice_derive(const pumice_entry *entry, int64_t *values) {
    bool exact = true;
    for (uint32_t i = 0; i < entry->values.count; i++) {
        const int64_t *operands = entry->values.items[i].operands;
        pumice_op op = entry->values.items[i].op;
        if (op == PUMICE_OP_CONST)
            values[i] = operands[0];
        else if (op == PUMICE_OP_SELECT)
            values[i] = values[operands[values[operands[0]] ? 1 : 2]];
        else if (op >= PUMICE_OP_FADD)
            values[i] = apply_float(op, values[operands[0]], op < PUMICE_OP_FFLOOR ? values[operands[1]] : 0);
        else if (op != PUMICE_OP_SIZE && op != PUMICE_OP_PARAM)
            exact &= apply(op, values[operands[0]], values[operands[1]], &values[i]);
    }
    return exact;
}

/* Computes the numbers of the call in hand. Returns whether every one fits 64 bits. */
bool pumice_evaluate(pumice_program *program) {
    const pumice_entry *entry = &program->entry;
    int64_t *values = program->values;
    bool exact = true;
    for (uint32_t i = 0; i < entry->values.count; i++) {
        const pumice_value *value = &entry->values.items[i];
        int64_t source = value->operands[0];
        if (value->op == PUMICE_OP_SIZE) values[i] = pumice_size_given(program, &entry->sizes.items[source]);
        if (value->op != PUMICE_OP_PARAM) continue;
        values[i] = (int64_t)program->operands[source].bits;
        exact &= values[i] >= 0 || entry->parameters.items[source].dtype != PUMICE_U64;
    }
    for (uint32_t i = 0; i < entry->parameters.count; i++)
        values[entry->values.count + i] = (int64_t)program->operands[i].bits;
    return pumice_derive(entry, values) && exact;
}

/* A value that counts something, so that anything negative means none. */
uint64_t pumice_amount(const int64_t *values, pumice_ref ref) {
    return ref == PUMICE_NONE || values[ref] < 0 ? 0 : (uint64_t)values[ref];
}

VkExtent3D pumice_image_extent(const int64_t *values, const pumice_image *image) {
    VkExtent3D extent = {(uint32_t)values[image->extent[0]], (uint32_t)values[image->extent[1]],
                         image->rank == 3 ? (uint32_t)values[image->extent[2]] : 1};
    return extent;
}
