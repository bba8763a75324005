"""Pitched, cropped and interleaved arrays. Whatever lies between and around an output's elements must survive."""

import numpy as np
import pumice as pu
import pytest
from modules.support import i, j, x
from numpy.testing import assert_allclose, assert_array_equal

y, c = pu.vars("y c")
random = np.random.default_rng(0)


def noise(shape, dtype=np.uint8):
    return random.integers(0, 100, shape).astype(dtype)


def blur(dtype=pu.u8, strided=True):
    """Planar indices on an interleaved image, whose pixels may have more channels than the three that are used."""
    layouts = [{"strides": (1, f"{name}_pitch", f"{name}_pixel")} if strided else {} for name in ("img", "out")]
    img, out = pu.Input("img", dtype, (3, "H", "W"), **layouts[0]), pu.Func("out", (3, "H", "W"), **layouts[1])
    edge = pu.repeat_edge(img)
    out[c, y, x] = edge[c, y - 1, x] + edge[c, y, x + 1]
    return out


def blurred(planes):
    padded = np.pad(planes, ((0, 0), (1, 0), (0, 1)), "edge")
    return padded[:, :-1, :-1] + padded[:, 1:, 1:]


def doubling(shape=("H", "W"), strides=("pitch", 1), **options):
    a, out = pu.Input("a", pu.f32, shape, strides=strides, **options), pu.Func("out", shape)
    out[y, x] = 2 * a[y, x]
    return out


INDICES = [
    (1, 2),
    (slice(1, 4), slice(None, None, 2)),
    (..., 3),
    (slice(9, 2),),
    (-1, ..., slice(2, -1)),
    (),
    (2, 1, 0),
]


@pytest.mark.parametrize("name", ["device", "staged"])
def test_views_are_numpys(request, name):
    host = noise((5, 6, 7), np.int16)
    array = request.getfixturevalue(name).array(host)
    for index in INDICES:
        for view, wanted in [
            (array[index], host[index]),
            (array.transpose(2, 0, 1)[index], host.transpose(2, 0, 1)[index]),
        ]:
            assert_array_equal(view.numpy(), wanted, strict=True)
            assert view.strides == wanted.strides or min(wanted.shape) < 2
        host[index] = noise(np.shape(host[index]))
        array[index].copy_from(host[index])
        assert_array_equal(array, host)


@pytest.mark.parametrize(("name", "dtype"), [("staged", pu.u8), ("swiftshader", pu.u8), ("device", pu.f32)])
@pytest.mark.parametrize("strided", [True, False])
def test_crops_of_interleaved_images(request, traffic, name, dtype, strided):
    device = request.getfixturevalue(name)
    run = pu.compile(blur(dtype, strided), device=device, checked=name == "device")
    source, canvas = noise((40, 90, 3), dtype.numpy), noise((50, 101, 4), dtype.numpy)
    on_device, drawn = device.array(source), device.array(canvas)
    for top, left, height, width in [(0, 0, 40, 90), (3, 5, 17, 33), (1, 2, 1, 64), (7, 7, 9, 1), (2, 2, 0, 5)]:
        crop = np.s_[top : top + height, left : left + width, :3]
        traffic.clear()
        run(on_device[crop].transpose(2, 0, 1), out=drawn[crop].transpose(2, 0, 1))
        assert traffic.copied <= 4 or not strided  # A checked program copies a word for its errors.
        if height:
            canvas[crop] = blurred(source[crop].transpose(2, 0, 1)).transpose(1, 2, 0)
        assert_array_equal(drawn, canvas)
    planes = source.transpose(2, 0, 1)
    for given in (planes, planes.copy(), on_device.transpose(2, 0, 1)):
        assert_array_equal(run(given), blurred(planes))
        assert_array_equal(run.submit(given).result(), blurred(planes))
    assert_array_equal(pu.interpret(blur(dtype, strided), planes), blurred(planes))


def test_views_of_one_array_may_meet_but_outputs_must_not_share_elements(device):
    a = pu.Input("a", pu.f32, ("H", "W"), strides=("a_pitch", "a_step"))
    outputs = [pu.Func(name, a.shape, strides=(f"{name}_pitch", f"{name}_step")) for name in "fg"]
    for factor, output in enumerate(outputs, 2):
        output[y, x] = factor * a[y, a.shape[1] - 1 - x]
    run, host = pu.compile(outputs, device=device), noise((30, 40, 3), np.float32)
    array = device.array(host)
    run(array[..., 0], out=(array[..., 0], array[..., 2]))
    host[..., 0], host[..., 2] = 2 * host[:, ::-1, 0], 3 * host[:, ::-1, 0]
    assert_array_equal(array, host)
    with pytest.raises(pu.ArgumentError, match="'f' and 'g' overlap"):
        run(array[1:, :, 0], out=(array[1:, :, 1], array[:-1, :, 1]))
    assert_array_equal(array, host)


