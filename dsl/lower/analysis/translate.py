"""Translates the user's expressions into lowering's, and decides which integers are indices.

The user writes everything in i32, but integer arithmetic has two meanings. Where it makes a value, it wraps. Where it
makes an index, or compares indices, it is exact, and a call in which it would overflow is refused. Only the exact kind
can go into the normal form of `ir/index.py`:

    f[x] = a[2*x + 1] + x * 1000003    becomes    a[2*x + 1] + i32(x) * 1000003

An index that comes from data is clamped to the range that its expression is known to have, so that bounds inference
can see that range.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from pumice.runtime.dtypes import bool_, i32, i64
from pumice.runtime.errors import DefinitionError

from ...frontend.derived import formula_of
from ...frontend.func import Func
from ...frontend.promotion import converted
from ...frontend.sources import Source
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import ValueBounds
from ...ir.effects import Effect, Notice, effects_in, notices_in
from ...ir.expressions import Call, Dimension, IntConst, Local, ParamRef, SizeRef, While
from ...ir.node import Node, Op, fits_index, index_type, walk
from ...ir.path_conditions import with_path_conditions, without_effects
from .algorithm import Function
from .tested_indices import clamp_in_selects
from .user_values import bounds_of_user_values

_RING = (Op.ADD, Op.SUB, Op.MUL, Op.NEG)
_ORDERED = (Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX)
# A larger factor marks a hash, not an index, so comparing it must not ask for exactness.
_LARGEST_STRIDE = 1 << 20
MOST_FACTORS = 4096


def _is_unbounded(index: Node) -> bool:
    """Whether `index` has data in it that nothing limits from below, so that it could have any value."""
    if not index.is_opaque:
        return False
    lacks_floor: set[Node] = set()
    for node in walk((index,), lambda node: node.is_opaque and node.dtype is index_type):
        operands = [arg in lacks_floor for arg in node.args]
        match node.op:
            case Op.CAST:
                is_unlimited = node.lo == index_type.min
            case Op.MAX:
                is_unlimited = all(operands)
            case Op.MOD:
                is_unlimited = operands[1]
            case Op.FLOOR_DIV:  # Dividing by 2 or more leaves a range that is narrower than the type's.
                is_unlimited = any(operands) and node.args[1].lo <= 1 and node.args[1].hi >= -1
            case _:
                is_unlimited = any(operands)
        if is_unlimited:
            lacks_floor.add(node)
    return index in lacks_floor


def _has_no_ceiling(node: Node) -> bool:
    if node.op is Op.MIN:
        return all(map(_has_no_ceiling, node.args))
    if node.op in (Op.MAX, Op.SELECT):
        return any(map(_has_no_ceiling, node.args[-2:]))
    return node.op is Op.CAST and node.hi == index_type.max


def _data_overflows(op: Op, parts: list[Node]) -> bool:
    """Whether an operation that may leave 32 bits can owe that to data alone, so that no call would pass the check."""
    if op is Op.FLOOR_DIV:
        return _is_unbounded(parts[0]) and parts[1].lo < 0
    return op in _RING and any(map(_has_no_ceiling, parts))


class Translator:
    """Translates expressions over one set of Vars and RVars, given as index nodes in `variables`.

    Without `value_bounds`, it translates shapes and the like, which the host evaluates exactly at any size. Afterwards,
    `must_fit` has the indices that each call must check for overflow.
    """

    def __init__(
        self,
        functions: Mapping[Source, Function],
        sizes: Mapping[str, Dimension],
        variables: Mapping[Node, Node],
        value_bounds: ValueBounds | None = None,
        context: str = "",
    ) -> None:
        self._functions, self._sizes, self._context = functions, sizes, context
        self._value_bounds = value_bounds or bounds_of_user_values(self.index)
        self._on_host = value_bounds is None
        self._rewrite = build.Rewriter(self._rule)
        # Each of these is keyed by a node of the user's.
        self._data_free = dict(variables)  # the index that an expression is, if it reads no data
        self._used_as_index: dict[Node, Node] = {}  # the index for each expression that is used as one
        self._divided_parts: dict[Node, list[Node]] = {}  # the parts that must be exact for an expression to be
        self.must_fit: dict[Node, None] = {}

    def value(self, node: Node) -> Node:
        return self._rewrite(node)

    def index(self, node: Node) -> Node:
        """An integer expression as an exact index; a bool one as a condition."""
        if node.op is Op.VAR:  # This is most indices, and needs no value.
            self.must_fit[self._data_free[node]] = None
            return self._data_free[node]
        value = self._rewrite(node)
        if node.dtype is bool_:
            return value
        if node not in self._used_as_index:
            self._used_as_index[node] = self._data_free.get(node) or self._derive_index(node, value)
        self._require_exact(node)
        return self._used_as_index[node]

    def has_unbounded_index(self, call: Call[Source]) -> bool:
        return any(_is_unbounded(self.index(index)) for index in call.args)

    def _host_index(self, node: Node) -> Node:
        """An expression of sizes and Params, as an index that the host can evaluate."""
        index = Translator(self._functions, self._sizes, {}).index(node)
        self.must_fit[index] = None
        return index

    def _require_exact(self, node: Node) -> None:
        """Sums and products may wrap on the way, but what is divided or compared may not."""
        pending = [node]
        while pending:
            part = pending.pop()
            exact = self._data_free.get(part) or self._used_as_index[part]
            if exact not in self.must_fit:
                self.must_fit[exact] = None
                pending += self._divided_parts.get(part, ())

    def _rule(self, node: Node, args: tuple[Node, ...]) -> Node:
        op, dtype = node.op, node.dtype
        if isinstance(node, Call):
            source = node.callee
            if (hoisted := _with_effects_outside(node)) is not node:
                return self._rewrite(hoisted)
            # A Func that exists everywhere, such as a boundary, may bound the index itself. It could never be stored.
            is_stray = self.has_unbounded_index(node)
            if is_stray and source.extents is None and (inlined := inlined_call(node)) is not None:
                return self._rewrite(clamp_in_selects(inlined))
            indices = tuple(self.bounded_index(index, source.name) for index in node.args)
            return Call(self._functions[source], node.component, dtype, indices)
        if isinstance(node, While):
            return node.with_args((ix.maximum(self._host_index(node.max_steps), 0), *args[1:]))
        if isinstance(node, SizeRef):
            size = self._sizes[node.name]
            whole = SizeRef(index_type, size)
            self._data_free[node] = ix.mul(ix.floordiv(whole, size.multiple_of), size.multiple_of)
            return build.cast(dtype, whole)
        if op is Op.VAR or op is Op.RVAR:
            return build.cast(dtype, self._data_free[node])
        if isinstance(node, ParamRef) and formula_of(node):
            self._data_free[node] = ParamRef(index_type, node.parameter)
            return build.cast(dtype, self._data_free[node])
        if isinstance(node, ParamRef) and dtype is bool_:
            return ix.less(0, ParamRef(index_type, node.parameter))
        if op in build.COMPARISONS and (compared := self._compare(node)) is not None:
            return compared
        if dtype.is_integer and (plain := self._data_free_index(node, args)) is not None:
            self._data_free[node] = plain
            operands = [arg for arg in node.args if arg in self._data_free]
            carried = op in _RING or op is Op.SELECT
            self._divided_parts[node] = (
                [n for arg in operands for n in self._divided_parts.get(arg, ())] if carried else operands
            )
            self._divided_parts[node] = list(dict.fromkeys(self._divided_parts[node]))
        return build.rebuild(node, args) if args else node

    def _compare(self, node: Node) -> Node | None:
        """The comparison as a condition on indices, which bounds inference can use, if it reads no data."""
        a, b = map(self._data_free.get, node.args)
        if a is None or b is None:
            return None
        sides = (a, b, ix.sub(a, b))
        varies_by_call = any(not isinstance(s, Local) or s.limit for s in a.free | b.free)
        if not (all(map(fits_index, sides)) or varies_by_call or self._on_host):
            return None  # It overflows in every call, so let it wrap as values do.
        for side in node.args:
            self._require_exact(side)
        return build.binary(node.op, a, b)

    def _data_free_index(self, node: Node, values: tuple[Node, ...]) -> Node | None:
        op = node.op
        if isinstance(node, IntConst):
            return ix.const(node.value) if fits_index(node) or self._on_host else None
        if isinstance(node, ParamRef):
            return ParamRef(index_type, node.parameter) if fits_index(node) or self._on_host else None
        if op is Op.CAST and node.args[0].dtype is bool_:
            return None if values[0].is_opaque else build.select(values[0], ix.ONE, ix.ZERO)
        operands = node.args[1:] if op is Op.SELECT else node.args
        parts = [self._data_free[arg] for arg in operands if arg in self._data_free]
        if not (node.dtype in (i32, i64) or self._on_host) or len(parts) < len(operands):
            return None
        if op is Op.SELECT:
            return None if values[0].is_opaque else build.select(values[0], *parts)
        if op is Op.MUL and (_is_too_long(*parts) or not (self._on_host or any(map(_is_stride, parts)))):
            return None
        return parts[0] if op is Op.CAST else _index_operation(op, parts)

    def bounded_index(self, node: Node, indexed: str) -> Node:
        index = self.index(node)
        if _is_unbounded(index):
            raise DefinitionError(
                f"{self._context} indexes {indexed} by {node}, which could have any value; "
                "bring it into range with pu.clamp, or use a narrow type such as pu.u8"
            )
        return index

    def _derive_index(self, node: Node, value: Node) -> Node:
        """The index for an expression that reads data. `value` is the same expression as a value that wraps.

        Arithmetic on the outside stays exact for as far in as it can. What is left is cast, and clamped to its range.
        """
        op = node.op
        if isinstance(node, ParamRef):
            return ParamRef(index_type, node.parameter)
        if isinstance(node, Call) and _reads_no_data(node.callee) and (formula := inlined_call(node)) is not None:
            return self.index(formula)
        if op is Op.SELECT and node.dtype.bits <= 32 and node.dtype.max <= i32.max:
            return build.select(self.value(node.args[0]), *map(self.index, node.args[1:]))
        widens = op is Op.CAST and node.args[0].dtype.is_integer and node.args[0].dtype.max <= node.dtype.max
        if node.dtype in (i32, i64) and (op in _RING or op in _ORDERED or widens):
            parts = [self.index(arg) for arg in node.args]
            if op is Op.MUL and _is_too_long(*parts):
                raise DefinitionError(
                    f"{self._context} has an index whose products expand to over {MOST_FACTORS} factors; compute it in "
                    "pu.u32, where it is a value that wraps, and bring that into range with %"
                )
            # Unbounded data may wrap, in arithmetic or on being narrowed from 64 bits.
            if not any(map(_is_unbounded, parts)) or (node.dtype is i32 and op not in _RING):
                exact = parts[0] if widens else _index_operation(op, parts) or value
                if widens or fits_index(exact) or not _data_overflows(op, parts):
                    return exact
        index, known = build.cast(index_type, value), self._value_bounds(node).as_index
        return index if known is None else ix.clamp(index, *known)


def _with_effects_outside(call: Call[Source]) -> Node:
    """`a[print(x)]` as a read at plain `x`, with the print around it, so that bounds inference sees the index."""
    if not (notices := notices_in(call.args)):
        return call
    plain = without_effects(notices)
    exact = [index for index in call.args if not any(isinstance(item, Source) for item in plain(index).free)]
    result = call.with_args(tuple(plain(index) if index in exact else index for index in call.args))
    for effect in effects_in(list(map(with_path_conditions([(index, ix.TRUE) for index in exact]), exact))):
        result = Effect(effect.notice, result, plain(effect.happens), list(map(plain, effect.shown)))
    return result


def _is_too_long(*multiplied: Node) -> bool:
    """Whether the product of these indices has too many factors when it is multiplied out."""
    return prod(sum(len(ix.factors(atom)) for atom in ix.split_terms(each)[0]) for each in multiplied) > MOST_FACTORS


def _is_stride(factor: Node) -> bool:
    if isinstance(factor, IntConst):
        return abs(factor.value) <= _LARGEST_STRIDE
    return factor.is_host and all(symbol.op is Op.SIZE for symbol in factor.free)


def _index_operation(op: Op, parts: list[Node]) -> Node | None:
    if op is Op.NEG:
        return ix.mul(parts[0], -1)
    if op in _RING or op in _ORDERED:
        return build.binary(op, *parts)
    count = parts[-1].value if parts and isinstance(parts[-1], IntConst) else -1
    if op in (Op.SHL, Op.SHR) and 0 <= count <= 20:
        return (ix.mul if op is Op.SHL else ix.floordiv)(parts[0], 1 << count)
    if op is Op.AND and count >= 0 and count & (count + 1) == 0 and count < _LARGEST_STRIDE:
        return ix.mod(parts[0], count + 1)
    return None


def _reads_no_data(source: Source) -> bool:
    """Such as `source[x] = 2 * x + 1`."""
    return isinstance(source, Func) and not any(isinstance(i, Source | Notice) for i in source.definitions[0].free)


def inlined_call(call: Call[Source]) -> Node | None:
    """The value of a call to a Func without updates."""
    func = call.callee
    if not isinstance(func, Func) or len(func.definitions) > 1 or (func.fold and func in func.fold.states):
        return None
    definition = func.definitions[0]
    if any(arg.dtype.max > i32.max for arg in call.args):
        return None
    arguments = {var: converted(arg, i32) for var, arg in zip(definition.indices, call.args)}
    return build.substitution_as_written(arguments)(definition.values[call.component])
