"""Choosing the next token on the device. `top_k` and `top_p` rule tokens out, and `sample` draws from the rest."""

from __future__ import annotations

import math

import pumice as pu

v, j = pu.vars("v j")  # A token, and a digit or a chunk of tokens.
SMALL_K = 64
_DIGIT_BITS, _CHUNK = 4, 64


def sample(logits: pu.State, token: pu.State) -> pu.Pipeline:
    """Stores and returns a token, or -1 if the logits hold NaN. A temperature of 0 gives the likeliest.

    The largest of the logits plus Gumbel noise is a draw from their softmax, and needs no cumulative sum.
    """
    temperature, seed, step = pu.Param("temperature", pu.f32), pu.Param("seed", pu.u64), pu.Param("step", pu.i32)
    r = pu.RVar("r", logits.shape[0])
    noise = -pu.log(-pu.log(pu.maximum(pu.random.uniform(seed, step, r), 2.0**-25)))
    best, chosen = pu.Func("best"), pu.Func("chosen", (1,))
    best[()] = pu.argmax(logits[r] + temperature * noise, r)
    chosen[j] = pu.select(pu.isnan(pu.repeat_edge(logits)[best[()]]), -1, best[()])
    stored = pu.Func("new_token", updates=token)
    stored[j] = best[()]
    return pu.Pipeline("sample", [temperature, seed, step], chosen, updates=[stored])


def top_k(logits: pu.State) -> pu.Pipeline:
    """Keeps the `k` likeliest tokens, and any that tie with the last."""
    k, ones = pu.Param("k", pu.i32), pu.Func("ones")
    ones[v] = 1
    return pu.Pipeline("top_k", [k], [], updates=[_keep_likeliest(logits, ones, k)])


def top_p(logits: pu.State) -> pu.Pipeline:
    """Keeps the fewest tokens whose probabilities at this temperature add up to `p`, and any that tie with the last."""
    p, temperature, r = pu.Param("p", pu.f32), pu.Param("temperature", pu.f32), pu.RVar("r", logits.shape[0])
    largest, odds, total = pu.Func("largest"), pu.Func("odds"), pu.Func("total")
    largest[()] = pu.max_over(logits[r], r)
    odds[v] = pu.exp((logits[v] - largest[()]) / temperature)
    total[()] = pu.sum(odds[r], r)
    return pu.Pipeline("top_p", [p, temperature], [], updates=[_keep_likeliest(logits, odds, p * total[()])])


def top_small_k(logits: pu.State) -> pu.Pipeline:
    """`top_k` and then `top_p`, in far fewer dispatches, for a `k` of at most `SMALL_K`.

    So few tokens are all within the `SMALL_K` chunks of the vocabulary that have the largest maxima. Those chunks are
    short enough to compare each of their tokens with every other.
    """
    k, p, temperature = pu.Param("k", pu.i32), pu.Param("p", pu.f32), pu.Param("temperature", pu.f32)
    chunks, padded = math.ceil(logits.shape[0] / _CHUNK), pu.constant_exterior(logits, -math.inf)
    length = min(chunks, SMALL_K) * _CHUNK
    element, chunk, r = pu.RVar("element", _CHUNK), pu.RVar("chunk", chunks), pu.RVar("r", length)
    largest, rank, ranked = pu.Func("largest"), pu.Func("rank"), pu.Func("ranked")
    largest[j] = pu.max_over(padded[j * _CHUNK + element], element)
    is_ahead = (largest[chunk] > largest[j]) | ((largest[chunk] == largest[j]) & (chunk < j))
    rank[j] = pu.sum(pu.cast(pu.i32, is_ahead), chunk)
    ranked[j] = pu.max_over(pu.select(rank[chunk] == j, chunk, 0), chunk)

    shortlist, odds, ahead, odds_ahead = map(pu.Func, ("shortlist", "odds", "ahead", "odds_ahead"))
    shortlist[v] = padded[pu.clamp(ranked[v // _CHUNK], 0, chunks - 1) * _CHUNK + v % _CHUNK]
    odds[v] = pu.exp((shortlist[v] - largest[pu.clamp(ranked[0], 0, chunks - 1)]) / temperature)
    ahead[v] = pu.sum(pu.cast(pu.i32, shortlist[r] > shortlist[v]), r)
    odds_ahead[v] = pu.sum(pu.select(shortlist[r] > shortlist[v], odds[r], 0), r)

    total, threshold, truncated = pu.Func("total"), pu.Func("threshold"), pu.Func("truncated", updates=logits)
    total[()] = pu.sum(pu.select(ahead[r] < k, odds[r], 0), r)
    is_needed = (odds_ahead[r] < p * total[()]) | (ahead[r] == 0) | (p >= 1)
    threshold[()] = pu.min_over(pu.select((ahead[r] < k) & is_needed, shortlist[r], math.inf), r)
    truncated[v] = pu.select(truncated[v] < threshold[()], -math.inf, truncated[v])
    return pu.Pipeline("top_small_k", [k, p, temperature], [], updates=[truncated])


def _keep_likeliest(logits: pu.State, weights: pu.Func, needed: pu.Expr) -> pu.Func:
    """Keeps the likeliest tokens until their weights add up to `needed`, and sets the other logits to -inf.

    This is a radix select: it finds the threshold a digit at a time, from the highest, and sorts nothing.
    """
    bits, keys, zero = pu.bitcast(pu.u32, logits[v]), pu.Func("keys"), pu.Func("threshold")
    keys[v] = pu.select(bits >> 31 == 1, ~bits, bits | 1 << 31)  # These are in the order of the floats.
    zero[()] = pu.cast(pu.u32, 0)
    place = pu.RVar("place", 32 // _DIGIT_BITS)

    def with_next_digit(threshold: pu.Func) -> pu.Expr:
        r, digit = pu.RVar("r", logits.shape[0]), pu.RVar("digit", 1 << _DIGIT_BITS)
        candidates, kept = pu.Func("candidates"), pu.Func("kept")
        candidates[j] = threshold[()] | pu.cast(pu.u32, j) << pu.cast(pu.u32, 32 - _DIGIT_BITS * (place + 1))
        kept[j] = pu.sum(pu.select(keys[r] >= candidates[j], weights[r], 0), r)
        is_enough = (kept[digit] >= needed) & (kept[digit] > 0)
        return pu.max_over(pu.select(is_enough, candidates[digit], threshold[()]), digit)

    threshold, truncated = pu.fold(place, zero, with_next_digit), pu.Func("truncated", updates=logits)
    truncated[v] = pu.select(keys[v] >= threshold[()], truncated[v], -math.inf)
    return truncated
