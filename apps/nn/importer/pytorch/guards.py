"""Guards: the conditions on sizes under which a traced graph computes what the model does.

There are two kinds. A *required* guard chose the graph's operators, as `if length % 2:` in the model does, and the
graph is wrong without it. An *incidental* guard arose inside an operator, while PyTorch worked out the shape and
strides of its result; so did the unrecorded assumption that every size is at least 2. Most incidental guards, such as
`length - 2 != 1` after a convolution, concern only strides, which we never use. Where one fails, the graph is still
right if every operator accepts the actual sizes and gives the shape that was traced. `ShapeChecks` tests that.
"""

from __future__ import annotations

import ast
import logging
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pumice as pu
import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from ..graph import Operation, Symbolic, TensorValue, argument_key, describe, leaves, map_leaves, numbers_in, symbols_in
from ..symbols import evaluate
from .modes import plain_inference
from .operations import call, target_of
from .tensors import torch_type

_SCATTERS = ("index_put", "index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce")


class ShapeChecks:
    """A graph's distinct operations on dynamic shapes, kept without their weights."""

    def __init__(self) -> None:
        self._operations: dict[Hashable, tuple[Operation, set[Any]]] = {}

    def add(self, operation: Operation) -> None:
        def shape_only(leaf: Any) -> Any:
            return TensorValue(leaf.name, leaf.dtype, leaf.shape) if isinstance(leaf, TensorValue) else leaf

        key = operation.kind, argument_key(operation.arguments, lambda value: (value.dtype, value.shape))
        if key not in self._operations:
            arguments, result = map_leaves(shape_only, [operation.arguments, operation.result])
            light = replace(operation, arguments=arguments, result=result)
            self._operations[key] = light, symbols_in([arguments, result])

    def first_failure(self, sizes: dict[Any, Any], involving: Any = None) -> tuple[str, set[Any]] | None:
        """Runs each operation on tensors without elements. Returns what went wrong, and the symbols concerned."""

        def actual(number: Any) -> Any:
            return evaluate(number.expr, sizes) if isinstance(number, Symbolic) else number

        def operand(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, TensorValue)
            return torch.empty([*map(actual, leaf.shape)], dtype=torch_type(leaf.dtype)) if is_tensor else actual(leaf)

        mode = FakeTensorMode(allow_non_fake_inputs=True)
        for operation, symbols in self._operations.values():
            # Sizes that depend on the data are unknown here, and PyTorch checks them when it runs the operation.
            if not symbols <= sizes.keys() or (involving is not None and involving not in symbols):
                continue
            subject = f"{operation.label} at {operation.where}"
            try:
                _require_selected_element(operation, actual)
                _run_if_empty(operation, actual)
                with mode, plain_inference(), _quiet_fake_tensors():
                    results = leaves(call(operation, operand))
                pairs = [pair for pair in zip(leaves(operation.result), results) if isinstance(pair[0], TensorValue)]
                shapes = [([*map(actual, traced.shape)], [*found.shape]) for traced, found in pairs]
            except Exception as problem:  # Operators refuse shapes with errors of many kinds.
                return f"{subject} fails there ({describe(problem).rstrip('.')})", symbols
            if len(results) != len(leaves(operation.result)) or any(traced != found for traced, found in shapes):
                return f"{subject} gives another shape there than the one that was traced", symbols
        return None


def _require_selected_element(operation: Operation, actual: Callable[[Any], Any]) -> None:
    """In older PyTorch, the fake version of `select` doesn't check its index."""
    if operation.is_one_of("select", "select_copy"):
        index, extent = actual(operation.arguments["index"]), actual(operation.first.shape[operation.arguments["dim"]])
        if not -extent <= index < extent:
            raise IndexError(f"index {index} is out of range for an axis of size {extent}")


def _run_if_empty(operation: Operation, actual: Callable[[Any], Any]) -> None:
    """Runs the real operator if its only tensor is empty. A fake one may accept that where it shouldn't, as `min` does.

    No data is involved, so the outcome is the one that eager mode has. That also holds for a scatter into an empty
    tensor, which has no kernel to check its indices: if zeros are out of range, so is every index.
    """
    tensors, is_scatter = operation.inputs, operation.is_one_of(*_SCATTERS, *(f"{name}_" for name in _SCATTERS))
    if not operation.kind.startswith("aten::") or not (len(tensors) == 1 or is_scatter):
        return
    shapes = {tensor: [actual(extent) for extent in tensor.shape] for tensor in tensors}
    is_view = target_of(operation).is_view or "as_strided" in operation.kind
    if 0 not in shapes[tensors[0]] or operation.is_random or is_view or any(None in each for each in shapes.values()):
        return

    def operand(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, TensorValue)
        return torch.zeros(shapes[leaf], dtype=torch_type(leaf.dtype)) if is_tensor else actual(leaf)

    if all(actual(n) is not None for n in numbers_in(operation.arguments) if isinstance(n, Symbolic)):
        # The CPU may lack a kernel for the tensor's type, which says nothing about its shape.
        with plain_inference(), suppress(NotImplementedError):
            call(operation, operand)


