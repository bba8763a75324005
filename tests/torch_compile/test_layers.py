"""Stock layers and models run wholly on the device, and get the kernels that `nn.compile` gives them."""

import pytest
from torch_compile.support import assert_like_eager, jit, slow, torch

layers, F = torch.nn, torch.nn.functional
PADDING = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]).bool()
CAUSAL = torch.ones(5, 5).triu(1).bool()


def sequences():
    return torch.randn(2, 5, 16)


def images():
    return torch.randn(2, 4, 3, 6)


def randomized(module):
    """Norms start with ones and attention with zeros, which would hide a parameter that is mixed up."""
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.3)
    return module.eval()


def assert_on_device(function, *makers, **options):
    """One graph with no fallback leaves nothing to the CPU."""
    with torch.no_grad():
        assert_like_eager(function, *makers, fullgraph=True, **options)


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, {}),
        ({"activation": "gelu", "norm_first": True}, {"src_key_padding_mask": PADDING}),
        pytest.param({}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDING}, marks=pytest.mark.slow),
        pytest.param({}, {"src_mask": torch.full((5, 5), 0.5).triu(1)}, marks=pytest.mark.slow),
    ],
)
def test_the_fast_path_of_an_encoder_layer(settings, masks):
    layer = randomized(layers.TransformerEncoderLayer(16, 4, 32, batch_first=True, **settings))
    assert_on_device(lambda x: layer(x, **masks), sequences)


@pytest.mark.slow
def test_the_fast_path_of_multi_head_attention():
    layer = randomized(layers.MultiheadAttention(16, 4, batch_first=True))
    calls = [
        {"need_weights": False},
        {"attn_mask": CAUSAL},
        {"key_padding_mask": PADDING, "average_attn_weights": False},
    ]
    compiled, x = jit(lambda x: [layer(x, x, x, **keywords) for keywords in calls], fullgraph=True), sequences()
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), [layer(x, x, x, **keywords) for keywords in calls])


def test_resizing_picks_eagers_pixels():
    def resized(x):
        scaled = [F.interpolate(x, scale_factor=1.25, mode=mode) for mode in ("nearest", "bilinear")]
        return scaled, F.interpolate(x, size=x.shape[-1] + 1, mode="nearest-exact")

    assert_on_device(resized, images, lambda: torch.randn(2, 4, 7, 9).to(memory_format=torch.channels_last))


@pytest.mark.slow
def test_layers_that_call_private_operators():
    bilinear, lstm = layers.Bilinear(16, 16, 3), layers.LSTM(16, 4, bidirectional=True)
    rrelu = layers.RReLU().eval()
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_on_device(lambda x: (bilinear(x, x + 1), lstm(x), rrelu(x)), sequences)


def spelled_out_attention(x):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    scores = heads @ heads.mT * 0.5
    return scores.masked_fill_(torch.ones(16, 16).triu(1).bool(), -torch.inf).softmax(-1) @ heads


def grouped_attention(x):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, 1:], x[0] > -1, enable_gqa=True)


def unbatched_attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize("function", [spelled_out_attention, *slow(grouped_attention, unbatched_attention)])
def test_attention_reaches_its_definition(function, monkeypatch):
    from pumice.apps.nn.ops import attention

    calls, define = [], attention.attention
    monkeypatch.setattr(attention, "attention", lambda *args, **kwargs: calls.append(1) or define(*args, **kwargs))
    assert_on_device(function, lambda: torch.randn(2, 16, 16))
    assert len(calls) == 1


STOCK_LAYERS = {
    "transformer": (
        sequences,
        lambda: [layers.TransformerEncoder(layers.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)],
    ),
    "convolution": (
        images,
        lambda: [
            layers.Conv2d(4, 4, 3, padding=1, padding_mode="circular", groups=2),
            layers.ConvTranspose2d(4, 2, 3, 2),
            layers.Conv3d(2, 2, 2),
        ],
    ),
    "norm": (
        images,
        lambda: [
            layers.InstanceNorm2d(4, affine=True),
            layers.GroupNorm(2, 4),
            layers.RMSNorm(6),
            layers.LocalResponseNorm(2),
        ],
    ),
    "pooling": (
        images,
        lambda: [layers.MaxPool2d(2, return_indices=True), layers.AdaptiveAvgPool2d(2), layers.LPPool2d(2, 2)],
    ),
    "shuffling": (
        images,
        lambda: [layers.PixelShuffle(2), layers.ChannelShuffle(2), layers.ReflectionPad2d(1), layers.Dropout()],
    ),
    "activation": (
        images,
        lambda: [layers.PReLU(4), layers.LogSigmoid(), layers.Mish(), layers.GLU(), layers.Softmax2d()],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", STOCK_LAYERS)
def test_stock_layers(family, dynamic):
    make, build = STOCK_LAYERS[family]
    modules = [randomized(module) for module in build()]
    assert_on_device(lambda x: [module(x) for module in modules], make, dynamic=dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_compiled_forward(cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)).eval()
    prompt = torch.randint(3, 99, (2, 7))
    settings = {
        "max_new_tokens": 6,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(prompt, **settings)
    model.forward = jit(model.forward, fullgraph=True)
    found = model.generate(prompt, **settings)
    torch.testing.assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
