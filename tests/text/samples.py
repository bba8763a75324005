"""Python pipelines that between them use the whole language. Each gives (outputs, schedule)."""

import numpy as np
import pumice as pu

y, x, i, j, d, yo, xo, yi, xi, ko, ki, u = pu.vars("y x i j d yo xo yi xi ko ki u")
SAMPLES = {}


def sample(function):
    SAMPLES[function.__name__] = function
    return function


@sample
def blur():
    img, gain = pu.Input("img", pu.f32, ("H", "W")), pu.Param("gain", pu.f32)
    edge = pu.repeat_edge(img)
    rows, out = pu.Func("rows"), pu.Func("out", shape=img.shape)
    rows[y, x] = (edge[y, x - 1] + edge[y, x] + edge[y, x + 1]) / 3
    out[y, x] = gain * (rows[y - 1, x] + rows[y, x] + rows[y + 1, x]) / 3
    s = pu.Schedule()
    s[out].gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
    s[rows].compute_at(out, xo).gpu_threads(y, x)
    return pu.Pipeline("blur", [img, gain], out), s


@sample
def matmul():
    depth = pu.Size("K", multiple_of=4, max=4096)
    b, a = pu.Input("b", pu.f32, ("K", "N")), pu.Input("a", pu.f32, ("M", depth))
    k = pu.RVar("k", "K")
    c = pu.Func("c", shape=("M", "N"))
    c[i, j] = pu.sum(a[i, k] * b[k, j], k)
    s = pu.Schedule()
    s[c].update(0).gpu_tile((i, j), (yo, xo), (yi, xi), (8, 8)).split(k, ko, ki, 4).unroll(ki)
    for operand, axes in ((a, (i, k)), (b, (k, j))):
        copy = s.stage(operand, in_=c, vars=axes, name="tile")
        s[copy].compute_at(s[c].update(0), ko).store_in("shared").gpu_threads(*axes).pad_storage(axes[1], 1)
    return pu.Pipeline("matmul", [a, b], [c]), s


@sample
def repeated_names():
    """Funcs are made in one order and defined in another, and the schedule mentions a lifted reduction."""
    source = pu.Input("x", pu.f32, ("k", 6))
    last, first, second = pu.Func("f", shape=("k",)), pu.Func("f"), pu.Func("f")
    k, other = pu.RVar("k", 5, start=1), pu.RVar("k", 3)
    second[x] = 1 + pu.sum(source[x, other], other)
    first[x] = pu.sum(source[x, k], k) * pu.sum(pu.max_over(source[x, k] * other, other), k)
    last[x] = second[x] - first[x] + pu.argmax(source[x, k], k)
    pipeline, s = pu.Pipeline("pipeline", [source], last), pu.Schedule()
    lifted = {name: func for func, name in pipeline.names.items()}["f_sum_1"]
    s[lifted].compute_root().update(0).gpu_tile(x, xo, xi, 4)
    s[first].compute_root().gpu_tile(x, xo, xi, 16)
    return pipeline, s


@sample
def odd_names():
    size = pu.Size("a size")
    a, p = pu.Input("layer.0/`w`\n", pu.i32, (size,)), pu.Param("let", pu.i32)
    v, w = pu.Var("true"), pu.Var('"\\é\udc80')
    f32, exp = pu.Func("f32"), pu.Func("exp", shape=(size,))
    f32[v] = a[v] + p
    exp[w] = pu.exp(f32[w])
    s = pu.Schedule()
    s[f32].compute_root().gpu_tile(v, pu.Var("x.0"), pu.Var("f32"), 8)
    return pu.Pipeline("*/ ../x", [a, p], exp), s


