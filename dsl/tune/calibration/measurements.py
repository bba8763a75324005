"""The raw times of a calibration. The model is derived from these alone, so it can be fitted again without a device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ...tiling.candidates import MatmulConfig


class ProductShape(NamedTuple):
    dtype: str
    rows: int
    columns: int
    depth: int
    # Whether the right operand is stored as `columns` × `depth`, as a dense layer's weights are.
    is_transposed: bool


class ProductTime(NamedTuple):
    shape: ProductShape
    config: MatmulConfig
    seconds: float


@dataclass
class Peaks:
    """What the whole device can do. A multiply-add counts as one operation."""

    operations_per_second: float
    bytes_per_second: float
    dispatch_seconds: float
    # What one workgroup of the largest size can do alone. It has one compute unit to itself.
    workgroup_operations_per_second: float
    # The bytes read in a second, by the number of threads that read them.
    bandwidth_by_threads: dict[int, float]


@dataclass
class Limits:
    """Rates of work under growing pressure on registers. A limit shows as a fall in the rate."""

    # Multiply-adds in a second, by the registers that each thread needs: in ordinary workgroups, and in the largest.
    by_registers: dict[int, float]
    by_registers_in_largest_workgroup: dict[int, float]
    # Loads in a second, by the number in a thread's straight-line code.
    by_loads: dict[int, float]
    # An f32 product's multiply-adds in a second, by the depth of its unrolled K-tile.
    by_depth: dict[int, float] = field(default_factory=dict)


@dataclass
class Measurements:
    peaks: Peaks
    limits: Limits | None  # These are measured only if the model doesn't start from a known family.
    products: list[ProductTime] = field(default_factory=list)
