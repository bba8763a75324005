"""What a report says of one kernel's description."""

from __future__ import annotations

from collections.abc import Iterator

from ..frontend.func import Func
from ..frontend.pipeline import Pipeline
from ..frontend.sources import Source
from ..lower.analysis.algorithm import Function
from ..lower.describe.description import KernelDescription
from ..lower.describe.outline import in_running_order
from ..lower.describe.thread_groups import subgroup_obstacle
from ..lower.describe.tile_shapes import matrix_unit, tile_factors
from ..lower.plan.loops import Role


def stored_from(kernel: KernelDescription) -> dict[Function, list[Function]]:
    """For each Function that the kernel stores, the stored Functions that go into it."""
    found: dict[Function, list[Function]] = {}
    for instance in in_running_order(kernel):
        function = instance.nest.destination
        found[function] = list(dict.fromkeys([*found.get(function, ()), *instance.nest.producers()]))
    return found


def storage_of(kernel: KernelDescription, function: Function) -> str:
    if function in kernel.realization_of:
        return kernel.realization_of[function].region.space.value
    return "output" if function.is_output else "device memory"


def fallbacks(kernel: KernelDescription) -> Iterator[str]:
    """What the schedule asked for and the kernel couldn't have, with the reason."""
    target = kernel.target
    no_subgroups = None if kernel.workgroup.subgroup_size else subgroup_obstacle(kernel.workgroup.group.size, target)
    for instance in in_running_order(kernel):
        nest, name = instance.nest, instance.nest.stage.name
        if nest.tile and nest.tile.matrix_units and instance.tile and instance.tile.unit is None:
            a, b = tile_factors(nest)
            if matrix_unit(a.dtype, b.dtype, target, nest.stage.function.dtypes[0]) is None:
                reason = f"{target.name} has no matrix units for these operands"
            else:
                reason = no_subgroups or "it is computed by only a part of the workgroup"
            yield f"{name}: tensorize runs as scalar code, as {reason}"
        reduces = not nest.atomic and any(loop.reduction for loop in instance.threads)
        if no_subgroups and (reduces or nest.having(Role.SUBGROUP, Role.LANE)):
            yield f"{name}: threads share values through shared memory, as {no_subgroups}"


def inlined_into(function: Function, stored: set[Source], pipeline: Pipeline) -> list[str]:
    """The names of the Funcs that `function` recomputes wherever it uses them."""
    if function.source not in pipeline.names:  # A schedule derived it.
        return []
    seen: dict[Source, None] = {}
    waiting = [function.source]
    while waiting:
        for used in pipeline.uses(waiting.pop()):
            if isinstance(used, Func) and used not in stored and used not in seen:
                seen[used] = None
                waiting.append(used)
    return [pipeline.names[source] for source in seen]
