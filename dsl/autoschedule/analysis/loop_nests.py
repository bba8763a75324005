"""The loop nests that are left once Funcs have been inlined and epilogues attached.

    scaled[i, k] = 2 * a[i, k]                (inlined)
    total[i] = 0; total[i] += scaled[i, k]
    out[i] = sqrt(total[i])                   (the epilogue of total)

These four definitions make one FusedNest. Its stage is `total[i] += 2 * a[i, k]`, its output is `out`, and `0` and
`sqrt(total[i])` are its initial value and epilogue. The templates work on such nests, and no longer on Funcs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ...ir import build
from ...ir.expressions import Call, IntConst, Intrinsic, Sum, calls_in
from ...ir.node import Node, Op, walk
from ...lower.analysis.algorithm import Axis, Function, Stage, ragged_bounds
from ...lower.analysis.searches import is_regrouped_exactly
from ...lower.plan.inline import Inliner
from ...lower.plan.inverse_reads import inverse_of_read
from ..machine import count_operations
from .accesses import AccessSummary
from .butterflies import Butterfly, as_butterfly
from .contractions import Contraction, as_contraction
from .epilogues import Epilogue
from .estimates import SizeEstimates
from .graph import FuncGraph, accumulates, is_external, is_loop_carried, updates_in_place


@dataclass(eq=False)
class FusedNest:
    """One loop nest over the axes of `stage`, which stores to `output[indices]`."""

    stage: Stage
    output: Function
    indices: tuple[Node, ...]
    sizes: SizeEstimates
    # What is computed once for each result, outside the reduction's loops.
    init_and_epilogue: tuple[Node, ...] = ()
    contraction: Contraction | None = None
    # The consumer in whose kernel this nest runs, or None if it has a kernel of its own.
    fused_into: FusedNest | None = None
    # The short reductions that each of its threads computes in registers, and their values at its own points.
    nested: tuple[FusedNest, ...] = ()
    nested_values: tuple[Node, ...] = ()

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.stage.axes, *self.nested_axes)

    @cached_property
    def pure_axes(self) -> list[Axis]:
        return [axis for axis in self.stage.axes if not axis.reduction]

    @cached_property
    def reduction_axes(self) -> list[Axis]:
        return [axis for axis in self.stage.axes if axis.reduction]

    @property
    def nested_axes(self) -> list[Axis]:
        return [axis for producer in self.nested for axis in producer.reduction_axes]

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.stage.expressions, *self.nested_values)

    @cached_property
    def loop_reads(self) -> list[Call[Function]]:
        """Its reads of other Funcs in the innermost loop."""
        return self._from_memory(calls_in(self.expressions) if self.nested_values else self.stage.calls)

    @cached_property
    def epilogue_reads(self) -> list[Call[Function]]:
        """Its reads of other Funcs in the initial value and the epilogue."""
        return self._from_memory(calls_in(self.init_and_epilogue))

    @property
    def reads(self) -> list[Call[Function]]:
        return self.loop_reads + self.epilogue_reads

    @cached_property
    def accesses(self) -> AccessSummary:
        return AccessSummary(self.sizes, self.axes, self.output, self.indices, self.loop_reads, self.epilogue_reads)

    @property
    def producers(self) -> list[Function]:
        return list(dict.fromkeys(call.callee for call in self.reads))

    def reads_of(self, producer: Function) -> list[Call[Function]]:
        return [call for call in self.reads if call.callee is producer]

    def _from_memory(self, calls: list[Call[Function]]) -> list[Call[Function]]:
        in_registers = {
            self.stage.function,
            *[func for each in self.nested for func in (each.output, each.stage.function)],
        }
        return [call for call in calls if call.callee not in in_registers]

    @cached_property
    def operations(self) -> int:
        """The arithmetic of one iteration."""
        return count_operations(self.expressions)

    @cached_property
    def is_reduction(self) -> bool:
        """Whether it is an associative reduction into a register, whose loops may be split, fused and reordered."""
        reducer = self.stage.reducer
        return self.may_regroup and reducer is not None and reducer.commutes and not self.is_ragged

    @cached_property
    def may_regroup(self) -> bool:
        """Whether it is an associative reduction into a register, which threads can share."""
        return bool(self.reduction_axes) and is_regrouped_exactly(self.stage) and accumulates(self.stage)

    @cached_property
    def butterfly(self) -> Butterfly | None:
        return as_butterfly(self.stage)

    @cached_property
    def is_ragged(self) -> bool:
        return bool(ragged_bounds(self.stage))

    @cached_property
    def has_while_loop(self) -> bool:
        return any(node.op is Op.WHILE_LOOP for node in walk(self.expressions, lambda node: node.is_opaque))

    @cached_property
    def structure(self) -> str:
        """A hash that is the same, in any process, for nests that differ only in their names and their data.

        Tuning records are keyed by it, so the text that is hashed must never change.
        """
        numbers: dict[object, int] = {axis.var: n for n, axis in enumerate(self.axes)}
        parts: list[object] = [(str(axis.span.extent), axis.reduction) for axis in self.axes]
        for node in walk((*self.expressions, *self.indices, *self.init_and_epilogue)):
            if node not in numbers:
                label: object = None
                match node:
                    case Call(callee=callee):
                        is_new = callee not in numbers
                        label = numbers.setdefault(callee, len(numbers)), node.component, is_new and str(callee.region)
                    case Sum():
                        label = node.coefficients, node.constant
                    case IntConst():
                        label = node.value
                    case Intrinsic():
                        label = node.name
                numbers[node] = len(numbers)
                parts.append((node.op.name, node.dtype.name, label, [numbers[arg] for arg in node.args]))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Dataflow:
    """Which of these nests write each Func, and which read it."""

    def __init__(self, nests: Iterable[FusedNest]) -> None:
        self.writers: dict[Function, list[FusedNest]] = {}
        self.readers: dict[Function, list[FusedNest]] = {}
        for nest in nests:
            self.writers.setdefault(nest.output, []).append(nest)
            for producer in nest.producers:
                self.readers.setdefault(producer, []).append(nest)
        self.heads: set[FusedNest] = set()  # Those that were given a kernel of their own before the rest.
        # The nests that a consumer's kernel could take in, by their outputs.
        self.fusable = {func: each[0] for func, each in self.writers.items() if len(each) == 1 and not each[0].nested}


def build_nests(graph: FuncGraph, stored: set[Function], epilogues: dict[Function, Epilogue]) -> list[FusedNest]:
    """The nests of the stored Funcs, with producers first. A Func that nothing reads after inlining is dropped."""
    bodies = {func: func.stages[0] for func in graph.funcs if func not in stored}

    def after_inlining(func: Function) -> list[Stage]:
        return [stage.mapped(Inliner(bodies, {}, stage)) for stage in func.stages]

    needed = {func for func in graph.funcs if is_external(func) or is_loop_carried(func)}
    found: list[FusedNest] = []
    for func in reversed(graph.funcs):
        if func not in needed:
            continue
        stages = after_inlining(func)
        nests = _nests_of(stages, graph.sizes)
        if func in epilogues:
            (reduction,) = _nests_of(after_inlining(epilogues[func].reduction), graph.sizes)
            if _attach_epilogue(reduction, stages[0]):
                nests = [reduction]
        for nest in reversed(nests):
            nest.contraction = as_contraction(nest.stage, graph.sizes)
            needed.update(nest.producers)
            found.append(nest)
    return found[::-1]


def _nests_of(stages: list[Stage], sizes: SizeEstimates) -> list[FusedNest]:
    """A nest for each definition of a Func. An accumulating update takes in the initial value before it."""
    nests = [FusedNest(stage, stage.function, stage.indices, sizes) for stage in stages]
    if updates_in_place(stages[0].function):
        return nests[1:]
    if len(stages) > 1 and accumulates(stages[1]):
        rename = build.substitution(dict(zip(stages[0].indices, stages[1].indices)))
        nests[1].init_and_epilogue = tuple(map(rename, stages[0].values))
        return nests[1:]
    return nests


def _attach_epilogue(nest: FusedNest, epilogue: Stage) -> bool:
    """Rewrites the epilogue in terms of the reduction's axes. Returns False if its read can't be inverted."""
    points = {call.args for call in epilogue.calls if call.callee is nest.output}
    inverse = inverse_of_read(epilogue, points.pop(), nest.stage) if len(points) == 1 else None
    if inverse is None:
        return False
    rename = build.substitution(inverse)
    nest.output, nest.indices = epilogue.function, tuple(map(rename, epilogue.indices))
    nest.init_and_epilogue += tuple(map(rename, epilogue.values))
    return True
