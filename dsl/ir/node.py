"""Expression nodes: immutable, interned, and compared by identity.

One node class serves from the user's definitions down to SPIR-V. Every expression is pure and defined for every
input, so it may be shared, moved or evaluated speculatively; only a store to a buffer that it reads changes its value.
"""

from __future__ import annotations

import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np
from pumice.runtime.dtypes import DType, bool_

# Exact integer arithmetic on loop variables and sizes. Each call checks that it fits the 32 bits it runs in.
index_type = DType("index", "int", 32, np.int32)


class Op(IntEnum):
    """What a node computes. Operands have the node's type unless noted; `value` is the node's payload."""

    CONST = auto()  # value: a bool, an int, or a float already rounded to the type
    SIZE = auto()  # value: a Dimension
    PARAM = auto()  # value: a Parameter
    CALL = auto()  # indices; value: (the Source or lowering's Field, tuple component)

    # Only in the user's definitions.
    VAR = auto()  # value: the name
    RVAR = auto()  # value: a ReductionAxis
    REDUCE = auto()  # (term,); value: (kind, RVAR nodes, which of the values that it carries)

    # Only in lowered code.
    LOCAL = auto()  # value: a Variable, bound by a loop or a Let
    BUILTIN = auto()  # value: a HardwareId
    UNIFORM = auto()  # value: a UniformWord
    LOAD = auto()  # (index, guard); value: (Buffer, lanes). Zero where the guard fails; then no memory is touched
    TEXEL = auto()  # (*coordinates, guard); value: (Buffer, 4). Like LOAD; the type is f32, i32 or u32
    LANE = auto()  # (a LOAD of several lanes, or a TEXEL,); value: the lane
    SHUFFLE_XOR = auto()  # (x,) from the subgroup lane whose id differs by the mask in value. Only as a Let's value
    NATIVE = auto()  # value: an instruction's name, in GLSL.std.450 or the SPIR-V writer's; as accurate as the device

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
    MATH = auto()  # value: the function's name

    # Index arithmetic has no ADD, SUB, MUL, NEG or comparisons, but these normal forms.
    SUM = auto()  # value: (a coefficient for each operand, a constant)
    PRODUCT = auto()
    NONNEGATIVE = auto()  # (index,), giving bool


@dataclass(frozen=True, eq=False, slots=True)
class Variable:
    """A lowered variable. An index variable lies in [lo, hi], and below `limit` where that is known."""

    name: str
    lo: int = 0
    hi: int = 0
    depth: int = 1  # sums list deeper variables last, so that their invariant parts are shared
    limit: Node | None = None


@dataclass(frozen=True, slots=True)
class Dimension:
    """A size fixed at each call."""

    name: str
    multiple_of: int
    hi: int
    lo: int = 0
    depth: int = 0


@dataclass(frozen=True, eq=False, slots=True)
class Parameter:
    name: str
    dtype: DType
    where: str
    serial: int


@dataclass(frozen=True, eq=False, slots=True)
class ReductionAxis:
    name: str
    start: Node
    extent: Node
    serial: int


class Builtin(IntEnum):
    WORKGROUP = auto()  # includes the piece's offset in a kernel with `offset_grid`
    INVOCATION = auto()
    SUBGROUP = auto()
    LANE = auto()


@dataclass(frozen=True, slots=True)
class HardwareId:
    kind: Builtin
    axis: int  # x is 0
    hi: int
    lo: int = 0
    depth: int = 1


@dataclass(frozen=True, slots=True)
class UniformWord:
    """A word of the kernel's uniform buffer, read as an index in [lo, hi] or as a u32."""

    position: int
    lo: int
    hi: int
    depth: int = 0


