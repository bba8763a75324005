"""The base of every expression: an immutable node that is interned, so that equal expressions are one object.

The same nodes serve from the user's definitions down to SPIR-V. An operation that needs nothing but its operands, such
as ADD, is a plain `Node`. One that carries more, such as a call or a constant, is a subclass with typed fields, in
`expressions.py` or `buffers.py`.

Every expression is pure and defined for every input, so it may be shared, moved or evaluated speculatively. Only a
store to a buffer that it reads changes its value. `effects.py` says how prints and checks live with that.
"""

from __future__ import annotations

import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import IntEnum, auto
from functools import reduce
from typing import Any, ClassVar, TypeVar

import numpy as np
from pumice.runtime.dtypes import DType, bool_


class IndexType(DType):
    """Exact integer arithmetic on loop variables and sizes. Kernels compute it in 32 bits, as `index.py` explains."""

    def __reduce__(self) -> Any:
        return "index_type"  # Pickle then refers to the one instance by this name.


index_type: DType = IndexType("index", "int", 32, np.int32)


class Op(IntEnum):
    """What a node computes. Operands have the node's type unless noted.

    The numbers take part in sorting operands, so a new operation goes at the end.
    """

    # Each of these has a subclass of Node, which describes it.
    CONST = auto()
    SIZE = auto()
    PARAM = auto()
    CALL = auto()
    VAR = auto()
    RVAR = auto()
    REDUCE = auto()
    LOCAL = auto()
    BUILTIN = auto()
    UNIFORM = auto()
    LOAD = auto()
    TEXEL = auto()
    LANE = auto()
    SHUFFLE = auto()
    NATIVE = auto()

    # Integers wrap. FLOOR_DIV and MOD (integers only) floor, and give 0 for a zero divisor. DIV is for floats.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOOR_DIV = auto()
    MOD = auto()
    NEG = auto()
    MIN = auto()  # NaN passes through MIN and MAX
    MAX = auto()
    AND = auto()  # on bools or integers, as are OR, XOR and NOT
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()  # a negative or over-wide count gives 0, or the sign for SHR of a signed type
    SHR = auto()
    LT = auto()  # comparisons give bool; only NE holds for NaN
    LE = auto()
    EQ = auto()
    NE = auto()
    SELECT = auto()  # (bool, if true, if false)
    CAST = auto()  # integers wrap; to a float rounds to even; float to integer truncates, saturates, NaN gives 0
    BITCAST = auto()  # between types of one width
    MATH = auto()  # a MathCall

    # Index arithmetic has no ADD, SUB, MUL, NEG or comparisons, but these normal forms.
    SUM = auto()  # a Sum
    PRODUCT = auto()
    NONNEGATIVE = auto()  # (index,), giving bool

    # Loops whose length depends on data.
    CARRIED = auto()  # a Carried
    WHILE_LOOP = auto()  # a While
    TRIP_COUNT = auto()  # its one operand, marked as the extent of a ragged RVar

    EFFECT = auto()  # an Effect
    INCREMENT = auto()  # an Increment


INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOOR_DIV: "//", Op.MOD: "%", Op.AND: "&", Op.OR: "|",
    Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=", Op.PRODUCT: "*",
}  # fmt: skip
# Sums and products of indices may wrap, since their low 32 bits stay right. These operations need whole operands.
ORDERING_OPS = frozenset({Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX, Op.NONNEGATIVE})
# The depths in `Node.order` of what the host can evaluate, and of what depends on data. Loop variables lie between.
HOST_DEPTH, OPAQUE_DEPTH = 0, 1 << 20
_NEEDS_BRACKETS = frozenset({*INFIX, Op.SUM, Op.NONNEGATIVE})
# A graph with shared nodes can be exponentially long when it is written as a tree.
_LONGEST_TEXT = 400
_CAST = Op.CAST  # Looking up a member of an enum is slow enough to show in a build's time.
_INDEX_MIN, _INDEX_MAX = index_type.min, index_type.max


