"""Each test here states its result in plain NumPy, which the interpreter and both drivers must give."""

import numpy as np
import pumice as pu
import pytest


@pytest.fixture(params=["device", "swiftshader"])
def each_device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["interpreter", "device", "swiftshader"])
def load(request):
    """Turns outputs into a function."""
    if request.param == "interpreter":
        return lambda outputs: lambda *args, **kwargs: pu.interpret(outputs, *args, **kwargs)
    device = request.getfixturevalue(request.param)
    return lambda outputs: pu.compile(outputs, device=device)


@pytest.fixture
def check(each_device):
    """Requires `expected` from the interpreter and from a scheduled, bounds-checked build. Returns the Program."""

    def run(outputs, schedule, expected, *args, **kwargs):
        compiled = pu.compile(outputs, schedule=schedule, device=each_device, checked=True)
        np.testing.assert_array_equal(pu.interpret(outputs, *args, **kwargs), expected)
        np.testing.assert_array_equal(compiled(*args, **kwargs), expected)
        return compiled.program

    return run


@pytest.fixture
def integers():
    """Random whole numbers, small enough that float arithmetic on them is exact in any order."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.int32: rng.integers(0, 10, shape).astype(dtype)
