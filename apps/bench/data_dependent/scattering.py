"""Sorting, scans, compaction and scattered sums, against NumPy's results and timed beside PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray
from pumice.apps.algorithms import compact, sort

from ..registry import Case


def sort_case(count: int) -> Case:
    keys = pu.Input("keys", pu.u32, ("N",))
    data = np.random.default_rng(0).integers(0, 1 << 32, count, np.uint32)
    return Case(
        str(count),
        pu.Pipeline("sort", [keys], sort(keys)),
        arguments=[data],
        check=lambda result: np.testing.assert_array_equal(result, np.sort(data)),
        bytes=2 * data.nbytes,
        # PyTorch sorts no u32 on CUDA. The same bits as i32 are the same work.
        peer=lambda torch, tensor: torch.sort(tensor.view(torch.int32), stable=True),
    )


def scan_case(count: int) -> Case:
    data = np.random.default_rng(0).integers(-3, 4, count).astype(np.float32)  # Sums of these are exact in any order.
    return Case(
        str(count),
        pu.Pipeline("scan", None, pu.scan(pu.Input("values", pu.f32, data.shape))),
        arguments=[data],
        check=lambda result: np.testing.assert_array_equal(result, data.cumsum()),
        bytes=2 * data.nbytes,
        peer=lambda torch, tensor: tensor.cumsum(0),
    )


def _by_scan_and_scatter(values: pu.Input, keep: pu.Func) -> tuple[pu.Func, pu.Func]:
    i, length = pu.Var("i"), values.shape[0]
    r, flags = pu.RVar("r", length), pu.Func("flags", values.shape)
    flags[i] = pu.cast(pu.i32, keep[i])
    taken, kept, count = pu.scan(flags), pu.Func("kept", values.shape), pu.Func("count")
    kept[i] = 0.0
    kept[pu.clamp(taken[r] - 1, 0, length - 1)] = pu.when(keep[r], values[r])
    count[()] = taken[length - 1]
    return kept, count


def compaction_case(count: int, by_hand: bool) -> Case:
    values, i = pu.Input("values", pu.f32, ("N",)), pu.Var("i")
    keep = pu.Func("keep", values.shape)
    keep[i] = values[i] > 0
    data = np.random.default_rng(0).standard_normal(count, np.float32)

    def check(kept: NDArray[Any], found: NDArray[Any]) -> None:
        np.testing.assert_array_equal(kept[: int(found)], data[data > 0])

    return Case(
        str(count),
        pu.Pipeline("compaction", [values], (_by_scan_and_scatter if by_hand else compact)(values, keep)),
        arguments=[data],
        check=check,
        bytes=2 * data.nbytes,
        peer=lambda torch, tensor: tensor[tensor > 0],
    )


def scattered_sum_case(count: int, points: int) -> Case:
    terms, at = pu.Input("terms", pu.f32, ("N",)), pu.Input("at", pu.i32, ("N",))
    sums, r = pu.Func("sums", (points,)), pu.RVar("r", "N")
    sums[pu.Var("i")] = 0.0
    sums[pu.clamp(at[r], 0, points - 1)] += terms[r]
    rng = np.random.default_rng(0)
    data, places = rng.standard_normal(count, np.float32), rng.integers(0, points, count, np.int32)
    return Case(
        f"{count} into {points}",
        pu.Pipeline("scattered_sum", [terms, at], sums),
        arguments=[data, places],
        check=lambda result: np.testing.assert_allclose(result, np.bincount(places, data, points), 1e-6, 1e-6),
        bytes=data.nbytes + places.nbytes + 4 * points,
        # This is PyTorch's sum that repeats bit for bit. Its `index_add_` uses float atomics, and doesn't.
        peer=lambda torch, terms, at: terms.new_zeros(points).index_put_((at,), terms, accumulate=True),
    )
