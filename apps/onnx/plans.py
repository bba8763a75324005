"""Plans: what one reading of a model leaves behind, to run every later call for which its guards hold.

The first call runs while the model is being read. Where a node needs the elements of a tensor, as `Reshape` needs its
shape, the operations that give it become a segment, which is compiled and run on the spot. The elements are then bound
to new symbols, and reading goes on. So a model in which no size depends on data is one segment.

    n = ReduceSum(durations); y = Range(0, n)    becomes    segment: n     binding: size_0 = n     segment: y
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
import pumice as pu
import sympy  # type: ignore[import-untyped]
from numpy.typing import NDArray
from pumice import DeviceArray
from pumice.toolkit import without_cycle_collection

from ..nn.importer.graph import ModelGraph, TensorValue, map_leaves, values_in
from ..nn.importer.rewrites import rewrite
from ..nn.importer.symbols import holds
from ..nn.importer.translate import Part
from ..nn.step_limits import StepLimits
from .builder import GraphBuilder, identifier
from .feeds import InputMaker, bound_inputs
from .graphs import estimates, graph_of, translated
from .reader import GraphReader

# An integer on the device, and the messages of some checks. If positive, it is the number of the first that failed.
CheckFlag: TypeAlias = tuple[Any, Sequence[str]]
_REMEMBERED_SIZES = 1024


@dataclass
class CallState:
    """What one call has so far."""

    device: pu.Device
    values: dict[TensorValue, Any] = field(default_factory=dict)
    sizes: dict[Any, int] = field(default_factory=dict)
    flags: list[CheckFlag] = field(default_factory=list)

    def on_host(self, value: TensorValue) -> NDArray[Any]:
        raise_failures(self.flags)
        self.flags.clear()
        return np.asarray(self.values[value])


def raise_failures(flags: Sequence[CheckFlag]) -> None:
    for flag, messages in flags:
        if (number := int(np.asarray(flag))) > 0:
            raise pu.CheckError(messages[min(number, len(messages)) - 1])


def _with_one_flag(part: Part) -> tuple[pu.Pipeline, list[list[str]]]:
    """The pipeline with its checks' flags joined, since each result costs a download, and each flag's messages."""
    if len(part.checks) < 2 or part.loop_flags:
        return part.pipeline, [[message] for message in part.checks]
    results, flags = part.pipeline.outputs[: len(part.outputs)], part.pipeline.outputs[len(part.outputs) :]
    number: Any = 0
    for position, flag in reversed(list(enumerate(flags, 1))):
        number = pu.select(flag[()] > 0, position, number)
    first = pu.Func("first_failure")
    first[()] = number
    return pu.Pipeline(part.pipeline.name, part.pipeline.inputs, [*results, first]), [part.checks]


class Conditions:
    """A step that tests guards."""

    def __init__(self, guards: Sequence[Any]) -> None:
        self._guards, self._verdicts = guards, dict[tuple[int, ...], bool]()

    def __call__(self, state: CallState) -> bool:
        key = tuple(state.sizes.values())
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) >= _REMEMBERED_SIZES:
                self._verdicts.clear()
            verdict = self._verdicts[key] = all(holds(guard, state.sizes) for guard in self._guards)
        return verdict


@dataclass(frozen=True)
class ElementBinding:
    """A step that reads a tensor back. Its elements bind the pattern's symbols, and must equal its numbers."""

    value: TensorValue
    pattern: NDArray[Any]

    def __call__(self, state: CallState) -> bool:
        actual = state.on_host(self.value)
        if self.pattern.dtype != object or actual.shape != self.pattern.shape:
            return np.array_equal(actual, self.pattern, equal_nan=True)
        for wanted, found in zip(self.pattern.flat, actual.ravel().tolist()):
            if isinstance(wanted, sympy.Symbol):
                state.sizes[wanted] = found
            elif wanted != found:
                return False
        return True


class Segment:
    """A step that runs a pipeline. Its results stay on the device unless it is the last."""

    def __init__(
        self, part: Part, outputs: Sequence[TensorValue], device: pu.Device, sizes: Mapping[str, int], is_last: bool
    ) -> None:
        """`sizes` are those to choose tiles for."""
        pipeline, self._checks = _with_one_flag(part)
        self.compiled = pu.compile(pipeline, device=device, estimates=sizes)
        self._inputs, self._outputs = part.inputs, outputs
        self._is_last, self._limits = is_last, StepLimits(part.loop_flags) if part.loop_flags else None
        self._size_names = {size.name for size in self.compiled.program.sizes if size.source is None}

    def _results(self, *arrays: Any, **sizes: int) -> Sequence[Any]:
        results = self.compiled(*arrays, **sizes)
        return results if isinstance(results, tuple) else [results]

    def __call__(self, state: CallState) -> bool:
        arrays = [state.values[value] for value in self._inputs]
        if arrays and not self._is_last and DeviceArray not in map(type, arrays):
            arrays[0] = state.device.array(arrays[0])
        sizes = {symbol.name: size for symbol, size in state.sizes.items() if symbol.name in self._size_names}
        results = self._limits.run(self._results, *arrays, **sizes) if self._limits else self._results(*arrays, **sizes)
        state.values.update(zip(self._outputs, results))
        state.flags += zip(results[len(self._outputs) :], self._checks)
        return True


