"""Runs other tests on lavapipe with subgroups of 4 lanes, where it usually has 8."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
USING_SUBGROUPS = "roles or invocations or distributed or tensorize or lanes or softmax or norm or a_vector"


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "keywords", [pytest.param(USING_SUBGROUPS, id="some"), pytest.param("test", id="all", marks=pytest.mark.slow)]
)
def test_the_language_and_linear_algebra(keywords, monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "lavapipe")
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "128")
    # Mesa's cache ignores the width, and code that was compiled for another one crashes.
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    assert run_python("-c", "import pumice as pu; print(pu.Device().target.subgroup_size)") == "4\n"
    # At this width lavapipe has no matrix units.
    chosen = f"({keywords}) and not (swiftshader or interpreter or on_matrix_units)"
    run_python("-m", "pytest", "-k", chosen, TESTS / "language", TESTS / "linalg")
