"""Binding limits: if a kernel uses more buffers than the target can bind, the smallest of them are copied into one.

    Launch(a, b, c, d, out),  with a limit of 4    becomes    Transfer(a, b -> packed); Launch(packed, c, d, out)

Afterwards every launch is within the target's limits. A kernel with too many textures is refused.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.dtypes import u8
from pumice.runtime.errors import ScheduleError
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ...frontend.sources import State
from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Load, Space
from ...ir.node import Node
from .program_ir import ProgramIR
from .tasks import CopiedRange, Launch, Transfer

# A constant or a state this large is the last to be copied, since a kernel may read only a few of its rows.
_TABLE_BYTES = 1 << 20


def limit_bindings(launch: Launch, program: ProgramIR) -> list[Launch | Transfer]:
    target = program.context.target
    _check_images(launch, target)
    buffers = [buffer for buffer in launch.touched if buffer.space is Space.GLOBAL]
    excess = len(buffers) - target.max_storage_buffers
    if excess <= 0:
        return [launch]
    movable, tables = [buffer for buffer in buffers if buffer not in launch.also_writes], _tables(program)
    movable.sort(key=lambda buffer: (buffer in tables, buffer in launch.written, buffer.nbytes.hi))
    moved = movable[: excess + 1]
    offsets, end = {}, ix.ZERO
    for buffer in moved:
        # Even an empty buffer gets one chunk, because a load whose guard fails may read the first element instead.
        offsets[buffer], end = (
            end,
            ix.add(end, ix.mul(ix.maximum(ix.ceildiv(buffer.nbytes, CHUNK_BYTES), 1), CHUNK_BYTES)),
        )
    pack = Buffer("packed", u8, Space.GLOBAL, end)
    starts = {buffer: ix.floordiv(offset, buffer.dtype.itemsize) for buffer, offset in offsets.items()}
    views = {buffer: replace(buffer, size=ix.add(starts[buffer], buffer.size), within=pack) for buffer in moved}
    kernels = tuple(kernel.with_body(_through(kernel.body, views, starts)) for kernel in launch.kernels)
    before = Transfer(tuple(CopiedRange(buffer, ix.ZERO, pack, offsets[buffer], buffer.nbytes) for buffer in moved))
    after = Transfer(tuple(CopiedRange(pack, offsets[b], b, ix.ZERO, b.nbytes) for b in moved if b in launch.written))
    tasks: list[Launch | Transfer] = [before, replace(launch, kernels=kernels)]
    return [*tasks, after] if after.copies else tasks


def _tables(program: ProgramIR) -> set[Buffer]:
    states = [function for source, function in program.plan.algorithm.functions.items() if isinstance(source, State)]
    lasting = [*program.memory.constants, *[buffer for each in states for buffer in program.memory.argument(each)]]
    return {buffer for buffer in lasting if buffer.nbytes.lo >= _TABLE_BYTES}


def _through(body: st.Body, views: dict[Buffer, Buffer], starts: dict[Buffer, Node]) -> st.Body:
    def load(node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Load) or (buffer := node.buffer) not in views:
            return None
        return build.load(views[buffer], ix.add(args[0], starts[buffer]), args[1])

    def store(old: st.Store | st.Atomic) -> st.Statement:
        if old.buffer not in views:
            return old
        return replace(old, buffer=views[old.buffer], index=ix.add(old.index, starts[old.buffer]))

    return st.map_writes(st.map_expressions(body, build.Rewriter(load, frozenset(views))), store)


def _check_images(launch: Launch, target: Target) -> None:
    for is_written, limit in ((False, target.max_sampled_images), (True, target.max_storage_images)):
        names = [b.name for b in launch.touched if b.space is Space.TEXTURE and (b in launch.written) == is_written]
        if len(names) > limit:
            raise ScheduleError(
                f"{launch.kernels[0].name} {'writes' if is_written else 'reads'} {len(names)} textures "
                f'({", ".join(names)}), but the limit on {target.name} is {limit}; give some of them store_in("buffer")'
            )
