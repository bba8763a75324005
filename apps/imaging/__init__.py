"""Nine image pipelines for any image size. Colour images are planar: [channel, y, x].

Each module has an `algorithm()`, which returns a Pipeline, and a `schedule(pipeline, target)` with tunable options.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from . import bilateral_grid, blur, harris, hist, local_laplacian, max_filter, nl_means, stencil_chain, unsharp
from .common import PixelTile as Tile

__all__ = ["APPS", "App", "Tile"]

Photo = NDArray[np.uint8]  # [y, x, channel], as image libraries load it


@dataclass(frozen=True)
class App:
    algorithm: Callable[..., pu.Pipeline]
    schedule: Callable[..., pu.Schedule]
    arguments: Callable[[Photo], dict[str, Any]]  # the keyword arguments of a call on this photo
    tolerance: float  # the absolute difference between two right results that rounding can explain
    benchmark_shape: tuple[int, int] = (2560, 1536)

    def build(self, target: pu.Target, **options: Any) -> tuple[pu.Pipeline, pu.Schedule]:
        """The algorithm, and its schedule for `target` with these options."""
        pipeline = self.algorithm()
        return pipeline, self.schedule(pipeline, target, **options)

    def benchmark_arguments(self, photo: Photo) -> dict[str, Any]:
        """`arguments` for the photo, cropped or mirrored outwards to `benchmark_shape`."""
        height, width = self.benchmark_shape
        photo = photo[:height, :width]
        margins = ((0, height - photo.shape[0]), (0, width - photo.shape[1]), (0, 0))
        return self.arguments(np.pad(photo, margins, mode="symmetric"))


def _image(dtype: type[np.generic], gray: bool = False, **params: float) -> Callable[[Photo], dict[str, Any]]:
    """Converts a photo to planes, or to luma, that span an integer type's range or else [0, 1]."""

    def arguments(photo: Photo) -> dict[str, Any]:
        if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3:
            raise pu.ArgumentError(
                f"the photo is {photo.dtype} of shape {photo.shape}; convert it to uint8 of shape (height, width, 3)"
            )
        values = photo @ np.array([0.299, 0.587, 0.114], np.float32) if gray else photo.transpose(2, 0, 1)
        scaled = (
            values / np.float32(255)
            if dtype is np.float32
            else values * np.array(257 if dtype is np.uint16 else 1, dtype)
        )
        return {"image": np.ascontiguousarray(scaled, dtype), **params}

    return arguments


APPS = {
    "blur": App(blur.algorithm, blur.schedule, _image(np.uint16, gray=True), 0, (4800, 6400)),
    "unsharp": App(unsharp.algorithm, unsharp.schedule, _image(np.float32), 1e-5),
    "harris": App(harris.algorithm, harris.schedule, _image(np.float32), 1e-6),
    "bilateral_grid": App(bilateral_grid.algorithm, bilateral_grid.schedule, _image(np.float32, gray=True), 1e-5),
    "local_laplacian": App(
        local_laplacian.algorithm, local_laplacian.schedule, _image(np.uint16, alpha=1, beta=1), 128
    ),
    "stencil_chain": App(stencil_chain.algorithm, stencil_chain.schedule, _image(np.uint16, gray=True), 0),
    "max_filter": App(max_filter.algorithm, max_filter.schedule, _image(np.float32), 0),
    "hist": App(hist.algorithm, hist.schedule, _image(np.uint8), 1),
    "nl_means": App(nl_means.algorithm, nl_means.schedule, _image(np.float32, sigma=0.12), 1e-5),
}
