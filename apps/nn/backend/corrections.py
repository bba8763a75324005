"""Runs Dynamo's graph for AOTAutograd to trace, and steers around the places where tracing differs from eager."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, statically_known_true, sym_eq
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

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
        with nullcontext() if isinstance(n.target, torch._ops.HigherOrderOperator) else _KeepingStrides():  # type: ignore[no-untyped-call]
            return super().run_node(n)


class _KeepingStrides(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Traces `t.op_()` as `t.copy_(t.clone().op_())`.

    A write never changes a tensor's strides, but tracing gives `t` those of the pure operator's result. After
    `t.tril_()` a transposed `t` would be contiguous, and a later `reshape` would copy where eager's makes a view.
    The pure form of `copy_` does keep the strides.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _written_argument(func)
        written = None if name is None else kwargs[name] if name in kwargs else args[0]
        if not isinstance(written, FunctionalTensor):
            return _with_eager_layout(func, args, func(*args, **kwargs))
        scratch = written.clone()
        result = func(*args, **kwargs | {name: scratch}) if name in kwargs else func(scratch, *args[1:], **kwargs)
        is_resized = not statically_known_true(sym_eq(tuple(result.shape), tuple(written.shape)))
        return func(*args, **kwargs) if is_resized else written.copy_(result)


def _with_eager_layout(operator: Any, args: Any, results: Any) -> Any:
    """A few operators' kernels for the CPU lay their result out otherwise than their fake versions say."""
    name = operator._opname if operator.namespace == "aten" else ""
    if name not in _KEEP_MEMORY_FORMAT + _ALWAYS_CONTIGUOUS or not args[0].is_cpu or args[0].is_contiguous():
        return results
    layout = suggest_memory_format(args[0]) if name in _KEEP_MEMORY_FORMAT else torch.contiguous_format
    if isinstance(results, torch.Tensor):
        return results.contiguous(memory_format=layout)
    return results[0].contiguous(memory_format=layout), *results[1:]


@cache
def _written_argument(operator: Any) -> str | None:
    """The name of the one tensor that an ATen operator overwrites and returns, as `add_` and `add(out=)` do."""
    if (
        operator.namespace != "aten"
        or operator is torch.ops.aten.copy_.default
        or torch.Tag.inplace_view in operator.tags
    ):
        return None
    schema = operator._schema
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if len(written) != 1 or len(schema.returns) != 1 or not schema.returns[0].alias_info:
        return None
    name: str = written[0].name
    return name if written[0].kwarg_only or name == schema.arguments[0].name else None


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
