"""Puts stored Funcs in order, producers first. A fold stands together, as do siblings that share loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from pumice.runtime.errors import ScheduleError

from .errors import schedule_error
from .model import Placement, Plan, producers

Need = tuple[Placement, Placement]  # a reader, and what it reads


def producers_first(plan: Plan, roots: list[Placement], prepare: Callable[[Placement], None]) -> list[Placement]:
    """What `roots` need, each prepared on first sight."""
    leaders = {each: _leader(plan, each) for each in plan.placements.values()}

    def reads(reader: Placement) -> list[Placement]:
        return [plan.placements[field] for nest in reader.nests for field in producers(nest)]

    def reads_outside_its_fold(reader: Placement) -> list[Placement]:
        prepare(reader)
        return [each for each in reads(reader) if each.field.fold is None or each.field.fold is not reader.field.fold]

    def reads_in_its_step(reader: Placement) -> list[Placement]:
        return [each for each in reads(reader) if each.field.fold is reader.field.fold and not each.field.is_state]

    order: list[Placement] = []
    keys = {each: each.field.fold or leader for each, leader in leaders.items() if not each.inline}
    for group in _ordered_groups(keys, roots, reads_outside_its_fold):
        if group[0].field.fold is None:
            order += group
            continue
        # A fold's states, then what their next values need of its body.
        states = [each for each in group if each.field.is_state]
        body = {each: leaders[each] for each in group if not each.field.is_state}
        following = [each for state in states for each in reads_in_its_step(state)]
        order += states
        for siblings in _ordered_groups(body, following, reads_in_its_step):
            order += siblings
    return order


def _leader(plan: Plan, placement: Placement) -> Placement:
    directive = placement.said.get("compute_with")
    return placement if directive is None else plan.placement(directive.args[0], directive)


def _ordered_groups(
    keys: Mapping[Placement, object], roots: Iterable[Placement], reads: Callable[[Placement], list[Placement]]
) -> Iterator[list[Placement]]:
    """Placements with one key form a group, which follows all that its members read."""
    groups: dict[object, list[Placement]] = {}
    for placement, key in keys.items():
        groups.setdefault(key, []).append(placement)

    finished: set[object] = set()
    # The groups that are waiting, each with the need that led to it and those of its own that are left.
    waiting: dict[object, tuple[Need, Iterator[Need]]] = {}

    def enter(need: Need) -> None:
        key = keys[need[1]]
        if key in waiting:
            path = [arrival for arrival, _ in waiting.values()]
            raise _cycle_error([*path[list(waiting).index(key) + 1 :], need])
        if key not in finished:
            waiting[key] = need, iter([(member, used) for member in groups[key] for used in reads(member)])

    for root in roots:
        enter((root, root))
        while waiting:
            key = next(reversed(waiting))
            if need := next(waiting[key][1], None):
                enter(need)
            else:
                waiting.popitem()
                finished.add(key)
                yield groups[key]


def _cycle_error(cycle: list[Need]) -> ScheduleError:
    """Nothing orders one sibling's stores before another's reads."""
    blamed = next(each.said["compute_with"] for need in cycle for each in need if "compute_with" in each.said)
    steps = ", ".join(f"{reader.field.name} needs {used.field.name}" for reader, used in cycle)
    problem = f"one of the two needs the other, so they can't share loops ({steps})"
    return schedule_error(blamed, problem, None, ["compute_root()", "compute_at"])
