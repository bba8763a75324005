"""Text to tokens. A line break ends a statement unless it is inside brackets or the statement plainly goes on."""

from __future__ import annotations

import json
import math
import re

from .document import MAX_NAME, MAX_NESTING, MAX_TOKENS, Document, Token
from .vocabulary import LITERALS, OPERATORS

_PATTERN = re.compile(
    r"""(?:[^\S\n]++ | \#[^\n]*+)*+ (?:
      (?P<word>      [^\W\d]\w*+ )
    | (?P<number>    0[xXbB]\w*+ | \.?\d(?:[eE][-+]|[\w.])*+ )
    | (?P<symbol>    -> | [<>=!]= | (?:\*\*|//|<<|>>|[-+*/%&|^])=? | [<>=~()\[\]{},:;.] )
    | (?P<break>     \\?\n (?:\s++ | \\\n | \#[^\n]*+)*+ )
    | (?P<string>    "(?:[^"\\\n]++|\\.)*+" | '[^'"\\\n]*+' )
    | (?P<quoted>    `(?:[^`\\\n]++|\\.)++` )
    | (?P<other>     . )
    | \Z )""",
    re.VERBOSE,
)
_SYMBOLS = {
    **{symbol: "INFIX" for symbol in OPERATORS},
    **{symbol + "=": "ASSIGN" for symbol in OPERATORS if symbol not in ("<", ">", "<=", ">=", "==", "!=")},
    "=": "ASSIGN", "+": "SIGN", "-": "SIGN", "~": "TILDE", "**": "POWER", "(": "OPEN_ROUND", "[": "OPEN_SQUARE",
    ";": "_END",
}  # fmt: skip
BLOCK_WORDS = ("pipeline", "schedule", "module")
# `module`, and the other two inside a module, are ordinary names unless a name or a brace follows.
_BLOCK_START = re.compile(r"[^\S\n]*+[^\W\d]|[^\S\n]*+[`{]")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CAN_END = frozenset({"NAME", "LITERAL", ")", "]", "}"})
_HINTS = {
    "!": "write ~ for `not`",
    "?": "write select(condition, a, b) to choose a value",
    '"': "close the string on the same line",
    "'": "write strings in double quotes",
    "`": "close the name on the same line",
    "\ufffd": "save the file as UTF-8",
}


def tokenize(document: Document) -> list[Token]:
    """Punctuation that carries no meaning has its own text as its type. The last token is $END."""
    tokens: list[Token] = []
    brackets: list[Token] = []
    line, previous, outermost = 1, "", ""  # `outermost` is the word that began the current block of the file.
    line_break: Token | None = None
    for match in _PATTERN.finditer(document.text):
        group = match.lastgroup
        if group is None:
            break
        text = match[group]
        token = Token(text, text, match.start(group), line)
        if group == "break":
            if text[0] == "\n" and previous in _CAN_END and (not brackets or brackets[-1].value == "{"):
                token.type, line_break = "_END", token
            line += text.count("\n")
            continue
        if group == "symbol":
            token.type = _SYMBOLS.get(text, text)
        elif group == "word" and (text in ("let", "yield") or _opens_block(match, len(brackets), outermost)):
            token.type = "NAME" if previous in (*BLOCK_WORDS, "->", ",", ".") else text
            outermost = text if token.type in BLOCK_WORDS and not brackets else outermost
        else:
            _read_value(document, token, group)
        if line_break is not None:
            in_statements = brackets or tokens[0].type not in BLOCK_WORDS
            if in_statements and token.type not in (".", "{", "->"):
                tokens.append(line_break)
            line_break = None
        if group == "symbol" and text in "([{}])":
            _track_bracket(document, token, brackets)
        tokens.append(token)
        previous = token.type
        if len(tokens) > MAX_TOKENS:
            raise document.error(token, f"the text is over the limit of {MAX_TOKENS:,} tokens; split the pipeline")
    if brackets:
        raise document.error(brackets[-1], f"this bracket is never closed; add a {_CLOSERS[brackets[-1].value]}")
    end = len(document.text.rstrip())
    return [*tokens, Token("$END", "", end, document.text.count("\n", 0, end) + 1)]


def _opens_block(word: re.Match[str], depth: int, outermost: str) -> bool:
    text = word["word"]
    if text not in BLOCK_WORDS or depth > (outermost == "module"):
        return False
    return (depth == 0 and text != "module") or _BLOCK_START.match(word.string, word.end()) is not None


def _track_bracket(document: Document, token: Token, brackets: list[Token]) -> None:
    if token.value in _CLOSERS:
        brackets.append(token)
        if len(brackets) > MAX_NESTING:
            raise document.error(token, f"brackets nest over the limit of {MAX_NESTING}; name a part with `let`")
    elif not brackets:
        raise document.error(token, f"this {token.value} closes nothing; remove it")
    elif token.value != (closer := _CLOSERS[(opener := brackets.pop()).value]):
        message = f"this bracket is not closed before the {token.value} on line {token.line}; add a {closer}"
        raise document.error(opener, message)


def _read_value(document: Document, token: Token, group: str) -> None:
    text = token.value
    token.type = "NAME" if group == "quoted" or (group == "word" and text not in LITERALS) else "LITERAL"
    if group != "string" and len(text) > MAX_NAME:
        raise document.error(token, f"a name or number is over the limit of {MAX_NAME} characters; shorten it")
    if group == "word":
        token.value = LITERALS.get(text, text)
    elif group == "number":
        token.value = _number(document, token)
    elif group == "other":
        hint = _HINTS.get(text, "remove it, or put a name that holds it in `backticks`")
        raise document.error(token, f"unexpected character {text!r}; {hint}")
    else:
        try:
            token.value = json.loads(f'"{text[1:-1]}"', strict=False)
        except ValueError:
            raise document.error(token, 'bad escape or quote; write them as in JSON: \\\\ \\" \\n \\u00e9') from None


def _number(document: Document, token: Token) -> int | float:
    text = token.value
    try:
        if text[1:2] in ("x", "X", "b", "B"):
            return int(text, 0)
        number = int(text) if text.replace("_", "").isdigit() else float(text)
    except ValueError:
        message = f"{text:.40} is not a number; write one as 3, 0xff, 0.5 or 1e-3, and give it a type as in u8(3)"
        raise document.error(token, message) from None
    if isinstance(number, float) and math.isinf(number):
        raise document.error(token, f"{text:.40} is too large for any type; write inf for infinity")
    return number
