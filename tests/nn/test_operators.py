"""Each family's definitions against PyTorch, on random data. The interpreter runs them, so no schedule is involved."""

import pytest
from nn.support import assert_like_pytorch, torch
from pumice.apps import nn

F = torch.nn.functional


def rand(*shape):
    return torch.randn(shape)


def ints(high, *shape, low=0):
    return torch.randint(low, high, shape)


def sdpa(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def test_arithmetic_and_promotion():
    def model(f, h, i, u, b):
        return (
            i / 3, i // -3, i % -3, torch.fmod(i, 3), torch.div(i, -4, rounding_mode="trunc"), i**2, 2**u, i * 0.5,
            u + 250, u - i.to(torch.int8), h * f[0, 0], h + f, h * 100000 / 100000, i + f[0, 0], b + b, b * b, b + 1,
            torch.add(f, i, alpha=-2), 1 - f, f % 0.7, f.abs() ** f, f**-2, i.clamp(-1.5, 2), f.clamp(h, None),
            torch.where(b, i, 0.5), f.masked_fill(b, -torch.inf), h > 0.1, u == 300, i.sign(), i << 2, ~b, b ^ (i > 0),
            torch.nan_to_num(f.log() / b), i.sqrt(), (f * 300).to(torch.uint8), f.bool(), f.view(torch.int32),
        )  # fmt: skip

    u = ints(8, 3, 4).to(torch.uint8)
    assert_like_pytorch(model, rand(3, 4), rand(4).half(), ints(9, 3, 1, low=-9), u, rand(3, 4) > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_activations(dtype):
    functions = (F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.hardswish, F.hardsigmoid, F.hardtanh)
    functions += (F.leaky_relu, F.rrelu, F.softplus, F.logsigmoid, F.glu, lambda x: F.prelu(x, x[0]))
    assert_like_pytorch(lambda x: [function(x) for function in functions], (rand(5, 6) * 2).to(dtype))


def test_views():
    def model(x):
        return (
            x.reshape(4, 1, 30), x.permute(3, 0, 2, 1).reshape(10, -1), x.flatten(1, 2), x.unflatten(2, (2, -1)),
            x[1, ::2, -3:-1, None], x[:, 5:], x.flip(0, -1), x.roll((1, -2), (1, 2)), x.roll(7), x.unfold(3, 2, 2),
            x.diagonal(-1, 1, 3), x.repeat(2, 1, 2, 1, 1), x[:, :1].expand(3, -1, 4, -1, -1), *x.chunk(2, 3),
            *x.unbind(0), x.narrow(2, -3, 2), x.tril(1), x.triu(-1), x.transpose(0, 2)[1:].as_strided((2, 3), (7, 2)),
            (x.transpose(1, 3) * 2).as_strided((4, 3), (5, 1), 2), x.movedim(0, -1),
            F.pixel_shuffle(x.transpose(1, 2), 2),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 3, 4, 5))


def test_joining_and_padding():
    def model(x, i):
        return (
            torch.cat([x, i, x[:, :0], x[:, 1:], torch.empty(0)], 1), torch.stack([x, x + 1, x * 2], -1),
            F.pad(x, (2, -1, 0, 1), value=3),
            *[F.pad(x, (2, 1, 0, 2), mode) for mode in ("reflect", "replicate", "circular")],
            x.slice_scatter(x[..., :2] * 2, 2, 1, None, 2), x.select_scatter(x[0] + 1, 0, -1),
            x.diagonal_scatter(x[:, 0, :3], 1, 1, 2),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 3, 4), ints(5, 2, 1, 4))


def test_reductions():
    def model(x, i, one):
        return (
            x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.prod(2), x.amax((0, 1)), x.min(), *x.max(1), x.argmin(),
            x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x + 1000, 2, keepdim=True), (x > 0).sum(1), i.sum(0),
            *i.min(1, keepdim=True), (x > 1).any(1), (x > -1).all(), x.cumsum(1), i.cumprod(1), (x > 0).cumsum(2),
            one.sum(0), one.argmax(), one.cumsum(0), x[:0].sum(0), x[:0].mean(0), (x[:0] > 0).all(), x.half().sum(1),
        )  # fmt: skip

    assert_like_pytorch(model, rand(3, 5, 4), ints(3, 4, 6).to(torch.int8), torch.tensor(2.0), rtol=1e-3, atol=1e-5)


