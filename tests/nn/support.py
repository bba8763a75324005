"""Shared by the tests of the PyTorch path."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from pumice.apps import nn  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples" / "models"


def assert_like_pytorch(function, *inputs, run=nn.interpret, rtol=None, atol=None, **options):
    """Compiles a module or a function with no fallback, and compares one call. Returns the compiled model."""
    compiled = run(function, inputs, fallback=False, **options)
    with torch.no_grad():
        expected = function(*[each.clone() if isinstance(each, torch.Tensor) else each for each in inputs])
    torch.testing.assert_close(compiled(*inputs), expected, rtol=rtol, atol=atol, equal_nan=True)
    return compiled


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def slow_but(cases, *quick):
    """Parameters of which only those at these positions run in `make test`."""
    return [each if n in quick else pytest.param(each, marks=pytest.mark.slow) for n, each in enumerate(cases)]
