"""Random expressions as source text, whose every read is in bounds.

Floats hold whole numbers small enough to be exact, so that no legal reordering changes a result at all.
"""

from dataclasses import dataclass, field

import pumice as pu

EXACT_UP_TO = {pu.bf16: 256, pu.f16: 2048, pu.f32: 2**24, pu.f64: 2**24}
SMALL = 4
BOUNDARIES = ("repeat_edge", "repeat_image", "mirror_image", "mirror_interior", "constant_exterior")


@dataclass(frozen=True)
class Extent:
    text: str
    value: int


@dataclass
class Table:
    """An Input, a constant or a Func. It may be read within `extents`, or anywhere if it is `total`."""

    name: str
    dtypes: tuple
    extents: tuple
    total: bool = False
    shaped: bool = True
    magnitude: int = SMALL
    reads: int = 0


@dataclass(frozen=True)
class Index:
    """A variable in scope. It runs from 0 below `extent`, or over any integers if that is None."""

    name: str
    extent: Extent | None


@dataclass
class Expressions:
    choose: object
    tables: list = field(default_factory=list)
    params: list = field(default_factory=list)

    def value(self, dtype, scope, depth=2):
        """(text, magnitude) of a value that nearly always reads a table."""
        choose = self.choose
        if dtype is pu.c64:
            a, b = (f"pu.complex({self.term(pu.f32, scope)}, {self.term(pu.f32, scope)})" for _ in range(2))
            return choose.pick([f"({a} * {b})", f"({a} - pu.conj({b}))"]), 2 * SMALL**4
        if choose.chance(3):
            return self.scalar(dtype, scope)
        if depth == 0 or choose.chance(20):
            return self.read(dtype, scope)
        a, size_a = self.value(dtype, scope, depth - 1)
        b, size_b = self.value(dtype, scope, depth - 1) if choose.chance(65) else self.scalar(dtype, scope)
        if choose.chance(15):
            return f"pu.select({self.condition(scope)}, {a}, {b})", max(size_a, size_b)
        if choose.chance(4):
            return self.with_effect(a, b, scope), max(size_a, size_b)
        if dtype is pu.bool_:
            return choose.pick([f"({a} ^ {b})", f"({a} | {b})", f"({a} & ~{b})"]), 1
        forms = {"({} + {})": 5, "({} - {})": 3, "({} * {})": 2, "pu.minimum({}, {})": 1, "pu.maximum({}, -{})": 1}
        if dtype.is_integer:
            forms |= {"({} ^ {})": 2, "({} // {})": 1, "({} % {})": 1, "({} >> {})": 1, "({} << {})": 1, "({} | {})": 1}
            name = type_name(dtype)
            forms |= {"(pu.popcount({}) + pu.clz({}))": 1, f"pu.cast(pu.{name}, pu.absd({{}}, {{}}))": 1}
            forms |= {f"pu.cast(pu.{name}, pu.random.bits({{}}, {{}}))": 1, "pu.mux({0} % 3, ({1}, {0}, 1))": 1}
            forms |= {f"(pu.saturating_cast(pu.{name}, pu.cast(pu.i64, {{}}) * 300) ^ {{}})": 1}
        form = choose.weighted(forms)
        magnitude = size_a * size_b if "*" in form else size_a + size_b
        if dtype.is_float and magnitude > EXACT_UP_TO[dtype]:
            return form.format(self.small(a, dtype), self.small(b, dtype)), SMALL**2
        return form.format(a, b), magnitude

    def with_effect(self, a, b, scope):
        """The checks fail only in an arm that isn't taken, or past the edge of a tile."""
        inside = [f"(pu.cast(pu.f32, {index.name}) < {index.extent.text})" for index in scope if index.extent]
        holds, taken = " & ".join(inside or ["True"]), self.condition(scope)
        if self.choose.chance(25):
            a = f"pu.print({a}, 'and', {b}, when=~{taken})"
        return f"pu.select({taken}, pu.require({holds} & {taken}, {a}, 'evaluated where it is not used'), {b})"

    def small(self, text, dtype):
        return f"pu.cast(pu.{dtype}, pu.cast(pu.i32, {text}) % 7 - 3)"

    def term(self, dtype, scope):
        """A value to accumulate: at most SMALL, if it is a float."""
        text, magnitude = self.value(dtype, scope, 1)
        return self.small(text, dtype) if dtype.is_float and magnitude > SMALL else text

    def scalar(self, dtype, scope):
        options = [str(self.choose.between(1, SMALL)), *self.params]
        if not dtype.is_float:
            options += [index.name for index in scope]
        a, b = (f"pu.cast(pu.{type_name(dtype)}, {option})" for option in (self.choose.pick(options), 0))
        return f"pu.select({self.condition(scope)}, {a}, {b})" if self.choose.chance(25) else a, SMALL

    def condition(self, scope):
        choose = self.choose
        fixed = self.params + [index.extent.text for index in scope if index.extent]
        if fixed and choose.chance(25):  # the same throughout a call
            return f"(pu.cast(pu.i32, {choose.pick(fixed)}) > {choose.between(0, 4)})"
        if not scope or choose.chance(35):
            return f"({self.read(pu.i32, scope)[0]} % 3 > 0)"
        a, b = choose.pick(scope).name, choose.pick(scope).name
        limit = choose.pick([str(choose.between(0, 9)), *self.params])
        return choose.pick([f"({a} < {limit})", f"({a} % 2 == 0)", f"({a} + {b} >= {limit})", f"({a} != {limit})"])

    def read(self, dtype, scope, gathers=True):
        choose = self.choose
        unread = [table for table in self.tables if not table.reads]
        table = choose.pick((unread if unread and choose.chance(70) else self.tables[-4:])[::-1])
        table.reads += 1
        guards, free = [], choose.shuffled(scope) if choose.chance(25) else list(scope)
        indices = [self.index(extent, table.total, scope, free, guards, gathers) for extent in table.extents[::-1]]
        part = choose.below(len(table.dtypes))
        text = f"{table.name}[{key(indices[::-1])}]" + (f"[{part}]" if len(table.dtypes) > 1 else "")
        if table.dtypes[part] is pu.c64:
            text += choose.pick([".real", ".imag"])
        if guards:
            text = f"pu.select({' & '.join(guards)}, {text}, {'True' if table.dtypes[part] is pu.bool_ else 1})"
        source = pu.f32 if table.dtypes[part] is pu.c64 else table.dtypes[part]
        if dtype.is_float and (source.is_integer or table.magnitude > EXACT_UP_TO[dtype] // 16):
            return self.small(text, dtype), SMALL
        return text if source is dtype else f"pu.cast(pu.{type_name(dtype)}, {text})", table.magnitude

    def index(self, extent, total, scope, free, guards, gathers):
        """An index below `extent`, or one that is so where `guards` hold. It prefers the variables in `free`."""
        choose, size = self.choose, extent.text
        matching = [index for index in free if index.extent == extent]
        if matching and choose.chance(40 if total else 75):
            free.remove(matching[-1])
            return choose.weighted({"{0}": 8, "{1} - 1 - {0}": 1, "{0} // 2": 1}).format(matching[-1].name, size)
        if gathers and extent.value and choose.chance(8):
            return self.data_index(extent, scope, guards)
        text = self.affine(scope, free)
        if total:
            return text
        if not extent.value or choose.chance(25):
            guards.append(f"({text} >= 0) & ({text} < {size})")
            return text
        return choose.weighted({f"pu.clamp({text}, 0, {size} - 1)": 3, f"({text}) % {size}": 1})

    def affine(self, scope, free):
        choose = self.choose
        if not scope or choose.chance(4):
            return f"pu.cast(pu.i32, {choose.between(0, 3)})"
        name, other = (free.pop() if free else choose.pick(scope)).name, choose.pick(scope).name
        forms = {name: 10, f"2 * {name}": 2, f"{name} // 2": 2, f"-{name}": 1, f"{name} + {other}": 3, f"{name} % 3": 1}
        forms |= {f"{name} + {param}": 1 for param in self.params}
        return choose.weighted(forms) + choose.pick(["", " + 1", " - 1", " + 2", " - 3"])

    def data_index(self, extent, scope, guards):
        size = extent.text
        if self.choose.chance(25):
            value = self.read(pu.f32, scope, gathers=False)[0]
            return f"pu.minimum(pu.cast(pu.i32, pu.clamp({value}, 0.0, 3.0)), {size} - 1)"
        value = self.read(pu.i32, scope, gathers=False)[0]
        if self.choose.chance(20):
            guards.append(f"({value} >= 0) & ({value} < {size})")
            return value
        return self.choose.pick([f"pu.clamp({value}, 0, {size} - 1)", f"{value} % {size}"])


def type_name(dtype):
    return "bool_" if dtype is pu.bool_ else dtype.name


def key(indices):
    return ", ".join(indices) or "()"
