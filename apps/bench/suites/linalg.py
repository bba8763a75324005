"""Products, convolution, attention, norms and sums, checked against float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray
from pumice.tiling import MatmulTile

from ... import linalg
from ..registry import Case, benchmark, sampled_rows

Array = NDArray[Any]
# A right result is this far from float64 at most, as a share of the largest value: about two roundings to its type.
_TOLERANCE = {pu.f16: 1e-3, pu.f32: 1e-5, pu.i32: 0}


def _random(dtype: pu.DType, **shapes: tuple[int, ...]) -> tuple[list[pu.Input], list[Array]]:
    random = np.random.default_rng(0)
    scale = 1 if dtype.is_float else 25
    arrays = [(random.standard_normal(shape, np.float32) * scale).astype(dtype.numpy) for shape in shapes.values()]
    return [pu.Input(name, dtype, shape) for name, shape in shapes.items()], arrays


def _case(
    kernel: Any, inputs: list[pu.Input], arrays: list[Array], target: pu.Target, options: dict[str, Any],
    reference: Callable[..., Array], sample: Any = Ellipsis, **rates: Any,
) -> Case:  # fmt: skip
    """`reference` takes the arrays in float64, and gives the `sample` of the result."""

    def check(result: Array) -> None:
        expected = reference(*[array.astype(np.float64) for array in arrays])
        limit = _TOLERANCE[kernel.out.dtype] * np.abs(expected).max()
        np.testing.assert_allclose(result[sample].astype(np.float64), expected, rtol=0, atol=limit)

    written = math.prod(kernel.out.shape) * kernel.out.dtype.itemsize
    size = f"{'x'.join(map(str, arrays[0].shape))} {inputs[0].dtype}"
    pipeline, schedule = (
        pu.Pipeline(type(kernel).__name__.lower(), inputs, kernel.out),
        kernel.schedule(target, **options),
    )
    return Case(size, pipeline, schedule, arrays, check, bytes=sum(a.nbytes for a in arrays) + written, **rates)


def _matrix_rate(target: pu.Target, dtype: pu.DType, total: pu.DType) -> Case:
    """Every workgroup multiplies the same operands over and over, so nothing waits for memory."""
    side, depth = 128, 64 // dtype.itemsize
    if (tile := MatmulTile(side, side, depth).fitted(target, dtype)) != MatmulTile(side, side, depth):
        side, depth = min(tile.rows, tile.columns), tile.depth
    copies, repeats = 4 * target.compute_units, 16 if target.is_cpu else 1024
    array = np.random.default_rng(0).integers(-3, 4, (side, depth)).astype(dtype.numpy)  # so that every sum is exact
    source, k, repeat = pu.Input("source", dtype, array.shape), pu.RVar("k", depth), pu.RVar("repeat", repeats)
    (copy, i, j), out, s = pu.vars("copy i j"), pu.Func("out", (copies, side, side)), pu.Schedule()
    out[copy, i, j] = pu.sum(pu.cast(total, source[i, k]) * pu.cast(total, source[j, k]), repeat, k)
    s[out].update(0).gpu_blocks(copy).tensorize(i, j, k, subgroups=tile.subgroups)
    s[s.stage(source, vars=(i, j))].compute_at(out, copy).store_in("shared").pad_storage(j, 16 // dtype.itemsize)

    def check(result: Array) -> None:
        np.testing.assert_array_equal(result[-1], repeats * (array.astype(np.float64) @ array.T))

    flops = 2 * copies * repeats * side * side * depth
    return Case(f"{side}x{side} {dtype}", pu.Pipeline("rate", [source], out), s, [array], check, flops, unit=str(dtype))


@benchmark("matrix_rate_f16", measures="f16")
def matrix_rate_f16(target: pu.Target) -> Case:
    """Multiplies f16 tiles held in shared memory: the rate that other benchmarks are compared with."""
    return _matrix_rate(target, pu.f16, pu.f32)


@benchmark("matrix_rate_i8", measures="i8")
def matrix_rate_i8(target: pu.Target) -> Case:
    """The same for int8."""
    return _matrix_rate(target, pu.i8, pu.i32)


def _matmul(target: pu.Target, dtype: pu.DType, m: int, n: int, k: int, **options: Any) -> Case:
    m, n, k = (-(-size // 16) if target.is_cpu else size for size in (m, n, k))
    inputs, arrays = _random(dtype, a=(m, k), b=(k, n))
    rows = sampled_rows(m)
    return _case(
        linalg.Matmul(*inputs), inputs, arrays, target, options, lambda a, b: a[rows] @ b, rows,
        flops=2 * m * n * k, unit=str(dtype), peer=lambda torch, a, b: a @ b if dtype.is_float else torch._int_mm(a, b),
    )  # fmt: skip


@benchmark("matmul_f32")
def matmul_f32(target: pu.Target, **options: Any) -> Case:
    """A product in true f32, without matrix units."""
    return _matmul(target, pu.f32, 4096, 4096, 4096, **options)


@benchmark("matmul_f32_ragged")
def matmul_f32_ragged(target: pu.Target, **options: Any) -> Case:
    """The same at sizes that no tile or vector divides."""
    return _matmul(target, pu.f32, 1000, 777, 333, **options)


@benchmark("matmul_f16")
def matmul_f16(target: pu.Target, **options: Any) -> Case:
    """A product of f16, accumulated in f32 on matrix units."""
    return _matmul(target, pu.f16, 4096, 4096, 4096, **options)


@benchmark("matmul_f16_4000")
def matmul_f16_4000(target: pu.Target, **options: Any) -> Case:
    """The same with partial tiles at the edges."""
    return _matmul(target, pu.f16, 4000, 4000, 4000, **options)


@benchmark("matmul_f16_wide")
def matmul_f16_wide(target: pu.Target, **options: Any) -> Case:
    """The same at sizes whose tiles leave a third of the last wave idle."""
    return _matmul(target, pu.f16, 3072, 5120, 2304, **options)


@benchmark("matmul_f16_gelu")
def matmul_f16_gelu(target: pu.Target, **options: Any) -> Case:
    """An f16 product with a bias and GELU in its epilogue."""
    n = 256 if target.is_cpu else 4096
    (a, b, bias), arrays = _random(pu.f16, a=(n, n), b=(n, n), bias=(n,))
    rows = sampled_rows(n)

    def gelu(value: Any, erf: Callable[[Any], Any]) -> Any:
        return 0.5 * value * (1 + erf(value * math.sqrt(0.5)))

    return _case(
        linalg.Matmul(a, b, epilogue=lambda total, i, j: gelu(total + bias[j], pu.erf)), [a, b, bias], arrays, target,
        options, lambda a, b, bias: gelu(a[rows] @ b + bias, np.vectorize(math.erf)), rows,
        flops=2 * n**3, unit="f16", peer=lambda torch, a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b)),
    )  # fmt: skip


@benchmark("matmul_i8")
def matmul_i8(target: pu.Target, **options: Any) -> Case:
    """A product of int8, accumulated in int32 on matrix units."""
    return _matmul(target, pu.i8, 4096, 4096, 4096, **options)


@benchmark("matmul_i8_transposed")
def matmul_i8_transposed(target: pu.Target, **options: Any) -> Case:
    """The same with both operands contiguous along the sum, as weights can be stored."""
    n = 256 if target.is_cpu else 4096
    (inputs, arrays), rows = _random(pu.i8, a=(n, n), b=(n, n)), sampled_rows(n)
    return _case(
        linalg.Matmul(*inputs, transpose_b=True), inputs, arrays, target, options, lambda a, b: a[rows] @ b.T, rows,
        flops=2 * n**3, unit="i8", peer=lambda torch, a, b: torch._int_mm(a, b.T),
    )  # fmt: skip


@benchmark("matmul_skinny")
def matmul_skinny(target: pu.Target, **options: Any) -> Case:
    """A small result of a long sum, which is split to fill the device."""
    return _matmul(target, pu.f16, 128, 128, 65536, **options)


@benchmark("matvec")
def matvec(target: pu.Target, **options: Any) -> Case:
    """An f16 matrix times a vector."""
    n = 1024 if target.is_cpu else 16384
    inputs, (matrix, vector) = _random(pu.f16, a=(n, n), b=(n, 1))
    rows = sampled_rows(n)
    expected = matrix[rows].astype(np.float64) @ vector
    kernel = linalg.Matmul(*inputs)
    return _case(
        kernel, inputs, [matrix, vector], target, options, lambda *_: expected, rows, peer=lambda _, a, b: a @ b
    )


@benchmark("conv3x3")
def conv3x3(target: pu.Target, **options: Any) -> Case:
    """A padded 3×3 convolution in f16, channels last."""
    batch, side, channels = (1, 14, 32) if target.is_cpu else (32, 56, 128)
    inputs, arrays = _random(pu.f16, image=(batch, side, side, channels), weights=(channels, 3, 3, channels))

    def reference(image: Array, weights: Array) -> Array:
        padded = np.pad(image[[0, -1]], ((0, 0), (1, 1), (1, 1), (0, 0)))
        taps = [padded[:, y : y + side, x : x + side] @ weights[:, y, x].T for y, x in np.ndindex(3, 3)]
        return np.asarray(np.sum(taps, axis=0))

    def peer(torch: Any, image: Any, weights: Any) -> Any:
        return torch.nn.functional.conv2d(image.permute(0, 3, 1, 2), weights.permute(0, 3, 1, 2), padding=1)

    kernel, flops = linalg.Convolution(*inputs, padding=1), 2 * arrays[0].size * 9 * channels
    return _case(kernel, inputs, arrays, target, options, reference, [0, -1], flops=flops, unit="f16", peer=peer)


def _attention(target: pu.Target, causal: bool, block: tuple[int, int] = (128, 32), **options: Any) -> Case:
    shape = batch, heads, length, depth = (1, 2, 128, 32) if target.is_cpu else (8, 16, 2048, 64)
    inputs, arrays = _random(pu.f16, query=shape, key=shape, value=shape)
    sample = [0, -1], [0, -1]

    def reference(query: Array, key: Array, value: Array) -> Array:
        weights = np.exp(query[sample] @ key[sample].mT / math.sqrt(depth)) * (np.tri(length) if causal else 1)
        return np.asarray(weights @ value[sample] / weights.sum(axis=-1, keepdims=True))

    def peer(torch: Any, *operands: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=causal)

    kernel, flops = (
        linalg.Attention(*inputs, causal=causal, block=block),
        (2 if causal else 4) * batch * heads * length**2 * depth,
    )
    return _case(kernel, inputs, arrays, target, options, reference, sample, flops=flops, unit="f16", peer=peer)


@benchmark("attention")
def attention(target: pu.Target, **options: Any) -> Case:
    """Attention in f16, in one kernel. It takes 64 keys at a time if the device has room, which suits long rows."""
    has_room = target.model.double_buffers_attention
    return _attention(target, False, **({"block": (128, 64 if has_room else 32)} | options))


@benchmark("attention_causal")
def attention_causal(target: pu.Target, **options: Any) -> Case:
    """The same, skipping the blocks of keys that no query sees. Only the half that is needed counts as work."""
    return _attention(target, True, **options)


def _rows_shape(target: pu.Target) -> tuple[int, int]:
    return 64 if target.is_cpu else 8192, 4096


@benchmark("softmax")
def softmax(target: pu.Target, **options: Any) -> Case:
    """Softmax of each row."""
    inputs, arrays = _random(pu.f32, source=_rows_shape(target))
    rows = sampled_rows(len(arrays[0]))

    def reference(source: Array) -> Array:
        return np.asarray(np.exp(source[rows]) / np.exp(source[rows]).sum(axis=1, keepdims=True))

    kernel = linalg.Softmax(*inputs)
    return _case(kernel, inputs, arrays, target, options, reference, rows, peer=lambda _, source: source.softmax(-1))


@benchmark("layer_norm")
def layer_norm(target: pu.Target, **options: Any) -> Case:
    """Layer norm of each row, with a weight and a bias."""
    shape = _rows_shape(target)
    inputs, arrays = _random(pu.f32, source=shape, weight=shape[1:], bias=shape[1:])
    rows = sampled_rows(shape[0])

    def reference(source: Array, weight: Array, bias: Array) -> Array:
        centred = source[rows] - source[rows].mean(axis=1, keepdims=True)
        return np.asarray(centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5) * weight + bias)

    def peer(torch: Any, source: Any, weight: Any, bias: Any) -> Any:
        return torch.nn.functional.layer_norm(source, shape[1:], weight, bias)

    return _case(
        linalg.LayerNorm(inputs[0], inputs[1], inputs[2]), inputs, arrays, target, options, reference, rows, peer=peer
    )


@benchmark("sum")
def total(target: pu.Target, **options: Any) -> Case:
    """The sum of a long vector."""
    inputs, arrays = _random(pu.f32, source=(math.prod(_rows_shape(target)),))
    return _case(linalg.Total(*inputs), inputs, [np.abs(arrays[0])], target, options, np.sum, peer=lambda _, a: a.sum())


@benchmark("running_sum")
def running_sum(target: pu.Target, **options: Any) -> Case:
    """The running sum of a long vector."""
    inputs, arrays = _random(pu.f32, source=(math.prod(_rows_shape(target)),))
    kernel = linalg.RunningSum(*inputs)
    return _case(kernel, inputs, [np.abs(arrays[0])], target, options, np.cumsum, peer=lambda _, a: a.cumsum(0))
