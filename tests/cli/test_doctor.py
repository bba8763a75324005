import os

import numpy as np
import pumice as pu
import pytest
from pumice.apps.doctor import __main__ as checking
from pumice.apps.doctor import checks
from pumice.apps.doctor.checks import GROUPS
from pumice.apps.doctor.isolation import with_switch
from pumice.runtime.vulkan.vk import vk

# Python imports this at startup, which makes each of the doctor's processes meet a driver that crashes on f16.
FAULTY_DRIVER = """
import os
from pumice.runtime.vulkan import pipelines
create = pipelines.create_pipelines
def crashing(context, owner, kernels):
    if any("float16" in kernel.features for kernel in kernels):
        os.abort()
    return create(context, owner, kernels)
pipelines.create_pipelines = crashing
"""


def test_the_checks_pass_and_use_every_feature_of_the_device(device, monkeypatch):
    used, real = set(), pu.compile

    def noting(*arguments, **options):
        compiled = real(*arguments, **options)
        used.update(*(kernel.features for kernel in compiled.program.kernels))
        return compiled

    monkeypatch.setattr(pu, "compile", noting)
    for name in GROUPS:
        checking.main(name)
    assert device.target.features - used == set()


def test_a_driver_that_ignores_the_origin_of_a_piece_is_caught(monkeypatch, capsys):
    monkeypatch.setenv("PUMICE_QUIRKS", "short_submissions")
    # With its usual data, the right result might still lie in memory from another test.
    monkeypatch.setattr(checks, "_random", lambda dtype, *shape: np.full(shape, -12345, dtype.numpy))
    monkeypatch.setattr(vk, "vkCmdDispatchBase", lambda commands, *box: vk.vkCmdDispatch(commands, *box[3:]))
    with pytest.raises(SystemExit):
        checking.main("long runs")
    assert "values are wrong" in capsys.readouterr().out
    monkeypatch.setenv("PUMICE_QUIRKS", with_switch(*GROUPS["long runs"].switches))
    checking.main("long runs")


def test_a_wrong_value_is_reported(monkeypatch, capsys):
    real = pu.interpret
    monkeypatch.setattr(pu, "interpret", lambda *arguments: real(*arguments) + (np.arange(1001) == 7))
    with pytest.raises(SystemExit):
        checking.main("int64")
    assert "1 of 1001 values are wrong" in capsys.readouterr().out


def test_a_crash_is_reported_with_the_switch_that_avoids_it(pumice, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    report = pumice("doctor float16 atomics", status=1).output
    assert "FAILED in f16 arithmetic: the process crashed (Aborted" in report
    assert "set PUMICE_QUIRKS=no_float16" in report and "atomics        ok" in report


def test_a_missing_device_or_group_is_named(pumice):
    assert "No device matches 'abacus'" in pumice("doctor --device abacus", status=1).output
    assert "'matrix units'" in pumice("doctor matrix", status=2).output
