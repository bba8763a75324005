"""Keeps the steps of a reduction in their order, where its operation is associative but may not commute.

Threads may still share such a reduction. Their loops divide its other loops into those outside and those inside:

    for each outer step:
        partial = the thread's own inner steps, which are consecutive
        total = op(total, the partials of all threads, in their order)
"""

from __future__ import annotations

from ..describe.description import KernelLoop, StageInstance
from ..plan.errors import schedule_error


def loops_outside_threads(instance: StageInstance) -> list[KernelLoop]:
    """The serial reduction loops that come before the thread loops. It refuses an order that can't be kept."""
    nest, threads = instance.nest, [loop for loop in instance.threads if loop.reduction]
    defined = [instance.loop_of[loop] for loop in nest.reduction_order() or ()]
    serial = [loop for loop in instance.loops if loop.reduction and loop not in threads]
    first = defined.index(threads[0]) if threads and defined else 0
    if defined != [*serial[:first], *threads, *serial[first:]]:
        problem = f"the operation of {nest.stage.name} may not commute, so its steps must stay in their order"
        choices = ["keep its serial loops in their order, and bind only neighbouring loops to threads"]
        raise schedule_error(None, problem, nest, choices)
    outside = [loop for loop in serial[:first] if loop.repeats]
    if outside:
        between = instance.loops[instance.reduction_start : instance.loops.index(outside[-1])]
        for loop in (loop for loop in between if loop.repeats and not loop.reduction):
            problem = f"{loop.name} lies between the loops of a reduction whose operation may not commute"
            raise schedule_error(None, problem, nest, [f"reorder {loop.name} outside them, or inside them all"])
    return outside
