"""Translation and graph partitioning: turns a graph into pipelines, with CPU operators between them where needed.

Operations are sorted into levels, which run in order. Even levels run on the CPU, and each odd level is one pipeline.
Every operation takes the lowest level that its inputs allow, so a graph that needs no fallback is a single pipeline.

    a = relu(x); b = inverse(a); c = exp(x); d = b + c    becomes    1: a, c    2: b    3: d
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Protocol

import pumice as pu
import sympy  # type: ignore[import-untyped]
from pumice.toolkit import MAX_EXTENT

from ..registry import lookup
from ..scope import CheckKind, DataCheck, DefinitionScope, within
from ..sizes import is_fixed, same_shape
from ..step_limits import DEFAULT_LIMIT
from ..tensor import Tensor
from .folding import can_fold, fold_operation
from .graph import (
    ForeignConstant,
    ForeignType,
    ModelGraph,
    Operation,
    OperatorSchema,
    Subgraph,
    Symbolic,
    TensorValue,
    inputs_of,
    language_type,
    leaves,
    map_leaves,
    numbers_in,
    symbols_in,
    values_in,
)
from .masks import CountedOperation, split_at_count
from .symbols import as_expression, at_least, at_most, compared_parts, magnitude, overflowing_parts

_MAX_DECOMPOSITION_DEPTH = 8
_TAKE_POSITIONS = "slice", "narrow", "slice_scatter", "pumice::cached_attention"


@dataclass
class Part:
    """A pipeline that reads `inputs`. It returns `outputs`, then a flag for each of `checks`, positive on failure.

    If it has `loop_flags`, it must be run by a `StepLimits` of those.
    """

    pipeline: pu.Pipeline
    inputs: list[TensorValue]
    outputs: list[TensorValue]
    checks: list[str]
    loop_flags: dict[int, str]
    in_place: list[TensorValue]  # the buffers and arguments that it gives their new values itself
    check_kinds: dict[str, CheckKind]  # by the text of the check's error
    looping: ModelGraph | None  # what it computes, if it has loops for which the host finds limits


@dataclass
class Fallback:
    """An operation that runs on the CPU. `reason` is empty if it handles only numbers, which needs no warning."""

    operation: Operation
    reason: str


class Decompositions(Protocol):
    """A reader's ways to spell out an operator in simpler ones."""

    def rules(self, operation: Operation) -> Sequence[Any]:
        """The ways for this operation, best first."""

    def spelled_out(self, operation: Operation, rule: Any, used: Container[TensorValue]) -> list[Operation]:
        """Operations that give those results of `operation` that are `used`. It may raise UnsupportedError."""


@dataclass
class _PartitionLevel:
    scope: DefinitionScope
    tensors: dict[TensorValue, Tensor] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)  # as they were defined, after any decomposition
    has_loops: bool = False
    imported: dict[pu.Source, TensorValue] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)
    in_place: dict[TensorValue, pu.Func] = field(default_factory=dict)  # what updates each buffer or argument


