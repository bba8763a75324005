"""Index arithmetic: exact integers, always kept in one normal form.

An index is a constant plus a sorted list of coefficient × atom terms. An atom is a variable, a size, a product of
atoms, or a division, remainder, minimum, maximum or select that the ranges of its operands could not remove. Every
comparison becomes `index >= 0`. For example, if `i` runs from 0 to 7:

    (8*o + i) // 8    is  o
    (8*o + i) % 8     is  i
    8*o + i < 64      is  7 - o >= 0

Nodes are interned, so equal indices are usually the same object. Bounds inference, alignment, the fusion of reshapes
and the removal of guards all rest on that.

Kernels compute indices in 32 bits. A sum or product may wrap on the way, since its low bits stay right, but what is
divided or compared must be whole. Each call checks that of the indices that the user wrote, and this module keeps it
true: **a simplified index never divides or compares a value that could leave 32 bits where the original's didn't.**
`_divided` applies that test to the result of every rule, so no rule has to think about it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from itertools import repeat
from math import gcd
from operator import attrgetter

from pumice.runtime.dtypes import bool_

from .expressions import Builtin, Const, HardwareId, IntConst, Local, Sum
from .node import Node, Op, fits_index, index_type, make, needs_whole_operands, walk

Terms = dict[Node, int]
Index = Node | int

TRUE: Node = Const(bool_, True)
FALSE: Node = Const(bool_, False)
ZERO: Node = Const(index_type, 0)
ONE: Node = Const(index_type, 1)
_order = attrgetter("order")
_MOD = Op.MOD  # Looking up a member of an enum is slow enough to show in a build's time.


def const(value: Index) -> Node:
    return value if isinstance(value, Node) else _number(value)


@lru_cache(1 << 12)
def _number(value: int) -> Node:
    """The cache keeps the usual constants alive, which saves making them again each time that the last use has gone."""
    return Const(index_type, int(value))


def variable(name: str, extent: Index, depth: int) -> Local:
    """A new variable that counts from 0 to below `extent`."""
    extent = const(extent)
    return Local(name, index_type, 0, max(extent.hi - 1, 0), depth, None if isinstance(extent, Const) else extent)


def split_terms(node: Node) -> tuple[Terms, int]:
    """The coefficient of each atom, and the constant."""
    if isinstance(node, Sum):
        return dict(zip(node.args, node.coefficients)), node.constant
    return ({}, node.value) if isinstance(node, IntConst) else ({node: 1}, 0)


def join_terms(terms: Terms, constant: int = 0) -> Node:
    """The inverse of `split_terms`."""
    atoms = list(filter(terms.get, terms))
    if not atoms:
        return _number(constant)
    if len(atoms) == 1:
        if constant == 0 and terms[atoms[0]] == 1:
            return atoms[0]
    else:
        for atom in atoms:
            if atom.op is _MOD and (whole := _rejoin_digits(atom, terms, constant)) is not None:
                return whole
        atoms.sort(key=_order)
    return Sum(tuple(atoms), tuple(map(terms.__getitem__, atoms)), constant)


def _rejoin_digits(remainder: Node, terms: Terms, constant: int) -> Node | None:
    """Undoes a split into digits, which is what lets one reshape cancel another.

    `n * (x // n) + x % n` is `x`, and `n * (x // n % m) + x % n` is `x % (n * m)`.
    """
    x, n = remainder.args
    weight = terms[remainder]
    if n.lo < 0 or (isinstance(n, IntConst) and weight * n.value not in terms.values()):
        return None
    quotient = floordiv(x, n)
    candidates = [(quotient, x)]
    for atom in terms:
        is_next_digit = atom.op is Op.MOD and atom.args[0] is quotient and n.op is atom.args[1].op is Op.CONST
        if is_next_digit and fits_index(modulus := mul(n, atom.args[1])):
            candidates.append((atom, mod(x, modulus)))
    for high_digits, whole in candidates:
        high, offset = split_terms(mul(high_digits, n))
        if high and all(terms.get(atom) == weight * coefficient for atom, coefficient in high.items()):
            rest = [(atom, c) for atom, c in terms.items() if atom is not remainder and atom not in high]
            return linear([*rest, (whole, weight)], constant - weight * offset)
    return None


def linear(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Node:
    """The sum of index × weight over `parts`, plus a constant."""
    terms: Terms = {}
    for part, weight in parts:
        if type(part) is Sum:
            constant += part.constant * weight
            for atom, coefficient in zip(part.args, part.coefficients):
                terms[atom] = terms.get(atom, 0) + coefficient * weight
        elif type(part) is IntConst:
            constant += part.value * weight
        elif isinstance(part, int):
            constant += part * weight
        else:
            terms[part] = terms.get(part, 0) + weight
    return join_terms(terms, constant) if terms else _number(constant)


def add(*parts: Index) -> Node:
    if len(parts) == 2 and ZERO in parts:
        return const(parts[1] if parts[0] is ZERO else parts[0])
    return linear(zip(parts, repeat(1)))


def sub(a: Index, b: Index) -> Node:
    return const(a) if b is ZERO else linear(((a, 1), (b, -1)))


def factors(atom: Node) -> tuple[Node, ...]:
    return atom.args if atom.op is Op.PRODUCT else (atom,)


def _monomial(atoms: Iterable[Node]) -> Node:
    ordered = sorted(atoms, key=_order)
    return make(Op.PRODUCT, index_type, tuple(ordered)) if len(ordered) > 1 else ordered[0] if ordered else ONE


def mul(a: Index, b: Index) -> Node:
    a, b = const(a), const(b)
    if b is ONE or a is ZERO:
        return a
    if isinstance(a, IntConst):
        return linear(((b, a.value),))
    if isinstance(b, IntConst):
        return linear(((a, b.value),))
    (left, left_constant), (right, right_constant) = split_terms(a), split_terms(b)
    crossed = [(_monomial(factors(x) + factors(y)), c * d) for x, c in left.items() for y, d in right.items()]
    return linear([*crossed, (a, right_constant), (b, left_constant)], -left_constant * right_constant)


def product(parts: Iterable[Index]) -> Node:
    return reduce(mul, map(const, parts), ONE)


def floordiv(a: Index, d: Index) -> Node:
    return _divided(Op.FLOOR_DIV, const(a), const(d))


def mod(a: Index, d: Index) -> Node:
    return _divided(Op.MOD, const(a), const(d))


def ceildiv(a: Index, n: int) -> Node:
    return floordiv(add(a, n - 1), n)


def round_up(a: Index, n: int) -> Node:
    return mul(ceildiv(a, n), n)


def _divided(op: Op, a: Node, d: Node) -> Node:
    """`a // d` or `a % d`: simplified, unless that could overflow where the plain form doesn't."""
    if a is ZERO or d is ZERO:
        return ZERO
    if not isinstance(d, IntConst):
        exact = _divide_by_size(a, d)  # It makes no new division, so it can't overflow.
        return make(op, index_type, (a, d)) if exact is None else exact[0] if op is Op.FLOOR_DIV else exact[1]
    n = d.value
    if isinstance(a, IntConst):
        return const(a.value // n if op is Op.FLOOR_DIV else a.value % n)
    # The rules recurse into nested divisions, so without a memory a chain of reshapes would take exponential time.
    if a.remembered is None:
        a.remembered = {}
    result = a.remembered.get((op, n))
    if result is None:
        result = _simplified_quotient(a, n) if op is Op.FLOOR_DIV else _simplified_remainder(a, n)
        if result.may_overflow and adds_overflow(plain := make(op, index_type, (a, d)), result):
            result = plain
        a.remembered[op, n] = result
    return result


def wide_operands(root: Node) -> set[Node]:
    """The indices that `root` divides or compares, and whose ranges don't fit 32 bits."""
    ordering = filter(needs_whole_operands, walk((root,), lambda node: node.may_overflow))
    return {arg for node in ordering for arg in node.args if not fits_index(arg)}


def adds_overflow(original: Node, rewritten: Node) -> bool:
    """Whether `rewritten` might divide or compare an index beyond 32 bits at a point where `original` doesn't."""
    trusted = wide_operands(original)
    return not all(any(_fits_whenever(new, old) for old in trusted) for new in wide_operands(rewritten) - trusted)


def _fits_whenever(new: Node, old: Node) -> bool:
    """Whether `new` stays within 32 bits for as long as `old` does, because it is at most a fraction of `old`."""
    new_terms, old_terms = split_terms(new)[0], split_terms(old)[0]
    scale = max([1, *[old_terms.get(atom, 0) // weight for atom, weight in new_terms.items()]])
    gap = linear(((new, scale), (old, -1)))
    below_max = new.hi <= index_type.max or gap.hi <= (scale - 1) * index_type.max
    above_min = new.lo >= index_type.min or gap.lo >= (scale - 1) * index_type.min
    return below_max and above_min


def _simplified_quotient(a: Node, n: int) -> Node:
    if n < 0:
        return floordiv(mul(a, -1), -n)
    quotient, rest = _divide_terms(a, n)
    if rest.lo // n == rest.hi // n:
        return add(quotient, rest.lo // n)
    if split := _low_digits(rest, n):
        radix, high, _ = split
        return add(quotient, floordiv(high, n // radix))
    terms, constant = split_terms(rest)
    if len(terms) == 1:
        ((atom, coefficient),) = terms.items()
        if coefficient == 1 and atom.op in (Op.FLOOR_DIV, Op.MOD) and isinstance(atom.args[1], IntConst):
            x, m = atom.args[0], atom.args[1].value
            if atom.op is Op.FLOOR_DIV:  # (x // m + c) // n is (x + c * m) // (m * n).
                return add(quotient, floordiv(add(x, constant * m), m * n))
            if constant == 0 and m % n == 0:  # x % m // n is x // n % (m / n).
                return add(quotient, mod(floordiv(x, n), m // n))
    return add(quotient, make(Op.FLOOR_DIV, index_type, (rest, const(n))))


def _simplified_remainder(a: Node, n: int) -> Node:
    if n < 0:
        return mul(mod(mul(a, -1), -n), -1)
    rest = _divide_terms(a, n)[1]
    if rest.lo // n == rest.hi // n:
        return sub(rest, rest.lo // n * n)
    if split := _low_digits(rest, n):
        radix, high, low = split
        return linear(((mod(high, n // radix), radix), (low, 1)))
    for atom, coefficient in split_terms(rest)[0].items():
        # Modulo n, c * (x % m) is c * x if n divides c * m.
        if atom.op is Op.MOD and isinstance(atom.args[1], IntConst) and coefficient * atom.args[1].value % n == 0:
            return mod(linear(((rest, 1), (atom, -coefficient), (atom.args[0], coefficient))), n)
    return make(Op.MOD, index_type, (rest, const(n)))


def _divide_terms(a: Node, n: int) -> tuple[Node, Node]:
    """(q, r) with a == n * q + r, where r has no term that n divides."""
    terms, constant = split_terms(a)
    quotient = join_terms({atom: c // n for atom, c in terms.items() if c % n == 0}, constant // n)
    return quotient, join_terms({atom: c for atom, c in terms.items() if c % n}, constant % n)


def _low_digits(a: Node, n: int) -> tuple[int, Node, Node] | None:
    """(radix, high, low) with a == radix * high + low and 0 <= low < radix, for some radix > 1 that divides n."""
    if isinstance(a, Sum):
        for radix in sorted({gcd(n, coefficient) for coefficient in a.coefficients} - {1}, reverse=True):
            high, low = _divide_terms(a, radix)
            carry = low.lo // radix
            if carry == low.hi // radix:
                return radix, add(high, carry), sub(low, carry * radix)
    return None


def _divide_by_size(a: Node, d: Node) -> tuple[Node, Node] | None:
    """(a // d, a % d) where `a` is visibly q * d + r with 0 <= r < d, as `y * W + x` is for an `x` below `W`."""
    divisor, constant = split_terms(d)
    if d.lo < 0 or constant or len(divisor) != 1:
        return None
    ((unit, scale),) = divisor.items()
    terms, constant = split_terms(a)
    quotient, rest = [], {}
    for atom, coefficient in terms.items():
        remaining = list(factors(atom))
        for factor in factors(unit):
            if factor in remaining:
                remaining.remove(factor)
        if coefficient % scale == 0 and len(remaining) + len(factors(unit)) == len(factors(atom)):
            quotient.append((_monomial(remaining), coefficient // scale))
        else:
            rest[atom] = coefficient
    remainder = join_terms(rest, constant)
    if remainder.lo < 0:
        return None
    reach = linear([(_at_term_peak(atom, c), c) for atom, c in rest.items()], constant)
    return (linear(quotient), remainder) if sub(d, reach).lo > 0 else None


def _at_term_peak(atom: Node, coefficient: int) -> Node:
    """What to put for `atom` to bound `coefficient * atom` from above. One with a factor that may be negative stays."""
    if any(factor.lo < 0 for factor in factors(atom)):
        return atom
    return product(map(largest, factors(atom))) if coefficient > 0 else ZERO


def largest(atom: Node) -> Node:
    """An upper bound on `atom` in terms of sizes, or else `atom` itself."""
    if isinstance(atom, Local) and atom.limit is not None:
        return sub(atom.limit, 1)
    return sub(atom.args[1], 1) if atom.op is Op.MOD and atom.args[1].lo >= 0 else atom


def _extremum(op: Op, a: Node, b: Node) -> Node:
    def winner(x: Node, y: Node) -> Node | None:
        gap = sub(y, x) if op is Op.MIN else sub(x, y)
        return x if gap.lo >= 0 else y if gap.hi <= 0 else None

    if (settled := winner(a, b)) is not None:
        return settled
    for nested, other in ((a, b), (b, a)):
        if nested.op is op:
            for kept, rival in (nested.args, nested.args[::-1]):
                if (settled := winner(rival, other)) is not None:
                    return nested if settled is rival else _extremum(op, kept, other)
    return make(op, index_type, (a, b) if a.order <= b.order else (b, a))


def minimum(a: Index, b: Index) -> Node:
    return _extremum(Op.MIN, const(a), const(b))


def maximum(a: Index, b: Index) -> Node:
    return _extremum(Op.MAX, const(a), const(b))


def clamp(x: Index, lo: Index, hi: Index) -> Node:
    return maximum(minimum(x, hi), lo)


def nonnegative(x: Node) -> Node:
    """The one form of every index comparison. Bounds that differ only below an alignment become the same node."""
    if x.lo >= 0:
        return TRUE
    if x.hi < 0:
        return FALSE
    if x.remembered is None:
        x.remembered = {}
    if (key := (Op.NONNEGATIVE, 0)) not in x.remembered:
        x.remembered[key] = _simplified_comparison(x)
    return x.remembered[key]


def _simplified_comparison(x: Node) -> Node:
    if isinstance(x, Sum):
        common = gcd(*x.coefficients)
        if common > 1:
            return nonnegative(_divide_terms(x, common)[0])
        if split := _low_digits(x, 0):
            return nonnegative(split[1])
    return make(Op.NONNEGATIVE, bool_, (x,))


def less_equal(a: Index, b: Index) -> Node:
    return nonnegative(sub(b, a))


def less(a: Index, b: Index) -> Node:
    return nonnegative(linear(((b, 1), (a, -1)), -1))


def alignment(x: Node) -> int:
    """The largest number known to divide `x`; 0 if it is zero."""
    terms, constant = split_terms(x)
    return gcd(constant, *terms.values())


def split_constant(x: Node) -> tuple[Node, int]:
    """`x` as its varying part and its constant."""
    terms, constant = split_terms(x)
    return (join_terms(terms) if constant else x), constant


def coefficient_of(x: Node, var: Node) -> int | None:
    """How much `x` grows with each step of `var`, if that is a constant."""
    terms = split_terms(x)[0]
    return None if any(atom is not var and var in atom.free for atom in terms) else terms.get(var, 0)


def digits(number: Node, radices: Sequence[Index]) -> list[Node]:
    """`number` in a mixed radix, most significant digit first. The first digit is not wrapped."""
    found = []
    for radix in radices[:0:-1]:
        found.append(mod(number, radix))
        number = floordiv(number, radix)
    return [number, *found[::-1]] if radices else []


def linearised(counters: Sequence[Node], radices: Sequence[Index]) -> Node:
    """The inverse of `digits`: a position in row-major order. The first radix doesn't matter."""
    number = ZERO
    for counter, radix in zip(counters, radices):
        number = add(mul(number, radix), counter)
    return number


def hardware_id(kind: Builtin, axis: int, extent: int) -> Node:
    return HardwareId(kind, axis, extent - 1) if extent > 1 else ZERO
