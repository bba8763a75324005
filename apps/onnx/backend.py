"""ONNX's own interface for runtimes. As is usual, the module can stand in for its class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import pumice as pu
from onnx.backend import base

from .files import all_nodes, load_model, node_label
from .session import InferenceSession
from .survey import require_supported
from .table import NEWEST_OPSET

__all__ = ["VulkanBackend", "VulkanBackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def _require_repeatable(model: onnx.ModelProto, seed: int | None) -> None:
    """This interface is for comparing runtimes, and results that change with each run can't be compared."""
    nodes = [node for body in (model.graph, *model.functions) for node in all_nodes(body.node)]
    if seed is None and (drawing := [node_label(node) for node in nodes if node.op_type in _RANDOM]):
        raise pu.UnsupportedError(
            f"The node {drawing[0]} draws random numbers, so no result can be expected of the model. "
            "Give seed= to make its runs repeatable, or use an InferenceSession."
        )


class VulkanBackendRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array. The outputs can be indexed by name too."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [each.name for each in self.session.get_inputs()]
            if len(listed) > len(names):
                raise pu.ArgumentError(f"There are {len(listed)} inputs, but the model takes {names}.")
            inputs = dict(zip(names, listed))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        results: tuple[Any, ...] = outputs(*self.session.run(None, inputs))
        return results


class VulkanBackend(base.Backend):
    """ONNX knows only the devices "CPU" and "CUDA". Here "CPU" says where the arrays are, and Vulkan does the work."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether Pumice has all of the model's operators, attributes and types, and any seed that it needs."""
        try:
            _require_repeatable(load_model(model), kwargs.get("seed"))
            require_supported(load_model(model))
        except pu.UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> VulkanBackendRep:
        """The keywords `precision` and `seed` are the session's, and a model that draws random numbers needs a seed.

        The variable PUMICE_DEVICE chooses the Vulkan device.
        """
        if not cls.supports_device(device):
            raise pu.UnsupportedError(f'The device is {device!r}. Give "CPU", which is where the arrays are.')
        session = InferenceSession(model, precision=kwargs.get("precision"), seed=kwargs.get("seed"))
        _require_repeatable(load_model(model), kwargs.get("seed"))
        return VulkanBackendRep(session)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, in the opset `opset_version` or else in the newest."""
        names = [name for name in node.input if name]
        feeds = {
            name: np.asarray(each)
            for name, each in (inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs))
        }
        declared = [
            [onnx.helper.make_empty_tensor_value_info(name) for name in each if name] for each in (feeds, node.output)
        ]
        graph = onnx.helper.make_graph([node], node.op_type, declared[0], declared[1])
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(feeds)


is_compatible, prepare, supports_device = (
    VulkanBackend.is_compatible,
    VulkanBackend.prepare,
    VulkanBackend.supports_device,
)
run_model, run_node = VulkanBackend.run_model, VulkanBackend.run_node
