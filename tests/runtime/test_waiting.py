"""Waiting by an event instead of a fence. The validation layers check that nothing is reused or destroyed too soon."""

import gc
import itertools
import signal
import types

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.vulkan import context as context_module
from pumice.runtime.vulkan.vk import vk
from runtime_support import Spy, live_objects, load, plus_one, random_floats, scaled


@pytest.fixture
def polled_device(monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "slow_fences")
    with pu.Device() as opened:
        opened._context._poll_seconds = 60  # So every call counts as short, however busy the machine is.
        yield opened


def never_set(device, monkeypatch):
    """Makes every call seem long."""
    monkeypatch.setattr(device._context, "_poll_seconds", 0)
    monkeypatch.setattr(vk, "vkGetEventStatus", lambda *_: vk.EVENT_RESET)


def fenced(submits):
    return [fence != vk.NULL for _, _, _, fence in submits.calls]


def test_short_calls_have_only_an_occasional_fence_and_use_bounded_memory(polled_device, monkeypatch):
    run, a = load(scaled, polled_device), random_floats(500)
    submits, live = Spy(monkeypatch, "vkQueueSubmit"), []
    for gain in range(200):  # Each new Param takes a command buffer of its own.
        np.testing.assert_array_equal(run(a, gain), a * gain)
        live.append(live_objects(polled_device))
    assert 200 <= len(fenced(submits)) <= 202 and 3 <= sum(fenced(submits)) <= 5
    assert live[-1] == live[140]


def test_calls_behind_another_have_fences(polled_device, monkeypatch):
    add, a = load(plus_one, polled_device), polled_device.array(np.zeros(9, np.float32))
    add(a).numpy()
    submits = Spy(monkeypatch, "vkQueueSubmit")
    for _ in range(100):
        a = add(a)
    assert fenced(submits)[-99:] == [True] * 99 and a.numpy().tolist() == [100] * 9


def test_a_long_call_gets_a_fence_and_blocks_on_it(polled_device, monkeypatch):
    add, a = load(plus_one, polled_device), random_floats(5)
    add(a)
    never_set(polled_device, monkeypatch)
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *_: vk.NOT_READY)
    submits, blocks = Spy(monkeypatch, "vkQueueSubmit"), Spy(monkeypatch, "vkWaitForFences")
    np.testing.assert_array_equal(add(a + 1), a + 2)
    assert fenced(submits) == [False, True] and blocks.calls


@pytest.mark.parametrize(("kind", "blocks"), [("discrete", False), ("integrated", True)])
def test_only_a_discrete_gpu_polls_through_a_call_of_some_milliseconds(monkeypatch, kind, blocks):
    monkeypatch.setenv("PUMICE_QUIRKS", "slow_fences")
    with pu.Device() as device:
        add, a = load(plus_one, device), random_floats(5)
        add(a)
        device._context._poll_seconds = context_module._POLL_SECONDS[kind]
        milliseconds, polls = itertools.count(), itertools.count()
        clock = types.SimpleNamespace(perf_counter=lambda: next(milliseconds) / 1000)
        real_status = vk.vkGetEventStatus

        def set_at_the_tenth_poll(*arguments):
            while real_status(*arguments) == vk.EVENT_RESET:
                pass
            return vk.EVENT_SET if next(polls) >= 10 else vk.EVENT_RESET

        monkeypatch.setattr(vk, "vkGetEventStatus", set_at_the_tenth_poll)
        monkeypatch.setattr(context_module, "time", clock)
        submits = Spy(monkeypatch, "vkQueueSubmit")
        np.testing.assert_array_equal(add(a + 1), a + 2)
        assert any(fenced(submits)) == blocks


def test_a_wait_does_not_block_on_a_later_call(polled_device, monkeypatch):
    add, a = load(plus_one, polled_device), polled_device.array(random_floats(5))
    add(a).numpy()
    context, first = polled_device._context, add(a)
    serial, _ = context.submitted, add(first)
    monkeypatch.setattr(context, "_poll_seconds", 0)
    Spy(monkeypatch, "vkGetEventStatus").failures = [vk.EVENT_RESET] * 3
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *_: vk.NOT_READY)
    blocks = Spy(monkeypatch, "vkWaitForFences")
    context.wait(serial)
    assert context.completed == serial and not blocks.calls


def test_what_is_dropped_is_destroyed_at_the_next_wait(polled_device):
    def load_and_run():
        load(plus_one, polled_device)(random_floats(5))
        gc.collect(1)
        return live_objects(polled_device) - len(polled_device._context._handles.destructors)

    assert load_and_run() == load_and_run() and not polled_device._context.garbage


@pytest.mark.parametrize("name", ["vkGetEventStatus", "vkGetFenceStatus"])
def test_a_lost_device_is_noticed_even_if_the_event_says_nothing(polled_device, monkeypatch, name):
    add, a = load(plus_one, polled_device), random_floats(5)
    add(a)
    never_set(polled_device, monkeypatch)
    monkeypatch.setattr(vk, name, lambda *_: vk.ERROR_DEVICE_LOST)
    for _ in range(2):
        with pytest.raises(pu.DeviceError, match=r"lost.*new Device"):
            add(a)


def test_ctrl_c_while_polling_leaves_the_device_usable(polled_device, monkeypatch):
    run, a = load(scaled, polled_device), random_floats(5000)
    run(a, 1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    Spy(monkeypatch, "vkGetEventStatus").failures = [lambda: signal.raise_signal(signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        run(a, 2)
    signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(run(a, 3), a * 3)
