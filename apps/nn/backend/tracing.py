"""Has AOTAutograd turn a function into a pure graph of ATen operators on plain tensors, and compiles that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from .gradients import refuse_backward
from .partition import addressed_inputs, partitioned, written_inputs
from .settings import BackendSettings
from .storages import plain_tensors
from .variants import ArgumentRole


@dataclass(frozen=True)
class Trace:
    run: Callable[..., Any]
    written: frozenset[int]  # the positions of the arguments whose elements it changes
    addressed: frozenset[int]  # of those whose memory it reads by address, as `as_strided` does


def role_of(placeholder: torch.fx.Node, example: Any) -> ArgumentRole:
    if isinstance(example, torch.nn.Parameter):
        return ArgumentRole.PARAMETER
    if getattr(example, "_dynamo_static_input_type", None):
        return ArgumentRole.BUFFER
    # Dynamo wraps a Python float that may change in a tensor. With `dynamic=True`, even a norm's `eps` is one.
    is_double = isinstance(example, torch.Tensor) and example.dtype is torch.float64 and example.ndim == 0
    return (
        ArgumentRole.FLOAT
        if is_double and all(user.target == "item" for user in placeholder.users)
        else ArgumentRole.DATA
    )


def as_dynamo_saw(arguments: Sequence[Any]) -> list[Any]:
    """Fake tensors with the symbolic sizes that Dynamo gave these arguments, or with fixed ones if it isn't tracing."""
    context = TracingContext.try_get()
    mode = detect_fake_mode() or FakeTensorMode(shape_env=ShapeEnv())

    def fake(tensor: torch.Tensor) -> Any:
        if context is None or tensor not in context.tensor_to_context:
            return mode.from_tensor(tensor, static_shapes=True)
        symbols = context.tensor_to_context[tensor]
        return mode.from_tensor(tensor, symbolic_context=symbols, source=symbols.tensor_source, trace=False)

    return [fake(each) if isinstance(each, torch.Tensor) else each for each in arguments]


def trace(
    function: Callable[..., Any], examples: Sequence[Any], roles: Sequence[ArgumentRole], settings: BackendSettings
) -> Trace:
    """Traces for inference, on arguments that share no memory and need no gradient, whatever the examples do."""
    fakes = [
        _unrelated(example) if isinstance(example, torch.Tensor) and role is not ArgumentRole.FLOAT else example
        for example, role in zip(examples, roles)
    ]
    # AOTAutograd replaces a subclass with the tensors inside it, so its inputs are told apart by their storage.
    origins = {_storage(tensor): position for position, fake in enumerate(fakes) for tensor in plain_tensors(fake)}
    written: set[int] = set()
    addressed: set[int] = set()

    def compile_pure(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        pairs = zip(module.graph.find_nodes(op="placeholder"), inputs)
        found = {node: origins.get(_storage(each)) for node, each in pairs if isinstance(each, torch.Tensor)}
        positions = {node: position for node, position in found.items() if position is not None}
        written.update(positions[node] for node in written_inputs(module.graph))
        addressed.update(positions[node] for node in addressed_inputs(module.graph))
        input_roles = {node: roles[position] for node, position in positions.items() if position not in written}
        return partitioned(module, input_roles, settings)

    run = aot_module_simplified(
        _ForInference(function),  # type: ignore[arg-type]
        fakes,
        fw_compiler=compile_pure,  # type: ignore[arg-type]
        bw_compiler=refuse_backward,  # type: ignore[arg-type]
        keep_inference_input_mutations=True,
    )
    return Trace(run, frozenset(written), frozenset(addressed))


class _ForInference(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        results = self.function(*arguments)
        return pytree.tree_map_only(torch.Tensor, lambda each: each.detach() if each.requires_grad else each, results)


def _unrelated(fake: Any) -> Any:
    """A fake tensor with the same layout, in a storage of its own and with no autograd history."""
    if is_traceable_wrapper_subclass(fake):
        return transform_subclass(fake, lambda _, inner: _unrelated(inner))  # type: ignore[no-untyped-call]
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
