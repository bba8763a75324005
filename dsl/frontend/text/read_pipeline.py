"""A pipeline's signature and statements to a Pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...ir.expressions import Call
from ..expr import Expr, When
from ..fold import fold
from ..func import Func, join_body, open_folds
from ..location import serials
from ..pipeline import MAX_STAGES, TOO_MANY_STAGES, Pipeline, upstream
from ..sources import Input, Source, State
from ..variables import Param, RVar, Size, Var, shape_nodes
from .arrays import read_constant, read_state
from .document import Document, Token
from .evaluate import SyntaxEvaluator
from .read_loops import RunBlock, read_reduce, read_while_loop, without_keyword
from .syntax import Chain, Declaration, Items, PipelineSyntax, Statement, Syntax, Trailer, name_of, names_in, start_of
from .vocabulary import directives

# These take their name from the left of the `=`, unless their first argument is a string.
_DECLARERS: dict[str, Callable[..., Any]] = {"Func": Func, "RVar": RVar, "Size": Size, "State": read_state, "Var": Var}


def _fold_arguments(axis: RVar, init: Any) -> tuple[RVar, Any]:
    return axis, init


def _strides_arguments(*strides: Any, align: int | None = None) -> tuple[tuple[Any, ...], int | None]:
    return strides, align


def _statements(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from _statements(statement.block or [])


def _bound_names(statement: Statement) -> list[str]:
    targets = statement.target.items if isinstance(statement.target, Items) else [statement.target]
    return list(filter(None, map(name_of, targets)))


def _sole_call(syntax: Syntax) -> tuple[str, Trailer] | tuple[None, None]:
    """The function's name and its arguments, if this is one call and no more."""
    if isinstance(syntax, Chain) and name_of(syntax.head) and [each.kind for each in syntax.trailers] == ["call"]:
        return syntax.at.value, syntax.trailers[0]
    return None, None


