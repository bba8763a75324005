"""Long pipelines: like kernels are lowered once, processes share the work, and temporaries share memory."""

import itertools
import sys
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice import progress
from pumice.lower.launch import emit_launch, workers
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.values import ValueEvaluator

i, j = pu.vars("i j")


def layers(scales, rows="N"):
    """A chain of products, each with weights of its own and a skip connection."""
    random = np.random.default_rng(0)
    x = pu.Input("x", pu.f32, (rows, 8))
    last = x
    for n, scale in enumerate(scales):
        weight, bias = (pu.constant(random.standard_normal(shape, np.float32)) for shape in ((8, 8), (8,)))
        k, layer = pu.RVar("k", 8), pu.Func(f"layer{n}", x.shape)
        layer[i, j] = last[i, j] + x[i, j] * bias[j]
        layer[i, j] += scale * last[i, k] * weight[k, j]
        last = layer
    return last


@pytest.fixture
def lowered(monkeypatch):
    names, emit = [], emit_launch.emit_statements
    monkeypatch.setattr(emit_launch, "emit_statements", lambda kernel: names.append(kernel.name) or emit(kernel))
    return names


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("bindings", [4, 16])
def test_like_layers_are_lowered_once_and_keep_their_own_data(device, lowered, bindings, checked):
    out = layers([0.25, 0.25, 0.25, 0.5, 0.25, 0.25, 0.25])
    target = replace(device.target, max_storage_buffers=bindings)
    program = pu.build(out, schedule=pu.Schedule(), target=target, checked=checked)
    # The first reads one buffer twice, the fourth has another constant, and the last writes the caller's array.
    assert lowered == ["layer0", "layer1", "layer3", "layer6"]
    assert [step.name for step in program.steps if hasattr(step, "kernel")] == [f"layer{n}" for n in range(7)]
    x = np.random.default_rng(1).standard_normal((37, 8), np.float32)
    np.testing.assert_allclose(Executable(program, device)(x), pu.interpret(out, x), rtol=1e-4, atol=1e-4)


def test_workers_build_the_same_program(monkeypatch):
    out = layers([1, 2, 3, 4, 5])
    monkeypatch.setattr(workers, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(workers, "_SECONDS_PER_WORKER", 1e-9)
    programs = []
    for jobs in "13":
        monkeypatch.setenv("PUMICE_JOBS", jobs)
        programs.append(replace(pu.build(out), constants=()))
    assert vars(programs[0]) == vars(programs[1])


def test_an_error_in_a_worker_is_raised_in_the_caller(monkeypatch):
    monkeypatch.setenv("PUMICE_JOBS", "2")
    monkeypatch.setattr(workers, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(workers, "_SECONDS_PER_WORKER", 1e-9)
    assert list(workers.map_in_workers(lambda n: 12 // n, [1, 2, 3, 4])) == [12, 6, 4, 3]
    with pytest.raises(ZeroDivisionError):
        list(workers.map_in_workers(lambda n: 12 // n, [1, 2, 0, 4]))


def test_a_long_build_shows_progress_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    pu.build(layers([1, 2]))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pu.build(layers([1, 2]))
    assert "Compiling layer1" in capsys.readouterr().err


def test_sizes_that_share_one_unknown_are_packed_side_by_side(device):
    last = pu.Input("x", pu.i32, ("N", 3))
    widths = [3, *[(5, 40, 40, 7, 79, 1)[n % 6] for n in range(20)]]
    for before, width in itertools.pairwise(widths):
        k, layer = pu.RVar("k", before), pu.Func("layer", ("N", width))
        layer[i, j] = pu.sum(last[i, k] * (j + k + 1), k)
        last = layer
    compiled = pu.compile(last, schedule=pu.Schedule(), device=device)
    (arena,) = compiled.program.arenas
    assert ValueEvaluator(compiled.program)([6400], {})[arena] <= 1.2 * 6400 * 4 * (7 + 79)
    for rows in (0, 1, 67):
        data = np.arange(3 * rows, dtype=np.int32).reshape(rows, 3)
        np.testing.assert_array_equal(compiled(data), pu.interpret(last, data))
