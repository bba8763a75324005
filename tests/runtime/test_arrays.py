import numpy as np
import pumice as pu
import pytest
from pumice.runtime.dtypes import DTYPES
from pumice.runtime.vulkan import transfer
from runtime_support import load, mirrored, plus_one, pointwise, random_floats, x


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5)])
def test_every_dtype_makes_the_round_trip(each_device, shape):
    for dtype in DTYPES.values():
        host = np.asarray(np.abs(random_floats(*shape)) % 100).astype(dtype.numpy)
        array = each_device.array(host)
        assert (array.shape, array.dtype) == (shape, dtype.numpy)
        assert np.asarray(array).tobytes() == host.tobytes()


def test_transfers_larger_than_staging_go_in_pieces(staged_device, monkeypatch):
    monkeypatch.setattr(transfer, "_STAGING_BYTES", 1024)
    host = random_floats(1001, 3)
    np.testing.assert_array_equal(staged_device.array(host.T).numpy(), host.T)


def test_views_share_their_array(each_device):
    host = random_floats(6, 5)
    array = each_device.array(host)
    array[2:4].reshape(-1)[3:7].copy_from(np.zeros(4, np.float32))
    host[2:4].reshape(-1)[3:7] = 0
    np.testing.assert_array_equal(array.numpy(), host)
    np.testing.assert_array_equal(array[-1].numpy(), host[-1])
    assert array[4:2].numpy().shape == (0, 5)


def test_a_view_keeps_its_memory(device):
    view = device.array(np.arange(16, dtype=np.float32))[4:]
    device.array(np.zeros(16, np.float32))
    np.testing.assert_array_equal(view.numpy(), np.arange(4, 16))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda a: a[::-1],
        lambda a: a[:, :2].reshape(12),
        lambda a: a.transpose(0, 0),
        lambda a: a[..., ...],
        lambda a: a[[0, 1]],
        lambda a: a[6],
        lambda a: a[0, 1, 2],
        lambda a: a.reshape(7),
        lambda a: a.copy_from(np.zeros((6, 5))),
        lambda a: a.copy_from(np.zeros(5, np.float32)),
        lambda a: a.device.empty((-1,), pu.f32),
        lambda a: a.device.array(np.zeros(2, np.complex128)),
        lambda a: a.device.array("text"),
    ],
)
def test_misuse_is_an_argument_error(device, misuse):
    with pytest.raises(pu.ArgumentError):
        misuse(device.empty((6, 5), np.float32))


def test_a_view_at_an_offset_is_an_input(each_device):
    array = each_device.array(np.arange(16, dtype=np.float32))
    assert load(plus_one, each_device)(array[1:6]).numpy().tolist() == [2, 3, 4, 5, 6]


def bytes_plus_one():
    return pointwise(lambda a: a[x] + 1, pu.u8)


@pytest.mark.parametrize(("pipeline", "dtype"), [(plus_one, np.float32), (bytes_plus_one, np.uint8)])
def test_writing_a_view_changes_nothing_outside_it(each_device, pipeline, dtype):
    add = load(pipeline, each_device)
    for start, stop in [(0, 5), (1, 6), (0, 0), (256, 259), (256, 272), (256, 301), (301, 301)]:
        expected, source = np.full(301, 200, dtype), np.arange(stop - start).astype(dtype)
        array = each_device.array(expected)
        add(source, out=array[start:stop])
        expected[start:stop] = source + 1
        np.testing.assert_array_equal(array.numpy(), expected)


def test_an_output_may_overlap_an_input(each_device):
    mirror, host = load(mirrored, each_device), random_floats(4096)
    array = each_device.array(host)
    assert mirror(array, out=array) is array
    np.testing.assert_array_equal(array.numpy(), host[::-1])
    expected = array.numpy()
    mirror(array[:3072], out=array[1024:])
    expected[1024:] = expected[:3072][::-1].copy()
    np.testing.assert_array_equal(array.numpy(), expected)
    expected = host[::-1].copy()
    np.testing.assert_array_equal(mirror(host, out=host), expected)


def test_an_array_of_another_device_is_refused(device, own_device):
    with pytest.raises(pu.ArgumentError, match=r"'a' .* another Device"):
        load(plus_one, device)(own_device.array(random_floats(4)))
