/* The Vulkan extensions and features behind each feature of a Target, as in pumice.runtime.vulkan.capabilities. */
#ifndef PUMICE_FEATURES_H
#define PUMICE_FEATURES_H

#include "pumice_internal.h"

enum {
    HAS_INT8 = 1 << 0,
    HAS_INT16 = 1 << 1,
    HAS_INT64 = 1 << 2,
    HAS_FLOAT16 = 1 << 3,
    HAS_FLOAT64 = 1 << 4,
    BFLOAT16_MATRIX = 1 << 5,
    PRESERVE_NAN32 = 1 << 6,
    PRESERVE_NAN16 = 1 << 7,
    PRESERVE_NAN64 = 1 << 8,
    ROUND_EVEN16 = 1 << 9,
    ATOMIC_FLOAT_ADD = 1 << 10,
    SHARED_ALIASING = 1 << 11,
    SUBGROUPS = 1 << 12,
    COOPERATIVE_MATRIX = 1 << 13,
    ANY_MATRIX = BFLOAT16_MATRIX | COOPERATIVE_MATRIX
};

/* In the order of the bits above. */
static const char *const feature_names[] = {
    "int8",
    "int16",
    "int64",
    "float16",
    "float64",
    "bfloat16_matrix",
    "preserve_nan32",
    "preserve_nan16",
    "preserve_nan64",
    "round_even16",
    "atomic_float_add",
    "shared_aliasing",
    "subgroups",
    "cooperative_matrix",
};

/* A struct of 32-bit fields. It stands for any extension's features, even one newer than the headers. */
typedef struct words {
    VkStructureType sType;
    void *pNext;
    uint32_t fields[16];
} words;

#define TYPE(name) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name
#define MATRIX_FEATURES ((VkStructureType)1000506000)
#define BFLOAT16_FEATURES ((VkStructureType)1000141000)
#define NO_STRUCT VK_STRUCTURE_TYPE_MAX_ENUM
#define NEVER_CORE UINT32_MAX

/* The first few are named because they have properties too. */
enum { FLOAT_CONTROLS, NVIDIA_CORES, AMD_CORES, SUBGROUP_SIZE_CONTROL, MAINTENANCE_4 };

static const struct {
    const char *name;
    uint32_t usable_from, core_from; /* Vulkan versions */
    VkStructureType features;
} extensions[] = {
    {"VK_KHR_shader_float_controls", 0, VK_API_VERSION_1_2, NO_STRUCT},
    {"VK_NV_shader_sm_builtins", 0, NEVER_CORE, NO_STRUCT},
    {"VK_AMD_shader_core_properties2", 0, NEVER_CORE, NO_STRUCT},
    {"VK_EXT_subgroup_size_control", 0, VK_API_VERSION_1_3, TYPE(SUBGROUP_SIZE_CONTROL_FEATURES)},
    {"VK_KHR_maintenance4", 0, VK_API_VERSION_1_3, TYPE(MAINTENANCE_4_FEATURES)},
    {"VK_KHR_16bit_storage", 0, VK_API_VERSION_1_1, TYPE(16BIT_STORAGE_FEATURES)},
    {"VK_KHR_8bit_storage", 0, VK_API_VERSION_1_2, TYPE(8BIT_STORAGE_FEATURES)},
    {"VK_KHR_shader_float16_int8", 0, VK_API_VERSION_1_2, TYPE(SHADER_FLOAT16_INT8_FEATURES)},
    {"VK_KHR_shader_subgroup_extended_types", 0, VK_API_VERSION_1_2, TYPE(SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES)},
    {"VK_KHR_vulkan_memory_model", 0, VK_API_VERSION_1_2, TYPE(VULKAN_MEMORY_MODEL_FEATURES)},
    {"VK_EXT_shader_atomic_float", 0, NEVER_CORE, TYPE(SHADER_ATOMIC_FLOAT_FEATURES_EXT)},
    {"VK_KHR_workgroup_memory_explicit_layout", VK_API_VERSION_1_2, NEVER_CORE,
     TYPE(WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR)},
    {"VK_KHR_cooperative_matrix", 0, NEVER_CORE, MATRIX_FEATURES},
    {"VK_KHR_shader_bfloat16", 0, NEVER_CORE, BFLOAT16_FEATURES},
    {"VK_KHR_portability_subset", 0, NEVER_CORE, NO_STRUCT},
};