class Node:
    """An expression. Build nodes with `make`, or with the simplifying constructors in `index` and `build`.

    `free` holds the variables, sizes and parameters that it uses and the sources and buffers that it reads.
    An integer or bool node's values lie in [lo, hi]. `order` sorts operands the same way in every process.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "dtype",
        "free",
        "hi",
        "lo",
        "may_overflow",
        "op",
        "order",
        "quotients",
        "value",
    )

    op: Op
    dtype: DType
    args: tuple[Node, ...]
    value: Any
    free: frozenset[Any]
    lo: int
    hi: int
    order: tuple[int, int]
    may_overflow: bool  # whether ranges allow an index that it divides or compares to leave 32 bits
    quotients: dict[tuple[Op, int], Node] | None  # remembers its divisions and remainders by constants

    @property
    def is_opaque(self) -> bool:
        """Whether it involves data or typed arithmetic, rather than only index arithmetic and conditions on that."""
        return self.order[0] >= _OPAQUE_DEPTH

    @property
    def is_host(self) -> bool:
        """Whether it is index arithmetic on sizes and Params alone, which the host can evaluate."""
        return self.order[0] == 0

    def __repr__(self) -> str:
        from .printer import format_node

        return format_node(self)


SYMBOLS = frozenset({Op.SIZE, Op.PARAM, Op.VAR, Op.RVAR, Op.LOCAL, Op.BUILTIN, Op.UNIFORM})
READS = frozenset({Op.CALL, Op.LOAD, Op.TEXEL})
_RANGED_SYMBOLS = frozenset({Op.SIZE, Op.LOCAL, Op.BUILTIN, Op.UNIFORM})
# Sums and products of indices may wrap, since their low 32 bits stay right. These operations need whole operands.
ORDERING_OPS = frozenset({Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX, Op.NONNEGATIVE})
_NOTHING: frozenset[Any] = frozenset()
_OPAQUE_DEPTH = 1 << 20


class _Entry(weakref.ref[Node]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# A WeakValueDictionary does the same, but its Python-level methods would take a tenth of a build's time.
_interned: dict[tuple[Any, ...], _Entry] = {}
_interning = threading.RLock()  # a node may die while its thread holds this
if hasattr(os, "register_at_fork"):  # a worker process must not begin with it held by a thread that it lacks
    os.register_at_fork(
        before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
    )


def _forget(entry: _Entry, table: dict[Any, _Entry] = _interned, lock: Any = _interning) -> None:
    """The defaults keep what it needs alive while Python shuts down."""
    with lock:
        if table.get(entry.key) is entry:
            del table[entry.key]


def make(op: Op, dtype: DType, args: tuple[Node, ...] = (), value: Any = None) -> Node:
    """The one node with exactly these parts."""
    key = (op, dtype, None if value is None else _payload_key(op, value), *map(id, args))
    entry = _interned.get(key)
    if entry is not None and (found := entry()) is not None:
        return found
    node = Node()
    node.op, node.dtype, node.args, node.value = op, dtype, args, value
    node.may_overflow, node.quotients = False, None
    if args:
        _describe_operation(node)
    else:
        _describe_leaf(node)
    entry = _Entry(node, _forget)
    entry.key = key
    with _interning:
        if (found := _interned.setdefault(key, entry)()) is None:
            _interned[key], found = entry, node
    return found


def _payload_key(op: Op, value: Any) -> Any:
    """A key names objects by their ids, so that the table keeps no Func, and none of its constants, alive."""
    if op in READS:
        return id(value[0]), value[1]
    if op is Op.LOCAL or op is Op.RVAR:
        return id(value)
    # Floats are keyed by their bits: 0.0 == -0.0, and NaN equals nothing.
    return value.hex() if type(value) is float else value


def fits_index(node: Node) -> bool:
    return index_type.min <= node.lo and node.hi <= index_type.max


def needs_whole_operands(node: Node) -> bool:
    """Whether a kernel gets this node wrong if an index among its operands has wrapped. The host never wraps."""
    return node.op in ORDERING_OPS and node.args[0].dtype is index_type and not node.is_host


def _describe_leaf(node: Node) -> None:
    op, value, dtype = node.op, node.value, node.dtype
    node.free = frozenset((node,)) if op in SYMBOLS else frozenset((value[0],)) if op is Op.CALL else _NOTHING
    if op is Op.CONST and not dtype.is_float:
        node.lo = node.hi = int(value)
        node.order = (0, node.lo)
    elif op in _RANGED_SYMBOLS and (dtype is index_type or op is Op.SIZE):
        node.lo, node.hi = value.lo, value.hi
        label = zlib.crc32(value.name.encode()) if op is Op.SIZE else value.position if op is Op.UNIFORM else 0
        hardware = (value.kind, value.axis) if op is Op.BUILTIN else ()
        node.order = (value.depth, hash((op, label, hardware, node.lo, node.hi)))
    else:
        limits = value.dtype if op is Op.PARAM else dtype
        node.lo, node.hi = limits.min, limits.max
        depth = 0 if op is Op.CONST or dtype is index_type else _OPAQUE_DEPTH
        node.order = (depth, zlib.crc32(value.name.encode()) if op is Op.PARAM else 0)


def _describe_operation(node: Node) -> None:
    op, args, dtype = node.op, node.args, node.dtype
    free, depth = args[0].free, args[0].order[0]
    for arg in args[1:]:
        if not arg.free <= free:
            free = free | arg.free
        depth = max(depth, arg.order[0])
    if op in READS:
        free, depth = free | {node.value[0]}, _OPAQUE_DEPTH
    elif op is Op.REDUCE:
        free = free.difference(node.value[1])
    if op is Op.CAST or (dtype is not index_type and dtype is not bool_):  # even a choice between typed constants
        depth = _OPAQUE_DEPTH
    node.free = free
    payload = node.value if op is Op.SUM or op is Op.LANE else 0
    node.order = (depth, hash((op, payload, *[arg.order[1] for arg in args])))
    for arg in args:
        if arg.may_overflow or (op in ORDERING_OPS and needs_whole_operands(node) and not fits_index(arg)):
            node.may_overflow = True
    if dtype.is_integer:
        lo, hi = _integer_range(node)
        if dtype is not index_type and (lo < dtype.min or hi > dtype.max):
            lo, hi = dtype.min, dtype.max
        node.lo, node.hi = lo, hi
    else:
        node.lo, node.hi = 0, 1


def _integer_range(node: Node) -> tuple[int, int]:
    """The node's range if nothing wraps."""
    op, args = node.op, node.args
    if op is Op.SUM:
        lo = hi = node.value[1]
        for atom, coefficient in zip(args, node.value[0]):
            lo += coefficient * (atom.lo if coefficient > 0 else atom.hi)
            hi += coefficient * (atom.hi if coefficient > 0 else atom.lo)
        return lo, hi
    if op is Op.CAST:
        source = args[0]
        if not source.dtype.is_float and source.lo >= node.dtype.min and source.hi <= node.dtype.max:
            return source.lo, source.hi
    elif op is Op.SELECT:
        return min(args[1].lo, args[2].lo), max(args[1].hi, args[2].hi)
    elif op is Op.PRODUCT:
        span = (1, 1)
        for factor in args:
            span = _product_range(span, (factor.lo, factor.hi))
        return span
    elif len(args) == 2 and op not in READS:
        known = binary_range(op, (args[0].lo, args[0].hi), (args[1].lo, args[1].hi))
        if known is not None:
            return known
    return node.dtype.min, node.dtype.max


