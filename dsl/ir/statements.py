"""The statements of lowered code, kernels, and the functions that walk and map them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple

from pumice.runtime.dtypes import DType

from .buffers import Buffer, BufferRead
from .expressions import Local, Symbol
from .index import FALSE, ONE, TRUE, add, mul
from .node import Node, Op, walk


class LoopKind(Enum):
    SERIAL = "for"
    UNROLLED = "unrolled"  # the driver unrolls those that lowering leaves
    VECTORIZED = "vectorized"


@dataclass(frozen=True, eq=False, slots=True)
class For:
    """Runs `body` with `var` from 0 to below `extent`, which may be zero or negative."""

    var: Local
    extent: Node
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    # A hint that the loop is there to keep the code short, so that the driver shouldn't unroll it.
    stays_rolled: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class If:
    condition: Node
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False, slots=True)
class Break:
    """Leaves the innermost serial loop if `condition` holds."""

    condition: Node


@dataclass(frozen=True, eq=False, slots=True)
class Let:
    """Evaluates `value` here, so that later stores can't change it. `var` lasts to the end of the enclosing body."""

    var: Local
    value: Node


@dataclass(frozen=True, eq=False, slots=True)
class Store:
    """Writes consecutive elements, if the guard holds."""

    buffer: Buffer
    index: Node
    values: tuple[Node, ...]
    guard: Node = TRUE


@dataclass(frozen=True, eq=False, slots=True)
class Atomic:
    """buffer[index] = op(buffer[index], value), indivisibly, if the guard holds. `has_atomic` says for which types.

    Type emulation turns a 64-bit sum into one on two words, of which the second gains `high` and the first one's carry.
    """

    buffer: Buffer
    index: Node
    op: Op  # ADD, MUL, MIN, MAX, AND, OR or XOR
    value: Node
    guard: Node = TRUE
    high: Node | None = None


def has_atomic(op: Op, dtype: DType) -> bool:
    """64-bit integers have the operations that can be done one word at a time, which needs no feature of the device."""
    return dtype.bits == 32 or (dtype.bits == 64 and dtype.is_integer and op in (Op.ADD, Op.AND, Op.OR, Op.XOR))


@dataclass(frozen=True, eq=False, slots=True)
class StoreTexel:
    buffer: Buffer
    coordinates: tuple[Node, ...]
    values: tuple[Node, ...]  # four of f32, i32 or u32
    guard: Node = TRUE


@dataclass(frozen=True, eq=False, slots=True)
class Barrier:
    """The workgroup waits here, and then sees its own writes to shared memory, and perhaps to buffers."""

    global_memory: bool = False
    subgroup: bool = False  # each subgroup waits only for itself
    holds_loads: bool = False  # a hint that the driver shouldn't move loads of read-only memory past it


@dataclass(frozen=True, eq=False, slots=True)
class FragmentFill:
    fragments: Buffer
    slot: Node
    value: Node


@dataclass(frozen=True, eq=False, slots=True)
class FragmentMove:
    """Loads fragments[slot] from `buffer`, or stores it there. `stride` elements separate rows, or else columns.

    In registers, `buffer` has only this lane's own elements.
    """

    fragments: Buffer
    slot: Node
    buffer: Buffer
    index: Node
    stride: Node
    column_major: bool = False
    store: bool = False
    through_shared: bool = False  # whether registers reach the fragment through shared memory under any layout

    def held_positions(self) -> list[Node]:
        """Where in a buffer of registers each of this lane's elements is."""
        assert self.fragments.fragment is not None
        rows, columns = map(range, self.fragments.fragment.held)
        return [add(self.index, mul(self.stride, row), column) for row in rows for column in columns]


@dataclass(frozen=True, eq=False, slots=True)
class FragmentMultiply:
    """accumulator[slots[0]] += a[slots[1]] @ b[slots[2]]"""

    accumulator: Buffer
    a: Buffer
    b: Buffer
    slots: tuple[Node, ...]


@dataclass(frozen=True, eq=False, slots=True)
class FragmentAdd:
    """accumulator[slot] += addend[0]"""

    accumulator: Buffer
    slot: Node
    addend: Buffer


FragmentStatement = FragmentFill | FragmentMove | FragmentMultiply | FragmentAdd
GuardedWrite = Store | Atomic | StoreTexel
Statement = For | If | Break | Let | Barrier | GuardedWrite | FragmentStatement
Body = tuple[Statement, ...]


class UniformSource(NamedTuple):
    """What the host puts in one word of a kernel's uniform buffer. The kinds are those of the Program's Uniform."""

    kind: Literal["value", "param", "param_high", "counter"]
    node: Node


@dataclass(frozen=True, eq=False)
class KernelIR:
    """One compute shader. Shared and register buffers are declared by use, and live as long as the kernel."""

    name: str
    workgroup_size: tuple[int, int, int]
    body: Body
    grid: tuple[Node, ...] = (ONE, ONE, ONE)  # workgroups along x, y and z
    offset_grid: bool = False  # whether the grid may be dispatched in pieces
    subgroup_size: int = 0  # nonzero if the kernel relies on subgroups of this size
    host_counters: tuple[Local, ...] = ()  # of the loops that the host runs around it, outermost first
    uniforms: tuple[UniformSource, ...] = ()
    loads_early: bool = False  # whether the schedule asked for `issue_loads_early`

    def with_body(self, body: Body) -> KernelIR:
        return self if body is self.body else replace(self, body=body)


