"""Usage analysis: finds how a kernel accesses each buffer, which `storage.py` must know before it declares any."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from math import gcd

from pumice.runtime.dtypes import i32, i64, u32, u64

from ..ir import index as ix
from ..ir import statements as st
from ..ir.buffers import Buffer, BufferRead, Increment
from ..ir.node import Node, Op, walk
from .arithmetic import is_absolute_value, is_negation


@dataclass
class Usage:
    loads: set[int] = field(default_factory=set)  # the widths of its loads, in elements
    stores: set[int] = field(default_factory=set)
    atomics: set[Op] = field(default_factory=set)
    fragment_alignment: int | None = None  # in elements, of every fragment's start and stride
    written: bool = False
    constant_indices: bool = True


class Survey:
    def __init__(self, body: st.Body) -> None:
        self.usage: defaultdict[Buffer, Usage] = defaultdict(Usage)  # in the order of `buffers_used`
        self.has_fragments = self.has_global_barrier = self.holds_loads = self.has_wide_integers = False
        self.rebound: set[Node] = set()  # variables that several Lets bind, because a body was copied
        negations: set[Node] = set()
        extrema: list[Node] = []
        for node in walk(st.expressions(body)):
            self.has_wide_integers |= node.dtype in (i64, u64)
            if isinstance(node, Increment):
                self._access(node.buffer, node.args[0]).atomics.add(Op.ADD)
            elif isinstance(node, BufferRead):
                self._access(node.buffer, node.args[0]).loads.add(node.lanes)
            elif node.dtype in (i32, u32) and is_negation(node):
                negations.add(node)
            elif node.op in (Op.MIN, Op.MAX) and node.is_opaque and node.dtype.is_integer:
                extrema.append(node)
        if all(map(is_absolute_value, extrema)):  # Then no maximum takes the result of another.
            negations -= {node.args[1] for node in extrema}
        self.negates_words = bool(negations)
        bound: set[Node] = set()
        for statement in st.walk_statements(body):
            match statement:
                case st.Store():
                    self._access(statement.buffer, statement.index).stores.add(len(statement.values))
                case st.Atomic():
                    self._access(statement.buffer, statement.index).atomics.add(statement.op)
                case st.Let():
                    (self.rebound if statement.var in bound else bound).add(statement.var)
                case st.Barrier():
                    self.has_global_barrier |= statement.global_memory
                    self.holds_loads |= statement.holds_loads
                case st.FragmentMove():
                    usage = self._access(statement.buffer, statement.index)
                    alignments = ix.alignment(statement.index), ix.alignment(statement.stride)
                    usage.fragment_alignment = gcd(usage.fragment_alignment or 0, *alignments)
                    self.has_fragments = True
                case st.FragmentFill() | st.FragmentMultiply() | st.FragmentAdd():
                    self.has_fragments = True
            if written := st.written_buffer(statement):
                self.usage[written].written = True

    def _access(self, buffer: Buffer, index: Node) -> Usage:
        usage = self.usage[buffer]
        usage.constant_indices &= index.op is Op.CONST
        return usage
