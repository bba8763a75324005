"""Specialization on alignment: a kernel on arrays with strides gets a second variant, for the calls that align them.

    img[offset + y * pitch + x]    becomes    img[16 * (offset // 16) + y * 16 * (pitch // 16) + x]    if both divide

A whole frame from a camera is aligned, though a crop may not be. Only the aligned variant can load and store vectors.
"""

from __future__ import annotations

from collections.abc import Iterable

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir.expressions import IntConst, SizeRef
from ...ir.node import Node, index_type
from ..analysis.algorithm import Algorithm, Function


def alignment_cases(algorithm: Algorithm, used: Iterable[Function]) -> list[tuple[Node, dict[Node, Node]]]:
    """The host condition of each variant of a kernel that uses these Functions, and what the variant may assume."""
    pipeline, multiples = algorithm.pipeline, dict[str, int]()
    arrays = {function.updated_input or function.source for function in used} if pipeline.offset_sizes else set()
    for array, offset in pipeline.offset_sizes.items():
        strides = array.stride_nodes or ()
        if array in arrays and any(isinstance(each, IntConst) and each.value == 1 for each in strides):
            for size in (offset, *[each for each in strides if isinstance(each, SizeRef)]):
                multiples[size.name] = max(multiples.get(size.name, 1), CHUNK_BYTES // array.dtype.itemsize)
    unknown: dict[Node, int] = {
        SizeRef(index_type, pipeline.sizes[name]): multiple
        for name, multiple in multiples.items()
        if pipeline.sizes[name].multiple_of % multiple
    }
    if not unknown:
        return [(ix.TRUE, {})]
    is_aligned = build.all_of(ix.less(ix.mod(size, multiple), 1) for size, multiple in unknown.items())
    rounded = {size: ix.mul(ix.floordiv(size, multiple), multiple) for size, multiple in unknown.items()}
    return [(is_aligned, rounded), (build.invert(is_aligned), {})]
