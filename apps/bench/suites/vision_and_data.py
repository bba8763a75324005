"""Six pipelines for vision and data analysis, with written schedules, checked against NumPy or the interpreter."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..registry import Case, benchmark, checked_case, sampled_rows
from ..vision_and_data import clustering, covariance, demosaic, gravity, optical_flow, resize

Array = NDArray[Any]


def _image_case(module: Any, arrays: list[Array], target: pu.Target, options: dict[str, Any], tolerance: float) -> Case:
    pipeline = module.algorithm()
    schedule = module.schedule(pipeline, target, **options)
    return checked_case(pipeline, schedule, arrays, lambda: pu.interpret(pipeline, *arrays), tolerance)


def _image_shape(target: pu.Target) -> tuple[int, int]:
    return (256, 384) if target.is_cpu else (1536, 2560)


@benchmark("demosaic")
def develop(target: pu.Target, **options: Any) -> Case:
    """A Bayer mosaic to interleaved 8-bit colour."""
    raw = np.random.default_rng(0).integers(300, 700, _image_shape(target), np.uint16)
    return _image_case(demosaic, [raw], target, options, 0)


@benchmark("optical_flow")
def flow(target: pu.Target, **options: Any) -> Case:
    """Dense optical flow between two frames."""
    frames = np.random.default_rng(0).random((2, *_image_shape(target)), np.float32)
    return _image_case(optical_flow, list(frames), target, options, 1e-4)


@benchmark("resize")
def shrink(target: pu.Target, **options: Any) -> Case:
    """A Lanczos filter to two fifths of the size."""
    image = np.random.default_rng(0).random((3, *_image_shape(target)), np.float32)
    return _image_case(resize, [image], target, options, 1e-3)


@benchmark("gravity")
def pull(target: pu.Target, **options: Any) -> Case:
    """The forces between all pairs of bodies."""
    bodies = np.random.default_rng(0).random((1024 if target.is_cpu else 32768, 4), np.float32)
    pipeline, rows = gravity.algorithm(), sampled_rows(len(bodies))

    def reference() -> Array:
        offsets = bodies[None, :, :3].astype(np.float64) - bodies[rows, None, :3]
        strengths = bodies[:, 3] * ((offsets**2).sum(axis=2) + gravity.SOFTENING) ** -1.5
        return np.asarray((strengths[..., None] * offsets).sum(axis=1))

    return checked_case(pipeline, gravity.schedule(pipeline, target, **options), [bodies], reference, 1e-4, rows)


@benchmark("clustering")
def cluster(target: pu.Target, **options: Any) -> Case:
    """One round of k-means."""
    points = np.random.default_rng(0).integers(
        0, 256, (8192 if target.is_cpu else 1 << 20, clustering.FEATURES), np.uint8
    )
    centres, pipeline = points[: clustering.CENTRES].astype(np.float32), clustering.algorithm()

    def reference() -> Array:
        nearest = ((centres**2).sum(axis=1) - 2 * points.astype(np.float64) @ centres.T).argmin(axis=1)
        columns = [np.bincount(nearest, column, len(centres)) for column in (*points.T, None)]
        return np.stack(columns, axis=1)

    return checked_case(pipeline, clustering.schedule(pipeline, target, **options), [points, centres], reference, 0)


@benchmark("covariance")
def covary(target: pu.Target, **options: Any) -> Case:
    """The covariance of a tall table's columns."""
    shape = (2048, 32) if target.is_cpu else (131072, 256)
    table = (np.random.default_rng(0).standard_normal(shape, np.float32) + 3).astype(np.float16)
    pipeline = covariance.algorithm(*shape)
    schedule = covariance.schedule(pipeline, target, **options)
    return checked_case(pipeline, schedule, [table], lambda: np.cov(table.astype(np.float64), rowvar=False), 1e-3)
