"""What a model keeps from call to call is kept by the compiled model too, or the model is refused."""

import os

import pumice as pu
import pytest
from nn.support import nn, torch


class Stateful(torch.nn.Module):
    def __init__(self, statement):
        super().__init__()
        self.statement = statement
        self.register_buffer("n", torch.ones(2))
        self.register_buffer("wide", torch.ones(3, 2))
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.plain, self.count, self.calls, self.lazy, self.history = torch.ones(2), 1, 0, None, []

    def forward(self, x):
        before = x if self.lazy is None else x + self.lazy
        names = {"self": self, "x": x, "torch": torch, "before": before}
        exec(self.statement, names)
        return names.get("result", before) + self.n * 2 + self.weight + self.plain * self.count + sum(self.history)


KEPT = [
    "self.n = self.n + x",
    "self._buffers['n'] = self.n + x",
    "self.n, self.wide = self.wide[0], self.n + self.wide * x",
    "self.wide = self.wide.double(); result = self.wide[0] + x",
    "self.n.data += x",
    "self.n.data[0] = x[0]",
    "self.weight.data.add_(x)",
    "old = self.n; self.n = old + x; result = old * 3",
    "self.wide.copy_(x); result = self.wide",
    "self.calls += 1",
    "self.last_input = x; self.n += x",
    "self.plain = self.plain.to(x.dtype)",
    "self.table = self.table if hasattr(self, 'table') else torch.arange(2.0); result = x + self.table",
]
DROPPED = {
    "self.n.data = self.n + x": r"\.data",
    "self.weight.data = self.weight + x": r"\.data",
    "x.data = x + 1": r"\.data",
    "self.weight = torch.nn.Parameter(self.weight + x)": "changes weight ",
    "self.plain = self.plain + x": "changes plain ",
    "self.plain.add_(x)": "changes plain",
    "self.count += 1": "changes count ",
    "self.lazy = x * 2": "changes lazy ",
    "self.history.append(x * 2)": "changes history",
    "self.h = getattr(self, 'h', x * 0); self.h[0] += x[0]; result = self.h": "changes h ",
}


@pytest.mark.parametrize("statement", KEPT)
@torch.no_grad()
def test_state_that_is_kept(statement):
    compiled, reference = nn.interpret(Stateful(statement), (torch.ones(2),)), Stateful(statement)
    for x in torch.randn(3, 2):
        torch.testing.assert_close(compiled(x), reference(x))


@pytest.mark.parametrize("statement", DROPPED)
def test_a_write_that_export_would_drop_is_refused(statement):
    model = Stateful(statement)
    with pytest.raises(pu.UnsupportedError, match=DROPPED[statement]):
        nn.interpret(model, (torch.ones(2),))
    assert (model.count, model.lazy, model.history, model.n.tolist()) == (1, None, [], [1, 1])


def test_an_assignment_to_a_tied_buffer_is_refused():
    model = Stateful("self.n = self.n + x")
    model.plain = model.n
    with pytest.raises(pu.UnsupportedError, match="share no memory"):
        nn.interpret(model, (torch.ones(2),))


SWAP = "self.n, self.wide = self.wide[0], self.n + self.wide * x"


@pytest.mark.parametrize("statement", ["self.n = self.n + x", "self.n.copy_(x + self.n); self.n = self.n * 2", SWAP])
@torch.no_grad()
def test_a_submodule_may_assign_to_its_buffers(statement):
    model, reference = (torch.nn.Sequential(Stateful(statement), Stateful(statement)) for _ in range(2))
    compiled = nn.interpret(model, (torch.ones(2),))
    for x in torch.randn(3, 2):
        torch.testing.assert_close(compiled(x), reference(x))
    assert model[0].n.tolist() == [1, 1]


class Delay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        previous, self.last = self.last, x * 1
        return previous


@pytest.mark.parametrize("wrap", [torch.nn.Sequential, lambda module: module], ids=["inner", "outermost"])
def test_a_result_may_be_the_old_value_of_an_assigned_buffer(wrap):
    compiled = nn.interpret(wrap(Delay()), (torch.ones(2),))
    assert [compiled(torch.full((2,), x))[0] for x in (3.0, 4.0, 5.0)] == [0, 3, 4]


@pytest.mark.parametrize("wrap", [torch.nn.Sequential, lambda module: module], ids=["inner", "outermost"])
@pytest.mark.parametrize("change", ["torch.cat([self.wide, x[None]])", "self.wide[:1] + x", "self.wide.double() + x"])
def test_a_buffer_may_not_change_its_shape_or_type(wrap, change):
    model = wrap(Stateful(f"self.wide = {change}; result = self.wide.sum(0)"))
    with pytest.raises(pu.UnsupportedError, match=r"wide when it is called.*keep their shape and type"):
        nn.interpret(model, (torch.ones(2),))


def test_a_function_is_refused_the_state_of_a_module_that_it_calls():
    model = Stateful("self.n = self.n + x")
    with pytest.raises(pu.UnsupportedError, match=r"changes model\.n "):
        nn.interpret(lambda x: model(x), (torch.ones(2),))
    assert model.n.tolist() == [1, 1]


def test_a_buffer_that_is_copied_to_keeps_its_shape():
    class Copies(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("wide", torch.ones(3, 2))

        def forward(self, x):
            return self.wide.copy_(x)

    x = torch.arange(2)
    compiled = nn.interpret(Copies(), (x,))
    torch.testing.assert_close((compiled(x), compiled.buffers["wide"]), (Copies()(x),) * 2)


@torch.no_grad()
def test_transformers_static_cache(tmp_path):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, **sizes))
    llama.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    model = TorchExportableModuleWithStaticCache(llama.eval(), 1, 8)
    steps = [{"input_ids": torch.tensor([[t]]), "cache_position": torch.tensor([n])} for n, t in enumerate([3, 9, 4])]
    torch.export.save(torch.export.export(model, (), steps[0], strict=False), tmp_path / "llama.pt2")
    compiled = [nn.interpret(model, steps[0], fallback=False), nn.interpret(tmp_path / "llama.pt2", fallback=False)]
    for step in steps:
        torch.testing.assert_close([each(**step) for each in compiled], [model(**step)] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("writes", [False, True])
def test_a_branch_may_hold_a_tensor_literal(writes):
    def model(x):
        y = x * 2
        if writes:
            y[0] = 1
        return torch.cond(y.sum() > 0, lambda y: y + torch.tensor([1.0, 2.0]), lambda y: y * torch.tensor(3.0), (y,))

    compiled = nn.interpret(model, (torch.ones(2),), fallback=False)
    for x, expected in (3.0, [2 if writes else 7, 8]), (-3.0, [3 if writes else -18, -18]):
        assert compiled(torch.full((2,), x)).tolist() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system can't fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_does_not_wait_for_it():
    compiled = nn.interpret(Stateful("self.n += x"), (torch.ones(2),))
    with compiled._buffers_lock:
        if (child := os.fork()) == 0:
            os._exit(compiled._buffers_lock.locked())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("earlier_sizes", [(), (3, 5)])
def test_a_branch_whose_literal_export_has_lost_is_refused(earlier_sizes):
    for size in earlier_sizes:  # These make PyTorch trace later branches for any size.
        torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x * 2, (torch.ones(size),))

    def chosen(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.tensor([1.0, 2.0]), lambda x: x * 2, (x,))

    traced = torch.fx.experimental.proxy_tensor.make_fx(chosen)(torch.ones(2))
    with pytest.raises(pu.UnsupportedError, match="lost the values"):
        nn.interpret(traced, (torch.ones(2),))
