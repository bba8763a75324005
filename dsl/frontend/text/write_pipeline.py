"""A Pipeline as text. Everything is written in the order it was made, since kernels and generated names follow that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from pumice.runtime.dtypes import i32
from pumice.runtime.format.program import MAX_EXTENT

from ...ir.build import const
from ...ir.expressions import ParamRef, RVarRef, SizeRef, VarRef, calls_in
from ...ir.index import TRUE
from ...ir.node import Node, Op
from ..func import Definition, Fold, Func
from ..pipeline import Pipeline, direct_uses
from ..ragged import ragged_rvars
from ..sources import Constant, Input, Source, State
from ..variables import Param
from .arrays import write_constant, write_state
from .vocabulary import Namer, listing, literal, spelling
from .write_expressions import ExpressionWriter

_AUGMENTED = {Op.ADD: "+=", Op.SUB: "-=", Op.MUL: "*="}


def write_pipeline(
    pipeline: Pipeline,
    spell_constant: Callable[[Constant], str] = write_constant,
    shared: Mapping[Source, str] | None = None,
) -> str:
    """`shared` has the constants and states that an enclosing module declares, with their names there."""
    return _PipelineWriter(pipeline, spell_constant, shared or {}).text()


def _with_shared_reductions(funcs: Sequence[Func]) -> set[Func]:
    """The Funcs whose inline reductions must be written as Funcs of their own, and those reductions.

    An inline reduction has no name in the text, but a gradient may read the Func that was lifted out for it.
    """

    def root(func: Func) -> Func:
        return func if func.parent is None else root(func.parent)

    reads = [(func, used) for func in funcs for used in direct_uses(func) if isinstance(used, Func)]
    shared = {root(used) for func, used in reads if used.parent not in (None, func)}
    return {func for func in funcs if root(func) in shared}


class _PipelineWriter:
    def __init__(
        self, pipeline: Pipeline, spell_constant: Callable[[Constant], str], shared: Mapping[Source, str]
    ) -> None:
        self._shared, self._shared_names = shared, set(shared.values())
        self._pipeline, self._names, self._spell_constant = pipeline, pipeline.names, spell_constant
        funcs = [source for source in pipeline.sources if isinstance(source, Func)]
        # Reading `until=` makes a fold's last state, and that one's next value, anew.
        folds = {func.fold for func in funcs if func.fold and func.fold.until}
        implied = {func for fold in folds for func in (fold.states[-1], fold.next_values[-1])}
        self._funcs = [func for func in funcs if func not in implied]
        self._spelled_out = _with_shared_reductions(self._funcs)
        self._parents = {func.parent for func in self._funcs if func not in self._spelled_out}
        self._outputs = set(pipeline.outputs)
        self._folds = list(dict.fromkeys(func.fold for func in self._funcs if func.fold))
        axes = _axes_of(self._funcs)
        written = [each for func in self._funcs for each in self._written(func)]
        ragged = ragged_rvars(node for each in written for node in each.expressions)
        # A ragged RVar stands for its counter, except in a Func that is spelled out, whose indices add the start.
        axes -= {rvar.counter for rvar in ragged} - _axes_of(self._spelled_out)
        axes |= {rvar for rvar in ragged if self._has_all_of(rvar.extent)}
        self._axes = sorted(axes | {fold.axis for fold in self._folds}, key=lambda axis: axis.serial)
        indices = [index for definition in written for index in definition.indices]
        arguments = [argument.name for argument in pipeline.inputs]
        namer = Namer([*self._names.values(), *pipeline.sizes, *arguments, *self._shared_names])
        self._symbols: dict[Node, str] = {
            var: namer.fresh(var.name) for var in dict.fromkeys(indices) if isinstance(var, VarRef)
        }
        self._symbols |= {axis: namer.fresh(axis.name) for axis in self._axes}
        self._lines: list[str] = []
        self._expressions = ExpressionWriter(self._lines, namer, self._names, self._symbols)
        # Funcs that exist but have no line yet. Most need no declaration: their first definition serves.
        self._undeclared: dict[Func, None] = {}

    def text(self) -> str:
        pipeline = self._pipeline
        inputs, outputs = ", ".join(map(self._input, pipeline.inputs)), list(map(self._output, pipeline.outputs))
        sizes = list(self._size_declarations())
        for var, name in self._symbols.items():
            if isinstance(var, VarRef) and name != var.name:
                self._add(f"{spelling(name)} = Var({literal(var.name)})")
        for _, write in sorted(self._events(), key=lambda event: event[0]):
            write()
        self._declare_waiting()
        if pipeline.updates:
            self._add(f"compute({', '.join(spelling(self._names[func]) for func in pipeline.updates)})")
        results = listing(outputs) if pipeline.returns_tuple else outputs[0]
        return "\n".join([f"pipeline {spelling(pipeline.name)}({inputs}) -> {results} {{", *sizes, *self._lines, "}\n"])

    def _written(self, func: Func) -> list[Definition]:
        if func not in self._spelled_out:
            return func.written
        return [definition.naming_its_rvars() for definition in func.definitions[1 if func.in_place else 0 :]]

    def _add(self, line: str) -> None:
        self._lines.append(self._expressions.indent + line)

    def _shape(self, extents: Sequence[Node] | None) -> str:
        return "" if extents is None else f"[{', '.join(self._expressions.write(extents))}]"

    def _layout(self, array: Source) -> str:
        if array.stride_nodes is None:
            return self._shape(array.extents)
        arguments = self._expressions.write(array.stride_nodes)
        if array.align is not None:
            arguments.append(f"align={array.align}")
        return f"{self._shape(array.extents)} strides({', '.join(arguments)})"

    def _input(self, argument: Input | Param) -> str:
        shape = self._layout(argument) if isinstance(argument, Input) else ""
        return f"{spelling(argument.name)}: {argument.dtype}{shape}"

    def _output(self, func: Func) -> str:
        return spelling(self._names[func]) + ("" if func.in_place else self._layout(func))

    def _size_declarations(self) -> Iterator[str]:
        arrays = [each for each in (*self._pipeline.inputs, *self._outputs) if not isinstance(each, Param)]
        written = [node for array in arrays for node in (*(array.extents or ()), *(array.stride_nodes or ()))]
        visible = [node for node in written if node.op is Op.SIZE or not self._lines]
        offsets = {size.name for size in self._pipeline.offset_sizes.values()}
        implicit = {symbol.name for extent in visible for symbol in extent.free}
        for name, size in self._pipeline.sizes.items():
            limits = [f"multiple_of={size.multiple_of}"] if size.multiple_of > 1 else []
            if size.hi < MAX_EXTENT:
                limits.append(f"max={size.hi}")
            if (limits or name not in implicit) and name not in offsets:
                yield f"    {spelling(name)} = Size({', '.join(limits)})"

    def _events(self) -> Iterator[tuple[float, Callable[[], None]]]:
        ends: dict[Fold, int] = {}
        for source in self._pipeline.sources:
            if isinstance(source, Constant | State) and source not in self._shared:
                yield source.serial, partial(self._array, source)
        for axis in self._axes:
            yield axis.serial, partial(self._axis, axis)
        for func in self._funcs:
            # Reading makes lifted reductions and a fold's states anew.
            is_lifted = func.parent is not None and func not in self._spelled_out
            if not is_lifted and not (func.fold and func in func.fold.states):
                yield func.serial, partial(self._undeclared.setdefault, func)
                for definition in self._written(func):
                    yield definition.serial, partial(self._definition, func, definition)
                    for fold in func.folds:
                        ends[fold] = max(ends.get(fold, 0), definition.serial)
        for fold in self._folds:
            yield fold.states[0].serial, partial(self._open_fold, fold)
            yield ends[fold] + 0.5, partial(self._close_fold, fold)

    def _array(self, source: Constant | State) -> None:
        self._declare_waiting()
        text = write_state(source, self._spell_constant) if isinstance(source, State) else self._spell_constant(source)
        self._add(f"{spelling(self._names[source])} = {text}")

    def _has_all_of(self, bound: Node) -> bool:
        """If no step uses a ragged RVar's position, then what only its start reads is no part of the pipeline."""
        names = {*self._pipeline.sizes, *(each.name for each in self._pipeline.inputs)}
        sources = [item for item in bound.free if isinstance(item, Source)]
        numbers = [item.name for item in bound.free if isinstance(item, SizeRef | ParamRef)]
        return all(each in self._names for each in sources) and names.issuperset(numbers)

    def _axis(self, axis: RVarRef) -> None:
        if axis.counter is not None:
            self._declare_waiting()
        bounds = axis.extent, axis.start if self._has_all_of(axis.start) else const(i32, 0)
        name, (extent, start) = self._symbols[axis], self._expressions.write(bounds)
        arguments = [extent] if name == axis.name else [literal(axis.name), extent]
        if start != "0":
            arguments.append(f"start={start}")
        if axis.counter is not None:
            arguments.append(f"max={self._expressions.write((axis.counter.extent,))[0]}")
        self._add(f"{spelling(name)} = RVar({', '.join(arguments)})")

    def _declare_waiting(self, until: Func | None = None) -> None:
        """Declares Funcs in order. The last, `until`, is about to be defined, which may be declaration enough."""
        while self._undeclared:
            func = next(iter(self._undeclared))
            del self._undeclared[func]
            name = self._names[func]
            # Lifted reductions are named after their Func's own name.
            arguments = [literal(func.name)] if name != func.name and func in self._parents else []
            if func.in_place:
                arguments.append(f"updates={spelling(func.in_place.name)}")
            elif func.extents is not None and func not in self._outputs:
                arguments.append(f"shape={listing(self._expressions.write(func.extents))}")
            if arguments or func is not until or name in self._shared_names:
                self._add(f"{spelling(name)} = Func({', '.join(arguments)})")
            if func is until:
                return

    def _definition(self, func: Func, definition: Definition) -> None:
        if func in self._parents and next(reversed(self._undeclared), func) is not func:
            self._declare_waiting()
        elif func in self._undeclared:
            self._declare_waiting(until=func)
        indices, values, operator = definition.indices, definition.values, "="
        if values[0].op in _AUGMENTED and values[0].args[:1] == func.calls(indices):
            operator, values = _AUGMENTED[values[0].op], values[0].args[1:]
        *texts, condition = self._expressions.write((*indices, *values, definition.condition))
        left, right = ", ".join(texts[: len(indices)]), texts[len(indices) :]
        right = [f"complex({', '.join(parts)})" if len(parts) == 2 else parts[0] for parts in func.grouped(right)]
        if definition.condition is not TRUE:
            right = [f"when({condition}, {listing(right) if right[1:] else right[0]})"]
        self._add(f"{spelling(self._names[func])}[{left}] {operator} {', '.join(right)}")

    def _open_fold(self, fold: Fold) -> None:
        self._declare_waiting()
        own = fold.states[:-1] if fold.until else fold.states
        states = ", ".join(spelling(self._names[state]) for state in own)
        initial = [spelling(self._names[calls_in(state.written[0].values)[0].callee]) for state in own]
        init = listing(initial) if initial[1:] else initial[0]
        until = f", until={spelling(self._names[fold.until])}[]" if fold.until else ""
        self._add(f"{states} = fold({spelling(self._symbols[fold.axis])}, init={init}{until}) {{")
        self._expressions.indent += "    "

    def _close_fold(self, fold: Fold) -> None:
        self._declare_waiting()
        results = fold.next_values[:-1] if fold.until else fold.next_values
        self._add(f"yield {', '.join(spelling(self._names[func]) for func in results)}")
        self._expressions.indent = self._expressions.indent.removeprefix("    ")
        self._add("}")


def _axes_of(funcs: Iterable[Func]) -> set[RVarRef]:
    return {axis for func in funcs for definition in func.definitions for axis in definition.rvars}
