/* Generated from the Python runtime's tables by dsl/aot/c_device_tables.py. Edits will be lost. */
#ifndef PUMICE_DEVICE_TABLES_H
#define PUMICE_DEVICE_TABLES_H
/* clang-format off */

enum {
    PUMICE_FEATURE_INT8 = 1 << 0,
    PUMICE_FEATURE_INT16 = 1 << 1,
    PUMICE_FEATURE_INT64 = 1 << 2,
    PUMICE_FEATURE_FLOAT16 = 1 << 3,
    PUMICE_FEATURE_FLOAT64 = 1 << 4,
    PUMICE_FEATURE_BFLOAT16_MATRIX = 1 << 5,
    PUMICE_FEATURE_PRESERVE_NAN32 = 1 << 6,
    PUMICE_FEATURE_PRESERVE_NAN16 = 1 << 7,
    PUMICE_FEATURE_PRESERVE_NAN64 = 1 << 8,
    PUMICE_FEATURE_ROUND_EVEN16 = 1 << 9,
    PUMICE_FEATURE_ROUND_EVEN32 = 1 << 10,
    PUMICE_FEATURE_ROUND_EVEN64 = 1 << 11,
    PUMICE_FEATURE_ATOMIC_FLOAT_ADD = 1 << 12,
    PUMICE_FEATURE_SHARED_ALIASING = 1 << 13,
    PUMICE_FEATURE_SUBGROUPS = 1 << 14,
    PUMICE_FEATURE_COOPERATIVE_MATRIX = 1 << 15
};

enum {
    PUMICE_QUIRK_SERIAL_PREPACK = 1 << 0,
    PUMICE_QUIRK_SHORT_LOOPS = 1 << 1,
    PUMICE_QUIRK_SHRINKS_SHARED_VECTORS = 1 << 2,
    PUMICE_QUIRK_HIDDEN_FRAGMENTS = 1 << 3,
    PUMICE_QUIRK_STAGED_TRANSFERS = 1 << 4,
    PUMICE_QUIRK_UNCACHED_MEMORY = 1 << 5,
    PUMICE_QUIRK_SHORT_SUBMISSIONS = 1 << 6,
    PUMICE_QUIRK_NO_TIMESTAMPS = 1 << 7,
    PUMICE_QUIRK_NO_MATRIX_UNITS = 1 << 8,
    PUMICE_QUIRK_NO_SUBGROUPS = 1 << 9,
    PUMICE_QUIRK_NO_FLOAT16 = 1 << 10
};

enum {
    PUMICE_TRAIT_INTEGRATED = 1 << 0,
    PUMICE_TRAIT_NARROW_SUBGROUPS = 1 << 1,
    PUMICE_TRAIT_SLOW_MIXED_DOT = 1 << 2
};

enum {
    PUMICE_EXTENSION_KHR_16BIT_STORAGE,
    PUMICE_EXTENSION_KHR_8BIT_STORAGE,
    PUMICE_EXTENSION_KHR_SHADER_FLOAT16_INT8,
    PUMICE_EXTENSION_KHR_SHADER_SUBGROUP_EXTENDED_TYPES,
    PUMICE_EXTENSION_KHR_VULKAN_MEMORY_MODEL,
    PUMICE_EXTENSION_KHR_SHADER_FLOAT_CONTROLS,
    PUMICE_EXTENSION_EXT_SUBGROUP_SIZE_CONTROL,
    PUMICE_EXTENSION_KHR_MAINTENANCE4,
    PUMICE_EXTENSION_EXT_SHADER_ATOMIC_FLOAT,
    PUMICE_EXTENSION_KHR_WORKGROUP_MEMORY_EXPLICIT_LAYOUT,
    PUMICE_EXTENSION_KHR_COOPERATIVE_MATRIX,
    PUMICE_EXTENSION_KHR_SHADER_BFLOAT16,
    PUMICE_EXTENSION_KHR_PIPELINE_EXECUTABLE_PROPERTIES,
    PUMICE_EXTENSION_KHR_PORTABILITY_SUBSET,
    PUMICE_EXTENSION_KHR_DRIVER_PROPERTIES,
    PUMICE_EXTENSION_KHR_SHADER_INTEGER_DOT_PRODUCT,
    PUMICE_EXTENSION_NV_SHADER_SM_BUILTINS,
    PUMICE_EXTENSION_AMD_SHADER_CORE_PROPERTIES2
};

#define PUMICE_FEATURE_NAMES \
    "int8", \
    "int16", \
    "int64", \
    "float16", \
    "float64", \
    "bfloat16_matrix", \
    "preserve_nan32", \
    "preserve_nan16", \
    "preserve_nan64", \
    "round_even16", \
    "round_even32", \
    "round_even64", \
    "atomic_float_add", \
    "shared_aliasing", \
    "subgroups", \
    "cooperative_matrix"

