"""What exporters spell out is recognised, and still gives ONNX Runtime's values."""

from collections import Counter

import numpy as np
import pytest
from onnx_models.support import assert_like_onnxruntime, floats, model
from pumice.apps.onnx import plans

pytestmark = pytest.mark.usefixtures("device")
NUMBERS = {name: np.float32(value) for name, value in dict(two=2, one=1, half=0.5, eps=1e-5, root=2**0.5).items()}
VARIANCE = "s = Pow(d, two) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e) n = Div(d, r)"


@pytest.fixture
def operators(monkeypatch):
    """Counts the operators that reach translation."""
    counts, translated = Counter(), plans.translated

    def counting(graph, *others):
        counts.update(operation.kind.split("::")[1].split(".")[0] for operation in graph.operations)
        return translated(graph, *others)

    monkeypatch.setattr(plans, "translated", counting)
    return counts


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (f"m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) {VARIANCE} a = Mul(n, g) y = Add(b, a)", {"layer_norm": 1}),
        (f"d = Identity(x) {VARIANCE} y = Mul(g, n)", {"rms_norm": 1}),
        (
            f"m = ReduceMean<axes=[1]>(x) d = Sub(x, m) {VARIANCE} y = Add(n, b)",
            {"mean": 1, "sub": 1, "rms_norm": 1, "add": 1},
        ),
        ("a = Div(x, root) e = Erf(a) p = Add(e, one) q = Mul(x, p) y = Mul(q, half)", {"gelu": 1}),
        (
            "a = Div(x, two) e = Erf(a) p = Add(e, one) q = Mul(x, p) y = Mul(q, half)",
            {"div": 1, "erf": 1, "add": 1, "mul": 2},
        ),
        ("p = MatMul(x, w) y = Add(b, p)", {"linear": 1}),
        (
            "k = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, k) t = Div(s, two) p = Softmax<axis=2>(t) y = MatMul(p, x)",
            {"permute": 1, "transpose": 1, "attention": 1},
        ),
        ("c = Conv(x, kernel) v = Abs(g) y = BatchNormalization(c, g, b, b, v)", {"convolution": 1}),
    ],
    ids=["layer_norm", "rms_norm", "other_axis", "gelu", "not_gelu", "bias", "attention", "batch_norm"],
)
def test_patterns(operators, nodes, expected):
    weights = {"g": floats(6), "b": floats(6), "w": floats(6, 6), "kernel": floats(6, 3, 2)}
    spelled = model(f"(float[2, 3, 6] x) => (float[?, ?, ?] y) {{ {nodes} }}", 11, **NUMBERS, **weights)
    assert_like_onnxruntime(spelled, {"x": floats(2, 3, 6)})
    assert operators == expected


@pytest.mark.parametrize(
    ("test", "fused"),
    [("IsNaN(p)", "scaled_dot_product_attention"), ("Equal(row, lowest)", "attention")],
    ids=["nan", "row"],
)
def test_attention_that_gives_zeros_for_masked_rows(operators, test, fused):
    exported = model(
        f"""(float[2, 3, 6] x, float[3, 3] mask) => (float[2, 3, 6] y) {{
            k = Transpose<perm=[0, 2, 1]>(x)  a = Mul(x, half)  b = Mul(k, root)  s = MatMul(a, b)  t = Add(s, mask)
            p = Softmax(t)  row = ReduceMax<axes=[-1]>(mask)  c = {test}  w = Where(c, zero, p)  y = MatMul(w, x)
        }}""",
        14, zero=np.float32([0]), lowest=np.float32(-np.inf), **NUMBERS,
    )  # fmt: skip
    assert_like_onnxruntime(exported, {"x": floats(2, 3, 6), "mask": np.float32(np.where(np.tri(3, k=-1), 1, -np.inf))})
    assert operators[fused] == 1 and not operators["mul"]


def test_a_dequantised_layer_multiplies_integers(operators):
    layer = model(
        """(uint8[n, 8] x) => (float[n, 5] y) {
            a = DequantizeLinear(x, scale, zero)  b = DequantizeLinear<axis=1>(w, scales)  y = MatMul(a, b)
        }""",
        scale=np.float32(0.1), zero=np.uint8(100), w=np.int8(floats(8, 5) * 30), scales=abs(floats(5)),
    )  # fmt: skip
    assert_like_onnxruntime(layer, {"x": np.uint8(abs(floats(3, 8)) * 60)}, tolerance=1e-4)
    assert operators == {"quantized_linear": 1}


def test_a_residual_blocks_shortcut_joins_its_last_convolution(operators):
    block = model(
        """(float[2, 16, 3, 4] a, float[2, 8, 5, 7] b) => (float[2, 6, 3, 4] y) {
            last = Conv(a, v, bias)  shortcut = Conv<strides=[2, 2]>(b, w)  y = Add(last, shortcut)
        }""",
        v=floats(6, 16, 1, 1), w=floats(6, 8, 1, 1), bias=floats(6),
    )  # fmt: skip
    assert_like_onnxruntime(block, {"a": floats(2, 16, 3, 4), "b": floats(2, 8, 5, 7)})
    assert operators["convolution"] == 1
