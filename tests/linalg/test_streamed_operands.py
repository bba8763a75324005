"""Products whose right operand is stored as fragments, and so is loaded without shared memory."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pumice as pu
import pytest
from dumps import ir_after
from pumice import layout_probe
from pumice.lower.describe import fragment_order, tile_shapes
from pumice.lower.kernel import fragment_layout
from pumice.tiling import MatmulTile

i, j, row_block, column_block, d0, d1 = pu.vars("i j row_block column_block d0 d1")


@pytest.fixture
def in_fragments(device):
    """Scales a tile that is given in fragments. A software driver takes minutes to compile a GPU's tile."""
    if not device.target.matrix_shapes:
        pytest.skip("The device has no matrix units.")
    side = max(shape.rows for shape in device.target.matrix_shapes)
    return lambda rows, columns, depth, *rest: MatmulTile(rows * side, columns * side, depth * side, *rest)


def wavy(value):
    return ((value / 64 + 0.1) * value / 8 - 0.5) * value + 2 * value - 3


def dense_layer(weights, tile, rows="M", depth=None, when=None, activation=abs, streams=True):
    """activation(x @ weights.T + bias) + residual, over the first `depth` of the weights' columns."""
    columns, depth = len(weights), depth or weights.shape[1]
    x, residual = pu.Input("x", pu.f16, (rows, depth)), pu.Input("residual", pu.f16, (rows, columns))
    w, bias, k = pu.constant(weights), pu.constant(np.arange(columns, dtype=np.float32)), pu.RVar("k", depth)
    total, out, s = pu.Func("total", (rows, columns)), pu.Func("out", (rows, columns)), pu.Schedule()
    term = pu.cast(pu.f32, x[i, k]) * pu.cast(pu.f32, w[j, k])
    total[i, j] = pu.cast(pu.f32, 0)
    total[i, j] += pu.when(when(k), term) if when else term
    out[i, j] = pu.cast(pu.f16, activation(total[i, j] + bias[j] / 16)) + residual[i, j]
    s[out].epilogue_of(total)
    tile.apply(s[total].update(0), pu.f16, i, j, k)
    s[total].update(0).gpu_blocks(row_block, column_block)
    if streams:
        s[w].store_as_fragments(d0, d1)
    return pu.Pipeline("layer", [x, residual], out), s


def expected(x, weights, residual, activation=abs):
    return activation(x.astype(np.float64) @ weights.T + np.arange(len(weights)) / 16) + residual


def emitted(pipeline, schedule, target):
    return ir_after("emit_kernels", pipeline, schedule=schedule, target=target)


@pytest.mark.parametrize(
    ("tile", "rows", "columns", "depth"),
    [
        ((1, 4, 2, (1, 2)), 21, 72, 80),
        ((1, 2, 4, (1, 1, 2)), 5, 9, 75),
        pytest.param((2, 4, 4, (1, 2)), 45, 72, 80, marks=pytest.mark.slow),
        pytest.param((1, 4, 2, (1, 1), 2), 70, 77, 203, marks=pytest.mark.slow),
        pytest.param((2, 4, 3, (2, 2)), 33, 130, 40, marks=pytest.mark.slow),
        pytest.param((1, 2, 9, (1, 1)), 16, 32, 300, marks=pytest.mark.slow),
        pytest.param((1, 4, 2, (1, 2)), 5, 9, 3, marks=pytest.mark.slow),
    ],
)
def test_a_streamed_product_is_right_at_any_size(device, normal, close, in_fragments, tile, rows, columns, depth):
    x, weights, residual = (normal(pu.f16, *shape) for shape in ((rows, depth), (columns, depth), (rows, columns)))
    pipeline, schedule = dense_layer(weights, in_fragments(*tile))
    assert ".ring" in emitted(pipeline, schedule, device.target)
    close(
        pu.compile(pipeline, schedule=schedule, device=device, checked=True)(x, residual),
        expected(x, weights, residual),
    )


@pytest.mark.parametrize("k_tiles", [18.5, *[pytest.param(n, marks=pytest.mark.slow) for n in (2, 16, 17, 18)]])
def test_a_loop_with_two_buffers_is_right_however_it_unrolls(device, normal, close, in_fragments, k_tiles):
    tile = in_fragments(1, 4, 2, (1, 2), 2)
    depth = int(k_tiles * tile.depth)
    x, weights, residual = (normal(pu.f16, *shape) for shape in ((21, depth), (72, depth), (21, 72)))
    pipeline, schedule = dense_layer(weights, tile, rows=21)
    assert ".ring" in emitted(pipeline, schedule, device.target)
    close(pu.compile(pipeline, schedule=schedule, device=device)(x, residual), expected(x, weights, residual))


@pytest.mark.parametrize("depth", [pytest.param(32, marks=pytest.mark.slow), 37])
def test_weights_beyond_the_sum_or_outside_its_condition_are_ignored(device, normal, close, in_fragments, depth):
    x, weights, residual = normal(pu.f16, 20, depth), normal(pu.f16, 64, 64), normal(pu.f16, 20, 64)
    used = (np.arange(64) < depth) & (np.arange(64) % 5 != 2)
    weights[:, ~used] = np.nan
    pipeline, schedule = dense_layer(weights, in_fragments(1, 4, 2, (1, 2)), depth=depth, when=lambda k: k % 5 != 2)
    found = pu.compile(pipeline, schedule=schedule, device=device, checked=True)(x, residual)
    close(found, expected(x[:, used[:depth]], weights[:, used], residual))


