"""Random differentiable algorithms in f64, as the lines of a script that defines `pipeline`.

They have the shapes, indices, boundaries and updates of the other random algorithms, but smooth values.
"""

import pumice as pu
from fuzz.algorithms import Algorithm, at, scope_of
from fuzz.expressions import Expressions, Table, key

UNARY = ("pu.sin({})", "pu.tanh({})", "pu.sqrt(1 + {} ** 2)", "(-{})", "(0.7 * {})", "abs({} + 0.1)")
BINARY = {"({} + {})": 4, "({} - {})": 2, "({} * {})": 5, "({} / (2 + pu.cos({})))": 1, "pu.lerp({}, {}, 0.3)": 1}
BINARY |= {"pu.minimum({}, {} + 0.013)": 1, "pu.maximum({}, 0.017 - {})": 1}


class SmoothExpressions(Expressions):
    def value(self, dtype, scope, depth=2):
        choose = self.choose
        if dtype.is_integer:
            return self.read(dtype, scope)
        if depth == 0 or choose.chance(15):
            return ("gain" if choose.chance(8) else self.read(dtype, scope)[0]), 1
        a = self.value(dtype, scope, depth - 1)[0]
        if choose.chance(20):
            return choose.pick(UNARY).format(a), 1
        b = self.value(dtype, scope, depth - 1)[0]
        if choose.chance(15):
            return f"pu.select({self.condition(scope)}, {a}, {b})", 1
        return choose.weighted(BINARY).format(a, b), 1

    def read(self, dtype, scope, gathers=True):
        for table in self.tables:
            table.magnitude = 1
        text = super().read(pu.f64, scope, gathers)[0]
        # An integer comes from an offset value, so that a float of exactly 0 or 1 isn't on the edge of a jump.
        return (text if dtype is pu.f64 else f"pu.cast(pu.{dtype}, pu.floor(3 * pu.sin({text}) + 0.31))"), 1

    def index(self, extent, total, scope, free, guards, gathers):
        text = super().index(extent, total, scope, free, guards, gathers)
        if total and scope and self.params and self.choose.chance(6):
            return f"{text} + p * {self.choose.pick(scope).name}"
        return text

    def affine(self, scope, free):
        text = super().affine(scope, free)
        if scope and self.choose.chance(12):
            other, stride = self.choose.pick(scope).name, self.choose.pick(["2", "3", "-2"])
            return f"{stride} * ({text}) + {other}"
        return text


