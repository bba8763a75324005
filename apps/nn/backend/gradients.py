"""Gives results the autograd state of eager's, with a backward pass that raises.

AOTAutograd could do this, but only by tracing the derivative of every operator. That fails for operators that have
none, and it makes the forward pass store every activation for a backward pass that never runs. So the graph is always
traced for inference, and the results are joined to the autograd graph here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import pumice as pu
import torch
from torch.autograd import forward_ad


def refuse_backward(*_: Any) -> NoReturn:
    raise pu.UnsupportedError("The pumice back end is for inference only. Train with another one.")


def refuse_tangents(arguments: Sequence[Any]) -> None:
    """Forward-mode derivatives would be dropped without a word."""
    if forward_ad._current_level >= 0:
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):  # type: ignore[no-untyped-call]
            refuse_backward()


class _ComputedFrom(torch.autograd.Function):
    """Makes tensors depend on `sources`, so that asking for a gradient fails instead of giving none."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        refuse_backward()


class _OverwrittenFrom(torch.autograd.Function):
    """The same for an argument that was changed in place, whose earlier history no longer describes it."""

    @staticmethod
    def forward(context: Any, argument: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(argument)
        return argument

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        refuse_backward()


@dataclass(frozen=True)
class _ViewOfArgument:
    argument: int
    is_tracked: bool  # false for a view taken under `no_grad`, which passes no gradient on


def history_of(argument: Any) -> type | None:
    """The kind of the last step in a fake tensor's autograd history. A write that autograd records changes it."""
    return type(_root(argument).grad_fn) if isinstance(argument, torch.Tensor) else None


class GradientBarrier:
    def __init__(self, histories: Sequence[type | None], arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """`arguments` and `results` are fake, from a run with autograd on. `histories` are from before that run."""
        inputs, outputs = _tensors(arguments), _tensors(results)
        self._overwritten = [
            position
            for position, example in inputs.items()
            if example.requires_grad and history_of(example) is not histories[position]
        ]
        itself = {id(example): position for position, example in inputs.items()}
        by_root = {id(_root(example)): position for position, example in inputs.items()}
        self._returned: dict[int, int] = {}
        self._views: dict[int, _ViewOfArgument] = {}
        self._computed: list[int] = []
        self._leaves: list[int] = []
        self._detached: list[int] = []
        self._repeats: dict[int, int] = {}
        firsts: dict[int, int] = {}
        for position, example in outputs.items():
            viewed = by_root.get(id(_root(example)))
            if firsts.setdefault(id(example), position) != position:
                self._repeats[position] = firsts[id(example)]
            elif id(example) in itself:
                self._returned[position] = itself[id(example)]
            elif not example.requires_grad:
                self._detached.append(position)
            elif viewed is not None and (example.dtype, example.is_conj()) == (inputs[viewed].dtype, False):
                self._views[position] = _ViewOfArgument(viewed, _has_history(example))
            elif example._base is None and example.is_leaf:
                self._leaves.append(position)
            else:
                self._computed.append(position)

    def attach(self, arguments: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
        results = list(computed)
        for position, argument in self._returned.items():
            results[position] = arguments[argument]
        if self._overwritten or self._computed:
            self._join_to_sources(arguments, results)
        # These are made again as true views, so that a later write through one enters its base's history.
        for position, view in self._views.items():
            result = results[position]
            with torch.set_grad_enabled(view.is_tracked):
                layout = result.shape, result.stride(), result.storage_offset()
                results[position] = arguments[view.argument].as_strided(*layout)
        for position in self._leaves:
            results[position] = results[position].detach().requires_grad_()
        for position, first in self._repeats.items():
            results[position] = results[first]
        return results

    def _join_to_sources(self, arguments: Sequence[Any], results: list[Any]) -> None:
        sources = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
        sources = sources or [torch.empty(0, requires_grad=True)]  # for a leaf that was made inside the graph
        with torch.enable_grad():
            if self._computed:
                joined = _ComputedFrom.apply([results[position] for position in self._computed], *sources)  # type: ignore[no-untyped-call]
                for position, result in zip(self._computed, joined):
                    results[position] = result
            for position in self._detached if self._overwritten else ():
                results[position] = results[position].detach()
            for position in self._overwritten:
                _OverwrittenFrom.apply(arguments[position], *sources)  # type: ignore[no-untyped-call]


def _tensors(examples: Sequence[Any]) -> dict[int, torch.Tensor]:
    return {position: example for position, example in enumerate(examples) if isinstance(example, torch.Tensor)}


def _root(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _has_history(view: torch.Tensor) -> bool:
    made_in = torch._C._autograd._get_creation_meta(view) if view._base is not None else None
    return made_in != torch._C._autograd.CreationMeta.NO_GRAD_MODE
