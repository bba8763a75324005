"""Moves what a schedule keeps in device memory from buffers to textures, wherever the target's limits allow."""

from __future__ import annotations

import math

import pumice as pu

from .sizes import is_fixed

_TEXEL_LANES = 4
_NOT_AT_ROOT = frozenset({"compute_inline", "compute_at"})
# A Func that shares loops with another, or that has a place already, is left as it is.
_SETTLED = _NOT_AT_ROOT | {"store_in", "store_at", "compute_with", "atomic"}


def _fits(source: pu.Source, target: pu.Target) -> bool:
    if source.extents is None or not is_fixed(*source.shape) or any(dtype.bits == 64 for dtype in source.dtypes):
        return False
    # Any axis may become the rows, which are padded to whole texels.
    padding = max([-(-extent // _TEXEL_LANES) * _TEXEL_LANES / max(extent, 1) for extent in source.shape], default=1)
    return len(source.dtypes) == 1 and 0 < math.prod(source.shape) * padding <= _TEXEL_LANES * target.max_image_2d**2


def prefer_textures(pipeline: pu.Pipeline, schedule: pu.Schedule, target: pu.Target) -> None:
    said: dict[pu.Source, set[str]] = {source: set() for source in pipeline.sources}
    fused: set[pu.Source] = set()  # reductions that store only their epilogue
    for directive in schedule.directives:
        said.setdefault(directive.subject, set()).add(directive.name)
        fused.update(directive.args[:1] if directive.name == "epilogue_of" else ())

    def is_stored(source: pu.Source) -> bool:
        if not isinstance(source, pu.Func) or source in pipeline.outputs:
            return True
        is_inline = source.parent or source in fused or said[source] & _NOT_AT_ROOT
        return not is_inline and bool(said[source] or len(source.definitions) > 1)

    def is_movable(source: pu.Source) -> bool:
        if isinstance(source, pu.Func) and (source in pipeline.outputs or source.fold or source.in_place):
            return False
        return is_stored(source) and not said[source] & _SETTLED and _fits(source, target)

    chosen = dict.fromkeys(filter(is_movable, pipeline.sources))
    reads: dict[pu.Source, dict[pu.Source, None]] = {}  # the stored values that computing each one reads
    for source in pipeline.sources:
        found = reads[source] = {}
        for used in pipeline.uses(source):
            found |= {used: None} if is_stored(used) else reads.get(used, {})
        for excess in [each for each in found if each in chosen][target.max_sampled_images :]:
            del chosen[excess]
    for source in chosen:
        schedule[source].store_in("texture")
