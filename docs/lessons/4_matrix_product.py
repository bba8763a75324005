"""Lesson 4: a fast matrix product. Each schedule gets more arithmetic out of each load."""

import numpy as np
import pumice as pu

device = pu.Device()
N, TILE = (128, (16, 16, 16)) if device.target.is_cpu else (2048, (128, 128, 32))
i, j, io, jo, ii, ji, down, across, ko, ki = pu.vars("i j io jo ii ji down across ko ki")

# The operands are f16, and the sum is in f32.
a, b = pu.Input("a", pu.f16, (N, N)), pu.Input("b", pu.f16, (N, N))
k = pu.RVar("k", N)
c = pu.Func("c", shape=(N, N))
c[i, j] = pu.sum(pu.cast(pu.f32, a[i, k]) * pu.cast(pu.f32, b[k, j]), k)

left, right = np.random.default_rng(0).standard_normal((2, N, N)).astype(np.float16)
expected = left.astype(np.float32) @ right.astype(np.float32)


def measure(title: str, schedule: pu.Schedule) -> None:
    product = pu.compile(c, schedule=schedule, device=device)
    assert np.allclose(product(left, right), expected, atol=1e-2)
    print(f"{title:<24}{2 * N**3 / product.time(left, right) / 1e9:10.1f} GFLOP/s")


# A thread for each element: two loads for every multiply-add.
s = pu.Schedule()
s[c].update(0).gpu_tile((i, j), (io, jo), (ii, ji), (8, 16))
measure("a thread an element", s)


def register_tiles() -> pu.Schedule:
    """A thread keeps 4×4 sums in registers. Each step of k then loads 8 values for 16 multiply-adds."""
    s = pu.Schedule()
    update = s[c].update(0).tile((i, j), (i, j), (down, across), (4, 4)).split(k, ko, ki, 16)
    update.gpu_tile((i, j), (io, jo), (ii, ji), (8, 16)).reorder(ko, ki, down, across)
    update.unroll(down).vectorize(across)
    return s


measure("register tiles", register_tiles())

# Neighbouring threads load the same values. `stage` makes a copy of an operand to schedule: here all the threads of a
# workgroup stage one K-tile in shared memory for each step of ko.
s = register_tiles()
for operand in (a, b):
    copy = s.stage(operand, in_=c, vars=(i, j))
    s[copy].compute_at(c, ko).store_in("shared").vectorize(j, 4).gpu_threads(i, j)
measure("K-tiles in shared memory", s)

# `tensorize` does all of that for a tile, on the matrix units. A device without them gets register tiles.
# `pipeline` fetches the next K-tile while this one is in use.
s = pu.Schedule()
update = s[c].update(0).tile((i, j, k), (io, jo, ko), (ii, ji, ki), TILE)
update.gpu_blocks(io, jo).tensorize(ii, ji, ki).pipeline()
measure("matrix units", s)
print(f"\n{pu.explain(c, schedule=s, target=device.target)}")

# pumice.apps.linalg.Matmul chooses such a tile for any shape, type and device.
