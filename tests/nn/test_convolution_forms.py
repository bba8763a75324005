"""Convolutions that are rearranged to make better matrix products."""

import pytest
from nn.support import assert_like_pytorch, nn, torch
from pumice.runtime.profiles import PROFILES


@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding", "dilation"),
    [(3, 7, 2, 3, 1), (3, 3, 1, 1, 1), (2, (3, 4), 1, 0, (2, 1)), (4, 5, (2, 1), (0, 2), 1)],
)
def test_few_channels_are_interleaved(channels, size, stride, padding, dilation):
    layer = torch.nn.Conv2d(channels, 16, size, stride, padding, dilation).half()
    x = torch.randn(2, channels, 19, 22).half()
    x[0, 1, 9, 10] = torch.nan  # it must reach only the windows that hold it
    assert_like_pytorch(layer, x, atol=2e-3, rtol=2e-3)
    assert any(source.name.endswith("_rows") for source in nn.pipeline(layer, (x,)).sources)


def test_interleaving_with_dynamic_sizes(device):
    layer, free = torch.nn.Conv2d(3, 16, 7, 2, 3).half(), torch.export.Dim.AUTO
    compiled = nn.compile(
        layer, (torch.randn(1, 3, 64, 64).half(),), dynamic_shapes=({2: free, 3: free},), device=device
    )
    for x in (torch.randn(1, 3, 21, 30).half(), torch.randn(1, 3, 16, 17).half()):
        torch.testing.assert_close(compiled(x), layer(x), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "extra", "groups", "dilation"),
    [(2, 2, 0, 0, 1, 1), (4, 2, 1, 0, 1, 1), (3, 2, 1, 1, 2, 1), (2, 3, 0, 2, 1, 1), (3, 2, 3, 1, 1, (2, 1))],
)
def test_transposed(size, stride, padding, extra, groups, dilation):
    layer = torch.nn.ConvTranspose2d(4, 6, size, stride, padding, extra, groups, dilation=dilation)
    assert_like_pytorch(layer, torch.randn(2, 4, 5, 7))


def test_transposed_runs_on_matrix_units():
    layer, x = torch.nn.ConvTranspose2d(64, 64, 4, 2, 1).half(), torch.randn(1, 64, 32, 32).half()
    program = nn.build(layer, (x,), target=PROFILES["nvidia-hopper"])
    assert "cooperative_matrix" in program.kernels[0].features
