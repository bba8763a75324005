"""The whole journey, from a user's Funcs to a program that runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pumice.runtime.errors import ArgumentError, FormatError, ScheduleError
from pumice.runtime.execution.device import Device, DeviceLike, get_device
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.program import Program
from pumice.runtime.garbage import without_cycle_collection
from pumice.runtime.spirv_tools import validation_enabled
from pumice.runtime.target import Target, as_target

from .autoschedule import checked_estimates, choose_schedule
from .autoschedule.choices import Choices
from .autoschedule.records import Tuned, look_up
from .autoschedule.serial_work import warn_of_serial_work
from .cache import cached_program
from .codegen_spirv import emit_kernel
from .frontend.func import Func
from .frontend.pipeline import Outputs, Pipeline, as_pipeline, refusing_deep_nesting
from .frontend.schedule import Schedule
from .lower.analysis.bounds_inference import infer_bounds
from .lower.describe.description import KernelDescription
from .lower.driver import lower
from .lower.dump import dump_folder
from .progress import waiting_for
from .report.explanation import Explanation
from .report.facts import Facts
from .report.inspection import exposing, unshared
from .report.roofs import roofs_of


def build(
    outputs: Outputs,
    *,
    schedule: Schedule | None = None,
    target: Target | str | None = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> Program:
    """Compiles for `target`, by default any Vulkan device. Needs no Vulkan.

    A `checked` program reports any access outside a buffer, which would be a fault in Pumice, at a cost in speed.
    Without a schedule, one is chosen for the `estimates` of Sizes and integer Params, from what was tuned if possible.
    """
    pipeline, target = as_pipeline(outputs), as_target(target)
    return _build(pipeline, _scheduling(pipeline, schedule, target, estimates), target, checked).program


def _scheduling(pipeline: Pipeline, schedule: object, target: Target, estimates: object) -> Schedule | Tuned:
    """The caller's schedule, or else all that bears on choosing one."""
    if not isinstance(schedule, Schedule | None):
        raise ArgumentError(f"schedule= takes a pu.Schedule, not {schedule!r}")
    if schedule is None:
        return look_up(pipeline, target, checked_estimates(pipeline, estimates))
    if estimates:
        raise ArgumentError("estimates= guides the choice of a schedule, but schedule= gives one; remove either")
    return schedule.copy()


class Built(NamedTuple):
    """A program, with what `explain` tells of how it was made."""

    program: Program
    kernels: Sequence[KernelDescription]
    schedule: Schedule


def _build(pipeline: Pipeline, scheduling: Schedule | Tuned, target: Target, checked: bool) -> Built:
    with without_cycle_collection(), refusing_deep_nesting(pipeline):
        algorithm = infer_bounds(pipeline)

        def lowered(chosen: Schedule) -> Built:
            built = Built(*lower(algorithm, chosen.directives, target, emit_kernel, checked), chosen)
            warn_of_serial_work(
                built.kernels, algorithm, dict(scheduling.sizes) if isinstance(scheduling, Tuned) else None
            )
            return built

        if isinstance(scheduling, Schedule):
            return lowered(scheduling)
        if scheduling.schedule is not None:
            try:
                return lowered(Schedule.from_text(scheduling.schedule, pipeline))
            except (FormatError, ScheduleError) as error:
                warnings.warn(f"A tuned schedule can't be used, and is ignored; tune again. {error}", stacklevel=3)
        return lowered(choose_schedule(algorithm, target, dict(scheduling.sizes), Choices(dict(scheduling.choices))))


class Compiled(Executable):
    """A pipeline loaded on a device. Call it with its inputs, by position or keyword."""

    def __init__(self, pipeline: Pipeline, built: Callable[[], Built], program: Program, device: Device) -> None:
        super().__init__(program, device)
        self.pipeline, self._built = pipeline, built

    @property
    def schedule(self) -> Schedule:
        """The schedule that it was built with. For a program from the cache, finding it takes a build."""
        return self._built().schedule

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What the schedule became. Given a call's arguments, it also times each kernel, and changes no array."""
        profile = self.profile(*args, **kwargs) if args or kwargs else None
        roofs = roofs_of(self.device, compile) if profile else None
        return Explanation(Facts(self.program, self.pipeline, self.schedule, profile, roofs, self._built().kernels))

    def inspect(self, func: Func | str, /, *args: Any, **kwargs: Any) -> Any:
        """The values that one of the pipeline's Funcs, or the Func of this name, has in a call. It changes no array.

        Without a shape, the array covers what the call needs of the Func, starting at the least index on each axis.
        """
        signature = self._signature
        names = [each.name for each in signature.parameters]
        given: dict[str, Any] = dict(zip(names, signature.bind(args, kwargs)))
        self.profile(*args, **kwargs)  # This refuses what a call would.
        axes = {size.name: size.source for size in self.program.sizes if size.source}
        sizes = {name: given[names[position]].shape[axis] for name, (position, axis) in axes.items()}
        pipeline = exposing(self.pipeline, func, given | sizes)
        compiled = compile(pipeline, device=self.device)
        return compiled(**unshared(pipeline, {each.name: given[each.name] for each in compiled._signature.parameters}))


def compile(
    outputs: Outputs,
    *,
    schedule: Schedule | None = None,
    device: DeviceLike = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> Compiled:
    """Builds for a device, by default the best one, and loads. The other arguments are as for `build`."""
    pipeline, device = as_pipeline(outputs), get_device(device)
    inputs = pipeline, _scheduling(pipeline, schedule, device.target, estimates), device.target, checked
    built = functools.cache(lambda: _build(*inputs))
    # A dump shows the passes, so they must run even if the program is in the cache.
    program = (
        built().program if dump_folder() else cached_program(lambda: built().program, *inputs, validation_enabled())
    )
    with waiting_for(f"The driver is compiling the {len(program.kernels)} kernels of {pipeline.name}"):
        return Compiled(pipeline, built, program, device)


def explain(
    outputs: Outputs,
    *,
    schedule: Schedule | None = None,
    target: Target | str | None = None,
    estimates: Mapping[str, int] | None = None,
) -> Explanation:
    """What `build` makes of a schedule. Needs no Vulkan."""
    pipeline, target = as_pipeline(outputs), as_target(target)
    built = _build(pipeline, _scheduling(pipeline, schedule, target, estimates), target, False)
    return Explanation(Facts(built.program, pipeline, built.schedule, descriptions=built.kernels))
