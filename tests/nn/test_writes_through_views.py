"""Writes and layouts that PyTorch's own tracing gets wrong, through both front ends."""

import pumice as pu
import pytest
from nn.support import nn, torch


@pytest.fixture(params=["nn.compile", "torch.compile"])
def compiler(request, device):
    def compiled(function, x, dynamic=False):
        options = {"fallback": False, "device": device}
        if request.param == "torch.compile":
            return torch.compile(function, backend="pumice", dynamic=dynamic, options=options)
        shapes = (dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO),) if dynamic else None
        return nn.compile(function, (x,), dynamic_shapes=shapes, **options)

    yield compiled
    torch.compiler.reset()


def assert_same_effects(compiled, function, x):
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close((compiled(ours), ours), (function(theirs), theirs), rtol=0, atol=0)


def test_a_write_through_an_expand_is_exact(compiler):
    def overwritten(x):
        x.expand_as(x).fill_(0.25)
        return x + 1

    x = torch.tensor([1e9, torch.nan, -torch.inf])
    assert_same_effects(compiler(overwritten, x), overwritten, x)


@pytest.mark.parametrize(("size", "step"), [(3, 3), (4, 4), (1, 2), (3, 1)])
def test_a_write_through_unfold_is_right_or_refused(compiler, size, step):
    def windowed(x):
        x.unfold(0, size, step)[..., 0].fill_(7)
        return x + 1

    x = torch.randn(6, 2)
    if size == step == 3:
        assert_same_effects(compiler(windowed, x), windowed, x)
    else:
        # Dynamo wraps an error that is raised while it compiles.
        with pytest.raises((pu.UnsupportedError, torch._dynamo.exc.BackendCompilerFailed), match="unfold"):
            compiler(windowed, x)(x)


def test_as_strided_follows_the_memory_of_a_transposed_tensor(compiler):
    def strided(x):
        t = x * 2
        t.masked_fill_(t > 0, -1.5)
        corner = t.as_strided([2, 2], [1, 2])
        corner.mul_(3)
        return t + 1, corner.as_strided([2], [1]) + 1

    x = torch.randn(3, 5).t()
    assert_same_effects(compiler(strided, x), strided, x)


def test_a_dynamic_axis_that_comes_to_one_is_broadcast(compiler):
    def stretched(x):
        return x[1::3] + x

    compiled = compiler(stretched, torch.randn(3, 2), dynamic=True)
    for x in torch.randn(3, 2), torch.randn(4, 5):
        assert_same_effects(compiled, stretched, x)


def test_a_norm_drops_an_axis_of_one_element(compiler):
    def norm(x):
        return torch.linalg.vector_norm(x, 1, -2)

    x = torch.randn(1, 3)
    assert_same_effects(compiler(norm, x), norm, x)