class DifferentiableAlgorithm(Algorithm):
    def __init__(self, choose):
        self.choose, self.make, self.dtypes = choose, SmoothExpressions(choose), {pu.f64: 1}
        self.lines = ['z, y, x = pu.vars("z y x")', 'gain = pu.Param("gain", pu.f64)']
        self.inputs, self.arguments, self.funcs, self.in_place, self.count = [], [], [], [], 0
        self.add_argument("gain", 0.83)
        self.extents = [self.new_extent(name) for name in "NMK"[: choose.between(1, 3)]]
        if choose.chance(30):
            self.lines.append('p = pu.Param("p", pu.i32)')
            self.add_argument("p", choose.between(-2, 3))
            self.make.params.append("p")
        for _ in range(choose.between(1, 2)):
            self.add_input()
        kinds = {self.pure: 8, self.reduction: 5, self.updated: 6, self.scan: 1, self.fold: 2}
        for remaining in reversed(range(choose.between(1, 3))):
            self.is_last = not remaining
            if choose.chance(30):
                self.add_boundary()
            choose.weighted(kinds)()
        self.finish()

    def pure(self):
        table, scope = self.declare(self.some_dtypes())
        self.define(table, scope, 2)
        self.add_func(table)

    def reduction(self):
        kind = self.choose.weighted({"sum": 5, "max_over": 1, "min_over": 1, "prod": 1})
        table, scope = self.declare((pu.f64,))
        rvars = self.rvars(scope)
        term = self.make.term(pu.f64, scope + rvars)
        text = f"pu.{kind}({f'1 + 0.2 * pu.sin({term})' if kind == 'prod' else term}, {key([r.name for r in rvars])})"
        # An empty maximum is infinite, which tanh makes harmless.
        self.lines.append(
            f"{at(table, scope)} = {text if kind == 'sum' and self.choose.chance(60) else f'pu.tanh({text} / 4)'}"
        )
        self.add_func(table)

    def step(self, table, indices, part, scope):
        own = [
            f"{table.name}[{key(indices)}]" + (f"[{n}]" if table.dtypes[1:] else "") for n in range(len(table.dtypes))
        ]
        forms = {"{0} + {1}": 8, "{0} - {1}": 1, "pu.maximum({0}, {1})": 2, "pu.minimum({1}, {0})": 1, "{1}": 2}
        forms |= {"0.5 * {0} + {1}": 1, "pu.sin({2}) * pu.cos({1})": 2}
        return self.choose.weighted(forms).format(own[part], self.make.term(pu.f64, scope), own[0])

    def scan(self):
        source, scope = self.declare((pu.f64,), shaped=True)
        self.lines.append(f"{at(source, scope)} = pu.sin({self.make.term(pu.f64, scope)})")
        if not scope:
            return self.add_func(source)
        table = Table(self.name("f"), source.dtypes, source.extents)
        op = self.choose.pick(["", ", pu.maximum", ", np.multiply"])
        op += ", reverse=True" if self.choose.chance(30) else ""
        self.lines.append(f"{table.name} = pu.scan({source.name}, {self.choose.below(len(scope))}{op})")
        self.add_func(table)

    def fold(self):
        outer, states = list(self.make.tables), []
        for _ in range(self.choose.between(1, 2)):
            table, scope = self.declare((pu.f64,), shaped=self.choose.chance(60))
            table.total = False
            self.define(table, scope, 1)
            states.append(table)
        axis, names = self.rvar(), key([state.name for state in states])
        self.make.tables = outer[-2:] + [state for state in states if state.shaped]
        values = []
        for state in states:
            scope = [axis, *scope_of(state)]
            term = self.make.term(pu.f64, scope)
            if self.choose.chance(25):
                inner = self.rvar()
                term = f"0.1 * pu.sum({self.make.term(pu.f64, [*scope, inner])}, {inner.name})"
            form = self.choose.pick(["0.6 * {} + 0.3 * pu.sin({})", "0.5 * pu.cos({} + 0.5 * pu.tanh({}))"])
            values.append(form.format(at(state, scope[1:]), term))
            if self.choose.chance(25):
                values[-1] += f" + 0.2 * {self.nested_fold(state, scope)}"
        self.make.tables = outer
        until = f", until=lambda {names}: {self.make.condition([axis])}" if self.choose.chance(30) else ""
        self.lines.append(f"{names}, = pu.fold({axis.name}, [{names}], lambda {names}: [{key(values)}]{until})")
        for state in states:
            state.reads = 0
            self.add_func(state)

    def nested_fold(self, state, scope):
        """A fold that starts from `state`, read at that state's point."""
        axis, point = self.rvar(), at(state, scope[1:]).removeprefix(state.name)
        step = f"0.6 * inner{point} * pu.cos({self.make.term(pu.f64, [*scope, axis])})"
        until = f", lambda inner: {self.make.condition([scope[0], axis])}" if self.choose.chance(30) else ""
        return f"pu.fold({axis.name}, {state.name}, lambda inner: {step}{until}){point}"

    def finish(self):
        """`loss` weighs every value that nothing else reads, and `wrt` is every float argument."""
        *earlier, last = self.funcs
        terms = []
        for table in [*[each for each in earlier if each.shaped and not each.reads], last]:
            rvars = [self.rvar(extent).name for extent in table.extents]
            for part in range(len(table.dtypes)):
                phase = " + ".join([str(part), *[f"{n + 2} * {name}" for n, name in enumerate(rvars)]])
                weight = f"pu.cos(pu.cast(pu.f64, {phase}))"
                term = f"{weight} * {table.name}[{key(rvars)}]" + (f"[{part}]" if table.dtypes[1:] else "")
                terms.append(f"pu.sum({term}, {key(rvars)})" if rvars else term)
        self.lines += ['loss = pu.Func("loss")', f"loss[()] = {' + '.join(terms)}"]
        self.lines.append(f"wrt = [{key([name for name in self.inputs if name != 'p'])}]")
        self.lines.append(f'pipeline = pu.Pipeline("case", [{key(self.inputs)}], loss)')
