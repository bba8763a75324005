"""What the node tests leave out: symbolic sizes, constant operands, old opsets, and operators of other domains."""

import itertools

import numpy as np
import onnx
import pumice as pu
import pytest
from onnx_models.support import assert_like_onnxruntime, floats, model, random
from pumice.apps.onnx import InferenceSession, backend, build, pipeline
from pumice.apps.onnx.ops.short_frames import is_short, transform_matrix

pytestmark = pytest.mark.usefixtures("device")
slow = pytest.mark.slow
IMAGES = [{"x": floats(1, 4, 9, 7)}, {"x": floats(2, 4, 12, 16)}, {"x": floats(3, 4, 5, 6)}]
CONSTANTS = {
    "w": floats(6, 4, 3, 2), "wt": floats(4, 3, 3, 2), "b": floats(6), "g": floats(4), "last": [-1], "one": [1],
    "two": [2], "far": [2**63 - 1], "near": [-(2**63)], "back": [-2], "hw": [2, 3], "pads": [0, 0, 2, 4, 0, 0, 3, -1],
    "halve": np.float32(0.5), "tiles": [1, 2, 1, 3], "others": [0, 1, 3],
}  # fmt: skip


@slow
@pytest.mark.parametrize(
    "nodes",
    [
        'y = Conv<auto_pad="SAME_UPPER", strides=[2, 3]>(x, w, b)',
        'y = Conv<auto_pad="SAME_LOWER">(x, w)',
        "y = Conv<pads=[0, 1, 2, 0], dilations=[2, 1]>(x, w)",
        "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2], group=2>(x, wt, b)",
        'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, wt)',
        "y = MaxPool<kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 0, 1], ceil_mode=1>(x)",
        "p, i = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], storage_order=1>(x) y = Cast<to=1>(i)",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)",
        'y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER">(x)',
        "y = GlobalLpPool<p=3>(x)",
        "y = Slice(x, one, last, two)",
        "y = Slice(x, far, near, last, back)",
        "y = Slice(x, back, one, two, last)",
        *[f'y = Pad<mode="{mode}">(x, pads)' for mode in ("constant", "reflect", "edge")],
        "a, y = Split<axis=2, num_outputs=2>(x)",
        "y = Tile(x, tiles)",
        "y = InstanceNormalization(x, g, g)",
        "y = LRN<size=3>(x)",
        "a = Abs(x) s = ReduceMax<keepdims=0>(a, others) q = Cast<to=3>(x) y = DequantizeLinear<axis=2>(q, s)",
        "y = ReduceLogSumExp(x, hw)",
        "i = ArgMax<axis=2, select_last_index=1>(x) y = GatherElements<axis=2>(x, i)",
        "y, i = TopK<axis=2>(x, two)",
        "a = Squeeze(two) y = CumSum<exclusive=1, reverse=1>(x, a)",
        "y = DepthToSpace<blocksize=2>(x)",
        'y = Einsum<equation="nchw,ndhw->ncdw">(x, x)',
        "s = Shape<start=2>(x) f = Cast<to=1>(s) h = Mul(f, halve) r = Floor(h) i = Cast<to=7>(r) "
        "y = Resize<axes=[2, 3]>(x, , , i)",
        "m = Greater(x, halve) i = NonZero(m) t = Transpose(i) v = GatherND(x, t) n = Neg(v) y = ScatterND(x, t, n)",
    ],
)
def test_one_program_for_every_image_size(nodes):
    assert_like_onnxruntime(
        model(f"(float[n, 4, h, w_] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", **CONSTANTS), *IMAGES
    )


@slow
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmax_flattens_from_its_axis_on(name):
    assert_like_onnxruntime(model(f"(float[n, 4, h, w] x) => (float[?, ?, ?, ?] y) {{ y = {name}(x) }}", 11), *IMAGES)


