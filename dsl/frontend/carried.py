"""The values that a user's function steps or combines: how they are handed to it, and how its results are checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pumice.runtime.dtypes import DType, c64, f32

from ..ir.build import const
from ..ir.expressions import Carried
from ..ir.node import Node
from .expr import ComplexExpr, Expr, as_complex, as_node, is_complex, operand
from .location import definition_error
from .misuse import ValueTuple
from .promotion import common_type, converted


@dataclass(frozen=True)
class ValueTypes:
    """The types of one value, or of a tuple of them. A complex value has two nodes, and any other has one."""

    types: tuple[DType, ...]
    is_tuple: bool

    @staticmethod
    def of(values: object, user: str) -> ValueTypes:
        if not (parts := _listed(values)):
            raise definition_error(f"{user} needs at least one value")
        types = tuple(c64 if is_complex(each) else as_node(each).dtype for each in parts)
        return ValueTypes(types, isinstance(values, tuple | list))

    def new_symbols(self, name: str) -> tuple[Carried, ...]:
        parts = [part for each in self.types for part in ((f32, f32) if each is c64 else (each,))]
        return tuple(Carried(f"{name}{number}", dtype) for number, dtype in enumerate(parts))

    def nodes(self, values: object, what: str) -> tuple[Node, ...]:
        """`values` in these types, which must be able to hold them."""
        if len(parts := _listed(values)) != len(self.types):
            raise definition_error(f"{what} has {len(parts)} values, but needs {len(self.types)}")
        found: list[Node] = []
        for position, (value, dtype) in enumerate(zip(parts, self.types)):
            given = (
                c64 if is_complex(value) else dtype if dtype is c64 else common_type([operand(value), const(dtype, 0)])
            )
            if given is not dtype:
                raise definition_error(
                    f"value {position} of {what} is {given}, which {dtype} can't hold; "
                    "pu.cast it, or start from a value of the wider type"
                )
            if dtype is c64:
                found += [as_complex(value).real.node, as_complex(value).imag.node]
            else:
                found.append(converted(operand(value), dtype))
        return tuple(found)

    def expressions(self, nodes: Sequence[Node]) -> tuple[Any, ...]:
        parts = map(Expr, nodes)
        return tuple(ComplexExpr(next(parts), next(parts)) if each is c64 else next(parts) for each in self.types)

    def packed(self, nodes: Sequence[Node]) -> Any:
        """A tuple if the user gave one, and otherwise the one value."""
        return ValueTuple(self.expressions(nodes)) if self.is_tuple else self.expressions(nodes)[0]


def _listed(values: object) -> Sequence[Any]:
    return values if isinstance(values, tuple | list) else (values,)
