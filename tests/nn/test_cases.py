"""Small models that have reached faults in other engines. Each stands for a kind, and runs on the device."""

import itertools

import pytest
from nn.support import assert_like_pytorch, nn, torch
from pumice.runtime.execution.executable import Executable

F = torch.nn.functional
T = torch.tensor
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture
def run(device):
    def call(function, *inputs, **options):
        compiled = nn.compile(function, inputs, fallback=False, device=device, **options)
        assert compiled.program.kernels or any(x.numel() == 0 for x in inputs)
        return compiled(*inputs)

    return call


def assert_is(found, values, dtype=torch.float32):
    torch.testing.assert_close(found, T(values, dtype=dtype), atol=0, rtol=1e-6 if dtype.is_floating_point else 0)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1, 1), (1, 1, -1)])
def test_three_way_uint8_cat(run, storage, shape):
    parts = [T(values, dtype=torch.uint8).reshape(shape) for values in ([1, 2, 3], [200], [255, 0])]
    joined = run(lambda *xs: torch.cat(xs, shape.index(-1)), *parts, storage=storage)
    assert_is(joined.flatten(), [1, 2, 3, 200, 255, 0], torch.uint8)


def test_textures_are_used_as_far_as_the_limits_allow(device):
    parts = [torch.randn(2, 3) for _ in range(min(device.target.max_sampled_images, 40) + 2)]
    weight, wide = torch.randn(5, 3), torch.arange(5)

    def model(wide, *xs):
        return F.linear(torch.cat(xs), weight) + wide

    compiled = assert_like_pytorch(model, wide, *parts, run=nn.compile, storage="texture", device=device)
    assert len(compiled.program.images) > 2
    portable = nn.build(model, (wide, *parts), storage="texture")
    torch.testing.assert_close(torch.from_numpy(Executable(portable, device)(wide, *parts)), model(wide, *parts))


def test_casts_between_every_pair_of_types(run):
    values = T([0, 1, 255, 257], dtype=torch.int32)
    assert_is(run(lambda x: x.to(torch.uint8), values), [0, 1, 255, 1], torch.uint8)
    inputs = [T([0, 1, 255, 257, -3.75, 100.5]).to(dtype) for dtype in DTYPES]

    def model(*xs):
        return [torch.stack([x.to(dtype) for x in xs]) for dtype in DTYPES]

    torch.testing.assert_close(run(model, *inputs), model(*inputs), rtol=0, atol=0)


def test_integer_abs_plus_full(run):
    found = run(lambda x: x.abs() + torch.full((3,), 7, dtype=torch.int32), T([-3, 0, 4], dtype=torch.int32))
    assert_is(found, [10, 7, 11], torch.int32)


def test_promotion(run):
    halves, above = run(lambda x, half: (x * half, x > 1.5), torch.arange(5), T(0.5))
    assert_is(halves, [0, 0.5, 1, 1.5, 2])
    assert_is(above, [False, False, True, True, True], torch.bool)


def test_rounding_mode(run):
    assert_is(run(lambda a, b: torch.div(a, b, rounding_mode="trunc"), T([-7.0, 7.0]), T([2.0, -2.0])), [-3, -3])


def test_argument_forms(run):
    found = run(lambda x, w: F.conv2d(x, w, padding="valid"), torch.ones(1, 3, 5, 5), torch.ones(1, 3, 3, 3))
    assert_is(found, [[[[27] * 3] * 3]])
    assert_is(run(torch.nn.AvgPool1d(3), torch.arange(10.0)[None]), [[1, 4, 7]])
    assert run(lambda x: x.squeeze(-1), torch.ones(8, 1)).shape == (8,)


def test_rank_six(run):
    found = run(lambda x: x.transpose(1, 5).flatten(), torch.arange(8.0).reshape(1, 2, 1, 2, 1, 2))
    assert_is(found, [0, 4, 2, 6, 1, 5, 3, 7])


