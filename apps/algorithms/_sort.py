"""A stable sort: a least-significant-digit radix sort, or for short rows a count of the keys that go before each.

Keys first become unsigned integers that are in the same order. Each pass then sorts by one digit, and keeps the order
of the passes before it. A key's new place is the sum of three counts:

    keys with a smaller digit  +  keys with its digit in earlier tiles  +  keys with its digit earlier in its own tile

The last two come from bit planes, which are ballots of one bit of the digit. ANDing a group's planes, each inverted
or not, leaves the ballot of its keys that have a given digit.
"""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any, overload

import pumice as pu

from ._counting import BALLOT, bits_below, ceil_div, checked_shape, sums_before

_DIGIT_BITS = 8  # At most a byte.
_GROUPS = 8  # The ballots in a tile.
_TILES = 16  # One thread runs through the counts of this many tiles.
_SHORT_ROW = 512
_UNSIGNED = {8: pu.u8, 16: pu.u16, 32: pu.u32, 64: pu.u64}


@overload
def sort(keys: pu.Source, values: None = None, *, descending: bool = False) -> pu.Func: ...
@overload
def sort(keys: pu.Source, values: pu.Source, *, descending: bool = False) -> tuple[pu.Func, pu.Func]: ...
def sort(
    keys: pu.Source, values: pu.Source | None = None, *, descending: bool = False
) -> pu.Func | tuple[pu.Func, pu.Func]:
    """`keys` sorted along the last axis. With `values` of the same shape, it also gives those in the same order.

    Equal keys keep their order. As in NumPy, NaN is greater than any number, and -0 equals 0. `values` may hold tuples.
    """
    shape = checked_shape("sort", keys, *([] if values is None else [values]))
    if not shape or len(keys.dtypes) != 1 or not isinstance(keys.dtype, pu.DType):
        raise pu.DefinitionError(
            f"sort needs an axis to sort along, and one real key at each point, which {keys.name} doesn't have; "
            "put the key in a Func of its own, and pass the rest as values="
        )
    rows, i, length = tuple(pu.Var(f"row{axis}") for axis in range(len(shape) - 1)), pu.Var("i"), shape[-1]
    # Integers can be made again from their codes, but a code forgets the sign of a zero and the payload of a NaN.
    needs_positions = values is not None or keys.dtype.is_float
    code = _encoded(keys[(*rows, i)], descending)
    items = pu.Func(f"{keys.name}_codes", shape)
    items[(*rows, i)] = (code, pu.cast(pu.u32, i)) if needs_positions else code
    if (length if isinstance(length, int) else length.node.hi) <= _SHORT_ROW:
        items = _sorted_by_rank(items, rows)
    else:
        items = _radix_sorted(items, rows, keys.dtype.bits)

    def gathered(source: pu.Source) -> pu.Func:
        result = pu.Func(f"{source.name}_sorted", shape)
        position = pu.clamp(pu.cast(pu.i32, items[(*rows, i)][1]), 0, length - 1)
        result[(*rows, i)] = source[(*rows, position)]
        return result

    if keys.dtype.is_float:
        ordered = gathered(keys)
    else:
        ordered = pu.Func(f"{keys.name}_sorted", shape)
        ordered[(*rows, i)] = _decoded(_parts(items, (*rows, i))[0], keys.dtype, descending)
    return ordered if values is None else (ordered, gathered(values))


def _encoded(key: pu.Expr, descending: bool) -> pu.Expr:
    """An unsigned integer of at least 32 bits, whose low bits are in the order that is wanted of the keys."""
    dtype, unsigned = key.dtype, _UNSIGNED[key.dtype.bits]
    sign = 1 << dtype.bits - 1
    code = pu.bitcast(unsigned, key) if dtype.is_float else pu.cast(unsigned, key)
    if dtype.is_float:  # A float's bits are a sign and a magnitude.
        code = pu.select(pu.isnan(key), unsigned.max, pu.select(code > sign, ~code + 1, code | sign))
    elif dtype.is_signed:
        code ^= sign
    return pu.cast(pu.u64 if dtype.bits == 64 else pu.u32, ~code if descending else code)


def _decoded(code: pu.Expr, dtype: pu.DType, descending: bool) -> pu.Expr:
    code = pu.cast(_UNSIGNED[dtype.bits], ~code if descending else code)
    return pu.cast(dtype, code ^ 1 << dtype.bits - 1 if dtype.is_signed else code)


def _parts(items: pu.Func, at: tuple[Any, ...]) -> tuple[pu.Expr, ...]:
    """An item's code, and perhaps its first position."""
    return tuple(items[at]) if len(items.dtypes) > 1 else (items[at],)


def _moved(items: pu.Func, rows: tuple[pu.Var, ...], r: pu.RVar, place: pu.Expr, name: str) -> pu.Func:
    """Each item at its `place`. No two meet, so ORing them into zeros needs one pass, where assigning takes two."""
    moved, at = pu.Func(name, items.shape, items.dtypes), (*rows, pu.clamp(place, 0, items.shape[-1] - 1))
    moved[(*rows, pu.Var("i"))] = (0,) * len(items.dtypes)
    moved[at] = tuple(map(operator.or_, _parts(moved, at), _parts(items, (*rows, r))))
    return moved