class GraphTranslator:
    def __init__(
        self,
        graph: ModelGraph,
        half_operands: bool = False,
        target: pu.Target | None = None,
        draws_seed: bool = False,
        decompositions: Decompositions | None = None,
        max_steps: int | None = DEFAULT_LIMIT,
    ) -> None:
        """With `draws_seed`, random operators run on the device, from a seed that the host draws before each call.

        `max_steps` limits the loops that state no limit. With None, the host finds one for each call.
        """
        self._seed, self._streams = _seed_operation() if draws_seed else None, count()
        self._graph, self._allow_f64 = graph, target is None or "float64" in target.features
        scope = self._adapted(
            DefinitionScope("t", half_operands, target or DefinitionScope().target, max_steps=max_steps)
        )
        self._levels: dict[int, _PartitionLevel] = defaultdict(
            lambda: _PartitionLevel(replace(scope, checks=[], loop_steps=[], halved={}, greatest={}))
        )
        self._unfolded: dict[TensorValue, Operation] = {}  # what makes each value that depends only on constants
        self._level_of: dict[Any, int] = {}  # of TensorValues and symbols; the graph's inputs have level 0
        self._sizes = _size_symbols(graph.inputs) | graph.sizes
        self._constants: dict[TensorValue, Tensor] = {}
        self._used = {*graph.roots, *[value for operation in graph.operations for value in operation.inputs]}
        self._extents: dict[Any, Any] = {}
        self._defined_bodies: dict[Subgraph, Subgraph] = {}
        self._guards, self._decompositions = graph.guards, decompositions
        bare = {entry.expr for entry in graph.inputs if isinstance(entry, Symbolic) and entry.expr.is_Symbol}
        # A position is taken not to be negative, if it wasn't in the example. The guards below test that.
        indexing = [each.arguments for each in graph.operations if each.is_one_of(*_TAKE_POSITIONS)]
        self._sizes |= {symbol for symbol in bare & symbols_in(indexing) if symbol.name in graph.example_sizes}
        self._sizes -= {symbol for symbol in bare if graph.example_sizes.get(symbol.name, 0) > MAX_EXTENT}
        for symbol in sorted(bare & self._sizes, key=str):
            self._guards.required += [at_least(symbol, 0), at_most(symbol, MAX_EXTENT)]
        self._counted: list[Operation] = []  # those whose sizes the host reads back between pipelines
        known = symbols_in(graph.inputs)
        for operation in graph.operations:
            split = split_at_count(operation)
            if split is None or split.size.expr in known or operation in graph.refused:
                self._place(operation)
            else:
                self._place_counted(operation, split)

    def _adapted(self, scope: DefinitionScope) -> DefinitionScope:
        return scope

    def _number(self, name: str) -> pu.Expr:
        return pu.Size(name)

    def _input(self, value: TensorValue) -> pu.Input:
        return pu.Input(identifier(value.name), language_type(value.dtype), self._shape(value))

    def _place_counted(self, operation: Operation, split: CountedOperation) -> None:
        self._used.update(value for step in (*split.before, *split.after) for value in step.outputs)
        for step in split.before:
            self._place(step)
        if split.size.expr not in self._sizes:  # Two uses of one mask may share their size.
            counted = self._level_of[split.before[-1].result]
            number = self._level_of[split.size.expr] = counted + counted % 2
            self._levels[number].fallbacks.append(Fallback(split.read_back, ""))
            self._sizes.add(split.size.expr)
            self._counted.append(operation)
        for step in split.after:
            self._place(step)

    def _place(self, operation: Operation) -> None:
        sources = [*operation.inputs, *symbols_in(operation.arguments)]
        earliest = max((self._level_of.get(source, 0) for source in sources), default=0)
        number = earliest | 1
        checks = self._levels[number].scope.checks
        checks_before = len(checks)
        is_constant = can_fold(operation, lambda value: value.constant is not None or value in self._unfolded)
        try:
            if operation in self._graph.refused:
                raise pu.UnsupportedError(self._graph.refused[operation])
            self._levels[number].operations += self._translate(operation, number, ())
            self._unfolded |= dict.fromkeys(operation.outputs if is_constant else (), operation)
        except pu.UnsupportedError as refusal:
            del checks[checks_before:]
            for value in operation.outputs:
                self._levels[number].tensors.pop(value, None)
            if is_constant and operation.outputs:  # Folding left it for its size, but that is better than the CPU.
                return fold_operation(self._graph, operation, self._unfolded)
            number = earliest + earliest % 2
            handles_tensors = operation.inputs or operation.outputs
            self._levels[number].fallbacks.append(Fallback(operation, str(refusal) if handles_tensors else ""))
            self._level_of |= dict.fromkeys(symbols_in(operation.result) - symbols_in(operation.arguments), number)
            self._sizes |= _size_symbols(operation.outputs)
        self._level_of.update(dict.fromkeys(operation.outputs, number))

    def _translate(self, operation: Operation, number: int, outer: tuple[str, ...]) -> list[Operation]:
        """Returns the operations whose definitions were applied."""
        if operation.is_random:
            self._check_random(operation)
        if symbols_in([operation.arguments, operation.result]) - self._sizes:
            raise pu.UnsupportedError("a size or a number in it depends on the data")
        for value in (*operation.inputs, *operation.outputs):
            if language_type(value.dtype) is pu.f64 and value.constant is None and not self._allow_f64:
                raise pu.UnsupportedError("the device has no float64")
        try:
            self._apply_definition(operation, number)
        except pu.UnsupportedError as refusal:
            if operation.kind in outer or len(outer) > _MAX_DECOMPOSITION_DEPTH:
                raise
            return self._decompose(operation, number, (*outer, operation.kind), refusal)
        self._levels[number].has_loops |= operation.is_one_of("pumice::loop")
        bodies = {name: each for name, each in operation.arguments.items() if isinstance(each, Subgraph)}
        defined = {name: self._defined_bodies.get(each, each) for name, each in bodies.items()}
        return [replace(operation, arguments=operation.arguments | defined) if defined else operation]

    def _check_random(self, operation: Operation) -> None:
        if operation.arguments.get("train") or operation.arguments.get("training"):
            raise pu.UnsupportedError("it is random in training; call .eval() on the model")
        if self._seed is None:
            raise pu.UnsupportedError("it is random")
        if operation.arguments.get("generator") is not None:
            raise pu.UnsupportedError("it is random, and has a generator of its own")

    def _new_stream(self, number: int) -> tuple[pu.Expr, int]:
        if self._seed is None:
            raise pu.UnsupportedError("it is random")
        return self._tensor(self._seed.result, number)[()], next(self._streams)

    def _apply_definition(self, operation: Operation, number: int) -> None:
        definition = lookup(operation.kind, operation.is_complex) if operation.has_schema else None
        if definition is None:
            raise pu.UnsupportedError("it has no definition" + (" for complex tensors" if operation.is_complex else ""))
        level, schema = self._levels[number], operation.schema or OperatorSchema()
        given = {name: value for name, value in operation.arguments.items() if name not in schema.placement}
        level.scope.name, level.scope.new_stream = identifier(operation.name), partial(self._new_stream, number)
        checks_before = len(level.scope.checks)
        with within(level.scope), pu.located(operation.where):
            arguments = {
                name: map_leaves(partial(self._operand, operation, name, number), each) for name, each in given.items()
            }
            try:
                results = definition.apply(
                    arguments, [name for name in given if schema.defaults.get(name, ...) == given[name]]
                )
                self._record(operation, leaves(results), level)
            except (pu.DefinitionError, pu.UnsupportedError) as problem:
                del level.scope.checks[checks_before:]
                raise pu.UnsupportedError(str(problem).removeprefix(f"{operation.where}: ")) from problem

    def _record(self, operation: Operation, results: list[Any], level: _PartitionLevel) -> None:
        expected = leaves(operation.result)
        if len(results) != len(expected):
            raise pu.UnsupportedError(f"its definition gives {len(results)} results, not {len(expected)}")
        for value, result in zip(expected, results):
            if value is None or (len(expected) > 1 and value not in self._used):
                continue
            if not isinstance(value, TensorValue) or not isinstance(result, Tensor) or not _agree(value, result):
                raise pu.UnsupportedError(f"its definition gives {result!r} where {self._graph.source} gives {value!r}")
            # The graph's own spelling of a dynamic shape is simplified, and the same wherever it occurs.
            level.tensors[value] = Tensor(result.source, self._shape(value), result.data, result.splat)

    def _decompose(
        self, operation: Operation, number: int, outer: tuple[str, ...], refusal: Exception
    ) -> list[Operation]:
        checks = self._levels[number].scope.checks
        checks_before, failures = len(checks), []
        if self._decompositions is None:
            raise refusal
        for rule in self._decompositions.rules(operation):
            step = None
            try:
                steps = self._decompositions.spelled_out(operation, rule, self._used)
                self._used.update(value for each in steps for value in each.inputs)
                defined = []
                for step in steps:
                    defined += self._translate(step, number, outer)
                return defined
            except pu.UnsupportedError as problem:
                del checks[checks_before:]
                if step is None or step.kind != operation.kind:
                    failures.append((step, problem))
        if not failures:
            raise refusal
        step, cause = failures[0]
        if not operation.has_schema:
            raise cause
        if step is None or lookup(operation.kind, operation.is_complex) is not None:
            why = str(cause) if step is None else f"its decomposition needs {step.label}, and {cause}"
            raise pu.UnsupportedError(f"{refusal}, and {why}") from cause
        # Of a chain of decompositions, only the last link is worth naming.
        is_deepest = not str(cause).startswith("it needs ")
        raise pu.UnsupportedError(f"it needs {step.label}, and {cause}" if is_deepest else str(cause)) from cause

    def _shape(self, value: TensorValue) -> list[Any]:
        return [self._extent(extent) if isinstance(extent, Symbolic) else extent for extent in value.shape]

    def _extent(self, number: Symbolic) -> Any:
        """An extent fits 32 bits, so its sums and products do. What it divides or compares may not."""
        expr = number.expr
        if number.is_guarded_to_be_one:  # Definitions stretch only an axis that they can see to be 1.
            self._guards.required.append(sympy.Eq(expr, 1, evaluate=False))
            return 1
        if expr not in self._extents:
            for part in sorted(compared_parts(expr), key=str):
                self._require_fit(part, pu.i32)
            self._extents[expr] = as_expression(expr, named=self._number)
        return self._extents[expr]

    def _require_fit(self, expr: Any, dtype: pu.DType) -> None:
        """Guards against overflow. A call that fails the guard gets a variant, in which the number is a constant."""
        for part in sorted(overflowing_parts(expr, dtype), key=str):
            self._guards.required.append(at_most(part, int(dtype.max)))
            if not part.is_nonnegative:
                self._guards.required.append(at_least(part, -int(dtype.max)))

    def _operand(self, operation: Operation, parameter: str, number: int, leaf: Any) -> Any:
        if isinstance(leaf, TensorValue):
            return self._tensor(leaf, number)
        if isinstance(leaf, Symbolic):
            return self._dynamic_number(operation, parameter, leaf)
        if isinstance(leaf, Subgraph):
            return partial(self._call, leaf, number)
        return language_type(leaf) if isinstance(leaf, ForeignType) else leaf

    def _call(self, subgraph: Subgraph, number: int, *arguments: Tensor) -> list[Tensor]:
        """Translates the body of a branch or a loop. A definition may ask for that more than once."""
        level, body, defined = self._levels[number], subgraph.graph, []
        name = level.scope.name
        level.tensors.update(zip(body.inputs, arguments, strict=True))
        self._used.update(body.roots, *[operation.inputs for operation in body.operations])
        for operation in body.operations:
            try:
                defined += self._translate(operation, number, ())
            except pu.UnsupportedError as refusal:
                raise pu.UnsupportedError(f"its body has {operation.label}, and {refusal}") from refusal
        level.scope.name, self._defined_bodies[subgraph] = name, Subgraph(replace(body, operations=defined))
        return [self._tensor(value, number) for value in body.outputs]

    def _dynamic_number(self, operation: Operation, parameter: str, number: Symbolic) -> Any:
        """A number that is computed from sizes.

        A position or a count, as in `x[: 2 * n]`, is index arithmetic, which has 32 bits. A number that joins a
        tensor's elements, as in `x / n**2`, gets 64 bits unless 32 are enough for all sizes.
        """
        expr = number.expr
        if number in numbers_in([operation.inputs, operation.outputs]):
            return self._extent(number)
        is_index = operation.schema is not None and parameter in operation.schema.integers
        integer = pu.i32 if is_index or magnitude(expr) <= pu.i32.max else pu.i64
        real = pu.f64 if any(value.dtype is pu.f64 for value in operation.outputs) else pu.f32
        self._require_fit(expr, integer)
        return as_expression(expr, integer, real, self._number)

    def _tensor(self, value: TensorValue, number: int) -> Tensor:
        if isinstance(value.constant, ForeignConstant):
            raise pu.UnsupportedError(value.constant.reason)
        if value.constant is not None:
            if value not in self._constants:
                with within(self._levels[number].scope):
                    self._constants[value] = Tensor.constant(value.constant, identifier(value.name))
            return self._constants[value]
        level = self._levels[number]
        if value not in level.tensors:
            tensor = Tensor(self._input(value))
            level.tensors[value], level.imported[tensor.source] = tensor, value
        return level.tensors[value]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for _, level in sorted(self._levels.items()) for fallback in level.fallbacks]

    def steps(self, name: str) -> list[Part | Fallback]:
        """The steps in the order in which they run. Each part returns only what later steps and the caller need."""
        in_place = {old for level in self._levels.values() for old in level.in_place}
        updates = [new for old, new in self._graph.updates.items() if old not in in_place]
        needed = dict.fromkeys(values_in([self._graph.outputs, updates]))
        steps: list[Part | Fallback] = []
        for number, level in sorted(self._levels.items(), reverse=True):
            for fallback in reversed(level.fallbacks):
                needed |= dict.fromkeys(fallback.operation.inputs)
                steps.append(fallback)
            outputs = [value for value in needed if self._level_of.get(value) == number and value.constant is None]
            if number % 2 and (outputs or level.scope.checks or level.in_place):
                part = self._part(name if number == 1 else f"{name}_{number // 2}", number, outputs)
                needed |= dict.fromkeys([*part.inputs, *(part.looping.inputs if part.looping else ())])
                steps.append(part)
        if self._seed is not None and self._seed.result in needed:
            steps.append(Fallback(self._seed, ""))
        return steps[::-1]

    def whole(self, name: str) -> Part:
        """One pipeline with the model's own signature: its inputs and buffers in, its outputs and their updates out."""
        self.require_one_pipeline()
        return self._part(name, 1, self._graph.roots, values_in([self._graph.inputs, list(self._graph.state)]))

    def require_one_pipeline(self) -> None:
        if self._counted:
            raise pu.UnsupportedError(
                f"{self._counted[0].where}: {self._counted[0].label} gives a shape that depends on the data, so the "
                "model can't be one pipeline. Use nn.compile, or torch.nonzero_static with a fixed size."
            )

    def _output_tensors(self, number: int, outputs: list[TensorValue]) -> list[Tensor]:
        return [self._tensor(value, number) for value in outputs]

    def _flagged(self, checks: list[DataCheck]) -> list[DataCheck]:
        """Those that the pipeline reports by a result."""
        return checks

    def _part(
        self,
        name: str,
        number: int,
        outputs: list[TensorValue],
        inputs: list[Any] | None = None,
        names: Sequence[str] = (),
    ) -> Part:
        """`inputs` are TensorValues and Params, and `names` are those of the outputs."""
        level = self._levels[number]
        funcs: list[pu.Func] = []
        for position, tensor in enumerate(self._output_tensors(number, outputs)):
            funcs.append(_as_output(tensor, names[position] if names else f"output_{position}", funcs))
        flagged = self._flagged(level.scope.checks)
        funcs += [check.failed for check in flagged]
        listed: Any = inputs and [
            each if isinstance(each, pu.Param) else self._tensor(each, number).source for each in inputs
        ]
        returned = funcs[0] if len(funcs) == 1 and inputs is not None else funcs
        pipeline = pu.Pipeline(identifier(name), listed, returned, updates=list(level.in_place.values()))
        loops = {n: check.limit for n, check in enumerate(flagged, len(outputs)) if check.limit}
        arrays = [level.imported[each] for each in pipeline.inputs if isinstance(each, pu.Input)]
        kinds, looping = {check.text: check.kind for check in level.scope.checks}, None
        if level.has_loops and level.scope.max_steps is None:
            whole = replace(self._graph, state={}, updates={}, sizes=self._sizes)
            looping = replace(whole, inputs=inputs_of(level.operations), operations=level.operations, outputs=outputs)
        return Part(pipeline, arrays, outputs, [c.text for c in flagged], loops, list(level.in_place), kinds, looping)


def _seed_operation() -> Operation:
    seed = TensorValue("seed_of_call", pu.i64, ())
    return Operation(seed.name, "aten::randint.low", {"low": pu.i64.min, "high": pu.i64.max, "size": []}, seed, "")


def _as_output(tensor: Tensor, name: str, others: list[pu.Func]) -> pu.Func:
    """The tensor's own Func if that can be an output, which spares a copy."""
    func = tensor.source
    has_its_shape = func.extents is not None and same_shape(func.shape, tensor.shape)
    if not isinstance(func, pu.Func) or not has_its_shape or func.fold or func.in_place or func in others:
        return tensor.func(name)
    func.name = name
    return func


def _size_symbols(entries: list[Any]) -> set[Any]:
    """The symbols that are known not to be negative, and so can be Sizes."""
    return symbols_in(values_in(entries)) | {symbol for symbol in symbols_in(entries) if symbol.is_nonnegative}


def _agree(value: TensorValue, tensor: Tensor) -> bool:
    pairs = [(a, b) for a, b in zip(value.shape, tensor.shape) if isinstance(a, int) and is_fixed(b)]
    same_rank = len(value.shape) == tensor.ndim
    return tensor.dtype is value.dtype and same_rank and all(a == b for a, b in pairs)


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)
