"""A bad index fails the call from the kernel that uses it, and stops the writes that come after it."""

import numpy as np
import pumice as pu
import pytest
from nn.support import nn, slow_but, torch
from pumice.toolkit import Dispatch

GOOD, BAD = torch.tensor([1, 4, 2]), torch.tensor([1, 5, 2])


def test_the_kernel_that_uses_an_index_checks_it(device):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 8), torch.nn.ReLU()).requires_grad_(False)
    compiled = nn.compile(model, (GOOD,))
    assert len(compiled.program.outputs) == sum(isinstance(each, Dispatch) for each in compiled.program.steps) == 1
    before, failed, after = (compiled(device.array(each)) for each in (GOOD, BAD, GOOD))
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range for an axis of size 5"):
            failed.numpy()
    assert np.array_equal(before.numpy(), model(GOOD)) and np.array_equal(after.numpy(), model(GOOD))
    assert len(nn.build(model, (GOOD,)).outputs) == 2, "the released form has a flag"


def sliced(x, at):
    return x[at][-1] + 1


def not_chosen(x, at):
    return torch.where(at < 5, x[at], 0)


@pytest.mark.parametrize("as_method", slow_but([False, True], 0))
@pytest.mark.parametrize("model", slow_but([sliced, not_chosen], 0))
def test_a_bad_index_fails_even_if_no_result_needs_it(model, as_method):
    x, module = torch.arange(5.0), type("Model", (torch.nn.Module,), {"forward": lambda _, x, at: model(x, at)})()
    compiled = (
        nn.compile_methods(module, {"forward": (x, GOOD)})["forward"] if as_method else nn.compile(model, (x, GOOD))
    )
    assert len(compiled.program.outputs) - compiled.program.hidden_outputs == 1
    with pytest.raises(IndexError, match="out of range"):
        compiled(x, BAD)
    torch.testing.assert_close(compiled(x, GOOD), model(x, GOOD))


class Journal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 4)
        self.register_buffer("rows", torch.zeros(7, 4))
        self.register_buffer("length", torch.tensor([0]))

    def forward(self, tokens, total):
        rows = self.table(tokens)
        self.rows.index_copy_(0, self.length + torch.arange(3), rows)
        self.length += 3
        total[1] += rows.sum()
        return self.rows.sum(0)


@pytest.mark.parametrize("on_device", slow_but([True, False], 0))
@pytest.mark.parametrize("as_method", slow_but([False, True], 0))
@torch.no_grad()
def test_a_failed_call_makes_none_of_its_later_writes(device, as_method, on_device):
    model, expected = Journal(), torch.zeros(2)
    example = GOOD, torch.zeros(2)
    compiled = nn.compile_methods(model, {"forward": example})["forward"] if as_method else nn.compile(model, example)
    total = device.array(expected) if on_device else expected.clone()
    for tokens, size in (GOOD, None), (BAD, 5), (GOOD.flip(0), None), (GOOD, 7):
        if size:
            with pytest.raises(IndexError, match=f"axis of size {size}"):
                compiled(tokens, total).numpy()
        else:
            torch.testing.assert_close(torch.as_tensor(compiled(tokens, total).numpy()), model(tokens, expected))
        torch.testing.assert_close(compiled.buffers, dict(model.named_buffers()))
        torch.testing.assert_close(torch.as_tensor(total.numpy()), expected)


@pytest.mark.slow
@torch.no_grad()
def test_layers_with_counters_of_their_own_are_written_all_or_not_at_all():
    class Layers(torch.nn.ModuleList):
        def forward(self, tokens, total):
            return sum(layer(tokens, total.clone()) for layer in self)

    model, example = Layers(Journal() for _ in range(5)), (GOOD, torch.zeros(2))
    model[3].length += 2
    compiled = nn.compile_methods(model, {"forward": example})["forward"]
    torch.testing.assert_close(compiled(*example), model(*example))
    with pytest.raises(IndexError, match="axis of size 7"):
        compiled(*example)
    torch.testing.assert_close(compiled.buffers, dict(model.named_buffers()))


@pytest.mark.slow
def test_each_check_has_its_own_type_of_error(device):
    def model(a, at):
        torch._assert_async(a.sum() < 100, "A matrix is too large")
        return torch.linalg.cholesky(a)[at]

    compiled = nn.compile(model, (torch.eye(5), GOOD))
    for place in lambda x: x, device.array:
        with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
            compiled(place(-torch.eye(5)), GOOD).numpy()
        for given in (torch.eye(5), BAD), (torch.eye(5) * 99, GOOD):
            with pytest.raises(pu.CheckError) as failure:
                compiled(*map(place, given)).numpy()
            assert not isinstance(failure.value, torch.linalg.LinAlgError)
