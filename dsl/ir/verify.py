"""The verifier: checks that a lowered kernel is well typed and well scoped, and that no index overflows.

With PUMICE_VALIDATE=1 it runs after every pass, so a failure names the pass that is at fault.
"""

from __future__ import annotations

from pumice.runtime.dtypes import DType, bool_, f32, i32, u32
from pumice.runtime.format.program import CHUNK_BYTES

from . import statements as st
from .buffers import Buffer, BufferRead, Increment, Lane, Load, Space, Texel
from .build import COMPARISONS
from .expressions import IntConst, Local, UniformWord
from .listing import format_body
from .node import Node, Op, index_type, walk

_ARITY = {
    **dict.fromkeys((Op.NEG, Op.NOT, Op.CAST, Op.BITCAST, Op.LANE, Op.NONNEGATIVE), 1),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX, Op.LOAD), 2),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR, Op.LT, Op.LE, Op.EQ, Op.NE), 2),
    Op.SELECT: 3,
}
_UNLOWERED = frozenset({Op.CALL, Op.VAR, Op.RVAR, Op.REDUCE, Op.CARRIED, Op.WHILE_LOOP, Op.TRIP_COUNT})
_ONLY_IN_LETS = frozenset({Op.SHUFFLE, Op.INCREMENT})
_NOT_FOR_INDICES = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, *COMPARISONS})
_NOT_FOR_FLOATS = frozenset({Op.FLOOR_DIV, Op.MOD, Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR})
_ATOMIC = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR})


class MalformedKernel(AssertionError):
    """The compiler, not the user, is at fault."""


def verify(kernel: st.KernelIR, checked: set[Node] | None = None, after: str = "lowering") -> None:
    """`checked` holds nodes that are known to be well typed, and gains this kernel's."""
    try:
        _Verifier(kernel, set() if checked is None else checked).body(kernel.body, frozenset(kernel.host_counters))
    except MalformedKernel as error:
        raise MalformedKernel(f"After {after}, the kernel {kernel.name} is malformed: {error}") from None


def verify_index_ranges(kernel: st.KernelIR) -> None:
    """Checks that a finished kernel divides or compares no index that could leave 32 bits.

    Where indices depend on a call's sizes, their ranges here are too wide to tell. The call's own checks cover those.
    """
    if not st.has_call_time_indices(kernel):
        for root in st.expressions(kernel.body):
            _require(not root.may_overflow, f"the kernel {kernel.name} has an index that can overflow", root)


def _require(holds: object, rule: str, culprit: Node | st.Statement) -> None:
    if not holds:
        text = repr(culprit) if isinstance(culprit, Node) else format_body((culprit,)).partition("\n")[0]
        raise MalformedKernel(f"{rule}, in `{text}`")


def _all_are(dtype: DType, nodes: tuple[Node, ...]) -> bool:
    return all(node.dtype is dtype for node in nodes)


def _is_vector(node: Node) -> bool:
    return isinstance(node, BufferRead) and node.lanes > 1


class _Verifier:
    def __init__(self, kernel: st.KernelIR, checked: set[Node]) -> None:
        self._kernel, self._checked = kernel, checked

    def body(self, body: st.Body, outer: frozenset[Node]) -> None:
        visible = set(outer)
        for statement in body:
            for operand in st.operands(statement):
                self._operand(operand, statement, visible)
            _check_statement(statement)
            if isinstance(statement, st.Let):
                _require(statement.var not in outer, "a Let hides a variable of an enclosing body", statement)
                visible.add(statement.var)
            elif isinstance(statement, st.For):
                _require(statement.var not in visible, "a loop hides a variable", statement)
                self.body(statement.body, frozenset({*visible, statement.var}))
            elif isinstance(statement, st.If):
                self.body(statement.body, frozenset(visible))
                self.body(statement.otherwise, frozenset(visible))

    def _operand(self, root: Node, statement: st.Statement, visible: set[Node]) -> None:
        _require(not _is_vector(root), "several lanes are used as one value", statement)
        _require(root.op not in _ONLY_IN_LETS or isinstance(statement, st.Let), "a shuffle needs a Let", statement)
        for symbol in root.free:
            if isinstance(symbol, Local):
                _require(symbol in visible, f"{symbol} is not bound", statement)
        for node in walk((root,), lambda node: node not in self._checked):
            _check_node(node)
            if isinstance(node, UniformWord):
                _require(node.position < len(self._kernel.uniforms), "the kernel has no such word", node)
            self._checked.add(node)


