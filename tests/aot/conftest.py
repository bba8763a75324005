import os

import pytest
from aot.support import CDevice, Toolchain, vulkan_loader
from pumice.runtime import driver
from pumice.runtime.spirv_tools import validation_enabled


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("runtime"))


@pytest.fixture
def c_environment(device, monkeypatch):
    """C code, here or in a child process, gets Python's Vulkan loader, and its validation layers."""
    monkeypatch.setenv("PUMICE_VULKAN_LOADER", vulkan_loader())
    if validation_enabled():
        monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.location() / "lib"), prepend=os.pathsep)


@pytest.fixture
def open_c(toolchain, c_environment, capfd):
    """Opens devices of the C runtime, on which the layers must find nothing wrong and nothing leaked."""
    opened = []

    def open_device(**options):
        opened.append(CDevice(toolchain, **options))
        return opened[-1]

    yield open_device
    for each in opened:
        each.close()
    printed = capfd.readouterr().out
    assert "Validation " not in printed, printed[:4000]


@pytest.fixture
def c_device(open_c, device):
    opened = open_c()
    assert opened.name == device.name
    return opened


@pytest.fixture(
    params=[
        "default",
        "staged_transfers,serial_prepack,slow_fences",
        "uncached_memory,short_submissions",
        "swiftshader",
    ]
)
def each_c_device(request, open_c, monkeypatch):
    if request.param == "swiftshader":
        return open_c(name=b"SwiftShader")
    monkeypatch.setenv("PUMICE_QUIRKS", request.param.removeprefix("default"))
    return open_c()