#define PUMICE_EXTENSION_ROWS \
    {"VK_KHR_16bit_storage", VK_API_VERSION_1_1, VK_API_VERSION_1_1, 1000083000, false}, \
    {"VK_KHR_8bit_storage", VK_API_VERSION_1_1, VK_API_VERSION_1_2, 1000177000, false}, \
    {"VK_KHR_shader_float16_int8", VK_API_VERSION_1_1, VK_API_VERSION_1_2, 1000082000, false}, \
    {"VK_KHR_shader_subgroup_extended_types", VK_API_VERSION_1_1, VK_API_VERSION_1_2, 1000175000, false}, \
    {"VK_KHR_vulkan_memory_model", VK_API_VERSION_1_1, VK_API_VERSION_1_2, 1000211000, false}, \
    {"VK_KHR_shader_float_controls", VK_API_VERSION_1_1, VK_API_VERSION_1_2, 0, false}, \
    {"VK_EXT_subgroup_size_control", VK_API_VERSION_1_1, VK_API_VERSION_1_3, 1000225002, false}, \
    {"VK_KHR_maintenance4", VK_API_VERSION_1_1, VK_API_VERSION_1_3, 1000413000, false}, \
    {"VK_EXT_shader_atomic_float", VK_API_VERSION_1_1, UINT32_MAX, 1000260000, false}, \
    {"VK_KHR_workgroup_memory_explicit_layout", VK_API_VERSION_1_2, UINT32_MAX, 1000336000, false}, \
    {"VK_KHR_cooperative_matrix", VK_API_VERSION_1_1, UINT32_MAX, 1000506000, false}, \
    {"VK_KHR_shader_bfloat16", VK_API_VERSION_1_1, UINT32_MAX, 1000141000, false}, \
    {"VK_KHR_pipeline_executable_properties", VK_API_VERSION_1_1, UINT32_MAX, 1000269000, false}, \
    {"VK_KHR_portability_subset", VK_API_VERSION_1_1, UINT32_MAX, 0, false}, \
    {"VK_KHR_driver_properties", VK_API_VERSION_1_1, VK_API_VERSION_1_2, 0, true}, \
    {"VK_KHR_shader_integer_dot_product", VK_API_VERSION_1_1, VK_API_VERSION_1_3, 0, true}, \
    {"VK_NV_shader_sm_builtins", VK_API_VERSION_1_1, UINT32_MAX, 0, true}, \
    {"VK_AMD_shader_core_properties2", VK_API_VERSION_1_1, UINT32_MAX, 0, true}

#define PUMICE_FLAG_ROWS \
    {PUMICE_FEATURE_INT8, false, PROMOTED(1000082000, 1, 2, shaderInt8)}, \
    {PUMICE_FEATURE_INT8, false, PROMOTED(1000177000, 0, 2, storageBuffer8BitAccess)}, \
    {PUMICE_FEATURE_INT16 | PUMICE_FEATURE_FLOAT16, false, BASIC(shaderInt16)}, \
    {PUMICE_FEATURE_INT16 | PUMICE_FEATURE_FLOAT16, false, PROMOTED(1000083000, 0, 1, storageBuffer16BitAccess)}, \
    {PUMICE_FEATURE_INT64, false, BASIC(shaderInt64)}, \
    {PUMICE_FEATURE_FLOAT16, false, PROMOTED(1000082000, 0, 2, shaderFloat16)}, \
    {PUMICE_FEATURE_FLOAT64, false, BASIC(shaderFloat64)}, \
    {PUMICE_FEATURE_BFLOAT16_MATRIX, false, EXTENDED(1000141000, 0) /* shaderBFloat16Type */}, \
    {PUMICE_FEATURE_BFLOAT16_MATRIX, false, EXTENDED(1000141000, 2) /* shaderBFloat16CooperativeMatrix */}, \
    {PUMICE_FEATURE_BFLOAT16_MATRIX | PUMICE_FEATURE_COOPERATIVE_MATRIX, false, EXTENDED(1000506000, 0) /* cooperativeMatrix */}, \
    {PUMICE_FEATURE_BFLOAT16_MATRIX | PUMICE_FEATURE_COOPERATIVE_MATRIX, true, PROMOTED(1000211000, 0, 2, vulkanMemoryModel)}, \
    {PUMICE_FEATURE_BFLOAT16_MATRIX | PUMICE_FEATURE_COOPERATIVE_MATRIX, true, PROMOTED(1000211000, 1, 2, vulkanMemoryModelDeviceScope)}, \
    {PUMICE_FEATURE_ATOMIC_FLOAT_ADD, false, EXTENDED(1000260000, 1) /* shaderBufferFloat32AtomicAdd */}, \
    {PUMICE_FEATURE_ATOMIC_FLOAT_ADD, false, EXTENDED(1000260000, 5) /* shaderSharedFloat32AtomicAdd */}, \
    {PUMICE_FEATURE_SHARED_ALIASING, false, EXTENDED(1000336000, 0) /* workgroupMemoryExplicitLayout */}, \
    {PUMICE_FEATURE_SHARED_ALIASING, false, EXTENDED(1000336000, 2) /* workgroupMemoryExplicitLayout8BitAccess */}, \
    {PUMICE_FEATURE_SHARED_ALIASING, false, EXTENDED(1000336000, 3) /* workgroupMemoryExplicitLayout16BitAccess */}, \
    {PUMICE_FEATURE_SUBGROUPS, false, PROMOTED(1000225002, 0, 3, subgroupSizeControl)}, \
    {PUMICE_FEATURE_SUBGROUPS, false, PROMOTED(1000225002, 1, 3, computeFullSubgroups)}, \
    {0, true, PROMOTED(1000413000, 0, 3, maintenance4)}, \
    {0, true, PROMOTED(1000175000, 0, 2, shaderSubgroupExtendedTypes)}, \
    {0, true, EXTENDED(1000269000, 0) /* pipelineExecutableInfo */}

