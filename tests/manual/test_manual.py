"""The manual's examples run as they are printed, each page's in order in a folder of its own."""

import os
import re
import runpy
import shlex
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import pytest
from aot.support import run, vulkan_include
from PIL import Image
from pumice.apps.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# What docs/aot.md's fragment of C leaves to the reader.
C_PROGRAM = """#include <stdio.h>
{includes}
int main(void) {{
    enum {{ height = 3, width = 4 }};
    float pixels[height * width] = {{1}}, blurred[height * width];
{statements}
    return status != PUMICE_OK || !(blurred[0] > 0);
}}
"""


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    """The page on language models downloads one, so it is slow."""
    chosen = [page for page in PAGES if language in dict(blocks(page))]
    return [pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if page.stem == "llm" else []) for page in chosen]


@pytest.fixture
def folder(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(ROOT / "examples" / "c" / "blur.pum", tmp_path)
    pixels = np.random.default_rng(0).random((48, 64), np.float32)
    np.save("in.npy", pixels)
    Image.fromarray(np.uint8(pixels * 255)).convert("RGB").save("photo.png")
    return tmp_path


def run_python(page):
    code = "\n".join(text for language, text in blocks(page) if language == "python")
    Path("page.py").write_text(code)
    runpy.run_path("page.py", run_name="__main__")


def run_shell(line):
    """A command that takes minutes, or the network, has a test of its own. Here it only has to exist."""
    match shlex.split(line, comments=True):
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case [python, "-m", module, *_] if python.endswith("python"):
            assert (ROOT / f"{module.replace('.', '/')}.py").exists() or find_spec(module)
        case [python, script, *_] if python.endswith("python"):
            assert (ROOT / script).is_file()
        case ["pumice", "calibrate", *arguments]:
            run("pumice", "calibrate", *arguments, "--budget", "0", "--no-save")
        case ["pumice", "transcribe", audio, *arguments]:
            Path(audio).touch(), Path("whisper.pmx").touch()
            main.get_command(click.Context(main), "transcribe").make_context("transcribe", [audio, *arguments])
        case ["pumice" | ".venv/bin/pumice", "bench" | "tune" | "generate" | "chat" as name, *arguments]:
            main.get_command(click.Context(main), name).make_context(name, arguments)
        case _:
            run("sh", "-c", line.replace("~/.local/share/pumice/driver/include", shlex.quote(str(vulkan_include()))))


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, folder):
    run_python(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("sh"))
def test_shell_examples(page, folder):
    run_python(page)
    for language, text in blocks(page):
        if language == "c":
            includes, _, statements = text.partition("\n\n")
            Path("main.c").write_text(C_PROGRAM.format(includes=includes, statements=statements))
        for line in filter(None, text.splitlines()) if language == "sh" else ():
            run_shell(line)


@pytest.mark.parametrize("lesson", sorted((ROOT / "docs" / "lessons").glob("*.py")), ids=lambda path: path.stem)
def test_lessons(lesson, folder, capsys):
    """Each checks its own results. Those that show a mistake must be refused."""
    runpy.run_path(str(lesson), run_name="__main__")
    assert capsys.readouterr().out.count("As expected:") == lesson.read_text().count("As expected:")


def test_explain_prints_what_its_page_shows(folder, capsys):
    page = ROOT / "docs" / "explain.md"
    run_python(page)
    assert dict(blocks(page))["text"] in capsys.readouterr().out


def test_the_page_on_bounds_shows_real_errors_and_ir(folder, capsys, monkeypatch):
    page = ROOT / "docs" / "internals" / "bounds.md"
    monkeypatch.setenv("PUMICE_DUMP", "ir")
    run_python(page)
    written = capsys.readouterr().out + "".join(path.read_text() for path in Path("ir").iterdir())
    listings = [text.rstrip() for language, text in blocks(page) if language == "text"]
    assert listings and [text for text in listings if text not in written] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
