"""Puts overlapping patches back into an image. PyTorch's own rule scatters them, which takes atomics."""

from __future__ import annotations

from collections.abc import Sequence

import pumice as pu

from ..promotion import to_dtype, widen
from ..registry import operator
from ..sizes import Extent, flat_index, product
from ..tensor import Index, Tensor, define, reduction_vars
from .slicing import select
from .views import unsqueeze
from .windows import PerAxis, Window, per_axis


def summed_patches(
    columns: Tensor, extents: Sequence[Extent], counts: Sequence[Extent], window: Window, margins: Sequence[int]
) -> Tensor:
    """Each pixel gathers from the patches that cover it. There are `counts` patches along the axes of the image.

    The first patch starts `margins` before the image. Without dilation, only every stride-th tap can land on a given
    pixel, and so the sum skips the others.
    """
    tap_steps = [stride if dilation == 1 else 1 for stride, dilation in zip(window.stride, window.dilation)]
    area, over = product(window.size), reduction_vars([-(-size // step) for size, step in zip(window.size, tap_steps)])

    def element(i: Index) -> pu.Expr:
        patch, taps, covers = [], [], pu.cast(pu.bool_, True)
        for axis, (at, r, step, stride) in enumerate(zip(i[2:], over, tap_steps, window.stride)):
            tap = r if step == 1 else (at + margins[axis]) % step + r * step
            start = at + margins[axis] - tap * window.dilation[axis]
            patch.append(pu.clamp(start // stride, 0, counts[axis] - 1))
            taps.append(pu.minimum(tap, window.size[axis] - 1) if window.size[axis] % step else tap)
            covers &= (start >= 0) & (start % stride == 0) & (start // stride < counts[axis])
            if window.size[axis] % step:
                covers &= tap < window.size[axis]
        term = widen(columns[i[0], i[1] * area + flat_index(taps, window.size), flat_index(patch, counts)])
        return pu.sum(pu.select(covers, term, 0), over)

    return to_dtype(define((columns.shape[0], columns.shape[1] // area, *extents), element, "total"), columns.dtype)


@operator("col2im")
def col2im(
    x: Tensor, output_size: Sequence[Extent], kernel_size: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis
) -> Tensor:
    if x.ndim == 2:
        return select(col2im(unsqueeze(x, 0), output_size, kernel_size, dilation, padding, stride), 0, 0)
    window = Window(
        per_axis(kernel_size, 2, "kernel_size"), per_axis(stride, 2, "stride"), per_axis(dilation, 2, "dilation")
    )
    margins = per_axis(padding, 2, "padding")
    counts = window.positions([extent + 2 * margin for extent, margin in zip(output_size, margins)])
    return summed_patches(x, output_size, counts, window, margins)
