"""The gradients of a convolution layer are products too, and match PyTorch's."""

import numpy as np
import pumice as pu
import pytest


def gradients(side, stride):
    image, weights = pu.Input("image", pu.f16, (2, side, side, 32)), pu.Input("weights", pu.f16, (64, 3, 3, 32))
    n, y, x, o = pu.vars("n y x o")
    i, j, c = pu.RVar("i", 3), pu.RVar("j", 3), pu.RVar("c", 32)
    pixel = pu.constant_exterior(image)[n, stride * y + i - 1, stride * x + j - 1, c]
    layer = pu.Func("layer", (2, side // stride, side // stride, 64))
    layer[n, y, x, o] = pu.sum(pu.cast(pu.f32, pixel) * pu.cast(pu.f32, weights[o, i, j, c]), i, j, c)
    return pu.grad(layer, [image, weights], pu.Input("cotangent", pu.f16, layer.shape))


def test_both_gradients_use_matrix_units():
    assert str(pu.explain(gradients(64, 1), target="nvidia-hopper")).count("matrix units") == 2


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
def test_against_pytorch(stride, device):
    import torch

    rng, shapes = np.random.default_rng(0), [(2, 22, 22, 32), (64, 3, 3, 32), (2, 22 // stride, 22 // stride, 64)]
    arrays = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    image, weights, cotangent = (torch.from_numpy(each).float().permute(0, 3, 1, 2).requires_grad_() for each in arrays)
    expected = torch.autograd.grad(torch.conv2d(image, weights, stride=stride, padding=1), (image, weights), cotangent)
    for ours, theirs in zip(pu.compile(gradients(22, stride))(*arrays), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.permute(0, 2, 3, 1), rtol=1e-3, atol=1e-3)
