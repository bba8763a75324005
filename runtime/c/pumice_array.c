/* Element types, and descriptions of arrays. */
#include "pumice_internal.h"

static const struct {
    const char *name;
    uint32_t nbytes;
} dtypes[] = {
    {"unknown", 0}, {"bool", 1}, {"i8", 1},  {"i16", 2},  {"i32", 4}, {"i64", 8}, {"u8", 1},  {"u16", 2},
    {"u32", 4},     {"u64", 8},  {"f16", 2}, {"bf16", 2}, {"f32", 4}, {"f64", 8}, {"c64", 8},
};

const char *pumice_dtype_name(pumice_dtype dtype) {
    return dtypes[(size_t)dtype < PUMICE_COUNT(dtypes) ? (size_t)dtype : 0].name;
}

uint32_t pumice_dtype_bytes(pumice_dtype dtype) {
    return dtypes[(size_t)dtype < PUMICE_COUNT(dtypes) ? (size_t)dtype : 0].nbytes;
}

/* Adds a shape or strides to the error message. */
void pumice_append_tuple(const int64_t *numbers, int count) {
    pumice_append("(");
    for (int i = 0; i < count; i++) pumice_append("%s%" PRId64, i ? ", " : "", numbers[i]);
    pumice_append(count == 1 ? ",)" : ")");
}

uint64_t pumice_f32_bits(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

uint64_t pumice_f64_bits(double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

pumice_array pumice_buffer_array(pumice_buffer *buffer, uint64_t offset, pumice_dtype dtype, int rank,
                                 const int64_t *shape) {
    pumice_array array = {dtype, rank, {0}, NULL, buffer, offset};
    for (int axis = 0; axis < PUMICE_MIN(rank, PUMICE_MAX_RANK); axis++) array.shape[axis] = shape ? shape[axis] : -1;
    return array;
}

pumice_array pumice_host_array(const void *data, pumice_dtype dtype, int rank, const int64_t *shape) {
    pumice_array array = pumice_buffer_array(NULL, 0, dtype, rank, shape);
    array.host = (void *)(uintptr_t)data;
    return array;
}

uint64_t pumice_array_nbytes(const pumice_array *array) {
    if (!array || array->rank < 0 || array->rank > PUMICE_MAX_RANK) return UINT64_MAX;
    uint64_t nbytes = pumice_dtype_bytes(array->dtype);
    if (!nbytes) return UINT64_MAX;
    for (int axis = 0; axis < array->rank; axis++) {
        if (array->shape[axis] < 0) return UINT64_MAX;
        uint64_t extent = (uint64_t)array->shape[axis];
        nbytes = extent && nbytes > UINT64_MAX / extent ? UINT64_MAX : nbytes * extent;
    }
    return nbytes;
}
