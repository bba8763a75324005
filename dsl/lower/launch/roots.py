"""The device memory of inputs, constants and root Funcs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from pumice.runtime.target import Target

from ...frontend.func import Func
from ...frontend.sources import Constant, Input
from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Buffer, Space
from ..analysis.fields import Field, nonempty
from ..kernel.textures import texel_extents
from ..nests.storage import Dense, dense_layout
from ..plan.defaults import TEXEL_LANES
from ..plan.errors import schedule_error
from ..plan.model import Placement, Plan
from .prepack import prepacked


class RootMemory:
    """Storage by Field name, which the plans of all a schedule's variants share."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._target = target
        self._storage: dict[str, Dense] = {}
        self.constants: dict[Buffer, NDArray[Any]] = {}
        for source, field in plan.algorithm.fields.items():
            if isinstance(source, Input):
                self._allocate(Placement(field, []))
        for field, placement in plan.placements.items():
            if isinstance(field.source, Func) and field.source.in_place is not None:
                self._storage[field.name] = self._storage[field.source.in_place.name]
            elif placement.site is None and field.name not in self._storage:
                self._allocate(placement)
        self._original = dict(self._storage)

    def argument(self, field: Field) -> tuple[Buffer, ...]:
        """The caller's arrays for an input or output, even if later stages read a copy."""
        return self._original[field.name].buffers

    def __getitem__(self, field: Field) -> Dense:
        return self._storage[field.name]

    def get(self, field: Field) -> Dense | None:
        return self._storage.get(field.name)

    def __setitem__(self, field: Field, storage: Dense) -> None:
        self._storage[field.name] = storage

    def _allocate(self, placement: Placement) -> None:
        field = placement.field
        is_callers = field.is_output or isinstance(field.source, Input)
        layout = dense_layout(placement, field.region, is_callers)
        # Even a region that this call doesn't need is there, since the untaken arm of a select may load from it.
        size = layout.size if is_callers else build.select(nonempty(field.region), layout.size, ix.ZERO)
        space = placement.space or Space.GLOBAL
        texels: tuple[Node, ...] = ()
        if space is Space.TEXTURE:
            texels = texel_extents(replace(layout, size=size), placement.order, self._target)
            size = ix.product((*texels, TEXEL_LANES))
        buffers = tuple(Buffer(field.name, dtype, space, size, texels) for dtype in field.dtypes)
        self._storage[field.name] = Dense(buffers, layout)
        if isinstance(field.source, Constant):
            if placement.padding and (need := buffers[0].nbytes.value) > (limit := self._target.max_buffer_bytes):
                problem = f"{field.name} would take {need} bytes, but the limit on {self._target.name} is {limit}"
                raise schedule_error(placement.said["pad_storage"], problem, None, ["less padding"])
            self.constants[buffers[0]] = prepacked(field.source, [each.value for each in layout.strides], size.value)
