"""The IR of a few pipelines after each pass that changes it. EXPECTTEST_ACCEPT=1 rewrites the files, for review."""

import os
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from lowering.pipelines import PIPELINES, blur, row_sums
from pumice.ir.statements import Store, walk_statements
from pumice.ir.verify import MalformedKernel
from pumice.lower import driver
from pumice.lower.passes import PASSES, KernelPass

GOLDEN = Path(__file__).with_name("golden")


def dumped(make, folder, monkeypatch):
    monkeypatch.setenv("PUMICE_DUMP", str(folder))
    pipeline, schedule = make()
    pu.build(pipeline, schedule=schedule, target="portable")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("make", PIPELINES)
def test_the_ir_after_each_pass(make, tmp_path, monkeypatch):
    sections, previous = [], None
    for path in dumped(make, tmp_path, monkeypatch):
        if (text := path.read_text(encoding="utf-8")) != previous:
            sections.append(f"==== {path.stem} ====\n{text}")
        previous = text
    golden = GOLDEN / f"{make.__name__}.txt"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        golden.write_text("\n".join(sections), encoding="utf-8")
    assert "\n".join(sections) == golden.read_text(encoding="utf-8")


def test_a_dump_has_one_file_for_each_pass(tmp_path, monkeypatch):
    names = ["infer_bounds", *[each.run.__name__ for each in PASSES]]
    files = [path.name for path in dumped(blur, tmp_path, monkeypatch)]
    assert files == [f"blur-{number:02}-{name}.txt" for number, name in enumerate(names)]


def test_a_cached_program_is_dumped_too(device, tmp_path, monkeypatch):
    pipeline, schedule = blur()
    pu.compile(pipeline, schedule=schedule, device=device)
    monkeypatch.setenv("PUMICE_DUMP", str(tmp_path))
    assert pu.compile(pipeline, schedule=schedule, device=device)(np.ones((66, 64), np.float32))[0, 0] == 6
    assert len(list(tmp_path.iterdir())) == len(PASSES) + 1


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(pu.ArgumentError, match="PUMICE_DUMP"):
        dumped(blur, tmp_path / "file", monkeypatch)


def test_validation_names_the_pass_that_breaks_a_kernel(monkeypatch):
    def drop_loops(kernel, context):
        stores = [each for each in walk_statements(kernel.body) if isinstance(each, Store)]
        return kernel.with_body(tuple(stores))

    position = next(n for n, each in enumerate(PASSES) if isinstance(each, KernelPass))
    monkeypatch.setattr(driver, "PASSES", (*PASSES[:position], KernelPass(drop_loops), *PASSES[position:]))
    monkeypatch.setenv("PUMICE_VALIDATE", "1")
    pipeline, schedule = row_sums()
    with pytest.raises(MalformedKernel, match=r"After drop_loops.*is not bound"):
        pu.build(pipeline, schedule=schedule)
