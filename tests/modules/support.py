"""Small modules, and ways to see what a device is asked to do."""

import numpy as np
import pumice as pu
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
