"""Every test runs under the validation layers and spirv-val, with a cache of its own.

PUMICE_VALIDATE=0 turns validation off, for machines without the tools. PUMICE_DEVICE picks the device.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from pumice.runtime import driver
from pumice.runtime.execution.device import Device, default_device
from pumice.runtime.vulkan.instance import validation_messages

SWIFTSHADER_FOLDERS = ("/usr/lib/chromium", "/usr/lib64/chromium", "/usr/lib/chromium-browser", "/opt/google/chrome")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a long run, left out unless -m is given (make test-slow)")
    config.option.markexpr = config.option.markexpr or "not slow"
    os.environ.setdefault("PUMICE_VALIDATE", "1")
    cache = os.environ["PUMICE_CACHE_DIR"] = tempfile.mkdtemp(prefix="pumice-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    manifests = (Path(folder, "vk_swiftshader_icd.json") for folder in SWIFTSHADER_FOLDERS)
    if manifest := next(filter(Path.is_file, manifests), None):
        driver.extend_search_path("VK_ADD_DRIVER_FILES", manifest)


def fail_on_validation_messages():
    messages, validation_messages[:] = validation_messages[:], []
    if messages:
        pytest.fail(f"{len(messages)} validation message(s):\n\n" + "\n\n".join(messages[:5]), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    finally:
        fail_on_validation_messages()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    try:
        return (yield)
    finally:
        fail_on_validation_messages()


@pytest.fixture(scope="session")
def device():
    """The default device. Closing it at the end makes the layers report any object that leaked."""
    with default_device() as opened:
        yield opened


@pytest.fixture(scope="session")
def swiftshader():
    """An independent driver with no 8-, 16- or 64-bit types. Debian has it in the package chromium-common."""
    with Device("swiftshader") as opened:
        yield opened
