"""Lets a branch of `torch.cond` that holds a tensor literal be traced a second time.

The first trace stores the literal as a buffer of the branch. Functionalisation then refuses the buffer, and another
export leaves a fake tensor in its place, which has no elements.

    x + self._tensor_constant0    becomes    x + literal([0, 0, 128, 63], [1], float32)
"""

from __future__ import annotations

import copy

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily


@torch.library.custom_op("pumice::literal", mutates_args=())
def _literal(bits: list[int], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(bits, dtype=torch.uint8).view(dtype).reshape(shape)


_literal.register_fake(lambda bits, shape, dtype: torch.empty(shape, dtype=dtype))


@unset_fake_temporarily()
def without_literals(branch: torch.nn.Module) -> torch.nn.Module:
    """The branch, or a copy of it in which an operator makes each tensor that it held."""
    if not any(True for _ in branch.buffers()):
        return branch
    copied = copy.deepcopy(branch)
    for module in [each for each in copied.modules() if isinstance(each, torch.fx.GraphModule)]:
        for name, tensor in list(module.named_buffers(recurse=False)):
            for node in [each for each in module.graph.find_nodes(op="get_attr") if each.target == name]:
                bits = tensor.flatten().view(torch.uint8).tolist()
                with module.graph.inserting_after(node):
                    made = module.graph.call_function(_literal._opoverload, (bits, list(tensor.shape), tensor.dtype))
                node.replace_all_uses_with(made, propagate_meta=True)
                module.graph.erase_node(node)
            delattr(module, name)
        module.recompile()
    return copied
