"""Tokens to a syntax tree, by the LALR grammar in pum.lark."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Transformer, UnexpectedToken
from lark.lexer import Lexer

from .document import Document, Token
from .syntax import (
    Block,
    Chain,
    Declaration,
    Infix,
    Items,
    ModuleSyntax,
    PipelineSyntax,
    Prefix,
    ScheduleSyntax,
    Statement,
    Syntax,
    Trailer,
    start_of,
)
from .tokens import BLOCK_WORDS, tokenize

_DESCRIPTIONS = {
    "NAME": "a name", "LITERAL": "a value", "INFIX": "an operator", "ASSIGN": "`=`", "OPEN_ROUND": "`(`",
    "OPEN_SQUARE": "`[`", "SCHEDULE": "`schedule`", "_END": "the end of the line", "$END": "the end of the text",
}  # fmt: skip
_HINTS = {
    "and": "write & for `and`",
    "or": "write | for `or`",
    "not": "write ~ for `not`",
    "if": "write select(condition, a, b) to choose a value",
    "for": "there are no loops: a definition holds for all values of its Vars, and an RVar steps through a range",
    "return": "a pipeline returns the outputs named after its `->`",
    "&": "write & for `and`, once",
    "|": "write | for `or`, once",
    "//": "a comment starts with #",
    "/": "a comment starts with #",
}


class _Builder(Transformer[Any, Any]):
    """Called as each rule is reduced, so nothing here recurses."""

    def file(self, parts: list[Any]) -> list[Any]:
        return parts

    statements = file

    def pipeline(self, parts: list[Any]) -> PipelineSyntax:
        name, _, *inputs, (outputs, returns_tuple), body = parts
        return PipelineSyntax(name, inputs, outputs, returns_tuple, body)

    def schedule(self, parts: list[Any]) -> ScheduleSyntax:
        return ScheduleSyntax(*parts)

    def module(self, parts: list[Any]) -> ModuleSyntax:
        return ModuleSyntax(parts[0], parts[1:])

    def dense(self, parts: list[Any]) -> Declaration:
        return Declaration(*parts)

    def strided(self, parts: list[Any]) -> Declaration:
        name, dtype, shape, word, *arguments = parts
        if word.value != "strides":
            raise UnexpectedToken(word, {"COMMA"})  # type: ignore[no-untyped-call]
        return Declaration(name, dtype, shape, self.call(arguments))

    def shape(self, parts: list[Any]) -> list[Any]:
        return parts[1:]

    def bare_outputs(self, parts: list[Any]) -> tuple[list[Any], bool]:
        return parts, len(parts) > 1

    def tuple_outputs(self, parts: list[Any]) -> tuple[list[Any], bool]:
        return parts[1:], True

    def block(self, parts: list[Any]) -> Any:
        return parts[0]

    def effect(self, parts: list[Any]) -> Statement:
        return Statement("effect", None, None, parts[0])

    def assignment(self, parts: list[Any]) -> Statement:
        return Statement("assignment", *parts)

    def result(self, parts: list[Any]) -> Statement:
        return Statement("yield", None, None, parts[0])

    def bare_tuple(self, parts: list[Any]) -> Items:
        return Items(start_of(parts[0]), parts)

    def infix(self, parts: list[Any]) -> Infix:
        return Infix(start_of(parts[0]), parts[::2], parts[1::2])

    def prefix(self, parts: list[Any]) -> Prefix:
        return Prefix(*parts)

    def chain(self, parts: list[Any]) -> Chain:
        return Chain(start_of(parts[0]), parts[0], parts[1:])

    def call(self, parts: list[Any]) -> Trailer:
        keywords = [part for part in parts if isinstance(part, tuple)]
        return Trailer("call", parts[0], [part for part in parts[1:] if not isinstance(part, tuple)], keywords)

    def index(self, parts: list[Any]) -> Trailer:
        return Trailer("index", parts[0], parts[1:], [])

    def member(self, parts: list[Any]) -> Trailer:
        return Trailer("member", parts[0], [], [])

    def keyword(self, parts: list[Any]) -> tuple[Token, Syntax]:
        if parts[1].value != "=":
            raise UnexpectedToken(parts[1], {"ASSIGN"})  # type: ignore[no-untyped-call]
        return parts[0], parts[2]

    def group(self, parts: list[Any]) -> Any:
        return parts[1]

    def items(self, parts: list[Any]) -> Items:
        return Items(parts[0], parts[1:])


class _NoLexer(Lexer):
    """Tokens are fed to the parser one by one."""

    def __init__(self, configuration: object) -> None:
        pass

    def lex(self, *state: Any) -> Any:
        return iter(())


@cache
def _parser() -> Lark:
    grammar = Path(__file__).with_name("pum.lark").read_text()
    return Lark(grammar, parser="lalr", lexer=_NoLexer, transformer=_Builder(), start=["file", "statements"])


def parse_document(document: Document, bare_directives: bool = False) -> list[Block]:
    """With `bare_directives`, statements that stand in no block are read as a schedule."""
    tokens = tokenize(document)
    is_bare = bare_directives and tokens[0].type not in BLOCK_WORDS
    terminals = {terminal.pattern.value: terminal.name for terminal in _parser().terminals}
    state: Any = _parser().parse_interactive("", "statements" if is_bare else "file").parser_state
    for position, token in enumerate(tokens):
        token.type = terminals.get(token.type, token.type)
        try:
            tree = state.feed_token(token, token.type == "$END")
        except UnexpectedToken as error:
            names = _DESCRIPTIONS | {name: f"`{text}`" for text, name in terminals.items()}
            expected = [text for name, text in names.items() if name in error.expected]
            raise document.error(error.token, _complaint(error.token, tokens[position - 1], expected)) from None
    return [ScheduleSyntax(tokens[0], None, tree)] if is_bare else list(tree)


def _complaint(token: Any, previous: Token, expected: list[str]) -> str:
    found = (
        _DESCRIPTIONS[token.type] if token.type in ("_END", "$END") and token.value != ";" else f"`{token.value!s:.40}`"
    )
    if "`module`" in expected and token.value not in ("//", "/"):
        hint = "a file holds `pipeline name(inputs) -> outputs { ... }` and `schedule name { ... }`"
    elif token.value in _HINTS and (token.value not in ("&", "|") or token.value == previous.value):
        hint = _HINTS[token.value]
    elif previous.type == "NAME" and previous.value in _HINTS:
        hint = _HINTS[previous.value]
    elif "a value" in expected:
        hint = "expected a name, a number or an opening bracket"
    elif "an operator" in expected:
        hint = "an operator, a comma or a line break may be missing before it"
    else:
        hint = f"expected {' or '.join(expected)}"
    return f"unexpected {found.removeprefix('the ')}; {hint}"
