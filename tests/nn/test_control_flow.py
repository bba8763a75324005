"""Branches and loops that depend on data, against eager mode."""

import numpy as np
import pumice as pu
import pytest
from nn.support import slow_but, torch
from pumice.apps import nn
from pumice.apps.nn import long_loops
from pumice.runtime.execution.executable import Executable
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.fx.experimental.proxy_tensor import make_fx

ROWS = ({0: torch.export.Dim("rows")},)


def assert_calls_agree(compiled, model, *calls):
    with torch.no_grad():
        for arguments in calls:
            torch.testing.assert_close(compiled(*arguments), model(*arguments), rtol=1e-4, atol=1e-5)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.ReLU(inplace=True), torch.nn.Linear(32, 8)
        self.expert = torch.nn.Sequential(*layers).eval()

    def forward(self, x):
        y, total = torch.cond(x.mean() > 0, lambda x: (self.expert(x), x.sum(1)), lambda x: (x.sin(), x.amax(1)), (x,))
        return y * total[:, None]


def shrunk_until_small(x):
    return torch.while_loop(lambda n, x: x.abs().max() > 1, lambda n, x: (n + 1, x * 0.9), (torch.tensor(0), x))


def test_a_branch_with_weights_and_a_dynamic_batch(device):
    model = Gated()
    compiled = nn.compile(model, (torch.randn(4, 8),), dynamic_shapes=ROWS, fallback=False)
    assert_calls_agree(compiled, model, *[(torch.randn(rows, 8) + mean,) for rows in (5, 100) for mean in (-1, 1)])
    assert len(compiled.programs) == 1


def test_only_the_chosen_branch_checks_its_indices(device):
    def model(x, at):
        return torch.cond(x.sum() > 0, lambda x: x[at] * 2, lambda x: x[:2] + 1, (x,))

    x = torch.arange(5.0)
    compiled = nn.compile(model, (x, torch.tensor([0, 1])), fallback=False)
    assert_calls_agree(compiled, model, (x, torch.tensor([4, 1])), (-x, torch.tensor([9, 1])))
    with pytest.raises(IndexError, match=r"test_control_flow.py.*out of range"):
        compiled(x, torch.tensor([9, 1]))


def test_predicates_from_sizes_and_items():
    def model(x):
        y = torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,))
        return torch.cond((x > 0).sum().item() % 2 == 0, torch.exp, torch.neg, (y,)) + x.select(0, x.argmax().item())

    compiled = nn.interpret(model, (torch.randn(4),), dynamic_shapes=ROWS, fallback=False)
    assert_calls_agree(compiled, model, *[(torch.rand(n),) for n in (2, 3, 4, 5)])


def test_a_loop_runs_for_as_long_as_its_data_says(device):
    compiled = nn.compile(shrunk_until_small, (torch.ones(3, 5),), dynamic_shapes=ROWS, fallback=False)
    calls = [(torch.rand(7, 5) * scale,) for scale in (0.5, 2, 1e12, 3)]
    assert_calls_agree(compiled, shrunk_until_small, *calls)
    steps, _ = compiled(compiled.device.array(np.full((2, 5), 1e3, np.float32)))
    assert steps.numpy() == 66 and len(compiled.programs) == 1


def counted_to(n, x):
    i, y = torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y.roll(1) + i % 3), (torch.tensor(0), x * 2))
    return i, y + x


def counted_to_a_constant(n, x):
    return torch.while_loop(lambda i, y: i < 40_000, lambda i, y: (i + 1, y.roll(1) + n), (0, x))[1]


def nested(n, x):
    def step(i, y):
        more = torch.cond(i % 2 == 0, lambda y: counted_to(n, y)[1] % 7, lambda y: y + 1, (y,))
        return i + 1, more

    return torch.while_loop(lambda i, _: i < n % 4 + 1, step, (torch.tensor(0), x))


