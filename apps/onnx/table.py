"""The table from ONNX's operators to the functions that read them. Importing `ops` fills it.

A reader takes the builder and then the node's inputs. Its keyword-only parameters are the attributes that it handles,
and a `Literal` annotation lists the values that it handles. So what a model lacks is known before anything is built.
It gives one value, or a tuple of them; a list is one value, a sequence.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import onnx

from ..nn.registry import OperatorDefinition, lookup
from .builder import GraphBuilder

F = TypeVar("F", bound=Callable[..., Any])
Flag = Literal[0, 1]  # Runtimes disagree on whether any other number is true.
NEWEST_OPSET = 29  # A later version of an operator may mean something else, so no reader is used for one.


@dataclass(frozen=True)
class OperatorReader:
    read: Callable[..., Any]
    declared: Callable[..., Any]  # the function whose signature names the attributes
    takes_any_value: bool  # whether its inputs may be sequences, absent optionals or packed constants

    @cached_property
    def attributes(self) -> dict[str, tuple[Any, ...] | None]:
        """For each attribute that it handles, the values that it handles, or None for all."""
        hints, parameters = get_type_hints(self.declared), inspect.signature(self.declared).parameters.values()
        names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        return {name: get_args(hints[name]) if get_origin(hints.get(name)) is Literal else None for name in names}


_readers: dict[tuple[str, str], dict[int, OperatorReader]] = defaultdict(dict)


def _register(names: str, since: int, reader: OperatorReader) -> None:
    for name in names.split():
        domain, _, op_type = name.rpartition("::")
        _readers[domain, op_type][since] = reader


def reads(names: str, since: int = 1, takes_any_value: bool = False) -> Callable[[F], F]:
    """Registers the reader of these operators, from opset `since` until that of their next reader."""

    def register(function: F) -> F:
        _register(names, since, OperatorReader(function, function, takes_any_value))
        return function

    return register


def defines(names: str, since: int = 1) -> Callable[[F], F]:
    """Like `reads`, for a function from Tensors to Tensors that needs no builder."""

    def register(function: F) -> F:
        def read(graph: GraphBuilder, *inputs: Any, **attributes: Any) -> Any:
            results = graph.apply(function, *inputs, **attributes)
            return tuple(results) if isinstance(results, list) else results

        _register(names, since, OperatorReader(read, function, False))
        return function

    return register


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


@cache
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def reader_of(domain: str, op_type: str, opset: int) -> OperatorReader | None:
    schema, versions = schema_of(domain, op_type, opset), _readers.get((domain, op_type), {})
    since = max((each for each in versions if each <= opset), default=None)
    return None if since is None or (schema and schema.since_version > NEWEST_OPSET) else versions[since]


def users_definition(domain: str, op_type: str) -> OperatorDefinition | None:
    """What `nn.operator` registered as "domain::Operator". The default domain is "onnx" or "ai.onnx"."""
    found = [lookup(f"{each}::{op_type}") for each in ([domain] if domain else ["onnx", "ai.onnx"])]
    return next((each for each in found if each and not each.module.startswith("pumice.")), None)


def readers() -> dict[tuple[str, str], dict[int, OperatorReader]]:
    return dict(_readers)
