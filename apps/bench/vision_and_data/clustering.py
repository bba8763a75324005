"""One round of k-means on bytes: each point goes to its nearest centre, and each centre sums and counts its points."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import funcs_of

CENTRES, FEATURES = 64, 16
i, j, d = pu.vars("i j d")


def algorithm() -> pu.Pipeline:
    points, centres = pu.Input("points", pu.u8, ("N", FEATURES)), pu.Input("centres", pu.f32, (CENTRES, FEATURES))
    feature, centre, point = pu.RVar("feature", FEATURES), pu.RVar("centre", CENTRES), pu.RVar("point", points.shape[0])
    distance, nearest = pu.Func("distance"), pu.Func("nearest")
    distance[i, j] = pu.sum((points[i, feature] - centres[j, feature]) ** 2, feature)
    nearest[i] = pu.cast(pu.u8, pu.argmin(distance[i, centre], centre))
    sums = pu.Func("sums", shape=(CENTRES, FEATURES + 1))  # the last column counts
    sums[j, d] = 0
    sums[pu.minimum(nearest[point], CENTRES - 1), d] += pu.select(d < FEATURES, pu.cast(pu.i32, points[point, d]), 1)
    return pu.Pipeline("clustering", [points, centres], sums)


def schedule(pipeline: pu.Pipeline, target: pu.Target, *, held: int = 1, strip: int = 2048) -> pu.Schedule:
    """A thread holds a few points while the centres go past. Then workgroups sum strips in shared memory."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    feature, centre, point, block, thread, own, part, turn = pu.vars("feature centre point block thread own part turn")
    s[f["nearest"]].compute_root().epilogue_of(f["nearest_argmin"])
    search = s[f["nearest_argmin"]].update(0).split(i, i, own, held).split(i, block, thread, 128)
    search.reorder(block, thread, centre, own).gpu_blocks(block).gpu_threads(thread).unroll(own)
    s[f["distance"]].compute_at(search, centre).update(0).reorder(feature, i).unroll(feature).unroll(i)

    merge = s[f["sums"]].update(0).split(point, block, point, strip)
    partial = merge.rfactor(block, part)
    merge.atomic().fuse(j, d, j).split(j, turn, thread, min(256, target.max_invocations))
    merge.reorder(block, thread, turn).gpu_blocks(block).gpu_threads(thread)
    s[partial].compute_at(merge, block).store_in("shared").gpu_threads(j, d)
    adding = s[partial].update(0).atomic().split(point, turn, thread, min(256, target.max_invocations))
    adding.reorder(thread, turn, d).gpu_threads(thread).vectorize(d)
    return s