def indexed_after(n, x):
    """While the loop is unfinished, the index is out of range."""
    left, y = torch.while_loop(lambda i, y: i > 0, lambda i, y: (i - 1, y + 1), (n.clone(), x))
    return y[left[None]] + counted_to(n // 50, x)[1]


@pytest.mark.parametrize("model", slow_but([counted_to, nested, indexed_after], 0))
def test_a_loop_too_long_for_one_run_goes_on_from_its_carried_values(device, model, monkeypatch):
    monkeypatch.setattr(long_loops, "MOST_OPERATIONS", 64 * 32)
    example, shapes = (torch.tensor(3), torch.arange(4)), (None, *ROWS)
    compiled = nn.compile(model, example, dynamic_shapes=shapes, fallback=False)
    assert_calls_agree(compiled, model, *[(torch.tensor(n), torch.arange(n % 5 + 2)) for n in (3, 150, 0, 64, 65, 9)])
    found = compiled(torch.tensor(99), compiled.device.array(np.arange(5)))
    found = torch.utils._pytree.tree_map(lambda each: torch.from_numpy(each.numpy()), found)
    torch.testing.assert_close(found, model(torch.tensor(99), torch.arange(5)))


@pytest.mark.slow
@pytest.mark.parametrize("model", [counted_to, counted_to_a_constant])
def test_a_loop_of_40_000_steps(device, model):
    given = torch.tensor(40_001), torch.arange(7)
    assert_calls_agree(nn.compile(model, given, fallback=False), model, given)


@pytest.mark.slow
def test_a_long_scan_a_long_random_walk_and_a_long_search(device, monkeypatch):
    def summed(x):
        return scan(lambda total, row: (total + row, total * 2), x[0] * 0, x)

    def walk(x):
        return torch.while_loop(lambda i, x: i < 400, lambda i, x: (i + 1, x + torch.randn(500)), (torch.tensor(0), x))

    def search(x):
        return torch.while_loop(lambda i: x[i[None]].sum() != 0, lambda i: (i + 1,), (torch.tensor(0),))[0]

    monkeypatch.setattr(long_loops, "MOST_OPERATIONS", 64 * 32)
    compiled = nn.compile(summed, (torch.ones(5, 3),), dynamic_shapes=ROWS, fallback=False)
    assert_calls_agree(compiled, summed, (torch.rand(203, 3),), (torch.rand(6, 3),))
    assert 18 < nn.compile(walk, (torch.zeros(500),), fallback=False)(torch.zeros(500))[1].std() < 22
    compiled = nn.compile(search, (torch.zeros(200),), fallback=False)
    assert compiled(torch.arange(200.0) - 170) == 170
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.ones(200))


def test_a_built_loop_has_a_limit(device):
    run = Executable(nn.build(shrunk_until_small, (torch.ones(2),), max_steps=7), device)
    steps, x = run(np.float32([2, 1]))
    assert steps == 7 and np.allclose(x, np.float32([2, 1]) * 0.9**7)
    with pytest.raises(pu.ArgumentError, match=r"hasn't ended after 7 steps. Give a higher max_steps"):
        run(np.float32([2.2, 1]))
    with pytest.raises(pu.ArgumentError, match="max_steps is 0"):
        nn.build(shrunk_until_small, (torch.ones(2),), max_steps=0)


@pytest.mark.parametrize("ends_early", [False, True])
def test_a_counter_is_a_loops_own_limit(ends_early):
    def model(x):
        def goes_on(i, total):
            return (i <= x.shape[0] + 1) & (total.sum() < 30) if ends_early else i <= x.shape[0] + 1

        return torch.while_loop(goes_on, lambda i, total: (i + 1, total + x.mean(0)), (torch.tensor(2), x.sum(0) * 0))

    pipeline = nn.pipeline(model, (torch.ones(4, 2),), dynamic_shapes=ROWS, max_steps=1)
    for x in torch.ones(3, 2), torch.ones(40, 2):
        torch.testing.assert_close([*map(torch.tensor, pu.interpret(pipeline, x.numpy()))], [*model(x)])


def test_a_copy_of_a_counter_is_not_taken_for_it():
    def model(x):
        start = torch.tensor(0), torch.tensor(7), x
        return torch.while_loop(lambda i, j, x: j < 5, lambda i, j, x: (i + 1, i + 1, x * 2), start)[2]

    assert nn.interpret(model, (torch.ones(1),), fallback=False)(torch.ones(1)) == 1


def test_a_later_step_checks_its_index():
    def model(x, steps):
        return torch.while_loop(lambda i, _: i < steps.sum(), lambda i, total: (i + 1, total + x[i]), (0, x[0] * 0))[1]

    compiled = nn.interpret(model, (torch.ones(3), torch.tensor([2])), fallback=False)
    assert compiled(torch.arange(3.0), torch.tensor([3])) == 3
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.arange(3.0), torch.tensor([4]))


