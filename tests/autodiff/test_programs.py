"""Gradients of each kind of program, against finite differences in f64, at sizes that only the call knows."""

import operator

import numpy as np
import pumice as pu
import pytest
from autodiff.differences import check_gradients, compiled, evaluate, through_text, weighed
from pumice.lower.analysis.algorithm import ragged_bounds
from pumice.lower.analysis.bounds_inference import infer_bounds

a, b = pu.Input("a", pu.f64, ("H", "W")), pu.Input("b", pu.f64, ("K",))
bins, gain, stride = pu.Input("bins", pu.i32, ("W",)), pu.Param("gain", pu.f64), pu.Param("stride", pu.i32)
INPUTS, WRT = [a, b, bins, gain, stride], [a, b, gain]
y, x, c = pu.vars("y x c")
(H, W), (K,) = a.shape, b.shape


def arguments(height=4, width=7, taps=3, step=2):
    rng = np.random.default_rng(height * width)
    arrays = {"a": rng.uniform(-1, 1, (height, width)), "b": rng.uniform(-1, 1, taps)}
    return arrays | {"bins": rng.integers(-2, taps + 2, width, np.int32), "gain": 0.7, "stride": step}


def func(shape, value, *updates):
    """A Func over the last of y and x. Each update is a function from the Func to (indices, value)."""
    f = pu.Func("f", shape)
    f[(y, x)[2 - len(shape) :]] = value
    for update in updates:
        indices, new = update(f)
        f[indices] = new
    return f


def stencil(boundary):
    edge, r, k = boundary(func(a.shape, a[y, x] * gain)), pu.RVar("r", 3, -1), pu.RVar("k", K)
    return func(a.shape, pu.sum(edge[y + r, x - k] * b[k], r, k) * edge[y - 9, x + 11])


def over(extent, make, start=0):
    return make(pu.RVar("r", extent, start))


