"""The geometry of ONNX's convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ..builder import shape_of
from ..sizes import Number, ceil_div, floor_div, larger
from .axes import require_length

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
Numbers = Sequence[int]


def halves(total: Number, auto_pad: str) -> tuple[Number, Number]:
    """The margins before and after. With SAME_UPPER an odd element goes after, and otherwise before."""
    half = floor_div(total, 2)
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


@dataclass(frozen=True)
class Geometry:
    """Each field has an entry for each axis after the batch and the channels."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    margins: list[tuple[Number, Number]]

    @staticmethod
    def of(
        x: TensorValue, kernel: Numbers, strides: Numbers, dilations: Numbers, pads: Numbers, auto_pad: str
    ) -> Geometry:
        rank = len(kernel)
        if not 1 <= rank <= 3:
            raise pu.UnsupportedError(f"its window has {rank} axes, and may have one to three")
        if len(x.shape) != rank + 2:
            raise pu.ArgumentError(f"its input has rank {len(x.shape)}, but its window needs rank {rank + 2}")
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * (2 * rank)
        for what, numbers, length in (
            ("strides", strides, rank),
            ("dilations", dilations, rank),
            ("pads", pads, 2 * rank),
        ):
            require_length(numbers, length, what)
        if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
            raise pu.FormatError("its kernel, strides and dilations must be positive, and its pads not negative")
        found = Geometry([*kernel], [*strides], [*dilations], [*zip(pads, pads[rank:])])
        if auto_pad == "VALID":
            found.margins[:] = [(0, 0)] * rank
        elif auto_pad.startswith("SAME"):
            axes = zip(shape_of(x)[2:], strides, found.reach)
            found.margins[:] = [
                halves(larger((ceil_div(n, s) - 1) * s + reach - n, 0), auto_pad) for n, s, reach in axes
            ]
        return found

    @property
    def reach(self) -> list[int]:
        """The distance from the first tap to the last, counting both."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations)]
