"""Translation of graphs that change their buffers or arguments, into pipelines that do so in place.

`GraphTranslator` gives each new value as an output, which costs a copy of the whole array at every call.

In PyTorch, a failed check stops the model before its later writes. Kernels go on, so each write is made conditional on
the checks that come before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pumice as pu

from ..contents import Contents, is_uniform
from ..ops.views import reshaped_index
from ..ops.writes import Scatter, as_scatter, into_view, overlaid
from ..scope import DefinitionScope, within
from ..tensor import Tensor, define, index_test, index_vars
from .checks import CheckingTranslator, have_passed
from .editing import derived
from .graph import ModelGraph, Operation, Symbolic, TensorValue, language_type, map_leaves, symbols_in, values_in
from .in_place import WRITES, Write, WriteChain, axis_order, index_operands, with_indices_first, write_chains
from .translate import identifier


class InPlaceTranslator(CheckingTranslator):
    """Writes to a buffer, or to part of an argument, go straight into its array. Other new values are still outputs."""

    def __init__(self, graph: ModelGraph, *options: Any) -> None:
        _copy_returned_state(graph)
        self._chains = write_chains(graph)
        self._writes = {write.operation for chain in self._chains.values() for write in chain.writes}
        self._placed: dict[Operation, int] = {}
        self._passed: dict[tuple[int, int], pu.Expr | None] = {}
        graph.operations = with_indices_first(graph, self._writes)
        super().__init__(graph, *options)
        if not self.fallbacks:
            self._overwrite([old for old in graph.updates if old in graph.state])

    def _place(self, operation: Operation) -> None:
        if len(self._writes) > 1 and operation in self._writes and self._writes.isdisjoint(self._placed):
            self._check_ahead()
        check_counts = {number: len(level.scope.checks) for number, level in self._levels.items()}
        super()._place(operation)
        number = self._placed[operation] = max((self._level_of.get(each, 0) for each in operation.outputs), default=0)
        chain = self._chains.get(operation.result) if isinstance(operation.result, TensorValue) else None
        if number % 2 == 0 or (chain is None and operation not in self._writes):
            return
        level, result = self._levels[number], operation.result
        with within(level.scope), pu.located(operation.where):
            may_write = self._have_passed(number, check_counts.get(number, 0)) if chain else None
            if chain is not None and (func := self._updating(chain, number, may_write)) is not None:
                level.tensors[result], level.in_place[chain.old] = Tensor(func, self._shape(result)), func
            elif (
                operation in self._writes
                and (tensor := overlaid(operation.kind, *self._operands(operation, number))) is not None
            ):
                level.tensors[result] = tensor

    def _check_ahead(self) -> None:
        """Adds the checks of all the writes whose indices are known, so that those writes can share one condition."""
        level = self._levels[1]
        level.scope.checks_in_kernels = False
        for write in [each for each in self._graph.operations if each in self._writes]:
            for index, axis, wraps in index_operands(write):
                is_known = index in level.tensors or index in self._graph.inputs or index in self._graph.state
                if is_known and index.dtype.kind != "float" and write.first.is_fixed and 0 not in write.first.shape:
                    with within(level.scope), pu.located(write.where):
                        index_test(self._tensor(index, 1), write.first.shape[axis], wraps)

    def _have_passed(self, number: int, count: int) -> pu.Expr | None:
        """Whether a level's first `count` checks have."""
        if (number, count) not in self._passed:
            self._passed[number, count] = have_passed(self._levels[number].scope.checks[:count])
        return self._passed[number, count]

    def _operands(self, operation: Operation, number: int) -> tuple[Tensor, dict[str, Any]]:
        (_, x), *rest = [
            (name, map_leaves(partial(self._operand, operation, name, number), each))
            for name, each in operation.arguments.items()
        ]
        return x, dict(rest)

    def _updating(self, chain: WriteChain, number: int, may_write: pu.Expr | None) -> pu.Func | None:
        """A Func that makes these writes in place, unless a later step or the caller still needs the old value."""
        if chain.old in self._graph.roots or any(self._placed.get(each, number + 1) > number for each in chain.readers):
            return None
        if any(self._placed[write.operation] != number for write in chain.writes):
            return None
        runs = {self._tensor(each, number).source for each in chain.runs}
        scatters = [self._scatter(write, number, runs) for write in chain.writes]
        old = self._tensor(chain.old, number).source
        if None in scatters or not isinstance(old, pu.Input):
            return None
        func = pu.Func(f"{identifier(old.name)}_written", updates=old)
        for scatter in filter(None, scatters):
            scatter.only_if(may_write).apply(func)
        return func

    def _scatter(self, write: Write, number: int, runs: set[pu.Source]) -> Scatter | None:
        scatter = as_scatter(write.operation.kind, *self._operands(write.operation, number), runs)
        for view in write.through:
            x, given = self._operands(view, number)
            if scatter is None:
                break
            if view.is_one_of(*WRITES):
                scatter = into_view(scatter, x, **{name: each for name, each in given.items() if name != "src"})
            elif (order := axis_order(view)) is not None:
                scatter = replace(scatter, at=tuple(scatter.at[axis] for axis in order))
            else:
                scatter = replace(scatter, at=reshaped_index(scatter.at, x.shape, tuple(self._shape(view.result))))
        return scatter

    def _overwrite(self, changed: list[TensorValue]) -> None:
        """Writes in place the new values that replace a whole array."""
        level = self._levels[1]
        for old in [each for each in changed if each not in level.in_place]:
            target, new = self._tensor(old, 1).source, self._tensor(self._graph.updates[old], 1)
            assert isinstance(target, pu.Input)
            func, index = pu.Func(f"{identifier(target.name)}_written", updates=target), index_vars(target.ndim)
            Scatter(index, new[index]).only_if(self._have_passed(1, len(level.scope.checks))).apply(func)
            level.in_place[old] = func


