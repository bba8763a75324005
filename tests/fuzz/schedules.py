"""Random schedules, as lines of a script. They aim to be legal, and now and then break a rule on purpose."""

import math
from dataclasses import dataclass, field

import pumice as pu
from pumice.frontend.directives import axis_names
from pumice.frontend.pipeline import direct_uses, upstream
from pumice.ir.expressions import Call
from pumice.ir.node import Op, walk
from pumice.ir.reducers import recognise
from pumice.ir.statements import has_atomic

FACTORS = {2: 4, 4: 4, 3: 3, 1: 1, 5: 1, 7: 1, 8: 2, 16: 1}
MAX_THREADS, MAX_UNROLLED = 64, 16


@dataclass(eq=False)
class Loop:
    name: str
    extent: int | None
    reduces: bool = False
    role: str = "serial"


@dataclass
class Nest:
    """The loops of one definition, outermost first, as the directives so far have left them."""

    subject: str
    loops: list
    associative: bool = False
    may_overhang: bool = False
    is_product: bool = False
    may_round: bool = False
    may_be_atomic: bool = False
    may_be_deterministic: bool = False
    calls: list = field(default_factory=list)
    emitted: list = field(default_factory=list)
    copies: int = 1  # of its body, from its own unrolled loops and those around it


def is_rotation(definition):
    """Whether an index is `(r + shift) % n`, for its one RVar, of extent n."""
    if len(definition.rvars) != 1:
        return False
    (r,) = definition.rvars
    sums = [index.args[0] for index in definition.indices if index.op is Op.MOD and index.args[1] is r.extent]
    return any(each.op is Op.ADD and each.args[0] is r and r not in each.args[1].free for each in sums)


