"""`nn.compare`, for either kind of model. It imports only the framework that the model needs."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

import pumice as pu

from .comparison import Comparison


def _is_onnx(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model).lower().endswith(".onnx")
    return isinstance(model, bytes) or type(model).__name__ == "ModelProto"


def compare(
    model: Any,
    inputs: Any,
    *,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    device: pu.Device | int | str | None = None,
    storage: str | None = None,
) -> Comparison:
    """Runs a model on the device and in a reference, and compares every node that survives compilation.

    The reference is PyTorch, or for an ONNX model and its feeds, ONNX Runtime or else ONNX's reference evaluator.
    The default tolerance is 1e-4, or 1e-2 where there is f16 and 5e-2 where there is bf16; integers must be equal.
    """
    if _is_onnx(model):
        from ..onnx.comparing import compare_onnx

        if dynamic_shapes is not None or storage is not None:
            raise pu.ArgumentError("dynamic_shapes and storage are for PyTorch models. Leave them out.")
        return compare_onnx(model, inputs, tolerance, precision, pu.get_device(device))
    if find_spec("torch") is None:
        raise pu.UnsupportedError(
            "Comparing this model needs PyTorch 2.11 or later. Install it with `pip install torch`."
        )
    from .debug import compare_with_pytorch

    return compare_with_pytorch(model, inputs, tolerance, dynamic_shapes, precision, pu.get_device(device), storage)
