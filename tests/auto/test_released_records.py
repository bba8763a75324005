"""Tuning records that release 0.1.0 wrote still apply.

A failure here means that a record's key has changed: the text of a pipeline, the structure hash of a kernel, the name
of a decision, or the hash of a Target. Restore the key, or migrate the records when they are read.
"""

import json
import shutil
from pathlib import Path

import pumice as pu
import pytest
from auto.released_records import KERNELS, PIPELINES, decisions
from pumice.autoschedule import records
from pumice.frontend.pipeline import as_pipeline
from pumice.runtime.profiles import find_target

RECORDS = Path(__file__).with_name("records_1")
EXPECTED = json.loads((RECORDS / "expected.json").read_text())


@pytest.fixture(autouse=True)
def released_records(monkeypatch, tmp_path):
    shutil.copytree(RECORDS, tmp_path / "tuning")
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("name", KERNELS)
def test_every_recorded_choice_for_a_kernel_is_taken(name):
    target, pipeline = find_target(KERNELS[name][0]), as_pipeline(KERNELS[name][1]())
    schedule, offered = decisions(pipeline, target, dict(records.look_up(pipeline, target, {}).choices))
    assert {key: options[0] for key, options in offered.items()} == records.from_rows(EXPECTED[name])
    assert str(schedule) != str(pu.autoschedule(pipeline, target=target))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_is_built_with_its_recorded_schedule(name):
    target, pipeline = find_target(PIPELINES[name][0]), as_pipeline(PIPELINES[name][1]())
    recorded = pu.Schedule.from_text(EXPECTED[name], pipeline)
    assert recorded.to_text(pipeline) != pu.autoschedule(pipeline, target=target).to_text(pipeline)
    found, wanted = (pu.build(pipeline, schedule=each, target=target).kernels for each in (None, recorded))
    assert [kernel.spirv for kernel in found] == [kernel.spirv for kernel in wanted]
