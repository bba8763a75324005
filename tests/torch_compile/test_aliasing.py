"""Views, writes and strides, which code after a graph break or outside the function can observe."""

import numpy as np
import pumice as pu
import pytest
from torch_compile.support import assert_like_eager, graph_break, jit, slow, torch

F = torch.nn.functional


def matrix():
    return torch.randn(4, 6)


def inner_block():
    return torch.randn(7, 9)[2:6, 1:7]


def image():
    return torch.randn(2, 3, 5, 4).to(memory_format=torch.channels_last)


def write_through_a_view_after_a_break(a):
    t = a * 2
    r = t[0]
    graph_break()
    r.add_(100)
    return t


def write_to_a_sibling_after_a_break(a):
    left, right = (a + 1).t().chunk(2)
    both = left._base
    graph_break()
    right.zero_()
    return left, both


def write_to_an_argument_after_a_break(a):
    column = a[:, 1]
    doubled = a * 2
    graph_break()
    column.add_(doubled[:, 0])
    return column


def views_of_one_result(a):
    t = a.exp()
    return t, t.detach(), t[1:, ::2], t.expand(2, -1, -1), t.view(torch.int32), t.unbind(1)[2], t.diagonal()


def equal_results_stay_apart(a):
    return a + 1, a + 1, a.clone(), torch.zeros(3), torch.zeros(3), a.contiguous(), a.to(torch.float32)


def views_of_a_changed_argument(a):
    row = a[1]
    a.mul_(3)
    row.add_(1)
    return a, row, a.t()[2:], a.sum()


def views_of_a_changed_result(a):
    t = a.t() * 2
    t[1].sub_(5)
    t[:, 1:3].copy_(a.t()[:, :2])
    return t[2:], t


def only_views(a):
    return a[1:], a.t(), a.detach()


def reshaped_in_place(a):
    t = a + 1
    kept = t[0]
    return t.t_().unsqueeze_(0), kept


def result_with_gaps(a):
    return torch.empty_strided(a.shape, (20, 2)).copy_(a)


@pytest.mark.parametrize("dynamic", [False, *slow(True)])
@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view_after_a_break,
        views_of_one_result,
        views_of_a_changed_argument,
        equal_results_stay_apart,
        *slow(write_to_a_sibling_after_a_break, write_to_an_argument_after_a_break, views_of_a_changed_result),
        *slow(only_views, reshaped_in_place, result_with_gaps),
    ],
)
def test_results_alias_as_eagers_do(function, dynamic):
    moved_block = lambda: torch.randn(7, 9)[1:5, 3:9]  # noqa: E731
    assert_like_eager(function, matrix, inner_block, moved_block, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, *slow(True)])
def test_a_channels_last_result_can_be_viewed_after_a_break(dynamic):
    def pixels(x):
        padded = F.pad(x, (1, 1, 1, 1))
        graph_break()
        return padded.permute(0, 2, 3, 1).view(-1, 3), padded

    assert_like_eager(pixels, image, dynamic=dynamic)


@pytest.mark.slow
def test_results_have_eagers_strides():
    def layouts(x):
        pooled = F.adaptive_avg_pool2d(x, 1)
        return x.relu(), x.contiguous(), x.transpose(0, 3) + 1, pooled, x[:, :1] * 2, x[:0] + 1, torch.cat([x, x], 1)

    assert_like_eager(layouts, image, lambda: image().contiguous())


@pytest.mark.parametrize("dynamic", [False, *slow(True)])
def test_strides_are_eagers_where_pytorchs_fake_operators_give_others(dynamic):
    norm = torch.nn.BatchNorm1d(3).eval()

    def layouts(x, rows):
        return x.roll(1, 2), F.channel_shuffle(x, 3), F.logsigmoid(x), norm(rows.transpose(1, 2))

    assert_like_eager(layouts, lambda: (image(), torch.randn(2, 5, 3)), dynamic=dynamic)


