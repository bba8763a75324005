"""Constants whose elements are made only when they are uploaded or saved, so that a model is never in memory whole."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..cores import available_cores

# Arrays are made ahead of their use, on several threads, until this many bytes of them are waiting.
_BYTES_AHEAD = 192 << 20
_MOST_THREADS = 8


class DeferredArray:
    """Stands for an array. `np.asarray` makes it anew each time.

    `make` returns the elements in C order, in an array of any shape and strides. So it can return a transposed view of
    a mapped file, which is then copied a piece at a time.
    """

    def __init__(self, make: Callable[[], NDArray[Any]], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.make, self.dtype, self.shape = make, dtype, shape
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.make(), dtype, copy=copy, order="C").reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as its elements, since `make` may not be picklable."""
        return np.asarray, (np.asarray(self),)


ConstantArray = NDArray[Any] | DeferredArray


def made_in_order(constants: Sequence[ConstantArray]) -> Iterator[NDArray[Any]]:
    """Yields each constant's elements, as `DeferredArray.make` gives them."""
    pool = ThreadPoolExecutor(min(available_cores(), _MOST_THREADS))
    started: deque[Future[NDArray[Any]]] = deque()
    waiting = deque(each for each in constants if isinstance(each, DeferredArray))
    room = _BYTES_AHEAD
    try:
        for constant in constants:
            if not isinstance(constant, DeferredArray):
                yield constant
                continue
            while waiting and (not started or waiting[0].nbytes <= room):
                room -= waiting[0].nbytes
                started.append(pool.submit(waiting.popleft().make))
            yield started.popleft().result()
            room += constant.nbytes
    finally:
        pool.shutdown(cancel_futures=True)


def distinct(constants: Iterable[ConstantArray]) -> list[ConstantArray]:
    return list({id(each): each for each in constants}.values())