def _sorted_by_rank(items: pu.Func, rows: tuple[pu.Var, ...]) -> pu.Func:
    i, other, r = pu.Var("i"), pu.RVar("other", items.shape[-1]), pu.RVar("r", items.shape[-1])
    mine, theirs = _parts(items, (*rows, i))[0], _parts(items, (*rows, other))[0]
    rank = pu.Func(f"{items.name}_rank", items.shape)
    rank[(*rows, i)] = pu.sum(pu.cast(pu.i32, pu.select(other < i, theirs <= mine, theirs < mine)), other)
    return _moved(items, rows, r, rank[(*rows, r)], f"{items.name}_ranked")


def _radix_sorted(items: pu.Func, rows: tuple[pu.Var, ...], bits: int) -> pu.Func:
    """The result is padded to whole tiles, with the greatest code, which stays at the end."""
    i, length, tile = pu.Var("i"), items.shape[-1], _GROUPS * BALLOT
    padded = pu.Func(f"{items.name}_padded", (*items.shape[:-1], ceil_div(length, tile) * tile))
    parts = _parts(items, (*rows, i))
    padded[(*rows, i)] = tuple(pu.select(i < length, part, part.dtype.max) for part in parts)
    passes = math.ceil(bits / _DIGIT_BITS)
    for number in range(passes):
        low, high = bits * number // passes, bits * (number + 1) // passes
        padded = _sorted_by_digit(padded, rows, ceil_div(length, tile), range(low, high), f"{items.name}_pass{number}")
    return padded


def _sorted_by_digit(items: pu.Func, rows: tuple[pu.Var, ...], tiles: Any, bits: range, name: str) -> pu.Func:
    outer, digits = items.shape[:-1], 1 << len(bits)
    block, tile, group, bit, digit = pu.vars("block tile group bit digit")

    def digit_at(position: Any) -> pu.Expr:
        return pu.cast(pu.i32, _parts(items, (*rows, position))[0] >> bits.start & digits - 1)

    planes = pu.Func(f"{name}_planes", (*outer, tiles, len(bits), _GROUPS))
    # Four digits share a word, a byte each, so that one mask takes a bit from all four.
    first = (tile * _GROUPS + group) * BALLOT
    words = [sum(pu.cast(pu.u32, digit_at(first + lane + n)) << n for n in (0, 8, 16, 24)) for lane in range(8)]
    flags = ((word >> pu.cast(pu.u32, bit) & 0x01010101) << lane for lane, word in enumerate(words))
    planes[(*rows, tile, bit, group)] = reduce(operator.or_, flags)

    def ballots(tile: Any, digit: Any) -> list[pu.Expr]:
        """For each group of a tile, which of its keys have this digit. Neighbouring digits share the high planes."""
        flips = {bit: pu.cast(pu.u32, digit // (1 << bit) % 2 - 1) for bit in reversed(range(len(bits)))}
        matches = (
            (planes[(*rows, tile, bit, group)] ^ flip for bit, flip in flips.items()) for group in range(_GROUPS)
        )
        return [reduce(operator.and_, each) for each in matches]

    # Element t of a block counts the keys with each digit in the block's first t tiles.
    running = pu.Func(f"{name}_running", (*outer, ceil_div(tiles, _TILES), _TILES + 1, digits), pu.u16)
    previous, step = _TILES * block + tile - 1, pu.RVar("step", _TILES - 1, start=2)
    count = sum(map(pu.popcount, ballots(pu.clamp(previous, 0, tiles - 1), digit)))
    running[(*rows, block, tile, digit)] = pu.cast(pu.u16, pu.select((tile > 0) & (previous < tiles), count, 0))
    running[(*rows, block, step, digit)] += running[(*rows, block, step - 1, digit)]

    counts = pu.Func(f"{name}_counts", (*outer, ceil_div(tiles, _TILES), digits))
    counts[(*rows, block, digit)] = pu.cast(pu.i32, running[(*rows, block, _TILES, digit)])
    before, totals = sums_before(counts, (*rows, block, digit), len(rows), levels=1)
    smaller, other = pu.Func(f"{name}_smaller", (*outer, digits)), pu.RVar("other", digits)
    smaller[(*rows, digit)] = pu.sum(pu.select(other < digit, totals[(*rows, other)], 0), other)
    starts = pu.Func(f"{name}_starts", counts.shape)
    starts[(*rows, block, digit)] = smaller[(*rows, digit)] + before[(*rows, block, digit)]

    r = pu.RVar("r", items.shape[-1])
    own, at, within = digit_at(r), r // (_GROUPS * BALLOT), r % (_GROUPS * BALLOT)
    in_tile = sum(bits_below(ballot, within - BALLOT * group) for group, ballot in enumerate(ballots(at, own)))
    in_block = running[(*rows, at // _TILES, at % _TILES, own)]
    return _moved(items, rows, r, starts[(*rows, at // _TILES, own)] + in_block + in_tile, name)
