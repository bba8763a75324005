"""Quantised graphs: written by hand with PyTorch's operators, and made by torchao's PT2E flow."""

import re
import subprocess
import sys

import pumice as pu
import pytest
from nn.support import nn, torch

pytest.importorskip("torch.ao.quantization.fx._decomposed")
ops, functional = torch.ops.quantized_decomposed, torch.nn.functional
BYTES = [torch.int8, torch.uint8]


def limits(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def quantize(x, scale, zero, dtype):
    return ops.quantize_per_tensor(x, scale, zero, *limits(dtype), dtype)


def dequantize(q, scale, zero, axis=0):
    if isinstance(scale, float):
        return ops.dequantize_per_tensor(q, scale, zero, *limits(q.dtype), q.dtype)
    return ops.dequantize_per_channel(q, scale, zero, axis, *limits(q.dtype), q.dtype)


def random_bytes(shape, dtype):
    low, high = limits(dtype)
    return torch.randint(low, high + 1, shape).to(dtype)


def steps_apart(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert len(expected.unique()) > 20  # a saturated result would hide any fault
    return int((found.int() - expected.int()).abs().max())


def byte_products(compiled):
    """How many sums multiply two operands that are widened to i32."""
    return len(re.findall(r"sum\((?:cast\()?i32\b[^\n]*\) \* (?:cast\()?i32\b", pu.to_text(compiled.parts[0].pipeline)))


@pytest.mark.parametrize("dtype", BYTES)
def test_relu_of_every_byte(device, dtype):
    low, high = limits(dtype)
    x = torch.arange(low, high + 1).to(dtype)
    # Among these are exact ties, near ties, and results that saturate.
    exact = [(0.25, low + 7, 0.5, low), (0.5, low + 128, 0.125, low + 3), (0.0123, low + 90, 0.0077, low + 11)]
    cases = [*exact, (0.05, low + 20, 0.1, low + 1), (0.3, low, 0.2, low)]

    def model(q):
        return [quantize(dequantize(q, s, z).relu(), t, u, dtype) for s, z, t, u in cases]

    compiled = nn.compile(model, (x,), fallback=False, device=device)
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0)
    for found, (s, z, t, u) in zip(compiled(x), exact):
        assert found.tolist() == [min(u + round(max(q - z, 0) * s / t), high) for q in x.tolist()]
    assert "f32" not in pu.to_text(compiled.parts[0].pipeline)


@pytest.mark.parametrize("dtype", [*BYTES, torch.int16])
def test_quantise_and_dequantise(device, dtype):
    x = torch.cat([torch.randn(2, 3, 40) * 9, torch.arange(-20, 20).expand(2, 3, 40) / 8], -1)
    scales, zeros = torch.tensor([0.25, 0.03, 0.11]), torch.tensor([0, 17, 101])

    def model(x, scale, zero):
        whole = quantize(x, 0.25, 5, dtype)
        channels = ops.quantize_per_channel(x, scales, zeros, 1, *limits(dtype), dtype)
        given = ops.quantize_per_tensor.tensor(x, scale, zero, 0, 100, dtype)
        restored = ops.dequantize_per_tensor.tensor(given, scale, zero, 0, 100, dtype)
        return whole, channels, given, dequantize(whole, 0.25, 5), dequantize(channels, scales, zeros, 1), restored

    inputs = x, torch.tensor([0.5]), torch.tensor([9])
    torch.testing.assert_close(nn.compile(model, inputs, fallback=False, device=device)(*inputs), model(*inputs))


def test_f64_scales_need_no_f64_and_can_only_break_a_tie_the_other_way():
    x, scales = torch.arange(-20, 20).expand(2, 40) / 8, torch.tensor([0.03, 0.11], dtype=torch.float64)

    def model(x):
        return ops.quantize_per_channel(x, scales, torch.tensor([0, 9]), 0, -128, 127, torch.int8)

    assert "f64" not in pu.to_text(nn.pipeline(model, (x,)))
    error = nn.interpret(model, (x,))(x) - (x / scales[:, None] + torch.tensor([[0], [9]]))
    assert error.abs().max() <= 0.5 + 1e-9


LAYERS = {
    "linear": ((2, 9, 48), (20, 48), functional.linear),
    "linear of a view": ((7, 6, 8), (20, 48), lambda x, w, b: functional.linear(x.flatten(1), w, b)),
    "addmm": ((9, 33), (20, 33), lambda x, w, b: torch.addmm(b, x, w.t())),
    "padded": ((2, 5, 7, 6), (20, 5, 3, 3), lambda x, w, b: functional.conv2d(x, w, b, 2, (1, 2))),
    "same, unbatched": ((4, 7, 6), (20, 4, 2, 3), lambda x, w, b: functional.conv2d(x, w, b, 1, "same", (1, 2))),
    "grouped": ((2, 12, 15), (20, 3, 5), lambda x, w, b: functional.conv1d(x, w, b, 1, 2, 1, 4)),
    "depthwise": ((1, 20, 6, 6), (20, 1, 3, 3), lambda x, w, b: functional.conv2d(x, w, None, 1, 1, 1, 20)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("dtype", "per_channel"), [(torch.int8, False), (torch.uint8, True)])
def test_layer_with_add_and_relu(device, layer, dtype, per_channel):
    input_shape, weight_shape, apply = LAYERS[layer]
    x, weight, bias, middle = random_bytes(input_shape, dtype), random_bytes(weight_shape, dtype), torch.randn(20), 0
    scale, zero = 0.002, 0
    if per_channel:
        scale, zero, middle = torch.rand(20).double() / 300 + 0.001, torch.randint(100, 150, (20,)), 128

    def model(x, residual):
        y = apply(dequantize(x, 0.02, middle - 9), dequantize(weight, scale, zero), bias)
        return quantize((y + dequantize(residual, 0.01, middle + 4)).relu(), 0.03, middle - 120, dtype)

    residual = random_bytes(apply(x.float(), weight.float(), bias).shape, dtype)
    compiled = nn.compile(model, (x, residual), fallback=False, device=device)
    found, expected = compiled(x, residual), model(x, residual)
    assert steps_apart(found, expected) <= 1
    assert (found != expected).float().mean() < 0.01
    assert byte_products(compiled) >= 1


def test_a_sum_too_deep_for_integers_stays_in_floats(device):
    x, weight = torch.full((1, 40_000), 255, dtype=torch.uint8), torch.full((2, 40_000), 255, dtype=torch.uint8)

    def model(x):
        return functional.linear(dequantize(x, 0.5, 0), dequantize(weight, 0.5, 0))

    torch.testing.assert_close(nn.interpret(model, (x,), fallback=False)(x), model(x), rtol=1e-3, atol=0)


def test_dynamic_batch_and_scale(device):
    weight = random_bytes((16, 24), torch.int8)

    def model(x, scale, zero):
        real = ops.dequantize_per_tensor.tensor(x, scale, zero, -128, 127, torch.int8)
        return functional.linear(real, dequantize(weight, 0.01, 3))

    rest = torch.tensor([0.02]), torch.tensor([-7])
    shapes = ({0: torch.export.Dim("batch")}, None, None)
    compiled = nn.compile(model, (random_bytes((4, 24), torch.int8), *rest), dynamic_shapes=shapes, device=device)
    x = random_bytes((37, 24), torch.int8)
    torch.testing.assert_close(compiled(x, *rest), model(x, *rest), rtol=1e-5, atol=1e-5)
    assert byte_products(compiled) == 1 and not compiled.fallbacks


def test_int8_predictor_at_each_quantised_tensor(device):
    from pumice.apps.models import zoo

    model, (tokens, lengths) = zoo.build("rnnt_predictor_int8")
    stages = nn.compile(model.integers, (tokens,), fallback=False, device=device)
    whole = nn.compile(model, (tokens, lengths), fallback=False, device=device)
    assert byte_products(whole) == 1
    for tokens in torch.randperm(128)[:120].reshape(12, 1, 10):
        for found, expected in zip(stages(tokens), model.integers(tokens), strict=True):
            assert steps_apart(found, expected) <= 1
        normalized = model.layer_norm(model.grids[-1].dequantize(stages(tokens)[-1])).permute(1, 0, 2)
        torch.testing.assert_close(whole(tokens, lengths), (normalized, lengths))


@pytest.mark.slow
def test_a_saved_graph_loads_in_a_fresh_process(tmp_path):
    from pumice.apps.models import zoo

    torch.export.save(torch.export.export(*zoo.build("rnnt_predictor_int8")), tmp_path / "int8.pt2")
    script = "import sys; from pumice.apps import nn; nn.pipeline(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "int8.pt2"], check=True)


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.head = torch.nn.BatchNorm2d(8), torch.nn.Linear(8 * 36, 40)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.head((self.second(x) + x).relu().flatten(1))


@pytest.mark.parametrize("decomposed", [False, True])
def test_torchao_flow(device, decomposed):
    flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    x = torch.randn(4, 3, 6, 6)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = flow.prepare_pt2e(torch.export.export(Residual().eval(), (x,), strict=True).module(), quantizer)
    prepared(x)
    converted = flow.convert_pt2e(prepared)
    exported = torch.export.export(converted, (x,))
    compiled = nn.compile(exported.run_decompositions() if decomposed else exported, fallback=False, device=device)
    assert byte_products(compiled) == 3
    # A step's difference in one activation moves a result by about 1e-3.
    torch.testing.assert_close(compiled(x), converted(x), rtol=0, atol=2e-3)
