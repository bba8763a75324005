"""A quick slice of the sweep, the tool's own checks, and the runtime on other makers' drivers."""

import json
import os
import signal
import struct
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

import pumice as pu
import pytest
from click.testing import CliRunner
from drivers import calling, compilers, sweep
from drivers.gpus import GPUS, python_on
from pumice.apps import linalg
from pumice.apps.doctor.checks import GROUPS
from runtime_support import built, mirrored, plus_one

TESTS = Path(__file__).parents[1]
SLICE = ("navi31", "dg2", "a740")


def gpus(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def run_sweep(arguments):
    return CliRunner().invoke(sweep.main, arguments.split(), catch_exceptions=False)


def run_python(name, folder, *arguments):
    command, environment = python_on(GPUS[name], folder)
    done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_what_once_crashed_a_driver_compiles():
    result = run_sweep(f"--gpus navi21,{','.join(SLICE)} --suites regressions")
    assert result.exit_code == 0, result.output


def test_a_case_from_each_suite_compiles(tmp_path):
    cases = "auto_matmul_f16 softmax harris portable_blur rnnt_predictor fuzz_?"
    result = run_sweep(f"--gpus {','.join(SLICE)} --show products --json {tmp_path / 'figures'} {cases}")
    assert result.exit_code == 0, result.output
    records = [json.loads(line) for line in (tmp_path / "figures").read_text().splitlines()]
    assert len({(record["gpu"], record["case"]) for record in records}) == 15 * len(SLICE)
    products = [record for record in records if record["case"] == "auto_matmul_f16"]
    assert len(products) == len(SLICE) and all(record["tile"] and record["registers"] for record in products)


@pytest.mark.parametrize("name", gpus([name for name, gpu in GPUS.items() if gpu.named_target], quick=SLICE))
def test_a_named_target_is_what_its_driver_reports(name):
    named = pu.Target.named(GPUS[name].named_target)
    with compilers.Compiler(name) as compiler:
        assert asdict(replace(compiler.target, name=named.name)) == asdict(named)


@pytest.mark.parametrize("name", gpus(GPUS, quick=SLICE))
def test_the_validation_layer_notices_a_feature_that_is_not_enabled(name):
    header_bytes, geometry_capability = 20, struct.pack("<II", 2 << 16 | 17, 2)
    with compilers.Compiler(name) as compiler:
        kernel = built(plus_one, compiler.target).kernels[0]
        invalid = replace(kernel, spirv=kernel.spirv[:header_bytes] + geometry_capability + kernel.spirv[header_bytes:])
        assert "geometryShader" in "".join(compiler.compile(invalid).messages)
        assert compiler.compile(kernel).messages == []


def test_a_crash_spoils_one_kernel_and_results_are_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    with compilers.Compiler("navi31") as compiler:
        first, second = (built(each, compiler.target).kernels[0] for each in (plus_one, mirrored))
        result = compiler.compile(first)
        os.kill(compiler._process.pid, signal.SIGSEGV)
        assert compiler.compile(replace(first, name="renamed")) == result
        assert "Segmentation fault" in compiler.compile(second).failure
        assert compiler.compile(second).instructions > 0


def test_a_compiler_that_takes_too_long_fails_the_sweep(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compilers, "LIMIT_SECONDS", 0.001)
    result = run_sweep("--gpus dg2 --suites benchmarks matmul_f32")
    assert result.exit_code == 1 and "dg2 matmul_f32 out: CRASH: the driver did not finish" in result.output
    assert (sweep.FAILURES / "dg2-matmul_f32-out.spv").is_file()


@pytest.mark.parametrize("name", gpus(GPUS, quick=("renoir", "a630")))
def test_a_long_call_suits_the_gpus_memory_and_watchdog(name, tmp_path):
    layer = linalg.Matmul(*(pu.Input(each, pu.f32, (calling.SIDE, calling.SIDE)) for each in "ab"))
    with compilers.Compiler(name) as compiler:
        program = pu.build(layer.out, schedule=layer.schedule(compiler.target), target=compiler.target)
    program.save(tmp_path / "product.pmx")
    facts = json.loads(run_python(name, tmp_path, calling.__file__, tmp_path / "product.pmx"))
    assert facts["messages"] == []
    if name in ("polaris10", "navi21", "navi31", "gfx1201", "dg2"):
        assert (facts["kind"], facts["vkCmdCopyBuffer"]) == ("discrete", 3)
    else:  # That leaves at most 4.3 GFLOP in a submission.
        assert (facts["kind"], facts["vkCmdCopyBuffer"]) == ("integrated", 0) and facts["vkQueueSubmit"] >= 32


@pytest.mark.slow
@pytest.mark.parametrize("name", GPUS)
def test_the_doctors_kernels_compile(name):
    with compilers.Compiler(name) as compiler:
        groups = [group for group in GROUPS.values() if group.feature in {None, *compiler.target.features}]
        for check in (check for group in groups for check in group.checks(compiler.target)):
            for kernel in pu.build(check.output, schedule=check.schedule, target=compiler.target).kernels:
                result = compiler.compile(kernel)
                assert (result.failure, result.messages) == (None, []), check.name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["renoir", "dg2", "a740", "m1"])
def test_the_c_runtime_finds_the_same_features(name, tmp_path):
    tests = TESTS / "aot" / "test_c_runtime.py"
    run_python(name, tmp_path, "-m", "pytest", f"{tests}::test_both_runtimes_find_the_same_features[0-]")
