"""A sparse matrix times a vector. Each row holds the same number of entries, with their columns."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import funcs_of

ENTRIES = 32
i = pu.Var("i")
entry = pu.RVar("entry", ENTRIES)


def algorithm() -> pu.Pipeline:
    values, columns = pu.Input("values", pu.f32, ("N", ENTRIES)), pu.Input("columns", pu.i32, ("N", ENTRIES))
    vector = pu.Input("vector", pu.f32, ("M",))
    product = pu.Func("product", shape=values.shape[:1])
    product[i] = pu.sum(values[i, entry] * pu.repeat_edge(vector)[columns[i, entry]], entry)
    return pu.Pipeline("sparse", [values, columns, vector], product)


def schedule(pipeline: pu.Pipeline, target: pu.Target, *, lanes: int = 8, threads: int = 128) -> pu.Schedule:
    """A few threads share each row, so that they read it in one piece."""
    s = pu.Schedule()
    block, row, sharer, lane = pu.vars("block row sharer lane")
    stage = s[funcs_of(pipeline)["product"]].update(0).split(entry, sharer, lane, lanes)
    stage.split(i, block, row, threads * lanes // ENTRIES).gpu_blocks(block).gpu_threads(row, sharer).vectorize(lane)
    return s
