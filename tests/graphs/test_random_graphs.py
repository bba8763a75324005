"""Random graphs give eager's results, and the fuzzer notices when they don't."""

import random

import pytest

torch = pytest.importorskip("torch")

import pumice as pu  # noqa: E402
from fuzz.long_run import case_count, run_seed  # noqa: E402
from graphs.checking import check  # noqa: E402
from graphs.drawing import draw  # noqa: E402
from graphs.program import Call, ErrorBound, Line, RandomGraph  # noqa: E402
from graphs.shrinking import shrunk  # noqa: E402
from graphs.sweep import summary  # noqa: E402
from pumice.apps import nn  # noqa: E402
from pumice.apps.nn import registry  # noqa: E402


def checked(seed, **choices):
    graph = draw(seed, **choices)
    outcome = check(graph)
    if outcome.status == "failed":
        pytest.fail(f"{outcome.detail}\n\n{graph.source()}", pytrace=False)
    return graph, outcome


@pytest.mark.parametrize("seed", [4, 7, 8, 9, 11, 12, 14, 18])
def test_seeded_graphs(seed):
    _, outcome = checked(seed)
    assert outcome.status == "passed", outcome.detail


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(4))
def test_many_graphs(batch, record_property):
    first = random.Random(f"{run_seed()}/{batch}").randrange(10**9)
    finished = [checked(seed) for seed in range(first, first + case_count(1000) // 4)]
    record_property("fuzz", summary(finished))


def small_graph(dtype, frontend="nn.compile"):
    statements = (
        Line("t0 = x0.flip(0)", "t0"),
        Line("t1 = t0.tanh()", "t1", ErrorBound.RELATIVE),
        Line("t2 = t1.t()", "t2"),
    )
    calls = (Call((f"data(0, [5, 7], {dtype})",)),) * 2
    dynamic = ((),) if frontend == "nn.compile" else False
    return RandomGraph(0, frontend, "native", "no_grad", dynamic, calls, (), statements, ("t2",))


@pytest.fixture
def spoil_tanh(monkeypatch):
    monkeypatch.setitem(registry._definitions, "aten::tanh", registry.lookup("aten::tanh"))
    return lambda error: nn.operator("tanh")(lambda x: nn.pointwise(lambda value: pu.tanh(value) * (1 + error), x))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-6), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_a_small_error_is_noticed(dtype, error, spoil_tanh):
    assert check(small_graph(dtype)).status == "passed"
    spoil_tanh(error)
    assert "result 0 differs" in check(small_graph(dtype)).detail


def test_a_failure_shrinks_to_a_program_that_shows_it(spoil_tanh):
    spoil_tanh(0.01)
    graph = small_graph(torch.float32)
    smallest, _ = shrunk(graph, check(graph))
    assert [statement.text for statement in smallest.statements] == ["t1 = x0.tanh()"]
    with pytest.raises(AssertionError, match="not close"):
        exec(smallest.source(), {})


def test_a_silent_fallback_is_noticed(monkeypatch):
    monkeypatch.setattr(RandomGraph, "compiling_source", lambda _: "model")
    assert "ran flip, tanh on the CPU" in check(small_graph(torch.float32, "torch.compile")).detail
