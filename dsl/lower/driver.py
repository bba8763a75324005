"""Runs the passes of lowering, and lets the verifier and the dump look at the result of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pumice.runtime.format.program import Program
from pumice.runtime.spirv_tools import validation_enabled
from pumice.runtime.target import Target

from ..frontend.directives import Directive
from ..frontend.sources import Input
from ..ir.listing import format_kernel
from ..ir.node import Node
from ..ir.statements import KernelIR
from ..ir.verify import verify, verify_index_ranges
from .analysis.algorithm import Algorithm
from .describe.description import KernelDescription
from .describe.kernel_plan import KernelPlan
from .dump import Dump, format_algorithm, format_plan, format_tasks
from .kernel.context import KernelContext
from .launch.assemble import assemble
from .launch.compile_launches import Backend, KernelCompiler, LoweredLaunch, compile_launches
from .launch.host_values import HostValues
from .launch.loop_limits import loop_limits
from .launch.program_ir import ProgramIR
from .launch.program_memory import ProgramMemory
from .launch.tasks import Launch, Transfer, launches_in
from .passes import PASSES, KernelPass, LaunchPass, PlanPass, ProgramPass
from .plan.placements import Plan
from .plan.variants import select_directives

# Looks at each distinct kernel, and gives a warning if it has one.
Review = Callable[[KernelDescription], str | None]


class Lowered(NamedTuple):
    program: Program
    kernel_plans: Sequence[KernelPlan]  # one for each variant of each launch, in the plan's order
    warnings: Sequence[str]


def lower(
    algorithm: Algorithm, directives: Sequence[Directive], target: Target, backend: Backend, checked: bool,
    review: Review = lambda kernel: None,
) -> Lowered:  # fmt: skip
    pipeline, dump = algorithm.pipeline, Dump.if_asked(algorithm.pipeline.name)
    if dump:
        dump.write(0, "infer_bounds", format_algorithm(algorithm))
    plan = make_plan(algorithm, target, select_directives(directives, {}), dump)
    replan = partial(make_plan, algorithm, target)
    requirements = [*algorithm.requirements, *plan.requirements]
    program = ProgramIR(plan, directives, replan, ProgramMemory(plan), KernelContext(target, checked), requirements)
    for number, each in enumerate(PASSES, 1):
        if isinstance(each, ProgramPass):
            each.run(program)
            if dump:
                dump.write(number, each.run.__name__, format_tasks(program.tasks))
    parameters = {item.node.parameter: n for n, item in enumerate(pipeline.inputs) if not isinstance(item, Input)}
    compiler = KernelCompiler(
        partial(run_kernel_passes, dump=dump), backend, program.context, list(pipeline.sizes), parameters
    )
    lower_launch = partial(run_launch_passes, program=program, review=review, dump=dump)
    compile_launches(program, lower_launch, compiler, in_one_process=dump is not None)
    return Lowered(assemble(program, HostValues(compiler.sizes, parameters)), program.kernel_plans, program.warnings)


def make_plan(algorithm: Algorithm, target: Target, directives: Sequence[Directive], dump: Dump | None = None) -> Plan:
    plan = Plan(algorithm, directives, target)
    for number, each in enumerate(PASSES, 1):
        if isinstance(each, PlanPass):
            each.run(plan)
            if dump:
                dump.write(number, each.run.__name__, format_plan(plan))
    return plan


def run_launch_passes(launch: Launch, program: ProgramIR, review: Review, dump: Dump | None) -> LoweredLaunch:
    tasks: list[Launch | Transfer] = [launch]
    for number, each in enumerate(PASSES, 1):
        if isinstance(each, LaunchPass):
            tasks = [new for old in tasks for new in (each.run(old, program) if isinstance(old, Launch) else [old])]
            if dump:
                dump.write(number, each.run.__name__, format_tasks(tasks))
            if validation_enabled():
                for kernel in (kernel for task in launches_in(tasks) for kernel in task.kernels):
                    verify(kernel, after=each.run.__name__)
    kernels = [pair for task in launches_in(tasks) for pair in zip(task.descriptions, task.kernels)]
    return LoweredLaunch(
        # Only the statements are needed from here on, and a worker may have to be sent them.
        tasks=[replace(task, plans=(), descriptions=()) if isinstance(task, Launch) else task for task in tasks],
        requirements=[limit for description, kernel in kernels for limit in loop_limits(description, kernel)],
        warnings=[warning for description, _ in kernels if (warning := review(description))],
    )


def run_kernel_passes(kernel: KernelIR, context: KernelContext, dump: Dump | None = None) -> KernelIR:
    verified: set[Node] | None = set() if validation_enabled() else None
    for number, each in enumerate(PASSES, 1):
        if isinstance(each, KernelPass):
            before, kernel = kernel, each.run(kernel, context)
            if dump:
                dump.write(number, each.run.__name__, format_kernel(kernel))
            if verified is not None and kernel is not before:
                verify(kernel, verified, after=each.run.__name__)
    if verified is not None:
        verify_index_ranges(kernel)
    return kernel
