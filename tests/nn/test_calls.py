"""Compiled models on the device: state, dynamic sizes, device arrays, files and the debugging aid."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from nn.support import assert_like_pytorch, nn, torch
from pumice.runtime.execution.array import DeviceArray
from pumice.runtime.execution.executable import Executable

F = torch.nn.functional
Dim = torch.export.Dim


def small_network():
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)).eval()


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(3, 4))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.history.copy_(self.history.roll(1, 0))
        self.history[0] = x
        self.calls += 1
        return self.history.sum(0) / self.calls


def test_buffers_keep_their_changes_between_calls(device):
    model = Cache()
    compiled = nn.compile(model, (torch.ones(4),), fallback=False, device=device)
    for x in torch.randn(5, 4):
        torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(compiled.buffers, dict(model.named_buffers()))
    compiled.reset()
    torch.testing.assert_close(compiled(x), x)


def test_one_program_serves_every_batch_and_length(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    compiled = nn.compile(layer, (torch.randn(2, 5, 8),), dynamic_shapes=shapes, fallback=False, device=device)
    for shape in (1, 1, 8), (3, 37, 8), (2, 5, 8):
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), layer(x), rtol=1e-4, atol=1e-5)


def test_device_arrays_go_in_and_come_out(device):
    model, x = small_network(), torch.randn(5, 6)
    compiled = assert_like_pytorch(model, x, run=nn.compile, device=device)
    result = compiled(device.array(x))
    assert isinstance(result, DeviceArray)
    np.testing.assert_array_equal(result.numpy(), compiled(x).numpy())
    torch.testing.assert_close(compiled(x.t().contiguous().t().requires_grad_()), model(x))


def test_cpu_operators_run_between_vulkan_parts(device):
    def model(x):
        return torch.special.airy_ai(x * 2).exp() + x

    x = torch.randn(3, 8)
    with pytest.warns(nn.FallbackWarning):
        compiled = nn.compile(model, (x,), device=device)
    assert len(compiled.programs) == 2
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-5)
    with pytest.raises(pu.UnsupportedError, match="2 Vulkan parts"):
        _ = compiled.program


def test_a_saved_model_builds_without_vulkan(device, tmp_path):
    model, path = small_network(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (torch.randn(5, 6),), dynamic_shapes=({0: Dim("n")},)), path)
    x = torch.randn(3, 6)
    found = Executable(nn.build(path), device)(x.numpy())
    torch.testing.assert_close(torch.from_numpy(found), model(x))
    torch.testing.assert_close(nn.compile(path, device=device)(x), model(x))


def test_the_operator_library_needs_no_pytorch():
    script = """
import sys
sys.modules["torch"] = None
import numpy as np, pumice as pu
from pumice.apps.nn import Tensor
from pumice.apps.nn.ops.activations import relu
from pumice.apps.nn.ops.products import linear
x, weight = np.float32([[1, 2], [3, -4]]), np.float32([[1, 1], [0, 2], [-1, 0]])
y = relu(linear(Tensor.input("x", pu.f32, ("N", 2)), Tensor.constant(weight)))
print(pu.interpret(y.func("y"), x=x).tolist())
from pumice.apps import nn
try:
    nn.compile
except pu.PumiceError as error:
    print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    result, error = printed.splitlines()
    assert result == "[[3.0, 4.0, 0.0], [0.0, 0.0, 0.0]]"
    assert error == "nn.compile needs PyTorch 2.11 or later. Install it with `pip install torch`."


def test_compare_names_the_first_node_that_diverges(device, monkeypatch):
    from pumice.apps.nn import registry

    model, x = small_network(), torch.randn(5, 6)
    healthy = nn.compare(model, (x,), device=device)
    assert healthy.first_divergence is None
    assert "All 3 nodes agree" in str(healthy)
    monkeypatch.setattr(registry, "_definitions", registry.definitions())
    nn.operator("gelu")(lambda x: nn.pointwise(lambda value: pu.maximum(value, 0), x))
    broken = nn.compare(model, (x,), device=device)
    assert broken.first_divergence.operator == "aten.gelu.default"
    assert str(broken).startswith("Node 2 of 3")


@pytest.mark.parametrize("is_cpu", [True, False])
def test_a_table_larger_than_a_buffer_is_cut_up(device, is_cpu):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(700, 32)

        def forward(self, tokens):
            return self.table(tokens) @ self.table.weight.T

    model, tokens = Tied(), torch.tensor([0, 255, 256, 511, 512, 699])
    program = nn.build(model, (tokens,), target=replace(device.target, max_buffer_bytes=40_000, is_cpu=is_cpu))
    assert max(each.nbytes for each in program.constants) <= 40_000
    assert sum(each.nbytes for each in program.constants) == model.table.weight.nbytes
    found, _ = Executable(program, device)(tokens.numpy())
    torch.testing.assert_close(torch.from_numpy(found), model(tokens), atol=1e-4, rtol=1e-4)


def test_tensors_without_values_are_refused(device):
    model, x = small_network(), torch.randn(5, 6)
    compiled = nn.compile(model, (x,), device=device)
    with pytest.raises(pu.ArgumentError, match="argument is on the meta device"):
        compiled(x.to("meta"))
    with pytest.raises(pu.ArgumentError, match=r"0\.weight is on the meta device"):
        nn.compile(model.to("meta"), (x.to("meta"),), device=device)


def test_a_refusal_names_a_plain_functions_own_line():
    def indices(x):
        return x.nonzero()

    with pytest.raises(pu.UnsupportedError, match=rf"test_calls\.py:{indices.__code__.co_firstlineno}: aten\.nonzero"):
        nn.pipeline(indices, (torch.ones(3),))
