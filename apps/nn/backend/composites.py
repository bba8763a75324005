"""Puts together again the operators that AOTAutograd took apart.

AOTAutograd records what PyTorch's dispatcher runs, so `matmul` arrives as a `bmm` between reshapes, and attention as
the kernel that PyTorch chose for its own device. The importer fuses best when it sees what the model's author wrote.
The graph is traced once more afterwards, so a node may call any Python function.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..importer.pytorch.exact_writes import joined_windows
from . import fused
from .corrections import WHOLE_INTERPOLATE

aten = torch.ops.aten
_SUBSTITUTES: dict[Any, Any] = {
    aten._transformer_encoder_layer_fwd.default: fused.encoder_layer,
    aten._native_multi_head_attention.default: fused.multi_head_attention,
    aten.mkldnn_rnn_layer.default: fused.lstm_layer,
    aten._trilinear.default: fused.trilinear,
    aten.rrelu_with_noise_functional.default: fused.randomized_leaky_relu,
    aten.unfold_backward.default: joined_windows,
    WHOLE_INTERPOLATE: torch.nn.functional.interpolate,
}
VIEW_OPERATORS = (aten.view.default, aten._unsafe_view.default)
_ATTENTION_KERNELS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)


def _comes_from(node: Node, function: Any) -> bool:
    return any(source is function for _, source in node.meta.get("source_fn_stack", ()))


def restore_composites(graph: Graph) -> None:
    for node in graph.nodes:
        # In `istft`, `unfold_backward` is meant to add windows up. Anywhere else it stands for a write through them.
        if node.target is not aten.unfold_backward.default or not _comes_from(node, torch.istft):
            node.target = _SUBSTITUTES.get(node.target, node.target)
    for restore in (_skip_copy, _restore_matmul, _restore_attention_kernel, _restore_spelled_out_attention):
        for node in list(graph.nodes):
            restore(node)
    graph.eliminate_dead_code()


def _become(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs


def _call(node: Any, *targets: Any) -> Any:
    """The node, if it calls one of these operators."""
    return node if isinstance(node, Node) and node.target in targets else None


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def _are_equal(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(a, b))


def _skip_copy(node: Node) -> None:
    """Every write is traced as a `copy`. Most change neither type nor layout, and would only hide patterns."""
    if _call(node, aten.copy.default) and isinstance(source := node.args[1], Node):
        new, old = node.meta["val"], source.meta["val"]
        layouts = [(*each.shape, *each.stride(), each.storage_offset()) for each in (new, old)]
        if (new.dtype, new.device) == (old.dtype, old.device) and _are_equal(*layouts):
            _become(node, aten.clone.default, source)


def _restore_matmul(node: Node) -> None:
    """`bmm(a.view(-1, m, k), b.view(-1, k, n)).view(*batch, m, n)` is `matmul(a, b)`."""
    product = _call(node, *VIEW_OPERATORS) and _call(node.args[0], aten.bmm.default)
    if not product or not all(_call(each, *VIEW_OPERATORS) for each in product.args) or len(product.users) > 1:
        return
    operands = [each.args[0] for each in product.args]
    batch = _shape(node)[:-2]
    pairs = zip((*operands, node), (*product.args, product))
    if all(_are_equal(_shape(whole), batch + _shape(flat)[1:]) for whole, flat in pairs):
        _become(node, aten.matmul.default, *map(_before_broadcast, operands))


def _before_broadcast(node: Any) -> Any:
    """Skips the copy and the `expand` that `matmul` adds, if they change no shape."""
    while _call(node, aten.clone.default, aten.expand.default, aten.alias.default) and _are_equal(
        _shape(node), _shape(node.args[0])
    ):
        node = node.args[0]
    return node


def _restore_attention_kernel(node: Node) -> None:
    """A kernel also gives statistics for the backward pass. If those are unused, it is plain attention."""
    kernel = _call(node, operator.getitem) and _call(node.args[0], *_ATTENTION_KERNELS)
    if not kernel or node.args[1] != 0 or len(kernel.users) > 1:
        return
    given = dict(zip([each.name for each in kernel.target._schema.arguments], kernel.args)) | kernel.kwargs
    query, key, value = given["query"], given["key"], given["value"]
    mask = _as_written(given.get("attn_mask") or given.get("attn_bias"))
    shares_heads = not _are_equal(_shape(query)[:-2], _shape(key)[:-2])
    arguments = query, key, value, mask, given.get("dropout_p", 0.0), given.get("is_causal", False)
    _become(
        node, aten.scaled_dot_product_attention.default, *arguments, scale=given.get("scale"), enable_gqa=shares_heads
    )
    node.graph.erase_node(kernel)


def _restore_spelled_out_attention(node: Node) -> None:
    """Where it has no kernel, PyTorch computes attention as `_safe_softmax(query @ key.mT + mask) @ value`."""
    softmax = _call(node, aten.matmul.default) and _call(node.args[0], aten._safe_softmax.default)
    if not softmax or softmax.args[1:] != (-1,) or softmax.kwargs:
        return
    scores, mask = softmax.args[0], None
    if _call(scores, aten.add.Tensor) and not scores.kwargs and _are_equal(_shape(scores), _shape(scores.args[0])):
        scores, mask = scores.args
    if _call(scores, aten.matmul.default) and isinstance(mask, Node | None):
        _become(node, _attention_of_factors, *scores.args, node.args[1], _as_written(mask))


def _attention_of_factors(query: Any, transposed_key: Any, value: Any, mask: Any) -> Any:
    return aten.scaled_dot_product_attention(query, transposed_key.transpose(-2, -1), value, mask, scale=1.0)


def _as_written(mask: Any) -> Any:
    """PyTorch turns a mask of booleans into `where(mask, 0, -inf)`."""
    if not _call(mask, aten.where.self):
        return mask
    numbers = [each.args[0] for each in mask.args[1:] if _call(each, aten.scalar_tensor.default)]
    return mask.args[0] if numbers == [0, -math.inf] else mask
