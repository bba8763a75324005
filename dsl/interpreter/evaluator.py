"""Evaluating expressions at many points at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..frontend.func import Func
from ..frontend.sources import Source
from ..ir.effects import Effect, Notice
from ..ir.expressions import Call, Carried, Const, ParamRef, SizeRef, While
from ..ir.node import Node, Op, walk
from .grid import ValueGrid, gather
from .intervals import exact_value
from .operations import Data, apply
from .regions import Box, Regions, volume

_SMALL_BOX = 1 << 10
FIRST_FAILURE = 1 << 20


class PointValues(NamedTuple):
    data: Data
    fault: Data | None  # see ValueGrid


def merged(faults: Sequence[Data | None]) -> Data | None:
    present = [fault for fault in faults if fault is not None]
    return reduce(np.maximum, present) if present else None


def unless_clear(fault: Data | None) -> Data | None:
    return fault if fault is not None and fault.any() else None


class ArrayEvaluator:
    """The state of one call. `realise` evaluates a Func on a box."""

    def __init__(self, scalars: Mapping[str, Data], realise: Callable[[ArrayEvaluator, Func, Box], ValueGrid]) -> None:
        self.regions = Regions(scalars)
        self.grids: dict[Source, ValueGrid] = {}
        self.fold_step: dict[Node, Data] = {}
        self.realise = realise
        self.strays: dict[Source, int] = {}  # the fault that reading each source out of bounds gives
        self.failures: dict[Notice, int] = {}  # the fault that each check gives, which outranks those
        self.printed_lines = 0
        self._scalars = scalars
        self._converted_nan = False
        self._carried: dict[Node, PointValues] = {}  # the current values of the loops that are running
        self._orders: dict[tuple[Node, ...], list[tuple[Node, list[Node]]]] = {}

    def evaluate(self, roots: tuple[Node, ...], point: Mapping[Node, Data]) -> list[PointValues]:
        values: dict[Node, PointValues] = {}
        loops: dict[object, list[PointValues]] = {}
        for node, dead in self._order(roots):
            if isinstance(node, Call):
                values[node] = self._call(node, [values[arg] for arg in node.args])
            elif isinstance(node, While):
                if (key := (node.carried, node.args)) not in loops:
                    loops[key] = self.run_loop(node, point)
                values[node] = loops[key][node.component]
            elif isinstance(node, Effect):
                values[node] = self._effect(node, values[node.value], values[node.happens])
            elif node.args:
                values[node] = self._operate(node, [values[arg] for arg in node.args])
            elif isinstance(node, Const):
                values[node] = PointValues(node.dtype.numpy.type(node.value), None)
            elif isinstance(node, SizeRef | ParamRef):
                values[node] = PointValues(self._scalars[node.name], None)
            elif isinstance(node, Carried):
                values[node] = self._carried[node]
            else:
                values[node] = PointValues(point[node] if node in point else self.fold_step[node], None)
            for arg in dead:
                del values[arg]
        return [values[root] for root in roots]

    def locate(self, grid: ValueGrid, nodes: Sequence[Node], indices: Sequence[Data]) -> tuple[list[Data], Data | None]:
        """Offsets into `grid`, and where they are outside it. An index that may come from a NaN is only clamped."""
        offsets, strays = grid.offsets(indices)
        if self._converted_nan and grid.arrays[0].size:
            strays = [None if stray is None or _depends_on_data(node) else stray for node, stray in zip(nodes, strays)]
        return offsets, merged(strays)

    def fault_for(self, source: Source) -> Data:
        return np.int32(self.strays.setdefault(source, len(self.strays) + 1))

    def _order(self, roots: tuple[Node, ...]) -> list[tuple[Node, list[Node]]]:
        """Each node, operands first, with the operands that nothing needs after it."""
        if roots not in self._orders:
            dead: dict[Node, list[Node]] = {node: [] for node in outside_loops(roots)}
            uses = {arg: node for node in dead if node.op is not Op.WHILE_LOOP for arg in node.args if arg not in roots}
            for arg, last_user in uses.items():
                dead[last_user].append(arg)
            self._orders[roots] = list(dead.items())
        return self._orders[roots]

    def run_loop(
        self, loop: While, point: Mapping[Node, Data], active: Data = np.True_,
        observe: Callable[[tuple[Node, ...], Data], None] = lambda roots, active: None,
    ) -> list[PointValues]:  # fmt: skip
        """Steps all points together, and keeps the values of those that have stopped. `observe` sees each step."""
        current = self.evaluate(loop.initial, point)
        for _ in range(exact_value(loop.max_steps, self._scalars)):
            self._carried |= zip(loop.carried, current)
            observe((loop.condition,), active)
            (holds,) = self.evaluate((loop.condition,), point)
            # Where the condition itself is unknown, so is every result.
            unknown = None if holds.fault is None else unless_clear(holds.fault * active)
            current = [PointValues(each.data, merged([each.fault, unknown])) for each in current]
            active = active & holds.data
            if not active.any():
                break
            self._carried |= zip(loop.carried, current)
            observe(loop.following, active)
            current = [_chosen(active, *pair) for pair in zip(self.evaluate(loop.following, point), current)]
        return current

    def _effect(self, node: Effect, value: PointValues, happens: PointValues) -> PointValues:
        """A failed check is a fault of the value, so it matters only if a result depends on that."""
        if node.notice.kind == "print":
            return value
        code = self.failures.setdefault(node.notice, FIRST_FAILURE + len(self.failures))
        failed = unless_clear(happens.data * np.int32(code))
        return PointValues(value.data, merged([value.fault, happens.fault, failed]))

    def _operate(self, node: Node, args: list[PointValues]) -> PointValues:
        data = apply(node, [arg.data for arg in args])
        if node.op is Op.CAST and node.dtype.is_integer and node.args[0].dtype.is_float:
            self._converted_nan |= bool(np.isnan(args[0].data).any())
        faults = [arg.fault for arg in args]
        if node.op is Op.SELECT and (faults[1] is not None or faults[2] is not None):
            arms = [np.int32(0) if fault is None else fault for fault in faults[1:]]
            faults[1:] = [unless_clear(np.where(args[0].data, *arms))]
        return PointValues(data, merged(faults))

    def _call(self, node: Call[Any], args: list[PointValues]) -> PointValues:
        source, part = node.callee, node.component
        indices, faults = [arg.data for arg in args], [arg.fault for arg in args]
        grid = self.grids.get(source)
        if grid is None and len(source.definitions) == 1:
            definition = source.definitions[0]
            point = {var: index.astype(np.int32) for var, index in zip(definition.indices, indices)}
            data, fault = self.evaluate((definition.values[part],), point)[0]
            shape = self.regions.shape(source)
            outside = merged([(index < 0) | (index >= len(axis)) for index, axis in zip(indices, shape)])
        elif grid is None:
            (data, fault), outside = self._in_clusters(source, part, indices), None
        else:
            offsets, outside = self.locate(grid, node.args, indices)
            data = gather(grid.arrays[part], offsets)
            fault = None if grid.faults[part] is None else unless_clear(gather(grid.faults[part], offsets))
        if outside is not None:
            faults.append(unless_clear(outside * self.fault_for(source)))
        return PointValues(data, merged([*faults, fault]))

    def _in_clusters(self, func: Func, part: int, indices: Sequence[Data]) -> PointValues:
        """A Func with updates, at points that may be far apart: a small box is evaluated around each cluster."""
        shape = np.broadcast_shapes(*[index.shape for index in indices])
        points = np.stack([np.broadcast_to(index, shape).ravel() for index in indices]).astype(np.int64)
        data, fault = np.empty(points.shape[1], func.dtypes[part].numpy), np.zeros(points.shape[1], np.int32)
        pending = [np.arange(points.shape[1])]
        while pending:
            members = pending.pop()
            box = tuple(range(int(axis.min()), int(axis.max()) + 1) for axis in points[:, members])
            if volume(box) > max(8 * len(members), _SMALL_BOX):
                widest = max(range(len(box)), key=lambda axis: len(box[axis]))
                is_low = points[widest, members] < box[widest][len(box[widest]) // 2]
                pending += [members[is_low], members[~is_low]]
                continue
            grid = self.realise(self, func, self.regions.working_box(func, box))
            offsets = grid.offsets(list(points[:, members]))[0]
            data[members] = gather(grid.arrays[part], offsets)
            fault[members] = 0 if (faults := grid.faults[part]) is None else gather(faults, offsets)
        return PointValues(data.reshape(shape), unless_clear(fault.reshape(shape)))


def outside_loops(roots: Sequence[Node]) -> list[Node]:
    """Like `walk`, but a loop has no operands: it evaluates them itself, at each step."""
    loops: list[Node] = []

    def enter(node: Node) -> bool:
        if node.op is Op.WHILE_LOOP:
            loops.append(node)
        return node.op is not Op.WHILE_LOOP

    others = list(walk(roots, enter))
    return loops + others


def _chosen(condition: Data, if_true: PointValues, if_false: PointValues) -> PointValues:
    faults = [np.int32(0) if each.fault is None else each.fault for each in (if_true, if_false)]
    is_clear = if_true.fault is None and if_false.fault is None
    fault = None if is_clear else unless_clear(np.where(condition, *faults))
    return PointValues(np.where(condition, if_true.data, if_false.data), fault)


def _depends_on_data(index: Node) -> bool:
    return any(isinstance(node, Call) or node.dtype.is_float for node in walk((index,)))
