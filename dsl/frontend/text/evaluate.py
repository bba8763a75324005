"""Gives expressions their meaning, by calling the Python API that the vocabulary lists. No text is run as Python."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pumice.runtime.dtypes import ARRAY_DTYPES, DType, bool_
from pumice.runtime.errors import DefinitionError, PumiceError

from ..expr import ComplexExpr, Expr, as_node, cast
from ..location import located
from ..sources import Source
from ..variables import RVar, Var
from .document import MAX_NESTING, Document, Token, suggestion
from .syntax import Chain, Infix, Items, Prefix, Statement, Syntax, Trailer, name_of, start_of
from .vocabulary import COMPARISON, OPERATIONS, OPERATORS, RANDOM, Kind, functions, signature

TYPES = ARRAY_DTYPES | {"bool_": bool_}
MAX_NAMED_TUPLE = 1024
_MAX_INTEGER_BITS = 256  # of arithmetic on literals, which is exact as in Python
_PREFIXES: dict[str, Callable[[Any], Any]] = {"-": lambda x: -x, "+": lambda x: +x, "~": lambda x: ~x}


def _explodes(symbol: str, left: float, right: float) -> bool:
    """Whether the result is an integer so large that it must not even be computed."""
    grows = (symbol == "**" and abs(left) > 1) or (symbol == "<<" and left != 0)
    return grows and isinstance(left, int) and isinstance(right, int) and right > _MAX_INTEGER_BITS


class SyntaxEvaluator:
    """The part of reading that pipelines and schedules share."""

    error_kind: type[PumiceError] = DefinitionError
    unknown_name_hint = "define it first"

    def __init__(self, document: Document) -> None:
        self.document = document
        self.scope: dict[str, Any] = {}
        self._depth = 0

    def error(self, at: Syntax, message: str) -> PumiceError:
        return self.document.error(start_of(at), message, self.error_kind)

    def attempt(self, at: Token, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Calls the Python API as if from this place in the text."""
        where = self.document.where(at)
        try:
            with located(where):
                return function(*args, **keywords)
        except PumiceError as error:
            if str(error).endswith(" ^"):  # it points into the text already
                raise
            message = str(error).removeprefix(f"{where}: ").replace(" pu.", " ")
            raise self.document.error(at, message, type(error)) from None
        except RecursionError:
            raise self.error(at, "this nests too deeply; give its inner parts Funcs of their own") from None
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
            # The API trusts its annotations more than a reader of text can.
            raise self.error(at, f"an argument here is of the wrong kind ({error!s:.200})") from None

    def lookup(self, name: Token) -> Any:
        if name.value not in self.scope:
            hint = suggestion(name.value, self.scope, self.unknown_name_hint)
            raise self.error(name, f"{name.value} is not defined; {hint}")
        return self.scope[name.value]

    def bind(self, name: Token, value: Any) -> None:
        if name.value in self.scope:
            raise self.error(name, f"{name.value} is already defined; choose another name")
        # Tuples of named tuples could double in size with every line.
        if isinstance(value, tuple) and (len(value) > MAX_NAMED_TUPLE or any(isinstance(v, tuple) for v in value)):
            raise self.error(
                name, f"a named tuple holds up to {MAX_NAMED_TUPLE} values, and no tuples; write it in place"
            )
        self.scope[name.value] = value

    def targets(self, statement: Statement) -> list[Token]:
        """The names to the left of a binding's `=`."""
        assert statement.target is not None and statement.operator is not None
        targets = statement.target.items if isinstance(statement.target, Items) else [statement.target]
        if not targets or not all(map(name_of, targets)):
            raise self.error(statement.target, "this can't be assigned; write `name = ...`, or define `f[x] = ...`")
        if statement.operator.value != "=":
            raise self.error(statement.operator, "a name can't change; use a new name, or update a Func: f[x] += 1")
        return list(map(start_of, targets))

    def unpacked(self, statement: Statement, value: Any) -> list[tuple[Token, Any]]:
        names = self.targets(statement)
        values = value if isinstance(statement.target, Items) and isinstance(value, tuple) else (value,)
        if len(values) != len(names):
            raise self.error(names[0], f"there are {len(names)} names for {len(values)} values; give one name each")
        return list(zip(names, values))

    def value(self, syntax: Syntax, kind: Kind = "value") -> Any:
        if isinstance(syntax, Token):
            return syntax.value if syntax.type == "LITERAL" else self._named(syntax, kind)
        self._depth += 1
        if self._depth > 2 * MAX_NESTING:
            raise self.document.error(syntax.at, "this nests too deeply; name a part of it with `let`")
        if isinstance(syntax, Chain):
            result = self._chain(syntax)
        elif isinstance(syntax, Infix):
            result = self._infix(syntax)
        elif isinstance(syntax, Prefix):
            result = self.attempt(
                syntax.at, _PREFIXES[syntax.at.value], self._operand(syntax.at, self.value(syntax.operand))
            )
        else:
            result = tuple([self.value(item, kind) for item in syntax.items])
        self._depth -= 1
        return result

    def _named(self, name: Token, kind: Kind) -> Any:
        if kind == "loop":
            return Var(name.value)
        if kind == "dtype" and name.value in TYPES:
            return TYPES[name.value]
        if kind == "dtype" and not isinstance(self.scope.get(name.value), DType):
            hint = suggestion(name.value.replace("loat", "").replace("uint", "u").replace("nt", ""), ARRAY_DTYPES, "")
            raise self.error(name, f"{name.value} is not a type; {hint or 'types are ' + ', '.join(ARRAY_DTYPES)}")
        if kind == "operation":
            if name.value not in OPERATIONS:
                raise self.error(name, f"{name.value} is not an operation; choose from {', '.join(OPERATIONS)}")
            return OPERATIONS[name.value]
        return name.value if kind == "word" else self.lookup(name)

    def _infix(self, syntax: Infix) -> Any:
        comparisons = [token for token in syntax.operators if OPERATORS[token.value].precedence == COMPARISON]
        if len(comparisons) > 1:
            raise self.error(comparisons[1], "comparisons don't chain, and & binds tighter; write (a < b) & (c < d)")
        values, waiting = [self.value(syntax.operands[0])], list[Token]()

        def reduce(precedence: int) -> None:
            while waiting and OPERATORS[waiting[-1].value].precedence >= precedence:
                token = waiting.pop()
                values[-2:] = [self.operate(token, token.value, *values[-2:])]

        for token, operand in zip(syntax.operators, syntax.operands[1:]):
            reduce(OPERATORS[token.value].precedence)
            waiting.append(token)
            values.append(self.value(operand))
        reduce(0)
        return values[0]

    def _operand(self, at: Token, value: Any) -> Any:
        """A number or a plain Expr: Python swaps the sides of `==` in favour of a subclass such as Var."""
        if type(value) in (int, float, Expr, ComplexExpr):
            return value
        return Expr(value.node if isinstance(value, Expr) else self.attempt(at, as_node, value))

    def operate(self, at: Token, symbol: str, left: Any, right: Any) -> Any:
        left, right, apply = self._operand(at, left), self._operand(at, right), OPERATORS[symbol].apply
        if isinstance(left, Expr | ComplexExpr) or isinstance(right, Expr | ComplexExpr):
            return self.attempt(at, apply, left, right)
        explodes = _explodes(symbol, left, right)
        try:
            result = None if explodes else apply(left, right)
        except (ArithmeticError, TypeError, ValueError):
            result = None
        if explodes or (isinstance(result, int) and result.bit_length() > _MAX_INTEGER_BITS):
            raise self.error(at, "this integer is too large for any type; write it as a float")
        if isinstance(result, int | float):
            return result
        # Where Python has no answer, as for 1 // 0, the language has one.
        return self.attempt(at, lambda: apply(Expr(as_node(left)), right))

    def _chain(self, syntax: Chain) -> Any:
        trailers = syntax.trailers[::-1]
        if name_of(syntax.head) and trailers[-1].kind == "call":
            result = self.call_function(syntax.at, trailers.pop())
        elif name_of(syntax.head) == "random" and [each.kind for each in trailers[-2:]] == ["call", "member"]:
            name = trailers.pop().at
            if name.value not in RANDOM:
                raise self.error(name, f"there is no function random.{name.value}; choose from {', '.join(RANDOM)}")
            result = self.call(name, RANDOM[name.value], trailers.pop())
        else:
            result = self.value(syntax.head)
        while trailers:
            trailer = trailers.pop()
            if trailer.kind == "index":
                result = self._index(syntax.at, result, trailer)
            elif trailer.kind == "member":
                call = trailers.pop() if trailers and trailers[-1].kind == "call" else None
                result = self.member(result, trailer.at, call)
            else:
                raise self.error(trailer.at, "only a function can be called; an operator may be missing here")
        return result

    def indices(self, trailer: Trailer) -> Any:
        values = tuple([self.value(argument) for argument in trailer.arguments])
        return values[0] if len(values) == 1 else values

    def _index(self, at: Token, subject: Any, trailer: Trailer) -> Any:
        key = self.indices(trailer)
        if isinstance(subject, Source):
            return self.attempt(at, subject.__getitem__, key)
        if not isinstance(subject, tuple):
            raise self.error(
                trailer.at, "only an input, a Func, a constant or a tuple can be indexed; remove the [...]"
            )
        if type(key) is not int or not -len(subject) <= key < len(subject):
            raise self.error(
                trailer.at, f"index this tuple by a literal below {len(subject)}, or make it a constant(...)"
            )
        return subject[key]

    def member(self, subject: Any, name: Token, call: Trailer | None) -> Any:
        if call is not None:
            raise self.error(name, f".{name.value}(...) is not an expression; directives go in a `schedule` block")
        match subject, name.value:
            case Source(), "shape":
                return self.attempt(name, lambda: subject.shape)
            case Source(), "dtype":
                return self.attempt(name, lambda: subject.dtype)
            case RVar(), "start":
                return subject.start
            case RVar(), "extent":
                return subject.extent
            case ComplexExpr(), "real":
                return subject.real
            case ComplexExpr(), "imag":
                return subject.imag
        raise self.error(
            name, "only .shape and .dtype of an array, .start and .extent of an RVar, and .real and .imag exist"
        )

    def call_function(self, name: Token, call: Trailer) -> Any:
        if name.value in TYPES:
            if len(call.arguments) != 1 or call.keywords:
                raise self.error(name, f"a conversion takes one value, as in {name.value}(x)")
            return self.attempt(name, cast, TYPES[name.value], self.value(call.arguments[0]))
        if name.value not in functions():
            if isinstance(self.scope.get(name.value), Source):
                raise self.error(name, f"{name.value} is not a function; index it with brackets: {name.value}[...]")
            hint = {"min": "minimum", "max": "maximum", "where": "select", "pow": "power"}.get(name.value, name.value)
            hint = suggestion(hint, [*functions(), *TYPES, "Func", "RVar", "Size", "fold"], "docs/pum.md lists them")
            raise self.error(name, f"there is no function {name.value}; {hint}")
        return self.call(name, functions()[name.value], call)

    def call(
        self, name: Token, function: Callable[..., Any], call: Trailer, receiver: object = None, /, **given: Any
    ) -> Any:
        """Each argument is read as the kind of thing that its parameter takes."""
        if call.keywords and call.arguments and start_of(call.arguments[-1]).offset > call.keywords[0][0].offset:
            raise self.error(call.arguments[-1], "this argument follows one with a keyword; give it its keyword too")
        expected = signature(function)
        keywords = {keyword.value: value for keyword, value in call.keywords}
        try:
            if len(keywords) < len(call.keywords):
                raise TypeError("a keyword is repeated")
            bound = expected.python.bind(*call.arguments, **keywords)
        except TypeError as problem:
            raise self.error(name, f"{problem}; write {expected.usage(name.value)}") from None
        for parameter, argument in bound.arguments.items():
            read = partial(self.value, kind=expected.kinds[parameter])
            bound.arguments[parameter] = tuple(map(read, argument)) if isinstance(argument, tuple) else read(argument)
        for parameter, value in given.items():
            if parameter in expected.kinds:
                bound.arguments.setdefault(parameter, value)
        positional = bound.args if receiver is None else (receiver, *bound.args)
        return self.attempt(name, function, *positional, **bound.kwargs)
