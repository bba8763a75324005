"""Splits AOTAutograd's graph into what the device computes and what stays in PyTorch around it.

The device gives dense arrays that share nothing. Eager's results may be views of each other or of an argument, and
later code can tell. So the device computes only the tensors that own their memory, in the layout that eager gives
them, and the views are taken in PyTorch, where they cost nothing. Writes to arguments stay there too.

    t = a * 2                        t, new_b = on_device(a, b)
    new_b = b + 1        becomes     b.copy_(new_b)
    b.copy_(new_b)                   return t, t[0]
    return t, t[0]
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from ..importer.pytorch.branches import without_literals
from .composites import VIEW_OPERATORS, restore_composites
from .layouts import ResultLayout, SymbolTable
from .settings import BackendSettings
from .variants import ArgumentRole, DeviceGraph

aten = torch.ops.aten
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_BY_ADDRESS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def written_inputs(graph: Graph) -> set[Node]:
    return {node.all_input_nodes[0] for node in graph.nodes if _is_write(node)}


def addressed_inputs(graph: Graph) -> set[Node]:
    owners = {_owner(node.args[0]) for node in graph.nodes if node.target in _BY_ADDRESS}
    inputs = {node for node in owners if node.op == "placeholder"}
    # Any other tensor may be what an input holds after a write.
    return inputs if inputs == owners else inputs | written_inputs(graph)


def partitioned(
    module: GraphModule, roles: Mapping[Node, ArgumentRole], settings: BackendSettings
) -> Callable[..., Any]:
    """A function that takes the graph's inputs as one list, which is how AOTAutograd calls it."""
    graph = module.graph
    restore_composites(graph)
    placeholders = graph.find_nodes(op="placeholder")
    writes = [node for node in graph.nodes if _is_write(node)]
    # The graph's views of an argument's new value are, to the caller, views of the argument.
    stored_in = {node.args[1]: node.args[0] for node in writes if node.target is aten.copy_.default}
    scalars = _scalar_arithmetic(graph, roles)
    before = {*placeholders, *scalars}
    visible = [*graph.output_node().all_input_nodes]
    visible += [source for node in writes if node.target is not aten.copy_.default for source in node.all_input_nodes]
    views, owners = _views_and_owners(visible, {*before, *stored_in, *writes})
    results = [*owners, *stored_in]
    layouts = [ResultLayout(node.meta.get("val")) for node in owners] + [ResultLayout(None)] * len(stored_in)

    inputs, pure = _device_module(module, before, writes, results, layouts)
    input_roles = [ArgumentRole.FLOAT if node in scalars else roles.get(node, ArgumentRole.DATA) for node in inputs]
    on_device = DeviceGraph(pure, [node.meta["val"] for node in inputs], input_roles, settings)
    symbols = SymbolTable([node.meta.get("val") for node in placeholders])

    def compute(arguments: Sequence[Any], *operands: Any) -> list[Any]:
        sizes = symbols.bind(arguments)
        return [layout.restore(computed, sizes) for layout, computed in zip(layouts, on_device(operands))]

    outer = Graph()
    copies = {node: outer.placeholder(node.name) for node in placeholders}
    _copy_nodes(outer, scalars, copies)
    computed = outer.call_function(compute, ([*map(copies.get, placeholders)], *map(copies.get, inputs)))
    values = {node: outer.call_function(operator.getitem, (computed, index)) for index, node in enumerate(results)}
    copies |= values | {new: copies[argument] for new, argument in stored_in.items()}
    # Views that are taken under `no_grad` could never take part in autograd later, as eager's can.
    outer.call_function(torch._C._set_grad_enabled, (True,))
    _copy_nodes(outer, [node for node in graph.nodes if node in views], copies)
    outer.call_function(torch._C._set_grad_enabled, (False,))
    for node in writes:
        copies[node] = outer.node_copy(node, copies.__getitem__)
        if node.target is aten.copy_.default:
            copies[node].update_arg(1, values[node.args[1]])
    outer.node_copy(graph.output_node(), copies.__getitem__)
    forward = GraphModule(torch.nn.Module(), outer).forward

    def run(arguments: list[Any]) -> Any:
        # Whatever modes and `__torch_function__` do to the function was traced into the graph already.
        with torch.no_grad(), torch._C.DisableTorchFunction(), _disable_current_modes():
            return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_write(node: Node) -> bool:
    is_mutable = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return is_mutable and node.all_input_nodes[0].op == "placeholder"


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and (node.target.is_view or node.target is aten._unsafe_view.default)  # type: ignore[union-attr]


