"""Spells out one operator in simpler ones, by tracing PyTorch's own rule for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .graph import Operation, Symbolic, Value, leaves, signature, symbols_in
from .lstm_states import tracing_states_rightly


@cache
def _core_rules() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions())


def rules_for(target: Any) -> list[Callable[..., Any]]:
    """Best first: the first two kinds give ordinary operators, and the last may give primitives."""
    is_composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    rules = [target.decompose if is_composite else _core_rules().get(target), decomposition_table.get(target)]
    return list(dict.fromkeys(rule for rule in rules if rule is not None))


def operands(operation: Operation) -> list[Value | Symbolic]:
    return [leaf for leaf in leaves(operation.arguments) if isinstance(leaf, Value | Symbolic)]


def _fake_operands(operation: Operation) -> tuple[FakeTensorMode, list[Any]]:
    def example(number: Any) -> Any:
        return number.example if isinstance(number, Symbolic) else number

    given = operands(operation)
    numbers = [n for each in given for n in (each.shape if isinstance(each, Value) else (each,))]
    shapes = next((n.example.node.shape_env for n in numbers if isinstance(n, Symbolic)), None)
    with FakeTensorMode(shape_env=shapes or ShapeEnv(), allow_non_fake_inputs=True) as mode:
        return mode, [
            torch.empty([*map(example, each.shape)], dtype=each.dtype) if isinstance(each, Value) else each.example
            for each in given
        ]


def result_dtype(operation: Operation) -> torch.dtype | None:
    """None if PyTorch can't tell without the real operands."""
    mode, fakes = _fake_operands(operation)
    remaining = iter(fakes)
    with mode, suppress(RuntimeError):
        dtype: torch.dtype = operation.call(lambda _: next(remaining)).dtype
        return dtype
    return None


class _AsRule:
    """Stands in for an operator, so that `Operation.call` passes its arguments to a rule."""

    def __init__(self, operation: Operation, rule: Callable[..., Any]) -> None:
        self.operation, self.rule = operation, rule

    def __call__(self, *flat: Any) -> Any:
        remaining = iter(flat)
        schema = signature(self.operation.target)
        arguments = self.operation.arguments
        positional = [arguments[name] for name in schema.positional]
        # Rules have their own defaults, which aren't always spelled as the schema's are.
        while positional and schema.defaults.get(schema.positional[len(positional) - 1], ...) == positional[-1]:
            positional.pop()
        keywords = {
            name: value
            for name, value in arguments.items()
            if name not in schema.positional and schema.defaults.get(name, ...) != value
        }
        call = Operation("", self.rule, {"args": positional, "kwargs": keywords}, None, "")
        return list(leaves(call.call(lambda _: next(remaining))))


@contextmanager
def _without_onednn() -> Iterator[None]:
    """Or the rule for an LSTM would give one of that library's kernels."""
    backend: Any = torch.backends.mkldnn
    was_enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was_enabled


class Tracer:
    """Traces each rule once for each kind of arguments."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, torch.fx.GraphModule | None] = {}

    def trace(self, operation: Operation, rule: Any, key: Hashable, pure: bool) -> torch.fx.GraphModule | None:
        """A module from `operands(operation)` to its flattened results, or None if the rule doesn't apply."""
        key = operation.target, rule, key, pure
        if key not in self._traces:
            mode, fakes = _fake_operands(operation)
            body = _AsRule(operation, rule)
            function = torch.func.functionalize(body) if pure else body
            # Many of PyTorch's C++ kernels can't take symbolic sizes.
            dispatcher = enable_python_dispatcher() if symbols_in(operation.arguments) else nullcontext()
            try:
                with mode, torch.no_grad(), _without_onednn(), tracing_states_rightly(), dispatcher:
                    self._traces[key] = make_fx(lambda flat: function(*flat))(fakes)
            except Exception:  # rules decline in many ways: NotImplemented, failed assertions, guards on data
                self._traces[key] = None
        return self._traces[key]