def test_products():
    def model(a, b, v, m):
        return (
            a @ b, a @ v, v @ b, v @ v, m @ b, F.linear(a, m, v[:3]), F.linear(v, m), F.linear(a, v),
            torch.addmm(v[:3], m, m.T, beta=2, alpha=-1), torch.addmm(m @ m.T / 0, m, m.T, beta=0),
            torch.baddbmm(a[0, 0, :, :1], a[0].expand(5, 3, 4), b), a.long() @ b.long(), m[:, :0] @ m[:0],
            torch.einsum("bxik,hkj->bhji", a, b), torch.einsum("...k,k", a, v), torch.einsum("ii", m[:, :3]),
            torch.einsum("ik,k,hkj,i->hj", m, v, b, m[:, 0]), torch.einsum("i,j->ij", v, v),
            torch._int_mm((m * 60).to(torch.int8), (b[0] * 30).to(torch.int8)),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 1, 3, 4) * 2, rand(5, 4, 2) * 2, rand(4), rand(3, 4), rtol=1e-4, atol=1e-4)


def test_convolutions():
    def model(x, w, b):
        return (
            F.conv2d(x, w, b), F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2)), F.conv2d(x[0], w, b, padding="same"),
            F.conv2d(x, w[:, :2], b, groups=2), F.conv2d(x, w[:4, :1], padding=1, groups=4),
            F.conv2d(x[:, :3], w[:, :1], groups=3), F.conv1d(x[0], w[:, :1, 0].expand(6, 7, 2), b, 2, 1),
            F.conv3d(x[:, None], w[:, None, :2], b, padding=1),
            F.conv_transpose2d(x, w[:4], b[:4], 2, 1, 1), F.conv_transpose2d(x, w[:4], None, (3, 1), groups=2),
            F.conv_transpose2d(x, w[:4], None, 2, (0, 1), dilation=3),
            F.conv_transpose1d(x[..., 0], w[:4, :, 0], stride=4),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 4, 7, 6), rand(6, 4, 3, 2), rand(6), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "window",
    [((3, 3), 1, 1, 2), ((4, 2), 1, 0, (4, 2)), ((2, 5), 1, (0, 2), 3), ((3, 2), (2, 1), 1, (2, 1)), (1, 1, 0, 1)],
)
def test_folding_patches_into_an_image(window):
    # PyTorch rounds after each addition, so the values are ones whose sums are exact in f16.
    columns = ints(64, *F.unfold(rand(2, 3, 9, 8), *window).shape, low=-64) / 8
    columns[0, 1, 2] = torch.nan
    assert_like_pytorch(lambda x: (F.fold(x, (9, 8), *window), F.fold(x[1].half(), (9, 8), *window)), columns)


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (2, 3), (4, 2)])
def test_a_transposed_convolution_spreads_a_nan_only_under_its_taps(size, stride):
    x, w = rand(1, 2, 4, 5), rand(2, 3, size, size)
    x[0, 1, 1, 2] = torch.nan
    assert_like_pytorch(lambda x: F.conv_transpose2d(x, w, None, stride).isnan(), x)


def test_pooling():
    def model(x):
        hidden = x.masked_fill(x < 1, -torch.inf)
        return (
            F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, (2, 3), 2, 1, (2, 1), ceil_mode=True, return_indices=True),
            *F.max_pool2d(hidden, 2, 2, 1, return_indices=True), F.max_pool1d(x[0], 2),
            F.max_pool3d(x, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 3, 1, ceil_mode=True), F.avg_pool3d(x, 2, divisor_override=3),
            F.avg_pool2d(x, (4, 3), 2, 1, ceil_mode=True, count_include_pad=False), F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool1d(x[0], 11), *F.adaptive_max_pool2d(x, (4, 3), True),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 3, 7, 8))


def test_normalization():
    def model(x, w, b):
        return (
            x.softmax(1), x.log_softmax(-1), x.half().softmax(0, dtype=torch.float32),
            F.layer_norm(x + 50, (3, 6), eps=0.1),
            F.layer_norm(x, (6,), w, b), F.rms_norm(x, (6,), w), F.group_norm(x, 2, w[:4], b[:4]), F.instance_norm(x),
            F.batch_norm(x, b[:4], w[:4].abs(), w[2:], b[2:]), F.batch_norm(x, None, None, training=True),
            *torch.native_layer_norm(x, (6,), w, None, 1e-5), F.normalize(x),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 4, 3, 6), rand(6), rand(6), rtol=1e-4, atol=2e-5)


