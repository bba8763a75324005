"""Functionalisation: turns in-place operators into pure ones, where no other tensor can see the write.

When `remove_mutation` succeeds, no operation changes a tensor at run time, so later passes may reorder or drop any.

    y = conv(x); relu_(y); return y    becomes    y = conv(x); z = relu(y); return z

PyTorch can functionalise any graph, but only by tracing the whole model again, which takes longer than all our passes
together. So it is asked only when this pass gives up.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from ..folding import can_fold
from ..graph import ElementType, ModelGraph, Operation, TensorValue, argument_key, map_leaves, values_in
from .decompose import result_dtype
from .operations import operation_of, signature, target_of

# An operator that is made of others may return a view without saying so. These never do.
_FRESH_COMPOSITES = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear", "matmul",
    "batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "softmax", "scaled_dot_product_attention",
    "max_pool2d", "adaptive_avg_pool2d", "pad", "silu", "relu6",
    "avg_pool1d", "max_pool1d", "adaptive_avg_pool1d", "grid_sampler", "log_softmax", "prelu", "sym_size", "sym_numel",
    "lstm", "gru", "rnn_tanh", "rnn_relu",
})  # fmt: skip
# These give a view or a copy, depending on the strides of their operand.
_VIEWS_IF_POSSIBLE = "contiguous", "reshape", "reshape_as", "flatten", "ravel"


@dataclass(eq=False)
class _AliasGroup:
    """Values that may share their elements."""

    members: list[TensorValue] = field(default_factory=list)
    outlives_call: bool = False
    read_at_run_time: bool = False


def may_hide_a_view(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or any(each.alias_info for each in target._schema.arguments):
        return False
    is_composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    # PyTorch's rules for tracing a resize place some nearest neighbours differently from its own kernels.
    is_fresh = target._opname in _FRESH_COMPOSITES or "upsample_" in target._opname
    return is_composite and target.namespace == "aten" and not is_fresh


@cache
def _may_alias(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or any(each.alias_info for each in target._schema.returns):
        return True
    return may_hide_a_view(target) or "unsafe" in target._opname


def _written(operation: Operation) -> list[TensorValue]:
    if not operation.has_schema:
        return []
    # Norms change their running statistics in training without declaring it.
    if operation.arguments.get("training") or operation.arguments.get("use_input_stats"):
        return values_in([operation.arguments.get("running_mean"), operation.arguments.get("running_var")])
    declared = [
        each.name for each in target_of(operation)._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    return values_in([operation.arguments[name] for name in declared])


@cache
def _pure_form(target: Any) -> Any:
    def parameters(overload: Any) -> list[tuple[str, str]]:
        """The first parameter may be called either "self" or "input", so its name is left out."""
        return [(each.name if n else "", str(each.type)) for n, each in enumerate(overload._schema.arguments)]

    name = target._opname
    pure_name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, target.namespace), pure_name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet and pure_name != name else []
    return next((each for each in overloads if parameters(each) == parameters(target)), None)


def _make_pure(operation: Operation, dtypes: dict[Hashable, ElementType | None]) -> bool:
    """Swaps an in-place operator for its pure form, if that gives the same type. `dtypes` caches that slow test."""
    pure = _pure_form(target_of(operation))
    if pure is None or not isinstance(operation.result, TensorValue):
        return False
    arguments = dict(zip(signature(pure).names, operation.arguments.values()))
    trial = operation_of(operation.name, pure, [], arguments, operation.result, operation.where)
    # An in-place operator keeps its type, where a pure comparison or sum of narrow integers would change it.
    key = pure, argument_key(arguments, lambda value: (value.dtype, not value.shape))
    if key not in dtypes:
        dtypes[key] = result_dtype(trial)
    if dtypes[key] != operation.result.dtype:
        return False
    operation.kind, operation.arguments, operation.schema = trial.kind, trial.arguments, trial.schema
    return True


def _returns_its_operand(operation: Operation) -> bool:
    """Whether it is a `to` that has nothing to convert, after which export knows the tensor by the result's name."""
    if not operation.is_one_of("to") or operation.arguments.get("copy") or operation.arguments.get("memory_format"):
        return False
    before, after = operation.first.example, operation.result.example
    return before is not None and after is not None and (before.dtype, before.device) == (after.dtype, after.device)


def _mutates_inside(operation: Operation) -> bool:
    """Whether the body of a branch or a loop writes to a tensor."""
    bodies = [each for each in operation.arguments.get("args", ()) if isinstance(each, torch.fx.GraphModule)]
    nested = [each for body in bodies for each in body.modules() if isinstance(each, torch.fx.GraphModule)]
    return any(is_write(node) for body in nested for node in body.graph.nodes) or operation.kind == "wrap_with_autocast"