def _product_range(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def binary_range(op: Op, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int] | None:
    """The range of an exact integer operation on two ranges, where a rule is known."""
    if op is Op.ADD:
        return a[0] + b[0], a[1] + b[1]
    if op is Op.SUB:
        return a[0] - b[1], a[1] - b[0]
    if op is Op.MUL:
        return _product_range(a, b)
    if op is Op.MIN:
        return min(a[0], b[0]), min(a[1], b[1])
    if op is Op.MAX:
        return max(a[0], b[0]), max(a[1], b[1])
    if op is Op.FLOOR_DIV:
        divisors = {d for d in (b[0], b[1], -1, 1) if d and b[0] <= d <= b[1]}
        corners = [x // d for x in a for d in divisors] + ([0] if b[0] <= 0 <= b[1] else [])
        return min(corners), max(corners)
    if op is Op.MOD:
        hi = max(b[1] - 1, 0)
        return min(b[0] + 1, 0), min(hi, a[1]) if a[0] >= 0 else hi
    if op is Op.AND and max(a[0], b[0]) >= 0:
        return 0, min(span[1] for span in (a, b) if span[0] >= 0)
    if op in (Op.OR, Op.XOR) and min(a[0], b[0]) >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    if op is Op.SHR and 0 <= b[0] <= b[1] < 64:
        corners = [x >> count for x in a for count in b]
        return min(corners), max(corners)
    if op is Op.SHL and 0 <= b[0] <= b[1] < 64:
        return _product_range(a, (1 << b[0], 1 << b[1]))
    return None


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
                    stack.append((node, iter(node.args)))
                    break
        else:
            finished = stack.pop()[0]
            if stack:
                yield finished
