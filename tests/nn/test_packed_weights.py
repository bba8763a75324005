"""Weights keep the size that they have in the model: quantised ones stay packed, and tied ones are stored once."""

import pumice as pu
import pytest
from nn.support import assert_like_pytorch, nn, relative_error, slow_but, torch

WIDTH, WORDS = 64, 96


class Tied(torch.nn.Module):
    """An embedding, two layers that read one input, and a head that shares the embedding's weight."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WORDS, bias=False)
        self.gate, self.up = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) + torch.arange(WIDTH).sin()  # Codes times a scale would round as exact ties.
        return self.head(self.gate(x).tanh() - self.up(x))


WEIGHTS = (WORDS + 2 * WIDTH) * WIDTH
TOKENS = torch.tensor([[5, 95, 0, 17, 5, 64, 33]])


def stored_bytes(program):
    return sum(constant.nbytes for constant in program.constants)


def quantised(kind):
    ao = pytest.importorskip("torchao.quantization")
    int4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    layers, table = {
        "int8": (ao.Int8WeightOnlyConfig(),) * 2,
        "int8 in groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),) * 2,
        "int4": (int4, int4),
        "int4 with zero points": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),) * 2,
        "int2 by rows": (ao.IntxWeightOnlyConfig(torch.int2, ao.PerAxis(0)),) * 2,
        "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), int4),
    }[kind]
    model = Tied().eval()
    ao.quantize_(model, layers)
    ao.quantize_(model, table, lambda layer, _: isinstance(layer, torch.nn.Embedding))
    return model


# The bits for each weight, with its share of the scales and zero points.
BITS = {"int8": 8.5, "int8 in groups": 9, "int4": 5, "int4 with zero points": 5.25, "int2 by rows": 2.5, "8da4w": 5}


@pytest.mark.parametrize("kind", slow_but(BITS, 0, 5))
def test_torchao_weights_stay_packed(kind):
    compiled = assert_like_pytorch(quantised(kind), TOKENS, run=nn.compile, rtol=1e-4, atol=1e-4)
    assert stored_bytes(compiled.program) == pytest.approx(WEIGHTS * BITS[kind] / 8 + 4 * WIDTH, rel=0.03)
    assert max(each.nbytes for each in compiled.program.constants) >= 2 * WIDTH**2 * int(BITS[kind] // 2) / 4, "merged"


@pytest.mark.parametrize("rows", [1, 512])
@pytest.mark.parametrize("target", slow_but(["portable", "nvidia-hopper"], 1))
def test_no_kernel_stores_a_dequantised_weight(rows, target):
    ao, layer = pytest.importorskip("torchao.quantization"), torch.nn.Linear(512, 4096)
    ao.quantize_(layer, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC))
    pipeline = nn.pipeline(layer, (torch.zeros(rows, 512),))
    lines = pu.autoschedule(pipeline, target=target).to_text(pipeline).split("\n")
    assert any("gpu_blocks" in line for line in lines)
    assert not [line for line in lines if "compute_root" in line and "dequantize" in line]


def test_a_quantised_model_is_copied():
    model = quantised("int8")
    compiled, expected = nn.interpret(model, (TOKENS,)), model(TOKENS)
    model.head.weight.qdata.zero_()
    torch.testing.assert_close(compiled(TOKENS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_torch_compile_keeps_weights_packed():
    import pumice.apps.nn.backend.variants as variants

    model, built = quantised("int4"), []
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        assemble = variants.assembled
        patch.setattr(variants, "assembled", lambda *given: built.append(assemble(*given)) or built[-1])
        torch.testing.assert_close(torch.compile(model, backend="pumice")(TOKENS), model(TOKENS), rtol=1e-4, atol=1e-4)
    assert [stored_bytes(each.program) for each in built] == [WEIGHTS * BITS["int4"] / 8 + 4 * WIDTH]


CODES, SCALES = torch.randint(-8, 8, (WORDS, WIDTH), dtype=torch.int8), torch.rand(WORDS, 2)
NIBBLES, HALVES = torch.randint(0, 256, (WORDS, WIDTH // 2), dtype=torch.uint8), torch.randn(WORDS, WIDTH).half()
BY_HAND = {
    "a cast and a scale": (lambda: CODES.float() * SCALES[:, :1], 4.5),
    "promotion": (lambda: CODES * SCALES[:, :1], 8.5),
    "groups": (lambda: (CODES.view(WORDS, 2, 32).float() * SCALES[..., None]).flatten(1), 5),
    "nibbles": (lambda: torch.stack([NIBBLES & 15, NIBBLES >> 4], -1).flatten(1).float() - 8, 4),
    "halves": (lambda: HALVES.float(), 16),
    "pieces": (lambda: torch.cat([piece * (n + 1) for n, piece in enumerate(HALVES.float().chunk(4))]), 16),
    "a result that is small again": (lambda: (HALVES.float() * 3).half().float(), 16),
    "an operator that needs the CPU": (lambda: torch.linalg.pinv(HALVES.float()).T, 32),
}


@pytest.mark.parametrize("form", slow_but(BY_HAND, 2, 5, 7))
def test_weights_that_a_model_widens_by_hand(form):
    weight, bits = BY_HAND[form]
    compiled = assert_like_pytorch(
        lambda x: x @ weight().T, torch.randn(2, WIDTH), run=nn.compile, rtol=1e-4, atol=1e-3
    )
    assert stored_bytes(compiled.program) == WORDS * WIDTH * bits / 8


def test_a_large_table_is_computed_where_it_is_used():
    a, b = torch.randn(1024, 1), torch.randn(1024)
    compiled = assert_like_pytorch(lambda x: x + (a * b).sin().tril(), torch.randn(1024), run=nn.compile)
    assert stored_bytes(compiled.program) == a.nbytes + b.nbytes


def test_a_large_step_towards_a_small_constant_is_folded():
    weight, down, up = torch.randn(1024, 1024), torch.randn(1024, 2), torch.randn(2, 1024)
    program = nn.build(lambda x: x @ (weight + down @ up), (torch.randn(1, 1024),))
    assert [each.nbytes for each in program.constants] == [weight.nbytes]


def test_a_write_among_constants_sees_what_was_left_unfolded():
    def model(x):
        wide = HALVES.float()
        first_row = wide[0]
        wide[0, :5] = 7
        return x * first_row + wide

    assert_like_pytorch(model, torch.randn(WIDTH))


@pytest.mark.parametrize("how", slow_but(["precision", "autocast"], 0))
def test_a_tied_weight_has_one_type(how):
    model = Tied().eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"), torch.no_grad():
        compiled, expected = (
            nn.compile(model, (TOKENS,), precision="fp16" if how == "precision" else None),
            model(TOKENS),
        )
    assert [each.size for each in compiled.program.constants].count(WIDTH * WORDS) == 1
    assert relative_error(compiled(TOKENS), expected) < (2e-3 if how == "precision" else 1e-2)


@pytest.mark.parametrize("mapping", ["SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR", "ASYMMETRIC"])
@pytest.mark.parametrize("block", slow_but([(1, 1, 8), (1, 2, 16), (3, 4, 16)], 0))
def test_torchao_operators(mapping, block):
    pytest.importorskip("torchao.quantization")
    ao = torch.ops.torchao

    def model(x):
        scale, zero = ao.choose_qparams_affine(x, mapping, block, torch.int8, -100, 90, None, None, torch.int32)
        codes = ao.quantize_affine(x, block, scale, zero, torch.int8, -100, 90)
        return scale, zero, codes, ao.dequantize_affine(codes, block, scale, zero, torch.int8)

    assert_like_pytorch(model, torch.randn(3, 4, 16) + 0.5)


@pytest.mark.parametrize("dtype", slow_but([torch.float32, torch.bfloat16], 0))
def test_int4_that_is_laid_out_for_the_cpu(dtype):
    codes, parameters = torch.randint(0, 16, (80, 96), dtype=torch.int32), torch.randn(3, 80, 2).to(dtype)
    packed, x = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1), torch.randn(2, 96).to(dtype)

    def model(x):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, parameters)

    compiled = nn.compile(model, (x,), fallback=False)
    assert relative_error(compiled(x), model(x)) < (1e-5 if dtype is torch.float32 else 1e-2)
    assert stored_bytes(compiled.program) == packed.nbytes + parameters.nbytes


def test_pytorchs_own_operator_for_groups():
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    dequantize, zeros = torch.ops.quantized_decomposed.dequantize_per_channel_group, CODES[:, :2].clone()

    def model(x):
        return x @ dequantize(CODES, SCALES, zeros, -8, 7, torch.int8, 32, torch.float32).T

    compiled = assert_like_pytorch(model, torch.randn(2, WIDTH), run=nn.compile, rtol=1e-4, atol=1e-3)
    assert stored_bytes(compiled.program) == CODES.nbytes / 2 + SCALES.nbytes + zeros.nbytes
