"""Refuses a model that carries state from call to call in Python attributes, which a graph can't hold.

`self.steps += 1` or `self.hidden = h` runs once while the model is traced, and never again. Often that is harmless:
the attribute is a table that is computed on first use, or a value that is only kept for inspection. To tell which, a
model that changes an attribute is traced once more, through two calls in a row. Value numbering then shows whether
the second call computes the same function of its arguments as the first.
"""

from __future__ import annotations

import inspect
import operator
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pumice as pu
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils import _pytree as pytree

from ..graph import describe
from .mutation import base_of, is_write
from .old_pytorch import removing_leaked_hooks
from .operations import SYMBOLIC_TYPES
from .tensors import storage_key

aten = torch.ops.aten
_MEMBER_TABLES = "_parameters", "_buffers", "_modules"
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {*_MEMBER_TABLES, "training"}
_SCALARS = (int, float, str, bytes, type(None), *SYMBOLIC_TYPES)
_DEEPEST = 4  # how many lists, dicts and plain objects may lie between a module and its state
_LONGEST = 4096  # Longer containers, such as vocabularies, are taken to be constant.
_CASTS = aten.to, aten.type_as, aten.detach, aten.alias, aten._to_copy
_MISSING = object()


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _referenced_modules(function: Any) -> dict[str, torch.nn.Module]:
    found = {"self": getattr(function, "__self__", None)}
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function):
        found |= {name: function.__globals__.get(name) for name in function.__code__.co_names if name != "self"}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if cell != type(cell)():  # An empty cell has no contents to read.
                found[name] = cell.cell_contents
    return {name: each for name, each in found.items() if isinstance(each, torch.nn.Module)}


