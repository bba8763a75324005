"""Statements, the memory that they use, and kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

from pumice.runtime.dtypes import DType
from pumice.runtime.format.program import CHUNK_BYTES

from .index import FALSE, TRUE, add, mul
from .node import Node, Op, walk


class Space(Enum):
    GLOBAL = "buffer"
    TEXTURE = "texture"
    SHARED = "shared"
    REGISTER = "register"
    FRAGMENT = "fragment"


@dataclass(frozen=True)
class Fragment:
    """A matrix that a subgroup holds in its registers, in a layout that only the driver knows."""

    rows: int
    columns: int
    use: Literal["a", "b", "accumulator"]
    # The layout that is expected: the rows and columns of lanes in a patch, and the neighbours that each lane has.
    patch: tuple[int, int, int] | None = None

    @property
    def held(self) -> tuple[int, int]:
        """The rows and columns of it that one lane has."""
        assert self.patch is not None
        return self.rows // self.patch[0], self.columns // self.patch[1]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array of `size` elements, or of fragments. `size` is a constant unless the space is GLOBAL or TEXTURE.

    Storage starts on a 16-byte chunk and is rounded up to one. An access of several lanes (2, 4, 8 or 16, within one
    chunk) starts at a multiple of its width. A bool in GLOBAL memory takes a byte.
    """

    name: str
    dtype: DType
    space: Space
    size: Node
    texels: tuple[Node, ...] = ()  # a TEXTURE's width, height and perhaps depth
    fragment: Fragment | None = None
    # Registers that only carry data between memories, and so are best accessed in whole chunks too.
    packed: bool = False
    # A larger GLOBAL buffer whose binding this one shares. Indices count from the start of that.
    within: Buffer | None = None
    # Shared buffers of different phases are never in use between the same two barriers, so they may overlap.
    phase: str | None = None

    @property
    def nbytes(self) -> Node:
        return mul(self.size, self.dtype.itemsize)

    @property
    def shared_bytes(self) -> int:
        """What it takes of shared memory: whole chunks, and at least one."""
        return max(-(-int(self.nbytes.value) // CHUNK_BYTES), 1) * CHUNK_BYTES

    @property
    def is_on_device(self) -> bool:
        """Whether it outlives a kernel."""
        return self.space in (Space.GLOBAL, Space.TEXTURE)

    def __repr__(self) -> str:
        return self.name


class LoopKind(Enum):
    SERIAL = "for"
    UNROLLED = "unrolled"  # the driver unrolls those that lowering leaves
    VECTORIZED = "vectorized"


@dataclass(frozen=True, eq=False, slots=True)
class For:
    """Runs `body` with `var` from 0 to below `extent`, which may be zero or negative."""

    var: Node
    extent: Node
    body: Body
    kind: LoopKind = LoopKind.SERIAL


@dataclass(frozen=True, eq=False, slots=True)
class If:
    condition: Node
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False, slots=True)
class Let:
    """Evaluates `value` here, so that later stores can't change it. `var` lasts to the end of the enclosing body."""

    var: Node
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
    """buffer[index] = op(buffer[index], value), indivisibly, if the guard holds. The type has 32 bits."""

    buffer: Buffer
    index: Node
    op: Op  # ADD, MUL, MIN, MAX, AND, OR or XOR
    value: Node
    guard: Node = TRUE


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


Statement = For | If | Let | Store | Atomic | StoreTexel | Barrier | FragmentFill | FragmentMove | FragmentMultiply
Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class KernelIR:
    """One compute shader. Shared and register buffers are declared by use, and live as long as the kernel."""

    name: str
    workgroup_size: tuple[int, int, int]
    body: Body
    uniform_words: int = 0
    offset_grid: bool = False
    subgroup_size: int = 0


# The fields of each statement that hold an expression or a tuple of them.
_OPERANDS: dict[type, tuple[str, ...]] = {
    For: ("extent",),
    If: ("condition",),
    Let: ("value",),
    Store: ("index", "values", "guard"),
    Atomic: ("index", "value", "guard"),
    StoreTexel: ("coordinates", "values", "guard"),
    Barrier: (),
    FragmentFill: ("slot", "value"),
    FragmentMove: ("slot", "index", "stride"),
    FragmentMultiply: ("slots",),
}


def operands(statement: Statement) -> list[Node]:
    """The statement's own expressions, without those of its bodies."""
    found: list[Node] = []
    for name in _OPERANDS[type(statement)]:
        field = getattr(statement, name)
        found.extend(field if isinstance(field, tuple) else (field,))
    return found


def walk_statements(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from walk_statements(statement.body)
        if isinstance(statement, If):
            yield from walk_statements(statement.otherwise)


def expressions(body: Iterable[Statement]) -> list[Node]:
    return [node for statement in walk_statements(body) for node in operands(statement)]


def map_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    if isinstance(statement, For):
        return For(statement.var, statement.extent, change(statement.body), statement.kind)
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.otherwise))
    return statement


