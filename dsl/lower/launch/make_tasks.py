"""Task formation: turns a plan into tasks, with a launch for each loop nest at the root.

    blur_x.compute_root()                 Launch(blur_x)
    a fold at the root            ->      Launch(initial state); HostLoop(Launch(body), Launch(next state))
    out.specialize(W % 4 == 0)            Launch(out if W % 4 == 0, out otherwise)

Afterwards each launch has a KernelPlan for each of its variants.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from ...frontend.sources import Input
from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.node import Node
from ..analysis.algorithm import FoldLoop, Function
from ..describe.kernel_plan import KernelPlan, functions_in, functions_used, plan_kernel
from ..kernel.textures import texture_filler
from ..plan.errors import schedule_error
from ..plan.loops import LoopNest
from ..plan.placements import Placement, Plan
from ..plan.variants import assumptions, select_directives, variants
from .aligned_variants import alignment_cases
from .program_ir import ProgramIR
from .ragged_demand import last_indices
from .tasks import CopiedRange, HostLoop, Launch, Task, Transfer, launches_in
from .update_order import ordered_roots


def make_tasks(program: ProgramIR) -> None:
    program.tasks = _TaskMaker(program).tasks()
    program.kernel_plans = [each for launch in launches_in(program.tasks) for each in launch.plans]


def _reads_only_what_it_writes(nest: LoopNest, function: Function) -> bool:
    """Whether each point is written at most once, by a step that reads no other point of `function`."""
    stage = nest.stage
    is_own_point = all(call.args == stage.indices for call in stage.calls if call.callee is function)
    return is_own_point and not any(axis.reduction for axis in stage.axes)


class _TaskMaker:
    def __init__(self, program: ProgramIR) -> None:
        self._program, self._plan, self._memory = program, program.plan, program.memory
        self._specializations = [directive for directive in program.directives if directive.name == "specialize"]
        roots = [each for each in self._plan.placements.values() if not (each.compute_level or each.fused_with)]
        self._lasts = {} if self._specializations else last_indices(self._plan)
        self._roots = ordered_roots(self._plan, roots, {each: functions_in(own) for each, own in self._lasts.items()})
        self._computed: set[Function] = set()
        self._kept_stand_ins: dict[Function, tuple[Buffer, ...]] = {}

    def tasks(self) -> list[Task]:
        return self._in_order(self._roots, 0)

    def _in_order(self, placements: Iterable[Placement], depth: int) -> list[Task]:
        """The tasks of Funcs that are inside `depth` folds."""
        tasks: list[Task] = []
        for key, group in groupby(placements, lambda each: (*each.function.folds[depth:], each)[0]):
            if isinstance(key, FoldLoop):
                tasks += self._host_loop(key, list(group))
                continue
            for writer in (key, *key.siblings):
                if writer.function.updated_input:
                    tasks += self._snapshot(writer, self._roots[self._roots.index(key) :])
            tasks += self._tasks_of(key, range(len(key.nests)))
            self._computed.update(nest.destination for each in (key, *key.siblings) for nest in each.nests)
        return tasks

    def _host_loop(self, fold: FoldLoop, placements: list[Placement]) -> list[Task]:
        states = [each for each in placements if each.function in fold.next_values]
        start = [task for state in states for task in self._tasks_of(state, [0])]
        body = self._in_order([each for each in placements if each not in states], len(fold.outer) + 1)
        copies = [task for state in states for task in self._tasks_of(state, [1])]
        return [*start, HostLoop(ix.maximum(fold.axis.span.extent, 0), (*body, *copies), fold)]

    def _snapshot(self, writer: Placement, later: list[Placement]) -> list[Task]:
        """Copies an Input that is updated in place, for the stages that must still read its original values."""
        assert writer.function.updated_input is not None
        function = self._plan.functions[writer.function.updated_input]
        computed = {each for root in later for nest in root.nests for each in self._plan.computed_by(root, nest)}
        readers = [nest for each in computed for nest in each.nests if function in nest.producers()]
        if not readers or (readers == writer.nests[:1] and _reads_only_what_it_writes(readers[0], function)):
            return []
        (live,) = set(self._memory[function].buffers)
        before = replace(live, name=f"{live.name}.before")
        self._memory[function] = replace(self._memory[function], buffers=(before,) * len(function.dtypes))
        return [Transfer((CopiedRange(live, ix.ZERO, before, ix.ZERO, live.nbytes),))]

    def _tasks_of(self, placement: Placement, positions: Sequence[int]) -> list[Task]:
        """The launches of some of its nests. Those that compute a texture are planned as writing a buffer."""
        stored = {each.function: self._memory[each.function] for each in (placement, *placement.siblings) if each.nests}
        textures = {function: each for function, each in stored.items() if each.buffers[0].space is Space.TEXTURE}
        if textures and (source := self._input_in_texel_order(placement)):
            return [Launch(kernels=(texture_filler(source, self._memory[placement.function].buffers[0]),))]
        stand_ins: dict[Buffer, Buffer] = {}
        for function, storage in textures.items():
            buffers = tuple(replace(buffer, space=Space.GLOBAL, texels=()) for buffer in storage.buffers)
            if _may_keep_its_value(function):
                buffers = self._kept_stand_ins.setdefault(function, buffers)
            stand_ins |= zip(buffers, storage.buffers)
            self._memory[function] = replace(storage, buffers=buffers)
        launches = [Launch(self._variants(placement, position)) for position in positions]
        for function, storage in textures.items():
            self._memory[function] = storage
        if textures and launches:
            is_whole = len(launches) == 1 and placement.nests[positions[0]].stage.is_pointwise
            is_whole = is_whole and not _may_keep_its_value(placement.function)
            launches[-1] = replace(launches[-1], textures=stand_ins, may_write_texels=is_whole)
        return [launch for launch in launches if launch.plans or launch.textures]

    def _input_in_texel_order(self, placement: Placement) -> Buffer | None:
        """The caller's buffer, if `placement` only copies all of it, in the same order."""
        if len(placement.nests) != 1 or placement.siblings:
            return None
        stage = placement.nests[0].stage
        if len(stage.calls) != 1 or stage.values != (call := stage.calls[0],):
            return None
        if call.args != stage.indices or not isinstance(call.callee.source, Input):
            return None
        given, texture = self._memory[call.callee], self._memory[placement.function]
        is_whole = given.layout == texture.layout and given.buffers[0].size is texture.buffers[0].size
        return given.buffers[0] if is_whole else None

    def _variants(self, placement: Placement, position: int) -> tuple[KernelPlan, ...]:
        """The kernel of one nest, under each combination of the specializations of what it computes."""
        program, nest, name = self._program, placement.nests[position], placement.function.name
        nests = [each for computed in self._plan.computed_by(placement, nest) for each in computed.nests]
        sources = [function.source for each in nests for function in (each.destination, each.stage.function)]
        used, lasts, found = functions_used(nests), self._known_last_indices(placement, nest), []
        for condition, chosen in variants(self._specializations, sources, self._plan.algorithm.host_index):
            plan, root = self._plan, placement
            if chosen:
                plan = program.replan(select_directives(program.directives, chosen))
                roots = _roots_by_name(plan)
                if roots.keys() != _roots_by_name(self._plan).keys() or len(roots[name].nests) != len(root.nests):
                    problem = "its variants would need different numbers of kernels"
                    choices = ["atomic() and block loops over RVars in all or none"]
                    raise schedule_error(self._specializations[0], problem, nest, choices)
                root = roots[name]
            runs = build.all_of((condition, build.any_of(each.function.is_needed for each in (root, *root.siblings))))
            for is_case, assumed in alignment_cases(self._plan.algorithm, used):
                if (case_runs := build.all_of((runs, is_case))) is not ix.FALSE:
                    storage, known = self._memory.__getitem__, assumed | assumptions(condition)
                    found.append(plan_kernel(plan, root, root.nests[position], storage, lasts, case_runs, known))
        return tuple(found)

    def _known_last_indices(self, placement: Placement, nest: LoopNest) -> Mapping[int, Node]:
        """The kernel can evaluate these only if earlier kernels have stored all that they read."""
        lasts = {} if placement.siblings else self._lasts.get(nest.destination, {})
        return lasts if all(each in self._computed or not each.stages for each in functions_in(lasts)) else {}


def _may_keep_its_value(function: Function) -> bool:
    """Once a fold has stopped, no step writes a state, so the buffer that fills its texture must still hold it."""
    return function.is_state and any(fold.stopped for fold in function.folds)


def _roots_by_name(plan: Plan) -> dict[str, Placement]:
    return {function.name: each for function, each in plan.placements.items() if each.compute_level is None}
