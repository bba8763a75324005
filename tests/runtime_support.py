"""Small pipelines, and a way to watch or fail Vulkan calls."""

import dataclasses
import functools
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pumice as pu
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.program import HostValue
from pumice.runtime.vulkan.vk import vk

x, xo, xi = pu.vars("x xo xi")


def random_floats(*shape):
    """Whole numbers, so that small sums and products are exact."""
    return np.random.default_rng().integers(-1000, 1000, shape).astype(np.float32)


def pointwise(body, dtype=pu.f32):
    a = pu.Input("a", dtype, ("N",))
    result = pu.Func("result", shape=a.shape)
    result[x] = body(a)
    return result


def plus_one():
    return pointwise(lambda a: a[x] + 1)


def scaled():
    return pointwise(lambda a: a[x] * pu.Param("gain", pu.f32))


def mirrored():
    return pointwise(lambda a: a[a.shape[0] - 1 - x])


def accumulate():
    total, step = pu.Input("total", pu.f32, ("N",)), pu.Input("step", pu.f32, ("N",))
    updated = pu.Func("updated", updates=total)
    updated[x] += step[step.shape[0] - 1 - x]
    return updated


@functools.cache
def built(pipeline, target):
    return pu.build(pipeline(), target=target)


def load(pipeline, device):
    return Executable(built(pipeline, device.target), device)


def chain(stages, target):
    """a -> (a + 1) reversed -> (that + 2) reversed..., one kernel each."""
    previous, schedule = pu.Input("a", pu.f32, ("N",)), pu.Schedule()
    shape = previous.shape
    for i in range(stages):
        stage = pu.Func(f"stage{i}", shape=shape)
        stage[x] = previous[shape[0] - 1 - x] + (i + 1)
        schedule[stage].compute_root().gpu_tile((x,), (xo,), (xi,), (64,))
        previous = stage
    return pu.build(previous, schedule=schedule, target=target)


def costly(target):
    """8,192 workgroups, whose threads each loop over the whole input."""
    a = pu.Input("a", pu.f32, ("N",))
    k, total = pu.RVar("k", a.shape[0]), pu.Func("total", shape=(8192 * 4,))
    total[x] = pu.sum(a[k] + x, k)
    schedule = pu.Schedule()
    schedule[total].update(0).gpu_tile(x, xo, xi, 4)
    return pu.build(total, schedule=schedule, target=target)


def overstated(program, work):
    """The same program, said to be this much work."""
    (step,) = program.steps
    steps = (dataclasses.replace(step, work=len(program.values)),)
    return dataclasses.replace(program, values=(*program.values, HostValue("const", (work,))), steps=steps)


GRID_SHAPE = (64, 64)


def fixed_grid(target, work, body=lambda value: value + 1):
    """A kernel of 16 by 64 workgroups, which the compiler sees no reason to cut, said to be this much work."""
    a, y = pu.Input("a", pu.f32, GRID_SHAPE), pu.Var("y")
    result, schedule = pu.Func("result", GRID_SHAPE), pu.Schedule()
    result[y, x] = body(a[y, x])
    schedule[result].split(x, xo, xi, 4).gpu_blocks(y, xo).gpu_threads(xi)
    program = pu.build(result, schedule=schedule, target=target)
    assert not program.kernels[0].offset_grid
    return overstated(program, work)


def wide_grid(target, invocations):
    """Adds 1 to rows of 4096 floats. The work lies in the number of threads, so any device cuts it in the same way."""
    a, y = pu.Input("a", pu.f32, (invocations // 4096, 4096)), pu.Var("y")
    result, schedule = pu.Func("result", a.shape), pu.Schedule()
    result[y, x] = a[y, x] + 1
    schedule[result].split(x, xo, xi, 128).gpu_blocks(y, xo).gpu_threads(xi)
    return pu.build(result, schedule=schedule, target=target), random_floats(invocations // 4096, 4096)


class Spy:
    """Stands in for a Vulkan function. It keeps each call's arguments, and can fail or raise in place of the call."""

    def __init__(self, monkeypatch, name):
        self.calls, self.failures, self._real = [], [], getattr(vk, name)
        monkeypatch.setattr(vk, name, self)

    def __call__(self, *arguments):
        self.calls.append(arguments)
        failure = self.failures.pop(0) if self.failures else None
        if failure is None:
            return self._real(*arguments)
        return failure() if callable(failure) else failure


def live_objects(device):
    device.wait()
    return sum(map(len, device._context.live.values()))


def limit_address_space(spare_bytes):
    """Does what `ulimit -v` does, leaving this much beyond what the process has now."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))


def start_python(code, **environment):
    tests = str(Path(__file__).parent)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([tests, os.environ.get("PYTHONPATH", "")])} | environment
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code], env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output_of(process):
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert "Vulkan validation" not in stderr and "Traceback" not in stderr, stderr
    return stdout