def map_operands(statement: Statement, change: Callable[[Node], Node]) -> Statement:
    if isinstance(statement, Store):  # by far the commonest, and `replace` is slow
        values = tuple(map(change, statement.values))
        return Store(statement.buffer, change(statement.index), values, change(statement.guard))
    fields = {name: getattr(statement, name) for name in _OPERANDS[type(statement)]}
    changed = {name: tuple(map(change, old)) if isinstance(old, tuple) else change(old) for name, old in fields.items()}
    return replace(statement, **changed)  # type: ignore[arg-type]


def map_expressions(body: Iterable[Statement], change: Callable[[Node], Node]) -> Body:
    """`body` with every expression changed, less the statements and branches that can then never run."""
    result: list[Statement] = []
    for old in body:
        if getattr(old, "guard", TRUE) is not TRUE and change(old.guard) is FALSE:  # type: ignore[union-attr]
            continue
        new = map_operands(old, change)
        if isinstance(new, If) and new.condition.op is Op.CONST:
            result.extend(map_expressions(new.body if new.condition is TRUE else new.otherwise, change))
        else:
            result.append(map_bodies(new, lambda inner: map_expressions(inner, change)))
    return tuple(result)


def written_buffer(statement: Statement) -> Buffer | None:
    """The memory, other than fragments, that this statement itself writes."""
    if isinstance(statement, Store | Atomic | StoreTexel) or (isinstance(statement, FragmentMove) and statement.store):
        return statement.buffer
    return None


def read_buffers(statement: Statement) -> set[Buffer]:
    """The memory, other than fragments, that this statement itself reads."""
    found = {item for node in operands(statement) for item in node.free if isinstance(item, Buffer)}
    if isinstance(statement, FragmentMove) and not statement.store:
        found.add(statement.buffer)
    return found


def shared_offsets(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Where each shared buffer starts, and the bytes that they need in all. The phases lie over one another."""
    offsets: dict[Buffer, int] = {}
    ends: dict[str | None, int] = {None: 0}
    for buffer in sorted((each for each in buffers if each.space is Space.SHARED), key=lambda each: bool(each.phase)):
        offsets[buffer] = ends.get(buffer.phase, ends[None])
        ends[buffer.phase] = offsets[buffer] + buffer.shared_bytes
    return offsets, max(ends.values())


def buffers_used(body: Body) -> list[Buffer]:
    """Every buffer that `body` reads or writes, other than fragments, in an order that depends only on `body`."""
    found = dict.fromkeys(node.value[0] for node in walk(expressions(body)) if node.op in (Op.LOAD, Op.TEXEL))
    for statement in walk_statements(body):
        if isinstance(statement, Store | Atomic | StoreTexel | FragmentMove):
            found[statement.buffer] = None
    return list(found)
