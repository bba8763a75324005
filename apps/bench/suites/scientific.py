"""Six scientific pipelines, checked against NumPy. The autoscheduler's rules were set without them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pumice as pu
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..registry import Case, benchmark, checked_case, sampled_rows
from ..scientific import cosines, heat, routes, sparse, stereo, tomography

Array = NDArray[Any]


def _case(
    module: Any, target: pu.Target, options: dict[str, Any], arrays: list[Array],
    reference: Callable[[NDArray[np.intp]], Array], tolerance: float, rows: int | None = None,
) -> Case:  # fmt: skip
    """`reference` gives some rows of the result. It has as many as the first array, or `rows`."""
    pipeline, sample = module.algorithm(), sampled_rows(rows or len(arrays[0]), 16)
    schedule = module.schedule(pipeline, target, **options)
    return checked_case(pipeline, schedule, arrays, lambda: reference(sample), tolerance, sample)


@benchmark("stereo")
def match(target: pu.Target, **options: Any) -> Case:
    """Block matching between two views."""
    views = np.random.default_rng(0).integers(0, 256, (2, 96, 200) if target.is_cpu else (2, 1536, 2560), np.uint8)
    reach, side = stereo.REACH, 2 * stereo.REACH + 1

    def reference(rows: NDArray[np.intp]) -> Array:
        padded = np.pad(views.astype(np.int32), ((0, 0), (reach, reach), (reach + stereo.SHIFTS, reach)), "edge")
        left, right = sliding_window_view(padded, (side, side), (1, 2))[:, rows]
        costs = [np.abs(left - np.roll(right, shift, 1)).sum((2, 3)) for shift in range(stereo.SHIFTS)]
        return np.asarray(np.argmin(costs, 0)[:, stereo.SHIFTS :])

    return _case(stereo, target, options, list(views), reference, 0)


@benchmark("sparse")
def multiply(target: pu.Target, **options: Any) -> Case:
    """A sparse matrix with entries near its diagonal, times a vector."""
    random, count = np.random.default_rng(0), 4096 if target.is_cpu else 1 << 20
    values, vector = random.standard_normal((count, sparse.ENTRIES), np.float32), random.random(count, np.float32)
    columns = ((np.arange(count)[:, None] + random.integers(-512, 512, values.shape)) % count).astype(np.int32)

    def reference(rows: NDArray[np.intp]) -> Array:
        return np.asarray((values[rows].astype(np.float64) * vector[columns[rows]]).sum(1))

    return _case(sparse, target, options, [values, columns, vector], reference, 1e-5)


@benchmark("cosines")
def transform(target: pu.Target, **options: Any) -> Case:
    """The cosine transform of an image's blocks."""
    image = np.random.default_rng(0).random((96, 200) if target.is_cpu else (3072, 5120), np.float32)
    side = cosines.SIDE

    def reference(rows: NDArray[np.intp]) -> Array:
        blocks = image.reshape(len(image) // side, side, -1, side)[rows // side]
        spectra = np.einsum("ry,rybx,vx->rbv", cosines.BASIS[rows % side], blocks, cosines.BASIS)
        return np.asarray(spectra * cosines.WEIGHTS[rows % side, None]).reshape(len(rows), -1)

    return _case(cosines, target, options, [image], reference, 1e-5)


@benchmark("heat")
def spread(target: pu.Target, **options: Any) -> Case:
    """Two steps of a stencil in three dimensions."""
    volume = np.random.default_rng(0).random((20, 30, 70) if target.is_cpu else (256, 256, 256), np.float32)

    def reference(rows: NDArray[np.intp]) -> Array:
        slabs = np.pad(volume, 2, "edge")[rows[:, None] + np.arange(5)].astype(np.float64)
        for _ in range(2):
            around = sum(np.roll(slabs, by, axis) for by in (-1, 1) for axis in (1, 2, 3))
            slabs = (slabs + heat.RATE * (around - 6 * slabs))[:, 1:-1, 1:-1, 1:-1]
        return np.asarray(slabs[:, 0])

    return _case(heat, target, options, [volume], reference, 1e-5)


@benchmark("routes")
def shorten(target: pu.Target, **options: Any) -> Case:
    """A product of minima and sums."""
    direct = np.random.default_rng(0).random((100, 100) if target.is_cpu else (2048, 2048), np.float32)
    return _case(routes, target, options, [direct], lambda rows: (direct[rows, :, None] + direct).min(1), 0)


@benchmark("tomography")
def project(target: pu.Target, **options: Any) -> Case:
    """Back-projection with linear interpolation."""
    scan = np.random.default_rng(0).random((30, 100) if target.is_cpu else (360, 1024), np.float32)
    cells = np.arange(scan.shape[1])

    def reference(rows: NDArray[np.intp]) -> Array:
        middle, angles = cells[-1] / 2, np.linspace(0, np.pi, len(scan), endpoint=False)
        places = ((cells - middle) * np.cos(each) + (rows[:, None] - middle) * np.sin(each) for each in angles)
        return np.asarray(sum(np.interp(place + middle, cells, view) for place, view in zip(places, scan)))

    return _case(tomography, target, options, [scan], reference, 1e-4, len(cells))
