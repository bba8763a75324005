"""Examples in a .pmx file, replayed by Python and by the generated C runner."""

import dataclasses

import numpy as np
import pumice as pu
import pytest
from aot.support import VERSION_1, cc, frozen, run
from pumice.aot import Example
from pumice.runtime.dtypes import from_numpy
from pumice.runtime.format import program as pr


def runner(toolchain, program, examples, folder, **options):
    name = pu.aot.write_c(program, folder, examples=examples, **options)[0].stem
    sources = folder / f"{name}.c", folder / "verify" / f"{name}_verify.c"
    cc(*sources, *toolchain.objects, "-ldl", "-o", folder / "runner")
    return folder / "runner"


def comparisons(report):
    return [line for line in str(report).splitlines() if line.startswith("example")]


def test_both_runners_accept_a_good_bundle_and_profile_it(toolchain, c_environment, device, tmp_path, monkeypatch):
    report = pu.aot.verify(VERSION_1, device=device)
    assert report.ok and len(report.comparisons) == 6 and "accumulate" in str(report.profile)
    executable = runner(toolchain, *pu.aot.read(VERSION_1), tmp_path, embed_weights=False)
    printed = run(executable, tmp_path).stdout
    assert comparisons(printed) == comparisons(report)
    times = {name: float(time) for time, name in (line.split(None, 1) for line in printed.splitlines()[-7:])}
    assert times.keys() == {"total", *(step.name for step in report.profile.steps)}
    assert 0 < times["accumulate"] < times["total"]

    monkeypatch.setenv("PUMICE_QUIRKS", "no_timestamps")
    untimed = run(executable, tmp_path).stdout
    assert comparisons(untimed) == comparisons(report) and "has no timestamps" in untimed

    data = tmp_path / "everything.examples"
    data.write_bytes(b"\0" + data.read_bytes()[1:])
    for folder, message in [(tmp_path, "examples are damaged"), (tmp_path / "verify", "can't be read")]:
        failed = run(executable, folder, check=False)
        assert failed.returncode == 2 and message in failed.stderr


def identity(arrays):
    """A program whose outputs are its inputs."""
    values = tuple(pr.HostValue("const", (n,)) for n in range(65))  # so that each Ref is its own value
    declared = tuple(pr.Array(f"a{i}", from_numpy(a.dtype), a.shape, i) for i, a in enumerate(arrays))
    buffers = tuple(pr.BufferSpec("", "argument", a.nbytes) for a in arrays)
    return pr.Program("same", pu.Target(), declared, declared, True, (), values, (), buffers, (), (), (), (), ())


def test_both_runners_count_the_same_mismatches(toolchain, c_environment, device, tmp_path):
    nan, inf = np.nan, np.inf
    floats = [nan, inf, 100, 0, nan, 1, -inf, 1], [nan, inf, 101, 0.25, 1, inf, inf, 2]
    pairs = [(dtype, *floats) for dtype in (pu.f16, pu.bf16, pu.f32, pu.f64)]
    pairs += [(dtype, [dtype.min, 5, dtype.max], [dtype.max, 5, dtype.max - 1]) for dtype in (pu.i8, pu.i64, pu.u64)]
    pairs += [(pu.bool_, [True, False], [True, True]), (pu.f16, [2**-24, 3], [-(2**-23), 3]), (pu.f32, 7, 7)]
    pairs += [(pu.c64, [1 + 2j, 3 - 4j], [1 + 2j, 3 + 4j])]
    given, expected = ([np.array(pair[side], pair[0].numpy) for pair in pairs] for side in (1, 2))
    program = identity(given)
    examples = [Example({f"a{i}": array for i, array in enumerate(given)}, expected, rtol=0.01, atol=0.25)]
    program.save(tmp_path / "same.pmx", examples=examples)
    report = pu.aot.verify(tmp_path / "same.pmx", device=device)
    assert not report.ok and [each.wrong for each in report.comparisons] == [4, 4, 4, 4, 2, 2, 2, 1, 0, 0, 1]
    assert [each.largest_error for each in report.comparisons[3:]] == [inf, 255, 2**64, 2**64, 1, 3 * 2**-24, 0, 8]
    done = run(runner(toolchain, program, examples, tmp_path), tmp_path, check=False)
    assert done.returncode == 1 and comparisons(done.stdout) == comparisons(report)


def test_an_example_that_does_not_fit_is_refused_before_anything_is_written(tmp_path):
    good = pu.aot.read(VERSION_1).examples[0]
    total, ramp, tail = good.expected
    for changes, message in [
        ({"arguments": {**good.arguments, "other": 1}}, "no argument 'other'"),
        ({"arguments": {**good.arguments, "small": 300}}, "out of range"),
        ({"expected": total}, r"outputs are \(total, ramp, tail\)"),
        ({"expected": (total, ramp[1:], tail)}, r"has shape \(9,\)"),
        ({"expected": (total, ramp * 1.0, tail)}, "has dtype float64"),
        ({"atol": np.nan}, "finite"),
    ]:
        with pytest.raises(pu.ArgumentError, match=message):
            frozen().save(tmp_path / "bundle.pmx", examples=[dataclasses.replace(good, **changes)])
    assert not list(tmp_path.iterdir())
    frozen().save(tmp_path / "plain.pmx")
    with pytest.raises(pu.ArgumentError, match="no examples"):
        pu.aot.verify(tmp_path / "plain.pmx")
