"""Small pipelines whose IR is kept as text under `golden/`."""

import pumice as pu

y, x, yo, xo, yi, xi, ko, ki = pu.vars("y x yo xo yi xi ko ki")


def blur():
    """A producer that the threads of a workgroup stage together. The manual follows this one through the compiler."""
    img = pu.Input("img", pu.f32, (66, 64))
    twice, out = pu.Func("twice"), pu.Func("out", (64, 64))
    rows = pu.Func("rows")
    twice[y, x] = 2 * img[y, x]
    rows[y, x] = twice[y, x] + 1
    out[y, x] = rows[y, x] + rows[y + 2, x]
    s = pu.Schedule()
    s[out].gpu_tile((y, x), (yo, xo), (yi, xi), (4, 16))
    s[rows].compute_at(out, xo)
    return pu.Pipeline("blur", [img], out), s


def row_sums():
    """A reduction over threads, with an epilogue and sizes that vary."""
    a = pu.Input("a", pu.i32, ("H", "W"))
    k, out, s = pu.RVar("k", a.shape[1]), pu.Func("out", (a.shape[0],)), pu.Schedule()
    out[y] = pu.sum(a[y, k], k) * 3
    s[out].update(0).split(k, ko, ki, 4).gpu_blocks(y).gpu_threads(ki)
    return pu.Pipeline("row_sums", [a], out), s


def clamped():
    """A boundary condition, which loop partitioning and vectorization then work on."""
    a = pu.Input("a", pu.f32, (1000,))
    edge, out, s = pu.repeat_edge(a), pu.Func("out", (1000,)), pu.Schedule()
    out[x] = edge[x] + edge[x + 4]
    s[out].split(x, x, ki, 4).gpu_tile(x, xo, xi, 64).vectorize(ki)
    return pu.Pipeline("clamped", [a], out), s


def steps():
    """A fold that the host runs, and two kernels that are found to be the same."""
    a, t = pu.Input("a", pu.i32, (128,)), pu.RVar("t", 10)

    def rotated(source, name):
        result = pu.Func(name, (128,))
        result[x] = source[(x + 1) % 128]
        return result

    first = rotated(a, "first")
    second = rotated(first, "second")
    out, s = pu.Func("out", (128,)), pu.Schedule()
    out[x] = pu.fold(t, second, lambda state: rotated(state, "next"))[x]
    s[first].compute_root()
    s[second].compute_root()
    return pu.Pipeline("steps", [a], out), s


PIPELINES = (blur, row_sums, clamped, steps)
