"""The tuner, with made-up times in place of the device's, so that what it should find is known."""

import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from auto.catalogue import func, x, y
from click.testing import CliRunner
from distributed import Client
from pumice.apps.cli import main
from pumice.autoschedule import records
from pumice.frontend.pipeline import as_pipeline
from pumice.tune import search
from pumice.tune.candidates import CandidateBuilder
from pumice.tune.measurement import Measurer

DATA = np.random.default_rng(0).integers(0, 99, (40, 300), np.int32)
TABLE = np.arange(300, dtype=np.int32)
BEST = (128, 1, 1)


def scaled(shape=("H", 300), table=TABLE):
    source = pu.Input("source", pu.i32, shape)
    return func("out", (y, x), source[y, x] * pu.constant(table, name="table")[x], source.shape)


def workgroup(outputs, device, **estimates):
    return pu.compile(outputs, device=device, estimates=estimates).program.kernels[0].workgroup_size


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))


@pytest.fixture
def rigged(monkeypatch):
    """Workgroups of 128 are twice as fast as any others. The untuned schedule has 64."""

    def time(measurer, executable):
        return 1e-3 if executable.program.kernels[0].workgroup_size == BEST else 2e-3

    def profile(measurer, executable):
        found = real_profile(measurer, executable)
        return replace(found, steps=tuple(replace(step, seconds=time(measurer, executable)) for step in found.steps))

    real_profile = Measurer.profile
    monkeypatch.setattr(Measurer, "time", time)
    monkeypatch.setattr(Measurer, "profile", profile)


def test_real_measurements_give_a_right_schedule(device):
    out = scaled()
    outcome = search(out, [DATA], budget=30, device=device)
    assert outcome.candidates > 1
    assert 0 < outcome.seconds <= outcome.untuned_seconds
    np.testing.assert_array_equal(pu.compile(out, device=device)(DATA), DATA * TABLE)


def test_later_compiles_use_the_winner(device, rigged, monkeypatch):
    out = scaled()
    assert workgroup(out, device) != BEST
    schedule = pu.tune(out, {"source": DATA}, device=device)
    assert pu.build(out, schedule=schedule, target=device.target).kernels[0].workgroup_size == BEST
    assert workgroup(out, device) == BEST
    assert workgroup(scaled(table=TABLE + 1), device) == BEST  # written anew, with other weights
    assert workgroup(scaled(("H", 200)), device) != BEST
    assert pu.build(out, target=replace(device.target, name="another")).kernels[0].workgroup_size != BEST
    monkeypatch.setenv("PUMICE_TUNING", "0")
    assert workgroup(out, device) != BEST


def test_records_of_format_1_are_still_used(tmp_path):
    shutil.copytree(Path(__file__).with_name("records_1"), tmp_path / "tuning")
    assert pu.build(scaled()).kernels[0].workgroup_size == (20, 1, 1)


def test_another_pipeline_with_the_same_kernel_gains_too(device, rigged):
    pu.tune(scaled((40, 300)), [DATA], device=device)
    other = func("other", x, pu.cast(pu.i8, x), (5,))
    kernels = pu.compile([scaled((40, 300)), other], device=device).program.kernels
    assert {kernel.name: kernel.workgroup_size for kernel in kernels}["out"] == BEST


def test_each_size_has_its_own_record(device, rigged):
    out = scaled()
    for rows in (40, 30, 40):
        pu.tune(out, [DATA[:rows]], device=device)
    found = records.read_records(pu.Pipeline("out", None, out), device.target)
    assert [record.sizes for record in found] == [{"H": 30}, {"H": 40}]


def test_estimates_choose_the_nearest_record(device):
    pipeline = as_pipeline(scaled())
    for rows, threads in (1000, 32), (10, 16), (100_000, 8):
        schedule = pu.Schedule()
        schedule[pipeline.outputs[0]].split(x, pu.Var("xo"), pu.Var("xi"), threads).gpu_blocks(y, pu.Var("xo"))
        schedule[pipeline.outputs[0]].gpu_threads(pu.Var("xi"))
        records.save(
            pipeline, device.target, records.TuningRecord({"H": rows}, schedule.to_text(pipeline), 1.0, []), {}
        )
    assert [workgroup(pipeline, device, H=rows)[0] for rows in (0, 50, 200, 1000, 20_000)] == [16, 16, 32, 32, 8]
    assert workgroup(pipeline, device)[0] == 8


