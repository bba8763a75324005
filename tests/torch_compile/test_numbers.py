"""Sizes, ints and floats that change from call to call."""

import numpy as np
import pumice as pu
import pytest
from torch_compile.support import assert_like_eager, graph_break, jit, slow, torch

F = torch.nn.functional


def of_sizes(*sizes):
    return [lambda size=size: torch.randn(size, 4) for size in sizes]


def pad_if_odd(x):
    return F.pad(x, (0, 0, 0, len(x) % 2)).reshape(-1, 8).sum(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(0).softmax(0),
        *slow(pad_if_odd, lambda x: x[1:-1].squeeze(0).t() * 2),
        *slow(lambda x: (x[::2] + 1).t().contiguous().flatten().cumsum(0)),
    ],
)
def test_every_size_gives_eagers_result(function):
    assert_like_eager(function, *of_sizes(6, 5, 1, 0, 2, 3, 4), dynamic=True)


def test_sizes_leave_a_graph_exactly():
    def arithmetic(x):
        y, n = x[1:] * 2, x.shape[0]
        numbers = n * 10**12, y.numel() ** 9, n / 3, n**0.5, n % 2 == 0, -n
        graph_break()
        return y, numbers

    compiled = jit(arithmetic, dynamic=True)
    for rows in (6, 50_001):
        x = torch.randn(rows, 4)
        found, expected = compiled(x)[1], arithmetic(x)[1]
        assert [(type(each), each) for each in found] == [(type(each), each) for each in expected]


@pytest.mark.slow
def test_an_int_argument_may_have_any_value():
    values = 3, 5, 0, 1, -4, 2**31, -(2**40)
    makers = [lambda n=n: (torch.arange(4), n) for n in values]
    assert_like_eager(lambda x, n: (x + n, x * (n // 2), n - 1), *makers, dynamic=True)


@pytest.mark.slow
def test_an_int_argument_may_be_a_size_or_an_index():
    makers = [lambda n=n: (torch.randn(8, 4), n) for n in (3, 5, 1, 0, -2)]
    assert_like_eager(lambda x, n: (x[:n] * 2, x[n] + 1, x[n:]), *makers, dynamic=True)


def test_floats_that_change_stay_on_the_device():
    def scaled_norm(x, eps, gain):
        return F.layer_norm(x, (4,), eps=eps) * gain + (gain / 2 + len(x)), x > gain, gain * 3

    values = (0.1, 2.0), (0.1, 3.0), (0.1, -0.25), (0.5, 4.0), (0.1, 2.0)
    makers = [lambda floats=floats: (torch.randn(3, 4), *floats) for floats in values]
    assert_like_eager(scaled_norm, *makers, dynamic=True)


@pytest.mark.slow
def test_numpy_arrays_and_scalars_are_data():
    def scaled(array, gain):
        return torch.from_numpy(array * gain).float()

    compiled = jit(scaled)
    for gain in np.float64([2, 3]):
        torch.testing.assert_close(compiled(np.arange(4.0), gain), scaled(np.arange(4.0), gain))


def test_a_changing_float_keeps_its_operators_keywords():
    makers = [lambda step=step: (torch.randn(3, 4), step) for step in (0.5, 1.5, 2.5)]
    assert_like_eager(lambda x, step: torch.add(x, step, alpha=3) + torch.sub(x, step, alpha=-2), *makers)


@pytest.mark.slow
def test_sizes_may_depend_on_the_data():
    def positives(x):
        found = (x * 2)[x[:, 0] > 0]
        return found.t() + 1, found[:, 1:], found.shape[0], x.argmax().item()

    capturing = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
    with capturing, pytest.warns(UserWarning, match="on the CPU"):
        assert_like_eager(positives, *of_sizes(9), lambda: torch.ones(9, 4), fullgraph=True, fallback=True)


def test_an_empty_axis_is_refused_where_eager_refuses_it():
    with pytest.raises(pu.ArgumentError, match=r"min\.dim can't take an empty tensor"):
        jit(lambda x: x.min(1).indices, dynamic=True)(torch.ones(2, 0))
