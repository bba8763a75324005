"""What was measured of one benchmark."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Result:
    """Times are in seconds. What was not measured is None."""

    name: str
    suite: str
    size: str = ""
    error: str | None = None
    build_seconds: float | None = None  # of CPU
    kernels: int | None = None
    device_seconds: float | None = None
    call_seconds: float | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    limit: str | None = None  # the one that it comes closest to
    share_of_limit: float | None = None
    registers: float | None = None  # the most in any kernel
    spills: float | None = None
    statistics: list[dict[str, int | float]] = field(default_factory=list)
    peer_device_seconds: float | None = None
    peer_call_seconds: float | None = None
    peer_error: str | None = None
    extras: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # lines to print under its row


def describe_error(error: BaseException) -> str:
    kind = "wrong result" if isinstance(error, AssertionError) else type(error).__name__
    return f"{kind}: {' '.join(str(error).split())}"[:600]
