"""The back end behind `torch.compile(model, backend="pumice")`.

Dynamo hands over a graph of PyTorch calls, which may write to its arguments and return views of anything. A pipeline
is a pure function of dense arrays. These modules bridge the gap, from the outside in:

captured     the function that Dynamo calls
gradients    results require gradients where eager's do, and a backward pass through them raises
storages     arguments whose memory overlaps are traced as views of one flat tensor
corrections  steers around the few places where tracing differs from eager
tracing      AOTAutograd resolves mutation, autocast and tensor subclasses, and gives a pure graph of ATen operators
partition    views and writes stay in PyTorch, so that results alias and are laid out as eager's; the rest is compiled
layouts      gives results their strides
composites   puts together again the operators that AOTAutograd took apart, so that they get their fused kernels
fused        spells out the fused operators that `torch.nn`'s layers call, such as the transformer's fast path
variants     compiles the pure graph for each set of weights and sizes
weights      notices that a weight has changed
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .captured import CapturedGraph
from .settings import BackendSettings

__all__ = ["compile_graph"]


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `nn.compile`, and `freeze` and `assume_frozen`. Every `mode` gives the same program."""
    return CapturedGraph(module, example_inputs, BackendSettings.parse(options or {}))
