"""The function that Dynamo calls in place of a graph that it has captured."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import pumice as pu
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._guards import detect_fake_mode

from .corrections import interpret, remove_idle_dropouts
from .gradients import GradientBarrier, history_of, refuse_tangents
from .settings import BackendSettings
from .storages import FlatStorages, needing_their_storage
from .tracing import Trace, as_dynamo_saw, role_of, trace
from .variants import ArgumentRole

_KEPT_TRACES = 32


class CapturedGraph:
    """Most calls run one trace, which assumes that no argument can be reached through another.

    Dynamo doesn't guard that, so each call checks it, and a call that breaks it gets a trace of its own.
    """

    def __init__(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: BackendSettings) -> None:
        self._module, self._settings = module, settings
        # Dynamo passes most weights as arguments. The few that it leaves in the module are appended to those.
        self._held = dict(module.named_parameters()) | dict(module.named_buffers())
        placeholders = module.graph.find_nodes(op="placeholder")
        self._roles = [role_of(node, example) for node, example in zip(placeholders, example_inputs)]
        self._roles += [ArgumentRole.PARAMETER] * len(self._held)
        examples = as_dynamo_saw([*example_inputs, *self._held.values()])
        histories = [history_of(example) for example in examples]
        # Dynamo has run the graph on fake tensors with autograd on, so its examples show what eager would give.
        inputs, outputs = _examples(placeholders), _examples(module.graph.output_node().args[0])
        had_dropout = remove_idle_dropouts(module)
        try:
            self._general = trace(self._interpret, examples, self._roles, settings)
        except RuntimeError as problem:
            if type(problem) is not RuntimeError:  # Dynamo answers some subclasses by breaking the graph.
                raise
            raise pu.UnsupportedError(f"PyTorch can't trace the function for a back end. {problem}") from problem
        if had_dropout and torch.is_grad_enabled():  # Dynamo took each for a copy, so its run must be repeated
            with torch.enable_grad(), detect_fake_mode(examples), enable_python_dispatcher():  # type: ignore[union-attr]
                inputs, outputs = examples, self._interpret(*examples)
        self._barrier = GradientBarrier(histories, inputs, outputs)
        self._special: dict[Hashable, Trace] = {}

    def __call__(self, *given: Any) -> Sequence[Any]:
        arguments = [*given, *self._held.values()]
        refuse_tangents(arguments)
        if groups := needing_their_storage(arguments, self._general.written, self._general.addressed):
            results = self._call_on_storages(FlatStorages(arguments, self._roles, groups), arguments)
        else:
            results = self._general.run(*arguments)
        return self._barrier.attach(arguments, results)

    def _call_on_storages(self, storages: FlatStorages, arguments: list[Any]) -> Any:
        flat = storages.flatten(arguments)
        with compile_lock:
            if storages.key not in self._special:
                if len(self._special) == _KEPT_TRACES:
                    del self._special[next(iter(self._special))]
                self._special[storages.key] = self._trace_on_storages(storages, flat)
            special = self._special[storages.key]
        return special.run(*flat)

    def _trace_on_storages(self, storages: FlatStorages, flat: list[torch.Tensor]) -> Trace:
        def function(*fakes: torch.Tensor) -> Any:
            return self._interpret(*storages.unflatten(fakes))

        try:
            return trace(function, as_dynamo_saw(flat), storages.roles, self._settings)
        except RuntimeError as problem:  # as for a write through `as_strided` of such an argument
            raise pu.UnsupportedError(
                "Arguments overlap, or the memory around one is read, and PyTorch can't trace the function for "
                f"that. Pass clones. {problem}"
            ) from problem

    def _interpret(self, *arguments: Any) -> Any:
        count = len(arguments) - len(self._held)
        return interpret(self._module, dict(zip(self._held, arguments[count:])), arguments[:count])


def _examples(nodes: Any) -> list[Any]:
    return [node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node for node in nodes]