def _owner(node: Node) -> Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _NUMBERS)


def _scalar_arithmetic(graph: Graph, roles: Mapping[Node, ArgumentRole]) -> dict[Node, None]:
    """The nodes that stand for Python's own arithmetic on the function's ints, floats and sizes, in order.

    AOTAutograd spells arithmetic on floats with 0-d tensors of f64, which many devices lack.
    """
    floats = {node for node, role in roles.items() if role is ArgumentRole.FLOAT}
    found: dict[Node, None] = {}

    def is_known_number(node: Node) -> bool:
        return _is_number(node) and (node.op == "placeholder" or node in found)

    for node in graph.nodes:
        if node.op != "call_function":
            continue
        operands = node.all_input_nodes
        if _is_number(node):
            reads_data = node.target is aten._local_scalar_dense.default and operands[0] not in floats
            if not reads_data and all(each.op == "placeholder" or each in found for each in operands):
                found[node] = None
        elif _is_float_arithmetic(node) and all(each in floats or is_known_number(each) for each in operands):
            floats.add(node)
            found[node] = None
    return found


def _is_float_arithmetic(node: Node) -> bool:
    """Dynamo returns a float as a `scalar_tensor`. The rest is added after tracing, and so has no origin."""
    if node.target is aten.scalar_tensor.default and node.all_input_nodes:
        return True
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and example.ndim == 0 and "original_aten" not in node.meta


def _views_and_owners(visible: Iterable[Node], available: set[Node]) -> tuple[set[Node], list[Node]]:
    """Follows views back from the nodes that the caller sees, to the tensors and numbers that they are made from."""
    views: set[Node] = set()
    owners: dict[Node, None] = {}
    pending = list(visible)[::-1]
    while pending:
        node = pending.pop()
        if node in available or node in views:
            continue
        if _is_view(node):
            views.add(node)
            pending += node.all_input_nodes
        else:
            owners[node] = None
    return views, list(owners)


def _device_module(
    module: GraphModule, before: set[Node], writes: list[Node], results: list[Node], layouts: list[ResultLayout]
) -> tuple[list[Node], GraphModule]:
    """The module that computes `results`, with their axes in memory order, and the nodes that are its inputs."""
    nodes = list(module.graph.nodes)
    # A node without users is there for its effect: it checks something, or draws random numbers.
    needed = {node for node in nodes if not node.users and node.op == "call_function"} - {*before, *writes}
    needed.update(results)
    for node in reversed(nodes):
        # Arithmetic on sizes is repeated on this side, since export must see how sizes are related.
        if node in needed and (node not in before or _is_number(node)):
            needed.update(node.all_input_nodes)
    given = [node for node in nodes if node in needed and node in before]
    tensors = [node for node in given if not _is_number(node)]
    axes = {
        extent.node.expr: (node, axis)
        for node in tensors
        for axis, extent in enumerate(node.meta["val"].shape)
        if isinstance(extent, torch.SymInt)
    }
    numbers = [node for node in given if _is_number(node) and node.op == "placeholder"]
    extents = {node: axes.get(node.meta["val"].node.expr) for node in numbers if type(node.meta["val"]) is torch.SymInt}
    inputs = tensors + [node for node in numbers if not extents.get(node)]

    pure = Graph()
    copies = {node: pure.placeholder(node.name) for node in inputs}
    for node, extent in extents.items():
        if extent:
            copies[node] = pure.call_function(aten.sym_size.int, (copies[extent[0]], extent[1]))
    _copy_nodes(pure, [node for node in nodes if node in needed and node not in copies], copies)
    pure.output([layout.in_memory_order(copies[node]) for node, layout in zip(results, layouts)])
    for node in pure.nodes:
        # In a pure graph a view may as well be a copy, and then it doesn't depend on how its operand is laid out.
        if node.target in VIEW_OPERATORS:
            node.target = aten.reshape.default
        node.meta = {"stack_trace": node.meta["stack_trace"]} if node.meta.get("stack_trace") else {}
    device_module = GraphModule(module, pure)
    for name, branch in list(device_module.named_children()):
        setattr(device_module, name, without_literals(branch))
    return inputs, device_module


def _copy_nodes(graph: Graph, nodes: Iterable[Node], copies: dict[Node, Node]) -> None:
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
