import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo(device):
    """PyTorch is optional, so these tests are skipped without it."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
