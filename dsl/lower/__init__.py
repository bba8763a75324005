"""Lowering: from an algorithm and a schedule to kernels and the plan that launches them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pumice.runtime.format.program import Program
from pumice.runtime.target import Target

from ..frontend.schedule import Directive, Schedule
from .analysis.fields import Algorithm
from .launch.builder import TaskBuilder
from .launch.code import Backend
from .launch.program import Assembler
from .plan.defaults import complete
from .plan.directives import read_directives
from .plan.inline import inline_and_order
from .plan.model import Plan
from .plan.sites import resolve_sites


def make_plan(algorithm: Algorithm, directives: Sequence[Directive], target: Target) -> Plan:
    plan = read_directives(algorithm, directives)
    inline_and_order(plan)
    resolve_sites(plan)
    complete(plan, target)
    return plan


def lower(algorithm: Algorithm, schedule: Schedule, target: Target, backend: Backend, checked: bool = False) -> Program:
    builder = TaskBuilder(schedule.directives, lambda directives: make_plan(algorithm, directives, target), target)
    tasks = builder.tasks()
    algorithm = replace(algorithm, requirements=algorithm.requirements + builder.requirements)
    return Assembler(algorithm, builder.memory, target, backend, checked).program(tasks)
