"""Counter-based random numbers: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), in plain integer operations.

A number is a pure function of a seed and an index. There is no state to advance, so no schedule can change it.
"""

from __future__ import annotations

import math

from pumice.runtime.dtypes import f32, i32, u32, u64

from .expr import Expr, ExprLike, as_node, cast, operand
from .location import definition_error
from .math import cos, log, sqrt
from .misuse import ValueTuple

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_COUNTER_WORDS = 4


def philox(seed: ExprLike, *index: ExprLike) -> tuple[Expr, ...]:
    """All four u32 words of Philox4x32-10, for when one point needs several independent numbers.

    The key is the seed modulo 2**64, low word first. The indices fill the counter from its first word, and the rest of
    it is 0. An index takes one word, modulo 2**32, or two words if its type has 64 bits, low word first.
    """
    key, counter = _key(seed), _counter(index)
    for number in range(_ROUNDS):
        k0, k1 = (word + number * step % 2**32 for word, step in zip(key, _KEY_STEPS))
        high0, low0 = _wide_product(counter[0], _MULTIPLIERS[0])
        high1, low1 = _wide_product(counter[2], _MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ k0, low1, high0 ^ counter[3] ^ k1, low0]
    return ValueTuple(counter)


def bits(seed: ExprLike, *index: ExprLike) -> Expr:
    """A random u32: the first word of `philox`."""
    return philox(seed, *index)[0]


def uniform(seed: ExprLike, *index: ExprLike) -> Expr:
    """A random f32 in [0, 1): the top 24 bits of `bits`, divided by 2**24."""
    return _fraction(bits(seed, *index))


def normal(seed: ExprLike, *index: ExprLike) -> Expr:
    """A random f32 of mean 0 and variance 1: the Box-Muller transform of the first two words of `philox`."""
    first, second, _, _ = philox(seed, *index)
    radius = sqrt(-2 * log((cast(f32, first) + 1) * 2.0**-32))
    return radius * cos(2 * math.pi * _fraction(second))


def _fraction(word: Expr) -> Expr:
    return cast(f32, word >> 8) * 2.0**-24


def _wide_product(word: Expr, multiplier: int) -> tuple[Expr, Expr]:
    """The high and low words. Lowering finds the high one with a 32-bit instruction, so this needs no 64-bit type."""
    return cast(u32, cast(u64, word) * multiplier >> 32), word * multiplier


def _key(seed: ExprLike) -> list[Expr]:
    if isinstance(number := operand(seed), int):
        return [cast(u32, number), cast(u32, number >> 32)]
    value = _integer(seed, "seed")
    if value.dtype.bits == 64:
        return _words(value)
    return [cast(u32, value), cast(u32, cast(i32, value) >> 31 if value.dtype.is_signed else 0)]


def _counter(index: tuple[ExprLike, ...]) -> list[Expr]:
    words = [word for each in index for word in _words(_integer(each, "index"))]
    if len(words) > _COUNTER_WORDS:
        raise definition_error(
            f"a random number's index has {len(words)} words of 32 bits, and the limit is {_COUNTER_WORDS}; "
            "merge some of its parts, as in y * width + x"
        )
    return words + [cast(u32, 0)] * (_COUNTER_WORDS - len(words))


def _words(value: Expr) -> list[Expr]:
    return [cast(u32, value), cast(u32, value >> 32)] if value.dtype.bits == 64 else [cast(u32, value)]


def _integer(value: ExprLike, role: str) -> Expr:
    node = as_node(value)
    if not node.dtype.is_integer:
        raise definition_error(f"a random number's {role} must be an integer, not {node.dtype}; pu.cast it")
    return Expr(node)