class _AttributeSnapshot:
    """A shallow copy of each list and dict that a module can reach, its own attributes among them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._copies: list[tuple[str, Any, dict[Any, Any]]] = []
        self._parameters = set(map(id, module.parameters()))
        pending: deque[tuple[str, Any, int]] = deque([("", module, 0)])
        visited = set()
        while pending:
            path, item, depth = pending.popleft()
            depth = 0 if isinstance(item, torch.nn.Module) else depth
            if id(item) in visited or depth > _DEEPEST or isinstance(item, type) or inspect.ismodule(item):
                continue
            visited.add(id(item))
            if inspect.isroutine(item):
                pending += [(name, each, 0) for name, each in _referenced_modules(item).items()]
                continue
            container = item if isinstance(item, dict | list | tuple | deque) else getattr(item, "__dict__", ())
            if len(container) > _LONGEST:
                continue
            entries = _entries(container)
            if not isinstance(container, tuple):
                self._copies.append((path, container, entries))
            for key, each in entries.items():
                if not isinstance(each, (*_SCALARS, torch.Tensor)) and (depth or key not in _BOOKKEEPING):
                    pending.append((path if key in _MEMBER_TABLES else _joined(path, key), each, depth + 1))

    def tensors(self) -> list[torch.Tensor]:
        """Each as often as it is held."""
        return [each for _, _, entries in self._copies for each in entries.values() if isinstance(each, torch.Tensor)]

    def restore(self) -> list[str]:
        """Undoes every change, and returns the names of the attributes that held or now hold data."""
        changed = []
        for path, container, old in self._copies:
            new = _entries(container)
            keys = [key for key in old | new if old.get(key, _MISSING) is not new.get(key, _MISSING)]
            changed += [_joined(path, key) for key in keys if self._is_state(old.get(key, _MISSING), new.get(key))]
            if keys and isinstance(container, dict):
                for key in new.keys() - old.keys():
                    del container[key]
                for key in old.keys() & keys:
                    container[key] = old[key]
            elif keys:
                container.clear()
                container.extend(old.values())
        return changed

    def _is_state(self, old: Any, new: Any) -> bool:
        if isinstance(new, int | float | str) and type(old) is type(new):
            return old != new
        # A recurrent layer refreshes a list of its own parameters, and a list of weak references to them.
        leaves = pytree.tree_leaves(new)
        return not leaves or not all(id(each) in self._parameters or callable(each) for each in leaves)


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


@contextmanager
def noting_changed_attributes(module: torch.nn.Module) -> Iterator[list[str]]:
    """Lists the attributes that a call of `module` changes, and leaves them as they were."""
    changed: list[str] = []
    snapshots: list[_AttributeSnapshot] = []
    with (
        module.register_forward_pre_hook(lambda *_: snapshots.append(_AttributeSnapshot(module)), prepend=True),
        module.register_forward_hook(lambda *_: changed.extend(snapshots.pop().restore()), always_call=True),
    ):
        yield changed


@contextmanager
def keeping_buffer_values(module: torch.nn.Module) -> Iterator[None]:
    """Undoes the writes that tracing makes for real.

    It swaps a module's buffers for fakes, but not those that some other object holds too, as transformers' caches do.
    """
    buffers = [each for each in module.buffers() if type(each) is torch.Tensor and each.layout is torch.strided]
    held = _AttributeSnapshot(module).tensors() if buffers else []
    holders = Counter(storage_key(each) for each in held if type(each) is torch.Tensor and each.layout is torch.strided)
    shared = [each for each in buffers if holders[storage_key(each)] > 1 and each.numel() and not each.is_meta]
    saved = [(each, _compact_copy(each)) for each in shared]
    try:
        yield
    finally:
        with torch.inference_mode():
            for buffer, values in saved:
                if not torch.equal(buffer, values):
                    buffer.copy_(values)


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """That of an empty cache takes no memory."""
    repeated = tensor.detach()[(0,) * tensor.ndim].clone().expand(tensor.shape)
    return repeated if torch.equal(tensor, repeated) else tensor.detach().clone()


@dataclass
class _TracedCall:
    given: dict[torch.fx.Node, Hashable]  # a label for each argument, and for each buffer that the graph keeps
    results: list[Any] = field(default_factory=list)
    nodes: set[torch.fx.Node] = field(default_factory=set)


class _TracedBoth(Exception):
    """Ends the export early, since only the raw trace is needed."""


class _TwoCalls(torch.nn.Module):
    def __init__(
        self, model: torch.nn.Module, kept_buffers: set[str], between: Callable[..., Any] | None = None
    ) -> None:
        """With `between`, it takes three calls, of which the second goes to that."""
        super().__init__()
        self.model, self.kept_buffers, self.between = model, sorted(kept_buffers), between

    def forward(self, *calls: Any) -> None:
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]

        def node(leaf: Any) -> Any:
            slot = get_proxy_slot(leaf, tracer, None) if isinstance(leaf, torch.Tensor) else None
            return leaf if slot is None else slot.proxy.node

        def buffers() -> list[Any]:
            return [self.model.get_buffer(name) for name in self.kept_buffers]

        traced, snapshot = [], _AttributeSnapshot(self.model)
        try:
            for position, (args, kwargs) in enumerate(calls):
                if self.between is not None and position == 1:
                    self.between(*args, **kwargs)
                    continue
                given = [node(each) for each in pytree.tree_leaves((args, kwargs, buffers()))]
                call = _TracedCall({each: n for n, each in enumerate(given) if isinstance(each, torch.fx.Node)})
                before = set(tracer.graph.nodes)
                call.results = [node(each) for each in pytree.tree_leaves((self.model(*args, **kwargs), buffers()))]
                call.nodes = set(tracer.graph.nodes) - before
                traced.append(call)
        finally:
            snapshot.restore()
        raise _TracedBoth(tracer, *traced)


def _contents(item: Any) -> Hashable:
    if isinstance(item, torch.fx.GraphModule):
        return item.code
    if isinstance(item, torch.Tensor):
        is_literal = not isinstance(item, FakeTensor) and item.numel() <= _LONGEST
        return (item.dtype, repr(item.tolist())) if is_literal else id(item)
    return repr(item) if isinstance(item, int | float | str | torch.dtype) else type(item).__name__


def _value_numbers(tracer: Any, call: _TracedCall, table: dict[Hashable, int]) -> tuple[list[Any], set[int]]:
    """The numbers of the call's results and of its writes. Equal numbers mean equal functions of what was given."""
    numbers: dict[torch.fx.Node, int] = {}

    def number(leaf: Any) -> Hashable:
        return numbers[leaf] if isinstance(leaf, torch.fx.Node) else (_contents(leaf),)

    for node in tracer.graph.nodes:
        source: Any = node.args[0] if node.args else None
        is_cast = getattr(node.target, "overloadpacket", None) in _CASTS
        key: Hashable
        if node in call.given:
            key = "given", call.given[node]
        elif node.op == "placeholder":
            key = node
        elif node.op == "get_attr":
            key = "constant", _contents(operator.attrgetter(node.target)(tracer.root))
        elif (is_cast and node.meta["val"].dtype == source.meta["val"].dtype) or (
            # The graph does keep a write in place to a buffer or a parameter.
            is_write(node) and node not in call.nodes and base_of(node).op != "call_function"
        ):
            numbers[node] = numbers[source]
            continue
        else:
            key = node.target, *map(number, pytree.tree_leaves((node.args, node.kwargs)))
        numbers[node] = table.setdefault(key, len(table))
    return list(map(number, call.results)), {numbers[node] for node in call.nodes if is_write(node)}


