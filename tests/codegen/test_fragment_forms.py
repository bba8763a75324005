"""Cooperative matrices, fed from buffers and from shared memory that was filled a chunk at a time."""

import numpy as np
import pytest
from kernel_harness import buffer, lower, run, thread
from pumice.ir import build
from pumice.ir import index as ix
from pumice.ir import statements as st
from pumice.ir.buffers import Fragment, Space
from pumice.runtime.dtypes import bf16, f16, f32
from pumice.runtime.execution.device import Device
from pumice.runtime.target import MatrixShape, Target


def product_kernel(shape, threads):
    """c = 1 + a @ b.T, with `a` staged in padded shared memory."""
    m, n, k, dtype = shape.rows, shape.columns, shape.depth, shape.operand
    lanes = min(16 // dtype.itemsize, k)
    a, b, c = buffer(dtype, m * k), buffer(dtype, n * k), buffer(shape.accumulator, m * n)
    staged = buffer(dtype, m * (k + lanes), Space.SHARED)
    left = buffer(dtype, 1, Space.FRAGMENT, fragment=Fragment(m, k, "a"))
    right = buffer(dtype, 1, Space.FRAGMENT, fragment=Fragment(k, n, "b"))
    total = buffer(shape.accumulator, 2, Space.FRAGMENT, fragment=Fragment(m, n, "accumulator"))
    row, is_row = thread(threads), ix.less(thread(threads), m)
    body = []
    for column in range(0, k, lanes):
        chunk = build.load(a, ix.add(ix.mul(row, k), column), is_row, lanes)
        values = tuple(build.lane(chunk, i) for i in range(lanes))
        body.append(st.Store(staged, ix.add(ix.mul(row, k + lanes), column), values, is_row))
    body += [
        st.Barrier(),
        st.FragmentFill(total, ix.ONE, build.const(shape.accumulator, 1)),
        st.FragmentMove(left, ix.ZERO, staged, ix.ZERO, ix.const(k + lanes)),
        st.FragmentMove(right, ix.ZERO, b, ix.ZERO, ix.const(k), column_major=True),
        st.FragmentMultiply(total, left, right, (ix.ONE, ix.ZERO, ix.ZERO)),
        st.FragmentMove(total, ix.ONE, c, ix.ZERO, ix.const(n), store=True),
    ]
    return body, (a, b, c)


def test_a_product_in_each_type_that_the_device_offers(device):
    shapes = {shape.operand: shape for shape in device.target.matrix_shapes[::-1] if shape.accumulator.bits == 32}
    assert f16 in shapes, "these tests need matrix units; `pumice driver install` fetches a driver that has them"
    for shape in shapes.values():
        check_product(device, shape)


def test_fragments_straight_from_uploaded_buffers_raise_no_hazard(monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "staged_transfers")
    with Device() as device:
        check_product(device, next(shape for shape in device.target.matrix_shapes if shape.accumulator is f32))


def check_product(device, shape):
    target, dtype = device.target, shape.operand
    body, (a, b, c) = product_kernel(shape, target.subgroup_size)
    rng = np.random.default_rng(0)
    left, right = (rng.integers(-100, 100, (n, shape.depth)).astype(dtype.numpy) for n in (shape.rows, shape.columns))
    arrays = {a: left.ravel(), b: right.ravel(), c: np.zeros(shape.rows * shape.columns, c.dtype.numpy)}
    found = run(device, target, body, arrays, target.subgroup_size, subgroup_size=target.subgroup_size)[c]
    np.testing.assert_array_equal(found, (1 + left.astype(np.int64) @ right.astype(np.int64).T).ravel())


@pytest.mark.parametrize("version", [(1, 1), (1, 2), (1, 3)])
def test_bf16_product_is_valid_and_lists_its_features(version):
    needed = frozenset({"cooperative_matrix", "bfloat16_matrix", "int16", "subgroups"})
    target = Target(vulkan_version=version, features=needed | {"int8", "float64"})
    body, _ = product_kernel(MatrixShape(16, 16, 16, bf16, f32), 32)
    assert lower(body, target, 32, subgroup_size=32)[0].features == needed
