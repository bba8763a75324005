"""Horizontal fusion: linear layers that read one input, as those for queries, keys and values do, become one.

    linear(x, q), linear(x, k)    becomes    two slices of linear(x, cat([q, k]))

A weight that is also used in another way is left out, since it would be stored twice. That includes its uses in the
other graphs of a module.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import permutations

import numpy as np

from ..contents import Contents
from .editing import Editor, apply_rule, derived, linear_layer
from .graph import ModelGraph, Operation, TensorValue
from .packed_weights import Weight

Siblings = dict[Operation, Weight]


def layer_weight(operation: Operation, editor: Editor) -> Weight | None:
    """The weight, if this is a linear layer with a constant matrix and an ordinary bias."""
    if operation.kind != "aten::linear.default":
        return None
    weight, bias = operation.arguments["weight"], operation.arguments["bias"]
    is_plain_bias = bias is None or (bias.array is not None and bias.shape == weight.shape[:1])
    return Weight.behind(weight, editor) if len(weight.shape) == 2 and is_plain_bias else None


def merge_sibling_linears(graphs: Sequence[ModelGraph]) -> None:
    found = [_sibling_groups(graph) for graph in graphs]
    # For each constant, the groups that it is in, by their weights. None stands for any other use.
    uses: dict[Contents, set[tuple[Contents, ...] | None]] = defaultdict(set)
    for graph, groups in zip(graphs, found if len(graphs) > 1 else ()):
        members = {each: key for key in map(_key, groups) for each in key}
        arrays = [value.array for operation in graph.operations for value in operation.inputs]
        for each in [Contents(array) for array in arrays if array is not None]:
            uses[each].add(members.get(each))
    for graph, groups in zip(graphs, found):
        agreed = [group for group in groups if all(len(uses[each]) <= 1 for each in _key(group))]
        apply_rule(graph, partial(_merged, {layer: group for group in agreed for layer in group}))


def _key(group: Siblings) -> tuple[Contents, ...]:
    return tuple(Contents(weight.elements) for weight in group.values())


def _sibling_groups(graph: ModelGraph) -> list[Siblings]:
    editor, groups = Editor(graph), defaultdict[object, Siblings](dict)
    for operation in graph.operations:
        weight = layer_weight(operation, editor)
        if weight is not None and weight.row_format and _is_private(operation.arguments["weight"], editor):
            groups[operation.first, weight.row_format][operation] = weight
    return [group for group in groups.values() if len(group) > 1 and not _is_gated_pair(group, editor)]


def _is_gated_pair(group: Siblings, editor: Editor) -> bool:
    """Whether they are the two layers of `activation(gate) * up`. Left apart, that product can join their kernel."""
    if len(group) != 2:
        return False
    for gate, up in permutations(layer.result for layer in group):
        activated = [value for each in editor.readers[gate] if each.inputs == [gate] for value in each.outputs]
        if any(each.is_one_of("mul") and {*each.inputs} & {*activated} for each in editor.readers[up]):
            return True
    return False


def _is_private(weight: TensorValue, editor: Editor) -> bool:
    source = editor.producers.get(weight)
    return len(editor.readers[weight]) == 1 and (source is None or len(editor.readers[source.first]) == 1)


def _merged(groups: dict[Operation, Siblings], operation: Operation, editor: Editor) -> list[Operation] | None:
    if operation not in groups:
        return None
    siblings = groups[operation]
    if operation is not next(iter(siblings)):
        return []
    x, name = operation.first, f"{operation.name}_merged"
    steps, weight = Weight.joined(list(siblings.values())).as_value(operation, f"{name}_weight")
    given = [each.arguments["bias"] for each in siblings]
    biases = [b.array if b else np.zeros(len(w.elements), w.dtype.numpy) for b, w in zip(given, siblings.values())]
    bias = TensorValue.known(f"{name}_bias", np.concatenate(biases)) if any(given) else None
    wide = TensorValue(name, x.dtype, (*x.shape[:-1], weight.shape[0]))
    steps.append(linear_layer(operation, x, weight, bias, wide))
    start = 0
    for sibling, part in siblings.items():
        columns = {"self": wide, "dim": -1, "start": start, "end": start + len(part.elements), "step": 1}
        steps.append(derived(sibling, "aten::slice.Tensor", columns, sibling.result))
        start += len(part.elements)
    return steps
