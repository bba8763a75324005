"""A random case is a script, so the one that fails is its own reproduction."""

import re

from fuzz.algorithms import Algorithm
from fuzz.meddling import meddled
from fuzz.schedules import Scheduler

PRELUDE = """\
from dataclasses import replace

import numpy as np
import pumice as pu
from pumice.runtime.execution.executable import Executable


def data(dtype, shape, seed):
    if dtype is pu.c64:
        return data(pu.f32, [*shape, 2], seed).view(np.complex64)[..., 0]
    rng = np.random.default_rng(seed)
    low, high = (-4, 4) if dtype.is_float else (dtype.min, dtype.max)
    drawn = rng.integers(low, high, shape, np.uint64 if dtype is pu.u64 else np.int64, endpoint=True)
    return np.where(rng.random(shape) < 0.7, drawn % 5, drawn).astype(dtype.numpy)

"""
BUILD = """
expected = pu.interpret(pipeline, **arguments())
program = pu.build(pipeline, schedule=s, target=target(device), checked=checked)
"""
CHECK = """\
for actual, wanted in zip(Executable(program, device)(**arguments()), expected, strict=True):
    np.testing.assert_array_equal(actual, wanted, strict=True)
"""


TARGETS = {
    "device.target": 6,
    "replace(device.target, is_cpu=False)": 1,
    "replace(device.target, is_cpu=False, family='nvidia')": 1,
    "replace(pu.Target.portable(), quirks=device.target.quirks)": 2,
}


def draw_case(choose, has_f64, meddling=10):
    """The lines that define `pipeline`, `arguments`, how it is built, and the schedule `s`.

    `meddling` is the percentage of schedules that get a few directives drawn with no regard for the rules.
    """
    target, checked = choose.weighted(TARGETS), not choose.chance(20)
    algorithm, namespace = Algorithm(choose, has_f64 and "portable" not in target), {}
    exec(PRELUDE + "\n".join(algorithm.lines), namespace)
    pipeline = namespace["pipeline"]
    given = {str(size) for source in pipeline.inputs for size in getattr(source, "shape", ())}
    sizes = [extent for extent in algorithm.extents if extent.text in pipeline.sizes]
    arguments = algorithm.arguments + [f"{size.text}={size.value}" for size in sizes if size.text not in given]
    lines = [*algorithm.lines, f"arguments = lambda: dict({', '.join(arguments)})"]
    lines += [f"target, checked = lambda device: {target}, {checked}", ""]
    if choose.chance(12):
        return "\n".join([*lines, "s = None"])
    scheduler = Scheduler(choose, pipeline, [size.text for size in sizes])
    directives = "\n".join(meddled(choose, scheduler) if choose.chance(meddling) else scheduler.lines)
    lines.append("s, stages = pu.Schedule(), {name: stage for stage, name in pipeline.names.items()}")
    if loops := sorted(set(re.findall(r"\bv\.(\w+)", directives))):
        lines.append(f'{", ".join(loops)}, = pu.vars("{" ".join(loops)}")')
    return "\n".join([*lines, re.sub(r"\bv\.", "", directives)])


def script(case, device):
    return f"{PRELUDE}{case}\n\ndevice = pu.Device({device.name!r}){BUILD}{CHECK}"
