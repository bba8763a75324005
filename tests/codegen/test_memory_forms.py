"""Wide, narrow and guarded accesses to each kind of memory."""

from dataclasses import replace

import numpy as np
import pytest
from kernel_harness import buffer, hardware, lower, run, thread
from operands import differences, random_values
from pumice.ir import build
from pumice.ir import index as ix
from pumice.ir import statements as st
from pumice.ir.buffers import Space
from pumice.ir.expressions import Builtin, Shuffle
from pumice.ir.node import Op
from pumice.runtime.dtypes import DTYPES, bf16, bool_, f16, f32, f64, i8, i32, i64, u8, u32
from pumice.runtime.spirv_tools import disassemble
from pumice.runtime.target import Target

THREADS = 8
T = thread(THREADS)


def lanes_of(source, index, lanes, guard=ix.TRUE):
    loaded = build.load(source, index, guard, lanes)
    return (loaded,) if lanes == 1 else tuple(build.lane(loaded, i) for i in range(lanes))


def copy(destination, source, first, source_first, count, lanes):
    return [
        st.Store(destination, ix.add(first, i), lanes_of(source, ix.add(source_first, i), lanes))
        for i in range(0, count, lanes)
    ]


def check_every_width(device, target, dtype):
    """Each chunk goes through shared memory and registers, written in one width and read in another."""
    chunk = 16 // dtype.itemsize
    size, mine, mirrored = THREADS * chunk, ix.mul(T, chunk), ix.mul(ix.sub(THREADS - 1, T), chunk)
    widths = sorted({1, 2, chunk // 2, chunk})
    routes = [(write, read) for write in widths for read in widths if chunk in (write, read) or write + read == 2]
    source, result = buffer(dtype, size), buffer(dtype, size * len(routes))
    body = []
    for i, (write, read) in enumerate(routes):
        shared = buffer(dtype, size, Space.SHARED)
        registers = buffer(dtype, chunk, Space.REGISTER, packed=i % 3 > 0)
        body += copy(shared, source, mine, mine, chunk, write) + [st.Barrier()]
        body += copy(registers, shared, 0, mirrored, chunk, read)
        body += copy(result, registers, ix.add(mine, i * size), 0, chunk, write)
    data = random_values(dtype, size, np.random.default_rng(0))
    arrays = {source: data, result: np.ones(size * len(routes), dtype.numpy)}
    expected = np.tile(data.reshape(THREADS, chunk)[::-1].ravel(), len(routes))
    assert not differences(run(device, target, body, arrays, THREADS)[result], expected).any()


@pytest.mark.parametrize("dtype", [bool_, i8, f16, bf16, f32, i64], ids=str)
def test_every_width_through_every_memory(machine, dtype):
    check_every_width(*machine, dtype)


@pytest.mark.parametrize("dtype", [u8, f16], ids=str)
def test_shared_memory_without_aliasing(device, dtype):
    check_every_width(device, replace(device.target, features=device.target.features - {"shared_aliasing"}), dtype)


@pytest.mark.parametrize("dtype", [u8, bf16, f32], ids=str)
def test_parts_of_a_shared_chunk_at_computed_positions(machine, dtype):
    chunk = 16 // dtype.itemsize
    source, result = buffer(dtype, 32), buffer(dtype, 64)
    wide, narrow = buffer(dtype, 32, Space.SHARED), buffer(dtype, 32, Space.SHARED)
    t = thread(32)
    first, is_first = ix.mul(t, chunk), ix.less(t, 32 // chunk)
    body = [
        st.Store(wide, first, lanes_of(source, first, chunk, is_first), is_first),
        st.Barrier(),
        st.Store(narrow, t, lanes_of(wide, ix.sub(31, t), 1)),
        st.Barrier(),
        st.Store(result, first, lanes_of(narrow, first, chunk, is_first), is_first),
        st.Store(result, ix.add(t, 32), lanes_of(narrow, t, 1)),
    ]
    data = np.arange(32).astype(dtype.numpy)
    found = run(*machine, body, {source: data, result: np.zeros(64, dtype.numpy)}, 32)[result]
    np.testing.assert_array_equal(found, np.tile(data[::-1], 2))


@pytest.mark.parametrize("dtype", [u8, f16, f32, i64], ids=str)
def test_failed_guards_give_zero_and_touch_nothing(machine, dtype):
    source, result = buffer(dtype, 4), buffer(dtype, 4 * THREADS)
    far = ix.mul(T, 1 << 26)
    is_first = ix.less(T, 1)
    body = [
        st.Store(result, ix.mul(T, 4), lanes_of(source, far, 2, is_first)),
        st.Store(result, ix.add(ix.mul(T, 4), 2), lanes_of(source, ix.add(far, 3), 1, is_first)),
        st.Store(result, ix.add(far, 3), (build.const(dtype, 7),), is_first),
    ]
    arrays = {source: np.array([1, 2, 3, 4], dtype.numpy), result: np.full(4 * THREADS, 9, dtype.numpy)}
    assert run(*machine, body, arrays, THREADS)[result].tolist() == [1, 2, 4, 7] + [0, 0, 0, 9] * (THREADS - 1)


def test_neighbouring_bytes_are_updated_in_place_by_different_workgroups(machine):
    data = buffer(u8, 4096)
    index = ix.linear([(thread(64), 64), (hardware(Builtin.WORKGROUP, 64), 1)])
    body = [st.Store(data, index, (build.binary(Op.ADD, build.load(data, index), build.const(u8, 77)),))]
    before = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    np.testing.assert_array_equal(run(*machine, body, {data: before}, 64, 64)[data], before + 77)


@pytest.mark.parametrize("dtype", [i32, u32, f32], ids=str)
def test_atomics(machine, dtype):
    ops = {Op.ADD: np.add, Op.MUL: np.multiply, Op.MIN: np.minimum, Op.MAX: np.maximum}
    if dtype.is_integer:
        ops |= {Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor}
    source = buffer(dtype, THREADS)
    data = np.array([3, -1, 5, 7, -3, 1, 9, 11]).astype(dtype.numpy)
    value, one, body, arrays = build.load(source, T), build.const(dtype, 1), [], {source: data}
    for op in ops:
        result, shared = buffer(dtype, 8), buffer(dtype, 4, Space.SHARED)
        arrays[result] = np.ones(8, dtype.numpy)
        body += [st.Store(shared, ix.ZERO, (one,) * 4, ix.less(T, 1)), st.Barrier()]
        body += [st.Atomic(memory, ix.mod(T, 2), op, value) for memory in (result, shared)] + [st.Barrier()]
        body += [st.Store(result, ix.const(4), lanes_of(shared, ix.ZERO, 4), ix.less(T, 1))]
    _, *results = run(*machine, body, arrays, THREADS).values()
    for found, ufunc in zip(results, ops.values()):
        reduced = ufunc.reduce(data.reshape(-1, 2), initial=1, dtype=dtype.numpy).tolist()
        assert found.tolist() == [*reduced, 1, 1] * 2, ufunc


@pytest.mark.parametrize("name", ["device", "swiftshader"])
def test_shuffles_of_every_type(request, name):
    device = request.getfixturevalue(name)
    size, rng = device.target.subgroup_size, np.random.default_rng(0)
    index = ix.linear([(hardware(Builtin.SUBGROUP, 2), size), (hardware(Builtin.LANE, size), 1)])
    body, arrays = [], {}
    for dtype in DTYPES.values():
        if dtype is not f64 or "float64" in device.target.features:
            data, swapped = buffer(dtype, 2 * size), build.local("swapped", dtype)
            arrays[data] = random_values(dtype, 2 * size, rng)
            body += [st.Let(swapped, Shuffle(build.load(data, index), 3))]
            body += [st.Store(data, index, (swapped,))]
    for data, found in run(device, device.target, body, arrays, 2 * size, subgroup_size=size).items():
        assert not differences(found, arrays[data][np.arange(2 * size) ^ 3]).any(), data.dtype


@pytest.mark.parametrize("dtype", [u8, f16, bf16, f32], ids=str)
def test_a_chunk_is_copied_whole(dtype):
    target = Target(features=frozenset({"int8", "int16", "float16", "round_even16"}))
    chunk = 16 // dtype.itemsize
    source, result = buffer(dtype, THREADS * chunk), buffer(dtype, THREADS * chunk)
    registers, shared = buffer(dtype, chunk, Space.REGISTER, packed=True), buffer(dtype, 128, Space.SHARED)
    mine = ix.mul(T, chunk)
    body = copy(registers, source, 0, mine, chunk, chunk) + copy(shared, registers, mine, 0, chunk, chunk)
    kernel, _ = lower([*body, st.Barrier(), *copy(result, shared, mine, 0, chunk, chunk)], target, THREADS)
    text = disassemble(kernel.spirv)
    assert text.count("OpStore") == text.count("OpLoad %v4") == 3
    assert "OpCompositeConstruct" not in text


@pytest.mark.parametrize("dtype", [bool_, u8, f16, bf16, i64], ids=str)
def test_emulated_shared_memory_is_no_larger(dtype):
    shared, result = buffer(dtype, 64, Space.SHARED), buffer(dtype, THREADS)
    body = [st.Store(shared, T, (build.const(dtype, 1),)), st.Barrier(), *copy(result, shared, T, T, 1, 1)]
    kernel, _ = lower(body, Target.portable(), THREADS)
    assert kernel.shared_bytes == 64 * dtype.itemsize
    assert not kernel.features
