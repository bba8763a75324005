"""Times ONNX models, in milliseconds.

python -m tests.onnx_models.speed resnet50 vit_b16     a model of the zoo in f16, from PyTorch and exported to ONNX
python -m tests.onnx_models.speed piper=VOICE.onnx     a published model, beside ONNX Runtime on the CPU

Exporting needs the package onnxscript.
"""

import statistics
import sys
import tempfile
import time

import numpy as np
import onnxruntime
import pumice as pu
from pumice.apps import onnx

_random = np.random.default_rng(0)


def _floats(*shape):
    return _random.standard_normal(shape, np.float32)


_tokens = _random.integers(0, 30000, (1, 128))
FEEDS = {
    "minilm": {"input_ids": _tokens, "attention_mask": _tokens * 0 + 1, "token_type_ids": _tokens * 0},
    "detector": {"x": _floats(1, 3, 640, 640)},
    "classifier": {"x": _floats(1, 3, 48, 192)},
    "recogniser": {"x": _floats(1, 3, 48, 320)},
    "silero": {"input": _floats(1, 576), "state": _floats(2, 1, 128), "sr": np.array(16000)},
    "magika": {"bytes": _random.integers(0, 256, (1, 2048), np.int32)},
    "piper": {"input": _tokens[:, :100] % 46 + 14, "input_lengths": np.int64([100]), "scales": np.float32([0, 1, 0])},
    "kokoro": {"input_ids": _tokens[:, :50] % 80 + 43, "style": _floats(1, 256) / 10, "speed": np.float32([1])},
}


def call_time(session, feeds):
    """The median time of a call with NumPy arrays, after one to warm up."""
    session.run(None, feeds)
    times = []
    while len(times) < 3 or sum(times) < 0.2:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def device_time(program, arrays):
    loaded = pu.Executable(program)
    on_device = [loaded.device.array(each) for each in arrays]
    return 1e3 * min(loaded.time(*on_device) for _ in range(3))


def exported_times(name):
    import torch
    from pumice.apps import nn
    from pumice.apps.models import zoo

    (model, inputs), target = zoo.in_type(*zoo.build(name), torch.float16), pu.get_device(None).target
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, inputs, f"{folder}/model.onnx", verbose=False)
        programs = nn.build(model, inputs, target=target), onnx.build(f"{folder}/model.onnx", target=target)
    return [device_time(each, [tensor.numpy() for tensor in inputs]) for each in programs]


if __name__ == "__main__":
    for name, _, path in (word.partition("=") for word in sys.argv[1:]):
        if path:
            sessions = (
                onnx.InferenceSession(path),
                onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]),
            )
            print(
                "{}: {:.3f}, and ONNX Runtime {:.3f}".format(name, *[call_time(each, FEEDS[name]) for each in sessions])
            )
        else:
            print("{}: {:.3f} from PyTorch, {:.3f} from ONNX".format(name, *exported_times(name)))
