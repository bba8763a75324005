"""Weights are constants of the program, yet no change to one is missed, and they are freed with the model."""

import copy
import gc
import weakref

import numpy as np
import pumice as pu
import pytest
from torch_compile.support import assert_like_eager, jit, slow, torch


@pytest.fixture
def compiled_models(monkeypatch):
    """Weak references to the models that the back end compiles."""
    from pumice.apps.nn.model import CompiledModel

    references, original = [], CompiledModel.__init__

    def recording(self, *args, **kwargs):
        references.append(weakref.ref(self))
        original(self, *args, **kwargs)

    monkeypatch.setattr(CompiledModel, "__init__", recording)
    return references


def set_in_place(table, _):
    with torch.no_grad():
        table.weight[3] = 7


COUNTED_CHANGES = {
    "in place": set_in_place,
    "load_state_dict": lambda table, _: table.load_state_dict({"weight": table.weight * 2}),
    "assigned": lambda table, _: table.load_state_dict({"weight": table.weight * 2}, assign=True),
    "new data": lambda table, _: setattr(table.weight, "data", table.weight.data + 1),
}
HIDDEN_CHANGES = {
    "data": lambda table, _: table.weight.data[3, 1].add_(1),
    "older array": lambda _, array: array[3].fill(7),
    "sign of zero": lambda _, array: array[3, :1].fill(-0.0),
}


def check_change_is_seen(change, **options):
    table, rows = torch.nn.Embedding(5001, 3), torch.tensor([3, 5000])
    array = np.from_dlpack(table.weight.detach())
    array[3, 0] = 0
    compiled = jit(table, **options)
    before = compiled(rows).view(torch.int32)
    change(table, array)
    assert not torch.equal(table(rows).view(torch.int32), before)
    assert torch.equal(compiled(rows).view(torch.int32), table(rows).view(torch.int32))


