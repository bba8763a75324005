"""The fused layers of transformers in ONNX Runtime's own domain, which its optimiser and its model builder write.

Inside, queries, keys and values have the axes (batch, head, position, feature).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.promotion import convert, widen
from ...nn.sizes import Extent, replaced
from ...nn.tensor import Index, Tensor, define, require
from ..builder import GraphBuilder, shape_of, type_of
from ..sizes import Number, larger
from ..table import Flag, reads
from .axes import require_length, require_rank
from .contrib import matmul_integer_to_float
from .elementwise import binary
from .indexing import take
from .normalization import layer_norm
from .products import matmul
from .quantized import dequantize
from .shapes import concat, pieces, run_of


def _split_heads(graph: GraphBuilder, x: TensorValue, heads: int) -> TensorValue:
    require_rank(x.shape, [3], "an input")
    batch, length, width = shape_of(x := graph.with_fixed_axes(x, [2]))
    if heads < 1 or width % heads:
        raise pu.ArgumentError(f"{width} features don't divide into {heads} heads")
    return graph.permute(graph.reshape(x, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def _joined_heads(graph: GraphBuilder, x: TensorValue) -> TensorValue:
    batch, heads, length, width = shape_of(x)
    return graph.reshape(graph.permute(x, [0, 2, 1, 3]), [batch, length, heads * width])


def _positions(graph: GraphBuilder, count: Number) -> Any:
    return graph.apply("arange.start_step", 0, count, 1, pu.i64)


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor, is_interleaved: bool) -> Tensor:
    """Rotates pairs of the leading features. The tables have the axes (batch, position, pair)."""
    pairs = cosines.shape[2]

    def element(i: Index) -> pu.Expr:
        feature = pu.minimum(i[3], 2 * pairs - 1)
        pair, side = (feature // 2, feature % 2) if is_interleaved else (feature % pairs, feature // pairs)
        partner = widen(x[replaced(i, 3, 2 * pair + 1 - side if is_interleaved else pair + (1 - side) * pairs)])
        cosine, sine = (widen(table[i[0], i[2], pair]) for table in (cosines, sines))
        turned = widen(x[i]) * cosine + pu.select(side == 0, -partner, partner) * sine
        return pu.select(i[3] < 2 * pairs, convert(turned, x.dtype), x[i])

    return define(x.shape, element)


def _with_rotation(
    graph: GraphBuilder, x: TensorValue, positions: TensorValue, tables: Sequence[Any], is_interleaved: int
) -> Any:
    batch, _, length, width = shape_of(x := graph.with_fixed_axes(x, [3]))
    if not all(table and len(table.shape) == 2 and table.shape == tables[0].shape for table in tables):
        raise pu.FormatError("it needs a table of cosines and one of sines, with a row for each position")
    if not 0 < 2 * graph.facts.fixed(shape_of(tables[0])[1]) <= width:
        raise pu.ArgumentError(f"its tables have more pairs than a head of {width} features")
    positions = graph.apply("expand", graph.aligned_to(positions, [batch, length]), [batch, length])
    rows = [take(graph, graph.with_fixed_axes(table, [1]), positions) for table in tables]
    return graph.apply(_rotated, x, *rows, bool(is_interleaved))


@reads("com.microsoft::RotaryEmbedding")
def rotary_embedding(
    graph: GraphBuilder,
    x: TensorValue,
    positions: TensorValue,
    cosines: TensorValue,
    sines: TensorValue,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    """A single position is that of the first token."""
    require_rank(x.shape, [3, 4], "its input")
    require_rank(cosines.shape, [2], "its table")
    rotated = 2 * graph.facts.fixed(shape_of(cosines)[1])
    if scale != 1 or rotary_embedding_dim not in (0, rotated):
        raise pu.UnsupportedError("it needs a scale of 1, and tables with a column for each pair that is rotated")
    is_flat = len(x.shape) == 3
    x = _split_heads(graph, x, num_heads or graph.facts.fixed(shape_of(x)[2]) // rotated) if is_flat else x
    if len(positions.shape) < 2:
        positions = binary(graph, "add.Tensor", _positions(graph, shape_of(x)[2]), graph.reshape(positions, []))
    result = _with_rotation(graph, x, positions, [cosines, sines], interleaved)
    return _joined_heads(graph, result) if is_flat else result


def _attended(graph: GraphBuilder, operands: Sequence[TensorValue], mask: TensorValue | None, scale: float) -> Any:
    """Attention over a query, a key and a value, with its heads joined. A scale of 0 stands for the usual one."""
    query, key, value = (graph.with_fixed_axes(each, [1, 3]) for each in operands)
    (batch, heads, length, width), (_, shared, keys, _) = shape_of(query), shape_of(key)
    key = graph.shaped_as(key, [batch, shared, keys, width], "the key")
    value = graph.shaped_as(value, [batch, shared, keys, shape_of(value)[3]], "the value")
    if not shared or heads % shared:
        raise pu.ArgumentError(f"{heads} heads of queries can't share {shared} of keys")
    mask = mask and graph.aligned_to(mask, [batch, heads, length, keys])
    result = graph.apply("scaled_dot_product_attention", query, key, value, mask, False, scale or None, heads != shared)
    return _joined_heads(graph, result)


def _causal(length: Extent, keys: Extent, dtype: pu.DType) -> Tensor:
    """The queries are the last of the positions."""
    return define((length, keys), lambda i: convert(pu.select(i[1] <= i[0] + keys - length, 0, -float("inf")), dtype))


def _padding_bias(graph: GraphBuilder, mask: TensorValue, query: TensorValue, keys: Number, filling: float) -> Any:
    """`mask` has each sequence's length, or a flag for each key, or one for each query and key."""
    require_rank(mask.shape, [1, 2, 3], "its mask")
    batch, *rest = shape_of(mask)
    if rest:
        seen = graph.apply("gt.Scalar", graph.reshape(mask, [batch, 1, *[1, *rest][-2:]]), 0)
    elif graph.facts.is_equal(batch, shape_of(query)[0]):
        lengths = graph.cast(graph.reshape(mask, [batch, 1, 1, 1]), pu.i64)
        seen = binary(graph, "lt.Tensor", _positions(graph, keys), lengths)
    else:
        raise pu.UnsupportedError("its mask has the starts of the sequences too; export it with a flag for each key")
    filling = max(filling, -65504) if query.dtype is pu.f16 else filling  # A row of infinities would have no softmax.
    return graph.apply("where.self", seen, graph.constant(0, type_of(query)), graph.constant(filling, type_of(query)))


