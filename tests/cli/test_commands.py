import json
import os
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pumice as pu
import pytest
from PIL import Image
from pumice.apps.cli import main
from pumice.runtime import driver
from pumice.runtime.profiles import find_target
from runtime_support import Spy
from scipy import ndimage

DATA = np.random.default_rng(0).random((19, 33), np.float32)
BLURRED = ndimage.uniform_filter(DATA, 3, mode="nearest")
GENERATORS = """\
import pumice as pu

@pu.generator
def ramp(length: int, step: float = 1, dtype: pu.DType = pu.f32):
    out, x = pu.Func("out", shape=(length,)), pu.Var("x")
    out[x] = pu.cast(dtype, x * step + 1 / length)
    return out
"""


@pytest.mark.parametrize("name", ["", *main.list_commands(click.Context(main)), "driver install"])
def test_help_has_an_example(pumice, name):
    assert f"pumice {name}" in pumice(f"{name} --help").output.partition("Example")[2]


def test_devices_json_is_a_target(pumice, device):
    assert f"{device.name} ({device.info.kind}" in pumice("devices").output.partition("<- chosen")[0].splitlines()[-1]
    Path("gpu.json").write_text(text := pumice("devices --json").stdout)
    assert [entry["name"] for entry in json.loads(text) if entry["chosen"]] == [device.name]
    assert find_target("gpu.json") == device.target


def test_with_no_driver_devices_says_why_and_build_still_works(pumice, tmp_path):
    hidden = {"XDG_DATA_HOME": str(tmp_path), "VK_DRIVER_FILES": str(tmp_path / "none.json"), "PUMICE_VALIDATE": "0"}

    def run(line, seed):
        environment = os.environ | hidden | {"PYTHONHASHSEED": seed, "PUMICE_CACHE_DIR": str(tmp_path / seed)}
        return subprocess.run(
            [sys.executable, "-m", "pumice", *line.split()], env=environment, capture_output=True, text=True
        )

    listing = run("devices", "1")
    assert listing.returncode == 1 and "pumice driver install" in listing.stderr and "Traceback" not in listing.stderr
    assert run(f"build {tmp_path}/blur.pum --emit c,spv,pmx -o there", "2").returncode == 0
    pumice("build blur.pum --emit c,spv --emit pmx -o here")
    here, there = ({path.name: path.read_bytes() for path in Path(name).iterdir()} for name in ("here", "there"))
    assert here == there and {"blur.h", "blur.c", "blur.pmx", "pumice.h"} < here.keys()


