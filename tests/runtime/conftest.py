import pumice as pu
import pytest


@pytest.fixture(scope="session")
def staged_device():
    """Moves data as a discrete GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUMICE_QUIRKS", "staged_transfers")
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
    """For tests that count or break things."""
    with pu.Device() as opened:
        yield opened
