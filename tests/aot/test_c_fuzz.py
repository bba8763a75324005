"""Random pipelines from C, on slices of larger arrays, after smaller calls have made it record for a capacity."""

import contextlib
import random

import numpy as np
import pumice as pu
import pytest
from aot.support import CError, viewed
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices
from fuzz.long_run import case_count, run_seed
from fuzz.test_random_pipelines import is_too_large
from fuzz.test_strides import Slice
from pumice.aot.c_interface import parameters
from pumice.runtime.format.program import Array


def c_arguments(program, slices, buffers, numbers):
    """The arguments of a call at these sizes, each array being the start of its slice."""
    values = program.evaluate(numbers)
    for declared in (parameter.declared for parameter in parameters(program)):
        if not isinstance(declared, Array):
            yield numbers[declared.name]
            continue
        part = slices[declared.buffer]
        view = part.within(part.host)[(*[slice(max(values[ref], 0)) for ref in declared.shape], ...)]
        yield viewed(view, part.host, buffers[declared.buffer])


def check(seed, device, c_device):
    draw, names = random.Random(seed), {}
    case = draw_case(Choices.from_bytes(draw.randbytes(1024)), "float64" in device.target.features, meddling=0)
    exec(PRELUDE + case, names)
    dense, given = names["pipeline"], names["arguments"]()
    expected, inputs, outputs = pu.interpret(dense, **names["arguments"]()), {}, []
    for source in (each for each in dense.inputs if isinstance(each, pu.Input)):
        inputs[source.name] = part = Slice(draw, given[source.name].shape, source.dtype.numpy, device)
        part.within(part.host)[...] = given[source.name]
        part.declare(draw, source, source.name)
    for func, wanted in zip([each for each in dense.outputs for _ in each.value_types], expected, strict=True):
        outputs.append(part := Slice(draw, wanted.shape, wanted.dtype, device))
        if func.in_place is None and len(func.value_types) == 1 and func.extents is not None:
            part.declare(draw, func, dense.names[func])
    try:
        pipeline = pu.Pipeline(dense.name, dense.inputs, dense.outputs)
        program = pu.build(pipeline, schedule=names["s"], target=names["target"](device), checked=names["checked"])
    except pu.ScheduleError:
        return False
    if is_too_large(program, names["arguments"](), device):
        return False

    slices = {output.buffer: part for output, part in zip(program.outputs, outputs)}
    slices |= {each.buffer: inputs[each.name] for each in program.inputs if isinstance(each, Array)}
    before = {buffer: part.host.copy() for buffer, part in slices.items()}
    buffers = {buffer: c_device.buffer(array) if draw.random() < 0.7 else None for buffer, array in before.items()}
    sizes = {s.name: given[program.inputs[s.source[0]].name].shape[s.source[1]] for s in program.sizes if s.source}
    loaded = c_device.load(program)
    for less in (3, 2):
        with contextlib.suppress(CError):  # These sizes may be too small for it.
            smaller = {name: max(size - less, 0) for name, size in sizes.items()}
            loaded.call("run_views", *c_arguments(program, slices, buffers, given | smaller))
    for buffer, array in before.items():
        slices[buffer].host[...] = array
        if buffers[buffer]:
            c_device.write(buffers[buffer], array)
    loaded.call("run_views", *c_arguments(program, slices, buffers, given | sizes))
    for output, wanted in zip(program.outputs, expected):
        slices[output.buffer].within(before[output.buffer])[...] = wanted
    for buffer, wanted in before.items():
        got = c_device.read(buffers[buffer], wanted) if buffers[buffer] else slices[buffer].host
        np.testing.assert_array_equal(got, wanted, f"seed {seed}:\n{case}", strict=True)
    return True


@pytest.mark.slow
def test_many_cases(device, c_device):
    count, seed = case_count(100), run_seed()
    assert sum(check(f"{seed}/{n}", device, c_device) for n in range(count)) > count / 2
