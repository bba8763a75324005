"""A pipeline: outputs, everything that they use, and a calling order for the inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import lcm
from typing import Any

from pumice.runtime.errors import DefinitionError

from ..ir.expressions import Dimension, Parameter, ParamRef, RVarRef, SizeRef
from ..ir.node import Node
from .derived import formula_of
from .func import Func
from .location import checked_name, definition_error
from .sources import Input, Source, State
from .strides import offset_size, stride_sizes, with_strides
from .variables import Param

MAX_STAGES = 20_000
TOO_MANY_STAGES = f"over the limit of {MAX_STAGES:,}; step through what repeats with an RVar, or split the pipeline"


def direct_uses(source: Source) -> list[Source]:
    """What `source` reads, and for a fold's state its fellow states and their next values, in creation order."""
    if not isinstance(source, Func):
        return []
    used = {item for each in source.definitions for item in each.free if isinstance(item, Source)}
    if source.fold is not None and source in source.fold.states:
        used.update(source.fold.states, source.fold.next_values)
    return sorted(used - {source}, key=lambda item: item.serial)


def upstream(roots: Iterable[Source]) -> list[Source]:
    """`roots` and all that they use, producers first. A fold's states and then its body stand together."""
    order: list[Source] = []
    seen: set[Source] = set()
    stack: list[tuple[list[Source], Iterator[Source]]] = [([], iter(roots))]
    while stack:
        source = next((used for used in stack[-1][1] if used not in seen), None)
        if source is None:
            order += stack.pop()[0]
        else:
            group = _fold_members(source)
            seen.update(group)
            stack.append((group, iter([used for member in group for used in direct_uses(member)])))
    return order


def _fold_members(source: Source, depth: int = 0) -> list[Source]:
    """The fold that is `depth` folds down around `source`, with those inside it: its states, and then its body."""
    if not isinstance(source, Func) or len(source.folds) <= depth:
        return [source]
    fold = source.folds[depth]
    members: dict[Source, None] = dict.fromkeys(fold.states)

    def visit(func: Source) -> None:
        if func not in members and isinstance(func, Func) and fold in func.folds:
            group = _fold_members(func, depth + 1)
            for used in [used for member in group for used in direct_uses(member) if used not in group]:
                visit(used)
            members.update(dict.fromkeys(group))

    # What decides whether the fold stops comes first, so that the rest of a step can depend on that.
    for func in (*(fold.next_values[-1:] if fold.until else ()), *fold.next_values, source):
        visit(func)
    return list(members)


def unique_names(sources: Iterable[Source], taken: Iterable[str] = ()) -> dict[Source, str]:
    """Inputs keep their names. Other repeated names gain _1, _2... in creation order."""
    ordered = sorted(sources, key=lambda source: (not isinstance(source, Input), source.serial))
    used, written = set(taken), {source.name for source in ordered}
    names: dict[Source, str] = {}
    last_suffix: dict[str, int] = {}
    for source in ordered:
        name = source.name
        while name in used or (name != source.name and name in written):
            last_suffix[source.name] = last_suffix.get(source.name, 0) + 1
            name = f"{source.name}_{last_suffix[source.name]}"
        used.add(name)
        names[source] = name
    return names