#define PUMICE_FLOAT_CONTROL_ROWS \
    {PUMICE_FEATURE_PRESERVE_NAN16, offsetof(VkPhysicalDeviceFloatControlsProperties, shaderSignedZeroInfNanPreserveFloat16)}, \
    {PUMICE_FEATURE_PRESERVE_NAN32, offsetof(VkPhysicalDeviceFloatControlsProperties, shaderSignedZeroInfNanPreserveFloat32)}, \
    {PUMICE_FEATURE_PRESERVE_NAN64, offsetof(VkPhysicalDeviceFloatControlsProperties, shaderSignedZeroInfNanPreserveFloat64)}, \
    {PUMICE_FEATURE_ROUND_EVEN16, offsetof(VkPhysicalDeviceFloatControlsProperties, shaderRoundingModeRTEFloat16)}, \
    {PUMICE_FEATURE_ROUND_EVEN32, offsetof(VkPhysicalDeviceFloatControlsProperties, shaderRoundingModeRTEFloat32)}, \
    {PUMICE_FEATURE_ROUND_EVEN64, offsetof(VkPhysicalDeviceFloatControlsProperties, shaderRoundingModeRTEFloat64)}

#define PUMICE_TIED_ROUNDING_ROWS \
    PUMICE_FEATURE_ROUND_EVEN16 | PUMICE_FEATURE_ROUND_EVEN64, \
    0, \
    PUMICE_FEATURE_ROUND_EVEN16 | PUMICE_FEATURE_ROUND_EVEN32 | PUMICE_FEATURE_ROUND_EVEN64

#define PUMICE_QUIRK_ROWS \
    {"serial_prepack", 0}, \
    {"short_loops", 0}, \
    {"shrinks_shared_vectors", 0}, \
    {"hidden_fragments", 0}, \
    {"staged_transfers", 0}, \
    {"uncached_memory", 0}, \
    {"short_submissions", 0}, \
    {"no_timestamps", 0}, \
    {"no_matrix_units", PUMICE_FEATURE_COOPERATIVE_MATRIX | PUMICE_FEATURE_BFLOAT16_MATRIX}, \
    {"no_subgroups", PUMICE_FEATURE_SUBGROUPS | PUMICE_FEATURE_COOPERATIVE_MATRIX | PUMICE_FEATURE_BFLOAT16_MATRIX}, \
    {"no_float16", PUMICE_FEATURE_FLOAT16 | PUMICE_FEATURE_COOPERATIVE_MATRIX | PUMICE_FEATURE_BFLOAT16_MATRIX}

#define PUMICE_DRIVER_PATTERN_ROWS \
    {PUMICE_QUIRK_SERIAL_PREPACK, 0x1010, 0, 0x0, 0}, \
    {PUMICE_QUIRK_SHORT_LOOPS, 0x10005, 13, 0x6801000, 0}, \
    {PUMICE_QUIRK_SHRINKS_SHARED_VECTORS, 0x0, 3, 0x0, 0}, \
    {PUMICE_QUIRK_SHRINKS_SHARED_VECTORS, 0x0, 18, 0x0, 0}, \
    {PUMICE_QUIRK_SHORT_SUBMISSIONS, 0x0, 0, 0x0, PUMICE_TRAIT_INTEGRATED}, \
    {PUMICE_QUIRK_NO_MATRIX_UNITS, 0x1002, 1, 0x0, PUMICE_TRAIT_SLOW_MIXED_DOT}, \
    {PUMICE_QUIRK_NO_MATRIX_UNITS, 0x1002, 2, 0x0, PUMICE_TRAIT_SLOW_MIXED_DOT}, \
    {PUMICE_QUIRK_NO_MATRIX_UNITS, 0x8086, 0, 0x0, PUMICE_TRAIT_NARROW_SUBGROUPS}

#define PUMICE_MAX_DISPATCHES 256
#define PUMICE_INVOCATIONS_PER_WORK 32768
#define PUMICE_MAX_INVOCATIONS_PER_UNIT 2097152
#define PUMICE_FIRST_INVOCATIONS 262144
#define PUMICE_MIN_INVOCATIONS 16384
#define PUMICE_TARGET_SECONDS 0.1
#define PUMICE_MAX_GROWTH 4
#define PUMICE_MAX_MEASUREMENTS 6

/* clang-format on */
#endif
