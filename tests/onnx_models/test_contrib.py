"""The operators of ONNX Runtime's own domain."""

import numpy as np
import pytest
from onnx_models.support import floats, model, random, reference
from pumice.apps.onnx import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]
CONSTANTS = {
    "g": floats(8), "b": floats(8), "w": floats(5, 8), "codes": random.integers(0, 256, (8, 8), np.uint8),
    "scales": abs(floats(8)) / 50, "zeros": random.integers(100, 150, 8, np.uint8), "bias": np.int32(floats(8) * 999),
    "s": np.float32(0.03), "z": np.uint8(120), "t": np.float32(0.047), "u": np.uint8(99),
    "fine": np.float32(1 / 256), "none": np.uint8(0), "rows": [[7, -2], [0, 3]], "steps": floats(8, 1),
}  # fmt: skip


def both(text, feed):
    source = model(text.replace("ms.", "com.microsoft."), **CONSTANTS)
    return InferenceSession(source).run(None, feed)[0], reference(source).run(None, feed)[0]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.Gelu(x)",
        "y = ms.BiasGelu(x, b)",
        "y = ms.FastGelu(x, b)",
        "y = ms.QuickGelu<alpha=1.2>(x)",
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        "e = Exp(x) n, , , total = ms.SkipLayerNormalization<epsilon=0.1>(x, e, g, b, g) y = Mul(n, total)",
        "e = Exp(x) y = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, e, g, b)",
        "y = ms.FusedMatMul<alpha=0.5, transB=1>(x, w)",
        "y = ms.GatherBlockQuantized<block_size=16>(codes, rows, steps)",
        "y = ms.DynamicQuantizeMatMul(x, codes, scales, zeros, b)",
    ],
)
def test_operators_on_floats(nodes):
    found, expected = both(f"(float[n, m, 8] x) => (float[?, ?, ?] y) {{ {nodes} }}", {"x": floats(2, 3, 8)})
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.QLinearAdd(x, s, z, zeros, t, u, t, z)",
        "y = ms.QLinearMul(x, s, z, zeros, t, u, t, z)",
        "y = ms.QLinearSigmoid(x, s, z, s, u)",
        "y = ms.QLinearLeakyRelu<alpha=0.3>(x, s, z, t, u)",
        "y = ms.QLinearSoftmax<opset=13, axis=1>(x, s, z, fine, none)",
        "y = ms.QLinearSoftmax<opset=11, axis=1>(x, s, z, fine, none)",
        "c = Less(x, z) y = ms.QLinearWhere(c, x, s, z, zeros, t, u, t, z)",
        "y = ms.QLinearGlobalAveragePool(x, s, z, t, u)",
        "y = ms.QLinearAveragePool<kernel_shape=[3], pads=[1, 1], strides=[2]>(x, s, z, t, u)",
        "y = ms.QLinearConcat<axis=1>(t, u, x, s, z, x, t, z)",
        "f = Flatten<axis=2>(x) y = ms.QGemm<transB=1, alpha=0.1>(f, s, z, codes, scales, zeros, bias, t, u)",
    ],
)
def test_operators_on_bytes(nodes):
    """A value that lies near a tie may round the other way."""
    feed = {"x": random.integers(0, 256, (6, 7, 8), np.uint8)}
    found, expected = both(f"(uint8[n, m, 8] x) => (y) {{ {nodes} }}", feed)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert abs(found.astype(int) - expected).max() <= 1 and (found != expected).mean() < 0.03