class Node:
    """An expression. `make` and the subclasses build one as it is written; `index` and `build` also simplify it.

    Besides its operation, type and operands, a node knows a few facts that every pass would otherwise recompute.
    """

    __slots__ = ("__weakref__", "args", "dtype", "free", "hi", "lo", "may_overflow", "op", "order", "remembered")
    FIELDS: ClassVar[tuple[str, ...]] = ()  # the names of a subclass's own fields

    op: Op
    dtype: DType
    args: tuple[Node, ...]
    free: frozenset[Any]  # the symbols that it uses, and the Funcs and buffers that it reads
    lo: int  # an integer or bool node's values lie in [lo, hi]
    hi: int
    order: tuple[int, int]  # (the depth of its innermost variable, a hash): sorts operands alike in every process
    may_overflow: bool  # whether ranges allow an index that it divides or compares to leave 32 bits
    remembered: dict[tuple[Op, int], Node] | None  # its divisions by constants and its sign, as `index` simplified them

    @property
    def is_opaque(self) -> bool:
        """Whether it involves data or typed arithmetic, rather than only index arithmetic and conditions on that."""
        return self.order[0] >= OPAQUE_DEPTH

    @property
    def is_host(self) -> bool:
        """Whether it is index arithmetic on sizes and Params alone, which the host can evaluate."""
        return self.order[0] == HOST_DEPTH

    @property
    def payload(self) -> tuple[object, ...]:
        """The values of `FIELDS`, for code that treats all nodes alike, as hashing does."""
        return ()

    def set_fields(self, payload: tuple[Any, ...]) -> None:
        """The inverse of `payload`, for a new node. The commonest nodes override it, since `setattr` is slow."""
        for name, value in zip(self.FIELDS, payload):
            setattr(self, name, value)

    def with_args(self, args: tuple[Node, ...]) -> Node:
        """The same operation on other operands, with no simplification."""
        return self if args == self.args else interned(type(self), self.op, self.dtype, args, self.payload)

    def __int__(self) -> int:
        raise TypeError(f"{self} is not an integer constant")

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (type(self), self.op, self.dtype, self.args, self.payload)

    def __repr__(self) -> str:
        texts: dict[Node, str] = {}
        for node in walk((self,)):
            text = node.format([texts[arg] for arg in node.args])
            texts[node] = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
        return texts[self]

    def format(self, operands: list[str]) -> str:
        """Its text, given that of its operands."""
        if self.op in INFIX:
            return f" {INFIX[self.op]} ".join(self.bracketed(operands))
        if self.op is Op.NONNEGATIVE:
            return f"{operands[0]} >= 0"
        return f"{self.dtype.name if self.op is Op.CAST else self.op.name.lower()}({', '.join(operands)})"

    def bracketed(self, operands: list[str]) -> list[str]:
        return [f"({text})" if arg.op in _NEEDS_BRACKETS else text for arg, text in zip(self.args, operands)]

    @staticmethod
    def key_of(payload: tuple[Any, ...]) -> Hashable | None:
        """What tells its payload apart in the intern table, or None if every such node is a new one."""
        return payload

    def analyse(self) -> None:
        """Derives `free`, `order`, the range and `may_overflow` from those of the operands."""
        op, args, dtype = self.op, self.args, self.dtype
        free, depth, hashed = args[0].free, HOST_DEPTH, [op, self.sort_key()]
        for arg in args:
            if (its_free := arg.free) is not free and not its_free <= free:
                free = its_free if free <= its_free else free | its_free
            its_depth, its_hash = arg.order
            hashed.append(its_hash)
            if its_depth > depth:
                depth = its_depth
            if arg.may_overflow:
                self.may_overflow = True
        if (dtype is not index_type and dtype is not bool_) or op is _CAST:  # even a choice between typed constants
            depth = OPAQUE_DEPTH
        self.free, self.order = free, (depth, hash(tuple(hashed)))
        if op in ORDERING_OPS and needs_whole_operands(self) and not all(map(fits_index, args)):
            self.may_overflow = True
        if not dtype.is_integer:
            self.lo, self.hi = 0, 1
            return
        lo, hi = self.exact_range()
        may_wrap = dtype is not index_type and (lo < dtype.min or hi > dtype.max)
        self.lo, self.hi = (dtype.min, dtype.max) if may_wrap else (lo, hi)

    def sort_key(self) -> Hashable:
        """The part of its payload that bears on `order`. It must hash alike in every process."""
        return 0

    def exact_range(self) -> tuple[int, int]:
        """The range of an integer operation if nothing wraps."""
        op, args = self.op, self.args
        if rule := BINARY_RANGES.get(op):
            return rule((args[0].lo, args[0].hi), (args[1].lo, args[1].hi)) or (self.dtype.min, self.dtype.max)
        if op is Op.CAST:
            source = args[0]
            if not source.dtype.is_float and source.lo >= self.dtype.min and source.hi <= self.dtype.max:
                return source.lo, source.hi
        elif op is Op.SELECT:
            return min(args[1].lo, args[2].lo), max(args[1].hi, args[2].hi)
        elif op is Op.PRODUCT:
            return reduce(_product_range, [(factor.lo, factor.hi) for factor in args])
        return self.dtype.min, self.dtype.max


