"""What version_1.pmx computes. That file is frozen: every later Pumice must load and run it.

It is portable, and has every kind of value, buffer, image, uniform and step. Its signature is
everything(a: i32[N], total: i32[N], wide: i64, small: i8, gain: f32, turns: i32, M) -> (total, ramp[M], tail[N // 2]).
N is 1 to 4096, M is even, and an element of `a` that is -1 springs a trap.
"""

import numpy as np

LOOKUP = np.frombuffer(bytes(range(256)), np.int32)
TEXTURE = np.arange(16, dtype=np.int32) * 1000


def arguments(n=37, m=10, turns=3, seed=0):
    a, total = np.random.default_rng(seed).integers(0, 1 << 30, (2, n), np.int32)
    return a, total, -0x1234_5678_9ABC - seed, -3, 1.5, turns, m


def expected(a, total, wide, small, gain, turns, m):
    shifted = a + np.resize(LOOKUP, a.shape)
    total = total.copy()
    for outer in range(turns):
        for inner in range(2):
            total += (shifted + np.resize(TEXTURE, a.shape)) * (outer + 1) + inner
    words = np.array([wide], np.int64).view(np.int32)
    start = (words[:1] ^ words[1:] * 3) + (small & 0xFF) + np.array([gain], np.float32).view(np.int32)
    return total, np.arange(m, dtype=np.int32) + start, shifted[len(a) - len(a) // 2 :]