def refuse_invalid_empty_operands(operations: Iterable[Operation]) -> None:
    """Raises an error where eager mode would on the example's sizes, although tracing didn't."""
    for operation in operations:
        try:
            _run_if_empty(operation, lambda n: n.example.node.hint if isinstance(n, Symbolic) else n)
        except (RuntimeError, IndexError, ValueError) as problem:
            raise pu.ArgumentError(
                f"{operation.where}: {operation.label} can't take an empty tensor: {describe(problem)}"
            ) from problem


@contextmanager
def _quiet_fake_tensors() -> Iterator[None]:
    """PyTorch logs a traceback for each operator that refuses its shapes, which here is an answer and not a fault."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@dataclass
class Guards:
    required: list[Any] = field(default_factory=list)
    incidental: list[Any] = field(default_factory=list)
    shape_checks: ShapeChecks = field(default_factory=ShapeChecks)
    # The arguments whose strides must be the example's, since another layout could change the result.
    fixed_layouts: set[TensorValue] = field(default_factory=set)
    fixes_offsets: bool = False  # whether they must also start where the example did in its storage
    _sorted_count: int = 0  # how many of PyTorch's own guards are in the lists

    def note_operations(self, operations: Iterable[Operation]) -> None:
        """Takes the operations as they were traced, before any pass drops one whose shape was read."""
        for operation in operations:
            if operation.is_one_of("_assert_scalar") and isinstance(operation.first, Symbolic):
                self.required.append(operation.first.expr)
            if not operation.has_schema or not symbols_in([operation.arguments, operation.result]):
                continue
            self.shape_checks.add(operation)
            if operation.is_one_of("squeeze", "squeeze_", "squeeze_copy") and (shape := operation.first.shape):
                dims = operation.arguments.get("dim", range(len(shape)))
                named = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
                for extent in [each for each in named if isinstance(each, Symbolic)]:
                    relation = sympy.Eq if extent.example.node.hint == 1 else sympy.Ne
                    self.required.append(relation(extent.expr, 1, evaluate=False))

    def note_export(self, exported: ExportedProgram, inputs: list[Any], decisions: list[Any] | None) -> None:
        """`decisions` are the model's own. If nobody watched the export, any of its guards could be one."""
        if decisions is not None:
            self.required += decisions
            # An equality may stand for a size that became a constant in the graph.
            self._sort_new_guards(inputs, lambda guard: not guard.has(sympy.Eq))
        elif not self._sort_new_guards(inputs, lambda guard: False) and symbols_in(inputs):
            # A program that was loaded from a file has its guards only as text.
            self.required += _parse_guards(getattr(exported, "_guards_code", None) or (), exported, inputs)

    def finish(self, inputs: list[Any]) -> None:
        """Adds the guards of the decompositions traced since the export, and drops those that no call can test."""
        self._sort_new_guards(inputs, lambda guard: isinstance(guard, sympy.Ne))
        symbols, environment = symbols_in(inputs), _shape_environment(inputs)

        def testable(conditions: list[Any]) -> list[Any]:
            current = [_with_replacements(each, environment) for each in conditions] if environment else []
            return [each for each in dict.fromkeys(current) if each.free_symbols and each.free_symbols <= symbols]

        self.required, self.incidental = testable(self.required), testable(self.incidental)

    def _sort_new_guards(self, inputs: list[Any], is_incidental: Callable[[Any], bool]) -> bool:
        environment = _shape_environment(inputs)
        new = [guard.expr for guard in environment.guards[self._sorted_count :]] if environment else []
        self._sorted_count += len(new)
        for guard in new:
            (self.incidental if is_incidental(guard) else self.required).append(guard)
        return bool(new)


def _shape_environment(inputs: list[Any]) -> Any:
    return next((n.example.node.shape_env for n in numbers_in(inputs) if isinstance(n, Symbolic)), None)


def _with_replacements(condition: Any, environment: Any) -> Any:
    """Uses the one symbol that tracing kept of several equal ones, without letting SymPy settle the condition."""
    if condition.is_Relational:
        sides = [environment.replace(side) for side in condition.args]
        is_trivial = sides[0] == sides[1] and isinstance(condition, sympy.Eq | sympy.Le | sympy.Ge)
        return sympy.true if is_trivial else condition.func(*sides, evaluate=False)
    return environment.replace(condition)


