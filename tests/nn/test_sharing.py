"""What shares its elements with what: results, arguments, buffers and weights."""

import pumice as pu
import pytest
from nn.support import assert_like_pytorch, nn, torch


def remember_then_write(x):
    old = x.clone()
    x.add_(1)
    return old


def test_a_copy_of_an_argument_survives_a_write_to_it(device):
    compiled = assert_like_pytorch(remember_then_write, torch.randn(4), run=nn.compile, device=device)
    resident = device.array(torch.zeros(4).numpy())
    assert compiled(resident).numpy().tolist() == [0] * 4
    assert resident.numpy().tolist() == [1] * 4


def test_results_can_be_changed_one_by_one():
    x = torch.zeros(2)
    results = nn.interpret(lambda x: (x.clone(), x + 1, x + 1), (x,))(x)
    for each in results:
        each += 10
    assert [each[0] for each in (x, *results)] == [0, 10, 11, 11]


def test_an_argument_that_is_written_may_not_overlap_another():
    compiled, both = nn.interpret(lambda x, y: x.add_(1) + y, (torch.zeros(2), torch.zeros(2))), torch.zeros(4)
    with pytest.raises(pu.ArgumentError, match="shares its elements"):
        compiled(both[:2], both[1:3])
    assert compiled(both[::2], both[1::2]).tolist() == [1, 1]


def test_a_buffer_and_an_argument_may_have_one_name():
    class Accumulator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2))

        def forward(self, total):
            return self.total.add_(total) * 2

    x = torch.ones(2)
    compiled = nn.interpret(Accumulator(), (x,))
    assert [compiled(x)[0], compiled(x)[0], x[0]] == [4, 6, 1]


def test_weights_that_the_cpu_reads_are_copied_too():
    class Solver(torch.nn.Linear):
        def forward(self, x):
            return torch.linalg.solve(x, self.weight), self.bias

    model, x = Solver(3, 3), torch.eye(3) * 2
    expected = model.weight.detach() / 2, model.bias.detach().clone()
    with pytest.warns(nn.FallbackWarning):
        compiled = nn.interpret(model, (x,))
    model.weight.data.zero_(), model.bias.data.zero_()
    torch.testing.assert_close(compiled(x), expected)


def test_a_fallback_gets_the_layout_that_the_model_asked_for():
    def as_complex(x, y):
        return torch.view_as_complex(x.contiguous()), torch.view_as_complex(y.clone())

    inputs = torch.randn(2, 5).t(), torch.randn(3)[1:]
    with pytest.warns(nn.FallbackWarning):
        torch.testing.assert_close(nn.interpret(as_complex, inputs)(*inputs), as_complex(*inputs))


def test_a_write_to_tied_buffers_is_refused():
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = torch.nn.Buffer(torch.ones(2))

        def forward(self, x):
            self.a.add_(x)
            return self.b * 2

    with pytest.raises(pu.UnsupportedError, match="shares no memory"):
        nn.interpret(Tied(), (torch.ones(2),))
