"""Notes what a model's Python code relies on while it is traced, where PyTorch's graph keeps no record of it.

Tracing takes every dynamic size to be at least 2, so `if x.shape[0] == 1:` is settled without a guard. It leaves out
`x.contiguous()` when the example is dense, and it ignores `x.data = y`. A graph made so looks sound, but is wrong for
some calls. While a trace runs, `watching` wraps the methods concerned, to learn which calls those are.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pumice as pu
import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

_TORCH = os.path.dirname(torch.__file__) + os.sep
# PyTorch's layers and decompositions choose operators as a model does. The rest of it only records them.
_MODEL_CODE_IN_TORCH = tuple(_TORCH + part for part in (f"nn{os.sep}", "functional.py", "_decomp", "_refs"))
_FORWARDERS = torch.__file__, symbolic_shapes.__file__  # The model's `torch._check` is passed on by these files.
_COMPARISONS = {
    "__eq__": sympy.Eq, "__ne__": sympy.Ne, "__lt__": sympy.Lt, "__le__": sympy.Le, "__gt__": sympy.Gt,
    "__ge__": sympy.Ge,
}  # fmt: skip
_LAYOUT_QUERIES = "is_contiguous", "stride", "storage_offset", "dim_order"
_patching = threading.RLock()


@dataclass
class Observations:
    decisions: list[Any] = field(default_factory=list)  # conditions on sizes that the traced path needs
    depends_on_layout: bool = False  # whether arguments with other strides could give another result
    # By the position of each flattened argument, the axes that the user made dynamic, each with its Dim.
    dynamic_axes: dict[int, dict[int, Any]] = field(default_factory=dict)
    assigned_buffers: set[str] = field(default_factory=set)  # whose assignments the graph keeps, as writes
    dropped_changes: list[str] = field(default_factory=list)  # the other attributes that a call changes


@cache
def _is_model_file(path: str) -> bool:
    return not path.startswith(_TORCH) or path.startswith(_MODEL_CODE_IN_TORCH)


def _is_called_by_model(through: tuple[str, ...] = ()) -> bool:
    """Whether the wrapper that asks was called by code that is choosing the graph's operators.

    Code that runs inside an operator, to find the shape of its result, is not: the tracer is switched off there.
    """
    frame = sys._getframe(2)
    while frame.f_code.co_filename in through and frame.f_back:
        frame = frame.f_back
    return _is_model_file(frame.f_code.co_filename) and get_proxy_mode() is not None


def _expr(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymBool) else sympy.sympify(number)


def _size_wrappers(decisions: list[Any]) -> Iterator[tuple[type, str, Any]]:
    def note(relation: Any, a: Any, b: Any, outcome: bool = True) -> None:
        if a != b:  # SymPy would settle the relation as tracing did, so it must not evaluate it.
            condition = relation(a, b, evaluate=False)
            decisions.append(condition if outcome else condition.negated)

    def comparison(method: Callable[..., Any], relation: Any) -> Callable[..., Any]:
        def compare(size: Any, other: Any) -> Any:
            result = method(size, other)
            is_number = isinstance(other, int | float | torch.SymInt) and not isinstance(other, bool)
            if is_number and _is_called_by_model() and not (outcome := _expr(result)).free_symbols:
                note(relation, _expr(size), _expr(other), bool(outcome))
            return result

        return compare

    def extreme(method: Callable[..., Any], relation: Any) -> Callable[..., Any]:
        def choose(size: Any, other: Any) -> Any:
            result = method(size, other)
            # The caller is hidden behind PyTorch's overrides here. To note too much only costs a variant at size 0.
            if isinstance(other, int | torch.SymInt) and get_proxy_mode() is not None:
                note(relation, _expr(result), _expr(size))
                note(relation, _expr(result), _expr(other))
            return result

        return choose

    size_truth, condition_truth = vars(torch.SymInt)["__bool__"], vars(torch.SymBool)["__bool__"]

    def is_nonzero(size: Any) -> bool:
        expr, outcome = _expr(size), bool(size_truth(size))
        if _is_called_by_model():
            note(sympy.Ne, expr, sympy.Integer(0), outcome)
        return outcome

    def holds(condition: Any) -> bool:
        expr, outcome = _expr(condition), bool(condition_truth(condition))
        if _is_called_by_model():
            decisions.append(expr if outcome else sympy.Not(expr))
        return outcome

    expect_true = SymNode.expect_true

    def checked(node: SymNode, *args: Any) -> Any:
        if _is_called_by_model(_FORWARDERS):
            decisions.append(node.expr)
        return expect_true(node, *args)

    methods = vars(torch.SymInt)
    for name, relation in _COMPARISONS.items():
        yield torch.SymInt, name, comparison(methods[name], relation)
    yield torch.SymInt, "__sym_max__", extreme(methods["__sym_max__"], sympy.Ge)
    yield torch.SymInt, "__sym_min__", extreme(methods["__sym_min__"], sympy.Le)
    yield torch.SymInt, "__bool__", is_nonzero
    yield torch.SymBool, "__bool__", holds
    yield SymNode, "expect_true", checked


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    def geometry(tensor: torch.Tensor) -> str:  # As text, since comparing dynamic sizes would add guards.
        return str((tensor.dtype, tensor.shape, torch.Tensor.stride(tensor), torch.Tensor.storage_offset(tensor)))

    return a.untyped_storage() is b.untyped_storage() and geometry(a) == geometry(b)


def _tensor_wrappers(seen: Observations, versions: list[tuple[Any, int]]) -> Iterator[tuple[type, str, Any]]:
    plain_data: Any = vars(torch._C.TensorBase)["data"]

    def layout_query(method: Callable[..., Any]) -> Callable[..., Any]:
        def query(*args: Any, **kwargs: Any) -> Any:
            seen.depends_on_layout |= _is_called_by_model()
            return method(*args, **kwargs)

        return query

    def contiguous(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Another layout would be copied here, and that shows if the tensor is written to afterwards.
        result = torch.Tensor.contiguous(tensor, *args, **kwargs)
        if result is tensor and _is_called_by_model():
            if tensor.is_inference():  # Such a tensor doesn't count its writes.
                seen.depends_on_layout = True
            else:
                versions.append((tensor, tensor._version))
        return result

    def read_data(tensor: torch.Tensor) -> Any:
        return tensor.detach() if _is_called_by_model() else plain_data.__get__(tensor)

    def assign_data(tensor: torch.Tensor, new: torch.Tensor) -> None:
        if not _is_called_by_model():
            plain_data.__set__(tensor, new)
        elif not _is_same_view(tensor, new):  # `t.data += x` ends by assigning what is there already.
            caller = sys._getframe(1)
            raise pu.UnsupportedError(
                f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}: The model assigns to a tensor's "
                ".data, which torch.export leaves out of the graph. Write `tensor.copy_(value)` instead."
            )

    for name in _LAYOUT_QUERIES:
        yield FakeTensor, name, layout_query(getattr(torch.Tensor, name))
    yield FakeTensor, "contiguous", contiguous
    yield FakeTensor, "data", property(read_data, assign_data)


@contextmanager
def replaced_attributes(replacements: Any) -> Iterator[None]:
    """Sets each (owner, name, value) for a while. One thread at a time may do so."""
    with _patching, ExitStack() as undo:
        for owner, name, value in replacements:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@contextmanager
def watching_sizes(decisions: list[Any]) -> Iterator[None]:
    """Appends the conditions on sizes that the traced code relies on."""
    with replaced_attributes(_size_wrappers(decisions)):
        yield


@contextmanager
def watching() -> Iterator[Observations]:
    """The observations are complete when the block ends."""
    seen = Observations()
    versions: list[tuple[Any, int]] = []
    with watching_sizes(seen.decisions), replaced_attributes(_tensor_wrappers(seen, versions)):
        yield seen
    seen.depends_on_layout |= any(tensor._version != version for tensor, version in versions)