class SizeNames:
    """Spells SymPy's symbols as users know them, so that `s77` becomes `x.shape[0]`."""

    def __init__(self, names: list[str], inputs: list[Any]) -> None:
        self._places: list[tuple[Any, str, str]] = []  # an expression, its name in words, and its name in Python
        for name, entry in zip(names, inputs):
            if isinstance(entry, Symbolic):
                self._places.append((entry.expr, f"argument '{name}'", name))
            for axis, extent in enumerate(entry.shape if isinstance(entry, TensorValue) else ()):
                if isinstance(extent, Symbolic):
                    self._places.append((extent.expr, f"axis {axis} of '{name}'", f"{name}.shape[{axis}]"))
        self._spellings: dict[str, str] = {}
        for expr, _, code in sorted(self._places, key=lambda place: not place[0].is_Symbol):
            if len(expr.free_symbols) == 1:
                (symbol,) = expr.free_symbols
                # PyTorch lets a declared size be only `scale * symbol + shift`.
                shift, term = expr.as_coeff_Add()
                shifted = f"({code} {'-' if shift > 0 else '+'} {abs(shift)})" if shift else code
                scale = term.as_coeff_Mul()[0]
                self._spellings.setdefault(symbol.name, shifted if scale == 1 else f"({shifted} // {scale})")

    def spell(self, text: str) -> str:
        return re.sub(r"\bs\d+\b", lambda found: self._spellings.get(found[0], found[0]), text)

    def as_python(self, expr: Any) -> str:
        return self.spell(PythonPrinter().doprint(expr))

    def places(self, symbols: set[Any]) -> list[tuple[str, Any]]:
        """For each symbol, the first axis or argument that has it, in words, and the expression for its size."""
        ordered = sorted(self._places, key=lambda place: not place[0].is_Symbol)
        first = {next((place for place in ordered if symbol in place[0].free_symbols), None) for symbol in symbols}
        return [(place[1], place[0]) for place in self._places if place in first]

    def state(self, symbols: set[Any], sizes: dict[Any, Any]) -> str:
        """Such as "Axis 2 of 'x' is 5 and axis 3 of 'x' is 1"."""
        text = " and ".join(f"{words} is {evaluate(expr, sizes)}" for words, expr in self.places(symbols))
        return text[:1].upper() + text[1:]


_SIZE_OR_NUMBER = re.compile(r"L((?:\[[^\]]+\]|\.(?!size\()\w+)+)(?:\.size\(\)\[(\d+)\])?")
_SYNTAX: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow,
    ast.USub: operator.neg, ast.Not: sympy.Not, ast.And: sympy.And, ast.Or: sympy.Or,
    ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod, ast.Div: functions.FloatTrueDiv,
    ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge,
    "min": functions.Min, "max": functions.Max, "abs": sympy.Abs, "float": functions.ToFloat,
    "sym_float": functions.ToFloat, "trunc": functions.TruncToInt, "floor": functions.FloorToInt,
    "ceil": functions.CeilToInt, "round": functions.RoundToInt, "sqrt": functions.OpaqueUnaryFn_sqrt,
    "_sym_sqrt": functions.OpaqueUnaryFn_sqrt,
}  # fmt: skip


def _parse_guards(texts: Iterable[str], exported: ExportedProgram, inputs: list[Any]) -> list[Any]:
    """Reads guards such as "L['x'].size()[0] % 4 == 0"."""
    specs = [spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    entries = {spec.arg.name: entry for spec, entry in zip(specs, inputs)}
    numbers: list[Any] = []

    def numbered(found: re.Match[str]) -> str:
        words = [word.lower() for word in re.findall(r"\w+", found[1])]
        # Export drops the name of a ** parameter, and renames an argument such as `input` to `input_1`.
        spellings = ["_".join(parts) for parts in (words, [*words, "1"], words[1:])]
        entry = entries[next((each for each in spellings if each in entries), found[0])]
        number = entry if found[2] is None else entry.shape[int(found[2])]
        numbers.append(number.expr if isinstance(number, Symbolic) else sympy.sympify(number))
        return f"_{len(numbers) - 1}"

    def parsed(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return sympy.sympify(value)
            case ast.Name(name):
                return numbers[int(name[1:])]
            case ast.UnaryOp(op, operand):
                return _SYNTAX[type(op)](parsed(operand))
            case ast.BinOp(left, op, right):
                return _SYNTAX[type(op)](parsed(left), parsed(right))
            case ast.BoolOp(op, values):
                return _SYNTAX[type(op)](*map(parsed, values))
            case ast.Compare(left, [op], [right]):
                return _SYNTAX[type(op)](parsed(left), parsed(right), evaluate=False)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), args):
                return _SYNTAX[name](*map(parsed, args))
        raise KeyError(ast.unparse(node))

    guards = []
    for text in texts:
        if ".stride()" in text or ".storage_offset()" in text:
            continue
        try:
            guards.append(parsed(ast.parse(_SIZE_OR_NUMBER.sub(numbered, text), mode="eval").body))
        except (KeyError, ValueError) as unknown:
            raise pu.UnsupportedError(
                f"The saved model is valid only if {text}, and Pumice can't test that, because of {unknown}. "
                "Pass the module itself, or export it with fixed sizes."
            ) from unknown
    return guards
