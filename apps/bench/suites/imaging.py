"""The nine image pipelines, checked against the interpreter."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ...imaging import APPS
from ..registry import Case, benchmark

# How far a pixel's inputs lie from it. The interpreter is slow, so it is run on two corners and that much more of the
# image. A pipeline that isn't listed is interpreted in full.
_REACH = {
    "blur": 1, "unsharp": 3, "harris": 2, "bilateral_grid": 32, "local_laplacian": 512, "stencil_chain": 64,
    "max_filter": 27, "nl_means": 6,
}  # fmt: skip
_CROP_STEP = 128  # keeps a crop in step with grids and pyramids
_CPU_SHAPE = (256, 384)


def _photo(height: int, width: int) -> NDArray[np.uint8]:
    """Gradients, hard edges and noise."""
    random = np.random.default_rng(0)
    patches = random.integers(10, 160, (height // 37 + 1, width // 53 + 1, 3), np.uint8)
    photo = patches.repeat(37, axis=0).repeat(53, axis=1)[:height, :width]
    ramp = np.linspace(0, 60, width).astype(np.uint8)[:, None]
    return np.asarray(photo + ramp + random.integers(0, 32, photo.shape, np.uint8))


def _register(name: str) -> None:
    app = APPS[name]

    @benchmark(name, summary=(app.algorithm.__globals__["__doc__"] or "").partition("\n")[0])
    def make(target: pu.Target) -> Case:
        height, width = _CPU_SHAPE if target.is_cpu else app.benchmark_shape
        pipeline, schedule = app.build(target)
        arguments = app.arguments(_photo(height, width))
        image = arguments["image"]

        def check(result: NDArray[Any]) -> None:
            for read, compared in _corners(_REACH.get(name), min(height, width)):
                expected = pu.interpret(pipeline, **arguments | {"image": image[..., read, read]})
                actual = result[..., compared, compared].astype(np.float64)
                np.testing.assert_allclose(actual, expected[..., compared, compared], rtol=0, atol=app.tolerance)

        output = pipeline.outputs[0]
        written = output.dtype.itemsize * height * width * (3 if output.ndim == 3 else 1)
        in_order = [arguments[argument.name] for argument in pipeline.inputs]
        return Case(f"{width}x{height}", pipeline, schedule, in_order, check, bytes=image.nbytes + written)


def _corners(reach: int | None, side: int) -> list[tuple[slice, slice]]:
    """For each corner, the part of both axes to interpret, and the part of that which its far edges don't affect."""
    if reach is None or (crop := (reach // _CROP_STEP + 1) * _CROP_STEP) >= side:
        return [(slice(None), slice(None))]
    return [(slice(crop), slice(crop - reach)), (slice(-crop, None), slice(reach - crop, None))]


for _name in APPS:
    _register(_name)