def is_write(node: torch.fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and node.target is not torch.ops.aten.detach_.default


def base_of(node: Any) -> Any:
    """The node that made the memory which `node` may be a view of."""
    while node.args and isinstance(node.args[0], torch.fx.Node) and _may_alias(node.target):
        node = node.args[0]
    return node


def written_possible_copies(graph: ModelGraph) -> list[Operation]:
    """The operations such as `reshape` for which it matters whether they copy, because a write follows."""
    bases: dict[TensorValue, TensorValue] = {}
    earlier: dict[TensorValue, list[Operation]] = defaultdict(list)
    found: list[Operation] = []
    for operation in graph.operations:
        for value in _written(operation):
            found += earlier.pop(bases.get(value, value), ())
        if operation.has_schema and operation.arguments and _may_alias(target_of(operation)):
            for source in values_in(operation.first)[:1]:
                bases |= dict.fromkeys(operation.outputs, bases.get(source, source))
                if operation.is_one_of(*_VIEWS_IF_POSSIBLE) or operation.arguments.get("memory_format"):
                    earlier[bases.get(source, source)].append(operation)
    return found


def remove_mutation(graph: ModelGraph) -> bool:
    """Returns False if some write could be seen through another tensor. The graph is then half changed, and unusable.

    The pass walks the operations in order, and groups the values that may share memory. A write becomes pure if its
    target is local to the call or is one of the graph's buffers itself, and no other member of the group is read later.
    Writes among constants stay as they are, since folding runs them in PyTorch.
    """
    last_use = {value: position for position, each in enumerate(graph.operations) for value in each.inputs}
    last_use |= dict.fromkeys([*graph.roots, *graph.state], len(graph.operations))
    memories: dict[TensorValue, _AliasGroup] = {}
    foldable: set[TensorValue] = set()
    newest: dict[TensorValue, TensorValue] = {}
    versions: set[TensorValue] = set()  # of buffers, after writes to them
    dtypes: dict[Hashable, ElementType | None] = {}

    def memory(value: TensorValue) -> _AliasGroup:
        return memories.get(value) or memories.setdefault(value, _AliasGroup([value], outlives_call=True))

    def current(leaf: Any) -> Any:
        while isinstance(leaf, TensorValue) and leaf in newest:
            leaf = newest[leaf]
        return leaf

    for position, operation in enumerate(graph.operations):
        if newest:
            operation.arguments = map_leaves(current, operation.arguments)
        if not operation.has_schema and _mutates_inside(operation):
            return False
        if _returns_its_operand(operation) and (operation.first in graph.state or operation.first in versions):
            newest[operation.result] = operation.first
            continue
        folds = can_fold(operation, lambda value: value.constant is not None or value in foldable)
        if written := _written(operation):
            shared = memory(written[0])
            is_buffer = written[0] in graph.state or written[0] in versions
            if (shared.outlives_call and not is_buffer) or written != [operation.first]:
                return False
            is_seen = any(last_use.get(other, 0) > position for other in shared.members if other is not written[0])
            if not is_seen and _make_pure(operation, dtypes):
                newest[written[0]] = operation.result
                if is_buffer:
                    versions.add(operation.result)
                    # A check's output is named after its operation, so this takes the name that PyTorch would give.
                    operation.name = re.sub(r"_(_\d+)?$", r"\1", operation.name)
                last_use[operation.result] = max(last_use.get(operation.result, 0), last_use.pop(written[0]))
            # A constant that is a lazy conjugate becomes an array of its own, which a later write wouldn't reach.
            elif not folds or shared.read_at_run_time or any(each.dtype.kind == "complex" for each in shared.members):
                return False
        joined = _AliasGroup(operation.outputs)
        if _may_alias(target_of(operation)):
            is_view = operation.has_schema and all(each.alias_info for each in target_of(operation)._schema.returns)
            for value in values_in(operation.first) if is_view and operation.arguments else operation.inputs:
                joined = _merged(joined, memory(value), memories)
        memories.update(dict.fromkeys(operation.outputs, joined))
        if folds:
            foldable.update(operation.outputs)
        else:
            for value in operation.inputs:
                memory(value).read_at_run_time = True
    graph.outputs, graph.updates = map_leaves(current, graph.outputs), map_leaves(current, graph.updates)
    graph.updates |= {old: current(old) for old in graph.state if current(old) is not old}
    return True


def _merged(a: _AliasGroup, b: _AliasGroup, memories: dict[TensorValue, _AliasGroup]) -> _AliasGroup:
    small, large = sorted((a, b), key=lambda each: len(each.members))
    if small is not large:
        large.members += small.members
        large.outlives_call |= small.outlives_call
        large.read_at_run_time |= small.read_at_run_time
        memories.update(dict.fromkeys(small.members, large))
    return large
