"""Fourier transforms. A complex tensor has its real and imaginary parts along its last axis."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
from onnx import TensorProto

from ...algorithms import fft
from ...nn.importer.graph import TensorValue
from ...nn.promotion import convert
from ...nn.sizes import replaced
from ...nn.tensor import Index, Tensor, define
from ..builder import GraphBuilder, shape_of
from ..table import Flag, reads
from ..tensors import element_type
from .axes import checked_axis, require_rank
from .elementwise import binary
from .shapes import padded_with
from .short_frames import is_short, short_spectra


def _transformed(x: Tensor, axis: int, length: int, inverse: bool, onesided: bool) -> Tensor:
    """`x` has `length` points along the axis, or for a one-sided inverse, the first half of them."""
    is_real, middle = x.shape[-1] == 1, length // 2

    def point(i: Index) -> Any:
        return pu.complex(convert(x[(*i, 0)], pu.f32), 0.0 if is_real else convert(x[(*i, 1)], pu.f32))

    def mirrored(i: Index) -> Any:
        value = point(replaced(i, axis, pu.clamp(pu.minimum(i[axis], length - i[axis]), 0, middle)))
        return pu.select(i[axis] <= middle, value, pu.conj(value))

    shape = replaced(x.shape[:-1], axis, length)
    result: Any = fft(define(shape, mirrored if inverse and onesided else point, "signal").source, [axis], inverse)

    def element(i: Index) -> pu.Expr:
        value = result[i[:-1]]
        # For a real signal these two are real. Rounding must not give them an imaginary sign, which a phase would show.
        is_flat = ((i[axis] == 0) | (2 * i[axis] == length)) if is_real else False
        return convert(pu.select(i[-1] == 0, value.real, pu.select(is_flat, 0.0, value.imag)), x.dtype)

    if onesided and not inverse:
        shape = replaced(shape, axis, middle + 1)
    return define((*shape, 1 if inverse and onesided else 2), element)


def _dft(graph: GraphBuilder, x: TensorValue, axis: int, length: int | None, inverse: bool, onesided: bool) -> Any:
    rank = len(x.shape)
    axis = checked_axis(axis, rank)
    x = graph.with_fixed_axes(x, [axis, -1])
    if x.dtype is pu.f64:
        raise pu.UnsupportedError("it is computed in f32, which has too few bits for f64")
    is_half = inverse and onesided
    length = length if length is not None else 2 * x.shape[axis] - 2 if is_half else x.shape[axis]
    if axis == rank - 1 or x.shape[-1] not in (1, 2) or length < 1:
        raise pu.ArgumentError(f"{x} is no real or complex signal of a positive length along axis {axis}")
    missing = (length // 2 + 1 if is_half else length) - x.shape[axis]
    x = graph.apply(padded_with, x, [(0, missing), *[(0, 0)] * (rank - axis - 1)])
    return graph.apply(_transformed, x, axis, length, inverse, onesided)


@reads("DFT")
def dft_by_attribute(
    graph: GraphBuilder,
    x: TensorValue,
    length: TensorValue | None = None,
    *,
    axis: int = 1,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> Any:
    return _dft(graph, x, axis, graph.integer(length) if length else None, bool(inverse), bool(onesided))


@reads("DFT", since=20)
def dft(
    graph: GraphBuilder,
    x: TensorValue,
    length: TensorValue | None = None,
    axis: TensorValue | None = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> Any:
    return dft_by_attribute(
        graph, x, length, axis=graph.integer(axis) if axis else -2, inverse=inverse, onesided=onesided
    )


@reads("STFT")
def stft(
    graph: GraphBuilder,
    signal: TensorValue,
    step: TensorValue,
    window: TensorValue | None = None,
    length: TensorValue | None = None,
    *,
    onesided: Flag = 1,
) -> Any:
    require_rank(signal.shape, [2, 3], "its signal")
    signal = signal if len(signal.shape) == 3 else graph.reshape(signal, [*shape_of(signal), 1])
    points = (
        graph.integer(length) if length else graph.facts.fixed(shape_of(window)[0] if window else shape_of(signal)[1])
    )
    if graph.integer(step) < 1 or not graph.facts.is_at_most(points, shape_of(signal)[1]):
        raise pu.ArgumentError("it needs a positive step, and a signal at least as long as a frame")
    frames = graph.permute(graph.apply("unfold", signal, 1, points, graph.integer(step)), [0, 1, 3, 2])
    if window:
        frames = binary(graph, "mul.Tensor", frames, graph.reshape(window, [points, 1]))
    if is_short(points) and signal.shape[2] == 1 and signal.dtype is not pu.f64:
        return graph.apply(short_spectra, frames, points // 2 + 1 if onesided else points)
    return _dft(graph, frames, 2, points, False, bool(onesided))


@reads("MelWeightMatrix")
def mel_weights(
    graph: GraphBuilder,
    bins: TensorValue,
    length: TensorValue,
    rate: TensorValue,
    lowest: TensorValue,
    highest: TensorValue,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Any:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to the transform's frequencies."""
    count, points, hertz = map(graph.integer, (bins, length, rate))
    low, high = graph.number(lowest), graph.number(highest)
    if min(count, points, hertz) < 1 or not 0 <= low <= high or (points + 1) * high // hertz > points // 2:
        raise pu.ArgumentError("its sizes must be positive, and its edges in order below half the sample rate")
    mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), count + 2, endpoint=False)
    corners = (points + 1) * 700 * np.expm1(mels) // hertz
    left, centre, right, k = corners[:-2], corners[1:-1], corners[2:], np.arange(points // 2 + 1)[:, None]
    slopes = np.where(
        k < centre, (k - left) / np.maximum(centre - left, 1), (right - k) / np.maximum(right - centre, 1)
    )
    return graph.constant(np.where(k == centre, 1, np.maximum(slopes, 0)), element_type(output_datatype))
