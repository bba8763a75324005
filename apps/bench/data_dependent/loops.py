"""Loops whose length depends on data, and recurrences."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..registry import Case, sampled_rows

y, x = pu.vars("y x")

_CUDA_MANDELBROT = """
float re = -2.0f + i % width * step, im = -1.0f + i / width * step, a = 0, b = 0;
for (count = 0; count < limit && a * a + b * b <= 4; count++) {
    float next = a * a - b * b + re;
    b = 2 * a * b + im, a = next;
}
"""


@cache
def _cuda_mandelbrot() -> Any:
    import cupy  # type: ignore[import-not-found]

    return cupy.ElementwiseKernel("int32 width, float32 step, int32 limit", "int32 count", _CUDA_MANDELBROT)


def mandelbrot_case(height: int, width: int, limit: int) -> Case:
    step, counts = np.float32(2 / height), pu.Func("counts", (height, width))
    corner = pu.Input("corner", pu.f32, (2,))  # With an argument on the device, the result stays there, as CUDA's does.
    c = pu.complex(x * step + corner[0], y * step + corner[1])
    counts[y, x] = pu.while_loop(
        lambda z, _: z.real * z.real + z.imag * z.imag <= 4,
        lambda z, n: (z * z + c, n + 1),
        (pu.complex(0.0, 0.0), 0),
        limit,
    )[1]

    def check(result: NDArray[Any]) -> None:
        rows = sampled_rows(height, 8)
        points = (np.arange(width) * step - 2) + 1j * (rows[:, None] * step - 1)
        z, expected = np.zeros_like(points), np.zeros(points.shape, int)
        for _ in range(limit):
            is_inside = np.abs(z) <= 2
            z, expected = np.where(is_inside, z * z + points, z), expected + is_inside
        assert np.mean(result[rows] == expected) > 0.97  # On the edge of the set, any rounding changes the count.

    def peer(torch: Any, corner: Any) -> object:
        import cupy

        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            return _cuda_mandelbrot()(width, step, limit, size=height * width)

    pipeline, arguments = pu.Pipeline("mandelbrot", [corner], counts), [np.array([-2, -1], np.float32)]
    return Case(f"{width}x{height}", pipeline, arguments=arguments, check=check, peer=peer)


def sparse_case(rows: int) -> Case:
    """The rows' lengths follow a power law, with a mean of about 17 and a limit of 20,000."""
    rng = np.random.default_rng(0)
    lengths = np.minimum((6 * (1 + rng.pareto(1.5, rows))).astype(np.int64), 20_000)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    arrays = [starts, rng.integers(0, rows, starts[-1], np.int32), rng.random(starts[-1], np.float32)]
    arrays.append(rng.random(rows, np.float32))
    names = "offsets", "columns", "values", "vector"
    inputs = [pu.Input(name, pu.i32 if a.dtype == np.int32 else pu.f32, a.shape) for name, a in zip(names, arrays)]
    offsets, columns, values, vector = inputs
    k, product = pu.RVar("k", offsets[y + 1] - offsets[y], start=offsets[y], max=20_000), pu.Func("product", (rows,))
    product[y] = pu.sum(values[k] * pu.repeat_edge(vector)[columns[k]], k)

    def check(result: NDArray[Any]) -> None:
        terms = arrays[2].astype(np.float64) * arrays[3][arrays[1]]
        np.testing.assert_allclose(result, np.add.reduceat(terms, starts[:-1]), rtol=1e-4)

    def peer(torch: Any, offsets: Any, columns: Any, values: Any, vector: Any) -> object:
        with warnings.catch_warnings(action="ignore"):  # PyTorch says that its sparse tensors are in beta.
            return torch.sparse_csr_tensor(offsets, columns, values, (rows, rows), check_invariants=False) @ vector

    pipeline, moved = pu.Pipeline("sparse", inputs, product), sum(each.nbytes for each in arrays) + 4 * rows
    return Case(f"{rows} rows", pipeline, arguments=arrays, check=check, bytes=moved, peer=peer)


def jacobi_case(side: int, steps: int) -> Case:
    start, data = pu.Input("start", pu.f32, (side, side)), np.random.default_rng(0).random((side, side), np.float32)

    def step(state: pu.Func) -> pu.Func:
        edge, following = pu.repeat_edge(state), pu.Func("following", (side, side))
        following[y, x] = (edge[y - 1, x] + edge[y + 1, x] + edge[y, x - 1] + edge[y, x + 1]) / 4
        return following

    def check(result: NDArray[Any]) -> None:
        corner = data[: 2 * steps, : 2 * steps].astype(np.float64)  # What lies further out can't reach the first half.
        for _ in range(steps):
            padded = np.pad(corner, 1, "edge")
            corner = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) / 4
        np.testing.assert_allclose(result[:steps, :steps], corner[:steps, :steps], rtol=1e-4)

    pipeline = pu.Pipeline("jacobi", [start], pu.fold(pu.RVar("t", steps), start, step))
    return Case(f"{side}x{side}, {steps} steps", pipeline, arguments=[data], check=check)
