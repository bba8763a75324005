"""The nine pipelines by SciPy, scikit-image and NumPy, in float64."""

import numpy as np
from scipy import ndimage
from skimage import exposure


def luma(rgb):
    return np.tensordot([0.299, 0.587, 0.114], rgb, 1)


def blur(image):
    across = ndimage.correlate1d(image.astype(np.int64), [1, 1, 1], axis=1, mode="nearest") // 3
    return ndimage.correlate1d(across, [1, 1, 1], axis=0, mode="nearest") // 3


def unsharp(image):
    gray = luma(image)
    return image * (2 * gray - ndimage.gaussian_filter(gray, 1.5, mode="nearest", radius=3)) / np.maximum(gray, 1e-4)


def harris(image):
    gray = np.pad(luma(image), 2, mode="edge")
    slopes = np.stack([ndimage.sobel(gray, axis) / 12 for axis in (0, 1)], axis=-1)
    tensor = 9 * ndimage.uniform_filter(slopes[..., None] * slopes[..., None, :], 3, axes=(0, 1))[2:-2, 2:-2]
    return np.linalg.det(tensor) - 0.04 * np.trace(tensor, axis1=2, axis2=3) ** 2


def bilateral_grid(image):
    margin = 32
    padded = np.pad(image.clip(0, 1), margin, mode="edge")
    cells = (*((np.indices(padded.shape) + 4) // 8), np.floor(padded * np.float32(10) + np.float32(0.5)).astype(int))
    where = [*((np.indices(image.shape) + margin) / 8), image.clip(0, 1) * 10.0]

    def smoothed(values):
        grid = np.zeros((cells[0].max() + 1, cells[1].max() + 1, 12))
        np.add.at(grid, cells, values)
        for axis in range(3):
            grid = ndimage.correlate1d(grid, [1, 4, 6, 4, 1], axis, mode="constant")
        return ndimage.map_coordinates(grid, where, order=1)

    return smoothed(padded) / smoothed(1)


def local_laplacian(image, alpha, beta, intensities=8, depth=8):
    # With this much padding, what the filters do at the border never reaches the picture.
    unit = 2 ** (depth - 1)
    margins = [(3 * unit, 3 * unit + -size % unit) for size in image.shape[1:]]
    gray, top = np.pad(luma(image / 65535), margins, mode="edge"), intensities - 1

    def gaussian_pyramid(level):
        levels = [level]
        while len(levels) < depth:
            for axis in (0, 1):
                level = ndimage.correlate1d(level, np.array([1, 3, 3, 1]) / 8, axis, origin=-1)
                level = level[::2] if axis == 0 else level[:, ::2]
            levels.append(level)
        return levels

    def doubled(level):
        for axis in (0, 1):
            level = ndimage.correlate1d(level.repeat(2, axis), [0.25, 0.5, 0.25], axis)
        return level

    guides = gaussian_pyramid(gray)
    bands = [np.zeros_like(guide) for guide in guides]
    for k in range(intensities):
        offset = np.floor(gray * top * 256) / 256 - k
        levels = gaussian_pyramid(beta * (gray - k / top) + k / top + alpha / top * offset * np.exp(-(offset**2) / 2))
        for j, guide in enumerate(guides):
            band = levels[j] - doubled(levels[j + 1]) if j + 1 < depth else levels[j]
            bands[j] += np.maximum(1 - np.abs(guide * top - k), 0) * band
    result = bands.pop()
    while bands:
        result = doubled(result) + bands.pop()
    gain = (result / (gray + 0.01))[tuple(slice(before, -after) for before, after in margins)]
    return np.floor(((image / 65535 + 0.01) * gain).clip(0, 1) * 65535)


def stencil_chain(image, stages=32):
    margin, weights = 2 * stages, np.outer(np.arange(1, 6), np.arange(1, 6))
    result = np.pad(image.astype(np.int64), margin, mode="edge")
    for _ in range(stages):
        result = ndimage.correlate(result, weights) % 65536
    return result[margin:-margin, margin:-margin]


def max_filter(image, radius=26):
    dy, dx = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    padded = np.pad(image, [(0, 0), (radius, radius), (radius, radius)], mode="edge")
    result, (_, height, width) = image.copy(), image.shape
    for top, left in np.argwhere(np.hypot(dy, dx) <= radius + 0.25):
        np.maximum(result, padded[:, top : top + height, left : left + width], out=result)
    return result


def hist(image):
    bins = (np.tensordot([299, 587, 114], image.astype(int), 1) // 1000).astype(np.uint8)
    chroma = np.stack([0.713 * (image[0] - luma(image)), 0.564 * (image[2] - luma(image))])
    to_rgb = [[1.4, 0], [-0.711, -0.343], [0, 1.765]]
    return np.floor((255 * exposure.equalize_hist(bins) + np.tensordot(to_rgb, chroma, 1)).clip(0, 255))


def nl_means(image, sigma, patch=7, search=7):
    margin = patch // 2 + search // 2
    padded = np.pad(image.astype(np.float64), [(0, 0), (margin, margin), (margin, margin)], mode="edge")
    sums, weights = 0, 0
    for shift in np.ndindex(search, search):
        moved = np.roll(padded, np.subtract(shift, search // 2), axis=(1, 2))
        weight = np.exp(-ndimage.uniform_filter(((padded - moved) ** 2).sum(axis=0), patch) / sigma**2)
        sums, weights = sums + weight * moved, weights + weight
    return (sums / weights).clip(0, 1)[:, margin:-margin, margin:-margin]