@sample
def literals():
    a, n = pu.Input("a", pu.f32, ("N",)), pu.Input("n", pu.i32, ("N",))
    floats = [0.1, -0.0, 1e-45, 3.4028234e38, np.inf, -np.inf, np.nan, 16777217]
    values = [a[x] * number for number in floats] + [3 - a[x], a[x] > 2.5, -pu.cast(pu.f32, 1.0) + a[x]]
    values += [pu.cast(dtype, a[x]) + 1 + 2**-7 for dtype in (pu.f16, pu.bf16)]
    values += [pu.cast(pu.i32, 3) == n[x], n[x] + 1 != x, pu.cast(pu.u8, 3) + 4, n[x] & -(2**31), ~n[x] >> 1 ^ 5 | 2]
    values += [pu.cast(pu.u64, n[x]) * (2**64 - 1), pu.select(n[x] < 0, np.uint8(1), 2), (n[x] < 0) | True]
    values += [a[x] // 2, 3 % a[x], n[x] - (n[x] - 1), n[x] // (x * 2), -(~n[x]), pu.bitcast(pu.u32, a[x]) << 3]
    values += [pu.clamp(a[x], 0, 1), a[x] ** 2, pu.lerp(a[x], 1, 0.5), (a[x] < 1) == (x < 2), pu.cast(pu.i16, 2.7)]
    outputs = [pu.Func("out", shape=("N",)) for _ in values]
    for func, value in zip(outputs, values):
        func[x] = value
    return outputs, None


@sample
def constants():
    random = np.random.default_rng(0)
    payload = np.array([0x7FC00001, 0xFFC12345, 1, 2], np.uint32).view(np.float32)
    tables = [pu.constant(random.random((2, 4), np.float32)), pu.constant(payload.reshape(1, 4))]
    tables += [pu.constant(random.normal(size=(n, 4)), dtype) for n in (3, 90) for dtype in (pu.bf16, pu.f16)]
    tables += [pu.constant([[True, False, True, True]]), pu.constant([[0, 1, 2**63, 2**64 - 1]], pu.u64)]
    tables += [pu.constant(random.integers(0, 99, (4, 100), np.int16).T, copy=False)]
    empty, scalar, k = pu.constant(np.zeros((0, 3), np.float32)), pu.constant(2.5), pu.RVar("k", 0)
    out = pu.Func("out", shape=(4,))
    out[x] = sum(pu.cast(pu.f32, table[0, x]) for table in tables) + scalar[()] + pu.sum(empty[k, 0], k)
    return out, None


@sample
def updates():
    data, cache = pu.Input("data", pu.u8, ("H", "W")), pu.Input("cache", pu.i32, (8, 256))
    row = pu.Param("row", pu.i32)
    r, c, k = pu.RVar("r", "H"), pu.RVar("c", "W"), pu.RVar("k", 256)
    counts, best, total = pu.Func("counts", shape=(256,)), pu.Func("best"), pu.Func("total")
    counts[i] = 0
    counts[data[r, c]] = pu.when(r != c, counts[data[r, c]] + 1)
    best[()] = pu.argmax(data[r, c], c, r)
    best[()] = pu.when(row > 1, (best[()][1], 7))
    total[()] = pu.sum(counts[k], k)
    kv = pu.Func("kv", updates=cache)
    kv[pu.clamp(row, 0, 7), i] -= counts[i] * best[()][0]
    s = pu.Schedule()
    s[counts].update(0).atomic().gpu_tile(c, xo, xi, 32).reorder(xo, xi, r)
    partial = s[total].update(0).split(k, ko, ki, 16).rfactor(ko, u)
    s[partial].compute_root()
    return [kv, total], s


@sample
def online_softmax():
    scores, v = pu.Input("scores", pu.f32, ("N", "T")), pu.Input("v", pu.f32, ("T", 4))
    t = pu.RVar("t", "T")
    m0, l0, o0, one, early = (pu.Func(name) for name in ("m", "l", "o", "one", "early"))
    m0[i], l0[i], o0[i, d], one[i] = -np.inf, 0.0, 0.0, 1.0

    def step(m, total, o, _):
        early[i] = scores[i, t]
        top = pu.Func("top")
        top[i] = pu.maximum(m[i], early[i])
        scale, p = pu.exp(m[i] - top[i]), pu.exp(early[i] - top[i])
        return top, total[i] * scale + p, o[i, d] * scale + p * v[t, d], 2.0

    _, total, o, two = pu.fold(t, init=(m0, l0, o0, one), step=step)
    out = pu.Func("out", shape=("N", 4))
    out[i, d] = o[i, d] / total[i] * two[i]
    return out, None


@sample
def shared_parts():
    """As trees, the value and the sizes would have 2**40 and 2**12 leaves."""
    size = pu.Size("N")
    for _ in range(12):
        size = pu.maximum(size, size // 2)
    a = pu.Input("a", pu.f32, ("N",))
    b, value = pu.Input("b", pu.f32, (size,)), a[0]
    for _ in range(40):
        value = value * value + b[x]
    for _ in range(300):
        value = pu.minimum(1.0, value)
    out = pu.Func("out", shape=(size,))
    out[x] = value
    return out, None


@sample
def variants():
    a, flag = pu.Input("a", pu.i32, ("N",)), pu.Param("flag", pu.bool_)
    running, out = pu.scan(a), pu.Func("out", shape=("N", "Copies"))
    out[x, y] = pu.select(flag, pu.mirror_image(running)[x + y], pu.constant_exterior(a, 3)[x - 1])
    s = pu.Schedule()
    large = s[out].specialize(a.shape[0] > 64)
    large.specialize(flag).gpu_tile(x, xo, xi, 64, tail="shift")
    s[out].fuse(x, y, u).gpu_tile(u, xo, xi, 8)
    large.gpu_tile(x, xo, xi, 32).unroll(y, 2)
    return out, s
