/* Finding what a device can do, and opening it with those features on. */
#include "pumice_features.h"

#define EXTENSION_COUNT PUMICE_COUNT(extensions)
#define ALL_FEATURES ((1u << PUMICE_COUNT(feature_names)) - 1)

typedef struct feature_chain {
    VkPhysicalDeviceFeatures2 head;
    words links[EXTENSION_COUNT];
} feature_chain;

bool pumice_has_feature(const pumice_device *device, const char *name) {
    for (size_t i = 0; i < PUMICE_COUNT(feature_names); i++)
        if (strcmp(feature_names[i], name) == 0) return device->features >> i & 1;
    return false;
}

/* Chains hold structs of many types, so they are reached through memcpy, which aliasing rules allow. */
static void prepend(void **first, void *link) {
    memcpy((char *)link + offsetof(words, pNext), first, sizeof *first);
    *first = link;
}

static void blank_chain(feature_chain *chain, const bool *available) {
    memset(chain, 0, sizeof *chain);
    chain->head.sType = TYPE(FEATURES_2);
    for (size_t i = 0; i < EXTENSION_COUNT; i++) {
        chain->links[i].sType = extensions[i].features;
        if (available[i] && extensions[i].features != NO_STRUCT) prepend(&chain->head.pNext, &chain->links[i]);
    }
}

static VkBool32 *find_flag(const void *link, const vulkan_feature *feature) {
    while (link) {
        VkBaseInStructure header;
        memcpy(&header, link, sizeof header);
        if (header.sType == feature->type) return (VkBool32 *)((uintptr_t)link + feature->offset);
        if (header.sType == feature->version_type) return (VkBool32 *)((uintptr_t)link + feature->version_offset);
        link = header.pNext;
    }
    return NULL;
}

static bool is_on(const void *chain, const vulkan_feature *feature) {
    const VkBool32 *flag = find_flag(chain, feature);
    return flag && *flag;
}

static uint32_t features_lacking(const void *chain) {
    uint32_t lacking = 0;
    for (size_t i = 0; i < PUMICE_COUNT(vulkan_features); i++)
        if (!is_on(chain, &vulkan_features[i])) lacking |= vulkan_features[i].needed_by;
    return lacking;
}

static void mark_extension(const pumice_device *device, const char *name, bool *available) {
    for (size_t i = 0; i < EXTENSION_COUNT; i++)
        available[i] |= device->version >= extensions[i].usable_from && strcmp(name, extensions[i].name) == 0;
}

static pumice_status find_extensions(pumice_device *device, bool *available) {
    uint32_t count = 0;
    VkExtensionProperties *offered;
    PFN_vkEnumerateDeviceExtensionProperties list = device->vk.EnumerateDeviceExtensionProperties;
    PUMICE_TRY(pumice_vk(device, list(device->physical, NULL, &count, NULL), "list extensions"));
    PUMICE_NEW(device, offered, VkExtensionProperties, count);
    VkResult result = list(device->physical, NULL, &count, offered);
    for (uint32_t i = 0; result >= 0 && i < count; i++) mark_extension(device, offered[i].extensionName, available);
    pumice_release(device, offered);
    return pumice_vk(device, result, "list extensions");
}

static void read_limits(pumice_device *device, uint32_t max_subgroups) {
    const VkPhysicalDeviceLimits *given = &device->properties.limits;
    uint64_t *limits = device->limits;
    limits[PUMICE_NEED_INVOCATIONS] = given->maxComputeWorkGroupInvocations;
    for (int axis = 0; axis < 3; axis++) limits[PUMICE_NEED_WORKGROUP_X + axis] = given->maxComputeWorkGroupSize[axis];
    limits[PUMICE_NEED_SUBGROUPS] = max_subgroups ? max_subgroups : 32;
    limits[PUMICE_NEED_SHARED_BYTES] = given->maxComputeSharedMemorySize;
    limits[PUMICE_NEED_STORAGE_BUFFERS] = given->maxPerStageDescriptorStorageBuffers;
    limits[PUMICE_NEED_SAMPLED_IMAGES] = given->maxPerStageDescriptorSampledImages;
    limits[PUMICE_NEED_STORAGE_IMAGES] = given->maxPerStageDescriptorStorageImages;
    limits[PUMICE_NEED_BUFFER_BYTES] = given->maxStorageBufferRange;
    limits[PUMICE_NEED_IMAGE_2D] = given->maxImageDimension2D;
    limits[PUMICE_NEED_IMAGE_3D] = given->maxImageDimension3D;
}

