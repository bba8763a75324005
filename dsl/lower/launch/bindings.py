"""A kernel that uses more buffers than the target can bind gets the smallest of them copied into one."""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.dtypes import u8
from pumice.runtime.errors import ScheduleError
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.node import Node, Op
from .tasks import Launch, Transfer


def within_binding_limits(launch: Launch, target: Target) -> list[Launch | Transfer]:
    _check_images(launch, target)
    buffers = [buffer for buffer in launch.touched if buffer.space is st.Space.GLOBAL]
    excess = len(buffers) - target.max_storage_buffers
    if excess <= 0:
        return [launch]
    movable = [buffer for buffer in buffers if buffer not in launch.also_writes]
    moved = sorted(movable, key=lambda buffer: (buffer in launch.written, buffer.nbytes.hi))[: excess + 1]
    offsets, end = {}, ix.ZERO
    for buffer in moved:
        # Even an empty buffer has a chunk, which loads whose guard fails may touch.
        offsets[buffer], end = (
            end,
            ix.add(end, ix.mul(ix.maximum(ix.ceildiv(buffer.nbytes, CHUNK_BYTES), 1), CHUNK_BYTES)),
        )
    pack = st.Buffer("packed", u8, st.Space.GLOBAL, end)
    starts = {buffer: ix.floordiv(offset, buffer.dtype.itemsize) for buffer, offset in offsets.items()}
    views = {buffer: replace(buffer, size=ix.add(starts[buffer], buffer.size), within=pack) for buffer in moved}
    variants = tuple(
        (replace(kernel, body=_through(kernel.body, views, starts)), grid) for kernel, grid in launch.variants
    )
    before = Transfer(tuple((buffer, ix.ZERO, pack, offsets[buffer], buffer.nbytes) for buffer in moved))
    after = Transfer(tuple((pack, offsets[b], b, ix.ZERO, b.nbytes) for b in moved if b in launch.written))
    return [before, replace(launch, variants=variants), *[after] * bool(after.copies)]


def _through(body: st.Body, views: dict[st.Buffer, st.Buffer], starts: dict[st.Buffer, Node]) -> st.Body:
    def load(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.LOAD or (buffer := node.value[0]) not in views:
            return None
        return build.load(views[buffer], ix.add(args[0], starts[buffer]), args[1])

    def stores(body: st.Body) -> st.Body:
        return tuple(
            replace(each, buffer=views[each.buffer], index=ix.add(each.index, starts[each.buffer]))
            if isinstance(each, st.Store | st.Atomic) and each.buffer in views
            else st.map_bodies(each, stores)
            for each in body
        )

    return stores(st.map_expressions(body, build.Rewriter(load, frozenset(views))))


def _check_images(launch: Launch, target: Target) -> None:
    for is_written, limit in ((False, target.max_sampled_images), (True, target.max_storage_images)):
        names = [b.name for b in launch.touched if b.space is st.Space.TEXTURE and (b in launch.written) == is_written]
        if len(names) > limit:
            raise ScheduleError(
                f"{launch.variants[0][0].name} {'writes' if is_written else 'reads'} {len(names)} textures "
                f'({", ".join(names)}), but the limit on {target.name} is {limit}; give some of them store_in("buffer")'
            )
