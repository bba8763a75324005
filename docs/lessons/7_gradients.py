"""Lesson 7: gradients. pu.grad turns Funcs into the Funcs of their derivatives."""

import numpy as np
import pumice as pu

random = np.random.default_rng(0)
x = pu.Var("x")

# The gradient of a stencil is a stencil. The output at x reads a[x + 1], so a[x] gets a share from the output at x - 1.
# An output that isn't a single number needs a cotangent, which says how much each of its points matters.
a = pu.Input("a", pu.f32, ("N",))
slope = pu.Func("slope", (a.shape[0] - 1,))
slope[x] = a[x + 1] - a[x]
weight = pu.Input("weight", pu.f32, slope.shape)
by_a = pu.grad(slope, a, weight)
print(pu.to_text(by_a))
assert pu.compile(by_a)(np.zeros(4, np.float32), np.float32([1, 10, 100])).tolist() == [-1, -9, -90, 100]

# A tone curve, as a table that is interpolated. The index comes from data, so this gradient is a scatter.
levels, wanted = pu.Input("levels", pu.f32, ("M",)), pu.Input("wanted", pu.f32, ("M",))
table = pu.Input("table", pu.f32, (9,))
place = levels[x] * 8
left, entries = pu.cast(pu.i32, pu.floor(place)), pu.repeat_edge(table)
toned = pu.Func("toned", levels.shape)
toned[x] = pu.lerp(entries[left], entries[left + 1], place - pu.floor(place))

# A loss has rank 0, so it needs no cotangent. A gradient is an ordinary Func, so one pipeline can take a step.
r = pu.RVar("r", "M")
loss, improved = pu.Func("loss"), pu.Func("improved", table.shape)
loss[()] = pu.sum((toned[r] - wanted[r]) ** 2, r) / levels.shape[0]
improved[x] = table[x] - 4 * pu.grad(loss, table)[x]
descend = pu.compile([loss, improved])

samples, fitted = random.random(2000, np.float32), np.zeros(9, np.float32)
for _ in range(30):
    error, fitted = descend(samples, samples**2, fitted)
print(f"After 30 steps the loss is {error:.1e}, and the table is", fitted.round(2))
assert np.allclose(fitted, np.linspace(0, 1, 9) ** 2, atol=0.01)

# Differentiate twice for curvature. The second derivative of sin(2 * angle) is -4 * sin(2 * angle).
angle, wave = pu.Param("angle", pu.f32), pu.Func("wave")
wave[()] = pu.sin(2 * angle)
assert np.isclose(pu.compile(pu.grad(pu.grad(wave, angle), angle))(0.5), -4 * np.sin(1))

# What has no rule is refused, rather than given a gradient of 0.
rough_root = pu.Func("rough_root")
rough_root[()] = pu.bitcast(pu.f32, (pu.bitcast(pu.i32, angle) >> 1) + 0x1FC00000)
try:
    pu.grad(rough_root, angle)
except pu.UnsupportedError as refusal:
    print("\nAs expected:", refusal)
