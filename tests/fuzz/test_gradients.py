"""The gradients of any pipeline match finite differences in f64, in the interpreter, as text and on the device.

The long run takes the settings that test_random_pipelines.py describes. A failure prints a script that reproduces it.
"""

import random

import pumice as pu
import pytest
from fuzz.choices import Choices
from fuzz.differentiable import DifferentiableAlgorithm
from fuzz.long_run import case_count, run_seed

PRELUDE = """\
import numpy as np
import pumice as pu
from autodiff.differences import check_gradients, compiled, through_text


def data(dtype, shape, seed):
    return np.random.default_rng(seed).uniform(-1, 1, shape)

"""


def is_checked(seed, runs, order):
    """False if the algorithm has the one kind of update that it may draw and pu.grad refuses."""
    algorithm = DifferentiableAlgorithm(Choices(random.Random(seed).randrange))
    sizes = [f"{extent.text}={extent.value}" for extent in algorithm.extents if extent.text.isalpha()]
    arguments = ", ".join([*algorithm.arguments, *sizes])
    check = f"check_gradients(loss, wrt, pipeline.inputs, dict({arguments}), [{runs}], order={order})"
    script = PRELUDE + "\n".join([*algorithm.lines, check])
    try:
        exec(script, {})
    except Exception as error:
        if isinstance(error, pu.UnsupportedError) and "may write a point twice" in str(error):
            return False
        error.add_note(script)
        raise
    return True


def fuzz(seed, count, on_device, twice):
    """One case in `on_device` is compiled too, and one in `twice` is differentiated again."""
    checked = sum(
        is_checked(f"{seed}/{n}", "through_text" if n % on_device else "compiled", 1 if (n + 1) % twice else 2)
        for n in range(count)
    )
    assert checked > 0.8 * count


def test_seeded_gradients(device):
    fuzz("quick", 10, on_device=10, twice=10)


@pytest.mark.slow
def test_many_gradients(device, record_property):
    seed, count = run_seed(), case_count(500)
    fuzz(seed, count, on_device=2, twice=5)
    record_property("fuzz", f"{device.name}, seed {seed}: {count} gradients")
