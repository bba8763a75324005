"""Random algorithms, as the lines of a script that defines `pipeline`."""

from dataclasses import replace

import pumice as pu
from fuzz.expressions import BOUNDARIES, EXACT_UP_TO, SMALL, Expressions, Extent, Index, Table, key, type_name

SIZES = {5: 3, 1: 3, 2: 2, 3: 3, 4: 2, 7: 3, 8: 3, 11: 2, 13: 2, 16: 2, 17: 2, 31: 1, 37: 1, 0: 1}
DTYPES = {pu.i32: 10, pu.f32: 6, pu.u8: 3, pu.u32: 2, pu.i8: 1, pu.i16: 1, pu.u16: 1, pu.i64: 1, pu.u64: 1}
DTYPES |= {pu.f16: 1, pu.bf16: 1, pu.bool_: 1}


class Algorithm:
    def __init__(self, choose, has_f64):
        self.choose, self.make = choose, Expressions(choose)
        self.dtypes = DTYPES | {pu.f64: int(has_f64)}
        self.lines = ['z, y, x = pu.vars("z y x")']
        self.inputs, self.arguments, self.funcs, self.in_place, self.count = [], [], [], [], 0
        self.extents = [self.new_extent(name) for name in "NMK"[: choose.between(1, 3)]]
        if choose.chance(30):
            self.lines.append('p = pu.Param("p", pu.i32)')
            self.add_argument("p", choose.between(-2, SMALL))
            self.make.params.append("p")
        for _ in range(choose.between(1, 2)):
            self.add_input(pu.c64 if choose.chance(6) else None)
        if choose.chance(12):
            self.add_constant()
        kinds = {self.pure: 9, self.reduction: 5, self.updated: 6, self.scan: 1, self.fold: 1, self.update_input: 1}
        kinds |= {self.siblings: 1, self.product: 1, self.custom_reduction: 1, self.loop: 1}
        for remaining in reversed(range(choose.between(1, 4))):
            self.is_last = not remaining
            if choose.chance(30):
                self.add_boundary()
            choose.weighted(kinds)()
        self.finish()

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def new_extent(self, name):
        value = self.choose.weighted(SIZES)
        if self.choose.chance(50):
            return Extent(str(value), value)
        options = ", multiple_of=4" if value % 4 == 0 and self.choose.chance(50) else ""
        options += ", max=40" if self.choose.chance(40) else ""
        self.lines.append(f'{name} = pu.Size("{name}"{options})')
        return Extent(name, value)

    def shape(self):
        if self.make.tables and self.choose.chance(60):
            return self.make.tables[-1].extents
        extents = [self.choose.pick(self.extents) for _ in range(self.choose.weighted({1: 6, 2: 10, 3: 2, 0: 1}))]
        if extents and self.make.tables and self.choose.chance(20):
            extents[-1] = Extent(f"(({extents[-1].text} + 3) // 2)", (extents[-1].value + 3) // 2)
        return tuple(extents)

    def add_argument(self, name, value):
        self.inputs.append(name)
        self.arguments.append(f"{name}={value}")

    def add_input(self, dtype=None):
        table = Table(self.name("a"), (dtype or self.choose.weighted(self.dtypes),), self.shape())
        dtype = f"pu.{type_name(table.dtypes[0])}"
        self.lines.append(f'{table.name} = pu.Input("{table.name}", {dtype}, {shape_text(table.extents)})')
        self.add_argument(table.name, f"data({dtype}, {[extent.value for extent in table.extents]}, {self.count})")
        self.make.tables.append(table)
        return table

    def add_constant(self):
        dtype, length, name = self.choose.weighted(self.dtypes), self.choose.between(1, 9), self.name("c")
        self.lines.append(f'{name} = pu.constant(data(pu.{type_name(dtype)}, [{length}], 0), name="{name}")')
        self.make.tables.insert(0, Table(name, (dtype,), (Extent(str(length), length),)))

    def add_boundary(self):
        source = self.make.tables[-1]
        if source.shaped and source.extents and pu.bool_ not in source.dtypes:
            kind = self.choose.pick(BOUNDARIES if all(extent.value for extent in source.extents) else BOUNDARIES[-1:])
            table = Table(self.name("b"), source.dtypes, source.extents, True, False, source.magnitude)
            self.lines.append(f"{table.name} = pu.{kind}({source.name})")
            source.reads += 1
            self.make.tables.append(table)

    def declare(self, dtypes, shaped=False, extents=None):
        """A Func, and the Vars that range over it."""
        shaped = shaped or self.is_last or self.choose.chance(30)
        extents = self.shape() if extents is None else extents
        table = Table(self.name("f"), dtypes, extents, not shaped and self.choose.chance(65), shaped)
        shape = f", {shape_text(table.extents)}" if shaped else ""
        self.lines.append(f'{table.name} = pu.Func("{table.name}"{shape})')
        return table, scope_of(table)

    def add_func(self, table):
        self.make.tables.append(table)
        self.funcs.append(table)

    def define(self, table, scope, depth):
        values = [self.make.value(dtype, scope, depth) for dtype in table.dtypes]
        table.magnitude = max(magnitude for _, magnitude in values)
        self.lines.append(f"{at(table, scope)} = {', '.join(text for text, _ in values)}")

    def some_dtypes(self):
        return tuple(self.choose.weighted(self.dtypes) for _ in range(1 + self.choose.chance(15)))

    def accumulator_dtypes(self):
        return tuple(pu.f32 if dtype in (pu.f16, pu.bf16) else dtype for dtype in self.some_dtypes())

    def rvar(self, extent=None, start=0):
        choose, name = self.choose, self.name("r")
        if extent is None:
            length = choose.below(2) if choose.chance(10) else choose.between(2, 5)
            extent = choose.pick(self.extents) if choose.chance(55) else Extent(str(length), length)
            start = choose.weighted({0: 5, -1: 1, 2: 1})
        self.lines.append(f'{name} = pu.RVar("{name}", {extent.text}{f", {start}" if start else ""})')
        return Index(name, None if start else extent)

    def ragged_rvar(self, scope):
        name, (extent, start) = self.name("r"), (self.make.term(pu.i32, scope) for _ in range(2))
        most = self.choose.pick([*[each.text for each in self.extents], "3", "6"])
        start = f"pu.clamp({start}, -2, 3)" if self.choose.chance(50) else 0
        self.lines.append(f'{name} = pu.RVar("{name}", {extent} % 9 - 1, {start}, max={most})')
        return Index(name, None)

    def rvars(self, scope=None):
        """With a `scope`, the last may be ragged."""
        found = [self.rvar() for _ in range(1 + self.choose.chance(25))]
        if scope is not None and self.choose.chance(15):
            found[-1] = self.ragged_rvar(scope + found[:-1])
        return found

    def custom_reduction(self):
        table, scope = self.declare((pu.i32, pu.i32))
        rvars = self.rvars(scope)
        terms = key([self.make.term(pu.i32, scope + rvars) for _ in range(2)])
        op, identity = self.choose.pick([
            ("(a[0] * b[0], a[1] * b[0] + b[1])", (1, 0)),
            ("(a[0] + b[0] + a[0] * b[0], a[1] ^ b[1])", (0, 0)),
            ("(a[0] | b[0], pu.select(b[1] != 0, b[1], a[1]))", (0, 0)),
        ])  # fmt: skip
        over = key([rvar.name for rvar in rvars])
        value = f"pu.reduce(({terms}), {over}, op=lambda a, b: {op}, identity={identity})"
        self.lines.append(f"{at(table, scope)} = {value}")
        table.magnitude = 2**30
        self.add_func(table)

    def loop(self):
        table, scope = self.declare((pu.i32, self.choose.pick([pu.u8, pu.i64, pu.i32])))
        inside = [*scope, Index("pu.clamp(a, 0, 5)", None)]
        first, step = (key([self.make.term(dtype, each) for dtype in table.dtypes]) for each in (scope, inside))
        if self.choose.chance(30):
            rvar = self.rvar()
            step = f"pu.sum({self.make.term(pu.i32, [*inside, rvar])}, {rvar.name}), b + 1"
        functions = f"lambda a, b: {self.make.condition(inside)}, lambda a, b: ({step})"
        self.lines.append(f"{at(table, scope)} = pu.while_loop({functions}, ({first}), {self.choose.below(7)})")
        table.magnitude = 2**30
        self.add_func(table)

    def pure(self, shaped=False):
        dtypes = tuple(pu.c64 if not shaped and self.choose.chance(10) else dtype for dtype in self.some_dtypes())
        table, scope = self.declare(dtypes, shaped)
        self.define(table, scope, 2)
        self.add_func(table)

    def siblings(self):
        first, scope = self.declare(self.some_dtypes(), True)
        second, _ = self.declare(self.some_dtypes(), True, first.extents)
        for table in (first, second):
            self.define(table, scope, 1)
        for table in (first, second):
            self.add_func(table)

    def product(self):
        choose = self.choose
        table, (row, column) = self.declare((pu.f32,), extents=(choose.pick(self.extents), choose.pick(self.extents)))
        step, operand = self.rvar(), choose.pick([pu.f16, pu.f32])
        a, b = (f"pu.cast(pu.f32, {self.make.term(operand, scope)})" for scope in ([row, step], [step, column]))
        self.lines.append(f"{at(table, [row, column])} = pu.sum({a} * {b}, {step.name})")
        table.magnitude = SMALL**2 * 40
        self.add_with_epilogue(table)

    def add_with_epilogue(self, table):
        if self.choose.chance(25):
            after, scope = self.declare((pu.i32,), True, table.extents)
            self.lines.append(
                f"{at(after, scope)} = pu.cast(pu.i32, {at(table, scope)}) + {self.make.term(pu.i32, scope)}"
            )
            table = after
        self.add_func(table)

    def reduction(self):
        kind = self.choose.weighted({"sum": 6, "max_over": 1, "min_over": 1, "argmax": 1, "argmin": 1, "prod": 1})
        operand = self.choose.weighted(self.dtypes)
        operand = pu.i32 if kind == "prod" and operand.is_float else operand
        dtype = pu.f32 if operand.is_float and kind == "sum" else pu.i32 if "arg" in kind else operand
        table, scope = self.declare((dtype,))
        rvars = self.rvars(scope)
        text = f"pu.{kind}({self.make.term(operand, scope + rvars)}, {key([rvar.name for rvar in rvars])})"
        text += f"[{self.choose.below(2)}]" if "arg" in kind and len(rvars) > 1 else ""
        text = f"pu.cast(pu.{type_name(dtype)}, {text})"
        # An empty maximum is infinite, so readers must take it through an integer.
        table.magnitude = SMALL * (40**2 + 1) if kind == "sum" else 2**30
        if dtype is not pu.bool_ and self.choose.chance(30):
            text += f" - {self.make.term(dtype, scope)}"
        self.lines.append(f"{at(table, scope)} = {text}")
        self.add_with_epilogue(table)

    def updated(self):
        table, scope = self.declare(self.accumulator_dtypes())
        if self.choose.chance(40):
            self.lines.append(f"{at(table, scope)} = {key([f'pu.cast(pu.{type_name(d)}, 1)' for d in table.dtypes])}")
        else:
            self.lines.append(f"{at(table, scope)} = {key([self.make.term(dtype, scope) for dtype in table.dtypes])}")
        self.add_updates(table)

    def update_input(self):
        source = self.add_input()
        if source.dtypes[0] in (pu.f16, pu.bf16):
            return self.pure()
        table = Table(self.name("f"), source.dtypes, source.extents)
        self.lines.append(f'{table.name} = pu.Func("{table.name}", updates={source.name})')
        source.reads += 1
        self.in_place.append(table)
        self.add_updates(table)

    def add_updates(self, table):
        for _ in range(self.choose.weighted({1: 6, 2: 2, 3: 1})):
            self.add_update(table)
        table.magnitude = EXACT_UP_TO[pu.f32]
        self.add_func(table)

    def add_update(self, table):
        choose, scope, guards = self.choose, scope_of(table), []
        written, read = [index.name for index in scope], None
        kind = choose.weighted({"reduce": 4, "pointwise": 2, "scatter": 4, "recurrence": 2, "slice": 1, "rotation": 1})
        if kind in ("reduce", "scatter"):
            scope += self.rvars(scope if kind == "reduce" else [])
        if kind not in ("reduce", "pointwise") and written:
            axis = choose.below(len(written))
            extent = table.extents[axis]
            del scope[axis]
            if kind == "recurrence":
                scope.append(self.rvar(Extent(f"pu.maximum({extent.text} - 1, 0)", 0), start=1))
                written[axis] = scope[-1].name
                read = [*written[:axis], f"{written[axis]} - 1", *written[axis + 1 :]]
            elif kind == "rotation" and extent.value:  # Its indices are distinct, though they depend on data.
                shift = f"pu.cast(pu.i32, pu.cast(pu.u8, {self.make.term(pu.i32, scope)}))"
                scope.append(self.rvar(extent))
                written[axis] = f"({scope[-1].name} + {shift}) % {extent.text}"
            elif kind == "scatter" and extent.value and choose.chance(70):
                pure = [index for index in scope if not index.name.startswith("r")]  # then all steps meet at one point
                written[axis] = self.make.data_index(extent, pure if pure and choose.chance(35) else scope, guards)
            else:
                rvars = [index for index in scope if index.name.startswith("r")]
                written[axis] = self.make.index(extent, table.total, rvars, list(rvars), guards, gathers=False)
        values = [self.step(table, read or written, part, scope) for part in range(len(table.dtypes))]
        value = values[0] if len(values) == 1 else f"({key(values)})"
        guards += [self.make.condition(scope)] if choose.chance(20) else []
        value = f"pu.when({' & '.join(guards)}, {value})" if guards else value
        self.lines.append(f"{table.name}[{key(written)}] = {value}")

    def step(self, table, indices, part, scope):
        dtype = table.dtypes[part]
        current = f"{table.name}[{key(indices)}]" + (f"[{part}]" if len(table.dtypes) > 1 else "")
        forms = {"{0} ^ {1}": 2, "{0} | {1}": 1} if dtype is pu.bool_ else {"{0} + {1}": 10, "{0} - {1}": 1}
        forms |= {"pu.maximum({0}, {1})": 2, "pu.minimum({1}, {0})": 1, "{1}": 2}
        if dtype.is_integer:
            forms |= {"{0} * 3 + {1}": 2, "{0} ^ {1}": 1, "{0} * ({1} | 1)": 1}
        term = self.make.term(dtype, scope)
        if dtype is pu.i32 and self.choose.chance(10):
            inner = self.rvar()
            term = f"pu.sum({self.make.term(dtype, [*scope, inner])}, {inner.name})"
        return self.choose.weighted(forms).format(current, term)

    def scan(self):
        source, scope = self.declare((self.choose.pick([pu.i32, pu.f32, pu.u8]),), shaped=True)
        self.lines.append(f"{at(source, scope)} = {self.make.term(source.dtypes[0], scope)}")
        if not scope:
            return self.add_func(source)
        table = Table(self.name("f"), source.dtypes, source.extents, magnitude=SMALL * 40)
        op = self.choose.pick(["", ", pu.maximum", ", lambda a, b: pu.select(b > 0, b, a)"])
        self.lines.append(f"{table.name} = pu.scan({source.name}, {self.choose.below(len(scope))}{op})")
        self.add_func(table)

    def fold(self):
        outer, states = list(self.make.tables), []
        for _ in range(self.choose.between(1, 2)):
            table, scope = self.declare((self.choose.pick([pu.i32, pu.u8]),), shaped=self.choose.chance(60))
            table.total = False
            self.define(table, scope, 1)
            states.append(table)
        axis, names = self.rvar(), key([state.name for state in states])
        self.make.tables = outer[-2:] + [state for state in states if state.shaped]
        values = []
        for state in states:
            scope, dtype = [axis, *scope_of(state)], state.dtypes[0]
            values.append(f"{at(state, scope[1:])} * 3 + {self.make.value(dtype, scope, 1)[0]}")
        if states[0].shaped and self.choose.chance(35):
            values[0] = self.inner_fold(states[0], axis)
        until = f", until=lambda {names}: {self.make.condition([axis])}" if self.choose.chance(35) else ""
        self.make.tables = outer
        self.lines.append(f"{names}, = pu.fold({axis.name}, [{names}], lambda {names}: [{key(values)}]{until})")
        for state in states:
            state.reads = 0
            self.add_func(state)

    def inner_fold(self, state, outer_axis):
        """The text of a fold that starts from `state`, in the step of that one's own fold."""
        axis, own = self.rvar(), replace(state, name=self.name("inner"))
        tables, scope = self.make.tables, [outer_axis, axis, *scope_of(state)]
        self.make.tables = [*tables, own]
        value = f"{at(own, scope[2:])} * 5 + {self.make.value(state.dtypes[0], scope, 1)[0]}"
        until = f", until=lambda {own.name}: {self.make.condition(scope[:2])}" if self.choose.chance(35) else ""
        self.make.tables = tables
        return f"pu.fold({axis.name}, {state.name}, lambda {own.name}: {value}{until})"

    def finish(self):
        *earlier, last = self.funcs
        wanted = [f for f in earlier if f.shaped and (f in self.in_place or not f.reads or self.choose.chance(15))]
        outputs = key([table.name for table in (*wanted, last)])
        self.lines.append(f'pipeline = pu.Pipeline("case", [{", ".join(self.inputs)}], [{outputs}])')


def shape_text(extents):
    return f"[{', '.join(extent.text for extent in extents)}]"


def scope_of(table):
    names = "zyx"[3 - len(table.extents) :]
    return [Index(name, None if table.total else extent) for name, extent in zip(names, table.extents)]


def at(table, scope):
    return f"{table.name}[{key([index.name for index in scope])}]"
