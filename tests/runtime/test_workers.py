"""The processes that share a long build."""

import os
import signal
import time
from pathlib import Path

import pumice as pu
import pytest
from pumice import processes
from pumice.apps.imaging import APPS
from pumice.lower.launch import workers
from runtime_support import start_python

ENDLESS_BUILD = """
import os, signal, time
from pumice.lower.launch import workers
signal.signal(signal.SIGINT, signal.default_int_handler)
os.setpgid(0, 0)
workers._TRIAL_SECONDS, workers._SECONDS_PER_WORKER, parent = 0, 1e-12, os.getpid()
def work(item):
    if os.getpid() != parent:
        os.write(1, b"%d\\n" % os.getpid())
        while True:
            time.sleep(1)
list(workers.map_in_workers(work, range(9)))
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until_ended(pids):
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def eager_workers(monkeypatch):
    monkeypatch.setenv("PUMICE_JOBS", "2")
    monkeypatch.setattr(workers, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(workers, "_SECONDS_PER_WORKER", 1e-12)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL), (os.kill, signal.SIGINT), (os.killpg, signal.SIGINT)],
)
def test_a_signal_ends_a_build_and_its_workers(send, number):
    process = start_python(ENDLESS_BUILD, PUMICE_JOBS="3")
    pids = [int(process.stdout.readline()) for _ in range(3)]
    send(process.pid, number)
    _, errors = process.communicate(timeout=60)  # The workers hold these pipes open too.
    assert process.returncode == -number
    assert errors.count("Traceback") == (number == signal.SIGINT)
    wait_until_ended(pids)


def test_a_busy_worker_that_was_not_forked_ends_with_its_parent():
    code = """
from pumice import processes
processes.CAN_FORK = False
processes.WorkerPool(1).submit(exec, "import os, time; print(os.getpid(), flush=True); time.sleep(600)").result()
"""
    with start_python(code) as process:
        pid = int(process.stderr.readline())
        process.kill()
    wait_until_ended([pid])


def test_an_interrupt_while_forking_is_not_lost():
    hook = "import os, signal; os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))"
    process = start_python(hook + ENDLESS_BUILD, PUMICE_JOBS="3")
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT


def test_a_killed_worker_costs_only_time(eager_workers):
    parent = os.getpid()

    def double(item):
        if item == 3 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return 2 * item

    with pytest.warns(UserWarning, match="ended early"):
        assert list(workers.map_in_workers(double, range(6))) == [0, 2, 4, 6, 8, 10]


def test_a_failure_that_only_workers_meet_is_named(eager_workers):
    with pytest.warns(UserWarning, match="pickle"):
        assert [each() for each in workers.map_in_workers(lambda n: lambda: n, range(4))] == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error")  # A warning would say that the workers failed, and that the caller took over.
@pytest.mark.parametrize("name", ["bilateral_grid", "hist"])
def test_workers_that_are_not_forked_build_the_same_program(eager_workers, monkeypatch, name):
    target = pu.Target.named("amd-rdna3")
    pipeline, schedule = APPS[name].build(target)
    monkeypatch.setattr(processes, "CAN_FORK", False)
    monkeypatch.delattr(os, "fork")
    spawned, spawn = [], processes._SpawnedWorker
    monkeypatch.setattr(processes, "_SpawnedWorker", lambda: spawned.append(spawn()) or spawned[-1])
    shared = pu.build(pipeline, schedule=schedule, target=target)
    monkeypatch.setenv("PUMICE_JOBS", "1")
    alone = pu.build(pipeline, schedule=schedule, target=target)
    assert len(spawned) == 2 and (shared.kernels, shared.steps, shared.values) == (
        alone.kernels,
        alone.steps,
        alone.values,
    )


@pytest.mark.filterwarnings("error")
def test_kernels_emitted_in_workers_still_share_buffers_params_and_counters(eager_workers, monkeypatch):
    x, step = pu.Var("x"), pu.RVar("step", "STEPS")
    a, gain, shift = pu.Input("a", pu.f32, ("N",)), pu.Param("gain", pu.f32), pu.Param("shift", pu.i32)
    first, deep = pu.Func("first", a.shape), pu.Func("deep", a.shape)
    first[x] = a[x] * gain
    value = pu.repeat_edge(first)[x + shift]
    for n in range(600):  # Pickle alone would run out of stack in this.
        value = value * gain + n
    deep[x] = pu.require(value > 0, value, "it must be positive")

    def mixed(state):
        following = pu.Func("following", a.shape)
        following[x] = pu.repeat_edge(state)[x + step] + deep[x] * gain
        return following

    out, schedule = pu.Func("out", (pu.cast(pu.i32, a.shape[0] * gain),)), pu.Schedule()
    out[x] = pu.repeat_edge(pu.fold(step, deep, mixed))[x] + pu.repeat_edge(first)[x - shift]
    schedule[first].compute_root()
    schedule[deep].compute_root().store_in("texture")
    shared = pu.build(out, schedule=schedule)
    monkeypatch.setenv("PUMICE_JOBS", "1")
    assert vars(shared) == vars(pu.build(out, schedule=schedule)) and len(shared.kernels) > 4
