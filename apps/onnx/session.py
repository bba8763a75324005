"""ONNX Runtime's `InferenceSession`, and the few other names with which programs usually set one up."""

from __future__ import annotations

import operator
import random
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import pumice as pu
from pumice import DeviceArray

from ..nn.importer.graph import leaves
from .feeds import FeedChecker, NodeArg, required_inputs
from .files import ModelSource, load_model, without_weights
from .graphs import require_precision
from .plans import CallPlan, PlanRecorder, Segment
from .reader import initializers
from .survey import require_supported

_KEPT_PLANS = 32


class GraphOptimizationLevel(Enum):
    """Values for ONNX Runtime's option of that name."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class NodeOrder(Enum):
    """Values for ONNX Runtime's option `execution_mode`."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


ExecutionMode = NodeOrder  # as ONNX Runtime calls it


class SessionOptions:
    """Takes any of ONNX Runtime's options. They are about its threads, logs and optimiser, and have no effect here."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect either."""


class RunOptions:
    """Like `SessionOptions`, for one call."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about it."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """The one provider that there is. A session runs on Vulkan whichever providers it is asked for."""
    return ["VulkanExecutionProvider"]


def get_device() -> str:
    """As ONNX Runtime answers when it can use a GPU."""
    return "GPU"


def set_default_logger_severity(severity: int) -> None:
    """Has no effect, since a session logs nothing."""


def disable_telemetry_events() -> None:
    """Has no effect, since Pumice reports nothing to anyone."""


class InferenceSession:
    """Runs an ONNX model on a Vulkan device. The first call compiles it, with tiles chosen for that call's sizes.

    The model is a path, its bytes or a ModelProto. `precision="fp16"` lets products round their operands to f16.
    With a `seed`, the calls draw the same random numbers as those of any other session with that seed.
    `sess_options`, `providers` and `provider_options` are there so that code for ONNX Runtime runs, and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        device: pu.Device | int | str | None = None,
        precision: str | None = None,
        seed: int | None = None,
    ) -> None:
        require_precision(precision)
        model, self._precision = load_model(path_or_bytes), precision
        require_supported(model)
        self._constants, self._model = initializers(model.graph), without_weights(model)
        graph = self._model.graph
        self._feeds = FeedChecker(graph)
        self._output_names = tuple(each.name for each in graph.output)
        self.device = pu.get_device(device)
        self._plans: list[tuple[tuple[str, ...], CallPlan]] = []  # with the outputs that each gives, the latest first
        self._seeds = random.SystemRandom() if seed is None else random.Random(operator.index(seed))
        self._recording = threading.Lock()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a call must feed."""
        return [*map(NodeArg.of, required_inputs(self._model.graph))]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(NodeArg.of, self._model.graph.output)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a call may feed, in place of the model's own values."""
        return [NodeArg.of(each) for each in self._model.graph.input if each.name in self._constants]

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Has no effect, like the constructor's arguments of these names."""

    def get_modelmeta(self) -> ModelMetadata:
        model, graph = self._model, self._model.graph
        custom = {entry.key: entry.value for entry in model.metadata_props}
        return ModelMetadata(
            model.producer_name,
            graph.name,
            graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            custom,
        )

    @property
    def parts(self) -> list[pu.Compiled]:
        """The compiled pipelines of the latest call, in order. There are several only if a size depends on data."""
        return [step.compiled for _, plan in self._plans[:1] for step in plan.steps if isinstance(step, Segment)]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all for None, as NumPy arrays. If a feed is a device array, they are device arrays."""
        names, feeds = self._checked_names(output_names), self._feeds.checked(input_feed)
        seed = self._seeds.getrandbits(63)
        stays_on_device = DeviceArray in map(type, leaves(feeds))
        tried = self._plans
        if (results := self._replayed(tried, names, feeds, seed, stays_on_device)) is not None:
            return results
        with self._recording:
            newer = [each for each in self._plans if not any(each is old for old in tried)]  # by another thread
            if (results := self._replayed(newer, names, feeds, seed, stays_on_device)) is not None:
                return results
            recorder = PlanRecorder(self._model, self._constants, feeds, self.device, self._precision, seed)
            recorder.record(names)
            self._plans = [(names, recorder.plan), *self._plans[: _KEPT_PLANS - 1]]
        return recorder.plan.results(recorder.state, stays_on_device)

    def _replayed(
        self, plans: Sequence[Any], names: tuple[str, ...], feeds: Mapping[str, Any], seed: int, stays_on_device: bool
    ) -> list[Any] | None:
        for entry in plans:
            plan: CallPlan = entry[1]
            if entry[0] == names and (state := plan.finished(feeds, self.device, seed)):
                if entry is not self._plans[0]:
                    self._plans = [entry, *[each for each in self._plans if each is not entry]]
                return plan.results(state, stays_on_device)
        return None

    def _checked_names(self, given: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(given, str):
            raise pu.ArgumentError(f"output_names is a string. Give a list, as in [{given!r}], or None for all.")
        if unknown := [name for name in given or () if name not in self._output_names]:
            raise pu.ArgumentError(f"The model has no output {unknown[0]!r}. It has {list(self._output_names)}.")
        return tuple(given or self._output_names)
