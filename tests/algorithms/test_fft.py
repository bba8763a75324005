"""fft against NumPy's in f64."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.apps.algorithms import fft

y, x = pu.vars("y x")
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.normal(size=(*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


def assert_close(found, expected):
    assert (found.dtype, found.shape) == (np.complex64, expected.shape)
    assert np.abs(found - expected).max(initial=0) <= 1e-6 * np.abs(expected).max(initial=0)


def as_on_a_gpu(outputs, device, checked=False):
    """With the kernels that a GPU gets, which use shared memory."""
    target = replace(device.target, is_cpu=False, family="nvidia")
    return pu.Executable(pu.build(outputs, target=target, checked=checked), device)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("length", [1, 2, 3, 7, 12, 16, 17, 19, 38, 360, 1024, 1009, slow(16 * 1280)])
def test_the_definitions(length):
    a, data = pu.Input("a", pu.c64, (2, length)), noise(2, length)
    assert_close(pu.interpret(fft(a), data), np.fft.fft(data.astype(complex)))


@pytest.mark.parametrize(
    ("shape", "axes", "inverse"),
    [
        ((3, 210), (-1,), False),
        slow((3, 1024), (-1,), False),
        ((30, 5, 6), (0, 2), True),
        slow((19,), (0,), True),
        slow((2048, 2048), (0, 1), False),
        slow((1080, 1920), (0, 1), True),
        slow((7, 1009), (1,), False),
        slow((331, 9), (0,), True),
        slow((1 << 20,), (0,), False),
        slow((100003,), (0,), False),
        slow((20, 34, 3), (2, 0, 1, 0), False),
        *[slow((3, length), (1,), False) for length in (*range(1, 66), 243, 625, 1000, 3000, 4096)],
    ],
    ids=str,
)
def test_compiled(device, shape, axes, inverse):
    data, out = noise(*shape), fft(pu.Input("a", pu.c64, shape), axes, inverse)
    expected = (np.fft.ifftn if inverse else np.fft.fftn)(data.astype(complex), axes=axes)
    assert_close(as_on_a_gpu(out, device)(data), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((5, 90), 1), ((90, 5), 0), ((3, 23), 1)], ids=str)
def test_no_access_is_out_of_bounds(device, shape, axis):
    data, out = noise(*shape), fft(pu.Input("a", pu.c64, shape), (axis,))
    assert_close(as_on_a_gpu(out, device, checked=True)(data), np.fft.fft(data.astype(complex), axis=axis))


@pytest.mark.slow
def test_real_integers_and_any_number_of_rows(device, swiftshader):
    out = fft(pu.Input("a", pu.i16, ("B", 25)))
    for compiled in (as_on_a_gpu(out, device), pu.compile(out, device=swiftshader)):
        for rows in (0, 1, 37):
            data = rng.integers(-999, 999, (rows, 25), np.int16)
            assert_close(compiled(data), np.fft.fft(data))


def test_a_convolution_between_transforms_is_one_kernel(device):
    a, response = pu.Input("a", pu.f32, ("B", 36)), pu.Input("response", pu.c64, (36,))
    product, out = pu.Func("product", a.shape), pu.Func("out", ("B", 32))
    product[y, x] = fft(a)[y, x] * response[x]
    out[y, x] = fft(product, inverse=True)[y, x].real
    data, gains, compiled = noise(9, 36).real, noise(36), as_on_a_gpu(out, device)
    np.testing.assert_allclose(compiled(data, gains), np.fft.ifft(np.fft.fft(data) * gains).real[:, :32], atol=5e-6)
    assert len(compiled.program.kernels) == 1


def test_a_spectrogram_is_one_kernel_that_does_each_butterfly_once():
    sound, frames = pu.Input("sound", pu.f32, (160 * 3000 + 400,)), pu.Func("frames", (3000, 400))
    frames[y, x] = sound[160 * y + x] * pu.constant(np.hanning(400), pu.f32)[x]
    spectrum, power, shifted = fft(frames), pu.Func("power", (3000, 201)), pu.Func("shifted", (3000, 400))
    power[y, x] = pu.abs(spectrum[y, x])
    shifted[y, x] = spectrum[y, (x + 200) % 400]
    for out in (power, shifted):
        (kernel,) = pu.build(out, target="nvidia-hopper").kernels
        assert len(kernel.spirv) < 32 << 10
        assert str(pu.autoschedule(out, target="nvidia-hopper")).count("unroll(") == 2  # 400 is 20 × 20.


def test_rows_take_one_kernel_on_a_gpu():
    (kernel,) = pu.build(fft(pu.Input("a", pu.c64, (4096, 1024))), target="nvidia-hopper").kernels
    assert 0 < kernel.shared_bytes < 17 << 10


@pytest.mark.parametrize(
    ("source", "axes", "message"),
    [
        (np.ones(4), (0,), "takes an Input or a Func"),
        (pu.Input("a", pu.f64, (4,)), (0,), "can't hold a's f64"),
        (pu.Input("a", pu.f32, ("N",)), (0,), "has the length N"),
        (pu.Input("a", pu.f32, (0,)), (0,), "has the length 0"),
        (pu.Input("a", pu.f32, (4,)), (1,), "among the 1 axes"),
        (pu.Input("a", pu.f32, (4,)), 0, "such as"),
    ],
)
def test_mistakes(source, axes, message):
    with pytest.raises(pu.DefinitionError, match=message):
        fft(source, axes)


@pytest.mark.slow
def test_long_columns_take_two_kernels_on_a_gpu(device):
    out, data = fft(pu.Input("a", pu.c64, (1200, "B")), (0,)), noise(1200, 5)
    target = replace(device.target, is_cpu=False, family="nvidia")
    compiled = pu.Executable(pu.build(out, target=target), device)
    expected = np.fft.fft(data.astype(np.complex128), axis=0)
    assert np.abs(compiled(data) - expected).max() <= 1e-6 * np.abs(expected).max()
    assert len(compiled.program.kernels) == 2


def test_large_butterflies_are_reordered_for_few_registers(device):
    a, data = pu.Input("a", pu.c64, (2, 1024)), noise(2, 1024)
    target = replace(device.target, is_cpu=False, family="apple")
    assert_close(pu.Executable(pu.build(fft(a), target=target), device)(data), np.fft.fft(data.astype(complex)))
