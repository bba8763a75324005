import pumice as pu
import pytest
from modules.support import Traffic


@pytest.fixture
def staged(monkeypatch):
    """A device that moves every byte by a recorded copy, as a discrete GPU does."""
    monkeypatch.setenv("PUMICE_QUIRKS", "staged_transfers")
    with pu.Device() as opened:
        yield opened


@pytest.fixture
def traffic(monkeypatch, device):
    return Traffic(monkeypatch)