@slow
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]
)
@pytest.mark.parametrize(
    "mode", ['mode="linear"', 'mode="cubic"', 'nearest_mode="floor"', 'nearest_mode="round_prefer_ceil"']
)
def test_resizing_symbolic_sizes(mode, coordinates):
    attributes = f'<{mode}, coordinate_transformation_mode="{coordinates}">'
    text = f"(float[n, 4, h, w] x) => (float[?, ?, ?, ?] y) {{ y = Resize{attributes}(x, , scales) }}"
    assert_like_onnxruntime(model(text, scales=np.float32([1, 1, 2, 0.75])), *IMAGES, tolerance=1e-4)


def recurrent_cases():
    yield "LSTM", "bidirectional", True, "clip=1.5"
    for name, direction, has_lengths in itertools.product(
        ["RNN", "GRU", "LSTM"], ["forward", "reverse"], [False, True]
    ):
        yield pytest.param(name, direction, has_lengths, "clip=9.0", marks=slow)
    yield pytest.param("GRU", "bidirectional", False, "linear_before_reset=1", marks=slow)
    yield pytest.param("LSTM", "forward", False, "input_forget=1", marks=slow)
    activations = 'activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.1, 0.3], activation_beta=[0.4]'
    yield pytest.param("RNN", "bidirectional", False, activations, marks=slow)


@pytest.mark.parametrize(("name", "direction", "has_lengths", "attributes"), list(recurrent_cases()))
def test_recurrent_layers_take_any_length(name, direction, has_lengths, attributes):
    ways, span = 2 if direction == "bidirectional" else 1, 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    inputs = f"x, w, r, b, {'lengths' if has_lengths else ''}, h" + (", h, p" if name == "LSTM" else "")
    layer = model(
        f"""(float[t, n, 3] x, int32[n] lengths, float[{ways}, n, 5] h) => (float[?, ?, ?, ?] y, float[?, ?, ?] last) {{
            y, last = {name}<hidden_size=5, direction="{direction}", {attributes}>({inputs})
        }}""",
        w=floats(ways, span, 3), r=floats(ways, span, 5) / 3, b=floats(ways, 2 * span), p=floats(ways, 15),
    )  # fmt: skip
    feeds = [
        {"x": floats(t, n, 3), "lengths": random.integers(1, t + 1, n, np.int32), "h": floats(ways, n, 5)}
        for t, n in ((4, 1), (19, 3))
    ]
    assert_like_onnxruntime(layer, *feeds, tolerance=1e-4)


def branching(then_nodes, else_nodes):
    return model(
        f"""(float[n] x) => (float[?] y) {{
            total = ReduceSum<keepdims=0>(x)  is_positive = Greater(total, zero)
            y = If(is_positive)<then_branch = a () => (float[?] p) {{ {then_nodes} }},
                                else_branch = b () => (float[?] q) {{ {else_nodes} }}>
        }}""",
        zero=np.float32(0), shape=[2],
    )  # fmt: skip


SIGNED = [{"x": np.float32(each)} for each in ([1, 2], [-1, -2, 1], [3, 1, 1, 1])]


def test_branches_of_one_shape_are_one_program():
    both = branching("p = Mul(x, total)", "q = Exp(x)")
    assert len(assert_like_onnxruntime(both, *SIGNED).parts) == 1


@slow
def test_branches_of_different_shapes_are_chosen_on_the_host():
    assert_like_onnxruntime(branching("p = Concat<axis=0>(x, x)", "q = Exp(x)"), *SIGNED, readings=2)


@slow
def test_a_branch_that_cannot_take_the_shapes_fails_only_if_it_is_chosen():
    uneven = branching("p = Reshape(x, shape)", "q = Neg(x)")
    assert_like_onnxruntime(uneven, SIGNED[1])
    built = pu.Executable(build(uneven, example_shapes={"x": [3]}))
    result, flag = built(np.float32([-1, -2, 1]))
    assert result.tolist() == [1, 2, -1] and flag <= 0 < built(np.float32([1, 2, 1]))[1]


