"""Lets torch.export take a graph whose branches and loops are passed plain numbers.

Once a process has run `torch.cond` on several shapes, PyTorch traces the branches of every later one for any size, and
passes them the sizes. In a graph traced for one shape those are plain numbers, and export crashes on them. Loops, maps
and scans behave alike. Export's own tracing has put each number where it is used, so the operand can go.

    cond(p, then, otherwise, (x, 2))    becomes    cond(p, then, otherwise, (x,))
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch._export import utils as export_utils
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node

from .control_flow import CONTROL_FLOW
from .watching import replaced_attributes


def dropping_number_operands() -> AbstractContextManager[None]:
    """Drops them just before export names the bodies' parameters, which is its first step to fail on a number."""
    name_parameters = export_utils._name_hoo_subgraph_placeholders

    def drop_then_name(traced: GraphModule) -> None:
        for module in traced.modules():
            if isinstance(module, GraphModule):
                _drop_number_operands(module)
        name_parameters(traced)

    return replaced_attributes([(export_utils, "_name_hoo_subgraph_placeholders", drop_then_name)])


def _drop_number_operands(module: GraphModule) -> None:
    """Every control flow operator passes its last argument's items to its bodies, as their last parameters."""
    for node in module.graph.nodes:
        is_control_flow = isinstance(node.target, HigherOrderOperator) and node.target.__name__ in CONTROL_FLOW
        if not is_control_flow or all(isinstance(operand, Node) for operand in node.args[-1]):
            continue
        *others, operands = node.args
        for name in {str(each.target) for each in others if isinstance(each, Node) and each.op == "get_attr"}:
            body = getattr(module, name)
            if isinstance(body, GraphModule):
                for parameter, operand in zip(body.graph.find_nodes(op="placeholder")[-len(operands) :], operands):
                    if not isinstance(operand, Node):
                        body.graph.erase_node(parameter)
                body.recompile()
        node.args = (*others, type(operands)(operand for operand in operands if isinstance(operand, Node)))
        module.recompile()
