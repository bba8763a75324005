"""The fused transformer layers, and the quantised LSTM, of ONNX Runtime's own domain."""

import numpy as np
import pumice as pu
import pytest
from onnx_models.support import assert_like_onnxruntime, floats, model, random, reference
from pumice.apps.onnx import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]
ANGLES = floats(40, 8)
CONSTANTS = {
    "cosines": np.cos(ANGLES), "sines": np.sin(ANGLES), "cos4": np.cos(ANGLES[:, :4]),
    "sin4": np.sin(ANGLES[:, :4]), "w": floats(32, 96) / 6, "b": floats(96), "g": floats(32), "h": floats(32),
    "words": floats(50, 32), "places": floats(20, 32), "kinds": floats(2, 32), "start": [3],
    "codes": random.integers(0, 256, (32, 96), np.uint8), "table": random.integers(0, 256, (50, 32), np.uint8),
    "row": random.integers(0, 256, 32, np.uint8), "s": np.float32(0.002), "zero": np.uint8(125),
}  # fmt: skip
TYPES = {"f": "float", "i": "int32", "l": "int64", "B": "uint8"}


def check(nodes, outputs, *feeds, readings=1):
    """The axes that differ between the feeds are left open."""

    def declared(name):
        sizes = zip(*[feed[name].shape for feed in feeds])
        axes = ",".join(str(each[0]) if len(set(each)) == 1 else "?" for each in sizes)
        return f"{TYPES[feeds[0][name].dtype.char]}{axes and f'[{axes}]'} {name}"

    text = f"({', '.join(map(declared, feeds[0]))}) => ({outputs}) {{ {nodes} }}".replace("ms.", "com.microsoft.")
    return assert_like_onnxruntime(model(text, **CONSTANTS), *feeds, tolerance=1e-4, readings=readings)


def sequences(batch, length, past):
    lengths = np.int32(past + length - np.arange(batch))
    return {
        "x": floats(batch, length, 32), "k": floats(batch, length, 32), "v": floats(batch, length, 32),
        "lengths": lengths, "flags": np.int32(np.arange(past + length) < lengths[:, None]),
        "bias": floats(1, 2, length, past + length), "ids": random.integers(0, 20, (batch, length)),
        "past_k": floats(batch, 2, past, 16), "past_v": floats(batch, 2, past, 16),
        "past": floats(2, batch, 2, past, 16), "tokens": random.integers(0, 50, (batch, length), np.int32),
        "segments": random.integers(0, 2, (batch, length), np.int32),
        "bytes": random.integers(0, 256, (batch, length, 32), np.uint8),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("past", "nodes"),
    [
        (0, "y = ms.RotaryEmbedding(x, ids, cosines, sines)"),
        (
            0,
            "y = ms.RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=8>(x, start, cos4, sin4)",
        ),
        (0, "y = ms.MultiHeadAttention<num_heads=2, scale=0.1>(x, k, v, b, lengths, bias)"),
        (3, "y = ms.MultiHeadAttention<num_heads=2>(x, past_k, past_v)"),
        (3, "y, z, u = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, v, , flags, , past_k, past_v)"),
        (0, "y = ms.Attention<num_heads=2, qkv_hidden_sizes=[16, 16, 64]>(x, w, b, lengths)"),
        (3, "y, z = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, flags, past)"),
        (0, "y, z, u = ms.EmbedLayerNormalization(tokens, segments, words, places, kinds, g, h, flags)"),
        (0, "y = ms.QAttention<num_heads=2>(bytes, codes, b, s, s, lengths, zero, zero)"),
        (
            0,
            "y, z = ms.QEmbedLayerNormalization(tokens, segments, table, table, table, row, row, flags,"
            " s, s, s, s, s, zero, zero, zero, zero, zero)",
        ),
    ],
)
def test_layers(past, nodes):
    check(nodes, nodes.partition(" = ")[0], sequences(2, 5, past), sequences(3, 9, 2 * past))


def step(batch, length, past, is_packed=False):
    feed = {"q": floats(batch, length, 128 if is_packed else 64), "total": np.array(past + length, np.int32)}
    feed |= {name: floats(batch, length, 32) for name in ([] if is_packed else ["k", "v"])}
    feed |= {name: floats(batch, 2, past, 16) for name in ("past_k", "past_v")}
    return feed | {"last": np.int32(past + length - 1 - np.arange(batch) * (length == 1))}


@pytest.mark.parametrize(
    ("attributes", "inputs"),
    [
        ("scale=0.2", "q, k, v, past_k, past_v, last, total"),
        ("do_rotary=1, local_window_size=4", "q, , , past_k, past_v, last, total, cosines, sines"),
    ],
)
def test_group_query_attention_reads_a_prompt_and_then_steps(attributes, inputs):
    feeds = [step(*sizes, ", , " in inputs) for sizes in [(2, 6, 0), (2, 1, 6), (3, 1, 9), (1, 3, 10)]]
    nodes = f"y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>({inputs})"
    session = check(nodes, "y, keys, values", *feeds, readings=None)
    with pytest.raises(pu.ArgumentError, match="seqlens_k"):
        session.run(None, feeds[1] | {"last": np.int32([6, 7])})


@pytest.mark.parametrize("per_column", [False, True])
def test_a_quantised_lstm(per_column):
    """ONNX Runtime rounds its activations to bytes, so it is the float LSTM that gives the exact values."""
    shape, constants = (2, 64) if per_column else (2,), {}
    for name, rows in ("w", 8), ("r", 16):
        codes, scale = random.integers(-60, 60, (2, rows, 64), np.int8), (1 + random.random(shape, np.float32)) / 300
        real = (codes * scale.reshape(2, 1, -1)).transpose(0, 2, 1)
        constants |= {name: real, f"{name}q": codes, f"{name}s": scale, f"{name}z": np.zeros(shape, np.int8)}
    header, attributes = "(float[t, 2, 8] x) => (y)", '<hidden_size=16, direction="bidirectional">'
    exact = model(f"{header} {{ y = LSTM{attributes}(x, w, r) }}", **constants)
    nodes = f"y = com.microsoft.DynamicQuantizeLSTM{attributes}(x, wq, rq, , , , , , ws, wz, rs, rz)"
    source, feed = model(f"{header} {{ {nodes} }}", **constants), {"x": floats(7, 2, 8)}
    (found,) = InferenceSession(source).run(None, feed)
    np.testing.assert_allclose(found, reference(exact).run(None, feed)[0], atol=1e-5)
    np.testing.assert_allclose(found, reference(source).run(None, feed)[0], atol=1e-2)
