"""`compiled.inspect` gives an intermediate Func's values, however the schedule stores them."""

import numpy as np
import pumice as pu
import pytest

x, y = pu.vars("x y")


@pytest.fixture
def blur(device):
    image, reach = pu.Input("image", pu.f32, ("H", "W")), pu.Param("reach", pu.u8)
    rows, out = pu.Func("rows"), pu.Func("out", image.shape)
    edge = pu.repeat_edge(image)
    rows[y, x] = edge[y, x] + edge[y, x + 1]
    out[y, x] = rows[y - reach, x] + rows[y + 1, x]
    return rows, pu.compile(out, device=device)


@pytest.mark.parametrize(("height", "reach"), [(5, 1), (37, 3)])
def test_a_func_without_a_shape_covers_what_the_call_needs(blur, height, reach):
    rows, compiled = blur
    image = np.random.default_rng(0).random((height, 9), np.float32)
    padded = np.pad(image, ((reach, 1), (0, 1)), "edge")
    np.testing.assert_array_equal(compiled.inspect(rows, image, reach), padded[:, :-1] + padded[:, 1:])
    np.testing.assert_array_equal(compiled.inspect("rows", image, reach=reach), padded[:, :-1] + padded[:, 1:])


def test_an_empty_call_needs_nothing(blur):
    assert blur[1].inspect("rows", np.zeros((0, 9), np.float32), 1).size == 0


def test_tuples_and_sizes_that_only_the_output_uses(device):
    pair, out = pu.Func("pair"), pu.Func("out", ("N",))
    pair[x] = x * 2, x * 0.5
    out[x] = pair[x + 3][0] + pair[x + 3][1]
    doubled, halved = pu.compile(out, device=device).inspect(pair, N=2)
    assert (doubled.tolist(), halved.tolist()) == ([6, 8], [1.5, 2])


def test_no_array_is_updated(device):
    counts = pu.Input("counts", pu.i32, (4,))
    raised, out = pu.Func("raised", updates=counts), pu.Func("out", (4,))
    raised[x] += 1
    out[x] = raised[x] * 2
    compiled, data = pu.compile(out, device=device), np.arange(4, dtype=np.int32)
    for given in data, device.array(data):
        assert compiled.inspect(raised, given).tolist() == [1, 2, 3, 4]
        assert np.asarray(given).tolist() == [0, 1, 2, 3]


def test_mistakes_are_named(blur):
    image = np.zeros((3, 3), np.float32)
    with pytest.raises(pu.ArgumentError, match=r"'columns' is no Func of out.*rows"):
        blur[1].inspect("columns", image, 1)
    with pytest.raises(pu.ArgumentError, match="rank 2 is needed"):
        blur[1].inspect("rows", image[0], 1)
