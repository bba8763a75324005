"""Pitched, cropped and interleaved arrays from C. What lies between and around an output's elements must survive."""

import ctypes as c

import numpy as np
import pumice as pu
import pytest
from aot.support import ARGUMENT, CError, CView, described, spied, viewed
from aot.test_c_modules import built
from modules.test_strides import blur, blurred, doubling, noise, x, y
from numpy.testing import assert_array_equal

CROPS = [(0, 0, 40, 90), (3, 5, 17, 33), (1, 2, 1, 64), (7, 7, 9, 1), (2, 2, 0, 5), (2, 6, 17, 33)]


def planes(pixels, top, left, height, width):
    return pixels[top : top + height, left : left + width, :3].transpose(2, 0, 1)


@pytest.mark.parametrize("strided", [True, False])
def test_crops_of_interleaved_images(each_c_device, strided):
    loaded = each_c_device.load(built(blur, strided=strided))
    source, canvas = noise((40, 90, 3)), noise((50, 101, 4))
    on_host, buffers = canvas.copy(), [each_c_device.buffer(source), each_c_device.buffer(canvas)]
    for crop in CROPS:
        given, drawn = planes(source, *crop), planes(canvas, *crop)
        loaded.call("run_views", viewed(given, source, buffers[0]), viewed(drawn, canvas, buffers[1]))
        loaded.call("run_views", viewed(given), viewed(planes(on_host, *crop)))
        if given.size:
            drawn[...] = blurred(given)
        assert_array_equal(each_c_device.read(buffers[1], canvas), canvas)
        assert_array_equal(on_host, canvas)
    dense = planes(source, *CROPS[1]).copy()
    assert_array_equal(loaded(dense), blurred(dense))


def test_declared_strides_need_no_copy_and_a_moving_crop_no_new_recording(open_c):
    spy, device = spied(open_c)
    loaded, source = device.load(built(doubling)), noise((8, 10), np.float32)
    buffer, out = device.buffer(source), np.zeros((4, 5), np.float32)
    spy.copied.clear()
    for left in (2, 3, 0, 1, 2):
        view = viewed(source, source, buffer)
        for axis, start, extent in [(0, 0, 4), (1, left, 5)]:
            device.check(device.api.pumice_view_crop(c.byref(view), axis, c.c_int64(start), c.c_int64(extent)))
        loaded.call("run_views", view, viewed(out))
        assert_array_equal(out, 2 * source[:4, left : left + 5])
    assert set(spy.copied) <= {out.nbytes} and len(spy.recorded) == 2  # A discrete GPU copies the result out.


def two_channels():
    a = pu.Input("a", pu.f32, ("H", "W"), strides=("a_pitch", "a_step"))
    outputs = [pu.Func(name, a.shape, strides=(f"{name}_pitch", f"{name}_step")) for name in "fg"]
    for factor, output in enumerate(outputs, 2):
        output[y, x] = factor * a[y, a.shape[1] - 1 - x]
    return outputs


def test_views_of_one_buffer_are_refused_if_outputs_share_an_element(c_device):
    loaded, host = c_device.load(built(two_channels)), noise((12, 16, 3), np.float32)
    buffer, random, refused = c_device.buffer(host), np.random.default_rng(0), 0
    places = np.arange(host.size).reshape(host.shape)
    for _ in range(150):
        parts = []
        for top, left, channel, step in random.integers((0, 0, 0, 1), (4, 8, 3, 3), (3, 4)):
            parts.append(np.s_[top : top + 5 * step : step, left : left + 4 * step : step, channel])
        share = np.intersect1d(places[parts[1]], places[parts[2]]).size
        try:
            loaded.call("run_views", *(viewed(host[part], host, buffer) for part in parts))
            assert not share
            mirrored = host[parts[0]][:, ::-1].copy()
            host[parts[1]], host[parts[2]] = 2 * mirrored, 3 * mirrored
        except CError as error:
            assert "overlap, and both are written" in str(error)
            assert share or parts[1][2] == parts[2][2]  # Different channels are always told apart.
            refused += 1
        assert_array_equal(c_device.read(buffer, host), host)
    assert 5 < refused < 50


def test_wrong_views_are_refused_and_change_nothing(c_device):
    source, out = noise((8, 10), np.float32), np.zeros((4, 5), np.float32)
    buffer, loaded = c_device.buffer(source), c_device.load(built(doubling))

    def part(index=np.s_[:4, :5], strides=None):
        view = viewed(source[index], source, buffer)
        view.strides[:2] = strides or view.strides[:2]
        return view

    for given, output, message in [
        (part(np.s_[:4, ::2]), None, r"'a' .* strides \(10, 2\), and is declared with strides \(10, 1\)"),
        (part(strides=(-10, 1)), None, "negative or too large"),
        (part(strides=(2**62, 1)), None, "negative or too large"),
        (part(strides=(26, 1)), None, "needs 332 bytes at offset 0, but its buffer has 320"),
        (part(np.s_[:3, :5]), None, r"has shape \(4, 5\), but \(3, 5\) is needed when H = 3, W = 5\."),
        (part(), part(strides=(4, 1)), "its elements overlap, and it is written"),
        (part(), part(strides=(0, 1)), "its elements overlap, and it is written"),
        (CView(array=described(out)), None, r"Set it to sizeof\(pumice_view\)"),
        (None, None, "is NULL"),
    ]:
        with pytest.raises(CError, match=message) as caught:
            loaded.call("run_views", given, output or viewed(out))
        assert caught.value.status == ARGUMENT and not out.any()
    assert_array_equal(c_device.read(buffer, source), source)

    for axis, start, extent, message in [
        (2, 0, 1, "no axis 2"),
        (1, 3, 3, "don't fit axis 1"),
        (0, -1, 1, "don't fit"),
    ]:
        view = part()
        with pytest.raises(CError, match=message):
            c_device.check(c_device.api.pumice_view_crop(c.byref(view), axis, c.c_int64(start), c.c_int64(extent)))
        assert bytes(view) == bytes(part())
    large = np.zeros((512, 512), np.float32)
    with pytest.raises(CError, match=r"131072 pieces; the limit is 65536\. Declare its strides"):
        c_device.load(built(doubling, strides=None)).call(
            "run_views", viewed(large[:, ::2], large, c_device.buffer(large)), viewed(large[:, :256].copy())
        )
