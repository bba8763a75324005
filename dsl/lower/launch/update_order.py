"""Ordering of in-place updates: moves each after the stages that read its array's old values, where it can.

    position += 1; cache[old position] = row    becomes    cache[old position] = row; position += 1

Otherwise those stages would need a copy of the whole array. One that needs both the old values and the new still does.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from math import prod
from typing import NamedTuple

from ..analysis.algorithm import Function
from ..plan.placements import Placement, Plan


class _Group(NamedTuple):
    """A root, or all the roots of an outermost fold, which stay together."""

    roots: list[Placement]
    reads: set[Function]
    computes: set[Function]
    overwrites: set[Function]


def ordered_roots(plan: Plan, roots: list[Placement], lengths: Mapping[Function, list[Function]]) -> list[Placement]:
    """`lengths` has what some kernels would like to read too, by what they compute: see `ragged_demand.py`."""
    if not lengths and not any(root.function.updated_input for root in roots):
        return roots
    groups = [_group(plan, list(each)) for _, each in groupby(roots, lambda root: (*root.function.folds, root)[0])]
    for group in groups.copy():
        wanted = {length for function in group.computes for length in lengths.get(function, ())}
        if wanted and (moved := _preceded_by(wanted, groups[groups.index(group) :])):
            groups[groups.index(group) :] = moved
            group.reads.update(wanted)
    for update in [group for group in reversed(groups) if group.overwrites]:
        start = groups.index(update)
        readers = [n for n in range(start + 1, len(groups)) if not update.overwrites.isdisjoint(groups[n].reads)]
        if readers and (moved := _moved_past(groups[start : readers[-1] + 1])):
            groups[start : readers[-1] + 1] = moved
    return [root for group in groups for root in group.roots]


def _group(plan: Plan, roots: list[Placement]) -> _Group:
    computed = {*roots, *[each for root in roots for nest in root.nests for each in plan.computed_by(root, nest)]}
    nests = [nest for each in computed for nest in each.nests]
    computes = {each.function for each in computed} | {nest.destination for nest in nests}
    overwrites = {plan.functions[each.updated_input] for each in computes if each.updated_input}
    return _Group(roots, {function for nest in nests for function in nest.producers()}, computes, overwrites)


def _preceded_by(wanted: set[Function], groups: list[_Group]) -> list[_Group] | None:
    """The groups with those that `wanted` needs moved to the front. None if the first one is among them."""
    needed, front = set(wanted), list[_Group]()
    for group in reversed(groups):
        if not needed.isdisjoint(group.computes):
            front.insert(0, group)
            needed |= group.reads
    return None if groups[0] in front else front + [group for group in groups if group not in front]


def _moved_past(groups: list[_Group]) -> list[_Group] | None:
    """The groups with the first, and all that must follow it, at the end. None if a reader of old values is such."""
    update, earlier, size = groups[0], [], max(map(_most_elements, groups[0].overwrites))
    later, computed, read = [update], set(update.computes), set(update.reads)
    for group in groups[1:]:
        # Another update may go first, and have its array copied, if that is the smaller of the two.
        is_costly = any(_most_elements(each) >= size for each in group.overwrites & read)
        if computed.isdisjoint(group.reads) and not is_costly:
            earlier.append(group)
        elif update.overwrites.isdisjoint(group.reads):
            later.append(group)
            computed |= group.computes
            read |= group.reads
        else:
            return None
    return earlier + later


def _most_elements(function: Function) -> int:
    return prod(span.extent.hi for span in function.region)