/* A VkBool32 in a chain of feature structs. An application may also set it in a struct for a whole Vulkan version. */
typedef struct vulkan_feature {
    uint32_t needed_by; /* with none, it is switched on wherever it is offered */
    VkStructureType type;
    size_t offset;
    VkStructureType version_type;
    size_t version_offset;
} vulkan_feature;

#define BASIC(field) TYPE(FEATURES_2), offsetof(VkPhysicalDeviceFeatures2, features.field), NO_STRUCT, 0
#define EXTENDED(type, name, field) TYPE(type), offsetof(VkPhysicalDevice##name, field), NO_STRUCT, 0
#define PROMOTED(minor, type, name, field)                                                  \
    TYPE(type), offsetof(VkPhysicalDevice##name, field), TYPE(VULKAN_1_##minor##_FEATURES), \
        offsetof(VkPhysicalDeviceVulkan1##minor##Features, field)
#define NEWER(type, position) type, offsetof(words, fields) + 4 * (position), NO_STRUCT, 0
#define ALIASING(field) \
    EXTENDED(WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR, WorkgroupMemoryExplicitLayoutFeaturesKHR, field)

static const vulkan_feature vulkan_features[] = {
    {HAS_INT16 | HAS_FLOAT16, BASIC(shaderInt16)},
    {HAS_INT64, BASIC(shaderInt64)},
    {HAS_FLOAT64, BASIC(shaderFloat64)},
    {HAS_INT16 | HAS_FLOAT16, PROMOTED(1, 16BIT_STORAGE_FEATURES, 16BitStorageFeatures, storageBuffer16BitAccess)},
    {HAS_INT8, PROMOTED(2, 8BIT_STORAGE_FEATURES, 8BitStorageFeatures, storageBuffer8BitAccess)},
    {HAS_INT8, PROMOTED(2, SHADER_FLOAT16_INT8_FEATURES, ShaderFloat16Int8Features, shaderInt8)},
    {HAS_FLOAT16, PROMOTED(2, SHADER_FLOAT16_INT8_FEATURES, ShaderFloat16Int8Features, shaderFloat16)},
    {ANY_MATRIX, PROMOTED(2, VULKAN_MEMORY_MODEL_FEATURES, VulkanMemoryModelFeatures, vulkanMemoryModel)},
    {ANY_MATRIX, PROMOTED(2, VULKAN_MEMORY_MODEL_FEATURES, VulkanMemoryModelFeatures, vulkanMemoryModelDeviceScope)},
    {SUBGROUPS, PROMOTED(3, SUBGROUP_SIZE_CONTROL_FEATURES, SubgroupSizeControlFeatures, subgroupSizeControl)},
    {SUBGROUPS, PROMOTED(3, SUBGROUP_SIZE_CONTROL_FEATURES, SubgroupSizeControlFeatures, computeFullSubgroups)},
    {0, PROMOTED(2, SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES, ShaderSubgroupExtendedTypesFeatures,
                 shaderSubgroupExtendedTypes)},
    {0, PROMOTED(3, MAINTENANCE_4_FEATURES, Maintenance4Features, maintenance4)},
    {ATOMIC_FLOAT_ADD,
     EXTENDED(SHADER_ATOMIC_FLOAT_FEATURES_EXT, ShaderAtomicFloatFeaturesEXT, shaderBufferFloat32AtomicAdd)},
    {ATOMIC_FLOAT_ADD,
     EXTENDED(SHADER_ATOMIC_FLOAT_FEATURES_EXT, ShaderAtomicFloatFeaturesEXT, shaderSharedFloat32AtomicAdd)},
    {SHARED_ALIASING, ALIASING(workgroupMemoryExplicitLayout)},
    {SHARED_ALIASING, ALIASING(workgroupMemoryExplicitLayout8BitAccess)},
    {SHARED_ALIASING, ALIASING(workgroupMemoryExplicitLayout16BitAccess)},
    {ANY_MATRIX, NEWER(MATRIX_FEATURES, 0)},        /* cooperativeMatrix */
    {BFLOAT16_MATRIX, NEWER(BFLOAT16_FEATURES, 0)}, /* shaderBFloat16Type */
    {BFLOAT16_MATRIX, NEWER(BFLOAT16_FEATURES, 2)}, /* shaderBFloat16CooperativeMatrix */
};

#endif
