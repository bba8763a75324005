import pytest


@pytest.fixture(autouse=True)
def seeded():
    """PyTorch is optional, so these tests are skipped without it."""
    pytest.importorskip("torch").manual_seed(0)
