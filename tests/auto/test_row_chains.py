"""Chains of stages that are local to a row, none of them a Fourier transform, against NumPy."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

y, x, k = pu.vars("y x k")


def as_on_a_gpu(out, device):
    target = replace(device.target, is_cpu=False, family="nvidia")
    return pu.Executable(pu.build(out, target=target), device)


def bitonic_sort(a, length):
    """Each step compares element x with the one whose index differs in one bit."""
    previous = a
    for size in (2**n for n in range(1, length.bit_length())):
        for gap in (size >> n for n in range(1, size.bit_length())):
            step, is_upper = pu.Func("step", a.shape), x // gap % 2
            own, other = previous[y, x], previous[y, (x + gap - 2 * gap * is_upper) % length]
            step[y, x] = pu.select(is_upper == x // size % 2, pu.minimum(own, other), pu.maximum(own, other))
            previous = step
    return previous


def test_a_sorting_network_is_one_kernel(device):
    out = bitonic_sort(pu.Input("a", pu.i32, ("B", 32)), 32)
    data, compiled = np.random.default_rng(0).integers(-99, 99, (37, 32), np.int32), as_on_a_gpu(out, device)
    np.testing.assert_array_equal(compiled(data), np.sort(data))
    assert len(compiled.program.kernels) == 1


def test_a_long_chain_takes_turns_in_two_buffers(device):
    a = previous = pu.Input("a", pu.i32, ("B", 2048))
    expected = data = np.random.default_rng(0).integers(-9, 9, (3, 2048), np.int32)
    for shift in range(100, 900, 100):
        stage = pu.Func("stage", a.shape)
        stage[y, x] = previous[y, x] - previous[y, (x + shift) % 2048]
        previous, expected = stage, expected - np.roll(expected, -shift, 1)
    compiled = as_on_a_gpu(previous, device)
    np.testing.assert_array_equal(compiled(data), expected)
    assert [kernel.shared_bytes for kernel in compiled.program.kernels] == [2 * 2048 * 4]


@pytest.mark.parametrize("down_columns", [False, True])
def test_a_hadamard_transform_in_butterflies_is_one_kernel(device, down_columns):
    def key(*along):
        return (*along, y) if down_columns else (y, *along)

    def signed_sums(points):
        return [sum(-point if (i & j).bit_count() % 2 else point for j, point in enumerate(points)) for i in range(8)]

    a = pu.Input("a", pu.i32, (64, "B") if down_columns else ("B", 64))
    first, out = pu.Func("first"), pu.Func("out", a.shape)
    first[key(k, x)] = pu.mux(k, signed_sums([a[key(8 * x + j)] for j in range(8)]))
    out[key(x)] = pu.mux(x // 8, signed_sums([first[key(x % 8, j)] for j in range(8)]))
    data, compiled = np.random.default_rng(0).integers(-99, 99, (37, 64), np.int32), as_on_a_gpu(out, device)
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    np.testing.assert_array_equal(compiled(data.T).T if down_columns else compiled(data), data @ matrix)
    assert len(compiled.program.kernels) == 1 and "unroll(k)" in str(pu.autoschedule(out, target="nvidia-hopper"))


def test_a_row_that_another_kernel_reads_or_that_is_too_long_stays_in_memory():
    def shared_funcs(length, also_output):
        a, inner, out = (
            pu.Input("a", pu.f32, (999, length)),
            pu.Func("inner", (999, length)),
            pu.Func("out", (999, length)),
        )
        inner[y, x] = sum(pu.erf(a[y, (x * n) % length]) for n in (3, 5, 7))
        out[y, x] = sum(inner[y, (x * n) % length] for n in (3, 5, 7, 11))
        return str(pu.autoschedule([out, inner] if also_output else out, target="nvidia-hopper")).count('"shared"')

    assert [shared_funcs(1024, False), shared_funcs(1024, True), shared_funcs(1 << 14, False)] == [1, 0, 0]