class Scheduler:
    def __init__(self, choose, pipeline, sizes):
        self.choose, self.pipeline, self.sizes = choose, pipeline, sizes
        self.lines, self.count = [], 0
        self.readers = {source: [] for source in pipeline.sources}
        self.nests, self.sites, self.with_epilogue = {}, {}, set()
        self.folds, self.scheduled, self.inlined = {}, set(), set()
        for source in pipeline.sources:
            for used in direct_uses(source):
                self.readers[used].append(source)
        for source in reversed(pipeline.sources):
            if isinstance(source, pu.Func):
                self.schedule_func(source) if source not in self.scheduled else None
            elif source.ndim and not any(reader.in_place is source for reader in self.readers[source]):
                self.schedule_input(source)

    def handle(self, source):
        return f's[stages["{self.pipeline.names[source]}"]]'

    def fresh(self):
        self.count += 1
        return f"l{self.count}"

    def emit(self, nest):
        if nest.calls:
            self.lines.append(".".join([nest.subject, *nest.calls]))
        nest.emitted, nest.calls = nest.emitted + nest.calls, []

    def nests_of(self, func):
        nests = []
        for number, definition in enumerate(func.definitions):
            extents = func.extents or [None] * func.ndim
            pairs = [(index, extent) for index, extent in zip(definition.indices, extents) if index.op is Op.VAR]
            whole = func in self.pipeline.outputs
            loops = [Loop(index.name, fixed(extent) if whole else None) for index, extent in pairs]
            loops += [Loop(rvar.name, fixed(rvar.extent), True) for rvar in definition.rvars]
            reducer = number and recognise(func.calls(definition.indices), definition.values, definition.rvars)
            subject = self.handle(func) + (f".update({number - 1})" if number else "")
            is_product = bool(reducer) and reducer.terms[0].op is Op.MUL and func.dtypes == (pu.f32,)
            is_product &= [loop.reduces for loop in loops] == [False, False, True]
            atomic = bool(reducer and reducer.ops) and all(map(has_atomic, reducer.ops, func.dtypes))
            scatters = bool(definition.rvars) and (bool(reducer and reducer.ops) or func not in definition.free)
            nests.append(Nest(subject, loops, bool(reducer), not number, is_product, not whole, atomic, scatters))
            if is_rotation(definition) and self.choose.chance(70):
                nests[-1] = Nest(subject, [Loop(each.name, each.extent) for each in loops], calls=["unique_indices()"])
        return nests

    def schedule_func(self, func):
        choose, readers = self.choose, self.readers[func]
        is_result = func in self.pipeline.outputs or func.in_place
        if func.fold is not None:
            return self.schedule_fold(func)
        if func in self.with_epilogue:
            return self.place_root(func, self.nests_of(func))
        if choose.chance(30) and self.schedule_inline_reduction(func):
            return
        if not is_result and choose.chance(8):
            self.stage(func, choose.some(readers, 1, 2))
            return self.place_root(func, self.nests_of(func))
        if is_result and len(func.definitions) == 1 and choose.chance(70) and (self.fuse(func) or self.join(func)):
            return
        hosts = [] if is_result else self.hosts(func)
        options = {"root": 3, "inline": 0 if is_result else 3, "at": 8 if hosts else 0}
        place = choose.weighted(options)
        if place == "root":
            self.place_root(func, self.nests_of(func))
        elif place == "at":
            self.place_at(func, self.handle(func), self.nests_of(func), choose.pick(hosts))
        elif len(func.definitions) == 1:
            self.inlined.update([func] if func.definitions == func.written else [])
            self.sites[func] = [site for reader in readers for site in self.sites.get(reader, [None])]
            self.lines += [f"{self.handle(func)}.compute_inline()"] * choose.chance(30)
        elif len(readers) == 1 and choose.chance(30):
            self.lines.append(f"{self.handle(func)}.compute_inline()")

    def schedule_fold(self, func):
        """The host runs a fold's loop, unless its states are computed inside their one consumer."""
        fold, choose = func.folds[0], self.choose
        if fold not in self.folds:
            users = {reader for state in fold.states for reader in self.readers[state] if fold not in reader.folds}
            nests = [nest for user in users for nest in self.nests.get(user, [])]
            is_private = len(users) == len(nests) == 1 and set(fold.states).isdisjoint(self.pipeline.outputs)
            self.folds[fold] = nests[0] if is_private and nests[0].loops and choose.chance(80) else None
        if self.folds[fold] is None:
            self.place_root(func, self.nests_of(func)) if choose.chance(40) else None
        elif func is fold.states[0]:
            self.place_at(func, self.handle(func), self.nests_of(func), self.folds[fold])
            self.nests.pop(func, None)

    def schedule_inline_reduction(self, func):
        """As update 0 of the Func whose expression it is in."""
        parts = [each for each in direct_uses(func) if isinstance(each, pu.Func) and each.parent is func]
        if len(func.definitions) > 1 or len(parts) != 1:
            return False
        nest = self.nests_of(parts[0])[1]
        nest.subject = f"{self.handle(func)}.update(0)"
        self.map_to_device(nest, blocks=True)
        self.scheduled.add(parts[0])
        return True

    def fuse(self, func):
        """Makes `func` the epilogue of a reduction that it alone reads, point by point."""
        (definition,) = func.definitions
        calls = [node for node in walk(definition.values) if isinstance(node, Call)]
        for source in direct_uses(func):
            private = self.readers[source] == [func] and source not in self.pipeline.outputs
            pointwise = all(call.args == definition.indices for call in calls if call.callee is source)
            reduces = isinstance(source, pu.Func) and len(source.definitions) == 2 and not source.in_place
            if private and pointwise and reduces and source.definitions[1].indices == definition.indices:
                self.lines.append(f"{self.handle(func)}.epilogue_of({self.handle(source)[2:-1]})")
                self.with_epilogue.add(source)
                return True
        return False

    def join(self, func):
        """Computes `func` in the loops of an independent output of its shape."""
        for other, (nest, *updates) in self.nests.items():
            alike = other in self.pipeline.outputs and other.extents == func.extents and not updates
            if alike and nest.loops and func not in upstream([other]) and not self.readers[func]:
                depth = max([at for at, loop in enumerate(nest.loops) if loop.role != "serial"], default=0)
                level = nest.loops[self.choose.between(depth, len(nest.loops) - 1)].name
                calls = [*nest.emitted, f"compute_with({nest.subject}, v.{level})"]
                self.lines.append(".".join([self.handle(func), *calls]))
                return True
        return False

    def hosts(self, source, readers=()):
        """The nest that all uses of `source` by these readers, or by any, are in, if there is one."""
        sites = []
        for reader in readers or self.readers[source]:
            if reader not in self.nests:
                sites += self.sites.get(reader, [None]) if reader in self.inlined else [None]
            else:
                sites += [nest for nest, each in zip(self.nests[reader], reader.definitions) if source in each.free]
        self.sites[source] = sites
        return sites[:1] if sites and sites[0] and sites[0].loops and all(site is sites[0] for site in sites) else []

    def schedule_input(self, source):
        choose = self.choose
        if source.dtype.bits < 64 and choose.chance(6):
            self.lines.append(f'{self.handle(source)}.store_in("texture")')
        elif choose.chance(25):
            self.stage(source, choose.some(self.readers[source], 0, 1))

    def stage(self, source, consumers):
        name, hosts = f"staged{self.fresh()}", self.hosts(source, consumers)
        chosen = ", ".join(self.handle(consumer)[2:-1] for consumer in consumers)
        self.lines.append(f"{name} = s.stage({self.handle(source)[2:-1]}, in_=[{chosen}])")
        nests = [Nest(f"s[{name}]", [Loop(axis, None) for axis in axis_names(source)])]
        if hosts:
            self.place_at(source, f"s[{name}]", nests, hosts[0])
        else:
            self.lines.append(f"s[{name}].compute_root()")

    def place_root(self, func, nests):
        choose, calls = self.choose, ["compute_root()"]
        if func not in self.pipeline.outputs and not func.in_place:
            if func.ndim and len(func.definitions) == 1 and func.dtypes[0].bits < 64 and choose.chance(15):
                calls.append('store_in("texture")')
            else:
                calls += self.layout(func) + ['store_in("buffer")'] * choose.chance(10)
        self.lines.append(".".join([self.handle(func), *calls]))
        for nest in nests[bool(func.in_place) :]:
            if choose.chance(12):
                nest.loops = []  # the default mapping, or for an update the loops of the definition before it
                continue
            if self.sizes and choose.chance(10):
                condition = choose.pick(["{} % 2 == 0", "{} > 4"]).format(choose.pick(self.sizes))
                variant = Nest(f"{nest.subject}.specialize({condition})", [Loop(**vars(each)) for each in nest.loops])
                self.map_to_device(variant, blocks=True)
                self.map_to_device(nest, blocks=True)
                nest.loops = []
                continue
            if nest.is_product and choose.chance(50):
                self.tensorize(nest)
                continue
            if nest.associative and any(loop.reduces for loop in nest.loops) and choose.chance(15):
                self.rfactor(nest)
                continue
            self.map_to_device(nest, blocks=True)
        self.nests[func] = nests

    def tensorize(self, nest):
        (row, column, _), inners = self.tile(nest, list(nest.loops), "tile", [self.choose.pick([8, 16]) for _ in "ijk"])
        nest.calls.append(f"gpu_blocks({names([row, column])})")
        if self.choose.chance(60):
            column, group = self.split(nest, column, 2)
            nest.calls[-2:] = nest.calls[-1], f"gpu_blocks({names([row, column])}).gpu_subgroups(v.{group.name})"
        nest.calls.append(f"tensorize({names(inners)}, matrix_units={self.choose.chance(60)})")
        self.emit(nest)
        nest.loops = []

    def rfactor(self, nest):
        loop = self.choose.pick([loop for loop in nest.loops if loop.reduces])
        if self.choose.chance(70):
            loop = self.choose.pick(self.split(nest, loop))
        self.emit(nest)
        name = f"partial{self.fresh()}"
        self.lines.append(f"{name} = {nest.subject}.rfactor(v.{loop.name}, v.{self.fresh()})")
        self.lines += [f"s[{name}].compute_root()"] * self.choose.chance(50)
        nest.loops = []

    def place_at(self, func, handle, nests, host):
        choose = self.choose
        roles = [loop.role for loop in host.loops]
        first = max([at for at, role in enumerate(roles) if role == "blocks"], default=0)
        threads = [at for at, role in enumerate(roles) if role in ("threads", "lanes", "subgroups")]
        levels = [at for at in range(first, len(roles)) if at not in threads[:-1] and roles[at] != "vectorize"]
        bounded = [at for at in levels if all(loop.extent is not None for loop in host.loops[at + 1 :])]
        if not bounded:
            return
        level = choose.pick(range(len(roles)) if choose.chance(3) else bounded)
        calls = [f"compute_at({host.subject}, v.{host.loops[level].name})", *self.layout(func)]
        shared = bool(threads) and (level < threads[0] or (roles[level] == "serial" and choose.chance(40)))
        if shared and level < threads[0] and choose.chance(12):
            calls.append('store_in("register")')
        elif choose.chance(50) or (shared and level > threads[0]):
            calls.append('store_in("shared")' if shared else 'store_in("register")')
        if shared and len(nests) == 1 and roles[level] == "serial" and choose.chance(50):
            calls.append(f"pipeline({choose.between(1, 2)})")
        elif roles[level] == "serial" and level - 1 in bounded and choose.chance(30):
            calls.append(f"store_at({host.subject}, v.{host.loops[level - 1].name})")
            if axis_names(func) and choose.chance(50):
                calls.append(f"fold_storage(v.{choose.pick(axis_names(func))}, {choose.pick([6, 8, 32])})")
        self.lines.append(".".join([handle, *calls]))
        for nest in nests:
            nest.copies = host.copies
            if nest is not nests[0] and choose.chance(15):
                nest.loops = []  # it takes the loops of the definition before it
            elif shared and choose.chance(85):
                self.map_to_device(nest, blocks=False)
            else:
                self.reshape(nest)
                self.finish_inner_loops(nest)
                self.emit(nest)
        if isinstance(func, pu.Func):
            self.nests[func] = nests

    def layout(self, source):
        axes, calls = [f"v.{name}" for name in axis_names(source)], []
        if len(axes) > 1 and self.choose.chance(15):
            calls.append(f"reorder_storage({', '.join(self.choose.shuffled(axes))})")
        if axes and self.choose.chance(12):
            every = self.choose.pick([None, None, 2, 3]) if isinstance(source, pu.Func) else None
            calls.append(f"pad_storage({self.choose.pick(axes)}, {self.choose.between(1, 3)}, {every})")
        return calls

    def tail(self, nest):
        if self.choose.chance(15 if nest.may_overhang else 0):
            return f', tail="{self.choose.weighted({"shift": 3, "round": nest.may_round})}"'
        return ""

    def halves(self, nest, loop, factor):
        outer_name = loop.name if self.choose.chance(15) else self.fresh()
        outer = Loop(outer_name, loop.extent and -(-loop.extent // factor), loop.reduces)
        inner = Loop(self.fresh(), factor, loop.reduces)
        at = nest.loops.index(loop)
        nest.loops[at : at + 1] = outer, inner
        return outer, inner

    def split(self, nest, loop, most=16):
        factor = self.choose.weighted({factor: weight for factor, weight in FACTORS.items() if factor <= most})
        outer, inner = self.halves(nest, loop, factor)
        nest.calls.append(f"split({names([loop, outer, inner])}, {factor}{self.tail(nest)})")
        return outer, inner

    def tile(self, nest, loops, directive, factors=None):
        factors = factors or [self.choose.pick([2, 3, 4, 8][: 6 - len(loops)]) for _ in loops]
        outers, inners = zip(*[self.halves(nest, loop, factor) for loop, factor in zip(loops, factors)])
        places = sorted(map(nest.loops.index, outers + inners))
        for at, loop in zip(places, outers + inners):
            nest.loops[at] = loop
        groups = ", ".join(f"[{names(group)}]" for group in (loops, outers, inners))
        nest.calls.append(f"{directive}({groups}, {factors}{self.tail(nest)})")
        return outers, inners

    def reshape(self, nest):
        choose = self.choose
        for _ in range(choose.weighted({0: 4, 1: 3, 2: 2, 3: 1}) if nest.loops else 0):
            pure = [loop for loop in nest.loops if not loop.reduces]
            pairs = [pair for pair in zip(nest.loops, nest.loops[1:]) if pair[0].reduces == pair[1].reduces]
            kind = choose.weighted({"split": 3, "reorder": 2, "fuse": 2 * bool(pairs), "tile": len(pure) > 1})
            if kind == "split":
                self.split(nest, choose.pick(nest.loops))
            elif kind == "tile":
                self.tile(nest, choose.some(pure, 2, 2), "tile")
            elif kind == "fuse":
                outer, inner = choose.pick(pairs)
                known = outer.extent is not None and inner.extent is not None
                fused = Loop(self.fresh(), outer.extent * inner.extent if known else None, outer.reduces)
                at = nest.loops.index(outer)
                nest.loops[at : at + 2] = [fused]
                nest.calls.append(f"fuse({names([outer, inner, fused])})")
            else:
                order = choose.shuffled(nest.loops)
                steps = iter([loop for loop in nest.loops if loop.reduces])
                any_order = choose.chance(40 if nest.associative else 3)
                self.reorder(nest, order if any_order else [next(steps) if each.reduces else each for each in order])

    def reorder(self, nest, order):
        if order != nest.loops:
            nest.loops = order
            nest.calls.append(f"reorder({names(order)})")

    def map_to_device(self, nest, blocks):
        choose = self.choose
        pure = [loop for loop in nest.loops if not loop.reduces]
        if blocks and pure and choose.chance(30):
            for role, loops in zip(("blocks", "threads"), self.tile(nest, pure, "gpu_tile")):
                for loop in loops:
                    loop.role = role
        else:
            self.reshape(nest)
            self.bind(nest, blocks)
        self.finish_inner_loops(nest)
        self.emit(nest)

    def bind(self, nest, blocks):
        choose = self.choose
        steps = any(loop.reduces for loop in nest.loops)
        style = choose.weighted(
            {"pure": 60, "threads": 30 if nest.associative else 1, "atomic": 40 * nest.may_be_atomic}
        )
        allow = "atomic()"
        if blocks and nest.may_be_deterministic and "specialize" not in nest.subject and choose.chance(40):
            style, allow = "atomic", "deterministic()"
        nest.calls += [allow] * (style == "atomic" and steps)
        candidates = [loop for loop in nest.loops if style != "pure" or not loop.reduces]
        threads = []
        for loop in choose.some(candidates, 0 if choose.chance(10) else 1, 3):
            room = MAX_THREADS // math.prod(each.extent or 1 for each in threads)
            whole = (loop.extent is not None and 0 < loop.extent <= room) if blocks else True
            threads.append(loop if whole and choose.chance(50) else self.split(nest, loop, max(room, 1))[1])
        threads = [loop for loop in nest.loops if loop in threads]
        rest = [loop for loop in nest.loops if loop not in threads]
        grid = [loop for loop in rest if blocks and (style == "atomic" or not loop.reduces)]
        grid = [loop for loop in grid if loop is grid[0] or loop.extent is None or choose.chance(60)]
        if blocks and threads and not grid:
            loop = threads[0]
            if loop.reduces and style != "atomic":
                threads = []
            else:
                outer, threads[0] = self.halves(nest, loop, loop.extent)
                nest.calls.append(f"split({names([loop, outer, threads[0]])}, {loop.extent})")
                grid = [outer]
        serial = [loop for loop in nest.loops if loop not in threads and loop not in grid]
        cut = choose.below(len(serial) + 1) if choose.chance(35) else 0
        self.reorder(nest, grid + serial[:cut] + threads + serial[cut:])
        groups = {"blocks": grid, "threads": threads}
        if threads and threads[-1].extent in (2, 4) and choose.chance(25):
            groups = {"blocks": grid, "subgroups": threads[:-1], "lanes": threads[-1:]}
        for role, loops in groups.items():
            nest.calls += [f"gpu_{role}({names(loops)})"] * bool(loops)
            for loop in loops:
                loop.role = role

    def finish_inner_loops(self, nest):
        choose = self.choose
        nest.calls += ["load_early()"] * choose.chance(10)
        for loop in nest.loops[::-1]:
            if loop.role != "serial" or not choose.chance(35):
                continue
            room = MAX_UNROLLED // nest.copies
            role = "vectorize" if loop is nest.loops[-1] and not loop.reduces and choose.chance(60) else "unroll"
            if loop.extent and loop.extent <= room:
                loop.role = role
                if loop is nest.loops[-1] and loop.reduces and choose.chance(25):
                    role = "hoist_factors"
                nest.copies *= loop.extent
                nest.calls.append(f"{role}(v.{loop.name})")
            elif room >= 4:
                factor = choose.pick([4, 2, 3])
                nest.copies *= factor
                nest.calls.append(f"{role}(v.{loop.name}, {factor})")
                loop.extent = loop.extent and -(-loop.extent // factor)


def fixed(extent):
    return int(extent) if extent is not None and extent.op is Op.CONST else None


def names(loops):
    return ", ".join(f"v.{loop.name}" for loop in loops)
