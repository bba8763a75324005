import os

import pumice as pu
import pytest


@pytest.fixture(scope="session")
def staged_device():
    """Moves data as a discrete GPU does, and waits as NVIDIA's do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUMICE_QUIRKS", "staged_transfers,slow_fences")
        opened = pu.Device()
    with opened:
        assert not opened._memory.unified
        yield opened


@pytest.fixture(scope="session")
def small_device():
    """Behaves as a small integrated GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUMICE_QUIRKS", "uncached_memory,short_submissions,no_timestamps")
        opened = pu.Device()
    with opened:
        yield opened


@pytest.fixture(params=["device", "staged_device", "small_device", "swiftshader"])
def each_device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def own_device():
    """For tests that count or break things. Every wait on it is for a fence, whatever the driver."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUMICE_QUIRKS", os.environ.get("PUMICE_QUIRKS", "") + ",-slow_fences")
        opened = pu.Device()
    with opened:
        yield opened
