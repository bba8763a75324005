"""Halo reuse: stages an operand whose windows overlap as one patch of the image, in place of its im2col matrix.

If a tile's rows are fused from (y, x) and its depth from (ky, kx, c), a convolution's operand is
`image[y + ky, x + kx, c]`. For 16 × 16 pixels and 3 × 3 taps, that matrix has each element nine times:

    im2col    shared[16 * y + x, 48 * ky + 16 * kx + c]     256 × 144 elements
    patch     shared[y + ky, x + kx, c]                     18 × 18 × 16 elements

A fragment is 16 neighbours along the last of the row's loops by 16 along the last of the depth's. It is a strided
matrix in the patch too, so it is loaded straight from there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir.expressions import Local
from ...ir.node import Node, Op, walk
from .loops import INNERMOST
from .tile_products import TileOperand

_LARGEST_STEP = 8  # The largest stride or dilation that is looked for.


@dataclass(frozen=True)
class Patch:
    """The distinct elements of one K-tile of an operand, as lines of `length` that run along the depth."""

    value: Node  # in terms of `variables`
    variables: tuple[Node, ...]  # one for each dimension of the patch
    coordinates: tuple[Node, ...]  # where the element at `outer` and `depth` lies along each dimension
    outer: Node
    depth: Node

    @property
    def extents(self) -> list[int]:
        return [var.hi + 1 for var in self.variables]

    @property
    def lines(self) -> int:
        return prod(self.extents[:-1])

    @property
    def length(self) -> int:
        return self.extents[-1]

    @property
    def line_stride(self) -> int:
        """Each line is padded by a vector, which spreads a fragment's rows over the banks."""
        return self.length + CHUNK_BYTES // self.value.dtype.itemsize

    def element(self, line: Node, position: Node) -> Node:
        return build.substitute(self.value, dict(zip(self.variables, (*ix.digits(line, self.extents[:-1]), position))))

    def offset(self, outer: Node, depth: Node) -> Node:
        offset = ix.linearised(self.coordinates, (*self.extents[:-1], self.line_stride))
        return build.substitute(offset, {self.outer: outer, self.depth: depth})


@dataclass(frozen=True)
class PatchOperand(TileOperand):
    """Its strides hold only inside one fragment."""

    patch: Patch

    def position(self, outer: Node, depth: Node) -> Node:
        return ix.add(self.base, self.patch.offset(outer, depth))


def find_patch(
    value: Callable[[Node, Node], Node], outer_radices: list[int], depth_radices: list[int], fragment: tuple[int, int]
) -> Patch | None:
    """The patch of an operand that is `value(outer, depth)`, if it has overlapping windows and whole fragments."""
    if len(depth_radices) < 2 or outer_radices[-1] % fragment[0] or depth_radices[-1] % fragment[1]:
        return None
    # A sum's terms are ordered by their variables' depths, so those must differ for equal sums to be the same node.
    digits = [ix.variable("digit", n, INNERMOST + d) for d, n in enumerate((*outer_radices, *depth_radices))]
    pixels, steps = digits[: len(outer_radices)], digits[len(outer_radices) :]
    element = value(ix.linearised(pixels, outer_radices), ix.linearised(steps, depth_radices))
    outer, depth = (ix.variable("at", prod(each), INNERMOST) for each in (outer_radices, depth_radices))
    coordinates = dict[Node, Node](zip(digits, (*ix.digits(outer, outer_radices), *ix.digits(depth, depth_radices))))
    # The dimensions of the patch. The one that a pixel and a tap share takes the pixel's place.
    dimensions = {digit: digit for digit in coordinates}
    for pixel, tap in product(pixels, steps[:-1]):
        if dimensions[pixel] is pixel and tap in dimensions and (found := _merged(element, pixel, tap)):
            element, dimensions[pixel], coordinate = found
            coordinates[pixel] = build.substitute(coordinate, coordinates)
            del dimensions[tap]
    if len(dimensions) == len(coordinates):
        return None
    order = [digit for digit in (*steps[:-1], *pixels, steps[-1]) if digit in dimensions]
    return Patch(
        element, tuple(map(dimensions.__getitem__, order)), tuple(map(coordinates.__getitem__, order)), outer, depth
    )


def fused_extents(counter: Node, coordinates: Iterable[Node]) -> list[int]:
    """The extents of the loops that `counter` was fused from, going by what a stage's coordinates divide it by."""

    def place(node: Node) -> int | None:
        """`counter // a` and `counter % a` cut it at `a`, and `counter // a % b` cuts it at `a * b`."""
        if node is counter:
            return 1
        is_digit = node.op in (Op.FLOOR_DIV, Op.MOD) and node.args[1].op is Op.CONST
        inner = place(node.args[0]) if is_digit else None
        return inner and inner * int(node.args[1])

    places = sorted({counter.hi + 1, 1, *filter(None, map(place, walk(coordinates)))}, reverse=True)
    is_mixed_radix = len(places) > 1 and not any(high % low for high, low in pairwise(places))
    return [high // low for high, low in pairwise(places)] if is_mixed_radix else [counter.hi + 1]


def _merged(value: Node, pixel: Local, tap: Node) -> tuple[Node, Node, Node] | None:
    """If `value` uses a pixel and a tap only in one sum: it in terms of a variable for that sum, which, and the sum."""
    if not {pixel, tap} <= value.free:
        return None
    for total, unit, other in _sums(pixel, tap):
        merged = ix.variable("patch", total.hi + 1, pixel.depth)
        candidate = build.substitute(value, {unit: merged, other: ix.ZERO})
        if build.substitute(candidate, {merged: total}) is value:
            return candidate, merged, total
    return None


def _sums(pixel: Node, tap: Node) -> Iterator[Sequence[Node]]:
    """Each sum for a stride or a dilation, then its term that isn't scaled, and the other.

    Only sums that take every value up to their largest count, so a patch holds nothing that the tile wouldn't read.
    """
    for stride in range(1, min(tap.hi, _LARGEST_STEP) + 1):
        yield ix.add(ix.mul(pixel, stride), tap), tap, pixel
    for dilation in range(2, min(pixel.hi, _LARGEST_STEP) + 1):
        yield ix.add(pixel, ix.mul(tap, dilation)), pixel, tap
