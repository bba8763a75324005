"""Groups the work into kernels, and gives each the form that suits it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.variables import Var
from ..lower.analysis.fields import Field
from .analysis.graph import Graph
from .analysis.loop_nests import Work
from .layouts import Layouts
from .templates.attention import RowFold, schedule_row_fold
from .templates.context import Context
from .templates.folds import find_fold, schedule_fold
from .templates.loops import partial_name
from .templates.matmul import schedule_product
from .templates.normalizations import find_row_group, schedule_rows
from .templates.pointwise import schedule_map
from .templates.reductions import schedule_reduction
from .templates.scans import lines_per_workgroup, schedule_lines
from .templates.scatters import schedule_scatter
from .templates.stencils import find_stencil_group, schedule_stencils

Form = Callable[[], None]  # writes the directives of one kernel
_HEAVY = 32  # operations


def write_schedule(graph: Graph, works: list[Work], stored: set[Field], folds: list[RowFold]) -> Schedule:
    heavy = {work.structure for work in works if not work.contraction and work.operations >= _HEAVY}
    context = Context(graph, Layouts(graph, works), Schedule(), len(heavy))
    schedule, forms = context.schedule, _group(context, works, folds)
    for field in graph.funcs:
        source = field.source
        if field not in stored and isinstance(source, Func) and source.definitions != source.written:
            schedule[source].compute_inline()  # one with a reduction written inside it isn't inlined by default
    guests = {work.target for work in works if work.host is not None}
    for field, order in context.layouts.changed().items():
        if field not in guests:
            schedule[field.source].reorder_storage(*[Var(field.axis_names[d]) for d in order])
    placed = set(guests)
    for work in works:
        target, own = work.target.source, work.stage.field.source
        if work.target not in placed and not graph.is_given_out(work.target):
            placed.add(work.target)
            schedule[target].compute_root()
        if target is not own:
            assert isinstance(own, Func)
            schedule[target].epilogue_of(own)
            if own.parent is not None and not work.pure and work.host is None:
                schedule[own].compute_root()  # with no loops to schedule, it would be taken for part of its parent
        if work in forms:
            forms[work]()
            parts = partial_name(work)
            names = work.target.name if work.edge else work.stage.name, work.stage.name, parts, f"{parts}.update(0)"
            graph.choices.subjects |= dict.fromkeys(names, context.structure(work))
    return schedule


def _group(context: Context, works: list[Work], folds: list[RowFold]) -> dict[Work, Form]:
    """Consumers first, each takes in what it can of its producers. Those that are left head a kernel each."""
    readers: dict[Field, list[Work]] = {}
    writers: dict[Field, list[Work]] = {}
    for work in (each for each in works if each.host is None):
        writers.setdefault(work.target, []).append(work)
        for field in dict.fromkeys(call.value[0] for call in work.reads):
            readers.setdefault(field, []).append(work)
    makers = {field: each[0] for field, each in writers.items() if len(each) == 1 and not each[0].nested}
    forms: dict[Work, Form] = {}
    for fold in folds:
        makers.pop(fold.result, None)  # so that no other kernel takes it in
        for host in writers.get(fold.result, ()):
            forms[host] = partial(schedule_row_fold, context, fold, context.structure(host))
            for guest in (work for field in fold.inside for work in writers.get(field, ())):
                guest.host = host
    for work in reversed(works):
        if work.host is not None or work in forms:
            continue
        siblings = writers[work.target]
        if work.nested:
            stencils = find_stencil_group(context, work, makers, readers)
            forms[work] = (
                partial(schedule_stencils, context, work, stencils)
                if stencils
                else partial(schedule_map, context, work)
            )
        elif work is siblings[-1] and (lines := lines_per_workgroup(context, siblings)):
            forms[work] = partial(schedule_lines, context, siblings, *lines)
            for each in siblings:
                each.host = work
        elif stepped := find_fold(context, work, writers, readers):
            forms[work] = partial(schedule_fold, context, work, stepped)
            for each in stepped.members:
                each.host = work
        elif rows := find_row_group(context, work, makers, readers):
            forms[work] = partial(schedule_rows, context, work, rows)
        elif stencils := find_stencil_group(context, work, makers, readers):
            forms[work] = partial(schedule_stencils, context, work, stencils)
        else:
            forms[work] = partial(_plain_form(work), context, work)
    return forms


def _plain_form(work: Work) -> Callable[[Context, Work], None]:
    if work.contraction:
        return schedule_product
    return schedule_reduction if work.reduces else schedule_scatter if work.steps else schedule_map
