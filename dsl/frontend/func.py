"""Funcs and their definitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, TypeVar, cast

from pumice.runtime.dtypes import DType, bool_, c64

from ..ir.build import Rewriter, const, substitution_as_written
from ..ir.expressions import Call, Carried, Reduce, RVarRef, VarRef
from ..ir.index import TRUE
from ..ir.node import Node, Op, make, walk
from ..ir.reducers import CustomReducer, initial_values, reduction_step
from .expr import ExprLike, When, as_complex, as_node, checked_dtype, condition_node, is_complex, operand
from .location import definition_error, here, serials
from .promotion import common_type, converted
from .ragged import RaggedRewriter, counters, ragged_rvars
from .sources import Input, Shape, Source
from .variables import Param, Var

MAX_INLINE_REDUCTIONS = 2000
S = TypeVar("S", bound=Source)


@dataclass(frozen=True)
class Definition:
    """func[indices] = values, where `condition` holds, for all Vars and each step of `rvars`, outermost first."""

    indices: tuple[Node, ...]
    values: tuple[Node, ...]
    condition: Node
    rvars: tuple[RVarRef, ...]
    where: str
    serial: int = field(default_factory=serials.__next__, compare=False)
    reducer: CustomReducer | None = None  # of the update that a `pu.reduce` becomes

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.indices, *self.values, self.condition)

    @property
    def free(self) -> frozenset[Any]:
        return frozenset().union(*[node.free for node in self.expressions])

    def mapped(self, change: Callable[[Node], Node]) -> Definition:
        indices, values = tuple(map(change, self.indices)), tuple(map(change, self.values))
        reducer = self.reducer and replace(self.reducer, terms=tuple(map(change, self.reducer.terms)))
        return replace(self, indices=indices, values=values, condition=change(self.condition), reducer=reducer)

    def naming_its_rvars(self) -> Definition:
        """The same definition as a user would have to write it: an update steps only through RVars that it names."""
        condition, free = self.condition, self.free
        for rvar in self.rvars:
            if rvar not in free:
                always = make(Op.EQ, bool_, (rvar, rvar))
                condition = always if condition is TRUE else make(Op.AND, bool_, (condition, always))
        return replace(self, condition=condition)


@dataclass(eq=False)
class Fold:
    """States that step together along `axis`.

    Each state's one definition is its initial value. At each step the `body` Funcs, which alone may use `axis`, read
    the states' current values; then every state takes the values of its entry in `next_values`. Other Funcs read the
    states' final values.

    With `until`, the last state records whether the fold has stopped. Its next value also tells the others to stay.

    A fold that uses the step of another, its `parent`, runs anew in each of those steps.
    """

    axis: RVarRef
    states: list[Func] = field(default_factory=list)
    next_values: list[Func] = field(default_factory=list)
    body: list[Func] = field(default_factory=list)
    until: Func | None = None
    parent: Fold | None = None
    uses: list[Fold] = field(default_factory=list)  # while it is being defined, the folds whose steps it depends on

    @property
    def nest(self) -> tuple[Fold, ...]:
        """The folds around it, outermost first, and then itself."""
        return (*(self.parent.nest if self.parent else ()), self)


@dataclass(frozen=True)
class ScanStep:
    """What a `pu.scan` means, as a recurrence: its `values` at a point, from itself at `earlier` and from `source`."""

    source: Source
    axis: int
    reverse: bool
    earlier: tuple[Node, ...]
    values: tuple[Node, ...]


# The folds whose steps are being defined, outermost first.
open_folds: ContextVar[tuple[Fold, ...]] = ContextVar("open_folds", default=())


def when(condition: ExprLike, value: ExprLike | tuple[ExprLike, ...]) -> Any:
    """The right-hand side of an update that happens only where `condition` holds."""
    return When(condition_node(condition, "pu.when"), value)


class Func(Source):
    """A function over indices: a first definition for all points, then any updates, in order.

    With `updates=`, it starts as that Input or State, has only updates, and writes that array in place.
    `strides` and `align` are as for an Input, and apply where the Func is an output.
    """

    def __init__(
        self,
        name: str = "f",
        shape: Shape | None = None,
        dtype: DType | tuple[DType, ...] | None = None,
        *,
        updates: Input | None = None,
        strides: Shape | None = None,
        align: int | None = None,
    ) -> None:
        dtypes = () if dtype is None else dtype if isinstance(dtype, tuple) else (dtype,)
        super().__init__(name, tuple(checked_dtype(each, may_be_complex=True) for each in dtypes), shape)
        # Inline reductions are lifted out of `definitions`, into Funcs whose `parent` is this one.
        self.definitions: list[Definition] = []
        self.written: list[Definition] = []
        self.parent: Func | None = None
        self.fold: Fold | None = None  # the fold whose state or body this is
        self.in_place = updates
        self.arguments: tuple[Input | Param, ...] = ()  # what a call takes, even if no definition reads it
        self.scan_step: ScanStep | None = None
        self._used_at: str | None = None
        self._lifted = [0]  # one count, shared with the Funcs lifted out of this one
        if updates is None:
            self.set_strides(strides, align)
        else:
            if not isinstance(updates, Input) or any(each is not None for each in (shape, dtype, strides, align)):
                raise definition_error(
                    f"{name}: updates= takes an Input or a State, whose shape, dtype and strides it has"
                )
            self.extents, self.ndim = updates.extents, updates.ndim
            self.set_types(updates.value_types)
            indices = tuple(Var(f"d{axis}").node for axis in range(self.ndim))
            self.definitions.append(Definition(indices, updates.calls(indices), TRUE, (), self.where))

    @property
    def folds(self) -> tuple[Fold, ...]:
        """Its fold and those around that, outermost first."""
        return self.fold.nest if self.fold else ()

    def __getitem__(self, key: Any) -> Any:
        if not self.definitions:
            raise definition_error(
                f"{self.name} is used before it is defined; define it first, as in {self.name}[x] = 0"
            )
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indices, condition = self.index_nodes(key), TRUE
        if isinstance(value, When):
            if not self.definitions:
                raise definition_error(f"the first definition of {self.name} must hold everywhere; use pu.select")
            condition, value = value.condition, value.value
        if self.definitions or self.extents is not None:
            self.check_rank(indices)
        values = value if isinstance(value, tuple | list) else (value,)
        written = self._definition(indices, self._typed_values(values), condition)
        if self.definitions:
            self._check_update(written)
        else:
            self._check_first(written)
            self.ndim = len(indices)
            self.set_types(self.value_types or [c64 if is_complex(each) else as_node(each).dtype for each in values])
        self._record_uses(written)
        self.written.append(written)
        self._append(self._without_ragged_rvars(written))
        if self.in_place and len(self.definitions) == 2 and not (first := self.definitions[1]).rvars:
            # The first update writes each point once, so until then the point still has the array's old value. Reading
            # it there saves a copy of the array.
            own = dict[Node, Node](zip(self.in_place.calls(first.indices), self.calls(first.indices)))
            self.definitions[1] = replace(first, values=tuple(map(substitution_as_written(own), first.values)))

    def _without_ragged_rvars(self, written: Definition) -> Definition:
        if not ragged_rvars(written.expressions):
            return written
        if any(self in rvar.free for rvar in written.rvars):
            raise definition_error(
                f"an RVar of {self.name} takes its bounds from {self.name} itself; use pu.while_loop"
            )
        rewrite = RaggedRewriter()
        inside = rewrite.inside(written.indices, self.extents or ())
        condition = rewrite.condition(written.rvars, [*inside, rewrite(written.condition)])
        indices, values = tuple(map(rewrite, written.indices)), tuple(map(rewrite, written.values))
        # A step that would write outside is skipped, so the Func's own value there is read at the very same indices.
        own = {rewrite(old): new for old, new in zip(self.calls(written.indices), self.calls(indices))}
        values = tuple(map(substitution_as_written(own), values))
        return Definition(indices, values, condition, counters(written.rvars), written.where)

    def _typed_values(self, values: Sequence[object]) -> tuple[Node, ...]:
        """A node for each component."""
        types = self.value_types
        if not values or (types and len(values) != len(types)):
            raise definition_error(
                f"{self.name} holds {len(types) or 'some'} values at each point, but is given {len(values)}"
            )
        components: list[object] = []
        for position, value in enumerate(values):
            if types[position] is c64 if types else is_complex(value):
                components += [as_complex(value).real, as_complex(value).imag]
            elif is_complex(value):
                raise definition_error(
                    f"{self.name} holds {types[position]}, but is given a complex value; declare it with dtype=pu.c64"
                )
            else:
                components.append(value)
        if not types:
            return tuple(map(as_node, components))
        operands = list(map(operand, components))
        for given, dtype in zip(operands, self.dtypes):
            if self.definitions and common_type([given, const(dtype, 0)]) is not dtype:
                raise definition_error(
                    f"an update of {self.name} gives {common_type([given])}, which its type {dtype} can't hold; "
                    f"pu.cast the value, or declare the Func with a wider dtype="
                )
        return tuple(map(converted, operands, self.dtypes))

    def _definition(self, indices: tuple[Node, ...], values: tuple[Node, ...], condition: Node) -> Definition:
        free = frozenset().union(*[node.free for node in (*indices, *values, condition)])
        rvars = _rvars(free.difference(fold.axis for fold in open_folds.get()))
        return Definition(indices, values, condition, tuple(rvars), here())

    def _check_first(self, definition: Definition) -> None:
        indices = definition.indices
        if any(index.op is not Op.VAR for index in indices) or len(set(indices)) < len(indices):
            raise definition_error(
                f"the first definition of {self.name} must be over distinct Vars, not {list(indices)}; "
                "define it everywhere, then update the points that differ"
            )
        if definition.rvars:
            name = definition.rvars[0]
            raise definition_error(
                f"the first definition of {self.name} uses the RVar {name}; reduce over it, as in pu.sum(..., {name}), "
                "or define an initial value and then an update"
            )
        self._check_vars_are_bound(definition)

    def _check_vars_are_bound(self, definition: Definition) -> None:
        if any(isinstance(item, Carried) for item in definition.free):
            raise definition_error(
                f"{self.name} uses a value that exists only inside a pu.while_loop or the op of a pu.reduce; "
                "write it there as an expression, or use the loop's result"
            )
        for var in sorted((item for item in definition.free if isinstance(item, VarRef)), key=lambda var: var.name):
            if var not in definition.indices:
                raise definition_error(
                    f"{self.name} uses the Var {var}, which is not one of its indices {list(definition.indices)}; "
                    "add it there, or make it an RVar to loop over it"
                )

    def _check_update(self, definition: Definition) -> None:
        if self._used_at is not None or any(self in node.free for node in _reductions(definition)):
            raise definition_error(
                f"{self.name} can't be updated once another Func or a reduction uses it ({self._used_at or here()}); "
                "make all its updates first, or continue in a new Func"
            )
        self._check_vars_are_bound(definition)
        names = [node.name for node in definition.rvars] + [i.name for i in definition.indices if isinstance(i, VarRef)]
        if len(set(names)) < len(names):
            raise definition_error(f"an update of {self.name} has two loops of one name among {names}; rename one")
        # Each value of a Var must touch its own slice, or the result would depend on the order of a pure loop.
        for node in walk(definition.expressions, lambda node: self in node.free):
            if isinstance(node, Call) and node.callee is self:
                for written, read in zip(definition.indices, node.args):
                    if written.op is Op.VAR and read is not written:
                        raise definition_error(
                            f"an update of {self.name} writes at {written} but reads itself at {read} on that axis; "
                            "make the index an RVar, which fixes an order"
                        )

    def _record_uses(self, definition: Definition) -> None:
        opened, free = open_folds.get(), definition.free
        used = [source for source in free if isinstance(source, Func) and source is not self]
        steps = {fold for fold in opened if fold.axis in free or fold is self.fold}
        for source in used:
            # The final value of a state belongs to the step around its fold.
            is_final = source.fold is not None and source.fold not in opened and source in source.fold.states
            if (step := source.fold.parent if source.fold and is_final else source.fold) is None:
                continue
            if step not in opened:
                raise definition_error(
                    f"{source.name} exists only inside its fold's step; make it a state to use it in {self.name}"
                )
            steps.add(step)
        for source in used:
            source._used_at = source._used_at or definition.where
        if steps:
            innermost = max(steps, key=opened.index)
            innermost.uses += steps
            join_body(innermost, self)

    def _append(self, written: Definition) -> None:
        reductions = _reductions(written)
        if not reductions:
            self.definitions.append(written)
        elif not self.definitions and (whole := _sole_reduction(written.values)):
            self._define_as_reduction(written.indices, whole)
        elif not self.definitions and self.value_types == (c64,) and (rvars := _shared_sum_axes(written.values)):
            self._define_as_sums(written, rvars)
        else:
            lift = self._lifter(written.indices)
            indices, values = tuple(map(lift, written.indices)), tuple(map(lift, written.values))
            self.definitions.append(Definition(indices, values, lift(written.condition), written.rvars, written.where))

    def _define_as_reduction(self, indices: tuple[Node, ...], reduction: Reduce) -> None:
        lift, rvars, initial = self._lifter(indices), reduction.rvars, initial_values(reduction)
        terms, condition = tuple(map(lift, reduction.terms)), lift(reduction.condition or TRUE)
        self.ndim, self.dtypes = len(indices), tuple(node.dtype for node in initial)
        step = reduction_step(reduction, self.calls(indices), terms, rvars)
        own = CustomReducer(terms, None, reduction.operands, reduction.combined, initial)
        self.definitions += [
            Definition(indices, initial, TRUE, (), here()),
            Definition(indices, step, condition, rvars, here(), reducer=own if reduction.operands else None),
        ]

    def _define_as_sums(self, written: Definition, rvars: tuple[RVarRef, ...]) -> None:
        """One update sums both parts of a complex value, so that its terms are read once."""
        indices, lift = written.indices, self._lifter(written.indices)
        terms = [lift(value.args[0]) for value in written.values]
        condition = lift(cast(Reduce, written.values[0]).condition or TRUE)
        steps = tuple(make(Op.ADD, total.dtype, (total, term)) for total, term in zip(self.calls(indices), terms))
        self.definitions += [
            Definition(indices, tuple(const(dtype, 0) for dtype in self.dtypes), TRUE, (), here()),
            Definition(indices, steps, condition, rvars, here()),
        ]

    def _lifter(self, indices: tuple[Node, ...]) -> Rewriter:
        """Replaces each outermost inline reduction with a call to a Func that computes it."""
        lifted: dict[tuple[Any, ...], tuple[Node, ...]] = {}

        def rule(node: Node, args: tuple[Node, ...]) -> Node:
            if not isinstance(node, Reduce):
                return node.with_args(args)
            key = (node.args, node.kind, node.rvars, node.operands)
            if key not in lifted:
                lifted[key] = self._lift(node, indices)
            return lifted[key][node.component]

        return Rewriter(rule, opaque=Op.REDUCE)

    def _lift(self, reduction: Reduce, indices: tuple[Node, ...]) -> tuple[Node, ...]:
        outer_rvars = self._definition((), (reduction,), TRUE).rvars
        arguments = (*[index for index in indices if index.op is Op.VAR and index in reduction.free], *outer_rvars)
        as_vars: dict[Node, Node] = {rvar: Var(rvar.name).node for rvar in outer_rvars}
        rename = substitution_as_written(as_vars)
        helper = Func(f"{self.name}_{reduction.kind}")
        helper.parent, helper._lifted = self, self._lifted
        self._lifted[0] += 1
        if self._lifted[0] > MAX_INLINE_REDUCTIONS:
            raise definition_error(
                f"one Func has over {MAX_INLINE_REDUCTIONS:,} inline reductions, counting each use inside another; "
                "give those that are used several times Funcs of their own"
            )
        renamed = cast(Reduce, rename(reduction))
        definition = Definition(tuple(map(rename, arguments)), (renamed,), TRUE, (), here())
        helper._record_uses(definition)
        helper._define_as_reduction(definition.indices, renamed)
        return helper.calls(arguments)


def join_body(fold: Fold, func: Func) -> None:
    if func.fold is not fold:
        if func.fold is not None:
            func.fold.body.remove(func)
            fold.uses.append(func.fold)
        func.fold = fold
        fold.body.append(func)


def by_fold(funcs: Iterable[S], depth: int = 0) -> list[tuple[Fold | None, list[S]]]:
    """Groups neighbours that are in one fold, `depth` folds down. Each of the others is a group of its own."""

    def key(source: S) -> tuple[Fold | None, S | None]:
        folds = source.folds if isinstance(source, Func) else ()
        return (folds[depth], None) if len(folds) > depth else (None, source)

    return [(fold, list(group)) for (fold, _), group in groupby(funcs, key)]


def _rvars(free: frozenset[Any]) -> list[RVarRef]:
    return sorted((item for item in free if isinstance(item, RVarRef)), key=lambda rvar: rvar.serial)


def _reductions(definition: Definition) -> list[Node]:
    return [node for node in walk(definition.expressions) if node.op is Op.REDUCE]


def _shared_sum_axes(values: tuple[Node, ...]) -> tuple[RVarRef, ...]:
    """The RVars that all of these values are sums over, or none."""
    axes = {value.rvars if isinstance(value, Reduce) and value.kind == "sum" else () for value in values}
    return axes.pop() if len(axes) == 1 else ()


def _sole_reduction(values: tuple[Node, ...]) -> Reduce | None:
    """The reduction that these values are, if they are all that it carries. An argmax carries the maximum too."""
    first = values[0]
    if not isinstance(first, Reduce) or first.kind.startswith("arg") or len(values) != len(first.terms):
        return None
    parts = [(each.args, each.rvars, each.component) if isinstance(each, Reduce) else None for each in values]
    return first if parts == [(first.args, first.rvars, n) for n in range(len(values))] else None
