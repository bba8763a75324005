"""Groups the work into kernels, and gives each the form that suits it."""

from __future__ import annotations

from collections import Counter

from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.variables import Var
from ..lower.analysis.fields import Field
from .context import Context
from .graph import Graph
from .layouts import Layouts
from .loops import partial_name
from .maps import schedule_map
from .products import schedule_product
from .reductions import schedule_reduction
from .rows import RowGroup, find_row_group, schedule_rows
from .scatters import schedule_scatter
from .work import Work


def write_schedule(graph: Graph, works: list[Work], stored: set[Field]) -> Schedule:
    context = Context(graph, Layouts(graph, works), Schedule())
    schedule = context.schedule
    readers: dict[Field, list[Work]] = {}
    for work in works:
        for field in dict.fromkeys(call.value[0] for call in work.reads):
            readers.setdefault(field, []).append(work)
    counts = Counter(work.target for work in works)
    makers = {work.target: work for work in works if counts[work.target] == 1}
    groups: dict[Work, RowGroup] = {}
    for work in reversed(works):
        if work.host is None and (group := find_row_group(context, work, makers, readers)):
            groups[work] = group

    for field in graph.funcs:
        source = field.source
        if field not in stored and isinstance(source, Func) and source.definitions != source.written:
            schedule[source].compute_inline()  # one with a reduction written inside it isn't inlined by default
    for field, order in context.layouts.changed().items():
        if field not in makers or makers[field].host is None:
            schedule[field.source].reorder_storage(*[Var(field.axis_names[d]) for d in order])
    placed: set[Field] = set()
    for work in works:
        target, own = work.target.source, work.stage.field.source
        if work.host is None and work.target not in placed and not graph.is_given_out(work.target):
            placed.add(work.target)
            schedule[target].compute_root()
        if target is not own:
            assert isinstance(own, Func)
            schedule[target].epilogue_of(own)
            if own.parent is not None and not work.pure and work.host is None:
                schedule[own].compute_root()  # with no loops to schedule, it would be taken for part of its parent
        if work.host is not None:
            continue
        partial = partial_name(work)
        names = (work.target.name if work.edge else work.stage.name, work.stage.name, partial, f"{partial}.update(0)")
        graph.choices.subjects |= dict.fromkeys(names, context.structure(work))
        if work in groups:
            schedule_rows(context, work, groups[work])
        elif work.contraction:
            schedule_product(context, work)
        elif work.reduces:
            schedule_reduction(context, work)
        elif work.steps:
            schedule_scatter(context, work)
        else:
            schedule_map(context, work)
    return schedule
