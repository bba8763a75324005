"""Pipelines as PyTorch functions, against PyTorch's own gradients."""

import pumice as pu
import pytest
import torch
from pumice.apps import autograd

y, x = pu.vars("y x")


def softmax(dtype):
    scores, heat = pu.Input("scores", dtype, ("H", "W")), pu.Param("heat", pu.f32 if dtype is pu.bf16 else dtype)
    k, weights, best = pu.RVar("k", "W"), pu.Func("weights", scores.shape, dtype), pu.Func("best", scores.shape[:1])
    weights[y, x] = pu.exp(scores[y, x] / heat) / pu.sum(pu.exp(scores[y, k] / heat), k)
    best[y] = pu.argmax(scores[y, k], k)
    return autograd.function([best, weights]).apply


def test_first_and_second_derivatives(device):
    ours, found = softmax(pu.f64), []
    for run in (lambda scores, heat: ours(scores, heat)[1], lambda scores, heat: (scores / heat).softmax(1)):
        scores = torch.randn(5, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        heat = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
        first = torch.autograd.grad(run(scores.T, heat).square().sum(), (scores, heat), create_graph=True)
        found.append((*first, *torch.autograd.grad(first[0].square().sum(), (scores, heat))))
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_bf16_and_a_plain_number(device):
    scores = torch.randn(5, 9).bfloat16().requires_grad_()
    (ours,) = torch.autograd.grad(softmax(pu.bf16)(scores, 2)[1][:, 0].sum(), scores)
    (theirs,) = torch.autograd.grad((scores.float() / 2).softmax(1)[:, 0].sum(), scores)
    torch.testing.assert_close(ours, theirs)


def test_a_size_that_no_tensor_gives_is_refused():
    ramp = pu.Func("ramp", ("N",))
    ramp[x] = x * pu.Param("slope", pu.f32)
    with pytest.raises(pu.UnsupportedError, match=r"size N.*pu\.Param"):
        autograd.function(ramp)
