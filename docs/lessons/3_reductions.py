"""Lesson 3: reductions. Sums, scatters and scans, and how threads share them."""

import numpy as np
import pumice as pu

random = np.random.default_rng(0)
y, x, turn, thread, block = pu.vars("y x turn thread block")

# A Var ranges over all points independently. An RVar steps through a range, and a reduction uses it up.
scores = pu.Input("scores", pu.f32, ("rows", "columns"))
k = pu.RVar("k", scores.shape[1])
top, mass, softmax = pu.Func("top"), pu.Func("mass"), pu.Func("softmax", shape=scores.shape)
top[y] = pu.max_over(scores[y, k], k)
mass[y] = pu.sum(pu.exp(scores[y, k] - top[y]), k)
softmax[y, x] = pu.exp(scores[y, x] - top[y]) / mass[y]

# One workgroup takes each row. A reduction is a first value and then an update, so its loops belong to update(0).
# Binding an RVar to threads gives each a partial result, and they are combined at the end.
s = pu.Schedule()
s[softmax].split(x, turn, thread, 64).reorder(thread, turn).gpu_blocks(y).gpu_threads(thread)
for statistic in (top, mass):
    s[statistic].compute_at(softmax, y)
    s[statistic].update(0).split(k, turn, thread, 64).reorder(thread, turn).gpu_threads(thread)

compiled = pu.compile(softmax, schedule=s)
data = random.standard_normal((37, 1000), np.float32)
assert np.allclose(compiled(data), np.exp(data) / np.exp(data).sum(axis=1, keepdims=True))
print(compiled.explain())

# An update may write wherever the data says. A u8 can't index outside 256 bins; a wider type would need pu.clamp.
pixels = pu.Input("pixels", pu.u8, ("N",))
r = pu.RVar("r", pixels.shape[0])
counts = pu.Func("counts", shape=(256,))
counts[x] = 0
counts[pixels[r]] += 1

# Two steps of r may hit one bin, so they can't simply run in parallel.
s = pu.Schedule()
s[counts].update(0).gpu_tile(r, block, thread, 128)
try:
    pu.compile(counts, schedule=s)
except pu.ScheduleError as error:
    print("\nAs expected:", error)

s[counts].update(0).atomic()
levels = random.integers(0, 256, 100_000, np.uint8)
assert np.array_equal(pu.compile(counts, schedule=s)(levels), np.bincount(levels, minlength=256))

# A scan gives running results in parallel. A list of outputs returns a tuple.
histogram, cumulative = pu.compile([counts, pu.scan(counts)])(levels)
assert np.array_equal(cumulative, histogram.cumsum())
print("\nThe median level is", np.searchsorted(cumulative, levels.size // 2))
