/* Choosing the variant of a module whose needs a device meets. */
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

/* Adds each unmet need to the error message. */
static pumice_status list_unmet(pumice_device *device, const pumice_variant *variant, bool *all_met) {
    *all_met = true;
    for (uint32_t i = 0; i < variant->needs.count; i++) {
        const pumice_need *need = &variant->needs.items[i];
        bool met;
        PUMICE_TRY(is_met(device, need, &met));
        if (met) continue;
        *all_met = false;
        pumice_append("  - %s", need->text);
        if (need->kind < PUMICE_LIMIT_COUNT) pumice_append("; the device allows %" PRIu64, device->limits[need->kind]);
        pumice_append("\n");
    }
    return PUMICE_OK;
}

static pumice_status no_such_target(const pumice_module_tables *tables, const char *target) {
    PUMICE_REFUSE("'%s' wasn't built for the target '%s'. Leave the target out, or choose from:", tables->name, target);
    for (uint32_t i = 0; i < tables->variants.count; i++)
        pumice_append(" %s%s", tables->variants.items[i].target, i + 1 < tables->variants.count ? "," : ".");
    return PUMICE_ERROR_ARGUMENT;
}

/* Finds the first variant that the device can run. Unless `target` is NULL, only those of that name count. */
pumice_status pumice_choose_variant(pumice_device *device, const pumice_module_tables *tables, const char *target,
                                    const pumice_variant **chosen) {
    pumice_fail(PUMICE_ERROR_UNSUPPORTED, "'%s' can't run on %s. ", tables->name, device->properties.deviceName);
    bool any_tried = false;
    for (uint32_t i = 0; i < tables->variants.count; i++) {
        *chosen = &tables->variants.items[i];
        if (target && strcmp(target, (*chosen)->target) != 0) continue;
        any_tried = true;
        if (tables->variants.count > 1)
            pumice_append("Built for '%s', it needs:\n", (*chosen)->target);
        else
            pumice_append("It needs:\n");
        bool all_met;
        PUMICE_TRY(list_unmet(device, *chosen, &all_met));
        if (all_met) return pumice_fail(PUMICE_OK, "%s", "");
    }
    if (!any_tried) return no_such_target(tables, target);
    if (device->is_borrowed) pumice_append("Features count only if pumice_vulkan.device_info switches them on. ");
    pumice_append("Build it for this device's target, or choose another device.");
    return PUMICE_ERROR_UNSUPPORTED;
}