@dataclass
class ModuleSources:
    """What the pipelines of one module share."""

    constants: dict[Contents, pu.Source] = field(default_factory=dict)
    states: dict[str, pu.State] = field(default_factory=dict)

    def state(self, name: str, dtype: pu.DType, start: Any) -> pu.State:
        if name not in self.states:
            init = start.flat[0] if start.size and is_uniform(start) else start
            self.states[name] = pu.State(name, dtype, start.shape, init=init)
        return self.states[name]


class MethodTranslator(InPlaceTranslator):
    """One method of a module. Its buffers are States."""

    def __init__(self, graph: ModelGraph, shared: ModuleSources, names: Sequence[str] | None, *options: Any) -> None:
        """With `names` for the arguments, the result will be called as an entry, and so its integers are Params."""
        given = [pair for pair in zip(graph.inputs, names or ()) if isinstance(pair[0], TensorValue | Symbolic)]
        self._shared, self._names = shared, {each: _apart_from_state(name, graph) for each, name in given}
        numbers = [each for each in graph.inputs if isinstance(each, Symbolic) and each.expr.is_Symbol]
        sizes = symbols_in(values_in(graph.inputs))
        self.params = {
            each.expr.name: pu.Param(identifier(self._names[each]), pu.i32)
            for each in numbers
            if names is not None and each.expr not in sizes
        }
        super().__init__(graph, *options)
        if names is not None and not self.fallbacks:
            self._overwrite(list(graph.updates))

    @classmethod
    def sharing(cls, shared: ModuleSources, names: Sequence[str] | None = None) -> Callable[..., MethodTranslator]:
        """A constructor that takes just what `GraphTranslator`'s does."""
        return lambda graph, *options: cls(graph, shared, names, *options)

    def _adapted(self, scope: DefinitionScope) -> DefinitionScope:
        return replace(super()._adapted(scope), constants=self._shared.constants)

    def _number(self, name: str) -> pu.Expr:
        return self.params[name] if name in self.params else super()._number(name)

    def _input(self, value: TensorValue) -> pu.Input:
        if value in self._graph.state:
            name, start = self._graph.state[value]
            return self._shared.state(name, language_type(value.dtype), start)
        return super()._input(replace(value, name=self._names.get(value) or _apart_from_state(value.name, self._graph)))

    def _output_tensors(self, number: int, outputs: list[TensorValue]) -> list[Tensor]:
        """A module's States are in plain view, so the remaining checks go with the first output if there is one."""
        tensors = [self._tensor(value, number) for value in outputs]
        if not self._remaining_checks(number) or not tensors or tensors[0].is_empty:
            return super()._output_tensors(number, outputs)
        return [define(tensors[0].shape, lambda i: self._checked(number, tensors[0][i])), *tensors[1:]]

    def _state_for_checks(self, new: pu.State) -> pu.State:
        return self._shared.states.setdefault(new.name, new)

    def entry(self, name: str, output_names: Sequence[str]) -> pu.Pipeline:
        """One pipeline that takes the method's tensors and integers, and returns its tensors."""
        self.require_one_pipeline()
        given = [each for each in self._graph.inputs if isinstance(each, TensorValue | Symbolic)]
        inputs = [each if isinstance(each, TensorValue) else self.params.get(str(each)) for each in given]
        named = [(each, own) for each, own in zip(self._graph.outputs, output_names) if isinstance(each, TensorValue)]
        if not named and not self._levels[1].in_place and not self._levels[1].scope.checks:
            raise pu.ArgumentError(f"{name} returns no tensor and changes none. Leave it out.")
        listed = [each for each in inputs if each is not None]
        names = [_apart_from_state(own, self._graph) for _, own in named]
        return self._part(name, 1, [each for each, _ in named], listed, names).pipeline


def _apart_from_state(name: str, graph: ModelGraph) -> str:
    """A State has its buffer's name, so an argument or a result of the same name gains an underscore."""
    while any(name == buffer for buffer, _ in graph.state.values()):
        name += "_"
    return name


def _copy_returned_state(graph: ModelGraph) -> None:
    """A result or a new value that is an old one must be taken before that is overwritten."""
    copies = {
        old: replace(old, name=f"{old.name}_before") for old in graph.roots if old in (*graph.state, *graph.updates)
    }
    origin = Operation("", "", {}, None, "")
    graph.operations[:0] = [derived(origin, "aten::clone.default", {"self": old}, new) for old, new in copies.items()]
    graph.outputs, graph.updates = map_leaves(
        lambda leaf: copies.get(leaf, leaf) if isinstance(leaf, TensorValue) else leaf, [graph.outputs, graph.updates]
    )
