import dataclasses
import threading

import numpy as np
import pumice as pu
import pytest
from pumice.runtime import host_copy
from pumice.runtime.execution.array import DeviceArray
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.program import (
    MAX_EXTENT,
    SUBMISSION_WORK,
    WORK_OPERATIONS,
    BarrierStep,
    BufferSpec,
    Copy,
    HostValue,
    Repeat,
    Uniform,
)
from pumice.runtime.format.values import ValueEvaluator
from runtime_support import (
    Spy,
    accumulate,
    built,
    chain,
    costly,
    load,
    mirrored,
    overstated,
    plus_one,
    pointwise,
    random_floats,
    scaled,
    x,
    xi,
    xo,
)


def two_outputs():
    a = pu.Input("a", pu.f32, ("N",))
    up, down = pu.Func("up", shape=a.shape), pu.Func("down", shape=a.shape)
    up[x], down[x] = a[x] + 1, a[x] - 1
    return [up, down]


def ramp():
    start = pu.Param("start", pu.i32)
    result = pu.Func("result", shape=(pu.Size("N", multiple_of=2),))
    result[x] = x + start
    return result


def window():
    a, start = pu.Input("a", pu.f32, ("N",)), pu.Param("start", pu.i32)
    result = pu.Func("result", shape=(4,))
    result[x] = a[x + start]
    return result


def with_constants(program, *numbers):
    """The program with more values, and their Refs."""
    values = program.values + tuple(HostValue("const", (number,)) for number in numbers)
    return dataclasses.replace(program, values=values), *range(len(program.values), len(values))


def test_a_host_array_is_read_afresh_at_each_call(each_device):
    add, a = load(plus_one, each_device), np.array([1, 2], np.float32)
    first = add(a)
    a[:] = 5, 6
    assert add(a=a).tolist() == [6, 7]
    assert first.tolist() == [2, 3]


def test_a_repeated_call_takes_the_shortcut_only_while_nothing_changes(each_device, monkeypatch):
    run, a = load(mirrored, each_device), random_floats(64)
    resident, prepared, prepare = each_device.array(a), [], run._prepare
    monkeypatch.setattr(run, "_prepare", lambda *arguments: prepared.append(None) or prepare(*arguments))
    for _ in range(10):
        np.testing.assert_array_equal(run(resident).numpy(), a[::-1])
    assert len(prepared) == 1
    kept = run(resident)
    resident.copy_from(a + 1)
    for length in (64, 64, 60, 60, 64):  # These all start at the same address.
        np.testing.assert_array_equal(run(resident[:length]).numpy(), a[:length][::-1] + 1)
    np.testing.assert_array_equal(kept.numpy(), a[::-1])
    with pytest.raises(pu.ArgumentError):
        run(resident.reshape(8, 8))


def test_sizes_change_from_call_to_call(each_device):
    run = Executable(chain(2, each_device.target), each_device)
    for size in (130, 0, 1, 100_003, 130):
        a = random_floats(size)
        np.testing.assert_array_equal(run(a), a + 3)
        np.testing.assert_array_equal(run(each_device.array(a)).numpy(), a + 3)


def test_inputs_as_people_have_them(device):
    import torch

    image = pu.Input("image", pu.f32, ("H", "W"))
    y, result = pu.Var("y"), pu.Func("result", shape=image.shape)
    result[y, x] = image[y, x] + 1
    add, a = pu.compile(result, device=device), random_floats(6, 10)
    broadcast = np.broadcast_to(a[0], a.shape)
    for given in (np.asfortranarray(a), a[::-2, 1::3], a.astype(">f4"), broadcast, torch.from_numpy(a).T):
        np.testing.assert_array_equal(add(given), np.asarray(given) + 1)
    tensor = torch.zeros(6, 10)
    assert add(a, out=tensor) is tensor
    np.testing.assert_array_equal(tensor.numpy(), a + 1)
    with pytest.raises(pu.ArgumentError, match=r"'image'.*grad"):
        add(tensor.requires_grad_())
    halves = torch.tensor([1.5, 0, -3], dtype=torch.bfloat16)[::2]
    assert pu.compile(pointwise(lambda a: a[x] + 1, pu.bf16), device=device)(halves).tolist() == [2.5, -2]


@pytest.mark.parametrize("threads_start", [True, False])
@pytest.mark.parametrize("shape", [(1000,), (1, 2, 501), (7, 9, 11)])
def test_large_host_copies_are_shared_among_threads(monkeypatch, shape, threads_start):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(host_copy, "_BYTES_PER_THREAD", 64)
    monkeypatch.setattr(host_copy, "_MOST_THREADS", 8)
    if not threads_start:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    source, destination = random_floats(*shape).astype(">f4")[::-1], np.full(shape, np.nan, np.float32, order="F")
    host_copy.copy_on_host(destination, source)
    np.testing.assert_array_equal(destination, source)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [pu.u8, pu.i32])
