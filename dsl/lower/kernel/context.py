"""What a pass over a kernel knows besides the kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from pumice.runtime.target import Target

from ...ir.buffers import Buffer


@dataclass(frozen=True)
class KernelContext:
    target: Target
    # A checked build has a buffer in which kernels report a fault, and numbers the messages from 1.
    trap: Buffer | None = None
    trap_messages: dict[str, int] = field(default_factory=dict)
