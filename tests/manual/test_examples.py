"""The programs in examples/ run, and their results are right."""

import runpy
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from scipy.sparse import csr_array
from scipy.sparse.linalg import spsolve

pytestmark = pytest.mark.usefixtures("device")


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.mark.slow
def test_fitting_a_filter_lowers_the_loss(tmp_path):
    losses = example("fit_filter")["main"](tmp_path / "picture.jpg", 20)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.slow
def test_the_ray_marcher_matches_the_interpreter(tmp_path):
    program = example("ray_marcher")
    pixels = program["main"](tmp_path / "picture.jpg", 45)
    expected = pu.interpret(program["frame"], height=45, width=80)
    # Rounding may move a ray across an edge.
    assert np.mean(np.abs(pixels.astype(int) - expected) > 2) < 0.02
    assert len(np.unique(pixels)) > 100


@pytest.mark.slow
def test_the_sparse_solver_converges_early(tmp_path):
    program = example("sparse_solver")
    (right_side, offsets, columns, entries), solution, iterations = program["main"](tmp_path / "picture.jpg", 24)
    assert 10 < iterations < program["MOST_ITERATIONS"] / 2
    np.testing.assert_allclose(solution, spsolve(csr_array((entries, columns, offsets)), right_side), atol=1e-3)
