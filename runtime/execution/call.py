"""What follows from the sizes and Params of a call, and the plan that runs it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

from ..format.strides import dense_strides, same_places
from ..vulkan.memory import MemorySpan
from .array import DeviceArray
from .elements import Elements
from .growth import ElasticPlan, room_to_grow
from .loaded import LoadedProgram
from .plan import RunPlan

# An elastic plan is a little slower, so sizes that stay the same for this many calls get a plan of their own.
_STEADY_CALLS = 64
_KEPT_ELASTIC_PLANS = 4


class CheckedCall:
    """A call's Program.values. Its lists have an entry for each of LoadedProgram.arrays."""

    def __init__(self, loaded: LoadedProgram, values: list[int], structure: tuple[int, ...], plan: RunPlan) -> None:
        self.values, self.structure, self.plan = values, structure, plan
        self.layouts = [(tuple([values[ref] for ref in array.shape]), array.dtype) for array in loaded.arrays]
        self.nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.layouts]
        self.strides: list[tuple[int, ...] | None] = [None] * len(loaded.arrays)  # None stands for dense ones.
        self.offsets = [0] * len(loaded.arrays)
        for i, array in enumerate(loaded.arrays):
            if array.strides is not None and array.offset is not None:
                shape, strides = self.layouts[i][0], tuple(values[ref] for ref in array.strides)
                self.strides[i] = None if same_places(shape, strides, dense_strides(shape)) else strides
                self.offsets[i], self.nbytes[i] = (
                    values[array.offset],
                    values[loaded.program.buffers[array.buffer].nbytes],
                )
        # For each output to allocate: its layout, its size, the freed regions that would suit it, and its strides.
        self.results = [
            (self.layouts[i], self.nbytes[i], loaded.memory.device.cache_for(self.nbytes[i]), self.strides[i])
            for i in range(len(loaded.inputs), len(loaded.arrays))
        ]

    def elements(self, position: int, buffer: MemorySpan) -> Elements:
        """Where kernels take an array's elements to be, if this is its buffer."""
        shape, dtype = self.layouts[position]
        return Elements.within(buffer, self.offsets[position], shape, dtype.numpy, self.strides[position])


class CallPlanner:
    """Gives each call a plan: an earlier one if it can, an elastic one if the sizes are changing, or else its own."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self._loaded = loaded
        self._structural = sorted(loaded.varying_refs)
        self._exact: weakref.WeakValueDictionary[tuple[int, ...], RunPlan] = weakref.WeakValueDictionary()
        self._elastic: list[ElasticPlan] = []
        self._last_values: list[int] | None = None
        self._steady: tuple[tuple[int, ...], int] = (), 0  # This is the last elastic call's structure, and its repeats.

    def call(self, values: list[int], inputs: Sequence[object], may_be_elastic: bool) -> CheckedCall:
        structure = tuple([values[ref] for ref in self._structural])
        plan = self._exact.get(structure) or (self._elastic_plan(values, inputs) if may_be_elastic else None)
        if may_be_elastic:  # A measurement says nothing about how the calls will go on.
            self._last_values = values
        return CheckedCall(self._loaded, values, structure, plan or self._exact_plan(structure, values))

    def make_exact(self, call: CheckedCall) -> None:
        call.plan = self._exact_plan(call.structure, call.values)

    def note_elastic(self, call: CheckedCall) -> None:
        """Counts a call that is about to use an elastic plan, and gives it an exact one if its sizes have settled."""
        structure, count = self._steady
        self._steady = call.structure, count + 1 if structure == call.structure else 1
        if self._steady[1] > _STEADY_CALLS:
            self.make_exact(call)

    def _exact_plan(self, structure: tuple[int, ...], values: list[int]) -> RunPlan:
        plan = self._exact.get(structure)
        if plan is None:
            plan = self._exact[structure] = RunPlan(self._loaded, values)
        return plan

    def _elastic_plan(self, values: list[int], inputs: Sequence[object]) -> ElasticPlan | None:
        if found := next((plan for plan in self._elastic if plan.serves(values)), None):
            return found
        given = zip(self._loaded.inputs, inputs)
        allocated = {each.buffer: array._lease.span.nbytes for each, array in given if isinstance(array, DeviceArray)}
        room = room_to_grow(self._loaded, self._last_values, values, allocated)
        if not room or not (plan := ElasticPlan(self._loaded, values, room)).serves(values):
            return None
        self._elastic = [plan, *self._elastic[: _KEPT_ELASTIC_PLANS - 1]]
        return plan
