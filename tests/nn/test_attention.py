"""Attention as one kernel, in each form that the autoscheduler gives it."""

from dataclasses import replace

import pumice as pu
import pytest
from nn.support import nn, relative_error, torch
from pumice.runtime.execution.executable import Executable
from pumice.runtime.profiles import PROFILES

sdpa = torch.nn.functional.scaled_dot_product_attention


def operands(queries, keys, depth=16, width=16, dtype=torch.float32):
    shapes = (2, 2, queries, depth), (2, 1, keys, depth), (1, 2, keys, width)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def run_as_a_fold(function, inputs, device, is_cpu):
    program = pu.build(nn.pipeline(function, inputs), target=replace(device.target, is_cpu=is_cpu))
    assert is_cpu or len(program.steps) == 1
    return torch.from_numpy(Executable(program, device)(*[each.numpy() for each in inputs]))


@pytest.mark.parametrize("is_cpu", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, id="in tiles")])
def test_masks_keep_their_meaning(device, is_cpu):
    """A row of minus infinity gives zeros, but one of the lowest float weighs all keys alike."""
    mask = torch.randn(21, 70)
    mask[3], mask[4], mask[5, :66] = -torch.inf, torch.finfo(torch.float32).min, -torch.inf
    inputs = (*operands(21, 70, 12, 20), mask)
    torch.testing.assert_close(run_as_a_fold(sdpa, inputs, device, is_cpu), sdpa(*inputs), atol=1e-5, rtol=1e-5)


def test_spelled_out_attention_gives_nan_for_a_row_that_sees_nothing(device):
    def spelled_out(query, key, value, hidden):
        return (query @ key.mT / 3).masked_fill(hidden, -torch.inf).softmax(-1) @ value

    hidden = torch.rand(9, 20) < 0.3
    hidden[2] = True
    inputs = (*operands(9, 20), hidden)
    torch.testing.assert_close(run_as_a_fold(spelled_out, inputs, device, True), spelled_out(*inputs), equal_nan=True)


@pytest.mark.parametrize("is_cpu", [True, pytest.param(False, marks=pytest.mark.slow, id="on matrix units")])
def test_causal_attention_in_f16(device, is_cpu):
    inputs = tuple(operands(150, 150, dtype=torch.float16))
    found = run_as_a_fold(lambda *x: sdpa(*x, is_causal=True), inputs, device, is_cpu)
    assert relative_error(found, sdpa(*[each.float() for each in inputs], is_causal=True)) < 1e-3


@pytest.mark.parametrize("profile", ["portable", "nvidia-hopper", "lavapipe", "swiftshader", "intel-arc"])
@pytest.mark.parametrize(("dtype", "depth"), [(torch.float16, 80), (torch.float32, 40), (torch.bfloat16, 24)])
def test_its_kernel_fits_every_target(profile, dtype, depth):
    """The pipeline is made with no target in mind, so it holds a fold even where no tile of that fits."""
    pipeline = nn.pipeline(sdpa, tuple(operands(100, 300, depth, depth, dtype)))
    program = pu.build(pipeline, target=replace(PROFILES[profile], is_cpu=False))
    assert max(kernel.shared_bytes for kernel in program.kernels) <= PROFILES[profile].max_shared_bytes
    assert profile != "nvidia-hopper" or len(program.steps) == 1


@pytest.mark.parametrize(("profile", "depth"), [("nvidia-hopper", 128), ("lavapipe", 32)])
def test_huge_heads_and_processors_take_separate_products(profile, depth):
    program = nn.build(sdpa, tuple(operands(100, 300, depth, depth)), target=PROFILES[profile])
    assert len(program.kernels) >= 3


def test_a_large_consumer_leaves_it_its_own_kernel():
    def with_heads_joined(*x):
        return sdpa(*x).transpose(1, 2).flatten(2)

    program = nn.build(with_heads_joined, tuple(operands(2200, 77, 64, 64)), target=PROFILES["nvidia-hopper"])
    assert len(program.kernels) == 2


@pytest.mark.parametrize("length", [4, 16])
def test_a_hidden_key_may_hold_anything(length):
    def spelled_out(query, key, value, hidden):
        return (query @ key.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ value

    inputs = (*operands(length, length), torch.arange(length) == 1)
    inputs[1][..., 1, :] = torch.nan
    torch.testing.assert_close(nn.interpret(spelled_out, inputs)(*inputs), spelled_out(*inputs))
