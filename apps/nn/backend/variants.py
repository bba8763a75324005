"""Compiles a pure graph when it is called, once for each set of weights and each range of sizes.

Dynamo passes weights as arguments, and may use one graph for several layers or models. Here they become constants,
so that they are folded, packed and uploaded once.
"""

from __future__ import annotations

import enum
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pumice as pu
import torch
from torch._dynamo.convert_frame import compile_lock
from torch.export import Dim

from ..assembly import assembled
from ..importer.pytorch.exporting import exported_program
from ..importer.pytorch.load import pure_graph
from ..importer.rewrites import rewrite
from ..model import CompiledModel
from .settings import BackendSettings
from .weights import ContentWatch, VersionWatch, can_watch

_KEPT_WEIGHT_SETS = 256  # one graph may serve every layer of a model
_KEPT_VARIANTS = 64  # for each set of weights
_RECOMPILED_CHANGES = 1  # a weight that changes more often is sent with every call


class ArgumentRole(enum.Enum):
    """What an argument is to the model, which says whether it is worth making a constant."""

    DATA = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    FLOAT = enum.auto()  # a Python float, wrapped in a 0-d tensor


@dataclass(frozen=True)
class _Variant:
    model: CompiledModel
    floats: dict[int, str]  # those that it takes as constants, by position

    def changed_floats(self, arguments: Sequence[Any]) -> set[int]:
        return {position for position, text in self.floats.items() if _exact_text(arguments[position]) != text}


class _WeightSet:
    """The programs for one model's weights. It refers to those weakly, and `forget` is called when one is freed."""

    def __init__(self, weights: Mapping[int, torch.Tensor], assume_frozen: bool, forget: Callable[[Any], Any]) -> None:
        self._references = [weakref.ref(tensor, forget) for tensor in weights.values()]
        self._watch = VersionWatch if assume_frozen else ContentWatch
        self._changes: Counter[int] = Counter()
        self.constants = {position: self._watch(tensor) for position, tensor in weights.items()}
        self.variants: deque[_Variant] = deque(maxlen=_KEPT_VARIANTS)

    def drop_stale_variants(self, arguments: Sequence[Any]) -> None:
        changed = [
            position for position, watch in self.constants.items() if not watch.is_unchanged(arguments[position])
        ]
        if changed:
            self.variants.clear()
            self._changes.update(changed)
        for position in changed:
            del self.constants[position]
            if self._changes[position] <= _RECOMPILED_CHANGES:
                self.constants[position] = self._watch(arguments[position])


class DeviceGraph:
    def __init__(
        self,
        module: torch.fx.GraphModule,
        examples: Sequence[Any],
        roles: Sequence[ArgumentRole],
        settings: BackendSettings,
    ) -> None:
        self._module, self._roles, self._settings = module, roles, settings
        has_operators = any(node.op == "call_function" for node in module.graph.nodes)
        self._is_empty = not has_operators and not module.graph.output_node().args[0]
        self._dynamic_shapes = [_dynamic_axes(example) for example in examples]
        self._floats = {position for position, role in enumerate(roles) if role is ArgumentRole.FLOAT}
        self._weights = [
            position
            for position, (role, example) in enumerate(zip(roles, examples))
            if settings.freeze and role in (ArgumentRole.PARAMETER, ArgumentRole.BUFFER)
            if can_watch(example) and not self._dynamic_shapes[position]
        ]
        self._weight_sets: dict[tuple[int, ...], _WeightSet] = {}
        self._newest: dict[int, weakref.ref[torch.Tensor]] = {}  # An id would not do: a freed tensor's is reused.
        self._lock = threading.RLock()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        if self._is_empty:
            return []
        with self._lock:
            model = self._model_for(arguments)
        return model.call_flat(arguments)

    def _model_for(self, arguments: Sequence[Any]) -> CompiledModel:
        weights = self._weight_set_for(arguments)
        for variant in weights.variants:
            changed = variant.changed_floats(arguments)
            if not changed and variant.model.accepts(arguments):
                return variant.model
            self._floats -= changed
        constants = {position: arguments[position] for position in (*weights.constants, *self._floats)}
        with compile_lock:  # tracing changes PyTorch's global state
            model = self._compile(arguments, constants)
        floats = {position: _exact_text(arguments[position]) for position in self._floats}
        weights.variants.append(_Variant(model, floats))
        return model

    def _weight_set_for(self, arguments: Sequence[Any]) -> _WeightSet:
        key = tuple(id(arguments[position]) for position in self._weights)
        if (found := self._weight_sets.get(key)) is not None:
            found.drop_stale_variants(arguments)
            return found
        # Buffers that are replaced while the parameters stay are a model's state, as after `self.n = self.n + 1`.
        replaced = [position for position, old in self._newest.items() if old() is not arguments[position]]
        if replaced and all(self._roles[position] is ArgumentRole.BUFFER for position in replaced):
            self._weights = [position for position in self._weights if position not in replaced]
            self._weight_sets.clear()
            key = tuple(id(arguments[position]) for position in self._weights)
        sets = self._weight_sets
        for oldest in list(sets)[: 1 - _KEPT_WEIGHT_SETS]:
            sets.pop(oldest, None)
        weights = {position: arguments[position] for position in self._weights}
        self._newest = {position: weakref.ref(tensor) for position, tensor in weights.items()}
        sets[key] = _WeightSet(weights, self._settings.assume_frozen, forget=lambda _: sets.pop(key, None))
        return sets[key]

    def _compile(self, arguments: Sequence[Any], constants: Mapping[int, torch.Tensor]) -> CompiledModel:
        """One program for all sizes if there can be one, and otherwise one for just these sizes."""
        if any(self._dynamic_shapes):
            with suppress(pu.UnsupportedError):  # if the sizes aren't the cause, it is raised again below
                model = self._compile_for(arguments, constants, tuple(self._dynamic_shapes))
                if model.accepts(arguments):
                    return model
        return self._compile_for(arguments, constants, None)

    def _compile_for(
        self, arguments: Sequence[Any], constants: Mapping[int, torch.Tensor], dynamic_shapes: Any
    ) -> CompiledModel:
        examples = [each.detach() if isinstance(each, torch.Tensor) else each for each in arguments]
        exported = exported_program(self._module, examples, dynamic_shapes)
        graph = pure_graph(exported, constants)
        rewrite(graph, precision=self._settings.options.precision)
        return assembled(exported, graph, "model", self._settings.options, self._settings.device)


def _exact_text(scalar: torch.Tensor) -> str:
    """Unlike the number, its text tells 0.0 from -0.0, and is equal to itself for a NaN."""
    return repr(scalar.item())


def _dynamic_axes(example: Any) -> Any:
    def is_dynamic(number: Any) -> bool:
        return isinstance(number, torch.SymInt) and bool(number.node.expr.free_symbols)

    if isinstance(example, torch.Tensor):
        return {axis: Dim.AUTO for axis, extent in enumerate(example.shape) if is_dynamic(extent)} or None
    return Dim.AUTO if is_dynamic(example) else None
