"""Lesson 2: schedules. One blur, computed four ways. A schedule changes speed, never meaning."""

import numpy as np
import pumice as pu

img = pu.Input("img", pu.f32, ("H", "W"))
y, x, yo, xo, yi, xi = pu.vars("y x yo xo yi xi")

edge = pu.repeat_edge(img)
rows, out = pu.Func("rows"), pu.Func("out", shape=img.shape)
rows[y, x] = sum(edge[y, x + dx] for dx in range(-2, 3)) / 5
out[y, x] = sum(rows[y + dy, x] for dy in range(-2, 3)) / 5

data = np.random.default_rng(0).random((500, 700), np.float32)
expected = pu.interpret(out, data)


def show(title: str, schedule: pu.Schedule | None) -> None:
    blur = pu.compile(out, schedule=schedule)
    assert np.allclose(blur(data), expected, atol=1e-6)
    print(f"\n== {title}: {blur.time(data) * 1e3:.3f} ms\n{blur.explain()}")


def tiled() -> pu.Schedule:
    """A workgroup for each 8×16 tile, and a thread for each pixel. Tiles that overhang the image are guarded."""
    s = pu.Schedule()
    s[out].gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
    return s


# A Func that the schedule doesn't mention is inlined. Each value of `rows` is computed five times, and none is stored.
show("inlined", tiled())

# The other extreme: a kernel of its own. No work is repeated, but all of `rows` goes to device memory and back.
s = tiled()
s[rows].compute_root()
show("two kernels", s)

# In between: each workgroup computes the 12×16 values that its tile needs, and keeps them in shared memory.
s = tiled()
s[rows].compute_at(out, xo).gpu_threads(y, x)
show("shared memory", s)

# Each thread can take several pixels, here 4×4. It then keeps their `rows` in registers, and stores 16 bytes at a time.
s = pu.Schedule()
down, across = pu.vars("down across")
s[out].tile((y, x), (y, x), (down, across), (4, 4)).unroll(down).vectorize(across)
s[out].gpu_tile((y, x), (yo, xo), (yi, xi), (4, 32))
s[rows].compute_at(out, xi).unroll(y).unroll(x)
show("registers", s)

# With no schedule, one is chosen for the device. It prints as text, and is a fair start for your own.
print(f"\n== automatic\n{pu.compile(out).schedule}")

# A schedule that can't work is refused, with its line and the choices that would.
s = tiled()
s[rows].compute_at(out, yo)
try:
    pu.compile(out, schedule=s)
except pu.ScheduleError as error:
    print("As expected:", error)
