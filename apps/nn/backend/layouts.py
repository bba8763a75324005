"""Gives the device's dense results the strides that eager's have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node

Sizes = tuple[tuple[Any, int], ...]  # SymPy symbols with their values in one call


class SymbolTable:
    """Dynamo passes the value of every dynamic size and stride as an argument. This finds them."""

    def __init__(self, examples: Sequence[Any]) -> None:
        numbers = [(p, each.node.expr) for p, each in enumerate(examples) if isinstance(each, torch.SymInt)]
        self._positions = {expr: position for position, expr in numbers if expr.is_Symbol}

    def bind(self, arguments: Sequence[Any]) -> Sizes:
        return tuple((symbol, arguments[position]) for symbol, position in self._positions.items())


class ResultLayout:
    """The device writes a result with its axes in memory order, so that restoring the strides seldom needs a copy.

    A channels-last image of shape [N, C, H, W], for example, is computed as [N, H, W, C].
    """

    def __init__(self, example: Any) -> None:
        self._device = example.device if isinstance(example, torch.Tensor) else None
        is_strided = isinstance(example, torch.Tensor) and example.layout is torch.strided
        self._order = _memory_order(example) if is_strided else []
        self._is_permuted = self._order != sorted(self._order)
        self._inverse = [self._order.index(axis) for axis in range(len(self._order))]
        self._numbers = tuple(map(_expression, (*example.stride(), example.storage_offset()))) if is_strided else ()

    def in_memory_order(self, node: Node) -> Node:
        return (
            node.graph.call_function(torch.ops.aten.permute.default, (node, self._order)) if self._is_permuted else node
        )

    def restore(self, computed: Any, sizes: Sizes) -> Any:
        if self._device is None:
            return computed
        result = computed.to(self._device)
        if not self._numbers:
            return result
        # Detaching hides that the result is a view of anything, as eager's isn't.
        result = result.contiguous().permute(self._inverse).detach() if self._is_permuted else result.contiguous()
        numbers = _evaluated(self._numbers, sizes)
        if numbers is None or numbers == (*result.stride(), result.storage_offset()):
            return result
        *strides, offset = numbers
        axes = list(zip(result.shape, strides, result.stride()))
        if result.numel() == 0:
            return result.new_empty_strided(result.shape, strides)
        if offset == result.storage_offset() and all(extent == 1 or wanted == found for extent, wanted, found in axes):
            return result.as_strided(result.shape, strides).detach()
        if any(extent > 1 and wanted == 0 for extent, wanted, _ in axes):
            return result  # Older PyTorch traces a copy of an expanded tensor as expanded, which eager's is not.
        storage = result.new_zeros(offset + sum((extent - 1) * stride for extent, stride, _ in axes) + 1)
        return storage.as_strided(result.shape, strides, offset).detach().copy_(result)


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def _memory_order(example: torch.Tensor) -> list[int]:
    """The axes from slowest to fastest, judged by the example's sizes. Axes of one element keep their places."""
    strides = [each.node.hint if isinstance(each, torch.SymInt) else each for each in example.stride()]
    if None in strides:  # the data decides a size, so there is no example of it
        exprs = [sympy.sympify(_expression(each)) for each in example.stride()]
        strides = [expr.subs(dict.fromkeys(expr.free_symbols, 2)) for expr in exprs]
    moving = [axis for axis, extent in enumerate(example.shape) if _expression(extent) != 1]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in moving else axis for axis in range(example.ndim)]


@lru_cache(maxsize=4096)  # SymPy takes longer than a small model runs
def _evaluated(numbers: tuple[Any, ...], sizes: Sizes) -> tuple[int, ...] | None:
    """None if one depends on the data. The result then stays dense, in the right order of axes."""
    values = [each if isinstance(each, int) else each.subs(sizes) for each in numbers]
    return tuple(map(int, values)) if all(isinstance(each, int) or each.is_Integer for each in values) else None