def test_driver_install_reports_the_folder_or_the_failure(pumice, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(driver, "_fetch", lambda prefix, progress: 1 / 0)
    assert "Could not install" in pumice("driver install", 1).output
    monkeypatch.setattr(driver, "_fetch", lambda prefix, progress: prefix.mkdir())
    assert str(tmp_path) in pumice("driver install").output


def test_run_from_text_and_from_a_saved_program(pumice):
    np.save("in.npy", DATA)
    pumice("run blur.pum img=in.npy gain=2 -o first.npy")
    np.testing.assert_allclose(np.load("first.npy"), 2 * BLURRED, rtol=1e-6)
    pumice("build blur.pum --emit pmx,spv,asm")
    assert "time (us)" in pumice("run blur.pmx gain=2 img=in.npy -o out=new/second.npy --profile").output
    np.testing.assert_allclose(np.load("new/second.npy"), 2 * BLURRED, rtol=1e-6)
    [kernel] = pu.load("blur.pmx").program.kernels
    assert [path.read_bytes() for path in Path().glob("*.spv")] == [kernel.spirv]
    assert "OpEntryPoint" in next(Path().glob("*.spvasm")).read_text()


def test_run_with_several_pipelines_outputs_and_a_size(pumice):
    with open("blur.pum", "a") as file:
        file.write("pipeline two(out: i32, on: bool) -> a[N], b[N] { a[x] = x + out; b[x] = on & (x > 0) }")
    assert "blur.pum:blur" in pumice("run blur.pum", 2).output
    assert "[16 17 18]" in pumice("run blur.pum:two out=0x10 on=true N=3 -o b=b.npy").output
    assert np.load("b.npy").tolist() == [False, True, True]
    assert pumice("build blur.pum").stdout.split() == ["blur.pmx", "two.pmx"]


def test_a_bundle_verifies_and_a_wrong_one_fails(pumice):
    np.save("in.npy", DATA)
    pumice("build blur.pum --example img=in.npy --example gain=1")
    assert "0 of 627 wrong" in pumice("verify blur.pmx").output
    pu.load("blur.pmx").program.save("wrong.pmx", examples=[pu.aot.Example({"img": DATA, "gain": 2}, BLURRED)])
    assert "MISMATCH" in pumice("verify wrong.pmx", 1).output
    pumice("build blur.pmx --emit c -o c")
    assert Path("c/verify/blur_verify.c").is_file()


def test_generators(pumice):
    Path("shapes.py").write_text(GENERATORS)
    pumice("build shapes.py:ramp length=4 step=2.5 dtype=i32")
    np.testing.assert_array_equal(pu.load("ramp.pmx")(), np.int32([0, 2, 5, 7]), strict=True)
    assert "[0.5 1.5]" in pumice("run shapes.py length=2").output
    assert "shapes.py:6: ZeroDivisionError" in pumice("build shapes.py:ramp length=0", 1).output
    assert "must be an integer" in pumice("build shapes.py:ramp length=many", 1).output
    assert "generators are ramp" in pumice("build shapes.py:slope", 2).output


def test_a_model(pumice):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(33, 3), torch.nn.ReLU()).eval()
    torch.export.save(torch.export.export(model, (torch.from_numpy(DATA),)), "tiny.pt2")
    np.save("in.npy", DATA)
    pumice("build tiny.pt2 --example input=in.npy")
    pumice("verify tiny.pmx")
    pumice("run tiny.pt2 input=in.npy -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), model(torch.from_numpy(DATA)).detach(), atol=1e-6)


def test_names_stay_inside_the_folder(pumice):
    Path("odd.pum").write_text("pipeline `../*/é`() -> `../up`[2] { `../up`[x] = x }")
    pumice("build odd.pum --emit c,spv,pmx -o deep/out")
    assert sorted(path.name for path in Path().iterdir()) == ["blur.pum", "deep", "odd.pum"]
    assert [path.name for path in Path("deep").iterdir()] == ["out"]
    assert pu.load(next(Path("deep/out").glob("*.pmx"))).program.name == "../*/é"


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("biuld", 2, "'build'"),
        ("run missing.pum", 2, "no file missing.pum"),
        ("run in.npy", 2, "Give FILE.pum"),
        ("run blur.pum img=in.npy", 2, "img=FILE gain=NUMBER"),
        ("run blur.pum img=in.npy gian=1", 2, "no input gian"),
        ("run blur.pum in.npy", 2, "NAME=VALUE"),
        ("run blur.pum img=in.npy gain=1,5", 2, "such as 0.5"),
        ("run blur.pum img=none.npy gain=1", 2, "no file 'none.npy'"),
        ("run blur.pum img=blur.pum gain=1", 1, "neither a .npy file nor an image"),
        ("run blur.pum img=in.npy gain=1 -o out.txt", 1, ".npy, .png"),
        ("run blur.pum img=in.npy gain=1 -o a.npy -o b.npy", 2, "2 files"),
        ("run blur.pum img=in.npy gain=1 -o in.npy/out.npy", 1, "Could not write"),
        ("run blur.pum img=in.npy gain=1 --device nonesuch", 1, "No device matches"),
        ("build blur.pum --emit exe", 2, "c, spv, pmx, asm"),
        ("build blur.pum --target voodoo", 1, "portable, nvidia-hopper"),
        ("build blur.pum radius=2", 2, "no option radius"),
        ("build bad.pum", 1, "bad.pum:1:12: unexpected `;`"),
        ("build bad.py:f", 1, "SyntaxError"),
        ("build bad.pt2", 1, "bad.pt2"),
        ("run bad.pmx", 1, "bad.pmx"),
        ("verify bad.pmx", 1, "bad.pmx"),
        ("demo blur.pum", 1, "nor an image"),
        ("bench nonesuch", 1, "basics"),
    ],
)
def test_mistakes_get_advice(pumice, line, status, advice):
    np.save("in.npy", DATA)
    for suffix in ("pum", "py", "pt2", "pmx"):
        Path(f"bad.{suffix}").write_text("pipeline p(;)")
    before = set(Path().iterdir())
    assert advice in pumice(line, status).stderr
    assert set(Path().iterdir()) == before


