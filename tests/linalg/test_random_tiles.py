"""Random shapes under random tiles. A software driver takes many seconds to compile each, so these are slow."""

from functools import partial
from random import Random

import pumice as pu
import pytest
from linalg.references import attended, correlated, wide
from pumice.apps.linalg import Attention, Convolution, Matmul, Tile

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", range(60))]
SIZES = (1, 2, 7, 16, 24, 33, 64, 100, 131)


@pytest.fixture
def draw(seed):
    return Random(seed).choice


def random_tile(draw, target):
    sides = (8, 12, 16, 24) if target.is_cpu else (8, 16, 24, 32, 48, 64)
    subgroups = draw((None, (1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (1, 1, 2), (2, 1, 2), (1, 1, 3)))
    return Tile(draw(sides), draw(sides), draw((4, 16, 20, 32)), subgroups, draw((1, 2)))


def test_products(run, normal, close, device, draw):
    dtype, (m, n, k), flips = draw((pu.f16, pu.f16, pu.bf16, pu.i8, pu.f32)), map(draw, [SIZES] * 3), draw(range(4))
    a, b, named = normal(dtype, 2, m, k), normal(dtype, k, n), draw((False, True))
    arrays = a.mT if flips & 1 else a, b.T if flips & 2 else b
    shapes = [(2, *("KM" if flips & 1 else "MK")), tuple("NK" if flips & 2 else "KN")] * named
    make = partial(Matmul, transpose_a=bool(flips & 1), transpose_b=bool(flips & 2))
    tile, splits = random_tile(draw, device.target), draw((1, 1, 3))
    close(run(make, *arrays, shapes=shapes, tile=tile, splits=splits), wide(a) @ wide(b))


def test_convolutions(run, normal, close, device, draw):
    dtype, groups = draw((pu.f16, pu.f16, pu.i8, pu.f32)), draw((1, 1, 2, 3))
    inputs, outputs = draw((1, 3, 8, 20, 32)), draw((1, 5, 16, 40))
    image = normal(dtype, draw((1, 2)), draw((7, 12)), draw((5, 16)), groups * inputs)
    weights = normal(dtype, groups * outputs, draw((1, 3)), draw((1, 2, 3)), inputs)
    options = dict(stride=draw((1, 2, (1, 3))), padding=draw((0, 1, (2, 0))), dilation=draw((1, 2)), groups=groups)
    result = run(partial(Convolution, **options), image, weights, tile=random_tile(draw, device.target))
    close(result, correlated(image, weights, **options))


def test_attention(run, normal, close, device, draw):
    dtype, queries, keys = draw((pu.f16, pu.f16, pu.bf16, pu.f32)), draw(SIZES), draw(SIZES)
    depth, width, heads, causal = draw((8, 20, 32, 64)), draw((4, 16, 40)), draw((1, 4)), draw((False, True))
    arrays = [normal(dtype, *shape) for shape in ((4, queries, depth), (heads, keys, depth), (heads, keys, width))]
    mask = normal(pu.f32, draw((1, queries)), keys)
    arrays += draw(([], [mask], [mask > -0.5]))
    shapes = [(4, "Q", depth), (heads, "K", depth), (heads, "K", width)] * (len(arrays) == 3 and draw((0, 1)))
    rows, columns = ((8, 16, 24), (8, 16)) if device.target.is_cpu else ((16, 32, 48, 128), (8, 16, 32))
    make = partial(Attention, causal=causal, block=(draw(rows), draw(columns)))
    result = run(make, *arrays, shapes=shapes, subgroups=draw((1, 2, 4)), buffers=draw((1, 2)), kernels=1)
    close(result, attended(*arrays, causal=causal))
