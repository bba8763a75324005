import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.execution import executable
from pumice.runtime.execution.executable import Executable
from pumice.runtime.vulkan.vk import vk
from runtime_support import Spy, chain, live_objects, load, output_of, plus_one, random_floats, scaled, start_python

FALLIBLE = """CreateDescriptorSetLayout CreatePipelineLayout CreateShaderModule CreatePipelineCache
    CreateComputePipelines CreateDescriptorPool AllocateDescriptorSets AllocateCommandBuffers BeginCommandBuffer
    EndCommandBuffer QueueSubmit GetFenceStatus""".split()  # noqa: SIM905


def test_running_out_of_memory_in_any_call_leaks_nothing(own_device, monkeypatch):
    a = random_floats(50)

    def load_and_run():
        np.testing.assert_array_equal(load(scaled, own_device)(a, 2), a * 2)

    def settled():
        gc.collect(1)
        context = own_device._context
        pooled = len(context._handles.destructors)  # fences and one-time command buffers, kept for reuse
        return live_objects(own_device) - pooled

    load_and_run()
    before = settled()
    for i, name in enumerate(FALLIBLE):
        place = ("host", "device")[i % 2]
        with monkeypatch.context() as patch:
            Spy(patch, "vk" + name).failures = [getattr(vk, f"ERROR_OUT_OF_{place.upper()}_MEMORY")]
            with pytest.raises(pu.DeviceError, match=f"out of {place} memory"):
                load_and_run()
        assert settled() == before, name
    load_and_run()


def test_a_failed_submission_loses_no_param(own_device, monkeypatch):
    run, a = load(scaled, own_device), random_floats(50)
    run(a, 2)
    Spy(monkeypatch, "vkQueueSubmit").failures = [vk.ERROR_OUT_OF_HOST_MEMORY]
    with pytest.raises(pu.DeviceError):
        run(a, 3)
    np.testing.assert_array_equal(run(a, 3), a * 3)


def test_cached_memory_is_given_up_before_an_allocation_fails(own_device, monkeypatch):
    allocations, frees = Spy(monkeypatch, "vkAllocateMemory"), Spy(monkeypatch, "vkFreeMemory")
    own_device.empty(8 << 20, pu.u8)
    allocations.failures = [vk.ERROR_OUT_OF_DEVICE_MEMORY]
    kept = own_device.empty(16 << 20, pu.u8)
    assert len(frees.calls) == 1 and own_device._memory.reserved_bytes == kept.nbytes

    add, before = load(plus_one, own_device), live_objects(own_device)
    allocations.failures = [vk.ERROR_OUT_OF_DEVICE_MEMORY] * 2
    with pytest.raises(pu.DeviceError, match="out of device memory"):
        add(np.ones(10, np.float32))
    assert live_objects(own_device) <= before
    assert add(np.ones(10, np.float32)).tolist() == [2] * 10


def test_a_failed_pipeline_is_named(own_device, monkeypatch):
    Spy(monkeypatch, "vkCreateComputePipelines").failures = [vk.ERROR_UNKNOWN]
    with pytest.raises(pu.DeviceError, match=r"kernel 'result'.*VK_ERROR_UNKNOWN"):
        load(plus_one, own_device)
    assert load(plus_one, own_device)(np.ones(1, np.float32)) == 2


@pytest.mark.parametrize("name", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_a_lost_device_stays_lost_and_a_new_one_works(own_device, monkeypatch, name):
    add, a = load(plus_one, own_device), random_floats(5)
    Spy(monkeypatch, name).failures = [vk.ERROR_DEVICE_LOST]
    for _ in range(2):
        with pytest.raises(pu.DeviceError, match=r"lost.*new Device"):
            add(a)
    with pu.Device() as fresh:
        np.testing.assert_array_equal(load(plus_one, fresh)(a), a + 1)


def test_ctrl_c_during_a_wait_leaves_the_device_usable(own_device, monkeypatch):
    def interrupted():
        signal.raise_signal(signal.SIGINT)
        return vk.TIMEOUT

    run, a, b = load(scaled, own_device), random_floats(5000), random_floats(5000)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vk, "vkGetFenceStatus", lambda *_: vk.NOT_READY)
        waits = Spy(patch, "vkWaitForFences")
        waits.failures = [vk.TIMEOUT, interrupted]
        run(a, 2)
    signal.signal(signal.SIGINT, previous)
    assert all(arguments[-1] <= 10**8 for arguments in waits.calls)
    np.testing.assert_array_equal(run(b, 3), b * 3)


