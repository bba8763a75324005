"""What a physical device can do: its Target, and the Vulkan features to switch on for it."""

from __future__ import annotations

from typing import Any

from .. import dtypes
from ..families import PREFERRED_SUBGROUP_SIZES, TYPICAL_COMPUTE_UNITS, identify_family
from ..quirks import QUIRKS, active_quirks
from ..target import MatrixShape, Target
from .instance import DeviceInfo
from .vk import Handle, chain, instance_function, listed, newer_struct, struct, text, vk

_NEVER_CORE = (9, 9)

# Each extension that we use: the Vulkan version that absorbed it, and its VkPhysicalDevice... struct of features.
_EXTENSIONS = {
    "VK_KHR_16bit_storage": ((1, 1), "16BitStorageFeatures"),
    "VK_KHR_8bit_storage": ((1, 2), "8BitStorageFeatures"),
    "VK_KHR_shader_float16_int8": ((1, 2), "ShaderFloat16Int8Features"),
    "VK_KHR_shader_subgroup_extended_types": ((1, 2), "ShaderSubgroupExtendedTypesFeatures"),
    "VK_KHR_vulkan_memory_model": ((1, 2), "VulkanMemoryModelFeatures"),
    "VK_KHR_shader_float_controls": ((1, 2), None),
    "VK_EXT_subgroup_size_control": ((1, 3), "SubgroupSizeControlFeatures"),
    "VK_KHR_maintenance4": ((1, 3), "Maintenance4Features"),
    "VK_EXT_shader_atomic_float": (_NEVER_CORE, "ShaderAtomicFloatFeaturesEXT"),
    "VK_KHR_workgroup_memory_explicit_layout": (_NEVER_CORE, "WorkgroupMemoryExplicitLayoutFeaturesKHR"),
    "VK_KHR_cooperative_matrix": (_NEVER_CORE, "CooperativeMatrixFeaturesKHR"),
    "VK_KHR_shader_bfloat16": (_NEVER_CORE, "ShaderBfloat16FeaturesKHR"),
    "VK_KHR_pipeline_executable_properties": (_NEVER_CORE, "PipelineExecutablePropertiesFeaturesKHR"),
    "VK_KHR_portability_subset": (_NEVER_CORE, None),
}
_PROPERTIES = {
    "VK_KHR_shader_float_controls": "FloatControlsProperties",
    "VK_EXT_subgroup_size_control": "SubgroupSizeControlProperties",
    "VK_KHR_maintenance4": "Maintenance4Properties",
    "VK_NV_shader_sm_builtins": "ShaderSMBuiltinsPropertiesNV",
    "VK_AMD_shader_core_properties2": "ShaderCoreProperties2AMD",
}
_NEWER_STRUCTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "ShaderBfloat16FeaturesKHR": (
        1000141000,
        ("shaderBFloat16Type", "shaderBFloat16DotProduct", "shaderBFloat16CooperativeMatrix"),
    ),
}

# The Vulkan features, then the properties, behind each of a Target's features.
_MEMORY_MODEL = ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
_NEEDS = {
    "int8": ("shaderInt8", "storageBuffer8BitAccess"),
    "int16": ("shaderInt16", "storageBuffer16BitAccess"),
    "int64": ("shaderInt64",),
    "float16": ("shaderFloat16", "shaderInt16", "storageBuffer16BitAccess"),
    "float64": ("shaderFloat64",),
    "bfloat16_matrix": ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix", "cooperativeMatrix", *_MEMORY_MODEL),
    "atomic_float_add": ("shaderBufferFloat32AtomicAdd", "shaderSharedFloat32AtomicAdd"),
    "shared_aliasing": tuple(f"workgroupMemoryExplicitLayout{part}" for part in ("", "8BitAccess", "16BitAccess")),
    "subgroups": ("subgroupSizeControl", "computeFullSubgroups"),
    "cooperative_matrix": ("cooperativeMatrix", *_MEMORY_MODEL),
}
_FLOAT_CONTROLS = {
    "preserve_nan16": "shaderSignedZeroInfNanPreserveFloat16",
    "preserve_nan32": "shaderSignedZeroInfNanPreserveFloat32",
    "preserve_nan64": "shaderSignedZeroInfNanPreserveFloat64",
    "round_even16": "shaderRoundingModeRTEFloat16",
}
_ALSO_ENABLED = ("maintenance4", "shaderSubgroupExtendedTypes", "pipelineExecutableInfo", *_MEMORY_MODEL)
_COMPONENT_TYPES = {0: dtypes.f16, 1: dtypes.f32, 3: dtypes.i8, 5: dtypes.i32, 7: dtypes.u8, 9: dtypes.u32}
_COMPONENT_TYPES[1000141000] = dtypes.bf16


def _new(name: str) -> Any:
    if name in _NEWER_STRUCTS:
        structure_type, words = _NEWER_STRUCTS[name]
        return newer_struct(structure_type, *words)
    return struct("VkPhysicalDevice" + name)


def _field(structs: list[Any], name: str, default: int = 0) -> int:
    """A field of whichever struct has it. Field names are unique across Vulkan's features and properties."""
    return next((int(getattr(holder, name)) for holder in structs if hasattr(holder, name)), default)


