"""The realization order: stored Funcs sorted so that producers come first.

A fold's Funcs stay together, and so do siblings that share loops through `compute_with`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from pumice.runtime.errors import ScheduleError

from ..analysis.algorithm import FoldLoop
from .errors import schedule_error
from .placements import Placement, Plan

Dependency = tuple[Placement, Placement]  # a reader, and what it reads


def producers_first(plan: Plan, roots: list[Placement], prepare: Callable[[Placement], None]) -> list[Placement]:
    """The placements that `roots` depend on. `prepare` is called on each just before its reads are looked at."""
    leaders = {each: _leader(plan, each) for each in plan.placements.values()}

    reads: dict[Placement, list[Placement]] = {}

    def all_reads(reader: Placement) -> list[Placement]:
        if reader not in reads:
            prepare(reader)
            reads[reader] = [plan.placements[function] for nest in reader.nests for function in nest.producers()]
        return reads[reader]

    def ordered(members: list[Placement], wanted: list[Placement], depth: int) -> Iterator[Placement]:
        """Orders the Funcs of one step, which is inside `depth` folds. Each fold among them is one group."""
        keys = {each: (*each.function.folds[depth:], leaders[each])[0] for each in members}

        def reads_among_them(reader: Placement) -> list[Placement]:
            is_fold = len(reader.function.folds) > depth
            return [each for each in all_reads(reader) if each in keys and not (is_fold and keys[each] is keys[reader])]

        for group in _ordered_groups(keys, [each for each in wanted if each in keys], reads_among_them):
            if not isinstance(fold := keys[group[0]], FoldLoop):
                yield from group
                continue
            # A fold's states, then what their next values need of its body.
            states = [each for each in group if each.function in fold.next_values]
            yield from states
            body = [each for each in group if each not in states]
            yield from ordered(body, [each for state in states for each in all_reads(state)], depth + 1)

    return list(ordered([each for each in leaders if not each.inline], roots, 0))


def _leader(plan: Plan, placement: Placement) -> Placement:
    asked = placement.compute_with
    return placement if asked is None else plan.placement(asked.source, asked.directive)


def _ordered_groups(
    keys: Mapping[Placement, object], roots: Iterable[Placement], reads: Callable[[Placement], list[Placement]]
) -> Iterator[list[Placement]]:
    """A topological sort of groups. Placements with one key form a group, which follows all that its members read."""
    groups: dict[object, list[Placement]] = {}
    for placement, key in keys.items():
        groups.setdefault(key, []).append(placement)

    finished: set[object] = set()
    # The groups that are waiting, each with the dependency that led to it and those of its own that are left.
    waiting: dict[object, tuple[Dependency, Iterator[Dependency]]] = {}

    def enter(dependency: Dependency) -> None:
        key = keys[dependency[1]]
        if key in waiting:
            path = [arrival for arrival, _ in waiting.values()]
            raise _cycle_error([*path[list(waiting).index(key) + 1 :], dependency])
        if key not in finished:
            waiting[key] = dependency, iter([(member, used) for member in groups[key] for used in reads(member)])

    for root in roots:
        enter((root, root))
        while waiting:
            key = next(reversed(waiting))
            if dependency := next(waiting[key][1], None):
                enter(dependency)
            else:
                waiting.popitem()
                finished.add(key)
                yield groups[key]


def _cycle_error(cycle: list[Dependency]) -> ScheduleError:
    """Siblings that share loops run side by side, so neither can wait for the other's results."""
    blamed = next(each.compute_with.directive for dependency in cycle for each in dependency if each.compute_with)
    steps = ", ".join(f"{reader.function.name} needs {used.function.name}" for reader, used in cycle)
    problem = f"one of the two needs the other, so they can't share loops ({steps})"
    return schedule_error(blamed, problem, None, ["compute_root()", "compute_at"])