def test_empty(run):
    more, total = run(lambda x: (x + 1, x.sum(0)), torch.zeros(0, 3))
    assert more.shape == (0, 3)
    assert_is(total, [0, 0, 0])


def test_tanh_does_not_overflow(run):
    found = run(lambda x: F.gelu(x, approximate="tanh"), T([-100.0, -14, 14, 100]))
    torch.testing.assert_close(found, T([0.0, 0, 14, 100]), rtol=1e-6, atol=1e-30)
    assert_is(run(torch.tanh, T([100, -100, 1e-6])), [1, -1, 1e-6])


def test_softmax_ignores_idle_lanes(run):
    assert_is(run(lambda x: x.softmax(0), torch.full((12,), -200.0)), [1 / 12] * 12)


def test_f16_statistics_do_not_overflow(run):
    for found in run(lambda x: (F.rms_norm(x, (8,)), F.layer_norm(x, (8,))), T([300, -300] * 4, dtype=torch.float16)):
        assert_is(found, [1, -1] * 4, torch.float16)


def test_fp16_precision_keeps_a_large_mask(run):
    found = run(lambda x, k: (x + (1 - k) * -1e5).softmax(0), T([1.0, 2.0]), T([1.0, 0.0]), precision="fp16")
    assert_is(found, [1, 0])


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (1, 1)])
def test_depthwise(device, size, stride):
    conv = torch.nn.Conv2d(6, 6, size, stride, size // 2, groups=6)
    assert_like_pytorch(conv, torch.randn(2, 6, 9, 11), run=nn.compile, device=device)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_constants_survive_every_load(device, storage):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.Hardswish())
    model.load_state_dict({"0.weight": T([2.0, 3.0]).reshape(2, 1, 1, 1), "0.bias": T([1.0, 4.0])})
    x = torch.ones(1, 1, 1, 1)
    exported = torch.export.export(model, (x,))
    for _ in range(20):
        assert_is(nn.compile(exported, device=device, storage=storage)(x).flatten(), [3, 7])


@pytest.mark.parametrize("full_size", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_runs_repeat_bit_for_bit(device, full_size):
    layers = itertools.chain.from_iterable((torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.ReLU()) for _ in range(6))
    linear = torch.nn.Linear(384, 384), torch.randn(1, 1500 if full_size else 15, 384)
    for model, x in linear, (torch.nn.Sequential(*layers), torch.randn(1, 8, 12, 12)):
        compiled = assert_like_pytorch(model, x, run=nn.compile, device=device, rtol=1e-4, atol=1e-5)
        first = compiled(x)
        assert all(torch.equal(compiled(x), first) for _ in range(100))


def test_adding_in_place_through_a_transpose(run):
    def model(x, row):
        x.t().add_(row)
        return x

    x = torch.arange(9.0).reshape(3, 3)
    expected = [[10, 11, 12], [23, 24, 25], [36, 37, 38]]
    assert_is(run(model, x, T([10.0, 20.0, 30.0])), expected)
    assert_is(x, expected)


@pytest.mark.parametrize("bad", [5, -1, 2**32 + 1])
def test_an_embedding_index_out_of_range_raises(device, bad):
    table = torch.nn.Embedding(5, 3)
    compiled = nn.compile(table, (T([0, 4]),), device=device)
    with pytest.raises(IndexError, match="out of range for an axis of size 5"):
        compiled(T([0, bad]))
    pending = compiled(device.array(T([0, bad])))
    with pytest.raises(IndexError, match="out of range"):
        pending[0].numpy()
    torch.testing.assert_close(compiled(T([4, 1])), table(T([4, 1])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_of_every_16_bit_value(dtype):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    exact = (x.double() * torch.special.ndtr(x.double())).to(dtype)
    found = nn.interpret(torch.nn.functional.gelu, (x,))(x)
    torch.testing.assert_close(found, exact, rtol=torch.finfo(dtype).eps, atol=1e-7, equal_nan=True)
    assert (found != exact)[exact.abs() > 1e-5].float().mean() < 0.01
