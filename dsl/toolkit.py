"""For those who write tools around Pumice, such as importers, benchmarks and command lines.

It has the classes of a Program's parts, and the helpers with which a tool behaves as Pumice's own do.
"""

from pumice.runtime.driver import install as install_driver
from pumice.runtime.errors import UnknownNameError
from pumice.runtime.files import replacing
from pumice.runtime.format.parts import (
    MAX_EXTENT,
    ArgumentCheck,
    Array,
    BarrierStep,
    Copy,
    Dispatch,
    HostValue,
    Repeat,
    Scalar,
    SizeSpec,
)
from pumice.runtime.garbage import without_cycle_collection
from pumice.runtime.profiles import PROFILES, find_target, target_to_json
from pumice.runtime.spirv_tools import validation_enabled
from pumice.runtime.target import FEATURES, as_targets

__all__ = [
    "FEATURES",
    "MAX_EXTENT",
    "PROFILES",
    "ArgumentCheck",
    "Array",
    "BarrierStep",
    "Copy",
    "Dispatch",
    "HostValue",
    "Repeat",
    "Scalar",
    "SizeSpec",
    "UnknownNameError",
    "as_targets",
    "find_target",
    "install_driver",
    "replacing",
    "target_to_json",
    "validation_enabled",
    "without_cycle_collection",
]
