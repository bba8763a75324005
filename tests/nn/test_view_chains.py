"""Chains of views at real sizes, where index arithmetic nears 32 bits, and at lengths that could make it explode."""

import pytest
from nn.support import nn, torch


def transposed_twice(image):
    return image.permute(1, 2, 0).reshape(3, -1).t().flatten() * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("front_end", ["nn.compile", "torch.compile"])
def test_two_transposes_of_an_image(device, front_end, dynamic):
    images = [torch.randn(3, 224, 224), torch.randn(3, 721, 1283)] if dynamic else [torch.randn(3, 224, 224)]
    options = {"fallback": False, "device": device}
    if front_end == "nn.compile":
        shapes = (dict.fromkeys((1, 2), torch.export.Dim.AUTO),) if dynamic else None
        compiled = nn.compile(transposed_twice, (images[0],), dynamic_shapes=shapes, **options)
    else:
        compiled = torch.compile(transposed_twice, backend="pumice", dynamic=dynamic, options=options)
    for image in images:
        assert torch.equal(compiled(image), transposed_twice(image))


ROUNDS = {
    "one factor": lambda x, _: x.reshape(3, -1).t().flatten(),
    "several factors": lambda x, number: x.reshape((3, 5, 7, 2, 4)[number % 5], -1).t() + 1,
    "three axes": lambda x, _: x.reshape(3, -1, 4).permute(1, 2, 0).reshape(7, -1, 2).transpose(0, 1),
}


@pytest.mark.parametrize("name", ROUNDS)
def test_forty_rounds_of_reshape_and_transpose_stay_small(device, name):
    """An index that is not simplified and shared doubles in size with each round."""

    def chain(x):
        for number in range(40):
            x = ROUNDS[name](x, number)
        return x * 2

    x = torch.randperm(3 * 4 * 5 * 7 * 16).float()
    compiled = nn.compile(chain, (x,), fallback=False, device=device)
    assert torch.equal(compiled(x), chain(x))
    assert sum(len(kernel.spirv) for kernel in compiled.program.kernels) < 40 * 2048
