"""Compares an ONNX model's nodes on the device with ONNX Runtime, or without it, with ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
import pumice as pu

from ..nn.comparison import Comparison, NodeError, default_tolerance, relative_error
from ..nn.importer.graph import TensorValue
from .feeds import FeedChecker, required_inputs
from .files import ModelSource, load_model, needed_nodes
from .graphs import require_precision
from .plans import PlanRecorder
from .reader import initializers
from .survey import require_supported


def _reference(model: onnx.ModelProto, names: Sequence[str], feeds: Mapping[str, Any]) -> tuple[str, Sequence[Any]]:
    """The reference's name, and its values for these tensors."""
    if find_spec("onnxruntime") is None:
        from onnx.reference import ReferenceEvaluator

        return "ONNX's reference evaluator", list(ReferenceEvaluator(model).run(list(names), dict(feeds)))
    import onnxruntime  # type: ignore[import-untyped]

    declared = {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names if name not in declared)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return "ONNX Runtime", session.run(list(names), dict(feeds))


def compare_onnx(
    source: ModelSource, inputs: Any, tolerance: float | None, precision: str | None, device: pu.Device
) -> Comparison:
    require_precision(precision)
    model = load_model(source)
    require_supported(model)
    if isinstance(inputs, tuple | list):
        inputs = dict(zip([each.name for each in required_inputs(model.graph)], inputs))
    feeds, outputs = FeedChecker(model.graph).checked(inputs), [each.name for each in model.graph.output]
    recorder = PlanRecorder(model, initializers(model.graph), feeds, device, precision, seed=0, keeps_every_value=True)
    recorder.record(outputs)
    watched: dict[TensorValue, tuple[str, onnx.NodeProto]] = {}
    for node in needed_nodes(model.graph.node, outputs):
        for name in filter(None, node.output):
            value = recorder.reader.named_values[name]
            if isinstance(value, TensorValue) and value in recorder.state.values:
                watched.setdefault(value, (name, node))
    found = [recorder.state.on_host(value) for value in watched]
    reference, expected = _reference(model, [name for name, _ in watched.values()], feeds)
    loosest = default_tolerance([value.dtype for value in watched], precision)

    def judged(name: str, node: onnx.NodeProto, ours: Any, theirs: Any) -> NodeError:
        allowed = tolerance if tolerance is not None else 0 if ours.dtype.kind in "biu" else loosest
        return NodeError(
            name, node.op_type, f"node {node.name or name}", relative_error(ours, np.asarray(theirs)), allowed
        )

    return Comparison([judged(*origin, *both) for origin, *both in zip(watched.values(), found, expected)], reference)