def test_demo_marks_a_squares_corners(pumice, device):
    photo = np.full((60, 80), 40, np.uint8)
    photo[20:40, 30:60] = 200
    Image.fromarray(photo).save("square.png")
    assert device.name in pumice("demo square.png").output
    sharpened, corners = (np.asarray(Image.open(f"out/square_{name}.png")) for name in ("sharpened", "corners"))
    assert sharpened[20, 45, 0] > 200 > 40 > sharpened[19, 45, 0] and sharpened[5, 5, 0] == 40
    marks, count = ndimage.label((corners == (0, 255, 0)).all(axis=2))
    centres = ndimage.center_of_mass(marks > 0, marks, range(1, count + 1))
    np.testing.assert_allclose(centres, [(20, 30), (20, 59), (39, 30), (39, 59)], atol=1.5)


def test_demo_needs_no_timestamps(pumice, monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "no_timestamps")
    stamps = Spy(monkeypatch, "vkCmdWriteTimestamp")
    Image.fromarray(np.uint8(DATA * 255)).save("photo.png")
    assert pumice("demo photo.png").output.count("runs in") == 2 and not stamps.calls


def test_demo_has_a_default_photo(pumice, monkeypatch):
    pumice("demo -o here")
    assert Image.open("here/astronaut_corners.png").size == (512, 512)
    monkeypatch.setattr("pumice.apps.cli.demo.find_spec", lambda name: None)
    assert "Marked the 63 strongest" in pumice("demo").output  # the drawing's polygons have that many corners


def test_the_manuals_generator(pumice):
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    Path("filters.py").write_text(manual.partition("```python")[2].partition("```")[0])
    pumice("build filters.py:box radius=2 dtype=u8")
    assert pu.load("box.pmx")(np.uint8([1, 2, 200])).tolist() == [205, 404, 603]


def test_an_input_updated_in_place_can_be_saved_and_bundled(pumice):
    Path("p.pum").write_text("pipeline p(a: i32[N]) -> out[N] { kv = Func(updates=a); kv[x] += 1; out[x] = kv[x] * 2 }")
    np.save("a.npy", np.int32([1, 2]))
    assert "[4 6]" in pumice("run p.pum a=a.npy -o kv=kv.npy").output
    assert (np.load("a.npy").tolist(), np.load("kv.npy").tolist()) == ([1, 2], [2, 3])
    pumice("build p.pum --example a=a.npy")
    pumice("verify p.pmx")


def test_a_depfile_lists_what_a_generator_imports_and_opens(pumice):
    Path("depfile_helper.py").write_text("import json\nLENGTH = json.load(open('the #1 length.json'))")
    Path("the #1 length.json").write_text("4")
    Path("shapes.py").write_text("from depfile_helper import LENGTH\n" + GENERATORS)
    pumice("build shapes.py:ramp length=4 -o out --depfile out/ramp.d")
    target, *inputs = Path("out/ramp.d").read_text().rstrip().split(" \\\n  ")
    assert target == f"{Path.cwd()}/out/ramp.pmx:" and pu.__file__ in inputs and json.__file__ not in inputs
    own = [Path(path).name for path in inputs if path.startswith(str(Path.cwd()))]
    assert own == ["depfile_helper.py", "shapes.py", r"the\ \#1\ length.json"]


def test_c_for_several_targets_from_source_or_from_a_saved_file(pumice):
    pumice("build blur.pum -t nvidia-hopper,lavapipe -t portable --emit c,pmx -o direct")
    pumice("build direct/blur.pmx --emit c -o saved")
    assert "the targets 'nvidia-hopper', 'lavapipe', 'portable'" in Path("direct/blur.h").read_text()
    assert Path("saved/blur.c").read_text() == Path("direct/blur.c").read_text()
