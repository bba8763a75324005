"""`pu.print`. Evaluation takes both arms of a select, so printing is a second pass that follows only the one taken."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from pumice.runtime.format import log

from ..ir.effects import Effect, notices_in
from ..ir.expressions import While
from ..ir.node import Node, Op
from .evaluator import ArrayEvaluator, outside_loops
from .operations import Data


def has_prints(roots: tuple[Node, ...]) -> bool:
    return any(notice.kind == "print" for notice in notices_in(roots))


def print_lines(machine: ArrayEvaluator, uses: Mapping[Node, Data], point: Mapping[Node, Data]) -> None:
    """`uses` has each root, with a mask of the points at which it is used."""
    used, loops = dict(uses), dict[object, tuple[While, Data]]()
    for node in reversed(outside_loops(tuple(uses)) if has_prints(tuple(uses)) else []):
        if not has_prints((node,)):
            continue
        if isinstance(node, While):
            loops[node.carried] = node, used[node] | loops.get(node.carried, (node, np.False_))[1]
            continue
        masks = [used[node] for _ in node.args]
        if node.op is Op.SELECT:
            holds = machine.evaluate(node.args[:1], point)[0].data
            masks[1:] = used[node] & holds, used[node] & ~holds
        for arg, mask in zip(node.args, masks):
            used[arg] = used.get(arg, np.False_) | mask
        if isinstance(node, Effect) and node.notice.kind == "print":
            _print(machine, node, used[node], point)
    for loop, mask in loops.values():
        print_lines(machine, dict.fromkeys(loop.initial, mask), point)
        machine.run_loop(
            loop, point, mask, lambda roots, active: print_lines(machine, dict.fromkeys(roots, active), point)
        )


def _print(machine: ArrayEvaluator, node: Effect, mask: Data, point: Mapping[Node, Data]) -> None:
    happens, *shown = (each.data for each in machine.evaluate(node.args[1:], point))
    chosen, *columns = np.broadcast_arrays(happens & mask, *shown, *point.values())
    room = max(log.MOST_LINES - machine.printed_lines, 0)
    for values in zip(*[column[chosen][:room] for column in columns[: len(shown)]]):
        print(log.filled(log.template(node.notice.parts), values))
    machine.printed_lines += int(chosen.sum())
