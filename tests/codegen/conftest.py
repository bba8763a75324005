import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pumice.runtime.target import Target

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(params=["native", "portable", "swiftshader"])
def machine(request):
    """A device and a target that it can run: its own types, emulated ones, and emulated ones on another driver."""
    device = request.getfixturevalue("swiftshader" if request.param == "swiftshader" else "device")
    if request.param == "portable":
        return device, replace(Target.portable(), max_storage_buffers=device.target.max_storage_buffers)
    return device, device.target