def test_attention():
    def model(q, k, v, bias):
        seen = (bias > 0) & (torch.arange(4) != 1)[:, None]
        triangle = torch.ones(4, 5, dtype=torch.bool).tril()
        return (
            sdpa(q, k, v), sdpa(q, k, v, bias, scale=0.3), sdpa(q, k, v, seen), sdpa(q, k, v, is_causal=True),
            sdpa(q, k, v, triangle), sdpa(q, k, v, triangle | True), sdpa(q, k, v, torch.ones(4, 5).tril()),
            sdpa(q, k[:, :2], v[:, :2], enable_gqa=True), sdpa(q[0, 0], k[0, 0], v[0, 0, :, :3]),
        )  # fmt: skip

    assert_like_pytorch(model, rand(2, 4, 4, 8), rand(2, 4, 5, 8), rand(2, 4, 5, 8), rand(4, 5))


def test_indexing():
    def model(x, i, j):
        return (
            F.embedding(i, x[0, 0]), x.index_select(2, i[0]), x[0, 0].gather(1, i), x[j], x[:, i, j], x[j, :, i],
            x[..., torch.tensor([-1, 2])], x[:, i[:0]], x[0, 0, 0, 0].index_select(0, torch.tensor([0])),
        )  # fmt: skip

    assert_like_pytorch(model, rand(3, 4, 5, 6), ints(4, 2, 3), ints(3, 3, low=-3))


