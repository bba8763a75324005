"""A first-order recursive blur, which runs down and up the columns of an image, and then both ways along its rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..registry import Case

_ALPHA = 0.1  # the weight of each new sample

c, y, x = pu.vars("c y x")


def _by_updates(source: pu.Source, axis: int, alpha: pu.Param) -> pu.Func:
    def at(position: Any) -> tuple[Any, ...]:
        return (c, position, x) if axis == 1 else (c, y, position)

    blur, length = pu.Func("blur", source.shape), source.shape[axis]
    r = pu.RVar("r", length - 1, start=1)
    blur[c, y, x] = source[c, y, x]
    blur[at(r)] = (1 - alpha) * blur[at(r - 1)] + alpha * blur[at(r)]
    blur[at(length - 1 - r)] = (1 - alpha) * blur[at(length - r)] + alpha * blur[at(length - 1 - r)]
    return blur


def _by_scans(source: pu.Source, axis: int, alpha: pu.Param) -> pu.Func:
    position, last = (c, y, x)[axis], source.shape[axis] - 1
    for reverse in (False, True):
        steps, blur = pu.Func("steps", source.shape), pu.Func("blur", source.shape)
        steps[c, y, x] = 1 - alpha, pu.select(position == (last if reverse else 0), 1, alpha) * source[c, y, x]
        blur[c, y, x] = pu.scan(steps, axis, lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), reverse)[c, y, x][1]
        source = blur
    return blur


def reference(image: NDArray[Any]) -> NDArray[Any]:
    result = image.astype(np.float64)
    for axis in (1, 2):
        for lines in (np.moveaxis(result, axis, 0), np.moveaxis(result, axis, 0)[::-1]):
            for n in range(1, len(lines)):
                lines[n] = (1 - _ALPHA) * lines[n - 1] + _ALPHA * lines[n]
    return result


def case(height: int, width: int, by_scan: bool) -> Case:
    image, alpha = pu.Input("image", pu.f32, (3, "H", "W")), pu.Param("alpha", pu.f32)
    blurred = _by_scans if by_scan else _by_updates
    data = np.random.default_rng(0).random((3, height, width), np.float32)
    return Case(
        f"3x{height}x{width}",
        pu.Pipeline("recursive_blur", [image, alpha], blurred(blurred(image, 1, alpha), 2, alpha)),
        arguments=[data, _ALPHA],
        check=lambda result: np.testing.assert_allclose(result, reference(data), rtol=1e-5),
        bytes=2 * data.nbytes,
    )
