"""Axes as ONNX numbers them."""

from __future__ import annotations

from collections.abc import Sequence

import pumice as pu


def checked_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise pu.ArgumentError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [checked_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise pu.ArgumentError(f"the axes {list(axes)} name one twice")
    return found


def require_rank(shape: Sequence[object], ranks: Sequence[int], what: str) -> None:
    if len(shape) not in ranks:
        raise pu.ArgumentError(f"{what} has rank {len(shape)}, but must have rank {' or '.join(map(str, ranks))}")


def require_length(numbers: Sequence[object], length: int, what: str) -> None:
    if len(numbers) != length:
        raise pu.ArgumentError(f"{what} has {len(numbers)} entries, but must have {length}")