def as_nvidia(device):
    """This device, scheduled and lowered as NVIDIA's are. Little shared memory keeps a CPU's tiles small."""
    shared_bytes = 6 << 10 if device.target.is_cpu else device.target.max_shared_bytes
    return replace(device.target, is_cpu=False, family="nvidia", compute_units=1, max_shared_bytes=shared_bytes)


@pytest.mark.parametrize("is_streamed", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_heavy_epilogue_is_a_loop_over_strips_of_registers(device, normal, close, in_fragments, is_streamed):
    x, weights, residual = normal(pu.f16, 70, 24), normal(pu.f16, 44, 24), normal(pu.f16, 70, 44)
    pipeline, schedule = dense_layer(weights, in_fragments(3, 2, 2, (1, 1)), activation=wavy, streams=is_streamed)
    code = emitted(pipeline, schedule, as_nvidia(device))
    assert "for strip in 3" in code and "staging" not in code
    found = pu.Executable(pu.build(pipeline, schedule=schedule, target=as_nvidia(device), checked=True), device)(
        x, residual
    )
    close(found, expected(x, weights, residual, wavy))


def test_any_kernel_can_read_a_constant_that_is_stored_as_fragments(device, normal):
    weights = normal(pu.f16, 3, 21, 37)
    w, out, s, d2 = pu.constant(weights), pu.Func("out", weights.shape), pu.Schedule(), pu.Var("d2")
    out[d0, d1, d2] = w[d0, d1, d2]
    s[w].reorder_storage(d2, d0).store_as_fragments(d2, d1)
    for _ in range(2):  # The second comes from the cache, which stores only how the constant is packed.
        np.testing.assert_array_equal(pu.compile(out, schedule=s, device=device)(), weights)


def test_the_probe_refuses_a_wrong_guess_at_the_layout(device, in_fragments, monkeypatch):
    monkeypatch.setattr(layout_probe, "knows_fragment_layout", lambda target: True)
    if not layout_probe.confirms_fragment_layout(device):
        pytest.skip("This driver's fragments have another layout anyway.")
    lanes = device.target.subgroup_size
    monkeypatch.setattr(fragment_layout, "likely_patch", lambda unit, _: (lanes // 2, 2, 1))
    assert not layout_probe.confirms_fragment_layout(device)


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_a_kernel_skips_its_test_of_the_layout_only_once_that_is_confirmed(device, normal, in_fragments, is_confirmed):
    """The kernel is built on a wrong guess, so its result shows which of its versions ran."""
    x, weights, residual = normal(pu.f16, 8, 16), normal(pu.f16, 16, 16), normal(pu.f16, 8, 16)
    pipeline, schedule = dense_layer(weights, in_fragments(1, 2, 2, (1, 1)), rows=8)
    lanes, fresh = device.target.subgroup_size, pu.Device(device.info)
    fresh._context.is_layout_confirmed = is_confirmed
    with ExitStack() as stack:
        for module in (fragment_layout, fragment_order, tile_shapes):
            stack.enter_context(mock.patch.object(module, "likely_patch", lambda unit, _: (lanes // 4, 4, 1)))
        program = pu.build(pipeline, schedule=schedule, target=as_nvidia(device))
    error = np.abs(pu.Executable(program, fresh)(x, residual) - expected(x, weights, residual)).max()
    assert (error > 0.1) == is_confirmed


@pytest.mark.parametrize("buffers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_left_operand_in_shared_memory_is_used_in_place(device, in_fragments, buffers):
    tile = in_fragments(1, 4, 2, (1, 2), buffers)
    rows, columns, depth = 2 * tile.rows + 3, tile.columns, 3 * tile.depth
    random = np.random.default_rng(0)
    data, weights = (random.integers(-2, 3, (count, depth)).astype(np.float16) for count in (rows, columns))
    x, w, k = pu.Input("x", pu.f16, data.shape), pu.constant(weights), pu.RVar("k", depth)
    doubled, total, s = pu.Func("doubled"), pu.Func("total", (rows, columns)), pu.Schedule()
    doubled[i, j] = 2 * x[i, j]
    total[i, j] = pu.sum(pu.cast(pu.f32, doubled[i, k]) * pu.cast(pu.f32, w[j, k]), k)
    tile.apply(s[total].update(0), pu.f16, i, j, k)
    s[total].update(0).gpu_blocks(row_block, column_block)
    s[doubled].compute_at(s[total].update(0), column_block).store_in("shared")
    s[w].store_as_fragments(d0, d1)
    code = emitted(total, s, device.target)
    assert ".ring" in code and "total.operand" not in code
    np.testing.assert_array_equal(pu.compile(total, schedule=s, device=device)(data), 2 * np.float32(data) @ weights.T)