def test_an_int_counter_indexes_and_writes(device):
    def model(x):
        def step(i, h):
            h = h.clone()
            h[i] = h[i - 1] * 0.5 + x[i] * i
            return i + 1, h

        return torch.while_loop(lambda i, h: i < x.shape[0], step, (1, x.clone()))[1]

    run, x = (
        Executable(nn.build(model, (torch.randn(6, 3),), dynamic_shapes=ROWS, max_steps=1), device),
        torch.randn(9, 3),
    )
    for rows in x, x[:2]:
        found, *failures = run(rows.numpy())
        torch.testing.assert_close(torch.from_numpy(found), model(rows))
        assert failures and not any(each > 0 for each in failures)


@pytest.mark.slow
def test_scan_and_map(device):
    class Recurrent(torch.nn.RNNCell):
        def forward(self, x):
            def step(h, row):
                h = torch.tanh(row @ self.weight_ih.T + h @ self.weight_hh.T)
                return h, h.sum(1)

            return scan(step, x.new_zeros(2, 16), x), map_rows(lambda row: row.cumsum(1), x)

    model = Recurrent(4, 16).requires_grad_(False)
    compiled = nn.compile(model, (torch.randn(5, 2, 4),), dynamic_shapes=ROWS, fallback=False)
    assert_calls_agree(compiled, model, (torch.randn(9, 2, 4),))


@pytest.mark.slow
def test_branches_and_loops_nest(device):
    def collatz(n):
        def step(n, count):
            return torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), count + 1

        return torch.while_loop(lambda n, _: n != 1, step, (n, torch.zeros_like(n)))[1]

    def total_steps(n):
        return torch.while_loop(lambda n, _: n > 0, lambda n, s: (n - 9, s + collatz(n)), (n, torch.tensor(0)))[1]

    compiled = nn.compile(total_steps, (torch.tensor(3),), fallback=False)
    assert [compiled(torch.tensor(n)) for n in (0, 27)] == [0, 111 + 20 + 19]


def test_each_step_draws_new_numbers():
    def model(x):
        return torch.while_loop(lambda i, x: i < 100, lambda i, x: (i + 1, x + torch.randn(500)), (torch.tensor(0), x))

    assert 9 < nn.interpret(model, (torch.zeros(500),), fallback=False)(torch.zeros(500))[1].std() < 11


def test_a_body_that_needs_the_cpu_takes_its_loop_there():
    def model(x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, torch.special.airy_ai(x)), (0, x))

    x = torch.randn(4)
    with pytest.warns(nn.FallbackWarning, match="while_loop.*its body has aten.special_airy_ai"):
        assert_calls_agree(nn.interpret(model, (x,)), model, (x,))


def branch_on_sum(x):
    return torch.cond(x.sum() > 0, lambda x: x + x.shape[0], lambda x: x * x.shape[1], (x,))


@pytest.mark.parametrize(
    "model",
    [
        branch_on_sum,
        lambda x: torch.cond(x.mean() < 5, branch_on_sum, lambda x: x - x.shape[1], (x,)),
        lambda x: torch.while_loop(lambda x: x.abs().max() > 0.1, lambda x: (x / x.shape[1],), (x,)),
        lambda x: map_rows(lambda row, whole: row * whole.sum() + whole.shape[0], x, x * 2),
        lambda x: scan(lambda total, row: (total + row + row.shape[0], total * row), torch.zeros_like(x[0]), x),
    ],
    ids=["branch", "nested branch", "loop", "map", "scan"],
)
def test_a_graph_traced_after_runs_on_other_shapes(model):
    model(torch.rand(3, 4))
    model(torch.rand(5, 6))
    x = torch.rand(2, 3)
    traced = make_fx(model)(x)
    passed = [node.args[-1] for node in traced.graph.nodes if isinstance(node.target, torch._ops.HigherOrderOperator)]
    assert any(isinstance(operand, int) for operand in passed[0]), "PyTorch no longer passes sizes as numbers"
    assert_calls_agree(nn.interpret(traced, (x,), fallback=False), model, (x,), (-x,), (x + 9,))


@pytest.mark.slow
def test_torch_compile(device):
    gated = Gated().requires_grad_(False)

    def model(x):
        return shrunk_until_small(gated(x))

    compiled = torch.compile(model, backend="pumice", fullgraph=True, options={"fallback": False})
    assert_calls_agree(compiled, model, *[(torch.randn(4, 8) + mean,) for mean in (-9, 9)])