def test_a_model_with_dynamic_shapes_uses_what_was_tuned(device, rigged):
    torch = pytest.importorskip("torch")
    from pumice.apps import nn

    data, model = torch.from_numpy(DATA), torch.nn.ReLU()
    exported = torch.export.export(model, (data,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert nn.compile(exported, device=device).program.kernels[0].workgroup_size != BEST
    pu.tune(nn.pipeline(exported), [DATA], device=device)
    compiled = nn.compile(exported, device=device)
    assert compiled.program.kernels[0].workgroup_size == BEST
    assert nn.build(exported, target=device.target).kernels[0].workgroup_size == BEST
    torch.testing.assert_close(compiled(data[:7] - 50), model(data[:7] - 50))


def test_nothing_is_kept_without_save(device, rigged):
    pu.tune(scaled(), [DATA], device=device, save=False)
    assert not records.folder_of(device.target).exists()


def test_a_wrong_candidate_never_wins(device, rigged):
    verdicts = iter([True])
    outcome = search(scaled(), [DATA], budget=30, device=device, check=lambda result: next(verdicts, False))
    assert outcome.wrong
    assert outcome.seconds == outcome.untuned_seconds
    assert workgroup(scaled(), device) != BEST


def test_results_are_compared_with_the_untuned_ones(device):
    source = pu.Input("source", pu.f32, (3,))
    variants = [func("out", x, source[x] * factor, (3,)) for factor in (2.0, 2.000001, 2.1)]
    measurer = Measurer(pu.Pipeline("out", None, variants[0]), {"source": np.float32([1, np.nan, 3])}, device, None)
    assert [measurer.is_right(pu.compile(each, device=device)) for each in variants] == [True, True, False]


def test_an_input_that_is_updated_in_place_is_left_alone(device, rigged):
    source = pu.Input("source", pu.i32, DATA.shape)
    doubled, data = pu.Func("doubled", updates=source), DATA.copy()
    doubled[y, x] *= 2
    outcome = search(doubled, [data], budget=30, device=device)
    assert (outcome.seconds, outcome.wrong) == (1e-3, 0)
    np.testing.assert_array_equal(data, DATA)


def test_an_interrupted_run_keeps_what_it_found(device, rigged, monkeypatch):
    def interrupt_after_a_win(*args):
        path = save(*args)
        if args[2].seconds == 1e-3:
            raise KeyboardInterrupt
        return path

    save = records.save
    monkeypatch.setattr(records, "save", interrupt_after_a_win)
    with pytest.raises(KeyboardInterrupt):
        pu.tune(scaled(), [DATA], device=device)
    assert workgroup(scaled(), device) == BEST


def test_no_budget_gives_the_untuned_schedule(device):
    out = scaled()
    untuned = pu.autoschedule(out, target=device.target, estimates={"H": 40})
    assert str(pu.tune(out, [DATA], budget=0, device=device)) == str(untuned)


def test_processes_can_build(device, rigged):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        pu.tune(scaled(), [DATA], budget=120, device=device, executor=executor)
    assert workgroup(scaled(), device) == BEST


def test_a_machine_with_cores_to_spare_forks_builders(device, rigged, monkeypatch):
    monkeypatch.setenv("PUMICE_JOBS", "4")
    pu.tune(scaled(), [DATA], budget=120, device=device)
    assert workgroup(scaled(), device) == BEST


def test_a_dask_cluster_can_build(device, rigged):
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
        pu.tune(scaled(), [DATA], budget=120, device=device, executor=client.get_executor())
    assert workgroup(scaled(), device) == BEST


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda content: content | {"format": 99}, None),
        (lambda content: content | {"entries": [7]}, "damaged"),
        (lambda content: [], "damaged"),
        (lambda content: content | {"entries": [content["entries"][0] | {"sizes": {"H": "40"}}]}, "damaged"),
        (lambda content: content | {"entries": [content["entries"][0] | {"schedule": "no.such()"}]}, "can't be used"),
        (
            lambda content: content | {"entries": [content["entries"][0] | {"schedule": "out.unroll(y)"}]},
            "can't be used",
        ),
    ],
)
def test_an_unknown_or_damaged_record_is_ignored(device, rigged, change, warning, recwarn):
    path = search(scaled(), [DATA], budget=30, device=device).path
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    assert workgroup(scaled(), device) != BEST
    assert [warning in str(each.message) for each in recwarn if "tun" in str(each.message)] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "typical call"),
        ({"sorce": DATA}, {}, "typical call"),
        ([DATA.astype(np.float32)], {}, "dtype"),
        ([DATA[:, :7]], {}, "300"),
        ([DATA], {"budget": -1}, "seconds"),
        ([DATA], {"executor": "dask"}, "get_executor"),
        ([DATA], {"check": lambda result: False}, "rejects"),
    ],
)
def test_bad_calls_are_refused(device, arguments, options, message):
    with pytest.raises(pu.ArgumentError, match=message):
        pu.tune(scaled(), arguments, device=device, **options)


def test_the_command_prints_a_schedule_that_parses(rigged, tmp_path):
    source = tmp_path / "scaled.pum"
    source.write_text(pu.to_text(scaled()))
    result = CliRunner().invoke(main, ["tune", str(source), "H=40"])
    assert result.exit_code == 0, result.output
    assert "2 ms untuned, 1 ms tuned" in result.stderr
    pipeline, schedule = pu.parse(source.read_text() + result.stdout)
    assert pu.build(pipeline, schedule=schedule).kernels[0].workgroup_size == BEST


def looked_up(table):
    source = pu.Input("source", pu.i32, ("H", 300))
    return func("out", (y, x), source[y, pu.constant(table, name="table")[x]], source.shape)


def test_a_worker_knows_the_range_of_a_table_of_indices(device):
    table = TABLE[::-1] // 2 + 5
    with ThreadPoolExecutor(1) as executor:
        builder = CandidateBuilder(as_pipeline(looked_up(table)), device.target, {"H": 40}, executor)
        assert builder.submit({}).result().code == builder.build({}).code
