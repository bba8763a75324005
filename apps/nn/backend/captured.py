"""The function that Dynamo calls in place of a graph that it has captured."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from .gradients import GradientBarrier
from .settings import BackendSettings
from .storages import FlatStorages, needing_their_storage
from .tracing import Trace, as_dynamo_saw, role_of, trace
from .variants import Role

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
        self._roles += [Role.PARAMETER] * len(self._held)
        examples = as_dynamo_saw([*example_inputs, *self._held.values()])
        self._barrier = GradientBarrier(module, examples)
        self._general = trace(self._interpret, examples, self._roles, settings)
        self._special: dict[Hashable, Trace] = {}

    def __call__(self, *given: Any) -> Sequence[Any]:
        arguments = [*given, *self._held.values()]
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
                self._special[storages.key] = trace(
                    lambda *fakes: self._interpret(*storages.unflatten(fakes)),
                    as_dynamo_saw(flat),
                    storages.roles,
                    self._settings,
                )
            special = self._special[storages.key]
        return special.run(*flat)

    def _interpret(self, *arguments: Any) -> Any:
        count = len(arguments) - len(self._held)
        held = {f"module.{name}": tensor for name, tensor in zip(self._held, arguments[count:])}
        return torch.func.functional_call(_Interpreted(self._module), held, arguments[:count], tie_weights=False)


class _Interpreted(torch.nn.Module):
    """Runs a graph node by node, so that whatever traces it learns each node's source line and symbols."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta():
            return _Interpreter(self.module).run(*arguments)


class _Interpreter(PropagateUnbackedSymInts):
    def fetch_args_kwargs_from_env(self, n: torch.fx.Node) -> tuple[Any, Any]:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        # When AOTAutograd turns a changing float into a tensor, it drops the `alpha` of `add(x, float, alpha=2)`.
        # Reading the float makes Dynamo compile for its value instead.
        if "alpha" in kwargs:
            args = tuple(float(each) if isinstance(each, torch.SymFloat) else each for each in args)
        return args, kwargs
