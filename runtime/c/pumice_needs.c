/* Whether a device can run a program. */
#include "pumice_internal.h"

/* VkCooperativeMatrixPropertiesKHR, which is newer than some headers. */
typedef struct matrix_properties {
    VkStructureType sType;
    void *pNext;
    uint32_t rows, columns, depth, a_type, b_type, c_type, result_type, saturates, scope;
} matrix_properties;
typedef VkResult(VKAPI_PTR *list_matrices)(VkPhysicalDevice, uint32_t *, matrix_properties *);

#define MATRIX_PROPERTIES ((VkStructureType)1000506001)
#define SUBGROUP_SCOPE 3

/* A VkComponentTypeKHR. */
static uint32_t component_type(uint64_t dtype) {
    switch (dtype) {
    case PUMICE_F16: return 0;
    case PUMICE_F32: return 1;
    case PUMICE_I8: return 3;
    case PUMICE_I32: return 5;
    case PUMICE_U8: return 7;
    case PUMICE_U32: return 9;
    case PUMICE_BF16: return 1000141000;
    default: return PUMICE_NONE;
    }
}

static pumice_status has_matrix(pumice_device *device, const uint64_t *shape, bool *found) {
    list_matrices list = (list_matrices)device->vk.GetInstanceProcAddr(
        device->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    if (!list) return PUMICE_OK;
    uint32_t count = 0, operand = component_type(shape[3]), accumulator = component_type(shape[4]);
    matrix_properties *offered;
    PUMICE_TRY(pumice_vk(device, list(device->physical, &count, NULL), "list matrix shapes"));
    PUMICE_NEW(device, offered, matrix_properties, count);
    for (uint32_t i = 0; i < count; i++) offered[i].sType = MATRIX_PROPERTIES;
    VkResult result = list(device->physical, &count, offered);
    for (const matrix_properties *m = offered; result >= 0 && m < offered + count; m++)
        *found |= m->rows == shape[0] && m->columns == shape[1] && m->depth == shape[2] && m->a_type == operand &&
                  m->b_type == operand && m->c_type == accumulator && m->result_type == accumulator && !m->saturates &&
                  m->scope == SUBGROUP_SCOPE;
    pumice_release(device, offered);
    return pumice_vk(device, result, "list matrix shapes");
}

static pumice_status is_met(pumice_device *device, const pumice_need *need, bool *met) {
    uint64_t amount = need->amounts[0];
    switch (need->kind) {
    case PUMICE_NEED_VERSION: *met = VK_MAKE_API_VERSION(0, amount, need->amounts[1], 0) <= device->version; break;
    case PUMICE_NEED_FEATURE: *met = pumice_has_feature(device, need->feature); break;
    case PUMICE_NEED_LONG_LOOPS: *met = !(device->quirks & PUMICE_QUIRK_SHORT_LOOPS); break;
    case PUMICE_NEED_SUBGROUP_SIZE:
        *met = pumice_has_feature(device, "subgroups") && device->min_subgroup_size <= amount &&
               amount <= device->max_subgroup_size;
        break;
    case PUMICE_NEED_MATRIX:
        /* Without the feature, that is the one need to report. */
        *met = !pumice_has_feature(device, "cooperative_matrix");
        return *met ? PUMICE_OK : has_matrix(device, need->amounts, met);
    default: *met = amount <= device->limits[need->kind];
    }
    return PUMICE_OK;
}

pumice_status pumice_require_support(pumice_device *device, const pumice_tables *tables) {
    pumice_status status = PUMICE_OK;
    for (uint32_t i = 0; i < tables->needs.count; i++) {
        const pumice_need *need = &tables->needs.items[i];
        bool met;
        PUMICE_TRY(is_met(device, need, &met));
        if (met) continue;
        if (!status)
            status = pumice_fail(PUMICE_ERROR_UNSUPPORTED, "'%s' can't run on %s. It needs:\n", tables->name,
                                 device->properties.deviceName);
        pumice_append("  - %s", need->text);
        if (need->kind < PUMICE_LIMIT_COUNT) pumice_append("; the device allows %" PRIu64, device->limits[need->kind]);
        pumice_append("\n");
    }
    if (status && device->is_borrowed)
        pumice_append("Features count only if pumice_vulkan.device_info switches them on. ");
    if (status) pumice_append("Build it for this device's target, or choose another device.");
    return status;
}