def test_eight_threads_share_a_device_and_its_executables(each_device):
    scale, add = load(scaled, each_device), load(plus_one, each_device)

    def work(gain):
        for turn in range(12):
            a = random_floats(100 * gain + turn % 3 + 1)
            given = each_device.array(a) if turn % 2 else a
            np.testing.assert_array_equal(np.asarray(add(scale(given, gain))), a * gain + 1)
            each_device.wait()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_eight_processes_share_a_cache_and_one_is_killed_while_writing(tmp_path):
    code = """
import os, signal, sys
from pumice.runtime import cache
if os.environ["VICTIM"] == "0":
    os.replace = lambda partial, _: (os.truncate(partial, 100), os.kill(os.getpid(), signal.SIGKILL))
for turn in range(50):
    cache.write("things", "shared", bytes([int(os.environ["VICTIM"])]) * 100_000)
    found = cache.read("things", "shared")
    assert found == found[:1] * 100_000
"""
    victim, *others = (start_python(code, PUMICE_CACHE_DIR=str(tmp_path), VICTIM=str(i)) for i in range(8))
    victim.communicate(timeout=120)
    assert victim.returncode == -signal.SIGKILL
    for process in others:
        output_of(process)


def test_a_process_exits_cleanly_with_work_in_flight_and_a_fork_is_refused():
    code = """
import os, sys, threading, numpy as np, pumice as pu
from runtime_support import load, plus_one
device = pu.Device()
add = load(plus_one, device)
arrays = [device.array(np.zeros(100_000, np.float32))]
if (child := os.fork()) == 0:
    for use in (lambda: add(arrays[0]), pu.Device):
        try:
            use()
        except pu.DeviceError as error:
            print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
for _ in range(20):
    arrays.append(add(arrays[-1]))
arrays.append(arrays)
"""
    assert output_of(start_python(code)).count("'spawn'") == 2


@pytest.mark.parametrize(("calls", "remembered"), [(600, 16), pytest.param(100_000, 256, marks=pytest.mark.slow)])
def test_memory_and_objects_stay_flat_over_changing_sizes(own_device, monkeypatch, calls, remembered):
    monkeypatch.setattr(executable, "_BUDGET", remembered * executable._MIN_WEIGHT)
    run, source = Executable(chain(2, own_device.target), own_device), random_floats(20_000)
    resident, usage, blocks = own_device.array(source), [], []
    for sizes in np.random.default_rng(0).integers(0, source.size, (3, calls // 3)).tolist():
        for size in sizes:
            result = run((source if size % 2 else resident)[:size])
        np.testing.assert_array_equal(result, source[:size] + 3)
        own_device.wait()
        pooled = len(own_device._context._handles.destructors)
        assert pooled <= 140
        usage.append((live_objects(own_device) - pooled, own_device._memory.reserved_bytes))
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert usage[0] == usage[1] == usage[2]
    assert blocks[2] - blocks[1] < min(calls // 3, 1000)  # Python's own memory: a leak would take one or more a call


def test_random_allocations_never_overlap_and_all_come_back(own_device):
    rng, memory, leases = np.random.default_rng(0), own_device._memory, {}
    for _ in range(3000):
        leases[rng.integers(40)] = memory.allocate(int(2 ** rng.uniform(0, 22)))
        spans = sorted((lease.span.block.address + lease.span.offset, lease.span.nbytes) for lease in leases.values())
        assert all(start + size <= following for (start, size), (following, _) in zip(spans, spans[1:]))  # noqa: RUF007
    assert memory.reserved_bytes <= 64 << 20
    leases.clear()
    memory.device.release_idle_blocks()
    assert memory.reserved_bytes == 0


def test_a_fork_is_refused_while_another_thread_is_in_a_call():
    code = """
import os, signal, threading, numpy as np, pumice as pu
from pumice.runtime.execution import device as devices
from pumice.runtime.vulkan import instance
from runtime_support import load, plus_one
device = pu.Device()
add, array = load(plus_one, device), device.array(np.zeros(4, np.float32))
add(array)
locks = add._lock, device._context.lock, device._context._waiting, instance._lock, devices._shared_lock
held, done = threading.Event(), threading.Event()
def hold():
    for lock in locks:
        lock.acquire()
    held.set(), done.wait()
    for lock in locks:
        lock.release()
threading.Thread(target=hold).start()
held.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    uses = [lambda: add(array), lambda: add.time(array), lambda: load(plus_one, device), lambda: device.empty(1, pu.u8)]
    for use in [*uses, array.numpy, device.wait, pu.Device, pu.devices, devices.default_device]:
        try:
            use()
        except pu.DeviceError as error:
            print(error, flush=True)
    device.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
done.set()
"""
    assert output_of(start_python(code)).count("'spawn'") == 9


@pytest.mark.parametrize("quirks", ["", "staged_transfers"])
def test_a_limit_on_address_space_gives_an_error(quirks):
    code = """
import numpy as np, pumice as pu
from runtime_support import limit_address_space
device, large = pu.Device("lavapipe"), np.zeros(400 << 20, np.uint8)
device.array(large[:9]).numpy()
limit_address_space(200 << 20)
try:
    device.array(large)
except pu.DeviceError as error:
    print(error)
assert device.array(np.arange(3)).numpy().tolist() == [0, 1, 2]
"""
    assert "memory" in output_of(start_python(code, PUMICE_QUIRKS=quirks))
