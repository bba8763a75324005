"""Shrinks a planar image to two fifths of its size with a Lanczos filter of three lobes."""

from __future__ import annotations

import math

import pumice as pu

from ...imaging.common import PixelTile, c, funcs_of, lane, row, x, xi, xo, y, yi, yo

_TAPS = 15
tap = pu.Var("tap")
ky, kx = pu.RVar("ky", _TAPS), pu.RVar("kx", _TAPS)


def _first(position: pu.Expr) -> pu.Expr:
    return (10 * position + 5) // 4 - _TAPS // 2


def _weights(name: str) -> pu.Func:
    distance = ((_first(x) + tap + 0.5) * 0.4 - (x + 0.5)) * math.pi
    lobes, mass, weights = (pu.Func(f"{name}_{role}") for role in ("lobes", "mass", "weights"))
    lobes[tap, x] = pu.select(pu.abs(distance) < 1e-4, 1, 3 * pu.sin(distance) * pu.sin(distance / 3) / distance**2)
    mass[x] = pu.sum(lobes[kx, x], kx)
    weights[tap, x] = lobes[tap, x] / mass[x]
    return weights


def algorithm() -> pu.Pipeline:
    image = pu.Input("image", pu.f32, (3, "H", "W"))
    _, height, width = image.shape
    shorter, smaller = pu.Func("shorter"), pu.Func("smaller", shape=(3, height * 2 // 5, width * 2 // 5))
    shorter[c, y, x] = pu.sum(_weights("row")[ky, y] * pu.repeat_edge(image)[c, _first(y) + ky, x], ky)
    smaller[c, y, x] = pu.sum(_weights("column")[kx, x] * shorter[c, y, _first(x) + kx], kx)
    return pu.Pipeline("resize", [image], smaller)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    first: PixelTile = PixelTile(4, 32, 4, 4),
    second: PixelTile = PixelTile(4, 32, 1, 1),
) -> pu.Schedule:
    """The weights are tabled, and each pass is a kernel. In the second, a thread's channels share their weights."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    for name in ("row", "column"):
        s[f[f"{name}_weights"]].compute_root().split(x, xo, xi, 8).reorder(xo, tap, xi).gpu_blocks(xo).gpu_threads(
            tap, xi
        )
        s[f[f"{name}_mass"]].compute_at(f[f"{name}_weights"], xo).update(0).reorder(kx, x).gpu_threads(kx, x)
    first, second = first.fitted(target, loads=2 * _TAPS), second.fitted(target)
    for name, taps, tile in (("shorter", ky, first), ("smaller", kx, second)):
        stage = s[f[name]].compute_root().update(0)
        stage.tile((y, x), (y, x), (row, lane), tile[2:]).tile((y, x), (yo, xo), (yi, xi), tile[:2])
        if name == "shorter":
            stage.reorder(c, yo, xo, yi, xi, taps, row, lane).gpu_blocks(c, yo, xo)
        else:
            stage.reorder(yo, xo, yi, xi, taps, c, row, lane).gpu_blocks(yo, xo).unroll(c)
        stage.gpu_threads(yi, xi).unroll(taps).unroll(row).vectorize(lane)
    return s