def operands(statement: Statement) -> tuple[Node, ...]:
    """The statement's own expressions, without those of its bodies."""
    match statement:
        case Store():
            return statement.index, *statement.values, statement.guard
        case For():
            return (statement.extent,)
        case If() | Break():
            return (statement.condition,)
        case Let():
            return (statement.value,)
        case Barrier():
            return ()
        case Atomic():
            return statement.index, statement.value, *filter(None, [statement.high]), statement.guard
        case StoreTexel():
            return *statement.coordinates, *statement.values, statement.guard
        case FragmentFill():
            return statement.slot, statement.value
        case FragmentMove():
            return statement.slot, statement.index, statement.stride
        case FragmentMultiply():
            return statement.slots
        case FragmentAdd():
            return (statement.slot,)


def guard_of(statement: Statement) -> Node:
    return statement.guard if isinstance(statement, GuardedWrite) else TRUE


def walk_statements(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if type(statement) is For:
            yield from walk_statements(statement.body)
        elif type(statement) is If:
            yield from walk_statements(statement.body)
            yield from walk_statements(statement.otherwise)


def expressions(body: Iterable[Statement]) -> list[Node]:
    return [node for statement in walk_statements(body) for node in operands(statement)]


def map_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    if isinstance(statement, For):
        return For(statement.var, statement.extent, change(statement.body), statement.kind, statement.stays_rolled)
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.otherwise))
    return statement


def map_operands(old: Statement, change: Callable[[Node], Node]) -> Statement:
    """The statement with its own expressions changed, and its bodies as they were."""
    match old:
        case Store():
            values = tuple(map(change, old.values))
            return Store(old.buffer, change(old.index), values, change(old.guard))
        case For():
            return For(old.var, change(old.extent), old.body, old.kind, old.stays_rolled)
        case If():
            return If(change(old.condition), old.body, old.otherwise)
        case Break():
            return Break(change(old.condition))
        case Let():
            return Let(old.var, change(old.value))
        case Barrier():
            return old
        case Atomic():
            high = old.high and change(old.high)
            return Atomic(old.buffer, change(old.index), old.op, change(old.value), change(old.guard), high)
        case StoreTexel():
            coordinates, values = tuple(map(change, old.coordinates)), tuple(map(change, old.values))
            return StoreTexel(old.buffer, coordinates, values, change(old.guard))
        case FragmentFill():
            return FragmentFill(old.fragments, change(old.slot), change(old.value))
        case FragmentMove():
            return replace(old, slot=change(old.slot), index=change(old.index), stride=change(old.stride))
        case FragmentMultiply():
            return FragmentMultiply(old.accumulator, old.a, old.b, tuple(map(change, old.slots)))
        case FragmentAdd():
            return FragmentAdd(old.accumulator, change(old.slot), old.addend)


def map_expressions(body: Iterable[Statement], change: Callable[[Node], Node]) -> Body:
    """`body` with every expression changed, less the statements and branches that can then never run."""
    result: list[Statement] = []
    for old in body:
        if (guard := guard_of(old)) is not TRUE and change(guard) is FALSE:
            continue
        new = map_operands(old, change)
        if isinstance(new, If) and new.condition.op is Op.CONST:
            result.extend(map_expressions(new.body if new.condition is TRUE else new.otherwise, change))
        else:
            result.append(map_bodies(new, lambda inner: map_expressions(inner, change)))
    return tuple(result)


def map_writes(body: Body, change: Callable[[Store | Atomic], Statement]) -> Body:
    return tuple(
        change(each) if isinstance(each, Store | Atomic) else map_bodies(each, lambda inner: map_writes(inner, change))
        for each in body
    )


def written_buffer(statement: Statement) -> Buffer | None:
    """The memory, other than fragments, that this statement itself writes."""
    if isinstance(statement, GuardedWrite) or (isinstance(statement, FragmentMove) and statement.store):
        return statement.buffer
    return None


def read_buffers(statement: Statement) -> set[Buffer]:
    """The memory, other than fragments, that this statement itself reads."""
    found = {item for node in operands(statement) for item in node.free if isinstance(item, Buffer)}
    if isinstance(statement, FragmentMove) and not statement.store:
        found.add(statement.buffer)
    return found


def buffers_used(body: Body) -> list[Buffer]:
    """Every buffer that `body` reads or writes, other than fragments, in an order that depends only on `body`."""
    found = dict.fromkeys(node.buffer for node in walk(expressions(body)) if isinstance(node, BufferRead))
    for statement in walk_statements(body):
        if isinstance(statement, GuardedWrite | FragmentMove):
            found[statement.buffer] = None
    return list(found)


def has_call_time_indices(kernel: KernelIR) -> bool:
    """Whether any of its indices depend on a call's sizes or Params, or on the step of a loop that the host runs."""
    symbols = frozenset().union(*[root.free for root in (*expressions(kernel.body), *kernel.grid)])
    return any(isinstance(symbol, Symbol) and symbol.is_host for symbol in symbols)
