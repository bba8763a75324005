"""What the compiler may assume of a device."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from .device_model import DeviceModel
from .dtypes import DType
from .errors import ArgumentError
from .families import CPU, FAMILIES, identify_family
from .named_targets import NAMED_TARGETS

# Each optional capability, and the Vulkan features that a device must have to claim it.
FEATURES = {
    "int8": "shaderInt8 and storageBuffer8BitAccess",
    "int16": "shaderInt16 and storageBuffer16BitAccess",
    "int64": "shaderInt64",
    "float16": "shaderFloat16, shaderInt16 and storageBuffer16BitAccess",
    "float64": "shaderFloat64",
    "bfloat16_matrix": "shaderBFloat16Type and shaderBFloat16CooperativeMatrix",
    "preserve_nan32": "shaderSignedZeroInfNanPreserveFloat32",
    "preserve_nan16": "shaderSignedZeroInfNanPreserveFloat16",
    "preserve_nan64": "shaderSignedZeroInfNanPreserveFloat64",
    "round_even16": "shaderRoundingModeRTEFloat16",
    "round_even32": "shaderRoundingModeRTEFloat32",
    "round_even64": "shaderRoundingModeRTEFloat64",
    "atomic_float_add": "shaderBufferFloat32AtomicAdd and shaderSharedFloat32AtomicAdd",
    "integer_dot": "shaderIntegerDotProduct",
    "shared_aliasing": "workgroupMemoryExplicitLayout, with its 8- and 16-bit access",
    "subgroups": "subgroupSizeControl, computeFullSubgroups, and subgroup shuffles in compute shaders",
    "cooperative_matrix": "cooperativeMatrix and vulkanMemoryModel (with device scope)",
    "atomic_int64": "shaderBufferInt64Atomics",
}


@dataclass(frozen=True)
class MatrixShape:
    """A product that a subgroup's matrix unit does in one step: (rows × depth) by (depth × columns)."""

    rows: int
    columns: int
    depth: int
    operand: DType
    accumulator: DType


@dataclass(frozen=True)
class Target:
    """Features and limits. The defaults are Vulkan 1.1's guaranteed minimum."""

    name: str = "portable"
    vulkan_version: tuple[int, int] = (1, 1)
    features: frozenset[str] = field(default_factory=frozenset)
    max_invocations: int = 128
    max_workgroup_size: tuple[int, int, int] = (128, 128, 64)
    max_workgroups: tuple[int, int, int] = (65535, 65535, 65535)
    max_shared_bytes: int = 16384
    max_storage_buffers: int = 4
    max_buffer_bytes: int = 1 << 27
    max_sampled_images: int = 16
    max_storage_images: int = 4
    max_image_2d: int = 4096
    max_image_3d: int = 256
    # With the "subgroups" feature, the size that kernels which use subgroups are usually pinned to.
    subgroup_size: int = 0
    # The most subgroups in the workgroup of a pinned kernel. It may be a tighter limit than max_invocations.
    max_subgroups: int = 32
    matrix_shapes: tuple[MatrixShape, ...] = ()
    # Driver faults that change what the compiler emits.
    quirks: frozenset[str] = field(default_factory=frozenset)
    # Hints for choosing schedules. They never affect whether a program runs.
    is_cpu: bool = False
    compute_units: int = 16
    # The family of GPUs whose default model applies. If it is left empty, it is told from the name and the features.
    family: str = ""
    # A model that was measured on the device, by `pumice calibrate`. It replaces the family's.
    calibration: DeviceModel | None = None
    # The narrowest and widest size that a kernel can be pinned to, on a device that offers a choice.
    subgroup_size_range: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if self.family and self.family not in FAMILIES:
            raise ArgumentError(f"There is no family {self.family!r} of devices. Give one of {', '.join(FAMILIES)}.")

    @cached_property
    def model(self) -> DeviceModel:
        """How fast the device is, for choosing schedules."""
        return self.calibration or self._family_model

    @property
    def _family_model(self) -> DeviceModel:
        columns = [shape.columns for shape in self.matrix_shapes]
        return CPU if self.is_cpu else FAMILIES[self.family or identify_family(self.name, self.features, columns)]

    @cached_property
    def may_shrink_shared_vectors(self) -> bool:
        """Whether its driver may have that quirk. A program for no GPU in particular must suit them all."""
        return "shrinks_shared_vectors" in self.quirks or self._family_model.family == "portable"

    @property
    def can_alias_shared(self) -> bool:
        """Whether a kernel may lay out shared memory itself, and view it in several types."""
        return "shared_aliasing" in self.features and self.vulkan_version >= (1, 2)

    @staticmethod
    def portable() -> Target:
        """What every Vulkan 1.1 device offers."""
        return Target()

    @staticmethod
    def named(name: str) -> Target:
        """A built-in target, such as "amd-rdna3", for building when the device isn't at hand."""
        if name not in NAMED_TARGETS:
            raise ArgumentError(f"There is no target named {name!r}. The names are {', '.join(NAMED_TARGETS)}.")
        fields = dict(NAMED_TARGETS[name])
        shapes = tuple(MatrixShape(*shape) for shape in fields.pop("matrix_shapes", ()))
        return Target(name=name, matrix_shapes=shapes, **fields)


def as_target(target: object) -> Target:
    """What a `target=` argument stands for."""
    match target:
        case None:
            return Target.portable()
        case Target():
            return target
        case str():
            return Target.named(target)
    raise ArgumentError(f"target= takes a pu.Target, such as device.target, or the name of one, not {target!r:.60}.")


def as_targets(targets: object) -> list[Target]:
    """What a `target=` argument that may be a list stands for. A target that is named twice counts once."""
    if not isinstance(targets, list | tuple):
        return [as_target(targets)]
    if not targets:
        raise ArgumentError('target= is an empty list. Name at least one target, such as "portable".')
    found = list(map(as_target, targets))
    return [target for position, target in enumerate(found) if target not in found[:position]]