@dataclass
class CallPlan:
    inputs: dict[str, Any]
    seed: TensorValue | None  # None once it is known that no step draws random numbers
    # Each step gives False if the plan doesn't apply.
    steps: list[Callable[[CallState], bool]] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)

    def started(self, feeds: Mapping[str, Any], device: pu.Device, seed: int) -> CallState | None:
        state = CallState(device)
        if feeds.keys() != self.inputs.keys():
            return None
        if self.seed:
            state.values[self.seed] = np.array(seed, np.int64)
        fits = all(bound_inputs(wanted, feeds[name], state.values, state.sizes) for name, wanted in self.inputs.items())
        return state if fits else None

    def finished(self, feeds: Mapping[str, Any], device: pu.Device, seed: int) -> CallState | None:
        """None if the plan isn't valid for this call."""
        state = self.started(feeds, device, seed)
        return state if state and all(step(state) for step in self.steps) else None

    def results(self, state: CallState, stays_on_device: bool) -> list[Any]:
        def result(value: TensorValue | None) -> Any:
            if value is None or not stays_on_device:
                return value and state.on_host(value)
            found = state.values[value]
            array = found if isinstance(found, DeviceArray) else state.device.array(found)
            return array.checked(partial(raise_failures, state.flags)) if state.flags else array

        return list(map_leaves(result, self.outputs))


class PlanRecorder:
    """Reads a model for one call, which it runs as it goes. It is its builder's oracle."""

    def __init__(
        self,
        model: onnx.ModelProto,
        constants: Mapping[str, Any],
        feeds: Mapping[str, Any],
        device: pu.Device,
        precision: str | None,
        seed: int,
        keeps_every_value: bool = False,
    ) -> None:
        """With `keeps_every_value`, each operation that survives the rewrites leaves its result in `state`."""
        self._graph, self._precision, self._keeps_every_value = GraphBuilder(self), precision, keeps_every_value
        self._name, self._tested = identifier(model.graph.name or "model"), set[Any]()
        types, maker = {each.name: each.type for each in model.graph.input}, InputMaker(self._graph.facts, list(feeds))
        inputs = {name: maker.value(name, types[name], given) for name, given in feeds.items()}
        self.plan, self.reader = (
            CallPlan(inputs, self._graph.seed),
            GraphReader(model, self._graph, {**constants, **inputs}),
        )
        state = self.plan.started(feeds, device, seed)
        assert state is not None
        self.state = state

    @without_cycle_collection()
    def record(self, output_names: Sequence[str]) -> None:
        outputs = self.reader.read_outputs(output_names)
        # Each output gets an array of its own, even if it is an input, or an earlier segment has it already.
        self.plan.outputs = map_leaves(
            lambda value: value and TensorValue(value.name, value.dtype, value.shape), outputs
        )
        graph = graph_of(self._graph.operations, values_in(outputs), self.state.values)
        if graph.outputs:
            self._add_segment(graph, values_in(self.plan.outputs), is_last=True)
        self._add_conditions()
        if not next(self._graph.streams):
            self.plan.seed = None

    def elements(self, value: TensorValue) -> NDArray[Any]:
        if value not in self.state.values:
            graph = graph_of(self._graph.operations, [value], self.state.values)
            graph.outputs += [each for each in self._needed_later(graph) if each is not value]
            self._add_segment(graph, list(graph.outputs), is_last=False)
        return self.state.on_host(value)

    def bind(self, value: TensorValue, pattern: NDArray[Any]) -> None:
        self._add(ElementBinding(value, pattern.copy()))

    def _needed_later(self, graph: ModelGraph) -> list[TensorValue]:
        """What the graph computes that a later segment will want. One that is missed here is only computed again."""
        made = [value for operation in graph.operations if operation.inputs for value in operation.outputs]
        live = [*self.reader.live_values()]
        rest = graph_of(self._graph.operations, live, {*made, *self.state.values})
        wanted = {*live, *rest.inputs}
        return [value for value in made if value in wanted]

    def _add(self, step: Callable[[CallState], bool]) -> None:
        self.plan.steps.append(step)
        if not step(self.state):
            raise pu.UnsupportedError("A size that the model computes doesn't fit in 32 bits. Give smaller inputs.")

    def _add_conditions(self) -> None:
        if guards := [each for each in dict.fromkeys(self._graph.facts.required) if each not in self._tested]:
            self._tested.update(guards)
            self._add(Conditions(guards))

    def _add_segment(self, graph: ModelGraph, outputs: list[TensorValue], is_last: bool) -> None:
        facts, device = self._graph.facts, self.state.device
        rewrite(graph, precision=self._precision)
        if self._keeps_every_value:
            read = {*graph.roots, *[value for operation in graph.operations for value in operation.inputs]}
            others = [value for operation in graph.operations for value in operation.outputs if value in read]
            graph.outputs, outputs = graph.outputs + others, outputs + others
        count = sum(isinstance(step, Segment) for step in self.plan.steps)
        part = translated(
            graph, facts, f"{self._name}_{count}" if count else self._name, self._precision, device.target, None
        )
        self._add_conditions()
        self._add(Segment(part, outputs, device, estimates(part.pipeline, facts), is_last))
