"""Local contrast enhancement with the fast local Laplacian filter of Aubry, Paris, Hasinoff, Kautz and Durand.

The luma is remapped around each of a few intensities, and each version gets a Laplacian pyramid. The output's pyramid
blends, at each point, the two versions nearest to the intensity there.
"""

from __future__ import annotations

import pumice as pu

from .common import PixelTile, c, funcs_of, luma, tile_over_gpu, x, y

k = pu.Var("k")
STEPS = 256  # entries of the remapping table between two intensities
_FIRST_LEVEL_LOADS = 128  # A pixel of the first level looks up 4 × 4 entries of that table for each of 8 versions.


def downsampled(name: str, fine: pu.Func, *planes: pu.Var) -> pu.Func:
    def filtered(taps: list[pu.Expr]) -> pu.Expr:
        return (taps[0] + taps[3]) * 0.125 + (taps[1] + taps[2]) * 0.375

    short, coarse = pu.Func(f"{name}_rows"), pu.Func(name)
    short[*planes, y, x] = filtered([fine[*planes, 2 * y + d, x] for d in (-1, 0, 1, 2)])
    coarse[*planes, y, x] = filtered([short[*planes, y, 2 * x + d] for d in (-1, 0, 1, 2)])
    return coarse


def upsampled(coarse: pu.Func, *planes: pu.Expr) -> pu.Expr:
    def along_x(top: pu.Expr) -> pu.Expr:
        return pu.lerp(coarse[*planes, top, (x + 1) // 2], coarse[*planes, top, (x - 1) // 2], x % 2 * 0.5 + 0.25)

    return pu.lerp(along_x((y + 1) // 2), along_x((y - 1) // 2), y % 2 * 0.5 + 0.25)


def algorithm(intensities: int = 8, depth: int = 8) -> pu.Pipeline:
    """`alpha` above 0 strengthens detail, and `beta` below 1 compresses the overall range."""
    image = pu.Input("image", pu.u16, (3, "H", "W"))
    alpha, beta = pu.Param("alpha", pu.f32), pu.Param("beta", pu.f32)
    top = intensities - 1
    color = pu.Func("color")
    color[c, y, x] = pu.repeat_edge(image)[c, y, x] * (1 / 65535)
    gray = luma(color)

    detail = pu.Func("detail")
    detail[x] = alpha / top * (x / STEPS) * pu.exp(-0.5 * (x / STEPS) ** 2)
    entry = pu.clamp(pu.cast(pu.i32, gray[y, x] * (top * STEPS)), 0, top * STEPS)
    remapped = pu.Func("versions0")
    remapped[k, y, x] = beta * (gray[y, x] - k * (1 / top)) + k * (1 / top) + detail[entry - STEPS * k]

    versions, guides = [remapped], [gray]
    for level in range(1, depth):
        versions.append(downsampled(f"versions{level}", versions[-1], k))
        guides.append(downsampled(f"guide{level}", guides[-1]))

    def laplacian(level: int, plane: pu.Expr) -> pu.Expr:
        value: pu.Expr = versions[level][plane, y, x]
        return value - upsampled(versions[level + 1], plane) if level + 1 < depth else value

    collapsed = None
    for level in reversed(range(depth)):
        position = guides[level][y, x] * top
        below = pu.clamp(pu.cast(pu.i32, position), 0, top - 1)
        blended = pu.lerp(laplacian(level, below), laplacian(level, below + 1), position - below)
        coarser, collapsed = collapsed, pu.Func(f"collapsed{level}")
        collapsed[y, x] = blended if coarser is None else blended + upsampled(coarser)
    assert collapsed is not None

    enhanced = pu.Func("enhanced", shape=image.shape)
    recolored = (color[c, y, x] + 0.01) * (collapsed[y, x] / (gray[y, x] + 0.01))
    enhanced[c, y, x] = pu.cast(pu.u16, recolored * 65535)
    return pu.Pipeline("local_laplacian", [image, alpha, beta], enhanced)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    tile: PixelTile = PixelTile(4, 32, 2, 2),
    first_tile: PixelTile = PixelTile(4, 32, 2, 1),
    coarse_tile: PixelTile = PixelTile(4, 32, 2, 1),
    store_gray: bool = True,
) -> pu.Schedule:
    """A kernel for each level of each pyramid, except the finest, where at most the luma is stored."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    s[f["detail"]].compute_root()
    if store_gray:
        tile_over_gpu(s[f["gray"]].compute_root(), PixelTile(4, 32, 1, 4).fitted(target))
    for level in range(1, sum(name.startswith("collapsed") for name in f)):
        # The smallest levels need all the threads that they can get.
        each = (coarse_tile if level < 3 else PixelTile(4, 32)).fitted(target)
        if level == 1 and target.model.max_loads_per_thread >= _FIRST_LEVEL_LOADS:
            first_tile = first_tile.fitted(target, loads=_FIRST_LEVEL_LOADS)
            tile_over_gpu(s[f["versions1"]].compute_root(), first_tile, unrolled=[k])
        elif level == 1:
            tile_over_gpu(s[f["versions1"]].compute_root(), first_tile.fitted(target, loads=32), planes=[k])
        else:
            tile_over_gpu(s[f[f"versions{level}"]].compute_root(), each, planes=[k])
        tile_over_gpu(s[f[f"guide{level}"]].compute_root(), each)
        tile_over_gpu(s[f[f"collapsed{level}"]].compute_root(), each)
    tile_over_gpu(s[f["enhanced"]], tile.fitted(target), unrolled=[c])
    return s
