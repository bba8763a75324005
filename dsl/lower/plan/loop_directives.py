"""The directives that split, reorder and bind the loops of one stage, and the checks that they keep its meaning."""

from __future__ import annotations

from collections.abc import Sequence

from ...frontend.directives import Directive
from ...ir.node import Op
from ...ir.statements import has_atomic
from ..analysis.algorithm import ragged_axes
from .errors import schedule_error
from .loops import BalanceRequest, Loop, LoopNest, Role, TensorizedLoops

LOOP_DIRECTIVES = frozenset(
    {"split", "tile", "gpu_tile", "fuse", "reorder", "atomic", "balance", "hoist_factors", "load_early"}
) | {role.value for role in Role}
MOST_SPLITS = 256


class LoopEditor:
    """Applies one directive to one nest."""

    def __init__(self, nest: LoopNest, directive: Directive) -> None:
        self.nest, self.directive = nest, directive

    def apply(self) -> None:
        nest = self.nest
        nest.history += (self.directive,)
        if self.directive.name not in ("atomic", "load_early"):
            nest.scheduled = True
        if len(nest.splits) > MOST_SPLITS:
            problem = f"one stage has over {MOST_SPLITS} splits and fuses"
            raise schedule_error(self.directive, problem, None, ["fewer of them"])
        match self.directive.name, self.directive.args:
            case "split", (loop, outer, inner, factor, tail):
                self._split(loop, outer, inner, factor, tail)
            case "tile", (loops, outers, inners, factors, tail):
                self._tile(loops, outers, inners, factors, tail)
            case "gpu_tile", (loops, outers, inners, factors, tail):
                blocks, threads = self._tile(loops, outers, inners, factors, tail)
                self._bind(Role.BLOCK, blocks)
                self._bind(Role.THREAD, threads)
            case "fuse", (outer, inner, fused):
                self._fuse(outer, inner, fused)
            case "reorder", loops:
                nest.reorder(self.find(*loops))
            case (("unroll" | "vectorize") as role, (loop, factor)):
                self._unroll(Role(role), loop, factor)
            case (("gpu_blocks" | "gpu_threads" | "gpu_subgroups" | "gpu_lanes") as role, loops):
                self._bind(Role(role), self.find(*loops))
            case "gpu_matrix", (row, column):
                self._gpu_matrix(row, column)
            case "tensorize", (row, column, depth, matrix_units, subgroups):
                self._tensorize(row, column, depth, matrix_units, subgroups)
            case "atomic", ():
                self._atomic()
            case "hoist_factors", (loop,):
                self._hoist_factors(loop)
            case "load_early", ():
                nest.loads_early = True
            case "balance", (loop, iterations):
                self._balance(loop, iterations)
            case name, _:
                raise AssertionError(f"lowering doesn't know the directive {name}")
        if not nest.reordered and not nest.keeps_reduction_order():
            if not nest.deterministic:
                self.require_associative("changes the order of the update's steps")
            nest.reordered = True

    def require_associative(self, reason: str) -> None:
        stage = self.nest.stage
        if stage.reducer is None or (stage.reducer.ops is None and not stage.accumulates):
            raise self.error(
                f"this {reason}, which is safe only if it adds, multiplies or takes a minimum, maximum or argmax",
                ["keep the RVars of this update serial and in their order"],
            )

    def error(self, problem: str, choices: Sequence[str] = ()) -> Exception:
        return schedule_error(self.directive, problem, self.nest, choices)

    def find(self, *names: str) -> list[Loop]:
        loops = []
        for name in names:
            loop = self.nest.named(name)
            if loop is None:
                choices = [each.name for each in self.nest.loops]
                if len(self.nest.stage.function.stages) > 1 and self.nest.stage.number == 0:
                    choices.append(f"an RVar, through s[{self.nest.stage.function.name}].update(0)")
                raise self.error(f"{self.nest.stage.name} has no loop {name}", choices)
            if loop in loops:
                raise self.error(f"the loop {name} is named twice", [each.name for each in self.nest.loops])
            loops.append(loop)
        return loops

    def _reshapable(self, old: Sequence[str], new: Sequence[str]) -> list[Loop]:
        """The loops named `old`, which must still be unbound, and which may be replaced by loops named `new`."""
        loops = self.find(*old)
        for loop in loops:
            if self.nest.role(loop) is not Role.SERIAL:
                raise self.error(
                    f"{loop.name} is already bound by {self.nest.role(loop).value}",
                    ["split and fuse loops before binding them"],
                )
        for name in new:
            if new.count(name) > 1 or (name not in old and self.nest.named(name)):
                raise self.error(
                    f"the name {name} would stand for two loops", ["a Var that this stage doesn't use yet"]
                )
        return loops

    def _split(self, name: str, outer: str, inner: str, factor: int, tail: str) -> tuple[Loop, Loop]:
        (loop,) = self._reshapable([name], [outer, inner])
        stage, nest = self.nest.stage, self.nest
        is_var = any(root is loop and axis.dimension is not None for axis, root in nest.roots.items())
        if stage.number and (tail == "shift" or (tail == "round" and not is_var)):
            raise self.error(f'tail="{tail}" would repeat or add steps of an update', ['tail="guard"'])
        if tail == "round" and (stage.function.is_output or stage.function.updated_input):
            raise self.error(
                'tail="round" would write past the end of the caller\'s array', ['tail="guard"', 'tail="shift"']
            )
        return nest.split(loop, outer, inner, factor, tail)

    def _tile(
        self, names: Sequence[str], outers: Sequence[str], inners: Sequence[str], factors: Sequence[int], tail: str
    ) -> tuple[list[Loop], list[Loop]]:
        self._reshapable(names, [*outers, *inners])
        pairs = [self._split(*parts, tail) for parts in zip(names, outers, inners, factors)]
        outer_loops, inner_loops = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self.nest.reorder(outer_loops + inner_loops)
        return outer_loops, inner_loops

    def _fuse(self, outer: str, inner: str, fused: str) -> None:
        loops = self._reshapable([outer, inner], [fused])
        if loops[0].reduction != loops[1].reduction:
            raise self.error(
                "a reduction's loop can't be fused with a pure one", ["two pure loops", "two reduction loops"]
            )
        self.nest.fuse(loops, fused)

    def _unroll(self, role: Role, name: str, factor: int | None) -> None:
        if factor is None:
            self._bind(role, self.find(name))
        else:
            (loop,) = self._reshapable([name], [])
            self._bind(role, self.nest.split(loop, name, f"{name}.{role.value}", factor)[1:])

    def _bind(self, role: Role, loops: Sequence[Loop]) -> None:
        for loop in loops:
            if self.nest.role(loop) not in (Role.SERIAL, role):
                raise self.error(
                    f"{loop.name} is already bound by {self.nest.role(loop).value}",
                    [each.name for each in self.nest.having(Role.SERIAL)]
                    or ["split the loop first, and bind each part"],
                )
        self.nest.bind(loops, role)
        self.nest.origins = {**self.nest.origins, **dict.fromkeys(loops, self.directive)}
        self.nest.bound_together += (tuple(loops),)

    def _atomic(self) -> None:
        stage = self.nest.stage
        if stage.number == 0:
            raise self.error("only an update can be atomic", [f"s[{stage.function.name}].update(0).atomic()"])
        if stage.reducer is None or stage.reducer.ops is None:
            raise self.error(
                "only an update that adds, multiplies, takes a minimum or maximum, or combines bits can be atomic",
                ["leave its RVars serial", "deterministic(), for an assignment", "rfactor, for an argmax"],
            )
        for dtype, op in zip(stage.function.dtypes, stage.reducer.ops):
            if not has_atomic(op, dtype):
                needed = "atomics need a 32-bit type, or a sum, &, | or ^ of 64-bit integers"
                problem = f"{needed}, not {op.name.lower()} of {dtype}"
                raise self.error(problem, ["accumulate in i32, u32 or f32", "deterministic()", "rfactor"])
        self.nest.atomic = True

    def _hoist_factors(self, name: str) -> None:
        (loop,), stage = self.find(name), self.nest.stage
        if not (stage.accumulates and stage.reducer and set(stage.reducer.ops or (None,)) == {Op.ADD}):
            raise self.error("only a sum into one point has factors to hoist", [f"unroll({name})"])
        if not loop.reduction:
            raise self.error(f"{name} is not summed over", [each.name for each in self.nest.loops if each.reduction])
        self._bind(Role.UNROLLED, [loop])
        self.nest.factored = loop

    def _balance(self, name: str, iterations: int) -> None:
        (loop,), nest = self.find(name), self.nest
        ragged = [each.name for each in nest.loops if nest.axes_of(each) <= ragged_axes(nest.stage)]
        if name not in ragged:
            raise self.error(f"{name} is no loop of an RVar whose extent depends on data", ragged)
        if loop.reduction and not nest.atomic and not nest.deterministic:
            self.require_associative("shares a row's steps between threads")
            if not (nest.stage.accumulates and nest.stage.reducer and nest.stage.reducer.commutes):
                problem = "this shares a row's steps between threads, which needs them to commute and not to race"
                raise self.error(problem, ["atomic() or deterministic() first, for a scatter"])
        nest.balanced = BalanceRequest(loop, iterations, self.directive)

    def _gpu_matrix(self, row: str, column: str | None) -> None:
        loops = self.find(*filter(None, (row, column)))
        if self.nest.matrix:
            raise self.error(
                f"{self.nest.stage.name} is already laid out as a matrix", ["one gpu_matrix for each stage"]
            )
        self._bind(Role.MATRIX, loops)
        self.nest.matrix = tuple(loops)

    def _tensorize(
        self, row: str, column: str, depth: str, matrix_units: bool, subgroups: tuple[int, ...] | None
    ) -> None:
        loops = self.find(row, column, depth)
        for loop, reduces in zip(loops, (False, False, True)):
            if loop.reduction != reduces:
                wanted = "a reduction's" if reduces else "a pure"
                raise self.error(
                    f"{loop.name} must be {wanted} loop",
                    [each.name for each in self.nest.loops if each.reduction == reduces],
                )
        if self.nest.tile is not None:
            raise self.error(f"{self.nest.stage.name} is already tensorized", ["one tensorize for each update"])
        self._bind(Role.TILE, loops)
        self.nest.tile = TensorizedLoops(loops[0], loops[1], loops[2], self.directive, matrix_units, subgroups)
