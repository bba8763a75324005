"""What a pass over a kernel knows besides the kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from pumice.runtime.target import Target

from ...ir.buffers import Buffer


@dataclass(frozen=True)
class KernelContext:
    target: Target
    checked: bool = False
    # Kernels report a failed check and log their prints in `trap`, which `make_trap_buffer` makes if any does.
    trap: Buffer | None = None
    trap_messages: dict[str, int] = field(default_factory=dict)
    prints: tuple[str, ...] = ()

    def trap_code(self, message: str) -> int:
        return self.trap_messages.setdefault(message, len(self.trap_messages) + 1)
