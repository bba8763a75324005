"""The pull on each of N bodies from all the others. A body is three coordinates and a mass."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import c, funcs_of, total

SOFTENING = 0.01
i, j = pu.vars("i j")


def algorithm() -> pu.Pipeline:
    bodies = pu.Input("bodies", pu.f32, ("N", 4))
    other = pu.RVar("other", bodies.shape[0])
    strength = pu.Func("strength")
    nearness = pu.rsqrt(total((bodies[j, d] - bodies[i, d]) ** 2 for d in range(3)) + SOFTENING)
    strength[i, j] = bodies[j, 3] * nearness * nearness * nearness
    pull = pu.Func("pull", shape=(bodies.shape[0], 3))
    pull[i, c] = pu.sum(strength[i, other] * (bodies[other, c] - bodies[i, c]), other)
    return pu.Pipeline("gravity", [bodies], pull)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, held: int = 4, sharers: int = 16, burst: int = 8
) -> pu.Schedule:
    """A thread holds a few bodies, and takes its share of the others past them."""
    s = pu.Schedule()
    while held > 1 and 4 * held * burst > target.model.max_loads_per_thread:  # A pair has four values in flight.
        held //= 2
    other, block, group, own, sharer, step = pu.vars("other block group own sharer step")
    stage = s[funcs_of(pipeline)["pull"]].update(0).split(i, i, own, held).split(i, block, group, 128 // sharers)
    stage.split(other, other, sharer, sharers).split(other, other, step, burst)
    stage.reorder(block, group, sharer, other, step, own, c).gpu_blocks(block).gpu_threads(group, sharer)
    stage.unroll(step).unroll(own).unroll(c)
    return s
