"""What shares its elements with what: results, arguments, buffers and weights."""

import gc
import weakref

import numpy as np
import pumice as pu
import pytest
from nn.support import assert_like_pytorch, nn, torch
from torch.multiprocessing.reductions import StorageWeakRef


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
    with pytest.raises(pu.ArgumentError, match="which is expanded"):
        compiled(both[:1].expand(2), both[2:])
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
            return torch.linalg.eigvalsh(self.weight + x), self.bias

    model, x = Solver(3, 3), torch.eye(3) * 2
    expected = model(x)[0].detach(), model.bias.detach().clone()
    with pytest.warns(nn.FallbackWarning):
        compiled = nn.interpret(model, (x,))
    model.weight.data.zero_(), model.bias.data.zero_()
    torch.testing.assert_close(compiled(x), expected)


def test_a_fallback_gets_the_layout_that_the_model_asked_for():
    def as_complex(x, y):
        return torch.view_as_complex(x.contiguous()), torch.view_as_complex(y.clone())

    inputs = torch.randn(2, 5).double().t(), torch.randn(3).double()[1:]  # There is no complex128 on the device.
    with pytest.warns(nn.FallbackWarning):
        torch.testing.assert_close(nn.interpret(as_complex, inputs)(*inputs), as_complex(*inputs))


class Tied(torch.nn.Module):
    def __init__(self, second):
        super().__init__()
        self.register_buffer("a", torch.ones(2))
        self.register_buffer("b", second(self.a))

    def forward(self, x):
        self.a.add_(x)
        return self.b * 2


def test_a_write_to_a_buffer_is_seen_under_its_other_name():
    compiled = nn.interpret(Tied(lambda a: a), (torch.ones(2),))
    assert [compiled(torch.ones(2))[0] for _ in range(2)] == [4, 6]


def test_a_write_to_overlapping_buffers_is_refused():
    with pytest.raises(pu.UnsupportedError, match="shares no memory"):
        nn.interpret(Tied(lambda a: a[1:]), (torch.ones(2),))


def network():
    return torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 3)).eval()


def overwrite(model):
    for parameter in model.parameters():
        parameter.data.normal_()


@pytest.mark.parametrize("source", ["module", "exported", "function"])
def test_what_was_built_keeps_its_weights(device, tmp_path, source):
    model, x = network(), torch.randn(4, 6)
    given = {"module": model, "exported": torch.export.export(model, (x,)), "function": lambda x: model(x)}[source]
    expected = model(x).detach()
    program, pipeline = nn.build(given, (x,), target=device.target), nn.pipeline(given, (x,))
    compiled, interpreted = nn.compile(given, (x,), device=device), nn.interpret(given, (x,))
    overwrite(model)
    torch.testing.assert_close(interpreted(x), expected)
    torch.testing.assert_close(torch.from_numpy(pu.interpret(pipeline, x.numpy())), expected)
    for each in program, compiled.program:
        each.save(tmp_path / "model.pmx")
        found = pu.load(tmp_path / "model.pmx", device=device)(x.numpy())
        torch.testing.assert_close(torch.tensor(np.array(found)).reshape(4, 3), expected)


@pytest.mark.parametrize("as_function", [False, True])
def test_a_variant_has_the_first_weights(as_function):
    model, x = network(), torch.randn(1, 6)
    model.register_forward_hook(lambda module, inputs, result: result.squeeze(0))
    expected, given = model(x), (lambda x: model(x)) if as_function else model
    compiled = nn.interpret(given, (torch.randn(4, 6),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    overwrite(model)
    torch.testing.assert_close(compiled(x), expected)


def test_a_variant_never_takes_a_replaced_weight():
    model = network()
    shapes = ({0: torch.export.Dim.AUTO},)
    compiled = nn.interpret(lambda x: model(x).squeeze(0), (torch.randn(4, 6),), dynamic_shapes=shapes)
    model.load_state_dict(network().state_dict(), assign=True)
    with pytest.raises(pu.ArgumentError, match=r"Axis 0 of 'x' is 1.* a weight that the model didn't use"):
        compiled(torch.randn(1, 6))


@pytest.mark.parametrize("dynamic_shapes", [None, ({0: torch.export.Dim.AUTO},)])
def test_dropping_a_model_frees_its_weights(device, dynamic_shapes):
    model, x = network(), torch.randn(4, 6)
    compiled = nn.compile(model, (x,), dynamic_shapes=dynamic_shapes, device=device)
    expected, original = compiled(x), StorageWeakRef(model[0].weight.untyped_storage())
    copies = [weakref.ref(each.data) for each in compiled.parts[0].pipeline.sources if hasattr(each, "data")]
    del model
    gc.collect()
    assert original.expired()
    torch.testing.assert_close(compiled(x), expected)
    del compiled
    gc.collect()
    assert copies and not any(each() is not None for each in copies)


def relu_if_dense(x):
    return x.contiguous().relu_() + x


def writes_through_a_reshape(x):
    y = x * 2
    y.reshape(-1).relu_()
    return y


LAYOUT_DEPENDENT = {
    "contiguous": relu_if_dense,
    "contiguous of a result": lambda x: relu_if_dense(x * 2),
    "reshape": writes_through_a_reshape,
    "query": lambda x: x + 1 if x.is_contiguous() else x - 1,
    "as_strided": lambda x: x.as_strided((2, 2), (1, 2)) + 1,
}


@pytest.mark.parametrize("name", LAYOUT_DEPENDENT)
@pytest.mark.parametrize("traced_dense", [True, False])
def test_an_arguments_layout_matters_as_in_pytorch(name, traced_dense):
    model, x = LAYOUT_DEPENDENT[name], torch.randn(3, 3)
    compiled = nn.interpret(model, (x.clone() if traced_dense else x.clone().t(),))
    for view in torch.t, torch.alias_copy, torch.t:
        ours, theirs = view(x.clone()), view(x.clone())
        torch.testing.assert_close((compiled(ours), ours), (model(theirs), theirs))


def test_an_exported_program_refuses_a_layout_that_could_matter():
    class Relu(torch.nn.Module):
        forward = staticmethod(relu_if_dense)

    x = torch.randn(3, 3)
    given = x.clone().t()
    with pytest.raises(pu.ArgumentError, match=r"how 'x' lies in memory, and axis 0 has a stride of 1, not 3"):
        nn.interpret(torch.export.export(Relu(), (x.clone(),)))(given)
    assert torch.equal(given, x.t())
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(inplace=True), torch.nn.Flatten(0))
    torch.testing.assert_close(nn.interpret(torch.export.export(layers, (x,)))(given), layers(given))


def test_as_strided_reads_the_bits_of_a_view_of_another_type():
    assert_like_pytorch(lambda x: (x + 1).view(torch.int32).as_strided((2, 2), (1, 2)), torch.randn(2, 3))


def test_a_lazily_negated_view_has_its_own_values(device):
    negated = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    compiled = nn.compile(lambda x: x + negated * 10, (torch.ones(2),), fallback=False, device=device)
    assert compiled(negated).tolist() == [-22, 44]