class PipelineReader(SyntaxEvaluator):
    unknown_name_hint = "define it first, or if it is a Var, use it as an index on the left"

    def __init__(self, document: Document, syntax: PipelineSyntax, shared: Mapping[str, Any] | None = None) -> None:
        """`shared` has the names of the enclosing module. The pipeline's own signature and bindings hide them."""
        super().__init__(document)
        own = {each.name.value for each in (*syntax.inputs, *syntax.outputs)}
        own.update(*map(_bound_names, _statements(syntax.body)))
        self.scope |= {name: value for name, value in (shared or {}).items() if name not in own}
        self._updates: dict[Func, None] = {}
        self._syntax = syntax
        self._outputs = {output.name.value: output for output in syntax.outputs}
        self._bindings = {name: i for i, statement in enumerate(syntax.body) for name in _bound_names(statement)}
        self._hoisted: set[int] = set()
        self._first_serial = next(serials)

    def read(self) -> Pipeline:
        syntax = self._syntax
        self._declare_implicit_names()
        # Any shape may use any Param.
        for declaration in sorted(syntax.inputs, key=lambda declaration: declaration.shape is not None):
            self._declare_input(declaration)
        for position, statement in enumerate(syntax.body):
            if position not in self._hoisted:
                self._run(statement)
        for output in syntax.outputs:
            if not isinstance(self.scope.get(name := output.name.value), Func):
                raise self.error(output.name, f"the output {name} is never defined; write {name}[...] = ...")
            if self.scope[name].extents is None and self.scope[name].ndim:
                raise self.error(output.name, f"the output {name} needs a shape, as in {name}[H, W]")
        inputs, outputs = ([self.scope[each.name.value] for each in part] for part in (syntax.inputs, syntax.outputs))
        used = set(upstream([*outputs, *self._updates]))
        funcs = [each for each in self.scope.values() if isinstance(each, Func) and each not in used]
        updates = [*self._updates, *dict.fromkeys(each for each in funcs if isinstance(each.in_place, State))]
        results = outputs if syntax.returns_tuple else outputs[0]
        pipeline: Pipeline = self.attempt(syntax.name, Pipeline, syntax.name.value, inputs, results, updates=updates)
        return pipeline

    def read_shared(self) -> dict[str, Any]:
        """Reads the body as the statements of a module, and returns the names that they define."""
        for statement in self._syntax.body:
            if statement.kind != "assignment" or statement.block is not None or not _bound_names(statement):
                problem = "outside its pipelines, a module only names things such as `w = constant(...)` and States"
                raise self.error(statement.target or statement.value, problem)
            self._run(statement)
        return self.scope

    def _declare_implicit_names(self) -> None:
        """A name that nothing else defines is a Size in the signature, and a Var on the left of a definition."""
        declarations, statements = self._syntax.inputs + self._syntax.outputs, list(_statements(self._syntax.body))
        left_sides = [statement.target for statement in statements if isinstance(statement.target, Chain)]
        explicit = {declaration.name.value for declaration in declarations} | {
            name_of(side.head) for side in left_sides
        }
        explicit.update(*map(_bound_names, statements))
        for token in names_in(extent for declaration in declarations for extent in declaration.sizes):
            if token.value not in explicit and isinstance(self.scope.get(token.value), Source | None):
                self.scope[token.value] = Size(token.value)
        for name in (name_of(index) for side in left_sides for index in side.trailers[0].arguments):
            if name and name not in explicit and name not in self.scope:
                self.scope[name] = Var(name)

    def _declare_input(self, declaration: Declaration) -> None:
        name = declaration.name
        if declaration.dtype is None:
            raise self.error(name, f"{name.value} needs a type, as in `{name.value}: f32` or `{name.value}: f32[H, W]`")
        dtype = self.value(declaration.dtype, "dtype")
        if declaration.shape is None:
            self.bind(name, self.attempt(name, Param, name.value, dtype))
        else:
            self._hoist(declaration.sizes)
            self.bind(name, self.attempt(name, Input, name.value, dtype, list(map(self.value, declaration.shape))))
            self._apply_strides(declaration, self.scope[name.value])

    def _apply_strides(self, declaration: Declaration, array: Source) -> None:
        if declaration.strides is not None:
            at = Token("NAME", "strides", declaration.name.offset, declaration.name.line)
            if isinstance(array, Func) and array.in_place:
                raise self.error(at, f"{array.name} has the strides of the array that it updates; remove these")
            self.attempt(at, array.set_strides, *self.call(at, _strides_arguments, declaration.strides))

    def _hoist(self, shape: list[Syntax]) -> None:
        """Runs the bindings that an input's shape needs, such as a Size's constraints, ahead of their turn."""
        needed, waiting = set[int](), list(shape)
        while waiting:
            for token in names_in([waiting.pop()]):
                position = self._bindings.get(token.value)
                if position is not None and position not in needed and position not in self._hoisted:
                    needed.add(position)
                    waiting.append(self._syntax.body[position].value)
        self._hoisted |= needed
        for position in sorted(needed):
            self._run(self._syntax.body[position])

    def _run(self, statement: Statement) -> None:
        # One line, such as a scan, may make many stages. Each takes a few serial numbers.
        if next(serials) - self._first_serial > 5 * MAX_STAGES:
            raise self.error(start_of(statement.value), f"by here the definitions are {TOO_MANY_STAGES}")
        value = statement.value
        if statement.kind == "yield":
            raise self.error(value, "`yield` belongs on the last line of a block")
        if statement.kind == "effect" and (call := _sole_call(value))[0] == "compute" and call[1] is not None:
            for argument in call[1].arguments:
                if not isinstance(func := self.value(argument), Func) or func.in_place is None:
                    raise self.error(argument, "compute(...) takes a Func that was declared with updates=")
                self._updates[func] = None
            return
        if statement.kind == "effect":
            if isinstance(value, Chain) and value.trailers[0].at.value in directives():
                raise self.error(
                    value, f"a directive goes in a block of its own: schedule {self._syntax.name.value} {{ }}"
                )
            raise self.error(
                value, "this does nothing; assign it, or to continue the line above, end that with an operator"
            )
        if statement.block is not None:
            self._with_block(statement, statement.block)
        elif isinstance(statement.target, Chain):
            self._define(statement, statement.target)
        elif isinstance(statement.target, Items) and isinstance(value, Items):
            for name, item in self.unpacked(statement, tuple(value.items)):
                self._assign(replace(statement, target=name, value=item))
        else:
            self._assign(statement)

    def _assign(self, statement: Statement) -> None:
        name, (function, call), start = self.targets(statement)[0], _sole_call(statement.value), next(serials)
        if function in _DECLARERS and call is not None:
            first = call.arguments[0] if call.arguments else None
            if not (isinstance(first, Token) and first.type == "LITERAL" and isinstance(first.value, str)):
                call = replace(call, arguments=[Token("LITERAL", name.value, name.offset, name.line), *call.arguments])
            value = self.call(start_of(statement.value), _DECLARERS[function], call)
        else:
            value = self.value(statement.value)
            if isinstance(value, Source) and value.serial > start:
                value.name = name.value
        for target, part in self.unpacked(statement, value):
            self.bind(target, part)

    def call_function(self, name: Token, call: Trailer) -> Any:
        if name.value in _DECLARERS:
            raise self.error(name, f"{name.value}(...) needs a line of its own: `name = {name.value}(...)`")
        if name.value == "while_loop":
            example = "n = while_loop(condition=n < 9, init=0, max_steps=9) { yield n + 1 }"
            raise self.error(name, f"a loop needs a line and a block of its own: `{example}`")
        if name.value == "fold":
            raise self.error(name, "a fold needs a block: `m = fold(r, init=m0) { ...; yield m_next }`")
        return self.call(name, read_constant, call) if name.value == "constant" else super().call_function(name, call)

    def bind(self, name: Token, value: Any) -> None:
        super().bind(name, value)
        if name.value in self._outputs:
            if not isinstance(value, Func):
                raise self.error(
                    name, f"{name.value} is an output, so it must be a Func; write {name.value}[...] = ..."
                )
            self._apply_signature(self._outputs[name.value], value)

    def _apply_signature(self, output: Declaration, func: Func) -> None:
        name = output.name
        if output.dtype is not None:
            dtypes = (self.value(output.dtype, "dtype"),)
            if func.value_types not in ((), dtypes):
                raise self.error(
                    output.dtype, f"{name.value} holds {list(func.value_types)}; correct or remove this type"
                )
            func.set_types(dtypes)
        if output.shape is not None:
            extents = self.attempt(name, shape_nodes, list(map(self.value, output.shape)), name.value)
            if func.extents not in (None, extents) or (func.definitions and func.ndim != len(extents)):
                actual = f"the shape {list(func.extents)}" if func.extents else f"rank {func.ndim}"
                raise self.error(name, f"{name.value} already has {actual}; correct or remove the shape here")
            func.extents, func.ndim = extents, len(extents)
            self._apply_strides(output, func)

    def _define(self, statement: Statement, target: Chain) -> None:
        at, operator = target.at, statement.operator
        if not name_of(target.head) or [trailer.kind for trailer in target.trailers] != ["index"]:
            raise self.error(at, "this can't be assigned; define a Func with brackets, as in f[y, x] = ...")
        if at.value not in self.scope:
            self.bind(at, self.attempt(at, Func, at.value))
        func = self.scope[at.value]
        if not isinstance(func, Func):
            advice = f"update it through `f = Func(updates={at.value})`" if isinstance(func, Input) else "rename one"
            raise self.error(at, f"{at.value} is already defined, and is not a Func; {advice}")
        key, value = self.indices(target.trailers[0]), self.value(statement.value)
        if operator is not None and operator.value != "=":
            current, change = self.attempt(at, func.__getitem__, key), value.value if isinstance(value, When) else value
            updated = self.operate(operator, operator.value[:-1], current, change)
            value = When(value.condition, updated) if isinstance(value, When) else updated
        self.attempt(at, func.__setitem__, key, value)

    def _with_block(self, statement: Statement, block: list[Statement]) -> None:
        at, (function, call) = start_of(statement.value), _sole_call(statement.value)
        if function not in ("fold", "while_loop", "reduce") or call is None:
            raise self.error(at, "only fold, while_loop and reduce take a block; remove the { }")
        if not block or block[-1].kind != "yield":
            raise self.error(at, f"the block of a {function} ends with `yield` and each next value")

        def run() -> Any:
            for inner in block[:-1]:
                self._run(inner)
            return self.value(block[-1].value)

        if function == "fold":
            return self._fold(statement, call, run)
        results = (read_while_loop if function == "while_loop" else read_reduce)(self, statement, call, run)
        for name, result in self.unpacked(statement, results):
            self.bind(name, result)

    def _fold(self, statement: Statement, call: Trailer, run: RunBlock) -> None:
        at, start, (call, condition) = start_of(statement.value), next(serials), without_keyword(call, "until")

        def step(*states: Func) -> Any:
            for name, state in self.unpacked(
                statement, states if isinstance(statement.target, Items) or states[1:] else states[0]
            ):
                state.name = name.value
                self.bind(name, state)
            results = run()
            for func in results if isinstance(results, tuple) else (results,):
                adopt(func)
            return results

        def adopt(func: object) -> None:
            """A Func that uses neither the axis nor a state would otherwise be copied into the body."""
            opened = open_folds.get()
            is_new = isinstance(func, Func) and func.serial > start and func.definitions and not func._used_at
            if is_new and isinstance(func, Func) and func.fold in (None, *opened[:-1]):
                join_body(opened[-1], func)

        def test(*states: Func) -> Any:
            assert condition is not None
            value = self.value(condition)
            if isinstance(value, Expr) and isinstance(value.node, Call) and not value.node.args:
                adopt(value.node.callee)
            return value

        until = None if condition is None else test
        self.attempt(at, fold, *self.call(at, _fold_arguments, call), step, until)
