"""The IR of a few pipelines after each pass that changes it. EXPECTTEST_ACCEPT=1 rewrites the files, for review."""

import inspect
import os
import re
from pathlib import Path
from textwrap import indent

import numpy as np
import pumice as pu
import pytest
from lowering.pipelines import PIPELINES, blur, row_sums
from pumice.ir.statements import Store, walk_statements
from pumice.ir.verify import MalformedKernel
from pumice.lower import driver
from pumice.lower.passes import PASSES, KernelPass
from pumice.runtime.spirv_tools import disassemble

GOLDEN = Path(__file__).with_name("golden")
INTERNALS = Path(__file__).parents[2] / "docs" / "internals"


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


def walkthrough_listings(language):
    """Each listing in this language, with the heading that it is under."""
    sections = (INTERNALS / "walkthrough.md").read_text(encoding="utf-8").split("\n## ")
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(section.partition("\n")[0], text) for section in sections for text in pattern.findall(section)]


def test_the_walkthrough_quotes_the_pipeline_and_its_ir(tmp_path, monkeypatch):
    ((_, source),) = walkthrough_listings("py")
    assert indent(source, "    ") in inspect.getsource(blur)
    dumps = {path.stem.split("-")[-1]: path.read_text(encoding="utf-8") for path in dumped(blur, tmp_path, monkeypatch)}
    listings = {heading.split("`")[1]: text for heading, text in walkthrough_listings("text")}
    for name, text in listings.items():
        for excerpt in text.split("...\n"):
            assert excerpt in dumps[name], name
    texts = ["", *dumps.values()]
    assert list(listings) == [name for name, before, after in zip(dumps, texts, texts[1:]) if after != before]


def test_the_walkthrough_quotes_the_spirv():
    def without_ids(listing):
        return " ".join(re.sub(r"%\d+", "%", listing).split())

    ((_, excerpt),), (pipeline, schedule) = walkthrough_listings("spirv"), blur()
    (kernel,) = pu.build(pipeline, schedule=schedule, target="portable").kernels
    assert without_ids(excerpt) in without_ids(disassemble(kernel.spirv))


def test_the_architecture_page_lists_every_pass_in_order():
    section = (INTERNALS / "architecture.md").read_text(encoding="utf-8").split("## The passes")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == [each.run.__name__ for each in PASSES]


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