/* Reads limits and quirks, and takes away the features that the properties rule out. */
static pumice_status read_properties(pumice_device *device, const bool *available) {
    PUMICE_STRUCT(VkPhysicalDeviceProperties2, head, PHYSICAL_DEVICE_PROPERTIES_2);
    PUMICE_STRUCT(VkPhysicalDeviceSubgroupProperties, subgroups, PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
    PUMICE_STRUCT(VkPhysicalDeviceMaintenance3Properties, allocations, PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES);
    PUMICE_STRUCT(VkPhysicalDeviceFloatControlsProperties, floats, PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES);
    PUMICE_STRUCT(VkPhysicalDeviceShaderSMBuiltinsPropertiesNV, nvidia,
                  PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV);
    PUMICE_STRUCT(VkPhysicalDeviceShaderCoreProperties2AMD, amd, PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD);
    PUMICE_STRUCT(VkPhysicalDeviceSubgroupSizeControlProperties, sizes,
                  PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
    PUMICE_STRUCT(VkPhysicalDeviceMaintenance4Properties, buffers, PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES);
    prepend(&head.pNext, &subgroups);
    prepend(&head.pNext, &allocations);
    if (available[FLOAT_CONTROLS]) prepend(&head.pNext, &floats);
    if (available[NVIDIA_CORES]) prepend(&head.pNext, &nvidia);
    if (available[AMD_CORES]) prepend(&head.pNext, &amd);
    if (available[SUBGROUP_SIZE_CONTROL]) prepend(&head.pNext, &sizes);
    if (available[MAINTENANCE_4]) prepend(&head.pNext, &buffers);
    device->vk.GetPhysicalDeviceProperties2(device->physical, &head);

    uint32_t lacking = 0;
    if (!floats.shaderSignedZeroInfNanPreserveFloat16) lacking |= PRESERVE_NAN16;
    if (!floats.shaderSignedZeroInfNanPreserveFloat32) lacking |= PRESERVE_NAN32;
    if (!floats.shaderSignedZeroInfNanPreserveFloat64) lacking |= PRESERVE_NAN64;
    if (!floats.shaderRoundingModeRTEFloat16) lacking |= ROUND_EVEN16;
    if (!(subgroups.supportedStages & sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) ||
        !(subgroups.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT))
        lacking |= SUBGROUPS;
    device->features &= ~lacking;
    device->compute_units = PUMICE_MAX(nvidia.shaderSMCount, amd.activeComputeUnitCount);
    if (!device->compute_units) device->compute_units = 16;
    device->min_subgroup_size = sizes.minSubgroupSize;
    device->max_subgroup_size = sizes.maxSubgroupSize;
    device->max_allocation = PUMICE_MIN(allocations.maxMemoryAllocationSize, UINT64_C(1) << 62);
    if (buffers.maxBufferSize) device->max_allocation = PUMICE_MIN(device->max_allocation, buffers.maxBufferSize);
    read_limits(device, sizes.maxComputeWorkgroupSubgroups);
    return pumice_find_quirks(device);
}

static pumice_status create_device(pumice_device *device, const bool *available, const feature_chain *offered) {
    feature_chain enabled;
    blank_chain(&enabled, available);
    for (size_t i = 0; i < PUMICE_COUNT(vulkan_features); i++) {
        const vulkan_feature *feature = &vulkan_features[i];
        if (is_on(offered, feature) && (!feature->needed_by || (feature->needed_by & device->features)))
            *find_flag(&enabled, feature) = VK_TRUE;
    }
    const float priority = 1;
    PUMICE_STRUCT(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
    queue.queueFamilyIndex = device->family;
    queue.queueCount = 1;
    queue.pQueuePriorities = &priority;
    const char *names[EXTENSION_COUNT];
    PUMICE_STRUCT(VkDeviceCreateInfo, info, DEVICE_CREATE_INFO);
    info.pNext = &enabled;
    info.queueCreateInfoCount = 1;
    info.pQueueCreateInfos = &queue;
    info.ppEnabledExtensionNames = names;
    for (size_t i = 0; i < EXTENSION_COUNT; i++)
        if (available[i] && device->version < extensions[i].core_from)
            names[info.enabledExtensionCount++] = extensions[i].name;
    VkDevice handle;
    PUMICE_TRY(pumice_vk(device, device->vk.CreateDevice(device->physical, &info, NULL, &handle), "open the device"));
    device->handle = handle;
    return PUMICE_OK;
}

/* A borrowed device has only what the application switched on. */
static pumice_status inspect_borrowed(pumice_device *device, const VkDeviceCreateInfo *info, bool *available) {
    PUMICE_STRUCT(VkPhysicalDeviceFeatures2, head, PHYSICAL_DEVICE_FEATURES_2);
    const void *chain = info ? info->pNext : NULL;
    if (info && info->pEnabledFeatures) {
        head.features = *info->pEnabledFeatures;
        head.pNext = (void *)(uintptr_t)chain;
        chain = &head;
    }
    for (uint32_t i = 0; info && i < info->enabledExtensionCount; i++)
        mark_extension(device, info->ppEnabledExtensionNames[i], available);
    device->features = ALL_FEATURES & ~features_lacking(chain);
    return read_properties(device, available);
}

pumice_status pumice_open_device(pumice_device *device, const VkDeviceCreateInfo *borrowed) {
    device->vk.GetPhysicalDeviceProperties(device->physical, &device->properties);
    device->vk.GetPhysicalDeviceMemoryProperties(device->physical, &device->memory);
    uint32_t version = PUMICE_MIN(device->version, device->properties.apiVersion);
    device->version = version - VK_API_VERSION_PATCH(version);
    if (device->version < VK_API_VERSION_1_1)
        return pumice_fail(PUMICE_ERROR_UNSUPPORTED,
                           "Pumice needs Vulkan 1.1. Pass an instance and a device that have it.");
    bool available[EXTENSION_COUNT];
    for (size_t i = 0; i < EXTENSION_COUNT; i++) available[i] = device->version >= extensions[i].core_from;
    if (device->is_borrowed) return inspect_borrowed(device, borrowed, available);

    PUMICE_TRY(find_extensions(device, available));
    feature_chain offered;
    blank_chain(&offered, available);
    device->vk.GetPhysicalDeviceFeatures2(device->physical, &offered.head);
    device->features = ALL_FEATURES & ~features_lacking(&offered);
    PUMICE_TRY(read_properties(device, available));
    return create_device(device, available, &offered);
}
