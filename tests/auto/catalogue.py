"""Small pipelines that reach each form of kernel. Each takes its sizes, so that tests can also schedule large ones."""

import numpy as np
import pumice as pu

b, c, i, j, y, x = pu.vars("b c i j y x")


def func(name, indices, value, shape=None):
    result = pu.Func(name, shape)
    result[indices] = value
    return result


def wide(value):
    return pu.cast(pu.f32 if value.dtype.is_float else pu.i32, value)


def weights(name, *shape, dtype=np.float16):
    return pu.constant(np.random.default_rng(len(name)).integers(-2, 3, shape).astype(dtype), name=name)


def matmul(m=37, n=45, depth=70, dtype=pu.f16):
    left, right, k = pu.Input("left", dtype, (m, depth)), pu.Input("right", dtype, (depth, n)), pu.RVar("k", depth)
    return func("out", (i, j), pu.sum(wide(left[i, k]) * wide(right[k, j]), k), (m, n))


def weighted_product(m=20, n=24, depth=30):
    left, right = pu.Input("left", pu.i32, (m, depth)), pu.Input("right", pu.i32, (depth, n))
    scale, k = pu.Input("scale", pu.i32, (depth,)), pu.RVar("k", depth)
    return func("out", (i, j), pu.sum(left[i, k] * right[k, j] * scale[k] * 3, k), (m, n))