def looping(limit, next_value, rows=""):
    """It doubles `x`, or does what `next_value` says, until the sum reaches 100."""
    return model(
        f"""(float[n] x, int64 limit) => (float[?] y {rows and ", float[?, ?] rows"}) {{
            y {rows and ", rows"} = Loop({limit}, always, x)<
                body = step (int64 i, bool going, float[?] now) => (bool more, float[?] next {rows and ", row"}) {{
                    {next_value}  total = ReduceSum<keepdims=0>(next)  more = Less(total, hundred)  {rows}
                }}>
        }}""",
        always=True, hundred=np.float32(100),
    )  # fmt: skip


LOOP_FEEDS = [{"x": np.float32(x), "limit": np.array(n)} for x, n in (([1, 2], 50), ([1e-9, 0, 0], 50), ([1], 3))]


@pytest.mark.parametrize("limit", ["limit", pytest.param("", marks=slow)])
def test_a_loop_that_ends_by_its_data_is_one_program(limit):
    assert len(assert_like_onnxruntime(looping(limit, "next = Add(now, now)"), *LOOP_FEEDS).parts) == 1


@slow
def test_a_loop_stacks_as_many_rows_as_it_takes_steps():
    assert_like_onnxruntime(looping("limit", "next = Add(now, now)", "row = Sqrt(now)"), *LOOP_FEEDS)


@slow
def test_a_loop_whose_shapes_grow_is_inlined():
    feeds = [{"x": np.float32(x), "limit": np.array(9)} for x in ([20, 20], [7, 8])]
    assert_like_onnxruntime(looping("limit", "next = Concat<axis=0>(now, now)"), *feeds, readings=2)