def _check_node(node: Node) -> None:
    op, dtype, args = node.op, node.dtype, node.args
    _require(op not in _UNLOWERED, f"{op.name} is not lowered", node)
    _require(len(args) == _ARITY.get(op, len(args)), "the operands are too many or too few", node)
    _require(all(arg.op not in _ONLY_IN_LETS for arg in args), "a shuffle needs a Let", node)
    _require(all(_is_vector(arg) == (op is Op.LANE) for arg in args), "LANE, and only it, takes several lanes", node)
    if not args:
        return
    operand = args[0].dtype
    if isinstance(node, Load | Increment):
        _check_access(node.buffer, args[0], node.lanes, node)
        _require(dtype is node.buffer.dtype and node.guard.dtype is bool_, "the type or the guard is wrong", node)
    elif isinstance(node, Texel):
        _check_texel(node.buffer, args[:-1], node)
        _require(dtype in (f32, i32, u32) and node.guard.dtype is bool_, "the type or the guard is wrong", node)
    elif isinstance(node, Lane):
        exists = isinstance(args[0], BufferRead) and 0 <= node.position < args[0].lanes
        _require(dtype is operand and exists, "there is no such lane", node)
    elif op is Op.SELECT:
        _require(operand is bool_ and _all_are(dtype, args[1:]), "SELECT takes a bool and two of its type", node)
    elif op is Op.BITCAST:
        _require(dtype.bits == operand.bits, "BITCAST keeps the width", node)
    elif op in (Op.SUM, Op.PRODUCT, Op.NONNEGATIVE):
        result = bool_ if op is Op.NONNEGATIVE else index_type
        _require(dtype is result and _all_are(index_type, args), f"{op.name} takes indices", node)
    elif op not in (Op.CAST, Op.MATH, Op.NATIVE, Op.EFFECT, Op.SHUFFLE):
        result = bool_ if op in COMPARISONS else operand
        _require(dtype is result and _all_are(operand, args), "the types differ", node)
        barred = _NOT_FOR_FLOATS if operand.is_float else _NOT_FOR_INDICES if operand is index_type else ()
        _require(op not in barred and (operand.is_float or op is not Op.DIV), f"{operand} has no {op.name}", node)


def _check_access(buffer: Buffer, index: Node, lanes: int, culprit: Node | st.Statement) -> None:
    _require(buffer.space is not Space.FRAGMENT, "fragments have no flat accesses", culprit)
    _require(index.dtype is index_type, "the position is no index", culprit)
    _require(buffer.is_on_device or buffer.size.op is Op.CONST, "the size is no constant", culprit)
    if buffer.space is not Space.REGISTER or buffer.packed:
        in_chunk = lanes.bit_count() == 1 and lanes * buffer.dtype.itemsize <= CHUNK_BYTES
        _require(in_chunk, f"{lanes} lanes are no part of one chunk", culprit)
        _require(not isinstance(index, IntConst) or index.value % lanes == 0, "the access is not aligned", culprit)


def _check_texel(buffer: Buffer, coordinates: tuple[Node, ...], culprit: Node | st.Statement) -> None:
    _require(buffer.space is Space.TEXTURE, "only textures have texels", culprit)
    fits = len(coordinates) == len(buffer.texels) and _all_are(index_type, coordinates)
    _require(fits, "a texel has an index for each dimension", culprit)


def _check_slot(fragments: Buffer, slot: Node, use: str | None, statement: st.Statement) -> None:
    shape = fragments.fragment
    _require(shape and use in (None, shape.use), f"{fragments} holds no such fragments", statement)
    _require(slot.dtype is index_type, "the slot is no index", statement)


def _check_statement(s: st.Statement) -> None:
    if isinstance(s, st.GuardedWrite):
        _require(s.guard.dtype is bool_, "the guard is no bool", s)
    match s:
        case st.For():
            _require(s.var.op is Op.LOCAL and _all_are(index_type, (s.var, s.extent)), "loops count in indices", s)
        case st.If() | st.Break():
            _require(s.condition.dtype is bool_, "the condition is no bool", s)
        case st.Let():
            _require(s.var.op is Op.LOCAL and s.var.dtype is s.value.dtype, "the variable has another type", s)
        case st.Store():
            _check_access(s.buffer, s.index, len(s.values), s)
            _require(_all_are(s.buffer.dtype, s.values), f"the buffer holds {s.buffer.dtype}", s)
        case st.Atomic():
            _check_access(s.buffer, s.index, 1, s)
            _require(s.value.dtype is s.buffer.dtype, f"the buffer holds {s.buffer.dtype}", s)
            _require(s.op in _ATOMIC and st.has_atomic(s.op, s.value.dtype), "there is no such atomic", s)
        case st.StoreTexel():
            _check_texel(s.buffer, s.coordinates, s)
            typed = any(_all_are(dtype, s.values) for dtype in (f32, i32, u32))
            _require(typed and len(s.values) == 4, "a texel is four of f32, i32 or u32", s)
        case st.FragmentFill():
            _check_slot(s.fragments, s.slot, None, s)
        case st.FragmentMove():
            _check_slot(s.fragments, s.slot, None, s)
            _check_access(s.buffer, s.index, 1, s)
            is_held = s.fragments.fragment and s.fragments.fragment.patch and s.buffer.dtype is s.fragments.dtype
            _require(is_held or s.buffer.space is not Space.REGISTER, "registers can't hold these fragments", s)
        case st.FragmentMultiply():
            for fragments, slot, use in zip((s.accumulator, s.a, s.b), s.slots, ("accumulator", "a", "b"), strict=True):
                _check_slot(fragments, slot, use, s)
        case st.FragmentAdd():
            for fragments in (s.accumulator, s.addend):
                _check_slot(fragments, s.slot, "accumulator", s)
