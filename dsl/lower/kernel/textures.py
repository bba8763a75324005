"""Texture lowering: turns loads and stores of flat elements into accesses to an image's texels.

    t[i]    becomes    lane i % 4 of the texel at (i // 4 % width, i // 4 // width)

A texture holds a buffer's elements in order, four to a texel, so earlier passes can treat it as a buffer. After
`fetch_texels` no Load reads a texture. Stores are converted earlier, by the pass `store_textures`, with `store_texels`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pumice.runtime.dtypes import DType, bf16, f32, i32, u16, u32
from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import TEXEL_LANES, Buffer, Load, Space, Texel
from ...ir.expressions import Builtin, IntConst
from ...ir.node import Node
from ..describe.layouts import Layout
from ..plan.gpu_mapping import DEFAULT_THREADS
from .context import KernelContext

_FEWEST_GROUPS = 65535  # Every device allows a grid of this many workgroups.


def texel_extents(layout: Layout, order: tuple[int, ...], target: Target) -> tuple[Node, ...]:
    """An image shaped like the array if that fits the device, and otherwise with its texels folded into full rows."""
    strides = [layout.size, *[layout.strides[d] for d in order]]
    count = ix.ceildiv(layout.size, TEXEL_LANES)
    row = ix.ceildiv(strides[-2] if order else 1, TEXEL_LANES)
    if len(order) > 2 and isinstance(count, IntConst) and count.value:
        natural = (row, ix.floordiv(strides[-3], strides[-2]), ix.floordiv(layout.size, strides[-3]))
        if all(extent.hi <= target.max_image_3d for extent in natural):
            return natural
    limit = target.max_image_2d
    fits = build.all_of((ix.less_equal(row, limit), ix.less_equal(count, ix.mul(row, limit))))
    width = ix.maximum(build.select(fits, row, ix.const(limit)), 1)
    return width, ix.maximum(ix.floordiv(ix.add(count, width, -1), width), 1)


def _carrier(dtype: DType) -> DType:
    """The 32-bit type in which a shader reads and writes an image of this type."""
    return f32 if dtype.is_float and dtype is not bf16 else i32 if dtype.is_signed else u32


def _coordinates(texture: Buffer, index: Node) -> tuple[Node, ...]:
    return tuple(ix.digits(ix.floordiv(index, TEXEL_LANES), texture.texels[::-1])[::-1])


def fetch_texels(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    textures = frozenset(buffer for buffer in st.buffers_used(kernel.body) if buffer.space is Space.TEXTURE)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Load) or node.buffer not in textures:
            return None
        texture, (index, guard) = node.buffer, args
        texel = Texel(texture, _carrier(node.dtype), _coordinates(texture, index), guard)
        value = build.lane(texel, TEXEL_LANES - 1)
        for lane in reversed(range(TEXEL_LANES - 1)):
            value = build.select(ix.less_equal(ix.mod(index, TEXEL_LANES), lane), build.lane(texel, lane), value)
        return build.bitcast(bf16, build.cast(u16, value)) if node.dtype is bf16 else build.cast(node.dtype, value)

    return kernel.with_body(st.map_expressions(kernel.body, build.Rewriter(rule, textures))) if textures else kernel


def texture_filler(source: Buffer, texture: Buffer) -> st.KernelIR:
    """A kernel that copies a buffer into a texture. Vulkan's own copy takes NVIDIA's driver 170 µs."""
    count = ix.product(texture.texels)
    groups = ix.ceildiv(count, DEFAULT_THREADS)
    group = ix.hardware_id(Builtin.WORKGROUP, 0, min(groups.hi, 2**31 // (DEFAULT_THREADS * TEXEL_LANES)))
    texel = ix.add(ix.mul(group, DEFAULT_THREADS), ix.hardware_id(Builtin.INVOCATION, 0, DEFAULT_THREADS))
    lane, inside = ix.variable("lane", TEXEL_LANES, 2), ix.less(texel, count)
    index, stand_in = ix.add(ix.mul(texel, TEXEL_LANES), lane), replace(source)
    copy = st.Store(stand_in, index, (build.load(source, index, inside),), inside)
    body = store_texels((st.For(lane, ix.const(TEXEL_LANES), (copy,), st.LoopKind.VECTORIZED),), {stand_in: texture})
    assert body is not None
    grid = groups, ix.ONE, ix.ONE
    return st.KernelIR(f"{texture.name}.texels", (DEFAULT_THREADS, 1, 1), body, grid, groups.hi > _FEWEST_GROUPS)


def store_texels(body: st.Body, textures: Mapping[Buffer, Buffer]) -> st.Body | None:
    """Rewrites `body` to write each buffer's texture instead. Returns None if any store is not of whole texels."""

    def convert(body: st.Body) -> st.Body:
        return tuple(
            _texel_loop(each, textures) or st.map_bodies(each, convert)
            if isinstance(each, st.For)
            else st.map_bodies(each, convert)
            for each in body
        )

    converted = convert(body)
    return converted if textures.keys().isdisjoint(st.buffers_used(converted)) else None


def _texel_loop(loop: st.For, textures: Mapping[Buffer, Buffer]) -> st.For | None:
    if loop.kind is not st.LoopKind.VECTORIZED or int(loop.extent) % TEXEL_LANES:
        return None
    count = int(loop.extent) // TEXEL_LANES
    group, lane = (
        ix.variable("texel", count, loop.var.depth),
        ix.variable("lane", TEXEL_LANES, loop.var.depth + 1),
    )
    per_lane: list[st.Statement] = []
    per_texel: list[st.Statement] = []
    for each in st.map_expressions(loop.body, build.substitution({loop.var: ix.add(ix.mul(group, TEXEL_LANES), lane)})):
        if not isinstance(each, st.Store) or each.buffer not in textures:
            per_lane.append(each)
            continue
        start, texture = ix.sub(each.index, lane), textures[each.buffer]
        if (
            lane in start.free | each.guard.free
            or start.is_opaque
            or each.guard.is_opaque
            or ix.alignment(start) % TEXEL_LANES
        ):
            return None
        value = build.bitcast(u16, each.values[0]) if texture.dtype is bf16 else each.values[0]
        held = Buffer("texel", _carrier(texture.dtype), Space.REGISTER, ix.const(TEXEL_LANES))
        per_lane.append(st.Store(held, lane, (build.cast(held.dtype, value),)))
        values = tuple(build.load(held, ix.const(n)) for n in range(TEXEL_LANES))
        per_texel.append(st.StoreTexel(texture, _coordinates(texture, start), values, each.guard))
    lanes = st.For(lane, ix.const(TEXEL_LANES), tuple(per_lane), st.LoopKind.VECTORIZED)
    return st.For(group, ix.const(count), (lanes, *per_texel), st.LoopKind.UNROLLED) if per_texel else None