@slow
def test_a_scan_backwards_along_another_axis():
    scanning = model(
        """(float[m] start, float[n, t] x) => (float[n] end, float[n, t] y) {
            end, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1],
                body = step (float[n] now, float[n] row) => (float[n] next, float[n] out) {
                    a = Mul(now, start)  next = Add(row, a)  out = Tanh(next)
                }>(start, x)
        }"""
    )
    assert_like_onnxruntime(scanning, *[{"start": floats(n) / 2, "x": floats(n, t)} for n, t in ((2, 3), (5, 11))])


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(4, "packed"), *[pytest.param(*each, marks=slow) for each in ((4, ""), (8, "packed"), (4, "real"))]],
)
def test_block_quantised_weights_stay_packed(bits, zeros):
    depth, width, blocks = 150, 64, 5
    layer = model(
        f"""(float[n, {depth}] x) => (float[n, {width}] y) {{
            y = com.microsoft.MatMulNBits<K={depth}, N={width}, bits={bits}, block_size=32>(
                x, codes, scales{zeros and f", {zeros}"})
        }}""",
        codes=random.integers(0, 256, (width, blocks, 4 * bits), np.uint8), scales=floats(width * blocks) / 2**bits,
        packed=random.integers(0, 256, width * -(-blocks * bits // 8), np.uint8), real=floats(width * blocks),
    )  # fmt: skip
    assert_like_onnxruntime(layer, {"x": floats(1, depth)}, {"x": floats(7, depth)}, tolerance=1e-4)
    assert stored_bytes(layer) < depth * width * (bits / 8 + 0.5)


def stored_bytes(source):
    return sum(each.data.nbytes for each in pipeline(source).sources if hasattr(each, "data"))


@slow
@pytest.mark.parametrize("code", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_dequantised_nibbles_stay_packed(code):
    layer = model(
        "(float[n, 64] x) => (float[n, 33] y) "
        "{ w = DequantizeLinear<axis=0, block_size=32>(q, s, z) y = MatMul(x, w) }",
        21,
        s=floats(2, 33),
    )
    for name, shape in ("q", (64, 33)), ("z", (2, 33)):
        values = random.integers(0, 16, shape) - (8 if code == onnx.TensorProto.INT4 else 0)
        layer.graph.initializer.append(onnx.helper.make_tensor(name, code, shape, values.ravel().tolist()))
    assert_like_onnxruntime(layer, {"x": floats(3, 64)}, tolerance=1e-4)
    assert stored_bytes(layer) < 64 * 33


@slow
def test_dynamic_quantisation_is_exact():
    layer = model(
        """(float[n, 40] x) => (int32[n, 24] y, float scale) {
            q, scale, zero = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, zero, w_zero)
        }""",
        w=random.integers(0, 256, (40, 24), np.uint8), w_zero=random.integers(0, 256, 24, np.uint8),
    )  # fmt: skip
    assert_like_onnxruntime(layer, {"x": floats(50, 40)}, {"x": abs(floats(3, 40))}, {"x": floats(1, 40) * 0})


def test_the_matrix_for_short_frames_is_a_fourier_transform():
    for length in filter(is_short, range(100)):
        np.testing.assert_allclose(transform_matrix(length), np.fft.fft(np.eye(length)), atol=3e-5)


@slow
@pytest.mark.parametrize("length", [20, 64, 100])
def test_spectrograms_of_any_length(length):
    text = "(float[b, n, 1] x) => (float[?, ?, ?, 2] y) { y = STFT(x, step, window) }"
    framed = model(text, step=np.int64(5), window=np.hanning(length).astype(np.float32))
    assert_like_onnxruntime(framed, {"x": floats(1, 100, 1)}, {"x": floats(2, 333, 1)}, tolerance=3e-4)


@slow
def test_random_tensors_are_drawn_anew():
    session = InferenceSession(
        model("""(float[n] x) => (float[n] a, float[n] b, float[n] c) {
            a = RandomNormalLike<mean=3.0, scale=2.0>(x)  b = RandomUniformLike<low=1.0, high=2.0>(x)  c = Bernoulli(x)
        }""")
    )
    (a, b, c), (again, *_) = (session.run(None, {"x": np.full(40000, 0.2, np.float32)}) for _ in range(2))
    np.testing.assert_allclose(
        [a.mean(), a.std(), b.mean(), b.min(), b.max(), c.mean()], [3, 2, 1.5, 1, 2, 0.2], atol=0.06
    )
    assert abs(np.corrcoef([a, b, c, again]) - np.eye(4)).max() < 0.04


def test_the_backend_draws_random_numbers_only_from_a_seed():
    source, x = model("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"), floats(100)
    assert not backend.is_compatible(source) and backend.is_compatible(source, seed=1)
    with pytest.raises(pu.UnsupportedError, match=r"'y' draws random numbers.*Give seed="):
        backend.prepare(source)
    runs = [
        [each.run(x)[0].tolist() for _ in range(2)] for each in (backend.prepare(source, seed=n) for n in (1, 1, 2))
    ]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_an_oscillator_has_the_phases_of_onnxruntime():
    """They pass 100,000, so a phase that is rounded in any other way moves its sine by 1e-2."""
    source = model(
        """(float[b, c, n] pitch) => (float[b, c, m] y) {
            coarse = Resize<mode="linear">(pitch, , down)  turns = CumSum(coarse, axis)  angle = Mul(turns, tau)
            scaled = Mul(hop, angle)  phase = Resize<mode="linear">(scaled, , up)  y = Sin(phase)
        }""",
        down=np.float32([1, 1, 1 / 300]), up=np.float32([1, 1, 300]), axis=2,
        tau=np.float32(6.283), hop=np.float32(300),
    )  # fmt: skip
    feeds = [{"pitch": random.random(shape, np.float32)} for shape in [(2, 3, 45000), (1, 9, 600), (1, 1, 300)]]
    assert_like_onnxruntime(source, *feeds, readings=None)
