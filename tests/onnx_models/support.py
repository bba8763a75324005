"""Small models written in ONNX's text form, with ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime
from pumice.apps.onnx import InferenceSession

random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape).astype(np.float32)


def model(text, opset=19, **weights):
    """`text` is a graph without its name, and then any functions."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "custom": 1]>'
    parsed = onnx.parser.parse_model(f"{header} test {text}")
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items()
    )
    return parsed


def reference(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    given = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])


def assert_like_onnxruntime(source, *feeds, tolerance=1e-5, readings=1):
    """Also checks how many times the model had to be read and compiled for all these feeds, unless that is None."""
    session, theirs, seen = InferenceSession(source), reference(source), []
    for feed in feeds:
        for found, expected in zip(session.run(None, feed), theirs.run(None, feed), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            slack = tolerance if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(found, expected, slack, slack)
        seen.append(session.parts[-1])
    assert readings in (None, len(set(map(id, seen))))
    return session
