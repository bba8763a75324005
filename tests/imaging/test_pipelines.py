"""The nine pipelines against independent references, on a real photo."""

from functools import cache

import imaging_references as references
import numpy as np
import pumice as pu
import pytest
from numpy.testing import assert_allclose
from pumice.apps.imaging import APPS, Tile
from skimage import data

PHOTO = data.astronaut()
# Odd sizes, then a width that allows vector loads, then less than any tile. The first has black pixels.
CROPS = {"odd": np.s_[290:391, 250:521], "aligned": np.s_[60:137, 16:336], "tiny": np.s_[100:101, 200:203]}


@cache
def expected(name, crop):
    return getattr(references, name)(**APPS[name].arguments(PHOTO[CROPS[crop]]))


def check(name, device, crops=CROPS, **options):
    app = APPS[name]
    pipeline, schedule = app.build(device.target, **options)
    compiled = pu.compile(pipeline, schedule=schedule, device=device)
    for crop in crops:
        result = compiled(**app.arguments(PHOTO[CROPS[crop]]))
        assert_allclose(result, expected(name, crop), rtol=0, atol=app.tolerance, err_msg=crop)


@pytest.mark.parametrize("name", APPS)
def test_on_the_device(name, device):
    check(name, device)


@pytest.mark.parametrize("name", APPS)
def test_on_swiftshader(name, swiftshader):
    check(name, swiftshader, ["odd"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("blur", {"tile": Tile(3, 5, 3, 3)}),
        ("unsharp", {"tile": Tile(64, 64, 1, 2), "share_gray": True}),
        ("harris", {"tile": Tile(8, 8, 2, 4), "share_gray": False}),
        ("hist", {"strip_rows": 7, "counters": Tile(1, 48, 1, 1)}),
        ("nl_means", {"tile": Tile(8, 8, 1, 4), "column_rows": 3}),
    ],
)
def test_other_schedules(name, options, device):
    check(name, device, ["odd"], **options)


@pytest.mark.parametrize(
    ("name", "options", "params"),
    [
        ("local_laplacian", {"intensities": 5, "depth": 3}, {"alpha": 2.0, "beta": 0.5}),
        ("stencil_chain", {"stages": 2}, {}),
        ("max_filter", {"radius": 4}, {}),
        ("nl_means", {"patch": 3, "search": 5}, {"sigma": 0.3}),
    ],
)
def test_other_algorithm_options(name, options, params, device):
    app = APPS[name]
    pipeline, arguments = app.algorithm(**options), app.arguments(PHOTO[CROPS["odd"]]) | params
    result = pu.compile(pipeline, schedule=app.schedule(pipeline, device.target), device=device)(**arguments)
    assert_allclose(result, getattr(references, name)(**arguments, **options), rtol=0, atol=app.tolerance)


def test_tiles_shrink_to_the_target():
    tile = Tile(32, 32, 4, 4).fitted(pu.Target.portable(), shared_bytes=8, halo=6)
    assert tile == Tile(4, 16, 4, 4)


@pytest.mark.parametrize(
    ("target", "rows", "lanes"), [("nvidia-hopper", 4, 4), ("intel-arc", 2, 4), ("portable", 1, 2)]
)
def test_a_thread_gets_fewer_pixels_where_registers_are_few(target, rows, lanes):
    assert Tile(4, 32, 4, 4).fitted(pu.Target.named(target), loads=12) == Tile(4, 32, rows, lanes)


def test_benchmark_arguments_have_the_benchmark_shape():
    assert APPS["hist"].benchmark_arguments(PHOTO)["image"].shape == (3, 2560, 1536)


def test_a_photo_must_be_8_bit_rgb():
    with pytest.raises(pu.ArgumentError, match="convert it to uint8"):
        APPS["blur"].arguments(PHOTO[..., 0])
