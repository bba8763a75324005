"""Runs Dynamo's graph for AOTAutograd to trace, and steers around the places where tracing differs from eager."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..importer.pytorch.exact_writes import ExactWrites
from ..sizes import axis_of

_DROPOUTS = (functional.dropout, torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default)
# These give a channels-last result for a channels-last operand, and a contiguous one for any other.
_KEEP_MEMORY_FORMAT = (
    "roll",
    "channel_shuffle",
    "max_unpool2d",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
)
_ALWAYS_CONTIGUOUS = ("log_sigmoid_forward",)

# AOTAutograd would spell `interpolate` as gathers, which are slower than its definition and at some scales pick other
# pixels than eager does. This operator carries the call through whole.
_library: Any = torch.library.Library("pumice", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "interpolate(Tensor input, SymInt[]? size, float[]? scale_factor, str mode, bool? align_corners, "
    "bool? recompute_scale_factor, bool antialias) -> Tensor"
)
torch.library.register_fake("pumice::interpolate", functional.interpolate, lib=_library)
WHOLE_INTERPOLATE = torch.ops.pumice.interpolate.default

# Older PyTorch can't trace the encoder layer's fast path with dynamic sizes, and would leave it to eager mode.
_ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default
if not _ENCODER_LAYER.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
    torch.library.register_fake(_ENCODER_LAYER, lambda src, *_, **__: src.new_empty(src.shape))


def remove_idle_dropouts(module: GraphModule) -> bool:
    """Dropout that is off returns its very input, but tracing makes it a copy. Returns whether there was any."""

    def is_idle(node: Node) -> bool:
        given: dict[str, Any] = dict(zip(("input", "p", "training"), node.args)) | node.kwargs
        return given.get("training", given.get("train")) is False or bool(given.get("p") == 0)

    idle = [node for node in module.graph.nodes if node.target in _DROPOUTS and is_idle(node)]
    for node in idle:
        node.replace_all_uses_with(node.kwargs.get("input") or node.args[0])
        module.graph.erase_node(node)
    return bool(idle)


def interpret(module: GraphModule, held: Mapping[str, torch.Tensor], arguments: Sequence[Any]) -> Any:
    """Runs the graph with `held` in place of the module's own parameters and buffers."""
    replacements = {f"module.{name}": tensor for name, tensor in held.items()}
    return torch.func.functional_call(_Interpreted(module), replacements, tuple(arguments))


class _Interpreted(torch.nn.Module):
    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta():  # so that each traced operator knows its source line
            return _CorrectingInterpreter(self.module).run(*arguments)


class _CorrectingInterpreter(PropagateUnbackedSymInts):
    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[Any, Any]:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        # When AOTAutograd turns a changing float into a tensor, it drops the `alpha` of `add(x, float, alpha=2)`.
        # Reading the float makes Dynamo compile for its value instead.
        if "alpha" in kwargs:
            args = tuple(float(each) if isinstance(each, torch.SymFloat) else each for each in args)
        return args, kwargs

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().call_function(_interpolate_whole if target is functional.interpolate else target, args, kwargs)

    def run_node(self, n: Node) -> Any:
        with nullcontext() if isinstance(n.target, torch._ops.HigherOrderOperator) else _CorrectingOperators():  # type: ignore[no-untyped-call]
            return super().run_node(n)


class _CorrectingOperators(ExactWrites):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.linalg_vector_norm.default and len(args) > 2 and args[2]:
            # PyTorch 2.11 traces a wrong shape if an axis of size 1 is named by a negative number.
            args = *args[:2], [axis_of(dim, args[0].ndim) for dim in args[2]], *args[3:]
        return _with_eager_layout(func, args, super().__torch_dispatch__(func, types, args, kwargs))


def _with_eager_layout(operator: Any, args: Any, results: Any) -> Any:
    """A few operators' kernels for the CPU lay their result out otherwise than their fake versions say."""
    name = operator._opname if operator.namespace == "aten" else ""
    if name not in _KEEP_MEMORY_FORMAT + _ALWAYS_CONTIGUOUS or not args[0].is_cpu or args[0].is_contiguous():
        return results
    layout = suggest_memory_format(args[0]) if name in _KEEP_MEMORY_FORMAT else torch.contiguous_format
    if isinstance(results, torch.Tensor):
        return results.contiguous(memory_format=layout)
    return results[0].contiguous(memory_format=layout), *results[1:]


def _interpolate_whole(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    def per_axis(numbers: Any) -> Any:
        return numbers if isinstance(numbers, Sequence | None) else [numbers] * (input.ndim - 2)

    settings = mode, align_corners, recompute_scale_factor, antialias
    is_autocast = not input.is_cpu and torch.is_autocast_enabled(input.device.type)
    # Our operator has no rules for autocast on a GPU, for subclasses or for `torch.func`.
    if is_autocast or is_traceable_wrapper_subclass(input) or torch._C._are_functorch_transforms_active():
        return functional.interpolate(input, size, scale_factor, *settings)
    scales = None if scale_factor is None else [float(each) for each in per_axis(scale_factor)]
    return WHOLE_INTERPOLATE(input, per_axis(size), scales, *settings)