def test_the_largest_array_is_right_to_its_last_element(device, dtype):
    most_bytes = min(device.target.max_buffer_bytes, device._context.capabilities.max_allocation)
    count = min(MAX_EXTENT, most_bytes // 16 * 16 // dtype.itemsize) - 3
    filled, start = pu.Func("filled", shape=("N",)), pu.Param("start", pu.i32)
    filled[x] = pu.cast(dtype, x % 251 + start)
    source = pu.compile(filled, device=device)(0, N=count, out=device.empty(count, dtype))
    result = pu.compile(pointwise(lambda a: a[a.shape[0] - 1 - x] + 1, dtype), device=device)(source)
    for first in (0, count // 2 - 500, count - 1000):
        expected = (count - 1 - np.arange(first, first + 1000)) % 251 + 1
        np.testing.assert_array_equal(result[first : first + 1000].numpy(), expected)


def test_outputs_may_be_supplied_in_part(each_device):
    run, a = load(two_outputs, each_device), random_floats(9)
    strided, resident = np.zeros(18, np.float32)[::2], each_device.empty(9, pu.f32)
    up, down = run(a, out=(strided, None))
    assert up is strided and isinstance(down, np.ndarray)
    np.testing.assert_array_equal([up, down], [a + 1, a - 1])
    up, down = run(a, out=(None, resident))
    assert isinstance(up, DeviceArray) and down is resident
    np.testing.assert_array_equal([up.numpy(), down.numpy()], [a + 1, a - 1])
    for shared in (strided, resident):
        with pytest.raises(pu.ArgumentError, match="overlap"):
            run(a, out=(shared, shared))


def test_an_update_in_place_writes_the_callers_array(each_device):
    run, total, step = load(accumulate, each_device), random_floats(300), random_floats(300)
    resident, expected = each_device.array(total), total + step[::-1]
    assert run(total, step) is total and run(resident, step) is resident
    np.testing.assert_array_equal([total, resident.numpy()], [expected, expected])
    run(resident, resident)
    np.testing.assert_array_equal(resident.numpy(), expected + expected[::-1])
    total.flags.writeable = False
    with pytest.raises(pu.ArgumentError, match="read-only"):
        run(total, step)


def test_a_size_may_come_by_keyword(device):
    run = load(ramp, device)
    assert run(-2, N=4).tolist() == [-2, -1, 0, 1]
    assert run(start=7, N=2, out=device.empty(2, pu.i32)).numpy().tolist() == [7, 8]


@pytest.mark.parametrize(
    ("dtype", "value"), [(pu.i8, -128), (pu.u32, 2**32 - 1), (pu.i64, -(2**40) - 3), (pu.f16, 0.1)]
)
def test_a_param_arrives_with_all_its_bits(device, dtype, value):
    run = pu.compile(pointwise(lambda a: a[x] + pu.Param("p", dtype), dtype), device=device)
    assert run(np.zeros(1, dtype.numpy), value)[0] == dtype.numpy.type(value)


FLOATS = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("pipeline", "args", "kwargs", "message"),
    [
        (scaled, (np.zeros(4), 1), {}, r"'a' \(declared at .*runtime_support.py:\d+\).*float64.*astype\(np.float32\)"),
        (scaled, (FLOATS.reshape(2, 2), 1), {}, r"'a'.*rank 2.*rank 1"),
        (scaled, (None, 1), {}, r"'a'.*NoneType"),
        (scaled, (FLOATS,), {}, r"missing argument 'gain'"),
        (scaled, (FLOATS, 1, 2), {}, r"takes 2 arguments"),
        (scaled, (FLOATS,), {"gian": 1}, r"no argument 'gian'.*\(a, gain\)"),
        (scaled, (FLOATS, 1), {"a": FLOATS}, r"both by position and by keyword"),
        (scaled, (FLOATS, "1"), {}, r"'gain'.*one number"),
        (scaled, (FLOATS, FLOATS), {}, r"(?s)'gain'.*one number"),
        (scaled, (FLOATS, 1e39), {}, r"'gain'.*out of range for f32"),
        (scaled, (FLOATS, 1), {"out": FLOATS[:3]}, r"output 'result'.*\(3,\).*\(4,\)"),
        (scaled, (FLOATS, 1), {"out": np.zeros(4)}, r"output 'result'.*float64"),
        (scaled, (FLOATS, 1), {"out": (FLOATS, FLOATS)}, r"out= has 2"),
        (accumulate, (FLOATS, FLOATS[:3]), {}, r"'step'.*\(3,\).*\(4,\).*N = 4"),
        (ramp, (2**31,), {"N": 2}, r"'start'.*out of range"),
        (ramp, (1.5,), {"N": 2}, r"'start'.*integer"),
        (ramp, (0,), {"N": 3}, r"'N' is 3.*multiple of 2"),
        (ramp, (0,), {"N": -2}, r"'N'.*out of range"),
        (ramp, (0,), {"N": 2**31}, r"'N'.*out of range"),
        (ramp, (0,), {}, r"missing argument 'N'"),
        (window, (FLOATS, 1), {}, r"\ba\b"),
        (plus_one, (np.broadcast_to(np.float32(0), 2**31),), {}, r"'a'.*limit is .* elements"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(device, pipeline, args, kwargs, message):
    run = load(pipeline, device)
    before = device._context.submitted
    with pytest.raises(pu.ArgumentError, match=message):
        run(*args, **kwargs)
    assert device._context.submitted == before


def test_an_array_beyond_the_binding_range_is_refused(device):
    huge = np.broadcast_to(np.float32(0), device.target.max_buffer_bytes // 4 + 4)
    with pytest.raises(pu.ArgumentError, match=r"too large|overflow"):
        load(plus_one, device)(huge)
    with pytest.raises(pu.DeviceError, match="smaller parts"):
        device.empty((2**25, 2**25), pu.f32)


def test_a_changed_param_is_replayed_while_earlier_calls_are_in_flight(each_device, monkeypatch):
    run, a = load(scaled, each_device), random_floats(1000)
    resident, outputs = each_device.array(a), [each_device.empty(1000, pu.f32) for _ in range(4)]
    recordings = Spy(monkeypatch, "vkAllocateDescriptorSets")
    for gain in range(100):
        run(resident, gain, out=outputs[gain % 4])
    assert len(recordings.calls) == 4
    np.testing.assert_array_equal([output.numpy() for output in outputs], [a * gain for gain in range(96, 100)])


def test_a_param_in_an_index_is_checked_each_time_but_recorded_once(device, monkeypatch):
    run, a = load(window, device), random_floats(10)
    recordings = Spy(monkeypatch, "vkAllocateDescriptorSets")
    for start in (0, 6, 3, 0):
        np.testing.assert_array_equal(run(a, start), a[start : start + 4])
    assert len(recordings.calls) == 1
    for start in (7, -1):
        with pytest.raises(pu.ArgumentError):
            run(a, start)


def test_a_loop_of_calls_settles_on_two_recordings(own_device, monkeypatch):
    add, array = load(plus_one, own_device), own_device.array(np.zeros(64, np.float32))
    recordings = Spy(monkeypatch, "vkAllocateDescriptorSets")
    for _ in range(200):
        array = add(array)
    assert len(recordings.calls) == 2
    assert array.numpy().tolist() == [200] * 64


@pytest.mark.parametrize("axis", range(3))
def test_a_grid_over_the_limit_runs_in_pieces(device, axis):
    indices = pu.vars("z y x")
    result = pu.Func("result", shape=tuple(70_000 if i == axis else 2 for i in range(3)))
    result[indices] = indices[axis]
    schedule = pu.Schedule()
    schedule[result].gpu_blocks(*indices)
    values = np.moveaxis(pu.compile(result, schedule=schedule, device=device)(), axis, -1)
    np.testing.assert_array_equal(values, np.broadcast_to(np.arange(70_000), (2, 2, 70_000)))


def long_sum(target):
    a = pu.Input("a", pu.f32, ("N",))
    k, total = pu.RVar("k", a.shape[0]), pu.Func("total", shape=(1,))
    total[x] = pu.sum(a[k], k)
    schedule = pu.Schedule()
    schedule[total].gpu_tile((x,), (xo,), (xi,), (1,))
    return pu.build(total, schedule=schedule, target=target)


def test_one_thread_sums_a_long_array(device):
    assert Executable(long_sum(device.target), device)(np.ones(100_000, np.float32))[0] == 100_000


def test_a_driver_with_short_loops_refuses_loops_built_for_another(monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "short_loops")
    with pu.Device() as old:
        with pytest.raises(pu.UnsupportedError, match="cuts short"):
            Executable(long_sum(pu.Target.portable()), old)
        assert Executable(built(plus_one, pu.Target.portable()), old)(FLOATS).tolist() == [1] * 4


def test_a_long_repeat_counts_its_turns_and_is_cut_into_submissions(device, monkeypatch):
    total, amount = pu.Input("total", pu.i32, (3,)), pu.Param("amount", pu.i32)
    updated = pu.Func("updated", updates=total)
    updated[x] += amount
    program, turns = with_constants(pu.build(updated, target=device.target), 600)
    (step,) = (step for step in program.steps if not isinstance(step, BarrierStep))
    counted = dataclasses.replace(step, uniforms=(Uniform("counter", 0),))
    assert len(step.uniforms) == 1
    run = Executable(dataclasses.replace(program, steps=(Repeat(turns, (counted, BarrierStep())),)), device)
    submits = Spy(monkeypatch, "vkQueueSubmit")
    assert run(np.zeros(3, np.int32), 0).tolist() == [sum(range(600))] * 3
    assert len(submits.calls) == 3


def test_work_is_estimated_from_the_loops(device):
    program = costly(device.target)
    (step,), evaluate = program.steps, ValueEvaluator(program)
    assert evaluate([1000], {})[step.work] == 0 and program.kernels[0].offset_grid
    assert 2 <= evaluate([1 << 30], {})[step.work] * WORK_OPERATIONS / (32768 << 30) <= 6
    assert built(plus_one, device.target).steps[0].work is None


def test_a_costly_kernel_is_cut_into_submissions(device, monkeypatch):
    run = Executable(overstated(costly(device.target), 2 * SUBMISSION_WORK * device.target.compute_units), device)
    submits = Spy(monkeypatch, "vkQueueSubmit")
    np.testing.assert_array_equal(run(np.ones(3, np.float32)), 3 + 3 * np.arange(32768))
    assert len(submits.calls) == 2


def test_a_trap_raises_and_is_cleared_for_the_next_run(each_device):
    program, zero, four = with_constants(pu.build(pointwise(lambda a: a[x], pu.u32), target=each_device.target), 0, 4)
    spring = Copy(program.inputs[0].buffer, zero, len(program.buffers), zero, four)
    buffers, steps = (*program.buffers, BufferSpec("trap", "trap", four)), (*program.steps, spring)
    run = Executable(dataclasses.replace(program, buffers=buffers, steps=steps, traps=("one", "two")), each_device)
    with pytest.raises(pu.ArgumentError, match="two"):
        run(each_device.array(np.array([2], np.uint32)))
    assert run(np.array([0, 9], np.uint32)).tolist() == [0, 9]


def test_profile_and_time_measure_each_step_and_change_no_array(device, tmp_path):
    run, a = Executable(chain(2, device.target), device), random_floats(6400)
    profile = run.profile(a, runs=2)
    assert [(step.name, step.grid) for step in profile.steps] == [("stage0", (100, 1, 1)), ("stage1", (100, 1, 1))]
    assert all(0 < step.seconds < profile.total for step in profile.steps)
    assert "stage1  100x1x1" in str(profile)
    events = profile.to_chrome_trace(tmp_path / "trace.json")["traceEvents"]
    assert events[1]["ts"] == events[0]["dur"] and (tmp_path / "trace.json").exists()
    assert len(run.statistics()) == len(run.program.kernels)

    update, resident, host = load(accumulate, device), device.array(a), a.copy()
    assert update.time(resident, a) > 0 and update.profile(host, a, runs=1).total > 0
    np.testing.assert_array_equal([resident.numpy(), host], [a, a])


@pytest.mark.parametrize(("size", "array"), [("out", "runs"), ("runs", "out")])
def test_parameters_may_have_the_names_of_options(device, size, array):
    source, result = pu.Input(array, pu.i32, (1,)), pu.Func("result", shape=(size,))
    result[x] = source[0] + x
    compiled, start = pu.compile(result, device=device), np.int32([5])
    assert compiled(start, **{size: 3}).tolist() == [5, 6, 7]
    assert compiled(**{array: start, size: 2}).tolist() == [5, 6]
    assert 37 in compiled.profile(**{array: start, size: 37}).values
    assert 37 in compiled.explain(start, **{size: 37}).profile.values
    assert compiled.time(start, **{size: 3}) > 0
    with pytest.raises(pu.ArgumentError, match=f"missing argument '{size}'"):
        compiled.profile(start)
    assert pu.tune(result, {array: start, size: 3}, budget=0, device=device, save=False).directives


def test_lazy_tensors_give_their_values_and_are_never_written(device):
    import torch
    from torch.testing._internal.two_tensor import TwoTensor

    add, negated = load(plus_one, device), torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert add(negated).tolist() == pu.interpret(plus_one(), negated).tolist() == [-1, 5]
    assert device.array(torch._neg_view(torch.ones(2, dtype=torch.bfloat16))).numpy().tolist() == [-1, -1]
    assert add(torch._efficientzerotensor(2)).tolist() == [1, 1]
    with pytest.raises(pu.ArgumentError, match="lazy view"):
        add(np.ones(2, np.float32), out=negated)
    with pytest.raises(pu.ArgumentError, match="subclass"):
        add(TwoTensor(torch.ones(2), torch.ones(2)))