class Pipeline:
    """Fixes a name and a signature. `outputs` is a Func, or a list of them for a call that returns a tuple.

    `updates` lists Funcs that update a State or an Input in place, and that a call computes but doesn't return.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Input | Param] | None,
        outputs: Func | Sequence[Func],
        *,
        updates: Sequence[Func] = (),
    ) -> None:
        self.name = checked_name(name, "pu.Pipeline")
        self.returns_tuple = not isinstance(outputs, Func)
        self.updates = _checked_updates(updates)
        self.outputs = () if self.updates and outputs in ([], ()) else _checked_outputs(outputs)
        self.sources = upstream((*self.outputs, *self.updates))
        self.states = tuple(sorted((each for each in self.sources if isinstance(each, State)), key=lambda s: s.serial))
        if (count := sum(len(each.definitions) for each in self.sources if isinstance(each, Func))) > MAX_STAGES:
            raise definition_error(f"{name} has {count:,} definitions, {TOO_MANY_STAGES}")
        symbols = _symbols(self.sources)
        used: list[Input | Param] = [source for source in self.sources if isinstance(source, Input)]
        in_strides = _stride_symbols([*self.outputs, *[each for each in used if isinstance(each, Input)]])
        used += [Param.of(node) for node in symbols | in_strides if isinstance(node, ParamRef) and not formula_of(node)]
        if inputs is None:
            declared = [each for func in self.sources if isinstance(func, Func) for each in func.arguments]
            used = list({_declaration(argument): argument for argument in (*used, *declared)}.values())
        used = [argument for argument in used if not isinstance(argument, State)]
        used.sort(key=lambda argument: _declaration(argument).serial)
        self.inputs = tuple(used) if inputs is None else _checked_inputs(inputs, used)
        arrays = [argument for argument in self.inputs if isinstance(argument, Input)]
        symbols |= _symbols(arrays)
        strided = with_strides((*arrays, *self.outputs))
        # Each expression that the host computes for a shape or an RVar, with the Param that stands for it.
        self.derived = {
            formula: each for each in sorted(filter(formula_of, symbols), key=repr) if (formula := formula_of(each))
        }
        self.sizes = _merged_sizes(symbols | _stride_symbols(strided))
        self._check_signature()
        scalars = [argument.name for argument in self.inputs if isinstance(argument, Param)]
        self.names = unique_names({*self.sources, *arrays}, [*scalars, *self.sizes])
        # The Sizes that no caller names, since they come from where the arrays lie.
        self.stride_sizes = stride_sizes(strided, symbols)
        self.offset_sizes = {array: offset_size(array, self.names[array]) for array in strided}
        for size in self.offset_sizes.values():
            if self.sizes.setdefault(size.name, size.dimension) is not size.dimension or size.name in scalars:
                raise definition_error(f"the name {size.name} is needed for that array's offset; rename what has it")

    @property
    def layout_sizes(self) -> set[str]:
        return {*self.stride_sizes, *[size.name for size in self.offset_sizes.values()]}

    def uses(self, source: Source) -> list[Source]:
        """What one of `sources` reads directly."""
        return direct_uses(source)

    def _check_signature(self) -> None:
        declared: dict[str, str] = dict.fromkeys(self.sizes, "a size")
        for argument in (*self.inputs, *self.states):
            where = _declaration(argument).where
            if argument.name in declared:
                raise DefinitionError(
                    f"{where}: the name {argument.name} is already taken ({declared[argument.name]}); rename one"
                )
            declared[argument.name] = where
        updated: dict[Source, Func] = {}
        for func in self.sources:
            if isinstance(func, Func) and func.in_place and updated.setdefault(func.in_place, func) is not func:
                raise DefinitionError(
                    f"{func.where}: {func.name} and {updated[func.in_place].name} both update {func.in_place.name} in "
                    "place; put all the updates in one Func"
                )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(item.name for item in items) for items in (self.inputs, self.outputs))
        return f"Pipeline {self.name}({inputs}) -> {outputs}"


Outputs = Func | Sequence[Func] | Pipeline


def as_pipeline(outputs: Outputs) -> Pipeline:
    if isinstance(outputs, Pipeline):
        return outputs
    if isinstance(outputs, Mapping):
        raise definition_error(f'this takes one pipeline, not {outputs!r:.80}; pass an entry, as in module["name"]')
    return Pipeline(_checked_outputs(outputs)[0].name, None, outputs)


@contextmanager
def refusing_deep_nesting(pipeline: Pipeline) -> Iterator[None]:
    """Values are walked without recursion, but index arithmetic and loop nests are not."""
    try:
        yield
    except RecursionError:
        raise DefinitionError(
            f"{(*pipeline.outputs, *pipeline.updates)[0].where}: {pipeline.name} nests index arithmetic, or stages "
            "inside stages, too deeply (about 100 levels are safe); give some of its Funcs a shape and compute_root()"
        ) from None


def _declaration(argument: Input | Param) -> Input | Parameter:
    return argument if isinstance(argument, Input) else argument.node.parameter


def _checked_outputs(outputs: object) -> tuple[Func, ...]:
    funcs = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
    if not funcs or not all(isinstance(func, Func) for func in funcs) or len(set(funcs)) < len(funcs):
        raise definition_error(f"outputs must be a Func or a list of distinct Funcs, not {outputs!r}")
    for func in funcs:
        if not func.definitions:
            raise DefinitionError(f"{func.where}: output {func.name} is never defined; write {func.name}[...] = ...")
        if func.extents is None and func.ndim:
            raise DefinitionError(
                f'{func.where}: output {func.name} needs a shape, as in pu.Func("{func.name}", shape=...)'
            )
        if func.fold is not None and (func.fold.parent or func not in func.fold.states):
            raise DefinitionError(
                f"{func.where}: {func.name} exists only inside its fold's step, so it can't be an output"
            )
    return funcs


def _checked_updates(updates: object) -> tuple[Func, ...]:
    if not isinstance(updates, list | tuple) or not all(isinstance(each, Func) and each.in_place for each in updates):
        raise definition_error(f"updates= takes a list of Funcs made with pu.Func(name, updates=...), not {updates!r}")
    return _checked_outputs(updates) if updates else ()


def _checked_inputs(given: object, used: list[Input | Param]) -> tuple[Input | Param, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(item, Input | Param) for item in given):
        raise definition_error(f"a Pipeline's inputs must be a list of Inputs and Params, not {given!r}")
    if states := [item.name for item in given if isinstance(item, State)]:
        raise definition_error(f"{states[0]} is a State, which no call passes; leave it out of the Pipeline's inputs")
    listed = set(map(_declaration, given))
    if missing := [argument.name for argument in used if _declaration(argument) not in listed]:
        raise definition_error(f"the outputs use {', '.join(missing)}; add that to the Pipeline's inputs")
    return tuple(given)


def _symbols(sources: Iterable[Source]) -> set[Node]:
    free: set[Any] = set()
    for source in sources:
        free.update(*[extent.free for extent in source.extents or ()])
        if isinstance(source, Func):
            free.update(*[definition.free.union(definition.rvars) for definition in source.definitions])
            free.update([source.fold.axis] if source.fold else [])
    symbols = {item for item in free if isinstance(item, Node)}
    axes = [symbol for symbol in symbols if isinstance(symbol, RVarRef)]
    symbols = symbols.union(*[axis.start.free | axis.extent.free for axis in axes])
    return symbols.union(*[formula.free for each in symbols if (formula := formula_of(each))])


def _stride_symbols(arrays: Iterable[Source]) -> set[Node]:
    return {symbol for array in arrays for stride in array.stride_nodes or () for symbol in stride.free}


def _merged_sizes(symbols: set[Node]) -> dict[str, Dimension]:
    """Sizes of one name are one size, which meets all their constraints."""
    sizes: dict[str, Dimension] = {}
    for size in sorted((node.dimension for node in symbols if isinstance(node, SizeRef)), key=lambda size: size.name):
        other = sizes.get(size.name, size)
        sizes[size.name] = replace(
            size, multiple_of=lcm(size.multiple_of, other.multiple_of), hi=min(size.hi, other.hi)
        )
    return sizes
