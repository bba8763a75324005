import numpy as np
import pumice as pu
import pytest
from pumice.runtime import driver, spirv_tools
from pumice.runtime.execution.device import default_device
from pumice.runtime.target import FEATURES
from runtime_support import built, load, output_of, plus_one, start_python


def test_devices_are_ranked_with_swiftshader_last(swiftshader):
    found = pu.devices()
    assert [info.index for info in found] == list(range(len(found)))
    assert found[-1].name == swiftshader.name != found[0].name
    is_cpu = [info.kind == "cpu" for info in found]
    assert is_cpu == sorted(is_cpu)
    software = [(info.name, info.driver_version) for info in found if info.kind == "cpu"]
    assert len(software) == len(set(software))


def test_a_device_is_chosen_by_index_name_or_environment(monkeypatch, swiftshader):
    with pu.Device(swiftshader.info.index) as by_index, pu.Device("SWIFT") as by_name:
        assert by_index.name == by_name.name == swiftshader.name
    monkeypatch.setenv("PUMICE_DEVICE", "swiftshader device")
    first = default_device()
    assert first.name == swiftshader.name and default_device() is first
    first.close()
    with default_device() as second:
        assert second is not first


@pytest.mark.parametrize("wanted", ["abacus", 99, -1])
def test_an_unknown_device_lists_the_choices(wanted):
    with pytest.raises(pu.DeviceError, match=r"No device matches .* 0: "):
        pu.Device(wanted)


def test_a_target_offers_at_least_the_portable_minimum(each_device):
    target, portable = each_device.target, pu.Target.portable()
    assert target.features <= FEATURES.keys()
    assert bool(target.subgroup_size) == ("subgroups" in target.features)
    assert bool(target.matrix_shapes) == ("cooperative_matrix" in target.features)
    for limit in ("max_invocations", "max_shared_bytes", "max_storage_buffers", "max_buffer_bytes", "max_image_3d"):
        assert getattr(target, limit) >= getattr(portable, limit)


def test_swiftshader_claims_no_narrow_or_wide_types(swiftshader):
    assert not swiftshader.target.features & {"int8", "int16", "int64", "float16", "float64"}


def test_a_closed_device_refuses_work(own_device):
    add, array = load(plus_one, own_device), own_device.array(np.ones(3, np.float32))
    add(array)
    own_device.close()
    for use in (array.numpy, own_device.wait, lambda: add(array), lambda: own_device.empty(1, pu.f32)):
        with pytest.raises(pu.DeviceError, match="is closed"):
            use()


def test_without_a_device_the_error_names_the_install_command(tmp_path):
    code = """
import sys, pumice as pu, pumice.runtime.execution.executable
assert "libvulkan" not in open("/proc/self/maps").read()
try:
    pu.Device()
except pu.DeviceError as error:
    print(error)
"""
    no_driver = {"VK_DRIVER_FILES": str(tmp_path / "none.json"), "PUMICE_VALIDATE": "0"}
    processes = [start_python(code, **no_driver), start_python(code, **no_driver, XDG_DATA_HOME=str(tmp_path))]
    for process in processes:
        assert "pumice driver install" in output_of(process)


def test_installing_is_done_once_and_survives_a_failure(monkeypatch, tmp_path):
    attempts = []

    def fetch(prefix, progress):
        attempts.append(prefix.exists())
        (prefix / "bin").mkdir(parents=True)
        if len(attempts) == 1:
            raise RuntimeError("the network is down")

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(driver, "_fetch", fetch)
    with pytest.raises(pu.DeviceError, match="the network is down"):
        driver.install()
    assert driver.installed() is None
    assert driver.install() == driver.install() == driver.installed() == tmp_path / "pumice" / "driver"
    assert attempts == [False, False]


def test_spirv_tools_accept_a_kernel_and_reject_a_truncated_one():
    spirv = built(plus_one, pu.Target.portable()).kernels[0].spirv
    spirv_tools.validate(spirv, (1, 1))
    assert "OpEntryPoint GLCompute" in spirv_tools.disassemble(spirv)
    with pytest.raises(pu.FormatError, match="spirv-val rejects"):
        spirv_tools.validate(spirv[:-8], (1, 1))


def test_an_index_or_a_name_is_taken_wherever_a_device_is(tmp_path, swiftshader):
    a, path, index = np.ones(3, np.float32), tmp_path / "add.pmx", swiftshader.info.index
    built(plus_one, pu.Target.portable()).save(path, examples=[pu.aot.Example({"a": a}, a + 1)])
    with pu.get_device("swiftshader") as shared:
        first, second = pu.compile(plus_one(), device="swift"), pu.load(path, device=index)
        assert second(first(shared.array(a))).numpy().tolist() == [3, 3, 3]
        assert pu.aot.verify(path, device=swiftshader.info).profile.device == swiftshader.name
        assert isinstance(pu.tune(plus_one(), [a], budget=0, device=index, save=False), pu.Schedule)
    with pytest.raises(pu.ArgumentError, match="does not name a device"):
        pu.compile(plus_one(), device=1.5)