def dense_layer(m=12, n=48, depth=40):
    """A product that is reshaped before its activation and its residual."""
    source, skip = pu.Input("source", pu.f16, (m, depth)), pu.Input("skip", pu.f16, (1, m, 2, n // 2))
    matrix, k = weights("matrix", n, depth), pu.RVar("k", depth)
    total = func("total", (i, j), pu.sum(wide(source[i, k]) * wide(matrix[j, k]), k), (m, n))
    heads = func("heads", (b, i, c, j), total[i, c * (n // 2) + j], skip.shape)
    active = func("active", (b, i, c, j), pu.maximum(heads[b, i, c, j], 0), skip.shape)
    return func("out", (b, c, i, j), active[b, i, c, j] + skip[b, i, c, j], (1, 2, m, n // 2))


def convolve(name, source, kernel, groups=1):
    outputs, depth, size, _ = kernel.shape
    dy, dx, k = pu.RVar("dy", size), pu.RVar("dx", size), pu.RVar("k", depth)
    padded, channel = pu.constant_exterior(source), c // (outputs // groups) * depth + k
    term = wide(padded[b, channel, y + dy - size // 2, x + dx - size // 2]) * wide(kernel[c, k, dy, dx])
    shape = (source.shape[0], outputs, *source.shape[2:])
    total = func(f"{name}_total", (b, c, y, x), pu.sum(term, dy, dx, k), shape)
    return func(name, (b, c, y, x), pu.cast(pu.f16, pu.clamp(total[b, c, y, x], 0, 6)), shape)


def convolutions(side=7, channels=16):
    image = pu.Input("image", pu.f16, (1, 3, side, side))
    first = convolve("first", image, weights("w1", channels, 3, 3, 3))
    depthwise = convolve("depthwise", first, weights("w22", channels, 1, 3, 3), groups=channels)
    return convolve("last", depthwise, weights("w333", channels, channels, 1, 1))


def grouped_convolution(side=6, channels=32):
    image = pu.Input("image", pu.f16, (2, channels, side, side))
    return convolve("out", image, weights("w", channels, channels // 2, 3, 3), groups=2)


def softmax(rows=(3, 5), length=200):
    source, k = pu.Input("source", pu.f32, (*rows, length)), pu.RVar("k", length)
    top = func("top", (b, i), pu.max_over(source[b, i, k], k))
    raised = func("raised", (b, i, j), pu.exp(source[b, i, j] - top[b, i]))
    mass = func("mass", (b, i), pu.sum(raised[b, i, k], k))
    return func("out", (b, i, j), raised[b, i, j] / mass[b, i], source.shape)


def channel_softmax(shape=(3, 21, 50)):
    """Its rows are short, and run across the contiguous axis."""
    source, k = pu.Input("source", pu.f32, shape), pu.RVar("k", shape[1])
    top = func("top", (b, j), pu.max_over(source[b, k, j], k))
    mass = func("mass", (b, j), pu.sum(pu.exp(source[b, k, j] - top[b, j]), k))
    return func("out", (b, j, i), pu.exp(source[b, i, j] - top[b, j]) / mass[b, j], (*source.shape[::2], shape[1]))


def scaled_by_short_sums():
    """The result's rows have another length than the summed ones, which is known only at the call."""
    terms, source, k = pu.Input("terms", pu.f32, (40, 8)), pu.Input("source", pu.f32, (40, "N")), pu.RVar("k", 8)
    return func("out", (i, j), source[i, j] * func("total", i, pu.sum(terms[i, k], k))[i], source.shape)


def variance(rows=9, length=130):
    source, k = pu.Input("source", pu.f16, (rows, length)), pu.RVar("k", length)
    mean = func("mean", i, pu.sum(source[i, k], k) / source.shape[1])
    return func("out", i, pu.sum((source[i, k] - mean[i]) ** 2, k) / source.shape[1], source.shape[:1])


def whole_sum(shape=(300, 1000)):
    source = pu.Input("source", pu.i32, shape)
    ry, rx = pu.RVar("ry", source.shape[0]), pu.RVar("rx", source.shape[1])
    return func("out", (), pu.sum(source[ry, rx], ry, rx), ())


def column_argmax(shape=(3000, 12)):
    source = pu.Input("source", pu.f32, shape)
    k = pu.RVar("k", source.shape[0])
    return func("out", x, pu.argmax(source[k, x], k), source.shape[1:])


def histogram(shape=(2, 40, 300), dtype=pu.i32):
    source = pu.Input("source", pu.u8, shape)
    ry, rx = pu.RVar("ry", source.shape[1]), pu.RVar("rx", source.shape[2])
    counts = func("counts", (b, i), pu.cast(dtype, 0), (source.shape[0], 8))
    counts[b, pu.cast(pu.i32, source[b, ry, rx]) % 8] += 1
    return counts


def scatter(length=500, bins=700):
    source, k = pu.Input("source", pu.i32, (length,)), pu.RVar("k", length)
    latest = func("latest", i, -1, (bins,))
    place = pu.clamp(source[k] * 37, 0, latest.shape[0] - 1)
    latest[place] = pu.maximum(latest[place], k)
    return latest


def running_sum(shape=(3, 5000), axis=-1):
    return pu.scan(pu.Input("source", pu.i32, shape), axis)


def transpose(shape=(70, 132)):
    source = pu.Input("source", pu.f32, shape)
    return func("out", (y, x), source[x, y], source.shape[::-1])


def stencils(shape=("H", "W"), count=3, reach=2):
    source = pu.Input("source", pu.f32, shape)
    level = pu.repeat_edge(source)
    for n in range(count):
        around = [level[y + dy, x + dx] for dy in range(-reach, reach + 1) for dx in range(-reach, reach + 1)]
        value = sum(around[1:], around[0]) * 0.0625
        level = func(f"level{n}", (y, x), value, source.shape if n == count - 1 else None)
    return level


def window_average(shape=(3, "H", "W")):
    """Two sums over one window, of which one is read at a fixed channel."""
    source, dy, dx = pu.Input("source", pu.f32, shape), pu.RVar("dy", 5, start=-2), pu.RVar("dx", 5, start=-2)
    edge = pu.repeat_edge(source)
    sums = func("sums", (c, y, x), pu.sum(edge[c, y + dy, x + dx], dy, dx))
    top = func("top", (y, x), pu.max_over(edge[0, y + dy, x + dx], dy, dx))
    return func("out", (c, y, x), sums[c, y, x] - sums[0, y, x] + top[y, x], source.shape)


def separable(shape=("H", "W")):
    """Stencils written as reductions, with elementwise work between them."""
    source, dy, dx = pu.Input("source", pu.f32, shape), pu.RVar("dy", 7, start=-3), pu.RVar("dx", 7, start=-3)
    down = func("down", (y, x), pu.sum(pu.repeat_edge(source)[y + dy, x], dy) * 0.125)
    return func("out", (y, x), pu.max_over(down[y, x + dx], dx) - down[y, x], source.shape)


def distances(m=150, n=140, depth=40):
    left, right = pu.Input("left", pu.f32, (m, depth)), pu.Input("right", pu.f32, (n, depth))
    k = pu.RVar("k", depth)
    return func("out", (i, j), pu.sum(pu.abs(left[i, k] - right[j, k]), k), (m, n))


def recurrence(shape=(6, 20)):
    source = pu.Input("source", pu.f32, shape)
    step, start = pu.RVar("step", source.shape[1]), func("start", i, 0.0, source.shape[:1])
    return pu.fold(step, start, lambda state: state[i] * 0.5 + source[i, step])


def escape_time(shape=(9, 40)):
    """A fold whose points never meet."""
    source, step = pu.Input("source", pu.i32, shape), pu.RVar("step", 12)
    value, count = func("value", (y, x), source[y, x]), func("count", (y, x), 0)

    def advance(value, count):
        return (value[y, x] * 3 + 1) % 101, count[y, x] + pu.cast(pu.i32, value[y, x] > 50)

    return func("out", (y, x), pu.fold(step, (value, count), advance)[1][y, x] * 2, source.shape)


def recurrent_layer(batch=3, steps=5, width=70):
    """A fold that mixes each row at every step."""
    source, matrix = pu.Input("source", pu.i32, (batch, steps, width)), pu.Input("matrix", pu.i32, (width, width))
    step, k = pu.RVar("step", steps), pu.RVar("k", width)

    def advance(state):
        return (pu.sum(state[b, k] * matrix[k, j], k) + source[b, step, j]) % 17

    final = pu.fold(step, func("start", (b, j), 1, (batch, width)), advance)
    return func("out", (b, j), final[b, j] - 8, (batch, width))


def chain(length, width=64):
    """Products, norms and residuals, as in a deep model. Each round adds five Funcs."""
    state = pu.Input("state", pu.f16, (width, width))
    for n in range(length // 5):
        k, matrix = pu.RVar("k", width), pu.Input(f"matrix{n}", pu.f16, (width, width))
        mass = func("mass", i, pu.sum(wide(state[i, k]) ** 2, k), (width,))
        normal = func("normal", (i, j), pu.cast(pu.f16, state[i, j] * pu.rsqrt(mass[i])), (width, width))
        total = func("total", (i, j), pu.sum(wide(normal[i, k]) * wide(matrix[j, k]), k), (width, width))
        active = func("active", (i, j), pu.maximum(total[i, j], 0), (width, width))
        state = func("state", (i, j), pu.cast(pu.f16, active[i, j] + state[i, j]), (width, width))
    return state


# Each with the values of any sizes that it leaves open.
SMALL = {
    "matmul": (matmul, {}),
    "matmul_f32": (lambda: matmul("M", 18, "K", pu.f32), {"M": 33, "K": 21}),
    "matmul_i8": (lambda: matmul(20, 24, 64, pu.i8), {}),
    "skinny": (lambda: matmul(8, 8, 6000), {}),
    "matvec": (lambda: matmul(30, 1, 520), {}),
    "weighted_product": (weighted_product, {}),
    "dense_layer": (dense_layer, {}),
    "convolutions": (convolutions, {}),
    "grouped_convolution": (grouped_convolution, {}),
    "softmax": (softmax, {}),
    "softmax_any": (lambda: softmax(("B", "R"), "L"), {"B": 2, "R": 3, "L": 1031}),
    "short_softmax": (lambda: softmax(("B", 7), 9), {"B": 31}),
    "one_short_softmax": (lambda: softmax((1, 1), 10), {}),
    "scaled_by_short_sums": (scaled_by_short_sums, {"N": 13}),
    "channel_softmax": (channel_softmax, {}),
    "variance": (variance, {}),
    "whole_sum": (whole_sum, {}),
    "whole_sum_any": (lambda: whole_sum(("H", "W")), {"H": 13, "W": 7}),
    "column_argmax": (column_argmax, {}),
    "histogram": (histogram, {}),
    "float_histogram": (lambda: histogram(dtype=pu.f32), {}),
    "scatter": (scatter, {}),
    "running_sum": (running_sum, {}),
    "running_sum_any": (lambda: running_sum(("N",)), {"N": 9001}),
    "running_sum_down": (lambda: running_sum((300, 40), 0), {}),
    "transpose": (transpose, {}),
    "stencils": (stencils, {"H": 45, "W": 150}),
    "window_average": (window_average, {"H": 19, "W": 140}),
    "separable": (separable, {"H": 21, "W": 135}),
    "distances": (distances, {}),
    "thin_distances": (lambda: distances(3, 200, 400), {}),
    "recurrence": (recurrence, {}),
    "escape_time": (escape_time, {}),
    "recurrent_layer": (recurrent_layer, {}),
    "chain": (lambda: chain(10), {}),
}


def arguments_for(pipeline, sizes):
    """Small whole numbers, so that most sums are exact in any order."""
    random = np.random.default_rng(0)
    shapes = {each: [sizes.get(str(extent), extent) for extent in each.shape] for each in pipeline.inputs}
    return [random.integers(0, 20, shape).astype(each.dtype.numpy) for each, shape in shapes.items()]
