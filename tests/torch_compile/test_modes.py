"""Autocast, tensor subclasses, and the other ways in which PyTorch changes what an operator does."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from torch_compile.support import assert_like_eager, graph_break, jit, slow, torch


def matrix():
    return torch.randn(4, 32)


def test_the_entry_point_takes_the_documented_options(device):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    backend = EntryPoint("pumice", project["entry-points"]["torch_dynamo_backends"]["pumice"], "").load()
    options = {"precision": "fp16", "fallback": False, "storage": "texture", "device": device, "freeze": True}
    linear, x = torch.nn.Linear(32, 8), matrix()
    found = torch.compile(linear, backend=backend, options=options)(x)
    rounded = torch.nn.functional.linear(x.half().float(), linear.weight.half().float(), linear.bias)
    torch.testing.assert_close(found, rounded)
    torch.testing.assert_close(torch.compile(linear, backend=backend, mode="reduce-overhead")(x), linear(x))


@pytest.mark.parametrize("outer", [True, *slow(False)])
def test_autocast_regions_nest(outer):
    linear = torch.nn.Linear(32, 8)

    def products(a):
        first = linear(a)
        with torch.autocast("cpu", enabled=False):
            exact = a @ a.T
            with torch.autocast("cpu", dtype=torch.float16):
                half = a @ a.T
                graph_break()
                half = half @ exact
        return first, exact, half, a @ a.T

    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=outer):
        compiled = assert_like_eager(products, matrix, rtol=1e-2, atol=1e-2)
        a = matrix()
        torch.testing.assert_close(compiled(a)[1].double(), a.double() @ a.double().T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bits", [4, *slow(8)])
def test_weights_quantised_by_torchao(bits):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)).eval()
    weight_dtype = torch.int4 if bits == 4 else torch.int8
    quantization.quantize_(model, quantization.IntxWeightOnlyConfig(weight_dtype, quantization.PerGroup(32)))
    compiled = assert_like_eager(model, matrix, lambda: torch.randn(7, 32))
    model[0].weight.qdata.numpy()[5] = 1
    assert_like_eager(model, matrix, compiled=compiled)


@pytest.mark.slow
def test_activations_quantised_by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(32, 64)).eval()
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    with torch.no_grad():
        assert_like_eager(model, matrix)


@pytest.mark.slow
def test_a_subclass_may_be_an_argument_and_a_result():
    from torch.testing._internal.two_tensor import TwoTensor

    first, second = matrix(), matrix()
    pair = TwoTensor(first.clone(), second.clone())
    found = jit(lambda x: x.mul_(2).sin())(pair)
    torch.testing.assert_close([found.a, found.b, pair.b], [(first * 2).sin(), (second * 2).sin(), second * 2])


class Tagged(torch.Tensor):
    pass


@pytest.mark.slow
def test_a_subclass_with_no_tensors_inside_keeps_its_type():
    found = jit(lambda x: x.t() * 2)(torch.ones(2, 3).as_subclass(Tagged))
    assert type(found) is Tagged
    assert found.tolist() == [[2, 2]] * 3


def test_a_fallback_names_the_users_line():
    def noisy(x):
        return x + torch.rand_like(x)

    with pytest.warns(UserWarning, match=rf"rand_like.*test_modes.py:{noisy.__code__.co_firstlineno + 1}"):
        assert_like_eager(noisy, matrix, fallback=True)


def test_a_branch_may_hold_a_tensor_literal():
    def chosen(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.tensor([1.0, 2.0]), lambda x: x * torch.tensor(3.0), (x,))

    compiled = jit(chosen)
    assert compiled(torch.ones(2)).tolist() == [2, 3]
    assert compiled(-torch.ones(2)).tolist() == [-3, -3]
