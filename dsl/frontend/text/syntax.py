"""The syntax tree. A name or a literal is its Token; other expressions have one, `at`, for errors to point to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .document import Token

Syntax: TypeAlias = "Token | Items | Prefix | Infix | Chain"


@dataclass(slots=True)
class Items:
    """A tuple or a list."""

    at: Token
    items: list[Syntax]


@dataclass(slots=True)
class Prefix:
    at: Token
    operand: Syntax


@dataclass(slots=True)
class Infix:
    """A flat run of operators, so that a long sum doesn't make a deep tree."""

    at: Token
    operands: list[Syntax]
    operators: list[Token]


@dataclass(slots=True)
class Trailer:
    """`(arguments)`, `[arguments]` or `.at`."""

    kind: Literal["call", "index", "member"]
    at: Token
    arguments: list[Syntax]
    keywords: list[tuple[Token, Syntax]]


@dataclass(slots=True)
class Chain:
    at: Token
    head: Syntax
    trailers: list[Trailer]


@dataclass(slots=True)
class Statement:
    kind: Literal["effect", "assignment", "yield"]
    target: Syntax | None
    operator: Token | None
    value: Syntax
    block: list[Statement] | None = None


@dataclass(slots=True)
class Declaration:
    name: Token
    dtype: Token | None
    shape: list[Syntax] | None
    strides: Trailer | None = None

    @property
    def sizes(self) -> list[Syntax]:
        """The expressions in its shape and its strides."""
        return [*(self.shape or ()), *(self.strides.arguments if self.strides else ())]


@dataclass(slots=True)
class PipelineSyntax:
    name: Token
    inputs: list[Declaration]
    outputs: list[Declaration]
    returns_tuple: bool
    body: list[Statement]


@dataclass(slots=True)
class ScheduleSyntax:
    at: Token
    name: Token | None
    body: list[Statement]


@dataclass(slots=True)
class ModuleSyntax:
    name: Token
    members: list[PipelineSyntax | ScheduleSyntax | Statement]


Block: TypeAlias = PipelineSyntax | ScheduleSyntax | ModuleSyntax


def start_of(syntax: Syntax) -> Token:
    return syntax if isinstance(syntax, Token) else syntax.at


def name_of(syntax: Syntax | None) -> str | None:
    return syntax.value if isinstance(syntax, Token) and syntax.type == "NAME" else None


def names_in(roots: Iterable[Syntax]) -> Iterator[Token]:
    """The names that are used as values, not called as functions."""
    stack = list(roots)
    while stack:
        syntax = stack.pop()
        if isinstance(syntax, Token):
            if syntax.type == "NAME":
                yield syntax
        elif isinstance(syntax, Chain):
            if syntax.trailers[0].kind != "call":
                stack.append(syntax.head)
            for trailer in syntax.trailers:
                stack += trailer.arguments + [value for _, value in trailer.keywords]
        elif isinstance(syntax, Prefix):
            stack.append(syntax.operand)
        else:
            stack += syntax.items if isinstance(syntax, Items) else syntax.operands
