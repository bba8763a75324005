import pytest


@pytest.fixture(autouse=True)
def reuse_in_small_kernels(monkeypatch):
    """Fuzzed kernels are too small for their shared memory to be worth reusing."""
    monkeypatch.setattr("pumice.lower.emit.kernel.SHARE_WORTH_REUSING", 0)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            if name == "fuzz":
                terminalreporter.write_line(value)
