"""Double buffering: a fold that the host runs swaps the buffers of each state and its next value, and copies nothing.

    repeat n:                   repeat n // 2:
        next = step(state)  ->      next = step(state)
        state = next                state = step(next)
                                repeat n % 2:
                                    next = step(state); state = next

Both halves run the same kernels. So it applies only if those don't use the step's number, and each state is laid out
as its next value is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ..describe.kernel_plan import KernelPlan
from .program_ir import ProgramIR
from .tasks import HostLoop, Launch, Relaunch, Task


def swap_fold_buffers(program: ProgramIR) -> None:
    def rewritten(tasks: Sequence[Task]) -> Iterator[Task]:
        for task in tasks:
            if isinstance(task, HostLoop):
                yield from _swapped(replace(task, tasks=tuple(rewritten(task.tasks))), program)
            else:
                yield task

    program.tasks = list(rewritten(program.tasks))


def _swapped(loop: HostLoop, program: ProgramIR) -> tuple[HostLoop, ...]:
    swaps, count = _swaps(loop, program), len(loop.fold.next_values)
    body, copies = loop.tasks[:-count], loop.tasks[-count:]
    launches = [task.original if isinstance(task, Relaunch) else task for task in body]
    if not swaps or not body or not all(isinstance(each, Launch) and _ignores_the_step(each) for each in launches):
        return (loop,)
    # Only if the last tasks are the plain copies, and nothing else reuses their kernels, can they be left out.
    if any(each in copies for each in launches) or {b for each in copies for b in each.touched} != swaps.keys():
        return (loop,)
    pairs = replace(loop, count=ix.floordiv(loop.count, 2), tasks=(*body, *[_again(task, swaps) for task in body]))
    last = replace(loop, count=ix.mod(loop.count, 2), tasks=(*[_again(task, {}) for task in body], *copies))
    return pairs, last


def _swaps(loop: HostLoop, program: ProgramIR) -> dict[Buffer, Buffer]:
    """Each buffer of a state or a next value with its partner, or nothing if any pair can't change places."""
    swaps: dict[Buffer, Buffer] = {}
    for state, next_value in loop.fold.next_values.items():
        if next_value not in program.memory:  # It is computed inside its state's kernel.
            return {}
        old, new = program.memory[state], program.memory[next_value]
        are_alike = old.layout == new.layout and state.region == next_value.region
        are_plain = all(each.space is Space.GLOBAL and each not in swaps for each in (*old.buffers, *new.buffers))
        if loop.fold.stopped or not are_alike or not are_plain:
            return {}
        swaps |= zip((*old.buffers, *new.buffers), (*new.buffers, *old.buffers))
    return swaps


def _ignores_the_step(launch: Launch) -> bool:
    return not launch.textures and not any(map(_uses_the_step, launch.plans))


def _uses_the_step(kernel: KernelPlan) -> bool:
    """It asks of the kernel's own fold, since deduplication may have found the kernel in another one."""
    roots = [root for nest in kernel.nests for root in (*nest.expressions, *nest.destination_indices)]
    roots += [end for box in kernel.boxes.values() for span in box for end in span]
    step = kernel.root.function.folds[-1].axis.var
    return any(step in root.free for root in roots)


def _again(task: Task, swaps: Mapping[Buffer, Buffer]) -> Relaunch:
    if isinstance(task, Relaunch):
        buffers = {old: swaps.get(new, new) for old, new in task.buffers.items()}
        return replace(task, buffers=buffers, shares_scratch_with=task)
    assert isinstance(task, Launch)
    return Relaunch(task.name, task, {each: swaps.get(each, each) for each in task.touched}, shares_scratch_with=task)
