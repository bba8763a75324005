"""The back end behind `torch.compile(model, backend="pumice")`.

Dynamo passes weights as arguments. Here they become constants, so that they are folded, packed and uploaded once,
and the graph is compiled again if they change.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pumice as pu
import torch
from torch.export import Dim

from .assembly import Options, assembled, chosen_device
from .importer.graph import Symbolic, plain
from .importer.load import exported_program, pure_graph
from .importer.rewrites import rewrite
from .importer.tensors import to_numpy
from .model import CompiledModel

_OPTIONS = ("precision", "fallback", "storage", "device", "freeze")
_KEPT_VARIANTS = 64  # one graph may serve every layer of a model, each with its own weights
_SAMPLES = 16


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `nn.compile`, and `freeze=False`, which sends the weights with every call.

    Every `mode` gives the same program.
    """
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise pu.ArgumentError(f"There is no option '{unknown[0]}'. The options are {', '.join(_OPTIONS)}.")
    return _DynamoGraph(module, **(options or {}))


class _Weight:
    """Remembers enough of a tensor to notice that it changed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        # Writes through `.data` leave the version alone, so a few elements are watched too.
        self._elements = to_numpy(tensor) if tensor.is_cpu else None
        self._step = tensor.numel() // _SAMPLES + 1
        self._seen = self._state()

    def _state(self) -> tuple[Any, ...]:
        sample = None if self._elements is None else self._elements.flat[:: self._step].tobytes()
        return self.tensor.data_ptr(), None if self.tensor.is_inference() else self.tensor._version, sample

    def is_unchanged(self) -> bool:
        return self._state() == self._seen


@dataclass
class _Variant:
    weights: dict[int, _Weight]
    floats: dict[int, float]  # those that it takes as constants
    model: CompiledModel

    def is_for(self, arguments: Sequence[Any]) -> bool:
        return all(arguments[position] is weight.tensor for position, weight in self.weights.items())

    def changed_floats(self, arguments: Sequence[Any]) -> set[int]:
        return {position for position, value in self.floats.items() if arguments[position].item().hex() != value.hex()}


class _NoBackward(torch.autograd.Function):
    """Stands between the inputs and a result, so that a gradient fails loudly and isn't just missing."""

    @staticmethod
    def forward(context: Any, result: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise pu.UnsupportedError("The pumice back end is for inference only. Train with another one.")


class _DynamoGraph:
    def __init__(self, module: torch.fx.GraphModule, device: Any = None, freeze: bool = True, **options: Any) -> None:
        self._module, self._freeze = module, freeze
        self._options, self._device = Options(**options), chosen_device(device)
        placeholders = module.graph.find_nodes(op="placeholder")
        self._traced = [node.meta.get("example_value") for node in placeholders]
        # Dynamo also passes each dynamic size as an argument, but export must see that it is a tensor's.
        axes = {
            plain(extent): (position, axis)
            for position, example in enumerate(self._traced)
            for axis, extent in enumerate(getattr(example, "shape", ()))
        }
        numbers = {p: plain(each) for p, each in enumerate(self._traced) if isinstance(each, torch.SymInt)}
        self._size_arguments = {position: axes[number] for position, number in numbers.items() if number in axes}
        self._passed = [position for position in range(len(self._traced)) if position not in self._size_arguments]
        self._floats = {p for p, position in enumerate(self._passed) if _is_wrapped_float(placeholders[position])}
        self._varying: set[int] = set()
        self._variants: deque[_Variant] = deque(maxlen=_KEPT_VARIANTS)

    def __call__(self, *given: Any) -> Any:
        arguments = [given[position] for position in self._passed]
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        trained = [each for each in tensors if each.requires_grad] if torch.is_grad_enabled() else []
        home = next((each.device for each in tensors if not each.is_cpu), "cpu")

        def delivered(result: Any) -> Any:
            if not isinstance(result, torch.Tensor) or any(result is each for each in tensors):
                return result
            moved = result.to(home)
            return _NoBackward.apply([moved], *trained) if trained and moved.is_floating_point() else moved  # type: ignore[no-untyped-call]

        return tuple(map(delivered, self._model_for(arguments).call_flat(arguments)))

    def _model_for(self, arguments: list[Any]) -> CompiledModel:
        for variant in [each for each in self._variants if each.is_for(arguments)]:
            if not all(weight.is_unchanged() for weight in variant.weights.values()):
                self._variants.remove(variant)
            elif changed := variant.changed_floats(arguments):
                self._varying |= changed
            elif variant.model.accepts(arguments):
                return variant.model
        try:
            self._variants.append(self._compile(arguments, self._floats - self._varying))
        except pu.UnsupportedError:  # many operators take only a constant
            if not self._varying:
                raise
            self._variants.append(self._compile(arguments, self._floats))
        return self._variants[-1].model

    def _compile(self, arguments: list[Any], fixed: set[int]) -> _Variant:
        floats = {p: arguments[p].item() for p in fixed}

        def forward(*passed: Any) -> Any:
            at = dict(zip(self._passed, passed)) | {self._passed[p]: np.float64(each) for p, each in floats.items()}
            at |= {position: at[tensor].shape[axis] for position, (tensor, axis) in self._size_arguments.items()}
            return self._module(*[at[position] for position in range(len(at))])

        dynamic_shapes = [_dynamic_axes(self._traced[position]) for position in self._passed]
        examples = [each.detach() if isinstance(each, torch.Tensor) else each for each in arguments]
        exported = exported_program(forward, examples, dynamic_shapes if any(dynamic_shapes) else None)
        frozen = {
            p: each for p, each in enumerate(arguments) if self._freeze and _is_weight(each) and not dynamic_shapes[p]
        }
        graph = pure_graph(exported, frozen)
        rewrite(graph)
        weights = {p: _Weight(tensor) for p, tensor in frozen.items() if graph.inputs[p].constant is not None}
        return _Variant(weights, floats, assembled(exported, graph, "model", self._options, self._device))


def _is_wrapped_float(node: torch.fx.Node) -> bool:
    """Dynamo passes a Python float that may change as a tensor. With `dynamic=True`, even a norm's `eps` is one."""
    is_double = getattr(node.meta.get("example_value"), "dtype", None) is torch.float64
    return is_double and bool(node.users) and all(user.target == "item" for user in node.users)


def _is_weight(argument: Any) -> bool:
    return isinstance(argument, torch.nn.Parameter) or bool(getattr(argument, "_dynamo_static_input_type", None))


def _dynamic_axes(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return {axis: Dim.AUTO for axis, n in enumerate(example.shape) if isinstance(plain(n), Symbolic)} or None
    return Dim.AUTO if isinstance(example, torch.SymInt) else None
