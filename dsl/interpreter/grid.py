"""Stored values, and indexing them with arrays.

The points being evaluated form a box, and each index or value is a scalar or an array that broadcasts to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from .operations import Data
from .regions import Box, volume

# Points evaluated at once: enough to hide Python's overhead, and few enough to stay in cache.
CHUNK = 1 << 18
# Below this many points, looking for a strided view costs more than it saves.
_FEW = 64


@dataclass
class ValueGrid:
    """A source's values on `box`, an array for each part of a tuple.

    A box may hold points that nothing needs, so a read out of bounds is no error yet. It gives a value with a fault: a
    nonzero number, which spreads to whatever is computed from that value, and is an error if it reaches a result.
    """

    box: Box
    arrays: list[Data]
    faults: list[Data | None]

    def fault_array(self, part: int) -> Data:
        if self.faults[part] is None:
            self.faults[part] = np.zeros(self.arrays[part].shape, np.int32)
        return self.faults[part]

    def offsets(self, indices: Sequence[Data]) -> tuple[list[Data], list[Data | None]]:
        """For each axis, positions in the arrays, clamped; and where clamping moved them, if anywhere."""
        offsets, strays = [], []
        for index, axis in zip(indices, self.box):
            offset = index.astype(np.int64) - axis.start
            lo, hi = (offset.min(), offset.max()) if offset.ndim else (offset, offset)
            clamped = offset if lo >= 0 and hi < len(axis) else np.maximum(np.minimum(offset, len(axis) - 1), 0)
            offsets.append(clamped)
            strays.append(None if clamped is offset else (offset < 0) | (offset >= len(axis)))
        return offsets, strays


def gather(array: Data, offsets: Sequence[Data]) -> Data:
    if not array.size:
        return np.zeros((), array.dtype)
    axes = _own_axes(offsets) if sum(offset.size for offset in offsets) > _FEW else None
    if axes is None:
        return array[tuple(offsets)]
    slices = [_as_slice(offset.ravel()) for offset in offsets]
    array = array[tuple(each or slice(at.min(), at.max() + 1) for each, at in zip(slices, offsets))]
    for axis, offset in enumerate(offsets):
        if slices[axis] is None:
            array = array.take(offset.ravel() - offset.min(), axis)
    return _arranged(array, axes, max(offset.ndim for offset in offsets))


def strided_view(array: Data, offsets: Sequence[Data], rank: int) -> Data | None:
    """What `gather` gives, as a view to write through, if the offsets are evenly spaced."""
    axes = _own_axes(offsets)
    if axes is None or None in (slices := [_as_slice(offset.ravel()) for offset in offsets]):
        return None
    return _arranged(array[(*slices, ...)], axes, rank)


def _own_axes(offsets: Sequence[Data]) -> list[int] | None:
    """The one axis of the points that each offset varies along, or -1; None if any has several or shares one."""
    axes = []
    for offset in offsets:
        varying = [axis for axis, extent in enumerate(offset.shape) if extent > 1]
        if len(varying) > 1 or (varying and varying[0] in axes):
            return None
        axes.append(varying[0] if varying else -1)
    return axes


def _as_slice(line: Data) -> slice | None:
    first, last = int(line[0]), int(line[-1])
    step = int(line[1]) - first if len(line) > 1 else 1
    if not step or (len(line) > 2 and (line[1:] - line[:-1] != step).any()):
        return None
    return slice(first, last + step if last + step >= 0 else None, step)


def _arranged(array: Data, axes: list[int], rank: int) -> Data:
    order = sorted(range(len(axes)), key=axes.__getitem__)
    key: list[Any] = [0] * axes.count(-1) + [slice(None) if axis in axes else None for axis in range(rank)]
    return array.transpose(order)[(*key, ...)]


def chunks(box: Box) -> Iterator[Box]:
    """`box` in pieces of at most CHUNK points, in row-major order."""
    if not volume(box):
        return
    pieces: list[list[range]] = []
    for position, axis in enumerate(box):
        step = max(CHUNK // volume(box[position + 1 :]), 1)
        pieces.append([axis[start : start + step] for start in range(0, len(axis), step)])
    yield from product(*pieces)


def coordinates(box: Box) -> list[Data]:
    """An i32 array for each axis, which together broadcast to the points of `box`."""
    return [
        np.arange(axis.start, axis.stop).astype(np.int32).reshape([-1 if i == position else 1 for i in range(len(box))])
        for position, axis in enumerate(box)
    ]
