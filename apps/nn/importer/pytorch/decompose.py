"""Decomposition: spells out one operator in simpler ones, by tracing PyTorch's own rule for it.

The trace has the operator's operands and results. It is made on dense tensors, whatever the strides of the real ones.

    addcmul(a, b, c, value=2)    becomes    add(a, mul(mul(b, 2), c))
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import pumice as pu
import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..graph import ElementType, Operation, Symbolic, TensorValue, describe, leaves, numbers_in, symbols_in
from .modes import plain_inference
from .old_pytorch import correcting_old_rules
from .operations import call, signature, target_of, torch_arguments
from .tensors import element_type, torch_type
from .watching import watching_sizes


def _embedding_renorm(weight: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> torch.Tensor:
    """`Embedding(max_norm=...)` shortens the rows that it looks up, and PyTorch has no rule for that."""
    rows = indices.flatten()
    return weight.index_put([rows], weight[rows].renorm(norm_type, 0, max_norm))


@cache
def _core_rules() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions()) | {torch.ops.aten.embedding_renorm.default: _embedding_renorm}


def rules_for(target: Any) -> list[Callable[..., Any]]:
    """PyTorch's rules for an operator, best first.

    A composite kernel or a core decomposition gives ordinary operators. The general table may give primitives.
    """
    is_composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    rules = [target.decompose if is_composite else _core_rules().get(target), decomposition_table.get(target)]
    return list(dict.fromkeys(rule for rule in rules if rule is not None))


def operands(operation: Operation) -> list[TensorValue | Symbolic]:
    return [leaf for leaf in leaves(operation.arguments) if isinstance(leaf, TensorValue | Symbolic)]


def _fake_operands(operation: Operation) -> tuple[FakeTensorMode, list[Any]]:
    def example(number: Any) -> Any:
        return number.example if isinstance(number, Symbolic) else number

    given = operands(operation)
    shapes = next((n.example.node.shape_env for n in numbers_in(given) if isinstance(n, Symbolic)), None)
    with FakeTensorMode(shape_env=shapes or ShapeEnv(), allow_non_fake_inputs=True) as mode:
        return mode, [
            torch.empty([*map(example, each.shape)], dtype=torch_type(each.dtype))
            if isinstance(each, TensorValue)
            else each.example
            for each in given
        ]


def result_dtype(operation: Operation) -> ElementType | None:
    """The type of the operation's result, or None if PyTorch can't tell without the real operands."""
    mode, fakes = _fake_operands(operation)
    remaining = iter(fakes)
    with mode, plain_inference(), suppress(RuntimeError):
        return element_type(call(operation, lambda _: next(remaining)).dtype)
    return None


class _AsRule:
    """Calls a rule with an operation's arguments, given a stand-in for each of its tensors and dynamic numbers."""

    def __init__(self, operation: Operation, rule: Callable[..., Any]) -> None:
        self.operation, self.rule = operation, rule

    def __call__(self, *flat: Any) -> Any:
        remaining = iter(flat)
        schema = signature(target_of(self.operation))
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
        args, kwargs = torch_arguments([positional, keywords], lambda _: next(remaining))
        results = self.rule(*args, **kwargs)
        if results is NotImplemented:
            raise NotImplementedError("it doesn't handle these arguments")
        return leaves(results)


@contextmanager
def _without_onednn() -> Iterator[None]:
    """With oneDNN on, the rule for an LSTM gives one of that library's kernels.

    Assigning to `mkldnn.enabled` would fail after `torch.backends.disable_global_flags()`.
    """
    backend: Any = torch.backends.mkldnn
    was_enabled = backend.set_flags(False, _fp32_precision=None)[0]
    try:
        yield
    finally:
        backend.set_flags(was_enabled, _fp32_precision=None)


class RuleTracer:
    """Traces each rule once for each kind of arguments. The conditions that rules rely on go to `decisions`."""

    def __init__(self, decisions: list[Any]) -> None:
        self._decisions = decisions
        self._traces: dict[Hashable, torch.fx.GraphModule | Exception] = {}

    def trace(self, operation: Operation, rule: Any, key: Hashable, pure: bool) -> torch.fx.GraphModule:
        """A module from `operands(operation)` to its flattened results."""
        key = operation.kind, rule, key, pure
        if key not in self._traces:
            self._traces[key] = self._traced(operation, rule, pure)
        found = self._traces[key]
        if isinstance(found, Exception):
            raise pu.UnsupportedError(f"PyTorch's decomposition of it failed with {describe(found)}") from found
        return found

    def _traced(self, operation: Operation, rule: Any, pure: bool) -> torch.fx.GraphModule | Exception:
        mode, fakes = _fake_operands(operation)
        body = _AsRule(operation, rule)
        function = torch.func.functionalize(body) if pure else body
        with mode, plain_inference(), _without_onednn(), correcting_old_rules(), ExitStack() as dynamic:
            if symbols_in(operation.arguments):
                dynamic.enter_context(enable_python_dispatcher())  # Many C++ kernels can't take symbolic sizes.
                dynamic.enter_context(watching_sizes(self._decisions))
            try:
                return make_fx(lambda flat: function(*flat))(fakes)
            except Exception as problem:  # Rules decline in many ways, such as failed assertions and guards on data.
                return problem
