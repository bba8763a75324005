"""The geometry of a window that slides over a tensor's last axes, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pumice as pu

from ..sizes import Extent, Shape, fixed, same

PerAxis = int | Sequence[int]


def per_axis(given: PerAxis, count: int, what: str) -> list[int]:
    numbers = [fixed(number, what) for number in (given if isinstance(given, Sequence) else [given])]
    if len(numbers) not in (1, count):
        raise pu.UnsupportedError(f"{what} has {len(numbers)} entries for {count} axes")
    return numbers * (count // len(numbers))


def axis_names(count: int) -> str:
    return "zyx"[3 - count :]


def times(position: Any, factor: int) -> Any:
    return position if factor == 1 else position * factor


@dataclass(frozen=True)
class Window:
    size: Sequence[Extent]
    stride: Sequence[int]
    dilation: Sequence[int]

    @property
    def reach(self) -> Shape:
        """The distance from the first tap to the last along each axis, counting both."""
        return tuple(times(size - 1, dilation) + 1 for size, dilation in zip(self.size, self.dilation))

    def taps(self) -> list[pu.RVar]:
        return [pu.RVar(f"k{name}", size) for name, size in zip(axis_names(len(self.size)), self.size)]

    def positions(self, padded_shape: Sequence[Extent]) -> Shape:
        """How many windows fit along each axis."""
        room = [extent if same(reach, 1) else extent + 1 - reach for extent, reach in zip(padded_shape, self.reach)]
        return tuple(n if stride == 1 else (n + stride - 1) // stride for n, stride in zip(room, self.stride))

    def at(self, position: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
        return [times(p, s) + times(k, d) for p, k, s, d in zip(position, tap, self.stride, self.dilation)]
