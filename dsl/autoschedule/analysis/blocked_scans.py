"""Recognises the blocks of a parallel scan, as `pu.scan` writes them or a user does.

    local[block, i] = x[32*block + i]
    local[block, r] += local[block, r - 1]              each block is scanned on its own
    carried[block] = local[block, 31]; ...              their totals are scanned in turn
    out[i] = carried[i // 32 - 1] + local[i // 32, i % 32]

Each reader of `local` needs only a few neighbouring blocks for a tile of its own points.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import index as ix
from ...ir.expressions import IntConst
from ...ir.node import Node, Op
from ...lower.analysis.algorithm import Axis, Function, Stage
from ...lower.analysis.recurrences import Recurrence, as_recurrence
from .estimates import point_bytes
from .graph import FuncGraph, is_external

_LONGEST_BLOCK = 1 << 11


@dataclass(frozen=True)
class ScannedBlocks:
    func: Function
    recurrence: Recurrence
    within: int  # The dimension along a block. The one before it counts the blocks.

    @property
    def length(self) -> int:
        """The most elements in a block."""
        return self.func.region[self.within].extent.hi


@dataclass(frozen=True)
class BlockStep:
    """How a reader's index into the blocks moves: by one for every `points` steps along `axis`."""

    axis: Axis
    points: int = 1
    is_aligned: bool = True  # If not, a tile of whole blocks' worth of points reaches into one block more.


def as_scanned_blocks(func: Function) -> ScannedBlocks | None:
    if len(func.stages) != 2 or func.fold or is_external(func):
        return None
    update = func.stages[1]
    pure = {axis.dimension for axis in update.axes}
    stepped = [d for d in range(len(func.region)) if d not in pure]
    if len(stepped) != 1 or stepped == [0] or not 1 < func.region[stepped[0]].extent.hi <= _LONGEST_BLOCK:
        return None
    recurrence = as_recurrence(update)
    return ScannedBlocks(func, recurrence, stepped[0]) if recurrence and recurrence.writes_each_step else None


def step_of(index: Node, reader: Stage) -> BlockStep | None:
    """It recognises `x`, `min(128*y + x, n)`, `x // 32` and `(n - x) // 32`, for the last axis x that `index` uses."""
    axis = next((axis for axis in reversed(reader.axes) if axis.var in index.free), None)
    if axis is None or index.is_opaque:
        return None
    if index.op is Op.MIN and any(arg.is_host for arg in index.args):
        index = next(arg for arg in index.args if not arg.is_host)
    if ix.coefficient_of(index, axis.var) == 1:
        return BlockStep(axis)
    terms = [(atom, weight) for atom, weight in ix.split_terms(index)[0].items() if not atom.is_host]
    if len(terms) != 1 or terms[0][0].op is not Op.FLOOR_DIV or abs(terms[0][1]) != 1:
        return None
    position, divisor = terms[0][0].args
    direction = ix.coefficient_of(position, axis.var)
    if not isinstance(divisor, IntConst) or divisor.value.bit_count() != 1 or direction not in (1, -1):
        return None
    # This is the position at the reader's first point, or just past it if the reader goes backwards.
    edge = ix.add(position, ix.mul(ix.sub(axis.span.lo, axis.var), direction), int(direction < 0))
    return BlockStep(axis, divisor.value, ix.alignment(edge) % divisor.value == 0) if edge.is_host else None


def results_between_scans(graph: FuncGraph) -> set[Function]:
    """The Funcs to store where one scan feeds another, so that each can take two passes.

    Of the elementwise Funcs from the first scan's result on, each is the last of those with the fewest bytes.
    """
    found, blocks = set[Function](), [each for each in map(as_scanned_blocks, graph.funcs) if each]
    scanned = {each.func for each in blocks}
    for func, within in ((each.func, each.within) for each in blocks):
        for result in (each for each in graph.consumers[func] if len(each.stages) == 1):
            stage, chain = result.stages[0], [result]
            steps = [step_of(call.args[within - 1], stage) for call in stage.calls if call.callee is func]
            while len(consumers := list(graph.consumers[chain[-1]])) == 1 and _is_elementwise(consumers[0], chain[-1]):
                chain += consumers
            if consumers and scanned.issuperset(consumers) and all(step and step.points > 1 for step in steps):
                found.add(min(reversed(chain), key=point_bytes))
    return {func for func in found if not graph.exceeds_buffer(func)}


def _is_elementwise(consumer: Function, producer: Function) -> bool:
    stage, *updates = consumer.stages
    return not updates and all(call.args == stage.indices for call in stage.calls if call.callee is producer)