def _calls_agree(tracer: Any, first: _TracedCall, second: _TracedCall) -> bool:
    table: dict[Hashable, int] = {}
    (results, writes), (later_results, later_writes) = (_value_numbers(tracer, each, table) for each in (first, second))
    written = {base_of(node) for node in second.nodes if is_write(node)} - second.given.keys()
    writes_to_leftovers = any(node in first.nodes and node.op == "call_function" for node in written)
    return results == later_results and later_writes <= writes and not writes_to_leftovers


class PythonStateError(pu.UnsupportedError):
    """A model's next call depends on a change that its graph doesn't make."""


def refuse_python_state(
    module: torch.nn.Module, changed: list[str], kept: set[str], fresh_inputs: Callable[[], Any]
) -> None:
    """Tracing `module` changed the attributes in `changed`, and the graph keeps the changes to those in `kept`.

    `fresh_inputs` gives new (args, kwargs).
    """
    if not (dropped := [name for name in changed if name not in kept]):
        return
    message = (
        f"The model changes {', '.join(dropped[:3])} when it is called, and its next call depends on that. A graph "
        "keeps state only in buffers that share no memory and keep their shape and type. Register the state with "
        "register_buffer and update it with copy_, or use torch.compile."
    )
    _require_agreement(_TwoCalls(module, kept), (fresh_inputs(), fresh_inputs()), message)


def refuse_state_between_methods(
    module: torch.nn.Module, other: Callable[..., Any], kept: set[str], calls: tuple[Any, ...], subject: str
) -> None:
    """Requires `module` to compute the same before and after a call of `other`. `calls` has the three's arguments."""
    message = (
        f"{subject}. Methods share state only through buffers that keep their shape and type. Register it with "
        "register_buffer, and update it with copy_."
    )
    _require_agreement(_TwoCalls(module, kept, other), calls, message)


def _require_agreement(module: _TwoCalls, calls: tuple[Any, ...], message: str) -> None:
    try:
        with removing_leaked_hooks(), keeping_buffer_values(module):
            torch.export.export(module, calls, strict=False)
    except _TracedBoth as traced:
        if not _calls_agree(*traced.args):
            raise PythonStateError(message) from None
    except Exception as problem:  # The model's own code ran, and may have raised anything.
        raise PythonStateError(f"{message} Tracing a second call failed: {describe(problem)}") from problem
