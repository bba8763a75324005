"""Results require gradients where eager's do, and a backward pass raises or is right."""

import pumice as pu
import pytest
from torch_compile.support import assert_like_eager, graph_break, jit, slow, torch


def leaf():
    return torch.randn(3, 4, requires_grad=True)


def assert_refused(tensor, *inputs):
    with pytest.raises(pu.UnsupportedError, match="inference only"):
        torch.autograd.grad(tensor.sum(), inputs, allow_unused=True) if inputs else tensor.sum().backward()


def test_results_require_gradients_where_eagers_do():
    linear = torch.nn.Linear(4, 2)

    def mixed(x):
        y = linear(x)
        with torch.no_grad():
            inner, view = linear(x), linear.weight[0]
        with torch.enable_grad():
            forced = linear(x) + 1
        return y, y.detach(), y[0], inner, view, forced, x * 2, y.argmax(), linear.weight.t(), linear.bias.detach()

    compiled = assert_like_eager(mixed, lambda: torch.randn(3, 4), leaf)
    with torch.no_grad():
        assert_like_eager(mixed, leaf, compiled=compiled)


def test_a_backward_pass_raises_for_every_source():
    linear, x = torch.nn.Linear(4, 2), leaf()
    y = jit(linear)(x)
    assert_refused(y)
    for source in (x, linear.weight, linear.bias):
        assert_refused(y + source.sum(), source)


def test_a_backward_pass_raises_after_a_write_to_an_argument():
    weight = leaf()
    for written, seen in ((h := weight * 2, h), (total := torch.zeros(3, 4), total), ((g := weight * 2)[:], g)):
        jit(lambda a, w: a.add_(w * w).sum().detach())(written, weight)
        assert_refused(seen)


def test_gradients_that_avoid_the_device_are_right():
    def clip_and_cut(h):
        with torch.no_grad():
            h.clamp_(-1, 1)
        return h[1], h.detach() * 2

    gradients = []
    for function in (clip_and_cut, jit(clip_and_cut)):
        weight = torch.arange(12.0).view(3, 4).requires_grad_()
        h = weight * 3
        row, _ = function(h)
        row.mul_(5)
        gradients.append(torch.autograd.grad(h.sum(), weight))
    torch.testing.assert_close(*gradients)


def test_a_write_through_a_view_of_a_result_enters_its_history():
    t, row = jit(lambda a: (t := a * 2, t[0]))(torch.ones(2, 4))
    weight = torch.ones(4, requires_grad=True)
    row.mul_(weight)
    assert torch.autograd.grad(t.sum(), weight)[0].tolist() == [2] * 4


@pytest.mark.parametrize("overlapping", [False, *slow(True)])
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(overlapping):
    x = torch.randn(3, 4)
    product = x * leaf()
    jit(lambda a, b: a.add_(1) + b)(x, x[0] if overlapping else torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.slow
def test_a_forward_pass_needs_no_derivatives():
    def without_a_backward_pass(x):
        y = x.sigmoid()
        y.add_(1)  # spoils what the sigmoid saved
        graph_break()
        return y.floor_divide(0.25), y

    assert_like_eager(without_a_backward_pass, leaf)


@pytest.mark.slow
def test_the_gradient_mode_is_left_as_eager_leaves_it():
    def switch_off(x):
        torch.set_grad_enabled(False)
        return x * 2

    with torch.enable_grad():
        assert not jit(switch_off)(leaf()).requires_grad
        assert not torch.is_grad_enabled()


def test_forward_mode_derivatives_are_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(pu.UnsupportedError, match="inference only"):
        jit(lambda x: x * 2)(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
