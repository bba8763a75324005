"""A stable sort: a least-significant-digit radix sort, or for short rows a count of the keys that go before each.

Keys first become unsigned integers that are in the same order. Each pass then sorts by one byte, its digit, and keeps
the order of the passes before it. A pass first sorts each block of 4,096 items, which fits in shared memory. An item's
place there is the sum of three counts:

    those with a smaller digit  +  those with its digit in earlier tiles  +  those with its digit earlier in its tile

The first two come from a histogram of each tile, and the last from ballots. The run of each digit then moves as a whole
from its block to the result, so that neighbouring threads write to neighbouring addresses.
"""

from __future__ import annotations

import operator
from typing import Any, overload

import pumice as pu

from ._counting import BALLOT, bits_below, ceil_div, checked_shape

_DIGITS, _NIBBLES = 256, 16  # The values of a byte, and of half of one.
_TILE, _TILES = 8 * BALLOT, 16
_BLOCK = _TILES * _TILE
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


def _moved(result: pu.Func, rows: tuple[pu.Var, ...], place: pu.Expr, item: tuple[pu.Expr, ...]) -> pu.Func:
    """Puts each item at its place in `result`. No two meet, so ORing them into zeros does it in one pass."""
    at = (*rows, pu.clamp(place, 0, result.shape[-1] - 1))
    result[(*rows, pu.Var("i"))] = tuple(pu.cast(part.dtype, 0) for part in item)
    result[at] = tuple(map(operator.or_, _parts(result, at), item))
    return result


def _sorted_by_rank(items: pu.Func, rows: tuple[pu.Var, ...]) -> pu.Func:
    i, other, r = pu.Var("i"), pu.RVar("other", items.shape[-1]), pu.RVar("r", items.shape[-1])
    mine, theirs = _parts(items, (*rows, i))[0], _parts(items, (*rows, other))[0]
    rank = pu.Func(f"{items.name}_rank", items.shape)
    rank[(*rows, i)] = pu.sum(pu.cast(pu.i32, pu.select(other < i, theirs <= mine, theirs < mine)), other)
    return _moved(pu.Func(f"{items.name}_ranked", items.shape), rows, rank[(*rows, r)], _parts(items, (*rows, r)))


def _radix_sorted(items: pu.Func, rows: tuple[pu.Var, ...], bits: int) -> pu.Func:
    """The result is padded to whole blocks, with the greatest code, which stays at the end."""
    i, length = pu.Var("i"), items.shape[-1]
    blocks = ceil_div(length, _BLOCK)
    padded, parts = pu.Func(f"{items.name}_padded", (*items.shape[:-1], blocks * _BLOCK)), _parts(items, (*rows, i))
    padded[(*rows, i)] = tuple(pu.select(i < length, part, part.dtype.max) for part in parts)
    for shift in range(0, bits, 8):
        padded = _Pass(padded, rows, blocks, shift, f"{items.name}_byte{shift // 8}").sorted()
    return padded


