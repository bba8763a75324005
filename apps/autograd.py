"""Pipelines as differentiable PyTorch functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pumice as pu
import torch

__all__ = ["function"]


def function(
    outputs: pu.Pipeline | pu.Func | Sequence[pu.Func],
    *,
    schedule: pu.Schedule | None = None,
    device: pu.Device | None = None,
) -> type[torch.autograd.Function]:
    """A `torch.autograd.Function` that runs a pipeline, and whose backward pass is its `pu.grad`.

    `apply` takes a tensor for each Input, and a number or a tensor of rank 0 for each Param. `schedule` is for the
    forward pass. The backward pass is compiled on first use, and can itself be differentiated.
    """
    pipeline = outputs if isinstance(outputs, pu.Pipeline) else pu.Pipeline("function", None, outputs)
    _check(pipeline)
    compiled = pu.compile(pipeline, schedule=schedule, device=device)

    @cache
    def backward_function(wanted: tuple[bool, ...]) -> type[torch.autograd.Function]:
        return function(_gradients(pipeline, wanted), device=device)

    class PipelineFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
            ctx.save_for_backward(*tensors)
            ctx.numbers = {n: each for n, each in enumerate(arguments) if not isinstance(each, torch.Tensor)}
            values = [_array(each) if isinstance(each, torch.Tensor) else each for each in arguments]
            for n, declared in enumerate(pipeline.inputs[: len(values)]):
                if isinstance(declared, pu.Param) and isinstance(values[n], np.ndarray):
                    values[n] = values[n].item()
            results = compiled(*values)
            home = tensors[0].device if tensors else "cpu"
            if isinstance(results, tuple):
                return tuple(_tensor(each).to(home) for each in results)
            return _tensor(results).to(home)

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            wanted, saved = tuple(ctx.needs_input_grad), iter(ctx.saved_tensors)
            arguments = [ctx.numbers[n] if n in ctx.numbers else next(saved) for n in range(len(wanted))]
            types = [dtype for output in pipeline.outputs for dtype in output.value_types]
            given = [each for each, dtype in zip(cotangents, types) if _is_differentiable(dtype)]
            found = iter(backward_function(wanted).apply(*arguments, *given))  # type: ignore[no-untyped-call]
            return tuple(next(found).to(each).reshape(each.shape) if w else None for w, each in zip(wanted, arguments))

    return PipelineFunction


def _check(pipeline: pu.Pipeline) -> None:
    shown = {str(size) for each in pipeline.inputs if isinstance(each, pu.Input) for size in each.shape}
    if missing := sorted(set(pipeline.sizes) - shown - pipeline.layout_sizes):
        raise pu.UnsupportedError(
            f"No input of {pipeline.name} has an axis of the size {missing[0]}, and a torch.autograd.Function takes no "
            "keyword arguments. Make it a pu.Param."
        )
    for source in pipeline.sources:
        if isinstance(source, pu.Func) and source.in_place is not None:
            raise pu.UnsupportedError(f"{source.name} overwrites {source.in_place.name}. Update a copy of it instead.")


def _is_differentiable(dtype: pu.DType) -> bool:
    return dtype.is_float or dtype is pu.c64


def _gradients(pipeline: pu.Pipeline, wanted: tuple[bool, ...]) -> pu.Pipeline:
    """From the pipeline's arguments, and then a cotangent for each float result, to the gradients that are wanted."""
    inputs, outputs = pipeline.inputs, []
    cotangents: list[pu.Input] = []
    for output in pipeline.outputs:
        point, shape = tuple(pu.Var(f"d{axis}") for axis in range(output.ndim)), output.shape if output.ndim else ()
        for position, dtype in enumerate(output.value_types):
            if _is_differentiable(dtype):
                part = pu.Func(output.name, shape)
                part[point] = output[point][position] if output.value_types[1:] else output[point]
                outputs.append(part)
                cotangents.append(pu.Input(f"cotangent{len(inputs) + len(cotangents)}", dtype, shape))
    gradients = pu.grad(outputs, [each for each, is_wanted in zip(inputs, wanted) if is_wanted], cotangents)
    return pu.Pipeline(f"{pipeline.name}_backward", [*inputs, *cotangents], gradients)


def _array(tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:  # NumPy has no such type of its own, so PyTorch won't convert it.
        return tensor.detach().view(torch.int16).numpy(force=True).view(pu.bf16.numpy)
    return tensor.numpy(force=True)


def _tensor(result: Any) -> torch.Tensor:
    array = np.asarray(result)
    if array.dtype == pu.bf16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
