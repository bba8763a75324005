"""The Sizes that a call takes from where its arrays lie in memory: their strides, and the offset of the first element.

    pu.Input("img", pu.u8, ("H", "W"), strides=("pitch", 1))    is read at    img.offset + y * pitch + x

They are ordinary Sizes to the rest of the compiler. The offset is there because a buffer can be bound only at an
aligned address, while a crop may start anywhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pumice.runtime.dtypes import i32
from pumice.runtime.errors import DefinitionError
from pumice.runtime.format.parts import ARENA_ALIGNMENT

from ..ir.expressions import Dimension, SizeRef
from ..ir.node import Node
from .sources import Source


def with_strides(arguments: Iterable[Source]) -> list[Source]:
    found = [each for each in arguments if each.stride_nodes is not None]
    for each in found:
        if len(each.value_types) > 1:
            raise DefinitionError(
                f"{each.where}: {each.name} holds tuples, so it can't have strides; use a Func for each"
            )
    return found


def offset_size(array: Source, name: str) -> SizeRef:
    """`name` is the array's name in its pipeline."""
    itemsize = array.dtype.itemsize
    multiple = max((array.align or 1) // itemsize, 1)
    return SizeRef(i32, Dimension(f"{name}.offset", multiple, ARENA_ALIGNMENT // itemsize - 1))


def stride_sizes(arrays: Sequence[Source], used_elsewhere: Iterable[Node]) -> dict[str, tuple[Source, int]]:
    """The array and axis that give each Size that stands alone as a stride, and that only strides use."""
    taken = {node.name for node in used_elsewhere if isinstance(node, SizeRef)}
    found: dict[str, tuple[Source, int]] = {}
    for array in arrays:
        for axis, stride in enumerate(array.stride_nodes or ()):
            if isinstance(stride, SizeRef) and stride.name not in taken:
                found.setdefault(stride.name, (array, axis))
    return found