class _Pass:
    """Sorts by the byte at `shift`."""

    def __init__(self, items: pu.Func, rows: tuple[pu.Var, ...], blocks: Any, shift: int, name: str) -> None:
        self._items, self._rows, self._shift, self._name = items, rows, shift, name
        # These pick one block, and have the shape of all the blocks.
        self._block, self._blocks = (*rows, pu.Var("block")), (*items.shape[:-1], blocks)
        # These step through a block's items.
        self._tile, self._within = pu.RVar("tile", _TILES), pu.RVar("within", _TILE)
        self._item = _parts(items, (*rows, self._block[-1] * _BLOCK + self._tile * _TILE + self._within))

    def _digit(self, item: tuple[pu.Expr, ...]) -> pu.Expr:
        return pu.cast(pu.i32, item[0] >> self._shift & _DIGITS - 1)

    def sorted(self) -> pu.Func:
        rows, block, digit, other = self._rows, self._block, pu.Var("digit"), pu.RVar("other", _DIGITS)
        firsts = self._first_places()
        # For each digit, how many items have it in the blocks before this one. A last row has those of all the blocks.
        *shape, count = self._blocks
        before, earlier = pu.Func(f"{self._name}_before", (*shape, count + 1, _DIGITS)), (*rows, block[-1] - 1)
        in_earlier = firsts[(*earlier, _TILES, digit)] - firsts[(*earlier, 0, digit)]
        before[(*block, digit)] = pu.select(block[-1] > 0, in_earlier, 0)
        step = pu.RVar("step", count, start=1)
        before[(*rows, step, digit)] += before[(*rows, step - 1, digit)]
        smaller = pu.Func(f"{self._name}_smaller", (*shape, _DIGITS))
        smaller[(*rows, digit)] = pu.sum(pu.select(other < digit, before[(*rows, count, other)], 0), other)
        # How far the run of each digit moves, from its place in its sorted block to its place in the result.
        moves = pu.Func(f"{self._name}_moves", (*self._blocks, _DIGITS))
        moves[(*block, digit)] = smaller[(*rows, digit)] + before[(*block, digit)] - firsts[(*block, 0, digit)]

        r = pu.RVar("r", self._items.shape[-1])
        item = _parts(self._sorted_blocks(firsts), (*rows, r // _BLOCK, r % _BLOCK))
        place = moves[(*rows, r // _BLOCK, self._digit(item))] + r % _BLOCK
        return _moved(pu.Func(self._name, self._items.shape), rows, place, item)

    def _first_places(self) -> pu.Func:
        """Where each tile's first item with each digit goes in its sorted block. A last row says where the runs end."""
        block, (row, digit) = self._block, pu.vars("row digit")
        firsts, ends, starts = pu.Func(f"{self._name}_firsts", (*self._blocks, _TILES + 3, _DIGITS)), _TILES, _TILES + 1
        firsts[(*block, row, digit)] = 0
        firsts[(*block, self._tile + 1, self._digit(self._item))] += 1
        step = pu.RVar("step", _TILES - 1, start=2)
        firsts[(*block, step, digit)] += firsts[(*block, step - 1, digit)]
        # Two spare rows count the smaller digits: those with the same high nibble, and then those with a smaller one.
        each, k = pu.RVar("each", _DIGITS), pu.RVar("k", _NIBBLES)
        firsts[(*block, starts, each)] += pu.when(
            k < each % _NIBBLES, firsts[(*block, ends, each // _NIBBLES * _NIBBLES + k)]
        )
        last = k * _NIBBLES + _NIBBLES - 1
        firsts[(*block, starts + 1, each)] += pu.when(
            k < each // _NIBBLES, firsts[(*block, starts, last)] + firsts[(*block, ends, last)]
        )
        every = pu.RVar("every", _TILES + 1)
        firsts[(*block, every, digit)] += firsts[(*block, starts, digit)] + firsts[(*block, starts + 1, digit)]
        return firsts

    def _sorted_blocks(self, firsts: pu.Func) -> pu.Func:
        block, tile, within, digit = self._block, self._tile, self._within, self._digit(self._item)
        # For each value of the low nibble, and then of the high one, the ballots of a tile's items that have it.
        ballots = pu.Func(f"{self._name}_ballots", (*self._blocks, _TILES, 2 * _NIBBLES, _TILE // BALLOT), pu.u32)
        ballots[(*block, *pu.vars("row nibble group"))] = 0
        low, high = digit % _NIBBLES, _NIBBLES + digit // _NIBBLES
        for nibble in (low, high):
            ballots[(*block, tile, nibble, within // BALLOT)] |= pu.cast(pu.u32, 1) << pu.cast(pu.u32, within % BALLOT)
        peers = [ballots[(*block, tile, low, n)] & ballots[(*block, tile, high, n)] for n in range(_TILE // BALLOT)]
        earlier = sum(bits_below(ballot, within - BALLOT * n) for n, ballot in enumerate(peers))
        result = pu.Func(f"{self._name}_blocks", (*self._blocks, _BLOCK))
        return _moved(result, block, firsts[(*block, tile, digit)] + earlier, self._item)
