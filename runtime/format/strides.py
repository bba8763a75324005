"""The sizes that say where the elements of an array with declared strides lie: its strides, and its offset.

A device array brings its own. A host array is copied anyway, and a new output has no layout yet, so each of those gets
the tightest strides that the declaration allows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .parts import Array, ProgramData


class Strided(NamedTuple):
    """How the caller's device array lies in memory. `strides` and `offset` are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def same_places(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place. An axis of one element never uses its stride."""
    return 0 in shape or all(extent == 1 or a == b for extent, a, b in zip(shape, strides, others))


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from the first element to just past the last."""
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each stride steps over all that the smaller ones span, as in every slice of a dense array."""
    spanned = 1
    for stride, extent in sorted(zip(strides, shape)) if 0 not in shape else ():
        if extent > 1 and stride < spanned:
            return True
        spanned += (extent - 1) * stride
    return False


def strided_arrays(program: ProgramData) -> list[Array]:
    """The arguments that declare strides. An output that updates an input is listed as that input."""
    arrays = [each for each in (*program.inputs, *program.outputs) if isinstance(each, Array)]
    first = {each.buffer: each for each in reversed(arrays)}
    return [each for each in arrays if each.strides is not None and first[each.buffer] is each]


def set_layout_sizes(
    program: ProgramData, sizes: list[int], evaluate: Callable[[list[int]], list[int]], given: Mapping[int, Strided]
) -> None:
    """Fills in the strides and offsets among `sizes`, which are 0 so far. `given` has the device arrays by buffer."""
    values, arrays = evaluate(sizes), strided_arrays(program)
    shapes = {array.buffer: tuple(values[ref] for ref in array.shape) for array in arrays}
    # An array of the wrong shape is refused later, with a better message than its strides could give.
    given = {buffer: each for buffer, each in given.items() if each.shape == shapes.get(buffer) and 0 not in each.shape}
    uses: dict[int, list[tuple[Array, int]]] = {}
    for array in arrays:
        for axis, ref in enumerate(array.strides or ()):
            value = program.values[ref]
            if value.op == "size" and program.sizes[value.operands[0]].stride_of is not None:
                uses.setdefault(value.operands[0], []).append((array, axis))
    for position, spec in enumerate(program.sizes):
        if spec.offset_of is not None and spec.offset_of in given:
            sizes[position] = given[spec.offset_of].offset
    unset = []
    for position, places in uses.items():
        found = [
            given[a.buffer].strides[axis] for a, axis in places if a.buffer in given and shapes[a.buffer][axis] > 1
        ]
        if found:
            sizes[position] = found[0]
        else:
            unset.append(position)
    for position in sorted(unset, key=lambda position: -uses[position][0][1]):  # The last axis gets the least stride.
        values, multiple = evaluate(sizes), program.sizes[position].multiple_of
        sizes[position] = max(
            _tightest(shapes[array.buffer], [values[ref] for ref in array.strides or ()], axis, multiple)
            for array, axis in uses[position]
        )


def _tightest(shape: Sequence[int], strides: Sequence[int], axis: int, multiple: int) -> int:
    """The least stride for one axis that keeps it clear of the axes whose strides are known, which are not 0."""
    known = [(extent, stride) for extent, stride in zip(shape, strides) if stride > 0]
    extents, steps = [shape[axis], *[extent for extent, _ in known]], [stride for _, stride in known]
    options = sorted(-(-span // multiple) * multiple for span in (1, *[extent * stride for extent, stride in known]))
    later = max((extent * stride for extent, stride in zip(shape[axis + 1 :], strides[axis + 1 :])), default=0)
    in_c_order = [option for option in options if option >= later]
    return next((option for option in in_c_order if not may_overlap_itself(extents, [option, *steps])), options[-1])
