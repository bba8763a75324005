"""The whole journey, from a user's Funcs to a program that runs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast, overload

from pumice.runtime.errors import ArgumentError, FormatError, ScheduleError
from pumice.runtime.execution.device import Device, DeviceLike, get_device
from pumice.runtime.execution.executable import Executable
from pumice.runtime.execution.loaded import LoadedProgram, layout_probes
from pumice.runtime.execution.module import LoadedModule
from pumice.runtime.format.program import ModuleProgram, Program, from_variants
from pumice.runtime.garbage import without_cycle_collection
from pumice.runtime.spirv_tools import validation_enabled
from pumice.runtime.target import Target, as_target, as_targets

from .autoschedule import checked_estimates, choose_schedule, estimates_by_entry
from .autoschedule.analysis.estimates import estimated_work
from .autoschedule.choices import Choices
from .autoschedule.records import Tuned, look_up
from .autoschedule.serial_work import serial_work_review
from .cache import cached_programs
from .codegen_spirv import emit_kernel
from .frontend.func import Func
from .frontend.module import Module
from .frontend.pipeline import Outputs, Pipeline, as_pipeline, refusing_deep_nesting
from .frontend.schedule import Schedule
from .layout_probe import confirms_fragment_layout
from .lower.analysis.algorithm import Algorithm
from .lower.analysis.bounds_inference import infer_bounds
from .lower.describe.description import KernelDescription
from .lower.describe.kernel_plan import KernelPlan
from .lower.driver import lower
from .lower.dump import dump_folder
from .lower.launch.assemble import state_spec
from .lower.launch.emit_launch import descriptions_of
from .progress import waiting_for
from .report.explanation import Explanation
from .report.facts import Facts
from .report.inspection import exposing, unshared
from .report.roofs import roofs_of
from .shared_weights import ConstantLayouts, sharing_arrays

layout_probes.append(confirms_fragment_layout)

Schedules = Schedule | Mapping[str, Schedule | None] | None
Targets = Target | str | Sequence[Target | str] | None


@overload
def build(
    outputs: Module,
    *,
    schedule: Schedules = None,
    target: Targets = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> ModuleProgram: ...
@overload
def build(
    outputs: Outputs,
    *,
    schedule: Schedule | None = None,
    target: Targets = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> Program: ...
def build(
    outputs: Outputs | Module,
    *,
    schedule: Schedules = None,
    target: Targets = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> Program | ModuleProgram:
    """Compiles for `target`, by default any Vulkan device. Needs no Vulkan.

    With a list of targets it builds a variant for each, and loading takes the first that the device can run.
    A `checked` program reports any access outside a buffer, which would be a fault in Pumice, at a cost in speed.
    Without a schedule, one is chosen for the `estimates` of Sizes and integer Params, from what was tuned if possible.
    For a Module, `schedule` is a dict of schedules by entry.
    """
    subject = outputs if isinstance(outputs, Module) else as_pipeline(outputs)
    variants = [_requests(subject, schedule, each, estimates) for each in as_targets(target)]
    programs = iter(
        each.program for each in _build([request for requests in variants for request in requests], checked)
    )
    grouped = [[next(programs) for _ in requests] for requests in variants]
    return from_variants(grouped, subject.name if isinstance(subject, Module) else None)


class BuildRequest(NamedTuple):
    pipeline: Pipeline
    scheduling: Schedule | Tuned  # the caller's schedule, or else all that bears on choosing one
    target: Target


def _requests(subject: Pipeline | Module, schedule: object, target: Target, estimates: object) -> list[BuildRequest]:
    """A request for a pipeline, or for each entry of a module."""
    if isinstance(subject, Pipeline):
        return [BuildRequest(subject, _scheduling(subject, schedule, target, estimates), target)]
    schedules = subject.checked_schedules(schedule)
    chosen = [entry for name, entry in subject.items() if name not in schedules]
    own = estimates_by_entry(subject.name, chosen, estimates)
    return [
        BuildRequest(entry, _scheduling(entry, schedules.get(name), target, own.get(name)), target)
        for name, entry in subject.items()
    ]


def _scheduling(pipeline: Pipeline, schedule: object, target: Target, estimates: object) -> Schedule | Tuned:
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
    kernel_plans: Sequence[KernelPlan]
    schedule: Schedule

    def descriptions(self) -> list[KernelDescription]:
        return [each for kernel in self.kernel_plans for each in descriptions_of(kernel)]


def _build(requests: Sequence[BuildRequest], checked: bool) -> list[Built]:
    """Builds programs that share their constants and states."""
    with without_cycle_collection():
        algorithms = {}
        for pipeline in dict.fromkeys(request.pipeline for request in requests):
            with refusing_deep_nesting(pipeline):
                algorithms[pipeline] = infer_bounds(pipeline)
        layouts = ConstantLayouts(
            [request.pipeline for request in requests],
            (request.scheduling for request in requests if isinstance(request.scheduling, Schedule)),
        )
        built: dict[int, Built] = {}
        for number in sorted(range(len(requests)), key=lambda n: _priority(requests[n], algorithms)):
            with refusing_deep_nesting(requests[number].pipeline):
                built[number] = _build_one(requests[number], algorithms[requests[number].pipeline], layouts, checked)
    states = sorted(
        {state for request in requests for state in request.pipeline.states}, key=lambda state: state.serial
    )
    programs = sharing_arrays([built[n].program for n in range(len(requests))], list(map(state_spec, states)))
    return [built[number]._replace(program=program) for number, program in enumerate(programs)]


def _priority(request: BuildRequest, algorithms: Mapping[Pipeline, Algorithm]) -> int:
    """The request with the least goes first, and so chooses the layouts of its constants.

    After those with a written schedule, that is the entry with the least work. It is the one most limited by reading
    the weights, as a language model's decode step is, while an entry with more work stages them through shared memory.
    """
    if isinstance(request.scheduling, Schedule) or len(algorithms) == 1:
        return 0
    return estimated_work(algorithms[request.pipeline], dict(request.scheduling.sizes))


def _build_one(request: BuildRequest, algorithm: Algorithm, layouts: ConstantLayouts, checked: bool) -> Built:
    pipeline, scheduling, target = request

    def lowered(chosen: Schedule) -> Built:
        chosen = layouts.apply(chosen, pipeline)
        review = serial_work_review(algorithm, dict(scheduling.sizes) if isinstance(scheduling, Tuned) else None)
        result = lower(algorithm, chosen.directives, target, emit_kernel, checked, review)
        for message in result.warnings:
            warnings.warn(message, stacklevel=4)
        return Built(result.program, result.kernel_plans, chosen)

    if isinstance(scheduling, Schedule):
        return lowered(scheduling)
    if scheduling.schedule is not None:
        try:
            return lowered(Schedule.from_text(scheduling.schedule, pipeline))
        except (FormatError, ScheduleError) as error:
            warnings.warn(f"A tuned schedule can't be used, and is ignored; tune again. {error}", stacklevel=4)
    choices = Choices(dict(scheduling.choices))
    return lowered(choose_schedule(algorithm, target, dict(scheduling.sizes), choices, layouts))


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
        descriptions = self._built().descriptions()
        return Explanation(Facts(self.program, self.pipeline, self.schedule, profile, roofs, descriptions))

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
        for name in compiled.state:
            compiled.state[name] = self.state[name]
        return compiled(**unshared(pipeline, {each.name: given[each.name] for each in compiled._signature.parameters}))


class CompiledModule(LoadedModule):
    """A Module loaded on a device. Each of its entries is a `Compiled`."""

    def __init__(
        self, module: Module, built: Callable[[], list[Built]], program: ModuleProgram, device: Device
    ) -> None:
        self.module, self._built = module, built
        super().__init__(program, device)

    def __getitem__(self, name: str) -> Compiled:
        return cast(Compiled, super().__getitem__(name))

    def _entry(self, loaded: LoadedProgram) -> Compiled:
        entry, built = Compiled._of(loaded, self.device, self.state), self._built
        position = list(self.module).index(loaded.program.name)
        entry.pipeline, entry._built = self.module[loaded.program.name], lambda: built()[position]
        return entry


@overload
def compile(
    outputs: Module,
    *,
    schedule: Schedules = None,
    device: DeviceLike = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> CompiledModule: ...
@overload
def compile(
    outputs: Outputs,
    *,
    schedule: Schedule | None = None,
    device: DeviceLike = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> Compiled: ...
def compile(
    outputs: Outputs | Module,
    *,
    schedule: Schedules = None,
    device: DeviceLike = None,
    checked: bool = False,
    estimates: Mapping[str, int] | None = None,
) -> Compiled | CompiledModule:
    """Builds for a device, by default the best one, and loads. The other arguments are as for `build`."""
    subject, device = outputs if isinstance(outputs, Module) else as_pipeline(outputs), get_device(device)
    requests = _requests(subject, schedule, device.target, estimates)
    built = functools.cache(lambda: _build(requests, checked))

    def build_programs() -> list[Program]:
        return [each.program for each in built()]

    # A dump shows the passes, so they must run even if the program is in the cache.
    programs = (
        build_programs() if dump_folder() else cached_programs(build_programs, requests, checked, validation_enabled())
    )
    kernels = sum(len(program.kernels) for program in programs)
    with waiting_for(f"The driver is compiling the {kernels} kernels of {subject.name}"):
        if isinstance(subject, Pipeline):
            return Compiled(subject, lambda: built()[0], programs[0], device)
        return CompiledModule(subject, built, ModuleProgram(subject.name, dict(zip(subject, programs))), device)


@overload
def explain(
    outputs: Module,
    *,
    schedule: Schedules = None,
    target: Target | str | None = None,
    estimates: Mapping[str, int] | None = None,
) -> dict[str, Explanation]: ...
@overload
def explain(
    outputs: Outputs,
    *,
    schedule: Schedule | None = None,
    target: Target | str | None = None,
    estimates: Mapping[str, int] | None = None,
) -> Explanation: ...
def explain(
    outputs: Outputs | Module,
    *,
    schedule: Schedules = None,
    target: Target | str | None = None,
    estimates: Mapping[str, int] | None = None,
) -> Explanation | dict[str, Explanation]:
    """What `build` makes of a schedule, or for a Module, a dict with that of each entry. Needs no Vulkan."""
    subject = outputs if isinstance(outputs, Module) else as_pipeline(outputs)
    requests = _requests(subject, schedule, as_target(target), estimates)
    found = {
        pipeline.name: Explanation(Facts(built.program, pipeline, built.schedule, descriptions=built.descriptions()))
        for (pipeline, _, _), built in zip(requests, _build(requests, False))
    }
    return found if isinstance(subject, Module) else found[subject.name]