def pyramid():
    edge, half = pu.repeat_edge(a), pu.Func("half")
    half[y, x] = edge[2 * y, 2 * x - 1] * edge[2 * y + 1, 2 * x]
    return func(a.shape, half[y // 2, (x - 1) // 2] * half[(y + 1) // 2, x // 2])


def two_values():
    pair, r = pu.Func("pair"), pu.RVar("r", W)
    pair[y] = gain, pu.cast(pu.f64, 1), 0
    pair[y] = pair[y][1] * a[y, r], pu.sin(pair[y][0]) + pair[y][1], pair[y][2] + 1
    return func((H,), pair[x][0] * pair[x][1] / (pair[x][2] + 1))


def warping_path():
    ry, rx = pu.RVar("ry", H - 1, 1), pu.RVar("rx", W - 2, 1)
    return func(
        a.shape, a[y, x], lambda f: ((ry, rx), f[ry, rx] * pu.minimum(f[ry - 1, rx + 1], f[ry, rx - 1]) + f[ry, rx + 1])
    )


def online_softmax():
    k, row_max, row_sum = pu.RVar("k", W), pu.Func("row_max"), pu.Func("row_sum")
    row_max[y], row_sum[y] = pu.cast(pu.f64, -np.inf), pu.cast(pu.f64, 0)

    def step(row_max, row_sum):
        higher = pu.maximum(row_max[y], a[y, k])
        return higher, row_sum[y] * pu.exp(row_max[y] - higher) + pu.exp(a[y, k] - higher)

    top, total = pu.fold(k, (row_max, row_sum), step)
    return func(a.shape, pu.exp(a[y, x] - top[y]) / total[y])


def diffusion():
    def step(u):
        edge = pu.repeat_edge(u)
        return func(a.shape, u[y, x] + 0.2 * gain * pu.tanh(edge[y, x - 1] + edge[y + 1, x] - 2 * u[y, x]))

    return pu.fold(pu.RVar("t", K), a, step)


def recurrent_network():
    t, k = pu.RVar("t", H), pu.RVar("k", W)
    return pu.fold(t, func((W,), gain), lambda h: pu.tanh(a[t, x] + pu.sum(b[(x + k) % K] * h[k], k)))


def nested_folds(until=None):
    """The innermost step reads all three states and two of the axes."""
    t, j, k = pu.RVar("t", K), pu.RVar("j", 2, 1), pu.RVar("k", 2)

    def middle_step(u, v):
        mixed = pu.fold(k, v, lambda w: pu.sin(w[(x + 1) % W] * gain + u[x]) + v[x] * b[t] / j)
        return mixed[x] * a[0, x]

    def step(u):
        pointwise = pu.fold(k, u, lambda v: pu.tanh(v[x] * b[t]) + u[x])
        return pu.fold(j, pointwise, lambda v: middle_step(u, v), until and (lambda v: until(t, j)))

    return pu.fold(t, func((W,), a[1, x]), step)


def warp(boundary):
    edge, place = boundary(a), x + 3 * a[y, x]
    left = pu.cast(pu.i32, pu.floor(place))
    return func(a.shape, pu.lerp(edge[y, left], edge[y, left + 1], place - pu.floor(place)))


def slot(r):
    return pu.clamp(bins[r], 0, K - 1)


def ragged(reduction):
    k = pu.RVar("k", bins[x], start=bins[W - 1 - x], max=W)
    return func((W,), pu.tanh(reduction(a[1, k] * b[x % K] + gain * a[0, x], k)))


def whole_product():
    ry, rx = pu.RVar("ry", H), pu.RVar("rx", W - 1, 1)
    return func((), pu.prod(1 + a[ry, rx] * gain / 9, ry, rx))


def triangle():
    k = pu.RVar("k", x + 1, max=W)
    return func(a.shape, pu.sum(a[y, k] * a[y, x], k))


def square_roots():
    """It ends long before its last step, past which its values would be NaN."""
    t, k = pu.RVar("t", 12), pu.RVar("k", K)
    return pu.fold(
        t,
        func((K,), 2 + b[x]),
        lambda root: (root[x] + (2 + gain * b[x]) / root[x]) / 2 * pu.sqrt(pu.cast(pu.f64, 1 - t // 3)),
        until=lambda root: pu.max_over(abs(root[k] ** 2 - 2 - gain * b[k]), k) < 0.02,
    )


def linear_recurrence(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


BOUNDARIES = (pu.repeat_edge, pu.repeat_image, pu.mirror_image, pu.mirror_interior, pu.constant_exterior)
AFFINE = {each.__name__: lambda each=each: stencil(each) for each in BOUNDARIES} | {
    "inline clamps": lambda: func(a.shape, a[pu.clamp(y - 1, 0, H - 1), pu.minimum(x + 2, W - 1)] * a[y, x]),
    "transpose": lambda: func((W, H), a[x, y] * a[H - 1 - x, y]),
    "diagonal": lambda: func((pu.minimum(H, W),), a[x, x] * b[0]),
    "product": lambda: over(W, lambda r: func((H, H), pu.sum(a[y, r] * a[x, r], r))),
    "convolution": lambda: over(K, lambda r: func((H, W - K + 1), pu.sum(pu.sin(a[y, x + r]) * b[r], r))),
    "strided": lambda: over(K, lambda r: func((H, (W - K) // 2 + 1), pu.sum(a[y, 2 * x + r] * b[r], r))),
    "dilated": lambda: over(K, lambda r: func((H, W - 2 * K + 2), pu.sum(a[y, x + 2 * r] * b[r], r))),
    "stride from a Param": lambda: func(((W - K) // stride + 1, K), a[0, y * stride + x] * b[x]),
    "pooling": lambda: over(2, lambda r: func((H, W // 2), pu.max_over(a[y, 2 * x + r], r))),
    "flatten": lambda: func((H * W,), a[x // W, x % W] ** 2),
    "unflatten": lambda: func((W, H), func((H * W,), a[x // W, x % W])[y * H + x] ** 2),
    "concatenation": lambda: func((W + K,), pu.select(x < W, a[0, x], b[x - W]) ** 2),
    "pyramid": pyramid,
    "extremes": lambda: over(W, lambda r: func((H,), pu.max_over(a[x, r], r) * pu.min_over(a[x, r] * gain, r))),
    "count": lambda: over(W, lambda r: func((H,), pu.sum(gain, r) * a[x, 0])),
}
OTHERS = {
    "prod": lambda: over(W, lambda r: func((H,), pu.prod(a[x, r] + gain, r))),
    "argmax": lambda: over(W, lambda r: func((H,), a[x, pu.clamp(pu.argmax(a[x, r], r), 0, W - 1)] ** 2)),
    "lookup": lambda: func(a.shape, b[slot(x)] * a[y, x]),
    "tested lookup": lambda: func((W,), pu.select((bins[x] >= 0) & (bins[x] < K), b[bins[x]] ** 2, gain)),
    "guarded lookup": lambda: func(
        a.shape, pu.select((y > 0) & (bins[x] >= 0) & (bins[x] < W), a[y - 1, bins[x]], gain)
    ),
    "strided lookup": lambda: func(a.shape, pu.constant_exterior(a)[y * stride - 1, slot(x)] ** 2),
    "warp": lambda: warp(pu.repeat_edge),
    "warp with zeros": lambda: warp(pu.constant_exterior),
    "histogram": lambda: over(W, lambda r: func((K,), b[x], lambda f: (slot(r), f[slot(r)] + a[0, r] ** 2))),
    "conditional sum": lambda: over(
        W,
        lambda r: func((K,), b[x], lambda f: (bins[r], pu.when((bins[r] >= 0) & (bins[r] < K), f[bins[r]] + a[0, r]))),
    ),
    "later step wins": lambda: over(W, lambda r: func((K,), b[x] ** 2, lambda f: (slot(r), a[0, r] * a[1, r]))),
    "scattered maximum": lambda: over(
        W, lambda r: func((K,), b[x], lambda f: (slot(r), pu.maximum(f[slot(r)], a[0, r])))
    ),
    "overwritten": lambda: func(
        a.shape, a[y, x], lambda f: ((y, x), f[y, x] ** 3), lambda f: ((y, 1), f[y, 0] * f[y, 1])
    ),
    "recursive blur": lambda: over(
        W - 1,
        lambda r: func(
            a.shape,
            a[y, x],
            lambda f: ((y, r), pu.lerp(f[y, r], f[y, r - 1], gain)),
            lambda f: ((y, W - 1 - r), pu.when(a[y, r] > -0.5, pu.lerp(f[y, W - 1 - r], f[y, W - r], gain))),
        ),
        start=1,
    ),
    "two RVars": warping_path,
    "tuple": two_values,
    "ragged sum": lambda: ragged(pu.sum),
    "ragged maximum": lambda: ragged(pu.max_over),
    "ragged prod": lambda: ragged(pu.prod),
    "triangle": triangle,
    "reduce": lambda: over(
        W, lambda r: func((H,), pu.reduce((a[x, r], gain), r, op=linear_recurrence, identity=(1, 0))[1])
    ),
    "lookup in a fold": lambda: pu.fold(
        pu.RVar("t", 3), func((W,), a[0, x]), lambda u: pu.sin(u[x]) * pu.repeat_edge(u)[bins[x]]
    ),
    "nested folds": nested_folds,
    "nested folds with until": lambda: nested_folds(lambda t, j: t + j > 2),
    "prod of everything": whole_product,
    "reduce to one point": lambda: over(
        W, lambda r: func((), pu.reduce((a[0, r], gain * a[1, r]), r, op=linear_recurrence, identity=(1, 0))[1])
    ),
    "until": square_roots,
    "scan": lambda: pu.scan(a, 1, operator.mul),
    "reversed scan": lambda: pu.scan(a, 0, lambda p, q: p + q + gain * p * q, reverse=True),
    "running sum": lambda: pu.scan(a, 1),
    "online softmax": online_softmax,
    "diffusion": diffusion,
    "recurrent network": recurrent_network,
}
PROGRAMS = AFFINE | OTHERS


@pytest.mark.parametrize("name", PROGRAMS)
def test_first_derivatives(name):
    gradients = check_gradients(weighed([PROGRAMS[name]()]), WRT, INPUTS, arguments())
    if name in AFFINE:
        funcs = [each for each in pu.Pipeline("p", INPUTS, gradients).sources if isinstance(each, pu.Func)]
        assert [f.name for f in funcs for each in f.definitions if each.indices != f.definitions[0].indices] == []


@pytest.mark.parametrize("name", ["guarded lookup", "lookup in a fold"])
def test_on_a_device_and_as_text(name, device):
    check_gradients(weighed([PROGRAMS[name]()]), WRT, INPUTS, arguments(), [compiled, through_text])


@pytest.mark.parametrize("name", ["convolution", "scan", "lookup", "recursive blur", "diffusion"])
def test_second_derivatives(name):
    check_gradients(weighed([PROGRAMS[name]()]), WRT, INPUTS, arguments(), order=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_everything_at_other_sizes(name, device):
    loss = weighed([PROGRAMS[name]()])
    check_gradients(loss, WRT, INPUTS, arguments(19, 70, 5, 3), [compiled, through_text])
    check_gradients(loss, WRT, INPUTS, arguments(2, 3, 1, 1), order=2)


def test_a_scan_of_tuples_over_several_blocks():
    pairs = pu.Func("pairs", (W,))
    pairs[x] = a[0, x], a[1, x]
    running = pu.scan(pairs, 0, linear_recurrence)
    check_gradients(weighed([func((W,), running[x][1])]), [a], INPUTS, arguments(2, 4200))


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_a_stride_of_any_sign(step):
    out = over(K, lambda r: func((3,), pu.sum(a[0, 2 + x * stride + r] * b[r], r)))
    check_gradients(weighed([out]), WRT, INPUTS, arguments(step=step))


def test_ragged_loops_still_end_early():
    k = pu.RVar("k", bins[x], start=bins[0], max=W)
    gradients = pu.grad(weighed([func((W,), pu.sum(a[0, k] * gain, k))]), [a, gain])
    for gradient in gradients:
        function = infer_bounds(pu.Pipeline("p", INPUTS, gradient)).functions[gradient]
        assert ragged_bounds(function.stages[-1])


def test_empty_arrays_have_empty_or_zero_gradients(device):
    given = arguments(height=0)
    by_a, by_b, by_gain = evaluate(pu.grad(weighed([pyramid()]), WRT), INPUTS, given, compiled)
    assert (by_a.shape, by_b.tolist(), by_gain) == ((0, 7), [0, 0, 0], 0)