class Capabilities:
    def __init__(self, instance: Handle, info: DeviceInfo) -> None:
        self._instance, self._info = instance, info
        self._version = min(info.vulkan_version, (1, 3))
        offered = listed("VkExtensionProperties", vk.vkEnumerateDeviceExtensionProperties, info.handle, vk.NULL)
        available = {text(entry.extensionName) for entry in offered}
        if self._version < (1, 2):  # it needs SPIR-V newer than Vulkan 1.1's
            available.discard("VK_KHR_workgroup_memory_explicit_layout")
        core = {name for name, (version, _) in _EXTENSIONS.items() if version <= self._version}
        self.extensions = [name for name in _EXTENSIONS if name in available - core]
        available |= core

        self._properties = [_new("SubgroupProperties"), _new("Maintenance3Properties")]
        self._properties += [_new(name) for extension, name in _PROPERTIES.items() if extension in available]
        self._head = chain(_new("Properties2"), self._properties)
        vk.vkGetPhysicalDeviceProperties2(info.handle, self._head)
        self.limits: Handle = self._head.properties.limits

        self._feature_structs = [name for key, (_, name) in _EXTENSIONS.items() if name and key in available]
        offered_head, offered_features = self._blank_features()
        vk.vkGetPhysicalDeviceFeatures2(info.handle, offered_head)
        features = {name for name, needs in _NEEDS.items() if all(_field(offered_features, need) for need in needs)}
        if not self._can_pin_subgroups():
            features.discard("subgroups")
        enabled = {need for name in features for need in _NEEDS[name]}
        enabled |= {name for name in _ALSO_ENABLED if _field(offered_features, name)}
        self.enabled_features, self._enabled = self._blank_features()
        for name in enabled:
            setattr(next(holder for holder in self._enabled if hasattr(holder, name)), name, 1)
        features |= {name for name, need in _FLOAT_CONTROLS.items() if self._property(need)}

        self.has_statistics = "pipelineExecutableInfo" in enabled
        self.subgroup_sizes = range(self._property("minSubgroupSize"), self._property("maxSubgroupSize") + 1)
        self.max_allocation = min(self._property("maxMemoryAllocationSize"), self._property("maxBufferSize", 1 << 62))
        self.quirks = active_quirks(info.vendor_id, info.driver_version)
        base = self._head.properties
        # Whatever a driver has compiled is only good for the same driver on the same hardware.
        self.driver_key = repr((base.vendorID, base.deviceID, base.driverVersion, list(base.pipelineCacheUUID)))
        self.target = self._target(frozenset(features))

    def _blank_features(self) -> tuple[Handle, list[Any]]:
        extensions = [_new(name) for name in self._feature_structs]
        head = chain(_new("Features2"), extensions)
        return head, [head.features, *extensions]

    def _property(self, name: str, default: int = 0) -> int:
        return _field(self._properties, name, default)

    def _can_pin_subgroups(self) -> bool:
        stages = self._property("supportedStages") & self._property("requiredSubgroupSizeStages")
        shuffles = self._property("supportedOperations") & vk.SUBGROUP_FEATURE_SHUFFLE_BIT
        return bool(stages & vk.SHADER_STAGE_COMPUTE_BIT and shuffles)

    def _target(self, features: frozenset[str]) -> Target:
        limits, is_cpu = self.limits, self._info.kind == "cpu"
        subgroup_size = self._property("subgroupSize") if "subgroups" in features else 0
        shapes = self._matrix_shapes(features) if "cooperative_matrix" in features else ()
        columns, narrowest = [shape.columns for shape in shapes], self.subgroup_sizes.start or None
        family = "" if is_cpu else identify_family(self._info.name, features, columns, self._info.vendor_id, narrowest)
        if subgroup_size and PREFERRED_SUBGROUP_SIZES.get(family) in self.subgroup_sizes:
            subgroup_size = PREFERRED_SUBGROUP_SIZES[family]
        units = self._property("shaderSMCount") or self._property("activeComputeUnitCount")
        return Target(
            name=self._info.name,
            vulkan_version=self._version,
            features=features,
            max_invocations=limits.maxComputeWorkGroupInvocations,
            max_workgroup_size=tuple(limits.maxComputeWorkGroupSize),
            max_workgroups=tuple(limits.maxComputeWorkGroupCount),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
            max_buffer_bytes=limits.maxStorageBufferRange,
            max_sampled_images=limits.maxPerStageDescriptorSampledImages,
            max_storage_images=limits.maxPerStageDescriptorStorageImages,
            max_image_2d=limits.maxImageDimension2D,
            max_image_3d=limits.maxImageDimension3D,
            subgroup_size=subgroup_size,
            max_subgroups=self._property("maxComputeWorkgroupSubgroups", Target.max_subgroups),
            matrix_shapes=shapes,
            quirks=frozenset(name for name in self.quirks if QUIRKS[name].affects_compiler),
            is_cpu=is_cpu,
            compute_units=units or TYPICAL_COMPUTE_UNITS.get(family, Target.compute_units),
            family=family,
        )

    def _matrix_shapes(self, features: frozenset[str]) -> tuple[MatrixShape, ...]:
        query = instance_function(self._instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        usable = {
            code: dtype
            for code, dtype in _COMPONENT_TYPES.items()
            if dtype is not dtypes.bf16 or "bfloat16_matrix" in features
        }
        shapes = (
            MatrixShape(entry.MSize, entry.NSize, entry.KSize, usable[entry.AType], usable[entry.CType])
            for entry in listed("VkCooperativeMatrixPropertiesKHR", query, self._info.handle)
            if entry.scope == vk.SCOPE_SUBGROUP_KHR and not entry.saturatingAccumulation
            if entry.AType == entry.BType and entry.CType == entry.ResultType
            if entry.AType in usable and entry.CType in usable
        )
        return tuple(dict.fromkeys(shapes))
