"""Instruction scheduling: clears the way for a driver to overlap a loop's arithmetic with its matrix products.

A driver interleaves the two, but moves nothing past a branch, and no product past a shuffle. So a branch goes as early
in the loop as it can, and shuffles that no product needs go to its end:

    max = ...                             max = ...
    p = exp(scores - max)                 if max moved: acc *= rescale
    sum += shuffled(Σ p)            ->    p = exp(scores - max)
    if max moved: acc *= rescale          acc += p @ V
    acc += p @ V                          sum += shuffled(Σ p)

Only statements that touch nothing but registers move, and never past one that they depend on.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...ir import statements as st
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Shuffle
from .context import KernelContext


def overlap_products(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    has_shuffles = any(map(_is_shuffle, st.walk_statements(kernel.body)))
    return kernel.with_body(_scheduled(kernel.body)) if has_shuffles else kernel


def _scheduled(body: st.Body) -> st.Body:
    result: list[st.Statement] = []
    for each in body:
        each = st.map_bodies(each, _scheduled)
        if isinstance(each, st.For) and each.kind is st.LoopKind.SERIAL and _is_loop_of_products(each):
            items = _with_late_shuffles(_with_early_branches(list(map(_Item.of, each.body))))
            each = replace(each, body=tuple(item.statement for item in items))
        result.append(each)
    return tuple(result)


def _is_loop_of_products(loop: st.For) -> bool:
    """One that may break doesn't count, since a statement that passed the break would run once more or less."""
    kinds = set(map(type, st.walk_statements(loop.body)))
    return st.FragmentMultiply in kinds and st.Break not in kinds


def _is_shuffle(statement: st.Statement) -> bool:
    return isinstance(statement, st.Let) and isinstance(statement.value, Shuffle)


@dataclass(frozen=True)
class _Item:
    """A statement, and the buffers and variables that it uses. Fragments are left out: their statements never move."""

    statement: st.Statement
    reads: frozenset[object]
    writes: frozenset[object]
    is_movable: bool

    @staticmethod
    def of(statement: st.Statement) -> _Item:
        parts = list(st.walk_statements((statement,)))
        reads = frozenset[object]().union(*map(st.read_buffers, parts), *[x.free for x in st.expressions((statement,))])
        writes = frozenset(each.var if isinstance(each, st.Let) else st.written_buffer(each) for each in parts) - {None}
        is_plain = all(isinstance(each, st.For | st.If | st.Let | st.Store) for each in parts)
        in_registers = all(each.space is Space.REGISTER for each in reads | writes if isinstance(each, Buffer))
        return _Item(statement, reads, writes, is_plain and in_registers)

    def conflicts_with(self, other: _Item) -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


def _split_by_dependence(first: _Item, others: Iterable[_Item]) -> tuple[list[_Item], list[_Item]]:
    """If `first` moves past the others, these must move along with it, and these are passed."""
    moving, passed = [first], list[_Item]()
    for item in others:
        (moving if any(map(item.conflicts_with, moving)) else passed).append(item)
    return moving, passed


def _with_early_branches(items: list[_Item]) -> list[_Item]:
    for end, item in enumerate(items):
        if isinstance(item.statement, st.If) and item.is_movable:
            start, tested = end, item.statement.condition.free
            while start and items[start - 1].is_movable and items[start - 1].writes.isdisjoint(tested):
                start -= 1
            moving, passed = _split_by_dependence(item, reversed(items[start:end]))
            items[start : end + 1] = moving[::-1] + passed[::-1]
    return items


def _with_late_shuffles(items: list[_Item]) -> list[_Item]:
    for start, item in enumerate(items):
        if any(map(_is_shuffle, st.walk_statements((item.statement,)))):
            moving, passed = _split_by_dependence(item, items[start + 1 :])
            if all(each.is_movable for each in moving):
                return items[:start] + passed + moving
    return items
