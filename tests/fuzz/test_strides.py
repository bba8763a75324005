"""Random pipelines and schedules, whose arguments are given strides and passed as slices of larger arrays."""

import random

import numpy as np
import pumice as pu
import pytest
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices
from fuzz.long_run import case_count, run_seed
from fuzz.test_random_pipelines import is_too_large


class Slice:
    """An array in the middle of a larger one on the device, with its axes in a random order there."""

    def __init__(self, draw, shape, dtype, device):
        self.order = draw.sample(range(len(shape)), len(shape))
        steps = [draw.choice([1, 1, 1, 2, 3]) for _ in shape]
        starts = [draw.randrange(4) for _ in shape]
        self.index = (1, *[slice(a, a + n * step, step) for a, n, step in zip(starts, shape, steps)], ...)
        extents = [start + n * step + draw.randrange(3) for start, n, step in zip(starts, shape, steps)]
        if draw.random() < 0.5:  # Aligned arrays run kernels of their own.
            self.index = (1, *[slice(0, n) for n in shape], ...)
            extents = [n + -n % 16 if axis == self.order[-1] else n for axis, n in enumerate(shape)]
        self.host = np.ones([3, *[extents[axis] for axis in self.order]], dtype)
        self.whole = device.array(self.host)
        self.view = self.within(self.whole)

    def within(self, whole):
        return whole.transpose(0, *[1 + self.order.index(axis) for axis in range(len(self.order))])[self.index]

    def declare(self, draw, source, name):
        """Each stride is declared as the number that it is, or as a name. One array in five declares none."""
        if draw.random() < 0.8:
            strides = [stride // self.view.dtype.itemsize for stride in self.within(self.host).strides]
            source.set_strides([draw.choice([n, n, f"{name}_stride_{axis}"]) for axis, n in enumerate(strides)], None)


def check(seed, device):
    draw, names = random.Random(seed), {}
    case = draw_case(Choices.from_bytes(draw.randbytes(1024)), "float64" in device.target.features, meddling=0)
    exec(PRELUDE + case, names)
    dense, arguments = names["pipeline"], names["arguments"]()
    expected, slices, out = pu.interpret(dense, **arguments), [], []
    given = names["arguments"]()
    for source in (each for each in dense.inputs if isinstance(each, pu.Input)):
        part = Slice(draw, given[source.name].shape, source.dtype.numpy, device)
        part.declare(draw, source, source.name)
        part.view.copy_from(given[source.name])
        part.within(part.host)[...], given[source.name] = arguments[source.name], part.view
        slices.append(part)
    for func, wanted in zip([each for each in dense.outputs for _ in each.value_types], expected, strict=True):
        if func.in_place is None:
            slices.append(part := Slice(draw, wanted.shape, wanted.dtype, device))
            part.within(part.host)[...] = wanted
            if len(func.value_types) == 1 and func.extents is not None:
                part.declare(draw, func, dense.names[func])
        out.append(None if func.in_place else slices[-1].view)
    pipeline = pu.Pipeline(dense.name, dense.inputs, dense.outputs)
    try:
        program = pu.build(pipeline, schedule=names["s"], target=names["target"](device), checked=names["checked"])
    except pu.ScheduleError:
        return False
    if is_too_large(program, names["arguments"](), device):
        return False
    run = pu.Executable(program, device)
    run.submit(**given, out=out).result() if draw.random() < 0.3 else run(**given, out=out)
    for part in slices:
        np.testing.assert_array_equal(part.whole.numpy(), part.host, f"seed {seed}:\n{case}", strict=True)
    return True


@pytest.mark.parametrize(("driver", "count"), [("device", 10), ("swiftshader", 5)])
def test_seeded_cases(request, driver, count):
    assert sum(check(f"{driver}/{n}", request.getfixturevalue(driver)) for n in range(count)) > count / 2


@pytest.mark.slow
def test_many_cases(device):
    count, seed = case_count(300), run_seed()
    assert sum(check(f"{seed}/{n}", device) for n in range(count)) > count / 2
