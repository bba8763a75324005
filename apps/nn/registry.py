"""The table from PyTorch's operator names to their definitions. Importing `ops` fills in the built-in ones."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import pumice as pu

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class OperatorDefinition:
    function: Callable[..., Any]
    fold: bool
    module: str  # the one whose import registered it

    @property
    def is_built_in(self) -> bool:
        return self.module.startswith(f"{__package__}.ops.")

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def apply(self, arguments: Mapping[str, Any], defaulted: Collection[str] = ()) -> Any:
        """Passes the first argument by position and the rest by name.

        An argument that the function doesn't take is refused, unless `defaulted` says that it has its default.
        """
        (_, first), *rest = arguments.items()
        accepted = {parameter.name: parameter for parameter in self.parameters[1:]}
        keywords = {}
        for name, value in rest:
            spelled = f"{name}_" if keyword.iskeyword(name) else name
            if spelled in accepted:
                keywords[spelled] = value
            elif name not in defaulted:
                raise pu.UnsupportedError(f"its definition takes no argument '{name}'")
        if missing := [name for name, each in accepted.items() if each.default is each.empty and name not in keywords]:
            raise pu.UnsupportedError(f"its definition needs an argument '{missing[0]}', which this overload lacks")
        return self.function(first, **keywords)


_definitions: dict[str, OperatorDefinition] = {}
_complex_definitions: dict[str, OperatorDefinition] = {}


def operator(*names: object, fold: bool = True) -> Callable[[F], F]:
    """Registers the decorated function as the definition of these PyTorch operators, in place of any other.

    A name is "library::op" for every overload, or "library::op.overload" for one; "aten::" may be left out, and an
    entry of `torch.ops` will do. After the first, the function's parameters have the names in the operator's schema.
    It gets Tensors, numbers and element types, returns a Tensor or a sequence of them, and raises UnsupportedError
    for what it doesn't handle. With `fold=False` it is used even when all its inputs are constants.
    """
    if not names or not all(isinstance(name, str) or type(name).__module__ == "torch._ops" for name in names):
        raise pu.DefinitionError('nn.operator needs the names of operators, as in @nn.operator("mylib::swish")')

    def register(function: F) -> F:
        definition = OperatorDefinition(function, fold, _running_module())
        for name in map(_qualified, names):
            # The library may be imported after a user has defined an operator, and must not replace that.
            if not definition.is_built_in or name not in _definitions or _definitions[name].is_built_in:
                _definitions[name] = definition
        return function

    return register


def complex_operator(*names: str) -> Callable[[F], F]:
    """Registers the built-in definition of these operators for operations that take or give a complex tensor."""

    def register(function: F) -> F:
        definition = OperatorDefinition(function, True, _running_module())
        _complex_definitions.update(dict.fromkeys(map(_qualified, names), definition))
        return function

    return register


def _running_module() -> str:
    """The module that is being imported. A definition's own module may differ, if a shared helper made it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


def _qualified(name: object) -> str:
    if not isinstance(name, str):
        return str(name).replace(".", "::", 1)
    return name if "::" in name else f"aten::{name}"


def lookup(name: str, is_complex: bool = False) -> OperatorDefinition | None:
    """The definition of "library::op.overload". A user's own serves complex operations too."""
    packet = name.partition(".")[0]
    found = _definitions.get(name) or _definitions.get(packet)
    if is_complex and (found is None or found.is_built_in):
        return _complex_definitions.get(name) or _complex_definitions.get(packet)
    return found


def definitions(is_complex: bool = False) -> dict[str, OperatorDefinition]:
    return dict(_complex_definitions if is_complex else _definitions)