def _masked_attention(
    graph: GraphBuilder,
    operands: Sequence[TensorValue],
    mask: Any,
    bias: Any,
    is_causal: int,
    filling: float,
    scale: float,
) -> Any:
    query, keys = operands[0], shape_of(operands[1])[2]
    padding = mask and _padding_bias(graph, mask, query, keys, filling)
    order = graph.apply(_causal, shape_of(query)[2], keys, type_of(query)) if is_causal else None
    for term in filter(None, (padding, order)):
        bias = binary(graph, "add.Tensor", bias, term) if bias else term
    return _attended(graph, operands, bias, scale)


@reads("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    graph: GraphBuilder,
    query: TensorValue,
    key: TensorValue | None = None,
    value: TensorValue | None = None,
    bias: TensorValue | None = None,
    mask: TensorValue | None = None,
    attention_bias: TensorValue | None = None,
    past_key: TensorValue | None = None,
    past_value: TensorValue | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Any:
    """Keys and values that already have heads come from a cache, and so have had their bias."""
    if not key or not value:
        raise pu.UnsupportedError("its keys or values are packed into another input")
    operands = [query, key, value]
    widths = [shape_of(each)[-1] * (num_heads if len(each.shape) == 4 else 1) for each in operands]
    for n, shift in enumerate(pieces(graph, bias, 0, widths) if bias else [None] * 3):
        if n == 0 or len(operands[n].shape) != 4:
            shifted = binary(graph, "add.Tensor", operands[n], shift) if shift else operands[n]
            operands[n] = _split_heads(graph, shifted, num_heads)
    for n, past in (1, past_key), (2, past_value):
        operands[n] = concat(graph, past, operands[n], axis=2) if past else operands[n]
    result = _masked_attention(graph, operands, mask, attention_bias, unidirectional, mask_filter_value, scale)
    return result, *operands[1:]


def _attention_over_parts(
    graph: GraphBuilder, x: TensorValue, widths: Sequence[int], mask: Any, bias: Any, past: Any, **attributes: Any
) -> Any:
    """`x` has the queries, keys and values side by side. The cache has the keys and the values along its first axis."""
    require_rank(x.shape, [3], "its input")
    widths = widths or [graph.facts.fixed(shape_of(x)[2]) // 3] * 3
    require_length(widths, 3, "qkv_hidden_sizes")
    query, key, value = pieces(graph, x, 2, widths)
    earlier = [take(graph, past, graph.of_sizes(n)) for n in (0, 1)] if past else []
    result, *cache = multi_head_attention(graph, query, key, value, None, mask, bias, *earlier, **attributes)
    if not any(graph.wanted_outputs[1:]):
        return result
    return result, concat(graph, *[graph.reshape(each, [1, *shape_of(each)]) for each in cache], axis=0)


@reads("com.microsoft::Attention")
def self_attention(
    graph: GraphBuilder,
    x: TensorValue,
    weights: TensorValue,
    bias: TensorValue | None = None,
    mask: TensorValue | None = None,
    past: TensorValue | None = None,
    attention_bias: TensorValue | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Any:
    projected = matmul(graph, x, weights)
    projected = binary(graph, "add.Tensor", projected, bias) if bias else projected
    return _attention_over_parts(
        graph, projected, qkv_hidden_sizes, mask, attention_bias, past, num_heads=num_heads,
        mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
    )  # fmt: skip


@reads("com.microsoft::QAttention")
def quantized_self_attention(
    graph: GraphBuilder,
    x: TensorValue,
    weights: TensorValue,
    bias: TensorValue,
    x_scale: TensorValue,
    weight_scale: TensorValue,
    mask: TensorValue | None = None,
    x_zero: TensorValue | None = None,
    weight_zero: TensorValue | None = None,
    past: TensorValue | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Any:
    projected = matmul_integer_to_float(graph, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attention_over_parts(
        graph, projected, (), mask, None, past, num_heads=num_heads, mask_filter_value=mask_filter_value, scale=scale,
        unidirectional=unidirectional,
    )  # fmt: skip


def _cached_counts(last: Tensor, length: Extent, past: Extent, room: Extent) -> Tensor:
    """How many positions of each sequence are in the cache. A prompt that is padded on its right has none."""

    def count(i: Index) -> pu.Expr:
        return pu.maximum(last[i] + 1 - length, 0)

    message = "seqlens_k is negative, or exceeds the total length or the cache"
    require(last.shape, lambda i: (last[i] >= 0) & (last[i] < room) & (count(i) <= past), message)
    return define(last.shape, lambda i: pu.cast(pu.i32, pu.clamp(count(i), 0, past)))


def _appended(past: Tensor | None, new: Tensor, counts: Tensor, room: Extent) -> Tensor:
    def element(i: Index) -> pu.Expr:
        own, length = i[2] - counts[i[0]], new.shape[2]
        value = pu.select(own < length, new[replaced(i, 2, pu.clamp(own, 0, length - 1))], convert(0, new.dtype))
        if past is None or past.is_empty:
            return value
        return pu.select(own < 0, past[replaced(i, 2, pu.minimum(i[2], past.shape[2] - 1))], value)

    return define(replaced(new.shape, 2, room), element)


def _seen_keys(positions: Tensor, room: Extent, window: int) -> Tensor:
    def element(i: Index) -> Any:
        distance = pu.cast(pu.i32, positions[i[0], i[2]]) - i[3]
        return (distance >= 0) & (distance < window) if window >= 0 else distance >= 0

    return define((positions.shape[0], 1, positions.shape[1], room), element)


@reads("com.microsoft::GroupQueryAttention")
def group_query_attention(
    graph: GraphBuilder,
    query: TensorValue,
    key: TensorValue | None,
    value: TensorValue | None,
    past_key: TensorValue | None,
    past_value: TensorValue | None,
    last_positions: TensorValue,
    total_length: TensorValue,
    cosines: TensorValue | None = None,
    sines: TensorValue | None = None,
    *others: TensorValue | None,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: Flag = 0,
    local_window_size: int = -1,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: Literal[0] = 0,
) -> Any:
    """Causal attention over a cache. Without `key` and `value`, they follow the queries in the first input."""
    if any(others):
        raise pu.UnsupportedError("it has position ids, a bias, sinks or a quantised cache")
    if key and value:
        query, key, value = (
            _split_heads(graph, *each) for each in zip((query, key, value), (num_heads, *[kv_num_heads] * 2))
        )
    else:
        packed = _split_heads(graph, query, num_heads + 2 * kv_num_heads)
        query, key, value = pieces(graph, packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    batch, _, length, width = shape_of(query)
    key, value = (graph.shaped_as(each, [batch, kv_num_heads, length, width], "an input") for each in (key, value))
    require_rank((past_key or key).shape, [4], "its cache")
    past = shape_of(past_key)[2] if past_key else 0
    caches = [
        each and graph.shaped_as(each, [batch, kv_num_heads, past, width], "a cache") for each in (past_key, past_value)
    ]
    room = larger(graph.size(total_length), past)
    counts = graph.apply(_cached_counts, graph.reshape(last_positions, [batch]), length, past, room)
    positions = binary(
        graph, "add.Tensor", graph.cast(graph.reshape(counts, [batch, 1]), pu.i64), _positions(graph, length)
    )
    if do_rotary:
        query, key = (_with_rotation(graph, x, positions, [cosines, sines], rotary_interleaved) for x in (query, key))
    present = [graph.apply(_appended, cache, new, counts, room) for cache, new in zip(caches, (key, value))]
    return _attended(
        graph, [query, *present], graph.apply(_seen_keys, positions, room, local_window_size), scale
    ), *present


@reads("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    graph: GraphBuilder,
    tokens: TensorValue,
    segments: TensorValue | None,
    token_table: TensorValue,
    position_table: TensorValue,
    segment_table: TensorValue | None,
    scale: TensorValue,
    shift: TensorValue,
    mask: TensorValue | None = None,
    positions: TensorValue | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> Any:
    """Its second output has each sequence's length, and its third is the sum before the norm."""
    require_rank(tokens.shape, [2], "its tokens")
    batch, length = shape_of(tokens)
    if positions is None and not graph.facts.is_at_most(length, shape_of(position_table)[0]):
        raise pu.ArgumentError(f"it has embeddings for only {position_table.shape[0]} positions")
    placed = take(graph, position_table, positions) if positions else run_of(graph, position_table, 0, 0, length)
    total = binary(graph, "add.Tensor", take(graph, token_table, tokens), placed)
    if segments and segment_table:
        total = binary(graph, "add.Tensor", total, take(graph, segment_table, segments))
    if mask and mask_index_type:
        lengths = graph.apply("sum.dim_IntList", graph.apply("eq.Scalar", mask, 1), [1], False, pu.i32)
    else:
        lengths = graph.apply("full", [batch], 0, pu.i32)
    found = layer_norm(graph, total, scale, shift, epsilon=epsilon)
    return found[0] if isinstance(found, tuple) else found, lengths, total


@reads("com.microsoft::QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    graph: GraphBuilder, tokens: TensorValue, segments: TensorValue | None, *inputs: Any, epsilon: float = 1e-12
) -> Any:
    """Its three tables, its scale and its shift are bytes. After the mask come their scales, and their zero points."""
    if len(inputs) != 16 or not all(inputs[:2] + inputs[3:5]):
        raise pu.FormatError(f"it has {len(inputs) + 2} inputs, or lacks one that it needs")
    by_token, by_position, by_segment, scale, shift = (
        codes and dequantize(graph, codes, *rest) for codes, *rest in zip(inputs[:5], inputs[6:11], inputs[11:])
    )
    tables = by_token, by_position, by_segment
    return embed_layer_norm(graph, tokens, segments, *tables, scale, shift, inputs[5], epsilon=epsilon)[:2]
