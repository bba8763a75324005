"""A model keeps the types that autocast gave it when it was compiled."""

import pytest
from nn.support import nn, torch

F = torch.nn.functional
WEIGHT = torch.randn(8, 8)


def products(a):
    rounded = a @ (WEIGHT @ WEIGHT)
    with torch.autocast("cpu", enabled=False):
        exact = a @ a.T
    return rounded, exact, F.mse_loss(rounded, rounded * 2), torch.cat([rounded, a])


def test_autocast_around_compiling_applies_to_every_call_and_variant(device):
    examples = torch.randn(4, 8), torch.randn(1, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        shapes = ({0: torch.export.Dim.AUTO},)
        compiled = nn.compile(
            lambda a: products(a.squeeze(0).reshape(-1, 8)),
            examples[:1],
            dynamic_shapes=shapes,
            fallback=False,
            device=device,
        )
        expected = [products(a) for a in examples]
    for a, wanted in zip(examples, expected):
        found = compiled(a)
        torch.testing.assert_close(found, wanted, rtol=2e-2, atol=2e-2)
        torch.testing.assert_close(found[1], wanted[1])


def test_autocast_around_a_call_leaves_operators_on_the_cpu_alone():
    def chosen(a):
        return torch.cond(a.sum() > 0, lambda a: a @ a.t(), lambda a: torch.special.airy_ai(a) @ a.t(), (a,)) + 1

    a = torch.rand(4, 8)
    with pytest.warns(nn.FallbackWarning):
        compiled = nn.interpret(chosen, (a,))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = compiled(a)
    torch.testing.assert_close(found, a @ a.T + 1)
