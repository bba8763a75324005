"""The user's expressions in lowering's terms.

Integer arithmetic wraps where it makes a value, and is exact where it makes an index or compares indices. This module
tells the two apart, and notes which exact expressions each call must check for overflow.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from pumice.runtime.dtypes import bool_, i32, i64
from pumice.runtime.errors import DefinitionError

from ...frontend.func import Func
from ...frontend.promotion import converted
from ...frontend.sources import Source
from ...ir import build
from ...ir import index as ix
from ...ir.node import Dimension, Node, Op, fits_index, index_type, make
from .fields import Field
from .gathers import clamp_in_selects
from .ranges import Ranges

_RING = (Op.ADD, Op.SUB, Op.MUL, Op.NEG)
_ORDERED = (Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX)
# A larger factor marks a hash, not an index, so comparing it must not ask for exactness.
_LARGEST_STRIDE = 1 << 20
MOST_FACTORS = 4096


def _is_unbounded(node: Node) -> bool:
    """Whether data can take it as far below zero as its type goes."""
    pending, seen = [node], {node}
    while pending:
        part = pending.pop()
        if part.op is Op.CAST and part.lo < -(2**30):
            return True
        if part.op is Op.SUM or part.op is Op.PRODUCT or (part.lo < -(2**30) and not _has_floor(part)):
            operands = part.args[1:] if part.op in (Op.SELECT, Op.MOD) else part.args
            pending += [operand for operand in operands if operand.is_opaque and operand not in seen]
            seen.update(operands)
    return False


def _has_floor(node: Node) -> bool:
    return node.op is Op.MAX and not all(arg.is_opaque for arg in node.args)


def _data_overflows(op: Op, parts: list[Node]) -> bool:
    """Whether an operation that may leave 32 bits can owe that to data alone, so that no call would pass the check."""
    if op is Op.FLOOR_DIV:
        return _is_unbounded(parts[0]) and parts[1].lo < 0
    return op in _RING and any(map(_has_no_ceiling, parts))


def _has_no_ceiling(node: Node) -> bool:
    if node.op is Op.MIN:
        return all(map(_has_no_ceiling, node.args))
    if node.op in (Op.MAX, Op.SELECT):
        return any(map(_has_no_ceiling, node.args[node.op is Op.SELECT :]))
    return node.op is Op.CAST and node.hi >= i32.max


class Translator:
    """Translates expressions over one set of Vars and RVars, given as index nodes in `variables`."""

    def __init__(
        self,
        fields: Mapping[Source, Field],
        sizes: Mapping[str, Dimension],
        variables: Mapping[Node, Node],
        ranges: Ranges | None = None,
        context: str = "",
    ) -> None:
        self._fields, self._sizes, self._context = fields, sizes, context
        self._ranges = ranges or Ranges(self.index)
        self._on_host = ranges is None  # shapes and the like, all of whose arithmetic is exact
        self._plain = dict(variables)  # the exact form of each expression of nothing but indices
        self._exact: dict[Node, Node] = {}
        self._rewrite = build.Rewriter(self._rule)
        self._inner: dict[Node, list[Node]] = {}
        self.must_fit: dict[Node, None] = {}

    def value(self, node: Node) -> Node:
        return self._rewrite(node)

    def index(self, node: Node) -> Node:
        """An integer expression as an exact index; a bool one as a condition."""
        value = self._rewrite(node)
        if node.dtype is bool_:
            return value
        if node not in self._exact:
            self._exact[node] = self._plain.get(node) or self._derive_index(node, value)
        self._require_exact(node)
        return self._exact[node]

    def _require_exact(self, node: Node) -> None:
        """Sums and products may wrap on the way, but what is divided or compared may not."""
        pending = [node]
        while pending:
            part = pending.pop()
            exact = self._plain.get(part) or self._exact[part]
            if exact not in self.must_fit:
                self.must_fit[exact] = None
                pending += self._inner.get(part, ())

    def _rule(self, node: Node, args: tuple[Node, ...]) -> Node:
        op, dtype = node.op, node.dtype
        if op is Op.CALL:
            source, part = node.value
            # A Func that exists everywhere, such as a boundary, may bound the index itself. It could never be stored.
            is_stray = any(_is_unbounded(self.index(index)) for index in node.args)
            if is_stray and source.extents is None and (inlined := _inlined(node)) is not None:
                return self._rewrite(clamp_in_selects(inlined))
            indices = tuple(self.bounded_index(index, source.name) for index in node.args)
            return make(Op.CALL, dtype, indices, (self._fields[source], part))
        if op is Op.SIZE:
            size = self._sizes[node.value.name]
            whole = make(Op.SIZE, index_type, (), size)
            self._plain[node] = ix.mul(ix.floordiv(whole, size.multiple_of), size.multiple_of)
            return build.cast(dtype, whole)
        if op is Op.VAR or op is Op.RVAR:
            return build.cast(dtype, self._plain[node])
        if op is Op.PARAM and dtype is bool_:
            return ix.less(0, make(Op.PARAM, index_type, (), node.value))
        if op in build.COMPARISONS and (compared := self._compare(node)) is not None:
            return compared
        if dtype.is_integer and (plain := self._plain_form(node, args)) is not None:
            self._plain[node] = plain
            operands = [arg for arg in node.args if arg in self._plain]
            carried = op in _RING or op is Op.SELECT
            self._inner[node] = [n for arg in operands for n in self._inner.get(arg, ())] if carried else operands
            self._inner[node] = list(dict.fromkeys(self._inner[node]))
        return build.rebuild(node, args) if args else node

    def _compare(self, node: Node) -> Node | None:
        a, b = map(self._plain.get, node.args)
        if a is None or b is None:
            return None
        sides = (a, b, ix.sub(a, b))
        varies_by_call = any(s.op in (Op.SIZE, Op.PARAM) or s.value.limit for s in a.free | b.free)
        if not (all(map(fits_index, sides)) or varies_by_call or self._on_host):
            return None  # it does overflow, so let it wrap as values do
        for side in node.args:
            self._require_exact(side)
        return build.binary(node.op, a, b)

    def _plain_form(self, node: Node, values: tuple[Node, ...]) -> Node | None:
        op = node.op
        if op is Op.CONST:
            return ix.const(node.value) if fits_index(node) or self._on_host else None
        if op is Op.PARAM:
            return make(Op.PARAM, index_type, (), node.value) if fits_index(node) or self._on_host else None
        if op is Op.CAST and node.args[0].dtype is bool_:
            return None if values[0].is_opaque else build.select(values[0], ix.ONE, ix.ZERO)
        parts = [self._plain[arg] for arg in node.args[op is Op.SELECT :] if arg in self._plain]
        if not (node.dtype in (i32, i64) or self._on_host) or len(parts) + (op is Op.SELECT) < len(node.args):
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
        op = node.op
        if op is Op.PARAM:
            return make(Op.PARAM, index_type, (), node.value)
        if op is Op.CALL and _reads_no_data(node.value[0]) and (formula := _inlined(node)) is not None:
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
        known = self._ranges(node)
        lo, hi = known.end(upper=False), known.end(upper=True)
        index = build.cast(index_type, value)
        return ix.clamp(index, lo, hi) if lo and hi else index


def _is_too_long(*multiplied: Node) -> bool:
    """Whether the product, multiplied out, would be."""
    return prod(sum(len(ix.factors(atom)) for atom in ix.split_terms(each)[0]) for each in multiplied) > MOST_FACTORS


def _is_stride(factor: Node) -> bool:
    if factor.op is Op.CONST:
        return bool(abs(factor.value) <= _LARGEST_STRIDE)
    return factor.is_host and all(symbol.op is Op.SIZE for symbol in factor.free)


def _index_operation(op: Op, parts: list[Node]) -> Node | None:
    if op is Op.NEG:
        return ix.mul(parts[0], -1)
    if op in _RING or op in _ORDERED:
        return build.binary(op, *parts)
    count = parts[-1].value if parts and parts[-1].op is Op.CONST else -1
    if op in (Op.SHL, Op.SHR) and 0 <= count <= 20:
        return (ix.mul if op is Op.SHL else ix.floordiv)(parts[0], 1 << count)
    if op is Op.AND and count >= 0 and count & (count + 1) == 0 and count < _LARGEST_STRIDE:
        return ix.mod(parts[0], count + 1)
    return None


def _reads_no_data(source: Source) -> bool:
    """Such as `source[x] = 2 * x + 1`."""
    return isinstance(source, Func) and not any(isinstance(item, Source) for item in source.definitions[0].free)


def _inlined(call: Node) -> Node | None:
    """The value of a call to a Func without updates."""
    func, part = call.value
    if not isinstance(func, Func) or len(func.definitions) > 1 or func.fold is not None:
        return None
    definition = func.definitions[0]
    if any(arg.dtype.max > i32.max for arg in call.args):
        return None
    arguments = {var: converted(arg, i32) for var, arg in zip(definition.indices, call.args)}
    return build.Rewriter(lambda n, args: make(n.op, n.dtype, args, n.value), known=arguments)(definition.values[part])
