"""The realization order: stored Funcs sorted so that producers come first.

A fold's Funcs stay together, and so do siblings that share loops through `compute_with`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from pumice.runtime.errors import ScheduleError

from .errors import schedule_error
from .placements import Placement, Plan

Dependency = tuple[Placement, Placement]  # a reader, and what it reads


def producers_first(plan: Plan, roots: list[Placement], prepare: Callable[[Placement], None]) -> list[Placement]:
    """The placements that `roots` depend on. `prepare` is called on each just before its reads are looked at."""
    leaders = {each: _leader(plan, each) for each in plan.placements.values()}

    def reads(reader: Placement) -> list[Placement]:
        return [plan.placements[function] for nest in reader.nests for function in nest.producers()]

    def reads_outside_its_fold(reader: Placement) -> list[Placement]:
        prepare(reader)
        return [
            each
            for each in reads(reader)
            if each.function.fold is None or each.function.fold is not reader.function.fold
        ]

    def reads_in_its_step(reader: Placement) -> list[Placement]:
        return [
            each for each in reads(reader) if each.function.fold is reader.function.fold and not each.function.is_state
        ]

    order: list[Placement] = []
    keys = {each: each.function.fold or leader for each, leader in leaders.items() if not each.inline}
    for group in _ordered_groups(keys, roots, reads_outside_its_fold):
        if group[0].function.fold is None:
            order += group
            continue
        # A fold's states, then what their next values need of its body.
        states = [each for each in group if each.function.is_state]
        body = {each: leaders[each] for each in group if not each.function.is_state}
        next_values = [each for state in states for each in reads_in_its_step(state)]
        order += states
        for siblings in _ordered_groups(body, next_values, reads_in_its_step):
            order += siblings
    return order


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
