"""Builds a graph's guards into its Program, which has no module to compile again and so must refuse the call."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pumice as pu
import sympy  # type: ignore[import-untyped]
from pumice.toolkit import ArgumentCheck
from torch.export import ExportedProgram
from torch.utils._sympy.functions import Max

from .importer.graph import ModelGraph, Symbolic, numbers_in, symbols_in
from .importer.program_values import ProgramValues
from .importer.pytorch.exporting import argument_names
from .importer.pytorch.guards import SizeNames
from .importer.symbols import at_least, at_most, holds


def _is_not_equal_test(guard: Any) -> bool:
    """Whether it says `a != b`. Older PyTorch spells `stride != 1` as `max(1, h) * max(1, w) > 1`."""
    if isinstance(guard, sympy.Lt) and guard.lhs == 1:  # `1 < n + 1` can fail only where the shape checks are run.
        shift, size = guard.rhs.as_coeff_Add()
        return bool(size.is_Symbol and shift > 0)
    if isinstance(guard, sympy.Gt) and guard.rhs == 1:
        return all(isinstance(factor, Max) and 1 in factor.args for factor in sympy.Mul.make_args(guard.lhs))
    return isinstance(guard, sympy.Ne)


def _conditions(exported: ExportedProgram, graph: ModelGraph) -> list[Any]:
    """Conditions on the sizes that are enough for the graph to be right.

    A Program can't run the shape checks at each call, so they run now, with each size in turn at 0 and at 1. Incidental
    guards are kept too, except for those of the form `a != b`, by which operators only choose strides and shortcuts.
    """
    guards, symbols = graph.guards, sorted(symbols_in(graph.inputs), key=str)
    found = guards.required + [guard for guard in guards.incidental if not _is_not_equal_test(guard)]
    for expr in dict.fromkeys(n.expr for n in numbers_in(graph.inputs) if isinstance(n, Symbolic)):
        if (limits := exported.range_constraints.get(expr)) is not None:
            if limits.upper.is_Integer:
                found.append(at_most(expr, limits.upper))
            if limits.lower > 2:  # Export writes a lower limit of 2 where none was asked for.
                found.append(at_least(expr, limits.lower))
    examples = {symbol: graph.example_sizes.get(symbol.name, 2) for symbol in symbols}
    for symbol in symbols:
        own = [guard for guard in found if guard.free_symbols == {symbol}]
        for size in 0, 1:
            sizes = examples | {symbol: size}
            if all(holds(guard, sizes) for guard in own) and guards.shape_checks.first_failure(sizes, symbol):
                found.append(sympy.Ne(symbol, size, evaluate=False))
    return list(dict.fromkeys(found))


def with_guards(
    program: pu.Program, exported: ExportedProgram, graph: ModelGraph, params: Mapping[str, str] | None = None
) -> pu.Program:
    """`params` names the Param that stands for each symbol which isn't a Size."""
    if not symbols_in(graph.inputs):
        return program
    names, host, checks = SizeNames(argument_names(exported), graph.inputs), ProgramValues(program, params or {}), []
    for condition in _conditions(exported, graph):
        # An integer argument that no kernel reads is no argument of the Program, so it keeps its example's value.
        absent = {
            each: graph.example_sizes.get(each.name) for each in condition.free_symbols if each.name not in host.sizes
        }
        if absent.keys() == condition.free_symbols:
            continue
        places, assumed = names.places(condition.free_symbols - absent.keys()), names.as_python(condition)
        try:
            tested = host.add(condition.xreplace(absent) if absent else condition)
        except pu.UnsupportedError as problem:
            raise pu.UnsupportedError(
                f"The model was traced assuming {assumed}, and a Program can't test that, because {problem}. "
                "Use nn.compile, or build it for fixed sizes."
            ) from None
        actual = " and ".join(f"{words} is {{{position}}}" for position, (words, _) in enumerate(places))
        message = f"{actual}, but the model was traced assuming {assumed}; build it for these sizes"
        checks.append(ArgumentCheck(tested, message, tuple(host.add(expr) for _, expr in places)))
    checks += [replace(check, message=names.spell(check.message)) for check in program.checks]
    fallbacks = tuple(with_guards(each, exported, graph, params) for each in program.fallbacks)
    return replace(program, values=tuple(host.values), checks=tuple(checks), fallbacks=fallbacks)


def warn_of_unchecked_guards(exported: ExportedProgram, graph: ModelGraph) -> None:
    """A Pipeline has nowhere to keep the conditions under which the model would take another path."""
    if graph.guards.required:
        names = SizeNames(argument_names(exported), graph.inputs)
        assumed = " and ".join(map(names.as_python, graph.guards.required))
        warnings.warn(
            f"The pipeline matches the model only if {assumed}, and doesn't test that. nn.compile and nn.build do.",
            stacklevel=3,
        )
