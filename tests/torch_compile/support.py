"""Compares `torch.compile(backend="pumice")` with eager in everything that a caller can observe."""

import pytest

torch = pytest.importorskip("torch")

from torch.utils import _pytree as pytree  # noqa: E402

graph_break = torch._dynamo.graph_break


def slow(*values):
    """Each compilation takes most of a second, so the quick run has only one case of each kind."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def jit(function, dynamic=None, fullgraph=False, **options):
    """Compiled with no fallback, so that a test can't pass on the CPU."""
    options = {"fallback": False} | options
    return torch.compile(function, backend="pumice", dynamic=dynamic, fullgraph=fullgraph, options=options)


def observed(*values):
    """Each non-empty tensor's layout and autograd state, and the first tensor that it is or shares a storage with."""
    tensors = [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor) and each.numel()]
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    identities = [id(each) for each in tensors]
    return [
        (each.stride(), each.storage_offset(), each.requires_grad, storages.index(storage), identities.index(id(each)))
        for each, storage in zip(tensors, storages)
    ]


def assert_like_eager(function, *makers, compiled=None, rtol=1e-4, atol=1e-5, **options):
    """Each maker returns the arguments of one call. It is called twice, since the function may write to them."""
    compiled = compiled or jit(function, **options)
    for make in makers:
        calls = []
        for callee in (function, compiled):
            torch.manual_seed(1)
            arguments = make()
            arguments = arguments if isinstance(arguments, tuple) else (arguments,)
            calls.append((arguments, callee(*arguments)))
        expected, found = calls
        torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
        assert observed(found) == observed(expected), f"{observed(found)} is not {observed(expected)}"
    return compiled
