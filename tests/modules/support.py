"""Small modules, and ways to see what a device is asked to do."""

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.vulkan.vk import vk

i, j, x = pu.vars("i j x")
WIDTH = 64


def counter():
    a = pu.Input("a", pu.f32, (4,))
    total = pu.State("total", pu.f32, (4,), init=7)
    added, doubled = pu.Func("added", updates=total), pu.Func("doubled", (4,))
    added[x] += a[x]
    doubled[x] = 2 * total[x]
    return pu.Module("counter", [pu.Pipeline("add", [a], added), pu.Pipeline("read", [], doubled)])


def weights(seed=0):
    return np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / 8


def decoder(room=32, table=None):
    """Each token is projected and cached. A step's result sums the cache's rows, weighted by their likeness."""
    w = pu.constant(weights(), name="w") if table is None else table
    cache, position = pu.State("cache", pu.f32, (room, WIDTH)), pu.State("position", pu.i32, ())
    k = pu.RVar("k", WIDTH)

    tokens = pu.Input("tokens", pu.f32, ("T", WIDTH))
    projected, filled, moved = (
        pu.Func("projected"),
        pu.Func("filled", updates=cache),
        pu.Func("moved", updates=position),
    )
    projected[i, j] = pu.sum(tokens[i, k] * w[k, j], k)
    t = pu.RVar("t", tokens.shape[0])
    filled[t, j] = projected[t, j]
    moved[()] = tokens.shape[0]
    prefill = pu.Pipeline("prefill", [tokens], [], updates=[filled, moved])

    token = pu.Input("token", pu.f32, (WIDTH,))
    row, written, stepped = pu.Func("row"), pu.Func("written", updates=cache), pu.Func("stepped", updates=position)
    at = pu.clamp(pu.require(position[()] < room, position[()], "the cache is full"), 0, room - 1)
    row[j] = pu.sum(token[k] * w[k, j], k)
    written[at, j] = row[j]
    stepped[()] += 1
    used, score, out = pu.RVar("used", position[()] + 1, max=room), pu.Func("score"), pu.Func("out", (WIDTH,))
    score[i] = pu.sum(written[i, k] * token[k], k)
    out[j] = pu.sum(score[used] * written[used, j], used)
    return pu.Module("decoder", [prefill, pu.Pipeline("decode", [token], out, updates=[stepped])])


def decoded(tokens, w):
    """What `decode` gives for the last of these tokens."""
    rows = tokens.astype(np.float64) @ w
    return (rows @ tokens[-1]) @ rows


def random_tokens(count, seed=1):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


GROWING = ["keyword", "loop", *[pytest.param(k, marks=pytest.mark.slow) for k in ("grid", "mask", "copy", "texture")]]


def growing_step(kind):
    """A step that writes a row of a cache, and sums the squares of the rows in use. Returns a schedule too.

    `kind` says what the length sets. The arguments are a row and then a Param, a keyword, a mask or the cache.
    """
    row, cache = pu.Input("row", pu.f32, (4,)), pu.State("cache", pu.f32, (300, 4))
    other = {"mask": pu.Input("mask", pu.f32, ("n",)), "copy": pu.Input("cache", pu.f32, ("n", 4))}.get(kind)
    length = other.shape[0] if other is not None else pu.Size("n") if kind == "keyword" else pu.Param("n", pu.i32)
    cache = other if kind == "copy" else cache
    written, t, s = pu.Func("written", updates=cache), pu.RVar("t", length), pu.Schedule()
    written[length - 1, j] = row[j]
    squares, total = pu.Func("squares", (length, 4)), pu.Func("total", (4,))
    squares[i, j] = (
        written[i, j] * pu.select(i < length - 1, cache[i, j], row[j]) if kind == "copy" else written[i, j] ** 2
    )
    if kind == "loop":
        zeros = pu.Func("zeros", (4,))
        zeros[j] = 0.0
        summed = pu.fold(
            t, zeros, lambda so_far: so_far[3 - j] + squares[t, pu.select((length - t) % 2 == 1, j, 3 - j)]
        )
        total[j] = summed[j]
    else:
        total[j] = pu.sum(squares[t, j] * other[t] if kind == "mask" else squares[t, j], t)
    s[squares].compute_root().gpu_tile(i, *pu.vars("io ii"), 8)
    if kind == "texture":
        s[squares].store_in("texture")
    inputs = [row] if kind == "keyword" else [row, length if other is None else other]
    return pu.Pipeline("step", inputs, [total, squares] if kind == "keyword" else [total]), s


class Traffic:
    """Counts the commands that are recorded, and the bytes that they copy."""

    def __init__(self, monkeypatch):
        self.clear()
        for name in ("vkCmdCopyBuffer", "vkCmdDispatch", "vkCmdDispatchIndirect", "vkAllocateDescriptorSets"):
            monkeypatch.setattr(vk, name, self._counting(name, getattr(vk, name)))

    def clear(self):
        self.copied = self.dispatches = self.recordings = 0

    def _counting(self, name, function):
        def counted(*arguments):
            self.copied += sum(arguments[4][n].size for n in range(arguments[3])) if name == "vkCmdCopyBuffer" else 0
            self.dispatches += "Dispatch" in name
            self.recordings += name == "vkAllocateDescriptorSets"
            return function(*arguments)

        return counted