N = TypeVar("N", bound=Node)


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# A WeakValueDictionary does the same, but its Python-level methods would take a tenth of a build's time. Like it, this
# needs no lock: `setdefault` and `_remove_dead_weakref` are atomic.
_table: dict[tuple[Any, ...], _Entry] = {}


def _forget(entry: _Entry, table: dict[Any, _Entry] = _table, remove: Any = _remove_dead_weakref) -> None:
    """The default arguments keep what this needs alive while Python shuts down."""
    remove(table, entry.key)


def interned(cls: type[N], op: Op, dtype: DType, args: tuple[Node, ...], payload: tuple[Any, ...] = ()) -> N:
    """The one node with exactly these parts.

    A key names operands, Funcs and buffers by their addresses, which are valid for as long as the node holds them.
    Holding the objects themselves would keep a Func alive for ever, since its updates hold nodes that call it.
    A node's hash is its address in another form. Unlike `id`, it runs no audit hook, and filelock installs a slow one.
    """
    identity = cls.key_of(payload) if payload else ()
    key = (op, dtype, identity, *map(hash, args))
    entry = _table.get(key)
    found: N | None = None if entry is None else entry()
    if found is not None:
        return found
    node = object.__new__(cls)
    node.op, node.dtype, node.args, node.may_overflow, node.remembered = op, dtype, args, False, None
    if payload:
        node.set_fields(payload)
    node.analyse()
    if identity is None:
        return node
    entry = _Entry(node, _forget)
    entry.key = key
    while True:
        found = _table.setdefault(key, entry)()  # It is another node if another thread has just made the same.
        if found is not None:
            return found  # type: ignore[no-any-return]
        _remove_dead_weakref(_table, key)  # The entry of a dying node may still be there.


def make(op: Op, dtype: DType, args: tuple[Node, ...]) -> Node:
    """An operation that has operands and nothing else, exactly as it is written."""
    return interned(Node, op, dtype, args)


def fits_index(node: Node) -> bool:
    return node.lo >= _INDEX_MIN and node.hi <= _INDEX_MAX


def needs_whole_operands(node: Node) -> bool:
    """Whether a kernel gets this node wrong if an index among its operands has wrapped. The host never wraps."""
    return node.op in ORDERING_OPS and node.args[0].dtype is index_type and not node.is_host


Range = tuple[int, int]  # the lowest and the highest value


def _product_range(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _quotient_range(a: Range, b: Range) -> Range:
    divisors = {d for d in (b[0], b[1], -1, 1) if d and b[0] <= d <= b[1]}
    corners = [x // d for x in a for d in divisors] + ([0] if b[0] <= 0 <= b[1] else [])
    return min(corners), max(corners)


def _remainder_range(a: Range, b: Range) -> Range:
    hi = max(b[1] - 1, 0)
    return min(b[0] + 1, 0), min(hi, a[1]) if a[0] >= 0 else hi


def _common_bits_range(a: Range, b: Range) -> Range | None:
    return (0, min(span[1] for span in (a, b) if span[0] >= 0)) if max(a[0], b[0]) >= 0 else None


def _any_bits_range(a: Range, b: Range) -> Range | None:
    return (0, (1 << max(a[1], b[1]).bit_length()) - 1) if min(a[0], b[0]) >= 0 else None


def _right_shift_range(a: Range, b: Range) -> Range | None:
    corners = [x >> count for x in a for count in b] if 0 <= b[0] <= b[1] < 64 else None
    return (min(corners), max(corners)) if corners else None


# For each exact integer operation that has a rule, its range from those of its two operands, or None if it is unknown.
BINARY_RANGES: dict[Op, Callable[[Range, Range], Range | None]] = {
    Op.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Op.SUB: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    Op.MUL: _product_range,
    Op.MIN: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    Op.MAX: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Op.FLOOR_DIV: _quotient_range,
    Op.MOD: _remainder_range,
    Op.AND: _common_bits_range,
    Op.OR: _any_bits_range,
    Op.XOR: _any_bits_range,
    Op.SHR: _right_shift_range,
    Op.SHL: lambda a, b: _product_range(a, (1 << b[0], 1 << b[1])) if 0 <= b[0] <= b[1] < 64 else None,
}


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each distinct node once, operands first. Nodes that `enter` rejects are skipped with all below them.

    Inlined chains run thousands of nodes deep, so nothing that walks expressions may recurse.
    """
    seen: set[Node] = set()
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(tuple(roots)))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if enter is None or enter(node):
                    if node.args:
                        stack.append((node, iter(node.args)))
                        break
                    yield node
        else:
            finished = stack.pop()[0]
            if stack:
                yield finished
