/* The arithmetic of views: strides, crops, the bytes that a view covers, and overlap. */
#include "pumice_internal.h"

#define MAX_BYTES (UINT64_C(1) << 62)

/* The shape isn't checked yet, so this must be safe for any numbers. */
void pumice_dense_strides(const pumice_array *array, int64_t *strides) {
    uint64_t stride = 1;
    for (int axis = PUMICE_MIN(array->rank, PUMICE_MAX_RANK); axis > 0; axis--) {
        strides[axis - 1] = (int64_t)(stride % MAX_BYTES);
        stride *= (uint64_t)PUMICE_MAX(array->shape[axis - 1], 1);
    }
}

pumice_view pumice_view_of(pumice_array array, const int64_t *strides) {
    pumice_view view = {sizeof view, array, {0}, NULL};
    if (!strides) pumice_dense_strides(&array, view.strides);
    for (int axis = 0; strides && axis < PUMICE_MIN(array.rank, PUMICE_MAX_RANK); axis++)
        view.strides[axis] = strides[axis];
    return view;
}

/* The bytes from the first element to the end of the last; UINT64_MAX if the description makes no sense. */
uint64_t pumice_extent_bytes(const pumice_array *array, const int64_t *strides) {
    uint64_t dense = pumice_array_nbytes(array), item_bytes = pumice_dtype_bytes(array->dtype), elements = 1;
    if (!dense || dense == UINT64_MAX) return dense;
    for (int axis = 0; axis < array->rank; axis++) {
        uint64_t steps = (uint64_t)array->shape[axis] - 1, stride = (uint64_t)strides[axis];
        if (steps && stride > (MAX_BYTES / item_bytes - elements) / steps) return UINT64_MAX;
        elements += steps * stride;
    }
    return elements * item_bytes;
}

static pumice_status crop(pumice_view *view, int axis, int64_t start, int64_t extent) {
    PUMICE_TRY(pumice_check_struct_size("The crop", "pumice_view", view->size, sizeof *view));
    pumice_array *array = &view->array;
    if (view->image) return PUMICE_REFUSE("The view of an image can't be cropped. Set the image's area instead.");
    if (pumice_extent_bytes(array, view->strides) == UINT64_MAX)
        return PUMICE_REFUSE("The view to crop has an unknown dtype, or a rank, shape or stride that is negative or "
                             "too large. Describe it again.");
    if (axis < 0 || axis >= array->rank)
        return PUMICE_REFUSE("A view of rank %d has no axis %d to crop. Count axes from 0.", array->rank, axis);
    if (start < 0 || extent < 0 || extent > array->shape[axis] - start)
        return PUMICE_REFUSE("%" PRId64 " elements from %" PRId64 " don't fit axis %d, which has %" PRId64
                             ". Crop within it.",
                             extent, start, axis, array->shape[axis]);
    array->shape[axis] = extent;
    if (!pumice_array_nbytes(array)) return PUMICE_OK;
    uint64_t skipped = (uint64_t)start * (uint64_t)view->strides[axis] * pumice_dtype_bytes(array->dtype);
    if (array->host)
        array->host = (unsigned char *)array->host + skipped;
    else
        array->offset += skipped;
    return PUMICE_OK;
}

pumice_status pumice_view_crop(pumice_view *view, int axis, int64_t start, int64_t extent) {
    return view ? crop(view, axis, start, extent) : pumice_null_argument(NULL, "view");
}

/* Starts an error message, which the caller finishes. */
void pumice_refuse_strides(const char *subject, const pumice_view *view) {
    PUMICE_REFUSE("%s has shape ", subject);
    pumice_append_tuple(view->array.shape, view->array.rank);
    pumice_append(" and strides ");
    pumice_append_tuple(view->strides, view->array.rank);
}

/* The elements from the first to the last, along the axes whose strides are below `limit`. */
static uint64_t reach_below(const pumice_view *view, uint64_t limit) {
    uint64_t elements = 1;
    for (int axis = 0; axis < view->array.rank; axis++)
        if ((uint64_t)view->strides[axis] < limit)
            elements += (uint64_t)(view->array.shape[axis] - 1) * (uint64_t)view->strides[axis];
    return elements;
}

/* Each axis must step past all that the axes of smaller strides reach. */
bool pumice_overlaps_itself(const pumice_view *view) {
    if (!pumice_array_nbytes(&view->array)) return false;
    for (int axis = 0; axis < view->array.rank; axis++) {
        if (view->array.shape[axis] == 1) continue;
        uint64_t stride = (uint64_t)view->strides[axis], own = (uint64_t)(view->array.shape[axis] - 1) * stride;
        if (reach_below(view, stride + 1) - own > stride) return true;
    }
    return false;
}

static uint64_t start_of(const pumice_view *view) {
    return view->array.buffer ? view->array.offset : (uintptr_t)view->array.host;
}

/* If the view repeats every `period` bytes, how many bytes of each period it covers. Otherwise all of them. */
static uint64_t covered_of(const pumice_view *view, uint64_t period) {
    uint64_t item_bytes = pumice_dtype_bytes(view->array.dtype);
    for (int axis = 0; axis < view->array.rank; axis++) {
        uint64_t step = (uint64_t)view->strides[axis] * item_bytes;
        if (view->array.shape[axis] > 1 && step >= period && step % period) return period;
    }
    return reach_below(view, (period + item_bytes - 1) / item_bytes) * item_bytes;
}

/* Whether b keeps to the gaps of one of a's axes, as another channel of its pixels or a crop beside it does. */
static bool fills_gaps(const pumice_view *a, const pumice_view *b) {
    for (int axis = 0; axis < a->array.rank; axis++) {
        uint64_t period = (uint64_t)a->strides[axis] * pumice_dtype_bytes(a->array.dtype);
        if (a->array.shape[axis] == 1 || !period) continue;
        uint64_t distance = (start_of(b) % period + period - start_of(a) % period) % period;
        if (covered_of(a, period) <= distance && distance + covered_of(b, period) <= period) return true;
    }
    return false;
}

/* Views that interleave in some unusual way count as overlapping, even if they share no byte. */
bool pumice_views_overlap(const pumice_view *a, const pumice_view *b) {
    if (a->image || b->image) return a->image && b->image && pumice_images_overlap(a->image, b->image);
    const pumice_buffer *first = a->array.buffer, *second = b->array.buffer;
    if (!first != !second || (first && first->block.span.buffer != second->block.span.buffer)) return false;
    uint64_t a_end = start_of(a) + pumice_extent_bytes(&a->array, a->strides);
    uint64_t b_end = start_of(b) + pumice_extent_bytes(&b->array, b->strides);
    return PUMICE_MAX(start_of(a), start_of(b)) < PUMICE_MIN(a_end, b_end) && !fills_gaps(a, b) && !fills_gaps(b, a);
}