@pytest.mark.parametrize("length", [1, 8, 150])
def test_sorting(length):
    def model(x, i):
        return (
            *x.sort(stable=True), *x.T.sort(dim=0, descending=True, stable=True), *i.sort(stable=True), i.median(),
            x.topk(min(length, 5)).values, i.topk(length, largest=False).values, x.kthvalue(length // 2 + 1).values,
            x.median(1).values, x.nanmedian(1).values, i.mode().values, torch.searchsorted(i.sort().values, i + 1),
            torch.bucketize(x, torch.arange(-2, 3), right=True), *x.cummax(1), *i.cummin(1),
        )  # fmt: skip

    x = rand(3, length).round(decimals=1)
    x[0, ::3], x[1, ::5] = torch.nan, torch.inf
    assert_like_pytorch(model, x, ints(20, 2, length, low=-20), run=nn.compile)


def test_sorting_and_scattering_along_a_dynamic_axis():
    def model(x, i):
        return *x.sort(stable=True), *x.topk(2), x.scatter_add(1, i, x), x.index_copy(1, i[0, :1], x[:, :1])

    axis = {1: torch.export.Dim("n", min=3, max=300)}
    compiled = assert_like_pytorch(model, rand(2, 9), ints(9, 2, 9), run=nn.compile, dynamic_shapes=(axis, axis))
    for length in (3, 64, 300):
        inputs = rand(2, length), ints(length, 2, length)
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


def test_scattering():
    def model(x, i, src):
        masked, rows, cache = x.clone(), x.clone(), x.clone()
        masked[x > 0], rows[:, x[0, :, 0] > 0], cache[:, i[0, 0, :1]] = 7, src[0, 0, :1], src[0, 0, 0]
        reduced = [x.scatter_reduce(1, i, src, how, include_self=False) for how in ("sum", "prod", "mean", "amax")]
        return (
            masked, rows, cache, *reduced, x.scatter(1, i, 1.5), x.index_add(1, i[0, 0], x[:, :3], alpha=2),
            x.index_put((i[0] % 3, i[1]), src[0, 0, 0], accumulate=True), x.masked_scatter(x[0] > 0, x * 2),
            F.embedding_bag(i.flatten(), x[0], i[0, 0].sort().values * torch.tensor([0, 1, 2]), mode="mean"),
        )  # fmt: skip

    assert_like_pytorch(model, rand(3, 4, 5), ints(4, 2, 6, 3), rand(2, 6, 4), run=nn.compile)


def test_a_scatter_out_of_range_is_an_error():
    compiled = nn.compile(lambda x, i: x.scatter(0, i, 1.0), (rand(4), ints(4, 2)))
    with pytest.raises(IndexError, match="out of range"):
        compiled(rand(4), torch.tensor([0, 4]))


def test_special_functions():
    def model(x, y):
        return x.lgamma(), x.digamma(), y.erfinv()

    x = torch.cat([rand(200) * 6, (rand(100) * 8).exp(), torch.tensor([0.0, -0.0, 1, 2, -3, torch.inf, torch.nan])])
    y = torch.cat([(rand(200) * 2).tanh(), torch.tensor([0, 1, -1, 1.5, 1e-20, 1 - 2**-24])])
    exact = [each.float() for each in model(x.double(), y.double())]
    torch.testing.assert_close(list(nn.compile(model, (x, y))(x, y)), exact, rtol=5e-6, atol=5e-6, equal_nan=True)


@pytest.mark.parametrize(("dtype", "antialias"), [(torch.float32, True), (torch.uint8, True), (torch.uint8, False)])
def test_resizing_by_tables(dtype, antialias):
    def model(x):
        return [F.interpolate(x, **size, mode=mode, antialias=antialias, align_corners=corners)
                for mode in ("bilinear", "bicubic") for corners in (False, True)
                for size in ({"size": (5, 40)}, {"size": (1, 7)}, {"scale_factor": 0.3})]  # fmt: skip

    assert_like_pytorch(
        model, (torch.rand(2, 3, 17, 23) * (256 if dtype is torch.uint8 else 1)).to(dtype), rtol=1e-4, atol=1e-5
    )


def test_a_label_list_ends_at_its_first_minus_one():
    labels = torch.tensor([[4, -1, 0, -1, 2], [0, 0, 4, 1, 4], [-1, 3, 3, 3, 3]])
    assert_like_pytorch(lambda x, y: F.multilabel_margin_loss(x, y, reduction="none"), rand(3, 5), labels)


def test_a_rule_is_traced_with_dynamic_sizes():
    compiled = assert_like_pytorch(torch.trace, rand(4, 5), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    torch.testing.assert_close(compiled(torch.ones(4, 7)), torch.tensor(4.0))


def test_division_by_a_constant_zero():
    assert_like_pytorch(lambda x: (x / 0, x / -0.0, x[:0].var()), torch.tensor([-2.0, 0.0, 3.0]), run=nn.compile)


def test_resampling():
    def model(x, grid):
        resized = [F.interpolate(x, **size, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
                   for size in ({"size": (9, 4)}, *[{"scale_factor": scale} for scale in (3, 1.7, 1.1)])]  # fmt: skip
        sampled = [F.grid_sample(x, grid, mode, padding, corners) for mode in ("bilinear", "nearest", "bicubic")
                   for padding in ("zeros", "border", "reflection") for corners in (False, True)]  # fmt: skip
        others = F.interpolate(x[0], 13, mode="linear", align_corners=True), F.interpolate(x[None], 4, mode="trilinear")
        return *resized, *sampled, *others

    assert_like_pytorch(model, rand(2, 3, 5, 7), rand(2, 4, 6, 2), rtol=1e-4, atol=1e-5)


def test_rank_zero_to_eight_and_empty():
    def model(*tensors):
        return [((x + 1).permute(list(range(x.ndim))[::-1]).softmax(0), x.sum(0), torch.stack([x, x])) for x in tensors]

    assert_like_pytorch(model, *[rand(*[2] * rank) for rank in range(9)], rand(2, 0, 3))


def test_an_outer_product_is_elementwise_and_is_not_rounded_to_f16():
    def rotary(frequencies, positions):
        return (frequencies[None, :, None] @ positions[:, None, :]).cos()

    given = torch.rand(8), torch.tensor([[3.0, 2049.0]])
    compiled = assert_like_pytorch(rotary, *given, run=nn.compile, precision="fp16", rtol=0, atol=1e-4)
    assert len(compiled.program.kernels) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_constant_whose_operator_the_cpu_has_only_in_f32(dtype):
    table, x = rand(1, 3, 4, 4).to(dtype), rand(1, 3, 9, 9).to(dtype)

    def resized(table):
        return F.interpolate(table, (9, 9), mode="bicubic", antialias=True)

    class Positioned(torch.nn.Module):
        def forward(self, x):
            return x + resized(table)

    torch.testing.assert_close(nn.compile(Positioned(), (x,), fallback=False)(x), x + resized(table.float()).to(dtype))