@pytest.mark.parametrize("name", [*HIDDEN_CHANGES, *slow(*COUNTED_CHANGES)])
@pytest.mark.parametrize("mode", [torch.inference_mode, *slow(torch.no_grad)])
def test_no_change_to_a_weight_is_missed(name, mode):
    with mode():
        check_change_is_seen((COUNTED_CHANGES | HIDDEN_CHANGES)[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTED_CHANGES)
def test_changes_that_pytorch_counts_are_seen_despite_a_promise(name):
    with torch.no_grad():
        check_change_is_seen(COUNTED_CHANGES[name], assume_frozen=True)


def test_a_promise_spares_the_comparison():
    linear, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    compiled = jit(linear, assume_frozen=True)
    before = compiled(x)
    linear.weight.data.zero_()
    assert torch.equal(compiled(x), before)


@pytest.mark.parametrize(("options", "compilations"), [({}, 3), ({"freeze": False}, 1)])
def test_a_weight_that_keeps_changing_is_sent_with_each_call(options, compilations, compiled_models):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    model.to(memory_format=torch.channels_last)
    compiled = jit(model, **options)
    for _ in range(6):
        assert_like_eager(model, lambda: torch.randn(1, 3, 5, 5), compiled=compiled)
        model[0].weight.data[2, 1, 0, 2] += 1
        model[1].running_mean.numpy()[1] += 1
    assert len(compiled_models) == compilations


@pytest.mark.slow
def test_a_weight_with_a_nan_is_compiled_once(compiled_models):
    linear = torch.nn.Linear(3, 3)
    linear.bias.data[0] = torch.nan
    assert_like_eager(linear, *[lambda: torch.randn(2, 3)] * 3)
    assert len(compiled_models) == 1


def test_layers_that_share_a_graph_keep_their_own_weights(compiled_models):
    layers = [torch.nn.Linear(4, 4) for _ in range(3)]
    compiled = jit(lambda layer, x: layer(x))
    for layer in layers * 2:
        x = torch.randn(2, 4)
        torch.testing.assert_close(compiled(layer, x), layer(x))
    assert len(compiled_models) == 3


@torch.no_grad()
def test_the_graphs_of_one_model_share_its_weights(compiled_models):
    layers = torch.nn.ModuleList(torch.nn.Linear(64, 64, bias=False) for _ in range(3))

    def model(x):
        return layers[2](layers[0](x) * layers[1](x))

    compiled = jit(model, dynamic=False)
    for rows in 1, 40:
        x = torch.randn(rows, 64)
        torch.testing.assert_close(compiled(x), model(x))
    first, second = (each().parts[0] for each in compiled_models)
    on_device = [set(each._loaded.constant_buffers.values()) for each in (first, second)]
    on_host = [{id(each.data) for each in part.pipeline.sources if hasattr(each, "data")} for part in (first, second)]
    assert on_device[0] == on_device[1] and on_host[0] == on_host[1] and len(on_host[0]) == 2


@pytest.mark.slow
def test_a_tensor_at_a_fixed_address_is_watched_too():
    table = torch.randn(3, 4)
    torch._dynamo.mark_static_address(table, guard=True)

    def scaled(x):
        return x * table

    compiled = assert_like_eager(scaled, lambda: torch.randn(4))
    table.numpy()[1, 2] = 9
    assert_like_eager(scaled, lambda: torch.randn(4), compiled=compiled)


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.linear = step, torch.nn.Linear(4, 4)
        self.register_buffer("state", torch.zeros(3, 4))

    def forward(self, x):
        self.step(self, self.linear(x))
        return self.state.sum(0)


def in_place(module, y):
    module.state.copy_(module.state.roll(1, 0))
    module.state[0] = y


def replaced(module, y):
    module.state = module.state + y


def through_data(module, y):
    module.state.data = module.state + y


def into_data(module, y):
    module.state.data.add_(y)


@pytest.mark.parametrize("step", [in_place, replaced, *slow(through_data, into_data)])
def test_the_modules_own_buffers_change(step, compiled_models):
    model = Stateful(step)
    reference, compiled = copy.deepcopy(model), jit(model)
    with torch.no_grad():
        for x in torch.randn(6, 4):
            torch.testing.assert_close(compiled(x), reference(x))
            torch.testing.assert_close(model.state, reference.state)
    assert len(compiled_models) <= 3


@pytest.mark.slow
def test_batch_norm_in_training_updates_its_statistics():
    model = torch.nn.BatchNorm1d(4)
    reference, compiled = copy.deepcopy(model), jit(model)
    for x in torch.randn(2, 5, 4):
        torch.testing.assert_close(compiled(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("options", [{}, *slow({"assume_frozen": True}, {"freeze": False})])
def test_a_dropped_model_frees_its_weights(options, compiled_models):
    from torch.multiprocessing.reductions import StorageWeakRef

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    storages = [StorageWeakRef(each.untyped_storage()) for each in model.state_dict().values()]
    compiled = jit(model, **options)
    compiled(torch.randn(3, 4))
    del model, compiled
    gc.collect()
    gc.collect()  # the first frees the weights, and so lets go of the programs
    assert all(storage.expired() for storage in storages)
    assert [reference() is None for reference in compiled_models] == [options.get("freeze", True)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "no option 'frozen'"),
        ({"assume_frozen": "no"}, "True or False"),
        ({"assume_frozen": True, "freeze": False}, "Leave out freeze=False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as raised:
        jit(torch.nn.ReLU(), **options)(torch.ones(2))
    assert isinstance(raised.value.inner_exception, pu.ArgumentError)


def test_a_failed_export_leaves_later_compilations_whole(device, compiled_models):
    """PyTorch leaves a hook on every module's buffers, at which Dynamo would break each graph that assigns one."""
    from pumice.apps import nn

    branching = Stateful(lambda module, y: 1 if y.sum() > 0 else 2)
    with pytest.raises(pu.UnsupportedError, match="can't trace"):
        nn.compile(branching, (torch.randn(4),), device=device)
    remembering = Stateful(
        lambda module, y: (module.state.add_(getattr(module, "last", y)), setattr(module, "last", y))
    )
    with pytest.raises(pu.UnsupportedError, match="next call depends"):
        nn.build(remembering, (torch.randn(4),))
    assert not torch.nn.modules.module._global_buffer_registration_hooks
    test_the_modules_own_buffers_change(replaced, compiled_models)