@pytest.mark.slow
def test_a_copy_that_depends_on_the_layout_is_made_only_when_eager_makes_it():
    assert_like_eager(lambda x: x.contiguous().relu_() + x, lambda: torch.randn(4, 4), lambda: torch.randn(4, 4).t())


def test_a_write_keeps_a_tensors_strides():
    def writes(a):
        t, u, v = a * 2, a * 3, a.t() * 4
        t.masked_fill_(t > 0, 1)
        u.t().cumsum_(0)
        torch.add(a, 1, out=v)
        a.tril_()
        return [(each, each[1], each.t().reshape(-1)) for each in (t, u, v, a, a + 1)]

    assert_like_eager(writes, lambda: torch.randn(4, 4).t(), lambda: torch.randn(4, 8)[:, ::2])


def test_dropout_that_is_off_returns_its_input():
    bias = torch.randn(6, requires_grad=True)

    def shifted(a):
        t = a * 2
        dropped = F.dropout(t, 0.5, training=False).add_(bias)
        return t, dropped, torch.dropout(a, 0.0, True).mul_(2)

    assert_like_eager(shifted, matrix)


def cut(*views):
    def make():
        whole = torch.randn(6, 4)
        return tuple(view(whole) for view in views)

    return make


@pytest.mark.parametrize("dynamic", [False, *slow(True)])
@pytest.mark.parametrize("first", [0, *slow(1)])
def test_arguments_may_overlap_in_any_call(first, dynamic):
    def shift(a, b, gain):
        a.add_(1)
        seen = b * gain
        b.mul_(2)
        return seen + a, a[0]

    makers = [
        lambda: (torch.randn(3, 4), torch.randn(3, 4)),
        cut(lambda x: x[:3], lambda x: x[1:4]),
        cut(lambda x: x[2:5], lambda x: x[:3]),
        cut(lambda x: x[:3], lambda x: x[3:]),
        cut(lambda x: x[:3], lambda x: x[:3].detach()),
    ]
    calls = [lambda make=make: (*make(), 0.5) for make in makers[first:] + makers[:first]]
    assert_like_eager(shift, *calls, dynamic=dynamic)


@pytest.mark.slow
def test_one_tensor_may_be_passed_twice():
    def accumulate(a, b):
        a.add_(b)
        return a * b

    assert_like_eager(accumulate, lambda: (matrix(), matrix()), lambda: (matrix(),) * 2)


@pytest.mark.slow
def test_overlapping_arguments_may_differ_in_type():
    def flip_sign(bits, x):
        bits.bitwise_xor_(-(2**31))
        return x + 1

    assert_like_eager(flip_sign, cut(lambda x: x.view(torch.int32)[1:], lambda x: x))


def test_an_overlap_that_pytorch_cannot_see_is_refused():
    array = np.arange(8, dtype=np.float32)
    with pytest.raises(pu.ArgumentError, match=r"share memory.*clone"):
        jit(lambda a, b: a.add_(1) + b)(torch.from_numpy(array[:6]), torch.from_numpy(array[2:]))
    assert array.tolist() == list(range(8))


@pytest.mark.parametrize("offset", [1, *slow(None)])
def test_as_strided_reads_the_memory_around_an_argument(offset):
    starts = [cut(lambda x, row=row: x[row : row + 2]) for row in (0, 2)]
    assert_like_eager(lambda x: x.as_strided((3, 2), (2, 1), offset) * 2, lambda: torch.randn(2, 4), *starts)


@pytest.mark.slow
def test_as_strided_sees_a_write_to_an_argument():
    assert_like_eager(lambda x: x.add_(1).as_strided((3, 2), (2, 1), 5) * 2, cut(lambda x: x[2:]))


@pytest.mark.slow
def test_a_write_to_the_memory_around_an_argument_is_refused():
    with pytest.raises(pu.UnsupportedError, match="Pass clones"):
        jit(lambda x: x.as_strided((2, 2), (1, 2)).add_(1))(matrix()[2:])


@pytest.mark.slow
def test_arguments_can_be_swapped():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    assert_like_eager(swap, lambda: (matrix(), inner_block()))
