import json
from pathlib import Path

import numpy as np
import pytest


def test_it_says_what_would_let_it_time(pumice):
    result = pumice("explain blur.pum")
    assert "compute rows in shared f32[10, 16]" in result.stdout and "H=NUMBER W=NUMBER gain=NUMBER" in result.stderr
    assert "for swiftshader" in pumice("explain blur.pum --target swiftshader -o page.html").stdout
    assert "Roofline" not in Path("page.html").read_text()


def test_sizes_come_from_words_or_files(pumice):
    assert "2 × 4 workgroups" in pumice("explain blur.pum H=16 W=64 gain=1 -o page.html --trace trace.json").stdout
    assert "Roofline" in Path("page.html").read_text()
    (event,) = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert (event["name"], event["ph"]) == ("out", "X") and event["dur"] > 0
    np.save("in.npy", np.ones((8, 48), np.float32))
    assert "at H = 8, W = 48" in pumice("explain blur.pum img=in.npy gain=1").stdout


def test_a_saved_program_has_kernels_and_times_but_no_loops(pumice):
    pumice("build blur.pum")
    assert "kernel out: workgroups of 8 × 16" in pumice("explain blur.pmx").stdout
    timed = pumice("explain blur.pmx H=16 W=64 gain=1 -o page.html").stdout
    assert "in all at H = 16" in timed and "gpu_blocks" not in timed and "OpEntryPoint" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("H=16", "needs W, gain"),
        ("--trace trace.json", "needs H, W, gain"),
        ("H=1 W=1 gain=1 gian=1", "no input or size gian"),
        ("H=-1 W=1 gain=1", "can't have the shape"),
        ("H=99999 W=99999 gain=1", "can't have the shape"),
        ("H=1 --target portable", "Remove one"),
    ],
)
def test_mistakes_get_advice(pumice, words, advice):
    assert advice in pumice(f"explain blur.pum {words}", status=2).output
