"""The graph of a pipeline's Funcs, with an edge from each producer to each of its consumers.

It also recognises the two kinds of Func that fusion treats specially:

    view[y, x] = image[x, y]                  a view only moves data
    total[i] = 0; total[i] += a[i, k]         an accumulation can keep each of its points in a register
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from pumice.runtime.target import Target

from ...frontend.func import Func
from ...frontend.sources import Source
from ...ir.expressions import Call
from ...ir.node import Op
from ...lower.analysis.algorithm import Algorithm, FoldLoop, Function, Stage
from ..choices import Choices
from ..machine import MachineParams
from .estimates import SizeEstimates, typical_sizes


class FuncGraph:
    """The graph, together with what every step of the autoscheduler needs: the target, the sizes and the choices."""

    def __init__(self, algorithm: Algorithm, target: Target, estimates: Mapping[str, int], choices: Choices) -> None:
        self.target, self.machine, self.choices = target, MachineParams.of(target), choices
        self.sizes = SizeEstimates(typical_sizes(algorithm, estimates))
        live = _live_functions(algorithm)
        self.funcs = [func for func in algorithm.functions.values() if func.stages and func in live]  # Producers first.
        self.position = {func: position for position, func in enumerate(self.funcs)}
        # The Funcs that the attention template will place itself, so that fusion must leave them alone. Each has a
        # factor on the cost of whatever is inlined into it.
        self.reserved: dict[Function, int] = {}
        # A Func that is too large for a buffer is normally inlined. If that would spill registers, it may be stored on
        # the assumption that the stencil template will keep it in shared memory.
        self.may_rely_on_shared_memory = True
        self.must_share: set[Function] = set()
        # The storage orders of constants that another entry of the module has laid out already.
        self.fixed_orders: Mapping[Function, Sequence[int]] = {}
        self.shared_constants: Container[Source] = ()  # Other entries or targets read these too.
        self.consumers: dict[Function, dict[Function, None]] = {func: {} for func in algorithm.functions.values()}
        self.fold_members: dict[FoldLoop, list[Function]] = {}  # with those of the folds inside each
        for func in self.funcs:
            for fold in func.folds:
                self.fold_members.setdefault(fold, []).append(func)
            for stage in func.stages:
                for call in stage.calls:
                    if call.callee is not func:
                        self.consumers[call.callee][func] = None

    def exceeds_buffer(self, func: Function) -> bool:
        return self.sizes.bytes(func) > self.target.max_buffer_bytes

    def must_store(self, func: Function) -> bool:
        return len(func.stages) != 1 or is_external(func) or is_loop_carried(func) or func in self.reserved


def _live_functions(algorithm: Algorithm) -> set[Function]:
    """All that a result depends on, judged from the simplified stages.

    An algorithm also holds Funcs that only a fold's unused state reads, and Funcs whose reads were simplified away.
    """
    pending, live = [func for func in algorithm.functions.values() if is_external(func)], set[Function]()
    while pending:
        if (func := pending.pop()) not in live:
            live.add(func)
            pending += [call.callee for stage in func.stages for call in stage.calls]
            pending += [fold.stopped for fold in func.folds if fold.stopped]
    return live


def updates_in_place(func: Function) -> bool:
    return isinstance(func.source, Func) and func.source.in_place is not None


def is_external(func: Function) -> bool:
    """Whether it is written to one of the caller's arrays: an output, or an input that is updated in place."""
    return func.is_output or updates_in_place(func)


def is_loop_carried(func: Function) -> bool:
    """Whether it is the state of a fold, or the next value of such a state."""
    return func.fold is not None and (func.is_state or func in func.fold.next_values.values())


def is_view(func: Function) -> bool:
    """Whether it only moves, pads, concatenates or widens what it reads."""
    if len(func.stages) != 1:
        return False
    pending = list(func.stages[0].values)
    while pending:
        node = pending.pop()
        if node.op is Op.SELECT and not node.args[0].is_opaque:
            pending += node.args[1:]
        elif node.op is Op.CAST and node.dtype.bits >= node.args[0].dtype.bits:
            pending += node.args
        elif node.is_opaque and (not isinstance(node, Call) or any(index.is_opaque for index in node.args)):
            return False
    return True


def accumulates(stage: Stage) -> bool:
    """Whether this is an update that reduces into each point of its Func, so that the point can stay in a register."""
    return stage.number > 0 and stage.is_pointwise and stage.accumulates and not stage.function.is_state


def is_accumulation(func: Function) -> bool:
    """Whether it is an initial value followed by one update that accumulates."""
    has_one_update = len(func.stages) == 2 and accumulates(func.stages[1])
    return has_one_update and not updates_in_place(func) and not is_loop_carried(func)