def test_products_sums_and_updates_on_slices(device, tmp_path):
    a = pu.Input("a", pu.f32, ("M", "K"), strides=("lda", 1))
    b = pu.Input("b", pu.f32, ("K", "N"), strides=(1, pu.Size("ldb", multiple_of=4)), align=16)
    z = pu.Input("z", pu.c64, ("M",), strides=("step",))
    product, total, k = (
        pu.Func("product", ("M", "N"), strides=("ldc", 1)),
        pu.Func("total", updates=z),
        pu.RVar("k", "K"),
    )
    product[i, j] = pu.sum(a[i, k] * b[k, j], k)
    total[i] += pu.complex(pu.sum(a[i, k], k), 1.0)
    pu.build(pu.Pipeline("p", [a, b, z], product, updates=[total]), target=device.target).save(tmp_path / "p.pmx")
    hosts = [noise((100, 100), np.float32) for _ in range(3)] + [noise(300, np.complex64)]
    left, right, result, numbers = map(device.array, hosts)
    run = pu.load(tmp_path / "p.pmx", device=device)
    run(left[1:68, 3:73], right[2:47, 4:74].transpose(), numbers[1:202:3], out=result[5:72, 7:52])
    hosts[2][5:72, 7:52] = hosts[0][1:68, 3:73] @ hosts[1][2:47, 4:74].T
    hosts[3][1:202:3] += hosts[0][1:68, 3:73].sum(axis=1) + 1j
    assert_allclose(result.numpy(), hosts[2], rtol=1e-6)
    assert_allclose(numbers.numpy(), hosts[3], rtol=1e-6)


def test_wrong_strides_are_refused_and_change_nothing(device):
    array, out = device.array(noise((8, 10), np.float32)), device.array(np.zeros((4, 5), np.float32))
    for pipeline, view, message in [
        (doubling(), array[:4, ::2], r"'a' .* has the strides \(10, 2\), in elements, but \(10, 1\) are needed"),
        (doubling(strides=(16, 1)), array[:4, :5], r"\(16, 1\) are needed"),
        (
            doubling(strides=(4, 1)),
            noise((4, 5), np.float32),
            r"strides \(4, 1\), in elements, which are negative or overlap",
        ),
        (
            doubling(strides=(pu.Size("pitch", multiple_of=4), 1)),
            array[:4, :5],
            "10, the stride of axis 0 .* multiple of 4",
        ),
        (doubling(align=16), array[:4, 1:6], "must start on a multiple of 16 bytes"),
        (doubling(), array[:3, :5], r"has shape \(4, 5\), but \(3, 5\) is needed"),
    ]:
        with pytest.raises(pu.ArgumentError, match=message):
            pu.compile(pipeline, device=device)(view, out=out)
        assert not out.numpy().any()
    with pytest.raises(pu.ArgumentError, match=r"2,097,152 separate runs.*Declare strides="):
        pu.compile(doubling(strides=None), device=device)(device.empty((2048, 2048), pu.f32)[:, ::2])
    pair = pu.Func("pair", (4,), strides=(2,))
    pair[x] = x, x
    for mistake, message in [
        (lambda: doubling(strides=(1,)), "a stride for each of its axes"),
        (lambda: doubling(strides=(-1, 1)), "stride 0 of a is -1"),
        (lambda: doubling(strides=None, align=16), "goes with strides="),
        (lambda: pu.Func("f", strides=(1,)), "needs a shape"),
        (lambda: pu.build(pair), "holds tuples"),
    ]:
        with pytest.raises(pu.DefinitionError, match=message):
            mistake()


def test_a_pipeline_with_strides_can_be_tuned(device, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    pipeline, data = doubling(strides=(1, "pitch")), noise((3, 5), np.float32)
    schedule = pu.tune(pipeline, [data], budget=0.01, device=device)
    assert_array_equal(pu.compile(pipeline, schedule=schedule, device=device)(data), 2 * data)


def test_an_aligned_call_runs_the_kernel_that_a_promise_would_give(device):
    run, host = pu.compile(doubling((8, 64)), device=device), noise((8, 96), np.float32)
    promised = pu.build(doubling((8, 64), (pu.Size("pitch", multiple_of=4), 1), align=16), target=device.target)
    sizes = {}
    for start, width in [(0, 96), (4, 96), (3, 96), (4, 95)]:
        view = device.array(host[:, :width])[:, start : start + 64]
        assert_array_equal(run(view), 2 * host[:, start : start + 64])
        (step,) = run.profile(view, runs=1).steps
        sizes[start, width] = len(run.program.kernels[step.kernel].spirv)
    (only,) = promised.kernels
    assert sizes[0, 96] == sizes[4, 96] == len(only.spirv) != sizes[3, 96] == sizes[4, 95]
